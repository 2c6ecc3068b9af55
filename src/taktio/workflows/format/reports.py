"""Report names, which cannot leave their folder."""

import re
from pathlib import Path

from taktio._project import Place, quote, refusal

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
