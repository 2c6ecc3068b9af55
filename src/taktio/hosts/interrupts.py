"""Exceptions out of signal handlers: Ctrl-C's, or the `SystemExit` of a handler for SIGTERM.

A program's own code is interrupted where it stands, even in a busy loop. taktio's code is not, since
that could lose a token or leave a lock held. There the handler still runs at once, but its exception
is held, and raised by the host at a point from which every program can unwind.

Python has no hook for that, and a program may set a handler at any time. So once the main thread has
run a program, its handlers are wrapped, now and whenever one is set. `signal.signal` and
`signal.getsignal` still give back the handlers themselves. This is the one use of `_signal`.

The wrapping stays, because a guest is not told when asyncio or trio stops, and because redoing it for
each `Exec` or `Loop.poll` would cost a good part of a small one. Outside taktio's code it changes nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` calls these by name, however it was imported.
import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from signal import set_wakeup_fd
from threading import get_ident, main_thread
from types import FrameType
from typing import Any

from taktio.core.fiber import running
from taktio.core.loop import Proactor
from taktio.core.programs import running_event_loop
from taktio.core.scheduler import Handle
from taktio.hosts.loops import in_trio, thread

INTERRUPTS_MAX = 3  # At this many, stop waiting for programs to unwind.
_PROTECTED = ("taktio.core", "taktio.ops", "taktio.backends", "taktio.hosts", "taktio.durable")
_EVENT_LOOPS = ("asyncio", "uvloop", "trio")
_TRIO_USES = ("attr", "outcome", "sniffio", "sortedcontainers")

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_active: list[Interrupts] = []
_main = 0  # The main thread's id, once its handlers are wrapped.


class Interrupts:
    """While a loop is turned inside this block, exceptions that it is unsafe to raise collect in `held`.

    With `waits`, a signal also ends the loop's wait if it comes just before it, or goes to another thread.
    """

    __slots__ = ("_outer_fd", "_waits", "_wakeup_fd", "count", "held", "raised")

    def __init__(self, loop: Proactor, *, waits: bool) -> None:
        self.held: list[BaseException] = []
        self.raised: BaseException | None = None  # The last that was not held.
        self.count = 0
        self._waits = waits
        self._wakeup_fd = loop.backend.wakeup_fd()
        self._outer_fd: int | None = None

    def __enter__(self) -> Interrupts:
        if guard_handlers():
            _active.append(self)
            if self._waits and self._wakeup_fd is not None:
                self._outer_fd = set_wakeup_fd(self._wakeup_fd, warn_on_full_buffer=False)
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        if self in _active:
            if self._outer_fd is not None:
                set_wakeup_fd(self._outer_fd)
            _active.remove(self)
        if self.held and kind is None:
            raise self.held[0]

    def hold(self, error: BaseException, frame: FrameType | None) -> bool:
        if running() is None and (running_event_loop() is None or asyncio.current_task() is None):
            unsafe = self._wakeup_fd is not None  # Without one, only raising can end the backend's wait.
        else:
            unsafe = _is_protected(frame)
        if not unsafe or self.count + 1 >= INTERRUPTS_MAX:
            self.raised = error
            return False
        self.count += 1
        self.held.append(error)
        if self._wakeup_fd is not None:
            with suppress(OSError):  # It is full, and so readable already.
                os.write(self._wakeup_fd, b"\0")
        return True


def pass_on_interrupt(task: Handle[Any]) -> None:
    """If a handler's exception ended this task, which no other awaits, have the loop raise it."""
    if _active and (error := task.exception()) is not None and error is _active[-1].raised:
        _active[-1].held.append(error)


class _GuardedHandler:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not (_active[-1].hold(error, frame) if _active else _hold_for_host(error, frame)):
                raise


def _hold_for_host(error: BaseException, frame: FrameType | None) -> bool:
    if not _is_protected(frame):
        return False
    if (event_loop := running_event_loop()) is not None:
        hosts = [host for host in thread.asyncio_hosts if host.event_loop is event_loop]
        return any(host.raise_soon(error, in_taktio=_is_protected(frame, ())) for host in hosts)
    on_trio = sys.modules.get("taktio.hosts.on_trio")
    return on_trio is not None and in_trio(in_task=False) and on_trio.raise_soon(error)


def _is_protected(frame: FrameType | None, packages: tuple[str, ...] = _EVENT_LOOPS) -> bool:
    """Whether `frame` is ours or one of these packages', or a library's that is working for them."""
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in packages or module.startswith(_PROTECTED):
            return True
        if package in _EVENT_LOOPS or not (package in sys.stdlib_module_names or package in _TRIO_USES):
            return False
        frame = frame.f_back
    return False


def guard_handlers() -> bool:
    """Wrap the signal handlers, once. False on any thread but the main one, which alone runs them."""
    global _main
    if _main:
        return get_ident() == _main
    if get_ident() == main_thread().ident:
        _main = get_ident()
        _signal.signal, _signal.getsignal = _set_guarded, _get_unguarded
        for number in range(1, _signal.NSIG):
            if callable(handler := _get_handler(number)):
                _wrap_in_place(number, handler)
    return get_ident() == _main


def _wrap_in_place(number: int, handler: Any) -> None:
    """Setting a handler also resets the kernel's record, and with it `signal.siginterrupt`'s choice."""
    if handler is not _signal.default_int_handler:
        with suppress(ImportError):  # Python can be built without it.
            import ctypes

            sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
            sigaction(number, None, action)
            _set_guarded(number, handler)
            sigaction(number, action, None)
            return
    _set_guarded(number, handler)


def _set_guarded(number: int, handler: Any, /) -> Any:
    return _unguarded(_set_handler(number, _GuardedHandler(handler) if callable(handler) else handler))


def _get_unguarded(number: int, /) -> Any:
    return _unguarded(_get_handler(number))


def _unguarded(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _GuardedHandler) else handler


def _after_fork() -> None:
    global _main
    _main = _main and get_ident()
    while _active:
        _active[-1].held.clear()
        _active[-1].__exit__()


os.register_at_fork(after_in_child=_after_fork)
