"""Settings as a value, and what they mean for a step."""

from pathlib import Path
from typing import Any

from msgspec import field

from taktio._project import Problem, quote, refusal
from taktio.agents.permission import MODES, Permission

from .lookup import BUNDLED, Lookup
from .model import AgentStep, Gate, ProviderTarget, Record
from .targets import combine, family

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
    warnings: tuple[Problem, ...] = ()

    def lookup(self) -> Lookup:
        user = Path(self.user_dir)
        # takt keeps its facets in a folder for each language, and its schemas beside those.
        extra = (layer for top in map(Path, self.lookup_dirs) for layer in (top / self.language, top))
        layers = (Path(self.project_dir, ".takt"), user, BUNDLED, *extra)
        return Lookup(tuple(dict.fromkeys(layers)), user / "repertoire")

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
        routes.internal_agents.get(role or ""),
        settings.forced,
        fallback,
    ]
    target = combine(settings.default, step.workflow_target, *(target for target in found if target))
    choice = _choice(settings, target, step.name)
    floor = step.required_permission_mode or ("edit" if step.edit else "readonly")
    tools = choice.allowed_tools if step.allowed_tools is None else step.allowed_tools
    if tools and (step.edit is False or (step.reports and not step.edit)):
        tools = tuple(tool for tool in tools if tool.partition("(")[0].strip().lower() not in _EDITING_TOOLS)
    mode = max(choice.permission_mode, floor, key=MODES.index)
    return AgentChoice(choice.provider, choice.model, choice.options, mode, tools)


def choose_assistant(settings: Settings, role: str = "assistant") -> AgentChoice:
    """The agent for a call that belongs to no step."""
    route = settings.routes.internal_agents.get(role, ProviderTarget())
    return _choice(settings, combine(settings.default, route, settings.forced), role)


def _choice(settings: Settings, target: ProviderTarget, step: str) -> AgentChoice:
    provider = target.provider or "claude"
    options = dict(target.options.get(family(provider), {}))
    tools = options.pop("allowed_tools", None)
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
