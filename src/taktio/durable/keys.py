"""Idempotency keys: one for each effect, the same however often it is tried."""

from __future__ import annotations

from contextvars import ContextVar
from hashlib import blake2b
from uuid import UUID


class Key:
    """Hashed only when asked for, as most effects never ask."""

    __slots__ = ("_parts", "_seen")

    def __init__(self, *parts: object) -> None:
        self._parts = parts
        self._seen: dict[tuple[str, bytes], int] = {}

    def within(self, label: str, digest: bytes) -> Key:
        """The key of an effect nested in this one. Were it the same, a service would drop the second."""
        count = self._seen[label, digest] = self._seen.get((label, digest), 0) + 1
        return Key(*self._parts, label, digest, count)

    def __str__(self) -> str:
        return str(UUID(bytes=blake2b(ascii(self._parts).encode(), digest_size=16).digest(), version=4))


KEY: ContextVar[Key | None] = ContextVar("taktio.durable.key", default=None)


def idempotency_key() -> str:
    """The running effect's key, in the form of a UUID, for a service that drops repeated requests."""
    key = KEY.get()
    if key is None:
        raise RuntimeError(
            "only an effect has an idempotency key: ask inside a step or a tool of a durable run"
        )
    return str(key)
