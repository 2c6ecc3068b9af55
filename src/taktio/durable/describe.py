"""What a journal knows of an operation: its kind, a label, a digest, and whether it may be repeated.

Arguments go into the digest and nowhere else, so neither transcripts nor headers are ever stored.
An operation of any other class may say `idempotent`, `label` and `identity` for itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import MISSING, fields, is_dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import takewhile, zip_longest
from types import FunctionType
from typing import Any
from urllib.parse import urlsplit
from weakref import finalize

import msgspec

from taktio import Op, ops
from taktio._guard import scrub, secrets_among
from taktio.core.lowlevel import Bound, Primitive
from taktio.durable.errors import Unrecordable
from taktio.durable.tags import is_own

# Kinds that only read a clock, draw a number or wait. They have no effect, and count against no budget.
PASSIVE = frozenset({"sleep", "now", "random", "approval", "raw"})

_BUILT_IN: dict[type, str] = {
    ops.Sleep: "sleep",
    ops.Now: "now",
    ops.Run: "run",
    ops.Call: "call",
    ops.Nop: "op",
    ops.Connect: "raw",
    ops.Spawn: "raw",
    Primitive: "raw",
}
_ON_PATHS = ops.ReadFile, ops.WriteFile, ops.Stat
_HARMLESS = *_ON_PATHS, ops.Nop, ops.Resolve

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_RECORD_DEPTH = 12
_SHOWN_ARGUMENTS, _SHOWN_CHARACTERS = 8, 60
_TEXT_LIKE = frozenset(
    {("ipaddress", f"IPv{version}{kind}") for version in (4, 6) for kind in ("Address", "Network")}
    | {("pydantic", name) for name in ("_BaseUrl", "_BaseMultiHostUrl")}
    | {("pydantic_core", "Url"), ("pydantic_core", "MultiHostUrl"), ("fractions", "Fraction")}
    | {(package, "URL") for package in ("httpx", "httpx2", "yarl")}
)

_TOKENS_MAX = 1 << 48  # A count that SQLite cannot hold would fail a commit that other runs share.

MATCHED_BY: ContextVar[str | None] = ContextVar("taktio.durable.matched_by", default=None)

_gained: dict[int, frozenset[str]] = {}  # By the id of each value that is alive.

Description = tuple[str, str, bytes, bool]  # kind, label, digest, idempotent


@lru_cache(maxsize=1024)
def kind_of(cls: type) -> str:
    kinds = (vars(base).get("journal_kind") or _BUILT_IN.get(base) for base in cls.__mro__)
    return next(filter(None, kinds), "op")


def describe(op: Op[Any]) -> Description:
    """Raises `Unrecordable` for an operation on a descriptor, which would mean nothing after a restart."""
    kind = kind_of(type(op))  # type: ignore[arg-type]
    label, identity, idempotent = _DESCRIBERS[kind](op)
    return kind, label, b"".join(map(digest, identity)) if kind == "ask" else digest(identity), idempotent


def matched_by(id: str) -> AbstractContextManager[None]:
    """Within this block, a replay matches operations by their kind, their order and `id` alone.

    Their names and arguments, such as the wording of a prompt, may then change while a run is open.
    """
    return Bound(MATCHED_BY, id)


def id_digest(kind: str, id: str) -> bytes:
    return b"#" + digest([kind, id])


def is_id_digest(fingerprint: bytes) -> bool:
    return len(fingerprint) == 9


def is_ask_digest(fingerprint: bytes) -> bool:
    """A model call's has two halves: what it is, and how it is worded."""
    return len(fingerprint) == 16


def stable_digest(fingerprint: bytes) -> bytes:
    """The part that a deploy may not change."""
    return fingerprint[:8] if is_ask_digest(fingerprint) else fingerprint


def parts_of(value: Any, depth: int = 8) -> Iterator[Any]:
    """A value, and what its containers, records and partial functions hold."""
    yield value
    if isinstance(value, partial):
        value = value.args, value.keywords
    elif is_dataclass(type(value)):
        value = attributes(value)
    if depth and isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_of(item, depth - 1)


def holds_own_class(value: Any) -> bool:
    """Whether arguments hold an object with fields, of which format 1 took another digest."""
    classes: Any = set(map(type, parts_of(value)))
    return any(is_own(c) or _defaults(c) or is_text_like(c) or hasattr(c, "model_dump") for c in classes)


