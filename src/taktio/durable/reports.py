"""Reading a store for people. Nothing here needs a run's classes, or imports them."""

from __future__ import annotations

import time
from sqlite3 import Connection
from typing import Any

from taktio._guard import redact
from taktio.durable.codec import Codec
from taktio.durable.errors import NotFound
from taktio.durable.owners import Owners, place_of
from taktio.durable.records import FINAL, RunInfo, StepInfo, Wait
from taktio.durable.replay import Entry
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.tables import Run, Verdict

_RESULT_CHARACTERS = 2000


def waits(db: Connection, run: Run) -> tuple[tuple[Wait, ...], bool]:
    """What people have yet to settle, and whether they have settled enough for the run to move."""
    if run.status in FINAL:
        return (), False
    codec, verdicts = Codec(plain=True), tables.verdicts(db, run.serial)
    found: list[Wait] = []
    answered, stuck = bool(verdicts), False
    for entry in tables.history(db, run.serial, "turn IS NULL"):
        if entry.number in verdicts:
            continue
        if entry.outcome == "unknown":
            number, key, stuck = entry.number, str(run.key(entry)), True
            found.append(Wait(run.id, str(number), "unknown", number, entry.label, entry.started, None, key))
        elif entry.kind == "approval":
            id, question = codec.decode(entry.detail or b"")
            found.append(Wait(run.id, id, "approval", entry.number, question, entry.started, entry.due))
        elif entry.detail is not None:  # A child that parked.
            for child in dict.fromkeys(wait.contents["run_id"] for wait in codec.decode(entry.detail)):
                theirs, moved = _waits_of_child(db, child, entry)
                found += [wait for wait in theirs if wait not in found]
                answered |= moved
    return tuple(found), answered and not stuck


def _waits_of_child(db: Connection, run_id: str, entry: Entry) -> tuple[tuple[Wait, ...], bool]:
    try:
        child = tables.find(db, run_id)
    except NotFound:  # It is in another store, so all that is known is what it said as it parked.
        return tuple(wait for wait in Codec().decode(entry.detail or b"") if wait.run_id == run_id), False
    theirs, answered = waits(db, child)
    return theirs, answered or child.status in FINAL


def run_info(db: Connection, run: Run, owners: Owners) -> RunInfo:
    waiting, answered = waits(db, run)
    steps, tokens, cost = tables.spent(db, run.serial)
    status: Any = run.status
    seconds, updated = run.seconds, run.updated
    if status == "running":
        updated = tables.last_active(db, run)
        if owners.is_owned(place_of(run.id)):
            seconds += max(0.0, time.time() - run.resumed)
        else:
            status, seconds = "interrupted", seconds + max(0.0, updated - run.resumed)
    elif status == "parked" and (answered or (run.wake_at is not None and run.wake_at <= time.time())):
        status = "ready"
    return RunInfo(
        id=run.id,
        status=status,
        function=run.function,
        created=run.created,
        updated=updated,
        steps=steps,
        seconds=seconds,
        tokens=tokens,
        cost=cost,
        budget=run.caps,
        reason=run.reason,
        waiting=waiting,
        wake_at=run.wake_at,
    )


def step_infos(db: Connection, run: Run) -> list[StepInfo]:
    codec, verdicts = Codec(plain=True), tables.verdicts(db, run.serial, "1")
    return [step_info(codec, entry, verdicts.get(entry.number)) for entry in tables.history(db, run.serial)]


def step_info(codec: Codec, entry: Entry, verdict: Verdict | None) -> StepInfo:
    return StepInfo(
        number=entry.number,
        branch=tuple(int(index) for index in entry.branch.split(".") if index),
        kind=entry.kind,
        label=_label(codec, entry),
        attempt=entry.attempt + max(0, entry.starts - 1),
        started=entry.started,
        ended=entry.ended,
        outcome=entry.outcome or "pending",  # type: ignore[arg-type]
        result=_text(codec, entry),
        tokens=entry.tokens,
        cost=entry.cost,
        due=entry.due,
        answer=verdict.answer(_shown(codec.decode(verdict.value))) if verdict else None,
    )


def _label(codec: Codec, entry: Entry) -> str:
    if entry.kind != "approval":
        return entry.label
    return redact(f"{entry.label}: {codec.decode(entry.detail or b'')[1][:200]}", {})


def _shown(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_shown(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _shown(item) for key, item in value.items()}
    return value if isinstance(value, (str, int, float, type(None))) else repr(value)


def _said(reply: Any) -> Any:
    """A model's or a tool's own words, and the calls that it made."""
    fields = getattr(reply, "contents", None)
    if not isinstance(fields, dict) or "text" not in fields:
        return reply
    calls = ["{name}({arguments})".format_map(call.contents) for call in fields.get("tool_calls", ())]
    return "\n".join(filter(None, [fields["text"], *calls])) or fields.get("output")


def _text(codec: Codec, entry: Entry) -> str:
    try:
        value = None if entry.value is None else codec.decode(entry.value)
        if entry.kind in ("ask", "tool"):
            value = _said(value)
        text = "" if value is None else value if isinstance(value, str) else repr(value)
    except (ValueError, LookupError, TypeError) as error:
        text = f"(unreadable: {error})"
    return redact(text[:_RESULT_CHARACTERS], {})
