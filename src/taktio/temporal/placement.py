"""Workflow code: which worker a run's steps go to, and what becomes of a step when that one is lost.

All of a run's steps go to one process, its home, through a task queue that no other polls. Temporal retries
none of them. When one goes quiet, its ticket is sent to the same queue again, and the process, which
remembers its tickets, only reports on it. So a server that restarts costs nothing, and a ticket that
nobody takes means that the process is gone.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError, TimeoutType

from taktio import ops
from taktio.durable import Store
from taktio.durable.run import (
    RunOp,
    kind_of,
)
from taktio.temporal.messages import (
    CANCEL,
    CLAIM,
    PERFORM,
    Home,
    Report,
    Start,
    Ticket,
    host_queue,
    pack,
    unpack,
)

_ONCE = RetryPolicy(maximum_attempts=1)
_A_STEP_AT_MOST = timedelta(days=3650)  # Temporal wants a figure. Budgets and heartbeats are the real bounds.
_A_CLAIM_AT_MOST = timedelta(seconds=60)
_ON_DISK = ("taktio._project.", "taktio.workflows.", "taktio.loops.", "taktio.agents.workspace")
_WRITERS = ops.Run, ops.WriteFile


def uses_disk(op: Any) -> bool:
    """Whether later steps may count on what this one leaves on its machine."""
    kind = kind_of(type(op))  # type: ignore[arg-type]
    if kind == "ask":
        return op.workspace is not None
    if kind in ("step", "call", "tool"):
        function = getattr(op.tool if kind == "tool" else op, "function", None)
        while isinstance(function, partial):
            function = function.func
        return function in _WRITERS or (getattr(function, "__module__", None) or "").startswith(_ON_DISK)
    return isinstance(op, _WRITERS) or (isinstance(op, RunOp) and isinstance(op.store, Store))


class Placement:
    """`notify` is called when `obstacle` changes."""

    def __init__(self, start: Start, notify: Callable[[], None]) -> None:
        self.host = start.host  # The machine that the run may not leave.
        self.obstacle = ""  # Why there is no home.
        self.is_refused = False
        self._start = pack(start)
        self._notify = notify
        self.known_home = None if start.continuation is None else start.continuation.home
        self.problem = ""  # Why the last home refused a step.
        self._claiming: asyncio.Task[Home] | None = None
        self.sent: dict[int, tuple[Home, Ticket]] = {}

    async def home(self) -> Home:
        if self.known_home is not None:
            return self.known_home
        self._claiming = self._claiming or asyncio.create_task(self._claim())
        return await asyncio.shield(self._claiming)

    def reconsider(self) -> None:
        """After a wait for a person, the home may be long gone. To look afresh beats timing out on it."""
        if not self.sent:
            self.known_home = None

    async def perform(self, home: Home, ticket: Ticket, *, may_have_begun: bool = False) -> Report:
        self.sent[ticket.number] = home, ticket
        try:
            while True:
                try:
                    report = unpack(await self._send(PERFORM, home, ticket, ticket.key), Report)
                except ActivityError as error:
                    timeout = error.cause.type if isinstance(error.cause, TimeoutError) else None
                    if timeout == TimeoutType.HEARTBEAT:
                        may_have_begun = True
                        continue
                    untaken = timeout == TimeoutType.SCHEDULE_TO_START and not may_have_begun
                    report = Report("refused" if untaken else "lost")
                if report.outcome in ("refused", "lost") and self.known_home is home:
                    self.known_home, self.problem = None, report.value.decode()
                return report
        finally:
            del self.sent[ticket.number]

    async def cancel(self, number: int) -> None:
        """Temporal's own cancellation would arrive only with the next heartbeat."""
        if number in self.sent:
            home, ticket = self.sent[number]
            with suppress(ActivityError):  # The step's own activity will tell of a lost worker.
                await self._send(CANCEL, home, ticket, None)  # It may be sent twice, and ids must differ.

    async def _send(self, activity: str, home: Home, ticket: Ticket, id: str | None) -> bytes:
        patience = timedelta(seconds=home.heartbeat_timeout)
        return await workflow.execute_activity(  # type: ignore[no-any-return]
            activity,
            pack(ticket),
            activity_id=id,
            summary=ticket.label[:80],
            task_queue=home.queue,
            retry_policy=_ONCE,
            schedule_to_start_timeout=patience,
            heartbeat_timeout=patience,
            start_to_close_timeout=_A_STEP_AT_MOST,
        )

    async def _claim(self) -> Home:
        while problem := self.problem or (home := await self._find()).problem:
            self.is_refused, self.problem = True, ""
            self._set_obstacle(problem)
            await workflow.wait_condition(lambda: not self.is_refused)
            self._set_obstacle("")
        self.known_home, self._claiming = home, None
        self._set_obstacle("")
        return home

    async def _find(self) -> Home:
        """A local activity runs where the program is being stepped, which is the best place for its steps."""
        found = await workflow.execute_local_activity(
            CLAIM, self._start, start_to_close_timeout=_A_CLAIM_AT_MOST
        )
        if self.host not in (None, unpack(found, Home).host):
            self._set_obstacle(f"its files are on {self.host}; it goes on when a worker is up there")
            found = await workflow.execute_activity(
                CLAIM,
                self._start,
                task_queue=host_queue(workflow.info().task_queue, self.host or ""),
                start_to_close_timeout=_A_CLAIM_AT_MOST,
            )
        return unpack(found, Home)

    def _set_obstacle(self, reason: str) -> None:
        self.obstacle = reason
        self._notify()
