"""Trying again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeVar

from taktio import Op, ops
from taktio._guard import backoff, is_transient
from taktio.core.lowlevel import Bound, discard, duration
from taktio.durable.errors import OutcomeUnknown, RunHalted
from taktio.durable.operations import own_step

T = TypeVar("T")


@dataclass(slots=True)
class Series:
    """The tries at one thing. From it a journal numbers attempts, and gives them all one key."""

    op: object
    attempt: int = 1
    origin: int | None = None  # The step that the first try was.


SERIES: ContextVar[Series | None] = ContextVar("taktio.durable.series", default=None)


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Up to `attempts` tries, with waits that double from `base` to `cap` seconds, less up to half.

    `on` is the exception classes to retry. By default they are a model's `TransientError`,
    `ConnectionError`, `TimeoutError`, an HTTP status such as 429 or 503, the same failures from the
    vendors' SDKs and httpx, and any error whose `retry_after` is set.
    """

    attempts: int = 5
    base: float = 1.0
    cap: float = 60.0
    on: type[Exception] | tuple[type[Exception], ...] | None = None

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise ValueError(f"attempts must be a whole number, at least 1, not {self.attempts!r}")
        duration(self.base, "base")
        duration(self.cap, "cap")

    async def run(self, work: Op[T] | Callable[..., Awaitable[T]], /, *args: Any) -> T:
        """Await an operation, or `work(*args)`, until it succeeds. The last error is raised as it is.

        The tries at an operation, or at a function that `as_step` made, share one idempotency key and the
        steps that have finished inside it. Any other function's steps are new each time.
        """
        if not isinstance(work, Op) and isawaitable(work):
            discard(work)
            raise TypeError("a coroutine runs only once; write retry.run(f, x), not retry.run(f(x))")
        work = own_step(work, args) or work
        series = Series(work)
        while True:
            try:
                with Bound(SERIES, series):
                    return await (work if isinstance(work, Op) else work(*args))
            except Exception as error:
                if series.attempt >= self.attempts or not self._covers(error):
                    raise
                seconds = backoff(series.attempt, error, base=self.base, cap=self.cap)
            await ops.Sleep(seconds)
            series.attempt += 1

    def _covers(self, error: Exception) -> bool:
        if isinstance(error, (RunHalted, OutcomeUnknown)):
            return False
        return is_transient(error) if self.on is None else isinstance(error, self.on)
