"""A workflow with nothing left to look up.

Fragments are merged, parameters bound, facets read and called workflows held inline, so a run that
stores this value never reads the files again. The journal names each class by its tag and each field
by its name, so both are a stored format: docs/reference/store-format.md says how to change one.
The dicts inside are shared between steps: do not change them.
"""

from collections.abc import Iterator
from typing import Any, Final, Literal

from msgspec import Struct

from taktio._guard import protect
from taktio._project import Place, Problem
from taktio.agents import Permission

from .conditions import Condition

COMPLETE: Final = "COMPLETE"
ABORT: Final = "ABORT"

Options = dict[str, dict[str, Any]]  # by provider, then by option


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Facet(Record, frozen=True):
    """Prompt text with includes expanded and placeholders not. `name` is empty for text written inline."""

    name: str
    text: str


class Persona(Record, frozen=True):
    """A system prompt. Settings route by `name`; the mock provider and `agent_calls` know it as `caller`."""

    name: str
    caller: str
    text: str


class ProviderTarget(Record, frozen=True):
    """One source's say in which model runs a step. `choose_agent` combines them."""

    provider: str | None = None
    model: str | None = None
    options: Options = {}
    permission_mode: Permission | None = None
    ladder: "tuple[ProviderTarget, ...]" = ()  # what `promotion` moves up to, in order

    def __post_init__(self) -> None:
        # Here, so that it holds for a provider that no step uses, and for a run that is read from its store.
        for given in self.options.values():
            protect(str(given.get("api_key_env") or ""))


class Rule(Record, frozen=True):
    """A way out of a step. When it wins, the first of these that is set applies:

    `requires_user_input` (ask, then run the same step again); `returns` (end this workflow with that result,
    which completes a root workflow); `next` (a step, COMPLETE or ABORT). With none, the run aborts with
    `rule_no_match`, except in a sub-step, whose rules only name outcomes.
    """

    condition: Condition
    place: Place
    next: str | None = None
    returns: str | None = None
    appendix: str | None = None
    interactive_only: bool = False
    requires_user_input: bool = False


class OutputContract(Record, frozen=True):
    """A file written from one more call after the work. `order` replaces the default request to write it."""

    name: str
    format: str = ""
    order: str | None = None
    use_judge: bool = True


class CommandGate(Record, frozen=True):
    """A shell command that must exit 0. `cwd` is relative to the run's directory. It is never a template."""

    command: str
    name: str | None = None
    cwd: str = "."
    timeout_ms: int = 300_000


Gate = str | CommandGate  # text goes into the prompt, and is never checked


class McpServer(Record, frozen=True):
    """As written in the file: a `${NAME}` in `env` or `headers` is left for the engine to fill."""

    name: str
    transport: Literal["stdio", "sse", "http"]
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"McpServer({self.name!r}, {self.transport!r})"  # the rest may hold keys


class Selector(Record, frozen=True):
    """Guidance for the read-only call that answers `{selected_ids, rationale}`."""

    persona: Persona | None = None
    instruction: str = ""


class PoolEntry(Record, frozen=True):
    id: str
    description: str
    policies: tuple[Facet, ...] = ()
    knowledge: tuple[Facet, ...] = ()


class DynamicFacets(Record, frozen=True):
    """A selector picks from `pool` before each visit; `with_facets` adds the picks to the step."""

    pool: tuple[PoolEntry, ...]
    selector: Selector
    max_selected: int | None = None


class CompletionRetry(Record, frozen=True):
    """A judge may send the reply back with `instruction`, from `min_retry` to `max_retry` times."""

    instruction: str
    min_retry: int = 0
    max_retry: int = 4


class SharedRule(Record, frozen=True):
    """Text from `all_steps.rules`. It stands near the top of a prompt unless `before_instruction`."""

    text: str
    before_instruction: bool = False


class BaseStep(Record, frozen=True, kw_only=True, tag_field="kind"):
    """`name` is any text, so make it safe before it goes into a path."""

    name: str
    place: Place
    description: str = ""
    rules: tuple[Rule, ...] = ()
    gates: tuple[Gate, ...] = ()  # those from the settings come first
    requires_user_input: bool = False  # abort before the step, unless the run is interactive
    delay_before_ms: int = 0


