"""A loop's memory: a SQLite file in a folder of the loop's name. The loop file's reference has its layout."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from taktio import ops
from taktio._project import HOME, write_private
from taktio.durable.sqlite import Database, FileLock, Schema, store_lock, store_path
from taktio.loops.commands import log
from taktio.loops.definition import Loop
from taktio.loops.loading import as_loop, default_name
from taktio.loops.records import VERSION, AttemptInput, Item, LoopError, LoopState, Round

T = TypeVar("T")
StrPath = str | os.PathLike[str]

_TABLES = """
CREATE TABLE standing (body TEXT NOT NULL);
INSERT INTO standing VALUES ('{}');
CREATE TABLE items (serial INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL DEFAULT 'pending', wake REAL, begun INTEGER NOT NULL DEFAULT 0,
    data TEXT, body TEXT NOT NULL DEFAULT '{}');
CREATE INDEX items_by_state ON items (state, wake);
CREATE INDEX items_by_wake ON items (wake) WHERE wake IS NOT NULL;
CREATE TABLE rounds (number INTEGER PRIMARY KEY AUTOINCREMENT, occasion TEXT UNIQUE, ended REAL, body TEXT);
CREATE INDEX rounds_by_end ON rounds (ended);
CREATE TABLE receipts (key TEXT NOT NULL, at REAL NOT NULL, body TEXT NOT NULL);
CREATE INDEX receipts_by_key ON receipts (key);
CREATE TABLE notices (id TEXT NOT NULL UNIQUE, sent REAL, body TEXT NOT NULL);
CREATE INDEX notices_by_sent ON notices (sent)"""
_SCHEMA = Schema(
    noun="ledger",
    application_id=0x6C6F6F70,  # "loop"
    version=VERSION,
    tables=_TABLES,
    migrations={1: lambda db, path: None},  # Format 2 adds only fields with defaults, which 1 would drop.
    traces=(".source",),
    error=LoopError,
)


_SIGNATURE = "state.db.source"


class LedgerOwner(msgspec.Struct):
    """Which loop a ledger is of, so that it is found again when the loop's name has changed."""

    file: str | None  # From the store's folder. None for a loop made in Python.
    objective: str


class LoopLedger:
    """The file is opened, and made, at its first use. Whoever plays the loop's rounds holds `lock`."""

    def __init__(self, given: Loop | StrPath, store: StrPath | None) -> None:
        self.loop = loop = as_loop(given)
        self.store = os.path.realpath(os.path.expanduser(store or store_path(loop.folder, loop.state.store)))
        self.folder = Path(f"{self.store}-loops", loop.name)
        self.path = self.folder / "state.db"
        self.lock = self._lock_of(loop.name)
        file = loop.file and os.path.join(os.path.realpath(loop.folder), os.path.basename(loop.file))
        self._owner = LedgerOwner(file and os.path.relpath(file, os.path.dirname(self.store)), loop.objective)
        self._database: Database | None = None

    def transact(self, work: Callable[..., T], *args: Any) -> T:
        result: T = self._open().write(self._decoding, work, *args)
        return result

    async def do(self, work: Callable[..., T], *args: Any) -> T:
        database: Database = await ops.Call(self._open) if self._database is None else self._database
        return await database.transact(self._decoding, work, *args)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()

    def located(self, ticket: AttemptInput) -> AttemptInput:
        """`ticket` with the paths that hold now. Its run is known by those with which it began."""
        return replace(
            ticket, store=self.store, scratch=f"{self.folder}/work/{os.path.basename(ticket.scratch)}"
        )

    def exists(self) -> bool:
        self._adopt()
        return self.path.exists()

    def refuse_repeats(self, keys: Collection[str]) -> None:
        """Raise if a loop that has lost its file took up any of these: it may be this one."""
        # The keys of rounds repeat from loop to loop, so only one that is still open is a sign.
        where = "state = 'done' OR begun" if self.loop.intake else "begun AND state IN ('pending', 'waiting')"
        for folder, _ in self._orphans():
            with closing(Database(folder / "state.db", _SCHEMA, create=False)) as database:
                done = database.read(lambda db: [*db.execute(f"SELECT key FROM items WHERE {where}")])
            if repeated := [key for (key,) in done if key in keys]:
                raise LoopError(
                    f"the item {repeated[0]!r} was taken up by the loop {folder.name}, whose file is gone. "
                    f"If this is that loop, add `name: {folder.name}` to it; if not, move {folder} away"
                )

    def sign(self) -> None:
        write_private(self.folder / _SIGNATURE, msgspec.json.encode(self._owner))

    def _lock_of(self, name: str) -> FileLock:
        return store_lock(self.store, f"\0loop {name}")

    def _adopt(self) -> None:
        """Give a loop with no memory that of its file under another name, or of a lost file's objective."""
        if self.folder.exists():
            return
        found = [(old, owner) for old, owner in self._orphans() if owner]
        same = [old for old, owner in found if owner.file == self._owner.file]
        same = same or [old for old, owner in found if owner.objective == self._owner.objective]
        if len(same) == 1:
            if not (lock := self._lock_of(same[0].name)).acquire():
                raise LoopError(f"this loop is running under its old name, {same[0].name}; stop that first")
            try:
                with suppress(FileNotFoundError):  # Another process came first.
                    same[0].rename(self.folder)
            finally:
                lock.release()
            log(self.loop, f"it goes on with the memory that it had as {same[0].name}")

    def _orphans(self) -> Iterator[tuple[Path, LedgerOwner | None]]:
        """The folders of the other ledgers of this store to which no loop file leads any more."""
        own, others = self._owner.file, {path.parent for path in self.folder.parent.glob("*/state.db")}
        for other in sorted(others - {self.folder}) if own else ():
            try:
                owner = msgspec.json.decode((other / _SIGNATURE).read_bytes(), type=LedgerOwner)
            except (FileNotFoundError, msgspec.DecodeError):  # Format 1 did not say.
                if not any(_could_name(file, other.name) for file in Path(self.loop.folder).glob("*.y*ml")):
                    yield other, None
            else:
                if owner.file and (owner.file == own or not (Path(self.store).parent / owner.file).exists()):
                    yield other, owner

    def _decoding(self, db: Connection, work: Callable[..., T], *args: Any) -> T:
        try:
            return work(db, *args)
        except msgspec.DecodeError as error:
            raise LoopError(f"the ledger {self.path} is damaged ({error}); restore a backup") from error

    def _open(self) -> Database:
        if self._database is None:
            self._adopt()
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            home = Path(self.store).parent
            if not (ignore := (home if home.name == HOME else self.folder) / ".gitignore").exists():
                ignore.write_text("*\n")
            self._database = Database(self.path, _SCHEMA)
        return self._database


