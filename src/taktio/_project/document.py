"""Files read into values that remember where they were written, and the problems found in them.

A scalar keeps its text, and whoever reads it says which type is wanted. So `condition: no` is the
label "no", `model: 4.10` keeps its zero, and `edit: no` is false.
"""

import difflib
import json
import os
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import yaml
from msgspec import Struct
from msgspec.structs import replace

FILE_BYTES = 1 << 20
FILE_VALUES = 50_000  # Once aliases are expanded.
NESTING = 64

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")
_SYNTAX_FIX = "Check the indentation, and quote text that holds `: ` or starts with one of {[\"'@*&."
_SLIPS = {
    "```": "Remove the Markdown fence around the YAML.",
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "Replace the no-break space on this line or the one above with a plain space.",
    "\N{IDEOGRAPHIC SPACE}": "Replace the full-width space on this line or the one above with a plain space.",
}
_Parser = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class Place(Struct, frozen=True):
    """A file and a line counted from 1. Line 0 stands for the whole file."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Problem(Struct, frozen=True):
    """An error or a warning. `str()` gives one line that is safe to print to a terminal."""

    place: Place
    cause: str
    fix: str

    def __str__(self) -> str:
        line = ": ".join(filter(None, (str(self.place), self.cause))) + (f". {self.fix}" if self.fix else "")
        return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


class WorkflowError(ValueError):
    """A workflow, or a file or setting that it needs, cannot be used."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


def refusal(place: Place, cause: str, fix: str) -> WorkflowError:
    return WorkflowError(Problem(place, cause, fix))


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.7) -> str:
    """A question naming the nearest of `known`, or nothing when none is near."""
    return _suggestion(word[:200], tuple(known), cutoff)


@lru_cache(64)  # Each step that has a mere label for its persona asks again.
def _suggestion(word: str, known: tuple[str, ...], cutoff: float) -> str:
    by_folded = {name.casefold(): name for name in known}
    folded = unicodedata.normalize("NFKC", word).casefold()
    near = difflib.get_close_matches(folded, by_folded, n=1, cutoff=cutoff)
    return f"Did you mean {quote(by_folded[near[0]])}?" if near else ""


def choose_from(word: str, known: Iterable[str], *, otherwise: str = "Remove it.") -> str:
    """A fix for a name that is not in `known`: the nearest one, else the list."""
    names = list(known)
    if not names:
        return otherwise
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return did_you_mean(word, names) or f"Use one of: {listed}."


class Node(Struct, frozen=True):
    """A scalar, list or mapping. A key whose value is null reads as absent."""

    value: "str | list[Node] | dict[str, Node] | None"
    place: Place
    quoted: bool = False
    weight: int = 1  # values at and below this one, with aliases expanded and long text counted as several
    height: int = 0

    @classmethod
    def of(cls, value: Any, place: Place) -> "Node":
        """Python's values as nodes, all at `place`. What is no mapping or list stays as it is."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Mapping):
            return cls({key: cls.of(each, place) for key, each in value.items()}, place)
        if isinstance(value, list | tuple):
            return cls([cls.of(each, place) for each in value], place)
        return cls(os.fspath(value) if isinstance(value, os.PathLike) else value, place, quoted=True)

    def holding(self, value: "str | list[Node] | dict[str, Node]") -> Self:
        return replace(self, value=value)

    def having(self, **fields: Any) -> Self:
        """This mapping with more fields, which are nodes or Python's values."""
        return self.holding(self.mapping() | Node.of(fields, self.place).mapping())

    def error(self, cause: str, fix: str) -> WorkflowError:
        return refusal(self.place, cause, fix)

    def warning(self, cause: str, fix: str) -> Problem:
        return Problem(self.place, cause, fix)

    def describe(self) -> str:
        if isinstance(self.value, str):
            return quote(self.value)
        words = {type(None): "nothing", list: "a list", dict: "a mapping"}
        return words.get(type(self.value)) or f"{self.value!r:.80}"

    def mapping(self) -> "dict[str, Node]":
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"expected a mapping, found {self.describe()}", "Write `key: value` lines.")
        return {key: node for key, node in self.value.items() if node.value is not None}

    def __getitem__(self, key: str) -> "Node":
        """The value of `key`, or a null at this place, so that lookups can be chained."""
        if isinstance(self.value, dict) and key in self.value:
            return self.value[key]
        return Node(None, self.place)

    def __bool__(self) -> bool:
        return self.value is not None

    def __iter__(self) -> "Iterator[Node]":
        """The items of a list. Null has none, and any other value is its own only item."""
        return iter(self.value if isinstance(self.value, list) else [self] if self else [])

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"expected text, found {self.describe()}", "Write one value, in quotes.")
        return self.value

    def among(self, known: Collection[str], where: str) -> str:
        """This text, which must be one of the names that `where` declares."""
        if self.text() not in known:
            fix = choose_from(self.text(), known, otherwise="Declare it there.")
            raise self.error(f"{self.describe()} is not in {where}", fix)
        return self.text()

    def optional_text(self) -> str | None:
        return self.text() if self else None

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self)

    def flag(self, default: bool = False) -> bool:
        if not self:
            return default
        if not isinstance(self.value, str) or self.value.strip().lower() not in FLAGS:
            raise self.error(f"expected true or false, found {self.describe()}", "Write one of the two.")
        return FLAGS[self.value.strip().lower()]

    def integer(self, default: int = 0) -> int:
        """For a value whose shape has been checked."""
        return int(self.text()) if self else default

    def data(self) -> Any:
        """Plain Python values, typed as YAML 1.2 types them: `yes` and dates stay text."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        if self.value is None or self.quoted:
            return self.value
        if self.value.lower() in ("true", "false"):
            return self.flag()
        if INTEGER.fullmatch(self.value):
            return int(self.value)
        return float(self.value) if _FLOAT.fullmatch(self.value) else self.value


def read_bytes(path: Path) -> bytes:
    place = Place(str(path))
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise refusal(place, "this is not a regular file", "Name a file.")
        with path.open("rb") as file:
            content = file.read(FILE_BYTES + 1)
    except OSError as error:
        fix = "Check the path and its mode."
        if isinstance(error, FileNotFoundError):
            with suppress(OSError):
                fix = did_you_mean(path.name, set(os.listdir(path.parent)) - {path.name}, cutoff=0.8) or fix
        raise refusal(place, f"cannot read it ({error.strerror})", fix) from error
    if len(content) > FILE_BYTES:
        raise refusal(place, "the file is over the limit of 1 MiB", "Split it into smaller files.")
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        place = Place(str(path), error.object.count(b"\n", 0, error.start) + 1)
        raise refusal(place, "the file is not UTF-8", "Save it as UTF-8.") from None


def read_document(path: Path) -> Node:
    return parse_document(read_bytes(path), str(path))


def read_json(path: Path) -> Any:
    """A JSON file as plain data. As in JSON Schema, 3.0 is 3."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the field {quote(name)} is given {count} times")
        return dict(pairs)

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_float=number)
    except json.JSONDecodeError as error:
        raise refusal(Place(str(path), error.lineno), f"invalid JSON: {error.msg}", "Correct it.") from None
    except RecursionError:
        raise _too_deep(Place(str(path))) from None
    except ValueError as error:
        raise refusal(Place(str(path)), str(error), "Correct it.") from None


