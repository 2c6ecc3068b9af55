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
from typing import Any

from taktio import Handle, ops
from taktio.core.lowlevel import Alarm, TaskToken, Waiters, current_host
from taktio.durable.budget import Ledger
from taktio.durable.describe import PASSIVE
from taktio.durable.desk import Job
from taktio.durable.errors import (
    AlreadyRunning,
    Diverged,
    OutcomeUnknown,
    Parked,
    Stopped,
    StoreError,
    Unrecordable,
)
from taktio.durable.guest import guest
from taktio.durable.holding import Holding
from taktio.durable.pen import Pen
from taktio.durable.performing import perform
from taktio.durable.replay import Entry, Replay
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.tables import Run, Verdict

LINGER_SECONDS = 2.0  # A run that waits for a person stays for a timer that is no further off than this.
_UNSAVED_MAX = 256  # Readings of the clock need no commit of their own, but must not pile up.
_MENDABLE = Diverged, AlreadyRunning, StoreError  # A child's halts that must not become its outcome.


class Driver:
    def __init__(self, run: Run, replay: Replay, pen: Pen, ledger: Ledger, *, wait: bool) -> None:
        self.pen = pen
        self.ledger = ledger
        self.changed = Waiters()
        self.halt: BaseException | None = None
        self.run = run
        self.replay = replay
        self._codec = replay.codec
        self._wait = wait
        self._host = current_host()
        self.now = self._host.io_loop().backend.time
        self.queued: dict[TaskToken, None] = {}
        self._tasks: dict[TaskToken, Handle[Any]] = {}
        self.held = Holding(self._host, self.notify)
        self._outcomes: deque[tuple[Entry, BaseException | None]] = deque()
        self.unbegun: set[TaskToken] = set()  # Counted as started, though nothing has happened yet.
        self.spares: dict[tuple[str, str, bytes], list[tuple[int, Entry]]] = {}
        self._time_limit: Alarm | None = None
        self._has_news = self._closing = False

    def notify(self) -> None:
        """The store has an answer or a stop for this run."""
        self._has_news = True
        self.changed.wake_all()

    def stop(self, reason: BaseException) -> None:
        self.halt = self.halt or reason
        self.changed.wake_all()

    async def drive(self) -> None:
        """Go on until the program ends, or raise why it cannot."""
        self._limit_time()
        while True:
            self._follow_program()
            if self.halt is not None:
                raise self.halt
            if self.replay.stepper.finished:
                return
            if self._has_news:
                await self._take_news()
            elif self.queued:
                await self._start_queued()
            elif self.pen.unsaved:
                await self.pen.commit()
            elif self.held.tokens and self._may_park():
                raise Parked("", self.run.id)
            elif self._tasks or self.held.tokens:
                await self.changed
            else:
                raise RuntimeError(
                    f"run {self.run.id!r} is deadlocked: each branch waits for another, or for something "
                    "outside the run; wait for outside things inside a step"
                )

    async def wind_down(self, last: Job) -> Any:
        """Stop what is in flight, and commit what is known together with `last`."""
        self._closing = True
        self.held.clear()
        if self._time_limit is not None:
            self._time_limit.cancel()
        for task in list(self._tasks.values()):
            task.cancel()
        while self._tasks:
            await self.changed
        for token in self.unbegun:
            token.job.starts -= 1
            self.pen.mark(token.job)
        for turn, (entry, _) in enumerate(self._outcomes, self.replay.turn):
            entry.turn = turn  # The next owner will give them to the program.
            self.pen.mark(entry)
        return await self.pen.commit(last)

    def wake_at(self) -> float | None:
        times = [token.job.due for token in self.replay.open.values() if token.job.due is not None]
        return None if (earliest := min(times, default=inf)) == inf else earliest

    def _limit_time(self) -> None:
        def expire(failure: BaseException | None) -> None:
            self.stop(failure or self.ledger.exceeded("seconds"))

        if (cap := self.ledger.budget.seconds) is None:
            return
        if self.run.seconds >= cap:
            expire(None)
        else:
            self._time_limit = Alarm(self._host, ops.Sleep(cap - self.run.seconds), expire)

    def _follow_program(self) -> None:
        replay = self.replay
        while True:
            if replay.fresh:
                fresh, replay.fresh = replay.fresh, []
                for token in fresh:
                    self._accept(token, token.op)
            if replay.withdrawn:
                withdrawn, replay.withdrawn = replay.withdrawn, []
                for token in withdrawn:
                    self._withdraw(token)
            if not self._outcomes or self.halt is not None:
                return
            entry, original = self._outcomes.popleft()
            self.pen.mark(entry)
            replay.settle(entry, original)

    def _accept(self, token: TaskToken, op: Any) -> None:
        entry = token.job
        entry.started = self.now()
        self.pen.mark(entry)
        if entry.kind == "sleep":
            entry.due = entry.started + op.seconds
        elif entry.kind == "approval":
            entry.detail = self._codec.encode([op.id or str(entry.number), op.question])
            entry.due = None if op.timeout is None else entry.started + op.timeout
        if self.spares and (spares := self.spares.get((entry.branch, entry.label, entry.digest))):
            self._adopt(entry, *spares.pop(0))
        elif entry.kind == "approval":
            self.held.add(token)
        else:
            self.queued[token] = None

    def _adopt(self, entry: Entry, rowid: int, spare: Entry) -> None:
        self.pen.jobs.append(partial(tables.use_spare, rowid=rowid))
        entry.starts, entry.origin = spare.starts, spare.origin
        if spare.outcome in ("ok", "error"):
            entry.outcome, entry.value, entry.ended = spare.outcome, spare.value, entry.started
            self._outcomes.append((entry, None))
        else:
            self.doubt(entry, lambda _: False)

    def doubt(self, entry: Entry, catches: Callable[[OutcomeUnknown], bool]) -> None:
        """Raise `OutcomeUnknown` in a program that will catch it, and otherwise park."""
        unknown = partial(OutcomeUnknown, entry.label, self.run.id, entry.number, str(self.run.key(entry)))
        if entry.outcome is None and catches(unknown()):
            self.conclude(entry, None, unknown())
        else:
            self.pen.mark(entry)
            self.stop(Parked("", self.run.id))
        entry.outcome = "unknown"

    def _withdraw(self, token: TaskToken) -> None:
        if token in self._tasks:
            self._tasks[token].cancel()
        elif token in self.queued or token in self.held.tokens:
            self.queued.pop(token, None)
            self.held.remove(token)
            self.conclude(token.job, None, CancelledError())

    def _may_park(self) -> bool:
        if self._wait and all(token.job.kind == "approval" for token in self.held.tokens):
            return False
        soon = self.now() + LINGER_SECONDS
        return all(token.job.kind == "sleep" and token.job.due > soon for token in self._tasks)

    async def _start_queued(self) -> None:
        must_commit = len(self.pen.unsaved) > _UNSAVED_MAX
        for token in self.queued:
            entry = token.job
            if entry.kind not in PASSIVE:
                if not entry.steps:
                    self.ledger.admit(entry.kind)
                    entry.steps = 1
                entry.starts += 1
                entry.outcome = entry.due = None
                self.pen.mark(entry)
                self.unbegun.add(token)
                must_commit = True
        if must_commit:
            await self.pen.commit()
        while self._has_news and self.halt is None:  # It may be a stop.
            await self._take_news()
        if self.halt is None:
            queued, self.queued = self.queued, {}
            for token in queued:
                if token.job.kind == "now":
                    self.conclude(token.job, self.now(), None)
                else:
                    self._launch(token)

    def _launch(self, token: TaskToken) -> None:
        kind, spawn = token.job.kind, self._host.spawn
        if kind == "step" and token.op.is_async and (host := guest()) is not None:  # type: ignore[attr-defined]
            spawn = host.start  # Or it would be one task that waits for another.
        elif kind == "child" and self._wait:
            token.op.wait = True  # type: ignore[attr-defined]
        self._tasks[token] = spawn(perform(self, token), partial(self._ended, token))

    def _ended(self, token: TaskToken, task: Handle[Any]) -> None:
        del self._tasks[token]
        self.changed.wake_all()
        entry, error = token.job, task.exception()
        if error is None:
            self.conclude(entry, task.result(), None)
        elif self.replay.stepper.interruption is not None and isinstance(error, CancelledError):
            self.pen.mark(entry)  # A replay of the program will not have cancelled it.
        elif isinstance(error, CancelledError) and token.cancellation is not None:
            if token in self.unbegun:
                self.unbegun.remove(token)
                entry.starts -= 1
            self.conclude(entry, None, error)
        elif self._closing or self.halt is not None:
            self.pen.mark(entry)  # The failure may be of our making: leave the step open.
        elif isinstance(error, Parked) and entry.idempotent:
            entry.detail, entry.due = self._codec.encode(error.waiting), error.wake_at
            self.pen.mark(entry)
            self.held.add(token)
            if token.cancellation is not None:
                self._withdraw(token)
        elif isinstance(error, CancelledError):  # Passed on, it would cancel the owner's other runs.
            self.stop(_cancelled_from_within(self.run.id, entry, error))
        elif not isinstance(error, Exception) or (entry.kind == "child" and isinstance(error, _MENDABLE)):
            self.stop(error)
        else:
            self.conclude(entry, None, error)

    def conclude(self, entry: Entry, value: Any, error: BaseException | None) -> None:
        entry.ended = self.now()
        if isinstance(error, CancelledError):
            entry.outcome = "cancelled"
        else:
            try:
                entry.value = self._codec.encode(value if error is None else error)
                entry.outcome = "ok" if error is None else "error"
            except Exception as why:
                lost = Unrecordable(f"step {entry.number} ({entry.label}) ran, but its result is lost: {why}")
                entry.outcome, entry.value = "error", self._codec.encode(lost)
        self._outcomes.append((entry, error))

    def obey(self, token: TaskToken, verdict: Verdict) -> None:
        self.held.remove(token)
        entry = token.job
        if entry.kind == "approval":
            self.conclude(entry, verdict.answer(self._codec.decode(verdict.value)), None)
        else:
            entry.outcome, entry.value = "ok" if verdict.verdict == "result" else "error", verdict.value
            self._outcomes.append((entry, None))
        entry.ended = verdict.at

    async def _take_news(self) -> None:
        self._has_news = False
        for verdict in sorted((await self.news()).values(), key=lambda verdict: verdict.at):
            token = self.replay.open.get(verdict.number)
            if token in self.held.tokens:
                self.obey(token, verdict)

    async def news(self) -> dict[int, Verdict]:
        stored, verdicts = await self.pen.commit(self.held.inquiry(self.run))
        if stored.status == "stopped":
            self.stop(Stopped(stored.reason, stored.id))
        return verdicts  # type: ignore[no-any-return]


def _cancelled_from_within(run_id: str, entry: Entry, cause: BaseException) -> RuntimeError:
    error = RuntimeError(
        f"step {entry.number} of run {run_id!r} ({entry.label}) raised CancelledError, though the run had "
        "not cancelled it; it counts as cut short: resume the run"
    )
    error.__cause__ = cause
    return error
