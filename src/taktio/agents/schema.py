"""Structured output: a type or a JSON Schema, as a model is shown it and as its answer is checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

_FENCED = re.compile(r"^```(?:json)?[ \t\r]*\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_REMOTE = re.compile(rb'"\$ref":"([^#"][^"]*)"')


class Mismatch(Exception):
    """An answer does not fit its schema. The message tells the model why."""


def json_schema(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a type, with its root spelled out, as providers require."""
    return dict(schema) if isinstance(schema, Mapping) else _of_type(schema)


@lru_cache(maxsize=512)
def _of_type(kind: Any) -> dict[str, Any]:
    schema = msgspec.json.schema(kind)
    if "$ref" not in schema:
        return schema
    reference, definitions = schema["$ref"], schema["$defs"]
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
    encoded = msgspec.json.encode(value)
    if not isinstance(schema, Mapping):
        try:
            return msgspec.json.decode(encoded, type=schema)
        except msgspec.ValidationError as error:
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
