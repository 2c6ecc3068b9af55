"""From the text of JSON, JSON Lines or CSV to keyed items. A bad row costs only itself."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from taktio.loops.errors import Failed

ITEM_BYTES_MAX = 1 << 20
KEY_CHARACTERS_MAX = 400
DEPTH_MAX = 64
_TITLE_LINES_MAX = 50
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Row = tuple[str, Any]  # Where it is, as "line 3"; and its value, or the `BadRow` that it is.


class BadRow(ValueError):
    pass


class Harvest:
    """`items` holds the JSON of each item by its key, and `problems` a line for each row left out."""

    def __init__(self, source: str, rows: Iterable[Row], key: Sequence[str]) -> None:
        self.items: dict[str, str] = {}
        self.problems: list[str] = []
        for place, value in rows:
            try:
                name, text = keyed(value, key)
                if self.items.setdefault(name, text) != text:
                    raise BadRow(f"an earlier row has the key {name!r} and other values; give each its own")
            except BadRow as error:
                self.problems.append(f"{source}, {place}: {error}")


def keyed(value: Any, key: Sequence[str]) -> tuple[str, str]:
    """An item's key, and its JSON."""
    text = encoded(value)
    first, *rest = (_key_part(value, field) for field in key)
    # Or ("a b", "c") and ("a", "b c") would be one item.
    name = " ".join([first, *(part.replace("%", "%25").replace(" ", "%20") for part in rest)])
    if found := _CONTROL.search(name):
        raise BadRow(f"its key holds {found[0]!r}, which nobody could type to answer it; remove that")
    if len(name) > KEY_CHARACTERS_MAX:
        raise BadRow(f"its key has {len(name)} characters, and the limit is {KEY_CHARACTERS_MAX}")
    return name, text


def encoded(value: Any) -> str:
    if isinstance(value, BadRow):
        raise value
    if not isinstance(value, dict):
        raise BadRow(f"expected an object with fields, found {value!r:.60}")
    try:
        data = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow(f"it cannot be stored as JSON: {error}") from None
    if len(data) > ITEM_BYTES_MAX:
        raise BadRow(f"it has {len(data):,} bytes, and the limit is 1 MiB; name a file in it instead")
    if data.count(b"[") + data.count(b"{") > DEPTH_MAX and _is_deeper(value, DEPTH_MAX):
        raise BadRow(f"its values are nested over the limit of {DEPTH_MAX} deep")
    return data.decode()


def dig(value: Any, path: str) -> list[Any]:
    """The values at a dotted path. A list on the way stands for each of its members."""
    if isinstance(value, list):
        return [found for member in value for found in dig(member, path)]
    if not path:
        return [] if value is None else [value]
    if not isinstance(value, dict):
        return []
    name, _, rest = (path, "", "") if path in value else path.partition(".")
    return dig(value.get(name, value.get(name.lower())), rest)  # A CSV file's names are in lower case.


