"""Exceptions out of signal handlers: Ctrl-C's, or the `SystemExit` of a handler for SIGTERM.

A program's own code is interrupted where it stands, even in a busy loop. taktio's code is not, since
that could lose a token or leave a lock held. There the handler still runs at once, but its exception
is held, and raised by the host at a point from which every program can unwind.

Python has no hook for that, and a program may set a handler at any time. So while a host serves the main
thread, its handlers are wrapped, and `_signal.signal` is replaced to wrap those set meanwhile.
`signal.signal` and `signal.getsignal` still give back the handlers themselves. All of it is undone when
the last host leaves: as `Exec` returns, or as the event loop that taktio is a guest of closes.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` calls these by name, however it was imported.
import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import compress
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
_PROTECTED = tuple(f"taktio.{name}" for name in ("core", "ops", "backends", "hosts", "_guard", "durable"))
_EVENT_LOOPS = ("asyncio", "uvloop", "trio")
_TRIO_USES = ("attr", "outcome", "sniffio", "sortedcontainers")

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_active: list[Interrupts] = []
_SIGNALS = tuple(range(1, _signal.NSIG))
_main = main_thread().ident
_guards: set[object] = set()  # Who needs the handlers wrapped.
_wrapped: set[int] = set()


class Interrupts:
    """While a loop is turned inside this block, exceptions that it is unsafe to raise collect in `held`."""

    __slots__ = ("_outer_fd", "_wakeup_fd", "count", "held", "raised")

    def __init__(self, loop: Proactor) -> None:
        self.held: list[BaseException] = []
        self.raised: BaseException | None = None  # The last that was not held.
        self.count = 0
        self._wakeup_fd = loop.backend.wakeup_fd()
        self._outer_fd: int | None = None

    def __enter__(self) -> Interrupts:
        if get_ident() == _main:
            try:
                _active.append(self)
                guard_handlers(self)
            except BaseException as error:  # From a handler that was not wrapped yet.
                self.__exit__(error)
                raise
        return self

    def prepare_to_wait(self) -> None:
        """Have a signal end the loop's wait even if it comes just before it, or goes to another thread."""
        if self._wakeup_fd is not None and self in _active:
            self._outer_fd = set_wakeup_fd(self._wakeup_fd, warn_on_full_buffer=False)

    def __exit__(self, kind: object = None, *_: object) -> None:
        if self in _active:
            try:
                if self._outer_fd is not None:
                    self._hand_wakeups_to(self._outer_fd)
                release_handlers(self)
            finally:
                _active.remove(self)
        if self.held and kind is None:
            raise self.held[0]

    def _hand_wakeups_to(self, fd: int) -> bool:
        """Unless the program has chosen a descriptor of its own meanwhile, and may have closed `fd`."""
        try:
            found = set_wakeup_fd(fd)
        except (OSError, ValueError):
            found = set_wakeup_fd(-1)
        if found != self._wakeup_fd:
            set_wakeup_fd(found)
        return found == self._wakeup_fd

    def forward(self, number: int) -> None:
        """A stopped event loop learns of its signals from the descriptor that ours has displaced."""
        if self._outer_fd is not None and self._outer_fd >= 0 and self._hand_wakeups_to(self._outer_fd):
            with suppress(OSError):
                os.write(self._outer_fd, bytes([number]))
            self.prepare_to_wait()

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
    __slots__ = ("handler",)

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            if _active:
                _active[-1].forward(number)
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


def guard_handlers(guard: object) -> None:
    """Wrap the signal handlers until `release_handlers(guard)`. Only the main thread runs them."""
    if get_ident() != _main:
        return
    _guards.add(guard)
    if _signal.signal is not _set_guarded:
        _signal.signal, _signal.getsignal = _set_guarded, _get_unguarded
        for number in compress(_SIGNALS, map(_get_handler, _SIGNALS)):  # SIG_DFL is 0.
            if callable(handler := _get_handler(number)):
                _wrapped.add(number)
                _replace(number, _GuardedHandler(_unguarded(handler)))


def release_handlers(guard: object) -> None:
    _guards.discard(guard)
    if not _guards and get_ident() == _main:
        _signal.signal, _signal.getsignal = _set_handler, _get_handler
        while _wrapped:
            if type(wrapper := _get_handler(number := _wrapped.pop())) is _GuardedHandler:
                _replace(number, wrapper.handler)


def _replace(number: int, handler: Any) -> None:
    """Setting a handler also resets the kernel's record, and with it `signal.siginterrupt`'s choice."""
    if _unguarded(handler) is _signal.default_int_handler or (found := _sigaction()) is None:
        _set_handler(number, handler)
    else:
        sigaction, action = found[0], found[1]()
        sigaction(number, None, action)
        _set_handler(number, handler)
        sigaction(number, action, None)


@cache
def _sigaction() -> Any:
    """The C function, and the type of a buffer for its record."""
    with suppress(ImportError):  # Python can be built without it.
        import ctypes

        return ctypes.CDLL(None).sigaction, ctypes.c_char * 512


def _set_guarded(number: int, handler: Any, /) -> Any:
    previous = _set_handler(number, _GuardedHandler(handler) if callable(handler) else handler)
    _wrapped.add(number)
    return _unguarded(previous)


def _get_unguarded(number: int, /) -> Any:
    return _unguarded(_get_handler(number))


def _unguarded(handler: Any) -> Any:
    return handler.handler if type(handler) is _GuardedHandler else handler


def _after_fork() -> None:
    global _main
    _main = get_ident()
    _guards.clear()
    release_handlers(None)
    while _active:
        _active[-1].held.clear()
        _active[-1].__exit__()


os.register_at_fork(after_in_child=_after_fork)
