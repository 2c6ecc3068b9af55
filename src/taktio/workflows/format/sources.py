"""What one load has read and warned of, and how much of its limits it has used."""

from pathlib import Path
from typing import Any

from taktio._project import Node, Problem, convert, read_document, read_text

# The most that a load accepts. docs/workflow-format.md states each.
LOAD_VALUES = 500_000  # in all the files of a load, counted at each use
LOAD_TEXT = 32 << 20  # characters of facets in a load, counted at each use
LOAD_STEPS = 2_000


class Sources:
    """Reads each file once, and charges for each use, since a few files can call and include each other
    into something huge."""

    def __init__(self) -> None:
        self.documents: dict[Path, Node] = {}
        self.warnings: dict[Problem, None] = {}
        self.partials: dict[tuple[Path, str], str] = {}  # expanded, by facet file and directive
        self._texts: dict[Path, str] = {}
        self._values = self._characters = self._steps = 0

    def warn(self, problem: Problem) -> None:
        self.warnings[problem] = None

    def check(self, node: Node, shape: Any) -> Node:
        if node:
            convert(node, shape, warn=self.warn)
        return node

    def document(self, path: Path) -> Node:
        if path not in self.documents:
            self.documents[path] = read_document(path)
        document = self.documents[path]
        self.charge_values(document.weight, document)
        return document

    def text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = read_text(path)
        return self._texts[path]

    def files(self) -> list[Path]:
        return [*self.documents, *self._texts]

    def charge_values(self, count: int, at: Node) -> None:
        self._values += count
        _check(self._values, LOAD_VALUES, "values", at)

    def charge_text(self, text: str, at: Node) -> str:
        self._characters += len(text)
        _check(self._characters, LOAD_TEXT, "characters of facets", at)
        self.charge_values(10, at)
        return text

    def charge_step(self, at: Node) -> None:
        self._steps += 1
        _check(self._steps, LOAD_STEPS, "steps", at)


def _check(used: int, limit: int, unit: str, at: Node) -> None:
    if used > limit:
        cause = (
            f"with all that it calls, uses and includes, the workflow is over the limit of {limit:,} {unit}"
        )
        raise at.error(cause, "Split it into workflows that run separately.")
