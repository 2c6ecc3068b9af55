"""Workflow code: steps a program, has its effects performed, and gives it their outcomes in turn.

Temporal replays this and the program with it, so nothing may be decided by anything outside the history.
That rules out even a sleep's length, which `Retry` draws at random.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from temporalio import workflow

from taktio.core.lowlevel import TaskToken
from taktio.durable import OutcomeUnknown, Wait
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from taktio.durable.errors import diverged
from taktio.durable.replay import Entry, Replay, catches
from taktio.durable.sqlite.tables import Verdict
from taktio.temporal.children import Children
from taktio.temporal.messages import IN_FLIGHT_MAX, Progress, pack
from taktio.temporal.placement import Placement, uses_disk
from taktio.temporal.tickets import Tickets

_STARTS_MAX = 10  # A step that kills each worker it lands on is for a person to look at.
_INSTANT_MAX = 1000  # The clock stands still within a workflow task, so a program that polls it must yield.
_LONGEST_SECONDS = 100 * 365 * 86_400.0


async def pause(seconds: float) -> None:
    await asyncio.sleep(min(max(seconds, 0.001), _LONGEST_SECONDS))


def mark_of(entry: Entry) -> bytes:
    """Ties an answer to the question that was put, and to one start of its step."""
    return digest([entry.label, entry.digest, entry.starts])


def _known(entry: Entry) -> str | None:
    return entry.outcome if entry.outcome in ("ok", "error") else None


class Driver:
    """`notify` is called when there is something for `advance` to do."""

    def __init__(
        self,
        new_replay: Callable[[], Replay],
        tickets: Tickets,
        placement: Placement,
        notify: Callable[[], None],
    ) -> None:
        self.replay = new_replay()
        self.entries: list[Entry] = []  # By number.
        self.turns: list[Entry] = []
        self.verdicts: dict[int, Verdict] = {}
        self.waits: dict[int, tuple[Wait, ...]] = {}
        self.timers: dict[int, asyncio.Task[None]] = {}
        self.effects: dict[int, asyncio.Task[None]] = {}
        self.doubts: set[int] = set()  # While there is one, the program is given nothing.
        self.halt: Exception | None = None
        self._new_replay = new_replay
        self._tickets = tickets
        self._children = Children()
        self._placement = placement
        self._notify = notify
        self._codec: Codec = self.replay.codec
        self._queued: dict[int, None] = {}
        self._outcomes: deque[Entry] = deque()
        self._spares: dict[tuple[str, str, bytes], list[Entry]] = {}
        self._instant = 0
        self.replay.catch_up([])

    @property
    def is_idle(self) -> bool:
        """Whether only a person or a timer can move the run."""
        return self.effects.keys() <= self.waits.keys()

    def advance(self) -> None:
        replay, self._instant = self.replay, 0
        while self.halt is None:
            fresh, replay.fresh = replay.fresh, []
            for token in fresh:
                self.entries.append(token.job)
                self._accept(token.job, token.op)
            withdrawn, replay.withdrawn = replay.withdrawn, []
            for token in withdrawn:
                self._withdraw(token.job)
            if self.doubts or not self._outcomes:
                return
            entry = self._outcomes.popleft()
            if entry.outcome == "lost":
                self._doubt(replay.open[entry.number])
            else:
                self.turns.append(entry)
                replay.settle(entry)

    def rewind(self, number: int) -> None:
        """The program caught a step's `OutcomeUnknown`, only to raise it again: go back there, and park.

        What other branches did meanwhile is kept spare. Asked for again, it is not performed again.
        """
        doubted = self.entries[number - 1]
        turn = doubted.turn or 0
        for entry in self.entries:
            is_unsafe = entry.starts and not entry.idempotent
            if entry.after > turn and entry.branch != doubted.branch and (entry.outcome == "ok" or is_unsafe):
                self._spares.setdefault((entry.branch, entry.label, entry.digest), []).append(entry)
        self.entries = [entry for entry in self.entries if entry.after <= turn]
        undone, self.turns = (
            [entry for entry in self.turns[turn + 1 :] if entry.after <= turn],
            self.turns[:turn],
        )
        for entry in (doubted, *undone):
            entry.turn = None
        self.verdicts = {step: said for step, said in self.verdicts.items() if step <= len(self.entries)}
        self.replay = self._understudy()
        self._tickets.era += 1
        self.replay.withdrawn.clear()
        self._park(doubted)
        for entry in undone:
            token = self.replay.open[entry.number]
            if _known(entry) or token.cancellation is not None:
                self._outcomes.append(entry)
            elif entry.starts and not entry.idempotent:
                self._conclude(entry, "lost", None)
            else:
                entry.outcome = None
                self._accept(entry, token.op)

    def start_queued(self) -> None:
        while self._queued and len(self.effects) < IN_FLIGHT_MAX and not self.doubts and self.halt is None:
            entry = self.entries[next(iter(self._queued)) - 1]
            if not entry.steps:
                self._tickets.ledger.admit(entry.kind)
                entry.steps = 1
            del self._queued[entry.number]
            self.effects[entry.number] = self._spawn(self._perform(entry))

    async def wind_down(self) -> None:
        """Stop what is in flight, and wait until it has."""
        self._queued.clear()
        for number in [*self.timers, *self.effects]:
            self._withdraw(self.entries[number - 1])
        await workflow.wait_condition(lambda: all(task.done() for task in self.effects.values()))
        await self._children.all_stopped()

    def answer(self, verdict: Verdict, mark: bytes) -> None:
        """The first answer stands."""
        if verdict.number not in self.waits or verdict.number in self.effects:
            return
        entry = self.entries[verdict.number - 1]
        if mark != mark_of(entry):
            if entry.kind == "approval":
                raise diverged(self.replay.run_id, entry.number, "an answer", "another question")
            return
        self.verdicts[entry.number] = verdict
        self._release(entry)
        self._placement.reconsider()
        if entry.kind == "approval":
            answer = verdict.answer(self._codec.decode(verdict.value))
            self._conclude(entry, "ok", self._codec.encode(answer))
        elif verdict.verdict == "retry":
            entry.outcome, self._queued[entry.number] = None, None
        else:
            self._conclude(entry, "ok" if verdict.verdict == "result" else "error", verdict.value)

    def progress(self, progress: Progress) -> None:
        number = progress.number
        if self._tickets.is_open(number) and self.entries[number - 1].starts == progress.start:
            self._tickets.charge(self.entries[number - 1], progress.spent)
            self.waits.pop(number, None)
            if progress.waiting:
                self.waits[number] = progress.waiting
            if progress.child is not None:
                self._children.adopt(number, progress.child)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.halt = self.halt or error
        self._notify()

    def _accept(self, entry: Entry, op: Any) -> None:
        entry.started = workflow.time()
        if spares := self._spares.get((entry.branch, entry.label, entry.digest)):
            spare = spares.pop(0)
            entry.starts, entry.origin, entry.steps = spare.starts, spare.origin, spare.steps
            self._conclude(entry, _known(spare) or "lost", spare.value)
        elif entry.kind == "sleep":
            entry.due = entry.started + op.seconds
            self.timers[entry.number] = self._spawn(self._after(op.seconds, entry, None))
        elif entry.kind == "approval":
            self._ask(entry, op)
        elif entry.kind in ("now", "random"):
            value = entry.started if entry.kind == "now" else workflow.random().random()
            self._instant += 1
            if self._instant < _INSTANT_MAX:
                self._conclude(entry, "ok", pack(value))
            else:
                self.timers[entry.number] = self._spawn(self._after(0, entry, value))
        else:
            self._queued[entry.number] = None

    def _ask(self, entry: Entry, op: Any) -> None:
        id = op.id or str(entry.number)
        entry.detail = self._codec.encode([id, op.question])
        if op.timeout is not None:
            entry.due = entry.started + op.timeout
            self.timers[entry.number] = self._spawn(self._expire(op.timeout, entry))
        wait = Wait(self.replay.run_id, id, "approval", entry.number, op.question, entry.started, entry.due)
        self.waits[entry.number] = (wait,)

    async def _after(self, seconds: float, entry: Entry, value: float | None) -> None:
        await pause(seconds)
        if self.timers.pop(entry.number, None):
            self._conclude(entry, "ok", pack(value))

    async def _expire(self, seconds: float, entry: Entry) -> None:
        await pause(seconds)
        if self.timers.pop(entry.number, None):
            expiry = Verdict(entry.number, "expired", entry.due or 0.0, "", "", pack(None))
            self.answer(expiry, mark_of(entry))

    async def _perform(self, entry: Entry) -> None:
        token = self.replay.open[entry.number]
        home = await self._placement.home()
        if uses_disk(token.op):
            self._placement.host = home.host
        ticket = self._tickets.issue(entry, oldest=next(iter(self.replay.open)))
        report = await self._placement.perform(home, ticket)
        self._tickets.close(entry, report.spent)
        if token.cancellation is not None and report.outcome not in ("ok", "error"):
            await self._children.stopped(entry.number)
        del self.effects[entry.number]
        self.waits.pop(entry.number, None)
        if report.outcome == "over_budget":
            self.halt = self.halt or self._tickets.ledger.exceeded(report.value.decode())
        elif report.outcome not in ("lost", "refused"):
            self._conclude(entry, report.outcome, report.value or None)
        elif token.cancellation is not None:
            self._conclude(entry, "cancelled", None)
        elif report.outcome == "refused" or (entry.idempotent and entry.starts % _STARTS_MAX):
            self._queued[entry.number] = None
        else:
            self._conclude(entry, "lost", None)

    def _doubt(self, token: TaskToken) -> None:
        entry, run_id = token.job, self.replay.run_id
        if token.cancellation is not None:
            return self._conclude(entry, "cancelled", None)
        unknown = partial(OutcomeUnknown, entry.label, run_id, entry.number, self._tickets.key(entry))
        if not entry.idempotent and catches(self._understudy, unknown()):
            entry.outcome, entry.value = "unknown", self._codec.encode(unknown())
            self._outcomes.appendleft(entry)
        else:
            self._park(entry)

    def _park(self, entry: Entry) -> None:
        run_id, number, key = self.replay.run_id, entry.number, self._tickets.key(entry)
        entry.outcome, entry.value, entry.ended = "unknown", None, None
        self.doubts.add(number)
        self.waits[number] = (
            Wait(run_id, str(number), "unknown", number, entry.label, entry.started, None, key),
        )

    def _understudy(self) -> Replay:
        replay = self._new_replay()
        replay.catch_up(self.entries)
        return replay

    def _withdraw(self, entry: Entry) -> None:
        number = entry.number
        if self._placement.is_sent(number):
            self._spawn(self._placement.cancel(number))
        elif (
            number in self.effects or number in self.timers or number in self.waits or number in self._queued
        ):
            if unsent := self.effects.pop(number, None):
                unsent.cancel()
            self._queued.pop(number, None)
            self._release(entry)
            self._conclude(entry, "cancelled", None)

    def _release(self, entry: Entry) -> None:
        self.waits.pop(entry.number, None)
        self.doubts.discard(entry.number)
        if timer := self.timers.pop(entry.number, None):
            timer.cancel()

    def _conclude(self, entry: Entry, outcome: str, value: bytes | None) -> None:
        if outcome == "cancelled":
            self._children.stop(entry.number)
        elif outcome != "lost":
            self._children.release(entry.number)
        entry.outcome, entry.value, entry.ended = outcome, value, workflow.time()
        self._outcomes.append(entry)
