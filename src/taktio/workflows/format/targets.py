"""Reading the provider keys and gates that workflow files and settings share."""

from collections.abc import Mapping
from typing import Any

from taktio._project import Node, convert, did_you_mean, quote
from taktio.agents.allowed import check_names

from .lookup import YAML, Lookup, check_chain
from .model import CommandGate, Gate, Options, ProviderTarget
from .syntax import OPTIONS

_PROVIDERS = ("claude", "codex", "openai", "anthropic", "command", "opencode", "cursor", "copilot", "gemini")


def family(provider: str) -> str:
    """The key of a provider's options."""
    return "claude" if provider.startswith("claude-") else provider


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, leaf by leaf."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = overlay(merged[key], value) if both else value
    return merged


def combine(*targets: ProviderTarget) -> ProviderTarget:
    """Later targets win. A model or a mode counts only for the provider in force where it was stated."""
    providers: list[str] = []
    for target in targets:
        providers.append(target.provider or (providers[-1] if providers else ""))
    model = permission_mode = None
    for target, provider in zip(targets, providers, strict=True):
        if not provider or family(provider) == family(providers[-1]):
            model, permission_mode = target.model or model, target.permission_mode or permission_mode
    return ProviderTarget(
        providers[-1] or None, model, overlay(*(target.options for target in targets)), permission_mode
    )


def read_target(node: Node, lookup: Lookup) -> ProviderTarget:
    """The `provider`, `model` and `provider_options` of a mapping. `provider` may be a block."""
    provider, model = node["provider"] or node["type"], node["model"]
    options = _read_options(node["provider_options"], lookup, ())
    if isinstance(provider.value, dict):
        block = {
            key: value.data() for key, value in provider.mapping().items() if key not in ("type", "model")
        }
        provider, model = provider["type"], provider["model"] or model
        options = overlay({family(provider.text()): block}, options)
    return ProviderTarget(provider.optional_text(), model.optional_text(), options)


def read_presets(names: Node, lookup: Lookup, chain: tuple[str, ...] = ()) -> Options:
    presets = []
    for name in names:
        path = lookup.require("provider-options", name, YAML, "capability preset")
        check_chain((*chain, name.text()), 9, name.place, "presets")
        presets.append(_read_options(lookup.sources.document(path), lookup, (*chain, name.text())))
    return overlay(*presets)


def _read_options(node: Node, lookup: Lookup, chain: tuple[str, ...]) -> Options:
    own = {}
    for provider, options in lookup.sources.check(node, OPTIONS).mapping().items():
        check_provider_key(provider, options)
        if provider != "extends":
            own[provider] = read_own_options(options, provider)
    return overlay(read_presets(node["extends"], lookup, chain), own)


def read_own_options(options: Node, provider: str) -> dict[str, Any]:
    own = {key: value.data() for key, value in options.mapping().items()}
    if tools := options["allowed_tools"]:
        # Settings may hold lists for takt's other providers, whose tools have names of their own.
        own["allowed_tools"] = list(read_tools(tools, provider) if provider in _PROVIDERS else tools.texts())
    return own


def read_tools(tools: Node, provider: str) -> tuple[str, ...]:
    for tool in tools:
        name = tool.text()
        try:
            check_names([name], is_open=family(provider) in ("claude", "mock"))
        except ValueError as error:
            raise tool.error(*str(error).split(". ", 1)) from None
    return tools.texts()


def check_provider_key(provider: str, node: Node) -> None:
    """takt has more providers, whose settings are passed over, so only a near miss is refused."""
    known = *_PROVIDERS, "claude-sdk", "claude-terminal", "mock"
    if provider not in known and (guess := did_you_mean(provider, known, cutoff=0.8)):
        raise node.error(f"there is no provider {quote(provider)} to take these options", guess)


def read_gates(gates: Node) -> tuple[Gate, ...]:
    return tuple(each.value if isinstance(each.value, str) else convert(each, CommandGate) for each in gates)
