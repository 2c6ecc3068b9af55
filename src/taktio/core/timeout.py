"""A time limit on a block."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any

from taktio.core.handle import Handle
from taktio.core.handlers import is_handled
from taktio.core.host import Host, Scope, current_host
from taktio.core.loop import Loop
from taktio.core.timers import Sleep
from taktio.core.token import Token


class Alarm(Token):
    """A timer that calls a function: far cheaper than a task that sleeps."""

    __slots__ = ("_loop", "_ring")

    def __init__(self, host: Host, sleep: Sleep, ring: Callable[[BaseException | None], None]) -> None:
        self._bind(sleep)
        self._ring: Any = ring
        self._loop: Loop = host.io_loop()
        self._loop.begin(self)
        host.nudge()

    def cancel(self) -> None:
        self._ring = None
        self._loop.withdraw(self)

    def _wake(self) -> None:
        if self._ring is not None:
            self._loop.ready.append(self)

    def _resume(self) -> None:
        if self._ring is not None:
            self._ring(self.error)


class timeout:
    """`async with timeout(seconds)` cancels its block after that long, and raises `TimeoutError`.

    None means no limit. The limit is an `ops.Sleep`, so handlers see it, and so does a journal.
    """

    __slots__ = ("_failure", "_scope", "_sleep", "_timer")

    def __init__(self, seconds: float | None) -> None:
        self._sleep = None if seconds is None else Sleep(seconds)
        self._scope: Scope | None = None
        self._timer: Any = None
        self._failure: BaseException | None = None

    async def __aenter__(self) -> None:
        if self._scope is not None:
            raise RuntimeError("this timeout is already in use; make a new one for each block")
        if self._sleep is not None:
            host = current_host()
            self._scope = host.scope()
            if is_handled(self._sleep):
                self._timer = host.spawn(self._sleep, self._slept)
            else:
                self._timer = Alarm(host, self._sleep, self._expire)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._scope is None or self._sleep is None:
            return
        scope, timer = self._scope, self._timer
        self._scope = self._timer = None
        timer.cancel()
        if scope.leave(error):
            raise self._failure or TimeoutError(f"timed out after {self._sleep.seconds:g} s") from error

    def _slept(self, timer: Handle[None]) -> None:
        if timer is self._timer and not timer.cancelled():
            self._expire(timer.exception())

    def _expire(self, failure: BaseException | None) -> None:
        if self._scope is not None:
            self._failure = failure
            self._scope.cancel()
