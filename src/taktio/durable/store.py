"""A file of durable runs, as programs and operators see it."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable
from getpass import getuser
from sqlite3 import Connection
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from taktio import Op
from taktio._guard import redact
from taktio.core.lowlevel import discard, duration
from taktio.durable import entrypoints, reports
from taktio.durable.budget import Budget
from taktio.durable.codec import Codec
from taktio.durable.errors import AlreadyRunning, NotFound
from taktio.durable.owners import Owners, place_of
from taktio.durable.records import FINAL, RunInfo, Status, StepInfo, Wait
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.database import Database
from taktio.durable.sqlite.tables import Run, Verdict
from taktio.durable.tenure import DurableRun

T = TypeVar("T")

_ID_CHARACTERS_MAX = 500
_NOTHING: Any = object()


class Store:
    """A SQLite file of runs, which any number of processes and threads on one machine may share.

    `run` and `resume` give programs. The other methods are for operators: they block for a moment,
    and what they change is on disk when they return.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"a store is a file that outlives the process, not {path!r}; give a path")
        self.path = os.path.realpath(os.path.expanduser(path))
        self._database = Database(self.path, tables.SCHEMA, create=create)
        self._owners = Owners(self.path)

    def run(
        self,
        run_id: str,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        budget: Budget | None = None,
        wait: bool = False,
    ) -> Op[T]:
        """A program that starts `function(*args)` as a run, resumes it, or gives its recorded result.

        If the run has no result yet, a `RunHalted` says why. `budget` replaces the one that the run
        has. With `wait`, the run waits in this process for approvals, and does not raise `Parked`.
        """
        check_function(function)
        return DurableRun(
            self._database, checked_id(run_id), function, args, budget=checked_budget(budget), wait=wait
        )

    def resume(self, run_id: str, *, budget: Budget | None = None, wait: bool = False) -> Op[Any]:
        """Like `run`, with the function and arguments that the run recorded. It imports that function."""

        def read(db: Connection) -> tuple[Run, Any]:
            run = tables.find(db, run_id)
            return run, db.execute("SELECT value FROM arguments WHERE serial = ?", (run.serial,)).fetchone()

        run, arguments = self._database.read(read)
        function = entrypoints.load(run_id, run.function, run.script)
        if arguments is None:
            raise NotFound(
                f"the arguments of run {run_id!r} could not be recorded; "
                f"resume it as it was started, with store.run({run_id!r}, function, *args)"
            )
        args = Codec(function.__module__).decode(arguments[0])
        return DurableRun(
            self._database, run_id, function, args, budget=checked_budget(budget), wait=wait, recorded=True
        )

    def runs(self, *, status: Status | None = None, limit: int | None = None) -> list[RunInfo]:
        """Runs, newest first."""
        stored = {"ready": ("parked",), "interrupted": ("interrupted", "running")}.get(
            status or "", (status,)
        )

        def read(db: Connection) -> list[RunInfo]:
            found: list[RunInfo] = []
            for row in db.execute("SELECT * FROM runs ORDER BY serial DESC"):
                if len(found) == limit:
                    break
                if status is None or Run(*row).status in stored:
                    info = reports.run_info(db, Run(*row), self._owners)
                    if status in (None, info.status):
                        found.append(info)
            return found

        return self._database.read(read)

    def status(self, run_id: str) -> RunInfo:
        return self._database.read(lambda db: reports.run_info(db, tables.find(db, run_id), self._owners))

    def history(self, run_id: str) -> list[StepInfo]:
        """A run's steps, in the order that it asked for them."""
        return self._database.read(lambda db: reports.step_infos(db, tables.find(db, run_id)))

    def approve(
        self, run_id: str, id: str | None = None, *, by: str | None = None, note: str = "", value: Any = None
    ) -> Wait:
        """Say yes to an approval. `id` may be left out if only one is open. Gives what was answered."""
        return self._answer(run_id, "approval", id, _verdict("approved", by, note, value))

    def deny(
        self, run_id: str, id: str | None = None, *, by: str | None = None, note: str = "", value: Any = None
    ) -> Wait:
        """Say no to an approval."""
        return self._answer(run_id, "approval", id, _verdict("denied", by, note, value))

    def resolve(
        self,
        run_id: str,
        id: str | int | None = None,
        *,
        value: Any = _NOTHING,
        error: Exception | None = None,
        retry: bool = False,
        by: str | None = None,
        note: str = "",
    ) -> Wait:
        """Settle an unknown outcome: the step gave `value`, failed with `error`, or is safe to `retry`."""
        if (value is not _NOTHING) + (error is not None) + retry != 1:
            raise TypeError("say what became of the step with exactly one of value=, error= and retry=True")
        if error is not None and not isinstance(error, Exception):
            raise TypeError(f"error must be an exception, such as RuntimeError(text), not {error!r}")
        verdict, value = (
            ("retry", None) if retry else ("result", value) if error is None else ("error", error)
        )
        return self._answer(run_id, "unknown", id, _verdict(verdict, by, note, value))

    def stop(self, run_id: str, *, by: str | None = None, note: str = "") -> bool:
        """End a run for good. Its owner, if it has one, kills its tools. False if it had already ended."""
        reason = stop_reason(by, note)

        def write(db: Connection) -> bool:
            run = tables.find(db, run_id)
            if run.status not in FINAL:
                update = "UPDATE runs SET status = 'stopped', reason = ?, updated = ?, wake_at = NULL"
                db.execute(f"{update} WHERE serial = ?", (reason, time.time(), run.serial))
            return run.status not in FINAL

        stopped = self._database.write(write)
        self._owners.ring(place_of(run_id))
        return stopped

    def reopen(self, run_id: str, *, budget: Budget | None = None) -> None:
        """Let a run that failed, was stopped or went over budget be resumed.

        If a step's error ended it, that step is tried again. No step that succeeded before it is.
        """

        def write(db: Connection) -> None:
            run = tables.find(db, run_id)
            if run.status == "done":
                raise NotFound(f"run {run_id!r} is done, and has nothing left to do; use a new id")
            tables.reopen(db, run)
            caps = msgspec.json.encode(checked_budget(budget) or run.caps).decode()
            db.execute("UPDATE runs SET budget = ? WHERE serial = ?", (caps, run.serial))

        if not self._owners.claim(place_of(run_id)):
            raise AlreadyRunning(f"run {run_id!r} still has an owner; reopen it once that has let go", run_id)
        try:
            self._database.write(write)
        finally:
            self._owners.release(place_of(run_id))

    def prune(self, *, older_than: float, prefix: str = "", dry_run: bool = False) -> list[str]:
        """Delete the runs that ended at least `older_than` seconds ago, and give their ids.

        Only ids that start with `prefix` are considered.
        An id that is pruned is forgotten: running it again starts afresh, and repeats its effects.
        """
        before = time.time() - duration(older_than, "older_than")

        def write(db: Connection) -> list[str]:
            ended = db.execute(
                f"SELECT serial, id FROM runs WHERE status IN {FINAL} AND updated <= ? ORDER BY serial",
                (before,),
            ).fetchall()
            needed = "SELECT label FROM steps WHERE kind = 'child' AND turn IS NULL AND " + tables.IN_RUN
            unfinished = db.execute(f"SELECT serial FROM runs WHERE status NOT IN {FINAL}").fetchall()
            awaited = {label for parent in unfinished for (label,) in db.execute(needed, parent)}
            doomed = [
                (serial, id)
                for serial, id in ended
                if id.startswith(prefix)
                and f"Child {id}" not in awaited
                and not self._owners.is_owned(place_of(id))
            ]
            for serial, _ in () if dry_run else doomed:
                for table in ("steps", "shelved", "answers"):
                    db.execute(f"DELETE FROM {table} WHERE {tables.IN_RUN}", (serial,))
                for table in ("arguments", "runs"):
                    db.execute(f"DELETE FROM {table} WHERE serial = ?", (serial,))
            return [id for _, id in doomed]

        return self._database.write(write)

    def close(self) -> None:
        """Close the connection. Using the store again opens another."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"

    def _answer(self, run_id: str, kind: str, id: str | int | None, verdict: Verdict) -> Wait:
        def write(db: Connection) -> Wait:
            run, now = tables.find(db, run_id), time.time()
            wait = choose_wait(run.id, run.status, reports.waits(db, run)[0], kind, id, now)
            serial = tables.find(db, wait.run_id).serial
            (entry,) = tables.history(db, serial, f"id = {(serial << 32) + wait.step}")
            tables.answer(db, serial, entry, replace(verdict, number=wait.step, at=now))
            return wait

        wait = self._database.write(write)
        self._owners.ring(place_of(wait.run_id))
        return wait


def _verdict(verdict: str, by: str | None, note: str, value: Any) -> Verdict:
    """Its step and its time are filled in once the question has been found."""
    codec = Codec()
    who, note = redact(by or user_name(), codec.keys), redact(note, codec.keys)
    return Verdict(0, verdict, 0.0, who, note, codec.encode(value))


def choose_wait(
    run_id: str, status: str, waiting: tuple[Wait, ...], kind: str, id: str | int | None, now: float
) -> Wait:
    waits = [wait for wait in waiting if wait.kind == kind]
    chosen = [wait for wait in waits if id is None or wait.id == str(id)]
    chosen = chosen or [wait for wait in waits if str(wait.step) == str(id)]
    if len(chosen) == 1:
        (wait,) = chosen
        if wait.deadline is not None and wait.deadline <= now:
            raise NotFound(f"approval {wait.id!r} expired {now - wait.deadline:.0f} s ago; resume the run")
        return wait
    what = "open approval" if kind == "approval" else "unknown outcome"
    if not waits:
        state = f"it is {status}" if status in FINAL else "someone may have answered already"
        raise NotFound(f"run {run_id!r} has no {what}: {state}")
    found = f"more than one {what}" if chosen else f"no {what} {id!r}"
    choices = ", ".join(f"{wait.id!r} (step {wait.step} of {wait.run_id!r})" for wait in waits)
    raise NotFound(f"run {run_id!r} has {found}; give the id or the step of one of {choices}")


def check_function(function: object) -> None:
    if not callable(function):
        discard(function)
        raise TypeError("store.run needs a function; write store.run(id, f, x), not store.run(id, f(x))")


def checked_id(run_id: str) -> str:
    if not isinstance(run_id, str):
        raise TypeError(f"a run's id is text, not {type(run_id).__name__}")
    if not (0 < len(run_id) <= _ID_CHARACTERS_MAX and run_id.isprintable()):
        raise ValueError(f"a run's id is 1 to {_ID_CHARACTERS_MAX} printable characters, not {run_id[:80]!r}")
    return run_id


def checked_budget(budget: Budget | None) -> Budget | None:
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget must be a Budget, such as Budget(cost=5), not {type(budget).__name__}")
    return budget


def stop_reason(by: str | None, note: str) -> str:
    return redact(f"stopped by {by or user_name()}{': ' if note else ''}{note}", Codec().keys)


def user_name() -> str:
    try:
        return getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
