"""Handlers, dispatchers and the standard effects."""

import asyncio
import copy
import itertools
import pickle

import pytest

from taktio import (
    Backoff,
    Exec,
    ExecError,
    ExecExpr,
    Left,
    More,
    Op,
    Outcome,
    Right,
    TaskGroup,
    aio,
    expr,
    gather,
    handle,
    ops,
    timeout,
)
from taktio.core.dispatch import handlers_for
from taktio.effects import Environment, Get, Modify, Put, Tell, censor, listen, reader, state, writer
from tests.support import Echo, caught, echoing


def test_a_handler_serves_its_operations_in_every_child_and_forwards_the_rest(run):
    async def program():
        async with TaskGroup() as group:
            child = group.create_task(gather(Echo(1), ops.Nop()))
        return child.result(), await Echo(2)

    async def doubled(op):
        await ops.Nop()
        return op.value * 2

    assert run(handle(program(), {Echo: doubled})) == ([2, None], 4)


def test_handlers_nest_and_what_one_performs_goes_outward(host):
    async def inner(op):
        return ["inner", await op, await Echo("own")]

    program = handle(handle(Echo("x"), {Echo: inner}), {Echo: lambda op: ["outer", op.value]})
    assert host(program) == ["inner", ["outer", "x"], ["outer", "own"]]


def test_a_handler_sees_an_operation_whole_or_else_its_parts(tmp_path):
    (path := tmp_path / "file").write_bytes(b"data")

    def names(kind):
        seen = []
        Exec(handle(ops.ReadFile(path), {kind: lambda op: seen.append(type(op).__name__) or op}))
        return seen

    assert names(Op) == ["ReadFile"]
    assert names(ops.Read) == ["Read", "Read"]


def test_a_handler_ends_the_program_by_raising():
    reached = []

    def refuse(op):
        raise PermissionError

    async def program():
        await Echo()
        reached.append(True)

    assert isinstance(Exec(caught(handle(program(), {Echo: refuse}))), PermissionError) and not reached


def test_a_timeout_is_a_sleep_that_handlers_see(host):
    async def program():
        async with timeout(3600):
            await ops.Call(asyncio.sleep, 60)

    assert isinstance(host(caught(handle(program(), {ops.Sleep: lambda op: ops.Nop()}))), TimeoutError)


def test_a_handler_ends_with_its_program():
    async def main():
        async def start():
            return [asyncio.ensure_future(caught(Echo()))]

        (outliving,) = await handle(start(), {Echo: lambda op: 1})
        return await outliving

    assert isinstance(asyncio.run(main()), NotImplementedError)


def test_an_operation_that_nothing_handles_names_the_fix(run):
    error, carried_on = run(gather(caught(Echo()), ops.Nop()))
    assert "Echo" in str(error) and "dispatcher=" in str(error) and carried_on is None


def test_operations_can_be_copied_and_pickled():
    for op in (
        Echo(1),
        ops.Nop(),
        ops.Read(0, 1, 2),
        ops.Now(monotonic=True),
        ops.ReadFile("f"),
        ops.Run(["x"]),
    ):
        assert repr(copy.copy(op)) == repr(pickle.loads(pickle.dumps(op))) == repr(op)


def test_a_bad_table_is_refused():
    with pytest.raises(TypeError, match="Op classes"):
        Exec(handle(ops.Nop(), {int: print}))


def test_a_pure_program_never_calls_the_dispatcher():
    assert ExecExpr(expr.pure(1), dispatcher=lambda op: pytest.fail("dispatched")) == 1


def test_a_dispatcher_serves_what_it_knows_and_passes_on_the_rest():
    class Serving:
        dispatch = staticmethod(echoing)

    expected = [1, None, 4]
    assert Exec(gather(Echo(1), ops.Nop(), ops.Call(len, "four")), dispatcher=Serving()) == expected
    assert (
        asyncio.run(aio.Exec(gather(Echo(1), ops.Nop(), ops.Call(len, "four")), dispatcher=Serving()))
        == expected
    )


def test_more_resumes_once():
    counter = itertools.count()
    assert Exec(Echo(), dispatcher=lambda op: More(next(counter))) == 0
    assert next(counter) == 1


def test_would_block_retries_with_a_fresh_backoff_for_each_operation():
    attempts, waits = itertools.count(1), []

    def reluctant(op):
        if next(attempts) % 4:
            raise BlockingIOError
        return op.value

    async def program():
        return await Echo(1), await Echo(2)

    assert Exec(
        handle(handle(program(), handlers_for(reluctant)), {ops.Sleep: lambda op: waits.append(op.seconds)})
    ) == (1, 2)
    assert [round(wait / 0.0005) for wait in waits] == [1, 2, 2] * 2


def test_a_dispatchers_failure_is_raised_at_the_await():
    assert isinstance(Exec(caught(Echo()), dispatcher=lambda op: 1 / 0), ZeroDivisionError)
    assert isinstance(ExecError(Echo(), dispatcher=lambda op: 1 / 0).error, ZeroDivisionError)


def test_the_four_outcomes():
    assert [(o.name, o.progressed) for o in Outcome] == [
        ("DONE", True),
        ("MORE", True),
        ("WOULD_BLOCK", False),
        ("FAILURE", False),
    ]


def test_backoff_grows_in_blocks_to_its_cap_with_jitter_and_resets():
    backoff, plain, jittered = Backoff(1, 4), [], []
    for _ in range(200):
        plain.append(backoff.seconds)
        Exec(handle(backoff.wait(), {ops.Sleep: lambda op: jittered.append(op.seconds)}))
    assert plain[:12] == [1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4]
    assert all(abs(wait / base - 1) <= 0.125 for wait, base in zip(jittered, plain, strict=True))
    assert max(jittered) > 4
    backoff.reset()
    assert backoff.seconds == backoff.seconds == 1
    assert Backoff(0, -1).seconds == Backoff().seconds == 0.0005


def test_state_reader_and_writer_combine(host):
    async def program():
        await Put(await Get() + await Environment())
        await gather(Tell("a"))
        await Tell("b")
        return await Modify(lambda number: number * 2), await Environment()

    assert host(writer(reader(state(program(), 1), 10))) == (((22, 10), 22), ["a", "b"])


def test_an_error_does_not_roll_state_back():
    async def failing():
        await Put("changed")
        raise KeyError

    assert Exec(state(caught(failing()), "initial"))[1] == "changed"


def test_listen_and_censor_cover_their_bodies_alone_and_may_do_io():
    async def body(entry):
        await ops.Nop()
        await Tell(entry)
        return entry

    async def program():
        await Tell("before")
        heard = await listen(body("heard"))
        await censor(body("secret"), lambda entries: [entry.upper() for entry in entries])
        return heard

    assert Exec(writer(program())) == (("heard", ["heard"]), ["before", "heard", "SECRET"])


def test_either_maps_one_side_only():
    error, other = KeyError(), OSError()
    assert Right(1).map(str) == Right("1") and Right(1).map_error(print) == Right(1)
    assert Right(1).bind(Right) == Right(1) and Right(1).bind(lambda _: Left(error)) == Left(error)
    assert Left(error).map(str).bind(Right) == Left(error) and Left(error).map_error(lambda _: other) == Left(
        other
    )
