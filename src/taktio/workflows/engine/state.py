"""What a run knows as it goes, and what it asks of a person."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from msgspec.structs import replace

from taktio import Lock, durable
from taktio._guard import Sandbox
from taktio._project import HOME, quote, safe_name
from taktio.agents import Message, Provider
from taktio.durable import Approval

from ..changes import review_diff, review_scope
from ..folder import RunFolder, digest, read_reports
from ..format.conditions import RuleState
from ..format.model import Step, Workflow
from ..format.prompts import EXCERPT_CHARS, Values, placed, placed_reports
from ..plan import Plan
from ..protection import ProtectedFiles, files_of
from ..records import Abort, Frame, RunRequest

Protection = Literal["working directory", "originals too"]


@dataclass
class ChatHistory:
    """A conversation."""

    messages: tuple[Message, ...] = ()
    id: str | None = None
    provider: tuple[str, str | None] | None = None  # The one that knows `id`, and its model.

    def forget(self) -> None:
        self.messages, self.id = (), None


@dataclass
class RunState:
    """Shared by every workflow of a call tree."""

    request: RunRequest
    plan: Plan
    folder: RunFolder
    directory: str
    provider: Provider | None = None  # Given from Python, in place of those in the settings.
    base_commit: str | None = None
    environment: str | None = None  # The file that `runtime.prepare` filled.
    max_steps: int | None = None
    iteration: int = 0
    user_inputs: tuple[str, ...] = ()
    steps: list[str] = field(default_factory=list)
    agent_calls: list[str] = field(default_factory=list)
    reports: dict[str, None] = field(default_factory=dict)
    threads: dict[object, ChatHistory] = field(default_factory=dict)
    series: str = ""  # The id of the first attempt.
    ignored: tuple[str, ...] | None = None  # What git ignored at the start, if the work is to be committed.
    diff: str | None = None  # For readers, until something may have changed the tree.
    protection: Protection | None = None  # What is saved now.
    turn: Lock = field(default_factory=Lock)  # For gates that set files aside, and for making `diff`.
    tokens: int = 0
    cost: float | None = None

    @property
    def sandbox(self) -> Sandbox | None:
        """That of the settings, with the reports and with the caches of `runtime.prepare`."""
        if (given := self.plan.settings.sandbox) is None:
            return None
        read = *given.read, f"{self.folder.nearby}/reports", f"{self.folder.nearby}/context"
        caches = [f"{HOME}/runtime"] if self.environment else []
        return replace(given, read=read, write=(*given.write, *caches))

    @property
    def is_format_1(self) -> bool:
        """Its journal has no steps for the diff, for protected files or for ignored ones."""
        return self.plan.format.version == 1

    @cached_property
    def protected_files(self) -> ProtectedFiles:
        return files_of(self.plan.workflow, self.plan.settings, self.directory, self.folder.path)

    async def changes(self) -> str:
        async with self.turn:
            if self.diff is None:
                file = f"{self.folder.nearby}/context/changes-{self.iteration}.diff"
                arguments = self.directory, self.base_commit, self.plan.settings.git.base_branch, file
                self.diff = await durable.step(review_diff, *arguments, idempotent=True)
            return self.diff

    def spend(self, tokens: int, cost: float | None) -> None:
        self.tokens += tokens
        if cost is not None:
            self.cost = (self.cost or 0) + cost

    def keep(self, kind: str, name: str, text: str) -> str | None:
        """Save long text for agents to read, and say where."""
        if len(text) <= EXCERPT_CHARS:
            return None
        return self.folder.save(f"context/{kind}", f"{safe_name(name)}-{digest(text)}.md", text)

    def describe(self, status: str, **more: Any) -> None:
        about = {"run_id": self.plan.run_id, "workflow": self.plan.workflow.name, "status": status}
        self.folder.describe(**about | more, task=self.request.task[:2000], directory=self.directory)


@dataclass(frozen=True)
class WorkflowScope:
    """One workflow of the call tree, as it runs."""

    run: RunState
    workflow: Workflow
    frame: Frame
    outer_report_dirs: tuple[str, ...] = ()  # The callers', nearest first.
    is_protected: bool = False  # Whether a step above checks the protected files.
    shares_tree: bool = False  # Whether to skip the check of `edit: false`, as others run at the same time.

    @property
    def interactive(self) -> bool:
        return self.run.request.interactive

    def identified(self, step: Step) -> AbstractContextManager[None]:
        """Within it, a replay knows operations by their step and order, so prompts and paths may change."""
        return durable.matched_by(f"{self.workflow.name}/{step.name}/{self.frame.visits.get(step.name, 0)}")

    def state(self, outcomes: tuple[str, ...] = ()) -> RuleState:
        return RuleState(self.frame.structured, outcomes, self.frame.context, self.frame.effect)

    def set_reply(self, step: str, text: str, *, is_feedback: bool = False) -> None:
        self.frame.reply, self.frame.is_feedback = text, is_feedback
        self.frame.reply_file = None if is_feedback else self.run.keep("replies", step, text)

    async def read_reports(self, names: list[str]) -> dict[str, str]:
        if not names:
            return {}
        folder = self.run.folder
        await folder.flush()
        folders = [f"{folder.nearby}/{each}" for each in (self.frame.report_dir, *self.outer_report_dirs)]
        return await durable.step(read_reports, folders, list(dict.fromkeys(names)), idempotent=True)

    async def values(self, step: str, template: str) -> Values:
        """What fills the placeholders of `template`. Only what it places is fetched."""
        run, frame = self.run, self.frame
        changed = None
        if placed(template, "review_scope"):
            arguments = run.directory, run.base_commit, run.plan.settings.git.base_branch
            changed = await durable.step(review_scope, *arguments, idempotent=True)
        return Values(
            task=run.request.task,
            user_inputs=run.user_inputs,
            previous_response=frame.reply,
            previous_response_path=frame.reply_file,
            iteration=run.iteration,
            max_steps=run.max_steps,
            step_iteration=frame.visits.get(step, 1),
            report_dir=f"{run.folder.nearby}/{frame.report_dir}",
            reports=await self.read_reports(placed_reports(template)),
            vars=self.workflow.vars,
            state=self.state(),
            review_scope=changed,
        )


_INPUTS, _INPUT_CHARS = 100, 10_000
_APPROVED = "Approved."


async def _ask(run: RunState, step: str, question: str) -> str | None:
    """The person's words if they said yes, and None if they said no."""
    run.folder.log("waiting", step=step, question=question, tokens=run.tokens, cost=run.cost)
    run.describe("waiting", question=question)
    await run.folder.flush()
    answer = await Approval(question)
    run.folder.log("answer", step=step, approved=answer.approved, text=answer.note)
    run.describe("running")
    run.diff = None
    return (answer.note or "") if answer.approved else None


async def ask_user(run: RunState, step: str, question: str) -> None:
    """Add the person's answer to `{user_inputs}`. Raises `Abort` if they refuse."""
    if (text := await _ask(run, step, question)) is None:
        raise Abort("user_input", f"a person stopped the run at the step {quote(step)}")
    text = text.strip()[:_INPUT_CHARS] or _APPROVED
    run.folder.transcribe("### Answer from the user", text)
    run.user_inputs = (*run.user_inputs, text)[-_INPUTS:]


async def check_budget(run: RunState, step: str) -> None:
    if run.max_steps is None or run.iteration < run.max_steps:
        return
    spent = f"all {run.max_steps} steps of `max_steps` were taken before {quote(step)}"
    if run.request.attended:
        more = run.plan.workflow.max_steps or 1
        text = await _ask(run, step, f"The run is not done, and {spent}. How many more? [{more}]")
        if text is not None:
            number = text.strip()
            more = int(number) if number.isdecimal() and len(number) < 10 else more
            run.max_steps = run.iteration + more
            if more:
                return
    raise Abort("max_steps", spent)
