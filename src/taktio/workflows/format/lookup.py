"""From names to files: workflows and facets in layers of folders, read within the limits of a load."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from taktio._project import (
    Node,
    Place,
    Problem,
    convert,
    did_you_mean,
    quote,
    read_document,
    read_text,
    refusal,
)

BUNDLED = Path(__file__).resolve().parent.parent / "bundled"
YAML = (".yaml", ".yml")
MARKDOWN = (".md",)

# The most that a load accepts, counted at each use. The format's reference states each.
LIMITS = {"values": 500_000, "characters of facets": 32 << 20, "steps": 2_000}

_PACKAGE_NAME = re.compile(r"(@\w[\w.-]*/\w[\w.-]*)/(.+)")
_NAME = re.compile(r"[^/\\.\x00-\x1f][^/\\\x00-\x1f]{0,200}")


def is_path(ref: str, suffixes: tuple[str, ...]) -> bool:
    return ref.startswith(("/", "~", "./", "../")) or ref.endswith(suffixes)


def absolute(ref: str, folder: Path) -> Path:
    """Links are kept, so a linked file belongs to the layer that holds the link."""
    ref = ref.replace("\0", "\\0")
    return Path(os.path.normpath(folder / os.path.expanduser(ref)))


def first_file(paths: Iterable[Path]) -> Path | None:
    # Unlike Path.is_file, this is false for text that is too long to be a path.
    return next((path for path in paths if os.path.isfile(path)), None)


def installed_takt(project: Path, path: str) -> Path | None:
    """The `builtins` folder of the takt in the project's node_modules, or else of the one on `path`."""
    packages = [folder / "node_modules/takt" for folder in (project, *project.parents)]
    if program := shutil.which("takt", path=path):
        beside = Path(program).parent  # npm and yarn link to the package; pnpm and Volta put a shim here.
        packages += Path(program).resolve().parents[:4]
        packages += sorted(beside.glob("global/*/node_modules/takt"), reverse=True)
        packages += (
            beside.parent / each / "lib/node_modules/takt" for each in (".", "tools/image/packages/takt")
        )
    return next((each / "builtins" for each in packages if os.path.isdir(each / "builtins/en/facets")), None)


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
            convert(node, shape)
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


@dataclass(frozen=True)
class Lookup:
    """Layers in the order of search, and the folder where `@owner/repo` packages are installed."""

    layers: tuple[Path, ...]
    packages: Path
    has_takt: bool = False
    sources: Sources = field(default_factory=Sources)  # Shared with every lookup that is made from this one.

    def find(
        self, folder: str, name: str, suffixes: tuple[str, ...], *, skip: Path | None = None
    ) -> Path | None:
        layers = self.layers
        if package := _PACKAGE_NAME.fullmatch(name):
            layers, name = (self.packages / package[1],), package[2]
        if not all(_NAME.fullmatch(part) for part in name.split("/")):
            return None
        if (key := (layers, folder, name, skip)) not in self.sources.found:
            paths = (layer / folder / (name + suffix) for layer in layers for suffix in suffixes)
            self.sources.found[key] = first_file(path for path in paths if path != skip)
        return self.sources.found[key]

    def require(self, folder: str, name: Node, suffixes: tuple[str, ...], what: str) -> Path:
        if (path := self.find(folder, name.text(), suffixes)) is None:
            fix = self.advice(folder, name.text(), suffixes)
            raise name.error(f"the {what} {name.describe()} was not found", fix)
        return path

    def files(self, folder: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
        """What each name in `folder` resolves to."""
        if (key := (self.layers, folder)) not in self.sources.listed:
            paths = [p for top in self.layers for end in suffixes for p in (top / folder).glob(f"*{end}")]
            self.sources.listed[key] = {path.stem: path for path in reversed(paths)}
        return self.sources.listed[key]

    def advice(self, folder: str, name: str, suffixes: tuple[str, ...]) -> str:
        """What to do about a name that `find` did not find."""
        if package := _PACKAGE_NAME.fullmatch(name):
            return f"Install a package that has it in {self.packages / package[1]}."
        fixes = [
            did_you_mean(name, self.files(folder, suffixes))
            or f"Create .takt/{folder}/{name[:80]}{suffixes[0]}."
        ]
        if not self.has_takt:
            fixes.append("If it is one of takt's own, run `npm install -g takt`, and taktio will find it.")
        return " ".join(fixes)

    def layer_of(self, file: Path) -> Path | None:
        holders = [layer for layer in self.layers if file.is_relative_to(layer)]
        return max(holders, key=lambda layer: len(layer.parts), default=None)

    def for_workflow(self, file: Path) -> Self:
        """A package's workflow looks there first; a lookup folder's puts the bundled set last."""
        if file.is_relative_to(self.packages) and len(parts := file.relative_to(self.packages).parts) > 2:
            return replace(self, layers=(self.packages.joinpath(*parts[:2]), *self.layers))
        if (layer := self.layer_of(file)) and self.layers.index(layer) > self.layers.index(BUNDLED):
            return replace(self, layers=(*(other for other in self.layers if other != BUNDLED), BUNDLED))
        return self

    def downwards_from(self, file: Path) -> Self:
        lookup = self.for_workflow(file)
        layer = lookup.layer_of(file)
        return replace(lookup, layers=lookup.layers[lookup.layers.index(layer) :]) if layer else lookup


_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\]|^~|^[A-Za-z]:")


def check_report_name(name: str, place: Place) -> str:
    """The name without `./` or doubled slashes."""
    parts = [part for part in name.strip().split("/") if part not in ("", ".")]
    if not parts or ".." in parts or name.strip()[0] == "/" or _UNSAFE.search("/".join(parts)):
        cause = f"the report name {quote(name)} does not stay inside the report folder"
        raise refusal(place, cause, "Use a plain relative name, such as review.md.")
    if parts[0].casefold() == "subworkflows":
        raise refusal(
            place, "subworkflows/ is kept for the reports of called workflows", "Rename the report."
        )
    if any(len(part.encode()) > 255 for part in parts):
        raise refusal(place, f"the report name {quote(name)} is over 255 bytes", "Shorten it.")
    return "/".join(parts)


def report_path(folder: Path, name: str) -> Path:
    """Where the report `name` lies. Refuses a link that an agent has left to lead out of `folder`."""
    path = folder / check_report_name(name, Place(str(folder)))
    if not path.resolve().is_relative_to(folder.resolve()):
        raise refusal(Place(str(path)), "this is a link that leaves the report folder", "Remove the link.")
    return path
