"""One owner's time with a run: claim it, replay it, drive it, and record how it was left."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec

from taktio import Op, ops, shield
from taktio._guard import redact
from taktio.core.lowlevel import Submission, current_host
from taktio.durable import reports
from taktio.durable.budget import Budget, Ledger
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from taktio.durable.desk import Desk
from taktio.durable.driver import Driver
from taktio.durable.entrypoints import locate
from taktio.durable.errors import (
    AlreadyRunning,
    BudgetExceeded,
    Diverged,
    NotFound,
    Parked,
    Stopped,
    Unrecordable,
    related,
)
from taktio.durable.owners import Owners, place_of
from taktio.durable.pen import Pen
from taktio.durable.records import FINAL, Wait
from taktio.durable.recovery import pick_up
from taktio.durable.replay import Entry, Replay, catches
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.tables import Request, Run

T = TypeVar("T")

_STATUSES: dict[type, str] = {
    Parked: "parked",
    Stopped: "stopped",
    BudgetExceeded: "over_budget",
    Diverged: "diverged",
}
_ANSWERED = object()


class DurableRun(Op[T]):
    """What `store.run` makes. Awaited by another durable run, it is one step of that run, and its child."""

    journal_kind = "child"

    def __init__(
        self,
        database: Database,
        run_id: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        *,
        budget: Budget | None,
        wait: bool,
        recorded: bool = False,
    ) -> None:
        self.database = database
        self.run_id = run_id
        self.function = function
        self.args = args
        self.budget = budget
        self.wait = wait
        self.recorded = recorded  # Whether the arguments came from the store.

    async def perform(self) -> T:
        while (result := await _Tenure(self).serve()) is _ANSWERED:
            pass
        return result  # type: ignore[no-any-return]

    def describe(self) -> dict[str, Any]:
        return {"name": f"Run {self.run_id}", "kind": "step"}

    def __repr__(self) -> str:
        return f"store.run({self.run_id!r})"


class _Tenure:
    def __init__(self, op: DurableRun[Any]) -> None:
        self._op = op
        self._database = op.database
        self._codec = self._new_codec()
        self._now = current_host().io_loop().backend.time
        self._driver: Driver | None = None
        self._has_news = False
        arguments = None
        with suppress(Unrecordable):  # The run works all the same, but cannot be resumed by its id alone.
            arguments = self._codec.encode(op.args)
        fingerprint = None if op.recorded else digest(op.args)
        self._request = Request(op.run_id, *locate(op.function), fingerprint, arguments, op.budget)

    async def serve(self) -> Any:
        owners, place = Owners(self._database.path), place_of(self._op.run_id)
        if not self._trying(owners.claim, place):
            return await self._as_bystander()
        desk = None
        try:
            desk = self._trying(Desk.join, self._database, owners, place, self._notify)
            return await self._as_owner(desk)
        finally:
            owners.release(place)
            if desk is not None and desk.leave(place):
                await desk.close()

    def _trying(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return function(*args)
        except OSError as error:
            raise self._database.refusal(f"({error}): it needs a writable folder on a local disk") from error

    def _notify(self) -> None:
        self._has_news = True
        if self._driver is not None:
            self._driver.notify()

    async def _read(self, query: Callable[[Connection], T]) -> T:
        return await self._database.transact(query, write=False)

    async def _as_bystander(self) -> Any:
        run_id = self._op.run_id
        with suppress(NotFound):
            run = await self._read(lambda db: tables.find_for(db, self._request))
            if run.status in FINAL:
                tables.check_arguments(run, self._request)
                return self._recorded(run)
        raise AlreadyRunning(
            f"run {run_id!r} is being driven by another process or task; let it finish, or stop it", run_id
        )

    async def _as_owner(self, desk: Desk) -> Any:
        since = self._now()
        run, new = await shield(desk.commit([], [partial(tables.begin, request=self._request, now=since)]))
        tables.check_arguments(run, self._request)
        if run.status in FINAL:
            return self._recorded(run)
        ledger = Ledger(run.caps, run.id)
        history, spares = ([], []) if new else await self._read(partial(_load, run=run, ledger=ledger))
        replay = Replay(run.id, self._op.function, self._op.args, self._codec, interruptible=True)
        replay.format = self._format = run.format
        driver = self._driver = Driver(run, replay, Pen(desk, run.serial), ledger, wait=self._op.wait)
        if self._has_news:
            driver.notify()
        try:
            await self._catch_up(replay, history)
            if not new:
                await pick_up(driver, spares, partial(catches, partial(self._understudy, history)))
            history.clear()
            await driver.drive()
            error, rewind = self._finish(run, replay)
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
            replay.abandon()

    async def _let_go(self, run: Run, driver: Driver, error: BaseException | None, rewind: int | None) -> Any:
        idle = run.status == "parked" and driver.halt is None and rewind is None
        run.wake_at = driver.wake_at() if idle else None
        try:
            left, waiting, answered = await shield(driver.wind_down(partial(_leave, run=run, rewind=rewind)))
        finally:
            if error is not None and not isinstance(error, Exception):
                raise error  # A cancellation or Ctrl-C, which not even a failed commit may swallow.
        if left.status == "parked":
            if idle and answered:
                return _ANSWERED  # In the moment between the last look and the parking.
            raise parked(left.id, waiting, left.wake_at)
        if error is not None and left.status != "stopped":
            raise error
        return self._recorded(left)

    def _new_codec(self) -> Codec:
        function = self._op.function
        return Codec(getattr(getattr(function, "func", function), "__module__", None) or "")

    async def _catch_up(self, replay: Replay, history: list[Entry]) -> None:
        try:
            if history and history[-1].number != len(history):
                raise ValueError("steps are missing")
            for _ in replay.catching_up(history):
                await Submission(ops.Nop())
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, Unrecordable):
                raise
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> Exception:
        why = (
            f"(run {self._op.run_id!r} is damaged: {error}): restore a backup, or start again under a new id"
        )
        return self._database.refusal(why)

    def _understudy(self, history: list[Entry]) -> Replay:
        replay = Replay(
            self._op.run_id, self._op.function, self._op.args, self._new_codec(), interruptible=True
        )
        replay.format = self._format
        replay.catch_up(history)
        return replay

    def _finish(self, run: Run, replay: Replay) -> tuple[BaseException | None, int | None]:
        """Note the program's own end. Gives its error, and the step to go back to if that must be settled."""
        error = replay.stepper.main.exception()
        if error is None:
            try:
                run.value = self._codec.encode(replay.stepper.main.result())
            except Unrecordable as why:
                raise Unrecordable(
                    f"run {run.id!r} cannot return its result: {why}; then run it again"
                ) from None
            run.status = "done"
        elif (step := replay.escaped(error)) is not None:
            run.status = "parked"
            return error, step
        elif isinstance(error, Exception):
            advise_on_asyncio(error)
            run.status, run.value, run.culprit = "failed", self._codec.encode(error), replay.culprit(error)
            run.reason = redact(f"{type(error).__name__}: {error}", self._codec.keys)
        else:
            raise error
        return error, None

    def _halt(self, run: Run, error: BaseException) -> None:
        own = getattr(error, "run_id", None) == run.id
        run.status = _STATUSES.get(type(error), "interrupted") if own else "interrupted"
        run.reason = redact(str(error), self._codec.keys)
        if run.status == "over_budget":
            run.value = self._codec.encode(error)

    def _recorded(self, run: Run) -> Any:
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


