"""What a loop is. A file and `define` give the same values; docs/loop-format.md explains each field."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from taktio.agents import Permission
from taktio.loops.contract import Contract
from taktio.loops.scalars import Argv, Cron, File, Flag, Function, Seconds, Words, Zone

Count = Annotated[int, Meta(ge=1, le=2**53)]
Dollars = Annotated[float, Meta(gt=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]

_SOURCES = ("file", "folder", "command", "http", "python")


class Part(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(names)}; found {' and '.join(given) or 'none'}")
        return given[0]

    def only_with(self, kinds: str, *options: str) -> None:
        """An option that would do nothing is refused, so that nobody relies on it."""
        if all(getattr(self, kind) is None for kind in kinds.split()):
            for option in options:
                if getattr(self, option) is not None:
                    raise ValueError(f"`{option}` applies only with {' or '.join(kinds.split())}")


class Check(Part, frozen=True, kw_only=True):
    """A question about the world, whose answer is yes or no."""

    command: Argv | None = None
    python: Function | None = None
    timeout: Seconds = Seconds(600)

    def __post_init__(self) -> None:
        self.one_of("command", "python")


class Webhook(Part, frozen=True, kw_only=True):
    port: Annotated[int, Meta(ge=0, le=65535)]
    secret_env: Text
    host: Text = "127.0.0.1"
    path: Annotated[str, Meta(pattern="^/")] = "/"
    events: Words | None = None
    key: Words | None = None
    max_bytes: Count = 1 << 20
    timeout: Seconds = Seconds(10)
    per_minute: Count = 600


class Trigger(Part, frozen=True, kw_only=True):
    cron: Cron | None = None
    every: Seconds | None = None
    webhook: Webhook | None = None
    queue: Flag | None = None
    until: Check | None = None
    manual: Flag | None = None
    timezone: Zone | None = None
    missed: Literal["once", "skip", "all"] | None = None
    poll: Seconds | None = None
    rounds: Count | None = None

    def __post_init__(self) -> None:
        if not getattr(self, self.kind):
            raise ValueError(f"`{self.kind}` is false; remove the trigger")
        self.only_with("cron", "timezone")
        self.only_with("cron every", "missed")
        self.only_with("queue until", "poll")
        self.only_with("until", "rounds")

    @property
    def kind(self) -> str:
        return self.one_of("cron", "every", "webhook", "queue", "until", "manual")


class Intake(Part, frozen=True, kw_only=True):
    file: File | None = None
    folder: File | None = None
    command: Argv | None = None
    http: Annotated[str, Meta(pattern="^https?://")] | None = None
    python: Function | None = None
    key: Words | None = None
    format: Literal["json", "csv"] | None = None
    items: Text | None = None
    pattern: Text | None = None
    token_env: Text | None = None
    timeout: Seconds = Seconds(120)

    def __post_init__(self) -> None:
        self.one_of(*_SOURCES)
        self.only_with("file command http", "format", "items")
        self.only_with("folder", "pattern")
        self.only_with("http", "token_env")

    @property
    def kind(self) -> str:
        return self.one_of(*_SOURCES)


class Classify(Part, frozen=True, kw_only=True):
    field: Text | None = None
    command: Argv | None = None
    python: Function | None = None
    agent: Text | None = None
    prompt: Text | None = None

    def __post_init__(self) -> None:
        self.one_of("field", "command", "python", "agent")
        self.only_with("agent", "prompt")


class Action(Part, frozen=True, kw_only=True):
    workflow: Text | None = None
    agent: Text | None = None
    command: Argv | None = None
    python: Function | None = None
    prompt: Text | None = None
    approval: Text | None = None
    idempotent: Flag | None = None
    always: Flag | None = None
    timeout: Seconds | None = None

    def __post_init__(self) -> None:
        self.one_of("workflow", "agent", "command", "python")
        self.only_with("agent command python", "idempotent")

    def __str__(self) -> str:
        kind = self.one_of("workflow", "agent", "command", "python")
        return f"{kind} {getattr(self, kind)}"


class Gate(Part, frozen=True, kw_only=True):
    command: Argv | None = None
    schema: Any = None
    python: Function | None = None
    agent: Text | None = None
    name: Text | None = None
    file: Text | None = None
    prompt: Text | None = None
    clause: Words = Words()
    timeout: Seconds = Seconds(900)

    def __post_init__(self) -> None:
        self.one_of("command", "schema", "python", "agent")
        self.only_with("schema", "file")
        self.only_with("agent", "prompt")

    def __str__(self) -> str:
        kind = self.one_of("command", "schema", "python", "agent")
        return self.name or (kind if kind == "schema" else f"{kind} {getattr(self, kind)}"[:200])


class Route(Part, frozen=True, kw_only=True):
    action: Action | None = None
    skip: Flag | None = None
    escalate: Flag | None = None
    gates: tuple[Gate, ...] | None = None
    publish: Action | None = None

    def __post_init__(self) -> None:
        if not getattr(self, kind := self.one_of("action", "skip", "escalate")):
            raise ValueError(f"`{kind}` is false; remove the route")
        self.only_with("action", "gates", "publish")

    def __str__(self) -> str:
        return str(self.action or ("skip" if self.skip else "escalate"))


class Workspace(Part, frozen=True, kw_only=True):
    directory: File | None = None
    isolation: Literal["none", "temporary", "worktree"] = "none"
    base: Text | None = None
    base_field: Text | None = None

    def __post_init__(self) -> None:
        if (self.base or self.base_field) and self.isolation != "worktree":
            raise ValueError("`base` and `base_field` apply only with `isolation: worktree`")


class Allow(Part, frozen=True, kw_only=True):
    permission: Permission | None = None
    tools: Words | None = None
    paths: Words | None = None
    never: Words = Words()
    env: Words = Words()
    clause: Words = Words()

    @property
    def guards_files(self) -> bool:
        return self.permission == "readonly" or self.paths is not None or bool(self.never)


class Source(Part, frozen=True, kw_only=True):
    file: File | None = None
    command: Argv | None = None

    def __post_init__(self) -> None:
        self.one_of("file", "command")


class Role(Part, frozen=True, kw_only=True):
    provider: Any = None  # A name, or in Python an `agents.Provider`.
    model: Text | None = None
    options: dict[str, Any] = {}
    prompt: Text | None = None


class State(Part, frozen=True, kw_only=True):
    store: File | None = None
    keep: Seconds = Seconds(90 * 86_400)


class Caps(Part, frozen=True, kw_only=True):
    items: Count | None = None
    time: Seconds | None = None
    tokens: Count | None = None
    cost: Dollars | None = None


class ItemCaps(Part, frozen=True, kw_only=True):
    attempts: Count = 3
    time: Seconds = Seconds(3600)
    tokens: Count = 10_000_000
    cost: Dollars = 20.0
    delay: Seconds | None = None


class Breaker(Part, frozen=True, kw_only=True):
    failures: Count = 5
    cooldown: Seconds = Seconds(900)


class Budgets(Part, frozen=True, kw_only=True):
    item: ItemCaps = ItemCaps()
    run: Caps = Caps()
    day: Caps = Caps()
    breaker: Breaker = Breaker()
    concurrency: Annotated[int, Meta(ge=1, le=256)] = 1


class Escalation(Part, frozen=True, kw_only=True):
    command: Argv | None = None
    webhook: Annotated[str, Meta(pattern="^https?://")] | None = None
    webhook_env: Text | None = None
    python: Function | None = None
    secret_env: Text | None = None
    timeout: Seconds = Seconds(30)

    def __post_init__(self) -> None:
        self.one_of("command", "webhook", "webhook_env", "python")
        self.only_with("webhook webhook_env", "secret_env")


class Exit(Part, frozen=True, kw_only=True):
    when: Check | None = None
    rounds: Count | None = None
    on_escalation: Flag | None = None


class Loop(Part, frozen=True, kw_only=True):
    """A checked definition, as `load` and `define` give it."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z")]
    objective: Text
    version: Count = 1
    contract: Contract | None = None
    timezone: Zone = Zone("UTC")
    triggers: tuple[Trigger, ...] = ()
    intake: Intake | None = None
    classify: Classify | None = None
    routes: dict[str, Route] = {}
    workspace: Workspace = Workspace()
    allow: Allow = Allow()
    context: tuple[Source, ...] = ()
    skills: tuple[File, ...] = ()
    agents: dict[str, Role] = {}
    action: Action | None = None
    gates: tuple[Gate, ...] = ()
    publish: Action | None = None
    state: State = State()
    budget: Budgets = Budgets()
    escalation: Escalation | None = None
    exit: Exit = Exit()
    # These two are not written by anyone: they say where the definition came from.
    file: str | None = None
    folder: str = ""

    @property
    def directory(self) -> str:
        return self.workspace.directory or self.folder

    @property
    def publishes_changes(self) -> bool:
        """Whether an attempt's work is a commit. Otherwise it is the output, or what was done in place."""
        return self.workspace.isolation == "worktree" and self.allow.permission != "readonly"

    def route(self, label: str | None) -> Route:
        """What becomes of an item of this class, with the gates and the publishing that apply to it."""
        route = self.routes.get(label or "") or Route(
            action=self.action, escalate=None if self.action else Flag(True)
        )
        if route.action is None:
            return route
        gates = (*self.gates, *(route.gates or ()))
        return Route(action=route.action, gates=gates, publish=route.publish or self.publish)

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
