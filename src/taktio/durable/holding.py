"""The steps of a living run that wait for a person: approvals, and children that parked."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from sqlite3 import Connection

import msgspec

from taktio import ops
from taktio.core.lowlevel import Alarm, Host, TaskToken
from taktio.durable.desk import Job
from taktio.durable.replay import Entry
from taktio.durable.sqlite import tables
from taktio.durable.sqlite.tables import Run, Verdict


class Holding:
    """`notify` is called when an approval's deadline passes."""

    def __init__(self, host: Host, notify: Callable[[], None]) -> None:
        self.tokens: dict[TaskToken, Alarm | None] = {}
        self._host = host
        self._now = host.io_loop().backend.time
        self._notify = notify
        self._passed = 0.0  # The latest deadline to have rung: the wall clock may be a little behind.

    def add(self, token: TaskToken) -> None:
        due, alarm = _deadline(token.job), None
        if due != inf:
            alarm = Alarm(self._host, ops.Sleep(max(0.0, due - self._now())), lambda _: self._ring(due))
        self.tokens[token] = alarm

    def remove(self, token: TaskToken) -> None:
        if alarm := self.tokens.pop(token, None):
            alarm.cancel()

    def clear(self) -> None:
        for token in list(self.tokens):
            self.remove(token)

    def inquiry(self, run: Run) -> Job:
        """A job that gives the run as stored, and its new answers.

        A deadline is written down as an answer, so that it and a person cannot both succeed.
        """
        now = max(self._now(), self._passed)
        return partial(_inquire, run, [token.job for token in self.tokens if _deadline(token.job) <= now])

    def _ring(self, due: float) -> None:
        self._passed = max(self._passed, due)
        self._notify()


def _deadline(entry: Entry) -> float:
    return entry.due if entry.kind == "approval" and entry.due is not None else inf


def _inquire(run: Run, late: list[Entry], db: Connection) -> tuple[Run, dict[int, Verdict]]:
    for entry in late:
        expiry = Verdict(entry.number, "expired", _deadline(entry), "", "", msgspec.msgpack.encode(None))
        tables.answer(db, run.serial, entry, expiry)
    return tables.find(db, run.id), tables.verdicts(db, run.serial)
