"""The activities: a worker's side of `placement`. Each ticket is performed at most once by this process."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from datetime import timedelta
from functools import partial
from threading import Lock, get_ident
from typing import Any

from msgspec.structs import replace
from temporalio import activity
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from taktio.durable import (
    BudgetExceeded,
    Diverged,
    Parked,
    Stopped,
    StoreError,
    Unrecordable,
    Wait,
)
from taktio.durable.run import (
    FAILURES,
    KEY,
    MENDABLE,
    Codec,
    Journal,
    NestedRecord,
    Replay,
    RunOp,
    Spending,
    StepRecord,
    StepScope,
    describe,
    diverged,
    encode_outcome,
    entrypoints,
    is_ask_digest,
    metered,
)
from taktio.temporal import children, messages
from taktio.temporal.connection import ask, ask_all, first_input, sdk_loop
from taktio.temporal.driver import new_replay
from taktio.temporal.hosting import RETIRED, STEPPED
from taktio.temporal.messages import (
    Child,
    GivenKey,
    Home,
    Report,
    Start,
    StepProgress,
    Ticket,
    Totals,
    encode,
    pack,
    unpack,
)
from taktio.temporal.remote import Unloadable
from taktio.temporal.store import PARENT

_CHILD_POLL_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_A_LOOK_AT_MOST = timedelta(seconds=2)
_MEND = "mend that, and then resume this run"
_TIMEOUTS_OF_GRACE = 3  # How long a step goes on after Temporal has given up on its activity.


class Performer:
    def __init__(self, client: Client, home: Home) -> None:
        self._client = client
        self._home = home
        self._runs: dict[tuple[str, int], _ServedRun] = {}

    @activity.defn(name=messages.CLAIM)
    async def claim(self, data: bytes) -> bytes:
        start, run_id = unpack(data, Start), activity.info().workflow_id or ""
        try:
            function = await asyncio.to_thread(entrypoints.load, run_id, start.name, start.script)
            Codec(function.__module__).decode(start.arguments)
        except (Exception, SystemExit) as error:
            problem = (
                f"a worker on {self._home.host} cannot load {start.name} ({error.__cause__ or error!r}); "
                "give every worker the program's code, and then run or resume it again"
            )
            return pack(replace(self._home, problem=problem))
        return pack(self._home)

    @activity.defn(name=messages.PERFORM)
    async def perform(self, data: bytes) -> bytes:
        attempt = self._attempt(unpack(data, Ticket))
        attempt.watchers += 1
        try:
            while not (await asyncio.wait([attempt.task], timeout=self._home.heartbeat_timeout / 4))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            if not activity.is_worker_shutdown():
                activity.raise_complete_async()  # The server has given up on it. The workflow will ask again.
            await attempt.abort(Report("lost"))
        finally:
            attempt.watchers -= 1
            attempt.watched = time.monotonic()
        return pack(attempt.report())

    @activity.defn(name=messages.CANCEL)
    async def cancel(self, data: bytes) -> bytes:
        self._attempt(unpack(data, Ticket)).halt(Report("cancelled"))  # It may have overtaken its step.
        return b""

    async def tidy(self) -> None:
        """For ever: end the steps that no workflow waits for, and forget the runs that have gone quiet."""
        grace = _TIMEOUTS_OF_GRACE * self._home.heartbeat_timeout
        while True:
            await asyncio.sleep(self._home.heartbeat_timeout)
            attempts = [each for served in self._runs.values() for each in served.attempts.values()]
            for replay in RETIRED - {each.source for each in attempts if not each.task.done()}:
                RETIRED.remove(replay)
                replay.abandon()
            for run, served in list(self._runs.items()):
                await served.end_if_cut_off()
                for attempt in served.attempts.values():
                    if attempt.unwatched_for(grace):
                        attempt.halt(Report("lost"))
                if served.is_quiet(grace) and await served.owes_nothing() and served.is_quiet(grace):
                    self._runs.pop(run).follower.close()

    async def close(self) -> None:
        for served in self._runs.values():
            await asyncio.gather(*[each.abort(Report("lost")) for each in served.attempts.values()])
            served.follower.close()

    def _attempt(self, ticket: Ticket) -> _StepAttempt:
        info = activity.info()
        run = ticket.first_execution or info.workflow_run_id or "", ticket.era
        name = ticket.number, ticket.start
        if run not in self._runs:
            handle = self._client.get_workflow_handle(info.workflow_id or "")
            self._runs[run] = _ServedRun(handle, run[0], ticket)
        served = self._runs[run]
        if name not in served.attempts:
            served.receive(ticket)
            served.attempts[name] = _StepAttempt(served, ticket)
        return served.attempts[name]


class _ServedRun:
    """A run whose home this is. Its steps share a spending, so each sees what the others spend."""

    def __init__(self, handle: WorkflowHandle[Any, Any], execution: str, ticket: Ticket) -> None:
        self.handle = handle
        self.follower = Follower(handle, execution)
        self.spending = Spending(ticket.budget, handle.id)
        self.attempts: dict[tuple[int, int], _StepAttempt] = {}

    def is_quiet(self, seconds: float) -> bool:
        return all(each.task.done() and each.unwatched_for(seconds) for each in self.attempts.values())

    async def end_if_cut_off(self) -> None:
        """A run that was terminated cannot stop its own steps, nor a child that had no guard yet."""
        loose = [each for each in self.attempts.values() if not each.task.done() and each.unwatched_for(0)]
        with suppress(RPCError, StoreError):
            if loose and (await self.handle.describe(rpc_timeout=_A_LOOK_AT_MOST)).status in children.CUT_OFF:
                for attempt in loose:
                    attempt.halt(Report("lost"))
                for child in {child for attempt in loose for child in attempt.children}:
                    await children.stop(child, self.handle.id)

    async def owes_nothing(self) -> bool:
        """Whether no ticket can come again. One that came after it was forgotten would be performed twice."""
        try:
            described = (await self.handle.describe()).raw_description
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND
        return not (described.pending_activities or described.HasField("pending_workflow_task"))

    def receive(self, ticket: Ticket) -> None:
        self.spending.budget = ticket.budget
        ticket.spent.bring_up(self.spending)
        for name in [name for name in self.attempts if name[0] < ticket.oldest]:
            self.attempts.pop(name).halt(Report("lost"))


class _StepAttempt:
    """One start of a step, and its meter. It outlives any one activity."""

    is_paused = False

    def __init__(self, served: _ServedRun, ticket: Ticket) -> None:
        self.watchers = 0
        self.source: Replay | None = None  # The program whose operation it performs.
        self.watched = time.monotonic()
        self.task = asyncio.create_task(self._perform(), context=Context())
        self._served = served
        self._ticket = ticket
        self._halt: Report | None = None
        self._spent = Totals()
        self._waiting: tuple[Wait, ...] = ()
        self.children: set[Child] = set()
        self._ended: set[Child] = set()  # Until the run has been told.
        self._abandoned: set[Child] = set()
        self.thread = get_ident()
        self._codec = Codec()
        self._journal: Journal | None = None
        self._opening = Lock()
        self._interrupted: Journal | None = None
        self._has_records = ticket.has_records

    def unwatched_for(self, seconds: float) -> bool:
        return not self.watchers and time.monotonic() - self.watched > seconds

    def halt(self, report: Report) -> None:
        if self._halt is None:
            self._halt = report
            if report.outcome != "cancelled":
                self.journal().close()
            self.task.cancel()

    async def abort(self, report: Report) -> None:
        self.halt(report)
        await asyncio.wait([self.task])

    def report(self) -> Report:
        halted = self._halt or Report("lost")
        return replace(halted if self.task.cancelled() else self.task.result(), spent=self._spent)

    def admit(self, kind: str) -> None:
        try:
            self._served.spending.admit(kind)
        except BudgetExceeded as exceeded:
            report = Report("over_budget", exceeded.limit.encode())
            if get_ident() == self.thread:
                self.halt(report)
            else:
                self.task.get_loop().call_soon_threadsafe(self.halt, report)
            raise asyncio.CancelledError from None
        self._spent = replace(self._spent, steps=self._spent.steps + 1)

    def charge(self, tokens: int, cost: float | None) -> None:
        self._served.spending.charge(tokens, cost)
        was = self._spent
        self._spent = Totals(
            was.steps, was.tokens + tokens, was.cost + (cost or 0), was.unpriced or cost is None
        )

    async def save(self) -> None:
        with suppress(RPCError):  # The totals go with the next report all the same.
            await self._tell(None)

    def journal(self) -> Journal:
        with self._opening:
            self._journal = self._journal or self._new_journal([], 0.0)
        return self._journal

    def now(self) -> float:
        return time.time()

    def patch(self, name: str) -> bool | None:
        return self.source.patches.get(name) if self.source else None

    def encode(self, value: Any) -> bytes:
        return encode(self._codec, value)

    @property
    def is_synced(self) -> bool:
        return True

    async def keep(self, records: list[NestedRecord], is_synced: bool = True) -> None:
        for page in messages.pages(records):
            await _patiently(partial(self._tell, None, tuple(page)))

    def keep_blocking(self, records: list[NestedRecord]) -> None:
        asyncio.run_coroutine_threadsafe(self.keep(records), sdk_loop()).result()

    def interrupt(self) -> None:
        def cancel(journal: Journal) -> None:
            if not journal.is_over and self._interrupted is not journal:
                self._interrupted = journal
                self.task.cancel()

        self.task.get_loop().call_soon_threadsafe(cancel, self.journal())

    def adopt(self, child: Child) -> Future[None]:
        self._abandoned.discard(child)
        return asyncio.run_coroutine_threadsafe(self._adopt(child), self.task.get_loop())

    def release(self, child: Child) -> None:
        self._ended.add(child)

    def abandon(self, child: Child) -> None:
        self._abandoned.add(child)

    def _new_journal(self, records: list[NestedRecord], loaded: float) -> Journal:
        ticket = self._ticket
        return Journal(
            self, self._served.handle.id, ticket.number, ticket.attempt, self._codec, records, loaded
        )

    async def _adopt(self, child: Child) -> None:
        if child not in self.children:
            await _patiently(lambda: self._tell(child))
            self.children.add(child)

    async def _tell(self, child: Child | None, records: tuple[NestedRecord, ...] = ()) -> None:
        ticket, ended = self._ticket, tuple(self._ended)
        news = self._spent, self._waiting, child, records, ended
        await self._served.handle.signal(
            messages.PROGRESS, pack(StepProgress(ticket.number, ticket.start, *news))
        )
        self._ended.difference_update(ended)

    async def _perform(self) -> Report:
        ticket = self._ticket
        try:
            op = await _patiently(lambda: self._served.follower.operation(ticket))
        except Exception as why:
            what = f"a worker could not follow it to step {ticket.number} ({str(why)[:500]})"
            return _refused(f"{what}; give every worker the same code, and then run or resume it again")
        if op is None:
            return Report("lost")
        self.source = self._served.follower.source
        self._codec = self.source.codec if self.source else self._codec
        KEY.set(GivenKey((ticket.key,)))
        PARENT.set(self)
        while True:
            try:
                value, error = await self._start(op), None
            except (Exception, asyncio.CancelledError) as failure:
                value, error = None, failure
            except (SystemExit, KeyboardInterrupt):  # asyncio would let these end the worker.
                return Report("lost")
            if (report := await self._end(op, value, error)) is not None:
                return report

    async def _start(self, op: Any) -> Any:
        """Perform the step once, with the records of what earlier starts did inside it."""
        kind, _, _, idempotent = describe(op)
        self._journal, loaded = None, time.time()
        if kind not in ("ask", "child"):
            query = self._served.handle, messages.NESTED, NestedRecord, 0, self._ticket.origin
            if self._has_records and (records := await _patiently(partial(ask_all, *query))):
                self._journal = self._new_journal(records, loaded)
            StepScope(self, op, idempotent).enter()
        return await metered(op, self)

    async def _end(self, op: Any, value: Any, error: BaseException | None) -> Report | None:
        """What came of one start. None if a child run had parked, and it is time to start again."""
        journal, ticket, halt = self.journal(), self._ticket, self._halt
        if self._interrupted is journal:
            self.task.uncancel()
        is_void = halt is not None and halt.outcome != "cancelled"  # A failure may be of our making.
        if (records := journal.end(value, error)) and not is_void:
            await self.keep(records)
        if halt is not None and (journal.halt or halt.outcome == "over_budget" or (is_void and error)):
            return halt
        if isinstance(journal.halt, FAILURES):
            error = journal.halt
        elif journal.halt is not None and journal.children and not isinstance(journal.halt, Stopped):
            await self._await_children(journal)
            return None
        elif journal.halt is not None:
            return self._halted(journal.halt)
        elif isinstance(error, asyncio.CancelledError):
            raise error
        elif isinstance(error, Parked) and describe(op)[3]:  # Its parent shows what a child waits for.
            if error.waiting != self._waiting:
                self._waiting = error.waiting
                await self.save()
            await asyncio.sleep(_CHILD_POLL_SECONDS)
            return None
        elif isinstance(op, RunOp) and isinstance(error, (*MENDABLE, Unloadable)):
            return _refused(f"its child cannot go on ({str(error)[:1000]}); {_MEND}")
        outcome, data = encode_outcome(self.encode, ticket.number, ticket.label, value, error)
        digest = ticket.digest if is_ask_digest(ticket.digest) else b""
        return Report(outcome, data or b"", digest=digest, abandoned=tuple(self._abandoned))  # type: ignore[arg-type]

    def _halted(self, halt: BaseException) -> Report:
        """What was asked for inside the step has ended it."""
        if isinstance(halt, Stopped):
            return Report("stopped", str(halt).encode(errors="replace"))
        if isinstance(halt, Parked):
            return Report("parked", pack(halt.wake_at))
        if isinstance(halt, Diverged) and halt.run_id == self._served.handle.id:
            return _refused(str(halt))
        if isinstance(halt, (*MENDABLE, Unrecordable)):
            return _refused(f"its step cannot go on ({str(halt)[:1000]}); {_MEND}")
        return Report("lost")

    async def _await_children(self, journal: Journal) -> None:
        """Show what the child runs inside a step wait for, until one of them has something to do."""
        halt: Any = journal.halt
        self._waiting, self._has_records = halt.waiting, True
        await _patiently(partial(self._tell, None))
        while halt.wake_at is None or time.time() < halt.wake_at:
            await asyncio.sleep(_CHILD_POLL_SECONDS)
            with suppress(StoreError):  # Its server is away.
                runs = [await asyncio.to_thread(op.store.status, op.run_id) for op, _ in journal.children]
                waiting = [wait for run in runs if run.status == "parked" for wait in run.waiting]
                if waiting != list(self._waiting):
                    break
        self._waiting = ()
        await _patiently(partial(self._tell, None))


def _refused(why: str) -> Report:
    return Report("refused", why.encode(errors="replace"))


async def _patiently(call: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """A server that is away is no reason to fail a step."""
    while True:
        try:
            return await call()
        except RPCError as error:
            if error.status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.PERMISSION_DENIED):
                raise
        await asyncio.sleep(_RETRY_SECONDS)


class Follower:
    """Finds the operation that a ticket names.

    Operations hold closures, connections and keys, so they never travel. Usually this process is the one that
    steps the program, and has the operation at hand. If not, it steps a copy with the workflow's outcomes.
    """

    def __init__(self, handle: WorkflowHandle[Any, Any], first_execution: str) -> None:
        self._handle = handle
        self._first_execution = first_execution
        self.source: Replay | None = None  # The program that had the last operation.
        self._replay: Replay | None = None
        self._catching_up = asyncio.Lock()

    async def operation(self, ticket: Ticket) -> Any:
        """None if the program has had that step's outcome already. It passes on the step's context."""
        at_hand = self._replay, STEPPED.get(self._first_execution)
        replay = next((each for each in at_hand if each and _has(each, ticket)), None)
        self.source = replay = replay or await self._catch_up(ticket)
        if (token := replay.open.get(ticket.number)) is None:
            return None
        if not _has(replay, ticket):
            raise diverged(replay.run_id, ticket.number, ticket.label, f"another {token.job.label}")
        replay.pass_context(token)
        return token.op

    def close(self) -> None:
        if self._replay is not None:
            self._replay.abandon()

    async def _catch_up(self, ticket: Ticket) -> Replay:
        async with self._catching_up:
            replay = self._replay or new_replay(self._handle.id, await first_input(self._handle))
            if self._replay is None:
                await self._learn_patches(replay)
                self._replay = replay
                replay.catch_up()
            while not _has(replay, ticket) and (
                turns := await ask(self._handle, messages.TURNS, list[StepRecord], replay.turn)
            ):
                await self._learn_patches(replay)
                for entry in turns:
                    if entry.number not in replay.open:
                        raise diverged(replay.run_id, entry.number, "an outcome", "nothing")
                    replay.settle(entry)
                    replay.fresh.clear()
                    replay.withdrawn.clear()
            return replay

    async def _learn_patches(self, replay: Replay) -> None:
        replay.patches.update(await ask_all(self._handle, messages.PATCHES, tuple[str, bool], 0))


def _has(replay: Replay, ticket: Ticket) -> bool:
    """A program that was unwound still lists its steps, but their context is gone and their files closed."""
    token = replay.open.get(ticket.number)
    return token is not None and not token.settled and replay.matches(token, ticket.label, ticket.digest)
