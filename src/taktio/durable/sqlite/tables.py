"""A store's tables, and the statements that read and write them.

A step's id is its run's serial times 2**32 plus its number, so a history is one range of one table.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import chain, starmap
from math import inf, nan
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from taktio.durable.budget import Budget
from taktio.durable.codec import FORMAT, Codec, retagged
from taktio.durable.entrypoints import present_digest
from taktio.durable.errors import NotFound, StoreError
from taktio.durable.records import FINAL, AnswerRecord, StepRecord, Wait
from taktio.durable.sqlite import family, nested
from taktio.durable.sqlite.database import Schema
from taktio.durable.sqlite.locks import store_lock
from taktio.durable.tags import FORMAT_1

ROWS_MAX = 256  # In one page.
_ROWS_A_STATEMENT = 20  # Each size is compiled once, and kept.
_PAGE_BYTES = 1 << 18
NUMBER = "id & 4294967295"
IN_RUN = "id BETWEEN ?1 << 32 AND (?1 << 32) + 4294967295"
_COPIED_BYTES = 4096
# Binding is most of what a row costs. So the usual two have their constants in the statement: that of a step
# that has just begun, and that of one that has succeeded and spent nothing. Each is known by its length.
_ROWS = {
    row.count("?"): row
    for row in (
        "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, 1, 1, 0, 0, NULL, NULL, NULL, NULL, 0)",
        "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, 1, 1, 0, 0, ?, ?, 'ok', ?, 0)",
        f"({', '.join('?' * len(StepRecord.__struct_fields__))})",
    )
}
_FIELDS = ", ".join(StepRecord.__struct_fields__[1:])
_UNSETTLED = "turn = NULL, ended = NULL, value = NULL"
_WITH_PARENT = "stopped with its parent"
_ABANDONED = "stopped because its parent ended without it"
_USUAL = Budget()
_DEFAULT_STORE = ".taktio/runs.db"

_STEP_COLUMNS = """branch TEXT NOT NULL, kind TEXT NOT NULL, label TEXT NOT NULL, digest BLOB NOT NULL,
    idempotent INTEGER NOT NULL, origin INTEGER NOT NULL, attempt INTEGER NOT NULL, after INTEGER NOT NULL,
    started REAL NOT NULL, due REAL, detail BLOB, starts INTEGER NOT NULL, steps INTEGER NOT NULL,
    tokens INTEGER NOT NULL, cost REAL NOT NULL, turn INTEGER, ended REAL, outcome TEXT, value BLOB"""
_UNPRICED = "unpriced INTEGER NOT NULL DEFAULT 0"
_RUNS_BY_STATUS = "CREATE INDEX runs_by_status ON runs (status, wake_at)"
_NESTED_TABLE = (
    """CREATE TABLE nested (
    id INTEGER NOT NULL, number INTEGER NOT NULL, version INTEGER NOT NULL, started REAL NOT NULL,
    waits INTEGER NOT NULL, record BLOB NOT NULL, answer BLOB, PRIMARY KEY (id, number))""",
    "CREATE INDEX nested_waits ON nested (id) WHERE waits",
)
_TABLES = f"""
{";".join(_NESTED_TABLE + family.TABLE)};
CREATE TABLE runs (
    serial INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, salt BLOB NOT NULL, status TEXT NOT NULL,
    function TEXT NOT NULL, script TEXT, digest BLOB NOT NULL, budget TEXT NOT NULL,
    created REAL NOT NULL, resumed REAL NOT NULL, updated REAL NOT NULL, seconds REAL NOT NULL DEFAULT 0,
    reason TEXT NOT NULL DEFAULT '', culprit INTEGER, wake_at REAL, value BLOB,
    format INTEGER NOT NULL DEFAULT 1, is_child INTEGER NOT NULL DEFAULT 0, turns INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0, died_at INTEGER NOT NULL DEFAULT 0);
{_RUNS_BY_STATUS};
CREATE TABLE arguments (serial INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE steps (id INTEGER PRIMARY KEY, {_STEP_COLUMNS}, {_UNPRICED});
CREATE TABLE shelved (id INTEGER NOT NULL, {_STEP_COLUMNS}, spare INTEGER NOT NULL, {_UNPRICED});
CREATE INDEX shelved_by_id ON shelved (id);
CREATE TABLE answers (
    id INTEGER NOT NULL, starts INTEGER NOT NULL, verdict TEXT NOT NULL, at REAL NOT NULL,
    who TEXT NOT NULL, note TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (id, starts)) WITHOUT ROWID"""


def store_path(project: str | os.PathLike[str] = ".", fallback: str | os.PathLike[str] | None = None) -> str:
    """Where runs are kept when the caller names no store.

    That is `$TAKTIO_STORE`, or else `fallback`, or else `.taktio/runs.db` in the folder `project`.
    """
    path = (
        os.environ.get("TAKTIO_STORE") or fallback or os.path.normpath(os.path.join(project, _DEFAULT_STORE))
    )
    return os.path.expanduser(path)


def _from_format_1(db: Connection, path: str) -> None:
    for (run_id,) in db.execute("SELECT id FROM runs WHERE status = 'running'").fetchall():
        if store_lock(path, run_id).locked():
            raise StoreError(
                f"cannot bring the store {path} up to format {FORMAT} while an earlier taktio drives its run "
                f"{run_id!r}; let that process finish, or end it"
            )
    counts = [f"{name} INTEGER NOT NULL DEFAULT 0" for name in ("is_child", "turns", "deaths", "died_at")]
    for column in ("format INTEGER NOT NULL DEFAULT 1", *counts):
        db.execute(f"ALTER TABLE runs ADD COLUMN {column}")
    db.execute(_RUNS_BY_STATUS)
    for table in ("steps", "shelved"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN {_UNPRICED}")
        db.execute(f"UPDATE {table} SET unpriced = 1 WHERE tokens AND NOT cost")
    for statement in _NESTED_TABLE + family.TABLE:
        db.execute(statement)
    children = "SELECT runs.id, substr(label, 7) FROM steps JOIN runs ON serial = steps.id >> 32"
    db.execute(f"INSERT OR IGNORE INTO awaits {children} WHERE kind = 'child'")
    db.execute("UPDATE runs SET is_child = 1 WHERE id IN (SELECT child FROM awaits)")
    for old, new in FORMAT_1.items():
        db.execute("UPDATE runs SET function = ? WHERE function = ?", (new, old))
    db.create_function("retagged", 1, retagged)
    values = [(table, "value") for table in ("runs", "arguments", "steps", "shelved", "answers")]
    for table, column in [*values, ("steps", "detail"), ("shelved", "detail")]:
        old = f"instr({column}, CAST('taktio.' AS BLOB))"
        db.execute(f"UPDATE {table} SET {column} = retagged({column}) WHERE {old}")
    for (run_id,) in db.execute("SELECT id FROM runs WHERE status = 'parked'").fetchall():
        with suppress(ValueError, LookupError):  # One damaged run must not close the store to the others.
            mark_ready(db, run_id)


SCHEMA = Schema(
    noun="store",
    application_id=0x74616B74,  # "takt"
    version=FORMAT,
    tables=_TABLES,
    migrations={1: _from_format_1},
    traces=("-owners",),
)


class RunRow(Struct):
    """A row of `runs`."""

    serial: int
    id: str
    salt: bytes
    status: str
    function: str
    script: str | None
    digest: bytes
    budget: str
    created: float
    resumed: float
    updated: float
    seconds: float = 0.0
    reason: str = ""
    culprit: int | None = None
    wake_at: float | None = None
    value: bytes | None = None
    format: int = FORMAT  # That in which it began.
    is_child: int = 0
    turns: int = 0
    deaths: int = 0  # Of its owners, in a row, with no new step between them.
    died_at: int = 0  # How many steps it and its children had begun at the last.

    @property
    def caps(self) -> Budget:
        return _budget(self.budget)


@lru_cache(maxsize=64)
def _budget(caps: str) -> Budget:
    return Budget(**{"needs_price": False} | msgspec.json.decode(caps))  # Format 1 lacks it.


class RunCall(Struct):
    """What `store.run` was given."""

    id: str
    function: str
    script: str | None
    digest: bytes | None  # None when the arguments came from the store.
    arguments: bytes | None
    budget: Budget | None
    parent: str | None = None  # The run that awaits it; empty if that is in another store.


def find(db: Connection, run_id: str) -> RunRow:
    row = db.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        raise NotFound(f"the store has no run {run_id!r}; `taktio runs` lists those that it has")
    return RunRow(*row)


def arguments(db: Connection, run: RunRow) -> bytes | None:
    row = db.execute("SELECT value FROM arguments WHERE serial = ?", (run.serial,)).fetchone()
    return None if row is None else bytes(row[0])


def find_for(db: Connection, request: RunCall) -> RunRow:
    run = find(db, request.id)
    if request.digest not in (None, run.digest) and (data := arguments(db, run)) is not None:
        run.digest = present_digest(data) or run.digest
    return run


def add(db: Connection, request: RunCall, status: str, now: float) -> RunRow | None:
    """Gives the new run, or None if its id is taken."""
    call = request.function, request.script, request.digest or b"", caps_of(request.budget or _USUAL)
    is_child = int(request.parent is not None)
    run = RunRow(0, request.id, os.urandom(16), status, *call, now, now, now, is_child=is_child)
    added = db.execute(
        "INSERT OR IGNORE INTO runs (id, salt, status, function, script, digest, budget, is_child, "
        f"created, resumed, updated, format) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?9, ?9, ?9, {FORMAT})",
        (run.id, run.salt, status, *call, is_child, now),
    )
    if not added.rowcount:
        return None
    run.serial = added.lastrowid or 0
    if request.arguments is not None:
        db.execute("INSERT INTO arguments VALUES (?, ?)", (run.serial, request.arguments))
    return run


def caps_of(budget: Budget) -> str:
    return msgspec.json.encode(budget).decode()


def begin(request: RunCall, now: float, db: Connection) -> tuple[RunRow | None, bool]:
    """Mark a run as running, unless it is over. Gives it, and whether it is new.

    One that was pruned on its way to being resumed is None: to begin it afresh would repeat its effects.
    """
    if request.parent is not None:
        family.link(db, request.parent, request.id)
    if request.digest is not None and (run := add(db, request, "running", now)):
        return run, True
    try:
        run = find_for(db, request)
    except NotFound:
        return None, False
    if run.status not in FINAL and request.digest in (None, run.digest):
        if run.status == "running":  # Its owner died, at some time after its last record.
            run.seconds += max(0.0, last_active(db, run) - run.resumed)
            steps = _progress(db, run)
            run.deaths, run.died_at = 1 + run.deaths * (steps == run.died_at), steps
            db.execute(
                "UPDATE runs SET deaths = ?, died_at = ? WHERE serial = ?", (run.deaths, steps, run.serial)
            )
        run.status, run.budget = "running", caps_of(request.budget) if request.budget else run.budget
        db.execute(
            "UPDATE runs SET status = 'running', reason = '', wake_at = NULL, function = ?, script = ?, "
            "budget = ?, seconds = ?, resumed = ?5, updated = ?5 WHERE serial = ?",
            (request.function, request.script, run.budget, run.seconds, now, run.serial),
        )
    return run, False


def _progress(db: Connection, run: RunRow) -> int:
    """Its steps, and those of the children that died with it, which its own rows show only once they end."""
    tree = (
        "WITH RECURSIVE tree (serial, id) AS (VALUES (?, ?) UNION SELECT runs.serial, runs.id FROM tree "
        "JOIN awaits ON parent = tree.id JOIN runs ON runs.id = child AND +status = 'running') "
        "SELECT serial FROM tree"
    )
    return sum([spent(db, serial)[0] for (serial,) in db.execute(tree, (run.serial, run.id)).fetchall()])


def end(path: str, run: RunRow, back_to: int | None, db: Connection) -> tuple[RunRow, tuple[Wait, ...], bool]:
    """Record how the owner left a run. Gives it, since a stop that came meanwhile stands, and its `waits`."""
    if back_to is not None:
        rewind(db, run.serial, back_to)
    left, times = run, (run.seconds, run.updated, run.serial)
    if not db.execute(
        "UPDATE runs SET status = ?, reason = ?, culprit = ?, wake_at = ?, value = ?, "
        "seconds = ?, updated = ?, deaths = 0 WHERE serial = ? AND status = 'running'",
        (run.status, run.reason, run.culprit, run.wake_at, run.value, *times),
    ).rowcount:
        db.execute("UPDATE runs SET seconds = ?, updated = ? WHERE serial = ?", times)
        left = replace(find(db, run.id), digest=run.digest)
    if left.status == "stopped":
        _stop_children(db, path, left.id, _WITH_PARENT, run.updated)
    elif left.status == "done":
        _release_children(db, path, left.id, run.updated)
    mark_ready(db, left.id, is_parked=left.status == "parked")
    return (left, *waits(db, left)) if left.status == "parked" else (left, (), False)


def stop(db: Connection, path: str, run: RunRow, reason: str, now: float) -> None:
    update = "UPDATE runs SET status = 'stopped', reason = ?, updated = ?, wake_at = NULL"
    db.execute(f"{update} WHERE serial = ?", (reason, now, run.serial))
    _stop_children(db, path, run.id, _WITH_PARENT, now)


def _stop_children(db: Connection, path: str, parent: str, reason: str, now: float) -> None:
    """One that has an owner is first cancelled by its parent's, who then comes here again."""
    rows = db.execute(f"{family.CHILDREN} AND status NOT IN {FINAL}", (parent,)).fetchall()
    for child in starmap(RunRow, rows):
        is_owned = child.status == "running" and store_lock(path, child.id).locked()
        if not (is_owned or family.is_awaited(db, child.id)):
            stop(db, path, child, reason, now)


def _release_children(db: Connection, path: str, parent: str, now: float) -> None:
    """Their parent can never go on, so those that only it would have resumed are stopped."""
    if children := family.children(db, parent):
        _stop_children(db, path, parent, _ABANDONED, now)
        for child in children:
            family.unlink(db, parent, child)


def delete(db: Connection, path: str, serial: int, run_id: str, now: float) -> None:
    _release_children(db, path, run_id, now)
    db.execute("DELETE FROM awaits WHERE child = ?", (run_id,))
    for table in ("steps", "shelved", "answers", "nested"):
        db.execute(f"DELETE FROM {table} WHERE {IN_RUN}", (serial,))
    for table in ("arguments", "runs"):
        db.execute(f"DELETE FROM {table} WHERE serial = ?", (serial,))


def mark_ready(db: Connection, run_id: str, *, is_parked: bool = True) -> None:
    """Mark a parked run, and those that await it, if they can now move. Servers look for the mark."""
    for id in [run_id] * is_parked + family.ancestors(db, run_id):
        run = find(db, id)
        if run.status == "parked" and waits(db, run)[1]:
            db.execute("UPDATE runs SET status = 'ready' WHERE serial = ?", (run.serial,))


def last_active(db: Connection, run: RunRow) -> float:
    query = f"SELECT max(coalesce(ended, started)) FROM steps WHERE {IN_RUN}"
    return max(run.updated, db.execute(query, (run.serial,)).fetchone()[0] or 0.0)


def row_of(serial: int, entry: StepRecord) -> tuple[Any, ...]:
    """The values for one of the `_ROWS`. `sqlite3` binds a bytearray many times as fast as it does bytes."""
    request = (
        (serial << 32) + entry.number,
        entry.branch,
        entry.kind,
        entry.label,
        bytearray(entry.digest),
        entry.idempotent,
        entry.origin,
        entry.attempt,
        entry.after,
        entry.started,
    )
    has_more = entry.tokens or entry.cost or entry.unpriced or entry.detail or entry.due is not None
    if entry.starts == entry.steps == 1 and not has_more:
        if entry.outcome is None and entry.turn is None and entry.ended is None and entry.value is None:
            return request
        if entry.outcome == "ok" and entry.value:
            value = entry.value if len(entry.value) > _COPIED_BYTES else bytearray(entry.value)
            return (*request, entry.turn, entry.ended, value)
    # SQLite stores NaN as NULL, and a float too is bound faster than None.
    return (*request, *[nan if each is None else each for each in astuple(entry)[len(request) :]])


def save(db: Connection, rows: list[tuple[Any, ...]]) -> None:
    # Not `executemany`, which gives up the GIL for each row and then waits for it behind a busy thread.
    rows = sorted(rows, key=len)  # Which leaves few different statements to compile.
    for start in range(0, len(rows), _ROWS_A_STATEMENT):
        some = rows[start : start + _ROWS_A_STATEMENT]
        db.execute(_replace(*map(len, some)), [*chain.from_iterable(some)])


def is_one_statement(rows: list[tuple[Any, ...]]) -> bool:
    return len(rows) <= _ROWS_A_STATEMENT


@lru_cache(maxsize=128)
def _replace(*lengths: int) -> str:
    return f"REPLACE INTO steps VALUES {','.join(map(_ROWS.__getitem__, lengths))}"


def history(db: Connection, serial: int, where: str = "1") -> Iterator[StepRecord]:
    query = f"SELECT {NUMBER}, {_FIELDS} FROM steps WHERE {IN_RUN} AND {where} ORDER BY id"
    return starmap(StepRecord, db.execute(query, (serial,)))


def page(db: Connection, serial: int, after: int) -> list[StepRecord]:
    """The next few steps."""
    query = f"SELECT {NUMBER}, {_FIELDS} FROM steps WHERE id > ? AND id < ? ORDER BY id LIMIT {ROWS_MAX}"
    entries, size = [], 0
    with closing(db.execute(query, ((serial << 32) + after, (serial + 1) << 32))) as rows:
        while size < _PAGE_BYTES and (row := rows.fetchone()):
            entries.append(StepRecord(*row))
            size += len(entries[-1].value or b"")
    return entries


def prepare(db: Connection, serial: int) -> tuple[int, dict[str, bool]]:
    """What a replay must know before it begins: the length of the history, and the run's patches."""
    (last,) = db.execute(f"SELECT max(id) FROM steps WHERE {IN_RUN}", (serial,)).fetchone()
    return (last or 0) & 0xFFFFFFFF, nested.patches(db, serial)


def spares(db: Connection, serial: int) -> dict[int, StepRecord]:
    query = f"SELECT rowid, {NUMBER}, {_FIELDS} FROM shelved WHERE {IN_RUN} AND spare ORDER BY rowid"
    return {row[0]: StepRecord(*row[1:]) for row in db.execute(query, (serial,))}


def use_spare(rowid: int, db: Connection) -> None:
    db.execute("UPDATE shelved SET spare = 0 WHERE rowid = ?", (rowid,))


def spent(db: Connection, serial: int) -> tuple[int, int, float, bool]:
    """Steps, tokens, the cost of the calls that had a price, and whether any had none."""
    each = f"SELECT steps, tokens, cost, unpriced FROM {{}} WHERE {IN_RUN}"
    both = f"{each.format('steps')} UNION ALL {each.format('shelved')}"
    totals = "total(steps), total(tokens), total(cost), total(unpriced)"
    row = db.execute(f"SELECT {totals} FROM ({both})", (serial,)).fetchone()
    return int(row[0]), int(row[1]), round(row[2], 12), bool(row[3])


def answers_to(db: Connection, serial: int, where: str = "turn IS NULL") -> dict[int, AnswerRecord]:
    """Answers to the latest start of each step: by default, those that the program has not yet had."""
    query = (
        f"SELECT {NUMBER}, verdict, at, who, note, answers.value FROM answers CROSS JOIN steps "
        f"USING (id, starts) WHERE {IN_RUN} AND {where}"
    )
    return {row[0]: AnswerRecord(*row) for row in db.execute(query, (serial,))}


def answer(db: Connection, serial: int, entry: StepRecord, verdict: AnswerRecord) -> None:
    """The first answer stands."""
    if verdict.nested:
        return nested.answer(db, serial, entry, verdict)
    row = (serial << 32) + entry.number, entry.starts, *astuple(verdict)[1:6]
    db.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def news(run: RunRow, late: list[StepRecord], db: Connection) -> tuple[RunRow, dict[int, AnswerRecord]]:
    """The run, and its new answers. A deadline is written as one, or it and a person could both win."""
    for entry in late:
        answer(db, run.serial, entry, AnswerRecord.expiry(entry))
    return find(db, run.id), answers_to(db, run.serial)


def waits(db: Connection, run: RunRow) -> tuple[tuple[Wait, ...], bool]:
    """What people have yet to settle, and whether they have settled enough for the run to move."""
    if run.status in FINAL:
        return (), False
    codec, answers = Codec(plain=True), answers_to(db, run.serial)
    found: list[Wait] = []
    answered, stuck, inside = bool(answers), False, nested.waiting(db, run.serial)
    for entry in history(db, run.serial, "turn IS NULL"):
        if entry.number in answers:
            continue
        for record in inside.get(entry.number, ()) if entry.outcome in (None, "parked") else ():
            if record.answer is None:
                found.append(record.wait(run.id, entry.number, codec.decode))
            answered |= record.answer is not None
        if entry.outcome == "unknown":
            found.append(entry.doubt(run.id, str(entry.key(run.salt))))
            stuck = True
        elif entry.kind == "approval":
            found.append(entry.question(run.id, codec.decode))
        elif entry.detail is not None:  # Children that parked: each by its id, or else by what it waits for.
            ids = [
                each if type(each) is str else each.contents["run_id"] for each in codec.decode(entry.detail)
            ]
            for child in dict.fromkeys(ids):
                theirs, moved = _waits_of_child(db, child, entry)
                found += theirs
                answered |= moved
    return tuple(dict.fromkeys(found)), answered and not stuck


def _waits_of_child(db: Connection, run_id: str, entry: StepRecord) -> tuple[tuple[Wait, ...], bool]:
    try:
        child = find(db, run_id)
    except NotFound:  # It is in another store, so all that is known is what it said as it parked.
        said = Codec().decode(entry.detail or b"")
        return tuple(wait for wait in said if isinstance(wait, Wait) and wait.run_id == run_id), False
    theirs, answered = waits(db, child)
    # Another parent may have driven it on, and left it cut short or with an earlier deadline.
    is_sooner = child.wake_at is not None and child.wake_at < (entry.due or inf)
    return theirs, answered or is_sooner or child.status in (*FINAL, "interrupted")


def reopen(db: Connection, run: RunRow) -> None:
    if run.status not in FINAL or run.status == "done":
        return
    if run.culprit is not None:
        entry = rewind(db, run.serial, run.culprit)
        inside = nested.load(db, run.serial, entry)
        failed: list[Any] = [each for each in inside if each.failed_attempt and each.has_failed]
        for label in [each.label for each in (entry, *failed) if each.kind == "child"]:
            with suppress(NotFound):  # It may be in another store.
                reopen(db, find(db, label.removeprefix("Child ")))
    update = "UPDATE runs SET status = 'interrupted', reason = '', culprit = NULL, value = NULL"
    db.execute(f"{update} WHERE serial = ?", (run.serial,))
    stopped = f"{family.CHILDREN} AND status = 'stopped' AND reason IN (?, ?)"
    for row in db.execute(stopped, (run.id, _WITH_PARENT, _ABANDONED)).fetchall():
        reopen(db, RunRow(*row))


def rewind(db: Connection, serial: int, number: int) -> StepRecord:
    """Take back a step's outcome, and shelve all that was asked for after the program had it."""
    step = (serial << 32) + number
    (retaken,) = history(db, serial, f"id = {step}")
    turn, outcome = retaken.turn, "unknown" if retaken.outcome == "unknown" else None
    later = f"FROM steps WHERE {IN_RUN} AND after > ?2"
    shelve = f"INSERT INTO shelved (id, {_FIELDS}, spare) SELECT *, ? FROM steps"
    # Events are numbered by turn, so none that is taken back may be used again.
    used = f"SELECT max(turn) + 1 FROM steps WHERE {IN_RUN}"
    db.execute(f"UPDATE runs SET turns = max(turns, coalesce(({used}), 0)) WHERE serial = ?1", (serial,))
    for entry in history(db, serial, f"after > {turn}"):
        row = (serial << 32) + entry.number
        if origin := entry.leaves_records(retaken) and nested.set_aside(db, serial, entry):
            again = "UPDATE steps SET origin = ?, idempotent = 1, outcome = NULL, value = NULL WHERE id = ?"
            db.execute(again, (origin, row))
        db.execute(f"{shelve} WHERE id = ?", (bool(origin) or entry.is_spare(retaken), row))
    db.execute(f"DELETE FROM answers WHERE id IN (SELECT id {later})", (serial, turn))
    db.execute(f"DELETE FROM nested WHERE id IN (SELECT id {later})", (serial, turn))
    db.execute(f"DELETE {later}", (serial, turn))
    cancelled = f"{IN_RUN} AND turn > ?2 AND outcome = 'cancelled'"
    db.execute(f"UPDATE steps SET {_UNSETTLED}, outcome = NULL WHERE {cancelled}", (serial, turn))
    db.execute(f"UPDATE steps SET {_UNSETTLED}, outcome = ? WHERE id = ?", (outcome, step))
    if outcome is None:
        db.execute("UPDATE steps SET attempt = attempt + starts, starts = 0 WHERE id = ?", (step,))
        db.execute("DELETE FROM answers WHERE id = ?", (step,))
    return retaken
