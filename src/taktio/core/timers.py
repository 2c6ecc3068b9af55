"""The operations on time, the heap that orders them, and time limits. The clock itself is the backend's."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf
from types import TracebackType
from typing import Any, Self, final

from taktio.core.op import Host, Primitive, Scope, current_host, is_handled
from taktio.core.scheduler import Handle, Scheduler
from taktio.core.token import Token


def duration(seconds: Any, name: str) -> float:
    if not isinstance(seconds, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {type(seconds).__name__}")
    if not seconds >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {seconds!r}")
    return float(seconds)


@final
class Sleep(Primitive[None]):
    """Wait for at least `seconds`."""

    __slots__ = ("seconds",)
    __match_args__ = ("seconds",)

    def __init__(self, seconds: float) -> None:
        self.seconds = duration(seconds, "Sleep's time")

    def undo(self, result: None) -> bool:
        return True


@final
class Now(Primitive[float]):
    """The time in seconds: since the Unix epoch or, with `monotonic`, on the clock that `Sleep` uses."""

    __slots__ = ("monotonic",)
    __match_args__ = ("monotonic",)

    def __init__(self, *, monotonic: bool = False) -> None:
        self.monotonic = monotonic

    def undo(self, result: float) -> bool:
        return True


class Timers:
    """Tokens by deadline. One that settles early stays in the heap until it is worth sweeping out."""

    def __init__(self) -> None:
        self.heap: list[tuple[float, int, Token]] = []
        self.live = 0
        self.serial = 0  # Equal deadlines expire in the order they were set.

    def add(self, deadline: float, token: Token) -> None:
        self.serial += 1
        self.live += 1
        heappush(self.heap, (deadline, self.serial, token))

    def dropped(self) -> None:
        """Note that one of the tokens has been settled early."""
        self.live -= 1
        if not self.live:
            self.heap.clear()
        elif len(self.heap) > 2 * self.live + 64:
            self.heap = [entry for entry in self.heap if not entry[2].settled]
            heapify(self.heap)

    def earliest(self) -> float:
        while self.heap:
            deadline, _, token = self.heap[0]
            if not token.settled:
                return deadline
            heappop(self.heap)
        return inf

    def pop_due(self, now: float) -> Token | None:
        if not self.live or self.earliest() > now:
            return None
        self.live -= 1
        return heappop(self.heap)[2]


class Alarm(Token):
    """A timer that calls a function: far cheaper than a task that sleeps."""

    def __init__(self, host: Host, sleep: Sleep, callback: Callable[[BaseException | None], None]) -> None:
        self._bind(sleep)
        self._callback: Any = callback
        self._loop: Scheduler = host.io_loop()
        self._loop.begin(self)
        host.request_tick()

    def cancel(self) -> None:
        self._callback = None
        self._loop.withdraw(self)

    def _wake(self) -> None:
        if self._callback is not None:
            self._loop.ready.append(self)

    def _resume(self) -> None:
        if self._callback is not None:
            self._callback(self.error)


class timeout:
    """`async with timeout(seconds)` cancels its block after that long, and raises `TimeoutError`.

    The limit is an `ops.Sleep`, so handlers see it, and so does a journal.

    Args:
        seconds: The limit, or None for none.
    """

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


class ticks:
    """Iterate every `seconds`, without drift. Gives the beat's number; beats that were missed are skipped."""

    def __init__(self, seconds: float) -> None:
        self._seconds = duration(seconds, "the interval")
        if not self._seconds:
            raise ValueError("the interval must be more than zero seconds")
        self._start: float | None = None
        self._beat = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        now = await Now(monotonic=True)
        if self._start is None:
            self._start = now
        beat = max(self._beat, int((now - self._start) / self._seconds)) + 1
        await Sleep(max(0.0, self._start + beat * self._seconds - now))
        self._beat = beat
        return beat
