"""The activities: a worker's side of `placement`. Each ticket is performed at most once by this process."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import Context
from datetime import timedelta
from functools import partial
from threading import Lock, get_ident
from typing import Any, NoReturn

from msgspec.structs import replace
from temporalio import activity
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from taktio import ops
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
    KEY,
    MENDABLE,
    CannotPark,
    Codec,
    Journal,
    NestedRecord,
    Replay,
    RunOp,
    Scope,
    Spending,
    describe,
    diverged,
    encode_outcome,
    entrypoints,
    is_ask_digest,
    metered,
)
from taktio.temporal import children, messages
from taktio.temporal.connection import ask, first_input, sdk_loop
from taktio.temporal.hosting import RETIRED, STEPPED, new_replay
from taktio.temporal.messages import (
    Child,
    Home,
    Report,
    Start,
    StepProgress,
    Ticket,
    Totals,
    Turn,
    encode,
    key_of,
    pack,
    unpack,
)
from taktio.temporal.remote import Unloadable
from taktio.temporal.store import ADOPT

_CHILD_POLL_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_A_LOOK_AT_MOST = timedelta(seconds=2)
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
        run, name = (
            (ticket.first_execution or info.workflow_run_id or "", ticket.era),
            (ticket.number, ticket.start),
        )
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
        spending, spent = self.spending, ticket.spent
        spending.budget = ticket.budget
        spending.steps, spending.tokens = max(spending.steps, spent.steps), max(spending.tokens, spent.tokens)
        spending.cost = max(spending.cost, spent.cost)
        for name in [name for name in self.attempts if name[0] < ticket.oldest]:
            self.attempts.pop(name).halt(Report("lost"))


class _StepAttempt:
    """One start of a step, and its meter. It outlives any one activity."""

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

    def encode(self, value: Any) -> bytes:
        return encode(self._codec, value)

    async def keep(self, records: list[NestedRecord]) -> None:
        for page in _pages(records):
            await _patiently(partial(self._tell, None, page))

    def keep_blocking(self, records: list[NestedRecord]) -> None:
        asyncio.run_coroutine_threadsafe(self.keep(records), sdk_loop()).result()

    def interrupt(self) -> None:
        def cancel(journal: Journal) -> None:
            if not journal.is_over and self._interrupted is not journal:
                self._interrupted = journal
                self.task.cancel()

        self.task.get_loop().call_soon_threadsafe(cancel, self.journal())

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
        ticket = self._ticket
        progress = StepProgress(ticket.number, ticket.start, self._spent, self._waiting, child, records)
        await self._served.handle.signal(messages.PROGRESS, pack(progress))

    async def _perform(self) -> Report:
        ticket = self._ticket
        try:
            op = await _patiently(lambda: self._served.follower.operation(ticket))
        except Exception as error:
            why = (
                f"a worker could not follow it to step {ticket.number} ({str(error)[:500]}); "
                "give every worker the same code, and then run or resume it again"
            )
            return Report("refused", why.encode(errors="replace"))
        if op is None:
            return Report("lost")
        self.source = self._served.follower.source
        self._codec = self.source.codec if self.source else self._codec
        KEY.set(key_of(ticket))
        ADOPT.set(lambda child: asyncio.run_coroutine_threadsafe(self._adopt(child), self.task.get_loop()))
        try:
            value, failure = await self._outcome(op), None
        except _Halted as halted:
            return halted.report
        except Exception as error:
            if self._halt is not None and self._halt.outcome != "cancelled":
                return self._halt  # The failure may be of our making.
            if isinstance(op, RunOp) and isinstance(error, (*MENDABLE, Unloadable)):
                why = f"its child cannot go on ({str(error)[:1000]}); mend that, and then resume this run"
                return Report("refused", why.encode(errors="replace"))
            value, failure = None, error
        except (SystemExit, KeyboardInterrupt):  # asyncio would let these end the worker.
            return Report("lost")
        if self._halt is not None and self._halt.outcome == "over_budget":
            return self._halt
        outcome, data = encode_outcome(self.encode, ticket.number, ticket.label, value, failure)
        return Report(outcome, data or b"", digest=ticket.digest if is_ask_digest(ticket.digest) else b"")  # type: ignore[arg-type]

    async def _outcome(self, op: Any) -> Any:
        while True:
            try:
                return await self._start(op)
            except _ChildrenParked as parked:
                await self._await_children(parked.args[0])
                continue
            except Parked as parked:  # A child run. Its parent shows what it waits for.
                if not getattr(op, "idempotent", isinstance(op, RunOp)):
                    raise
                if parked.waiting != self._waiting:
                    self._waiting = parked.waiting
                    await self.save()
            await ops.Sleep(_CHILD_POLL_SECONDS)

    async def _start(self, op: Any) -> Any:
        """Perform the step once, with the records of what earlier starts did inside it."""
        kind, _, _, idempotent = describe(op)
        if kind in ("ask", "child"):
            return await metered(op, self)
        loaded, records = time.time(), await self._load()
        self._journal = self._new_journal(records, loaded) if records else None
        Scope(self, op, idempotent).enter()
        try:
            value = await metered(op, self)
        except (Exception, asyncio.CancelledError) as error:
            await self._end(None, error)
            raise
        await self._end(value, None)
        return value

    async def _load(self) -> list[NestedRecord]:
        records: list[NestedRecord] = []
        while self._has_records:
            first = pack((self._ticket.origin, len(records)))
            page = await _patiently(partial(ask, self._served.handle, messages.NESTED, first))
            if not (more := unpack(page, list[NestedRecord])):
                break
            records += more
        return records

    async def _end(self, value: Any, error: BaseException | None) -> None:
        journal = self.journal()
        if self._interrupted is journal:
            self.task.uncancel()
        if (records := journal.end(value, error)) and (
            self._halt is None or self._halt.outcome == "cancelled"
        ):
            await self.keep(records)
        if journal.halt is not None:
            self._raise(journal)

    def _raise(self, journal: Journal) -> NoReturn:
        """What was asked for inside the step has ended it."""
        halt = journal.halt
        if self._halt is not None:
            raise asyncio.CancelledError
        if isinstance(halt, CannotPark):
            raise halt
        if isinstance(halt, Stopped):
            raise _Halted(Report("stopped", str(halt).encode(errors="replace")))
        if journal.children:
            raise _ChildrenParked(journal)
        if isinstance(halt, Parked):
            raise _Halted(Report("parked", pack(halt.wake_at)))
        if isinstance(halt, Diverged) and halt.run_id == self._served.handle.id:
            raise _Halted(Report("refused", str(halt).encode(errors="replace")))
        if isinstance(halt, (*MENDABLE, Unrecordable)):
            why = f"its step cannot go on ({str(halt)[:1000]}); mend that, and then resume this run"
            raise _Halted(Report("refused", why.encode(errors="replace")))
        raise _Halted(Report("lost"))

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


class _Halted(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


class _ChildrenParked(Exception):
    pass


def _pages(records: list[NestedRecord]) -> Iterator[tuple[NestedRecord, ...]]:
    """As many at a time as fit in one signal."""
    page: list[NestedRecord] = []
    size = 0
    for record in records:
        if page and size + len(pack(record)) > messages.PAYLOAD_BYTES_MAX:
            yield tuple(page)
            page, size = [], 0
        page.append(record)
        size += len(pack(record))
    yield tuple(page)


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
        for replay in (self._replay, STEPPED.get(self._first_execution)):
            if replay is not None and (op := _named(replay, ticket)) is not None:
                replay.pass_context(replay.open[ticket.number])
                self.source = replay
                return op
        async with self._catching_up:
            replay = self._replay or await self._begin()
            while (op := _named(replay, ticket)) is None:
                turns = unpack(await ask(self._handle, messages.TURNS, replay.turn), list[Turn])
                if not turns:
                    break
                await self._learn_patches(replay)
                for turn in turns:
                    _follow(replay, turn)
            if op is None and (token := replay.open.get(ticket.number)) is not None:
                raise diverged(replay.run_id, ticket.number, ticket.label, f"another {token.job.label}")
            if op is not None:
                replay.pass_context(replay.open[ticket.number])
            self.source = replay
            return op

    def close(self) -> None:
        if self._replay is not None:
            self._replay.abandon()

    async def _begin(self) -> Replay:
        replay = new_replay(self._handle.id, await first_input(self._handle))
        await self._learn_patches(replay)
        self._replay = replay
        self._replay.catch_up()
        return self._replay

    async def _learn_patches(self, replay: Replay) -> None:
        replay.patches |= unpack(await ask(self._handle, messages.PATCHES), dict[str, bool])


def _named(replay: Replay, ticket: Ticket) -> Any:
    token = replay.open.get(ticket.number)
    return token.op if token is not None and replay.matches(token, ticket.label, ticket.digest) else None


def _follow(replay: Replay, turn: Turn) -> None:
    if turn.number not in replay.open:
        raise diverged(replay.run_id, turn.number, "an outcome", "nothing")
    entry = replay.open[turn.number].job
    entry.outcome, entry.value, entry.tokens, entry.cost = turn.outcome, turn.value, turn.tokens, turn.cost
    entry.unpriced = turn.unpriced
    replay.settle(entry)
    replay.fresh.clear()
    replay.withdrawn.clear()
