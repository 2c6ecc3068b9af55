"""Child processes, what they and records may see, and which failures may be tried again."""

from taktio._guard.children import LINE_BYTES_MAX, Consumer, Ends, Lines, LineTooLong, communicate
from taktio._guard.retry import backoff, is_transient, is_transient_answer, retry_after, wait_asked_by
from taktio._guard.secrets import (
    Secrets,
    child_environment,
    protect,
    protect_value,
    quote,
    redact,
    secrets_among,
    secrets_sent,
)

__all__ = [
    "LINE_BYTES_MAX",
    "Consumer",
    "Ends",
    "LineTooLong",
    "Lines",
    "Secrets",
    "backoff",
    "child_environment",
    "communicate",
    "is_transient",
    "is_transient_answer",
    "protect",
    "protect_value",
    "quote",
    "redact",
    "retry_after",
    "secrets_among",
    "secrets_sent",
    "wait_asked_by",
]
