"""Which event loop this process can have: ours, else uvloop's, else asyncio's."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from taktio.backends.uring.backend import UringBackend
from taktio.core.backend import Backend
from taktio.core.programs import running_event_loop
from taktio.hosts.loops import loop_for

T = TypeVar("T")


class EventLoopChoice(NamedTuple):
    name: str  # "taktio", "uvloop" or "asyncio".
    reason: str
    make: Callable[[], asyncio.AbstractEventLoop]


def is_native(backend: Backend) -> bool:
    return isinstance(backend, UringBackend) and backend.ring.name == "native"


def choose_event_loop() -> EventLoopChoice:
    """What `new_event_loop` gives on this thread, and why."""
    backend: Any = loop_for("auto", watched=False).backend
    if is_native(backend):
        loop = import_module("taktio.hosts.eventloop.loop")
        return EventLoopChoice("taktio", "it runs on the native ring", loop.EventLoop)
    reason = f"taktio's own needs the native ring, and {backend.reason}"
    if find_spec("uvloop") is not None:
        return EventLoopChoice("uvloop", reason, import_module("uvloop").new_event_loop)
    # Not `asyncio.new_event_loop`: that asks the policy, which may be the one asking us.
    return EventLoopChoice("asyncio", f"{reason}; `pip install uvloop` is faster", asyncio.SelectorEventLoop)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Make an asyncio event loop that runs on io_uring.

    Pass this function wherever a loop factory is asked for, as in `asyncio.Runner(loop_factory=...)` or
    `uvicorn --loop taktio.aio:new_event_loop`. Where the native ring cannot be had, it gives uvloop's
    loop if that is installed, and otherwise asyncio's. `taktio doctor` says which.
    """
    return choose_event_loop().make()


def run(coroutine: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Run a coroutine as `asyncio.run` does, on a loop from `new_event_loop`, and return its result.

    Args:
        coroutine: The program's main coroutine.
        debug: Whether the loop runs in asyncio's debug mode. By default the environment decides.
    """
    if running_event_loop() is not None:
        raise RuntimeError(
            "taktio.aio.run() cannot be called from a running event loop; await the coroutine instead"
        )
    try:
        with asyncio.Runner(debug=debug, loop_factory=_new_current_loop) as runner:
            return runner.run(coroutine)
    finally:
        asyncio.set_event_loop(None)


def _new_current_loop() -> asyncio.AbstractEventLoop:
    loop = new_event_loop()
    asyncio.set_event_loop(loop)  # As `asyncio.run` does, and a `Runner` with a factory does not.
    return loop
