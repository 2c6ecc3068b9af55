"""The `claude` command-line agent."""

from __future__ import annotations

import logging
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from taktio import ops
from taktio._guard import Lines, sandbox_support
from taktio.agents.allowed import rules_in, unknown_in
from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    InvalidOutput,
    ModelError,
    PermanentError,
    RateLimited,
    TruncatedStream,
    classify,
)
from taktio.agents.mcp import ToolLimits, limits_for_program
from taktio.agents.messages import Reply, StopReason, Usage
from taktio.agents.providers.command import (
    CodingAgent,
    Conversation,
    Scratch,
    event_in,
    mcp_config,
    prompt_of,
)
from taktio.agents.schema import in_words, json_schema

_LOGGER = logging.getLogger("taktio.agents")
_MODES = {"readonly": "dontAsk", "edit": "acceptEdits", "full": "bypassPermissions"}
_READING = ("Read", "Glob", "Grep", "WebFetch", "WebSearch")
_FILE_TOOLS = ("Read", "Glob", "Grep", "Edit", "Write", "NotebookEdit")
_ANY_COMMAND = "Bash", "Bash(*)", "Bash(:*)"
_KEYS = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"
_MENTION = re.compile(r"""(?<!\w)@(?:"|[^\s@]{0,255}/)""")
_STOPS: dict[str | None, StopReason] = {"max_tokens": "length", "refusal": "refusal"}


class _ClaudeUsage(msgspec.Struct, rename="camel"):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0

    def usage(self) -> Usage:
        read, written = self.cache_read_input_tokens, self.cache_creation_input_tokens
        return Usage(self.input_tokens + read + written, self.output_tokens, read, written)


class _ClaudeResult(msgspec.Struct):
    subtype: str = "success"
    is_error: bool = False
    result: str = ""
    errors: list[str] = []
    structured_output: Any = None
    session_id: str = ""
    stop_reason: str | None = None
    terminal_reason: str | None = None
    api_error_status: int | None = None
    total_cost_usd: float = 0.0
    by_model: dict[str, _ClaudeUsage] = msgspec.field(default={}, name="modelUsage")  # Subagents' too.


