"""A small vocabulary for saying what a file may hold.

One description both checks a document and gives its JSON Schema, so the two cannot drift apart.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from taktio._project import Node, Problem, choose_from, did_you_mean, quote

Warn = Callable[[Problem], None]


class Shape(Protocol):
    def check(self, node: Node, key: str, warn: Warn) -> None: ...
    def schema(self) -> dict[str, Any]: ...


def _mismatch(node: Node, key: str, expected: str, fix: str) -> Exception:
    return node.error(f"`{key}` must be {expected}, found {node.describe()}", fix)


class Anything:
    def check(self, node: Node, key: str, warn: Warn) -> None:
        pass

    def schema(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Text:
    may_be_blank: bool = False

    def check(self, node: Node, key: str, warn: Warn) -> None:
        if not isinstance(node.value, str):
            fix = "Write one value, in quotes if it starts with { or [ or holds `: `."
            raise _mismatch(node, key, "text", fix)
        if not self.may_be_blank and not node.value.strip():
            raise node.error(f"`{key}` is empty", "Give it a value.")

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "number", "boolean"]} | ({} if self.may_be_blank else {"minLength": 1})


class Flag:
    def check(self, node: Node, key: str, warn: Warn) -> None:
        node.flag()

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


@dataclass(frozen=True)
class Count:
    least: int = 1
    most: int = 2**53
    or_word: str | None = None

    def check(self, node: Node, key: str, warn: Warn) -> None:
        if (node and node.value == self.or_word) or self.least <= node.integer() <= self.most:
            return
        span = f"at least {self.least}" if node.integer() < self.least else f"at most {self.most}"
        raise _mismatch(node, key, span, "Write a number in that range.")

    def schema(self) -> dict[str, Any]:
        number = {"type": "integer", "minimum": self.least, "maximum": self.most}
        return {"anyOf": [number, {"const": self.or_word}]} if self.or_word else number


class Choice:
    def __init__(self, *words: str) -> None:
        self.words = words

    def check(self, node: Node, key: str, warn: Warn) -> None:
        if node.value not in self.words:
            word = node.value if isinstance(node.value, str) else ""
            raise node.error(f"`{key}` cannot be {node.describe()}", choose_from(word, self.words))

    def schema(self) -> dict[str, Any]:
        return {"enum": list(self.words)}


@dataclass(frozen=True)
class ListOf:
    item: Shape
    least: int = 0

    def check(self, node: Node, key: str, warn: Warn) -> None:
        if not isinstance(node.value, list):
            raise _mismatch(node, key, "a list", "Start each item with `- `.")
        if len(node.value) < self.least:
            raise node.error(f"`{key}` has {len(node.value)} items", f"List at least {self.least}.")
        for item in node:
            self.item.check(item, key, warn)

    def schema(self) -> dict[str, Any]:
        return {"type": "array", "items": self.item.schema(), "minItems": self.least}


@dataclass(frozen=True)
class MapOf:
    value: Shape

    def check(self, node: Node, key: str, warn: Warn) -> None:
        for name, value in node.mapping().items():
            self.value.check(value, name, warn)

    def schema(self) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": self.value.schema()}


@dataclass(frozen=True)
class Either:
    """Alternatives told apart by whether the value is a scalar, a list or a mapping."""

    scalar: Shape | None = None
    items: Shape | None = None
    mapping: Shape | None = None

    def _alternatives(self) -> list[Shape]:
        return [shape for shape in (self.scalar, self.items, self.mapping) if shape]

    def check(self, node: Node, key: str, warn: Warn) -> None:
        by_type: dict[type, Shape | None] = {str: self.scalar, list: self.items, dict: self.mapping}
        (by_type.get(type(node.value)) or self._alternatives()[0]).check(node, key, warn)

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [shape.schema() for shape in self._alternatives()]}


@dataclass(frozen=True)
class Written:
    """A value that `uses` or `$param` rewrites: checked as `shape`, though a file may hold `before`."""

    shape: Shape
    before: Shape

    def check(self, node: Node, key: str, warn: Warn) -> None:
        self.shape.check(node, key, warn)

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [self.shape.schema(), self.before.schema()]}


@dataclass(frozen=True)
class Defined:
    """A shape that the schema holds once, under `definitions`."""

    name: str
    shape: Shape

    def check(self, node: Node, key: str, warn: Warn) -> None:
        self.shape.check(node, key, warn)

    def schema(self) -> dict[str, Any]:
        return {"$ref": f"#/definitions/{self.name}"}


@dataclass(frozen=True)
class Record:
    """A mapping with known keys. Any other key is a warning, unless it starts with `x-`."""

    fields: Mapping[str, Shape]
    required: tuple[str, ...] = ()
    refused: Mapping[str, str] = field(default_factory=dict)  # key: the fix
    ignored: Mapping[str, str] = field(default_factory=dict)  # key: what happens instead
    help: Mapping[str, str] = field(default_factory=dict)  # key: what an editor shows
    supplied_by: str | None = None  # a key that brings the required ones from another file
    typos_only: bool = False  # for files shared with takt, which has settings of its own

    def check(self, node: Node, key: str, warn: Warn) -> None:
        if not isinstance(node.value, dict):
            raise _mismatch(node, key, "a mapping", f"Write keys such as `{next(iter(self.fields))}: ...`.")
        present = node.mapping()
        for name, value in present.items():
            if name in self.refused:
                raise value.error(f"`{name}` is not supported here", self.refused[name])
            if name in self.fields:
                self.fields[name].check(value, name, warn)
            elif name in self.ignored:
                if value.value != []:
                    warn(value.warning(f"`{name}` has no effect in taktio", self.ignored[name]))
            elif not name.startswith("x-"):
                self._unknown(name, value, warn)
        for name in self.required:
            if name not in present:
                typo = did_you_mean(name, present.keys() - self.fields.keys())
                hint = typo.replace("Did you mean", " Is it misspelt as")
                raise node.error(
                    f"`{name}` is missing from this entry of `{key}`", f"Add `{name}: ...`.{hint}"
                )

    def _unknown(self, name: str, value: Node, warn: Warn) -> None:
        guess = did_you_mean(name, self.fields, cutoff=0.88 if self.typos_only else 0.7)
        if guess or not self.typos_only:
            warn(value.warning(f"the unknown key {quote(name)} is ignored", guess or "Remove it."))

    def schema(self) -> dict[str, Any]:
        properties = {name: shape.schema() for name, shape in self.fields.items()}
        for name in self.help.keys() & properties.keys():
            properties[name] = {"description": self.help[name]} | properties[name]
        properties |= {name: {"description": f"No effect. {note}"} for name, note in self.ignored.items()}
        required: dict[str, Any] = {"required": list(self.required)}
        if self.supplied_by:
            required = {"anyOf": [required, {"required": [self.supplied_by]}]}
        return {
            "type": "object",
            "properties": properties,
            **required,
            "patternProperties": {"^x-": {}},
            "additionalProperties": False,
        }


ANYTHING = Anything()
TEXT = Text()
PROSE = Text(may_be_blank=True)
FLAG = Flag()
NAMES = Either(TEXT, ListOf(TEXT))
