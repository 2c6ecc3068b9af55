"""What a loop stores, reports and raises. Records are kept as JSON: add fields with defaults, rename none."""

from __future__ import annotations

import unicodedata
from typing import Any, Literal

from msgspec import Struct, field

from taktio.workflows.records import check_version

VERSION = 2  # Of the ledger, and of the steps that an attempt takes.

Verdict = Literal["passed", "failed", "skipped", "denied", "referred", "abandoned"]
State = Literal["pending", "active", "waiting", "done", "skipped", "escalated", "dismissed"]


class Attempt(Struct, frozen=True):
    """What a Python action, gate or classifier is given.

    Attributes:
        key: The item's key.
        item: The item's fields.
        number: Which attempt at the item this is, from 1.
        workspace: The folder to work in.
        last_failure: The evidence against the attempt before.
        prompt: All that an agent would be told.
        output: What the action gave, once it has run.
        branch: For `publish`, the branch that has the work, if there is one.
    """

    key: str
    item: dict[str, Any]
    number: int
    workspace: str
    last_failure: str = ""
    prompt: str = ""
    output: Any = None
    branch: str | None = None


class Spend(Struct):
    """The `items` begun, and the `time` in seconds, `tokens` and `cost` in dollars of their attempts."""

    items: int = 0
    time: float = 0.0
    tokens: int = 0
    cost: float = 0.0

    def add(self, other: Spend, sign: int = 1) -> None:
        self.time += sign * other.time
        self.tokens += sign * other.tokens
        self.cost = round(self.cost + sign * other.cost, 12)


class Finding(Struct, frozen=True):
    """Whether the gate or other stage called `name` `passed`, and the `evidence` for that."""

    name: str
    passed: bool
    evidence: str


class AttemptFormat(Struct, frozen=True):
    """A ticket's first field, so that `taktio resume`, which opens no ledger, refuses a later one too."""

    version: int

    def __post_init__(self) -> None:
        check_version("this loop's attempt", self.version, VERSION)


class AttemptInput(Struct, frozen=True, omit_defaults=True):
    """The argument of an attempt's durable run. It omits defaults, so a new field changes no digest."""

    format: AttemptFormat
    run_id: str
    file: str | None
    store: str
    scratch: str
    key: str
    item: dict[str, Any]
    number: int
    label: str | None
    last_failure: str
    note: str
    passed: AttemptResult | None = None  # Work that an earlier attempt could not publish.


class AttemptResult(Struct):
    """The result of an attempt's durable run. "referred" is a failure that no retry may follow."""

    verdict: Verdict
    evidence: list[Finding] = []
    label: str | None = None
    output: Any = None
    branch: str | None = None
    diff: str = ""
    tree: str | None = None  # The workspace, from the scratch folder.
    has_passed: bool = False  # The gates, that is.


class Receipt(Struct, frozen=True):
    """The record of an attempt that has ended.

    Attributes:
        key: The item's key.
        attempt: Its number, from 1.
        run_id: Its run in the store.
        input: The item's fields.
        label: The item's class, if it has one.
        output: What the action gave, as text.
        evidence: A finding for each gate and stage.
        verdict: `passed`, `failed`, `skipped`, `denied`, `abandoned`, or `referred` to a person.
        branch: The branch that has its work, if that passed the gates in a worktree.
        seconds: The time that it took.
        tokens: The tokens that it used.
        cost: What it cost, in dollars.
        at: When it ended, in seconds since the epoch.
    """

    key: str
    attempt: int
    run_id: str
    input: dict[str, Any]
    label: str | None
    output: str
    evidence: list[Finding]
    verdict: Verdict
    branch: str | None
    seconds: float
    tokens: int
    cost: float
    at: float


