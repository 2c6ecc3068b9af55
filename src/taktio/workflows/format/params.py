"""Binding the parameters of a workflow or a fragment, and putting them where `{$param: NAME}` stands."""

from dataclasses import dataclass

from taktio._project import Node, choose_from, quote

from . import limits
from .sources import Sources

# What a parameter must be declared as, to stand under each key.
_KIND_UNDER = {
    "persona": "persona",
    "policy": "policy",
    "knowledge": "knowledge",
    "instruction": "instruction",
    "format": "report_format",
    "call": "workflow_ref",
    "pool": "facet_pool_ref",
    "companion": "companion_ref[]",
}


@dataclass(frozen=True)
class Binding:
    kind: str  # the facet kind, or else the type
    value: Node


def bind(params: Node, given: Node, *, owner: str, key: str) -> dict[str, Binding]:
    """`given` is the caller's `args` or `with`, which `key` names for messages."""
    declared = params.mapping()
    for name, value in given.mapping().items():
        if name not in declared:
            raise value.error(f"{owner} has no parameter {quote(name)}", choose_from(name, declared))
    bindings = {}
    for name, param in declared.items():
        type_name, value = param["type"].text(), given[name] or param["default"]
        if type_name.startswith("facet_ref") != bool(param["facet_kind"]):
            cause = f"the parameter {quote(name)} needs `facet_kind` exactly if its type is a facet_ref"
            raise param.error(cause, "Add or remove `facet_kind`.")
        if not value:
            cause = f"{owner} needs a value for its parameter {quote(name)}"
            raise given.error(cause, f"Pass it in the calling step's `{key}`.")
        if type_name == "facet_ref[]":
            value = value.holding([item.holding(item.text()) for item in value])
        elif type_name != "companion_ref[]" and not isinstance(value.value, str):
            cause = f"the parameter {quote(name)} is one {type_name}, found {value.describe()}"
            raise value.error(cause, "Pass a single name.")
        bindings[name] = Binding(param["facet_kind"].optional_text() or type_name, value)
    return bindings


def substitute(node: Node, bindings: dict[str, Binding], sources: Sources, key: str = "") -> Node:
    """A list that stands as an item is spliced in. Values keep the place where they were written."""
    if isinstance(node.value, list):
        items: list[Node] = []
        for item in node:
            value = substitute(item, bindings, sources, key)
            items.extend(value if item["$param"] else [value])
            if len(items) > limits.LIST_ITEMS:
                raise node.error(f"the list is over the limit of {limits.LIST_ITEMS:,} items", "Shorten it.")
        return node.holding(items)
    if not isinstance(node.value, dict):
        return node
    if node["$param"]:
        value = _bound(node, bindings, key)
        sources.charge_values(len(list(value)), node)
        return value
    forwards = key in ("args", "with")  # The keys of these are the callee's names, not a step's fields.
    fields = node.value.items()
    return node.holding({k: substitute(v, bindings, sources, "" if forwards else k) for k, v in fields})


def _bound(use: Node, bindings: dict[str, Binding], key: str) -> Node:
    name = use["$param"].text()
    if name not in bindings:
        fix = choose_from(name, bindings, otherwise="Declare it under `params`.")
        raise use.error(f"this file declares no parameter {quote(name)}", fix)
    binding = bindings[name]
    if binding.kind != _KIND_UNDER.get(key, binding.kind):
        cause = f"`{key}` takes a {_KIND_UNDER[key]} parameter, and {quote(name)} is a {binding.kind}"
        raise use.error(cause, "Use another parameter, or change its declaration.")
    return binding.value
