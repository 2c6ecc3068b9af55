"""The values of a definition that people write in more than one way."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from taktio.durable.describe import name_of
from taktio.loops.errors import in_words

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400, "w": 604_800, "week": 604_800}
_SPAN = re.compile(rf"(\d+(?:\.\d+)?) *({'|'.join(sorted(_UNITS, key=len, reverse=True))})s? *")
_NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_NICKNAMES |= {"@midnight": "0 0 * * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *"}


class Seconds(float):
    """A length of time."""


class Flag(int):
    """True or false."""


class File(str):
    """An absolute path."""


class Zone(str):
    """The name of a time zone."""


class Cron(str):
    """Five fields that have a next time."""


class Words(tuple[str, ...]):
    """A list of text, of which one alone needs no brackets."""


class Argv(tuple[str, ...]):
    """A command. Nothing is ever substituted into it."""

    def __str__(self) -> str:
        return self[2].strip() if len(self) == 3 and self[:2] == ("/bin/sh", "-c") else shlex.join(self)


class Function:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call

    def __str__(self) -> str:
        return name_of(self.call)


def read_scalar(folder: str, kind: type, value: Any) -> Any:
    """msgspec's `dec_hook`, once `folder` is bound. It adds the field's path to a `ValueError`."""
    if kind is Function:
        return Function(value if callable(value) else _find(_text(value), folder))
    if kind is File:
        return File(os.path.normpath(os.path.join(folder, os.path.expanduser(_text(value)))))
    return _READERS[kind](value)


def _text(value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)) or "\0" in (text := os.fsdecode(value)) or not text.strip():
        raise ValueError(f"expected text, found {value!r:.80}")
    return text


def _words(value: Any) -> Words:
    return Words(map(_text, value if isinstance(value, (list, tuple)) else [value]))


def _argv(value: Any) -> Argv:
    if isinstance(value, str):
        if found := re.search(r"(?<![$'\"])\{\{? *item\b[^}]*\}+", value):
            raise ValueError(f'{found[0]} is not filled in, as text could become code; write "$ITEM_FIELD"')
        return Argv(("/bin/sh", "-c", _text(value)))
    if not value:
        raise ValueError("the command is empty")
    return Argv(part and _text(part) for part in (value if isinstance(value, (list, tuple)) else [value]))


def _flag(value: Any) -> Flag:
    if (word := str(value).lower()) not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"expected true or false, found {value!r:.80}")
    return Flag(word in ("true", "yes", "on"))


def _seconds(value: Any) -> Seconds:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and not _SPAN.sub("", text := value.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(text))
    if type(seconds) not in (int, float) or not 0 < seconds < 1e10:
        raise ValueError(f"expected a time above zero with its unit, as 30s, 10m or 2h, found {value!r:.80}")
    return Seconds(seconds)


def _zone(value: Any) -> Zone:
    try:
        return Zone(ZoneInfo(_text(value)).key)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"there is no time zone {value!r:.80}; write one such as Europe/Berlin") from None


def _cron(value: Any) -> Cron:
    text = " ".join(_text(value).split())
    text = _NICKNAMES.get(text.lower(), text)
    try:
        if len(text.split()) != 5:
            raise CronSimError("expected minute, hour, day, month and weekday")
        next(CronSim(text, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f"{text!r:.80} is not a schedule ({str(error).lower() or 'it never comes'})"
        ) from None
    return Cron(text)


def _find(reference: str, folder: str) -> Callable[..., Any]:
    where, _, name = reference.rpartition(":")
    if not where:
        raise ValueError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, found {reference!r:.80}")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = _script(os.path.join(folder, where)) if where.endswith(".py") else import_module(where)
    except Exception as error:
        raise ValueError(f"cannot import {where} ({in_words(error)})") from error
    if not callable(found := getattr(module, name, None)):
        raise ValueError(f"{where} has no function {name!r:.80}")
    return found  # type: ignore[no-any-return]


def _script(path: str) -> ModuleType:
    name = f"taktio_loop_{sha256(os.fsencode(path)).hexdigest()[:16]}"  # Many loops have a `checks.py`.
    if name not in sys.modules:
        spec: Any = spec_from_file_location(name, path)
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_READERS: dict[type, Callable[[Any], Any]] = {
    Argv: _argv,
    Cron: _cron,
    Flag: _flag,
    Seconds: _seconds,
    Words: _words,
    Zone: _zone,
}