def as_text(value: Any) -> str:
    """The same for a cell of a CSV file as for the JSON value that it stands for."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def decode(content: bytes) -> str:
    if b"\0" in content[:4]:
        raise Failed("it holds NUL bytes, so it is UTF-16 or not text; save it as UTF-8")
    return content.decode("utf-8-sig", "surrogateescape")


def json_rows(text: str, inside: str | None) -> Iterator[Row]:
    """One document, if that is what `text` is, and otherwise one on each line."""
    if not isinstance(whole := _parse(text), BadRow):
        yield from _members(whole, inside, "line 1")
    elif text.lstrip().partition("\n")[0].strip() in ("[", "{", "[{"):
        offset, stray = re.search(r"\(byte (\d+)\)", str(whole)), _NOT_UTF_8.search(text)
        before = text[: stray and stray.end()].encode(errors="replace")[: int(offset[1]) if offset else None]
        raise Failed(f"line {len(before.splitlines())}: {whole}")
    else:
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line := line.strip().removeprefix("\ufeff"):  # Joined files each bring their mark.
                yield from _members(_parse(line), inside, f"line {number}")


def csv_rows(text: str, key: Sequence[str]) -> Iterator[Row]:
    lines = io.StringIO(text, newline="").readlines()
    if not text.strip():
        return
    start, delimiter, names = _header(lines, key)
    for number, cells in _records(lines, start, delimiter):
        if isinstance(cells, BadRow):
            yield f"line {number}", cells
        elif any(cells) and _names(cells, key) != names:
            yield f"line {number}", _record(names, cells)


def _parse(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except UnicodeError:
        return BadRow("it is not UTF-8; save it as UTF-8")
    except (msgspec.DecodeError, RecursionError) as error:
        return BadRow(f"expected JSON: {error}")


def _members(value: Any, inside: str | None, place: str) -> Iterator[Row]:
    if inside and not isinstance(value, BadRow):
        *parents, last = inside.split(".")
        holders = dig(value, ".".join(parents))
        lists = [
            each[last] for each in holders if isinstance(each, dict) and isinstance(each.get(last), list)
        ]
        value = (
            [member for each in lists for member in each] if lists else BadRow(f"it has no list `{inside}`")
        )
    if isinstance(value, list):
        yield from ((f"item {index} of the list at {place}", each) for index, each in enumerate(value, 1))
    else:
        yield place, value


def _header(lines: list[str], key: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header is the first row that names the key, which also tells the delimiter from the others."""
    for index in range(min(len(lines), _TITLE_LINES_MAX)):
        for delimiter in ",;\t|":
            reader = csv.reader(islice(lines, index, None), delimiter=delimiter, skipinitialspace=True)
            try:
                names = _names(next(reader), key)
            except csv.Error:
                continue
            if set(key) <= set(names):
                if _NOT_UTF_8.search("".join(names)):
                    raise Failed(f"line {index + 1} is not UTF-8; save it as UTF-8")
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise Failed(f"line {index + 1} has two columns named {repeated[0]!r}; rename one")
                return index + reader.line_num, delimiter, names
    raise Failed(
        f"no row at its top names the column `{'`, `'.join(key)}`; add a header, or set `intake.key`"
    )


def _names(cells: list[str], key: Sequence[str]) -> list[str]:
    spelled = {field.casefold(): field for field in key}
    names = (" ".join(cell.removeprefix("\ufeff").split()) for cell in cells)
    return [spelled.get(name.casefold(), name.lower()) for name in names]


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | BadRow]]:
    while start < len(lines):
        rest = (lines[index] for index in range(start, len(lines)))
        reader, taken = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True), 0
        try:
            for cells in reader:
                yield start + taken + 1, [cell.strip().replace("\r\n", "\n") for cell in cells]
                taken = reader.line_num
            return
        except csv.Error as error:  # An open quote has swallowed the rows below: read them again.
            start += taken + 1
            yield start, BadRow(f"{error}; close its quotes, and double a quote inside them")


def _record(names: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    width = max(index for index, name in enumerate(names, 1) if name)
    if _NOT_UTF_8.search("".join(cells)):
        return BadRow("it is not UTF-8; save it as UTF-8")
    if "\0" in "".join(cells):
        return BadRow("it holds a NUL byte, so it is damaged or not text; write it again")
    if len(cells) < width or any(cells[width:]):
        fix = "add the empty ones" if len(cells) < width else "quote text that holds the delimiter"
        return BadRow(f"expected {width} cells as in the header, found {len(cells)}; {fix}")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _key_part(value: dict[str, Any], field: str) -> str:
    found = dig(value, field)
    if len(found) != 1 or isinstance(found[0], dict) or not (text := as_text(found[0])):
        raise BadRow(f"expected one text or number in `{field}`; fill it in, or set `intake.key`")
    return text


def _is_deeper(value: Any, room: int) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return room < 0 or any(_is_deeper(member, room - 1) for member in members)
