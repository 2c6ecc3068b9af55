"""Checking a document against a type. msgspec decides; this gives it typed values, and places its complaints.

A Struct says more about its keys in class variables, all optional:

- `refused`: {key: the fix}, for keys that are errors.
- `shorthand`: a function that gives the mapping for which a lone value stands, or None.

Keys that start with `x-` are the user's. Any other unknown key is an error under `forbid_unknown_fields`.
A `tuple[X, ...]` takes one item without brackets, and a `list[X]` does not.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from .document import FLAGS, INTEGER, Node, WorkflowError, choose_from

T = TypeVar("T")

_COMPLAINT = re.compile(r"(.*?)(?: - at `(?:key` in `)?\$(.*)`)?\Z", re.DOTALL)
_STEP = re.compile(r"\[(\d+|\.\.\.)\]|\.([^.\[]+)")
_WORDS = {
    "str": ("text", "Write one value, in quotes if it starts with { or [ or holds `: `."),
    "int": ("a whole number", "Write digits only."),
    "float": ("a number", "Write digits only."),
    "bool": ("true or false", "Write one of the two."),
    "array": ("a list", "Start each item with `- `."),
    "object": ("a mapping", "Write `key: value` lines."),
}
_LISTS = inspect.ListType, inspect.VarTupleType
_MAPPINGS = inspect.StructType, inspect.DictType
_type_info: Callable[[Any], Any] = cache(inspect.type_info)


def convert(
    node: Node,
    kind: type[T],
    *,
    dec_hook: Callable[[type, Any], Any] | None = None,
    strict: bool = False,
) -> T:
    """`node` as a `kind`. Raises `WorkflowError` with the file, the line, the field and a fix.

    The type, not the spelling, says what a scalar is, and a null is absent. With `strict`, as for JSON,
    values are taken as they are. `dec_hook` is msgspec's, and its `ValueError` says the cause and the fix.
    """
    info = _type_info(kind)
    data = node.data() if strict else _typed(node, info)

    def complaint() -> tuple[T | None, str]:
        try:
            return msgspec.convert(data, kind, dec_hook=dec_hook, strict=strict), ""
        except msgspec.ValidationError as error:
            return None, str(error)

    value, said = complaint()
    if said:
        raise _explain(said, node, info, data, lambda: complaint()[1] == said)
    return value  # type: ignore[return-value]


def _options(info: Any) -> list[Any]:
    if isinstance(info, inspect.Metadata):
        return _options(info.type)
    if isinstance(info, inspect.UnionType):
        return [option for each in info.types for option in _options(each)]
    return [] if isinstance(info, inspect.NoneType) else [info]


def _choose(info: Any, value: Any) -> Any:
    """The member of a union that is meant, going by whether `value` is a mapping, a list or a scalar."""
    options = _options(info)
    for kinds, shape in (_MAPPINGS, dict), (_LISTS, list):
        if isinstance(value, shape):
            return next((option for option in options if isinstance(option, kinds)), options[0])
    return next((option for option in options if not isinstance(option, _MAPPINGS + _LISTS)), options[0])


def _typed(node: Node, info: Any) -> Any:
    value, chosen = node.value, _choose(info, node.value)
    if isinstance(chosen, inspect.AnyType):
        return node.data()
    if isinstance(chosen, inspect.VarTupleType) or (isinstance(chosen, _LISTS) and isinstance(value, list)):
        return [_typed(item, chosen.item_type) for item in node]
    if isinstance(chosen, inspect.DictType) and isinstance(value, dict):
        return {key: _typed(child, chosen.value_type) for key, child in node.mapping().items()}
    if isinstance(chosen, inspect.StructType):
        if not isinstance(value, dict | list) and node and hasattr(chosen.cls, "shorthand"):
            node = Node.of(chosen.cls.shorthand(value) or value, node.place)
        if isinstance(node.value, dict):
            return _fields(node, chosen)
    if isinstance(value, dict | list):
        return [item.value for item in value] if isinstance(value, list) else node.data()
    if isinstance(value, str):
        kinds = set(map(type, _options(info)))
        if inspect.BoolType in kinds and value.strip().lower() in FLAGS:
            return node.flag()
        if inspect.IntType in kinds and INTEGER.fullmatch(value.strip()):
            return node.integer()
    return value


def _fields(node: Node, info: inspect.StructType) -> dict[str, Any]:
    known, found = {field.encode_name: field.type for field in info.fields}, {}
    refused = getattr(info.cls, "refused", {})
    for key, child in node.mapping().items():
        if key in refused:
            raise child.error(f"`{key}` is not supported here", refused[key])
        if key in known:
            found[key] = _typed(child, known[key])
        elif info.forbid_unknown_fields and not key.startswith("x-"):
            found[key] = None
    return found


def _explain(said: str, node: Node, info: Any, data: Any, recurs: Callable[[], bool]) -> WorkflowError:
    """Follow the path in msgspec's complaint through the document, the type and the data together."""
    complaint, steps = _COMPLAINT.findall(said)[0]
    path = ""
    for index, name in _STEP.findall(steps):
        info = _choose(info, data)
        if index.isdigit():
            path, info, data = f"{path}[{index}]", info.item_type, data[int(index)]
            node = [*node][int(index)]
            continue
        key = name or _key_at_fault(data, recurs)
        info = next(f.type for f in info.fields if f.encode_name == name) if name else info.value_type
        path, node, data = f"{path}.{key}", node[key] or node, data[key]
    chosen, cause, fix = _choose(info, data), complaint, ""
    if field := re.fullmatch("Object (missing required|contains unknown) field `(.*)`", complaint, re.DOTALL):
        name, names = field[2], [each.encode_name for each in chosen.fields]
        path = f"{path}.{name}"
        if field[1] == "contains unknown":
            names = [each for each in names if each not in getattr(chosen.cls, "refused", ())]
            node, cause, fix = node[name], "there is no such field", choose_from(name, names)
        else:
            cause, fix = "this field is required", f"Add `{name}: ...`."
    elif complaint.startswith("Invalid enum value"):
        words = [str(word) for option in _options(info) for word in getattr(option, "values", ())]
        cause, fix = f"it cannot be {node.describe()}", choose_from(str(data), words)
    elif expected := re.fullmatch("Expected `(.*?)`(?:, got .*| (.*))", complaint, re.DOTALL):
        kinds = [_WORDS.get(kind, (kind, "")) for kind in expected[1].split(" | ") if kind != "null"]
        wanted = " or ".join(word for word, _ in kinds) + (f" {expected[2]}" if expected[2] else "")
        cause = f"expected {wanted}, found {node.describe()}"
        fix = "Write a value that fits." if expected[2] else kinds[0][1]
    return node.error(f"{path.removeprefix('.')}: {cause}" if path else cause, fix)


def _key_at_fault(mapping: dict[str, Any], recurs: Callable[[], bool]) -> str:
    """msgspec writes `[...]` for a key. It is the last of the fewest entries that still fail so."""
    entries = list(mapping.items())

    def recurs_with(count: int) -> bool:
        mapping.clear()
        mapping.update(entries[:count])
        return recurs()

    count = bisect_left(range(len(entries)), True, key=recurs_with)
    recurs_with(count)
    return entries[count - 1][0]
