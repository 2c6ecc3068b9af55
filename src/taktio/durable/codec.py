"""Values and exceptions as MessagePack that says their types.

Decoding imports only taktio, and calls nothing merely because it is named: a class is looked for among
those already loaded, must be of the family that was recorded, and is filled in field by field.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from taktio._guard import Secrets
from taktio.durable import tags
from taktio.durable.describe import attributes
from taktio.durable.errors import Unrecordable

FORMAT = 2
BYTES_MAX = 256 << 20
DEPTH_MAX = 100
SCRIPT = "__taktio_main__"  # The start of the name of a script that was loaded to resume a run.

_STANDARD, _OBJECT, _ERROR, _SECRET = 1, 2, 3, 4
_encode = Encoder().encode


def _zoned(value: datetime | time) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _rezoned(value: Any, zone: str | None, fold: int) -> Any:
    return value.replace(fold=fold, tzinfo=ZoneInfo(zone) if zone else value.tzinfo)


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
        self._main = main if main.startswith(SCRIPT) else "__main__"
        self._plain = plain
        self._classes: dict[str, type] = {}
        self._depth = 0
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
        if cls is str and (value.isascii() or _is_unicode(value)):
            return value
        if depth >= DEPTH_MAX:
            raise Unrecordable(f"a value holds itself, or nests more than {DEPTH_MAX} deep; flatten it")
        depth += 1
        if cls is list:
            return [self._pack(item, depth) for item in value]
        if cls is dict:
            if all(type(key) is str and key.isascii() for key in value):
                return {key: self._pack(item, depth) for key, item in value.items()}
            pairs = [[self._pack(key, depth), self._pack(item, depth)] for key, item in value.items()]
            return Ext(_STANDARD, _encode(["dict", pairs]))
        if standard := _STANDARD_TYPES.get(cls):
            return Ext(_STANDARD, _encode([standard[0], self._pack(standard[1](value), depth)]))
        if isinstance(value, BaseException):
            return Ext(_ERROR, _encode(self._pack_error(value, depth)))
        family = _family(cls)
        return Ext(_OBJECT, _encode([self._name(cls), family, self._pack(_contents(value, family), depth)]))

    def _pack_error(self, error: BaseException, depth: int) -> list[Any]:
        """An argument that cannot be kept becomes its type's name. Such an attribute is dropped."""
        args: Any = error.args
        if isinstance(error, OSError) and error.filename is not None:
            args = (error.errno, error.strerror, error.filename, None, error.filename2)
        elif isinstance(error, BaseExceptionGroup):
            args = (error.message, list(error.exceptions))
        packed, kept = [], {}
        for argument in args:
            try:
                packed.append(self._pack(argument, depth))
            except Unrecordable:
                packed.append(f"<{type(argument).__name__}>")
        for name, attribute in attributes(error).items():
            if not isinstance(attribute, BaseException):  # They tend to point at each other.
                with suppress(Unrecordable):
                    kept[name] = self._pack(attribute, depth)
        lineage = [self._name(base) for base in type(error).__mro__ if issubclass(base, BaseException)]
        return [lineage, packed, kept, self._pack(_message(error), 0)]

    def _name(self, cls: type) -> str:
        name = _stored_name(cls)
        self._classes[name] = cls
        return name

    def _extension(self, code: int, data: memoryview) -> Any:
        self._depth += 1
        try:
            if self._depth > 2 * DEPTH_MAX:
                raise ValueError("a recorded value nests too deep")
            parts = self.decode(data)  # type: ignore[arg-type]
            if code == _STANDARD:
                return dict(parts[1]) if parts[0] == "dict" else _RESTORERS[parts[0]](parts[1])
            if code == _SECRET:
                return self.decode(self._key(*parts[:2]).join(parts[2]))
            return {_OBJECT: self._object, _ERROR: self._error}[code](*parts)  # type: ignore[operator]
        finally:
            self._depth -= 1

    def _key(self, name: str, length: int) -> bytes:
        key = b"" if self._plain else self.keys.get(name, b"")
        return key if len(key) == length else b"*" * length

    def _object(self, name: str, family: str, contents: Any) -> Any:
        if self._plain:
            return _ShownValue(name, contents)
        cls = self._find(name)
        restore = getattr(cls, "__restore__", None) if cls and tags.is_own(cls) else None
        if cls is None or not (restore or _family(cls) == family):
            raise Unrecordable(
                f"the journal holds a {name} ({family}), and no such class is loaded; "
                "import its module before the run starts, or put the class back under that name"
            )
        try:
            return restore(contents) if restore else _build(cls, family, contents)
        except (TypeError, ValueError, AttributeError) as error:
            raise Unrecordable(f"the recorded {name} does not fit the class as it now is: {error}") from None

    def _error(self, lineage: list[str], args: list[Any], kept: dict[str, Any], message: str) -> Any:
        if self._plain:
            return _ShownValue(lineage[0], message)
        for name in lineage:  # A class that is not loaded is one that no `except` clause can name.
            cls = self._find(name)
            if cls is not None and issubclass(cls, BaseException):
                for arguments in (args, [message]) if name == lineage[0] else ([message], args):
                    with suppress(Exception):
                        error = _build_error(cls, arguments, kept)
                        if name == lineage[0] or str(error) == message:
                            return error
        raise ValueError(f"not an exception: {lineage}")

    def _find(self, name: str) -> type | None:
        if name not in self._classes:
            if ":" not in (tag := tags.modernised(name)):  # A history on Temporal cannot be migrated.
                return tags.tagged(tag)
            module, _, path = name.partition(":")
            found: Any = sys.modules.get(self._main if module == "__main__" else module)
            if found is None:
                return None
            for part in path.split("."):
                found = getattr(found, "__dict__", {}).get(part)  # `getattr` may import.
            if not isinstance(found, type) and (found := _newest_class(name)) is None:
                return None
            self._classes[name] = found
        return self._classes[name]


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


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _stored_name(cls: type) -> str:
    if tags.is_own(cls):
        return tags.tag_of(cls)
    module = str(cls.__module__)
    return f"{'__main__' if module.startswith(SCRIPT) else module}:{cls.__qualname__}"


