"""A store among other programs: those that read its files, lock it, or empty it."""

import asyncio
import os
import socket
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

import taktio
from taktio import Event, Exec, aio, ops
from taktio.durable import AlreadyRunning, Approval, Stopped, Store, StoreError, step
from taktio.durable.sqlite import Database, FileLock, Schema, log, notify, store_lock, tables
from taktio.durable.sqlite.database import Busy
from tests.durable.cases import effects, note
from tests.durable.support import fork, once, park, until, wait

SCHEMA = Schema(noun="list", application_id=1, version=1, tables="CREATE TABLE items (value)")


def read_every_file(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            path.read_bytes()


def add(db, value=0):
    db.execute("INSERT INTO items VALUES (?)", (value,))


def later(folder, function):
    """Fork now, as that closes this process's connections. Gives a function that lets the child go on."""
    pid = fork(lambda: (until(Path(folder, "go").exists), function()))
    return lambda: (Path(folder, "go").touch(), wait(pid))[1]


def test_reading_a_stores_files_frees_neither_its_runs_nor_its_log(store, folder):
    def others():
        with pytest.raises(AlreadyRunning), Store(store.path) as other:
            Exec(other.run("r", program))
        with closing(sqlite3.connect(store.path)) as db:
            db.execute("SELECT * FROM runs").fetchall()

    async def program():
        await step(read_every_file, folder)
        return await step(rivals), await step(os.path.exists, f"{store.path}-wal")

    rivals = later(folder, others)
    assert Exec(store.run("r", program)) == (0, True)


def test_reading_the_files_in_a_transaction_lets_no_other_writer_in(tmp_path):
    def other():
        with pytest.raises(Busy):
            Database(tmp_path / "db", SCHEMA).attempt("BEGIN IMMEDIATE", add)

    rival = later(tmp_path, other)
    assert (
        Database(tmp_path / "db", SCHEMA).write(lambda db: (add(db), read_every_file(tmp_path), rival())[2])
        == 0
    )


def test_no_commit_can_overlap_a_checkpoint(tmp_path, monkeypatch):
    """That overlap is SQLite's WAL-reset bug."""
    monkeypatch.setattr("taktio.durable.sqlite.database.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("taktio.durable.sqlite.database._COMMITS_PER_CHECKPOINT", 2)
    first, second, overlaps = Database(tmp_path / "db", SCHEMA), Database(tmp_path / "db", SCHEMA), []

    def watch(statement):
        if "checkpoint" in statement:
            try:
                overlaps.append(second.attempt("BEGIN IMMEDIATE", add))
            except Busy:
                overlaps.append("refused")

    first.read(lambda db: db.set_trace_callback(watch))
    for _ in range(4):
        first.write(add)
    assert set(overlaps) == {"refused"}
    assert first.read(lambda db: db.execute("PRAGMA wal_autocheckpoint").fetchone()) == (0,)


def test_large_values_do_not_pile_up_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.database._LOG_BYTES", 100_000)
    database = Database(tmp_path / "db", SCHEMA)
    for _ in range(40):
        database.write(add, bytes(50_000))
    assert (tmp_path / "db-wal").stat().st_size < 1_000_000


def test_a_file_lock_has_one_holder_and_outlasts_a_read_of_its_file(tmp_path):
    lock, order = FileLock(tmp_path / "new/locks", "a"), []

    async def hold(name):
        async with FileLock(lock.path, "a"):
            order.append(name)
            await ops.Nop()
            order.append(name)

    assert lock.acquire() and not FileLock(lock.path, "a").acquire() and not FileLock(lock.path, "b").locked()
    read_every_file(tmp_path)
    assert wait(fork(lambda: os._exit(lock.acquire() + 2 * lock.locked()))) == 2
    lock.release()
    Exec(taktio.gather(hold(1), hold(2)))
    assert order == [1, 1, 2, 2] and not lock.locked()


def test_a_finished_step_is_recorded_while_others_fill_the_thread_pool(store):
    released = threading.Event()

    async def program():
        await taktio.gather(step(abs, -1), *[step(released.wait) for _ in range(200)])

    async def watcher():
        try:
            async with taktio.timeout(20):
                await once(lambda: store.history("r")[0].outcome == "ok")
        finally:
            released.set()

    Exec(taktio.gather(store.run("r", program), watcher()))


@pytest.mark.parametrize("trace", ["-wal", "-shm", "-owners"])
def test_an_emptied_store_is_refused_until_it_is_deleted(tmp_path, trace):
    path = tmp_path / "runs.db"
    path.touch()
    Path(f"{path}{trace}").write_bytes(b"evidence")
    with pytest.raises(StoreError, match=f"it is empty, but .*{trace} shows that it was in use"):
        Store(path)
    assert Path(f"{path}{trace}").read_bytes() == b"evidence" and not path.read_bytes()
    path.unlink()
    assert Store(path).runs() == []


def test_a_store_emptied_between_two_uses_repeats_nothing(store, folder):
    Exec(store.run("r", step, note, folder, "charged"))
    store.close()
    os.truncate(store.path, 0)
    with pytest.raises(StoreError, match="it is empty"):
        Exec(store.run("r", step, note, folder, "charged"))
    assert effects(folder) == ["charged"]


def test_processes_may_make_one_store_at_the_same_time(tmp_path):
    path = tmp_path / "runs.db"
    pids = [fork(lambda: Exec(Store(path).run(str(os.getpid()), step, abs, 1))) for _ in range(4)]
    assert list(map(wait, pids)) == [0] * 4 and len(Store(path).runs(status="done")) == 4


@pytest.mark.parametrize("moment", ["start", "between steps", "end"])
def test_a_locked_store_does_not_hold_up_a_cancellation(store, folder, moment, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.database.PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr("taktio.durable.sqlite.database.BUSY_SECONDS", 3600)
    other, locked = sqlite3.connect(store.path, isolation_level=None), Event()

    async def lock(now):
        if now == moment and not locked.is_set():
            other.execute("BEGIN IMMEDIATE")
            locked.set()

    async def program():
        await step(lock, "between steps", idempotent=True)
        await step(note, folder, "charged")
        await step(lock, "end", idempotent=True)

    async def impatient():
        await locked.wait()
        await ops.Sleep(0.02)
        return "cancelled"

    with closing(other):
        Exec(lock("start"))
        assert Exec(taktio.race(store.run("r", program), impatient())) == "cancelled"
    Exec(store.run("r", program))
    assert effects(folder) == ["charged"]


def test_a_store_that_stays_locked_is_a_clear_error(store, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.database.PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr("taktio.durable.sqlite.database.BUSY_SECONDS", 0.03)
    park(store.run("r", Approval, "?"))
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for use in (lambda: store.approve("r"), lambda: Exec(store.run("r", Approval, "?"))):
            with pytest.raises(StoreError, match="another program has held it"):
                use()
        assert store.status("r").status == "parked"


async def five_steps():
    for number in range(5):
        await step(abs, number)


async def beside(other, store):
    await taktio.race(store.run("r", five_steps), other)


async def spin(op):
    while True:
        await op()


async def in_an_event_loop(store):
    await aio.Exec(store.run("r", five_steps))


def polled(store):
    with taktio.Loop() as loop:
        loop.submit(store.run("r", five_steps))
        while not loop.poll(1):
            pass


async def awaiting_a_socket():
    with closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as silent:
        await ops.Ready(silent.fileno())


@pytest.mark.parametrize(
    ("host", "is_idle"),
    [
        (lambda store: Exec(store.run("r", five_steps)), True),
        (lambda store: Exec(beside(ops.Sleep(600), store)), True),
        (lambda store: Exec(beside(spin(lambda: ops.Sleep(1)), store)), False),
        (lambda store: Exec(beside(spin(ops.Nop), store)), False),
        (lambda store: Exec(beside(spin(lambda: asyncio.sleep(0)), store)), False),
        (lambda store: Exec(beside(awaiting_a_socket(), store)), False),
        (lambda store: asyncio.run(in_an_event_loop(store)), False),
        (lambda store: aio.run(in_an_event_loop(store)), False),
        (polled, False),
    ],
    ids=["alone", "far timer", "near timer", "busy", "yielding", "reading", "asyncio", "aio", "polled"],
)
def test_a_sync_blocks_only_a_loop_that_has_nothing_else_to_do(store, monkeypatch, host, is_idle):
    threads, flush = set(), log._flush
    monkeypatch.setattr(log, "_flush", lambda fd: (threads.add(threading.get_ident()), flush(fd)))
    host(store)
    assert threads and (threading.get_ident() in threads) == is_idle and store.status("r").status == "done"


def test_a_stop_that_comes_during_a_commit_is_heard_before_the_next_effect(store, folder, monkeypatch):
    def save_and_stop(db, rows):
        save(db, rows)
        if rows and db.execute("UPDATE runs SET status = 'stopped' WHERE status = 'running'").rowcount:
            notify(store_lock(store.path, "r"))

    async def charge():
        note(folder, "charged")

    save = tables.save
    monkeypatch.setattr(tables, "save", save_and_stop)
    with pytest.raises(Stopped):
        Exec(store.run("r", step, charge))
    assert effects(folder) == []
