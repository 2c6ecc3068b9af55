import asyncio
import inspect

import pytest

import taktio
from tests.conftest import CHOSEN


@pytest.fixture
def loop(monkeypatch):
    """taktio's event loop. Whatever reaches its exception handler fails the test."""
    if "native" not in CHOSEN:
        pytest.skip("the event loop needs the native ring")
    monkeypatch.setenv("TAKTIO_BACKEND", "uring")
    monkeypatch.setenv("TAKTIO_RING", "native")
    with asyncio.Runner(loop_factory=taktio.aio.new_event_loop) as runner:
        loop = runner.get_loop()
        assert type(loop).__module__.startswith("taktio")
        loop.reported = []
        loop.set_exception_handler(lambda _, context: loop.reported.append(context))
        yield loop
    assert not loop.reported


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An `async def` test runs on the `loop` that it asks for."""
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        names = inspect.signature(test).parameters
        pyfuncitem.funcargs["loop"].run_until_complete(test(*[pyfuncitem.funcargs[name] for name in names]))
        return True
    return None
