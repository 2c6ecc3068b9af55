"""What a run knows as it goes."""

from dataclasses import dataclass, field
from typing import Any

from taktio import durable
from taktio._project import safe_name
from taktio.agents import Message, Provider

from ..folder import Folder, digest, read_reports
from ..format import State, Values, Workflow, placed
from ..format.placeholders import EXCERPT_CHARS
from ..plan import Plan
from ..review_scope import review_scope
from ..values import Frame, Request


@dataclass
class Thread:
    """A conversation."""

    messages: tuple[Message, ...] = ()
    id: str | None = None
    provider: tuple[str, str | None] | None = None  # The one that knows `id`, and its model.

    def forget(self) -> None:
        self.messages, self.id = (), None


@dataclass
class Run:
    """Shared by every workflow of a call tree."""

    request: Request
    plan: Plan
    folder: Folder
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
    threads: dict[object, Thread] = field(default_factory=dict)
    tokens: int = 0
    cost: float | None = None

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
        self.folder.describe(
            {
                "run_id": self.plan.run_id,
                "workflow": self.plan.workflow.name,
                "task": self.request.task[:2000],
                "status": status,
                "directory": self.directory,
                **more,
            }
        )


@dataclass(frozen=True)
class Scope:
    """One workflow of the call tree, as it runs."""

    run: Run
    workflow: Workflow
    frame: Frame
    outer_report_dirs: tuple[str, ...] = ()  # The callers', nearest first.
    shares_tree: bool = False  # Whether to skip the check of `edit: false`, as others run at the same time.

    @property
    def interactive(self) -> bool:
        return self.run.request.interactive

    def state(self, outcomes: tuple[str, ...] = ()) -> State:
        return State(self.frame.structured, outcomes=outcomes)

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
            changed = await durable.step(review_scope, run.directory, run.base_commit, idempotent=True)
        return Values(
            task=run.request.task,
            user_inputs=run.user_inputs,
            previous_response=frame.reply,
            previous_response_path=frame.reply_file,
            iteration=run.iteration,
            max_steps=run.max_steps,
            step_iteration=frame.visits.get(step, 1),
            report_dir=f"{run.folder.nearby}/{frame.report_dir}",
            reports=await self.read_reports([name for name in placed(template, "report") if name]),
            vars=self.workflow.vars,
            state=self.state(),
            review_scope=changed,
        )
