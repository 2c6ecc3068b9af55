"""Choosing an error's class from a status and the provider's own codes."""

from __future__ import annotations

from taktio.agents.errors import ContextOverflow, ModelError, PermanentError, RateLimited, TransientError

_BY_CODE: dict[str, type[ModelError]] = {
    # OpenAI. It reports an empty account with 429, and no wait mends that.
    "context_length_exceeded": ContextOverflow,
    "insufficient_quota": PermanentError,
    "rate_limit_exceeded": RateLimited,
    # llama.cpp.
    "exceed_context_size_error": ContextOverflow,
    # Anthropic.
    "enforced_spend_limit_reached": PermanentError,
    "rate_limit_error": RateLimited,
    "request_too_large": ContextOverflow,
    # Claude Code.
    "billing_error": PermanentError,
    "rate_limit": RateLimited,
}
_TRANSIENT_CODES = {"api_error", "overloaded", "overloaded_error", "server_error", "timeout_error"}


def classify(status: int | None, *codes: object) -> type[ModelError]:
    """`codes` go from the most specific to the least. An event within a stream has no status."""
    names = [code for code in codes if isinstance(code, str)]
    for name in names:
        if name in _BY_CODE:
            return _BY_CODE[name]
    if status is None:
        return TransientError if _TRANSIENT_CODES.intersection(names) else PermanentError
    if status == 429:
        return RateLimited
    return TransientError if status in (408, 409) or status >= 500 else PermanentError