def _newest_class(name: str) -> type | None:
    """For a class that was made inside a function."""
    path = name.partition(":")[2]
    classes, seen, newest = [object], set(), None
    for cls in classes:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
                if child.__qualname__ == path and _stored_name(child) == name:
                    newest = child
    return newest


def _family(cls: type) -> str:
    if issubclass(cls, Enum):
        return "enum"
    if issubclass(cls, msgspec.Struct):
        return "struct"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return "record"
    if hasattr(cls, "__pydantic_fields_set__"):
        return "pydantic"
    raise Unrecordable(
        f"a {cls.__qualname__} cannot be recorded; use plain data, a dataclass, a msgspec Struct, "
        "a named tuple, an enum or a pydantic model"
    )


def _contents(value: Any, family: str) -> Any:
    if family == "enum":
        return value.value
    if family == "struct":
        return msgspec.structs.asdict(value)
    if family == "namedtuple":
        return value._asdict()
    return value.__getstate__() if family == "pydantic" else attributes(value)


def _build(cls: Any, family: str, contents: Any) -> Any:
    if family == "enum":
        return cls(contents)
    if family in ("struct", "namedtuple"):
        return cls(**contents)
    value = object.__new__(cls)
    if family == "pydantic":
        value.__setstate__(contents)
    else:
        for name, item in contents.items():
            object.__setattr__(value, name, item)
    return value


def _build_error(cls: Any, args: list[Any], kept: dict[str, Any]) -> BaseException:
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    for name, attribute in kept.items():
        object.__setattr__(error, name, attribute)
    str(error)  # It may need an attribute that was dropped.
    return error
