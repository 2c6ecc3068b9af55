"""The table of what happened inside steps.

Its `id` is that of the step's first try, so that each retry finds the same records. The owner writes
`record` and people write `answer`, so neither overwrites the other. `waits` is the waiting step, or 0.
"""

from __future__ import annotations

from sqlite3 import Connection

from msgspec import msgpack

from taktio.durable.records import SPARE_ORIGINS, AnswerRecord, StepRecord
from taktio.durable.run.recall import LARGE_BYTES, STORED, NestedRecord

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(NestedRecord).decode
_SAVE = """INSERT INTO nested VALUES (?, ?, ?, ?, ?, ?, NULL) ON CONFLICT (id, number) DO UPDATE
    SET version = ?3, started = ?4, waits = ?5, record = ?6, answer = CASE WHEN started = ?4 THEN answer END
    WHERE version < ?3"""
_SPENT = """UPDATE steps SET steps = max(steps, ?), tokens = max(tokens, ?), cost = max(cost, ?),
    unpriced = max(unpriced, ?) WHERE id = ?"""


def save(serial: int, entry: StepRecord, records: list[NestedRecord], db: Connection) -> None:
    """Also what the step has spent."""
    run = serial << 32
    for each in records:
        if each.value == STORED:
            each.value = value(db, serial, entry, each.number)
        row = run + entry.origin, each.number, each.version, each.started, each.waits * entry.number
        db.execute(_SAVE, (*row, _encode(each)))
    db.execute(_SPENT, (entry.steps, entry.tokens, entry.cost, entry.unpriced, run + entry.number))


def size_of(records: list[NestedRecord]) -> int:
    return sum([len(each.value) for each in records if each.value])


def load(db: Connection, serial: int, entry: StepRecord) -> list[NestedRecord]:
    query = "SELECT record, answer FROM nested WHERE id = ? ORDER BY number"
    return [_record(*row) for row in db.execute(query, ((serial << 32) + entry.origin,))]


def value(db: Connection, serial: int, entry: StepRecord, number: int) -> bytes:
    query = "SELECT record FROM nested WHERE id = ? AND number = ?"
    return _decode(db.execute(query, ((serial << 32) + entry.origin, number)).fetchone()[0]).value or b""


def set_aside(db: Connection, serial: int, entry: StepRecord) -> int:
    """Move a step's records to an unused origin, and give that. 0 if it has none."""
    run = serial << 32
    (last,) = db.execute("SELECT max(id) FROM nested WHERE id < ?", (run + (1 << 32),)).fetchone()
    origin = max(SPARE_ORIGINS, (last or 0) - run + 1)
    moved = db.execute("UPDATE nested SET id = ? WHERE id = ?", (run + origin, run + entry.origin))
    return origin if moved.rowcount else 0


def waiting(db: Connection, serial: int) -> dict[int, list[NestedRecord]]:
    """By step, the records that have been put to a person. Some may have been answered."""
    query = (
        "SELECT waits, record, answer FROM nested INDEXED BY nested_waits WHERE waits AND id > ? AND id < ?"
    )
    found: dict[int, list[NestedRecord]] = {}
    for step, *row in db.execute(f"{query} ORDER BY id, number", (serial << 32, (serial + 1) << 32)):
        found.setdefault(step, []).append(_record(*row))
    return found


def answer(db: Connection, serial: int, entry: StepRecord, verdict: AnswerRecord) -> None:
    update = "UPDATE nested SET answer = ? WHERE id = ? AND number = ? AND answer IS NULL"
    db.execute(update, (_encode(verdict), (serial << 32) + entry.origin, verdict.nested))


def patches(db: Connection, serial: int) -> dict[str, bool]:
    """Those that the run's program has taken. They stand under step 0."""
    rows = db.execute("SELECT record FROM nested WHERE id = ?", (serial << 32,))
    return {_decode(data).label: True for (data,) in rows}


def add_patch(serial: int, name: str, now: float, db: Connection) -> None:
    number = len(patches(db, serial)) + 1
    record = NestedRecord(number, 0, "patch", name, b"", True, now, starts=1)
    db.execute(_SAVE, (serial << 32, number, 1, now, 0, _encode(record)))


def _record(data: bytes, answer: bytes | None) -> NestedRecord:
    record = _decode(data)
    if len(record.value or b"") > LARGE_BYTES:
        record.value = STORED
    if answer is not None:
        record.answer = msgpack.decode(answer, type=AnswerRecord)
    return record
