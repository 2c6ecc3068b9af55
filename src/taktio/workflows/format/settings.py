"""Settings as a value, and what they mean for a step."""

from pathlib import Path
from typing import Any

from msgspec import field
from msgspec.structs import replace

from taktio._guard import Sandbox
from taktio._project import Place, Problem, quote, refusal
from taktio.agents.allowed import rules_in
from taktio.agents.permission import MODES, Permission

from .lookup import BUNDLED, Lookup
from .model import AgentStep, Gate, ProviderTarget, Record
from .targets import combine, family

_NO_SAY = ProviderTarget()
_EDITING_TOOLS = frozenset({"bash", "edit", "write", "multiedit", "notebookedit", "patch", "apply_patch"})


class Routes(Record, frozen=True):
    """Targets by name. A key of `steps` is a step's name, or `WORKFLOW/STEP`."""

    personas: dict[str, ProviderTarget] = field(default_factory=dict)
    tags: dict[str, ProviderTarget] = field(default_factory=dict)
    steps: dict[str, ProviderTarget] = field(default_factory=dict)
    internal_agents: dict[str, ProviderTarget] = field(default_factory=dict)
    tags_must_agree: bool = False  # as in runtime.yaml; otherwise a step's last tag wins


class Permissions(Record, frozen=True):
    default: Permission | None = None
    steps: dict[str, Permission] = field(default_factory=dict)


class GateOverrides(Record, frozen=True):
    general: tuple[Gate, ...] = ()
    edit_only: bool = False  # whether `general` is only for steps with `edit: true`
    steps: dict[str, tuple[Gate, ...]] = field(default_factory=dict)
    personas: dict[str, tuple[Gate, ...]] = field(default_factory=dict)


class GitSettings(Record, frozen=True):
    """How work gets to a branch and to a pull request. The names are those of config.yaml."""

    base_branch: str | None = None
    auto_fetch: bool = False
    auto_pr: bool = False
    draft_pr: bool = False
    allow_git_hooks: bool = True
    allow_git_filters: bool = True
    submodules: tuple[str, ...] = ()  # to check out in a worktree; "." is all
    vcs_provider: str = "github"
    default_branch_prefix: str = "taktio/"
    commit_message_template: str | None = None
    pr_body_template: str | None = None


class Settings(Record, frozen=True, kw_only=True):
    """config.yaml, runtime.yaml, `TAKT_*` and the flags, combined by `load_settings`.

    It can be stored with a run, as a `Workflow` can: API keys in config.yaml are never read into it.
    """

    project_dir: str  # the folder that holds .takt/
    user_dir: str  # ~/.takt or $TAKT_CONFIG_DIR
    lookup_dirs: tuple[str, ...] = ()
    language: str = "en"
    default: ProviderTarget = ProviderTarget()
    routes: Routes = Routes()
    forced: ProviderTarget = ProviderTarget()  # from the environment and the flags
    permissions: dict[str, Permissions] = field(default_factory=dict)  # by provider
    gate_overrides: tuple[GateOverrides, ...] = ()  # the user's, then the project's
    opt_ins: tuple[str, ...] = ()  # key paths, such as "workflow_command_gates.custom_scripts"
    rate_limit_chain: tuple[ProviderTarget, ...] = ()
    cli_paths: dict[str, str] = field(default_factory=dict)  # by provider
    concurrency: int = 1  # of queued tasks
    enable_builtin_workflows: bool = True
    disabled_builtins: tuple[str, ...] = ()
    takt_dir: str | None = None  # the `builtins` folder of an installed takt
    package_dirs: tuple[str, ...] = ()  # of the repertoire
    git: GitSettings = GitSettings()
    prepare: tuple[str, ...] = ()  # as a workflow's
    keep_ignored: tuple[str, ...] = ()  # as a workflow's
    sandbox: Sandbox | None = Sandbox()
    ignore_exceed: bool = False
    auto_requeue_max_attempts: int = 0
    task_poll_interval_ms: int = 1000
    minimal_output: bool = False
    assistant_files: tuple[str, ...] = ()
    resolver_has_all_tools: bool = False  # whether the agent that resolves conflicts runs as `full`
    against_branches: Problem | None = None  # a setting that a run with a branch could not obey
    warnings: tuple[Problem, ...] = ()  # only format 1 stored any

    def lookup(self) -> Lookup:
        user = Path(self.user_dir)
        # takt keeps its facets in a folder for each language, and its schemas beside those.
        tops = map(Path, filter(None, (*self.lookup_dirs, self.takt_dir, *self.package_dirs)))
        extra = (layer for top in tops for layer in (top / self.language, top))
        layers = (Path(self.project_dir, ".takt"), user, BUNDLED, *extra)
        return Lookup(tuple(dict.fromkeys(layers)), user / "repertoire", self.takt_dir is not None)

    def is_built_in(self, file: Path) -> bool:
        return any(file.is_relative_to(top) for top in (BUNDLED, self.takt_dir) if top)

    def require_github(self) -> None:
        if self.git.vcs_provider != "github":
            cause = f"`vcs_provider` is {self.git.vcs_provider}, and taktio works only with GitHub"
            raise refusal(
                Place("config.yaml"), cause, "Push with --pipeline, and open the merge request yourself."
            )

    def gates_for(self, step: str, persona: str | None, *, edit: bool | None) -> tuple[Gate, ...]:
        gates: list[Gate] = []
        for layer in self.gate_overrides:
            gates += layer.general if edit or not layer.edit_only else ()
            gates += layer.steps.get(step, ()) + layer.personas.get(persona or "", ())
        return tuple(gates)


