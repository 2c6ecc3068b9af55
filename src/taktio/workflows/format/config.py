"""Reading config.yaml, the profiles of runtime.yaml and the environment into `Settings`."""

import os
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Literal, cast

from msgspec import inspect
from msgspec.structs import replace

from taktio._project import (
    Node,
    Place,
    Problem,
    SandboxSettings,
    convert,
    did_you_mean,
    parse_document,
    undo_abandoned,
    user_folder,
)
from taktio.agents import Permission

from .fragments import merge
from .lookup import YAML, Lookup, Sources, absolute, check_chain, installed_takt
from .model import ProviderTarget
from .settings import GateOverrides, GitSettings, Permissions, Routes, Settings
from .syntax import GATES, NAMES, ONE_PROVIDER, PREPARE, PROSE, TARGET, TEXT, count, items, named, shape
from .targets import (
    check_provider_key,
    combine,
    family,
    overlay,
    read_gates,
    read_own_options,
    read_presets,
    read_target,
)

_OPT_INS = {
    "workflow_command_gates": ("custom_scripts",),
    "workflow_runtime_prepare": ("custom_scripts",),
    "workflow_mcp_servers": ("stdio", "sse", "http"),
}
_PROVIDER_KEYS = (*TARGET, "provider_routing", "persona_providers", "takt_providers")
_ROUTES = named(TEXT | shape("Route", {"type": TEXT, **TARGET}))
_GATES_BY_NAME = named(shape("Gates", {"quality_gates": GATES}))
_GATE_OVERRIDES = {"quality_gates": GATES, "quality_gates_edit_only": bool}
_PERMISSIONS = {"default_permission_mode": Permission, "step_permission_overrides": named(Permission)}
_GIT_FLAGS = ("auto_fetch", "auto_pr", "draft_pr", "allow_git_hooks", "allow_git_filters")
_PIPELINE = ("default_branch_prefix", "commit_message_template", "pr_body_template")
_QUEUE = {
    "concurrency": count(1, 10),
    "task_poll_interval_ms": count(100, 5000),
    "auto_requeue_max_attempts": count(0),
}
_SWITCHES = ("enable_builtin_workflows", "ignore_exceed", "minimal_output")
_AS_WRITTEN = (*_QUEUE, *_SWITCHES, "language", "keep_ignored", "disabled_builtins")
# takt's settings for its own screen, records and other providers, none of which changes what a run does.
_TAKTS_OWN = (
    *("logging", "log_level", "analytics", "telemetry", "observability", "interactive_preview_steps"),
    *("bookmarks_file", "workflow_categories_file", "notification_sound", "notification_sound_events"),
    *("workflow_arpeggio", "kiro_cli_path", "kiro_api_key"),
)
_KEYS = ("anthropic", "openai", "gemini", "google", "groq", "openrouter", "opencode", "cursor")
_SECRETS = (*(f"{vendor}_api_key" for vendor in _KEYS), "copilot_github_token")
_PROGRAMS = ("claude", "codex", "opencode", "cursor", "copilot", "gemini")
_CONFIG = shape(
    "Config",
    {
        **TARGET,
        "language": TEXT,
        "lookup_dirs": NAMES,
        "provider_profiles": named(shape("Permissions", _PERMISSIONS)),
        "provider_routing": shape("Routing", dict.fromkeys(("personas", "tags", "steps"), _ROUTES)),
        "persona_providers": _ROUTES,
        "takt_providers": _ROUTES,
        "rate_limit_fallback": shape(
            "Fallback", {"switch_chain": items(shape("Switch", TARGET, "provider"))}
        ),
        **{f"{name}_cli_path": TEXT for name in _PROGRAMS},
        "workflow_overrides": shape(
            "GateOverrides", _GATE_OVERRIDES | {"steps": _GATES_BY_NAME, "personas": _GATES_BY_NAME}
        ),
        **dict.fromkeys(
            (*_GIT_FLAGS, *_SWITCHES, "with_submodules", "sync_project_local_takt_on_retry"), bool
        ),
        **dict.fromkeys(("disabled_builtins", "submodules", "keep_ignored"), NAMES),
        **_QUEUE,
        "base_branch": TEXT,
        "vcs_provider": Literal["github", "gitlab"],
        "pipeline": shape("Pipeline", dict.fromkeys(_PIPELINE, PROSE)),
        "runtime": PREPARE,
        "sandbox": SandboxSettings,
        "assistant": shape("Assistant", {"init_files": items(TEXT), "formal_spec": TEXT}),
        "sync_conflict_resolver": shape("Resolver", {"auto_approve_tools": bool}),
        **{key: shape(key, dict.fromkeys(flags, bool)) for key, flags in _OPT_INS.items()},
        **dict.fromkeys((*_SECRETS, "worktree_dir"), TEXT),
        "branch_name_strategy": Literal["romaji", "ai"],
        "prevent_sleep": bool,
        **dict.fromkeys(_TAKTS_OWN, Any),
    },
    refused={"auto_routing": ONE_PROVIDER},
)

