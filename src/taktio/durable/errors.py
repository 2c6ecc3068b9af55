"""How a durable run says that it has no result."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from taktio._guard import Halt
from taktio._guard import related as related

if TYPE_CHECKING:
    from taktio.durable.records import Wait


class RunHalted(Exception):
    """A run came to a halt for a reason other than its program's own end."""

    def __init__(self, message: str, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class Parked(RunHalted, Halt):
    """The run waits for a person. Run it again after an answer, or at `wake_at` if that is set."""

    waiting: tuple[Wait, ...] = ()
    wake_at: float | None = None


class Stopped(RunHalted):
    """The run was stopped from outside, or because its program ignored a denial."""


class BudgetExceeded(RunHalted):
    """A cap was reached. `limit` is "steps", "seconds", "tokens" or "cost"."""

    limit = ""


class Diverged(RunHalted, Halt):
    """The program asked for something other than what its history holds. The history is untouched.

    At `step`, the history has `recorded` and the program `asked`.
    """

    step = 0
    recorded = ""
    asked = ""


class AlreadyRunning(RunHalted):
    """Another process, thread or task is driving the run."""


class OutcomeUnknown(Halt):
    """An effect that is not idempotent was cut short, and may or may not have happened."""

    def __init__(self, label: str, run_id: str, step: int, key: str) -> None:
        super().__init__(
            f"step {step} of run {run_id!r} ({label}) was cut short, and may have had its effect"
        )
        self.label = label
        self.run_id = run_id
        self.step = step
        self.key = key  # What `idempotency_key()` gave the effect.


def is_expected() -> bool:
    """Whether the code that made the present call names `OutcomeUnknown`, and so means to handle it.

    No library may stand between the two: a framework would show the error to its model as a tool's failure.
    """
    frame, library = sys._getframe(), None
    while frame := frame.f_back:  # type: ignore[assignment]
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package = module.partition(".")[0]
        if module.startswith(("taktio.agents.", "asyncio.")):
            return False
        if package != "taktio":
            if library not in (None, package):
                return False
            if OutcomeUnknown.__name__ in code.co_names:
                return True
            if "-packages/" in code.co_filename:
                library = package
    return False


class Unrecordable(TypeError):
    """An operation or a value cannot be recorded in a store, or read back from one."""


class ResultLost(Unrecordable):
    """A step or a tool inside a step gave a value that cannot be recorded."""


class StoreError(Exception):
    """The store's file cannot be used."""


class NotFound(LookupError):
    """The store has no such run, or the run waits for no such thing."""


_RESTORE = "restore the code that began the run, or start again under a new id"


def diverged(run_id: str, step: int, recorded: str, asked: str, advice: str = _RESTORE) -> Diverged:
    error = Diverged(
        f"run {run_id!r} diverged at step {step}: its history has {recorded}, but the program asked for "
        f"{asked}; {advice}",
        run_id,
    )
    error.step, error.recorded, error.asked = step, recorded, asked
    return error


def parked(run_id: str, waiting: tuple[Wait, ...], wake_at: float | None) -> Parked:
    needs = [
        f"approval {wait.id!r} of run {wait.run_id!r} (answer with `taktio approve` or `taktio deny`)"
        if wait.kind == "approval"
        else f"the unknown outcome of step {wait.id} of run {wait.run_id!r}, {wait.text} "
        "(find out what happened, and say so with `taktio resolve`)"
        for wait in waiting
    ]
    halt = Parked(f"run {run_id!r} is parked, waiting for {'; '.join(needs) or 'a deadline'}", run_id)
    halt.waiting, halt.wake_at = waiting, wake_at
    return halt
