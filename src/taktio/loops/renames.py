"""A loop's memory is kept under its name. This finds it again when the name has changed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from taktio.durable.sqlite import FileLock, store_lock
from taktio.loops.commands import log
from taktio.loops.definition import Loop
from taktio.loops.loading import default_name
from taktio.loops.records import LoopError

_SIGNATURE = "state.db.source"


class LedgerOwner(Struct):
    file: str | None  # From the store's folder. None for a loop made in Python.
    objective: str


def folder_of(store: str, name: str) -> Path:
    return Path(f"{store}-loops", name)


def lock_of(store: str, name: str) -> FileLock:
    return store_lock(store, f"\0loop {name}")


def sign(loop: Loop, store: str) -> None:
    """Note beside its ledger which loop that is of."""
    draft = folder_of(store, loop.name) / f"{_SIGNATURE}.new"
    draft.write_bytes(msgspec.json.encode(_owner(loop, store)))
    draft.replace(draft.with_name(_SIGNATURE))


def adopt(loop: Loop, store: str) -> None:
    """Give a loop with no memory that of its file under another name, or else of a lost file's objective."""
    if (folder := folder_of(store, loop.name)).exists():
        return
    own, found = _owner(loop, store), [(old, owner) for old, owner in orphans(loop, store) if owner]
    same = [old for old, owner in found if owner.file == own.file]
    same = same or [old for old, owner in found if owner.objective == own.objective]
    if len(same) == 1:
        if not (lock := lock_of(store, same[0].name)).acquire():
            raise LoopError(f"this loop is running under its old name, {same[0].name}; stop that first")
        try:
            with suppress(FileNotFoundError):  # Another process came first.
                same[0].rename(folder)
        finally:
            lock.release()
        log(loop, f"it goes on with the memory that it had as {same[0].name}")


def orphans(loop: Loop, store: str) -> Iterator[tuple[Path, LedgerOwner | None]]:
    """The folders of the other ledgers of this store to which no loop file leads any more."""
    own, folder = _owner(loop, store).file, folder_of(store, loop.name)
    for other in sorted({path.parent for path in folder.parent.glob("*/state.db")} - {folder}) if own else ():
        try:
            owner = msgspec.json.decode((other / _SIGNATURE).read_bytes(), type=LedgerOwner)
        except (FileNotFoundError, msgspec.DecodeError):  # Format 1 did not say.
            if not any(_could_name(file, other.name) for file in Path(loop.folder).glob("*.y*ml")):
                yield other, None
        else:
            if owner.file and (owner.file == own or not (Path(store).parent / owner.file).exists()):
                yield other, owner


def _owner(loop: Loop, store: str) -> LedgerOwner:
    file = loop.file and os.path.join(os.path.realpath(loop.folder), os.path.basename(loop.file))
    return LedgerOwner(file and os.path.relpath(file, os.path.dirname(store)), loop.objective)


def _could_name(file: Path, name: str) -> bool:
    named = rf"""\bname["']?: *["']?{re.escape(name)}\b"""
    return name == default_name(file) or bool(re.search(named, file.read_text(errors="replace")))
