"""Observing: asking a loop's source what work there is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from hashlib import file_digest
from inspect import isasyncgenfunction
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from taktio import http, ops, timeout
from taktio.loops import rows
from taktio.loops.commands import call, environment, secret
from taktio.loops.definition import Intake, Loop
from taktio.loops.errors import Failed, in_words
from taktio.loops.rows import BadRow, Harvest, Row

BYTES_MAX = 64 << 20
PAGES_MAX = 100
UNFINISHED = re.compile(r"^\.|^~\$|~$|\.(tmp|part|crdownload|swp)$|^(Thumbs\.db|desktop\.ini)$")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')


async def observe(loop: Loop, intake: Intake) -> Harvest:
    """Raises `Failed` if the source cannot be read at all."""
    source = intake.file or intake.folder or f"the intake ({intake.kind})"
    key = intake.key or (("name", "digest") if intake.folder else ("id",))
    try:
        async with timeout(intake.timeout):
            return await ops.Call(Harvest, source, await _rows(loop, intake, key), key)
    except Exception as error:
        raise Failed(f"{source}: {in_words(error)}") from error


def signature(intake: Intake) -> object:
    """Changes whenever a file or a folder has something new."""
    found = []
    with suppress(OSError, Failed):
        for path in [Path(intake.file)] if intake.file else _files(intake):
            with suppress(OSError):
                status = path.stat()
                found.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return hash(tuple(found))


async def _rows(loop: Loop, intake: Intake, key: tuple[str, ...]) -> Iterator[Row]:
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
        raise Failed(f"exit status {done.returncode}: {done.stderr[-2000:].decode(errors='replace').strip()}")
    if done.truncated:
        raise Failed("it printed more than the limit of 64 MiB; have it list less")
    return _parsed([done.stdout], intake, key)


def _parsed(pages: list[bytes], intake: Intake, key: tuple[str, ...]) -> Iterator[Row]:
    name = (intake.file or urlsplit(intake.http or "").path).lower()
    is_csv = intake.format == "csv" or (not intake.format and name.endswith((".csv", ".tsv")))
    for text in map(rows.decode, pages):
        yield from rows.csv_rows(text, key) if is_csv else rows.json_rows(text, intake.items)


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise Failed("there is no such file; create it, even empty, or correct `intake.file`")
    if os.path.getsize(path) > BYTES_MAX:
        raise Failed("it is over the limit of 64 MiB; remove the rows that are done")
    return Path(path).read_bytes()


async def _fetch(intake: Intake) -> list[bytes]:
    headers = {"Authorization": f"Bearer {secret(intake.token_env)}"} if intake.token_env else {}
    url, pages = intake.http or "", list[bytes]()
    while len(pages) < PAGES_MAX:
        response = await http.Request("GET", url, headers=headers, max_body=BYTES_MAX - sum(map(len, pages)))
        if response.status != 200:
            raise Failed(f"expected the status 200, found {response.status}")
        pages.append(response.body)
        if not (link := _NEXT_PAGE.search(response.headers.get("link") or "")):
            return pages
        url, previous = urljoin(url, link[1]), url
        if urlsplit(url)[:2] != urlsplit(previous)[:2]:
            raise Failed("its next page is on another server, which is not trusted with the request")
    raise Failed(f"it has more than the limit of {PAGES_MAX} pages; narrow the query")


def _files(intake: Intake) -> Iterator[Path]:
    root = Path(intake.folder or "")
    if not root.is_dir():
        raise Failed("there is no such folder; create it, or correct `intake.folder`")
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
