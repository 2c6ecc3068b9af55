"""Each thread's loops. They last as long as the thread, so that `Exec` never waits for a new ring."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from taktio.backends.choice import new_backend, resolve
from taktio.core import fiber
from taktio.core.backend import Backend
from taktio.core.loop import Proactor
from taktio.core.programs import running_event_loop

BackendChoice = str | Backend

# The loop that `aio.Exec` chose for its program, where that is not the default one, and on which thread.
CHOSEN: ContextVar[tuple[Proactor, int] | None] = ContextVar("taktio.loop", default=None)


class _ThreadLoops:
    def __init__(self) -> None:
        self.by_name: dict[tuple[tuple[str, str], bool], Proactor] = {}
        self.asyncio_hosts: list[Any] = []
        self._process = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Runs on the owning thread as it exits, while the kernel can still finish its requests."""
        if is_finalizing() or self._process != os.getpid():
            return
        for host in self.asyncio_hosts:
            host.retire()
        for loop in self.by_name.values():
            loop.backend.close()


class _ThreadHosts(threading.local):
    def __init__(self) -> None:
        self.loops = _ThreadLoops()
        self.asyncio_host: Any = None  # For the default loop, and the event loop that ran last.
        self.asyncio_hosts = self.loops.asyncio_hosts


thread = _ThreadHosts()


def loop_for(backend: BackendChoice, *, watched: bool = True) -> Proactor:
    """Event loops share one, whose descriptor they watch. `Exec` has another, and waits in it."""
    if isinstance(backend, Backend):
        return Proactor(backend)
    key = resolve(backend), watched
    loops = thread.loops.by_name
    loop = loops.get(key)
    if loop is None or loop.failed is not None:
        loop = loops[key] = Proactor(new_backend(backend))
    return loop


def is_blocking(loop: Proactor) -> bool:
    """Whether this is `Exec`'s own, and so no other library has work for its thread."""
    unwatched = [each for (_, watched), each in thread.loops.by_name.items() if not watched]
    return loop in unwatched and running_event_loop() is None


def abandon(loop: Proactor) -> None:
    """Stop sharing a loop that was left with programs on it."""
    loops = thread.loops.by_name
    for key in [key for key in loops if loops[key] is loop]:
        del loops[key]


def forget_closed_event_loops() -> list[Proactor]:
    """Gives their loops, whose next tick tells the kernel of what was cancelled."""
    hosts = thread.asyncio_hosts
    closed = [host for host in hosts if host.event_loop.is_closed()]
    for host in closed:
        hosts.remove(host)
        host.cancel_leftovers()
        thread.asyncio_host = None
    return [host.loop for host in closed]


def detach(host: Any) -> None:
    """Let go of a host whose backend was passed in, and is its owner's again."""
    host.detach()
    if host in thread.asyncio_hosts:
        thread.asyncio_hosts.remove(host)


def in_trio(*, in_task: bool = True) -> bool:
    trio = sys.modules.get("trio")
    if trio is None:
        return False
    try:
        (trio.lowlevel.current_task if in_task else trio.lowlevel.current_trio_token)()
    except (AttributeError, RuntimeError):  # Another thread is still importing it, or it is not running here.
        return False
    return True


def _after_fork() -> None:
    fiber.forget()
    CHOSEN.set(None)
    thread.__init__()  # type: ignore[misc]


os.register_at_fork(after_in_child=_after_fork)
