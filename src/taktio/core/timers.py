"""The operations on time, and the heap that orders them. The clock itself is the backend's."""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from math import inf
from typing import Any, final

from taktio.core.op import Primitive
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

    __slots__ = ("heap", "live", "serial")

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
