"""Stopping the runs that a step has started, when that step is cancelled or its run ends.

Each is a workflow of its own, which may be on another server, so Temporal's parent-close policy cannot
reach it. The parent's history names it before it starts, so any worker can stop it. A parent that is
terminated runs no more code, so each child also has a guard: a true child workflow, which the server cancels
as the parent ends.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, FailureError

from taktio.durable import NotFound
from taktio.temporal import messages
from taktio.temporal.connection import Target
from taktio.temporal.messages import Child, Summary, pack, unpack
from taktio.temporal.remote import Remote

_A_STOP_AT_MOST = timedelta(seconds=60)  # A server that is gone must not keep the parent from ending.
_A_GUARD_AT_MOST = timedelta(days=1)

CUT_OFF = WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT


class Children:
    """Workflow code. The history of a run begun in format 1 has no guards, and so must not be `guarded`."""

    def __init__(self, *, guarded: bool) -> None:
        self._guarded = guarded
        self._by_step: dict[int, dict[Child, asyncio.Task[None] | None]] = {}  # Each with its guard.
        self._stops: dict[int, list[asyncio.Task[None]]] = {}
        self._guards = 0

    @property
    def adopted(self) -> list[tuple[int, Child]]:
        return [(number, child) for number, children in self._by_step.items() for child in children]

    @property
    def are_being_stopped(self) -> bool:
        return any(not stop.done() for stops in self._stops.values() for stop in stops)

    def adopt(self, number: int, child: Child) -> None:
        if child not in (children := self._by_step.setdefault(number, {})):
            self._guards += 1
            children[child] = asyncio.create_task(_guard(child, self._guards)) if self._guarded else None

    def release(self, number: int, only: Iterable[Child] | None = None) -> None:
        """They have ended. Or else the step has, by itself, and so what it left running it meant to."""
        for guard in self._take(number, only).values():
            if guard is not None:
                guard.cancel()

    def stop(self, number: int, only: Iterable[Child] | None = None) -> None:
        for child, guard in self._take(number, only).items():
            self._stops.setdefault(number, []).append(asyncio.create_task(_stop(child, guard)))

    async def stopped(self, number: int, only: Iterable[Child] | None = None) -> None:
        self.stop(number, only)
        for stop in self._stops.get(number, ()):
            await asyncio.shield(stop)

    async def all_stopped(self) -> None:
        for number in list(self._by_step):
            self.stop(number)
        for number in list(self._stops):
            await self.stopped(number)

    def _take(self, number: int, only: Iterable[Child] | None) -> dict[Child, asyncio.Task[None] | None]:
        if only is None:
            return self._by_step.pop(number, {})
        children = self._by_step.get(number, {})
        return {child: children.pop(child) for child in only if child in children}


async def _stop(child: Child, guard: asyncio.Task[None] | None) -> None:
    with suppress(FailureError):
        await workflow.execute_local_activity(
            messages.STOP_CHILD, pack(child), schedule_to_close_timeout=_A_STOP_AT_MOST
        )
    if guard is not None:
        guard.cancel()


async def _guard(child: Child, count: int) -> None:
    info = workflow.info()
    with suppress(FailureError):
        await workflow.execute_child_workflow(
            messages.GUARD,
            pack((info.workflow_id, child)),
            id=f"taktio-guard-{info.run_id}-{count}",
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            cancellation_type=workflow.ChildWorkflowCancellationType.TRY_CANCEL,
        )


@workflow.defn(name=messages.GUARD, sandboxed=False)
class ChildGuard:
    @workflow.run
    async def run(self, data: bytes) -> None:
        with suppress(asyncio.CancelledError):
            await workflow.wait_condition(lambda: False)
        await workflow.execute_activity(
            messages.STOP_ORPHAN,
            data,
            start_to_close_timeout=_A_STOP_AT_MOST,
            schedule_to_close_timeout=_A_GUARD_AT_MOST,
        )


@activity.defn(name=messages.STOP_ORPHAN)
async def stop_orphan(data: bytes) -> None:
    parent, child = unpack(data, tuple[str, Child])
    found = await activity.client().get_workflow_handle(parent).describe()
    if found.status in CUT_OFF:
        await stop(child, parent)
    elif unpack(await found.memo_value(messages.MEMO), Summary).is_continuing:
        raise ApplicationError(
            "the parent's next execution has no guards yet", category=ApplicationErrorCategory.BENIGN
        )


@activity.defn(name=messages.STOP_CHILD)
async def stop_child(data: bytes) -> None:
    await stop(unpack(data, Child), activity.info().workflow_id or "")


async def stop(child: Child, parent: str) -> None:
    target = Target.of(child.address, child.namespace, None)
    with suppress(NotFound):
        await Remote(target, await target.connect()).stop(child.run_id, f"stopped by its parent, {parent}")
