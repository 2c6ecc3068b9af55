"""Values and exceptions as MessagePack that says their types.

Nothing is pickled: `classes` says which objects can be recorded, and `exceptions` what is kept of an error.
"""

from __future__ import annotations

import os
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec.msgpack import Decoder, Encoder, Ext

from taktio._guard import Secrets
from taktio.durable import tags
from taktio.durable.classes import FAMILIES, Classes, family_of
from taktio.durable.errors import Unrecordable
from taktio.durable.exceptions import (
    HELD_FAMILIES,
    build_error,
    build_held,
    error_parts,
    held_parts,
    is_secret,
    links_of,
    message_of,
)

FORMAT = 2
BYTES_MAX = 256 << 20
DEPTH_MAX = 100
_HELD_DEPTH_MAX = 2  # Of objects that only an error may hold, such as a response and its request.

_STANDARD, _OBJECT, _ERROR, _SECRET, _SAME_ERROR = 1, 2, 3, 4, 5
_encode = Encoder().encode
_SURROGATE = re.compile("[\ud800-\udfff]")  # Which UTF-8 cannot hold.


def _zoned(value: datetime | time) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _rezoned(value: Any, zone: str | None, fold: int) -> Any:
    return value.replace(fold=fold, tzinfo=ZoneInfo(zone) if zone else value.tzinfo)


_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set, Counter)}


def _defaulted(value: defaultdict[Any, Any]) -> list[Any]:
    if (factory := value.default_factory) is not None and factory not in _FACTORIES.values():
        raise Unrecordable("a defaultdict with a factory of your own cannot be recorded; give dict(it)")
    return [factory and factory.__name__, dict(value)]


