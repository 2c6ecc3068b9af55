"""Serving a store: finding the runs that can go on, and driving them.

Servers need no agreement among themselves. Each tries for a run's lock, and one gets it.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import Any

from taktio import Event, Handle, ops, shield, timeout
from taktio._guard import backoff, scrub
from taktio.core.lowlevel import Bound, Submission, current_host
from taktio.durable.errors import AlreadyRunning, NotFound, Parked, Stopped, StoreError
from taktio.durable.records import FINAL
from taktio.durable.run.store import RunOp
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.commits import Committer
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.driver import SERVED, Served
from taktio.durable.sqlite.locks import FileLock, store_lock
from taktio.durable.sqlite.tables import RunRow

POLL_SECONDS = 1.0  # Nobody announces an owner's death.
_DRAIN_POLL_SECONDS = 0.02
_PAGE = 256
# Runs that have died together so often are taken one at a time, or the culprit would drag the others down.
_SUSPECT_DEATHS = 2
# A child is driven by its parent, and a loop's attempt by its loop.
_FREE = "NOT is_child AND function NOT LIKE 'taktio.loops.%'"

logger = logging.getLogger("taktio.durable")


def servers_lock(store: str) -> FileLock:
    """Nobody holds it. Its news is that some run can go on."""
    return store_lock(store, "")


class Server:
    """`load` makes the program that resumes a run, from its row and its arguments."""

    def __init__(
        self, database: Database, load: Callable[[RunRow, bytes | None], RunOp[Any]], limit: int, grace: float
    ) -> None:
        self._database = database
        self._load = load
        self._limit = limit
        self._grace = grace
        self._host = current_host()
        self._tasks: dict[str, Handle[Any]] = {}
        self._served = Served()
        self._setbacks: dict[str, tuple[int, float]] = {}  # How many in a row, and when to try again.
        self._next_suspect = 0.0
        self._news = Event()
        self._exit: BaseException | None = None

    async def serve(self) -> None:
        bell = servers_lock(self._database.path)
        committer, is_abandoned = Committer.join(self._database, bell, lambda: self._news.set()), False
        try:
            while self._exit is None:
                self._news, pause = Event(), POLL_SECONDS
                try:
                    pause = min(pause, await self._take_runs())
                except StoreError as error:
                    logger.error("%s", error)
                with suppress(TimeoutError):
                    async with timeout(max(pause, 0.0)):
                        await self._news.wait()
            raise self._exit
        except GeneratorExit:
            is_abandoned = True
            raise
        finally:
            if not is_abandoned:
                await shield(self._close(partial(committer.leave, bell)))

    async def _take_runs(self) -> float:
        """Begin as many as there is room for. Gives the seconds until the next is due."""
        if (room := min(self._limit - len(self._tasks), _PAGE)) <= 0:
            return inf
        now = time.time()
        passed_over = {*self._tasks, *[id for id, (_, until) in self._setbacks.items() if until > now]}
        calls, due = await self._database.transact(
            _unattended, self._database.path, passed_over, room, now, now >= self._next_suspect, write=False
        )
        if any(run.deaths >= _SUSPECT_DEATHS for run, _ in calls):
            self._next_suspect = now + POLL_SECONDS
        with Bound(SERVED, self._served):
            for run, arguments in calls:
                ended = partial(self._ended, run.id)
                self._tasks[run.id] = self._host.spawn(self._drive(run, arguments), ended)
        return 0.0 if len(calls) == room else float(due - time.time())

    async def _drive(self, run: RunRow, arguments: bytes | None) -> None:
        run_id = run.id
        try:
            op = self._load(run, arguments)
        except (Exception, SystemExit) as error:  # Another server may have its code.
            self._setbacks[run_id] = 0, inf
            return logger.warning("this server leaves run %r alone: %s", run_id, scrub(str(error)))
        op.is_served = True
        try:
            await op
        except (Exception, SystemExit) as error:
            if not (isinstance(error, (AlreadyRunning, Parked, Stopped)) and error.run_id == run_id):
                return await self._note_setback(run_id, error)
        self._setbacks.pop(run_id, None)

    async def _note_setback(self, run_id: str, error: BaseException) -> None:
        count = self._setbacks.get(run_id, (0, 0.0))[0] + 1
        self._setbacks[run_id] = count, time.time() + backoff(count, RuntimeError())
        status = "interrupted"
        with suppress(StoreError, NotFound):
            status = (await self._database.transact(tables.find, run_id, write=False)).status
        if status in FINAL:
            del self._setbacks[run_id]
        elif status == "diverged":  # Only other code can mend that.
            self._setbacks[run_id] = count, inf
        logger.warning("run %r is %s: %s: %s", run_id, status, type(error).__name__, scrub(str(error)))

    def _ended(self, run_id: str, task: Handle[Any]) -> None:
        del self._tasks[run_id]
        if not task.cancelled():
            self._exit = self._exit or task.exception()
        self._news.set()

    async def _close(self, leave: Callable[[], Awaitable[None]]) -> None:
        """Let the effects in flight end, and start no more: one that is cut short may need a person."""
        self._served.is_paused, deadline = True, time.monotonic() + self._grace
        while time.monotonic() < deadline and any(driver.is_busy for driver in self._served.drivers):
            await Submission(ops.Sleep(_DRAIN_POLL_SECONDS))
        for task in list(self._tasks.values()):
            task.cancel()
        while self._tasks:
            self._news = Event()
            await self._news.wait()
        await leave()


def _unattended(
    db: Connection, path: str, passed_over: set[str], most: int, now: float, takes_suspect: bool
) -> tuple[list[tuple[RunRow, bytes | None]], float]:
    """The oldest runs that could go on and have no owner, and when the next parked one is due."""
    calls = []
    ids = (
        "SELECT serial FROM runs WHERE status IN ('ready', 'interrupted', 'running', 'diverged') "
        "UNION ALL SELECT serial FROM runs WHERE status = 'parked' AND wake_at <= ?"
    )
    query = f"SELECT id, deaths FROM runs WHERE serial IN ({ids}) AND {_FREE} ORDER BY deaths, serial"
    for id, deaths in db.execute(query, (now,)):
        if deaths >= _SUSPECT_DEATHS and not takes_suspect:
            break
        if id not in passed_over and not store_lock(path, id).locked():
            takes_suspect &= deaths < _SUSPECT_DEATHS
            calls.append((run := tables.find(db, id), tables.arguments(db, run)))
            if len(calls) == most:
                break
    (due,) = db.execute("SELECT min(wake_at) FROM runs WHERE status = 'parked' AND wake_at > ?", (now,))
    return calls, due[0] or inf
