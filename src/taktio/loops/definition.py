"""What a loop is. A file and `define` give the same values; docs/reference/loop-format.md has the fields."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from inspect import iscoroutinefunction
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct

from taktio._project import SandboxSettings, find_project, read_document, strict_shell
from taktio.agents import Permission
from taktio.agents.schema import check_schema
from taktio.durable.run import name_of
from taktio.loops.contract import Contract
from taktio.loops.records import in_words

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400, "w": 604_800, "week": 604_800}
_SPAN = re.compile(rf"(\d+(?:\.\d+)?) *({'|'.join(sorted(_UNITS, key=len, reverse=True))})s? *")
_NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_NICKNAMES |= {"@midnight": "0 0 * * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *"}


class Seconds(float):
    """A length of time."""


class FullPath(str):
    """An absolute path."""


class Zone(str):
    """The name of a time zone."""


class Cron(str):
    """Five fields that have a next time."""


class Argv(tuple[str, ...]):
    """A command. Nothing is ever substituted into it."""

    def __str__(self) -> str:
        return self[2].strip() if self._is_script else shlex.join(self)

    @property
    def _is_script(self) -> bool:
        return len(self) == 3 and self[:2] == ("/bin/sh", "-c")

    def strict(self) -> Argv:
        """The same, but a script fails with any of its commands, and not only its last."""
        return Argv(strict_shell(self[2])) if self._is_script else self


class PythonCall:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call

    def __str__(self) -> str:
        return name_of(self.call)


class GateSchema:
    """A JSON Schema, or in Python any type."""

    def __init__(self, schema: Any) -> None:
        check_schema(schema)
        self.schema = schema


def read_scalar(folder: str, sources: list[str], kind: type, value: Any) -> Any:
    """msgspec's `dec_hook`, once two arguments are bound. The files that it reads are added to `sources`."""
    if kind is PythonCall:
        call = value if callable(value) else _find(_text(value), folder)
        sources += [call.__code__.co_filename] if hasattr(call, "__code__") else []
        return PythonCall(call)
    if kind is GateSchema and isinstance(value, str):
        sources.append(path := read_scalar(folder, sources, FullPath, value))
        return GateSchema(read_document(Path(path)).data())
    if kind is FullPath:
        return FullPath(os.path.normpath(os.path.join(folder, os.path.expanduser(_text(value)))))
    return _READERS.get(kind, kind)(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value or not value.strip():
        raise ValueError(f"expected text, found {value!r:.80}")
    return value


def _argv(value: Any) -> Argv:
    if isinstance(value, str):
        if found := re.search(r"(?<![$'\"])\{\{? *item\b[^}]*\}+", value):
            raise ValueError(f'{found[0]} is not filled in, as text could become code; write "$ITEM_FIELD"')
        return Argv(("/bin/sh", "-c", _text(value)))
    if not value:
        raise ValueError("the command is empty")
    return Argv(part and _text(part) for part in (value if isinstance(value, (list, tuple)) else [value]))


def _seconds(value: Any) -> Seconds:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and not _SPAN.sub("", text := value.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(text))
    if type(seconds) not in (int, float) or not 0 < seconds < 1e10:
        raise ValueError(f"expected a time above zero with its unit, as 30s, 10m or 2h, found {value!r:.80}")
    return Seconds(seconds)


def _zone(value: Any) -> Zone:
    try:
        return Zone(ZoneInfo(_text(value)).key)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"there is no time zone {value!r:.80}; write one such as Europe/Berlin") from None


