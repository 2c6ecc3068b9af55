"""Drives a program past the end of its history: performs what it asks for, and records the outcomes.

The one rule: no effect starts until its intent, and every outcome that the program has been given,
is committed. The program itself may run ahead of the disk, since all it can do is ask. So one step's
outcome and the next one's intent share a commit.

Each open token is in exactly one place: queued for the next commit, being performed by a task,
held for a person, or among the outcomes that wait for their turn.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import Any

from taktio import Handle, ops
from taktio.core.host import current_host
from taktio.core.parking import Waiters
from taktio.core.scheduler import TaskToken
from taktio.core.timeout import Alarm
from taktio.durable import tables
from taktio.durable.budget import Ledger
from taktio.durable.describe import PASSIVE
from taktio.durable.desk import Desk, Job
from taktio.durable.errors import (
    AlreadyRunning,
    BudgetExceeded,
    Diverged,
    OutcomeUnknown,
    Parked,
    Stopped,
    StoreError,
    Unrecordable,
)
from taktio.durable.keys import KEY, Key
from taktio.durable.metering import metered_task
from taktio.durable.records import Answer
from taktio.durable.replay import Entry, Replay
from taktio.durable.tables import Run, Verdict

LINGER_SECONDS = 2.0  # A run that waits for a person stays for a timer that is no further off than this.
_UNSAVED_MAX = 256  # Readings of the clock need no commit of their own, but must not pile up.


def key_of(run: Run, entry: Entry) -> Key:
    return Key(run.salt, entry.origin, entry.label, entry.digest)


class Driver:
    def __init__(self, run: Run, replay: Replay, desk: Desk, ledger: Ledger, *, wait: bool) -> None:
        self.halt: BaseException | None = None
        self._run = run
        self._replay = replay
        self._codec = replay.codec
        self._desk = desk
        self._ledger = ledger
        self._wait = wait
        self._host = current_host()
        self._now = self._host.io_loop().backend.time
        self._queued: dict[TaskToken, None] = {}
        self._tasks: dict[TaskToken, Handle[Any]] = {}
        self._held: dict[TaskToken, None] = {}
        self._outcomes: deque[tuple[Entry, BaseException | None]] = deque()
        self._unbegun: set[TaskToken] = set()  # Counted as started, though nothing has happened yet.
        self._unsaved: dict[int, Entry] = {}
        self._jobs: list[Job] = []
        self._spares: dict[tuple[str, str, bytes], list[tuple[int, Entry]]] = {}
        self._alarms: dict[TaskToken | None, Alarm] = {}
        self._expired_by = 0.0
        self._has_news = self._closing = False
        self._changed = Waiters()

    def notify(self) -> None:
        """The store has an answer or a stop for this run."""
        self._has_news = True
        self._changed.wake_all()

    async def pick_up(
        self, spares: list[tuple[int, Entry]], catches: Callable[[OutcomeUnknown], bool]
    ) -> None:
        """Decide what becomes of each step that the last owner left open."""
        for rowid, spare in spares:
            self._spares.setdefault((spare.branch, spare.label, spare.digest), []).append((rowid, spare))
        fresh = set(self._replay.fresh)
        left = [token for token in self._replay.open.values() if token not in fresh]
        self._replay.withdrawn = [token for token in self._replay.withdrawn if token in fresh]
        self._held = {token: None for token in left if token.job.kind == "approval"}
        verdicts = await self._news()
        overdue: list[tuple[float, int, Entry]] = []
        for token in left:
            entry, verdict = token.job, verdicts.get(token.job.number)
            if token.cancellation is not None:
                self._held.pop(token, None)
                self._conclude(entry, None, CancelledError())
            elif verdict is not None and verdict.verdict != "retry":
                self._held.pop(token, None)
                overdue.append((verdict.at, entry.number, entry))
            elif entry.kind == "approval":
                self._hold(token)
            elif entry.kind == "sleep" and entry.due <= self._now():
                overdue.append((entry.due, entry.number, entry))
            elif entry.idempotent or not entry.starts or verdict is not None:
                self._queued[token] = None
            else:
                self._doubt(entry, catches)
        for _, number, entry in sorted(
            overdue
        ):  # In the order in which a waiting process would have had them.
            if number in verdicts:
                self._obey(entry, verdicts[number])
            else:
                self._conclude(entry, None, None)

    async def drive(self) -> None:
        """Go on until the program ends, or raise why it cannot."""
        cap = self._ledger.budget.seconds
        if cap is not None:
            self._alarms[None] = Alarm(
                self._host, ops.Sleep(max(0.0, cap - self._run.seconds)), self._time_is_up
            )
            if self._run.seconds >= cap:
                self._time_is_up(None)
        while True:
            self._follow_program()
            if self.halt is not None:
                raise self.halt
            if self._replay.stepper.finished:
                return
            if self._has_news:
                await self._take_news()
            elif self._queued:
                await self._start_queued()
            elif self._unsaved:
                await self._commit()
            elif self._held and self._may_park():
                raise Parked("", self._run.id)
            elif self._tasks or self._held:
                await self._changed
            else:
                raise RuntimeError(
                    f"run {self._run.id!r} is deadlocked: each branch waits for another, or for something "
                    "outside the run; wait for outside things inside a step"
                )

    async def wind_down(self, last: Job) -> Any:
        """Stop what is in flight, and commit what is known together with `last`."""
        self._closing = True
        for alarm in self._alarms.values():
            alarm.cancel()
        for task in list(self._tasks.values()):
            task.cancel()
        while self._tasks:
            await self._changed
        for token in self._unbegun:
            token.job.starts -= 1
            self._unsaved[token.job.number] = token.job
        for turn, (entry, _) in enumerate(self._outcomes, self._replay.turn):
            entry.turn = turn  # The next owner will give them to the program.
            self._unsaved[entry.number] = entry
        self._jobs.append(last)
        return await self._commit()

    def wake_at(self) -> float | None:
        times = [token.job.due for token in self._replay.open.values() if token.job.due is not None]
        return None if (earliest := min(times, default=inf)) == inf else earliest

    def _follow_program(self) -> None:
        replay = self._replay
        while True:
            if replay.fresh:
                fresh, replay.fresh = replay.fresh, []
                for token in fresh:
                    self._accept(token)
            while replay.withdrawn:
                self._withdraw(replay.withdrawn.pop(0))
            if not self._outcomes or self.halt is not None:
                return
            entry, original = self._outcomes.popleft()
            self._unsaved[entry.number] = entry
            replay.settle(entry, original)

    def _accept(self, token: TaskToken) -> None:
        entry = token.job
        op: Any = token.op
        entry.started = self._now()
        self._unsaved[entry.number] = entry
        if entry.kind == "sleep":
            entry.due = entry.started + op.seconds
        elif entry.kind == "approval":
            entry.detail = self._codec.encode([op.id or str(entry.number), op.question])
            entry.due = None if op.timeout is None else entry.started + op.timeout
        if self._spares and (spares := self._spares.get((entry.branch, entry.label, entry.digest))):
            self._adopt(entry, *spares.pop(0))
        elif entry.kind == "approval":
            self._hold(token)
        else:
            self._queued[token] = None

    def _adopt(self, entry: Entry, rowid: int, spare: Entry) -> None:
        self._jobs.append(partial(tables.use_spare, rowid=rowid))
        entry.starts, entry.origin = spare.starts, spare.origin
        if spare.outcome in ("ok", "error"):
            entry.outcome, entry.value, entry.ended = spare.outcome, spare.value, entry.started
            self._outcomes.append((entry, None))
        else:
            self._doubt(entry, lambda _: False)

    def _doubt(self, entry: Entry, catches: Callable[[OutcomeUnknown], bool]) -> None:
        unknown = partial(
            OutcomeUnknown, entry.label, self._run.id, entry.number, str(key_of(self._run, entry))
        )
        if entry.outcome is None and catches(unknown()):
            self._conclude(entry, None, unknown())
        else:
            self._unsaved[entry.number] = entry
            self._stop(Parked("", self._run.id))
        entry.outcome = "unknown"

    def _hold(self, token: TaskToken) -> None:
        self._held[token] = None
        due = token.job.due
        if due is not None and due != inf:
            self._alarms[token] = Alarm(
                self._host, ops.Sleep(max(0.0, due - self._now())), lambda _: self._expire(due)
            )

    def _expire(self, due: float) -> None:
        self._expired_by = max(self._expired_by, due)  # The wall clock may be a little behind the timer.
        self.notify()

    def _let_go(self, token: TaskToken) -> None:
        del self._held[token]
        if alarm := self._alarms.pop(token, None):
            alarm.cancel()

    def _withdraw(self, token: TaskToken) -> None:
        if token in self._tasks:
            self._tasks[token].cancel()
        elif token in self._queued:
            del self._queued[token]
            self._conclude(token.job, None, CancelledError())
        elif token in self._held:
            self._let_go(token)
            self._conclude(token.job, None, CancelledError())

    def _may_park(self) -> bool:
        if self._wait and all(token.job.kind == "approval" for token in self._held):
            return False
        soon = self._now() + LINGER_SECONDS
        return all(token.job.kind == "sleep" and token.job.due > soon for token in self._tasks)

    async def _start_queued(self) -> None:
        must_commit = len(self._unsaved) > _UNSAVED_MAX
        for token in self._queued:
            entry = token.job
            if entry.kind not in PASSIVE:
                if not entry.steps:
                    self._ledger.admit(entry.kind)
                    entry.steps = 1
                entry.starts += 1
                entry.outcome = entry.due = None
                self._unsaved[entry.number] = entry
                self._unbegun.add(token)
                must_commit = True
        if must_commit:
            await self._commit()
        while self._has_news and self.halt is None:  # It may be a stop.
            await self._take_news()
        if self.halt is None:
            queued, self._queued = self._queued, {}
            for token in queued:
                if token.job.kind == "now":
                    self._conclude(token.job, self._now(), None)
                else:
                    self._tasks[token] = self._host.spawn(
                        self._perform(token), partial(self._performed, token)
                    )

    async def _perform(self, token: TaskToken) -> Any:
        entry = token.job
        if entry.kind == "sleep":
            return await ops.Sleep(max(0.0, entry.due - self._now()))
        if entry.kind in PASSIVE:
            return await token.op
        self._unbegun.discard(token)
        KEY.set(key_of(self._run, entry))
        return await metered_task(token.op, entry.kind, _StepMeter(self, entry))

    def _performed(self, token: TaskToken, task: Handle[Any]) -> None:
        del self._tasks[token]
        self._changed.wake_all()
        entry, error = token.job, task.exception()
        if error is None:
            self._conclude(entry, task.result(), None)
        elif self._closing or self.halt is not None:
            self._unsaved[entry.number] = entry  # The failure may be of our making: leave the step open.
        elif isinstance(error, CancelledError) and token.cancellation is not None:
            if token in self._unbegun:
                self._unbegun.remove(token)
                entry.starts -= 1
            self._conclude(entry, None, error)
        elif isinstance(error, Parked) and entry.idempotent:
            entry.detail, entry.due = self._codec.encode(error.waiting), error.wake_at
            self._unsaved[entry.number] = entry
            self._held[token] = None
            if token.cancellation is not None:
                self._withdraw(token)
        elif not isinstance(error, Exception) or (
            entry.kind == "child" and isinstance(error, (Diverged, AlreadyRunning, StoreError))
        ):
            self._stop(error)
        else:
            self._conclude(entry, None, error)

    def _conclude(self, entry: Entry, value: Any, error: BaseException | None) -> None:
        entry.ended = self._now()
        if isinstance(error, CancelledError):
            entry.outcome = "cancelled"
        elif error is not None:
            entry.outcome, entry.value = "error", self._codec.encode(error)
        else:
            try:
                entry.outcome, entry.value = "ok", self._codec.encode(value)
            except Unrecordable as why:
                refusal = Unrecordable(
                    f"step {entry.number} ({entry.label}) ran, but its result is lost: {why}"
                )
                entry.outcome, entry.value = "error", self._codec.encode(refusal)
        self._outcomes.append((entry, error))

    def _obey(self, entry: Entry, verdict: Verdict) -> None:
        if entry.kind == "approval":
            self._conclude(entry, answer_of(verdict, self._codec.decode(verdict.value)), None)
        else:
            entry.outcome, entry.value = "ok" if verdict.verdict == "result" else "error", verdict.value
            self._outcomes.append((entry, None))
        entry.ended = verdict.at

    async def _take_news(self) -> None:
        self._has_news = False
        for verdict in sorted((await self._news()).values(), key=lambda verdict: verdict.at):
            if (token := self._replay.open.get(verdict.number)) in self._held:
                self._let_go(token)
                self._obey(token.job, verdict)

    async def _news(self) -> dict[int, Verdict]:
        run, now = self._run, max(self._now(), self._expired_by)
        entries = [token.job for token in self._held]
        late = [
            entry
            for entry in entries
            if entry.kind == "approval" and entry.due is not None and entry.due <= now
        ]
        nothing = self._codec.encode(None)

        def read(db: Connection) -> tuple[Run, dict[int, Verdict]]:
            for entry in late:
                tables.answer(
                    db, run.serial, entry, Verdict(entry.number, "expired", entry.due, "", "", nothing)
                )
            return tables.find(db, run.id), tables.verdicts(db, run.serial)

        stored, verdicts = await self._commit(read)
        if stored.status == "stopped":
            self._stop(Stopped(stored.reason, run.id))
        return verdicts  # type: ignore[no-any-return]

    async def _commit(self, *questions: Job) -> Any:
        entries, jobs = self._unsaved, self._jobs
        self._unsaved, self._jobs = {}, []
        rows = [tables.row_of(self._run.serial, entry) for entry in entries.values()]
        try:
            return await self._desk.commit(rows, [*jobs, *questions])
        except BaseException:  # No later row may be saved without these.
            self._unsaved |= entries
            self._jobs[:0] = jobs
            raise

    def _time_is_up(self, failure: BaseException | None) -> None:
        self._stop(failure or self._ledger.exceeded("seconds"))

    def _stop(self, reason: BaseException) -> None:
        self.halt = self.halt or reason
        self._changed.wake_all()


class _StepMeter:
    """Charges a run, and its step, for what happens inside that step."""

    __slots__ = ("_driver", "_entry")

    def __init__(self, driver: Driver, entry: Entry) -> None:
        self._driver = driver
        self._entry = entry

    def admit(self, kind: str) -> None:
        driver = self._driver
        try:
            driver._ledger.admit(kind)
        except BudgetExceeded as exceeded:
            driver._stop(exceeded)
            raise CancelledError from None  # Nothing inside the step may catch it and carry on.
        self._entry.steps += 1
        driver._unsaved[self._entry.number] = self._entry
        driver._changed.wake_all()

    def charge(self, tokens: int, cost: float) -> None:
        self._driver._ledger.charge(tokens, cost)
        self._entry.tokens += tokens
        self._entry.cost += cost

    async def save(self) -> None:
        driver = self._driver
        try:
            await driver._desk.commit([tables.row_of(driver._run.serial, self._entry)])
        except StoreError as error:
            driver._stop(error)
            raise CancelledError from None


def answer_of(verdict: Verdict, value: Any) -> Answer:
    approved = verdict.verdict in ("approved", "result", "retry")
    return Answer(approved, verdict.who, verdict.note, value, verdict.at, verdict.verdict == "expired")