def digest(identity: Any, depth: int = _RECORD_DEPTH) -> bytes:
    """Eight bytes that tell one request from another. What cannot be encoded counts by its type alone.

    The program's own records are looked for down to `depth`, so 0 is quicker where there can be none.
    """
    if identity is None:
        return b""
    try:
        data = _SORTING.encode(_less_defaults(identity, depth))
    except (TypeError, ValueError, OverflowError, RecursionError):
        data = repr(_outline(identity, 8)).encode()
    return blake2b(data, digest_size=8).digest()


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", None) or type(function).__name__


def shown_arguments(op: Any) -> str:
    """Enough of a tool's arguments for a person to tell which call it was. Empty if they have no names."""
    kind, named = kind_of(type(op)), {}  # type: ignore[arg-type]
    if kind == "tool":
        with suppress(ValueError):
            named = msgspec.json.decode(op.call.arguments, type=dict)
    elif kind == "step" and op.identity:
        named = op.identity[0]
    shown = []
    for name, value in named.items():
        variable = f"TOOL_{name.replace('-', '_')}"  # The rule for secrets knows the names of variables.
        if type(value) in (bool, int, float, str) and not secrets_among({variable: str(value)}):
            # Text is scrubbed first, since a secret that `repr` has escaped is no longer found.
            text = repr(scrub(value)) if type(value) is str else scrub(repr(value))
            shown.append(f"{name}={text[:_SHOWN_CHARACTERS]}")
    return f"({', '.join(shown[:_SHOWN_ARGUMENTS])})" if shown else ""


def note_gained(value: Any, names: Iterable[str]) -> None:
    """These fields are not in the record that the value came from, and may differ on each replay."""
    with suppress(TypeError):  # It has slots.
        finalize(value, _gained.pop, id(value), None)
        _gained[id(value)] = frozenset(names)


def spent_by(outcome: Any) -> tuple[int, float | None]:
    """The tokens and dollars behind a model's reply, or its error. An unknown price gives None."""
    usage = getattr(outcome, "usage", None)
    tokens = getattr(outcome, "tokens", 0) if usage is None else usage.total_tokens
    cost = getattr(outcome, "cost", None)
    return min(tokens, _TOKENS_MAX), cost if tokens else cost or 0.0


def lineage_of(cls: type) -> set[tuple[str, str]]:
    """The package and the name of a class, and of each of its bases."""
    return {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}


@lru_cache(maxsize=1024)
def is_text_like(cls: Any) -> bool:
    """Whether it is an address, a URL or a fraction, which `cls(str(value))` gives back."""
    return bool(lineage_of(cls) & _TEXT_LIKE)


def fields_of(cls: Any) -> list[tuple[str, Any, Any]]:
    """The name, the default and the default's factory of each field of a Struct, dataclass or attrs class."""
    if is_dataclass(cls):
        return [(each.name, each.default, each.default_factory) for each in fields(cls)]
    if issubclass(cls, msgspec.Struct):
        pairs: Any = zip_longest(
            cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1], fillvalue=MISSING
        )
    else:
        pairs = [(each.name, each.default) for each in getattr(cls, "__attrs_attrs__", ())]
    return [(name, default, getattr(default, "factory", MISSING)) for name, default in pairs]


@lru_cache(maxsize=1024)
def _defaults(cls: Any) -> dict[str, Any]:
    """By field, for a record of the program's own; `MISSING` where there is none, or it may vary."""
    found = [] if is_own(cls) else fields_of(cls)
    return {name: make() if make in (list, dict, set) else default for name, default, make in found}


def _less_defaults(value: Any, depth: int) -> Any:
    """Without the fields that are at their defaults, so that a class may gain one while a run is open."""
    cls: Any = type(value)
    if cls is tuple or cls is list:
        if not depth or _SCALARS.issuperset(map(type, value)):
            return value
        return [_less_defaults(item, depth - 1) for item in value]
    if cls is dict:
        if not depth or _SCALARS.issuperset(map(type, value.values())):
            return value
        return {key: _less_defaults(item, depth - 1) for key, item in value.items()}
    if cls in _SCALARS or not depth or not (defaults := _defaults(cls)):
        return value
    gained = _gained.get(id(value), ())
    held = {name: getattr(value, name, default) for name, default in defaults.items() if name not in gained}
    return {
        name: _less_defaults(item, depth - 1)
        for name, item in held.items()
        if not (type(item) is type(defaults[name]) and (item == defaults[name]) is True)
    }


