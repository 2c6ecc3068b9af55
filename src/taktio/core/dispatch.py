"""Serving operations by non-blocking attempts, and the waits between attempts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

from taktio.core.handlers import Handler
from taktio.core.op import Op
from taktio.core.timers import Sleep

_jitter = Random()  # Its own generator, so that a seeded program's draws stay the same.


class Backoff:
    """Growing waits between attempts at something that gives no signal when it is ready.

    The waits grow in blocks: block n makes n waits of n times `base`. Each is off by up to 12.5%.

    Args:
        base: The first wait, in seconds. Zero or less means the default.
        cap: The longest wait, in seconds. Zero or less means the default.
    """

    def __init__(self, base: float = 0.0005, cap: float = 0.1) -> None:
        self._base = base if base > 0 else 0.0005
        self._cap = cap if cap > 0 else 0.1
        self.reset()

    def reset(self) -> None:
        """Go back to the shortest wait, as after an attempt that made progress."""
        self._block = 1
        self._waits = 0

    @property
    def seconds(self) -> float:
        """The length of the next wait, before jitter."""
        return min(self._block * self._base, self._cap)

    async def wait(self) -> None:
        """Sleep for the next wait."""
        seconds = self.seconds * _jitter.uniform(0.875, 1.125)
        self._waits += 1
        if self._waits == self._block:
            self._block, self._waits = self._block + 1, 0
        await Sleep(seconds)


class Dispatcher(Protocol):
    """Makes one attempt at one operation, and never waits. A plain function will do as well."""

    def dispatch(self, op: Any, /) -> Any:
        """Return the result, `More(result)`, or `NotImplemented` to pass the operation on.

        Raise `BlockingIOError` to be asked again later, or anything else to fail the operation.
        """


Dispatching = Dispatcher | Callable[[Any], Any]


@dataclass(frozen=True, slots=True)
class More:
    """A dispatcher's result for an operation that has further results to give.

    Args:
        value: This result.
    """

    value: Any


def attempt_of(dispatcher: Dispatching) -> Callable[[Any], Any]:
    attempt: Any = getattr(dispatcher, "dispatch", dispatcher)
    if not callable(attempt):
        raise TypeError(f"expected a dispatcher with a dispatch(op) method, got {type(dispatcher).__name__}")
    return attempt  # type: ignore[no-any-return]


def handlers_for(dispatcher: Dispatching) -> dict[type, Handler]:
    attempt = attempt_of(dispatcher)

    async def serve(op: Op[Any]) -> Any:
        backoff = None
        while True:
            try:
                result = attempt(op)
                break
            except BlockingIOError:
                backoff = backoff or Backoff()
            await backoff.wait()
        if result is NotImplemented:
            return await op
        return result.value if isinstance(result, More) else result

    return {Op: serve}