def advise_on_asyncio(error: Exception) -> None:
    """The scheduler's advice is to change hosts, which is of no help inside a run."""
    for each in related(error, causes=False):
        message = str(each) if type(each) is RuntimeError else ""
        what, found, _ = message.partition("; asyncio's awaitables need asyncio")
        if found:
            each.args = (
                f"{what}; a run cannot replay asyncio's awaitables: move them into a durable.step, "
                "or use taktio's gather, timeout and ops.Sleep",
            )


def _load(db: Connection, run: Run, ledger: Ledger) -> tuple[list[Entry], list[tuple[int, Entry]]]:
    ledger.steps, ledger.tokens, ledger.cost = tables.spent(db, run.serial)
    return tables.history(db, run.serial), tables.spares(db, run.serial)


def _leave(db: Connection, run: Run, rewind: int | None) -> tuple[Run, tuple[Wait, ...], bool]:
    if rewind is not None:
        tables.rewind(db, run.serial, rewind, "unknown")
    left = tables.end(db, run)
    if left.status != "parked":
        return left, (), False
    return left, *reports.waits(db, left)


def parked(run_id: str, waiting: tuple[Wait, ...], wake_at: float | None) -> Parked:
    needs = [
        f"approval {wait.id!r} of run {wait.run_id!r} (answer with `taktio approve` or `taktio deny`)"
        if wait.kind == "approval"
        else f"the unknown outcome of step {wait.step} of run {wait.run_id!r}, {wait.text} "
        "(find out what happened, and say so with `taktio resolve`)"
        for wait in waiting
    ]
    halt = Parked(f"run {run_id!r} is parked, waiting for {'; '.join(needs) or 'a deadline'}", run_id)
    halt.waiting, halt.wake_at = waiting, wake_at
    return halt
