"""A program, and the history that it must follow. No I/O, no clock.

Steps are numbered in the order the program asks for them, and settled one at a time, each in its
`turn`. The stepper is deterministic, so the same outcomes in the same turns bring the same requests,
whatever was raced, timed out or locked on the way.
"""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar, copy_context
from heapq import heappop, heappush
from math import inf
from typing import Any

from taktio import Handle, Op
from taktio._guard import redact
from taktio.core.op import HANDLERS, Submission
from taktio.core.scheduler import TaskToken
from taktio.core.stepper import Stepper
from taktio.durable.budget import FRAMES
from taktio.durable.codec import FORMAT, Codec
from taktio.durable.denials import DENIALS, Denial, given_to, hand_to, ignored
from taktio.durable.describe import (
    MATCHED_BY,
    describe,
    holds_own_class,
    id_digest,
    is_id_digest,
    stable_digest,
)
from taktio.durable.errors import OutcomeUnknown, Unrecordable, diverged, related
from taktio.durable.exceptions import lend_tracebacks
from taktio.durable.records import StepRecord
from taktio.durable.retry import SERIES
from taktio.durable.run.program import program

_INTERRUPTIONS = KeyboardInterrupt, SystemExit
_ROUNDS_MAX = 200  # For a program that swallows every error and asks again.


