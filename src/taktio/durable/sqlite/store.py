"""A file of durable runs, as programs and operators see it."""

from __future__ import annotations

import os
import time
from itertools import islice
from sqlite3 import Connection
from typing import Any, TypeVar

from msgspec.structs import replace

from taktio.core.lowlevel import duration
from taktio.durable import entrypoints
from taktio.durable.budget import Budget
from taktio.durable.codec import Codec
from taktio.durable.errors import AlreadyRunning, NotFound
from taktio.durable.records import FINAL, AnswerRecord, RunInfo, Status, StepInfo, Wait
from taktio.durable.run.replay import Replay
from taktio.durable.run.store import BaseStore, RunNews, RunOp, checked_budget, choose_wait, step_info
from taktio.durable.sqlite import family, tables
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.locks import notify, store_lock
from taktio.durable.sqlite.owner import ANSWERED, Owner, call_of
from taktio.durable.sqlite.service import Server, servers_lock
from taktio.durable.sqlite.tables import RunRow

T = TypeVar("T")

_EVENTS_MAX = 200  # In one transaction.


class Store(BaseStore):
    """A SQLite file of runs, which any number of processes and threads on one machine may share.

    `run`, `start`, `approve` and its other methods are described under `BaseStore`.

    Args:
        path: The file, on a local disk. One that an earlier release wrote is migrated.
        create: Whether to make it if it is missing.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"a store is a file that outlives the process, not {path!r}; give a path")
        self.path = os.path.realpath(os.path.expanduser(path))
        self._database = Database(self.path, tables.SCHEMA, create=create)

    async def serve(self, *, limit: int = 100, grace: float = 10.0) -> None:
        """Until cancelled, perform the runs that were started, interrupted or answered, or are due.

        Any number of processes may serve one store, and each run goes to one of them. Like `resume`, this
        imports the code that the store names. Failures go to the logger `taktio.durable`.

        Args:
            limit: The most runs that this call drives at once. One that is parked does not count.
            grace: Once cancelled, it starts no more effects, and gives those in flight this many seconds.
        """
        if type(limit) is not int or limit < 1:
            raise ValueError(f"limit must be a whole number of runs, at least 1, not {limit!r}")

        def load(run: RunRow, arguments: bytes | None) -> RunOp[Any]:
            return self._resumption(run.id, run.function, self._relocated(run.script), arguments)

        await Server(self._database, load, limit, duration(grace, "grace")).serve()

    def runs(self, *, status: Status | None = None, limit: int | None = None) -> list[RunInfo]:
        also = {"ready": "parked", "interrupted": "running"}.get(status or "")  # As such a run may be stored.

        def read(db: Connection) -> list[RunInfo]:
            query = "SELECT * FROM runs WHERE ?1 IS NULL OR status IN (?1, ?2) ORDER BY serial DESC"
            infos = (_run_info(db, RunRow(*row), self.path) for row in db.execute(query, (status, also)))
            return list(islice((info for info in infos if status in (None, info.status)), limit))

        return self._database.read(read)

    def status(self, run_id: str) -> RunInfo:
        return self._database.read(lambda db: _run_info(db, tables.find(db, run_id), self.path))

    def history(self, run_id: str) -> list[StepInfo]:
        def read(db: Connection) -> list[StepInfo]:
            serial, codec = tables.find(db, run_id).serial, Codec(plain=True)
            answers = tables.answers_to(db, serial, "1")
            return [
                step_info(codec, entry, answers.get(entry.number)) for entry in tables.history(db, serial)
            ]

        return self._database.read(read)

    def reopen(self, run_id: str, *, budget: Budget | None = None) -> None:
        def write(db: Connection) -> None:
            run = tables.find(db, run_id)
            if run.status == "done":
                raise NotFound(f"run {run_id!r} is done, and has nothing left to do; use a new id")
            tables.reopen(db, run)
            caps = tables.caps_of(checked_budget(budget) or run.caps)
            db.execute("UPDATE runs SET budget = ? WHERE serial = ?", (caps, run.serial))

        if not (lock := store_lock(self.path, run_id)).acquire():
            raise AlreadyRunning(f"run {run_id!r} still has an owner; reopen it once that has let go", run_id)
        try:
            self._database.write(write)
        finally:
            lock.release()
        notify(servers_lock(self.path))

    def prune(self, *, older_than: float, prefix: str = "", dry_run: bool = False) -> list[str]:
        before = time.time() - duration(older_than, "older_than")

        def write(db: Connection) -> list[str]:
            ended = db.execute(
                f"SELECT serial, id FROM runs WHERE status IN {FINAL} AND updated <= ? ORDER BY serial",
                (before,),
            ).fetchall()
            chosen = {
                id for _, id in ended if id.startswith(prefix) and not store_lock(self.path, id).locked()
            }
            chosen = family.unneeded(db, chosen)
            doomed = [(serial, id) for serial, id in ended if id in chosen]
            for serial, id in () if dry_run else doomed:
                tables.delete(db, self.path, serial, id, time.time())
            return [id for _, id in doomed]

        return self._database.write(write)

    def close(self) -> None:
        self._database.close()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"

    async def _perform(self, op: RunOp[T]) -> T:
        while (result := await Owner(op, self._database).serve()) is ANSWERED:
            pass
        return result  # type: ignore[no-any-return]

    def _check(self, op: RunOp[Any]) -> None:
        def read(db: Connection) -> None:
            run = tables.find(db, op.run_id)
            replay = Replay(run.id, op.function, op.args, op.codec(), format=run.format)
            replay.recorded, replay.patches = tables.prepare(db, run.serial)
            replay.check(iter(lambda: tables.page(db, run.serial, replay.followed), []))

        self._database.read(read)

    def _start(self, op: RunOp[Any]) -> RunInfo:
        request = call_of(op, op.codec())

        def write(db: Connection) -> RunInfo:
            run = tables.add(db, request, "ready", time.time()) or tables.find_for(db, request)
            if run.digest != request.digest:
                raise op.other_arguments(run.function)
            return _run_info(db, run, self.path)

        run = self._database.write(write)
        notify(servers_lock(self.path))
        return run

    async def _news(self, run_id: str, after: int) -> RunNews:
        def read(db: Connection) -> RunNews:
            run, codec = tables.find(db, run_id), Codec(plain=True)
            turns = f"SELECT id FROM steps WHERE {tables.IN_RUN} AND turn >= {after} ORDER BY turn"
            ended = list(tables.history(db, run.serial, f"id IN ({turns} LIMIT {_EVENTS_MAX})"))
            answers = tables.answers_to(db, run.serial, f"turn >= {after}") if ended else {}
            steps = sorted(((e.turn or 0) + 1, step_info(codec, e, answers.get(e.number))) for e in ended)
            return steps, None if len(steps) == _EVENTS_MAX else _run_info(db, run, self.path), run.value

        return await self._database.transact(read, write=False)

    def _relocated(self, script: str | None) -> str | None:
        return entrypoints.relocated(script, os.path.dirname(self.path).removesuffix("/.taktio"))

    def _recorded_call(self, run_id: str) -> tuple[str, str | None, bytes | None]:
        run = self._database.read(tables.find, run_id)
        return run.function, self._relocated(run.script), self._database.read(tables.arguments, run)

    def _stop(self, run_id: str, reason: str) -> bool:
        def write(db: Connection) -> bool:
            run = tables.find(db, run_id)
            if run.status not in FINAL:
                tables.stop(db, self.path, run, reason, time.time())
                tables.mark_ready(db, run_id)
            return run.status not in FINAL

        stopped = self._database.write(write)
        notify(store_lock(self.path, run_id))
        return stopped

    def _answer(self, run_id: str, kind: str, id: str | int | None, verdict: AnswerRecord) -> Wait:
        def write(db: Connection) -> Wait:
            run, now = tables.find(db, run_id), time.time()
            wait = choose_wait(run.id, run.status, tables.waits(db, run)[0], kind, id, now)
            serial = tables.find(db, wait.run_id).serial
            (entry,) = tables.history(db, serial, f"id = {(serial << 32) + wait.step}")
            tables.answer(db, serial, entry, replace(verdict, number=wait.step, at=now, nested=wait.nested))
            tables.mark_ready(db, wait.run_id)
            tables.mark_ready(db, run_id)
            return wait

        wait = self._database.write(write)
        notify(store_lock(self.path, wait.run_id))
        notify(servers_lock(self.path))
        return wait


def _run_info(db: Connection, run: RunRow, path: str) -> RunInfo:
    waiting, answered = tables.waits(db, run)
    steps, tokens, cost, is_unpriced = tables.spent(db, run.serial)
    status: Any = run.status
    seconds, updated = run.seconds, run.updated
    if status == "running":
        updated = tables.last_active(db, run)
        if store_lock(path, run.id).locked():
            seconds += max(0.0, time.time() - run.resumed)
        else:
            status, seconds = "interrupted", seconds + max(0.0, updated - run.resumed)
    elif status == "parked" and (answered or (run.wake_at is not None and run.wake_at <= time.time())):
        status = "ready"
    return RunInfo(
        id=run.id,
        status=status,
        function=run.function,
        created=run.created,
        updated=updated,
        steps=steps,
        seconds=seconds,
        tokens=tokens,
        cost=None if is_unpriced else cost,
        known_cost=cost,
        budget=run.caps,
        reason=run.reason,
        waiting=waiting,
        wake_at=run.wake_at,
    )
