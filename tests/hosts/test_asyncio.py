import asyncio
import contextvars
import threading
from contextlib import suppress

import anyio
import pytest
import uvloop

import taktio
from taktio import Exec, aio, gather, ops
from tests.support import caught, output_of, socket_pair, turns

VARIABLE = contextvars.ContextVar("variable")


@pytest.fixture(params=["asyncio", "uvloop", "eventloop"])
def on_asyncio(request, backend):
    return {"asyncio": asyncio.run, "uvloop": uvloop.run, "eventloop": taktio.aio.run}[request.param]


@pytest.fixture(params=["asyncio", "trio"])
def on_anyio(request, backend):
    return lambda function: anyio.run(function, backend=request.param)


async def lingering(log):
    try:
        await ops.Sleep(60)
    finally:
        await ops.Sleep(0)
        await turns(3)
        log.append("cleaned")


def test_a_plain_task_awaits_operations_on_its_own_event_loop(on_asyncio):
    async def main():
        event_loop = asyncio.get_running_loop()
        results = await asyncio.gather(
            ops.Nop(), asyncio.wait_for(ops.Call(len, "ab"), 20), asyncio.sleep(0, 3)
        )
        return results, asyncio.get_running_loop() is event_loop

    assert on_asyncio(main()) == ([None, 2, 3], True)


def test_a_program_awaits_anything_of_asyncios_and_sees_its_context(on_asyncio):
    async def program():
        queue = asyncio.Queue()
        async with asyncio.timeout(20), asyncio.TaskGroup() as group:
            group.create_task(queue.put(await asyncio.to_thread(VARIABLE.get)))
            await anyio.sleep(0)
        VARIABLE.set("the program's own")
        return await queue.get()

    async def main():
        VARIABLE.set("seen")
        return await aio.Exec(gather(program(), program())), VARIABLE.get()

    assert on_asyncio(main()) == (["seen", "seen"], "seen")


@pytest.mark.parametrize("wrap", [lambda program: program, aio.Exec], ids=["plain", "aio.Exec"])
def test_asyncios_ways_of_cancelling(on_asyncio, wrap):
    log = []

    async def fail():
        await turns(5)
        raise KeyError

    async def main():
        task = asyncio.ensure_future(wrap(lingering(log)))
        await turns(5)
        task.cancel("why")
        with pytest.raises(asyncio.CancelledError, match="why"):
            await task
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await wrap(lingering(log))
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(wrap(lingering(log)))
                group.create_task(fail())
        main.left_behind = asyncio.ensure_future(wrap(lingering(log)))
        await turns(5)

    on_asyncio(main())
    assert log == ["cleaned"] * 4


def test_a_cancelled_tasks_bytes_go_to_the_read_that_replaces_it(on_asyncio):
    async def main():
        with socket_pair() as (near, far):
            for number in range(30):
                task = asyncio.ensure_future(ops.Recv(near, 1))
                await turns(number % 3)
                far.send(b"ab")
                task.cancel()
                assert await ops.Recv(near, 1) + await aio.Exec(ops.Recv(near, 1)) == b"ab"

    on_asyncio(main())


def test_a_busy_program_does_not_starve_the_event_loop(on_asyncio):
    async def main():
        return await taktio.race(turns(10**9), asyncio.sleep(0.005, "ran"))

    assert on_asyncio(main()) == "ran"


def test_an_event_loop_closed_with_a_read_pending_takes_no_bytes(backend):
    with socket_pair() as (near, far):
        event_loop = asyncio.new_event_loop()
        abandoned = asyncio.ensure_future(ops.Recv(near, 9), loop=event_loop)
        abandoned._log_destroy_pending = False
        event_loop.run_until_complete(turns(3))
        event_loop.close()
        far.send(b"kept")
        assert Exec(ops.Recv(near, 9)) == b"kept"


def test_exec_between_two_runs_of_an_event_loop(backend):
    with socket_pair() as (near, far), asyncio.Runner() as runner:
        waiting = asyncio.ensure_future(gather(ops.Recv(near, 9), ops.Sleep(0.005)), loop=runner.get_loop())
        runner.run(turns(5))
        Exec(ops.Send(far, b"x"))
        assert runner.get_loop().run_until_complete(waiting) == [b"x", None]


def test_choosing_a_backend_for_one_program():
    async def name():
        await ops.Nop()
        return taktio.backend_info().name

    async def main():
        with taktio.open_backend("selectors") as own:
            chosen = [aio.Exec(gather(name()), backend=choice) for choice in ("selectors", "uring", own)]
            return await asyncio.gather(*chosen)

    assert asyncio.run(main()) == [["selectors"], ["uring"], ["selectors"]]


