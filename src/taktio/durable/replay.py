"""A program, and the history that it must follow. No I/O, no clock.

Steps are numbered in the order the program asks for them, and settled one at a time, each in its
`turn`. The stepper is deterministic, so the same outcomes in the same turns bring the same requests,
whatever was raced, timed out or locked on the way.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Callable, Iterator
from functools import partial
from inspect import isawaitable
from operator import attrgetter
from typing import Any

from msgspec import Struct

from taktio._guard import redact
from taktio.core.lowlevel import TaskToken
from taktio.durable.codec import Codec
from taktio.durable.describe import MATCHED_BY, describe, holds_own_class, id_digest, is_id_digest, name_of
from taktio.durable.errors import OutcomeUnknown, Unrecordable, diverged, related
from taktio.durable.interruption import WatchfulStepper
from taktio.durable.keys import KEY
from taktio.durable.metering import FRAMES
from taktio.durable.retry import SERIES

_STEPS_PER_PAUSE = 1000
_ROUNDS_MAX = 200  # For a program that swallows every error and asks again.


class Entry(Struct, gc=False):
    """One step of a history. docs/store-format.md explains the fields."""

    number: int
    branch: str
    kind: str
    label: str
    digest: bytes
    idempotent: int
    origin: int
    attempt: int
    after: int
    started: float = 0.0
    due: float | None = None
    detail: bytes | None = None
    starts: int = 0
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    turn: int | None = None
    ended: float | None = None
    outcome: str | None = None
    value: bytes | None = None


class Replay:
    """`open` holds the tokens that the program waits on, by step. Each has its entry as `job`.

    An `interruptible` replay raises a `KeyboardInterrupt` or `SystemExit` as soon as its program meets one.
    """

    def __init__(
        self,
        run_id: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        codec: Codec,
        *,
        interruptible: bool = False,
    ) -> None:
        self._interruptible = interruptible
        self.run_id = run_id
        self.codec = codec
        self.stepper = WatchfulStepper(partial(_apart, function, args))
        self.open: dict[int, TaskToken] = {}
        self.fresh: list[TaskToken] = []  # Asked for beyond the history.
        self.withdrawn: list[TaskToken] = []
        self.turn = 0
        self.format = 2
        self._history: list[Entry] = []
        self._asked = 0
        self._stranded: list[TaskToken] = []  # Asked for on the way out of an interruption.
        self._raised: dict[int, tuple[BaseException, int]] = {}

    def catch_up(self, history: list[Entry]) -> None:
        """Bring the program to the end of its history, or raise `Diverged`."""
        for _ in self.catching_up(history):
            pass

    def catching_up(self, history: list[Entry]) -> Iterator[None]:
        """The same, pausing now and then so that a long history need not hold up a loop."""
        self._history = history
        self._advance()
        for entry in sorted([entry for entry in history if entry.turn is not None], key=attrgetter("turn")):
            if entry.number not in self.open:
                raise self._unasked(entry)
            self.turn = entry.turn  # type: ignore[assignment]
            self.settle(entry)
            if not entry.number % _STEPS_PER_PAUSE:
                yield
        if self._asked < len(history):
            raise self._unasked(history[self._asked])
        self._history = []

    def settle(self, entry: Entry, original: BaseException | None = None) -> None:
        """Give the program a step's outcome: a decoded copy, even the first time, as a replay will."""
        token = self.open.pop(entry.number)
        entry.turn = self.turn
        self.turn += 1
        if entry.kind != "ask" and (entry.tokens or entry.cost):
            for _, meter in token.task.context.get(FRAMES, ()):  # Budgets that the program set itself.
                meter.charge(entry.tokens, entry.cost)
        if entry.outcome == "cancelled":
            token.settle(None, CancelledError())
        elif entry.outcome == "ok":
            token.settle(self.codec.decode(entry.value), None)  # type: ignore[arg-type]
        else:
            error = self.codec.decode(entry.value)  # type: ignore[arg-type]
            if original is not None:
                error.__traceback__, error.__cause__ = original.__traceback__, original.__cause__
            self._raised[id(error)] = error, entry.number
            token.settle(None, error)
        self._advance()

    def culprit(self, error: BaseException) -> int | None:
        """The step whose failure led to `error`."""
        return next(
            (self._raised[id(e)][1] for e in related(error, causes=True) if id(e) in self._raised), None
        )

    def escaped(self, error: BaseException | None) -> int | None:
        """The step whose `OutcomeUnknown` is `error`, or is in it."""
        for each in related(error, causes=False) if error else ():
            if isinstance(each, OutcomeUnknown) and each.run_id == self.run_id:
                return each.step
        return None

    def abandon(self) -> None:
        """Unwind the program, performing none of what its `finally` blocks ask for."""
        if not self.stepper.finished:
            self.stepper.main.cancel()
            self._unwind([*self.open.values(), *self._stranded], CancelledError)

    def rehearse(self, number: int, error: BaseException) -> list[Any]:
        """Raise `error` at a step, and at each that follows. Gives what was asked for on the way out."""
        self.open.pop(number).settle(None, error)
        for token in self.open.values():
            if token.cancellation is not None:
                token.settle(None, CancelledError())
        return self._unwind([], lambda: error)

    def _unwind(self, tokens: list[TaskToken], error: Callable[[], BaseException]) -> list[Any]:
        requests: list[Any] = []
        for _ in range(_ROUNDS_MAX):
            for token in tokens:
                token.settle(None, error())
            asked, withdrawn = self.stepper.run()
            requests += [_request(token) for token in asked]
            if not (tokens := asked + withdrawn):
                break
        return requests

    def _advance(self) -> None:
        again = True
        while again:
            again = False
            asked, withdrawn = self.stepper.run()
            if self.stepper.interruption is not None and self._interruptible:
                self._stranded += asked
                raise self.stepper.interruption
            if withdrawn:
                self.withdrawn += withdrawn
            for token in asked:
                try:
                    description = describe(token.op)
                except Unrecordable as refusal:
                    token.settle(None, refusal)
                    again = True
                else:
                    self._number(token, *description)

    def _number(self, token: TaskToken, kind: str, label: str, digest: bytes, idempotent: bool) -> None:
        number = origin = self._asked = self._asked + 1
        self.open[number] = token
        if (id := token.task.context.get(MATCHED_BY)) is not None:
            digest = id_digest(kind, id)
        series = token.task.context.get(SERIES)
        if series is not None and series.op is token.op:
            origin = series.origin = series.origin or number
        if number > len(self._history):
            branch = "" if token.task.parent is None else ".".join(map(str, token.task.path))
            label = redact(label, self.codec.keys)
            attempt = 1 if series is None or kind == "sleep" else series.attempt
            token.job = Entry(
                number, branch, kind, label, digest, 1 if idempotent else 0, origin, attempt, self.turn
            )
            self.fresh.append(token)
            return
        entry = token.job = self._history[number - 1]
        if is_id_digest(digest) and (entry.digest == digest or (self.format == 1 and entry.kind == kind)):
            return
        if entry.label != label and entry.label != (label := redact(label, self.codec.keys)):
            raise diverged(self.run_id, number, entry.label, label)
        if entry.digest != digest and not (
            self.format == 1 and (kind == "ask" or holds_own_class(getattr(token.op, "args", ())))
        ):
            raise diverged(self.run_id, number, entry.label, f"{label} with other arguments")

    def _unasked(self, entry: Entry) -> Exception:
        main = self.stepper.main
        cause = main.exception() if main.done() else None
        instead = f"it raised {cause!r}" if cause else "it had ended" if main.done() else "it was waiting"
        error = diverged(self.run_id, entry.number, entry.label, f"nothing ({instead})")
        error.__cause__ = cause
        return error


