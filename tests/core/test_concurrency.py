import traceback
from asyncio import CancelledError
from contextlib import suppress

import pytest

from taktio import Event, Exec, TaskGroup, gather, ops, race, shield, timeout
from tests.support import caught, socket_pair, turns


async def after(count, outcome):
    await turns(count)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


async def lingering(log, name="cleaned"):
    try:
        await ops.Sleep(60)
    finally:
        await ops.Sleep(0)
        await turns(3)
        log.append(name)


def test_gather_gives_results_in_argument_order(run):
    assert run(gather(after(5, "a"), ops.Nop(), after(1, (1, 2)), gather())) == ["a", None, (1, 2), []]


def test_a_failure_in_gather_unwinds_the_others_first(run):
    log = []
    with pytest.raises(KeyError):
        run(gather(lingering(log), gather(lingering(log)), after(5, KeyError())))
    assert log == ["cleaned"] * 2


def test_a_second_failure_in_gather_is_noted(host):
    async def fails_unwinding():
        try:
            await ops.Sleep(60)
        finally:
            raise OSError("second")

    error = host(caught(gather(fails_unwinding(), after(2, KeyError("first")))))
    assert isinstance(error, KeyError) and "second" in error.__notes__[0]


def test_race_gives_the_first_outcome_after_the_losers_unwind(run):
    log = []
    assert run(race(lingering(log), after(3, "won"))) == "won"
    assert isinstance(run(caught(race(lingering(log), after(3, KeyError())))), KeyError)
    assert log == ["cleaned"] * 2


def test_timeout_raises_after_finally_has_awaited(run):
    log = []

    async def program():
        with pytest.raises(TimeoutError, match=r"0\.005 s"):
            async with timeout(0.005):
                await gather(lingering(log), lingering(log))
        async with timeout(None), timeout(60):
            return await after(2, "later")

    assert run(program()) == "later"
    assert log == ["cleaned"] * 2


@pytest.mark.parametrize(
    ("outer", "inner", "expected"), [(0.002, 60, []), (60, 0.002, ["inner"]), (0, 0, [])]
)
def test_nested_timeouts_each_catch_their_own(host, outer, inner, expected):
    log = []

    async def program():
        async with timeout(outer):
            try:
                async with timeout(inner):
                    await ops.Sleep(60)
            except TimeoutError:
                if outer == 60:
                    log.append("inner")
                    raise
            await ops.Sleep(60)

    assert isinstance(host(caught(program())), TimeoutError)
    assert log == expected


def test_clean_up_may_have_its_own_timeout(host):
    async def program():
        async with timeout(0.001):
            try:
                await ops.Sleep(60)
            finally:
                with pytest.raises(TimeoutError):
                    async with timeout(0.001):
                        await ops.Sleep(60)

    assert isinstance(host(caught(program())), TimeoutError)


def test_a_busy_program_can_be_timed_out_and_starves_nobody(run):
    async def busy():
        while True:
            await ops.Now()

    async def writing(sock, peer):
        while True:
            await ops.Send(sock, b"x")
            peer.recv(1)

    with socket_pair() as ends:
        assert run(race(busy(), turns(10**9), writing(*ends), ops.Sleep(0.005))) is None


def test_task_group_waits_for_programs_that_start_others(run):
    async def program():
        async def parent():
            await ops.Nop()
            handles.append(group.create_task(after(3, "grandchild")))
            return "child"

        async with TaskGroup() as group:
            handles = [group.create_task(parent())]
            assert await handles[0] == "child"
        return [handle.result() for handle in handles]

    assert run(program()) == ["child", "grandchild"]


def test_a_failure_in_a_task_group_cancels_the_block_and_the_rest(run):
    log = []

    async def program():
        with pytest.raises(ExceptionGroup) as raised:
            async with TaskGroup() as group:
                group.create_task(lingering(log, "sibling"))
                group.create_task(after(3, KeyError()))
                await lingering(log, "block")
        await turns(3)  # No cancellation is left over.
        return raised.value

    assert [type(error) for error in run(program()).exceptions] == [KeyError]
    assert sorted(log) == ["block", "sibling"]


def test_cancelling_one_program_or_the_whole_group(host):
    async def program():
        async with TaskGroup() as group:
            first, second = group.create_task(ops.Sleep(60)), group.create_task(ops.Sleep(60))
            unstarted = group.create_task(after(0, "ran"))
            unstarted.cancel()
            await turns(3)
            first.cancel()
            with pytest.raises(CancelledError):
                await first
            assert not second.done()
            group.cancel()
        with pytest.raises(RuntimeError, match="not open"):
            group.create_task(after(0, None))
        return second.cancelled(), unstarted.cancelled()

    assert host(program()) == (True, True)


def test_shield_finishes_and_the_cancellation_comes_at_the_next_await(host):
    log = []

    async def slow():
        await turns(5)
        return "whole"

    async def program():
        async with timeout(0):
            log.append(await shield(slow()))
            await ops.Sleep(60)

    assert isinstance(host(caught(program())), TimeoutError)
    assert log == ["whole"]


def test_a_block_that_finishes_as_its_timeout_fires_is_left_alone(host):
    async def program():
        async with timeout(0):
            await shield(turns(5))
        await turns(5)
        return "fine"

    assert host(program()) == "fine"


def test_tracebacks_show_the_programs_frames(run):
    async def innermost():
        await ops.ReadFile("/no/such/file")

    async def outermost():
        await gather(innermost())

    names = [frame.name for frame in traceback.extract_tb(run(caught(outermost())).__traceback__)]
    assert names.index("outermost") < names.index("innermost")


def test_a_coroutine_runs_once(host):
    coroutine = after(1, 1)
    assert host(coroutine) == 1
    with pytest.raises(RuntimeError, match="already awaited"):
        host(coroutine)
    coroutine = after(3, 1)
    with pytest.raises(RuntimeError, match="already"):
        host(gather(coroutine, coroutine))


def test_what_is_not_a_program_is_refused():
    with pytest.raises(TypeError, match="call it first"):
        Exec(lingering)
    with pytest.raises(TypeError, match="got list"):
        Exec(gather(after(1, 1), [ops.Nop()]))
    with pytest.raises(ValueError, match="at least one"):
        Exec(race())


def test_a_deadlock_is_an_error_that_unwinds():
    log = []

    async def program():
        try:
            await Event().wait()
        finally:
            await ops.Nop()
            log.append("cleaned")

    with pytest.raises(RuntimeError, match="deadlock"):
        Exec(program())
    assert log == ["cleaned"]


def test_deep_nesting_needs_no_recursion():
    async def nested(depth):
        return (await gather(nested(depth - 1)))[0] if depth else await ops.Sleep(60)

    assert Exec(race(nested(3000), turns(3100))) is None


def test_a_timeout_outlasts_the_errors_of_the_group_that_it_cancelled(host):
    async def fails_unwinding():
        try:
            await ops.Sleep(60)
        finally:
            raise KeyError

    async def program():
        async with timeout(0.01):
            with suppress(ExceptionGroup):
                async with TaskGroup() as group:
                    group.create_task(fails_unwinding())
                    await ops.Sleep(60)
            await ops.Sleep(30)

    assert isinstance(host(caught(program())), TimeoutError)


def test_programs_that_start_their_successors_form_no_chain(host):
    async def program():
        async def relay(left):
            if left:
                handles.append(group.create_task(relay(left - 1)))

        async with TaskGroup() as group:
            handles = [group.create_task(relay(5))]
        return {handle.parent for handle in handles}

    assert len(host(program())) == 1
