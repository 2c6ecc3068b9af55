"""A run's state, read from what the server has, with no worker's help."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from taktio.durable import Diverged, RunInfo, StoreError
from taktio.durable.records import FINAL, Status
from taktio.durable.sqlite.tables import Verdict
from taktio.temporal import messages
from taktio.temporal.messages import Summary, unpack

_REFUSALS = {
    cause
    for name, cause in WorkflowTaskFailedCause.items()
    if any(word in name for word in ("_BAD_", "_DUPLICATE_", "_LIMIT_EXCEEDED", "_TOO_LARGE"))
}


@dataclass
class Sighting:
    """A run as the server has it. `summary` is brought up to date with what no worker has seen yet."""

    execution: WorkflowExecution
    summary: Summary
    trouble: Exception | None = None  # Why no worker can step it.

    @property
    def info(self) -> RunInfo:
        summary, created = self.summary, self.execution.start_time.timestamp()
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
            cost=summary.spent.cost,
            budget=summary.budget,
            reason=summary.reason,
            waiting=summary.waiting,
            wake_at=summary.timer if summary.status == "parked" else None,
        )


async def sight(execution: WorkflowExecution) -> Sighting:
    summary = unpack(await execution.memo_value(messages.MEMO), Summary)
    if execution.status not in (None, WorkflowExecutionStatus.RUNNING) and summary.status not in FINAL:
        how = execution.status.name.lower().replace("_", " ") if execution.status else ""
        summary = replace(summary, status="stopped", reason=f"{how} in Temporal", waiting=(), timer=None)
    return Sighting(execution, summary)


async def add_termination(client: Client, sighting: Sighting) -> None:
    """The server ends a run whose history is overfilled before the run itself can see that."""
    last = (await _latest_events(client, sighting, 1))[0]
    if why := last.workflow_execution_terminated_event_attributes.reason[:500].rstrip("."):
        advice = "; split the work into child runs, or keep big results in files" * ("exceeds limit" in why)
        sighting.summary = replace(sighting.summary, reason=f"terminated in Temporal ({why}){advice}")


async def add_unseen(client: Client, sighting: Sighting, attempt: int) -> None:
    """A workflow task is due, so the memo may be behind the history."""
    summary = replace(sighting.summary, is_refused=False)
    if summary.status == "running" and not summary.waiting and attempt == 1:
        return
    if summary.status == "parked":
        summary = replace(summary, status="ready")
    for event in await _latest_events(client, sighting):
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        signal = event.workflow_execution_signaled_event_attributes
        if signal.signal_name == messages.ANSWER:
            step = unpack(signal.input.payloads[0].data, tuple[Verdict, bytes])[0].number
            left = [w for w in summary.waiting if (w.run_id, w.step) != (sighting.execution.id, step)]
            summary = replace(summary, waiting=tuple(left))
        elif attempt > 1 and sighting.trouble is None:
            sighting.trouble = _trouble(sighting.execution.id, event.workflow_task_failed_event_attributes)
    if sighting.trouble is not None:
        status: Status = "diverged" if isinstance(sighting.trouble, Diverged) else "interrupted"
        summary = replace(summary, status=status, reason=str(sighting.trouble))
    sighting.summary = summary


async def _latest_events(client: Client, sighting: Sighting, most: int = 0) -> Sequence[HistoryEvent]:
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=sighting.execution.raw_info.execution, maximum_page_size=most
    )
    page = await client.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
    return page.history.events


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
