"""The `codex` command-line agent."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from taktio._guard import Ends, Lines, Sandbox
from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    ModelError,
    PermanentError,
    RateLimited,
    TransientError,
    TruncatedStream,
    classify,
)
from taktio.agents.mcp import ToolLimits, limits_for_program
from taktio.agents.messages import Reply, Usage
from taktio.agents.pricing import prices_of
from taktio.agents.providers.command import CodingAgent, Conversation, Scratch, event_in, prompt_of
from taktio.agents.schema import closed, in_words

_SANDBOXES = {"readonly": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
_FIRST_WITH_PROFILES = 0, 165  # 0.150 has them, but cannot start a command if two files are denied.
_TOO_OLD = "that is prevented only by codex 0.165 and later; run `npm install -g @openai/codex`"
_KEYS = "OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN", "AZURE_OPENAI_API_KEY"

# `turn.failed` has no code, only one of the program's own fixed sentences. A model's words never come here.
_STATUS = re.compile(r"(?:unexpected status|exceeded retry limit, last status:) (\d{3})")
_OPENINGS: list[tuple[str, type[ModelError]]] = [
    (r"Codex ran out of room", ContextOverflow),
    (r"You.ve hit your usage limit|rate limit exceeded", RateLimited),
    (r"We.re currently experiencing high demand|Selected model is at capacity", TransientError),
    (r"Connection failed|request timed out", TransientError),
    (r"stream disconnected before completion", TruncatedStream),
]


class _CodexUsage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0


class _CodexEvents:
    def __init__(self, ask: Ask[Any]) -> None:
        self._ask = ask
        self.thread = ""
        self.text = ""
        self.failure: str | None = None
        self.usage: Usage | None = None

    async def hear(self, line: bytes) -> None:
        match event_in(line):
            case {"type": "thread.started", "thread_id": str(thread)}:
                self.thread = thread
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                await self._ask.emit(f"\n\n{text}" if self.text else text)
                self.text = text
            case {"type": "item.completed", "item": {"type": "reasoning", "text": str(text)}}:
                await self._ask.emit_reasoning(text)
            case {"type": "turn.failed", "error": {"message": str(message)}}:
                self.failure = message
            case {"type": "turn.completed", "usage": usage}:
                self.usage = Usage(*msgspec.structs.astuple(msgspec.convert(usage, _CodexUsage)))


class Codex(CodingAgent):
    """OpenAI's Codex, signed in as it already is.

    Args:
        model: The model. By default, the program's own choice.
        program: Its path, if it is not `codex` on PATH.
        arguments: Added after `codex exec`.
        env: More variables for it. It inherits no secrets but its maker's.
        reasoning: How hard the model thinks, where the `Ask` or `Agent` does not say.
        prices: What its tokens cost, if not the list prices of `model`.
    """

    name = "codex"
    _how_to_get = "install it with `npm install -g @openai/codex`"

    def _own_variables(self, env: Mapping[str, str]) -> tuple[str, ...]:
        return "OPENAI_", "CODEX_", "AZURE_OPENAI_"

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        before, events = Conversation.parse(ask.conversation), _CodexEvents(ask)
        parts = [ask.system, prompt_of(ask, resuming=bool(before.session))]
        argv = [self._program, "exec", "--json", "--skip-git-repo-check", '--config=approval_policy="never"']
        argv += [f"--model={self.model}"] if self.model else []
        if effort := ask.reasoning or self.reasoning:
            argv.append(f'--config=model_reasoning_effort="{effort}"')
        limits = await limits_for_program(ask)
        with (scratch := Scratch()):
            if ask.schema is not None:
                parts.append(in_words(ask.schema))
                if (schema := closed(ask.schema, all_required=True)) is not None:
                    argv.append(f"--output-schema={scratch.file('schema.json', schema)}")
            servers, env = _mcp_settings(limits, scratch)
            argv += [
                *await self._sandbox_flags(ask, scratch),
                *servers,
                *self._arguments,
                *(["resume", "--", before.session] if before.session else []),
                "-",
            ]
            prompt = "\n\n".join(part for part in parts if part)
            status, stderr = await self._run(ask, argv, prompt, Lines(events.hear), env)
        if events.failure is not None:
            raise self._failure(ask, events.failure)
        if events.usage is None:
            kind = TruncatedStream if events.thread or status < 0 else PermanentError
            raise kind(self._quote(ask, f"codex ended with status {status} and no result: {stderr}"))
        after = Conversation(events.thread, events.usage)
        usage, prices = after.since(before)[0], ask.provider.prices or self.prices or prices_of(self.model)
        cost = None if prices is None else prices.cost(usage)
        return Reply(events.text, usage=usage, cost=cost, model=self.model, conversation=str(after))

    async def _sandbox_flags(self, ask: Ask[Any], scratch: Scratch) -> list[str]:
        """It confines its commands by itself. Only a permission profile can keep them from reading a file."""
        flags = [f"--sandbox={_SANDBOXES[ask.permission]}"]
        if ask.sandbox is None:
            return flags
        await self._run(ask, [self._program, "--version"], "", said := Ends(1000), {})
        version = re.search(r"codex-cli (\d+)\.(\d+)", str(said))
        if version and (int(version[1]), int(version[2])) >= _FIRST_WITH_PROFILES:
            flags, settings = [], _profile(ask.sandbox, ask, scratch)  # The flag would override it.
        else:
            settings = _without_profile(ask.sandbox, ask)
        settings |= {f"shell_environment_policy.set.{name}": "" for name in _KEYS}
        return flags + [f"--config={key}={_toml(value)}" for key, value in settings.items()]

    def _failure(self, ask: Ask[Any], message: str) -> ModelError:
        text = self._quote(ask, f"codex failed: {message}")
        if found := _STATUS.match(message):
            return classify(int(found[1]))(text, status=int(found[1]))
        return next((kind for start, kind in _OPENINGS if re.match(start, message)), PermanentError)(text)


def _profile(sandbox: Sandbox, ask: Ask[Any], scratch: Scratch) -> dict[str, Any]:
    mounts = sandbox.mounts(ask.workspace or ".", {})
    os.mkdir(temporary := os.path.realpath(f"{scratch.name}/tmp"))
    paths = dict.fromkeys([":root", *mounts.paths("read")], "read")
    paths |= dict.fromkeys([temporary, *mounts.paths("write")] if ask.permission == "edit" else [], "write")
    paths |= dict.fromkeys(mounts.wholly_hidden(), "deny")
    return {
        "default_permissions": "taktio",
        "permissions.taktio": {"filesystem": paths, "network": {"enabled": sandbox.network}},
        "shell_environment_policy.set.TMPDIR": temporary,
    }


def _without_profile(sandbox: Sandbox, ask: Ask[Any]) -> dict[str, Any]:
    if sandbox.hide:
        raise PermanentError(f"codex's commands could read {', '.join(sandbox.hide)}: {_TOO_OLD}")
    _warn_too_old()
    folders = sandbox.mounts(ask.workspace or ".", {}).paths("write") if sandbox.write else []
    table = {"network_access": sandbox.network, "writable_roots": folders}
    return {f"sandbox_workspace_write.{key}": value for key, value in table.items() if value}


@cache
def _warn_too_old() -> None:
    logging.getLogger("taktio").warning("codex's commands can read credentials and the store: %s", _TOO_OLD)


def _mcp_settings(limits: ToolLimits, scratch: Scratch) -> tuple[list[str], dict[str, str]]:
    """Flags and variables. A server's own variables and headers may be keys, so stay off the command line."""
    flags: list[str] = []
    env: dict[str, str] = {}
    for server, names in limits.items():
        if server.url and server.transport == "sse":
            raise PermanentError(f"codex cannot reach {server!r} over SSE; use its streamable HTTP address")
        table: dict[str, Any] = {"default_tools_approval_mode": "approve", "tool_timeout_sec": server.timeout}
        table |= {"startup_timeout_sec": server.timeout, "required": True}
        table |= {} if names is None else {"enabled_tools": names[0]}
        if server.url:
            variables = {h: f"TAKTIO_MCP_SECRET_{len(env) + i}" for i, h in enumerate(server.headers)}
            env.update({variables[header]: value for header, value in server.headers.items()})
            table |= {"url": server.url, "env_http_headers": variables}
        else:
            script = [f"export {shlex.quote(f'{name}={value}')}" for name, value in server.env.items()]
            script += [f"cd {shlex.quote(os.path.abspath(server.cwd))}"] if server.cwd else []
            starter = scratch.file(
                f"{server.name}.sh", "\n".join([*script, f"exec {shlex.join(server.command)}"])
            )
            table |= {"command": "/bin/sh", "args": ["-e", starter]}
        flags.append(f"--config=mcp_servers.{server.name}={_toml(table)}")
    return flags, env


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
