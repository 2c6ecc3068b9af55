"""Listing workflows, and the files that `workflow init` and `eject` make."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from taktio._project import Place, WorkflowError, choose_from, read_document, read_text, refusal

from .facets import KINDS
from .loader import Loader, is_disabled
from .lookup import BUNDLED, MARKDOWN, YAML, Lookup
from .settings import Settings


class Listing(Struct, frozen=True):
    name: str
    file: str
    description: str


def list_workflows(settings: Settings) -> list[Listing]:
    """The workflows that a user can pick by name. A broken one is listed, with its cause as description."""
    listings = []
    for name, path in sorted(settings.lookup().files("workflows", YAML).items()):
        try:
            document = read_document(path)
            if not (document["subworkflow"]["visibility"] or is_disabled(path, settings)):
                listings.append(
                    Listing(name, str(path), (document["description"].optional_text() or "").strip())
                )
        except WorkflowError as error:
            listings.append(Listing(name, str(path), f"(broken: {error.problem.cause})"))
    return listings


def init_files(
    name: str, settings: Settings, *, description: str = "", user: bool = False
) -> dict[Path, str]:
    """A commented starter workflow, by the path where it belongs: in the project, or the user's folder."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.endswith(YAML):
        raise refusal(Place(name), "this cannot be a workflow's name", "Use letters, digits, - and _.")
    heading = {"name": name, "description": description or "Make a change, then review it."}
    lines = "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in heading.items())
    return {
        _layer(settings, user) / "workflows" / f"{name}.yaml": lines + read_text(BUNDLED / "starter.yaml")
    }


def eject_files(
    name: str, settings: Settings, *, kind: str = "workflow", user: bool = False
) -> dict[Path, str]:
    """Copies of a bundled workflow with its callees and fragments, or of one facet, by where they belong."""
    if kind != "workflow" and kind not in KINDS:
        raise refusal(Place(kind), "this cannot be ejected", choose_from(kind, ["workflow", *KINDS]))
    folder, suffixes = ("workflows", YAML) if kind == "workflow" else (f"facets/{KINDS[kind][0]}", MARKDOWN)
    bundled = Lookup((BUNDLED,), BUNDLED)
    if (path := bundled.find(folder, name, suffixes)) is None:
        raise refusal(
            Place(name),
            f"no bundled {kind} has this name",
            choose_from(name, bundled.files(folder, suffixes)),
        )
    files = [path]
    if kind == "workflow":
        loader = Loader(Settings(project_dir=str(BUNDLED), user_dir=str(BUNDLED)))
        loader.root(path)
        files = [file for file in loader.sources.documents if file.parent.name in ("workflows", "steps")]
    return {_layer(settings, user) / file.relative_to(BUNDLED): read_text(file) for file in files}


def write_new(files: Mapping[Path, str]) -> list[Path]:
    """Writes the files that do not exist yet, and says which. One that exists is left as it is."""
    written = []
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            continue
        written.append(path)
    return written


def _layer(settings: Settings, user: bool) -> Path:
    return Path(settings.user_dir) if user else Path(settings.project_dir, ".takt")
