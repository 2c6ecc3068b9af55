"""One owner's time with a run: claim it, replay it, drive it, and record how it was left."""

from __future__ import annotations

from asyncio import CancelledError
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec

from taktio._guard import redact
from taktio.core.lowlevel import Bound, Submission, current_host
from taktio.durable.budget import FRAMES
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from taktio.durable.entrypoints import locate
from taktio.durable.errors import (
    AlreadyRunning,
    BudgetExceeded,
    Diverged,
    NotFound,
    Parked,
    Stopped,
    Unrecordable,
    parked,
)
from taktio.durable.operations import SCOPE
from taktio.durable.records import FINAL
from taktio.durable.run.replay import Replay
from taktio.durable.run.store import RunOp
from taktio.durable.sqlite import family, tables
from taktio.durable.sqlite.commits import Commit, Committer, Job
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.driver import SERVED, Served, SqliteDriver
from taktio.durable.sqlite.locks import store_lock
from taktio.durable.sqlite.step_host import SqliteStepHost, start_of
from taktio.durable.sqlite.tables import RunCall, RunRow
from taktio.ops import Sleep
from taktio.ops.lowlevel import START_OF

ANSWERED = object()  # The run parked just as it was answered, and is to be taken again.
_STATUSES = {Parked: "parked", Stopped: "stopped", BudgetExceeded: "over_budget", Diverged: "diverged"}
_TURN_POLL_SECONDS = 0.05


def call_of(op: RunOp[Any], codec: Codec) -> RunCall:
    arguments = None
    with suppress(Unrecordable):  # The run works all the same, but cannot be resumed by its id alone.
        arguments = codec.encode(op.args)
    fingerprint = None if op.is_resumption else digest(op.args)
    return RunCall(op.run_id, *locate(op.function), fingerprint, arguments, op.budget)


