"""What the runs of one store on one loop share: commits, and the bell.

One commit is under way at a time, on a thread. Whatever is handed in meanwhile goes into the next,
so the more runs there are, the fewer syncs each pays for. The work belongs to no task: cancelling a
run cannot hold up the others' commit.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from taktio import Event, ops, shield
from taktio.core.lowlevel import Host, Waiters, current_host
from taktio.durable.errands import Errand, Soon
from taktio.durable.errors import StoreError
from taktio.durable.owners import Owners
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Database
from taktio.ops.threads import InThread

Job = Callable[[Connection], Any]

_desks: dict[tuple[Database, object], Desk] = {}
os.register_at_fork(after_in_child=_desks.clear)


class _Batch:
    def __init__(self) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.jobs: list[Job] = []
        self.results: list[Any] = []
        self.error: BaseException | None = None
        self.done = Waiters()

    def apply(self, db: Connection) -> list[Any]:
        tables.save(db, self.rows)
        return [job(db) for job in self.jobs]


class Desk:
    def __init__(self, database: Database, owners: Owners, host: Host) -> None:
        self._database = database
        self._host = host
        self._listeners: dict[int, Callable[[], None]] = {}
        self._filling: _Batch | None = None
        self._writing: _Batch | None = None
        self._gathering = Soon(host.io_loop(), self._write)
        self._bell, self._fd = owners.hang_bell()
        self._silent = Event()
        self._listening = Errand(host, ops.Ready(self._fd), self._rung)

    @classmethod
    def join(cls, database: Database, owners: Owners, place: int, listener: Callable[[], None]) -> Desk:
        host = current_host()
        key = database, host.io_loop()
        desk = _desks.get(key) or _desks.setdefault(key, cls(database, owners, host))
        desk._listeners[place] = listener
        return desk

    def leave(self, place: int) -> bool:
        """Whether that was the last run, which must then `close`."""
        del self._listeners[place]
        if not self._listeners:
            del _desks[self._database, self._host.io_loop()]
        return not self._listeners

    async def close(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._bell)
        self._host.io_loop().withdraw(self._listening)
        self._host.request_tick()
        try:
            await shield(self._silent.wait())
        finally:
            os.close(self._fd)

    async def commit(self, rows: list[tuple[Any, ...]], jobs: Sequence[Job] = ()) -> Any:
        """Save rows of `steps`, then do jobs, all in one transaction. Gives the last job's result."""
        batch = self._filling = self._filling or _Batch()
        batch.rows += rows
        batch.jobs += jobs
        last = len(batch.jobs) - 1
        if self._writing is None:
            if jobs or len(self._listeners) > 1:  # Other runs may be about to hand in theirs.
                self._gathering.ask()
                self._host.request_tick()
            else:
                self._write()
        await batch.done
        if batch.error is not None:
            raise StoreError(str(batch.error)) from batch.error  # Each run needs a traceback of its own.
        return batch.results[last] if jobs else None

    def _write(self) -> None:
        if self._writing is None and (batch := self._filling) is not None:
            self._writing, self._filling = batch, None
            write = self._database.write
            Errand(self._host, InThread(write, batch.apply), self._written)

    def _written(self, results: Any, error: BaseException | None) -> None:
        batch, self._writing = self._writing, None
        assert batch is not None
        batch.results, batch.error = results, error
        batch.done.wake_all()
        self._write()

    def _rung(self, _: None, error: BaseException | None) -> None:
        if error is not None or not self._listeners:
            self._silent.set()
            return
        with suppress(BlockingIOError):
            data = os.read(self._fd, 1 << 16)
            for start in range(0, len(data), 8):
                if listener := self._listeners.get(int.from_bytes(data[start : start + 8])):
                    listener()
        self._listening = Errand(self._host, ops.Ready(self._fd), self._rung)
