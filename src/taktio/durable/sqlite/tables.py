"""The statements by which a run's owner reads and writes it.

A step's id is its run's serial times 2**32 plus its number, so a history is one range of one table.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from itertools import chain, starmap
from math import nan
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec import Struct

from taktio.durable.budget import Budget
from taktio.durable.codec import FORMAT, Codec, retagged
from taktio.durable.describe import digest
from taktio.durable.errors import NotFound, StoreError, Unrecordable, diverged
from taktio.durable.keys import Key
from taktio.durable.records import FINAL, Answer
from taktio.durable.replay import Entry
from taktio.durable.sqlite.database import Schema
from taktio.durable.sqlite.locks import store_lock

ROWS_MAX = 256  # In one statement.
NUMBER = "id & 4294967295"
IN_RUN = "id BETWEEN ?1 << 32 AND (?1 << 32) + 4294967295"
_COLUMNS = len(Entry.__struct_fields__)
_FIELDS = ", ".join(Entry.__struct_fields__[1:])
_UNSETTLED = "turn = NULL, ended = NULL, value = NULL"
DEFAULT_STORE = ".taktio/runs.db"

_STEP_COLUMNS = """branch TEXT NOT NULL, kind TEXT NOT NULL, label TEXT NOT NULL, digest BLOB NOT NULL,
    idempotent INTEGER NOT NULL, origin INTEGER NOT NULL, attempt INTEGER NOT NULL, after INTEGER NOT NULL,
    started REAL NOT NULL, due REAL, detail BLOB, starts INTEGER NOT NULL, steps INTEGER NOT NULL,
    tokens INTEGER NOT NULL, cost REAL NOT NULL, turn INTEGER, ended REAL, outcome TEXT, value BLOB"""
_TABLES = f"""
CREATE TABLE runs (
    serial INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, salt BLOB NOT NULL, status TEXT NOT NULL,
    function TEXT NOT NULL, script TEXT, digest BLOB NOT NULL, budget TEXT NOT NULL,
    created REAL NOT NULL, resumed REAL NOT NULL, updated REAL NOT NULL, seconds REAL NOT NULL DEFAULT 0,
    reason TEXT NOT NULL DEFAULT '', culprit INTEGER, wake_at REAL, value BLOB,
    format INTEGER NOT NULL DEFAULT 1);
