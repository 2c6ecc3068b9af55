"""The contract between a loop and whatever performs its operations."""

from __future__ import annotations

import enum
from time import monotonic, time
from typing import Any, Self

from taktio.core.token import Token


class Outcome(enum.Enum):
    """How one attempt at an operation went.

    Attributes:
        DONE: There is a result, and the operation is over.
        MORE: There is a result, and the operation is still alive.
        WOULD_BLOCK: Nothing happened; try again.
        FAILURE: The operation failed.
    """

    DONE = "done"
    MORE = "more"
    WOULD_BLOCK = "would block"
    FAILURE = "failure"

    @property
    def progressed(self) -> bool:
        """Whether the attempt gave a result: `DONE` or `MORE`."""
        return self is Outcome.DONE or self is Outcome.MORE


class BackendError(RuntimeError):
    """A backend cannot be had, or has broken its contract."""


class Completion:
    """A backend's report on a token.

    Args:
        token: The token that was submitted.
        value: The operation's result.
        error: What to raise at the await. A `BlockingIOError` has the loop submit the token again.
        more: Whether further completions follow. Only for a token that `repeats`.
    """

    def __init__(
        self, token: Token, value: Any = None, *, error: BaseException | None = None, more: bool = False
    ) -> None:
        if not isinstance(token, Token):
            raise TypeError(f"a Completion needs the token that was submitted, not {type(token).__name__}")
        self.token = token
        self.value = value
        self.error = error
        self.more = more

    @property
    def outcome(self) -> Outcome:
        """The `Outcome` that `error` and `more` amount to."""
        if self.more:
            return Outcome.MORE
        if self.error is None:
            return Outcome.DONE
        return Outcome.WOULD_BLOCK if isinstance(self.error, BlockingIOError) else Outcome.FAILURE

    def __repr__(self) -> str:
        return f"<Completion {self.outcome.value} {self.token!r}>"


class Backend:
    """Performs operations. Implement `submit`, `poll`, `cancel` and `close`; the rest is optional.

    Each accepted token gets exactly one last completion, cancelled or not. Timers are the loop's
    business: a backend only has to wait in `poll` for as long as it is told. One thread calls it.
    """

    __slots__ = ()

    def submit(self, token: Token) -> None:
        """Accept `token.op`, without blocking. Raising refuses it, and fails that operation alone."""
        raise NotImplementedError

    def poll(self, timeout: float | None) -> list[Completion]:
        """Return completions, waiting at most `timeout` seconds (None: any time) for the first."""
        raise NotImplementedError

    def cancel(self, token: Token) -> None:
        """Ask for an early end: the last completion has `asyncio.CancelledError`, or the real result."""
        raise NotImplementedError

    def close(self) -> None:
        """Release everything. It may be called twice."""

    def fileno(self) -> int | None:
        """A descriptor that turns readable when `poll` has work. asyncio and trio need one."""
        return None

    def patience(self) -> float | None:
        """How long a host may watch `fileno()` before it must poll anyway. None: for ever."""
        return None

    def wakeup_fd(self) -> int | None:
        """A non-blocking descriptor, a byte written to which ends a wait in `poll`."""
        return None

    def _poll_for(self, loop: Any, timeout: float | None) -> list[Completion]:
        """`poll`, for a caller that also takes results directly, through `loop._succeed`."""
        return self.poll(timeout)

    def _raised_itself(self, error: Exception) -> bool:
        """Whether an exception out of `poll` is the backend's, rather than a signal handler's."""
        return True

    def monotonic(self) -> float:
        """The time in seconds on the clock that timers use."""
        return monotonic()

    def time(self) -> float:
        """The time in seconds since the Unix epoch, as `ops.Now()` gives it."""
        return time()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
