"""What the runs of one store on one loop share: their commits, and listening for news.

One transaction is under way at a time, on the database's thread. Whatever is handed in meanwhile goes into
the next, so the more runs there are, the fewer syncs each pays for. The work belongs to no task: cancelling
a run cannot hold up the others' commit.

Under `Exec`, when the loop has nothing else ready or in flight but long timers, it commits on its own
thread. To go to another and back costs as much as a fast disk's sync. It never waits for a lock there.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from math import inf
from sqlite3 import Connection
from typing import Any

from taktio import Event, ops, shield
from taktio.core.lowlevel import Host, current_host
from taktio.durable.errors import StoreError
from taktio.durable.guest import BackgroundOp, ScheduledCall
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Busy, Database
from taktio.durable.sqlite.locks import FileLock, Listener
from taktio.hosts.loops import is_blocking

Job = Callable[[Connection], Any]

_LONG_SECONDS = 10.0  # Beside a timer this long, one sync's delay is nothing.

_committers: dict[tuple[Database, object], Committer] = {}
os.register_at_fork(after_in_child=_committers.clear)


class _Commit:
    def __init__(self, rows: list[tuple[Any, ...]], jobs: Sequence[Job], since: float) -> None:
        self.rows = rows
        self.jobs = jobs
        self.since = since  # When it began to wait; minus infinity if it is not to wait for a locked store.
        self.outcome: tuple[Any, BaseException | None] | None = None
        self.done = Event()


class Committer:
    def __init__(self, database: Database, lock: FileLock, host: Host) -> None:
        self._database = database
        self._host = host
        self._runs: dict[int, dict[FileLock, Callable[[], None]]] = {}  # By byte, which servers share.
        self._waiting: list[_Commit] = []
        self._writing: list[_Commit] = []
        self._loop = host.io_loop()
        self._is_blocking = is_blocking(self._loop)
        self._gathering = ScheduledCall(self._loop, self._gathered)
        self._listener = database.beside(Listener, lock)
        self._silent = Event()
        self._listening = BackgroundOp(host, ops.Ready(self._listener.fd), self._heard)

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
            self._loop.withdraw(self._listening)
            self._host.request_tick()
            try:
                await shield(self._silent.wait())
            finally:
                self._listener.close()

    async def commit(
        self, rows: list[tuple[Any, ...]], jobs: Sequence[Job] = (), hurried: bool = False
    ) -> Any:
        """Save rows of `steps`, then do jobs, all in one transaction. Gives the last job's result.

        One that is `hurried` or cancelled gives up on a locked store. Even so it waits to know its end, or
        it could be written after the run has passed to another owner.
        """
        commit = _Commit(rows, jobs, -inf if hurried else time.monotonic())
        self._waiting.append(commit)
        if not self._writing:
            if jobs or self._is_blocking or len(self._runs) > 1:  # Others may be about to hand in theirs.
                self._gathering.ask()
                self._host.request_tick()
            else:
                self._write()
        try:
            await commit.done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            commit.since = -inf
            await shield(commit.done.wait())
            raise
        result, error = commit.outcome  # type: ignore[misc]
        if error is not None:
            raise StoreError(str(error)) from error  # Each run needs a traceback of its own.
        return result

    def _gathered(self) -> None:
        self._write(here=self._is_blocking and self._gathering.is_alone and self._is_idle())

    def _is_idle(self) -> bool:
        return all(
            token is self._listening or (type(token.op) is ops.Sleep and token.op.seconds >= _LONG_SECONDS)
            for token in self._loop.outstanding()
        )

    def _write(self, *, here: bool = False) -> None:
        if not self._waiting or self._writing:
            return
        batch = self._waiting
        rows = [row for commit in batch for row in commit.rows]
        # One statement is its own transaction, and so waits for the GIL less often.
        is_simple = len(rows) <= tables.ROWS_MAX and not any(commit.jobs for commit in batch)
        transaction = None if is_simple else "BEGIN IMMEDIATE", _apply, rows, batch
        results = self._database.attempt_at_once(*transaction) if here else None
        self._writing, self._waiting = batch, []
        if results is None:
            BackgroundOp(self._host, self._database.offload(*transaction), self._written)
        else:
            self._pass_on_news()  # A stop that came meanwhile must be heard before the next effect.
            self._written(results, None)

    def _written(self, results: Any, error: BaseException | None) -> None:
        batch, self._writing = self._writing, []
        for index, commit in enumerate(batch):
            if not isinstance(error, Busy):
                commit.outcome = results and results[index], error
            elif (refusal := self._database.impatience(commit.since)) is not None:
                commit.outcome = None, refusal
            else:
                continue
            commit.done.set()
        self._waiting[:0] = [commit for commit in batch if commit.outcome is None]
        self._write()

    def _heard(self, _: None, error: BaseException | None) -> None:
        if error is not None or not self._runs:
            return self._silent.set()
        self._pass_on_news()
        self._listening = BackgroundOp(self._host, ops.Ready(self._listener.fd), self._heard)

    def _pass_on_news(self) -> None:
        for byte in self._listener.read():
            for on_news in self._runs.get(byte, {}).values():
                on_news()


def _apply(db: Connection, rows: list[tuple[Any, ...]], batch: list[_Commit]) -> list[Any]:
    tables.save(db, rows)
    return [[job(db) for job in commit.jobs][-1] if commit.jobs else None for commit in batch]
