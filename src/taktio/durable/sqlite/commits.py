"""What the runs of one store on one loop share: their commits, and listening for news.

A commit is written, which outlives the process, and then synced, which outlives the machine. Each stage takes
all that was handed in while it was busy, so the more runs there are, the less each pays. The work belongs to
no task: cancelling a run cannot hold up the others' commit.

Writing goes only as far as the kernel's cache, and costs less than a trip to another thread. So the loop does
it, unless it is large or would wait for a lock or a checkpoint. Syncing waits for the disk, so the database's
thread does it, unless the loop is that of `Exec` and has nothing else ready or in flight but long timers.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from math import inf
from sqlite3 import Connection
from typing import Any

from taktio import Event, shield
from taktio.core.op import Host, Op, current_host
from taktio.core.timers import Alarm, Sleep
from taktio.core.token import Token
from taktio.durable.errors import StoreError
from taktio.durable.guest import BackgroundOp, ScheduledCall
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Busy, Database
from taktio.durable.sqlite.locks import FileLock, Listener
from taktio.hosts.loops import is_blocking
from taktio.ops import Ready

Job = Callable[[Connection], Any]

SYNC_SECONDS = 0.1  # The longest that `sync_soon` waits for another's sync to share.
_LONG_SECONDS = 10.0  # Beside a timer this long, one sync's delay is nothing.
_SMALL_BYTES = 1 << 18

_committers: dict[tuple[Database, object], Committer] = {}
os.register_at_fork(after_in_child=_committers.clear)


class Commit(Op[Any]):
    """Rows of `steps` to save, and then jobs to do, in one transaction. Awaited, it gives the last's result.

    One that is `hurried` or cancelled gives up on a locked store. Even so it waits to know its end, or it
    could be written after the run has passed to another owner. `size` is that of its values, in bytes.
    """

    def __init__(
        self,
        committer: Committer,
        rows: Sequence[tuple[Any, ...]],
        jobs: Sequence[Job],
        size: int = 0,
        is_synced: bool = True,
        hurried: bool = False,
    ) -> None:
        self._committer = committer
        self.rows = rows
        self.jobs = jobs
        self.size = size
        self.is_synced = is_synced
        self.since = -inf if hurried else time.monotonic()  # When it began to wait for a locked store.
        self.is_done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.token: Token | None = None

    def __await__(self) -> Any:
        try:
            self._committer.hand_in(self)
            if not self.is_done:
                token = self.token = current_host().token(self)
                token.owner = self
                return token.wait()
        except BaseException as interruption:  # Raised here, a compiled `await` would make it a `TypeError`.
            self.error, self.token = interruption, None
        return self._outcome().__await__()

    async def _outcome(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result

    def end(self, failure: BaseException | None) -> None:
        self.is_done = True
        if failure is not None:
            self.error = StoreError(str(failure))  # Each run needs a traceback of its own.
            self.error.__cause__ = failure
        if self.token is not None:
            token, self.token = self.token, None
            token.settle(self.result, self.error)

    def withdraw(self, token: Token) -> None:
        self.since = -inf

    def undo(self, result: Any) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        return {"name": "a commit"}


class Committer:
    def __init__(self, database: Database, lock: FileLock, host: Host) -> None:
        self._database = database
        self._host = host
        self._runs: dict[int, dict[FileLock, Callable[[], None]]] = {}  # By byte, which servers share.
        self._unwritten: list[Commit] = []
        self._writing: list[Commit] = []  # On the database's thread.
        self._unsynced: list[Commit] = []
        self._syncing: list[Commit] = []
        self._alarm: Alarm | None = None
        self._loop = host.io_loop()
        self._is_blocking = is_blocking(self._loop)
        self._gathering = ScheduledCall(self._loop, self._gathered)
        self._listener = database.beside(Listener, lock)
        self._silent = Event()
        self._listening = BackgroundOp(host, Ready(self._listener.fd), self._heard)

    @classmethod
    def join(cls, database: Database, lock: FileLock, on_news: Callable[[], None]) -> Committer:
        """The committer for the run whose lock is held, or for a server."""
        host = current_host()
        key = database, host.io_loop()
        committer = _committers.get(key) or _committers.setdefault(key, cls(database, lock, host))
        committer._runs.setdefault(lock.byte, {})[lock] = on_news
        return committer

    async def leave(self, lock: FileLock) -> None:
        del self._runs[lock.byte][lock]
        if not self._runs[lock.byte]:
            del self._runs[lock.byte]
        if not self._runs:
            del _committers[self._database, self._loop]
            if self._alarm is not None:  # A run's last commit is synced.
                self._alarm.cancel()
            self._loop.withdraw(self._listening)
            self._host.request_tick()
            try:
                await shield(self._silent.wait())
            finally:
                self._listener.close()

    def hand_in(self, commit: Commit) -> None:
        self._unwritten.append(commit)
        if len(self._runs) == 1:  # Otherwise the others may be about to hand in theirs.
            self._write()
        if not commit.is_done:
            self._gathering.ask()
            self._host.request_tick()

    def sync_soon(self) -> None:
        """See that what has been written is synced, if no commit does that first."""
        if self._alarm is None:
            self._alarm = Alarm(self._host, Sleep(SYNC_SECONDS), self._rung)

    def _rung(self, _: object) -> None:
        self._alarm = None
        if self._unwritten or self._writing:  # What it was set for may be among them.
            self.sync_soon()
        if not self._database.is_synced:
            self._unsynced.append(Commit(self, (), ()))
            self._sync()

    def _gathered(self) -> None:
        here = self._is_blocking and self._gathering.is_alone and self._is_idle()
        self._write()
        self._sync(here and not self._loop.ready)

    def _is_idle(self) -> bool:
        for token in self._loop.outstanding():
            is_far = type(token.op) is Sleep and token.op.seconds >= _LONG_SECONDS
            if not (is_far or token is self._listening or token is self._alarm):
                return False
        return True

    def _write(self) -> None:
        if self._writing or not self._unwritten:
            return
        batch = self._unwritten
        rows: list[tuple[Any, ...]] = []
        size = jobs = 0
        for commit in batch:
            rows += commit.rows
            size += commit.size
            jobs += len(commit.jobs)
        # One statement is its own transaction, and so waits for the GIL less often.
        is_simple = not jobs and tables.is_one_statement(rows)
        transaction = None if is_simple else "BEGIN IMMEDIATE", _apply, rows, batch
        is_written = size <= _SMALL_BYTES and self._database.write_at_once(*transaction)
        self._writing, self._unwritten = batch, []
        if is_written:
            self._written(None)
        else:
            BackgroundOp(self._host, self._database.offload(*transaction), self._written_there)

    def _written_there(self, _: object, error: BaseException | None) -> None:
        self._written(error)
        self._write()
        self._sync()

    def _written(self, error: BaseException | None) -> None:
        batch, self._writing = self._writing, []
        if error is not None:
            self._unwritten[:0] = self._patient_among(batch, error)
            return
        is_behind = not self._database.is_synced
        for commit in batch:
            if commit.is_synced and is_behind:
                self._unsynced.append(commit)
            else:
                commit.end(None)

    def _sync(self, here: bool = False) -> None:
        if self._syncing or not self._unsynced:
            return
        self._syncing, self._unsynced = self._unsynced, []
        if here and self._database.log.sync():
            self._pass_on_news()  # A stop that came meanwhile must be heard before the next effect.
            self._synced(None, None)
        else:
            BackgroundOp(self._host, self._database.offload_sync(), self._synced)

    def _synced(self, _: object, error: BaseException | None) -> None:
        batch, self._syncing = self._syncing, []
        if error is None:
            for commit in batch:
                commit.end(None)
        else:
            self._unsynced[:0] = self._patient_among(batch, error)
        self._sync()

    def _patient_among(self, batch: list[Commit], error: BaseException) -> list[Commit]:
        """Those that will try again after a failure. The others end with it."""
        patient = []
        for commit in batch:
            failure = self._database.impatience(commit.since) if isinstance(error, Busy) else error
            if failure is None:
                patient.append(commit)
            else:
                commit.end(failure)
        return patient

    def _heard(self, _: None, error: BaseException | None) -> None:
        if error is not None or not self._runs:
            return self._silent.set()
        self._pass_on_news()
        self._listening = BackgroundOp(self._host, Ready(self._listener.fd), self._heard)

    def _pass_on_news(self) -> None:
        for byte in self._listener.read():
            for on_news in self._runs.get(byte, {}).values():
                on_news()


def _apply(db: Connection, rows: list[tuple[Any, ...]], batch: list[Commit]) -> None:
    tables.save(db, rows)
    for commit in batch:
        for job in commit.jobs:
            commit.result = job(db)
