"""Trying again."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import isawaitable
from math import inf
from random import SystemRandom
from typing import Any, TypeVar

from taktio import Op, ops
from taktio.core.lowlevel import discard, duration
from taktio.durable.errors import OutcomeUnknown, RunHalted

T = TypeVar("T")

_jitter = SystemRandom()  # It needs no recording: a journal keeps when a sleep ends, not its length.
_PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 529})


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
    `ConnectionError`, `TimeoutError`, an HTTP status such as 429 or 503, and any error whose
    `retry_after` is set.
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
        """Await an operation, or `work(*args)`, until it succeeds. The last error is raised as it is."""
        if not isinstance(work, Op) and isawaitable(work):
            discard(work)
            raise TypeError("a coroutine runs only once; write retry.run(f, x), not retry.run(f(x))")
        series = Series(work)
        while True:
            restore = SERIES.set(series)
            try:
                return await (work if isinstance(work, Op) else work(*args))
            except Exception as error:
                if series.attempt >= self.attempts or not self._covers(error):
                    raise
                seconds = self._wait(series.attempt, error)
            finally:
                with suppress(ValueError):  # The garbage collector closes a coroutine in some other context.
                    SERIES.reset(restore)
            await ops.Sleep(seconds)
            series.attempt += 1

    def _covers(self, error: Exception) -> bool:
        if isinstance(error, (RunHalted, OutcomeUnknown)):
            return False
        if self.on is not None:
            return isinstance(error, self.on)
        models = sys.modules.get("taktio.agents.errors")
        if models is not None and isinstance(error, models.ModelError):
            return isinstance(error, models.TransientError)
        if (response := _response(error)) is not None:
            return response.status in _PASSING_STATUSES
        return isinstance(error, (ConnectionError, TimeoutError)) or _retry_after(error) is not None

    def _wait(self, attempt: int, error: Exception) -> float:
        backoff = min(self.cap, self.base * 2.0 ** min(attempt - 1, 64))
        if (told := _retry_after(error)) is not None:
            return told + _jitter.uniform(0, min(backoff, told) / 4)  # Others were told the same time.
        return _jitter.uniform(backoff / 2, backoff)


def _response(error: Exception) -> Any:
    http = sys.modules.get("taktio.http.errors")
    return error.response if http is not None and isinstance(error, http.StatusError) else None  # type: ignore[attr-defined,unused-ignore]


def _retry_after(error: Exception) -> float | None:
    response = _response(error)
    seconds = getattr(error, "retry_after", None) if response is None else _header_seconds(response.headers)
    return seconds if isinstance(seconds, (int, float)) and 0 <= seconds < inf else None


def _header_seconds(headers: Any) -> float | None:
    from email.utils import parsedate_to_datetime as parse

    text = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, TypeError):  # A date, which only the server's own clock can measure.
        return max(0.0, (parse(text) - parse(headers.get("date", ""))).total_seconds())
    return None
