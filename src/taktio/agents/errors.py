"""Why a model call failed, by what the caller should do about it.

Each error is its message and a few plain attributes, so `kind(*args)` plus `vars()` rebuilds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from taktio import http
from taktio._guard import is_transient_answer

__all__ = [
    "BadToolCall",
    "ContextOverflow",
    "InvalidOutput",
    "ModelError",
    "NotInstalled",
    "PermanentError",
    "RateLimited",
    "TransientError",
    "TruncatedStream",
    "TurnLimit",
    "Unfinished",
    "classify",
]

_OVERFLOW_CODES = ("context_length_exceeded", "exceed_context_size_error", "request_too_large")
_BAD_CALL_CODES = ("tool_use_failed", "output_parse_failed", "json_validate_failed")  # Groq's.
_RATE_LIMIT_CODES = ("rate_limit", "rate_limit_error", "rate_limit_exceeded")


class ModelError(Exception):
    """A model call failed.

    `tokens` and `cost` are what it spent even so, which for a stream that broke is an estimate. From an
    `Agent` they cover the whole run, and `messages` is the transcript so far, to go on from.

    Args:
        message: What went wrong.
        status: The HTTP status, if there was one.
        retry_after: The seconds to wait from the failure, if the provider said.
    """

    tokens = 0
    cost: float | None = None
    messages: Sequence[dict[str, Any]] = ()

    def __init__(self, message: str, *, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class TransientError(ModelError):
    """The same call may succeed later."""


class RateLimited(TransientError):
    """Wait, for `retry_after` seconds if that is known, and call again."""


class TruncatedStream(TransientError):
    """The reply stopped before its end."""


class BadToolCall(TransientError):
    """The server could not read a call that the model wrote."""


class PermanentError(ModelError):
    """The same call will fail again."""


class NotInstalled(PermanentError):
    """A provider's program cannot be started."""


class ContextOverflow(PermanentError):
    """The conversation is longer than the model can take."""


class InvalidOutput(PermanentError):
    """The reply still missed its schema after the repair rounds. `text` is the last one."""

    text = ""


class Unfinished(PermanentError):
    """An agent's last reply was cut by the token limit, or held only thinking. `text` is what there was."""

    text = ""


class TurnLimit(PermanentError):
    """An agent was still calling tools when its turns ran out."""


def classify(status: int | None, *codes: object, headers: http.Headers | None = None) -> type[ModelError]:
    """The class of a refusal. An event within a stream has no status."""
    if any(code in _OVERFLOW_CODES for code in codes):
        return ContextOverflow
    is_bad_call = any(code in _BAD_CALL_CODES for code in codes)  # A 400, though the request was good.
    if not is_transient_answer(500 if is_bad_call else status, headers or {}, codes, model=True):
        return PermanentError
    is_limited = status == 429 or any(code in _RATE_LIMIT_CODES for code in codes)
    return BadToolCall if is_bad_call else RateLimited if is_limited else TransientError