CREATE TABLE arguments (serial INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE steps (id INTEGER PRIMARY KEY, {_STEP_COLUMNS});
CREATE TABLE shelved (id INTEGER NOT NULL, {_STEP_COLUMNS}, spare INTEGER NOT NULL);
CREATE INDEX shelved_by_id ON shelved (id);
CREATE TABLE answers (
    id INTEGER NOT NULL, starts INTEGER NOT NULL, verdict TEXT NOT NULL, at REAL NOT NULL,
    who TEXT NOT NULL, note TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (id, starts)) WITHOUT ROWID"""


def store_path(project: str | os.PathLike[str] = ".", fallback: str | os.PathLike[str] | None = None) -> str:
    """Where runs are kept when the caller names no store.

    That is `$TAKTIO_STORE`, or else `fallback`, or else `.taktio/runs.db` in the folder `project`.
    """
    path = (
        os.environ.get("TAKTIO_STORE") or fallback or os.path.normpath(os.path.join(project, DEFAULT_STORE))
    )
    return os.path.expanduser(path)


def _from_format_1(db: Connection, path: str) -> None:
    for (run_id,) in db.execute("SELECT id FROM runs WHERE status = 'running'").fetchall():
        if store_lock(path, run_id).locked():
            raise StoreError(
                f"cannot bring the store {path} up to format {FORMAT} while an earlier taktio drives its run "
                f"{run_id!r}; let that process finish, or end it"
            )
    db.execute("ALTER TABLE runs ADD COLUMN format INTEGER NOT NULL DEFAULT 1")
    db.create_function("retagged", 1, retagged)
    values = [(table, "value") for table in ("runs", "arguments", "steps", "shelved", "answers")]
    for table, column in [*values, ("steps", "detail"), ("shelved", "detail")]:
        old = f"instr({column}, CAST('taktio.' AS BLOB))"
        db.execute(f"UPDATE {table} SET {column} = retagged({column}) WHERE {old}")


SCHEMA = Schema(
    noun="store",
    application_id=0x74616B74,  # "takt"
    version=FORMAT,
    tables=_TABLES,
    migrations={1: _from_format_1},
    traces=("-owners",),
)


class Run(Struct):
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

    @property
    def caps(self) -> Budget:
        return Budget(**msgspec.json.decode(self.budget))

    def key(self, entry: Entry) -> Key:
        return Key(self.salt, entry.origin, entry.label, entry.digest)


class Verdict(Struct):
    """A row of `answers`."""

    number: int
    verdict: str  # approved, denied or expired; or, for an unknown outcome, result, error or retry
    at: float
    who: str
    note: str
    value: bytes

    def answer(self, value: Any) -> Answer:
        approved = self.verdict in ("approved", "result", "retry")
        return Answer(approved, self.who, self.note, value, self.at, self.verdict == "expired")


class Request(Struct):
    """What `store.run` was given."""

    id: str
    function: str
    script: str | None
    digest: bytes | None  # None when the arguments came from the store.
    arguments: bytes | None
    budget: Budget | None


def find(db: Connection, run_id: str) -> Run:
    row = db.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        raise NotFound(f"the store has no run {run_id!r}; `taktio runs` lists those that it has")
    return Run(*row)


def arguments(db: Connection, run: Run) -> bytes | None:
    row = db.execute("SELECT value FROM arguments WHERE serial = ?", (run.serial,)).fetchone()
    return None if row is None else bytes(row[0])


def find_for(db: Connection, request: Request) -> Run:
    """A run, with its arguments' digest as their classes now are: one may have gained a field."""
    run = find(db, request.id)
    if request.digest not in (None, run.digest) and (data := arguments(db, run)) is not None:
        with suppress(Unrecordable):
            run.digest = digest(Codec().decode(data))
    return run


def begin(db: Connection, request: Request, now: float) -> tuple[Run, bool]:
    """Mark a run as running, unless it is over. Gives it, and whether it is new."""
    budget = msgspec.json.encode(request.budget or Budget()).decode()
    names = request.function, request.script
    run = Run(0, request.id, os.urandom(16), "running", *names, request.digest or b"", budget, now, now, now)
    row = msgspec.structs.astuple(run)[1:]
    added = db.execute(f"INSERT OR IGNORE INTO runs VALUES (NULL{', ?' * len(row)})", row)
    if added.rowcount:
        run.serial = added.lastrowid or 0
        if request.arguments is not None:
            db.execute("INSERT INTO arguments VALUES (?, ?)", (run.serial, request.arguments))
        return run, True
    run = find_for(db, request)
    if run.status not in FINAL and request.digest in (None, run.digest):
        if run.status == "running":  # Its owner died, at some time after its last record.
            run.seconds += max(0.0, last_active(db, run) - run.resumed)
        run.status, run.budget = "running", budget if request.budget else run.budget
        db.execute(
            "UPDATE runs SET status = 'running', reason = '', wake_at = NULL, function = ?, script = ?, "
            "budget = ?, seconds = ?, resumed = ?5, updated = ?5 WHERE serial = ?",
            (*names, run.budget, run.seconds, now, run.serial),
        )
    return run, False


def check_arguments(run: Run, request: Request) -> None:
    if request.digest not in (None, run.digest):
        raise diverged(run.id, 0, f"a call of {run.function}", f"{request.function} with other arguments")


def end(db: Connection, run: Run) -> Run:
    """Record how the owner left a run. A stop that came meanwhile stands."""
    db.execute(
        "UPDATE runs SET seconds = ?, updated = ? WHERE serial = ?", (run.seconds, run.updated, run.serial)
    )
    changed = db.execute(
        "UPDATE runs SET status = ?, reason = ?, culprit = ?, wake_at = ?, value = ? "
        "WHERE serial = ? AND status = 'running'",
        (run.status, run.reason, run.culprit, run.wake_at, run.value, run.serial),
    )
    return run if changed.rowcount else find(db, run.id)


def last_active(db: Connection, run: Run) -> float:
    query = f"SELECT max(coalesce(ended, started)) FROM steps WHERE {IN_RUN}"
    return max(run.updated, db.execute(query, (run.serial,)).fetchone()[0] or 0.0)


def row_of(serial: int, entry: Entry) -> tuple[Any, ...]:
    """SQLite stores NaN as NULL, and `sqlite3` binds a float many times as fast as it does None."""
    return (
        (serial << 32) + entry.number,
        entry.branch,
        entry.kind,
        entry.label,
        bytearray(entry.digest),  # And this as fast, compared with bytes.
        entry.idempotent,
        entry.origin,
        entry.attempt,
        entry.after,
        entry.started,
        nan if entry.due is None else entry.due,
        nan if entry.detail is None else entry.detail,
        entry.starts,
        entry.steps,
        entry.tokens,
        entry.cost,
        nan if entry.turn is None else entry.turn,
        nan if entry.ended is None else entry.ended,
        entry.outcome or nan,
        entry.value or nan,
    )


def save(db: Connection, rows: list[tuple[Any, ...]]) -> None:
    # Not `executemany`, which gives up the GIL for each row and then waits for it behind a busy loop.
    for start in range(0, len(rows), ROWS_MAX):
        some = rows[start : start + ROWS_MAX]
        room = 1 << (len(some) - 1).bit_length()  # Few sizes, since each is compiled once.
        padding = [0] * (_COLUMNS * (room - len(some)))
        db.execute(_replace(room), [*chain.from_iterable(some), *padding, len(some)])


@cache
def _replace(count: int) -> str:
    values = ",".join([f"({','.join('?' * _COLUMNS)})"] * count)
    return f"REPLACE INTO steps SELECT * FROM (VALUES {values}) LIMIT ?"


def history(db: Connection, serial: int, where: str = "1") -> list[Entry]:
    query = f"SELECT {NUMBER}, {_FIELDS} FROM steps WHERE {IN_RUN} AND {where} ORDER BY id"
    return list(starmap(Entry, db.execute(query, (serial,))))


def spares(db: Connection, serial: int) -> list[tuple[int, Entry]]:
    query = f"SELECT rowid, {NUMBER}, {_FIELDS} FROM shelved WHERE {IN_RUN} AND spare ORDER BY rowid"
    return [(row[0], Entry(*row[1:])) for row in db.execute(query, (serial,))]


def use_spare(db: Connection, rowid: int) -> None:
    db.execute("UPDATE shelved SET spare = 0 WHERE rowid = ?", (rowid,))


def spent(db: Connection, serial: int) -> tuple[int, int, float]:
    each = f"SELECT steps, tokens, cost FROM {{}} WHERE {IN_RUN}"
    both = f"{each.format('steps')} UNION ALL {each.format('shelved')}"
    row = db.execute(f"SELECT total(steps), total(tokens), total(cost) FROM ({both})", (serial,)).fetchone()
    return int(row[0]), int(row[1]), round(row[2], 12)


def verdicts(db: Connection, serial: int, where: str = "turn IS NULL") -> dict[int, Verdict]:
    """Answers to the latest start of each step: by default, those that the program has not yet had."""
    query = (
        f"SELECT {NUMBER}, verdict, at, who, note, answers.value FROM answers CROSS JOIN steps "
        f"USING (id, starts) WHERE {IN_RUN} AND {where}"
    )
    return {row[0]: Verdict(*row) for row in db.execute(query, (serial,))}


def answer(db: Connection, serial: int, entry: Entry, verdict: Verdict) -> None:
    """The first answer stands."""
    row = (serial << 32) + entry.number, entry.starts, *msgspec.structs.astuple(verdict)[1:]
    db.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def reopen(db: Connection, run: Run) -> None:
    if run.status not in FINAL or run.status == "done":
        return
    if run.culprit is not None:
        (entry,) = history(db, run.serial, f"id = {(run.serial << 32) + run.culprit}")
        rewind(db, run.serial, run.culprit, "unknown" if entry.outcome == "unknown" else None)
        if entry.kind == "child":
            with suppress(NotFound):  # It may be in another store.
                reopen(db, find(db, entry.label.removeprefix("Child ")))
    update = "UPDATE runs SET status = 'interrupted', reason = '', culprit = NULL, value = NULL"
    db.execute(f"{update} WHERE serial = ?", (run.serial,))


def rewind(db: Connection, serial: int, number: int, outcome: str | None) -> None:
    """Take back a step's outcome, and shelve all that was asked for after the program had it.

    What other branches did meanwhile stays `spare`: asked for again, it is not performed again.
    """
    step = (serial << 32) + number
    turn, branch = db.execute("SELECT turn, branch FROM steps WHERE id = ?", (step,)).fetchone()
    later = f"FROM steps WHERE {IN_RUN} AND after > ?2"
    spare = "branch != ?3 AND (outcome IS 'ok' OR starts > 0 AND NOT idempotent)"
    db.execute(f"INSERT INTO shelved SELECT *, {spare} {later} ORDER BY id", (serial, turn, branch))
    db.execute(f"DELETE FROM answers WHERE id IN (SELECT id {later})", (serial, turn))
    db.execute(f"DELETE {later}", (serial, turn))
    cancelled = f"{IN_RUN} AND turn > ?2 AND outcome = 'cancelled'"
    db.execute(f"UPDATE steps SET {_UNSETTLED}, outcome = NULL WHERE {cancelled}", (serial, turn))
    db.execute(f"UPDATE steps SET {_UNSETTLED}, outcome = ? WHERE id = ?", (outcome, step))
    if outcome is None:
        db.execute("UPDATE steps SET attempt = attempt + starts, starts = 0 WHERE id = ?", (step,))
        db.execute("DELETE FROM answers WHERE id = ?", (step,))
