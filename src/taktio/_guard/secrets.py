"""The one rule for secrets: which variables hold them, and keeping those out of children and records.

A variable is secret if its name says so, if its value looks like a secret, or if it was given to `protect`.
"""

from __future__ import annotations

import os
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from functools import lru_cache
from urllib.parse import unquote

# Keys that pay for a model. Not even the user's own commands and git hooks inherit these.
_MODEL_KEY = re.compile(
    r"_(API_KEY|AUTH_TOKEN|OAUTH_TOKEN)$"
    r"|^(AWS_BEARER_TOKEN_BEDROCK|CODEX_ACCESS_TOKEN|HF_TOKEN|OPENAI_ADMIN_KEY)$"
)
_SECRET = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEYS?)(_|\d*$)"
    r"|(^|_)(KEYS?|PASS|PAT|AUTH|AUTHORIZATION|JWT|COOKIE|DSN|CONNECTION_STRING|WEBHOOK(_URL)?)_?\d*$"
    r"|_PWD$|^DOCKER_AUTH_CONFIG$"
)
# Settings about a secret, and keys that open nothing.
_HARMLESS = re.compile(
    r"_(FILE|PATH|DIR|NAME|TYPE|TTL|LIMIT|COUNT|LENGTH|ENABLED|ENDPOINT|HELPER|STORE)$"
    r"|(^|_)(PUBLIC|CACHE|SORT|PARTITION|IDEMPOTENCY|ITEM|ISSUE|PROJECT)_KEY$"
)
_KEY_PREFIX = r"(?:[sr]k[-_]|gsk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AKIA|AIza|eyJ)"
# A password in a URL or a connection string, a header with credentials, a private key, or a vendor's key.
_SECRET_VALUE = re.compile(
    r"://[^/:@\s]*:[^/\s]+@|(?i:;\s*(password|pwd)=[^;]|authorization[=:])|-----BEGIN [A-Z ]*PRIVATE KEY"
    rf"|^\s*{_KEY_PREFIX}(?=.*\d)[\w.-]{{16,}}\s*$"
)
_SECRET_IN_URL = re.compile(r"(?<==)[^&#]+|[^/:@]+(?=@)")  # A query's values, and the password.

# What gives a secret away in free text. The first group of each is kept.
_TELLTALES = (
    r"(://[^/:@\s]*:)[^/\s]+(?=@)",
    r"([?&](?:sig|signature|code|[\w-]*(?:key|token|secret|signature|credential))=)[^&\s'\"]+",
    r"(?i)(\b(?:bearer|basic) )(?=[\w.~+/=-]*[\d=_-])[\w.~+/=-]{8,}",
    r"(?i)((?:password|passwd|secret|token|api[_-]?key|access[_-]?key)(?:['\"]: *|=|: (?=\S*\d)))"
    r"(?:'[^'\n]*'|\"[^\"\n]*\"|[^\s,;&)}]+)",
    rf"()\b{_KEY_PREFIX}[\w.-]{{16,}}",
    r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]*",
)

# Anything shorter is a placeholder, such as "ollama", that would match ordinary text. A record needs more
# proof than a message, since it gives back asterisks if the variable has changed by the time it is read.
_SHORTEST, _SHORTEST_GUESSED = 8, 12

_protected: frozenset[str] = frozenset()  # Replaced, never changed, so that any thread may read it.
_ever_protected: list[str] = []  # Appending is atomic: two threads in `protect` lose no name.
_last_seen: tuple[object, object, dict[str, bytes]] = None, None, {}


def protect(*names: str | None) -> None:
    """Treat these variables as keys from now on, whatever they are called. `None` is passed over."""
    global _protected
    _ever_protected.extend([name for name in names if name and name not in _protected])
    while not _protected.issuperset(_ever_protected):
        _protected = frozenset(_ever_protected)


def protect_value(key: str) -> None:
    """Protect each variable that holds `key`, which the caller has most likely read from one."""
    if len(key := key.strip()) >= _SHORTEST:
        protect(*[name for name, value in os.environ.items() if value.strip() == key])


