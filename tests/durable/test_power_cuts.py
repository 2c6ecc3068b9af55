"""What is on the disk itself, as against in the kernel's cache, when each effect starts."""

import asyncio
import errno
import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

import taktio
from taktio import Exec
from taktio.agents import Agent, Mock, ToolCall, tool
from taktio.durable import Approval, Parked, Store, StoreError, as_step, step
from taktio.durable.sqlite import log, nested, tables
from tests.durable.cases import effects, note
from tests.durable.support import once, park

HOSTS = {"Exec": Exec, "asyncio": lambda program: asyncio.run(taktio.aio.Exec(program))}


class Disk:
    """A power cut leaves the log as it was at its last sync: ours, or SQLite's as it commits under FULL."""

    def __init__(self, store, monkeypatch):
        self.store, self.log, self.syncs = store, b"", 0
        flush, attempt = log._flush, store._database.attempt

        def flushing(fd):
            written = self.cached()
            flush(fd)
            self.log, self.syncs = written, self.syncs + 1

        def attempting(*args):
            before, result = self.cached(), attempt(*args)
            if self.cached() != before:
                self.log = self.cached()
            return result

        monkeypatch.setattr(log, "_flush", flushing)
        monkeypatch.setattr(store._database, "attempt", attempting)

    def cached(self):
        return Path(f"{self.store.path}-wal").read_bytes()

    def after_a_cut(self, read):
        folder = Path(self.store.path).parent / "cut"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        shutil.copy(self.store.path, folder / "copy")
        (folder / "copy-wal").write_bytes(self.log)
        with Store(folder / "copy") as store:
            return read(store)

    def steps(self):
        return self.after_a_cut(lambda store: [each.outcome for each in store.history("r")])

    def inside(self):
        def read(db):
            (entry,) = tables.history(db, 1)
            return [(each.kind, each.outcome) for each in nested.load(db, 1, entry)]

        return self.after_a_cut(lambda store: store._database.read(read))


@pytest.fixture
def disk(store, monkeypatch):
    return Disk(store, monkeypatch)


@pytest.mark.parametrize("host", HOSTS)
def test_a_step_starts_once_its_intent_and_all_before_it_are_synced(store, disk, host):
    async def look():
        return disk.steps()

    async def program():
        return [await step(look) for _ in range(3)]

    Exec(store.run("warm", step, abs, 1))
    seen = HOSTS[host](store.run("r", program))
    assert seen == [["pending"], ["ok", "pending"], ["ok", "ok", "pending"]]
    assert disk.after_a_cut(lambda store: store.status("r").status) == "done"


def test_a_run_has_parked_only_once_that_is_synced(store, disk):
    park(store.run("r", Approval, "?"))
    assert disk.after_a_cut(lambda store: store.status("r").status) == "parked"


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("idempotent", [False, True])
def test_a_tool_starts_once_the_reply_that_asked_for_it_is_synced(store, disk, host, idempotent):
    """Or the model could be asked again, and have the effect repeated with other arguments."""
    seen = []

    @tool(idempotent=idempotent)
    async def look() -> str:
        seen.append(disk.inside())
        return "seen"

    async def answer():
        model = Mock([ToolCall("1", "look", "{}"), ToolCall("2", "look", "{}"), "Done"])
        return (await Agent(model, tools=[look]).run("Go")).text

    assert HOSTS[host](store.run("r", step, answer)) == "Done"
    first = [("ask", "ok"), ("tool", None)]
    assert seen == [first, [("ask", "ok"), ("tool", "ok"), *first]]
    assert disk.syncs <= 4  # The step's intent, each tool's, and the end.


@pytest.mark.parametrize("host", HOSTS)
def test_an_outcome_is_synced_soon_though_nothing_follows_it(store, disk, host):
    async def outer():
        await as_step(asyncio.sleep)(0)
        async with taktio.timeout(10):
            await once(lambda: disk.inside() == [("step", "ok")])

    HOSTS[host](store.run("r", step, outer))


def test_so_is_one_that_had_to_wait_for_its_turn_to_be_written(store, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.commits.SYNC_SECONDS", 0.005)
    save, is_writing = nested.save, threading.Event()

    def saving(serial, entry, records, db):
        if nested.size_of(records) > 1 << 19:
            is_writing.set()
            time.sleep(0.05)
        save(serial, entry, records, db)

    @as_step
    async def large():
        await once(lambda: len(begun) == 1)
        return bytes(1 << 20)

    @as_step
    async def small():
        begun.append(True)
        await once(is_writing.is_set)

    async def outer():
        await taktio.gather(large(), small())
        async with taktio.timeout(2):
            await once(lambda: store._database.is_synced)

    begun = []
    monkeypatch.setattr(nested, "save", saving)
    Exec(store.run("r", step, outer))


def test_a_large_value_is_written_off_the_loop(store, monkeypatch):
    threads, save = {}, tables.save

    def saving(db, rows):
        for row in rows:
            threads[max(len(each) for each in row if isinstance(each, (bytes, bytearray))) > 1 << 19] = (
                threading.get_ident()
            )
        save(db, rows)

    async def program():
        await step(bytes, 1 << 20)
        await step(bytes, 1)

    monkeypatch.setattr(tables, "save", saving)
    Exec(store.run("r", program))
    assert threads[False] == threading.get_ident() != threads[True]


def fail_one_sync(monkeypatch):
    flush = log._flush

    def failing(fd):
        monkeypatch.setattr(log, "_flush", flush)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(log, "_flush", failing)


@pytest.mark.parametrize("host", HOSTS)
def test_after_a_failed_sync_nothing_starts_until_the_log_is_in_the_database(store, monkeypatch, host):
    async def spoil():
        fail_one_sync(monkeypatch)

    async def look():
        shutil.copy(store.path, f"{store.path}.copy")  # Without its log.
        with Store(f"{store.path}.copy") as copy:
            return [each.outcome for each in copy.history("r")]

    async def program():
        await step(spoil)
        return await step(look)

    assert HOSTS[host](store.run("r", program)) == ["ok", "pending"]


def test_a_failed_sync_that_cannot_be_mended_starts_nothing(store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.database.PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr("taktio.durable.sqlite.database.BUSY_SECONDS", 0.03)
    reader = sqlite3.connect(store.path, isolation_level=None)

    async def spoil():
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()  # Which holds up a checkpoint.
        fail_one_sync(monkeypatch)

    async def program():
        await step(spoil)
        await step(note, folder, "charged")

    with closing(reader), pytest.raises(StoreError):
        Exec(store.run("r", program))
    assert effects(folder) == []
    with pytest.raises(Parked):  # Its intent stands, and could not be taken back.
        Exec(store.run("r", program))


def test_a_sync_that_fails_inside_sqlite_is_mended_in_the_same_way(store, monkeypatch):
    """Its retry would succeed, though the kernel has dropped the earlier commits that it also covered."""
    save, errors = nested.save, [sqlite3.OperationalError("disk I/O error")]
    errors[0].sqlite_errorcode = sqlite3.SQLITE_IOERR_FSYNC

    def failing(*args):
        if errors:
            raise errors.pop()
        save(*args)

    @as_step
    def look():
        shutil.copy(store.path, f"{store.path}.copy")  # Without its log.
        with Store(f"{store.path}.copy") as copy:
            return [run.id for run in copy.runs()]

    async def outer():
        await as_step(asyncio.sleep)(0)
        monkeypatch.setattr(nested, "save", failing)
        return look()

    store.close()  # Which puts the tables in the database.
    assert Exec(store.run("r", step, outer)) == ["r"]
