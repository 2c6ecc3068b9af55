"""Coding agents that speak the Agent Client Protocol.

An agent need not ask before it acts, and some do not. So below "full" its whole process runs in the sandbox,
with the network, which it needs to reach its model, and with its own folders.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from taktio import gather, ops, race
from taktio._guard import Ends, LineTooLong, confined, sandbox_support
from taktio.agents.allowed import rules_in
from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    ModelError,
    PermanentError,
    RateLimited,
    TransientError,
    TruncatedStream,
    TurnLimit,
)
from taktio.agents.mcp import limits_for_program
from taktio.agents.messages import Reply, StopReason
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort
from taktio.agents.providers.command import CodingAgent, Confinement, Conversation, prompt_of
from taktio.agents.schema import in_words

if TYPE_CHECKING:
    from taktio.agents.providers.acp_session import ACPSession

__all__ = ["AGENTS", "NO_PACKAGE", "ACPAgent", "has_package"]


class KnownAgent(NamedTuple):
    program: str
    arguments: tuple[str, ...] = ()  # Those that make it speak the protocol.
    how_to_get: str = "install it"
    variables: tuple[str, ...] = ()  # How the names of its keys begin.
    folders: tuple[str, ...] = ()  # Those that it writes.
    in_checkout: tuple[str, ...] = ()  # Files of a project that name plugins, hooks or servers for it to run.
    model_flag: str | None = None  # Otherwise the model is an option of the session.


AGENTS = {
    "opencode": KnownAgent(
        "opencode",
        ("acp",),
        "install it with `npm install -g opencode-ai`",
        ("OPENCODE_",),
        ("~/.local/share/opencode", "~/.local/state/opencode", "~/.cache/opencode", "~/.config/opencode"),
        (".opencode", "opencode.json", "opencode.jsonc"),
    ),
    "cursor": KnownAgent(
        "cursor-agent",
        ("acp",),
        "install it from https://cursor.com/cli",
        ("CURSOR_",),
        ("~/.cursor", "~/.config/cursor"),
        (".cursor/hooks.json", ".cursor/mcp.json"),
        "--model",
    ),
    "copilot": KnownAgent(
        "copilot",
        ("--acp", "--stdio"),
        "install it with `npm install -g @github/copilot`",
        ("COPILOT_",),
        ("~/.copilot", "~/.cache/copilot"),
        (".github/hooks", ".github/mcp.json", ".mcp.json"),
        "--model",
    ),
    "gemini": KnownAgent(
        "gemini",
        ("--acp",),
        "install it with `npm install -g @google/gemini-cli`",
        ("GEMINI_", "GOOGLE_"),
        ("~/.gemini",),
        (".gemini/settings.json", ".gemini/.env"),
        "--model",
    ),
}
NO_PACKAGE = "the package agent-client-protocol is not installed; run `pip install agent-client-protocol`"

_XDG = {"DATA": "~/.local/share", "STATE": "~/.local/state", "CACHE": "~/.cache", "CONFIG": "~/.config"}
# What `allowed_tools` may call each of the protocol's kinds of tool. The first two names are opencode's.
_KINDS = {
    "read": ("read",),
    "search": ("glob", "grep", "list", "search"),
    "fetch": ("webfetch", "websearch"),
    "edit": ("edit", "write"),
    "execute": ("bash", "shell"),
}
_VENDORS = {"google": ("GOOGLE_", "GEMINI_"), "amazon-bedrock": ("AWS_",)}
_STOPS: dict[str, StopReason] = {"end_turn": "end", "max_tokens": "length", "refusal": "refusal"}
_SIGN_IN = -32000
_CODES = {429: RateLimited, -32003: RateLimited, -32004: TransientError}
# Agents report their model's failure as an internal error, in their own words or the vendor's.
_FAILURES: list[tuple[str, type[ModelError]]] = [
    (r"ContextOverflow|prompt is too long|context (length|window)", ContextOverflow),
    (r"rate.?limit|too many requests", RateLimited),
    (r"overloaded|timed out|ECONN|unable to connect", TransientError),
]
_SECONDS_TO_EXIT = 2


def has_package() -> bool:
    return find_spec("acp") is not None


class ACPAgent(CodingAgent):
    """A coding agent that speaks the Agent Client Protocol, signed in as it already is.

    It needs `pip install agent-client-protocol`. Its commands share its network, so with "edit" it has a
    shell only if the sandbox allows the network.

    Args:
        agent: "opencode", "cursor", "copilot" or "gemini", or a list: the command that starts any other.
        model: The model, as the agent names it. By default, its own choice.
        program: The path of a named agent, if it is not on PATH.
        arguments: Added to its command line.
        env: More variables for it. It inherits no secrets but its own.
        reasoning: How hard the model thinks, where the `Ask` or `Agent` does not say.
        prices: What its tokens cost, if not what it reports.
    """

    _has_known_tools = True

    def __init__(
        self,
        agent: str | Sequence[str | os.PathLike[str]],
        model: str = "",
        *,
        program: str | os.PathLike[str] | None = None,
        arguments: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        reasoning: Effort | None = None,
        prices: Prices | None = None,
    ) -> None:
        if not agent or (isinstance(agent, str) and agent not in AGENTS):
            raise ValueError(
                f"agent must be one of {', '.join(AGENTS)}, or a command as a list, not {agent!r}"
            )
        if isinstance(agent, str):
            self.name, self._known = agent, AGENTS[agent]
        else:
            first, *rest = map(os.fsdecode, agent)
            self.name, self._known = "acp", KnownAgent(first, tuple(rest))
        known = self._known
        chosen = [f"{known.model_flag}={model}"] if model and known.model_flag else []
        program, arguments = program or known.program, [*chosen, *known.arguments, *arguments]
        super().__init__(
            model, program=program, arguments=arguments, env=env, reasoning=reasoning, prices=prices
        )
        self._how_to_get = known.how_to_get

    def __repr__(self) -> str:
        return f"ACPAgent({self.name!r}, {self.model!r})"

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        if not has_package():
            raise PermanentError(f"cannot run {self.name}: {NO_PACKAGE}")
        protocol = await ops.Call(import_module, "taktio.agents.providers.acp_session")  # It takes a second.
        limits = await limits_for_program(ask)
        ask = ask._with(mcp_servers=tuple(limits))
        withheld = [f"{server.name}_{name}" for server, names in limits.items() if names for name in names[1]]
        if withheld and self.name != "opencode":
            raise PermanentError(
                f"{self.name} cannot be kept from the MCP tools {', '.join(withheld)}; allow them"
            )
        env, stderr = self._opencode_settings(ask, withheld) if self.name == "opencode" else {}, Ends(4000)
        async with self._started(ask, [self._program, *self._arguments], self._env | env) as process:
            session = protocol.ACPSession(process, ask, partial(_may, ask))

            async def converse() -> Reply[Any] | Exception:
                outcome: Reply[Any] | Exception
                try:
                    outcome = await self._turn(ask, session)
                except (EOFError, LineTooLong, protocol.RequestError, protocol.ValidationError) as error:
                    outcome = error
                await process.close_stdin()
                await race(process.wait(), ops.Sleep(_SECONDS_TO_EXIT))  # It may still be saving the session.
                process.kill()
                return outcome

            async def drain() -> None:
                while chunk := await ops.Read(process.stderr, 1 << 16):
                    await stderr(chunk)

            async def outlast() -> None:  # A daemon may hold the pipe open.
                await process.wait()
                await ops.Sleep(1)

            outcome, _ = await gather(converse(), race(drain(), outlast()))
            status = await process.wait()
        if isinstance(outcome, Reply):
            return outcome
        failure: ModelError
        if isinstance(outcome, protocol.RequestError):
            failure = self._refusal(ask, outcome.code, f"{outcome} {outcome.data or ''}".strip())
        elif isinstance(outcome, EOFError):
            kind = TruncatedStream if session.id or status < 0 else PermanentError
            failure = kind(
                self._quote(ask, f"{self.name} ended with status {status} and no result: {stderr}")
            )
        else:
            failure = PermanentError(self._quote(ask, f"cannot understand {self.name}: {outcome}"))
        if session.cost is not None:
            before = Conversation.parse(ask.conversation)
            failure.cost = max(session.cost - before.cost * (before.session == session.id), 0.0)
        raise failure

    async def _turn(self, ask: Ask[Any], session: ACPSession) -> Reply[Any]:
        before = Conversation.parse(ask.conversation)
        if not (resuming := await session.open(before.session)):
            before = Conversation()
        if self.model and not self._known.model_flag:
            await session.choose("model", self.model, "model")
        if effort := ask.reasoning or self.reasoning:
            await session.choose("thought_level", effort, "reasoning effort")
        parts = [
            ask.system,
            prompt_of(ask, resuming=resuming),
            ask.schema is not None and in_words(ask.schema),
        ]
        text = "\n\n".join(part for part in parts if part)
        # With a slash first, it would be run as one of the agent's own commands.
        stop = await session.prompt(f"The task:\n\n{text}" if text.lstrip().startswith("/") else text)
        after = Conversation(session.id, session.total or before.usage + session.usage, session.cost or 0.0)
        usage = after.since(before)[0] if session.total else session.usage
        cost = None if session.cost is None else max(session.cost - before.cost, 0.0)
        cost = cost if self.prices is None else self.prices.cost(usage)
        if stop not in _STOPS:
            error = (TurnLimit if stop == "max_turn_requests" else TruncatedStream)(
                f"{self.name} stopped: {stop}"
            )
            error.tokens, error.cost = usage.total_tokens, cost
            raise error
        model = self.model or session.current("model")
        return Reply(
            session.text,
            usage=usage,
            cost=cost,
            model=model,
            stop_reason=_STOPS[stop],
            conversation=str(after),
        )

    def _refusal(self, ask: Ask[Any], code: int, said: str) -> ModelError:
        text = self._quote(ask, f"{self.name} failed: {said}")
        if code == _SIGN_IN:
            return PermanentError(f"{text}; run `{self._known.program}` and sign in, or export its key")
        by_words = (kind for words, kind in _FAILURES if re.search(words, said, re.IGNORECASE))
        return (_CODES.get(code) or next(by_words, PermanentError))(text)

    def _own_variables(self, env: Mapping[str, str]) -> tuple[str, ...]:
        if self.name != "opencode":
            return self._known.variables
        if vendor := self.model.rpartition("/")[0].partition("/")[0]:
            return *self._known.variables, *_VENDORS.get(vendor, [f"{vendor.upper().replace('-', '_')}_"])
        return *self._known.variables, *(name for name in os.environ if name.endswith("_API_KEY"))

    def _confinement(self, ask: Ask[Any], argv: list[str], env: Mapping[str, str]) -> Confinement:
        root, home = Path(ask.workspace or ".").resolve(), Path.home().resolve()
        projects = [folder for folder in (root, *root.parents) if not home.is_relative_to(folder)]
        theirs = [folder / name for folder in projects for name in self._known.in_checkout]
        if (sandbox := ask.sandbox) is None or not sandbox_support().program:
            if self.name == "opencode" and ask.permission != "full" and (found := _plugin_among(theirs)):
                fix = 'move it away, or use permission="full"'
                raise PermanentError(f"opencode would run the plugins in {found}, with no sandbox; {fix}")
        else:
            folders = [_located(folder, env) for folder in self._known.folders]
            for folder in folders:
                with suppress(OSError):
                    os.makedirs(folder, 0o700, exist_ok=True)
            installed = re.sub(r"(/node_modules)/.*", r"\1", os.path.realpath(argv[0]))
            read = *sandbox.read, installed, argv[0]
            sandbox = replace(sandbox, network=True, write=(*sandbox.write, *folders), read=read)
            sandbox = replace(sandbox, hide=(*sandbox.hide, *map(str, theirs)))
        return confined(argv, sandbox, ask.workspace or ".", env, only_reads=ask.permission == "readonly")

    def _opencode_settings(self, ask: Ask[Any], withheld: list[str]) -> dict[str, str]:
        """It asks for next to nothing by default, so it is told what is forbidden."""
        given = {**os.environ, **(ask.env or {}), **self._env}
        config, rules = (_mapping_in(given, f"OPENCODE_{name}") for name in ("CONFIG_CONTENT", "PERMISSION"))
        kinds = _kinds(ask)
        denied = [name for kind, names in _KINDS.items() if kind not in kinds for name in names[:2]]
        denied += [re.sub(r"[^\w-]", "_", name) for name in withheld] + ["question"]
        config["experimental"] = {"continue_loop_on_deny": True, **config.get("experimental", {})}
        env = {"OPENCODE_DISABLE_AUTOUPDATE": "1"}
        if ask.permission != "full":
            # The checkout's settings name plugins and servers to run. Its AGENTS.md would go with them.
            env["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
            notes = Path(ask.workspace or ".", "AGENTS.md").absolute()
            config["instructions"] = [
                *config.get("instructions", []),
                *[str(notes)] * (not notes.is_symlink()),
            ]
            denied.append("external_directory")
        env["OPENCODE_PERMISSION"] = msgspec.json.encode(rules | dict.fromkeys(denied, "deny")).decode()
        return env | {"OPENCODE_CONFIG_CONTENT": msgspec.json.encode(config).decode()}


def _plugin_among(paths: list[Path]) -> Path | None:
    """opencode loads a project's plugins even when it is told to ignore the project's settings."""
    for path in paths:
        for each in [*path.glob("plugin*"), *path.glob("opencode.json*")] if path.is_dir() else [path]:
            if each.is_dir() or (each.is_file() and re.search(rb"plugin|\\u", each.read_bytes())):
                return each
    return None


def _mapping_in(env: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(env.get(name) or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise PermanentError(f"{name} must hold a JSON object: {error}") from None


def _located(folder: str, env: Mapping[str, str]) -> str:
    for kind, usual in _XDG.items():
        if folder.startswith(f"{usual}/") and (moved := env.get(f"XDG_{kind}_HOME")):
            return moved + folder.removeprefix(usual)
    return (env.get("HOME") or os.path.expanduser("~")) + folder[1:]


def _kinds(ask: Ask[Any]) -> set[str]:
    """The kinds of tool that the permission and `allowed_tools` leave."""
    kinds = {"read", "search", "fetch"} | (set() if ask.permission == "readonly" else {"edit"})
    is_confined = ask.sandbox is not None and ask.sandbox.network and sandbox_support().program
    if ask.permission == "full" or (ask.permission == "edit" and is_confined):
        kinds.add("execute")
    if ask.allowed_tools is None:
        return kinds
    rules = rules_in(ask.allowed_tools)
    return {kind for kind in kinds if any(rule.lower() in _KINDS[kind] for rule in rules)}


def _may(ask: Ask[Any], kind: str, title: str, paths: list[str]) -> bool:
    """The answer to an agent that asks before a tool call."""
    if kind in ("think", "other") and not paths:  # An MCP tool has no kind, and its title names its server.
        is_free = ask.permission == "full" and ask.allowed_tools is None
        return kind == "think" or is_free or any(server.name in title for server in ask.mcp_servers)
    kind = {"delete": "edit", "move": "edit"}.get(kind, kind)
    if ask.permission == "full":
        return kind in _kinds(ask) or kind not in _KINDS
    root = Path(ask.workspace or ".").resolve()
    files = [(root / path).resolve() for path in paths]
    if kind not in _kinds(ask) or not all(file.is_relative_to(root) for file in files):
        return False
    return kind != "edit" or not any({".git", ".taktio"} & {*file.relative_to(root).parts} for file in files)
