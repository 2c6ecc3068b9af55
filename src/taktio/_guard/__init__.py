"""Child processes, what they and records may see and do, and which failures may be tried again."""

from taktio._guard.children import LINE_BYTES_MAX, Consumer, Ends, Lines, LineTooLong, communicate
from taktio._guard.mounts import hide_store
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
from taktio._guard.sandbox import (
    Sandbox,
    confined,
    has_commands,
    sandbox_support,
    supervised,
    without_writing,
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
    "Sandbox",
    "Secrets",
    "backoff",
    "child_environment",
    "communicate",
    "confined",
    "halt_in",
    "has_commands",
    "hide_store",
    "is_transient",
    "is_transient_answer",
    "protect",
    "protect_value",
    "quote",
    "redact",
    "related",
    "retry_after",
    "sandbox_support",
    "scrub",
    "secrets_among",
    "secrets_sent",
    "supervised",
    "wait_asked_by",
    "without_writing",
]