class AgentStep(BaseStep, frozen=True, kw_only=True, tag="agent"):
    """One agent's work, its reports and a judgment. With `team`, the work is shared out in parts."""

    workflow: str  # the name of the workflow that holds the step
    persona: Persona | None = None
    tags: tuple[str, ...] = ()
    instruction: str = "{task}"
    policies: tuple[Facet, ...] = ()
    knowledge: tuple[Facet, ...] = ()
    edit: bool | None = None
    required_permission_mode: Permission | None = None
    allow_git_commit: bool = False
    pass_previous_response: bool = True
    session: Literal["continue", "refresh", "compact"] = "continue"
    session_key: str | None = None
    reports: tuple[OutputContract, ...] = ()
    schema: dict[str, Any] | None = None  # a valid JSON Schema for the reply, with no outside references
    mcp_servers: tuple[McpServer, ...] = ()
    dynamic_facets: DynamicFacets | None = None
    completion_retry: CompletionRetry | None = None
    team: "Team | None" = None
    target: ProviderTarget = ProviderTarget()  # the step's own provider keys and capabilities
    workflow_target: ProviderTarget = ProviderTarget()  # from `workflow_config`, here or in a caller
    allowed_tools: tuple[str, ...] | None = None  # of a team's members; compare without case
    role: str | None = None  # for a step that the engine adds, its name among `internal_agents`
    promotions: tuple[int, ...] = ()  # the visits from which it runs one rung higher on its ladder
    visit: int = 1  # set by the engine

    @property
    def caller(self) -> str:
        """The name of this step's work and report calls, for the mock provider and `agent_calls`."""
        return self.persona.caller if self.persona else "default"

    @property
    def conversation(self) -> str:
        """Steps continue one conversation when this, the provider, the model and the servers are equal."""
        return self.session_key or (self.persona.name if self.persona else self.name)

    @property
    def must_not_edit(self) -> bool:
        """Whether the step fails if it changes the working tree."""
        if self.team:
            return self.team.worker.must_not_edit
        return self.edit is False and self.required_permission_mode in (None, "readonly")


class Team(Record, frozen=True):
    """`leader` plans the parts. Each part runs as `worker`, with the part's text as its task."""

    leader: AgentStep
    worker: AgentStep
    max_concurrency: int = 3
    initial_max_parts: int | None = None
    timeout_ms: int = 900_000  # for each part
    fail_on_part_error: bool = False


class CallStep(BaseStep, frozen=True, kw_only=True, tag="call"):
    """Runs `workflow`, for no unit of budget. Its rules route on what it ends with."""

    workflow: "Workflow"


class Selection(Record, frozen=True):
    """How a dynamic parallel step picks among the sub-steps that `pool` names. The others always run."""

    pool: tuple[str, ...]
    selector: Selector
    cumulative: bool = False  # whether the picks of earlier visits stay
    reports: tuple[str, ...] = ()  # shown to the selector


class ParallelStep(BaseStep, frozen=True, kw_only=True, tag="parallel"):
    """Sub-steps in file order, for one unit of budget. A sub-step's rules have no destinations."""

    steps: tuple[AgentStep | CallStep, ...]
    concurrency: int | None = None  # None runs all at once
    selection: Selection | None = None

    @property
    def routes_errors(self) -> bool:
        """Whether a sub-step that keeps failing counts as the outcome "error", or else fails the step."""
        aggregates = (rule.condition.aggregate for rule in self.rules)
        return any(aggregate and "error" in aggregate.targets for aggregate in aggregates)


class SystemStep(BaseStep, frozen=True, kw_only=True, tag="system"):
    """Reads facts into `context`, and acts on the queue and on pull requests. Each entry is as written."""

    inputs: tuple[dict[str, Any], ...] = ()
    effects: tuple[dict[str, Any], ...] = ()
    agent: AgentStep | None = None  # resolves conflicts and judges labels, where the step needs either


Step = AgentStep | ParallelStep | CallStep | SystemStep


class LoopMonitor(Record, frozen=True):
    """See `fired_monitor`. `judge` is ready to run, under the name `_loop_judge_` and the cycle."""

    cycle: tuple[str, ...]
    judge: AgentStep
    threshold: int = 3
    ignore_steps: tuple[str, ...] = ()


class Workflow(Record, frozen=True, kw_only=True):
    """A loaded workflow. Every destination in it exists."""

    name: str
    file: str
    description: str = ""
    steps: tuple[Step, ...]
    initial_step: str
    max_steps: int | None = 10  # None is no limit; only the root's counts
    loop_monitors: tuple[LoopMonitor, ...] = ()
    returns: tuple[str, ...] = ()
    shared_rules: tuple[SharedRule, ...] = ()  # the callers' first
    vars: dict[str, str] = {}  # what the callers set, for {var:NAME}
    prepare: tuple[str, ...] = ()  # "node", "gradle", or scripts whose KEY=value output becomes environment
    interactive_mode: str = "assistant"
    allow_rewrite: tuple[str, ...] = ()  # globs of protected files that agents may change; the root's count
    keep_ignored: tuple[str, ...] = ()  # globs of the ignored files that gates may see
    sources: tuple[str, ...] = ()  # on the root alone: each file read, from the project if it is there
    warnings: tuple[Problem, ...] = ()  # on the root alone, for the whole tree

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def members(self) -> Iterator[Step]:
        """This workflow's steps, sub-steps and loop judges."""
        for step in self.steps:
            yield step
            if isinstance(step, ParallelStep):
                yield from step.steps
        yield from (monitor.judge for monitor in self.loop_monitors)

    def tree(self) -> Iterator["Workflow"]:
        """This workflow and every one below it, once for each call."""
        yield self
        for step in self.members():
            if isinstance(step, CallStep):
                yield from step.workflow.tree()
