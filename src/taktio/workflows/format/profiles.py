"""runtime.yaml: named profiles of provider, model and options, and who gets which."""

from pathlib import Path
from typing import cast

from taktio._project import Node, choose_from
from taktio.agents import Permission

from .lookup import Lookup, absolute
from .model import Target
from .settings import Routes
from .shapes import ANYTHING, NAMES, TEXT, ListOf, MapOf, Record
from .sources import Sources
from .syntax import PERMISSION
from .targets import combine, family, overlay, read_presets

_GROUPS = ("personas", "tags", "steps", "internal_agents")
_PICK = Record({"profile": TEXT, "ladder": ListOf(TEXT, 1), "pool": TEXT})
_ASSIGNMENT = {
    "defaults": _PICK,
    "targets": Record({**dict.fromkeys(_GROUPS, MapOf(_PICK)), "companions": ANYTHING}),
}
_PROFILE = Record(
    {
        "provider": TEXT,
        "model": TEXT,
        "options": MapOf(ANYTHING),
        "capabilities": NAMES,
        "permission_mode": PERMISSION,
        "extends": TEXT,
    }
)
_PROVIDER = Record(
    {
        "profiles": MapOf(_PROFILE),
        "assignments": MapOf(Record(_ASSIGNMENT)),
        "directories": MapOf(TEXT),
        "auto_routing": ANYTHING,
        **_ASSIGNMENT,
    }
)
RUNTIME = Record(
    {"version": TEXT, "provider": _PROVIDER},
    ignored={
        "companion": "No advisory reviewers run.",
        "loop_analysis": "No analysis follows a run.",
        "mcp": "Declare the servers in the workflow's `mcp_servers`.",
    },
)


class Profiles:
    """The `provider` sections of the user's and the project's file. A project's entry replaces the user's."""

    def __init__(self, user: Node, project: Node, lookup: Lookup, sources: Sources) -> None:
        named = {
            key: project.holding(user[key].mapping() | project[key].mapping())
            for key in ("profiles", "assignments", "directories")
        }
        self._section = (project or user).holding(user.mapping() | project.mapping() | named)
        self._lookup = lookup
        self._sources = sources

    def assign(self, project_dir: Path) -> tuple[Target, Routes]:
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

    def _pick(self, pick: Node) -> Target:
        if pool := pick["pool"]:
            name = self._section["auto_routing"]["pools"][pool.text()]["fallback_profile"]
            self._sources.warn(pool.warning("taktio does not choose within a pool", "Its fallback is used."))
        else:
            name = next(iter(pick["profile"] or pick["ladder"]), pick["profile"])
        if not name:
            raise pick.error("this entry leads to no profile", "Write `profile: NAME`.")
        target = self._profile(name, ())
        if not target.provider:
            raise name.error(f"the profile {name.describe()} has no `provider`", "Add one to it.")
        return target

    def _profile(self, name: Node, chain: tuple[str, ...]) -> Target:
        if name.text() in chain or len(chain) > 8:
            raise name.error("profiles extend each other in a cycle, or over 8 deep", "Remove one `extends`.")
        profile = self._entry("profiles", name)
        base = self._profile(profile["extends"], (*chain, name.text())) if profile["extends"] else Target()
        provider = profile["provider"].optional_text() or base.provider
        options = overlay(
            read_presets(profile["capabilities"], self._lookup, self._sources),
            {family(provider or ""): profile["options"].data() or {}},
        )
        mode = cast(Permission | None, profile["permission_mode"].optional_text())
        return combine(base, Target(provider, profile["model"].optional_text(), options, mode))

    def _entry(self, section: str, name: Node) -> Node:
        entries = self._section[section].mapping()
        if name.text() not in entries:
            fix = choose_from(name.text(), entries, otherwise="Define it there.")
            raise name.error(f"{name.describe()} is not in `provider.{section}`", fix)
        return entries[name.text()]
