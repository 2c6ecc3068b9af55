"""Keeping providers' keys out of children and messages."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Mapping
from urllib.parse import unquote
from weakref import WeakSet

_SUFFIXES = ("_API_KEY", "_AUTH_TOKEN", "_OAUTH_TOKEN")
_NAMES = {"AWS_BEARER_TOKEN_BEDROCK", "CODEX_ACCESS_TOKEN", "HF_TOKEN", "OPENAI_ADMIN_KEY"}
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<==)[^&#]+|[^/:@]+(?=@)")  # A query's values, and the password.
_SHORTEST = 8  # Anything shorter is a placeholder, such as "x" or "ollama", that would match ordinary text.


class Key:
    """A key that was given, or else the one that an environment variable holds at each use."""

    def __init__(self, value: str | None, variable: str) -> None:
        self._value = value
        self.variable = variable
        with _lock:
            _keys.add(self)

    def reveal(self) -> str:
        return (os.environ.get(self.variable, "") if self._value is None else self._value).strip()


_keys: WeakSet[Key] = WeakSet()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _is_key(name: str) -> bool:
    return name.upper().endswith(_SUFFIXES) or name in _NAMES


def child_environment(keep: tuple[str, ...] = ()) -> dict[str, str]:
    """This process's environment without providers' keys, but for names that start with one of `keep`."""
    with _lock:
        keys = list(_keys)
    in_use = {value for key in keys if len(value := key.reveal()) >= _SHORTEST}
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(keep) or not (_is_key(name) or value.strip() in in_use)
    }


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    return [value.strip() for name, value in variables.items() if _SECRET_NAME.search(name)]


def secrets_sent(url: str | None, headers: Mapping[str, str]) -> list[str]:
    """What may be a key in a request, and so in a server's complaint about it."""
    found = _SECRET_IN_URL.findall(url or "")
    return [*found, *map(unquote, found), *" ".join(headers.values()).split()]


def quote(text: str, secrets: Iterable[str]) -> str:
    """What a server or a program said, fit for an error: short, printable and with no key in it."""
    for secret in sorted(secrets, key=len, reverse=True):  # One may hold another.
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[key]")
    text = text.strip()
    if len(text) > 2000:
        text = f"{text[:500]} ... {text[-1500:]}"
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
