"""Continuing as new: how a run passes to a fresh execution before its history fills.

A program cannot be saved, but its records can, and they are a small part of a history. They are more than
one payload holds, so the old execution writes them as the inputs of activities, and the new one reads them
back from there as results. From then on it needs nothing of the old history, which the server may delete.

Steps in flight stay so. Their tickets are sent again, and their worker reports on what it already has.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from datetime import timedelta

from msgspec import Struct
from temporalio import activity, workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest

from taktio.durable import Wait
from taktio.durable.run import AnswerRecord, NestedRecord, StepRecord
from taktio.temporal import messages
from taktio.temporal.messages import Child, Continuation, Home, Ticket, Totals, pack, unpack

_PAGE_BYTES = 1 << 20
_RECORD_BYTES = 300  # Of a step's record, less its value.
_A_PAGE_AT_MOST = timedelta(seconds=20)


class Carried(Struct):
    """All that a run knows, or a page of it."""

    entries: list[StepRecord] = []
    spares: list[StepRecord] = []
    nested: list[tuple[int, NestedRecord]] = []  # Each with its step.
    answers: list[AnswerRecord] = []
    in_flight: list[tuple[Home, Ticket, Totals, tuple[Wait, ...]]] = []  # What it has spent, and waits for.
    children: list[tuple[int, Child]] = []
    patches: list[tuple[str, bool]] = []
    signals: list[tuple[str, bytes]] = []  # Those that came while the rest was being written.


def pages_of(carried: Carried) -> Iterator[bytes]:
    """Where a page ends depends on the history alone, since another worker may write the next."""
    page, size = Carried(), 0
    for name in Carried.__struct_fields__:
        for item in getattr(carried, name):
            is_step = isinstance(item, StepRecord)
            weight = (
                _RECORD_BYTES + len(item.value or b"") + len(item.detail or b"")
                if is_step
                else len(pack(item))
            )
            if size and size + weight > _PAGE_BYTES:
                yield zlib.compress(pack(page), 1)
                page, size = Carried(), 0
            getattr(page, name).append(item)
            size += weight
    if size:
        yield zlib.compress(pack(page), 1)


def joined(pages: Iterable[bytes]) -> Carried:
    carried = Carried()
    for data in pages:
        page = unpack(zlib.decompress(data), Carried)
        for name in Carried.__struct_fields__:
            getattr(carried, name).extend(getattr(page, name))
    return carried


async def write(carried: Carried, first: int) -> int:
    """Workflow code. Gives the number of the next page."""
    for page in list(pages_of(carried)):
        await workflow.execute_activity(
            messages.KEEP_PAGE, page, activity_id=f"page-{first}", start_to_close_timeout=_A_PAGE_AT_MOST
        )
        first += 1
    return first


async def read(continuation: Continuation) -> Carried:
    """Workflow code."""
    return joined(
        [
            await workflow.execute_activity(
                messages.FETCH_PAGE,
                pack((continuation.previous, index)),
                start_to_close_timeout=_A_PAGE_AT_MOST,
            )
            for index in range(continuation.pages)
        ]
    )


@activity.defn(name=messages.KEEP_PAGE)
async def keep_page(page: bytes) -> None:
    """To be its input is what puts a page in the history."""


@activity.defn(name=messages.FETCH_PAGE)
async def fetch_page(data: bytes) -> bytes:
    (previous, index), client = unpack(data, tuple[str, int]), activity.client()
    execution = WorkflowExecution(workflow_id=activity.info().workflow_id or "", run_id=previous)
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution, maximum_page_size=16
    )
    while True:
        answer = await client.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
        for event in answer.history.events:
            if (scheduled := event.activity_task_scheduled_event_attributes).activity_id == f"page-{index}":
                return bytes(scheduled.input.payloads[0].data)
        if not answer.next_page_token:
            raise LookupError(f"the history of execution {previous} has no page {index}")
        request.next_page_token = answer.next_page_token
