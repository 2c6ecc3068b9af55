"""What one load has read and warned of, and how much of its limits it has used."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taktio._project import Node, Place, Problem, convert, read_document, read_text, refusal

# The most that a load accepts, counted at each use. The format's reference states each.
LIMITS = {"values": 500_000, "characters of facets": 32 << 20, "steps": 2_000}


class Sources:
    """Reads each file once, and charges for each use, since a few files can call and include each other
    into something huge."""

    def __init__(self) -> None:
        self.documents: dict[Path, Node] = {}
        self.warnings: dict[Problem, None] = {}
        self.partials: dict[tuple[Path, str], str] = {}  # expanded, by facet file and directive
        self.found: dict[object, Path | None] = {}  # what `Lookup` has searched for, as is the next
        self.listed: dict[object, dict[str, Path]] = {}
        self._texts: dict[Path, str] = {}
        self._used = dict.fromkeys(LIMITS, 0)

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
        self.charge(document.weight, "values", document)
        return document

    def text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = read_text(path)
        return self._texts[path]

    def files(self) -> list[Path]:
        return [*self.documents, *self._texts]

    def charge(self, count: int, unit: str, at: Node) -> None:
        self._used[unit] += count
        if self._used[unit] > (limit := LIMITS[unit]):
            cause = f"with all that it calls and includes, the workflow is over the limit of {limit:,} {unit}"
            raise at.error(cause, "Split it into workflows that run separately.")

    def charge_text(self, text: str, at: Node) -> str:
        self.charge(len(text), "characters of facets", at)
        self.charge(10, "values", at)
        return text


def check_chain(chain: Sequence[Path | str], limit: int, place: Place, what: str) -> None:
    """Refuse to follow the last link of `chain` if it closes a cycle, or is one too many."""
    if chain[-1] in chain[:-1]:
        cycle = " -> ".join(Path(link).stem for link in chain)
        raise refusal(place, f"{what} lead to each other in a cycle: {cycle}", "Remove one link.")
    if len(chain) > limit:
        raise refusal(place, f"{what} are nested over the limit of {limit} deep", "Flatten them.")
