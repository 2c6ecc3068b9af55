"""A SQLite file that processes share: its format, its transactions, and what its errors mean.

SQLite's POSIX locks vanish when this process closes any descriptor of its files. So each is doubled by a
lock of an open file description:

- While connected, the two that tell other programs not to delete the log or to reset its index.
- `_WRITER`, for each write and each checkpoint. This also shuts out the race between a checkpoint and
  another connection's commit, by which SQLite up to 3.51.2 can lose a transaction (the WAL-reset bug).
- `_READERS`, shared for each read, and exclusive for a checkpoint, which overwrites what a reader may need.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from sqlite3 import Connection
from typing import Any, TypeVar
from urllib.parse import quote
from weakref import WeakSet

from taktio._guard import hide_store
from taktio.core.lowlevel import Submission
from taktio.durable.errors import StoreError
from taktio.durable.sqlite.locks import EXCLUSIVE, FREE, SHARED, lock_bytes
from taktio.durable.sqlite.log import Log
from taktio.ops.lowlevel import InThread, ThreadPool

T = TypeVar("T")

BUSY_SECONDS = 60.0
PATIENCE_SECONDS = 0.2  # How long one try waits for a lock, and so the most that it delays a cancellation.
_PAUSES = (0.01, 0.05, 0.25)  # Seconds before each further try at a transaction that the disk failed.
# A checkpoint lets the log start over, and overwriting it syncs in half the time that growing it does.
_COMMITS_PER_CHECKPOINT = 100
_LOG_BYTES = 4 << 20

_IN_USE, _INDEX_IN_USE = (0x40000002, 510), (128, 1)  # SQLite's ranges, in the file and in its `-shm`.
_WRITER, _READERS = 0x40000400, 0x40000401

_ADVICE = {
    sqlite3.SQLITE_FULL: "the disk is full; free some space and run again: all that was committed is safe",
    sqlite3.SQLITE_IOERR: "check the disk and its free space, and run again: all that was committed is safe",
    sqlite3.SQLITE_READONLY: "it and its folder must be writable by this user",
    sqlite3.SQLITE_CANTOPEN: "it must be a file, and it and its folder writable by this user",
}


@dataclass(frozen=True, kw_only=True)
class Schema:
    """What a kind of file holds.

    Args:
        noun: What errors call it, such as "store".
        application_id: SQLite's mark of whose file it is.
        version: The present format.
        tables: The statements that make that format, with semicolons between them.
        migrations: By format, a function of a connection and the file's path, which makes the next format.
        traces: Endings that, added to its path, name files which show that it has been used.
        error: What is raised when the file cannot be used.
    """

    noun: str
    application_id: int
    version: int
    tables: str
    migrations: Mapping[int, Callable[[Connection, str], object]] = field(default_factory=dict)
    traces: tuple[str, ...] = ()
    error: Callable[[str], Exception] = StoreError


class Busy(Exception):
    """Another connection is in the way, and nothing was done."""


class Database:
    """One connection, opened on demand and shared by all threads. A write is on disk when it returns.

    Each transaction calls `work(connection, *args)`, and may call it again after a rollback.

    Args:
        path: The file. An earlier format is migrated in one transaction, and a later one is refused.
        schema: What it holds.
        create: Whether to make it if it is missing.
    """

    def __init__(self, path: str | os.PathLike[str], schema: Schema, *, create: bool = True) -> None:
        self.path = os.path.realpath(path)
        self._schema = schema
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._fds: list[int] = []  # Of the file, and then of its `-shm`.
        self._commits = 0  # Since the last checkpoint.
        self._is_full = True  # Whether the connection has `synchronous = FULL`.
        self.log = Log()
        self._thread = ThreadPool(1)
        if not create and not os.path.exists(path):
            raise schema.error(f"there is no {schema.noun} at {path}; check the path, or start a run there")
        _all.add(self)
        self._patiently(partial(self._open, create))
        hide_store(self.path)

    def read(self, work: Callable[..., T], *args: Any) -> T:
        """Do a transaction that only reads."""
        return self._patiently(partial(self.attempt, "BEGIN", work, *args))

    def write(self, work: Callable[..., T], *args: Any) -> T:
        """Do a transaction that writes, waiting up to a minute for its turn."""
        return self._patiently(partial(self.attempt, "BEGIN IMMEDIATE", work, *args))

    async def transact(self, work: Callable[..., T], *args: Any, write: bool = True) -> T:
        """Do a transaction on the database's own thread. A cancellation ends the wait for its turn."""
        since, begin = time.monotonic(), "BEGIN IMMEDIATE" if write else "BEGIN"
        while True:
            with suppress(Busy):
                return await Submission(self.offload(begin, work, *args))  # type: ignore[no-any-return]
            if refusal := self.impatience(since):
                raise refusal

    def offload(self, begin: str | None, work: Callable[..., Any], *args: Any) -> InThread:
        """`attempt` on the database's own thread, where no user's call can hold it up."""
        return InThread(self.attempt, begin, work, *args, pool=self._thread)

    def attempt(self, begin: str | None, work: Callable[..., T], *args: Any) -> T:
        """One transaction, or `Busy` after a moment. With no `begin`, it is one statement that writes."""
        pauses, deadline = iter(_PAUSES), time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self._lock:
                    if self._connection is None:
                        self._open(False)
                    return self._transaction(begin, work, args)
            except (sqlite3.DatabaseError, Busy) as error:
                code = _code(error)
                if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                    if time.monotonic() > deadline:
                        raise Busy from error
                    pause = 0.001
                elif code not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or not (
                    pause := next(pauses, 0)
                ):
                    raise self._failure(error) from error
            time.sleep(pause)  # Without the lock, so that this process can read meanwhile.

    def write_at_once(self, begin: str | None, work: Callable[..., object], *args: Any) -> bool:
        """One try that waits for no lock, and leaves the `log` to be synced.

        False if it failed or would have had to wait, for `attempt` to try again and say why.
        """
        if not self._lock.acquire(blocking=False):
            return False
        try:
            # SQLite syncs the header of a new log, which a connection's first write may have to make.
            if self._connection is None or not self._commits or self._needs_checkpoint():
                return False
            self._transaction(begin, work, args, is_full=False)
            self.log.written += 1
            return True
        except Exception:
            return False
        finally:
            self._lock.release()

    @property
    def is_synced(self) -> bool:
        """Whether all that `write_at_once` wrote is on disk."""
        return self.log.synced == self.log.written

    def offload_sync(self) -> InThread:
        """Sync the log on the database's own thread. It may raise what `attempt` does."""
        return InThread(self._sync, pool=self._thread)

    def _sync(self) -> None:
        if not self.log.sync():
            self.attempt("BEGIN IMMEDIATE", lambda db: None)  # Which first empties the log.

    def impatience(self, since: float) -> Exception | None:
        """The error to raise, if the file has been busy too long since that monotonic time."""
        why = f"(it is locked): another program has held it for {BUSY_SECONDS:g} s; end its transaction"
        return self.refusal(why) if time.monotonic() - since > BUSY_SECONDS else None

    def refusal(self, why: str) -> Exception:
        """The error that says `why` the file cannot be used."""
        return self._schema.error(f"cannot use the {self._schema.noun} {self.path} {why}")

    def beside(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that makes files beside this one."""
        try:
            return function(*args)
        except OSError as error:
            raise self.refusal(f"({error}): it needs a writable folder on a local disk") from error

    def close(self) -> None:
        """Close the connection. The next transaction opens another."""
        with self._lock:
            self.log.close()
            if self._connection is not None:
                # The last to close checkpoints and deletes the log, but not while we say that it is in use.
                if lock_bytes(self._fds[0], EXCLUSIVE, _WRITER, 2):
                    lock_bytes(self._fds[0], FREE, *_IN_USE)
                self._connection.close()
                self._connection = None
            while self._fds:
                lock_bytes(self._fds[-1], FREE, 0, 0)  # A child on its way to `exec` shares the description.
                os.close(self._fds.pop())

    def __del__(self) -> None:
        self.close()

    def _patiently(self, function: Callable[[], T]) -> T:
        since = time.monotonic()
        while True:
            try:
                return function()
            except Busy:
                if refusal := self.impatience(since):
                    raise refusal from None
                time.sleep(0.002)

    def _transaction(
        self, begin: str | None, work: Callable[..., T], args: tuple[Any, ...], *, is_full: bool = True
    ) -> T:
        connection, fd = self._connection, self._fds[0]
        assert connection is not None
        kind, byte = (SHARED, _READERS) if begin == "BEGIN" else (EXCLUSIVE, _WRITER)
        if not lock_bytes(fd, kind, byte):
            raise Busy
        try:
            if byte == _WRITER:
                if is_full is not self._is_full:
                    connection.execute(f"PRAGMA synchronous = {'FULL' if is_full else 'NORMAL'}")
                    self._is_full = is_full
                if is_full and self._needs_checkpoint():
                    self._checkpoint(connection, fd)
                self._commits += 1
            with connection:
                if begin:
                    connection.execute(begin)
                return work(connection, *args)
        except sqlite3.OperationalError as error:
            # That sync also covered the commits that were left unsynced, by this process or another.
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_FSYNC:
                self.log.is_torn = True
            raise
        finally:
            lock_bytes(fd, FREE, _WRITER, 2)

    def _needs_checkpoint(self) -> bool:
        if self._commits >= _COMMITS_PER_CHECKPOINT or self.log.is_torn:
            return True
        return self._commits % 10 == 0 and self.log.size() > _LOG_BYTES

    def _checkpoint(self, connection: Connection, fd: int) -> None:
        """Nothing may be added to a torn log, since recovery would stop at the gap."""
        if lock_bytes(fd, EXCLUSIVE, _READERS):
            mode = "TRUNCATE" if self.log.is_torn else "PASSIVE"
            ((is_blocked, _, _),) = connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
            lock_bytes(fd, FREE, _READERS)
            self._commits = 0
            if mode == "TRUNCATE" and not is_blocked:
                self.log.emptied()
        if self.log.is_torn:
            raise Busy

    def _open(self, create: bool) -> None:
        with self._lock:
            folder = None
            try:
                if create:
                    os.makedirs(os.path.dirname(self.path), exist_ok=True)
                if not (os.path.exists(self.path) and os.path.getsize(self.path)):
                    folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
                    fcntl.flock(folder, fcntl.LOCK_EX)  # A file that is being made is empty for a moment.
                    self._refuse_if_emptied()
                self._fds.append(os.open(self.path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600))
                self._connect(self._fds[0])
            except BaseException as error:
                self.close()
                if isinstance(error, OSError):
                    raise self.refusal(f"({error.strerror}): {_ADVICE[sqlite3.SQLITE_CANTOPEN]}") from error
                if isinstance(error, sqlite3.DatabaseError):
                    raise Busy if _code(error) == sqlite3.SQLITE_BUSY else self._failure(error) from error
                raise
            finally:
                if folder is not None:
                    fcntl.flock(folder, fcntl.LOCK_UN)
                    os.close(folder)

    def _refuse_if_emptied(self) -> None:
        traces = [self.path + ending for ending in ("-wal", "-shm", *self._schema.traces)]
        used = next(filter(os.path.exists, traces), None)
        if used and os.path.exists(self.path) and not os.path.getsize(self.path):
            raise self.refusal(
                f"(it is empty, but {used} shows that it was in use): restore it from a backup; "
                "or delete it to start afresh, which repeats whatever it had recorded"
            )

    def _connect(self, fd: int) -> None:
        if not lock_bytes(fd, SHARED, _READERS):
            raise Busy
        uri = f"file:{quote(os.fsencode(self.path))}?mode=rw"
        db = sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
        self._connection, self._commits, self._is_full = db, 0, True
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # On macOS, fsync alone stops at the drive's cache.
        db.execute("PRAGMA wal_autocheckpoint = 0")
        db.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        if not (version := self._version(db)):
            os.chmod(self.path, 0o600)  # SQLite gives its other files the same mode.
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise self.refusal("(SQLite cannot keep a write-ahead log there): put it on a local disk")
        self._version(db)  # A read, which makes the `-wal` and the `-shm`.
        self.log.open(f"{self.path}-wal")
        self._fds.append(os.open(f"{self.path}-shm", os.O_RDONLY))
        if not (lock_bytes(fd, SHARED, *_IN_USE) and lock_bytes(self._fds[1], SHARED, *_INDEX_IN_USE)):
            raise Busy
        lock_bytes(fd, FREE, _READERS)
        if version != self._schema.version:
            self._transaction("BEGIN IMMEDIATE", self._upgrade, ())

    def _upgrade(self, db: Connection) -> None:
        schema = self._schema
        if version := self._version(db):  # Another process may have come first.
            for old in range(version, schema.version):
                schema.migrations[old](db, self.path)
        else:
            for statement in schema.tables.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {schema.application_id}")
        db.execute(f"PRAGMA user_version = {schema.version}")

    def _version(self, db: Connection) -> int:
        """0 for a blank file. Raises, before anything is written, for one that is not ours to use."""
        application, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (
            application or version or tables or os.path.getsize(self.path) == 1
        ):  # SQLite ignores 1 byte.
            return 0
        if application != self._schema.application_id:
            why = f"(it is another program's file, not a taktio {self._schema.noun}): name a different file"
            raise self.refusal(why)
        if version > (known := self._schema.version):
            raise self.refusal(
                f"(its format is {version}, newer than this release's {known}): upgrade taktio"
            )
        return int(version)

    def _failure(self, error: Exception) -> Exception:
        damaged = f"it is damaged, or is not a taktio {self._schema.noun}; restore a backup, or name another"
        return self.refusal(f"({error}): {_ADVICE.get(_code(error), damaged)}")


def _code(error: Exception) -> int:
    return sqlite3.SQLITE_BUSY if isinstance(error, Busy) else getattr(error, "sqlite_errorcode", 0) & 0xFF


# Neither our locks nor SQLite's record of its own may cross a fork.
_all: WeakSet[Database] = WeakSet()
_held: list[Database] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _held.extend(_all)
    for database in _held:
        database._lock.acquire()
        database.close()


def _after_fork(*, in_child: bool = False) -> None:
    while _held:
        if in_child:
            _held[-1]._thread = ThreadPool(1)
            _held[-1].log.after_fork()
        _held.pop()._lock.release()
    _forking.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=partial(_after_fork, in_child=True)
)