def parse_document(content: bytes, file: str) -> Node:
    # The parser's own messages quote the line, which may hold a key: they are not chained.
    try:
        return _Composer(yaml.parse(content, _Parser), file).document()
    except yaml.MarkedYAMLError as error:
        mark, opened = error.problem_mark, error.context_mark
        place = Place(file, mark.line + 1 if mark else 0)
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet its own limit first
            raise _too_deep(place) from None
        cause = f"invalid YAML: {error.problem}"
        if mark and opened and opened.line != mark.line:
            cause += f" ({error.context} that starts on line {opened.line + 1})"
        lines = content.splitlines()[max(place.line - 2, 0) : place.line]
        fixes = (fix for sign, fix in _SLIPS.items() if any(sign.encode() in line for line in lines))
        raise refusal(place, cause, next(fixes, _SYNTAX_FIX)) from None
    except yaml.reader.ReaderError as error:
        place = Place(file, content.count(b"\n", 0, error.position) + 1)
        raise refusal(place, f"unreadable text: {error.reason}", "Save the file as plain UTF-8.") from None


class _Composer:
    """Builds nodes from parser events. An alias shares its node, so a bomb is weighed, never built."""

    def __init__(self, events: Iterator[Any], file: str) -> None:
        self._events = events
        self._file = file
        self._anchors: dict[str, Node] = {}
        self._weight = 0

    def document(self) -> Node:
        root = Node(None, Place(self._file, 1))
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 0)):
                if root:
                    raise node.error("a second YAML document starts here", "Keep one document a file.")
                root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        place = Place(self._file, event.start_mark.line + 1)
        self._admit(place, depth, 0)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"the alias *{event.anchor} has no finished anchor above it"
                raise refusal(place, cause, f"Define &{event.anchor} earlier, or quote the text.")
            node = self._anchors[event.anchor]
            self._admit(place, depth + node.height, node.weight)
            return node
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise refusal(
                place, f"the tag {quote(event.tag)} is not supported", "Quote text starting with !."
            )
        if isinstance(event, yaml.ScalarEvent):
            quoted = bool(event.style) or (event.tag or "").endswith(":str")
            value = None if event.value in _NULLS and not quoted else event.value
            node = Node(value, place, quoted, 1 + len(event.value) // 64)
            self._admit(place, depth, node.weight)
        else:
            node = self._collection(isinstance(event, yaml.MappingStartEvent), place, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, is_mapping: bool, place: Place, depth: int) -> Node:
        before = self._weight
        self._admit(place, depth, 1)
        items = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            items.append(self._node(event, depth + 1))
        height = 1 + max((item.height for item in items), default=0)
        return Node(_pair_up(items) if is_mapping else items, place, False, self._weight - before, height)

    def _admit(self, place: Place, depth: int, weight: int) -> None:
        self._weight += weight
        if depth > NESTING:
            raise _too_deep(place)
        if self._weight > FILE_VALUES:
            cause = f"with aliases expanded, the file is over the limit of {FILE_VALUES:,} values"
            raise refusal(place, cause, "Use fewer aliases, or split the file.")


def _too_deep(place: Place) -> WorkflowError:
    return refusal(place, f"values are nested over the limit of {NESTING} deep", "Flatten them.")


def _pair_up(items: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error(f"a key must be text, found {key.describe()}", "Quote text that starts with {.")
        if key.value == "<<" and not key.quoted:
            for source in value:
                merged = source.mapping() | merged
        elif key.value in own:
            cause = f"the key {quote(key.value)} is also on line {own[key.value].place.line}"
            raise key.error(cause, "Keep one, or add the `- ` that starts a new item.")
        else:
            # A block starts on the line below its key, and people look for the key.
            own[key.value] = value if value.place == key.place else replace(value, place=key.place)
    return merged | own