def test_exec_inside_a_running_loop_names_the_fix(host):
    async def program():
        with pytest.raises(RuntimeError, match=r"taktio\.aio\.Exec"):
            Exec(turns(1))

    host(program())


def test_asyncios_awaitables_under_blocking_exec_name_the_fix():
    event_loop = asyncio.new_event_loop()
    assert "ops.Call" in str(Exec(caught(event_loop.create_future())))
    event_loop.close()
    with pytest.raises(RuntimeError, match=r"ops\.Call"):
        Exec(asyncio.sleep(1))
    assert Exec(asyncio.sleep(0, "yielded")) == "yielded"
    with pytest.raises(RuntimeError, match=r"taktio\.Exec"):
        turns(1).send(None)


def test_anyio_scopes_cancel_operations_and_lose_nothing(on_anyio):
    async def main():
        with socket_pair() as (near, far):
            with anyio.move_on_after(0.005) as scope:
                await ops.Recv(near, 1)
            with anyio.move_on_after(0.02) as killing:
                await ops.Run(["sleep", "300"])
            far.send(b"x")
            with anyio.CancelScope() as cancelled:
                cancelled.cancel()
                with anyio.CancelScope(shield=True):
                    await turns(3)
                await ops.Sleep(60)
            return [s.cancelled_caught for s in (scope, killing, cancelled)], await ops.Recv(near, 1)

    assert on_anyio(main) == ([True] * 3, b"x")


def test_under_anyio_a_program_is_cancelled_once_so_finally_may_await(on_anyio):
    log = []

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(aio.Exec, gather(lingering(log), anyio.sleep(60)))
            await turns(10)
            group.cancel_scope.cancel()
        with pytest.raises(TimeoutError):
            async with taktio.timeout(0.002):
                await anyio.sleep(60)

    on_anyio(main)
    assert log == ["cleaned"]


def test_other_threads_submit_through_a_portal(run):
    def from_thread(portal):
        results = [portal.submit(ops.Call(len, "x" * size)).result() for size in range(3)]
        return results, type(portal.submit(ops.ReadFile("/no/such")).exception()), threading.current_thread()

    async def program():
        async with taktio.Portal() as portal:
            results, error, thread = await ops.Call(from_thread, portal)
            last = portal.submit(turns(5))
        with pytest.raises(RuntimeError, match="not open"):
            portal.submit(turns(1))
        with pytest.raises(KeyError):
            async with taktio.Portal() as portal:
                futures = [portal.submit(ops.Sleep(60))]
                await turns(5)
                futures.append(portal.submit(ops.Sleep(60)))
                raise KeyError
        assert last.done() and all(future.done() for future in futures)
        return results, error, thread is threading.current_thread()

    assert run(program()) == ([0, 1, 2], FileNotFoundError, False)


def test_an_event_loop_may_change_threads_between_operations(backend):
    event_loop, results = asyncio.new_event_loop(), []

    def on_thread(program):
        thread = threading.Thread(target=lambda: results.append(event_loop.run_until_complete(program)))
        thread.start()
        thread.join()

    for _ in range(3):
        on_thread(ops.Call(len, "ab"))
    stranded = event_loop.create_task(caught(ops.Sleep(0.05)))
    event_loop.run_until_complete(asyncio.sleep(0))
    on_thread(stranded)
    event_loop.close()
    assert results[:3] == [2, 2, 2] and "moved to another thread" in str(results[3])


def test_the_interpreter_exits_quietly(backend):
    script = """
        import asyncio, os, taktio
        asyncio.run(taktio.aio.Exec(taktio.ops.Call(int)))
        undrained = taktio.Loop()
        undrained.submit(taktio.ops.Read(os.pipe()[0], 1))
        undrained.poll()
    """
    assert output_of(script) == ""


def test_a_chosen_backend_stays_on_its_thread():
    program = ops.Call(lambda: asyncio.run(aio.Exec(ops.Call(len, "ab"))))
    assert asyncio.run(aio.Exec(program, backend="uring")) == 2


def test_timeouts_and_anyio_scopes_cross_each_other(on_anyio):
    async def slow_to_unwind():
        try:
            await ops.Sleep(60)
        finally:
            await ops.Sleep(0.03)

    async def main():
        with pytest.raises(TimeoutError):
            async with taktio.timeout(0.002), anyio.create_task_group() as group:
                group.start_soon(anyio.sleep, 60)
                await ops.Sleep(60)
        with suppress(TimeoutError), anyio.move_on_after(0.015):
            async with taktio.timeout(0.002):
                await aio.Exec(slow_to_unwind())
        await turns(5)

    on_anyio(main)
