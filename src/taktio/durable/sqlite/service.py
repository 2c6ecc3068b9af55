"""Serving a store: finding the runs that can go on, and driving them.

Servers need no agreement among themselves. Each tries for a run's lock, and one gets it.
"""

from __future__ import annotations

import errno
import logging
import time
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import Any, NamedTuple

from taktio import Event, Handle, ops, shield, timeout
from taktio._guard import backoff, scrub
from taktio.core.lowlevel import Bound, Submission, current_host
from taktio.durable.entrypoints import borrowed_file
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
_PASSING = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO

logger = logging.getLogger("taktio.durable")


def servers_lock(store: str) -> FileLock:
    """Nobody holds it. Its news is that some run can go on."""
    return store_lock(store, "")


class _Setback(NamedTuple):
    """A run that this server passes over, as long as it is the same run with the same code."""

    mark: object
    tries: int  # In a row.
    until: float


def _mark(run: RunRow) -> object:
    # Servers of different releases that all diverge each record their own script.
    return run.salt, run.function, run.status == "diverged" or run.script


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
        self._setbacks: dict[str, _Setback] = {}
        self._borrowed: set[str] = set()  # The files that have been warned of.
        self._next_suspect = self._next_review = 0.0
        self._news = Event()
        self._exit: BaseException | None = None

    async def serve(self) -> None:
        try:
            await self._serve()
        except (CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # Nobody may look at its task until the process ends.
            logger.error("the server of %s has ended: %s", self._database.path, _told(error))
            raise

    async def _serve(self) -> None:
        bell = servers_lock(self._database.path)
        committer, is_abandoned = Committer.join(self._database, bell, lambda: self._news.set()), False
        try:
            while self._exit is None:
                self._news, pause = Event(), POLL_SECONDS
                try:
                    pause = min(pause, await self._take_runs())
                except (StoreError, OSError) as error:
                    logger.error("the server cannot look for runs, and will try again: %s", _told(error))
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
        if self._setbacks and time.monotonic() >= self._next_review:
            await self._review_setbacks()
        if (room := min(self._limit - len(self._tasks), _PAGE)) <= 0:
            return inf
        now = time.time()
        passed_over = {*self._tasks, *[id for id, setback in self._setbacks.items() if setback.until > now]}
        calls, due = await self._database.transact(
            _unattended, self._database.path, passed_over, room, now, now >= self._next_suspect, write=False
        )
        if any(run.deaths >= _SUSPECT_DEATHS for run, _ in calls):
            self._next_suspect = now + POLL_SECONDS
        with Bound(SERVED, self._served):
            for run, arguments in calls:
                ended = partial(self._ended, run)
                self._tasks[run.id] = self._host.spawn(self._drive(run, arguments), ended)
        return 0.0 if len(calls) == room else float(due - time.time())

    async def _review_setbacks(self) -> None:
        self._next_review, setbacks = time.monotonic() + POLL_SECONDS, dict(self._setbacks)
        for id in await self._database.transact(_changed, self._database.path, setbacks, write=False):
            if self._setbacks.get(id) is setbacks[id]:
                del self._setbacks[id]

    async def _drive(self, run: RunRow, arguments: bytes | None) -> None:
        try:
            op = self._load(run, arguments)
        except (Exception, SystemExit) as error:
            if getattr(error.__cause__ or error, "errno", None) in _PASSING:
                return self._set_back(run, error)
            self._setbacks[run.id] = _Setback(_mark(run), 0, inf)  # Another server may have its code.
            return logger.warning("this server leaves run %r alone: %s", run.id, scrub(str(error)))
        if (file := borrowed_file(op.function)) and file not in self._borrowed:
            self._borrowed.add(file)
            logger.warning(
                "%s is not in this server's own code, so run %r and others like it use %s, where they began; "
                "if that is an old release, keep the function under its old name until they have ended",
                *(run.function, run.id, file),
            )
        op.is_served = True
        try:
            await op
        except (Exception, SystemExit) as error:
            if not (isinstance(error, (AlreadyRunning, Parked, Stopped)) and error.run_id == run.id):
                run.status = "interrupted"
                with suppress(StoreError, OSError, NotFound):
                    run = await self._database.transact(tables.find, run.id, write=False)
                return self._set_back(run, error)
        self._setbacks.pop(run.id, None)

    def _set_back(self, run: RunRow, error: BaseException) -> None:
        last = self._setbacks.pop(run.id, None)
        if run.status not in FINAL:
            tries = 1 + (last.tries if last else 0)
            # Only other code can mend a run that has diverged.
            pause = inf if run.status == "diverged" else backoff(tries, RuntimeError())
            self._setbacks[run.id] = _Setback(_mark(run), tries, time.time() + pause)
        logger.warning("run %r is %s: %s", run.id, run.status, _told(error))

    def _ended(self, run: RunRow, task: Handle[Any]) -> None:
        del self._tasks[run.id]
        if not task.cancelled():
            self._exit = self._exit or task.exception()
        elif not self._served.is_paused:
            run.status = "interrupted"
            self._set_back(run, CancelledError("raised by the run itself, not by a cancellation"))
        self._news.set()

    async def _close(self, leave: Callable[[], Awaitable[None]]) -> None:
        """Let the effects in flight end, and start no more: one that is cut short may need a person."""
        self._served.is_paused, deadline = True, time.monotonic() + self._grace
        # Each is asked, as that is what holds back its queued steps.
        while False in [each.pause() for each in list(self._served.drivers)] and time.monotonic() < deadline:
            await Submission(ops.Sleep(_DRAIN_POLL_SECONDS))
        for task in list(self._tasks.values()):
            task.cancel()
        while self._tasks:
            self._news = Event()
            await self._news.wait()
        for driver in list(self._served.drivers):  # Children that plain steps drive, on their threads.
            driver.machine.halt = driver.machine.halt or CancelledError()
            driver.notify_threadsafe()
        await leave()


def _told(error: BaseException) -> str:
    return f"{type(error).__name__}: {scrub(str(error))}"


def _changed(db: Connection, path: str, setbacks: dict[str, _Setback]) -> list[str]:
    """The runs that have ended, or are no longer what they were when they were set back."""

    def is_same(id: str, mark: object) -> bool:
        try:
            run = tables.find(db, id)
        except NotFound:
            return False
        if run.status == "running" and store_lock(path, id).locked():  # It may be about to diverge again.
            return True
        return run.status not in FINAL and _mark(run) == mark

    return [id for id, setback in setbacks.items() if not is_same(id, setback.mark)]


def _unattended(
    db: Connection, path: str, passed_over: set[str], most: int, now: float, takes_suspect: bool
) -> tuple[list[tuple[RunRow, bytes | None]], float]:
    """The oldest runs that could go on and have no owner, and when the next parked one is due."""
    found = []
    ids = (
        "SELECT serial FROM runs WHERE status IN ('ready', 'interrupted', 'running', 'diverged') "
        "UNION ALL SELECT serial FROM runs WHERE status = 'parked' AND wake_at <= ?"
    )
    # The suspect with the fewest deaths comes first here, and then takes its place by age among the others.
    order = f"deaths < {_SUSPECT_DEATHS}, max(deaths, {_SUSPECT_DEATHS}), serial"
    query = f"SELECT serial, id, deaths FROM runs WHERE serial IN ({ids}) AND {_FREE} ORDER BY {order}"
    room = most
    for serial, id, deaths in db.execute(query, (now,)):
        is_suspect = deaths >= _SUSPECT_DEATHS
        if (takes_suspect or not is_suspect) and id not in passed_over and not store_lock(path, id).locked():
            found.append((serial, id))
            takes_suspect, room = False, room - (not is_suspect)
            if not room:
                break
    calls = [(run := tables.find(db, id), tables.arguments(db, run)) for _, id in sorted(found)[:most]]
    (due,) = db.execute("SELECT min(wake_at) FROM runs WHERE status = 'parked' AND wake_at > ?", (now,))
    return calls, due[0] or inf