class Replay:
    """`open` holds the tokens that the program waits on, by step. Each has its record as `job`.

    `format` is that in which the run began. An `interruptible` replay raises a `KeyboardInterrupt` or
    `SystemExit` as soon as its program meets one.
    """

    def __init__(
        self,
        run_id: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        codec: Codec,
        *,
        format: int = FORMAT,
        interruptible: bool = False,
    ) -> None:
        self.run_id = run_id
        self.codec = codec
        self.format = format
        self._inherited = copy_context()
        self._call = function, args
        self._stepper: WatchfulStepper | None = None
        self.open: dict[int, TaskToken] = {}
        self.fresh: deque[TaskToken] = deque()  # Asked for beyond the history followed so far.
        self.withdrawn: deque[TaskToken] = deque()
        self.barred: dict[int, Denial] = {}  # Open steps that were asked for in spite of a no.
        self._has_denials = False
        self.turn = self.followed = self._asked = 0
        self.patches: dict[str, bool] = {}
        self.recorded = 0  # How many steps the history has, if it was written by code that may lack a patch.
        self.on_patch: Callable[[str], bool] = lambda name: True  # Records a new one, or refuses it.
        self._displaced: set[bytes] = set()  # Recorded wordings, whose replies went to the `_reworded` calls.
        self._reworded: set[bytes] = set()
        self._interruptible = interruptible
        self._ahead: dict[int, StepRecord] = {}  # The part of the history that is being followed.
        self._turns: list[tuple[int, int]] = []  # A heap of the open steps that have a recorded turn.
        self._stranded: list[TaskToken] = []  # Asked for on the way out of an interruption.
        self._raised: dict[int, tuple[BaseException, int]] = {}

    @property
    def stepper(self) -> WatchfulStepper:
        """Making it starts the program, so a host sets what `patched` needs before it calls `follow`."""
        if self._stepper is None:
            self._stepper = WatchfulStepper(*self._call, self._patched)
        return self._stepper

    def follow(self, entries: Iterable[StepRecord]) -> None:
        """Take the next part of the history, in the order of its numbers, or raise `Diverged`.

        Only the steps that are open at one time are kept.
        """
        self._ahead = {entry.number: entry for entry in entries}
        self._advance()
        for entry in self._ahead.values():
            self.followed += 1
            if entry.number != self.followed:
                raise ValueError("steps are missing")
            turn = inf if entry.turn is None else entry.turn
            while not self.fresh and self._turns and self._turns[0][0] < turn:
                self._settle_recorded()
            if not self.fresh or turn < self.turn:
                raise self._unasked(entry)
            token = self.fresh.popleft()
            if token.job is not entry and not self.matches(token, entry.label, entry.digest, entry.kind):
                how = " with other arguments" * (entry.label == token.job.label)
                raise diverged(self.run_id, entry.number, entry.label, token.job.label + how)
            if token.job is not entry:
                self.note_rewording(token.job, entry.digest)
            token.job = entry
            if entry.turn is not None:
                heappush(self._turns, (entry.turn, entry.number))
        self._ahead = {}
        if self.withdrawn:
            self.withdrawn = deque([token for token in self.withdrawn if not token.settled])

    def catch_up(self, entries: Iterable[StepRecord] = ()) -> None:
        """Take the rest of the history, and bring the program to its end."""
        self.follow(entries)
        while self._turns:
            self._settle_recorded()
        if self.withdrawn:
            self.withdrawn = deque([token for token in self.withdrawn if token.job.number > self.followed])

    def check(self, pages: Iterable[Iterable[StepRecord]]) -> None:
        """Follow a whole history, raise what the program would meet next, and abandon it."""
        try:
            for page in pages:
                self.follow(page)
            self.catch_up()
            for token in self.fresh:
                self.check_unmoved(token.job)
            if self.stepper.main.done() and self.escaped() is None:
                self.stepper.main.result()
        finally:
            self.abandon()

    def left_open(self) -> list[TaskToken]:
        """The steps of the history that have no outcome."""
        return [token for number, token in self.open.items() if number <= self.followed]

    def matches(self, token: TaskToken, label: str, digest: bytes, kind: str | None = None) -> bool:
        """Whether what the program asks for is the step that was recorded so."""
        asked = token.job
        if is_id_digest(asked.digest):
            return bool(asked.digest == digest or (self.format == 1 and kind in (None, asked.kind)))
        if label != asked.label and label != describe(token.op)[1]:  # It may hold what is now a secret.
            return False
        if digest == asked.digest or self.format > 1:
            return stable_digest(digest) == stable_digest(asked.digest)
        # Format 1 took digests of whole transcripts, and of our classes' fields as they then were.
        return asked.kind == "ask" or holds_own_class(getattr(token.op, "args", ()))

    def note_rewording(self, asked: StepRecord, recorded: bytes) -> None:
        """A model call has the reply to one in other words. Raises `Diverged` if calls have only moved."""
        if asked.digest != recorded and stable_digest(asked.digest) == stable_digest(recorded):
            self.check_unmoved(asked, recorded)
            self._reworded.add(asked.digest)
            self._displaced.add(recorded)

    def check_unmoved(self, asked: StepRecord, recorded: bytes = b"") -> None:
        if asked.digest in self._displaced or recorded in self._reworded:
            raise diverged(
                self.run_id, asked.number, "the same model calls in another order", f"{asked.label} here"
            )

    def settle(self, entry: StepRecord, original: BaseException | None = None) -> None:
        """Give the program a step's outcome: a decoded copy, even the first time, as a replay will."""
        token = self.open.pop(entry.number)
        entry.turn = self.turn
        self.turn += 1
        if entry.kind != "ask" and (entry.tokens or entry.cost):
            for _, meter in token.task.context.get(FRAMES, ()):  # Budgets that the program set itself.
                meter.charge(entry.tokens, entry.cost)
                if entry.unpriced:
                    meter.charge(0, None)
        if entry.outcome == "cancelled":
            token.settle(None, CancelledError())
        elif entry.outcome == "ok":
            value = self.codec.decode(entry.value)  # type: ignore[arg-type]
            if entry.kind == "approval" and not value:
                self._has_denials = True
                hand_to(token, Denial(entry.label, value), self.open.values())
            token.settle(value, None)
        else:
            error = self.codec.decode(entry.value)  # type: ignore[arg-type]
            if original is not None:
                lend_tracebacks(original, error)
            self._raised[id(error)] = error, entry.number
            token.settle(None, error)
        self._advance()

    def pass_context(self, token: TaskToken) -> None:
        """Set, for the task that performs a step, the context variables that the program has set."""
        inherited = self._inherited
        for variable, value in (token.task.context or {}).items():
            if (
                variable is not HANDLERS
                and inherited.get(variable, self) is not value
                and not _is_own(variable)
            ):
                variable.set(value)

    def culprit(self, error: BaseException) -> int | None:
        """The step whose failure led to `error`."""
        return next(
            (self._raised[id(e)][1] for e in related(error, causes=True) if id(e) in self._raised), None
        )

    def escaped(self) -> int | None:
        """The step whose `OutcomeUnknown` ended the program."""
        error = self.stepper.main.exception() if self.stepper.main.done() else None
        for each in related(error, causes=False) if error else ():
            if isinstance(each, OutcomeUnknown) and each.run_id == self.run_id:
                return each.step
        return None

    def abandon(self) -> None:
        """Unwind the program, performing none of what its `finally` blocks ask for."""
        if self._stepper is not None and not self.stepper.finished:
            self.stepper.main.cancel()
            self._unwind([*self.open.values(), *self._stranded], CancelledError)

    def rehearse(self, number: int, error: BaseException) -> tuple[list[Any], int | None]:
        """Raise `error` at a step, and at each that follows. Gives what was asked for then, and `escaped`."""
        try:
            self.open.pop(number).settle(None, error)
            for token in self.open.values():
                if token.cancellation is not None:
                    token.settle(None, CancelledError())
            requests = self._unwind([], lambda: error)
            if isinstance(self.stepper.interruption, KeyboardInterrupt):
                raise self.stepper.interruption
            return requests, self.escaped()
        finally:
            self.abandon()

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
        stepper, again = self.stepper, True
        while again:
            again = False
            asked, withdrawn = stepper.run()
            if stepper.interruption is not None and self._interruptible:
                self._stranded += asked
                raise stepper.interruption
            if withdrawn:
                self.withdrawn += withdrawn
            for token in asked:
                try:
                    kind, label, digest, idempotent = describe(token.op)
                except Unrecordable as refusal:
                    token.settle(None, refusal)
                    again = True
                else:
                    self._number(token, kind, label, digest, idempotent)

    def _number(self, token: TaskToken, kind: str, label: str, digest: bytes, idempotent: bool) -> None:
        number = origin = self._asked = self._asked + 1
        self.open[number] = token
        if self._has_denials and (denial := ignored(token.task.context.get(DENIALS, ()), given_to(token.op))):
            self.barred[number] = denial
        if (id := token.task.context.get(MATCHED_BY)) is not None:
            digest = id_digest(kind, id)
        series = token.task.context.get(SERIES)
        if series is not None and series.op is token.op:
            origin = series.origin = series.origin or number
        self.fresh.append(token)
        entry = token.job = self._ahead.get(number)
        if entry is not None and entry.digest == digest and entry.label == label:
            return
        branch = "" if token.task.parent is None else ".".join(map(str, token.task.path))
        label = redact(label, self.codec.keys)
        attempt = 1 if series is None or kind == "sleep" else series.attempt
        token.job = StepRecord(
            number, branch, kind, label, digest, int(bool(idempotent)), origin, attempt, self.turn
        )

    def _patched(self, name: str) -> bool:
        if name not in self.patches:
            self.patches[name] = self._asked >= self.recorded and self.on_patch(name)
        return self.patches[name]

    def _settle_recorded(self) -> None:
        self.turn, number = heappop(self._turns)
        self.settle(self.open[number].job)

    def _unasked(self, entry: StepRecord) -> Exception:
        main = self.stepper.main
        cause = main.exception() if main.done() else None
        instead = f"it raised {cause!r}" if cause else "it had ended" if main.done() else "it was waiting"
        error = diverged(self.run_id, entry.number, entry.label, f"nothing ({instead})")
        error.__cause__ = cause
        return error


