"""Serving a store: finding the runs that can go on, and driving them.

Servers need no agreement among themselves. Each tries for a run's lock, and one gets it.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import Any

from taktio import Handle, ops, shield, timeout
from taktio._guard import backoff, scrub
from taktio.core.lowlevel import Submission, Waiters, current_host
from taktio.durable.errors import AlreadyRunning, NotFound, Parked, Stopped, StoreError
from taktio.durable.guest import BackgroundOp
from taktio.durable.records import FINAL
from taktio.durable.run.store import RunOp
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.locks import FileLock, Listener, store_lock
from taktio.durable.sqlite.owner import SERVED, Owner

POLL_SECONDS = 1.0  # Nobody announces an owner's death.
_DRAIN_POLL_SECONDS = 0.02
_PAGE = 256
# A child is driven by its parent, and a loop's attempt by its loop.
_FREE = "parent IS NULL AND function NOT LIKE 'taktio.loops.%'"

logger = logging.getLogger("taktio.durable")


def servers_lock(store: str) -> FileLock:
    """Nobody holds it. Its news is that some run can go on."""
    return store_lock(store, "")


class Server:
    """`load` makes the program that resumes a run from its function's name, its file and its arguments."""

    def __init__(
        self,
        database: Database,
        load: Callable[[str, str, str | None, bytes | None], RunOp[Any]],
        limit: int,
        grace: float,
    ) -> None:
        self._database = database
        self._load = load
        self._limit = limit
        self._grace = grace
        self._host = current_host()
        self._tasks: dict[str, Handle[Any]] = {}
        self._owners: set[Owner] = set()  # Those of children too.
        self._setbacks: dict[str, tuple[int, float]] = {}  # How many in a row, and when to try again.
        self._wakeup = Waiters()
        self._has_news = False
        self._exit: BaseException | None = None
        self._listening: BackgroundOp | None = None
        self._is_closing = False

    async def serve(self) -> None:
        bell = servers_lock(self._database.path)
        try:
            listener = Listener(bell)
        except OSError as error:
            raise self._database.refusal(f"({error}): it needs a writable folder on a local disk") from error
        self._listen(listener, bell.byte)
        try:
            while self._exit is None:
                self._has_news, pause = False, POLL_SECONDS
                try:
                    pause = min(pause, await self._take_runs())
                except StoreError as error:
                    logger.error("%s", error)
                with suppress(TimeoutError):
                    async with timeout(max(pause, 0.0)):
                        while not self._has_news:
                            await self._wakeup
            raise self._exit
        except GeneratorExit:
            self._is_closing = True
            raise
        finally:
            try:
                if not self._is_closing:
                    await shield(self._close())
            finally:
                listener.close()

    def _listen(self, listener: Listener, byte: int) -> None:
        def heard(_: None, error: BaseException | None) -> None:
            self._listening = None
            if error is None and not self._is_closing:
                self._listen(listener, byte)
                if byte not in listener.read():
                    return
            self._notify()

        self._listening = BackgroundOp(self._host, ops.Ready(listener.fd), heard)

    def _notify(self) -> None:
        self._has_news = True
        self._wakeup.wake_all()

    async def _take_runs(self) -> float:
        """Begin as many as there is room for. Gives the seconds until the next is due."""
        if (room := min(self._limit - len(self._tasks), _PAGE)) <= 0:
            return inf
        now = time.time()
        passed_over = {*self._tasks, *[id for id, (_, until) in self._setbacks.items() if until > now]}
        calls, due = await self._database.transact(
            _unattended, self._database.path, passed_over, room, now, write=False
        )
        restore = SERVED.set(self._owners)
        for call in calls:
            self._tasks[call[0]] = self._host.spawn(self._drive(*call), partial(self._ended, call[0]))
        SERVED.reset(restore)
        return 0.0 if len(calls) == room else float(due - time.time())

    async def _drive(self, run_id: str, function: str, script: str | None, arguments: bytes | None) -> None:
        try:
            op = self._load(run_id, function, script, arguments)
        except (Exception, SystemExit) as error:  # Another server may have its code.
            self._setbacks[run_id] = 0, inf
            return logger.warning("this server leaves run %r alone: %s", run_id, scrub(str(error)))
        op.is_served = True
        try:
            await op
        except (Exception, SystemExit) as error:
            if isinstance(error, AlreadyRunning) and error.run_id == run_id:
                return None
            if not (isinstance(error, (Parked, Stopped)) and error.run_id == run_id):
                return await self._note_setback(run_id, error)
        self._setbacks.pop(run_id, None)
        return None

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
        self._notify()

    async def _close(self) -> None:
        """Let the effects in flight end, and start no more: one that is cut short may need a person."""
        self._is_closing = True
        if self._listening is not None:
            self._host.io_loop().withdraw(self._listening)
            self._host.request_tick()
        deadline = time.monotonic() + self._grace
        while True:
            for owner in self._owners:
                owner.pause()
            if time.monotonic() >= deadline or not any(owner.is_busy for owner in self._owners):
                break
            await Submission(ops.Sleep(_DRAIN_POLL_SECONDS))
        for task in list(self._tasks.values()):
            task.cancel()
        while self._tasks or self._listening is not None:
            await self._wakeup


def _unattended(
    db: Connection, path: str, passed_over: set[str], most: int, now: float
) -> tuple[list[tuple[str, str, str | None, bytes | None]], float]:
    """The oldest runs that could go on and have no owner, and when the next parked one is due."""
    calls = []
    ids = (
        "SELECT serial FROM runs WHERE status IN ('ready', 'interrupted', 'running', 'diverged') "
        "UNION ALL SELECT serial FROM runs WHERE status = 'parked' AND wake_at <= ?"
    )
    query = (
        f"SELECT serial, id, function, script FROM runs WHERE serial IN ({ids}) AND {_FREE} ORDER BY serial"
    )
    for serial, id, function, script in db.execute(query, (now,)):
        if id not in passed_over and not store_lock(path, id).locked():
            row = db.execute("SELECT value FROM arguments WHERE serial = ?", (serial,)).fetchone()
            calls.append((id, function, script, row and row[0]))
            if len(calls) == most:
                break
    (due,) = db.execute("SELECT min(wake_at) FROM runs WHERE status = 'parked' AND wake_at > ?", (now,))
    return calls, due[0] or inf
