"""Continuing as new: how a run passes to a fresh execution before its history fills.

A program cannot be saved, but its records can, and they are a small part of a history. They are more than
one payload holds, so the old execution writes them as the inputs of activities, and the new one reads them
back from there as results. From then on it needs nothing of the old history, which the server may delete.

Steps in flight stay so. Their tickets are sent again, and their worker reports on what it already has.
"""

from __future__ import annotations

import zlib
from datetime import timedelta

from msgspec import Struct
from msgspec.structs import asdict
from temporalio import activity, workflow

from taktio.durable import Wait
from taktio.durable.run import AnswerRecord, NestedRecord, StepRecord
from taktio.temporal import messages
from taktio.temporal.connection import latest_events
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


def _weight(item: object) -> int:
    """It depends on the history alone, since another worker may write the next page."""
    if isinstance(item, StepRecord):
        return _RECORD_BYTES + len(item.value or b"") + len(item.detail or b"")
    return len(pack(item))


def _packed(parts: list[tuple[str, object]]) -> bytes:
    page = Carried()
    for name, item in parts:
        getattr(page, name).append(item)
    return zlib.compress(pack(page), 1)


async def write(carried: Carried, first: int) -> int:
    """Workflow code. Gives the number of the next page."""
    parts = [(name, item) for name, items in asdict(carried).items() for item in items]
    pages = messages.pages(parts, _PAGE_BYTES, lambda part: _weight(part[1]))
    for page in list(map(_packed, pages)):  # All at once, since records change while a page is written.
        await workflow.execute_activity(
            messages.KEEP_PAGE, page, activity_id=f"page-{first}", start_to_close_timeout=_A_PAGE_AT_MOST
        )
        first += 1
    return first


async def read(continuation: Continuation) -> Carried:
    """Workflow code."""
    carried = Carried()
    for index in range(continuation.pages):
        data = await workflow.execute_activity(
            messages.FETCH_PAGE, pack((continuation.previous, index)), start_to_close_timeout=_A_PAGE_AT_MOST
        )
        for name, items in asdict(unpack(zlib.decompress(data), Carried)).items():
            getattr(carried, name).extend(items)
    return carried


@activity.defn(name=messages.KEEP_PAGE)
async def keep_page(page: bytes) -> None:
    """To be its input is what puts a page in the history."""


@activity.defn(name=messages.FETCH_PAGE)
async def fetch_page(data: bytes) -> bytes:
    previous, index = unpack(data, tuple[str, int])
    async for event in latest_events(activity.client(), activity.info().workflow_id or "", previous):
        if (scheduled := event.activity_task_scheduled_event_attributes).activity_id == f"page-{index}":
            return bytes(scheduled.input.payloads[0].data)
    raise LookupError(f"the history of execution {previous} has no page {index}")
