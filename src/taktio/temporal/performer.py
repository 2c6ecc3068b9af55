"""The activities: a worker's side of `placement`. Each ticket is performed at most once by this process."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from msgspec.structs import replace
from temporalio import activity
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from taktio import ops
from taktio.durable import (
    AlreadyRunning,
    BudgetExceeded,
    Diverged,
    Parked,
    StoreError,
    Unrecordable,
    Wait,
    entrypoints,
)
from taktio.durable.budget import Ledger
from taktio.durable.codec import Codec
from taktio.durable.keys import KEY
from taktio.durable.metering import metered
from taktio.temporal import messages
from taktio.temporal.followers import Follower
from taktio.temporal.messages import (
    Child,
    Home,
    Progress,
    Report,
    Spent,
    Start,
    Ticket,
    encode,
    key_of,
    pack,
    unpack,
)
from taktio.temporal.remote import Unloadable
from taktio.temporal.remote_run import ADOPT

_CHILD_POLL_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_TIMEOUTS_OF_GRACE = 3  # How long a step goes on after Temporal has given up on its activity.
_MENDABLE = (
    AlreadyRunning,
    Diverged,
    StoreError,
    Unloadable,
)  # A child's halts that must not become its outcome.


class Performer:
    def __init__(self, client: Client, home: Home) -> None:
        self._client = client
        self._home = home
        self._guests: dict[tuple[str, int], _Guest] = {}

    @activity.defn(name=messages.CLAIM)
    async def claim(self, data: bytes) -> bytes:
        start, run_id = unpack(data, Start), activity.info().workflow_id or ""
        try:
            function = await asyncio.to_thread(entrypoints.load, run_id, start.function, start.script)
            Codec(function.__module__).decode(start.arguments)
        except (Exception, SystemExit) as error:
            problem = (
                f"a worker on {self._home.host} cannot load {start.function} ({error.__cause__ or error!r}); "
                "give every worker the program's code, and then run or resume it again"
            )
            return pack(replace(self._home, problem=problem))
        return pack(self._home)

    @activity.defn(name=messages.PERFORM)
    async def perform(self, data: bytes) -> bytes:
        performance = self._performance(unpack(data, Ticket))
        performance.watchers += 1
        try:
            while not (await asyncio.wait([performance.task], timeout=self._home.heartbeat_timeout / 4))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            if not activity.is_worker_shutdown():
                activity.raise_complete_async()  # The server has given up on it. The workflow will ask again.
            await performance.interrupt(Report("lost"))
        finally:
            performance.watchers -= 1
            performance.watched = time.monotonic()
        return pack(performance.report())

    @activity.defn(name=messages.CANCEL)
    async def cancel(self, data: bytes) -> bytes:
        self._performance(unpack(data, Ticket)).halt(Report("cancelled"))  # It may have overtaken its step.
        return b""

    async def tidy(self) -> None:
        """For ever: end the steps that no workflow waits for, and forget the runs that have gone quiet."""
        grace = _TIMEOUTS_OF_GRACE * self._home.heartbeat_timeout
        while True:
            await asyncio.sleep(self._home.heartbeat_timeout)
            for run, guest in list(self._guests.items()):
                for performance in guest.performances.values():
                    if performance.unwatched_for(grace):
                        performance.halt(Report("lost"))
                if guest.is_quiet(grace) and await guest.owes_nothing() and guest.is_quiet(grace):
                    self._guests.pop(run).follower.close()

    async def close(self) -> None:
        for guest in self._guests.values():
            await asyncio.gather(*[each.interrupt(Report("lost")) for each in guest.performances.values()])
            guest.follower.close()

    def _performance(self, ticket: Ticket) -> _Performance:
        info = activity.info()
        run, name = (info.workflow_run_id or "", ticket.era), (ticket.number, ticket.start)
        if run not in self._guests:
            handle = self._client.get_workflow_handle(info.workflow_id or "", run_id=run[0])
            self._guests[run] = _Guest(handle, ticket)
        guest = self._guests[run]
        if name not in guest.performances:
            guest.receive(ticket)
            guest.performances[name] = _Performance(guest, ticket)
        return guest.performances[name]


class _Guest:
    """A run whose home this is. Its steps share a ledger, so each sees what the others spend."""

    def __init__(self, handle: WorkflowHandle[Any, Any], ticket: Ticket) -> None:
        self.handle = handle
        self.follower = Follower(handle)
        self.ledger = Ledger(ticket.budget, handle.id)
        self.performances: dict[tuple[int, int], _Performance] = {}

    def is_quiet(self, seconds: float) -> bool:
        return all(each.task.done() and each.unwatched_for(seconds) for each in self.performances.values())

    async def owes_nothing(self) -> bool:
        """Whether no ticket can come again. One that came after it was forgotten would be performed twice."""
        try:
            described = (await self.handle.describe()).raw_description
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND
        return not (described.pending_activities or described.HasField("pending_workflow_task"))

    def receive(self, ticket: Ticket) -> None:
        ledger, spent = self.ledger, ticket.spent
        ledger.budget = ticket.budget
        ledger.steps, ledger.tokens = max(ledger.steps, spent.steps), max(ledger.tokens, spent.tokens)
        ledger.cost = max(ledger.cost, spent.cost)
        for name in [name for name in self.performances if name[0] < ticket.oldest]:
            self.performances.pop(name).halt(Report("lost"))


class _Performance:
    """One start of a step, and its meter. It outlives any one activity."""

    def __init__(self, guest: _Guest, ticket: Ticket) -> None:
        self.watchers = 0
        self.watched = time.monotonic()
        self.task = asyncio.create_task(self._perform(), context=Context())
        self._guest = guest
        self._ticket = ticket
        self._halt: Report | None = None
        self._spent = Spent()
        self._waiting: tuple[Wait, ...] = ()
        self._children: set[Child] = set()

    def unwatched_for(self, seconds: float) -> bool:
        return not self.watchers and time.monotonic() - self.watched > seconds

    def halt(self, report: Report) -> None:
        if self._halt is None:
            self._halt = report
            self.task.cancel()

    async def interrupt(self, report: Report) -> None:
        self.halt(report)
        await asyncio.wait([self.task])

    def report(self) -> Report:
        halted = self._halt or Report("lost")
        return replace(halted if self.task.cancelled() else self.task.result(), spent=self._spent)

    def admit(self, kind: str) -> None:
        try:
            self._guest.ledger.admit(kind)
        except BudgetExceeded as exceeded:
            self.halt(Report("over_budget", exceeded.limit.encode()))
            raise asyncio.CancelledError from None
        self._spent = replace(self._spent, steps=self._spent.steps + 1)

    def charge(self, tokens: int, cost: float) -> None:
        self._guest.ledger.charge(tokens, cost)
        self._spent = Spent(self._spent.steps, self._spent.tokens + tokens, self._spent.cost + cost)

    async def save(self) -> None:
        with suppress(RPCError):  # The totals go with the next report all the same.
            await self._tell(None)

    async def _adopt(self, child: Child) -> None:
        if child not in self._children:
            await _patiently(lambda: self._tell(child))
            self._children.add(child)

    async def _tell(self, child: Child | None) -> None:
        progress = Progress(self._ticket.number, self._ticket.start, self._spent, self._waiting, child)
        await self._guest.handle.signal(messages.PROGRESS, pack(progress))

    async def _perform(self) -> Report:
        ticket, codec = self._ticket, Codec()
        try:
            op = await _patiently(lambda: self._guest.follower.operation(ticket))
        except Exception as error:
            why = (
                f"a worker could not follow it to step {ticket.number} ({str(error)[:500]}); "
                "give every worker the same code, and then run or resume it again"
            )
            return Report("refused", why.encode(errors="replace"))
        if op is None:
            return Report("lost")
        KEY.set(key_of(ticket))
        ADOPT.set(lambda child: asyncio.run_coroutine_threadsafe(self._adopt(child), self.task.get_loop()))
        try:
            outcome, value = "ok", await self._outcome(op)
        except Exception as error:
            if self._halt is not None and self._halt.outcome != "cancelled":
                return self._halt  # The failure may be of our making.
            if _is_child(op) and isinstance(error, _MENDABLE):
                why = f"its child cannot go on ({str(error)[:1000]}); mend that, and then resume this run"
                return Report("refused", why.encode(errors="replace"))
            outcome, value = "error", error
        except (SystemExit, KeyboardInterrupt):  # asyncio would let these end the worker.
            return Report("lost")
        if self._halt is not None and self._halt.outcome == "over_budget":
            return self._halt
        try:
            return Report(outcome, encode(codec, value))  # type: ignore[arg-type]
        except Exception as why:
            lost = Unrecordable(f"step {ticket.number} ({ticket.label}) ran, but its result is lost: {why}")
            return Report("error", codec.encode(lost))

    async def _outcome(self, op: Any) -> Any:
        while True:
            try:
                return await metered(op, self)
            except Parked as parked:  # A child run. Its parent shows what it waits for.
                if not getattr(op, "idempotent", _is_child(op)):
                    raise
                if parked.waiting != self._waiting:
                    self._waiting = parked.waiting
                    await self.save()
            await ops.Sleep(_CHILD_POLL_SECONDS)


def _is_child(op: Any) -> bool:
    return getattr(op, "journal_kind", "") == "child"


async def _patiently(call: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """A server that is away is no reason to fail a step."""
    while True:
        try:
            return await call()
        except RPCError as error:
            if error.status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.PERMISSION_DENIED):
                raise
        await asyncio.sleep(_RETRY_SECONDS)