def _is_own(variable: ContextVar[Any]) -> bool:
    return variable.name.startswith("taktio.")


def _request(token: TaskToken) -> Any:
    try:
        return describe(token.op)[:2]  # Not its arguments, which may quote the exception.
    except Unrecordable:
        return None


class WatchfulStepper(Stepper):
    """Sets `interruption` when a branch ends with one, or asks for an operation while handling one.

    Ctrl-C or an exit will not strike at the same place on replay. So nothing that the program does on its
    way out, in a `finally` block or by cancelling its other branches, may go into the history.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], patched: Callable[[str], bool]
    ) -> None:
        self.patched = patched
        self.interruption: BaseException | None = None
        self._ambient = sys.exception()  # The caller's, which may resume a run in an `except` block.
        Stepper.__init__(self, program(function, args, self.hand_out, self._look_at))

    def run(self) -> tuple[list[TaskToken], list[TaskToken]]:
        self._ambient = sys.exception()
        return Stepper.run(self)

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        def ended(branch: Handle[Any]) -> None:
            self._look_at(branch.exception())
            observer(branch)

        self._look_at(sys.exception())
        return Stepper.spawn(self, program, ended)

    def withdraw(self, token: Any) -> None:
        self._look_at(sys.exception())
        Stepper.withdraw(self, token)

    def hand_out(self, op: Op[Any]) -> Submission:
        if (error := sys.exception()) is not None:
            self._look_at(error)
        return Submission(op)

    def _look_at(self, error: BaseException | None) -> None:
        while error is not None and error is not self._ambient and self.interruption is None:
            if isinstance(error, _INTERRUPTIONS):
                self.interruption = error
            error = error.__context__
