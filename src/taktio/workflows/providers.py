"""From a provider's name in the settings to a provider.

The real provider is made inside the call, so the program itself reads no key and no environment.
"""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from taktio import agents
from taktio._guard import protect
from taktio._project import choose_from, quote, refusal
from taktio.agents import Ask, Prices, Provider, Reply
from taktio.agents.errors import NotInstalled

from .format import AgentChoice, Place
from .format.targets import family

HTTP = ("openai", "anthropic")
_KNOWN = ("claude", "codex", *HTTP, "command", "mock")


class Options(Struct, frozen=True):
    """The `provider_options` that we serve. Others are takt's, and are passed over."""

    base_url: str | None = None
    api_key_env: str | None = None
    prices: Prices | None = None
    max_turns: int = 100
    max_tokens: int | None = None
    temperature: float | None = None
    timeout: float | None = None
    argv: tuple[str, ...] = ()
    effort: str | None = None
    reasoning_effort: str | None = None
    network_access: bool | None = None


def options_of(choice: AgentChoice) -> Options:
    options = msgspec.convert(choice.options, Options, strict=False)
    protect(options.api_key_env)
    return options


def is_served(provider: str) -> bool:
    return family(provider) in _KNOWN


def check_choice(choice: AgentChoice, place: Place) -> None:
    """Refuse now what would fail only when its step came."""
    name, key = family(choice.provider), f"provider_options.{choice.provider}"
    if not is_served(name):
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


class ConfiguredProvider(Provider):
    def __init__(self, choice: AgentChoice, programs: Mapping[str, str]) -> None:
        self.name = family(choice.provider)
        self.model = choice.model or ""
        self.runs_tools = self.name not in HTTP
        self._options = options_of(choice)
        self._program = programs.get(self.name, self.name)
        self.prices = self._options.prices

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        try:
            return await self._provider().reply(ask)
        except NotInstalled as error:
            setting = "provider_options.command.argv" if self.name == "command" else f"{self.name}_cli_path"
            raise agents.PermanentError(
                f"{error} as `{setting}` in .takt/config.yaml. For another agent, set `provider` there, "
                "or pass --provider"
            ) from None

    def _provider(self) -> Provider:
        options = self._options
        if self.name in HTTP:
            if options.api_key_env and not os.environ.get(options.api_key_env):
                raise agents.PermanentError(f"`api_key_env` names {options.api_key_env}, which is not set")
            kind = agents.OpenAI if self.name == "openai" else agents.Anthropic
            return kind(self.model, base_url=options.base_url, api_key=os.getenv(options.api_key_env or ""))
        if self.name == "command":
            return agents.Command(options.argv, model=self.model)
        client = agents.ClaudeCode if self.name == "claude" else agents.Codex
        program = os.path.expanduser(self._program)
        return client(self.model, program=program, arguments=self._arguments())

    def _arguments(self) -> list[str]:
        options = self._options
        if self.name == "claude":
            return [f"--effort={options.effort}"] if options.effort else []
        config = {
            "model_reasoning_effort": options.reasoning_effort,
            "sandbox_workspace_write.network_access": options.network_access,
        }
        given = {key: msgspec.json.encode(value).decode() for key, value in config.items()}
        return [f"--config={key}={value}" for key, value in given.items() if value != "null"]
