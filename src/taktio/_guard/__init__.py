"""Child processes, what they and records may see, and which failures may be tried again."""

from taktio._guard.children import LINE_BYTES_MAX, Consumer, Ends, Lines, LineTooLong, communicate
from taktio._guard.retry import (
    Halt,
    backoff,
    halt_in,
    is_transient,
    is_transient_answer,
    related,
    retry_after,
    wait_asked_by,
)
from taktio._guard.secrets import (
    Secrets,
    child_environment,
    protect,
    protect_value,
    quote,
    redact,
    scrub,
    secrets_among,
    secrets_sent,
)

__all__ = [
    "LINE_BYTES_MAX",
    "Consumer",
    "Ends",
    "Halt",
    "LineTooLong",
    "Lines",
    "Secrets",
    "backoff",
    "child_environment",
    "communicate",
    "halt_in",
    "is_transient",
    "is_transient_answer",
    "protect",
    "protect_value",
    "quote",
    "redact",
    "related",
    "retry_after",
    "scrub",
    "secrets_among",
    "secrets_sent",
    "wait_asked_by",
]