class _ClaudeEvents:
    def __init__(self, ask: Ask[Any]) -> None:
        self._ask = ask
        self.model = ""
        self.error_code: str | None = None
        self.resets_at: float | None = None
        self.result: _ClaudeResult | None = None

    async def hear(self, line: bytes) -> None:
        match event := event_in(line):
            case {"type": "system", "subtype": "init", "model": str(model)}:
                self.model = model
                for name in unknown_in(self._ask.allowed_tools or ()):  # Only now is its set of tools known.
                    if name not in event.get("tools", [name]):
                        _LOGGER.warning("allowed_tools names %r, and claude offers no such tool", name)
            case {"parent_tool_use_id": str()}:
                pass  # A subagent's.
            case {"type": "stream_event", "event": {"delta": {"type": "text_delta", "text": str(text)}}}:
                await self._ask.emit(text)
            case {"type": "stream_event", "event": {"delta": {"thinking": str(text)}}}:
                await self._ask.emit_reasoning(text)
            case {"type": "assistant"}:
                self.error_code = event.get("error")
            case {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": at}}:
                self.resets_at = msgspec.convert(at, float)
            case {"type": "result"}:
                self.result = msgspec.convert(event, _ClaudeResult)


class ClaudeCode(CodingAgent):
    """Claude Code, signed in as it already is.

    Args:
        model: The model. By default, the program's own choice.
        program: Its path, if it is not `claude` on PATH.
        arguments: Added to its command line.
        env: More variables for it. It inherits no secrets but its maker's.
        reasoning: How hard the model thinks, where the `Ask` or `Agent` does not say.
        prices: What its tokens cost, if not what it reports.
    """

    name = "claude"
    _how_to_get = "install it with `npm install -g @anthropic-ai/claude-code`"

    def _own_variables(self, env: Mapping[str, str]) -> tuple[str, ...]:
        clouds = {"BEDROCK": "AWS_", "VERTEX": "GOOGLE_", "FOUNDRY": "AZURE_"}
        settings = {**os.environ, **env}
        in_use = [prefix for cloud, prefix in clouds.items() if settings.get(f"CLAUDE_CODE_USE_{cloud}")]
        return ("ANTHROPIC_", "CLAUDE_", "AWS_BEARER_TOKEN_BEDROCK", *in_use)

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        before, events = Conversation.parse(ask.conversation), _ClaudeEvents(ask)
        prompt = prompt_of(ask, resuming=bool(before.session))
        limits, effort = await limits_for_program(ask), ask.reasoning or self.reasoning
        env = {"MAX_THINKING_TOKENS": "0"} if effort == "none" else {}
        # `@/path` would put that file in the prompt. Older versions have only the second, wider switch.
        env["CLAUDE_CODE_DISABLE_FILE_MENTIONS"] = "1"
        env |= {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"} if _MENTION.search(prompt) else {}
        env |= {} if ask.permission == "full" else {"CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD": "1"}
        if prompt.lstrip().startswith("/"):  # It would be run as one of the program's own commands.
            prompt = f"The task:\n\n{prompt}"
        with (scratch := Scratch()):
            argv = self._argv(ask, before.session, scratch, limits)
            if effort not in (None, "none"):
                argv.append(f"--effort={'low' if effort == 'minimal' else effort}")
            if ask.schema is not None and (schema := json_schema(ask.schema)).get("type") == "object":
                argv.append(f"--json-schema={msgspec.json.encode(schema).decode()}")
            elif ask.schema is not None:
                prompt += f"\n\n{in_words(ask.schema)}"
            status, stderr = await self._run(ask, argv, prompt, Lines(events.hear), env)
        if (result := events.result) is None:
            kind = TruncatedStream if events.model or status < 0 else PermanentError
            raise kind(self._quote(ask, f"claude ended with status {status} and no result: {stderr}"))
        total = sum((spent.usage() for spent in result.by_model.values()), Usage())
        after = Conversation(result.session_id, total, result.total_cost_usd)
        usage, cost = after.since(before)
        if self.prices is not None:
            cost = self.prices.cost(usage)
        if result.is_error or result.subtype != "success":
            error = await self._failure(ask, result, events)
            error.tokens, error.cost = usage.total_tokens, cost
            raise error
        return Reply(
            result.result,
            result.structured_output,
            usage=usage,
            cost=cost,
            model=events.model or self.model,
            stop_reason=_STOPS.get(result.stop_reason, "end"),
            conversation=str(after),
        )

    def _argv(self, ask: Ask[Any], session: str, scratch: Scratch, limits: ToolLimits) -> list[str]:
        # Values are joined to their flags, so that none can be taken for a flag.
        argv = [self._program, "-p", "--verbose", "--output-format=stream-json"]
        argv += [f"--permission-mode={_MODES[ask.permission]}", *_tool_flags(ask, limits)]
        if ask.on_text is not None:
            argv.append("--include-partial-messages")
        if self.model:
            argv.append(f"--model={self.model}")
        if session:
            argv.append(f"--resume={session}")
        if ask.system:
            argv.append(f"--append-system-prompt-file={scratch.file('system.md', ask.system)}")
        if limits:
            argv.append(f"--mcp-config={scratch.file('mcp.json', mcp_config(limits))}")
        if ask.permission == "full":
            return argv + self._arguments
        # The checkout's settings name hooks, helpers and servers, which would run outside any sandbox.
        # Its CLAUDE.md goes with them, unless the folder is also added.
        argv += "--setting-sources=user", f"--add-dir={os.path.abspath(ask.workspace or '.')}"
        settings, arguments = _settings(ask), list[str]()
        given = iter(self._arguments)
        for argument in given:  # Only the last `--settings` counts, so the user's are joined to ours.
            name, _, value = argument.partition("=")
            if name != "--settings":
                arguments.append(argument)
                continue
            text = value or next(given, "{}")
            text = text if text.lstrip().startswith("{") else Path(ask.workspace or ".", text).read_text()
            settings = _joined(settings, msgspec.json.decode(text))
        return [*argv, f"--settings={scratch.file('settings.json', settings)}", *arguments]

    async def _failure(self, ask: Ask[Any], result: _ClaudeResult, events: _ClaudeEvents) -> ModelError:
        kind = classify(result.api_error_status, events.error_code)
        if result.terminal_reason in ("prompt_too_long", "blocking_limit"):
            kind = ContextOverflow
        if result.subtype == "error_max_structured_output_retries":
            kind = InvalidOutput
        said = "; ".join(result.errors) or result.result or result.subtype
        error = kind(self._quote(ask, f"claude failed: {said}"), status=result.api_error_status)
        if kind is RateLimited and events.resets_at is not None:
            error.retry_after = max(events.resets_at - await ops.Now(), 0.0)
        return error


def missing_for_shell() -> list[str]:
    """The packages that the program's own sandbox needs on Linux, and that are not installed."""
    return [
        name for program, name in (("bwrap", "bubblewrap"), ("socat", "socat")) if not shutil.which(program)
    ]


def _has_shell(ask: Ask[Any]) -> bool:
    """Below "full", only in the program's own sandbox."""
    if ask.permission != "edit" or ask.sandbox is None:
        return ask.permission == "full"
    return sys.platform == "darwin" or bool(sandbox_support().program and not missing_for_shell())


def _settings(ask: Ask[Any]) -> dict[str, Any]:
    workspace = os.path.realpath(ask.workspace or ".")
    denied = _denied_by_checkout(workspace)
    settings: dict[str, Any] = {"permissions": {"deny": denied}}
    if ask.sandbox is None:
        return settings
    mounts = ask.sandbox.mounts(workspace, {})
    hidden, readable, writable = (mounts.paths(access) for access in ("hidden", "read", "write"))
    denied += [f"Read(/{path}{'/**' * os.path.isdir(path)})" for path in mounts.wholly_hidden()]
    if _has_shell(ask):
        names = ask.allowed_tools
        frozen = [path for path in readable if mounts.access(os.path.dirname(path)) == "write"]
        # From a worktree, it would let a command write in the main checkout's .git.
        frozen += [path for path in mounts.git_folders if not mounts.can_write(path)]
        settings["sandbox"] = {
            "enabled": True,
            "failIfUnavailable": True,
            "allowUnsandboxedCommands": False,
            "autoAllowBashIfSandboxed": names is None or "Bash" in rules_in(names),
            "filesystem": {
                "denyRead": hidden,
                "allowRead": [path for path in readable + writable if path.startswith((*hidden,))],
                "allowWrite": writable,
                "denyWrite": frozen,
            },
            "network": {"allowedDomains": ["*"] if ask.sandbox.network else []},
            "credentials": {"envVars": [{"name": name, "mode": "deny"} for name in _KEYS]},
        }
    return settings


def _denied_by_checkout(workspace: str) -> list[str]:
    """The one part of the checkout's settings that is kept, since it only forbids."""
    rules = []
    for name in "settings.json", "settings.local.json":
        with suppress(OSError, ValueError):
            match msgspec.json.decode(Path(workspace, ".claude", name).read_text("utf-8-sig")):
                case {"permissions": {"deny": list(denied)}}:
                    # One slash starts from the settings' own project, and two from the root.
                    rules += [re.sub(r"\(/(?!/)", lambda _: f"(/{workspace}/", str(rule)) for rule in denied]
    return rules


def _joined(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _joined(ours.get(key), value) for key, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else theirs


def _tool_flags(ask: Ask[Any], limits: ToolLimits) -> list[str]:
    ours = tuple([f"{prefix}{server.name}" for server in ask.mcp_servers for prefix in ("", "mcp__")])
    named = [
        rule
        for rule in rules_in(ask.allowed_tools or ())
        if not any(f"{rule}__".startswith(f"{each}__") for each in ours)
    ]
    flags = []
    if ask.permission == "readonly":
        # Withheld, not just left unapproved: the user's settings may approve anything.
        named = [rule for rule in named if rule.partition("(")[0] in _READING]
        flags.append("--strict-mcp-config")
    if ask.allowed_tools is not None:
        flags.append(f"--tools={','.join(dict.fromkeys(rule.partition('(')[0] for rule in named))}")
    elif ask.permission == "readonly":
        flags.append(f"--tools={','.join(_READING)}")
    # The mode approves the file tools within the workspace; naming one would approve it everywhere.
    approved = [rule for rule in named if rule not in _FILE_TOOLS]
    denied = []
    if ask.permission == "edit":
        # The sandbox approves a command, so that none runs if it is off, but those that a rule spells out.
        approved = [rule for rule in approved if rule not in _ANY_COMMAND]
        if not _has_shell(ask) and not any(rule.startswith("Bash(") for rule in approved):
            denied.append("Bash")
    for server, names in limits.items():
        if names is None:
            approved.append(f"mcp__{server.name}")
        else:
            usable, withheld = (
                [re.sub(r"[^\w-]", "_", f"mcp__{server.name}__{n}") for n in each] for each in names
            )
            approved += usable
            denied += withheld
    flags += [f"--disallowed-tools={','.join(denied)}"] if denied else []
    return [*flags, f"--allowed-tools={','.join(approved)}"] if approved else flags
