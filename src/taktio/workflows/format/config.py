"""Reading config.yaml, runtime.yaml and the environment into `Settings`."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from taktio._project import Node, Place, parse_document, user_folder
from taktio.agents import Permission

from .fragments import merge
from .lookup import Lookup, absolute
from .model import Target
from .profiles import RUNTIME, Profiles
from .settings import GateOverrides, Permissions, Routes, Settings
from .shapes import FLAG, NAMES, TEXT, Count, Either, ListOf, MapOf, Record, Shape
from .sources import Sources
from .syntax import GATES, PERMISSION, TARGET
from .targets import combine, read_gates, read_target

_OPT_INS = {
    "workflow_command_gates": ("custom_scripts",),
    "workflow_runtime_prepare": ("custom_scripts",),
    "workflow_mcp_servers": ("stdio", "sse", "http"),
}
_PROVIDER_KEYS = (*TARGET, "provider_routing", "persona_providers", "takt_providers")
_ROUTES = MapOf(Either(TEXT, mapping=Record({"type": TEXT, **TARGET})))
_GATES_BY_NAME = MapOf(Record({"quality_gates": GATES}))
_CONFIG = Record(
    {
        **TARGET,
        "language": TEXT,
        "lookup_dirs": NAMES,
        "provider_profiles": MapOf(
            Record({"default_permission_mode": PERMISSION, "step_permission_overrides": MapOf(PERMISSION)})
        ),
        "provider_routing": Record({"personas": _ROUTES, "tags": _ROUTES, "steps": _ROUTES}),
        "persona_providers": _ROUTES,
        "takt_providers": _ROUTES,
        "rate_limit_fallback": Record({"switch_chain": ListOf(Record(TARGET, ("provider",)))}),
        "claude_cli_path": TEXT,
        "codex_cli_path": TEXT,
        "workflow_overrides": Record(
            {
                "quality_gates": GATES,
                "quality_gates_edit_only": FLAG,
                "steps": _GATES_BY_NAME,
                "personas": _GATES_BY_NAME,
            }
        ),
        "enable_builtin_workflows": FLAG,
        "disabled_builtins": NAMES,
        "concurrency": Count(1, 10),
        **{key: Record(dict.fromkeys(flags, FLAG)) for key, flags in _OPT_INS.items()},
    },
    ignored={
        f"{vendor}_api_key": f"Set {vendor.upper()}_API_KEY in the environment."
        for vendor in ("anthropic", "openai")
    },
    typos_only=True,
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
    user = user_folder(env)
    sources = Sources()
    user_config, project_config = (
        _read(folder / "config.yaml", _CONFIG, sources) for folder in (user, project / ".takt")
    )
    from_env = _from_environment(_CONFIG, "TAKT", env)
    layers = [layer for layer in (user_config, project_config, from_env) if layer]
    if from_env:
        _CONFIG.check(from_env, "the environment", sources.warn)
    config = reduce(merge, layers, Node(None, Place(str(project))))
    settings = _plain_settings(config, project, user)
    lookup = settings.lookup()
    default, routes = _providers(user_config, project_config, settings, sources)
    forced = combine(read_target(from_env, lookup, sources), Target(provider, model))
    chain = tuple(
        read_target(entry, lookup, sources) for entry in config["rate_limit_fallback"]["switch_chain"]
    )
    if from_env["provider_routing"]:
        routes = _routes(config, lookup, sources)
    return replace(
        settings,
        default=default,
        routes=routes,
        forced=forced,
        rate_limit_chain=chain,
        gate_overrides=tuple(_gate_overrides(layer["workflow_overrides"]) for layer in layers),
        warnings=tuple(sources.warnings),
    )


def _read(path: Path, shape: Shape, sources: Sources) -> Node:
    document = sources.document(path) if os.path.exists(path) else Node(None, Place(str(path)))
    if document:
        shape.check(document, path.name, sources.warn)
    return document


def _from_environment(shape: Shape, name: str, env: Mapping[str, str]) -> Node:
    """The value that the variable `name`, and those named after the keys below it, give."""
    place, text = Place(f"${name}"), env.get(name, "") if name != "TAKT" else ""
    if text.startswith(("{", "[")):
        return parse_document(os.fsencode(text), place.file)
    if text and name == "TAKT_LOOKUP_DIRS":
        return Node([Node(folder, place) for folder in text.split(os.pathsep) if folder], place)
    below = [key.removeprefix(f"{name}_").lower() for key in env if key.startswith(f"{name}_")]
    if text or not below:
        return Node(text or None, place)
    if isinstance(shape, Either) and isinstance(shape.mapping, MapOf):  # one provider's options
        nested = {key.partition("_")[0] for key in below} & {"sandbox", "skills"}
        fields: Mapping[str, Shape] = {key: TEXT for key in below if key.partition("_")[0] not in nested}
        fields = {**fields, **dict.fromkeys(nested, shape)}
    elif isinstance(shape, MapOf):
        fields = {key.partition("_")[0]: shape.value for key in below}
    else:
        fields = shape.fields if isinstance(shape, Record) else {}
    found = {key: _from_environment(field, f"{name}_{key.upper()}", env) for key, field in fields.items()}
    return Node({key: value for key, value in found.items() if value} or None, place)


def _plain_settings(config: Node, project: Path, user: Path) -> Settings:
    return Settings(
        project_dir=str(project),
        user_dir=str(user),
        lookup_dirs=tuple(_lookup_dir(folder, project) for folder in config["lookup_dirs"]),
        language=config["language"].optional_text() or "en",
        permissions={
            name: _permissions(node) for name, node in config["provider_profiles"].mapping().items()
        },
        opt_ins=tuple(
            f"{key}.{flag}" for key in _OPT_INS for flag in _OPT_INS[key] if config[key][flag].flag()
        ),
        cli_paths={name: path.text() for name in ("claude", "codex") if (path := config[f"{name}_cli_path"])},
        concurrency=config["concurrency"].integer(1),
        enable_builtin_workflows=config["enable_builtin_workflows"].flag(True),
        disabled_builtins=config["disabled_builtins"].texts(),
    )


def _lookup_dir(folder: Node, project: Path) -> str:
    path = absolute(folder.text(), project)
    if not os.path.isdir(path):
        raise folder.error(f"the lookup folder {path} does not exist", "Give a path from the project's root.")
    return str(path)


def _providers(user: Node, project: Node, settings: Settings, sources: Sources) -> tuple[Target, Routes]:
    lookup = settings.lookup()
    folders = (Path(settings.user_dir), Path(settings.project_dir, ".takt"))
    user_runtime, project_runtime = (
        _read(path / "runtime.yaml", RUNTIME, sources)["provider"] for path in folders
    )
    if not (user_runtime.value or project_runtime.value):
        default = combine(read_target(user, lookup, sources), read_target(project, lookup, sources))
        return default, _routes(merge(user, project) if project else user, lookup, sources)
    for key in _PROVIDER_KEYS:
        if clash := project[key] or user[key]:
            cause = (
                f"`{key}` is set here, and {(project_runtime or user_runtime).place} chooses providers too"
            )
            raise clash.error(cause, "Move it into a profile in runtime.yaml.")
    return Profiles(user_runtime, project_runtime, lookup, sources).assign(Path(settings.project_dir))


def _routes(config: Node, lookup: Lookup, sources: Sources) -> Routes:
    def targets(group: Node) -> dict[str, Target]:
        return {
            name: Target(entry.value) if isinstance(entry.value, str) else read_target(entry, lookup, sources)
            for name, entry in group.mapping().items()
        }

    routing = config["provider_routing"]
    personas = targets(config["persona_providers"]) | targets(routing["personas"])
    return Routes(
        personas, targets(routing["tags"]), targets(routing["steps"]), targets(config["takt_providers"])
    )


def _permissions(profile: Node) -> Permissions:
    steps = {name: mode.text() for name, mode in profile["step_permission_overrides"].mapping().items()}
    default = cast(Permission | None, profile["default_permission_mode"].optional_text())
    return Permissions(default, cast(dict[str, Permission], steps))


def _gate_overrides(overrides: Node) -> GateOverrides:
    steps, personas = (
        {name: read_gates(entry["quality_gates"]) for name, entry in overrides[group].mapping().items()}
        for group in ("steps", "personas")
    )
    edit_only = overrides["quality_gates_edit_only"].flag()
    return GateOverrides(read_gates(overrides["quality_gates"]), edit_only, steps, personas)
