"""Waits between attempts at something that gives no signal when it is ready."""

from random import Random

from taktio.core.timers import Sleep

_jitter = Random()  # Its own generator, so that a seeded program's draws stay the same.


class Backoff:
    """Grows in blocks: block n makes n waits of n times `base`, up to `cap`, each off by up to 12.5%."""

    def __init__(self, base: float = 0.0005, cap: float = 0.1) -> None:
        self._base = base if base > 0 else 0.0005
        self._cap = cap if cap > 0 else 0.1
        self.reset()

    def reset(self) -> None:
        self._block = 1
        self._waits = 0

    @property
    def seconds(self) -> float:
        """The length of the next wait, before jitter."""
        return min(self._block * self._base, self._cap)

    async def wait(self) -> None:
        seconds = self.seconds * _jitter.uniform(0.875, 1.125)
        self._waits += 1
        if self._waits == self._block:
            self._block, self._waits = self._block + 1, 0
        await Sleep(seconds)
