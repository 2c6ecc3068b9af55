"""Keeping the environment's keys out of a store, even when a tool prints them."""

from __future__ import annotations

import os

_SUFFIXES = (b"_API_KEY", b"_TOKEN", b"_SECRET", b"_SECRET_ACCESS_KEY", b"_ADMIN_KEY", b"_TOKEN_BEDROCK")
_SHORTEST = 12  # Anything shorter is a dummy, and would match ordinary text.


def secrets() -> dict[str, bytes]:
    """The keys in the environment now, by name."""
    environment: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]  # 20 times as fast.
    names = [name for name in list(environment) if name.endswith(_SUFFIXES)]
    return {os.fsdecode(name): key for name in names if len(key := environment.get(name, b"")) >= _SHORTEST}


def printable(text: str, keys: dict[str, bytes]) -> str:
    """`text` as SQLite can hold it, with each key replaced by its name."""
    for name, key in keys.items():
        text = text.replace(os.fsdecode(key), f"${name}")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