@lru_cache(maxsize=4096)
def _looks_secret(name: str, value: str) -> bool:
    name = name.upper()
    if name.startswith("GIT_CONFIG_"):  # git refuses to run if one of its numbered settings is missing.
        return False
    is_named = _MODEL_KEY.search(name) or (_SECRET.search(name) and not _HARMLESS.search(name))
    return bool(is_named or _SECRET_VALUE.search(value))


def _secret_names(variables: Mapping[str, str]) -> list[str]:
    # Not `items`, which fails if another thread removes a variable meanwhile.
    return [name for name in variables if name in _protected or _looks_secret(name, variables.get(name, ""))]


def child_environment(keep: Iterable[str] = (), *, trusted: bool = False) -> dict[str, str]:
    """This process's environment, less its secrets.

    Args:
        keep: How the names begin of the secrets that the child needs.
        trusted: The user wrote the command, so it loses only models' keys and protected variables.
    """
    variables, prefixes = dict(os.environ), tuple(keep)
    for name in _secret_names(variables):
        is_withheld = not trusted or name in _protected or _MODEL_KEY.search(name.upper())
        if is_withheld and not name.startswith(prefixes):
            del variables[name]
    return variables


def _secrets_now(protected: frozenset[str]) -> dict[str, bytes]:
    """Each run asks, and decoding the environment would be a third of what it costs to begin one."""
    global _last_seen
    variables = dict(getattr(os.environ, "_data", os.environ))  # CPython's, undecoded.
    if (seen := _last_seen)[0] is not protected or seen[1] != variables:
        found = {name: os.environ.get(name, "").strip() for name in _secret_names(os.environ)}
        longest_first = sorted(found.items(), key=lambda pair: -len(pair[1]))  # One may hold another.
        secrets = {
            name: os.fsencode(value)
            for name, value in longest_first
            if len(value) >= (_SHORTEST if name in protected else _SHORTEST_GUESSED)
        }
        seen = _last_seen = protected, variables, secrets
    return seen[2]


class Secrets(Mapping[str, bytes]):
    """The environment's secrets by name, as they were when this was made or a name was last protected."""

    def __init__(self) -> None:
        self._as_of: frozenset[str] | None = None
        self._found: dict[str, bytes] = {}
        self._current()

    def _current(self) -> dict[str, bytes]:
        if self._as_of is not (protected := _protected):
            self._found, self._as_of = _secrets_now(protected), protected
        return self._found

    def __getitem__(self, name: str) -> bytes:
        """A record may name a variable that is protected only later in the run, so any name is looked up."""
        return self._current().get(name) or os.fsencode(os.environ[name].strip())

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def items(self) -> ItemsView[str, bytes]:
        return (self._found if self._as_of is _protected else self._current()).items()


def redact(text: str, secrets: Mapping[str, bytes] | None = None) -> str:
    """`text` as valid Unicode, with `$NAME` for each of `secrets`: by default, the environment's now."""
    for name, secret in (Secrets() if secrets is None else secrets).items():
        text = text.replace(os.fsdecode(secret), f"${name}")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def scrub(text: str) -> str:
    """An unforeseen error's text, less the environment's secrets and whatever else looks like one."""
    text = _without(text, secrets_among(os.environ))
    for pattern in _TELLTALES:
        text = re.sub(pattern, r"\1[key]", text)
    return text


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    """The values of those of `variables` that are secret."""
    return [variables[name].strip() for name in _secret_names(variables)]


def secrets_sent(url: str | None, headers: Mapping[str, str]) -> list[str]:
    """What may be a key in a request, and so in a server's complaint about it."""
    found = _SECRET_IN_URL.findall(url or "")
    return [*found, *map(unquote, found), *" ".join(headers.values()).split()]


def quote(text: str, secrets: Iterable[str] = ()) -> str:
    """What a server or a program said, fit for an error: short, printable and with no secret in it.

    Args:
        text: What was said.
        secrets: Values to hide besides the environment's.
    """
    text = _without(text, [*secrets, *secrets_among(os.environ)]).strip()
    if len(text) > 2000:
        text = f"{text[:500]} ... {text[-1500:]}"
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def _without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # One may hold another.
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[key]")
    return text
