"""What becomes of each step of a run: when it is asked for, withdrawn, answered, or cut short by a crash.

Each open step is in exactly one place: `queued` to be started, with the host, among the `doubts` that a
person must settle, or among the outcomes that wait for their turn. The host tells the machine what
happened, calls `advance`, and starts what is queued.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol

from taktio.core.scheduler import TaskToken
from taktio.durable.budget import Spending
from taktio.durable.errors import AlreadyRunning, Diverged, OutcomeUnknown, StoreError, Unrecordable, related
from taktio.durable.operations import Key
from taktio.durable.records import AnswerRecord, StepRecord
from taktio.durable.run.rehearsal import catches, position
from taktio.durable.run.replay import Replay

LINGER_SECONDS = 2.0  # A run that waits for a person stays for a timer that is no further off than this.
DEATHS_MAX = 10  # A step that kills each process it lands on is for a person to look at.
MENDABLE = Diverged, AlreadyRunning, StoreError  # A child's halts that must not become its outcome.
_NO_EVENT_LOOP = "NoEventLoopError", "AsyncLibraryNotFoundError"  # anyio's and sniffio's.


class RunHost(Protocol):
    """What keeps a run and performs its steps. No method may wait, or call `Machine.advance`."""

    def now(self) -> float:
        """Seconds since the epoch."""

    def changed(self, entry: StepRecord) -> None:
        """A step is new or has changed. It must be kept before any later effect starts."""

    def take(self, token: TaskToken) -> bool:
        """Begin a step that needs no start of its own, such as a wait. False leaves it to be queued."""

    def cancel(self, token: TaskToken) -> bool:
        """Ask a step to stop. True if it is under way, and so its end will be reported."""

    def release(self, entry: StepRecord) -> None:
        """A step has an outcome, or is to start again: drop its timer and its question."""

    def copy(self) -> Replay:
        """Another replay of the program, brought to where the run now is."""


class Machine:
    """One run. `salt` goes into each idempotency key."""

    def __init__(self, replay: Replay, spending: Spending, host: RunHost, *salt: object) -> None:
        self.replay = replay
        self.spending = spending
        self.queued: dict[TaskToken, None] = {}
        self.doubts: dict[int, StepRecord] = {}  # While there is one, the program is given nothing.
        self.halt: BaseException | None = None
        self.on_adoption: Callable[[StepRecord, StepRecord], object] = lambda entry, spare: None
        self._host = host
        self._salt = salt
        self._outcomes: OrderedDict[int, tuple[StepRecord, BaseException | None]] = OrderedDict()
        self._spares: dict[tuple[str, str], list[StepRecord]] = {}
        self._caught: dict[Hashable, bool] = {}  # By position in the code.

    def advance(self) -> None:
        """Give the program the outcomes that are known, and take in what it asks for."""
        replay = self.replay
        if self.spending.lacks_price:
            self.halt = self.halt or self.spending.exceeded("cost")
        while True:
            while replay.fresh:
                self._accept(replay.fresh.popleft())
            while replay.withdrawn:
                self.withdraw(replay.withdrawn.popleft())
            if self.halt is not None or self.doubts or not self._outcomes:
                break
            entry, original = next(iter(self._outcomes.values()))
            if entry.outcome == "lost":
                self._doubt(entry)
            else:
                del self._outcomes[entry.number]
                entry.turn = replay.turn
                self._host.changed(entry)
                replay.settle(entry, original)
        self._caught.clear()

    def key(self, entry: StepRecord) -> Key:
        return entry.key(*self._salt)

    def admit(self, entry: StepRecord) -> None:
        """Count an effect against the budget, once however often it starts. Raises why it may not."""
        if (denial := self.replay.barred.get(entry.number)) and denial.is_ignored:
            raise denial.stop(self.replay.run_id, entry.label)
        if not entry.steps:
            self.spending.admit(entry.kind)
            entry.steps = 1

    def conclude(
        self, entry: StepRecord, outcome: str, value: bytes | None = None, error: BaseException | None = None
    ) -> None:
        """A step has ended. `error` lends its traceback to the copy that the program gets."""
        entry.outcome, entry.value, entry.ended = outcome, value, self._host.now()
        self.doubts.pop(entry.number, None)
        self._host.release(entry)
        self._outcomes[entry.number] = entry, error

    def withdraw(self, token: TaskToken) -> None:
        """The program no longer waits for a step."""
        if not (token.settled or token.job.number in self._outcomes or self._host.cancel(token)):
            self.queued.pop(token, None)
            self.conclude(token.job, "cancelled")

    def answer(self, token: TaskToken, answer: AnswerRecord) -> None:
        """A person, or a deadline, has settled an approval or a doubt."""
        entry, codec = token.job, self.replay.codec
        if entry.kind == "approval":
            self.conclude(entry, "ok", codec.encode(answer.answer(codec.decode(answer.value))))
        elif answer.verdict == "retry":
            entry.outcome, self.queued[token] = None, None
            self.doubts.pop(entry.number, None)
            return self._host.release(entry)
        else:
            self.conclude(entry, "ok" if answer.verdict == "result" else "error", answer.value)
        entry.ended = answer.at

    def cut_short(self, token: TaskToken, *, is_doubtful: bool) -> None:
        """Whoever was performing a step is gone. Unless it `is_doubtful`, it starts again."""
        if token.cancellation is not None:
            self.conclude(token.job, "cancelled")
        elif is_doubtful:
            self.conclude(token.job, "lost")
        elif not self._host.take(token):
            self.queued[token] = None

    def restart(self, token: TaskToken) -> None:
        """A step that parked, waiting for something inside it, has been answered."""
        self._host.release(token.job)
        token.job.detail = None
        self.queued[token] = None

    def recover(self, answers: Mapping[int, AnswerRecord], *, is_suspect: bool) -> None:
        """Decide what becomes of each step that the last owner left open, given what people said since.

        If the run `is_suspect` of killing its owners, not even an idempotent step starts again unasked.
        """
        replay, overdue = self.replay, []
        for token in replay.left_open():
            entry, answer = token.job, answers.get(token.job.number)
            if token.cancellation is not None:
                self.conclude(entry, "cancelled")
            elif answer is not None and answer.verdict != "retry":
                overdue.append((answer.at, entry.number))
            elif entry.kind == "sleep" and entry.due <= self._host.now():
                overdue.append((entry.due, entry.number))
            elif answer is None and (
                entry.is_unsafe
                or entry.outcome == "unknown"
                or (is_suspect and entry.starts and not entry.outcome)
            ):
                self._doubt(entry)
            else:
                self.cut_short(token, is_doubtful=False)
        if self.doubts:
            return  # Or a timeout could cancel a step whose outcome nobody has settled.
        for _, number in sorted(overdue):  # In the order in which a waiting process would have had them.
            if number in answers:
                self.answer(replay.open[number], answers[number])
            else:
                self.conclude(replay.open[number].job, "ok", replay.codec.encode(None))

    def rewind(self, doubted: StepRecord, undone: Iterable[StepRecord]) -> None:
        """The program caught `OutcomeUnknown` only to raise it again: go back there, and wait for a person.

        The host has taken back that outcome and the `undone` ones after it.
        """
        on_patch, self.replay = self.replay.on_patch, self._host.copy()
        self.replay.on_patch = on_patch
        self.replay.withdrawn.clear()
        self._park(doubted)
        for entry in undone:
            token = self.replay.open[entry.number]
            if entry.outcome in ("ok", "error") or token.cancellation is not None:
                self._outcomes[entry.number] = entry, None
            elif entry.is_unsafe:
                self.cut_short(token, is_doubtful=True)
            else:
                entry.outcome = None
                self._accept(token)

    def keep_spares(self, spares: Iterable[StepRecord]) -> None:
        """Each gives its outcome to the next request from its branch that matches it."""
        for spare in spares:
            self._spares.setdefault((spare.branch, spare.kind), []).append(spare)

    def close(self) -> None:
        """Give turns to the outcomes that the program has not had, so that the next owner will."""
        for turn, (entry, _) in enumerate(self._outcomes.values(), self.replay.turn):
            if entry.outcome == "lost":
                entry.outcome = entry.ended = None
            else:
                entry.turn = turn
            self._host.changed(entry)

    def result(self, encode: Callable[[Any], bytes]) -> bytes:
        """What the finished program returned. Raises what it raised."""
        if (error := self.replay.stepper.main.exception()) is not None:
            _advise_on_asyncio(error)
            raise error
        try:
            return encode(self.replay.stepper.main.result())
        except Unrecordable as why:
            raise Unrecordable(f"run {self.replay.run_id!r} cannot return its result: {why}") from None

    def deadlock(self) -> RuntimeError:
        return RuntimeError(
            f"run {self.replay.run_id!r} is deadlocked: each branch waits for another, or for something "
            "outside the run; wait for outside things inside a step"
        )

    def _accept(self, token: TaskToken) -> None:
        entry = token.job
        op: Any = token.op
        if entry.kind == "ask":
            self.replay.check_unmoved(entry)
        entry.started = self._host.now()
        self._host.changed(entry)
        if entry.kind == "sleep":
            entry.due = entry.started + op.seconds
        elif entry.kind == "approval":
            entry.detail = self.replay.codec.encode([op.id or str(entry.number), op.question])
            entry.due = None if op.timeout is None else entry.started + op.timeout
        if not (self._spares and self._adopt(token)) and not self._host.take(token):
            self.queued[token] = None

    def _adopt(self, token: TaskToken) -> bool:
        entry = token.job
        spares = self._spares.get((entry.branch, entry.kind), [])
        for index, spare in enumerate(spares):
            if spare.label == entry.label and self.replay.matches(token, spare.label, spare.digest):
                self.on_adoption(entry, spares.pop(index))
                entry.starts, entry.origin, entry.digest = spare.starts, spare.origin, spare.digest
                if spare.outcome is None and not spare.is_unsafe:
                    return False  # It starts again, with the records inside it.
                self.conclude(
                    entry, spare.outcome if spare.outcome in ("ok", "error") else "lost", spare.value
                )
                return True
        return False

    def _doubt(self, entry: StepRecord) -> None:
        """Raise `OutcomeUnknown` in a program that will catch it, and otherwise wait for a person."""
        replay, token = self.replay, self.replay.open[entry.number]
        if token.cancellation is not None:
            del self._outcomes[entry.number]
            return self.conclude(entry, "cancelled")
        unknown = OutcomeUnknown(entry.label, replay.run_id, entry.number, str(self.key(entry)))
        if entry.outcome == "unknown" or entry.idempotent:
            return self._park(entry)
        value = replay.codec.encode(unknown)
        # Steps at one place in the code meet the same `except` clauses, so one rehearsal serves them all.
        if (place := position(token)) not in self._caught:
            self._caught[place] = catches(self._host.copy, unknown)
        if self._caught[place]:
            self.conclude(entry, "unknown", value)
        else:
            self._park(entry)

    def _park(self, entry: StepRecord) -> None:
        entry.outcome, entry.value, entry.ended = "unknown", None, None
        self._outcomes.pop(entry.number, None)
        self.doubts[entry.number] = entry
        self._host.changed(entry)


def encode_outcome(
    encode: Callable[[Any], bytes], number: int, label: str, value: Any, error: BaseException | None
) -> tuple[str, bytes | None]:
    """A step's outcome and value as they are recorded."""
    if isinstance(error, CancelledError):
        return "cancelled", None
    try:
        return ("ok", encode(value)) if error is None else ("error", encode(error))
    except Exception as why:
        return "error", encode(Unrecordable(f"step {number} ({label}) ran, but its result is lost: {why}"))


def _advise_on_asyncio(error: BaseException) -> None:
    """The scheduler's advice is to change hosts, which is of no help inside a run."""
    for each in related(error, causes=False):
        message = str(each) if type(each) is RuntimeError else ""
        what, found, _ = message.partition("; asyncio's awaitables need asyncio")
        if found:
            each.args = (
                f"{what}; a run cannot replay asyncio's awaitables: move them into a durable.step, "
                "or use taktio's gather, timeout and ops.Sleep",
            )
        elif type(each).__name__ in _NO_EVENT_LOOP:
            each.add_note("A run's own function has no event loop: call other libraries in a durable.step.")
