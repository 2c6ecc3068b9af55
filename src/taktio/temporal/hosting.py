"""The one Temporal workflow, of which every run is an execution: its life, signals, queries and memo."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace
from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError, ApplicationError

from taktio._guard import redact
from taktio.durable import Budget, BudgetExceeded, Stopped, Unrecordable, Wait
from taktio.durable.run import (
    FINAL,
    AnswerRecord,
    Codec,
    Replay,
    Spending,
    Status,
    StepRecord,
    step_info,
)
from taktio.temporal import continuation, messages
from taktio.temporal.connection import CALL_AT_MOST, sdk_loop
from taktio.temporal.continuation import Carried
from taktio.temporal.driver import TemporalDriver, mark_of, pause
from taktio.temporal.messages import Continuation, Start, StepProgress, Summary, Ticket, Totals, pack, unpack
from taktio.temporal.placement import Placement

# The programs that this process is stepping, by first execution. Activities find their operations here.
STEPPED: WeakValueDictionary[str, Replay] = WeakValueDictionary()

# Those of executions that have continued as new. To unwind one could close what a step in flight is using.
RETIRED: set[Replay] = set()

# The client of each worker in this process, by namespace and task queue.
CLIENTS: dict[tuple[str, str], Client] = {}

T = TypeVar("T")

_CANCELLED = "stopped by a cancellation in Temporal"
_WAITS_SHOWN = 100
_WAIT_CHARACTERS = 16_000  # For all of them: a memo is copied into the index that lists runs.
_STEPS_PER_MEMO = 25


@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class HostedRun:
    @workflow.init
    def __init__(self, data: bytes) -> None:
        self._id = workflow.info().workflow_id
        self._start = unpack(data, Start)
        self._spending = Spending(self._start.budget, self._id)
        if self._start.is_old_history:  # Its budget does not say whether the caller wrote its cap.
            self._spending.budget = replace(self._start.budget, needs_price=False)
        self._placement = Placement(self._start, self._notify)
        self._driver = TemporalDriver(self._spending, self._placement, self._notify)
        self._halt: BaseException | None = None
        self._has_news = False
        self._signals = 0
        self._seconds = 0.0
        self._busy_since: float | None = workflow.time()
        self._time_limit: asyncio.Task[None] | None = None
        self._created = workflow.info().workflow_start_time.timestamp()
        self._events_carried = self._bytes_carried = 0
        self._deferred: list[tuple[str, bytes]] | None = None  # Signals, between one execution and the next.
        if (left := self._start.continuation) is not None:
            self._created, self._seconds, self._deferred = left.created, left.seconds, list(left.signals)
            self._driver.era = left.era
            left.spent.bring_up(self._spending)
        self._published: object = self._milestones("running")

    @workflow.run
    async def run(self, data: bytes) -> bytes:
        try:
            try:
                await self._drive()
            except asyncio.CancelledError:
                self._halt = Stopped(_CANCELLED, self._id)
            except (SystemExit, KeyboardInterrupt) as exit:  # It would end each worker that replayed it.
                self._halt = RuntimeError(f"the program raised {exit!r}")
            if self._driver.has_begun:
                self._driver.machine.halt = self._driver.machine.halt or self._halt
                await self._driver.wind_down()
            return self._end()
        finally:
            if self._driver.has_begun and self._driver.machine.replay not in RETIRED:
                self._driver.machine.replay.abandon()

    @workflow.signal(name=messages.ANSWER)
    def answer(self, data: bytes) -> None:
        self._deliver(messages.ANSWER, data)
        self._signalled()

    @workflow.signal(name=messages.PROGRESS)
    def progress(self, data: bytes) -> None:
        self._deliver(messages.PROGRESS, data)
        self._signalled()

    @workflow.signal(name=messages.STOP)
    def stop(self, reason: str) -> None:
        self._halt = self._halt or Stopped(reason, self._id)
        self._signalled()

    @workflow.signal(name=messages.RESUME)
    def resume(self, budget: bytes) -> None:
        self._spending.budget = unpack(budget, Budget)
        self._placement.is_refused = False
        if self._time_limit is not None:
            self._time_limit.cancel()
        self._time_limit = self._published = None
        self._signalled()

    @workflow.query(name=messages.TURNS)
    def turns(self, first: int) -> bytes:
        return self._page(self._driver.turns[first:])

    @workflow.query(name=messages.NESTED)
    def nested(self, first: int, origin: int) -> bytes:
        return self._page(islice(self._driver.nested.get(origin, {}).values(), first, None))

    @workflow.query(name=messages.PATCHES)
    def patches(self, first: int) -> bytes:
        patches = self._driver.machine.replay.patches if self._driver.has_begun else {}
        return self._page(islice(patches.items(), first, None))

    @workflow.query(name=messages.STEPS)
    def steps(self, first: int) -> bytes:
        entries = self._driver.entries[first:]
        return self._infos(replace(e, outcome="unknown") if e.outcome == "lost" else e for e in entries)

    @workflow.query(name=messages.ENDED)
    def ended(self, first: int) -> bytes:
        return self._infos(self._driver.turns[first:])

    def _infos(self, entries: Iterable[StepRecord]) -> bytes:
        codec = Codec(plain=True)
        return self._page(
            step_info(codec, entry, self._driver.answers.get(entry.number)) for entry in entries
        )

    def _page(self, items: Iterable[object]) -> bytes:
        return pack(next(messages.pages(items))) if self._deferred is None else b""

    def _deliver(self, signal: str, data: bytes) -> None:
        if self._deferred is not None:
            self._deferred.append((signal, data))
        elif signal == messages.ANSWER:
            self._driver.answer(*unpack(data, tuple[AnswerRecord, bytes]))
        else:
            self._driver.progress(unpack(data, StepProgress))

    def _stop_deferring(self, earlier: list[tuple[str, bytes]]) -> None:
        signals, self._deferred = [*earlier, *(self._deferred or ())], None
        for signal in signals:
            self._deliver(*signal)

    def _notify(self) -> None:
        self._has_news = True

    def _signalled(self) -> None:
        self._signals += 1
        self._notify()

    async def _drive(self) -> None:
        start, left, carried, issued = self._start, self._start.continuation, Carried(), {}
        if left is not None:
            carried = await self._to_its_end(continuation.read(left))
            self._events_carried = workflow.info().get_current_history_length()
            self._bytes_carried, self._published = workflow.info().get_current_history_size(), None
        elif not await self._find_home():
            return
        elif start.format == 1:
            issued = _issued_tickets()
        driver = self._driver
        driver.begin(self._id, start, carried, issued)
        machine = driver.machine
        self._stop_deferring(carried.signals)
        while self._halt is None:
            driver.advance()
            if machine.replay.stepper.finished:
                return
            STEPPED[workflow.info().first_execution_run_id] = machine.replay
            if machine.halt is None and self._is_due_to_continue(driver):
                await self._continue_as_new(driver)
                return
            self._halt = machine.halt or self._refusal(driver)
            try:
                if self._halt is None:
                    driver.start_queued()
                    await self._rest(self._status(driver))
            except (BudgetExceeded, Stopped) as halt:
                self._halt = halt

    async def _find_home(self) -> bool:
        """Which shows that the program can be loaded. False if the run was halted first."""
        homed = asyncio.create_task(self._placement.home())
        homed.add_done_callback(lambda _: self._notify())
        while not homed.done():
            await self._rest("interrupted" if self._placement.obstacle else "running")
            if self._halt is not None:
                return False
        homed.result()
        return True

    async def _to_its_end(self, work: Coroutine[Any, Any, T]) -> T:
        """A run that is cancelled still needs its records, to stop its steps and its children."""
        task = asyncio.create_task(work)
        while True:
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                if task.done():
                    raise
                self._halt = self._halt or Stopped(_CANCELLED, self._id)

    def _is_due_to_continue(self, driver: TemporalDriver) -> bool:
        info = workflow.info()
        events, size = info.get_current_history_length(), info.get_current_history_size()
        fullness = max(
            (events - self._events_carried) / self._start.continue_after,
            (size - self._bytes_carried) / messages.CONTINUE_BYTES,
            self._signals / messages.CONTINUE_SIGNALS,
        )
        if fullness < (1.5 if driver.effects else 1) or size > messages.CARRIED_BYTES_MAX:
            return False
        # A history of format 1 may have gone on from here. Each name is answered once, so they must differ.
        return driver.can_continue and (
            not self._start.is_old_history or workflow.patched(f"taktio.continue.{events // 500}")
        )

    async def _continue_as_new(self, driver: TemporalDriver) -> None:
        """Returns only if the run is stopped meanwhile. What else happens to it happens again afterwards."""
        self._keep_time(is_busy=True)
        self._deferred, spent, written = [], Totals.of(self._spending), []
        workflow.upsert_memo({messages.MEMO: pack(summary := self._summary("running", ""))})
        try:
            pages = await continuation.write(driver.carried(), 0)
            # A busy step signals faster than pages are written, so there may never be none left.
            while len(pack(self._deferred)) > messages.LAST_SIGNAL_BYTES_MAX:
                signals, self._deferred = self._deferred, []
                written += signals
                pages = await continuation.write(Carried(signals=signals), pages)
        except (ActivityError, asyncio.CancelledError):  # Only a cancellation ends their retries.
            self._halt = self._halt or Stopped(_CANCELLED, self._id)
        if self._halt is not None:
            return self._stop_deferring(written)
        self._keep_time(is_busy=False)
        home, previous = self._placement.known_home, workflow.info().run_id
        left = Continuation(previous, pages, self._created, self._seconds, spent, driver.era, home)
        left = replace(left, signals=tuple(self._deferred))
        start = replace(
            self._start, budget=self._spending.budget, host=self._placement.host, continuation=left
        )
        if driver.effects:
            RETIRED.add(driver.machine.replay)
        workflow.continue_as_new(pack(start), memo={messages.MEMO: pack(summary)})

    def _status(self, driver: TemporalDriver) -> Status:
        if driver.machine.doubts or (driver.waits and driver.effects.keys() <= driver.stalled.keys()):
            return "parked"
        return "interrupted" if self._placement.obstacle else "running"

    def _refusal(self, driver: TemporalDriver) -> Exception | None:
        """Temporal would terminate a run at its limits, with its tools still running and no advice."""
        info = workflow.info()
        if not driver.machine.replay.open:
            return driver.machine.deadlock()
        events = info.get_current_history_length() + 2 * len(driver.timers) + 6 * len(driver.effects)
        for amount, most, what in [
            (len(driver.machine.replay.open), messages.OPEN_STEPS_MAX, "steps open at once"),
            (events, messages.HISTORY_EVENTS_MAX, "events"),
            (info.get_current_history_size(), messages.HISTORY_BYTES_MAX, "bytes"),
            (self._signals, messages.SIGNALS_MAX, "signals"),
        ]:
            if amount > most:
                return Unrecordable(
                    f"run {self._id!r} has reached the {most:,} {what} that a history on Temporal can hold; "
                    "split the work into child runs, or do more of it in each step"
                )
        return None

    async def _rest(self, status: Status) -> None:
        self._keep_time(is_busy=status == "running")
        if (milestones := self._milestones(status)) != self._published:
            self._published = milestones
            self._publish(status, self._placement.obstacle)
        await workflow.wait_condition(lambda: self._has_news)
        self._has_news = False

    def _keep_time(self, *, is_busy: bool) -> None:
        """As in a store, time spent parked is not counted."""
        now, cap = workflow.time(), self._spending.budget.seconds
        if self._busy_since is not None:
            self._seconds += now - self._busy_since
        self._busy_since = now if is_busy else None
        if is_busy and cap is not None and self._time_limit is None:
            self._time_limit = asyncio.create_task(self._limit_time(cap))

    async def _limit_time(self, cap: float) -> None:
        await pause(cap - self._seconds)
        self._keep_time(is_busy=self._busy_since is not None)
        if self._seconds >= cap:
            self._halt = self._halt or self._spending.exceeded("seconds")
        self._time_limit = None
        self._notify()

    def _milestones(self, status: Status) -> object:
        """The memo is written when these change. Each writing is an event, so not at every step."""
        driver, spending, placement = self._driver, self._spending, self._placement
        waits = [(w.run_id, w.step, w.nested, w.kind) for each in driver.waits.values() for w in each]
        timers = list(driver.timers) if waits else []
        spent = spending.steps // _STEPS_PER_MEMO, spending.tokens, spending.cost
        return status, placement.obstacle, placement.is_refused, waits, timers, spent, len(driver.answers)

    def _publish(self, status: Status, reason: str) -> None:
        workflow.upsert_memo({messages.MEMO: pack(self._summary(status, reason))})

    def _summary(self, status: Status, reason: str) -> Summary:
        start, spending, driver = self._start, self._spending, self._driver
        summary = Summary(
            start.name,
            start.digest,
            spending.budget,
            status,
            redact(reason[:2000], Codec().keys),
            workflow.time(),
            self._seconds,
            Totals.of(spending),
            is_refused=self._placement.is_refused,
            is_continuing=self._deferred is not None and status not in FINAL,
            created=self._created if start.continuation or self._deferred is not None else None,
        )
        if driver.waits and driver.machine.halt is None:
            waits = [wait for each in driver.waits.values() for wait in each][:_WAITS_SHOWN]
            own = [driver.entries[wait.step - 1] for wait in waits if wait.run_id == self._id]
            dues = [driver.entries[number - 1].due for number in driver.timers if not driver.machine.doubts]
            summary = replace(
                summary,
                waiting=tuple(_brief(wait, _WAIT_CHARACTERS // len(waits)) for wait in waits),
                marks={entry.number: mark_of(entry) for entry in own},
                timer=min((due for due in dues if due is not None), default=None),
            )
        return summary

    def _end(self) -> bytes:
        self._keep_time(is_busy=False)
        codec, error = self._driver.machine.replay.codec if self._driver.has_begun else Codec(), self._halt
        status: Status = "failed"
        if error is None:
            try:
                value = self._driver.machine.result(partial(messages.encode, codec))
            except BaseException as failure:  # Not a cancellation of ours: nothing is awaited.
                error = failure if isinstance(failure, Exception) else RuntimeError(repr(failure))
            else:
                self._publish("done", "")
                return value
        elif isinstance(error, (Stopped, BudgetExceeded)):
            status = "stopped" if isinstance(error, Stopped) else "over_budget"
        reason = redact(str(error) if status != "failed" else f"{type(error).__name__}: {error}", codec.keys)
        try:
            value = messages.encode(codec, error)
        except Unrecordable:
            value = codec.encode(RuntimeError(reason[:2000]))
        self._publish(status, reason)
        raise ApplicationError(reason[:2000], value, type=status, non_retryable=True) from None


def _issued_tickets() -> dict[tuple[int, int], Ticket]:
    """The tickets in this run's history. Workflow code is not shown them, but they can no longer change."""
    info = workflow.info()
    handle = CLIENTS[info.namespace, info.task_queue].get_workflow_handle(
        info.workflow_id, run_id=info.run_id
    )

    async def read() -> dict[tuple[int, int], Ticket]:
        issued = {}
        async for event in handle.fetch_history_events(rpc_timeout=CALL_AT_MOST):
            scheduled = event.activity_task_scheduled_event_attributes
            if scheduled.activity_type.name == messages.PERFORM:
                ticket = unpack(scheduled.input.payloads[0].data, Ticket)
                issued[ticket.era, ticket.number] = ticket
        return issued

    return asyncio.run_coroutine_threadsafe(read(), sdk_loop()).result()


def _brief(wait: Wait, most: int) -> Wait:
    text = wait.text if len(wait.text) <= most else f"{wait.text[:most]} [cut short]"
    keys = Codec().keys
    return replace(wait, id=redact(wait.id[:200], keys), text=redact(text, keys))
