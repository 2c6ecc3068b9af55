"""From a provider's name in the settings to a provider.

The real provider is made inside the call, so the program itself reads no key and no environment.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio import agents
from taktio._guard import protect
from taktio._project import Place, choose_from, quote, refusal
from taktio.agents import Ask, Prices, Provider, Reply
from taktio.agents.allowed import check_names, check_servers
from taktio.agents.errors import NotInstalled
from taktio.agents.pricing import prices_of
from taktio.agents.providers import acp

from .format.settings import AgentChoice
from .format.targets import family

__all__ = ["ConfiguredProvider", "Options", "check_choice", "check_installed", "options_of"]

HTTP = ("openai", "anthropic")
_FOR_ALL = ("timeout", "effort", "reasoning_effort")
_FOR_MODELS = (*_FOR_ALL, "base_url", "prices")
_FOR_HTTP = (*_FOR_MODELS, "allowed_tools", "api_key_env", "max_turns", "max_tokens", "temperature")
# The options that each provider obeys. Any other is refused.
_KNOWN = {
    "claude": (*_FOR_MODELS, "allowed_tools", "skills", "sandbox"),
    "codex": (*_FOR_MODELS, "network_access", "fast_mode", "skills", "permission_control"),
    "opencode": (*_FOR_ALL, "prices", "allowed_tools", "network_access", "variant"),
    **dict.fromkeys(("cursor", "copilot", "gemini"), (*_FOR_ALL, "prices", "allowed_tools")),
    "openai": (*_FOR_HTTP, "api"),
    "anthropic": _FOR_HTTP,
    "command": (*_FOR_ALL, "argv", "prices"),
    "mock": (),  # It stands in for any of them.
}
_SESSION_GONE = re.compile(r"no (conversation|rollout) found|(session|thread) not found", re.IGNORECASE)


class _ClaudeSandbox(Struct, frozen=True, forbid_unknown_fields=True):
    allow_unsandboxed_commands: bool | None = None
    excluded_commands: tuple[str, ...] | None = None


class Options(Struct, frozen=True):
    """The `provider_options` that some provider obeys."""

    base_url: str | None = None
    api_key_env: str | None = None
    prices: Prices | None = None
    api: Literal["chat", "responses"] | None = None
    max_turns: int = 100
    max_tokens: int | None = None
    temperature: float | None = None
    timeout: float | None = None
    argv: tuple[str, ...] = ()
    effort: str | None = None
    reasoning_effort: str | None = None
    variant: str | None = None
    network_access: bool | None = None
    fast_mode: bool | None = None
    skills: dict[Literal["enabled", "repo", "user"], bool] = {}
    sandbox: _ClaudeSandbox | None = None
    permission_control: Literal["takt"] = "takt"

    @property
    def reasoning(self) -> str | None:
        return self.reasoning_effort or self.effort or self.variant

    def for_agent(self) -> dict[str, Any]:
        """Those that are arguments of an `Agent`."""
        return {
            key: getattr(self, key)
            for key in ("max_turns", "max_tokens", "temperature", "timeout", "reasoning")
        }


def options_of(choice: AgentChoice) -> Options:
    options = msgspec.convert(choice.options, Options, strict=False)
    protect(options.api_key_env)
    return options


def has_price(choice: AgentChoice) -> bool:
    """Whether its calls will say what they cost. A `command` and some ACP agents do not even count tokens."""
    name, options = family(choice.provider), options_of(choice)
    if name not in ("codex", *HTTP):
        return name not in ("command", "cursor", "copilot", "gemini")
    return bool(options.prices or prices_of(choice.model or "", options.base_url or ""))


def check_choice(choice: AgentChoice, place: Place, *, needs_cost: bool = False) -> None:
    """Refuse now what would fail only when its step came."""
    name, key = family(choice.provider), f"provider_options.{choice.provider}"
    if name not in _KNOWN:
        raise refusal(place, f"there is no provider {quote(choice.provider)}", choose_from(name, _KNOWN))
    try:
        options = options_of(choice)
    except msgspec.ValidationError as error:
        raise refusal(place, f"`{key}` is wrong: {error}", "Correct it.") from None
    if name in HTTP and not choice.model:
        raise refusal(place, f"the provider {name} needs a model", "Pass --model, or set `model`.")
    if name == "command" and not options.argv:
        raise refusal(place, "the provider `command` has nothing to run", f"Set `{key}.argv` to a list.")
    if "api_key" in choice.options:
        fix = "Put the key in an environment variable, and name that in `api_key_env`."
        raise refusal(place, f"`{key}.api_key` would be stored with the run", fix)
    for option in () if name == "mock" else sorted(choice.options.keys() - _KNOWN[name]):
        raise refusal(place, f"taktio cannot obey `{key}.{option}`", choose_from(option, _KNOWN[name]))
    if name == "codex" and not all(options.skills.values()):
        fix = "Remove it, and switch skills off in codex's own config.toml."
        raise refusal(place, f"taktio cannot obey a false in `{key}.skills`", fix)
    if options.reasoning not in (None, *(efforts := get_args(agents.Effort))):
        cause = f"{quote(options.reasoning or '')} is no reasoning effort"
        raise refusal(place, cause, choose_from(options.reasoning or "", efforts))
    if needs_cost and not has_price(choice):
        fix = f"Set `{key}.prices` to {{input: N, output: N}}, in dollars a million tokens, or drop the cap."
        fix = "Drop the cap, or choose another provider." if name in acp.AGENTS else fix
        raise refusal(
            place, f"the price of {choice.model or name} is unknown, so a cap on cost cannot be held", fix
        )


def check_tools(choice: AgentChoice, place: Place, servers: Collection[str] = ()) -> None:
    """Refuse the names that an agent would. Which provider gets a list may be settled after it is read."""
    tools = choice.allowed_tools or ()
    try:
        check_names(tools, is_open=family(choice.provider) not in (*HTTP, *acp.AGENTS))
        check_servers(tools, servers)
    except ValueError as error:
        raise refusal(place, *str(error).split(". ", 1)) from None


def check_installed(choice: AgentChoice, place: Place, programs: Mapping[str, str]) -> None:
    """Refuse a provider that this machine lacks the program, the package or the key for."""
    name, options = family(choice.provider), options_of(choice)
    if name in HTTP:
        variable = options.api_key_env or f"{name.upper()}_API_KEY"
        is_local = not options.api_key_env and (
            options.base_url or os.environ.get(f"{name.upper()}_BASE_URL")
        )
        if not (is_local or os.environ.get(variable)):
            raise refusal(place, f"the provider {name} has no key", f"Export {variable}.")
    elif name != "mock":
        program = options.argv[0] if name == "command" else _program_of(name, programs)
        if shutil.which(program) is None:
            setting = "provider_options.command.argv" if name == "command" else f"{name}_cli_path"
            fix = f"Install it, give its path as `{setting}` in .takt/config.yaml, or pass --provider."
            raise refusal(
                place, f"the provider {name} needs the program {program!r}, which was not found", fix
            )
        if name in acp.AGENTS and not acp.has_package():
            fix = "Run `pip install agent-client-protocol`."
            raise refusal(place, f"the provider {name} needs a package that is not installed", fix)


def _program_of(name: str, programs: Mapping[str, str]) -> str:
    return os.path.expanduser(
        programs.get(name) or (acp.AGENTS[name].program if name in acp.AGENTS else name)
    )


class ConfiguredProvider(Provider):
    def __init__(self, choice: AgentChoice, programs: Mapping[str, str]) -> None:
        self.name = family(choice.provider)
        self.model = choice.model or ""
        self.runs_tools = self.name not in HTTP
        self._has_known_tools = self.name in acp.AGENTS
        self._options = options_of(choice)
        self._program = _program_of(self.name, programs)
        self.prices = self._options.prices

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        if ask.sandbox is not None and self._options.network_access is not None:
            ask.sandbox = replace(ask.sandbox, network=self._options.network_access)
        try:
            return await self._provider().reply(ask)
        except NotInstalled as error:
            setting = "provider_options.command.argv" if self.name == "command" else f"{self.name}_cli_path"
            raise agents.PermanentError(
                f"{error} as `{setting}` in .takt/config.yaml. For another agent, set `provider` there, "
                "or pass --provider"
            ) from None
        except agents.PermanentError as error:
            if not (ask.conversation and _SESSION_GONE.search(str(error))):
                raise
        ask.conversation = None  # A new session is given the transcript.
        return await self._provider().reply(ask)

    def _provider(self) -> Provider:
        options = self._options
        if self.name in HTTP:
            if options.api_key_env and not os.environ.get(options.api_key_env):
                raise agents.PermanentError(f"`api_key_env` names {options.api_key_env}, which is not set")
            kind: Any = agents.OpenAI if self.name == "openai" else agents.Anthropic
            key, api = os.getenv(options.api_key_env or ""), {"api": options.api} if options.api else {}
            provider: Provider = kind(self.model, base_url=options.base_url, api_key=key, **api)
            return provider
        if self.name == "command":
            return agents.Command(options.argv, model=self.model)
        if self.name in acp.AGENTS:
            offline = {"OPENCODE_PERMISSION": '{"webfetch": "deny", "websearch": "deny"}'}
            given = offline if options.network_access is False else None
            return agents.ACPAgent(
                self.name, self.model, program=self._program, env=given, prices=self.prices
            )
        client = agents.ClaudeCode if self.name == "claude" else agents.Codex
        env = {"ANTHROPIC_BASE_URL": options.base_url} if options.base_url and self.name == "claude" else None
        return client(self.model, program=self._program, arguments=self._arguments(), env=env)

    def _arguments(self) -> list[str]:
        options = self._options
        if self.name == "claude":
            flags = [] if options.skills.get("enabled", True) else ["--disable-slash-commands"]
            if box := options.sandbox:
                keys = {
                    "allowUnsandboxedCommands": box.allow_unsandboxed_commands,
                    "excludedCommands": box.excluded_commands,
                }
                settings = {"sandbox": {key: value for key, value in keys.items() if value is not None}}
                flags.append(f"--settings={msgspec.json.encode(settings).decode()}")
            return flags
        config = {
            "openai_base_url": options.base_url,
            "features.fast_mode": options.fast_mode,
            "sandbox_workspace_write.network_access": options.network_access,
        }
        given = {key: msgspec.json.encode(value).decode() for key, value in config.items()}
        return [f"--config={key}={value}" for key, value in given.items() if value != "null"]
