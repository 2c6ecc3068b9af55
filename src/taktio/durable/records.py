"""What a store tells its operators. Plain data: `msgspec.to_builtins` makes JSON of any of it.

Times are seconds since the Unix epoch.
"""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from taktio.durable.budget import Budget

Status = Literal[
    "running", "interrupted", "parked", "ready", "diverged", "done", "failed", "stopped", "over_budget"
]
FINAL = ("done", "failed", "stopped", "over_budget")


class Answer(Struct, frozen=True):
    """Who answered what. It is true only if the answer was yes."""

    approved: bool
    by: str = ""
    note: str = ""
    value: Any = None
    at: float = 0.0
    expired: bool = False  # Nobody answered before the deadline.

    def __bool__(self) -> bool:
        return self.approved


class Wait(Struct, frozen=True):
    """Something for a person to settle. `run_id` is a child's if it is a child run that waits."""

    run_id: str
    id: str
    kind: Literal["approval", "unknown"]
    step: int
    text: str  # An approval's question, or the label of the step whose outcome is unknown.
    since: float
    deadline: float | None = None
    key: str | None = None  # The idempotency key under which to look for an unknown outcome.


class StepInfo(Struct, frozen=True):
    number: int
    branch: tuple[int, ...]
    kind: str  # step, ask, tool, http, run, call, op, child, approval, sleep, now or random
    label: str
    attempt: int  # Raised by `Retry`, and by each start after a crash.
    started: float
    ended: float | None
    outcome: Literal["pending", "ok", "error", "cancelled", "unknown"]
    result: str  # The start of the value or the error, as text that nobody has vetted.
    tokens: int
    cost: float
    due: float | None  # The end of a sleep, or an approval's deadline.
    answer: Answer | None


class RunInfo(Struct, frozen=True):
    id: str
    status: Status
    function: str
    created: float
    updated: float
    steps: int
    seconds: float
    tokens: int
    cost: float
    budget: Budget
    reason: str  # Why it failed, stopped, diverged or went over budget.
    waiting: tuple[Wait, ...]
    wake_at: float | None  # When a parked run has something to do even if nobody answers.