class AgentChoice(Record, frozen=True):
    """Who runs a call, and with what rights. `allowed_tools` is None where nothing lists any."""

    provider: str
    model: str | None
    options: dict[str, Any]  # this provider's, without `allowed_tools`
    permission_mode: Permission
    allowed_tools: tuple[str, ...] | None = None


def choose_agent(
    settings: Settings, step: AgentStep, *, role: str | None = None, fallback: ProviderTarget | None = None
) -> AgentChoice:
    """The agent for a step's calls, or for a call that serves the step.

    From weakest to strongest: the default, `workflow_config`, routes by persona, tag and step, the step's own
    keys, the route for `role` (such as "selector" or "loop-judge"), the environment, the flags, and a
    `fallback` from `rate_limit_chain`.
    """
    routes = settings.routes
    found = [
        routes.personas.get(step.persona.name) if step.persona else None,
        *_tag_routes(routes, step),
        routes.steps.get(step.name),
        routes.steps.get(f"{step.workflow}/{step.name}"),
        step.target,
        routes.internal_agents.get(role or step.role or ""),
        settings.forced,
        fallback,
    ]
    rung = sum(visit <= step.visit for visit in step.promotions)
    targets = [settings.default, *(t for t in (step.workflow_target, *found) if t and t != _NO_SAY)]
    target = combine(*((each, *each.ladder)[min(rung, len(each.ladder))] for each in targets))
    choice = _choice(settings, target, step.name)
    floor = step.required_permission_mode or ("edit" if step.edit else "readonly")
    tools = choice.allowed_tools if step.allowed_tools is None else step.allowed_tools
    if tools and (step.edit is False or (step.reports and not step.edit)):
        tools = tuple(
            rule for rule in rules_in(tools) if rule.partition("(")[0].lower() not in _EDITING_TOOLS
        )
    mode = max(choice.permission_mode, floor, key=MODES.index)
    return AgentChoice(choice.provider, choice.model, choice.options, mode, tools)


def every_choice(settings: Settings, step: AgentStep) -> list[AgentChoice]:
    """Whoever may come to run a step or its judges, on any visit and after any rate limit."""
    roles = settings.routes.internal_agents.keys() - {"assistant", "loop-judge"}
    return [
        choose_agent(settings, replace(step, visit=visit), role=role, fallback=fallback)
        for visit in (1, *step.promotions)
        for role in (None, *sorted(roles))
        for fallback in (None, *settings.rate_limit_chain)
    ]


def choose_assistant(settings: Settings, role: str = "assistant") -> AgentChoice:
    """The agent for a call that belongs to no step."""
    route = settings.routes.internal_agents.get(role, ProviderTarget())
    return _choice(settings, combine(settings.default, route, settings.forced), role)


def _choice(settings: Settings, target: ProviderTarget, step: str) -> AgentChoice:
    provider = target.provider or "claude"
    options = dict(target.options.get(family(provider), {}))
    # codex and `command` take no list, so theirs stays among the options, to be refused.
    tools = None if provider in ("codex", "command") else options.pop("allowed_tools", None)
    rights = settings.permissions.get(provider, Permissions())
    mode = rights.steps.get(step) or target.permission_mode or rights.default or "edit"
    return AgentChoice(provider, target.model, options, mode, None if tools is None else tuple(tools))


def _tag_routes(routes: Routes, step: AgentStep) -> list[ProviderTarget]:
    found = {tag: routes.tags[tag] for tag in step.tags if tag in routes.tags}
    targets = list(found.values())
    overruled = step.name in routes.steps or f"{step.workflow}/{step.name}" in routes.steps
    if routes.tags_must_agree and not overruled and any(target != targets[0] for target in targets):
        cause = f"runtime.yaml gives the tags {', '.join(found)} of {quote(step.name)} different profiles"
        raise refusal(step.place, cause, "Give the step a profile under `provider.targets.steps`.")
    return targets
