import asyncio
import contextvars
import threading
from functools import partial

from taktio import Exec, gather, ops, race
from taktio.ops import threads
from tests.support import caught, until

VARIABLE = contextvars.ContextVar("variable")


def test_blocking_functions_run_together_off_the_loop(run):
    barrier = threading.Barrier(5, timeout=20)
    assert sorted(run(gather(*[ops.Call(barrier.wait)] * 5))) == [0, 1, 2, 3, 4]


def test_any_kind_of_asyncio_function(run):
    async def uses_asyncio(value):
        async with asyncio.timeout(20):
            await asyncio.sleep(0)
            await ops.Nop()
        return value

    functions = [uses_asyncio, partial(uses_asyncio), lambda value: uses_asyncio(value)]
    assert run(gather(*(ops.Call(function, 7) for function in functions))) == [7, 7, 7]


def test_context_variables_and_errors_cross_over(host):
    async def read():
        return VARIABLE.get()

    async def fail():
        raise KeyError

    async def program():
        VARIABLE.set("seen")
        errors = await gather(*(caught(ops.Call(*call)) for call in [(fail,), (int, "x"), (next, iter(()))]))
        return await gather(ops.Call(VARIABLE.get), ops.Call(read)), [type(error) for error in errors]

    assert host(program()) == (["seen", "seen"], [KeyError, ValueError, RuntimeError])


def test_cancelling_unwinds_a_coroutine_and_abandons_a_thread(run):
    log, release = [], threading.Event()

    async def lingering():
        try:
            log.append("coroutine")
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0)
            log.append("cleaned")

    def blocked():
        log.append("thread")
        release.wait(50)

    run(race(ops.Call(lingering), ops.Call(blocked), until(lambda: len(log) == 2)))
    release.set()
    assert log[2:] == ["cleaned"]


def test_a_called_function_may_itself_call_exec():
    assert Exec(ops.Call(Exec, ops.Call(len, "four"))) == 4


def test_a_function_that_raises_blocking_io_error_is_called_once(run):
    calls = []

    def busy():
        calls.append(True)
        raise BlockingIOError

    assert isinstance(run(caught(ops.Call(busy))), BlockingIOError) and calls == [True]


def test_abandoned_calls_do_not_use_up_the_pool():
    started, release = [], threading.Event()
    stuck = ops.Call(lambda: started.append(True) or release.wait(50))
    try:
        Exec(race(gather(*[stuck] * 128), until(lambda: len(started) == 128)))
        assert Exec(race(ops.Call(len, "ab"), ops.Sleep(20))) == 2
    finally:
        release.set()


def test_a_full_pool_of_calls_can_make_calls_of_their_own(monkeypatch):
    def nested(depth):
        return depth and 1 + Exec(ops.Call(nested, depth - 1))

    monkeypatch.setattr(threads, "_pool", threads.ThreadPool(1))
    assert nested(3) == 3


def test_a_full_pool_of_calls_does_not_hold_up_files():
    async def read():
        await until(lambda: len(started) == 128)
        try:
            return await race(ops.ReadFile(__file__), ops.Sleep(20))
        finally:
            release.set()

    started, release = [], threading.Event()
    stuck = ops.Call(lambda: started.append(True) or release.wait(50))
    assert b"hold_up_files" in Exec(gather(read(), *[stuck] * 128))[0]
