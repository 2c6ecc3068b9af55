"""Structured output: a type or a JSON Schema, as a model is shown it and as its answer is checked."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

__all__ = ["Mismatch", "check_schema", "closed", "conform", "in_words", "json_schema", "parse"]

_FENCED = re.compile(r"^```(?:json)?[ \t\r]*\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_REMOTE = re.compile(rb'"\$ref":"([^#"][^"]*)"')


class Mismatch(Exception):
    """An answer does not fit its schema. The message tells the model why."""


def json_schema(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a type, with its root spelled out, as providers require."""
    return dict(schema) if isinstance(schema, Mapping) else _of_type(schema)


def needs_pydantic(kind: Any, seen: set[int] | None = None) -> bool:
    """Whether a type holds, at any depth, a model or a bound that msgspec would refuse or ignore."""
    if "pydantic" not in sys.modules and "annotated_types" not in sys.modules:
        return False
    if id(kind) in (seen := set() if seen is None else seen):
        return False
    if isinstance(kind, type):
        seen.add(id(kind))
    package = (kind if isinstance(kind, type) else type(kind)).__module__.partition(".")[0]
    if package in ("pydantic", "pydantic_core", "annotated_types") or hasattr(kind, "__pydantic_validator__"):
        return True
    inner = [*get_args(kind), *filter(None, [get_origin(kind), getattr(kind, "__value__", None)])]
    if isinstance(kind, type) and getattr(kind, "__annotations__", None):
        inner += get_type_hints(kind, include_extras=True).values()
        inner += [field.default for field in getattr(kind, "__dataclass_fields__", {}).values()]
    return any(needs_pydantic(each, seen) for each in inner)


def has_meta(kind: Any) -> bool:
    """Whether an annotation has a `msgspec.Meta`, which pydantic would ignore."""
    return isinstance(kind, msgspec.Meta) or any(map(has_meta, get_args(kind)))


@lru_cache(maxsize=512)
def reading(kind: Any, strict: bool) -> tuple[dict[str, Any], Callable[[str | bytes], Any]]:
    """A type's schema, and a function from JSON to it that raises `ValueError` or `msgspec.DecodeError`."""
    if not needs_pydantic(kind):
        return msgspec.json.schema(kind), msgspec.json.Decoder(kind, strict=strict).decode
    from pydantic import TypeAdapter, ValidationError

    if has_meta(kind):
        raise TypeError(f"{kind} mixes msgspec.Meta with pydantic, which ignores it; use pydantic.Field")
    adapter = TypeAdapter(kind)

    def decode(text: str | bytes) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            faults = [(each["msg"], ".".join(map(str, ("$", *each["loc"])))) for each in error.errors()[:10]]
            raise ValueError("; ".join(f"{fault} - at `{place}`" for fault, place in faults)) from None

    return adapter.json_schema(), decode


def to_json(value: Any) -> bytes:
    """Any value as JSON. What has no such form is given as its text."""
    return msgspec.json.encode(value, enc_hook=_plain)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else str(value)


@lru_cache(maxsize=512)
def _of_type(kind: Any) -> dict[str, Any]:
    schema = reading(kind, True)[0]
    if "$ref" not in schema:
        return schema
    reference, definitions = schema["$ref"], dict(schema["$defs"])
    name = reference.rpartition("/")[2]
    root = dict(definitions[name])
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):  # It is not recursive.
        del definitions[name]
    return {**root, "$defs": definitions} if definitions else root


def check_schema(schema: Any) -> None:
    """Refuse a schema that cannot be used, before a call is paid for."""
    if isinstance(schema, Mapping):
        _validator(msgspec.json.encode(dict(schema)))
    else:
        json_schema(schema)


@lru_cache(maxsize=512)
def _validator(encoded: bytes) -> Any:
    import jsonschema
    import referencing

    schema = msgspec.json.decode(encoded)
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"schema is not a valid JSON Schema: {error.message} at {error.json_path}") from None
    if found := _REMOTE.search(encoded):
        raise ValueError(f"schema refers to {found[1].decode()}, which is never fetched; put it in $defs")
    return kind(schema, registry=referencing.Registry())  # Empty, so that no `$ref` is ever fetched.


def parse(text: str) -> Any:
    """The JSON value in a reply: all of it, or else its last fenced block."""
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            if not (blocks := _FENCED.findall(text)):
                raise
            return msgspec.json.decode(blocks[-1])
    except (msgspec.DecodeError, RecursionError) as error:
        raise Mismatch(str(error)) from None


def conform(value: Any, schema: Any) -> Any:
    """`value` as the schema's type, or as it is for a JSON Schema."""
    encoded = to_json(value)
    if not isinstance(schema, Mapping):
        try:
            return reading(schema, True)[1](encoded)
        except (msgspec.ValidationError, ValueError) as error:
            raise Mismatch(str(error)) from None
    value = msgspec.json.decode(encoded)
    for problem in _validator(msgspec.json.encode(dict(schema))).iter_errors(value):
        raise Mismatch(f"{problem.message[:500]} - at `{problem.json_path}`")
    return value


def in_words(schema: Any) -> str:
    """The request for structured output, for a model that has no other way to be told."""
    encoded = msgspec.json.encode(json_schema(schema)).decode()
    return f"Give your final answer as one JSON value, and nothing else, that fits this schema:\n{encoded}"


def closed(schema: Any, *, all_required: bool) -> dict[str, Any] | None:
    """The schema in the subset that strict decoders take, or None if it has no such form.

    Objects are closed, references written out and constraints dropped: `conform` still enforces those.
    """
    root = json_schema(schema)
    definitions = root.get("$defs") or root.get("definitions") or {}

    def narrow(node: Any, inside: tuple[str, ...]) -> dict[str, Any]:
        if not isinstance(node, Mapping) or node.keys() & {"allOf", "prefixItems", "patternProperties"}:
            raise Mismatch
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            if name in inside or name not in definitions:
                raise Mismatch
            return narrow(definitions[name], (*inside, name))
        kept = {key: node[key] for key in ("type", "enum", "const", "description") if key in node}
        kinds = kept.get("type", ())
        if choices := node.get("anyOf") or node.get("oneOf"):
            kept["anyOf"] = [narrow(choice, inside) for choice in choices]
        elif not kinds:
            values = node.get("enum") or [node.get("const")]
            if not all(isinstance(value, str) for value in values):
                raise Mismatch
            kept["type"] = "string"
        if "array" in kinds:
            kept["items"] = narrow(node.get("items"), inside)
        if "object" in kinds:
            if "properties" not in node or node.get("additionalProperties"):
                raise Mismatch
            kept["properties"] = {name: narrow(each, inside) for name, each in node["properties"].items()}
            kept["required"] = list(node["properties"] if all_required else node.get("required", ()))
            kept["additionalProperties"] = False
        return kept

    try:
        return narrow(root, ()) if root.get("type") == "object" else None
    except Mismatch:
        return None
