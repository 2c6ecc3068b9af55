"""Expanding a file before it is checked: `{$param: NAME}`, and `uses`, which names a step fragment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from taktio._project import NESTING, Node, choose_from, quote

from .lookup import YAML, Lookup, Sources, check_chain
from .syntax import PARAMS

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

_FRAGMENT_USES = 512  # in one workflow

_LIST_ITEMS = 1_000  # once parameters are spliced in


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
            if len(items) > _LIST_ITEMS:
                raise node.error(f"the list is over the limit of {_LIST_ITEMS:,} items", "Shorten it.")
        return node.holding(items)
    if not isinstance(node.value, dict):
        return node
    if node["$param"]:
        value = _bound(node, bindings, key)
        sources.charge(len(list(value)), "values", node)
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


def sub_steps(step: Node) -> Iterator[Node]:
    parallel = step["parallel"]
    if isinstance(parallel.value, dict):
        yield from parallel["fixed"]
        yield from parallel["pool"]
    else:
        yield from parallel


def merge(base: Node, over: Node) -> Node:
    """Mappings merge at every depth; anything else in `over` replaces what `base` has."""
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    return over.holding(base.value | {key: merge(base[key], value) for key, value in over.value.items()})


class Fragments:
    """Expands the steps of one workflow. `trusted` says which files may add a call or allow a commit."""

    def __init__(self, lookup: Lookup, trusted: Callable[[Path], bool]) -> None:
        self._lookup = lookup
        self._sources = lookup.sources
        self._trusted = trusted
        self._uses = 0

    def expand(self, step: Node) -> Node:
        if step["uses"] and not step["rules"]:
            raise step.error("a step with `uses` has no `rules`", "Add them here: a fragment holds none.")
        expanded = _share_out_rules(self._expand(step, ()))
        for member in (expanded, *sub_steps(expanded)):
            for key in ("call", "allow_git_commit"):
                grant = member[key]
                if grant and (key == "call" or grant.flag()) and not self._trusted(Path(grant.place.file)):
                    cause = f"a fragment from outside the project cannot give a project's workflow `{key}`"
                    raise grant.error(cause, f"Write `{key}` in the step at {step.place}.")
        return expanded

    def _expand(self, step: Node, chain: tuple[Path, ...]) -> Node:
        if not isinstance(step.value, dict):
            return step  # The check of its shape will say so.
        step = _map_sub_steps(step, lambda sub: self._expand(sub, chain))
        if not (uses := step["uses"]):
            if step["with"]:
                raise step["with"].error("`with` needs `uses`", "For a workflow call, write `args`.")
            return step
        path = self._find(uses, chain)
        fragment = self._expand(self._read(path, step), (*chain, path))
        merged = merge(fragment, _without(step, "uses", "with"))
        return merged.having(name=merged["name"] or uses.holding(uses.text().rpartition("/")[2]))

    def _find(self, uses: Node, chain: tuple[Path, ...]) -> Path:
        lookup = self._lookup.downwards_from(chain[-1]) if chain else self._lookup
        path = lookup.require("steps", uses, YAML, "step fragment")
        check_chain((*chain, path), NESTING, uses.place, "fragments")
        self._uses += 1
        if self._uses > _FRAGMENT_USES:
            raise uses.error(f"fragments are over the limit of {_FRAGMENT_USES} uses", "Use fewer.")
        return path

    def _read(self, path: Path, caller: Node) -> Node:
        fragment = self._sources.document(path)
        if not fragment.mapping():
            raise fragment.error("the fragment is empty", "Write the fields of one step in it.")
        for member in (fragment, *sub_steps(fragment)):
            if member["rules"]:
                raise member["rules"].error(
                    "a fragment cannot hold `rules`", "Move them to the step that uses it."
                )
        params = self._sources.check(fragment["params"], PARAMS)
        bindings = bind(params, caller["with"], owner=f"the fragment {quote(path.stem)}", key="with")
        return substitute(_without(fragment, "params"), bindings, self._sources)


def _without(node: Node, *keys: str) -> Node:
    return node.holding({key: value for key, value in node.mapping().items() if key not in keys})


def _map_sub_steps(step: Node, change: Callable[[Node], Node]) -> Node:
    def changed(steps: Node) -> Node:
        return steps.holding([change(sub) for sub in steps]) if isinstance(steps.value, list) else steps

    if not (parallel := step["parallel"]):
        return step
    if isinstance(parallel.value, dict):
        groups = {key: changed(parallel[key]) for key in ("fixed", "pool") if parallel[key]}
        parallel = parallel.holding(parallel.value | groups)
    return step.having(parallel=changed(parallel))


def _share_out_rules(step: Node) -> Node:
    """Gives each sub-step its part of `rules: {self: [...], parallel: {NAME: [...]}}`."""
    rules = step["rules"]
    if not (step["parallel"] and (rules["self"] or rules["parallel"])):
        return step
    names = [sub["name"].text() for sub in sub_steps(step)]
    for name, value in rules["parallel"].mapping().items():
        if name not in names:
            raise value.error(f"there is no sub-step {quote(name)}", choose_from(name, names))

    def with_rules(sub: Node) -> Node:
        if not (own := rules["parallel"][sub["name"].text()]):
            raise rules.error(
                f"the sub-step {sub['name'].describe()} has no rules", "Add it under `parallel`."
            )
        return sub.having(rules=own)

    return _map_sub_steps(_without(step, "rules"), with_rules).having(rules=rules["self"])
