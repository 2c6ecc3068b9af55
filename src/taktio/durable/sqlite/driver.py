"""Hosts a run's machine on this loop: performs what it queues, and commits what it changes.

The one rule: no effect starts until its intent, and every outcome that the program has been given,
is committed. The program itself may run ahead of the disk, since all it can do is ask. So one step's
outcome and the next one's intent share a commit.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from math import inf
from threading import get_ident
from typing import Any

from taktio import shield
from taktio.core.lowlevel import Alarm, Waiters, current_host
from taktio.core.programs import as_coroutine, awaited
from taktio.core.scheduler import Handle, TaskToken
from taktio.durable.budget import Spending, metered_task
from taktio.durable.describe import PASSIVE
from taktio.durable.errors import Diverged, Parked, Stopped, StoreError
from taktio.durable.guest import guest
from taktio.durable.operations import KEY, SCOPE
from taktio.durable.records import AnswerRecord, StepRecord
from taktio.durable.run.journal import FAILURES, StepScope
from taktio.durable.run.machine import DEATHS_MAX, LINGER_SECONDS, MENDABLE, Machine, encode_outcome
from taktio.durable.run.replay import Replay
from taktio.durable.run.store import RunOp
from taktio.durable.sqlite import locks, nested, tables
from taktio.durable.sqlite.commits import Commit, Committer, Job
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.step_host import SqliteStepHost
from taktio.observe.observers import on_behalf_of
from taktio.ops import Sleep

_LONG_SLEEP_SECONDS = 60.0  # Waking costs a replay, so a served run keeps its place through a shorter one.
_UNSAVED_MAX = 256  # Readings of the clock need no commit of their own, but must not pile up.


@dataclass
class Served:
    """A server's runs, children too. Once it `is_paused`, they start no more effects."""

    drivers: set[SqliteDriver] = field(default_factory=set)
    is_paused: bool = False


SERVED: ContextVar[Served | None] = ContextVar("taktio.durable.served", default=None)


