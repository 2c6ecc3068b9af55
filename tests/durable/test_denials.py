"""What counts as looking at a denial. That an ignored one stops a run is among the cases for every host."""

from functools import partial

import pytest

import taktio
from taktio import Exec, ops
from taktio.durable import Approval, Stopped, step


def denied():
    return Approval("May I?", timeout=0)


async def in_a_condition():
    if not await denied():
        await step(abs, 1)


async def read():
    await step(str, (await denied()).expired)


async def passed_on():
    await step(partial(dict, answers=[await denied()]))


async def beside_other_work():
    async def work():
        await ops.Sleep(0.02)
        await step(abs, 1)

    answer, _ = await taktio.gather(denied(), work())
    await step(bool, bool(answer))


async def collected_later():
    async with taktio.TaskGroup() as group:
        asking = group.create_task(denied())
        await ops.Sleep(0.02)
        await step(abs, 1)
    assert not asking.result()


async def with_no_effect_after_it():
    await denied()
    await ops.Now()


@pytest.mark.parametrize(
    "program", [in_a_condition, read, passed_on, beside_other_work, collected_later, with_no_effect_after_it]
)
def test_the_run_goes_on(store, program):
    Exec(store.run("r", program))
    assert store.status("r").status == "done"


def test_reopening_does_not_get_past_it_until_the_code_looks(store):
    done, looks = [], False

    async def program():
        first, second = await denied(), await denied()
        if not second and looks:
            bool(first)
        await step(done.append, "effect")

    for _ in range(2):
        with pytest.raises(Stopped, match="never looked"):
            Exec(store.run("r", program))
        store.reopen("r")
    assert done == []
    looks = True
    Exec(store.run("r", program))
    assert done == ["effect"]
