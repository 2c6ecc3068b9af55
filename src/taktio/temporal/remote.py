"""A client's questions and orders, as coroutines for the SDK's loop.

A run's state is read from its memo, and changed by signals, so both work while no worker is up.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from msgspec.structs import replace
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
)
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from taktio.durable import Budget, NotFound, RunInfo, StepInfo, StoreError
from taktio.durable.driver import LINGER_SECONDS
from taktio.durable.errors import diverged
from taktio.durable.records import FINAL, Status
from taktio.temporal import messages
from taktio.temporal.connection import AWAY, Target
from taktio.temporal.messages import Start, Summary, pack, unpack
from taktio.temporal.sighting import Sighting, add_termination, add_unseen, sight

_CALL_AT_MOST = timedelta(seconds=10)
# A worker must replay the longest history within this, or it would begin again for ever.
TASK_AT_MOST = timedelta(seconds=60)
_OUTAGE_SECONDS = 120.0  # How long a client that waits for a run sits out a server that is away.
_POLL_SECONDS = 0.02, 1.0
_LONELY_SECONDS = 5.0
_STOPPING_SECONDS = 3.0

logger = logging.getLogger("taktio.temporal")


class Unloadable(NotFound):
    """No worker could load or follow the run, which waits to be resumed."""


def first_memo(start: Start) -> dict[str, bytes]:
    return {messages.MEMO: pack(Summary(start.function, start.digest, start.budget))}


class Remote:
    def __init__(self, target: Target, client: Client) -> None:
        self.client = client
        self._target = target

    def handle(self, run_id: str) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(run_id)

    async def look(self, run_id: str) -> Sighting:
        absent = NotFound(f"Temporal has no run {run_id!r}; `taktio runs` lists those that it has")
        try:
            found = await self.handle(run_id).describe(rpc_timeout=_CALL_AT_MOST)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace"):
                raise absent from None
            raise
        if found.workflow_type != messages.WORKFLOW:
            raise absent
        sighting = await sight(found)
        if found.status == WorkflowExecutionStatus.TERMINATED:
            await add_termination(self.client, sighting)
        elif sighting.summary.status not in FINAL:
            if found.raw_description.HasField("pending_workflow_task"):
                await add_unseen(self.client, sighting, found.raw_description.pending_workflow_task.attempt)
            await self._drop_stale_waits(sighting)
        return sighting

    async def runs(self, status: Status | None, limit: int | None) -> list[RunInfo]:
        found: list[RunInfo] = []
        query = f"WorkflowType = '{messages.WORKFLOW}'"
        if status is not None:
            query += f" AND ExecutionStatus {'!=' if status in FINAL else '='} 'Running'"
        async for execution in self.client.list_workflows(query, rpc_timeout=_CALL_AT_MOST):
            if len(found) == limit:
                break
            sighting = await sight(execution)
            if sighting.summary.status == "parked":  # It may have been answered.
                sighting = await self.look(execution.id)
            if status in (None, sighting.summary.status):
                found.append(sighting.info)
        return sorted(found, key=lambda run: -run.created)

    async def history(self, run_id: str) -> list[StepInfo]:
        await self.look(run_id)
        handle = self.handle(run_id)
        steps: list[StepInfo] = []
        try:
            while page := unpack(
                await handle.query(messages.STEPS, len(steps), rpc_timeout=_CALL_AT_MOST), list[StepInfo]
            ):
                steps += page
        except (RPCError, WorkflowQueryFailedError) as error:
            raise StoreError(
                f"the steps of run {run_id!r} come from a worker that has its code, and none gave them "
                f"({error}); start one with `taktio worker`"
            ) from None
        return steps

    async def signal(self, run_id: str, name: str, argument: bytes | str) -> bool:
        """False if the run has ended."""
        try:
            await self.handle(run_id).signal(name, argument, rpc_timeout=_CALL_AT_MOST)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True

    async def stop(self, run_id: str, reason: str) -> bool:
        """False if the run had ended. If a worker is up, its tools are dead when this returns."""
        await self.look(run_id)
        if not await self.signal(run_id, messages.STOP, reason):
            return False
        deadline = time.monotonic() + _STOPPING_SECONDS
        while (await self.look(run_id)).summary.status not in FINAL and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return True

    async def start(self, run_id: str, start: Start) -> bool:
        """False if the run exists already."""
        try:
            await self.client.start_workflow(
                messages.WORKFLOW,
                pack(start),
                id=run_id,
                task_queue=self._target.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=first_memo(start),
                task_timeout=TASK_AT_MOST,
                rpc_timeout=_CALL_AT_MOST,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def resume(self, run_id: str, start: Start | None, budget: Budget | None) -> None:
        summary = (await self.look(run_id)).summary
        if start is not None and start.digest != summary.digest:
            raise diverged(
                run_id, 0, f"a call of {summary.function}", f"{start.function} with other arguments"
            )
        if summary.status not in FINAL and (summary.is_refused or budget not in (None, summary.budget)):
            await self.signal(run_id, messages.RESUME, pack(budget or summary.budget))

    async def follow(self, run_id: str, *, wait: bool) -> tuple[RunInfo, bytes | None]:
        """Wait for a run to end or to park. Gives it, and its result or error if it recorded one."""
        ending = asyncio.create_task(self._ending(run_id))
        delay, heard = _POLL_SECONDS[0], time.monotonic()
        lonely: float | None = heard + _LONELY_SECONDS
        try:
            while True:
                await asyncio.wait([ending], timeout=delay)
                delay = min(delay * 1.5, _POLL_SECONDS[1])
                try:
                    sighting, heard = await self.look(run_id), time.monotonic()
                    if sighting.summary.status in FINAL:
                        return sighting.info, await ending
                    if lonely is not None and heard > lonely:
                        lonely = None
                        await self._warn_if_unserved(sighting)
                except RPCError as error:
                    if error.status not in AWAY or time.monotonic() - heard > _OUTAGE_SECONDS:
                        raise
                    continue
                if sighting.trouble is not None:
                    raise sighting.trouble
                if sighting.summary.is_refused:
                    raise Unloadable(f"run {run_id!r} is waiting: {sighting.summary.reason}")
                if _has_parked(sighting.info, wait):
                    return sighting.info, None
        finally:
            ending.cancel()
            with suppress(asyncio.CancelledError, RPCError):
                await ending

    async def _ending(self, run_id: str) -> bytes | None:
        while True:
            try:
                return await self.handle(run_id).result()  # type: ignore[no-any-return]
            except WorkflowFailureError as failure:
                cause = failure.cause
                return cause.details[0] if isinstance(cause, ApplicationError) and cause.details else None
            except RPCError as error:
                if error.status not in AWAY:
                    raise
            await asyncio.sleep(_POLL_SECONDS[1])

    async def _warn_if_unserved(self, sighting: Sighting) -> None:
        run, queue = sighting.info, sighting.execution.task_queue
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        if run.status == "interrupted":
            logger.warning("run %r is waiting: %s", run.id, run.reason)
        elif not (await self.client.workflow_service.describe_task_queue(request)).pollers:
            advice = f"taktio worker --temporal {self._target.address} --task-queue {queue}"
            logger.warning("run %r is waiting for a worker; start one with `%s`", run.id, advice)

    async def _drop_stale_waits(self, sighting: Sighting) -> None:
        """A parent hears only later that its child has been answered."""
        summary = sighting.summary
        for child in {wait.run_id for wait in summary.waiting} - {sighting.execution.id}:
            with suppress(NotFound):  # It is in a worker's own store.
                theirs = {(wait.run_id, wait.step) for wait in (await self.look(child)).summary.waiting}
                left = [w for w in summary.waiting if w.run_id != child or (child, w.step) in theirs]
                if len(left) < len(summary.waiting):
                    summary = sighting.summary = replace(summary, waiting=tuple(left), status="running")


def _has_parked(run: RunInfo, wait: bool) -> bool:
    if run.status != "parked" or (wait and all(each.kind == "approval" for each in run.waiting)):
        return False
    return run.wake_at is None or run.wake_at > time.time() + LINGER_SECONDS
