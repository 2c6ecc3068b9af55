"""Workflow code: hosts a run's machine, with timers for its waits and activities for its effects.

Temporal replays this and the program with it, so nothing may be decided by anything outside the history.
That rules out even a sleep's length, which `Retry` draws at random.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace
from temporalio import workflow

from taktio.core.lowlevel import TaskToken
from taktio.durable import Diverged, Stopped, Wait
from taktio.durable.run import (
    DEATHS_MAX,
    SPARE_ORIGINS,
    AnswerRecord,
    Codec,
    Machine,
    NestedRecord,
    Replay,
    Spending,
    StepRecord,
    digest,
    diverged,
    entrypoints,
)
from taktio.temporal import messages
from taktio.temporal.children import Children
from taktio.temporal.continuation import Carried
from taktio.temporal.messages import Home, Start, StepProgress, Ticket, Totals, pack, unpack
from taktio.temporal.placement import Placement, uses_disk

_INSTANT_MAX = 1000  # The clock stands still within a workflow task, so a program that polls it must yield.
_LONGEST_SECONDS = 100 * 365 * 86_400.0


def new_replay(run_id: str, start: Start) -> Replay:
    function = entrypoints.load(run_id, start.name, start.script)
    codec = Codec(function.__module__)
    args = codec.decode(start.arguments)
    return Replay(run_id, function, (run_id, *args) if start.takes_id else args, codec, format=start.format)


async def pause(seconds: float) -> None:
    await asyncio.sleep(min(max(seconds, 0.001), _LONGEST_SECONDS))


def mark_of(entry: StepRecord) -> bytes:
    """Ties an answer to the question that was put, and to one start of its step."""
    return digest([entry.stable_label, entry.stable_digest, entry.starts])


class TemporalDriver:
    """`notify` is called when there is something for `advance` to do."""

    machine: Machine  # Once it `has_begun`. Until then the program may not even be loadable.

    def __init__(self, spending: Spending, placement: Placement, notify: Callable[[], None]) -> None:
        self.has_begun = False
        self._spending = spending
        self._spares: list[StepRecord] = []
        self.entries: list[StepRecord] = []  # By number.
        self.turns: list[StepRecord] = []
        self.answers: dict[int, AnswerRecord] = {}
        self.waits: dict[int, tuple[Wait, ...]] = {}
        self.timers: dict[int, asyncio.Task[None]] = {}
        self.effects: dict[int, asyncio.Task[None]] = {}
        self.nested: dict[int, dict[int, NestedRecord]] = {}  # By the step that was the first try.
        self.stalled: dict[int, tuple[Wait, ...]] = {}  # Steps in flight that only wait for child runs.
        self._shown: dict[int, set[int]] = {}  # By step, the records inside it that were put to a person.
        self._divergence: Diverged | None = None
        self._placement = placement
        self._notify = notify
        self._reported: dict[int, Totals] = {}  # By the latest start of each step in flight.
        self.era = self._instant = self._value_bytes = 0

    @property
    def can_continue(self) -> bool:
        """Whether `carried` would be all that there is to know, and not too much."""
        if self._value_bytes > messages.VALUE_BYTES_MAX:
            return False
        are_sent = self.effects.keys() <= self._placement.sent.keys()
        is_held = self.machine.doubts or self._placement.problem or self._children.are_being_stopped
        return are_sent and not is_held

    def carried(self) -> Carried:
        return Carried(
            self.entries,
            self._spares,
            [(origin, record) for origin, kept in self.nested.items() for record in kept.values()],
            list(self.answers.values()),
            [(*self._placement.sent[n], self._reported[n], self.stalled.get(n, ())) for n in self.effects],
            self._children.adopted,
            list(self.machine.replay.patches.items()),
        )

    def begin(
        self, run_id: str, start: Start, carried: Carried, issued: Mapping[tuple[int, int], Ticket]
    ) -> None:
        """Start the program, and bring it to where the last execution, if there was one, left it.

        `issued` has the tickets, by era and step, that a run begun in format 1 has sent already.
        """
        self._new_replay, self._issued = partial(new_replay, run_id, start), issued
        self._children = Children(guarded=not start.is_old_history)
        replay = self._new_replay()
        machine = self.machine = Machine(replay, self._spending, self, start.salt, run_id)
        machine.on_adoption, replay.on_patch, self.has_begun = self._adopted, workflow.patched, True
        self.entries, self._spares = carried.entries, carried.spares
        self.turns = sorted((e for e in self.entries if e.turn is not None), key=lambda e: e.turn or 0)
        self._value_bytes = sum(len(entry.value or b"") for entry in self.turns)
        self.answers = {answer.number: answer for answer in carried.answers}
        for origin, record in carried.nested:
            self.nested.setdefault(origin, {})[record.number] = record
        for number, child in carried.children:
            self._children.adopt(number, child)
        machine.keep_spares(self._spares)
        replay.patches, replay.recorded = dict(carried.patches), len(self.entries)
        replay.catch_up(self.entries)
        for home, ticket, reported, stalled in carried.in_flight:
            token = replay.open[number := ticket.number]
            self._placement.sent[number], self._reported[number] = (home, ticket), reported
            self.effects[number] = self._spawn(self._await_report(token, home, ticket, is_repeat=True))
            if stalled:
                self.stalled[number] = stalled
            self._show(token.job)
            if token.cancellation is not None:
                self.cancel(token)
        for token in replay.left_open():
            if token.job.number not in self.effects:
                machine.cut_short(token, is_doubtful=False)

    def now(self) -> float:
        return workflow.time()

    def changed(self, entry: StepRecord) -> None:
        number, replay = entry.number, self.machine.replay
        if number > len(self.entries):
            self.entries.append(entry)
            ticket = self._issued.get((self.era, number))
            if ticket is not None and replay.matches(replay.open[number], ticket.label, ticket.digest):
                entry.label, entry.digest = ticket.label, ticket.digest  # They made its activity's id.
                replay.barred.pop(number, None)  # It was sent, though after an ignored denial.
        if entry.turn is not None:
            self.turns.append(entry)
            self._value_bytes += len(entry.value or b"")
        elif number in self.machine.doubts:
            self.waits[number] = (entry.doubt(replay.run_id, str(self.machine.key(entry))),)

    def take(self, token: TaskToken) -> bool:
        entry, replay = token.job, self.machine.replay
        if entry.outcome == "parked":
            return self._hold(entry)
        if entry.kind == "sleep":
            self._set_timer(entry, entry.due - self.now(), None)
        elif entry.kind == "approval":
            self.waits[entry.number] = (entry.question(replay.run_id, replay.codec.decode),)
            if entry.due is not None:
                self._set_timer(entry, entry.due - self.now(), None)
        elif entry.kind in ("now", "random"):
            value = entry.started if entry.kind == "now" else workflow.random().random()
            self._instant += 1
            if self._instant < _INSTANT_MAX:
                self.machine.conclude(entry, "ok", pack(value))
            else:
                self._set_timer(entry, 0, value)
        else:
            return False
        return True

    def cancel(self, token: TaskToken) -> bool:
        if (number := token.job.number) in self._reported:
            self._spawn(self._placement.cancel(number))
            return True
        if unsent := self.effects.pop(number, None):
            unsent.cancel()
        return False

    def release(self, entry: StepRecord) -> None:
        self.waits.pop(entry.number, None)
        if entry.outcome == "ok":
            self.nested.pop(entry.origin, None)
        if timer := self.timers.pop(entry.number, None):
            timer.cancel()
        if entry.outcome == "cancelled":
            self._children.stop(entry.number)
        elif entry.outcome in ("ok", "error"):
            self._children.release(entry.number)

    def copy(self) -> Replay:
        replay = self._new_replay()
        replay.patches = dict(self.machine.replay.patches)
        replay.catch_up(self.entries)
        return replay

    def advance(self) -> None:
        self._instant = 0
        if self._divergence is not None:
            raise self._divergence
        self.machine.advance()
        if self.machine.replay.stepper.finished and (number := self.machine.replay.escaped()) is not None:
            self._rewind(self.entries[number - 1])

    def start_queued(self) -> None:
        machine = self.machine
        while machine.queued and len(self.effects) < messages.IN_FLIGHT_MAX and not machine.doubts:
            token = next(iter(machine.queued))
            machine.admit(token.job)
            del machine.queued[token]
            self.effects[token.job.number] = self._spawn(self._perform(token))

    async def wind_down(self) -> None:
        """Stop what is in flight, and wait until it has."""
        for number in [*self.timers, *self.effects]:
            self.machine.withdraw(self.machine.replay.open[number])
        await workflow.wait_condition(lambda: all(task.done() for task in self.effects.values()))
        await self._children.all_stopped()

    def answer(self, answer: AnswerRecord, mark: bytes | None) -> None:
        """The first answer stands."""
        if answer.nested:
            return self._answer_inside(answer)
        if answer.number not in self.waits or answer.number in self.effects:
            return
        replay = self.machine.replay
        token = replay.open[answer.number]
        if mark not in (None, mark_of(token.job)):
            if token.job.kind != "approval":
                return
            if not replay.matches(token, token.job.label, b""):  # As any question does in format 1, by id.
                raise diverged(replay.run_id, answer.number, "an answer", "another question")
        self.answers[answer.number] = answer
        self._placement.reconsider()
        self.machine.answer(token, answer)

    def progress(self, progress: StepProgress) -> None:
        number = progress.number
        if number in self._reported and self.entries[number - 1].starts == progress.start:
            self._charge(entry := self.entries[number - 1], progress.spent)
            self.stalled.pop(number, None)
            if progress.waiting:
                self.stalled[number] = progress.waiting
            entry.outcome = "parked" if progress.waiting else None
            for record in progress.nested:
                kept = self.nested.setdefault(entry.origin, {}).setdefault(record.number, record)
                if record.version > kept.version:
                    record.answer = record.answer or (kept.answer if kept.started == record.started else None)
                    self.nested[entry.origin][record.number] = record
                if record.waits:
                    self._shown.setdefault(number, set()).add(record.number)
            self._show(entry)
            if progress.child is not None:
                self._children.adopt(number, progress.child)
            self._children.release(number, progress.ended)

    def _waiting_inside(self, entry: StepRecord) -> list[NestedRecord]:
        records = self.nested.get(entry.origin, {})
        if entry.number not in self._shown:
            self._shown[entry.number] = {number for number in records if records[number].waits}
        return [records[n] for n in sorted(self._shown[entry.number]) if n in records and records[n].waits]

    def _show(self, entry: StepRecord) -> None:
        """Put what a step waits for before people."""
        replay, number = self.machine.replay, entry.number
        unanswered = [record for record in self._waiting_inside(entry) if record.answer is None]
        waits = [record.wait(replay.run_id, number, replay.codec.decode) for record in unanswered]
        self.waits.pop(number, None)
        if waits := [*waits, *self.stalled.get(number, ())]:
            self.waits[number] = tuple(waits)

    def _hold(self, entry: StepRecord) -> bool:
        """Keep a step that has parked until it is answered or due. False if it is to start again now."""
        records = self._waiting_inside(entry)
        self._show(entry)
        if not records or any(record.answer for record in records):
            return False
        if entry.due is None:
            return True
        if (seconds := entry.due - self.now()) > 0:
            self._set_timer(entry, seconds, None)
        return seconds > 0

    def _answer_inside(self, answer: AnswerRecord) -> None:
        if any(w.nested == answer.nested for w in self.waits.get(answer.number, ())):
            entry = self.entries[answer.number - 1]
            if (record := self.nested.get(entry.origin, {}).get(answer.nested)) and record.answer is None:
                record.answer = answer
                self._restart(entry)

    def _restart(self, entry: StepRecord) -> None:
        if entry.outcome == "parked" and entry.number not in self.effects:
            self._placement.reconsider()
            self.machine.restart(self.machine.replay.open[entry.number])
        self._show(entry)

    def _rewind(self, doubted: StepRecord) -> None:
        turn = doubted.turn or 0
        spares = [e for e in self.entries if e.after > turn and e.is_spare(doubted)]
        for entry in self.entries:
            if entry.after > turn and entry.leaves_records(doubted) and entry.origin in self.nested:
                origin = max(SPARE_ORIGINS, max(self.nested) + 1)
                self.nested[origin] = self.nested.pop(entry.origin)
                spares.append(replace(entry, origin=origin, idempotent=1, outcome=None, value=None))
        self.machine.keep_spares(spares)
        self._spares += spares
        self.entries = [entry for entry in self.entries if entry.after <= turn]
        undone = [entry for entry in self.turns[turn + 1 :] if entry.after <= turn]
        del self.turns[turn:]
        for entry in (doubted, *undone):
            entry.turn = None
        self.answers = {step: said for step, said in self.answers.items() if step <= len(self.entries)}
        self.nested = {
            step: kept for step, kept in self.nested.items() if not len(self.entries) < step < SPARE_ORIGINS
        }
        self._shown.clear()
        self.era += 1
        self.machine.rewind(doubted, undone)

    def _adopted(self, entry: StepRecord, spare: StepRecord) -> None:
        entry.steps = spare.steps
        self._spares.remove(spare)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.machine.halt = self.machine.halt or error
        self._notify()

    def _set_timer(self, entry: StepRecord, seconds: float, value: float | None) -> None:
        async def timer() -> None:
            await pause(seconds)
            if self.timers.pop(entry.number, None) is None:
                return
            if entry.kind == "approval":
                self.answer(AnswerRecord.expiry(entry), None)
            elif entry.outcome == "parked":
                self._restart(entry)
            else:
                self.machine.conclude(entry, "ok", pack(value))

        self.timers[entry.number] = self._spawn(timer())

    async def _perform(self, token: TaskToken) -> None:
        machine, entry = self.machine, token.job
        home = await self._placement.home()
        if uses_disk(token.op):
            self._placement.host = home.host
        entry.starts += 1
        entry.outcome = entry.due = None
        self._reported[entry.number] = Totals()
        step = entry.number, entry.starts, entry.label, entry.digest, str(machine.key(entry))
        run = self._spending.budget, Totals.of(self._spending), next(iter(machine.replay.open)), self.era
        tries = entry.attempt, entry.origin, entry.origin in self.nested
        ticket = Ticket(*step, *run, *tries, workflow.info().first_execution_run_id)
        await self._await_report(token, home, ticket, is_repeat=False)

    async def _await_report(self, token: TaskToken, home: Home, ticket: Ticket, *, is_repeat: bool) -> None:
        machine, entry = self.machine, token.job
        report = await self._placement.perform(home, ticket, may_have_begun=is_repeat)
        self._charge(entry, report.spent)
        if token.cancellation is not None and report.outcome not in ("ok", "error"):
            await self._children.stopped(entry.number)
        elif report.abandoned:
            await self._children.stopped(entry.number, report.abandoned)
        del self._reported[entry.number], self.effects[entry.number]
        self.waits.pop(entry.number, None)
        self.stalled.pop(entry.number, None)
        try:
            if report.digest:
                machine.replay.note_rewording(entry, report.digest)
        except Diverged as divergence:  # Raised here, it would end the run for good.
            self._divergence = divergence
        if report.outcome == "parked":
            entry.outcome, entry.due = "parked", unpack(report.value, float | None)  # type: ignore[arg-type]
            machine.cut_short(token, is_doubtful=False)
        elif report.outcome == "stopped":
            machine.halt = machine.halt or Stopped(report.value.decode(), machine.replay.run_id)
        elif report.outcome == "over_budget":
            machine.halt = machine.halt or machine.spending.exceeded(report.value.decode())
        elif report.outcome in ("lost", "refused"):
            is_suspect = entry.is_unsafe or entry.starts % DEATHS_MAX == 0
            machine.cut_short(token, is_doubtful=report.outcome == "lost" and is_suspect)
        else:
            machine.conclude(entry, report.outcome, report.value or None)

    def _charge(self, entry: StepRecord, total: Totals) -> None:
        """Reports give running totals, and may come twice or out of order."""
        before = self._reported[entry.number]
        now = self._reported[entry.number] = Totals(*map(max, astuple(before), astuple(total)))
        for meter in (entry, self._spending):
            meter.steps += now.steps - before.steps
            meter.charge(now.tokens - before.tokens, now.cost - before.cost)
            if now.unpriced:
                meter.charge(0, None)