class Owner:
    def __init__(self, op: RunOp[Any], database: Database) -> None:
        self._op = op
        self._database = database
        self._codec = op.codec()
        self._now = current_host().io_loop().backend.time
        self._driver: SqliteDriver | None = None
        self._has_news = False
        self._request = call_of(op, self._codec)
        # The steps that await it, outermost first. A task may have outlived the step that started it.
        self._frames = FRAMES.get()
        self._above = [meter for _, meter in self._frames if isinstance(meter, SqliteStepHost)]
        if op.is_served or (self._above and self._above[-1].is_over):
            self._above = []
            self._frames = tuple([each for each in self._frames if not isinstance(each[1], SqliteStepHost)])
        self._served, self._parks_to_sleep = SERVED.get() or Served(), op.is_served
        if self._above:
            parent, scope = self._above[-1].driver, SCOPE.get()
            self._request.parent = parent.run.id if parent.database.path == database.path else ""
            # To pause would cut short the steps that it is inside, and to park would lose their timeouts.
            self._served = parent.served if scope is None or scope.may_start_again else Served()
            self._parks_to_sleep = parent.parks_to_sleep and scope is None

    async def serve(self) -> Any:
        lock = store_lock(self._database.path, self._op.run_id)
        if not self._database.beside(lock.acquire):
            if not await self._may_wait():
                return await self._as_bystander()
            while not self._database.beside(lock.acquire):
                await Submission(Sleep(_TURN_POLL_SECONDS))
        committer = None
        try:
            committer = Committer.join(self._database, lock, self._notify)
            with Bound(FRAMES, self._frames), Bound(START_OF, start_of):
                return await self._as_owner(committer)
        finally:
            lock.release()
            if committer is not None:
                await committer.leave(lock)

    def _notify(self) -> None:
        self._has_news = True
        if self._driver is not None:
            self._driver.notify()

    async def _may_wait(self) -> bool:
        """A parent waits for a child that has another owner, unless that child is waiting for it."""
        parent, child = self._request.parent, self._op.run_id
        above = [(step.driver.database.path, step.driver.run.id) for step in self._above]
        if parent is None or (self._database.path, child) in above:
            return False

        def link(db: Connection) -> bool:
            if child in family.ancestors(db, parent):
                return False
            family.link(db, parent, child)
            return True

        return await self._database.transact(link, write=True)

    async def _as_bystander(self) -> Any:
        run_id = self._op.run_id
        with suppress(NotFound):
            run = await self._database.transact(tables.find_for, self._request, write=False)
            if run.status in FINAL:
                return self._recorded(run)
        raise AlreadyRunning(
            f"run {run_id!r} is being driven by another process or task; let it finish, or stop it", run_id
        )

    async def _as_owner(self, committer: Committer) -> Any:
        op, since = self._op, self._now()
        begin, size = partial(tables.begin, self._request, since), len(self._request.arguments or b"")
        run, is_new = await Commit(committer, (), [begin], size, is_synced=False)  # Its first intent is.
        if run is None:
            raise NotFound(f"run {op.run_id!r} has been pruned")
        if run.status in FINAL or self._request.digest not in (None, run.digest):
            return self._recorded(run)
        codecs = iter([self._codec])  # A copy's classes, if they are made in the function, are its own.

        def new_replay() -> Replay:
            codec = next(codecs, None) or op.codec()
            return Replay(run.id, op.function, op.args, codec, format=run.format, interruptible=True)

        driver = self._driver = SqliteDriver(
            run,
            new_replay,
            self._database,
            committer,
            self._served,
            wait=op.wait,
            is_served=op.is_served,
            parks_to_sleep=self._parks_to_sleep,
        )
        if self._has_news:
            driver.notify()
        try:
            await self._catch_up(driver, is_new)
            await driver.drive()
            error, rewind = self._finish(run, driver)
        except GeneratorExit:
            raise
        except BaseException as halt:
            error, rewind = halt, None
            self._halt(run, halt)
        run.updated = self._now()
        run.seconds += max(0.0, run.updated - since)
        try:
            return await self._let_go(run, driver, error, rewind)
        finally:
            driver.machine.replay.abandon()

    async def _catch_up(self, driver: SqliteDriver, is_new: bool) -> None:
        try:
            if is_new:
                driver.machine.replay.catch_up()
            else:
                await driver.recover()
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, Unrecordable):
                raise
            raise self._damaged(error) from error

    async def _let_go(
        self, run: RunRow, driver: SqliteDriver, error: BaseException | None, rewind: int | None
    ) -> Any:
        idle = run.status == "parked" and not driver.machine.doubts and rewind is None
        run.wake_at = driver.wake_at() if idle else None
        try:
            try:
                await driver.wind_down()
            except CancelledError as cancellation:
                error = cancellation
            hurried = not isinstance(error, (Exception, type(None)))
            jobs: list[Job] = [partial(tables.end, self._database.path, run, rewind)]
            if (
                run.status == "parked"
                and (parent := self._request.parent) is not None
                and self._above[-1].is_over
            ):
                jobs.insert(0, lambda db: family.unlink(db, parent, run.id))  # No step is left to resume it.
            left, waiting, answered = await driver.commit(*jobs, hurried=hurried)
        finally:
            if error is not None and not isinstance(error, Exception):
                raise error  # A cancellation or Ctrl-C, which not even a failed commit may swallow.
        if left.status == "parked":
            if idle and answered:
                return ANSWERED
            raise parked(left.id, waiting, left.wake_at)
        if error is not None and left.status != "stopped":
            raise error
        return self._recorded(left)

    def _damaged(self, error: Exception) -> Exception:
        advice = "restore a backup, or start again under a new id"
        return self._database.refusal(f"(run {self._op.run_id!r} is damaged: {error}): {advice}")

    def _finish(self, run: RunRow, driver: SqliteDriver) -> tuple[BaseException | None, int | None]:
        """Note the program's own end. Gives its error, and the step to go back to if that must be settled."""
        replay = driver.machine.replay
        if (step := replay.escaped()) is not None:
            run.status = "parked"
            return replay.stepper.main.exception(), step
        try:
            run.value, run.status = driver.machine.result(self._codec.encode), "done"
        except Exception as error:
            if error is not replay.stepper.main.exception():
                raise
            run.status, run.value, run.culprit = "failed", self._codec.encode(error), replay.culprit(error)
            run.reason = redact(f"{type(error).__name__}: {error}", self._codec.keys)
            return error, None
        return None, None

    def _halt(self, run: RunRow, error: BaseException) -> None:
        own = getattr(error, "run_id", None) == run.id
        run.status = _STATUSES.get(type(error), "interrupted") if own else "interrupted"  # type: ignore[arg-type]
        run.reason = redact(str(error), self._codec.keys)
        if run.status == "over_budget":
            run.value = self._codec.encode(error)

    def _recorded(self, run: RunRow) -> Any:
        if self._request.digest not in (None, run.digest):
            raise self._op.other_arguments(run.function)
        if run.status == "stopped":
            raise Stopped(f"run {run.id!r} was {run.reason}", run.id)
        try:
            value = self._codec.decode(run.value or b"")
        except (msgspec.DecodeError, LookupError) as error:
            raise self._damaged(error) from error
        if run.status != "done":
            value.add_note(f"Recorded as the end of run {run.id!r}. To go on, call store.reopen({run.id!r}).")
            raise value
        return value
