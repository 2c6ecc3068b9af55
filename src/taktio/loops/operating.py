"""What a person does to a loop, from any process. These block for a moment, and are on disk on return."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from sqlite3 import Connection
from typing import TypeVar

import msgspec

from taktio.loops import accounts
from taktio.loops.definition import Loop
from taktio.loops.errors import LoopError
from taktio.loops.ledger import Ledger, StrPath, items, rounds, save, standing_of
from taktio.loops.loading import as_loop
from taktio.loops.records import Concern, Receipt, Spend, Status
from taktio.loops.schedule import clocks

T = TypeVar("T")


def status(loop: Loop | StrPath, *, store: StrPath | None = None) -> Status:
    def read(db: Connection, ledger: Ledger) -> Status:
        loop, now = ledger.loop, time.time()
        standing = accounts.today(db, loop, now)
        held, stuck = accounts.hold(loop, standing, now), items(db, "state IN ('waiting', 'escalated')")
        ticks = [clock.after(standing.cursors.get(clock.name, now)) for clock in clocks(loop)]
        return Status(
            name=loop.name,
            running=ledger.owners.is_owned(ledger.place),
            held=held[0] if held else None,
            items=dict(db.execute("SELECT state, count(*) FROM items GROUP BY state")),
            concerns=[Concern(item.key, item.state, item.reason, item.answers) for item in stuck],
            today=standing.today,
            next_round=min(ticks, default=None),
            last_round=next(iter(rounds(db, "1 ORDER BY number DESC LIMIT 1")), None),
            unsent=db.execute("SELECT count(*) FROM notices WHERE sent IS NULL").fetchone()[0],
        )

    return _operate(loop, store, read, ring=False)


def receipts(loop: Loop | StrPath, key: str | None = None, *, store: StrPath | None = None) -> list[Receipt]:
    """One for each attempt that has ended, oldest first."""

    def read(db: Connection, _: Ledger) -> list[Receipt]:
        found = db.execute("SELECT body FROM receipts WHERE ?1 IS NULL OR key = ?1 ORDER BY rowid", (key,))
        return [msgspec.json.decode(body, type=Receipt) for (body,) in found]

    return _operate(loop, store, read, ring=False)


def pause(loop: Loop | StrPath, *, store: StrPath | None = None) -> None:
    """Start no more attempts. Those in hand finish, and events are still stored."""
    _operate(loop, store, lambda db, _: save(db, msgspec.structs.replace(standing_of(db), paused=True)))


def resume(loop: Loop | StrPath, *, store: StrPath | None = None) -> None:
    """Lift a pause, close the breaker, and let a loop that has ended begin again."""

    def write(db: Connection, _: Ledger) -> None:
        standing = standing_of(db)
        if standing.ended:
            standing.rounds = standing.goal_rounds = 0
        standing.paused, standing.ended, standing.failures, standing.open_until = False, None, 0, 0.0
        save(db, standing)

    _operate(loop, store, write)


def retry(loop: Loop | StrPath, key: str, *, note: str = "", store: StrPath | None = None) -> None:
    """Give an item a fresh budget. Its next attempt is told `note`."""
    _operate(loop, store, lambda db, ledger: _answer(db, ledger, key, note))


def dismiss(loop: Loop | StrPath, key: str, *, store: StrPath | None = None) -> None:
    """Leave an item undone. Its key is remembered, so the intake does not bring it back."""
    _operate(loop, store, lambda db, ledger: _answer(db, ledger, key, None))


def _answer(db: Connection, ledger: Ledger, key: str, note: str | None) -> None:
    item = next(iter(items(db, "key = ?", key)), None)
    if item is None:
        raise LoopError(f"the loop has no item {key!r}; `taktio loop status` lists those that need you")
    if item.state in ("done", "active"):
        raise LoopError(f"the item {key!r} is {item.state}, so there is nothing to answer")
    accounts.abandon(db, ledger, item, [], time.time())
    item.state, item.wake = ("dismissed", None) if note is None else ("pending", 0.0)
    item.tries, item.spent, item.label, item.fingerprint, item.note = 0, Spend(), None, "", note or ""
    save(db, item)


def _operate(
    loop: Loop | StrPath, store: StrPath | None, work: Callable[[Connection, Ledger], T], *, ring: bool = True
) -> T:
    with closing(Ledger(as_loop(loop), store)) as ledger:
        result = ledger.transact(work, ledger)
        if ring:
            ledger.owners.ring(ledger.place)
        return result
