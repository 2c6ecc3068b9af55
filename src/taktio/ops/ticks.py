"""A steady beat."""

from __future__ import annotations

from typing import Self

from taktio.core.timers import Now, Sleep, duration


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
