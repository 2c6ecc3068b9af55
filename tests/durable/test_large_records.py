"""What a step records inside itself stays in the store, and not in memory."""

import tracemalloc

import pytest

from taktio import Exec
from taktio.durable import Approval, Retry, as_step, step
from tests.durable.support import park

SIZE, COUNT = 100_000, 40


def test_memory_does_not_grow_with_the_results_inside_a_step(store):
    calls = []

    @as_step(idempotent=True)
    async def download(number):
        calls.append(number)
        return bytes([number]) * SIZE

    async def work():
        lasts = [(await download(number))[-1] for number in range(COUNT)]
        return lasts if await Approval("Go on?") else None

    async def program():
        return await step(work)

    tracemalloc.start()
    try:
        park(store.run("r", program))
        store.approve("r")
        assert Exec(store.run("r", program)) == calls == list(range(COUNT))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < SIZE * COUNT / 2


@pytest.mark.parametrize("size", [1, SIZE])
def test_a_result_that_made_its_step_fail_is_asked_for_again_and_an_earlier_one_is_not(store, size):
    calls = []

    @as_step
    def pay():
        calls.append("pay")
        return "p" * size

    @as_step(idempotent=True)
    def read():
        calls.append("read")
        return str(len(calls)) * size

    def work():
        receipt, text = pay(), read()
        if text[0] == "2":
            raise ConnectionError
        return receipt + text

    async def program():
        return await Retry(base=0).run(step(work))

    assert Exec(store.run("r", program)) == "p" * size + "3" * size
    assert calls == ["pay", "read", "read"]