_GROUPS = ("personas", "tags", "steps", "internal_agents")
_PICK = shape(
    "Pick",
    {"profile": TEXT, "ladder": items(TEXT, 1)},
    refused={"pool": "taktio does not choose within a pool: name one `profile`."},
)
_TARGETS = shape("Targets", dict.fromkeys(_GROUPS, named(_PICK)) | {"companions": Any})
_ASSIGNMENT = {"defaults": _PICK, "targets": _TARGETS}
_PROFILE = {"options": named(Any), "capabilities": NAMES, "permission_mode": Permission}
_PROVIDERS = _ASSIGNMENT | {
    "profiles": named(shape("Profile", _PROFILE | dict.fromkeys(("provider", "model", "extends"), TEXT))),
    "assignments": named(shape("Assignment", _ASSIGNMENT)),
    "directories": named(TEXT),
    "auto_routing": Any,
}
_RUNTIME = shape(
    "RuntimeFile",
    {
        "version": TEXT,
        "provider": shape("Providers", _PROVIDERS),
        "companion": shape("Companion", {"enabled": bool, "review_mode": TEXT}),
        "loop_analysis": shape("LoopAnalysis", {"enabled": bool, "output": TEXT}),
    },
    refused={"mcp": "Declare the servers in the workflow's `mcp_servers`."},
)


