"""The one rule for trying again: which failures may pass, and how long to wait.

Other libraries' errors are known by their attributes and their classes' names, so none is imported.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf, isfinite
from random import SystemRandom
from typing import Any, Protocol

_jitter = SystemRandom()  # It needs no recording: a journal keeps when a sleep ends, not its length.

_TRANSIENT_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 529})
# An empty account comes as a 429, and no wait mends it.
_HOPELESS_CODES = frozenset(
    {"insufficient_quota", "enforced_spend_limit_reached", "billing_error", "billing_not_active"}
    | {"credit_balance_exhausted", "organization_usage_limit_exceeded"}
    | {"organization_spend_limit_exceeded", "project_spend_limit_exceeded"}
)
# An error within a stream has only its code.
_TRANSIENT_CODES = frozenset(
    {"api_error", "overloaded", "overloaded_error", "server_error", "server_is_overloaded", "timeout_error"}
    | {"rate_limit", "rate_limit_error", "rate_limit_exceeded", "server_overloaded"}
)
_MODEL_SDKS = frozenset({"openai", "anthropic", "groq", "cerebras", "pydantic_ai"})
_BROKEN_CONNECTIONS = {
    **dict.fromkeys(_MODEL_SDKS, ("APIConnectionError",)),
    **dict.fromkeys(("httpx", "httpx2"), ("TimeoutException", "NetworkError", "RemoteProtocolError")),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "requests": ("ConnectionError", "Timeout", "ChunkedEncodingError"),
}


class Halt(Exception):
    """The base of errors that are for the run or a person to settle, such as a wait for an approval.

    They are never tried again, nor shown to a model as a tool's failure.
    """


def halt_in(error: BaseException) -> Halt | None:
    """The `Halt` that `error` is, holds in a group, or was raised in place of."""
    return next((each for each in related(error, causes=True) if isinstance(each, Halt)), None)


def related(error: BaseException, *, causes: bool) -> list[BaseException]:
    """`error`, the members of its groups and, with `causes`, whatever led to any of them."""
    found = [error]
    for each in found:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        cause = (each.__cause__ or each.__context__) if causes else None
        found.extend(other for other in (*members, cause) if other is not None and other not in found)
    return found


class AnyHeaders(Protocol):
    """Any client's headers, which are looked up in lower case."""

    def get(self, name: str, default: str, /) -> str: ...


def is_transient_answer(
    status: int | None, headers: AnyHeaders, codes: Iterable[object] = (), *, model: bool = False
) -> bool:
    """Whether a request that a server refused may succeed later.

    Args:
        status: None for an error within a stream.
        headers: The answer's.
        codes: The `code` and `type` of the error in its body.
        model: It was a model call. That changes nothing, so a 409 and any 5xx are worth another try.
    """
    names = {code for code in codes if isinstance(code, str)}
    advice = headers.get("x-should-retry", "")
    if advice == "false" or names & _HOPELESS_CODES:
        return False
    if advice == "true":
        return True
    if status is None or status < 300:
        return bool(names & _TRANSIENT_CODES)
    return status in _TRANSIENT_STATUSES or (model and (status == 409 or status >= 500))


def is_transient(error: BaseException) -> bool:
    """Whether the call that raised `error`, which may be ours or an SDK's, may succeed later."""
    if _is_tls_refusal(error):
        return False
    error = _unwrapped(error)
    classes = _classes(error)
    if ("taktio", "ModelError") in classes:
        return ("taktio", "TransientError") in classes
    if any(name in _BROKEN_CONNECTIONS.get(package, ()) for package, name in classes):
        return True
    status, is_model = _status(error), any(package in _MODEL_SDKS for package, _ in classes)
    if status is not None and not is_model and _seconds(getattr(error, "retry_after", None)) is not None:
        return True
    if status is not None or is_model:
        return is_transient_answer(status, _headers(error), _codes(error), model=is_model)
    cause = getattr(error, "reason", None) if ("urllib", "URLError") in classes else error
    return isinstance(cause, (ConnectionError, TimeoutError)) or wait_asked_by(error) is not None


def retry_after(headers: AnyHeaders) -> float | None:
    """The seconds that an answer's `retry-after-ms` or `Retry-After` asks for, if it has either."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    if (moment := _date(headers.get("retry-after", ""))) is None:
        return None
    now = _date(headers.get("date", "")) or time.time()  # By its own clock, if it shows it.
    return max(moment - now, 0.0)


def wait_asked_by(error: BaseException) -> float | None:
    """The seconds that `error` asks for, by its `retry_after` or its response's headers."""
    error = _unwrapped(error)
    seconds = _seconds(getattr(error, "retry_after", None))
    return retry_after(_headers(error)) if seconds is None else seconds


def backoff(attempt: int, error: BaseException, *, base: float = 1.0, cap: float = 60.0) -> float:
    """The seconds to wait after try number `attempt`, counted from 1, has failed with `error`.

    Waits double from `base` to `cap`, less up to half, and are never shorter than the error asks.
    """
    seconds = min(cap, base * 2.0 ** min(attempt - 1, 64))
    if (asked := wait_asked_by(error)) is not None:
        return asked + _jitter.uniform(0, min(seconds, asked) / 4)  # Others were told the same time.
    return _jitter.uniform(seconds / 2, seconds)


def _unwrapped(error: BaseException) -> BaseException:
    """pydantic-ai raises an error of its own from the SDK's, which knows more."""
    is_wrapper = type(error).__name__ in ("ModelHTTPError", "ModelAPIError")
    return error.__cause__ if is_wrapper and error.__cause__ is not None else error


def _classes(error: BaseException) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}


def _is_tls_refusal(error: BaseException | None, depth: int = 5) -> bool:
    """A certificate that either side refuses stays refused. The SDKs wrap that as a broken connection."""
    if error is None or not depth:
        return False
    return ("taktio", "TlsError") in _classes(error) or _is_tls_refusal(error.__cause__, depth - 1)


def _status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 100 <= status < 600:
                return status
    return None


def _headers(error: BaseException) -> Any:
    headers = getattr(getattr(error, "response", None), "headers", None) or getattr(error, "headers", None)
    return headers if hasattr(headers, "get") else {}


def _codes(error: BaseException) -> list[object]:
    match getattr(error, "body", None):
        case {"error": dict(fields)} | dict(fields):
            return [fields.get("code"), fields.get("type")]
    return []


def _seconds(value: object) -> float | None:
    return value if isinstance(value, (int, float)) and 0 <= value < inf else None


def _date(text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else None
    return None
