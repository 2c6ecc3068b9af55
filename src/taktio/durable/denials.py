"""A denial that the program never looks at must not pass for a yes.

A branch owes a look at each no that has reached it, and so does every branch that it starts afterwards.
Branches that were already under way owe nothing: they could not have known.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any
from weakref import ref

from taktio.core.lowlevel import TaskToken
from taktio.durable.describe import parts_of
from taktio.durable.errors import Stopped
from taktio.durable.records import Answer


class Denial:
    """An answer of no to the approval called `label`."""

    __slots__ = ("_answer", "_how", "_looks")

    def __init__(self, label: str, answer: Answer) -> None:
        self._how = f"{label} expired" if answer.expired else f"{label} was denied by {answer.by}"
        self._answer = ref(answer)
        self._looks = vars(answer)
        self._looks.clear()

    @property
    def is_ignored(self) -> bool:
        return not self._looks

    @property
    def is_dropped(self) -> bool:
        """Whether no code holds the answer any more, so that no branch could still look at it."""
        return self._answer() is None

    def stop(self, run_id: str, effect: str) -> Stopped:
        return Stopped(
            f"stopped before {effect}: {self._how}, and the program never looked at the answer; "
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


def given_to(op: Any) -> Any:
    return getattr(op, "function", None), getattr(op, "args", None)


def ignored(denials: Iterable[Denial], passed_on: Any) -> Denial | None:
    """The first that nobody has looked at. To pass one on, as an argument or a result, counts as a look."""
    if unseen := [denial for denial in denials if denial.is_ignored]:
        for part in parts_of(passed_on):
            if isinstance(part, Answer):
                bool(part)
    return next((denial for denial in unseen if denial.is_ignored), None)