def _could_name(file: Path, name: str) -> bool:
    named = rf"""\bname["']?: *["']?{re.escape(name)}\b"""
    return name == default_name(file) or bool(re.search(named, file.read_text(errors="replace")))


def text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def state_of(db: Connection) -> LoopState:
    return msgspec.json.decode(db.execute("SELECT body FROM standing").fetchone()[0], type=LoopState)


def items(db: Connection, where: str, *values: Any) -> list[Item]:
    found = []
    for *columns, body in db.execute(
        f"SELECT serial, key, state, wake, body FROM items WHERE {where}", values
    ):
        item = msgspec.json.decode(body, type=Item)
        item.serial, item.key, item.state, item.wake = columns
        found.append(item)
    return found


def rounds(db: Connection, where: str, *values: Any) -> list[Round]:
    rows = db.execute(f"SELECT body FROM rounds WHERE {where}", values)
    return [msgspec.json.decode(body, type=Round) for (body,) in rows]


def round_where(db: Connection, where: str, *values: Any) -> Round | None:
    return next(iter(rounds(db, f"{where} LIMIT 1", *values)), None)


def open_round(db: Connection) -> Round | None:
    return round_where(db, "ended IS NULL ORDER BY number")


def add_round(db: Connection, trigger: str, due: float, occasion: str | None = None) -> Round:
    number = db.execute("INSERT INTO rounds (occasion) VALUES (?)", (occasion,)).lastrowid or 0
    save(db, round := Round(number, trigger, due))
    return round


def request_round(db: Connection, trigger: str, now: float) -> Round:
    """A round that has yet to begin will see whatever is new, so it serves any number of requests."""
    queued = [round for round in rounds(db, "ended IS NULL ORDER BY number")[1:] if not round.observed]
    return queued[0] if queued else add_round(db, trigger, now)


def add_item(db: Connection, key: str, data: str, wake: float | None = None) -> bool:
    """Whether it is new. One that is not, and is not finished, takes the new values for its next attempt."""
    if db.execute(
        "INSERT OR IGNORE INTO items (key, data, wake) VALUES (?, ?, ?)", (key, data, wake)
    ).rowcount:
        return True
    db.execute("UPDATE items SET data = ?2 WHERE key = ?1 AND data != ?2", (key, data))
    return False


def save(db: Connection, *records: Item | Round | LoopState) -> None:
    for record in records:
        if isinstance(record, LoopState):
            db.execute("UPDATE standing SET body = ?", (text(record),))
        elif isinstance(record, Round):
            db.execute(
                "UPDATE rounds SET ended = ?, body = ? WHERE number = ?",
                (record.ended, text(record), record.number),
            )
        elif record.state == "done":  # Only its key is kept for good.
            db.execute(
                "UPDATE items SET state = 'done', wake = NULL, data = NULL, body = '{}' WHERE serial = ?",
                (record.serial,),
            )
        else:
            row = record.state, record.wake, record.tries > 0, text(record), record.serial
            db.execute("UPDATE items SET state = ?, wake = ?, begun = ?, body = ? WHERE serial = ?", row)


def forget(db: Connection, before: float) -> None:
    for table, column in ("receipts", "at"), ("rounds", "ended"), ("notices", "sent"):
        db.execute(f"DELETE FROM {table} WHERE {column} < ?", (before,))
