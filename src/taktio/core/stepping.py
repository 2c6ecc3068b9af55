"""One effect at a time: for a foreign runtime to drive our programs, and for us to drive theirs."""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from taktio.core.backend import Outcome
from taktio.core.dispatch import Dispatching, More, attempt_of
from taktio.core.either import Left, Right, attempt
from taktio.core.op import Op, unhandled
from taktio.core.programs import check_program
from taktio.core.stepper import Stepper
from taktio.core.timers import Sleep
from taktio.core.token import Token

T = TypeVar("T")

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Done(Generic[T_co]):
    """The program has returned `value`."""

    value: T_co


class Suspension(Generic[T]):
    """A program stopped at `operation`. It can be continued once, by any one of its methods."""

    def __init__(self, run: _Sequencer[T], token: Token, operation: Op[Any]) -> None:
        self.operation = operation
        self._run: _Sequencer[T] | None = run
        self._token = token

    @property
    def spent(self) -> bool:
        """Whether this suspension has been continued already."""
        return self._run is None

    def resume(self, value: Any = None) -> Suspension[T] | Done[T]:
        """Give the operation's result, and run to the next effect."""
        return self._spend().answer(self._token, value, None)

    def throw(self, error: BaseException) -> Suspension[T] | Done[T]:
        """Fail the operation: `error` is raised at the program's await."""
        if not isinstance(error, BaseException):
            raise TypeError(f"throw() needs an exception instance, got {type(error).__name__}")
        return self._spend().answer(self._token, None, error)

    def discard(self) -> Suspension[Any] | Done[Any]:
        """Cancel the program. Effects in its `finally` blocks come back as further suspensions."""
        return Done(None) if self.spent else self._spend().cancel()

    def _spend(self) -> _Sequencer[T]:
        run, self._run = self._run, None
        if run is None:
            raise RuntimeError("this suspension was already continued; use the one that that call returned")
        return run


class _Sequencer(Generic[T]):
    """Lines up the effects of concurrent branches. Sleeps come last: time passes when all else waits."""

    def __init__(self, program: Awaitable[T]) -> None:
        self._stepper = Stepper(program)
        self._queue: deque[Token] = deque()
        self._sleeps: list[tuple[float, int, Token]] = []
        self._order = count()
        self._slept = 0.0
        self._discarded = False

    def answer(self, token: Token, value: Any, error: BaseException | None) -> Suspension[T] | Done[T]:
        token.settle(value, error)
        return self.next()

    def cancel(self) -> Suspension[T] | Done[T]:
        self._discarded = True
        self._stepper.main.cancel()
        return self.next()

    def next(self) -> Suspension[T] | Done[T]:
        self._run_programs()
        main: Any = self._stepper.main
        if self._stepper.finished:
            result: Any = None if self._discarded and main.cancelled() else main.result()
            return Done(result)
        while self._queue:
            if not (token := self._queue.popleft()).settled:
                return Suspension(self, token, token.op)
        while self._sleeps:
            due, _, token = heappop(self._sleeps)
            if not token.settled:
                left, self._slept = due - self._slept, due
                return Suspension(self, token, Sleep(left))
        raise RuntimeError("deadlock: every branch of the program waits for another")

    def _run_programs(self) -> None:
        while True:
            asked, withdrawn = self._stepper.run()
            for token in asked:
                if isinstance(token.op, Sleep):
                    heappush(self._sleeps, (self._slept + token.op.seconds, next(self._order), token))
                else:
                    self._queue.append(token)
            if not withdrawn:
                return
            for token in withdrawn:
                token.settle(None, CancelledError())


def step(program: Awaitable[T]) -> Suspension[T] | Done[T]:
    """Run a program or an Expr up to its first operation, without performing it."""
    return _Sequencer(program).next()


def step_error(program: Awaitable[T]) -> Suspension[Right[T] | Left] | Done[Right[T] | Left]:
    """Like `step`, but the program ends in `Right(value)` or `Left(error)` instead of raising."""
    check_program(program)
    return step(attempt(program))


class Resumable(Protocol):
    @property
    def operation(self) -> Any: ...

    def resume(self, value: Any, /) -> Any: ...


class Advanced(NamedTuple):
    outcome: Outcome
    state: Any  # What `resume` returned or, if there was no progress, the same suspension.
    error: Exception | None = None


def advance(suspension: Resumable, dispatcher: Dispatching) -> Advanced:
    """Make one attempt at a suspension's operation, and resume it if that gave a value. Never waits.

    Args:
        suspension: A `Suspension`, or anything with `operation` and `resume(value)`.
        dispatcher: A `Dispatcher`, or a function like its `dispatch`.

    Returns:
        A named tuple of the `outcome`, the next `state`, and the `error` of a failure. Without progress,
        the state is the same suspension.
    """
    dispatch = attempt_of(dispatcher)
    if isinstance(suspension, Suspension) and suspension.spent:
        suspension._spend()  # Raises, before the effect is repeated.
    try:
        result = dispatch(suspension.operation)
    except BlockingIOError:
        return Advanced(Outcome.WOULD_BLOCK, suspension)
    except Exception as error:
        return Advanced(Outcome.FAILURE, suspension, error)
    if result is NotImplemented:
        return Advanced(Outcome.FAILURE, suspension, unhandled(suspension.operation))
    if isinstance(result, More):
        return Advanced(Outcome.MORE, suspension.resume(result.value))
    return Advanced(Outcome.DONE, suspension.resume(result))
