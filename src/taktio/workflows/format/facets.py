"""Turning a reference to a persona, policy, knowledge, instruction or report format into its text."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath

from taktio._project import NESTING, Node, Place, choose_from, did_you_mean, quote, refusal

from .lookup import MARKDOWN, Lookup, absolute, check_chain, check_report_name, first_file, is_path
from .model import Facet, Persona
from .prompts import SEPARATOR, placed_reports

# By `facet_kind`: the folder under facets/, and the workflow's map of aliases.
KINDS = {
    "persona": ("personas", "personas"),
    "policy": ("policies", "policies"),
    "knowledge": ("knowledge", "knowledge"),
    "instruction": ("instructions", "instructions"),
    "report_format": ("output-contracts", "report_formats"),
}
_PARTIAL_FOLDERS = ("policies", "knowledge", "instructions", "output-contracts")
_EXTENDS = re.compile(r"^[ \t]*\{extends:([^{}\n]+)\}[ \t]*$", re.MULTILINE)
_INCLUDE = re.compile(r"\{\{include:([^{}\n]+)\}\}")
_PATH_WITH_SPACES = re.compile(r"(\.{0,2}/|~/|[\w.-]+/)[^\n]*\.md")
_MEANT_AS_NAME = re.compile(r"[@~./]*[A-Za-z0-9][\w./-]*|\S+\.md", re.ASCII)


@dataclass(frozen=True)
class Facets:
    """The facets that `owner` sees. It is a workflow or a pool file, and holds the aliases."""

    owner: Node
    lookup: Lookup

    def persona(self, ref: Node) -> Persona | None:
        if not ref:
            return None
        name = caller = ref.text().strip()
        if (meant := self._unalias("persona", ref).text().strip()).endswith(".md"):
            path = PurePath(meant)
            caller = path.stem if path.parent.name in ("personas", "") else f"{path.parent.name}/{path.stem}"
        return Persona(name, caller, self.facet("persona", ref).text)

    def many(self, kind: str, refs: Node) -> tuple[Facet, ...]:
        return tuple(self.facet(kind, ref) for ref in refs)

    def text(self, kind: str, refs: Node) -> str:
        return SEPARATOR.join(facet.text for facet in self.many(kind, refs))

    def facet(self, kind: str, ref: Node) -> Facet:
        meant = self._unalias(kind, ref)
        path = self._find(kind, meant)
        if path is None:
            text = meant.text()
        elif kind == "persona":
            text = self.lookup.sources.text(path)
        else:
            text = self._include(self._extend(KINDS[kind][0], (path,)), (path,), ref)
        for name in placed_reports(text):
            check_report_name(name, Place(str(path)) if path else meant.place)
        name = ref.text().strip() if path or meant is not ref else ""
        return Facet(name, self.lookup.sources.charge_text(text.strip(), ref))

    def _unalias(self, kind: str, ref: Node) -> Node:
        """An argument may also name an alias of the calling file, where it was written."""
        section, name = KINDS[kind][1], ref.text().strip()
        writer = self.lookup.sources.documents.get(Path(ref.place.file), self.owner)
        return self.owner[section][name] or (writer["steps"] and writer[section][name]) or ref

    def _find(self, kind: str, ref: Node) -> Path | None:
        name, folder = ref.text().strip(), f"facets/{KINDS[kind][0]}"
        by_path = is_path(name, MARKDOWN) and not name.startswith("@")
        if by_path:
            files = (ref.place.file, self.owner.place.file)
            path = first_file(absolute(name, Path(file).parent) for file in files)
        else:
            path = self.lookup.find(folder, name, MARKDOWN)
        if path is None and self._seems_a_name(name, folder):
            if by_path:
                fix = f"There is no file {absolute(name, Path(ref.place.file).parent)}: correct the path."
            else:
                fix = did_you_mean(name, self.owner[KINDS[kind][1]].mapping().keys() - {name})
            cause, fix = (
                f"the {kind} {quote(name)} was not found",
                fix or self.lookup.advice(folder, name, MARKDOWN),
            )
            if by_path or not self._could_be_text(kind, name, folder):
                raise ref.error(cause, fix)
            self.lookup.sources.warn(ref.warning(f"{cause}, so the name itself is its text", fix))
        return path

    def _could_be_text(self, kind: str, name: str, folder: str) -> bool:
        """A persona may well be only a label, a format "markdown", and an order "Review"."""
        if kind not in ("persona", "report_format"):
            return name.istitle()
        known = [*self.lookup.files(folder, MARKDOWN), *self.owner[KINDS[kind][1]].mapping().keys() - {name}]
        is_label = name.isalpha() if kind == "report_format" else not name.startswith("@")
        return is_label and not did_you_mean(name, known, cutoff=0.85)

    def _seems_a_name(self, text: str, folder: str) -> bool:
        """A word with a full stop, or in a script without spaces, is prose unless it is nearly a name."""
        if len(text.split(maxsplit=1)) != 1:
            return bool(_PATH_WITH_SPACES.fullmatch(text))
        if _MEANT_AS_NAME.fullmatch(text) and not text.endswith("."):
            return True
        return bool(did_you_mean(text, self.lookup.files(folder, MARKDOWN), cutoff=0.85))

    def _extend(self, folder: str, chain: tuple[Path, ...]) -> str:
        path = chain[-1]
        text = self.lookup.sources.text(path)
        found = list(_EXTENDS.finditer(text))
        if not found:
            return text
        place = Place(str(path), text.count("\n", 0, found[-1].start()) + 1)
        if len(found) > 1:
            raise refusal(place, "this is the file's second {extends:...}", "Keep one, and include the rest.")
        base = self._next_file(f"facets/{folder}", found[0][1].strip(), chain, place, skip=path)
        inherited = self._extend(folder, (*chain, base)).strip()
        return text[: found[0].start()] + inherited + text[found[0].end() :]

    def _include(self, text: str, chain: tuple[Path, ...], ref: Node) -> str:
        """Partials are searched from the facet's own layer, so it can replace one that its base includes."""

        def partial(found: re.Match[str]) -> str:
            if (key := (chain[0], found[0])) not in self.lookup.sources.partials:
                self.lookup.sources.partials[key] = read_partial(found).strip()
            return self.lookup.sources.charge_text(self.lookup.sources.partials[key], ref)

        def read_partial(found: re.Match[str]) -> str:
            own = self.lookup.sources.text(chain[-1])
            place = Place(
                str(chain[-1]), own.count("\n", 0, own.find(found[0])) + 1 if found[0] in own else 0
            )
            folder, _, name = found[1].strip().partition("/")
            if folder not in _PARTIAL_FOLDERS:
                cause = f"expected {{{{include:KIND/NAME}}}}, found the kind {quote(folder)}"
                raise refusal(place, cause, choose_from(folder, _PARTIAL_FOLDERS))
            path = self._next_file(f"facets/partials/{folder}", name, chain, place)
            return self._include(self.lookup.sources.text(path), (*chain, path), ref)

        return _INCLUDE.sub(partial, text)

    def _next_file(
        self, folder: str, name: str, chain: tuple[Path, ...], place: Place, skip: Path | None = None
    ) -> Path:
        lookup = self.lookup.downwards_from(skip or chain[0])
        if (path := lookup.find(folder, name, MARKDOWN, skip=skip)) is None:
            cause = f"{quote(name)} is in no {folder} folder, in this file's layer or below"
            raise refusal(place, cause, lookup.advice(folder, name, MARKDOWN))
        check_chain((*chain, path), NESTING, place, "facets")
        return path
