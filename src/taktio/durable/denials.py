"""A denial that the program never looks at must not pass for a yes.

A branch owes a look at each no that has reached it, and so does every branch that it starts afterwards.
Branches that were already under way owe nothing: they could not have known.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from taktio.core.lowlevel import TaskToken
from taktio.durable.describe import attributes
from taktio.durable.errors import Stopped
from taktio.durable.records import Answer

_DEPTH_MAX = 6


class Denial:
    """An answer of no to the approval called `label`."""

    __slots__ = ("answer", "label")

    def __init__(self, label: str, answer: Answer) -> None:
        self.label = label
        self.answer = answer
        vars(answer).clear()

    @property
    def is_ignored(self) -> bool:
        return not vars(self.answer)

    def stop(self, run_id: str, effect: str) -> Stopped:
        how = "expired" if self.answer.expired else f"was denied by {self.answer.by}"
        vars(self.answer).clear()
        return Stopped(
            f"stopped before {effect}: {self.label} {how}, and the program never looked at the answer; "
            "test it, as in `if not await Approval(...): return`",
            run_id,
        )


DENIALS: ContextVar[tuple[Denial, ...]] = ContextVar("taktio.durable.denials", default=())


def hand_to(token: TaskToken, denial: Denial, others: Iterable[TaskToken]) -> None:
    """It reaches the branch that asked, and those above it that are not busy with steps of their own."""
    busy = {id(other.task) for other in others}
    task: Any = token.task
    while task is not None and id(task) not in busy:
        if task.context is not None:
            owed = [each for each in task.context.get(DENIALS, ()) if each.is_ignored]
            task.context.run(DENIALS.set, (*owed, denial))
        task = task.parent


def ignored(denials: Iterable[Denial], op: Any) -> Denial | None:
    """The first that nobody has looked at. To give one to `op` as an argument counts as a look."""
    if unseen := [denial for denial in denials if denial.is_ignored]:
        _look_in(getattr(op, "function", None), _DEPTH_MAX)
        _look_in(getattr(op, "args", None), _DEPTH_MAX)
    return next((denial for denial in unseen if denial.is_ignored), None)


def _look_in(value: Any, depth: int) -> None:
    if isinstance(value, Answer):
        bool(value)
    elif isinstance(value, partial):
        _look_in((value.args, value.keywords), depth)
    elif is_dataclass(type(value)):
        _look_in(attributes(value), depth)
    elif depth and isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _look_in(item, depth - 1)
