"""Ctrl-C under a blocking loop.

A program's own code is interrupted where it stands, even in a busy loop. taktio's code is not,
since that could lose a token: there the signal is noted, and the loop cancels its programs.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enum lookups, at twice a small Exec's cost.
import os
import sys
from types import FrameType

from taktio.core.fiber import running
from taktio.core.loop import Proactor

INSISTENCE = 3  # At this many, stop waiting for programs to unwind.
_PROTECTED = ("taktio.core", "taktio.ops", "taktio.backends", "taktio.hosts", "taktio.durable")


class Interrupts:
    __slots__ = ("_installed", "_wakeup_fd", "_woken_by", "count")

    def __init__(self, loop: Proactor) -> None:
        self.count = 0
        self._installed = False
        self._woken_by = loop.backend.wakeup_fd()
        self._wakeup_fd: int | None = None

    def __enter__(self) -> Interrupts:
        try:
            if self._woken_by is not None:
                # Wakes the wait even for a signal that comes just before it, or goes to another thread.
                self._wakeup_fd = _signal.set_wakeup_fd(self._woken_by, warn_on_full_buffer=False)
            if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
                _signal.signal(_signal.SIGINT, self._handle)
                self._installed = True
            _active.append(self)
        except ValueError:  # Not the main thread, so no signals.
            pass
        return self

    def __exit__(self, *_: object) -> None:
        if self not in _active:
            return
        _active.remove(self)
        if self._wakeup_fd is not None:
            _signal.set_wakeup_fd(self._wakeup_fd)
        if self._installed and _signal.getsignal(_signal.SIGINT) == self._handle:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Outside a program, only raising can end the wait of a backend that has no wake-up descriptor.
        unsafe = self._woken_by is not None if running() is None else _in_taktio(frame)
        if not unsafe or self.count + 1 >= INSISTENCE:
            raise KeyboardInterrupt
        self.count += 1


_active: list[Interrupts] = []


def _after_fork() -> None:
    while _active:
        _active[-1].__exit__()


os.register_at_fork(after_in_child=_after_fork)


def _in_taktio(frame: FrameType | None) -> bool:
    """Whether `frame` is ours, or the standard library's working for us."""
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in sys.stdlib_module_names:
            return module.startswith(_PROTECTED)
        frame = frame.f_back
    return False