def load_settings(
    project_dir: str | os.PathLike[str] = ".",
    *,
    provider: str | None = None,
    model: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Settings:
    """The settings of a project. `provider` and `model` are the flags, and `env` replaces `os.environ`."""
    env = os.environ if env is None else env
    project = Path(os.path.abspath(project_dir))
    undo_abandoned(str(project))
    user = user_folder(env)
    sources = Sources()
    user_config, project_config = (
        _read(folder / "config.yaml", _CONFIG, sources) for folder in (user, project / ".takt")
    )
    from_env = sources.check(_from_environment(inspect.type_info(_CONFIG), "TAKT", env), _CONFIG)
    layers = [layer for layer in (user_config, project_config, from_env) if layer]
    config = reduce(merge, layers, Node(None, Place(str(project))))
    settings = _plain_settings(config, project, user, installed_takt(project, env.get("PATH", "")))
    _refuse_unobeyed(config, env)
    lookup = settings.lookup()
    _check_builtins(config["disabled_builtins"], lookup)
    default, routes = _providers(user_config, project_config, project, lookup)
    forced = combine(read_target(from_env, lookup), ProviderTarget(provider, model))
    chain = config["rate_limit_fallback"]["switch_chain"]
    if from_env["provider_routing"]:
        routes = _routes(config, lookup)
    return replace(
        settings,
        default=default,
        routes=routes,
        forced=forced,
        rate_limit_chain=tuple(read_target(entry, lookup) for entry in chain),
        gate_overrides=tuple(_gate_overrides(layer["workflow_overrides"]) for layer in layers),
    )


def _refuse_unobeyed(config: Node, env: Mapping[str, str]) -> None:
    for key in _SECRETS:
        if config[key] and not env.get(key.upper()):
            raise config[key].error(f"`{key}` is read only from the environment", f"Export {key.upper()}.")
    if not (sync := config["sync_project_local_takt_on_retry"]).flag(True):
        raise sync.error("a retry always reads the project's `.takt/` again", "Remove this setting.")
    if (spec := config["assistant"]["formal_spec"]).value not in (None, "false", "y/N"):
        raise spec.error("the assistant writes no formal specification", "Ask for one in the conversation.")
    if (awake := config["prevent_sleep"]).flag() and sys.platform == "darwin":  # Elsewhere takt ignores it.
        raise awake.error("taktio does not keep the machine awake", "Remove it, and use `caffeinate`.")


def _check_builtins(names: Node, lookup: Lookup) -> None:
    """The list may name workflows of a takt that is not installed, so only a near miss is refused."""
    known = lookup.files("workflows", YAML) if names else {}
    for name in names:
        if name.text() not in known and (guess := did_you_mean(name.text(), known, cutoff=0.85)):
            raise name.error(f"there is no workflow {name.describe()} to switch off", guess)


def _against_branches(config: Node) -> Problem | None:
    if folder := config["worktree_dir"]:
        return folder.warning("worktrees are always in .taktio/worktrees/", "Remove `worktree_dir`.")
    if (naming := config["branch_name_strategy"]).value == "ai":
        return naming.warning("a branch is always named after its task's first words", "Remove this setting.")
    return None


def _read(path: Path, kind: Any, sources: Sources) -> Node:
    return sources.check(
        sources.document(path) if os.path.exists(path) else Node(None, Place(str(path))), kind
    )


def _from_environment(kind: inspect.Type, name: str, env: Mapping[str, str]) -> Node:
    """The value that the variable `name`, and those named after the keys below it, give."""
    place, text = Place(f"${name}"), env.get(name, "") if name != "TAKT" else ""
    if text.startswith(("{", "[")):
        return parse_document(os.fsencode(text), place.file)
    if text and name == "TAKT_LOOKUP_DIRS":
        return Node([Node(folder, place) for folder in text.split(os.pathsep) if folder], place)
    below = [key.removeprefix(f"{name}_").lower() for key in env if key.startswith(f"{name}_")]
    if text or not below:
        return Node(text or None, place)
    fields: dict[str, inspect.Type] = {}
    if isinstance(kind, inspect.StructType):
        fields = {field.encode_name: field.type for field in kind.fields}
    elif isinstance(kind, inspect.DictType):
        fields = {key.partition("_")[0]: kind.value_type for key in below}
    elif name.startswith(
        "TAKT_PROVIDER_OPTIONS_"
    ):  # One provider's, of which only these have keys below them.
        fields = {
            group if (group := key.partition("_")[0]) in ("sandbox", "skills", "guards") else key: kind
            for key in below
        }
    found = {key: _from_environment(field, f"{name}_{key.upper()}", env) for key, field in fields.items()}
    return Node({key: value for key, value in found.items() if value} or None, place)


def _plain_settings(config: Node, project: Path, user: Path, takt: Path | None) -> Settings:
    """The fields that have a key's name are converted as they are."""
    plain = config.holding({key: config[key] for key in _AS_WRITTEN})
    return replace(
        convert(plain.having(project_dir=project, user_dir=user, takt_dir=takt), Settings),
        package_dirs=tuple(sorted(map(str, (user / "repertoire").glob("@*/*/")))),
        lookup_dirs=tuple(_lookup_dir(folder, project) for folder in config["lookup_dirs"]),
        permissions={
            name: _permissions(name, node) for name, node in config["provider_profiles"].mapping().items()
        },
        opt_ins=tuple(
            f"{key}.{flag}" for key in _OPT_INS for flag in _OPT_INS[key] if config[key][flag].flag()
        ),
        cli_paths={name: path.text() for name in _PROGRAMS if (path := config[f"{name}_cli_path"])},
        git=_git_settings(config),
        against_branches=_against_branches(config),
        prepare=config["runtime"]["prepare"].texts(),
        sandbox=convert(config["sandbox"] or config.holding({}), SandboxSettings).chosen(),
        assistant_files=config["assistant"]["init_files"].texts(),
        resolver_has_all_tools=config["sync_conflict_resolver"]["auto_approve_tools"].flag(),
    )


def _git_settings(config: Node) -> GitSettings:
    submodules = config["submodules"].texts() or ("all",) * config["with_submodules"].flag()
    paths = ["." if name.lower() == "all" else name for name in submodules]
    return convert(config.having(submodules=paths, **config["pipeline"].mapping()), GitSettings)


def _lookup_dir(folder: Node, project: Path) -> str:
    path = absolute(folder.text(), project)
    if not os.path.isdir(path):
        raise folder.error(f"the lookup folder {path} does not exist", "Give a path from the project's root.")
    return str(path)


def _providers(user: Node, project: Node, project_dir: Path, lookup: Lookup) -> tuple[ProviderTarget, Routes]:
    files = [
        _read(Path(each.place.file).with_name("runtime.yaml"), _RUNTIME, lookup.sources)
        for each in (user, project)
    ]
    for key in "companion", "loop_analysis":
        if (enabled := files[1][key]["enabled"] or files[0][key]["enabled"]).flag():
            raise enabled.error(f"taktio runs no `{key}`", "Set it to false, and add a step that does that.")
    user_runtime, project_runtime = (file["provider"] for file in files)
    if not (user_runtime.value or project_runtime.value):
        default = combine(read_target(user, lookup), read_target(project, lookup))
        return default, _routes(merge(user, project) if project else user, lookup)
    for key in _PROVIDER_KEYS:
        if clash := project[key] or user[key]:
            cause = (
                f"`{key}` is set here, and {(project_runtime or user_runtime).place} chooses providers too"
            )
            raise clash.error(cause, "Move it into a profile in runtime.yaml.")
    return Profiles(user_runtime, project_runtime, lookup).assign(project_dir)


def _routes(config: Node, lookup: Lookup) -> Routes:
    def targets(group: Node) -> dict[str, ProviderTarget]:
        return {
            name: ProviderTarget(entry.value) if isinstance(entry.value, str) else read_target(entry, lookup)
            for name, entry in group.mapping().items()
        }

    routing = config["provider_routing"]
    personas = targets(config["persona_providers"]) | targets(routing["personas"])
    return Routes(
        personas, targets(routing["tags"]), targets(routing["steps"]), targets(config["takt_providers"])
    )


def _permissions(provider: str, profile: Node) -> Permissions:
    check_provider_key(provider, profile)
    fields = {"default": profile["default_permission_mode"], "steps": profile["step_permission_overrides"]}
    return convert(profile.holding(fields), Permissions)


def _gate_overrides(overrides: Node) -> GateOverrides:
    steps, personas = (
        {name: read_gates(entry["quality_gates"]) for name, entry in overrides[group].mapping().items()}
        for group in ("steps", "personas")
    )
    edit_only = overrides["quality_gates_edit_only"].flag()
    return GateOverrides(read_gates(overrides["quality_gates"]), edit_only, steps, personas)


class Profiles:
    """The `provider` sections of the user's and the project's file. A project's entry replaces the user's."""

    def __init__(self, user: Node, project: Node, lookup: Lookup) -> None:
        named = {
            key: project.holding(user[key].mapping() | project[key].mapping())
            for key in ("profiles", "assignments", "directories")
        }
        self._section = (project or user).holding(user.mapping() | project.mapping() | named)
        self._lookup = lookup

    def assign(self, project_dir: Path) -> tuple[ProviderTarget, Routes]:
        defaults, targets = self._section["defaults"], self._section["targets"]
        for folder, name in self._section["directories"].mapping().items():
            assignment = self._entry("assignments", name)
            if absolute(folder, project_dir).resolve() == project_dir.resolve():
                defaults, targets = assignment["defaults"] or defaults, assignment["targets"] or targets
        if not defaults:
            raise defaults.error("`provider.defaults` is missing", "Add `defaults: {profile: NAME}`.")
        personas, tags, steps, internal = (
            {name: self._pick(pick) for name, pick in targets[group].mapping().items()} for group in _GROUPS
        )
        return self._pick(defaults), Routes(personas, tags, steps, internal, tags_must_agree=True)

    def _pick(self, pick: Node) -> ProviderTarget:
        names = list(pick["profile"] or pick["ladder"])
        if not names:
            raise pick.error("this entry leads to no profile", "Write `profile: NAME`.")
        first, *higher = targets = [self._profile(name, ()) for name in names]
        for name, target in zip(names, targets, strict=True):
            if not target.provider:
                raise name.error(f"the profile {name.describe()} has no `provider`", "Add one to it.")
        return replace(first, ladder=tuple(higher))

    def _profile(self, name: Node, chain: tuple[str, ...]) -> ProviderTarget:
        check_chain(chain := (*chain, name.text()), 9, name.place, "profiles")
        profile = self._entry("profiles", name)
        base = self._profile(profile["extends"], chain) if profile["extends"] else ProviderTarget()
        provider = profile["provider"].optional_text() or base.provider
        options = overlay(
            read_presets(profile["capabilities"], self._lookup),
            {(key := family(provider or "")): read_own_options(profile["options"], key)},
        )
        mode = cast(Permission | None, profile["permission_mode"].optional_text())
        return combine(base, ProviderTarget(provider, profile["model"].optional_text(), options, mode))

    def _entry(self, section: str, name: Node) -> Node:
        entries = self._section[section].mapping()
        return entries[name.among(entries, f"`provider.{section}`")]
