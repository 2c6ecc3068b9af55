"""What a store keeps, and what it tells its operators, of which `msgspec.to_builtins` makes JSON.

Times are seconds since the Unix epoch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, msgpack

from taktio.durable.budget import Budget
from taktio.durable.describe import is_id_digest, stable_digest
from taktio.durable.operations import Key

Status = Literal[
    "running", "interrupted", "parked", "ready", "diverged", "done", "failed", "stopped", "over_budget"
]
FINAL = ("done", "failed", "stopped", "over_budget")
SPARE_ORIGINS = 1 << 31  # From here up, an origin is no step's number.


class Answer(Struct, frozen=True, dict=True, weakref=True):
    """Who answered what. It is true only if the answer was yes.

    A no that the program neither tests, reads nor passes to a step stops the run before its next effect.

    Attributes:
        approved: Whether it was a yes.
        by: Who answered, as they named themselves.
        note: Their remark.
        value: The data that they gave.
        at: When they answered, in seconds since the Unix epoch.
        expired: Whether nobody answered before the deadline.
    """

    approved: bool
    by: str = ""
    note: str = ""
    value: Any = None
    at: float = 0.0
    expired: bool = False

    def __bool__(self) -> bool:
        return self.approved

    def __getattribute__(self, name: str) -> Any:
        if name in Answer.__struct_fields__:
            vars(self)["is_seen"] = True
        return object.__getattribute__(self, name)


class Wait(Struct, frozen=True):
    """Something for a person to settle.

    Attributes:
        run_id: The run that waits, which may be a child of the one that was asked about.
        id: What to pass to `approve`, `deny` or `resolve`.
        kind: Whether it is an approval or an unknown outcome.
        step: The step's number.
        text: An approval's question, or the label of the step whose outcome is unknown.
        since: When the step began.
        deadline: When an approval expires.
        key: The idempotency key under which to look for an unknown outcome.
        nested: If it is inside the step, its number there.
    """

    run_id: str
    id: str
    kind: Literal["approval", "unknown"]
    step: int
    text: str
    since: float
    deadline: float | None = None
    key: str | None = None
    nested: int = 0


class StepInfo(Struct, frozen=True):
    """One step of a history: which branch asked for what, when, how it ended, and what it spent.

    Attributes:
        number: Its place in the history, from 1.
        branch: Which child of each enclosing `gather`, `race` or `TaskGroup` asked for it.
        kind: One of step, ask, tool, http, run, call, op, child, approval, sleep, now and random.
        label: What it is called in `taktio show`.
        attempt: Which try it was, from 1. `Retry` raises it, and so does each start after a crash.
        started: When it began, in seconds since the Unix epoch.
        ended: When it ended, or None if it has not.
        outcome: How it ended, or "pending".
        result: The start of its value or its error, as text that nobody has vetted.
        tokens: The tokens of its model calls.
        cost: The same in dollars, or None if a price is unknown.
        due: The end of a sleep, or an approval's deadline.
        answer: A person's answer to it, if there is one.
    """

    number: int
    branch: tuple[int, ...]
    kind: str
    label: str
    attempt: int
    started: float
    ended: float | None
    outcome: Literal["pending", "ok", "error", "cancelled", "unknown"]
    result: str
    tokens: int
    cost: float | None
    due: float | None
    answer: Answer | None


class RunInfo(Struct, frozen=True):
    """A run as it now stands: its status, what it has spent of its budget, and what it waits for.

    Attributes:
        id: The run's name in its store.
        status: One of the statuses that the guide to durable runs lists.
        function: The name of the function that it runs.
        created: When it was first recorded, in seconds since the Unix epoch.
        updated: When it last changed.
        steps: The steps that count against its budget.
        seconds: The time that counts against its budget.
        tokens: The tokens of its model calls.
        cost: The same in dollars, or None once it has made a model call whose price is unknown.
        budget: Its caps.
        reason: Why it failed, stopped, diverged or went over budget.
        waiting: What a person has to settle.
        wake_at: When a parked run has something to do even if nobody answers.
        known_cost: The dollars of the calls whose price is known.
    """

    id: str
    status: Status
    function: str
    created: float
    updated: float
    steps: int
    seconds: float
    tokens: int
    cost: float | None
    budget: Budget
    reason: str
    waiting: tuple[Wait, ...]
    wake_at: float | None
    known_cost: float = 0.0


class RunEvent(Struct, frozen=True):
    """News of a run, from `store.events`.

    Attributes:
        id: What to pass as `after` to go on from here. It rises with each step.
        kind: "step" when one has ended; "status" at first, and when the status or the open questions change.
        step: For a step, how it ended.
        run: For a status, the run as it stands.
        result: With the status `done`, what the run returned, as plain data.
    """

    id: int
    kind: Literal["step", "status"]
    step: StepInfo | None = None
    run: RunInfo | None = None
    result: Any = None


class StepRecord(Struct, gc=False):
    """One step of a history. docs/reference/store-format.md explains the fields."""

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
    unpriced: int = 0

    def charge(self, tokens: int, cost: float | None) -> None:
        self.tokens += tokens
        self.cost += cost or 0.0
        self.unpriced |= cost is None

    @property
    def is_unsafe(self) -> bool:
        """Whether it has started, and must not start again unasked."""
        return bool(self.starts and not self.idempotent and self.outcome != "parked")

    @property
    def stable_label(self) -> str:
        """Its label, unless that may change because it is matched by id."""
        return "" if is_id_digest(self.digest) else self.label

    @property
    def stable_digest(self) -> bytes:
        return stable_digest(self.digest)

    def key(self, *salt: object) -> Key:
        if len(self.digest) <= 8:
            return Key((*salt, self.origin, self.label, self.digest))
        return Key((*salt, self.origin, self.stable_label, self.stable_digest))

    def doubt(self, run_id: str, key: str) -> Wait:
        return Wait(run_id, str(self.number), "unknown", self.number, self.label, self.started, None, key)

    def question(self, run_id: str, decode: Callable[[bytes], Any]) -> Wait:
        id, text = decode(self.detail or b"")
        return Wait(run_id, id, "approval", self.number, text, self.started, self.due)

    def is_spare(self, retaken: StepRecord) -> bool:
        """When a run goes back to the step `retaken`, whether this later one must not be performed again."""
        return self.branch != retaken.branch and (self.outcome == "ok" or self.is_unsafe)

    def leaves_records(self, retaken: StepRecord) -> bool:
        """Whether it is to start again after going back to `retaken`, and so needs the records inside it.

        They move to one of the `SPARE_ORIGINS`, since its number may go to another step.
        """
        is_later = self.origin == self.number or self.origin >= SPARE_ORIGINS
        return self.branch != retaken.branch and is_later and not self.is_spare(retaken)


class AnswerRecord(Struct):
    """What a person or a deadline said of a step."""

    number: int
    verdict: str  # approved, denied or expired; or, for an unknown outcome, result, error or retry
    at: float
    who: str
    note: str
    value: bytes
    nested: int = 0

    def answer(self, value: Any) -> Answer:
        approved = self.verdict in ("approved", "result", "retry")
        return Answer(approved, self.who, self.note, value, self.at, self.verdict == "expired")

    @classmethod
    def expiry(cls, entry: StepRecord) -> AnswerRecord:
        return cls(entry.number, "expired", entry.due or 0.0, "", "", msgpack.encode(None))
