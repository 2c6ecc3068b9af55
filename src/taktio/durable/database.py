"""The SQLite file: its schema, its transactions, and what its errors mean."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote
from weakref import WeakSet

from taktio.durable.errors import StoreError

T = TypeVar("T")

APPLICATION_ID = 0x74616B74  # "takt"
VERSION = 1
_BUSY_SECONDS = 60.0
_PAUSES = (0.01, 0.05, 0.25)  # Seconds before each further try at a transaction that failed.
# A checkpoint lets the log start over, and overwriting it syncs in half the time that growing it does.
_COMMITS_PER_CHECKPOINT = 100

_STEP_COLUMNS = """branch TEXT NOT NULL, kind TEXT NOT NULL, label TEXT NOT NULL, digest BLOB NOT NULL,
    idempotent INTEGER NOT NULL, origin INTEGER NOT NULL, attempt INTEGER NOT NULL, after INTEGER NOT NULL,
    started REAL NOT NULL, due REAL, detail BLOB, starts INTEGER NOT NULL, steps INTEGER NOT NULL,
    tokens INTEGER NOT NULL, cost REAL NOT NULL, turn INTEGER, ended REAL, outcome TEXT, value BLOB"""
_SCHEMA = f"""
CREATE TABLE runs (
    serial INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, salt BLOB NOT NULL, status TEXT NOT NULL,
    function TEXT NOT NULL, script TEXT, digest BLOB NOT NULL, budget TEXT NOT NULL,
    created REAL NOT NULL, resumed REAL NOT NULL, updated REAL NOT NULL, seconds REAL NOT NULL DEFAULT 0,
    reason TEXT NOT NULL DEFAULT '', culprit INTEGER, wake_at REAL, value BLOB);
CREATE TABLE arguments (serial INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE steps (id INTEGER PRIMARY KEY, {_STEP_COLUMNS});
CREATE TABLE shelved (id INTEGER NOT NULL, {_STEP_COLUMNS}, spare INTEGER NOT NULL);
CREATE INDEX shelved_by_id ON shelved (id);
CREATE TABLE answers (
    id INTEGER NOT NULL, starts INTEGER NOT NULL, verdict TEXT NOT NULL, at REAL NOT NULL,
    who TEXT NOT NULL, note TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (id, starts)) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION}"""

_DAMAGED = "it is damaged, or is not a taktio store; restore it from a backup, or name another file"
_ADVICE = {
    sqlite3.SQLITE_FULL: "the disk is full; free some space and run again: all that was committed is safe",
    sqlite3.SQLITE_IOERR: "check the disk and its free space, and run again: all that was committed is safe",
    sqlite3.SQLITE_BUSY: f"another program has held it for {_BUSY_SECONDS:g} s; end its transaction",
    sqlite3.SQLITE_READONLY: "it and its folder must be writable by this user",
    sqlite3.SQLITE_CANTOPEN: "it must be a file, and it and its folder writable by this user",
}
_PASSING = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


class Database:
    """One connection, opened on demand and shared by all threads under a lock."""

    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._commits = 0
        if create:
            self._create()
        elif not os.path.exists(path):
            raise StoreError(f"there is no store at {path}; check the path, or start a run there first")
        _all.add(self)
        self.read(lambda _: None)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return self._transact("BEGIN", work)

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return self._transact("BEGIN IMMEDIATE", work)

    def write_once(self, statement: Callable[[sqlite3.Connection], T]) -> T:
        """For a single statement, which is its own transaction and so waits for the GIL only once."""
        self._commits += 1
        if self._commits % _COMMITS_PER_CHECKPOINT == 0:
            self._transact(None, lambda db: db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall())
        return self._transact(None, statement)

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def __del__(self) -> None:
        self.close()

    def _transact(self, begin: str | None, work: Callable[[sqlite3.Connection], T]) -> T:
        pauses = iter(_PAUSES)
        while True:
            started = time.monotonic()
            try:
                with self._lock:
                    connection = self._connection or self._connect()
                    with connection:
                        if begin:
                            connection.execute(begin)
                        return work(connection)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                pause = next(pauses, None)
                if code not in _PASSING or pause is None or time.monotonic() - started > _BUSY_SECONDS / 2:
                    raise self.refusal(f"({error}): {_ADVICE.get(code, _DAMAGED)}") from error
            time.sleep(pause)

    def refusal(self, why: str) -> StoreError:
        return StoreError(f"cannot use the store {self.path} {why}")

    def _create(self) -> None:
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            raise self.refusal(f"({error.strerror}): name a file in a folder that you can write") from error

    def _connect(self) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self.path))}?mode=rw"
        connection = sqlite3.connect(
            uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS, fsync alone stops at the drive's cache.
            if self._is_blank(connection):
                os.chmod(self.path, 0o600)  # SQLite gives its other files the same mode.
                connection.execute("PRAGMA journal_mode = WAL")
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._is_blank(connection):  # Another process may have come first.
                        for statement in _SCHEMA.split(";"):
                            connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Raises, before anything is written, for a file that is neither blank nor ours."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0) and os.path.getsize(
            self.path
        ) != 1:  # SQLite ignores 1 byte.
            return True
        if application != APPLICATION_ID:
            raise self.refusal("(it is another program's file, not a taktio store): name a different file")
        if version > VERSION:
            raise self.refusal(
                f"(its format is {version}, newer than this release's {VERSION}): upgrade taktio"
            )
        return False


# SQLite's record of its own locks must not cross a fork, where the locks themselves do not.
_all: WeakSet[Database] = WeakSet()
_held: list[Database] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _held.extend(_all)
    for database in _held:
        database._lock.acquire()
        database.close()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
