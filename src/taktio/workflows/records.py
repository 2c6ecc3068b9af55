"""What a run is asked to do, where it has got to, and how it ended. The journal stores all of these."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from taktio.durable import StoreError

from .format.settings import GitSettings

__all__ = ["PullRequest", "RunRequest", "Unreadable", "check_version"]

VERSION = 2  # Of all that workflows store. docs/reference/store-format.md says when to raise it.


class Unreadable(StoreError):
    """One run or task is damaged, or is a later release's. The others are not affected."""


def check_version(what: str, found: Any, newest: int = VERSION) -> None:
    if type(found) is not int:
        raise Unreadable(f"{what} should have a number as its `version`, and has {found!r}; restore it")
    if found > newest:
        raise Unreadable(f"{what} has format {found}, newer than {newest}; upgrade taktio")


class PlanFormat(Struct, frozen=True):
    """The first field of a plan, so it is decoded, and a later one refused, before any unknown class."""

    version: int

    def __post_init__(self) -> None:
        check_version("this workflow run", self.version)


Reason = Literal[
    "abort",
    "max_steps",
    "agent_error",
    "blocked",
    "rule_no_match",
    "bad_condition",
    "edit_forbidden",
    "user_input",
    "prepare",
    "git",
    "pull_request",
]


class PullRequest(Struct, frozen=True, omit_defaults=True):
    draft: bool = False
    repo: str | None = None
    closes: int | None = None  # An issue's number.
    managed: bool = False  # Whether it is marked for `managed_by_takt`.


class RunRequest(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The one argument of the durable program."""

    workflow: str
    task: str
    project_dir: str = "."
    directory: str | None = None
    run_id: str | None = None
    provider: str | None = None
    model: str | None = None
    interactive: bool = False  # Whether `interactive_only` rules are in play.
    attended: bool = False  # Whether to ask for more steps when they run out.
    pipeline: bool = False  # Which exit code a failure gets.
    assistant_calls: int = 0  # Entries of a mock scenario that the conversation has used.
    retry_of: str | None = None
    branch: str | None = None  # With one, the work is committed there.
    worktree: bool = False
    push: bool = False
    pull_request: PullRequest | None = None
    auto_pr: bool | None = None  # In place of the settings', as is the next.
    base_branch: str | None = None  # In place of the settings'.
    issue: int | None = None  # The task's source, as is `pr`.
    pr: int | None = None
    max_cost: float | None = None  # Dollars, if the user named them.
    ignore_exceed: bool = False  # Whether to go on past `max_steps`.
    start_step: str | None = None
    follows_up: bool = False  # With `retry_of`: it takes that run's reports, and starts from the first step.

    def with_pull_request(
        self,
        git: GitSettings,
        draft: bool | None = None,
        repo: str | None = None,
        managed: bool = False,
    ) -> "RunRequest":
        """The settings decide what is None. Only work on a branch that has no pull request can get one."""
        if self.pull_request or self.pr or not (self.branch or self.worktree or self.push):
            return self
        if not (git.auto_pr if self.auto_pr is None else self.auto_pr):
            return self
        options = PullRequest(git.draft_pr if draft is None else draft, repo, self.issue, managed)
        return replace(self, push=True, pull_request=options)

    def moved_to(self, project_dir: str) -> "RunRequest":
        directory = self.directory and rebased(self.directory, self.project_dir, project_dir)
        workflow = rebased(self.workflow, self.project_dir, project_dir)
        return replace(self, project_dir=project_dir, directory=directory, workflow=workflow)


def rebased(path: str, old: str, new: str) -> str:
    """Where `path` is, now that the folder `old` has become `new`."""
    return new + path[len(old) :] if f"{path}/".startswith(f"{old}/") else path


class SubStepOutcome(Struct, frozen=True):
    """A sub-step's reply, and the condition of the rule that it matched."""

    label: str
    reply: str


class Frame(Struct, omit_defaults=True):
    """The progress of one workflow in a call tree. A retry starts from the root's, as a failure left it."""

    step: str
    report_dir: str = "reports"  # Within the run's folder.
    reply: str = ""
    reply_file: str | None = None
    is_feedback: bool = False  # Whether `reply` is a failed gate's output, which no step may hide.
    visits: dict[str, int] = {}
    structured: dict[str, Any] = {}
    context: dict[str, Any] = {}  # Of system steps, as are the next two.
    effect: dict[str, Any] = {}
    passes: dict[str, int] = {}  # Visits that reached a rule.
    history: list[str] = []  # For loop monitors.
    picks: dict[str, list[str]] = {}  # Of dynamic parallel steps.
    error_rounds: dict[str, int] = {}
    finished: dict[str, SubStepOutcome] = {}  # Sub-steps of the step in progress.
    callees: "dict[str, Frame]" = {}  # Calls of the step in progress.


class ResumePoint(Struct, frozen=True):
    frame: Frame
    user_inputs: tuple[str, ...] = ()
    steps_taken: int = 0
    series: str | None = None  # The id of the first attempt.
    ignored: tuple[str, ...] | None = None  # What git ignored when that began.


class Result(Struct, frozen=True, kw_only=True):
    """How a workflow ended.

    Attributes:
        run_id: Pass it as `retry_of` to go on from a failure.
        status: "completed" or "failed".
        steps: Each step that was started, with loop judges and the steps of called workflows.
        agent_calls: The persona of each agent call, judges included.
        reply: The last step's.
        returned: The label of a `return` rule that ended the workflow.
        reason: Why it failed, for programs.
        error: Why it failed, for people.
        tokens: Of all model calls.
        cost: In dollars, or None if no provider said.
        folder: The run's log, transcript and reports.
        reports: Paths within `folder`/reports.
        branch: Where the work was committed.
        commit: None if nothing changed.
        pull_request: Its address.
    """

    run_id: str
    status: Literal["completed", "failed"]
    steps: list[str]
    agent_calls: list[str]
    reply: str = ""
    returned: str | None = None
    reason: Reason | None = None
    error: str | None = None
    tokens: int = 0
    cost: float | None = None
    folder: str = ""
    reports: list[str] = []
    branch: str | None = None
    commit: str | None = None
    pull_request: str | None = None


class Abort(Exception):
    """Ends the workflow that it is raised in. A caller sees the result ABORT."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
