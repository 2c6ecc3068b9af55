"""One effect at a time: for a foreign runtime to drive our programs, and for us to drive theirs."""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable
from contextvars import Context
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from taktio.core.backend import Outcome
from taktio.core.dispatch import Dispatching, More, attempt_of
from taktio.core.either import Left, Right, attempt
from taktio.core.handlers import Handlers
from taktio.core.op import Op, Submission, context_with, next_tick, unhandled
from taktio.core.programs import check_program
from taktio.core.scheduler import Handle, Scheduler, TaskToken
from taktio.core.timers import Sleep
from taktio.core.token import Token

T = TypeVar("T")

# Its caller keeps the clock, so only an operation lets a timeout fire, and a journal records each one.
# So one is handed out only after so many awaits, or passes, that the program is surely spinning.
_SPINS_MAX = 250_000
_HAND_OUT = Handlers({Op: Submission}, None)


class Stepper(Scheduler, Generic[T]):
    """Runs a program with no backend at all: its operations are handed out, to be settled by the caller.

    Given the same results in the same order, the program and all its children do the same again. That
    is what `step`, the journal and any other replaying runtime stand on.

    Call `run`, settle some tokens with `token.settle(value, error)`, and repeat until `finished`.

    Every operation that the program's own handlers leave is handed out whole, `Sleep` included.
    `token.task.path` says which branch asked.

    With `breaks_spins`, branches that run on and on without an operation are made to ask for a `Sleep(0)`.
    """

    def __init__(self, program: Awaitable[T], *, breaks_spins: bool = True) -> None:
        super().__init__()
        self._breaks_spins = breaks_spins
        self._asked: dict[Any, None] = {}
        self._withdrawn: dict[Any, None] = {}
        self.main: Handle[T] = self.launch(program, context_with(_HAND_OUT), lambda _: None)

    @property
    def finished(self) -> bool:
        return not self.tasks

    def run(self) -> tuple[list[TaskToken], list[TaskToken]]:
        """Run until every branch waits. Returns the tokens newly asked for, and those newly cancelled.

        A cancelled token still needs settling: with `CancelledError`, or with its real outcome.
        """
        passes = 0
        while self.ready:
            self.run_ready()
            passes += 1
            if passes == _SPINS_MAX and self.ready and self.tasks > 1 and self._breaks_spins:
                self.launch(self._hold_back(), Context(), lambda _: None)
        asked, withdrawn = list(self._asked), [token for token in self._withdrawn if not token.settled]
        self._asked.clear()
        self._withdrawn.clear()
        return asked, withdrawn

    def must_yield(self) -> bool:
        self.streak += 1
        return self.streak >= _SPINS_MAX and self.tasks > 1 and self._breaks_spins

    async def _hold_back(self) -> None:
        """Keep branches that only ever wake each other from running, until the caller has had a turn."""
        held = self.ready[:]
        self.ready.clear()
        try:
            await next_tick()
        finally:
            self.ready.extend(held)

    def begin(self, token: Token) -> None:
        token.owner = self
        self._asked[token] = None

    def withdraw(self, token: Token) -> None:
        if token in self._asked:  # Nobody has seen it yet.
            del self._asked[token]
            token.settle(None, CancelledError())
        else:
            self._withdrawn[token] = None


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