def _stand_in(value: Any) -> Any:
    if isinstance(value, partial):
        return name_of(value), *_less_defaults((value.args, value.keywords), _RECORD_DEPTH)
    if is_text_like(value.__class__):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if hasattr(type(value), "model_dump"):
        if not hasattr(value, "__pydantic_fields_set__"):
            return value.model_dump()
        gained = _gained_in(value, _RECORD_DEPTH) if _gained else None
        return value.model_dump(exclude=gained or None, exclude_defaults=True, warnings=False)
    return name_of(value) if callable(value) else type(value).__name__


def _gained_in(value: Any, depth: int) -> dict[Any, Any]:
    """As pydantic's `exclude` takes them."""
    is_record = is_dataclass(type(value)) or hasattr(type(value), "__pydantic_fields_set__")
    held = attributes(value) if is_record else value
    if not (depth and isinstance(held, (dict, list, tuple))):
        return {}
    items = held.items() if isinstance(held, dict) else enumerate(held)
    inner = {key: found for key, item in items if (found := _gained_in(item, depth - 1))}
    return inner | dict.fromkeys(_gained.get(id(value), ()), True)


_SORTING = msgspec.msgpack.Encoder(enc_hook=_stand_in, order="deterministic")


def _outline(value: Any, depth: int) -> Any:
    """For what MessagePack refuses: huge integers, lone surrogates, keys that do not sort, cycles."""
    if value is None or isinstance(value, (str, bytes, float)):
        return value
    if isinstance(value, int):
        return hex(value)
    if depth and isinstance(value, (list, tuple)):
        return [_outline(item, depth - 1) for item in value]
    if depth and isinstance(value, (dict, set, frozenset)):
        return sorted(repr(_outline(item, depth - 1)) for item in getattr(value, "items", value.__iter__)())
    return type(value).__name__


def _arguments(op: Any) -> Any:
    return (op.function, op.args) if isinstance(op.function, partial) else op.args or None


def _step(op: Any) -> tuple[str, Any, bool]:
    if type(function := op.function) is FunctionType:
        return op.name or function.__name__, op.identity or op.args or None, op.idempotent
    return op.name or name_of(function), op.identity or _arguments(op), op.idempotent


def _ask(op: Any) -> tuple[str, Any, bool]:
    """Of a transcript, only the start and what follows the last reply: all of it would be quadratic."""
    new = takewhile(lambda message: message.role != "assistant", reversed(op.messages))
    said = [(message.role, message.content) for message in (op.messages[0], *new)]
    shape = op.identity | {"messages": len(op.messages)}
    words = [shape.pop("system", None), shape.pop("tools", None), said]
    return f"Ask {op.name or op.provider.model or op.provider.name}", (shape, words), op.idempotent


def _request(op: Any) -> tuple[str, Any, bool]:
    url = urlsplit(str(op.url))  # Its path, query and user name may each hold a secret.
    identity = op.method, op.url, op.content if isinstance(op.content, bytes) else None
    return f"{op.method} {url.netloc.rpartition('@')[2]}", identity, op.idempotent


def _other(op: Any) -> tuple[str, Any, bool]:
    label = getattr(op, "label", None)
    if isinstance(op, _ON_PATHS):
        label = f"{type(op).__name__} {op.path}"
    elif not isinstance(label, str):
        label = type(op).__name__
    identity = op.identity if hasattr(op, "identity") else attributes(op)
    return label, identity or None, getattr(op, "idempotent", isinstance(op, _HARMLESS))


def attributes(value: Any) -> dict[str, Any]:
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    held = {
        name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)
    }
    return held | getattr(value, "__dict__", {})


def _refuse(op: Any) -> Any:
    raise Unrecordable(
        f"{type(op).__name__} works on a descriptor or a live process, which a restart cannot bring back; "
        "move the code that opens, uses and closes it into a function, and await durable.step(function)"
    )


# A sleep's length and an approval's deadline are left out: editing one must not strand a run.
_DESCRIBERS: dict[str, Callable[[Any], tuple[str, Any, bool]]] = {
    "step": _step,
    "call": lambda op: (name_of(op.function), _arguments(op), False),
    "run": lambda op: (f"Run {os.path.basename(op.argv[0])}", (op.argv, op.input, op.cwd), False),
    "ask": _ask,
    "tool": lambda op: (f"Tool {op.tool.name}", op.identity, op.idempotent or op.tool.is_recorded),
    "http": _request,
    "child": lambda op: (f"Child {op.run_id}", None, True),
    "approval": lambda op: (f"Approval {op.id or ''}".rstrip(), op.question, True),
    "sleep": lambda op: ("Sleep", None, True),
    "now": lambda op: ("Now", None, True),
    "random": lambda op: ("Random", None, True),
    "op": _other,
    "raw": _refuse,
}