class SqliteDriver:
    """With `wait`, a run stays for its approvals. One that `parks_to_sleep` leaves for a long sleep too."""

    def __init__(
        self,
        run: tables.RunRow,
        new_replay: Callable[[], Replay],
        database: Database,
        committer: Committer,
        served: Served,
        *,
        wait: bool,
        is_served: bool,
        parks_to_sleep: bool,
    ) -> None:
        self.run = run
        self.committer = committer
        self.machine = Machine(new_replay(), Spending(run.caps, run.id), self, run.salt)
        self.wakeup = Waiters()
        self._new_replay = new_replay
        self.database = database
        self._wait = wait
        self._is_served = is_served
        self.parks_to_sleep = parks_to_sleep
        self.served = served
        self.served.drivers.add(self)
        self._host = current_host()
        self._clock = self._host.io_loop().backend.time
        self._unsaved: dict[int, StepRecord] = {}
        self._jobs: list[Job] = []
        self._tasks: dict[TaskToken, Handle[Any]] = {}
        self._held: dict[int, tuple[StepRecord, Alarm | None]] = {}  # Approvals, and children that parked.
        self.inside: dict[int, SqliteStepHost] = {}  # Of the steps in flight.
        self._scopes: dict[TaskToken, StepScope] = {}
        self._doubting: set[int] = set()  # Held steps that have an unknown outcome inside.
        self._unbegun: set[TaskToken] = set()  # Counted as started, though nothing has happened yet.
        self._expired = 0.0  # The latest deadline to have passed: the wall clock may be a little behind.
        self._time_limit: Alarm | None = None
        self._has_news = self.is_closing = False
        self.machine.replay.on_patch = self._record_patch

    def pause(self) -> bool:
        """Its server is stopping: hold back the steps that have yet to get a thread. True if it is idle."""
        return False not in [self._pause(token) for token in list(self._tasks)]  # `all` would skip some.

    def _pause(self, token: TaskToken) -> bool:
        if (scope := self._scopes.get(token)) is None:
            return token.job.kind in PASSIVE or token.job.kind == "child"
        host = self.inside.get(token.job.number)
        return scope.withhold() or (host is not None and host.opened is not None and host.opened.pause())

    def now(self) -> float:
        return self._clock()

    def changed(self, entry: StepRecord) -> None:
        self._unsaved[entry.number] = entry

    def take(self, token: TaskToken) -> bool:
        entry = token.job
        is_held = entry.kind == "approval" or (entry.outcome == "parked" and entry.detail is None)
        if is_held and entry.number not in self._held:
            self._hold(entry)
        return bool(is_held)

    def cancel(self, token: TaskToken) -> bool:
        if token in self._tasks:
            self._tasks[token].cancel()
        return token in self._tasks

    def release(self, entry: StepRecord) -> None:
        self._doubting.discard(entry.number)
        if entry.number in self._held and (alarm := self._held.pop(entry.number)[1]):
            alarm.cancel()

    def copy(self) -> Replay:
        replay = self._new_replay()
        replay.patches = dict(self.machine.replay.patches)
        while page := self.database.read(tables.page, self.run.serial, replay.followed):
            replay.follow([self._unsaved.get(entry.number, entry) for entry in page])
        replay.catch_up([self._unsaved[n] for n in sorted(self._unsaved) if n > replay.followed])
        return replay

    def notify(self, expired: float = 0.0) -> None:
        """The store has an answer or a stop for this run, or a deadline has passed."""
        self._has_news, self._expired = True, max(self._expired, expired)
        self.wakeup.wake_all()

    def notify_threadsafe(self) -> None:
        locks.notify(locks.store_lock(self.database.path, self.run.id))

    def stop(self, reason: BaseException) -> None:
        self.machine.halt = self.machine.halt or reason
        self.wakeup.wake_all()

    async def recover(self) -> None:
        """Bring the program to the end of its history, of which one page is in memory at a time."""
        machine, replay, serial = self.machine, self.machine.replay, self.run.serial
        read, spending = partial(self.database.transact, write=False), machine.spending
        replay.recorded, replay.patches = await read(tables.prepare, serial)
        while page := await read(tables.page, serial, replay.followed):
            replay.follow(page)
        replay.catch_up()
        replay.turn = max(replay.turn, self.run.turns)
        spending.steps, spending.tokens, spending.cost, _ = await read(tables.spent, serial)
        spares = await read(tables.spares, serial)
        rowids = {id(spare): rowid for rowid, spare in spares.items()}
        machine.keep_spares(spares.values())
        machine.on_adoption = lambda _, spare: self._jobs.append(partial(tables.use_spare, rowids[id(spare)]))
        for token in replay.left_open():
            if token.cancellation is None:
                self.take(token)
        machine.recover(await self._news(), is_suspect=self._is_served and self.run.deaths >= DEATHS_MAX)
        self._has_news |= any(entry.outcome == "parked" for entry, _ in self._held.values())

    async def drive(self) -> None:
        """Go on until the program ends, or raise why it cannot."""
        machine = self.machine
        self._limit_time()
        while True:
            machine.advance()
            if machine.halt is not None or machine.doubts:
                raise machine.halt or Parked("", self.run.id)
            if machine.replay.stepper.finished:
                return
            if self._has_news:
                await self._take_news()
            elif self.served.is_paused:
                await (self.commit() if self._unsaved else self._woken())
            elif machine.queued:
                if self._admit_queued():
                    await self.commit()
                while self._has_news and machine.halt is None:  # It may be a stop.
                    await self._take_news()
                self._launch_queued()
            elif self._unsaved:
                await self.commit()
            elif (self._held or (self.parks_to_sleep and self._tasks)) and self._may_park():
                raise Parked("", self.run.id)
            elif self._tasks or self._held:
                await self._woken()
            else:
                raise machine.deadlock()

    async def wind_down(self) -> None:
        """Stop what is in flight, and note what is known for the last commit. Nothing cancels this."""
        self.is_closing = True
        for entry, _ in list(self._held.values()):
            self.release(entry)
        if self._time_limit is not None:
            self._time_limit.cancel()
        for host in self.inside.values():
            if host.opened is not None:
                host.opened.close()
        for task in list(self._tasks.values()):
            task.cancel()
        await (shield(self._drain()) if self._tasks else self._drain())

    async def _drain(self) -> None:
        while self._tasks:
            await self._woken()
        for token in self._unbegun:
            token.job.starts -= 1
            if token.job.is_unsafe and token.job.outcome is None:  # It was free to start again, and still is.
                token.job.outcome, token.job.due = "parked", self.now()
            self.changed(token.job)
        self.machine.close()
        self.served.drivers.remove(self)

    async def commit(self, *questions: Job, hurried: bool = False) -> Any:
        """Save what has changed. Gives the last question's answer."""
        entries, jobs = self._unsaved, self._jobs
        self._unsaved, self._jobs = {}, []
        rows, size = [], len(self.run.value or b"")
        for entry in entries.values():
            rows.append(tables.row_of(self.run.serial, entry))
            size += len(entry.value or b"")
        try:
            return await Commit(self.committer, rows, [*jobs, *questions], size, True, hurried)
        except BaseException:  # No later row may be saved without these.
            self._unsaved |= entries
            self._jobs[:0] = jobs
            raise

    def wake_at(self) -> float | None:
        times = [token.job.due for token in self.machine.replay.open.values() if token.job.due is not None]
        return None if (earliest := min(times, default=inf)) == inf else earliest

    def _woken(self) -> Awaitable[None]:
        """A compiled `await` would turn a Ctrl-C that strikes in `__await__` into a `TypeError`."""
        return as_coroutine(self.wakeup)

    def _record_patch(self, name: str) -> bool:
        self._jobs.append(partial(nested.add_patch, self.run.serial, name, self.now()))
        return True

    def _hold(self, entry: StepRecord) -> None:
        alarm = None
        if (due := entry.due) is not None and due != inf:
            alarm = Alarm(self._host, self._until(due), lambda _: self.notify(due))
        self._held[entry.number] = entry, alarm
        self._has_news |= entry.outcome == "parked"  # It may have been answered already.

    def _until(self, due: float) -> Sleep:
        return Sleep(max(0.0, due - self.now()))

    def _limit_time(self) -> None:
        def expire(failure: BaseException | None) -> None:
            self.stop(failure or self.machine.spending.exceeded("seconds"))

        if (cap := self.machine.spending.budget.seconds) is None:
            return
        if self.run.seconds >= cap:
            expire(None)
        else:
            self._time_limit = Alarm(self._host, Sleep(cap - self.run.seconds), expire)

    def _may_park(self) -> bool:
        if self._wait and all(map(self._awaits_approval, self._held)):
            return False
        soon = self.now() + (LINGER_SECONDS if self._held else _LONG_SLEEP_SECONDS)
        return all(token.job.kind == "sleep" and token.job.due > soon for token in self._tasks)

    def _awaits_approval(self, number: int) -> bool:
        entry = self._held[number][0]
        is_inside = entry.outcome == "parked" and entry.detail is None and number not in self._doubting
        return entry.kind == "approval" or is_inside

    def _admit_queued(self) -> bool:
        """Note the intent of each effect. True if there must be a commit before they start."""
        machine, must_commit = self.machine, len(self._unsaved) > _UNSAVED_MAX
        for token in machine.queued:
            entry = token.job
            if entry.kind not in PASSIVE:
                machine.admit(entry)
                entry.starts += 1
                entry.outcome = entry.due = None
                self.changed(entry)
                self._unbegun.add(token)
                must_commit = True
        return must_commit

    def _launch_queued(self) -> None:
        machine = self.machine
        if machine.halt is None and not self.served.is_paused:
            queued, machine.queued = machine.queued, {}
            for token in queued:
                self._launch(token)

    def _launch(self, token: TaskToken) -> None:
        op: Any = token.op
        kind, spawn = token.job.kind, self._host.spawn
        if kind == "now":
            return self._conclude(token.job, self.now(), None)
        if kind == "step" and op.is_async and (host := guest()) is not None:
            spawn = host.start  # Or it would be one task that waits for another.
        elif kind == "child" and self._wait:
            op.wait = True
        self._tasks[token] = spawn(awaited(self._perform, token), partial(self._ended, token))

    def _perform(self, token: TaskToken) -> Awaitable[Any]:
        entry = token.job
        if entry.kind in PASSIVE:
            return self._until(entry.due) if entry.kind == "sleep" else token.op
        self._unbegun.discard(token)
        if (asker := token.task.context) is not None:
            on_behalf_of(asker)
            self.machine.replay.pass_context(token)
        KEY.set(self.machine.key(entry))
        host = self.inside[entry.number] = SqliteStepHost(self, entry, get_ident())
        if entry.kind in ("ask", "child"):
            SCOPE.set(None)
        else:
            scope = self._scopes[token] = StepScope(host, token.op, entry.idempotent)
            scope.enter()
            if entry.starts > 1 or entry.attempt > 1:
                return self._perform_again(host, token)
        return metered_task(token.op, entry.kind, host)

    async def _perform_again(self, host: SqliteStepHost, token: TaskToken) -> Any:
        self._unbegun.add(token)
        host.loaded = self.now()
        try:
            host.records = await self.database.transact(nested.load, self.run.serial, token.job, write=False)
        except (StoreError, ValueError) as error:
            self.stop(error)
            raise CancelledError from None
        self._unbegun.remove(token)
        if host.records:
            host.journal()
        return await metered_task(token.op, token.job.kind, host)

    def _ended(self, token: TaskToken, task: Handle[Any]) -> None:
        del self._tasks[token]
        self.wakeup.wake_all()
        machine, entry, error = self.machine, token.job, task.exception()
        host, scope = self.inside.pop(entry.number, None), self._scopes.pop(token, None)
        if isinstance(error, CancelledError) and scope is not None and scope.withhold():
            self._unbegun.add(token)
        if host is not None and (journal := host.opened) is not None:
            if records := journal.end(None if error else task.result(), error):
                self._jobs.append(partial(nested.save, self.run.serial, entry, records))
            if journal.halt is not None and token.cancellation is None:
                return self._halted(entry, journal.halt, journal.children)
        if error is None:
            self._conclude(entry, task.result(), None)
        elif machine.replay.stepper.interruption is not None and isinstance(error, CancelledError):
            self.changed(entry)  # A replay of the program will not have cancelled it.
        elif isinstance(error, CancelledError) and token.cancellation is not None:
            if token in self._unbegun:
                self._unbegun.remove(token)
                entry.starts -= 1
            self._conclude(entry, None, error)
        elif self.is_closing or machine.halt is not None:
            self.changed(entry)  # The failure may be of our making: leave the step open.
        elif isinstance(error, Parked) and entry.idempotent:
            entry.detail, entry.due = self._detail([(token.op, error)]), error.wake_at
            self.changed(entry)
            self._hold(entry)
            if token.cancellation is not None:
                machine.withdraw(token)
        elif isinstance(error, CancelledError):  # Passed on, it would cancel the owner's other runs.
            halt = RuntimeError(
                f"step {entry.number} of run {self.run.id!r} ({entry.label}) raised CancelledError, though "
                "the run had not cancelled it; it counts as cut short: resume the run"
            )
            halt.__cause__ = error
            self.stop(halt)
        elif not isinstance(error, Exception) or (entry.kind == "child" and isinstance(error, MENDABLE)):
            self.stop(error)
        else:
            self._conclude(entry, None, error)

    def _halted(self, entry: StepRecord, halt: BaseException, children: list[Any]) -> None:
        """What was asked for inside a step has ended it."""
        self.changed(entry)
        if isinstance(halt, FAILURES):
            return self._conclude(entry, None, halt)
        if isinstance(halt, (Parked, Diverged)) and halt.run_id == self.run.id:
            entry.outcome = "parked"
        if isinstance(halt, Parked):
            entry.detail = self._detail(children) if children else None
            entry.due = halt.wake_at
            if not self.is_closing:
                self._hold(entry)
        elif isinstance(halt, Exception):
            self.stop(halt)

    def _detail(self, children: list[tuple[Any, Parked]]) -> bytes:
        """How to tell when children that parked can move: by their ids, unless they are in another store."""
        found: list[Any] = []
        for op, parked in children:
            is_here = isinstance(op, RunOp) and op.store.path == self.database.path
            found += [op.run_id] if is_here else parked.waiting
        return self.machine.replay.codec.encode(found)

    def _conclude(self, entry: StepRecord, value: Any, error: BaseException | None) -> None:
        encode = self.machine.replay.codec.encode
        outcome, data = encode_outcome(encode, entry.number, entry.label, value, error)
        self.machine.conclude(entry, outcome, data, error)

    async def _take_news(self) -> None:
        for answer in sorted((await self._news()).values(), key=lambda answer: answer.at):
            if answer.number in self._held:
                self.machine.answer(self.machine.replay.open[answer.number], answer)
        for number, host in list(self.inside.items()):
            if host.opened is not None and host.opened.halt is not None and not host.is_cancelled:
                host.is_cancelled = True
                self._tasks[self.machine.replay.open[number]].cancel()
        if parked := [entry for entry, _ in self._held.values() if entry.kind != "approval"]:
            await self._restart_answered(parked)

    async def _restart_answered(self, parked: list[StepRecord]) -> None:
        waiting = await self.commit(lambda db: nested.waiting(db, self.run.serial))
        now = max(self.now(), self._expired)
        for entry in parked:
            records = waiting.get(entry.number, [])
            is_due = entry.due is not None and entry.due <= now
            if is_due or any(record.answer for record in records) or not (records or entry.detail):
                self.machine.restart(self.machine.replay.open[entry.number])
            elif any(record.kind != "approval" for record in records):
                self._doubting.add(entry.number)

    async def _news(self) -> dict[int, AnswerRecord]:
        self._has_news, now = False, max(self.now(), self._expired)
        late = [
            entry
            for entry, alarm in self._held.values()
            if alarm and entry.kind == "approval" and (entry.due or 0.0) <= now
        ]
        stored, answers = await self.commit(partial(tables.news, self.run, late))
        if stored.status == "stopped":
            self.stop(Stopped(stored.reason, stored.id))
        return answers  # type: ignore[no-any-return]