def _cron(value: Any) -> Cron:
    text = " ".join(_text(value).split())
    text = _NICKNAMES.get(text.lower(), text)
    try:
        if len(text.split()) != 5:
            raise CronSimError("expected minute, hour, day, month and weekday")
        next(CronSim(text, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f"{text!r:.80} is not a schedule ({str(error).lower() or 'it never comes'})"
        ) from None
    return Cron(text)


def _find(reference: str, folder: str) -> Callable[..., Any]:
    where, _, name = reference.rpartition(":")
    if not where:
        raise ValueError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, found {reference!r:.80}")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = _script(os.path.join(folder, where)) if where.endswith(".py") else import_module(where)
    except Exception as error:
        raise ValueError(f"cannot import {where} ({in_words(error)})") from error
    if not callable(found := getattr(module, name, None)):
        raise ValueError(f"{where} has no function {name!r:.80}")
    return found  # type: ignore[no-any-return]


def _script(path: str) -> ModuleType:
    name = f"taktio_loop_{sha256(os.fsencode(path)).hexdigest()[:16]}"  # Many loops have a `checks.py`.
    if name not in sys.modules:
        spec: Any = spec_from_file_location(name, path)
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_READERS: dict[type, Callable[[Any], Any]] = {Argv: _argv, Cron: _cron, Seconds: _seconds, Zone: _zone}

NAME = r"^[^\W_][\w-]{0,63}\Z"
Count = Annotated[int, Meta(ge=1, le=2**53)]
Dollars = Annotated[float, Meta(gt=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]
Words = tuple[Text, ...]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    main: ClassVar[str | None] = None  # The field that a lone value fills.
    kinds: ClassVar[tuple[str, ...]] = ()  # The fields of which exactly one is given.
    # For an option, the kinds that use it. With another it is refused, so that nobody relies on it.
    only_with: ClassVar[dict[str, str]] = {}

    @classmethod
    def shorthand(cls, value: Any) -> dict[str, Any] | None:
        if callable(value) and "python" in cls.__struct_fields__:
            return {"python": value}
        is_switch = (cls, value) in ((Intake, "pull_requests"), (Action, "pull_request"))
        if is_switch or (cls in (Trigger, ClassRoute) and isinstance(value, str)):
            return {value: True}
        return {cls.main: value} if cls.main else None

    def __post_init__(self) -> None:
        given = [name for name in self.kinds if getattr(self, name) is not None]
        if self.kinds and len(given) != 1:
            raise ValueError(
                f"give exactly one of {', '.join(self.kinds)}; found {' and '.join(given) or 'none'}"
            )
        if given and getattr(self, given[0]) is False:
            raise ValueError(f"`{given[0]}` is false; remove this entry")
        for option, kinds in self.only_with.items():
            if getattr(self, option) is not None and self.kind not in kinds.split():
                raise ValueError(f"`{option}` applies only with {kinds.replace(' ', ' or ')}")

    @property
    def kind(self) -> str:
        return next(name for name in self.kinds if getattr(self, name) is not None)


class Check(Section, frozen=True, kw_only=True):
    """A question about the world, whose answer is yes or no."""

    kinds = "command", "python"
    command: Argv | None = None
    python: PythonCall | None = None
    timeout: Seconds = Seconds(600)


class Webhook(Section, frozen=True, kw_only=True):
    port: Annotated[int, Meta(ge=0, le=65535)]
    secret_env: Text
    host: Text = "127.0.0.1"
    path: Annotated[str, Meta(pattern="^/")] = "/"
    events: Words | None = None
    key: Words | None = None
    max_bytes: Count = 1 << 20
    timeout: Seconds = Seconds(10)
    per_minute: Count = 600


class Trigger(Section, frozen=True, kw_only=True):
    kinds = "cron", "every", "webhook", "queue", "until", "manual"
    only_with: ClassVar = {
        "timezone": "cron",
        "missed": "cron every",
        "poll": "queue until",
        "rounds": "until",
    }
    cron: Cron | None = None
    every: Seconds | None = None
    webhook: Webhook | None = None
    queue: bool | None = None
    until: Check | None = None
    manual: bool | None = None
    timezone: Zone | None = None
    missed: Literal["once", "skip", "all"] | None = None
    poll: Seconds | None = None
    rounds: Count | None = None


class _Switch(Section, frozen=True, kw_only=True):
    """Options that all have defaults, so `true` stands for them."""

    repo: Annotated[str, Meta(pattern=r"^[\w.-]+/[\w.-]+\Z")] | None = None

    @classmethod
    def shorthand(cls, value: Any) -> dict[str, Any] | None:
        return {"repo": None} if str(value).lower() in ("true", "yes", "on") else None


class PullRequestFilter(_Switch, frozen=True, kw_only=True):
    authors: Words = ()
    labels: Words = ()
    commenters: Words = ()
    forks: bool = True
    drafts: bool = False
    pushes: Count = 3


class PullRequestOptions(_Switch, frozen=True, kw_only=True):
    base: Text | None = None
    draft: bool | None = None


class Intake(Section, frozen=True, kw_only=True):
    main = "file"
    kinds = "file", "command", "http", "folder", "python", "pull_requests"
    only_with: ClassVar = {
        "format": "file command http",
        "items": "file command http",
        "key": "file folder command http python",
        "pattern": "folder",
        "token_env": "http",
    }
    file: FullPath | None = None
    folder: FullPath | None = None
    command: Argv | None = None
    http: Annotated[str, Meta(pattern="^https?://")] | None = None
    python: PythonCall | None = None
    pull_requests: PullRequestFilter | None = None
    key: Words | None = None
    format: Literal["json", "csv"] | None = None
    items: Text | None = None
    pattern: Text | None = None
    token_env: Text | None = None
    timeout: Seconds = Seconds(120)


class Classify(Section, frozen=True, kw_only=True):
    main = "field"
    kinds = "field", "command", "python", "agent"
    only_with: ClassVar = {"prompt": "agent"}
    field: Text | None = None
    command: Argv | None = None
    python: PythonCall | None = None
    agent: Text | None = None
    prompt: Text | None = None


class Action(Section, frozen=True, kw_only=True):
    kinds = "workflow", "agent", "command", "python", "pull_request"
    only_with: ClassVar = {
        "prompt": "workflow agent command python",
        "always": "workflow agent command python",
        "idempotent": "agent command python",
    }
    workflow: Text | None = None
    agent: Text | None = None
    command: Argv | None = None
    python: PythonCall | None = None
    pull_request: PullRequestOptions | None = None
    prompt: Text | None = None
    approval: Text | None = None
    idempotent: bool | None = None
    always: bool | None = None
    timeout: Seconds | None = None

    def __str__(self) -> str:
        return self.kind if self.pull_request else f"{self.kind} {getattr(self, self.kind)}"

    @property
    def is_one_effect(self) -> bool:
        """Otherwise it is a program, whose every effect is journaled."""
        return bool(self.command or (self.python and not iscoroutinefunction(self.python.call)))

    @property
    def is_delegated(self) -> bool:
        """Whether a model decides what is done."""
        return bool(self.agent or self.workflow)


class Gate(Section, frozen=True, kw_only=True):
    kinds = "command", "schema", "python", "agent"
    only_with: ClassVar = {"file": "schema", "prompt": "agent"}
    command: Argv | None = None
    schema: GateSchema | None = None
    python: PythonCall | None = None
    agent: Text | None = None
    name: Text | None = None
    file: Text | None = None
    prompt: Text | None = None
    clause: Words = ()
    timeout: Seconds = Seconds(900)

    def __str__(self) -> str:
        return self.name or (
            self.kind if self.kind == "schema" else f"{self.kind} {getattr(self, self.kind)}"[:200]
        )


class ClassRoute(Section, frozen=True, kw_only=True):
    kinds = "action", "skip", "escalate"
    only_with: ClassVar = {"gates": "action", "publish": "action"}
    action: Action | None = None
    skip: bool | None = None
    escalate: bool | None = None
    gates: tuple[Gate, ...] | None = None
    publish: Action | None = None

    def __str__(self) -> str:
        return str(self.action or self.kind)


class WorkspaceSettings(Section, frozen=True, kw_only=True):
    directory: FullPath | None = None
    isolation: Literal["none", "temporary", "worktree"] = "none"
    base: Text | None = None
    base_field: Text | None = None
    keep: Words = ()

    def __post_init__(self) -> None:
        if (self.base or self.base_field or self.keep) and self.isolation != "worktree":
            raise ValueError("`base`, `base_field` and `keep` apply only with `isolation: worktree`")


class Allow(Section, frozen=True, kw_only=True):
    permission: Permission | None = None
    tools: Words | None = None
    paths: Words | None = None
    never: Words = ()
    rewrite: Words = ()
    env: Words = ()
    sandbox: SandboxSettings | None = None
    clause: Words = ()

    @property
    def guards_files(self) -> bool:
        return self.permission == "readonly" or self.paths is not None or bool(self.never)


class Source(Section, frozen=True, kw_only=True):
    main = "file"
    kinds = "file", "command"
    file: FullPath | None = None
    command: Argv | None = None


class Role(Section, frozen=True, kw_only=True):
    main = "provider"
    provider: Any = None  # A name, or in Python an `agents.Provider`.
    model: Text | None = None
    options: dict[str, Any] = {}
    prompt: Text | None = None


class StateSettings(Section, frozen=True, kw_only=True):
    store: FullPath | None = None
    keep: Seconds = Seconds(90 * 86_400)


class Caps(Section, frozen=True, kw_only=True):
    items: Count | None = None
    time: Seconds | None = None
    tokens: Count | None = None
    cost: Dollars | None = None


class ItemCaps(Section, frozen=True, kw_only=True):
    attempts: Count = 3
    time: Seconds = Seconds(3600)
    tokens: Count = 10_000_000
    cost: Dollars = 20.0
    delay: Seconds | None = None


class Breaker(Section, frozen=True, kw_only=True):
    failures: Count = 5
    cooldown: Seconds = Seconds(900)


class Budgets(Section, frozen=True, kw_only=True):
    item: ItemCaps = ItemCaps()
    run: Caps = Caps()
    day: Caps = Caps()
    breaker: Breaker = Breaker()
    concurrency: Annotated[int, Meta(ge=1, le=256)] = 1


class Escalation(Section, frozen=True, kw_only=True):
    kinds = "command", "webhook", "webhook_env", "python"
    only_with: ClassVar = {"secret_env": "webhook webhook_env"}
    command: Argv | None = None
    webhook: Annotated[str, Meta(pattern="^https?://")] | None = None
    webhook_env: Text | None = None
    python: PythonCall | None = None
    secret_env: Text | None = None
    timeout: Seconds = Seconds(30)


class Exit(Section, frozen=True, kw_only=True):
    when: Check | None = None
    rounds: Count | None = None
    on_escalation: bool | None = None


class Loop(Section, frozen=True, kw_only=True):
    """A checked definition, as `load` and `define` give it.

    Attributes:
        name: What its memory is kept under.
        objective: What it is for.
        file: The path that it was read from, or None for a loop made in Python.
    """

    refused: ClassVar = dict.fromkeys(("file", "folder"), "It belongs under `intake`.") | dict.fromkeys(
        ("sources", "needs_cost"), "Remove it."
    )

    name: Annotated[str, Meta(pattern=NAME)]
    objective: Text
    version: Count = 1
    contract: Contract | None = None
    timezone: Zone = Zone("UTC")
    triggers: tuple[Trigger, ...] = ()
    intake: Intake | None = None
    classify: Classify | None = None
    routes: dict[str, ClassRoute] = {}
    workspace: WorkspaceSettings = WorkspaceSettings()
    allow: Allow = Allow()
    context: tuple[Source, ...] = ()
    skills: tuple[FullPath, ...] = ()
    agents: dict[str, Role] = {}
    action: Action | None = None
    gates: tuple[Gate, ...] = ()
    publish: Action | None = None
    state: StateSettings = StateSettings()
    budget: Budgets = Budgets()
    escalation: Escalation | None = None
    exit: Exit = Exit()
    # These are not written by anyone: they say where the definition came from.
    file: str | None = None
    folder: str = ""
    sources: tuple[str, ...] = ()  # The contract, schemas and Python files that it names.
    needs_cost: bool = False  # Someone wrote a cap in dollars, so every call must have a price.

    @property
    def directory(self) -> str:
        return self.workspace.directory or self.folder

    @property
    def project(self) -> str:
        """The folder whose `.takt/` has the settings and the workflows."""
        return find_project(self.directory)

    @property
    def pull_requests(self) -> PullRequestFilter | None:
        return self.intake.pull_requests if self.intake else None

    @property
    def publishes_changes(self) -> bool:
        """Whether an attempt's work is a commit. Otherwise it is the output, or what was done in place."""
        return self.workspace.isolation == "worktree" and self.allow.permission != "readonly"

    def route(self, label: str | None) -> ClassRoute:
        """What becomes of an item of this class, with the gates and the publishing that apply to it."""
        route = self.routes.get(label or "") or ClassRoute(
            action=self.action, escalate=None if self.action else True
        )
        if route.action is None:
            return route
        gates = (*self.gates, *(route.gates or ()))
        return ClassRoute(action=route.action, gates=gates, publish=route.publish or self.publish)

    def all_routes(self) -> list[ClassRoute]:
        return [self.route(label) for label in (None, *self.routes)]

    def all_actions(self) -> list[Action]:
        return [each for route in self.all_routes() for each in (route.action, route.publish) if each]

    def having(self, kind: str) -> list[Trigger]:
        return [trigger for trigger in self.triggers if trigger.kind == kind]

    @property
    def rounds_are_items(self) -> bool:
        """Not so if events alone bring work: a round played by hand then only finishes what is owed."""
        return self.intake is None and {trigger.kind for trigger in self.triggers} - {"manual"} != {"webhook"}

    def all_gates(self) -> list[Gate]:
        return [*self.gates, *(gate for route in self.routes.values() for gate in route.gates or ())]

    def secret_names(self) -> set[str]:
        """The variables that hold this loop's own secrets."""
        parts = [self.intake, self.escalation, *(trigger.webhook for trigger in self.triggers)]
        names = (
            getattr(part, f"{kind}_env", None) for part in parts for kind in ("secret", "token", "webhook")
        )
        keys = (role.options.get("api_key_env") for role in self.agents.values())
        return {name for name in (*names, *keys) if isinstance(name, str)}
