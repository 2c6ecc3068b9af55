"""Expanding `uses`: a step starts from a fragment file, and its own fields win."""

from collections.abc import Callable, Iterator
from pathlib import Path

from taktio._project import NESTING, Node, choose_from, quote

from . import limits
from .lookup import YAML, Lookup
from .params import bind, substitute
from .sources import Sources
from .syntax import PARAMS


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

    def __init__(self, lookup: Lookup, sources: Sources, trusted: Callable[[Path], bool]) -> None:
        self._lookup = lookup
        self._sources = sources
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
        name = merged["name"] or uses.holding(uses.text().rpartition("/")[2])
        return merged.holding(merged.mapping() | {"name": name})

    def _find(self, uses: Node, chain: tuple[Path, ...]) -> Path:
        lookup = self._lookup.downwards_from(chain[-1]) if chain else self._lookup
        if (path := lookup.find("steps", uses.text(), YAML)) is None:
            cause = f"the step fragment {uses.describe()} was not found"
            raise uses.error(cause, lookup.advice("steps", uses.text(), YAML))
        if path in chain:
            cycle = " -> ".join(file.stem for file in (*chain, path))
            raise uses.error(f"fragments use each other in a cycle: {cycle}", "Remove one `uses`.")
        self._uses += 1
        if len(chain) >= NESTING or self._uses > limits.FRAGMENT_USES:
            cause = f"fragments are over the limit of {NESTING} deep or {limits.FRAGMENT_USES} uses"
            raise uses.error(cause, "Use fewer.")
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
        PARAMS.check(fragment["params"], "params", self._sources.warn)
        bindings = bind(
            fragment["params"], caller["with"], owner=f"the fragment {quote(path.stem)}", key="with"
        )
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
    return step.holding(step.mapping() | {"parallel": changed(parallel)})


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
        return sub.holding(sub.mapping() | {"rules": own})

    step = _map_sub_steps(step, with_rules)
    return step.holding(step.mapping() | {"rules": rules["self"]})