# Type: (stored name, to plain data, back). The names are part of the format.
_STANDARD_TYPES: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: ("tuple", list, tuple),
    set: ("set", list, set),
    frozenset: ("frozenset", list, frozenset),
    bytearray: ("bytearray", bytes, bytearray),
    int: ("int", hex, lambda text: int(text, 16)),
    str: ("str", lambda s: s.encode(errors="surrogatepass"), lambda b: b.decode(errors="surrogatepass")),
    complex: ("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    range: ("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    deque: ("deque", lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    OrderedDict: ("ordered", dict, OrderedDict),
    Counter: ("counter", dict, Counter),
    defaultdict: ("defaultdict", _defaulted, lambda p: defaultdict(p[0] and _FACTORIES[p[0]], p[1])),
    SimpleNamespace: ("namespace", vars, lambda fields: SimpleNamespace(**fields)),
    re.Pattern: ("pattern", lambda p: [p.pattern, p.flags], lambda parts: re.compile(*parts)),
    ZoneInfo: ("zone", str, ZoneInfo),
    datetime: ("datetime", _zoned, lambda p: _rezoned(datetime.fromisoformat(p[0]), *p[1:])),
    time: ("time", _zoned, lambda p: _rezoned(time.fromisoformat(p[0]), *p[1:])),
    date: ("date", date.isoformat, date.fromisoformat),
    timedelta: ("timedelta", lambda d: [d.days, d.seconds, d.microseconds], lambda p: timedelta(*p)),
    Decimal: ("decimal", str, Decimal),
    UUID: ("uuid", str, UUID),
    PosixPath: ("path", str, Path),
    PurePosixPath: ("purepath", str, PurePosixPath),
    os.stat_result: ("stat", lambda s: s.__reduce__()[1], lambda parts: os.stat_result(*parts)),
}
_RESTORERS = {name: restore for name, _, restore in _STANDARD_TYPES.values()}


class Codec:
    """`main` is the module that stands for `__main__`. With `plain`, records decode as dictionaries."""

    def __init__(self, main: str = "__main__", *, plain: bool = False) -> None:
        self.keys = Secrets()
        self._plain = plain
        self._classes = Classes(main)
        self._depth = self._held = self._in_errors = 0
        self._errors: dict[int, tuple[int | None, BaseException]] = {}  # Being written. Numbered once whole.
        self._rebuilt: dict[int, Any] = {}
        self.decode: Callable[[bytes], Any] = Decoder(ext_hook=self._extension).decode

    def encode(self, value: Any) -> bytes:
        data = _encode(self._pack(value, 0))
        if len(data) > BYTES_MAX:
            raise Unrecordable(
                f"a value of {len(data) >> 20} MiB is past the journal's limit of {BYTES_MAX >> 20} MiB; "
                "write it to a file, and return the path"
            )
        for name, key in self.keys.items():
            if key in data:
                data = _encode(Ext(_SECRET, _encode([name, len(key), data.split(key)])))
        return data

    def _pack(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if value is None or cls is bool or cls is float or cls is bytes:
            return value
        if cls is int and -(2**63) <= value < 2**63:
            return value
        if cls is str and (value.isascii() or not _SURROGATE.search(value)):
            return value
        if depth >= DEPTH_MAX:
            raise Unrecordable(f"a value holds itself, or nests more than {DEPTH_MAX} deep; flatten it")
        depth += 1
        if cls is list:
            return [self._pack(item, depth) for item in value]
        if cls is dict:
            if self._held:
                value = {key: item for key, item in value.items() if not is_secret(key)}
            if all(type(key) is str and key.isascii() for key in value):
                return {key: self._pack(item, depth) for key, item in value.items()}
            pairs = [[self._pack(key, depth), self._pack(item, depth)] for key, item in value.items()]
            return Ext(_STANDARD, _encode(["dict", pairs]))
        if standard := _STANDARD_TYPES.get(cls):
            return Ext(_STANDARD, _encode([standard[0], self._pack(standard[1](value), depth)]))
        if isinstance(value, BaseException):
            return self._pack_error(value, depth)
        return Ext(_OBJECT, _encode(self._pack_object(value, depth)))

    def _pack_object(self, value: Any, depth: int) -> list[Any]:
        cls: Any = type(value)
        if (family := family_of(cls)) is None:
            if not self._errors or self._held >= _HELD_DEPTH_MAX or not (parts := held_parts(value)):
                raise Unrecordable(
                    f"a {cls.__qualname__} cannot be recorded; use plain data, a dataclass, "
                    "a msgspec Struct, a named tuple, an enum or a pydantic model"
                )
            self._held += 1
            try:
                return [self._classes.name(cls), parts[0], self._pack_some(parts[1], depth)]
            finally:
                self._held -= 1
        contents = FAMILIES[family][0](value)
        if family == "secret" and os.fsencode(contents) not in self.keys.values():
            raise Unrecordable(
                f"a {cls.__name__} is recorded only as the name of the environment variable that holds it, "
                "and none that looks secret does; leave it out of the result, or put it in one"
            )
        packed = [self._classes.name(cls), family, self._pack(contents, depth)]
        return (
            [*packed, found] if family == "pydantic" and (found := self._classes.parameters(cls)) else packed
        )

    def _pack_some(self, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        """Those that can be kept."""
        kept = {}
        for name, value in fields.items():
            before = len(self._errors)
            try:
                kept[name] = self._pack(value, depth)
            except Exception:  # Nothing that an error holds may cost us the error.
                while len(self._errors) > before:
                    self._errors.popitem()
        return kept

    def _pack_error(self, error: BaseException, depth: int) -> Ext:
        """Errors point at each other, so each is written once, and then by its number."""
        if (seen := self._errors.get(id(error))) is not None:
            if seen[0] is None:
                raise Unrecordable("an error holds itself")
            return Ext(_SAME_ERROR, _encode(seen[0]))
        is_outermost, number = not self._errors, len(self._errors)
        self._errors[id(error)] = None, error
        try:
            args, fields = error_parts(error)
            given = dict(enumerate(args))
            kept = self._pack_some(given, depth)  # type: ignore[arg-type]
            packed = [kept.get(index, f"<{type(value).__name__}>") for index, value in given.items()]  # type: ignore[call-overload]
            lineage = [
                self._classes.name(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)
            ]
            message, fields = self._pack(message_of(error), 0), self._pack_some(fields, depth)
            links = self._pack_some(dict(zip(("cause", "context"), links_of(error), strict=True)), depth + 1)
            self._errors[id(error)] = number, error
            return Ext(_ERROR, _encode([lineage, packed, fields, message, number, links]))
        finally:
            if is_outermost:
                self._errors.clear()

    def _extension(self, code: int, data: memoryview) -> Any:
        self._depth += 1
        self._in_errors += code == _ERROR
        try:
            if self._depth > 2 * DEPTH_MAX:
                raise ValueError("a recorded value nests too deep")
            parts = self.decode(data)  # type: ignore[arg-type]
            if code == _STANDARD:
                return dict(parts[1]) if parts[0] == "dict" else _RESTORERS[parts[0]](parts[1])
            if code == _SECRET:
                return self.decode(self._key(*parts[:2]).join(parts[2]))
            if code == _SAME_ERROR:
                return self._rebuilt[parts]
            return {_OBJECT: self._object, _ERROR: self._error}[code](*parts)  # type: ignore[operator]
        finally:
            self._depth -= 1
            self._in_errors -= code == _ERROR
            if self._rebuilt and not self._in_errors:
                self._rebuilt.clear()

    def _key(self, name: str, length: int) -> bytes:
        key = b"" if self._plain else self.keys.get(name, b"")
        return key if len(key) == length else b"*" * length

    def _object(self, name: str, family: str, contents: Any, parameters: list[Any] | None = None) -> Any:
        if self._plain:
            return contents if family == "text" else _ShownValue(name, contents)
        cls = self._classes.find(name, parameters)
        if family in HELD_FAMILIES and self._in_errors:
            return build_held(cls, family, contents)
        restore = getattr(cls, "__restore__", None) if cls and tags.is_own(cls) else None
        if cls is None or not (restore or family_of(cls) == family):
            if self._in_errors:  # The error matters more than what it holds.
                return _ShownValue(name, contents)
            raise Unrecordable(
                f"the journal holds a {name} ({family}), and no such class is loaded; "
                "import its module before the run starts, or put the class back under that name"
            )
        try:
            return restore(contents) if restore else FAMILIES[family][1](cls, contents)
        except (TypeError, ValueError, AttributeError) as error:
            raise Unrecordable(f"the recorded {name} does not fit the class as it now is: {error}") from None

    def _error(
        self,
        lineage: list[str],
        args: list[Any],
        kept: dict[str, Any],
        message: str,
        number: int = 0,
        links: dict[str, Any] | None = None,
    ) -> Any:
        if self._plain:
            return self._rebuilt.setdefault(number, _ShownValue(lineage[0], message))
        absent: list[str] = []  # A class that is not loaded is one that no `except` clause can name.
        for name in lineage:
            cls = self._classes.find(name)
            if cls is None or not issubclass(cls, BaseException):
                absent.append(name)
            elif (error := build_error(cls, absent, args, kept, message)) is not None:
                if links:
                    error.__context__ = links.get("context")
                    if links.get("cause") is not None:
                        error.__cause__ = links["cause"]
                self._rebuilt[number] = error
                return error
        raise ValueError(f"not an exception: {lineage}")


def retagged(data: bytes) -> bytes:
    """A value of format 1, with tags for taktio's classes. It needs none of them loaded."""

    def extension(code: int, packed: memoryview) -> Ext:
        parts = decode(packed)
        if code == _OBJECT:
            parts[0] = tags.modernised(parts[0])
        elif code == _ERROR:
            parts[0] = [tags.modernised(name) for name in parts[0]]
        return Ext(code, _encode(parts))

    decode: Callable[[Any], Any] = Decoder(ext_hook=extension).decode
    try:
        return _encode(decode(data))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return data  # One damaged value must not close the store to every other run.


class _ShownValue:
    """An object or an error, for showing."""

    def __init__(self, name: str, contents: Any) -> None:
        self.name = name.rpartition(":")[2].rpartition(".")[2]
        self.contents = contents

    @property
    def fields(self) -> Any:
        return self.contents.get("__dict__", self.contents) if isinstance(self.contents, dict) else None

    def __repr__(self) -> str:
        if isinstance(self.contents, dict):
            return f"{self.name}({', '.join(f'{key}={item!r}' for key, item in self.contents.items())})"
        return f"{self.name}: {self.contents}"
