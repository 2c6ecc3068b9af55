"""Choosing an error's class from a status and the provider's own codes."""

from __future__ import annotations

from taktio import http
from taktio._guard import is_transient_answer
from taktio.agents.errors import ContextOverflow, ModelError, PermanentError, RateLimited, TransientError

_OVERFLOW_CODES = ("context_length_exceeded", "exceed_context_size_error", "request_too_large")
_RATE_LIMIT_CODES = ("rate_limit", "rate_limit_error", "rate_limit_exceeded")


def classify(status: int | None, *codes: object, headers: http.Headers | None = None) -> type[ModelError]:
    """The class of a refusal. An event within a stream has no status."""
    if any(code in _OVERFLOW_CODES for code in codes):
        return ContextOverflow
    if not is_transient_answer(status, headers or {}, codes, model=True):
        return PermanentError
    return (
        RateLimited if status == 429 or any(code in _RATE_LIMIT_CODES for code in codes) else TransientError
    )
