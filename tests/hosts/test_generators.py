import sys

import pytest

from taktio import Exec, Lock, Loop, ops, step
from tests.support import Echo, echoing, output_of


async def counting(log, last=None):
    try:
        for number in range(9):
            yield number
    finally:
        log.append(await (last or ops.Nop()) or "closed")


async def take_one(log, last=None):
    async for number in counting(log, last):
        return number


async def following(generator):
    return await anext(generator)


def test_an_abandoned_generator_is_closed_before_exec_returns(backend):
    log, hooks = [], sys.get_asyncgen_hooks()
    assert Exec(take_one(log)) == 0
    assert log == ["closed"] and sys.get_asyncgen_hooks() == hooks


def test_it_is_closed_while_the_program_goes_on():
    lock = Lock()

    async def holding():
        async with lock:
            yield

    async def program():
        await anext(holding())
        async with lock:
            return "got it"

    assert Exec(program()) == "got it"


def test_its_clean_up_goes_to_the_dispatcher():
    log = []
    Exec(take_one(log, Echo("dispatched")), dispatcher=echoing)
    assert log == ["dispatched"]


def test_one_in_a_cycle_or_a_traceback_is_closed():
    async def program(log, fail):
        cycle = [counting(log)]
        cycle.append(cycle)
        await anext(cycle[0])
        if fail:
            raise LookupError

    Exec(program(ended := [], fail=False))
    with pytest.raises(LookupError):
        Exec(program(failed := [], fail=True))
    assert ended == failed == ["closed"]


def test_one_that_is_kept_serves_the_next_exec_and_closes_when_dropped():
    numbers = counting(log := [])
    assert [Exec(following(numbers)) for _ in range(3)] == [0, 1, 2] and not log
    del numbers
    assert log == ["closed"]


def test_one_that_is_kept_to_the_end_closes_at_exit():
    script = """
        from taktio import Exec, ops
        async def numbers():
            try:
                yield 1
            finally:
                await ops.Write(1, b"closed")
        async def first():
            await anext(kept)
        kept = numbers()
        Exec(first())
    """
    assert output_of(script) == "closed"


def test_a_failure_in_its_clean_up_is_logged(caplog):
    assert Exec(take_one([], ops.Read(-1, 1, 0))) == 0
    assert "abandoned async generator" in caplog.text and "Bad file descriptor" in caplog.text


def test_a_loop_that_its_owner_turns_closes_it_too():
    with Loop() as loop:
        loop.submit(take_one(log := []))
        while loop.pending:
            loop.poll(None)
        assert log == ["closed"]


def test_a_stepped_programs_clean_up_is_not_performed_behind_its_back(monkeypatch):
    async def program():
        step(take_one(log))

    log, ignored = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(str(report.exc_value)))
    Exec(program())
    assert not log and "aclosing" in ignored[0]
