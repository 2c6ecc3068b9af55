"""Stopping the runs that a step has started, when that step is cancelled or its run ends.

Each is a workflow of its own, which may be on another server, so Temporal's parent-close policy cannot
reach it. The parent's history names it before it starts, so any worker can stop it.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import FailureError

from taktio.durable import NotFound
from taktio.temporal.connection import Target
from taktio.temporal.messages import STOP_CHILD, Child, pack, unpack
from taktio.temporal.remote import Remote

_A_STOP_AT_MOST = timedelta(seconds=60)  # A server that is gone must not keep the parent from ending.


class Children:
    """Workflow code."""

    def __init__(self) -> None:
        self._by_step: dict[int, dict[Child, None]] = {}
        self._stops: dict[int, list[asyncio.Task[None]]] = {}

    def adopt(self, number: int, child: Child) -> None:
        self._by_step.setdefault(number, {})[child] = None

    def release(self, number: int) -> None:
        """The step has ended by itself, so what it left running it meant to."""
        self._by_step.pop(number, None)

    def stop(self, number: int) -> None:
        for child in self._by_step.pop(number, ()):
            self._stops.setdefault(number, []).append(asyncio.create_task(_stop(child)))

    async def stopped(self, number: int) -> None:
        self.stop(number)
        for stop in self._stops.get(number, ()):
            await asyncio.shield(stop)

    async def all_stopped(self) -> None:
        for number in list(self._by_step):
            self.stop(number)
        for number in list(self._stops):
            await self.stopped(number)


async def _stop(child: Child) -> None:
    with suppress(FailureError):
        await workflow.execute_local_activity(
            STOP_CHILD, pack(child), schedule_to_close_timeout=_A_STOP_AT_MOST
        )


@activity.defn(name=STOP_CHILD)
async def stop_child(data: bytes) -> None:
    child = unpack(data, Child)
    target = Target.of(child.address, child.namespace, None)
    reason = f"stopped by its parent, {activity.info().workflow_id}"
    with suppress(NotFound):
        await Remote(target, await target.connect()).stop(child.run_id, reason)
