"""A loop's memory: one SQLite file in a folder beside the store. docs/loop-format.md has its layout."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec

from taktio.durable.owners import Owners, place_of
from taktio.loops.definition import Loop
from taktio.loops.records import VERSION, Item, LoopError, LoopState, Round
from taktio.ops.threads import InThread

T = TypeVar("T")
StrPath = str | os.PathLike[str]

_APPLICATION_ID = 0x6C6F6F70  # "loop"
_SCHEMA = f"""
CREATE TABLE standing (body TEXT NOT NULL);
INSERT INTO standing VALUES ('{{}}');
CREATE TABLE items (serial INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL DEFAULT 'pending', wake REAL, begun INTEGER NOT NULL DEFAULT 0,
    data TEXT, body TEXT NOT NULL DEFAULT '{{}}');
CREATE INDEX items_by_state ON items (state, wake);
CREATE INDEX items_by_wake ON items (wake) WHERE wake IS NOT NULL;
CREATE TABLE rounds (number INTEGER PRIMARY KEY AUTOINCREMENT, occasion TEXT UNIQUE, ended REAL, body TEXT);
CREATE INDEX rounds_by_end ON rounds (ended);
CREATE TABLE receipts (key TEXT NOT NULL, at REAL NOT NULL, body TEXT NOT NULL);
CREATE INDEX receipts_by_key ON receipts (key);
CREATE TABLE notices (id TEXT NOT NULL UNIQUE, sent REAL, body TEXT NOT NULL);
CREATE INDEX notices_by_sent ON notices (sent);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION}"""


class LoopLedger:
    def __init__(self, loop: Loop, store: StrPath | None) -> None:
        self.loop = loop
        store = store or os.environ.get("TAKTIO_STORE") or loop.state.store
        self.store = os.path.realpath(os.path.expanduser(store or f"{loop.folder}/.taktio/runs.db"))
        self.folder = Path(f"{self.store}-loops", loop.name)
        self.path = self.folder / "state.db"
        self.owners, self.place = Owners(self.store), place_of(f"\0loop {loop.name}")
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def transact(self, work: Callable[..., T], *args: Any) -> T:
        try:
            with self._lock, (db := self._connection or self._connect()):
                db.execute("BEGIN IMMEDIATE")
                return work(db, *args)
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise LoopError(
                f"cannot use {self.path} ({error}); check the disk, or restore a backup"
            ) from error

    async def do(self, work: Callable[..., T], *args: Any) -> T:
        return await InThread(self.transact, work, *args)  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> Connection:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        home = Path(self.store).parent
        with (
            suppress(FileExistsError),
            open((home if home.name == ".taktio" else self.folder) / ".gitignore", "x") as file,
        ):
            file.write("*\n")
        db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA synchronous = FULL")
            with db:
                db.execute("BEGIN IMMEDIATE")
                self._check_format(db)
            with suppress(sqlite3.OperationalError):  # Another process is doing the same.
                db.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            db.close()
            raise
        self._connection = db
        return db

    def _check_format(self, db: Connection) -> None:
        application, version = db.execute(
            "SELECT * FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
        elif application != _APPLICATION_ID:
            raise LoopError(f"{self.path} is another program's file; move it away")
        elif version > VERSION:
            raise LoopError(f"{self.path} has format {version}, newer than {VERSION}; upgrade taktio")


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


def open_round(db: Connection) -> Round | None:
    return next(iter(rounds(db, "ended IS NULL ORDER BY number LIMIT 1")), None)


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
