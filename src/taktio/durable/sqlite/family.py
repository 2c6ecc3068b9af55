"""The table of which runs await which.

A run may have several parents. It is a parent's from when that first awaits it until that is done or pruned,
since one that failed or was stopped may be reopened. A parent in another store has an empty id.

Only a run that a parent began `is_child`: it goes on and is stopped through its parents. One that was begun
by itself keeps a life of its own, whoever awaits it.
"""

from __future__ import annotations

from sqlite3 import Connection

from taktio.durable.records import FINAL

TABLE = (
    "CREATE TABLE awaits (parent TEXT NOT NULL, child TEXT NOT NULL, PRIMARY KEY (parent, child)) "
    "WITHOUT ROWID",
    "CREATE INDEX awaits_by_child ON awaits (child)",
)
CHILDREN = "SELECT runs.* FROM awaits CROSS JOIN runs ON id = child WHERE parent = ? AND is_child"
_PARENTS = "SELECT id FROM awaits CROSS JOIN runs ON id = parent WHERE child = ?"


def link(db: Connection, parent: str, child: str) -> None:
    db.execute("INSERT OR IGNORE INTO awaits VALUES (?, ?)", (parent, child))


def unlink(db: Connection, parent: str, child: str) -> None:
    db.execute("DELETE FROM awaits WHERE parent = ? AND child = ?", (parent, child))
    if not db.execute("SELECT 1 FROM awaits WHERE child = ?", (child,)).fetchone():
        db.execute("UPDATE runs SET is_child = 0 WHERE id = ?", (child,))


def children(db: Connection, parent: str) -> list[str]:
    return [id for (id,) in db.execute("SELECT child FROM awaits WHERE parent = ?", (parent,))]


def parents(db: Connection, child: str) -> list[str]:
    """Those in this store that may yet ask for its result."""
    return [id for (id,) in db.execute(f"{_PARENTS} AND status != 'done'", (child,))]


def is_awaited(db: Connection, child: str) -> bool:
    """Whether a parent in this store has yet to end."""
    return bool(db.execute(f"{_PARENTS} AND status NOT IN {FINAL}", (child,)).fetchone())


def ancestors(db: Connection, run_id: str) -> list[str]:
    """Its parents, theirs, and so on."""
    found = parents(db, run_id)
    for each in found:
        found += [id for id in parents(db, each) if id not in found]
    return found


def unneeded(db: Connection, ended: set[str]) -> set[str]:
    """Those of the `ended` runs that no other run could ask for, and so begin afresh, once they are gone."""
    kept = [id for id in ended if not ended.issuperset(parents(db, id))]
    spare = ended.difference(kept)
    for each in kept:
        needed = spare.intersection(children(db, each))
        kept += needed
        spare -= needed
    return spare