class Item(Struct):
    """An item has a `ticket` from the start of an attempt until its receipt."""

    serial: int = 0
    key: str = ""
    state: State = "pending"
    wake: float | None = None  # When it is owed a round of its own. Otherwise it waits for a trigger.
    attempts: int = 0
    tries: int = 0  # Attempts since a person last asked for more.
    crashes: int = 0
    ticket: AttemptInput | None = None
    spent: Spend = field(default_factory=Spend)
    charged: Spend = field(default_factory=Spend)  # The part of `spent` that is the ticket's.
    label: str | None = None
    failure: str = ""
    fingerprint: str = ""
    note: str = ""
    reason: str = ""
    passed: AttemptResult | None = None  # Work that could not be published.
    scratch: str = ""  # The name of the folder in which that is kept.
    was_stopped: bool = False  # Its attempt was cut short on purpose, and not by a crash.


class Round(Struct):
    """One pass over a loop's work. It stays open through a crash or a hold.

    Attributes:
        number: Counted from 1.
        trigger: The kind of trigger that caused it.
        due: When it was due, in seconds since the epoch.
        ended: When it ended, or None while it is open.
        held: Why it is still open.
        new: How many items the intake brought.
        done: How many passed.
        skipped: How many were skipped or denied.
        escalated: How many went to a person.
        waiting: How many wait for an answer.
        left: How many are still owed an attempt.
        spent: What its attempts used.
        problems: A line for each row of the intake that was left out.
        intake_failed: Whether the intake could not be read at all.
        planned: Of a dry run, what would become of each item, by key.
        branches: The branch that each item's work was left on, by key.
    """

    number: int = 0
    trigger: str = "manual"
    due: float = 0.0
    ended: float | None = None
    observed: bool = False
    held: str | None = None
    new: int = 0
    done: int = 0
    skipped: int = 0
    escalated: int = 0
    waiting: int = 0
    left: int = 0
    spent: Spend = field(default_factory=Spend)
    problems: list[str] = []
    intake_failed: bool = False
    planned: dict[str, str] = {}
    branches: dict[str, str] = {}


class LoopState(Struct):
    """All that a loop knows of itself."""

    paused: bool = False
    ended: str | None = None
    rounds: int = 0
    goal_rounds: int = 0
    failures: int = 0  # Items in a row.
    open_until: float = 0.0
    cursors: dict[str, float] = {}
    day_ends: float = 0.0
    today: Spend = field(default_factory=Spend)


class Concern(Struct, frozen=True):
    """An item that needs a person: its `key`, its `state`, the `reason`, and commands that are `answers`.

    `branch` has its work, if that passed the gates and could not be published.
    """

    key: str
    state: State
    reason: str
    answers: list[str]
    branch: str | None = None


class Status(Struct, frozen=True):
    """How a loop stands.

    Attributes:
        name: The loop's name.
        running: Whether a process has it now.
        held: Why no work starts, if none does.
        items: How many items are in each state.
        concerns: The items that need a person.
        today: What has been used since midnight, in the loop's time zone.
        next_round: When a schedule is next due, in seconds since the epoch.
        last_round: The latest round.
        unsent: How many escalations are not yet delivered.
        active: The keys of the items in hand.
    """

    name: str
    running: bool
    held: str | None
    items: dict[str, int]
    concerns: list[Concern]
    today: Spend
    next_round: float | None
    last_round: Round | None
    unsent: int
    active: list[str] = []


def dig(value: Any, path: str) -> list[Any]:
    """The values at a dotted path. A list on the way stands for each of its members."""
    if isinstance(value, list):
        return [found for member in value for found in dig(member, path)]
    if not path:
        return [] if value is None else [value]
    if not isinstance(value, dict):
        return []
    name, _, rest = (path, "", "") if path in value else path.partition(".")
    return dig(value.get(name, value.get(name.lower())), rest)  # A CSV file's names are in lower case.


def as_text(value: Any) -> str:
    """The same for a cell of a CSV file as for the JSON value that it stands for."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return unicodedata.normalize("NFC", text.strip())


class LoopError(ValueError):
    """A loop's definition, its contract or its stored state cannot be used as asked."""


class WorkFailed(Exception):
    """A command, an action or an intake did not do its job. The message is the evidence."""


def in_words(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    speaks_for_itself = type(error).__module__.startswith("taktio")
    return str(error) if speaks_for_itself else f"{type(error).__name__}: {error}".removesuffix(": ")


class BadRow(ValueError):
    """One row of an intake cannot be an item."""
