"""What a run is asked to do, where it has got to, and how it ended. The journal stores all of these."""

from typing import Any, Literal

from msgspec import Struct

from taktio.durable import StoreError

VERSION = 2  # Of all that workflows store. docs/store-format.md says when to raise it.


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
    history: list[str] = []  # For loop monitors.
    picks: dict[str, list[str]] = {}  # Of dynamic parallel steps.
    error_rounds: dict[str, int] = {}
    finished: dict[str, SubStepOutcome] = {}  # Sub-steps of the step in progress.
    callees: "dict[str, Frame]" = {}  # Calls of the step in progress.


class ResumePoint(Struct, frozen=True):
    frame: Frame
    user_inputs: tuple[str, ...] = ()
    steps_taken: int = 0


class Result(Struct, frozen=True, kw_only=True):
    """How a workflow ended.

    `steps` names each step that was started, and `agent_calls` the persona of each call, judges included.
    A failed run has a `reason` for programs and an `error` for people.
    """

    run_id: str
    status: Literal["completed", "failed"]
    steps: list[str]
    agent_calls: list[str]
    reply: str = ""  # The last step's.
    returned: str | None = None  # The label of a `return` rule that ended the workflow.
    reason: Reason | None = None
    error: str | None = None
    tokens: int = 0
    cost: float | None = None
    folder: str = ""
    reports: list[str] = []  # Paths within `folder`/reports.
    branch: str | None = None
    commit: str | None = None
    pull_request: str | None = None  # Its address.


class Abort(Exception):
    """Ends the workflow that it is raised in. A caller sees the result ABORT."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