class _Uncatchable(BaseException):
    pass


def catches(replay: Callable[[], Replay], unknown: OutcomeUnknown) -> bool:
    """Whether the program would catch `unknown`, found out without performing anything.

    Raising it for real would run the `finally` blocks of a program that is only going to park. So it is
    rehearsed on a copy. What the copy then asks for is clean-up, rather than an attempt to reconcile,
    if a second copy asks for the same on an exception that no `except` clause names.
    """
    first = replay()
    try:
        requests = first.rehearse(unknown.step, unknown)
        if isinstance(first.stepper.interruption, KeyboardInterrupt):
            raise first.stepper.interruption
        main = first.stepper.main
        if not main.done() or first.escaped(main.exception()) != unknown.step:
            return True
    finally:
        first.abandon()
    if not requests:
        return False
    second = replay()
    try:
        return second.rehearse(unknown.step, _Uncatchable()) != requests
    finally:
        second.abandon()


def _request(token: TaskToken) -> Any:
    try:
        return describe(token.op)[:2]  # Not its arguments, which may quote the exception.
    except Unrecordable:
        return None


async def _apart(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """A child run inherits its parent's context, but replaying it must not touch the parent's accounts."""
    FRAMES.set(())
    SERIES.set(None)
    KEY.set(None)
    MATCHED_BY.set(None)
    program = function(*args)
    if not isawaitable(program):
        raise TypeError(
            f"a run's function must be async, but {name_of(function)} returned {type(program).__name__}; "
            "define it with `async def`, and call plain functions through durable.step"
        )
    return await program
