"""A client's questions and orders, as coroutines for the SDK's loop.

A run's state is read from its memo, and changed by signals, so both work while no worker is up.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from msgspec.structs import replace
from temporalio.api.enums.v1 import TaskQueueType, WorkflowTaskFailedCause
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from taktio.durable import Budget, Diverged, NotFound, RunInfo, StepInfo, StoreError
from taktio.durable.run import (
    FINAL,
    LINGER_SECONDS,
    AnswerRecord,
    RunNews,
    RunOp,
    Status,
    entrypoints,
)
from taktio.temporal import messages
from taktio.temporal.connection import AWAY, CALL_AT_MOST, Target, ask_all, first_input, latest_events
from taktio.temporal.messages import Start, Summary, pack, unpack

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
    return {messages.MEMO: pack(Summary(start.name, start.digest, start.budget))}


class Remote:
    def __init__(self, target: Target, client: Client) -> None:
        self.client = client
        self._target = target

    def handle(self, run_id: str) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(run_id)

    async def look(self, run_id: str) -> RunSnapshot:
        absent = NotFound(f"Temporal has no run {run_id!r}; `taktio runs` lists those that it has")
        try:
            found = await self.handle(run_id).describe(rpc_timeout=CALL_AT_MOST)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace"):
                raise absent from None
            raise
        if found.workflow_type != messages.WORKFLOW:
            raise absent
        snapshot = await _snapshot(found)
        if found.status == WorkflowExecutionStatus.TERMINATED:
            await _add_termination(self.client, snapshot)
        elif snapshot.summary.status not in FINAL:
            if found.raw_description.HasField("pending_workflow_task"):
                await _add_unseen(self.client, snapshot, found.raw_description.pending_workflow_task.attempt)
            await self._drop_stale_waits(snapshot)
        return snapshot

    async def runs(self, status: Status | None, limit: int | None) -> list[RunInfo]:
        found: list[RunInfo] = []
        query = f"WorkflowType = '{messages.WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew'"
        if status is not None:
            query += f" AND ExecutionStatus {'!=' if status in FINAL else '='} 'Running'"
        async for execution in self.client.list_workflows(query, rpc_timeout=CALL_AT_MOST):
            if len(found) == limit:
                break
            snapshot = await _snapshot(execution)
            if snapshot.summary.status == "parked":  # It may have been answered.
                snapshot = await self.look(execution.id)
            if status in (None, snapshot.summary.status):
                found.append(snapshot.info)
        return sorted(found, key=lambda run: -run.created)

    async def news(self, run_id: str, after: int) -> RunNews:
        run = (await self.look(run_id)).info  # First: if it has ended, the steps that follow are all.
        steps = list(enumerate(await self._steps(run_id, messages.ENDED, after), after + 1))
        return steps, run, await self._ending(run_id) if run.status == "done" else None

    async def history(self, run_id: str) -> list[StepInfo]:
        await self.look(run_id)
        return await self._steps(run_id, messages.STEPS, 0)

    async def _steps(self, run_id: str, query: str, first: int) -> list[StepInfo]:
        try:
            return await ask_all(self.handle(run_id), query, StepInfo, first, rpc_timeout=CALL_AT_MOST)
        except (RPCError, WorkflowQueryFailedError) as error:
            raise StoreError(
                f"the steps of run {run_id!r} come from a worker that has its code, and none gave them "
                f"({error}); start one with `taktio worker`"
            ) from None

    async def signal(self, run_id: str, name: str, argument: bytes | str) -> bool:
        """False if the run has ended."""
        try:
            await self.handle(run_id).signal(name, argument, rpc_timeout=CALL_AT_MOST)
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

    async def begin(self, op: RunOp[Any], start: Start | None, budget: Budget | None) -> None:
        """Start a run or, if it exists already, let it go on under `budget`."""
        run_id = op.run_id
        with suppress(WorkflowAlreadyStartedError):
            if start is not None:
                await self.client.start_workflow(
                    messages.WORKFLOW,
                    pack(start),
                    id=run_id,
                    task_queue=self._target.task_queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    memo=first_memo(start),
                    task_timeout=TASK_AT_MOST,
                    rpc_timeout=CALL_AT_MOST,
                )
                return
        summary = (await self.look(run_id)).summary
        if start is not None and start.digest != summary.digest:
            recorded = await first_input(self.handle(run_id))
            if start.digest != entrypoints.present_digest(recorded.arguments):
                raise op.other_arguments(summary.function)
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
                    snapshot, heard = await self.look(run_id), time.monotonic()
                    if snapshot.summary.status in FINAL:
                        return snapshot.info, await ending
                    if lonely is not None and heard > lonely:
                        lonely = None
                        await self._warn_if_unserved(snapshot)
                except RPCError as error:
                    if error.status not in AWAY or time.monotonic() - heard > _OUTAGE_SECONDS:
                        raise
                    continue
                if snapshot.trouble is not None:
                    raise snapshot.trouble
                if snapshot.summary.is_refused:
                    if snapshot.summary.reason.startswith(f"run {run_id!r} diverged"):  # Inside a step.
                        raise Diverged(snapshot.summary.reason, run_id)
                    raise Unloadable(f"run {run_id!r} is waiting: {snapshot.summary.reason}")
                if _has_parked(snapshot.info, wait):
                    return snapshot.info, None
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

    async def _warn_if_unserved(self, snapshot: RunSnapshot) -> None:
        run, queue = snapshot.info, snapshot.execution.task_queue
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

    async def _drop_stale_waits(self, snapshot: RunSnapshot) -> None:
        """A parent hears only later that its child has been answered."""
        summary = snapshot.summary
        for child in {wait.run_id for wait in summary.waiting} - {snapshot.execution.id}:
            with suppress(NotFound):  # It is in a worker's own store.
                theirs = {
                    (wait.run_id, wait.step, wait.nested) for wait in (await self.look(child)).summary.waiting
                }
                left = [
                    w for w in summary.waiting if w.run_id != child or (child, w.step, w.nested) in theirs
                ]
                if len(left) < len(summary.waiting):
                    summary = snapshot.summary = replace(summary, waiting=tuple(left), status="running")


def _has_parked(run: RunInfo, wait: bool) -> bool:
    if run.status != "parked" or (wait and all(each.kind == "approval" for each in run.waiting)):
        return False
    return run.wake_at is None or run.wake_at > time.time() + LINGER_SECONDS


_REFUSALS = {
    cause
    for name, cause in WorkflowTaskFailedCause.items()
    if any(word in name for word in ("_BAD_", "_DUPLICATE_", "_LIMIT_EXCEEDED", "_TOO_LARGE"))
}


@dataclass
class RunSnapshot:
    """A run as the server has it. `summary` is brought up to date with what no worker has seen yet."""

    execution: WorkflowExecution
    summary: Summary
    trouble: Exception | None = None  # Why no worker can step it.

    @property
    def info(self) -> RunInfo:
        summary, created = self.summary, self.summary.created or self.execution.start_time.timestamp()
        updated = summary.updated or created
        since = max(0.0, time.time() - updated) if summary.status == "running" else 0.0
        return RunInfo(
            id=self.execution.id,
            status=summary.status,
            function=summary.function,
            created=created,
            updated=updated,
            steps=summary.spent.steps,
            seconds=summary.seconds + since,
            tokens=summary.spent.tokens,
            cost=None if summary.spent.unpriced else summary.spent.cost,
            known_cost=summary.spent.cost,
            budget=summary.budget,
            reason=summary.reason,
            waiting=summary.waiting,
            wake_at=summary.timer if summary.status == "parked" else None,
        )


async def _snapshot(execution: WorkflowExecution) -> RunSnapshot:
    summary = unpack(await execution.memo_value(messages.MEMO), Summary)
    if execution.status not in (None, WorkflowExecutionStatus.RUNNING) and summary.status not in FINAL:
        how = execution.status.name.lower().replace("_", " ") if execution.status else ""
        summary = replace(summary, status="stopped", reason=f"{how} in Temporal", waiting=(), timer=None)
    return RunSnapshot(execution, summary)


async def _add_termination(client: Client, snapshot: RunSnapshot) -> None:
    """The server ends a run whose history is overfilled before the run itself can see that."""
    last = await anext(latest_events(client, snapshot.execution.id, snapshot.execution.run_id))
    if why := last.workflow_execution_terminated_event_attributes.reason[:500].rstrip("."):
        advice = "; split the work into child runs, or keep big results in files" * ("exceeds limit" in why)
        snapshot.summary = replace(snapshot.summary, reason=f"terminated in Temporal ({why}){advice}")


async def _add_unseen(client: Client, snapshot: RunSnapshot, attempt: int) -> None:
    """A workflow task is due, so the memo may be behind the history."""
    summary = replace(snapshot.summary, is_refused=False)
    if summary.status == "running" and not summary.waiting and attempt == 1:
        return
    if summary.status == "parked":
        summary = replace(summary, status="ready")
    async for event in latest_events(client, snapshot.execution.id, snapshot.execution.run_id):
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        signal = event.workflow_execution_signaled_event_attributes
        if signal.signal_name == messages.ANSWER:
            answer = unpack(signal.input.payloads[0].data, tuple[AnswerRecord, bytes])[0]
            answered = snapshot.execution.id, answer.number, answer.nested
            left = [w for w in summary.waiting if (w.run_id, w.step, w.nested) != answered]
            summary = replace(summary, waiting=tuple(left))
        elif attempt > 1 and snapshot.trouble is None:
            snapshot.trouble = _trouble(snapshot.execution.id, event.workflow_task_failed_event_attributes)
    if snapshot.trouble is not None:
        status: Status = "diverged" if isinstance(snapshot.trouble, Diverged) else "interrupted"
        summary = replace(summary, status=status, reason=str(snapshot.trouble))
    snapshot.summary = summary


def _trouble(run_id: str, failed: Any) -> Exception | None:
    causes, said = WorkflowTaskFailedCause, failed.failure.message
    if failed.failure.application_failure_info.type == "Diverged":
        return Diverged(said, run_id)
    if failed.cause == causes.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR:
        return Diverged(
            f"run {run_id!r} diverged from its history ({said}); restore the code that began the run on "
            "the workers, or start again under a new id",
            run_id,
        )
    if failed.cause == causes.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE:
        return StoreError(f"a worker cannot step run {run_id!r} ({said}); it goes on once that is mended")
    if failed.cause in _REFUSALS:
        return StoreError(
            f"Temporal refuses the next steps of run {run_id!r} ({said}); if one of the server's limits "
            "is below its default, raise it and the run goes on; or else stop the run"
        )
    return None
