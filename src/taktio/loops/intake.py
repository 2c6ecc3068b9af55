"""Asking a loop's source what work there is, as keyed items. A bad row costs only itself."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from hashlib import file_digest
from inspect import isasyncgenfunction
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import msgspec

from taktio import http, ops, timeout
from taktio.loops.commands import call, environment, secret
from taktio.loops.definition import Intake, Loop
from taktio.loops.pull_requests import PullRequests
from taktio.loops.records import BadRow, WorkFailed, as_text, dig, in_words

BYTES_MAX = 64 << 20
PAGES_MAX = 100
ITEM_BYTES_MAX = 1 << 20
KEY_CHARACTERS_MAX = 400
DEPTH_MAX = 64
_TITLE_LINES_MAX = 50
UNFINISHED = re.compile(r"^\.|^~\$|~$|\.(tmp|part|crdownload|swp)$|^(Thumbs\.db|desktop\.ini)$")
_LINK = re.compile(r'<([^<>]*+)>((?:[^",<]++|"(?:[^"\\]|\\.)*+")*+)')  # A target, and its parameters.
_LINK_PARAMETER = re.compile(r';\s*+([^\s=;]++)\s*+=\s*+("(?:[^"\\]|\\.)*+"|[^;]*+)')
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Row = tuple[str, Any]  # Where it is, as "line 3"; and its value, or the `BadRow` that it is.


async def observe(loop: Loop, intake: Intake) -> IntakeItems:
    """Raises `WorkFailed` if the source cannot be read at all."""
    source = intake.file or intake.folder or f"the intake ({intake.kind})"
    key = intake.key or (("name", "digest") if intake.folder else ("id",))
    try:
        async with timeout(intake.timeout):
            return await ops.Call(IntakeItems, source, await _rows(loop, intake, key), key)
    except Exception as error:
        raise WorkFailed(f"{source}: {in_words(error)}") from error


def signature(intake: Intake) -> object:
    """Changes whenever a file or a folder has something new."""
    found = []
    with suppress(OSError, WorkFailed):
        for path in [Path(intake.file)] if intake.file else _files(intake):
            with suppress(OSError):
                status = path.stat()
                found.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return hash(tuple(found))


async def _rows(loop: Loop, intake: Intake, key: tuple[str, ...]) -> Iterator[Row]:
    if intake.pull_requests:
        return iter(await PullRequests(loop, intake.pull_requests).rows())
    if intake.folder:
        return _folder(intake)
    if intake.python:
        function = intake.python.call
        found = [each async for each in function()] if isasyncgenfunction(function) else await call(function)
        return ((f"item {index}", each) for index, each in enumerate(found, 1))
    if intake.http:
        return _parsed(await _fetch(intake), intake, key)
    if intake.file:
        return _parsed([await ops.Call(_read, intake.file)], intake, key)
    env = environment(loop)
    done = await ops.Run(intake.command or (), cwd=loop.folder, env=env, max_output=BYTES_MAX, tether=True)
    if done.returncode:
        raise WorkFailed(
            f"exit status {done.returncode}: {done.stderr[-2000:].decode(errors='replace').strip()}"
        )
    if done.truncated:
        raise WorkFailed("it printed more than the limit of 64 MiB; have it list less")
    return _parsed([done.stdout], intake, key)


def _parsed(pages: list[bytes], intake: Intake, key: tuple[str, ...]) -> Iterator[Row]:
    name = (intake.file or urlsplit(intake.http or "").path).lower()
    is_csv = intake.format == "csv" or (not intake.format and name.endswith((".csv", ".tsv")))
    for text in map(decode, pages):
        yield from csv_rows(text, key) if is_csv else json_rows(text, intake.items)


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise WorkFailed("there is no such file; create it, even empty, or correct `intake.file`")
    if os.path.getsize(path) > BYTES_MAX:
        raise WorkFailed("it is over the limit of 64 MiB; remove the rows that are done")
    return Path(path).read_bytes()


async def _fetch(intake: Intake) -> list[bytes]:
    headers = {"Authorization": f"Bearer {secret(intake.token_env)}"} if intake.token_env else {}
    url, pages = intake.http or "", list[bytes]()
    while len(pages) < PAGES_MAX:
        response = await http.Request("GET", url, headers=headers, max_body=BYTES_MAX - sum(map(len, pages)))
        if response.status != 200:
            raise WorkFailed(f"expected the status 200, found {response.status}")
        pages.append(response.body)
        if not (link := _next_page(response.headers.get("link") or "")):
            return pages
        url, previous = urljoin(url, link), url
        if urlsplit(url)[:2] != urlsplit(previous)[:2]:
            raise WorkFailed("its next page is on another server, which is not trusted with the request")
    raise WorkFailed(f"it has more than the limit of {PAGES_MAX} pages; narrow the query")


def _next_page(links: str) -> str | None:
    """The target of the link in a Link header that has `next` among its relations (RFC 8288)."""
    for link in _LINK.finditer(links):
        for name, value in _LINK_PARAMETER.findall(link[2].lower()):
            if name == "rel" and "next" in value.strip('"').split():
                return link[1]
    return None


def _files(intake: Intake) -> Iterator[Path]:
    root = Path(intake.folder or "")
    if not root.is_dir():
        raise WorkFailed("there is no such folder; create it, or correct `intake.folder`")
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not UNFINISHED.search(name)):
            if fnmatchcase(str(path.relative_to(root)), intake.pattern or "*") and path.is_file():
                yield path


def _folder(intake: Intake) -> Iterator[Row]:
    for path in _files(intake):
        name = str(path.relative_to(intake.folder or ""))
        item: Any = {"name": name, "path": str(path)}
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                item |= {"size": status.st_size, "modified": status.st_mtime}
                item["digest"] = file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            item = BadRow(f"it cannot be read ({error.strerror})")
        yield ascii(name), item


class IntakeItems:
    """`items` holds the JSON of each item by its key, and `problems` a line for each row left out."""

    def __init__(self, source: str, rows: Iterable[Row], key: Sequence[str]) -> None:
        self.items: dict[str, str] = {}
        self.problems: list[str] = []
        self.bad_places: set[str] = set()
        for place, value in rows:
            try:
                name, text = keyed(value, key)
                if self.items.setdefault(name, text) != text:
                    raise BadRow(f"an earlier row has the key {name!r} and other values; give each its own")
            except BadRow as error:
                self.bad_places.add(place)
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


def decode(content: bytes) -> str:
    if b"\0" in content[:4]:
        raise WorkFailed("it holds NUL bytes, so it is UTF-16 or not text; save it as UTF-8")
    return content.decode("utf-8-sig", "surrogateescape")


def json_rows(text: str, inside: str | None) -> Iterator[Row]:
    """One document, if that is what `text` is, and otherwise one on each line."""
    if not isinstance(whole := _parse(text), BadRow):
        yield from _members(whole, inside, "line 1")
    elif text.lstrip().partition("\n")[0].strip() in ("[", "{", "[{"):
        offset, stray = re.search(r"\(byte (\d+)\)", str(whole)), _NOT_UTF_8.search(text)
        before = text[: stray and stray.end()].encode(errors="replace")[: int(offset[1]) if offset else None]
        raise WorkFailed(f"line {len(before.splitlines())}: {whole}")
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
                    raise WorkFailed(f"line {index + 1} is not UTF-8; save it as UTF-8")
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise WorkFailed(f"line {index + 1} has two columns named {repeated[0]!r}; rename one")
                return index + reader.line_num, delimiter, names
    raise WorkFailed(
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
