"""The file: its format, its size, its secrets, and what happens when it fails."""

import os
import resource
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import taktio
from taktio import Exec, ops
from taktio.agents import Ask, Message, Provider, Reply
from taktio.durable import Approval, NotFound, Store, StoreError, Unrecordable, step
from taktio.durable.sqlite import tables
from tests.durable import fixture
from tests.durable.cases import Priced, concurrent, effects, note
from tests.durable.support import fork, park, wait


def files_of(store):
    return [path for path in Path(store.path).parent.rglob("*") if "runs.db" in str(path)]


def test_the_first_releases_store_opens_and_resumes(tmp_path):
    with Store(shutil.copy(fixture.PATH, tmp_path)) as store:
        assert {run.id: run.status for run in store.runs()} == {
            "done": "done",
            "failed": "failed",
            "parked": "parked",
            "unknown": "interrupted",
        }
        assert Exec(store.run("done", fixture.varied)) == fixture.VALUES
        with pytest.raises(FileNotFoundError, match="/no/such/file"):
            Exec(store.run("failed", fixture.failing))
        store.approve("parked", "ship")
        assert Exec(store.run("parked", fixture.parking)) == fixture.PARKING_RESULT
        assert store.status("parked").tokens == 12
        assert park(store.run("unknown", fixture.dying)).waiting[0].key == fixture.KEY


def test_a_store_is_private_synchronous_and_versioned(tmp_path):
    (tmp_path / "runs.db").touch(0o644)
    with Store(tmp_path / "runs.db") as store, Store(tmp_path / "new ?#/runs.db") as other:
        Exec(taktio.gather(store.run("r", step, abs, 1), other.run("r", step, abs, 1)))
        assert len(files_of(store)) == 10 and not any(path.stat().st_mode & 0o077 for path in files_of(store))
        pragmas = "journal_mode", "synchronous", "user_version"
        found = store._database.write(
            lambda db: [db.execute(f"PRAGMA {name}").fetchone() for name in pragmas]
        )
        assert found == [("wal",), (2,), (2,)]


def test_commits_are_shared(store, monkeypatch):
    commits, save = [], tables.save
    monkeypatch.setattr(tables, "save", lambda *args: commits.append(save(*args)))

    async def program():
        for _ in range(10):
            await ops.Nop()

    Exec(taktio.gather(*[store.run(str(index), program) for index in range(50)]))
    assert len(commits) < 150


def test_intent_is_on_disk_before_the_effect(store):
    def look():
        with Store(store.path) as other:
            return [info.outcome for info in other.history("r")]

    async def program():
        await ops.Now()
        await step(abs, 1)
        return await step(look)

    assert Exec(store.run("r", program)) == ["ok", "ok", "pending"]


@pytest.mark.slow
def test_a_growing_transcript_grows_the_store_linearly(store):
    class Terse(Provider):
        async def reply(self, ask):
            return Reply("x" * 100)

    async def talk():
        transcript = []
        for turn in range(1000):
            transcript.append(Message("user", f"Turn {turn}"))
            transcript.append((await Ask(Terse(), transcript)).message)

    Exec(store.run("r", talk))
    store.close()
    assert os.path.getsize(store.path) < 1000 * 700  # Whole transcripts would take 60 MB.


def test_keys_never_reach_the_file(store, monkeypatch):
    from taktio.agents import OpenAI

    given, inherited = "sk-given-0123456789abcdef", "sk-inherited-0123456789"
    monkeypatch.setenv("EXAMPLE_API_KEY", inherited)
    model = OpenAI("m", base_url="http://127.0.0.1:9/v1", api_key=given)

    async def program(model):
        await Ask(model, "Hello")
        await ops.Run(["true", given], env={"KEY": given, "PATH": os.defpath})
        printed = await ops.Run(["sh", "-c", "echo $EXAMPLE_API_KEY"])
        await Approval(f"Is {inherited} right?")
        raise ValueError(printed.stdout.decode())

    park(taktio.handle(store.run("r", program, model), {Ask: lambda ask: Reply("Hi")}))
    store.approve("r", note=inherited)
    with pytest.raises(ValueError, match=inherited):
        Exec(store.run("r", program, model))
    shown = repr([store.history("r"), store.status("r")]).encode()
    store.close()
    for data in shown, Path(store.path).read_bytes():
        assert given.encode() not in data and inherited.encode() not in data


@pytest.mark.slow
def test_failing_once_while_250_runs_recover_finishes_them_all(store, folder, monkeypatch):
    async def program(index):
        await Approval("?")
        return await step(note, folder, index)

    def everything():
        return taktio.gather(*[store.run(str(index), program, index) for index in range(250)])

    async def parking(index):
        with pytest.raises(taktio.durable.Parked):
            await store.run(str(index), program, index)

    Exec(taktio.gather(*map(parking, range(250))))
    for index in range(250):
        store.approve(str(index))
    failures, save = [], tables.save

    def save_badly(db, rows):
        if rows and not failures:
            failures.append(error := sqlite3.OperationalError("disk I/O error"))
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR
            raise error
        save(db, rows)

    monkeypatch.setattr(tables, "save", save_badly)
    assert Exec(everything()) == list(range(250))
    assert failures and sorted(map(int, effects(folder))) == list(range(250))


async def bulky(folder):
    def fetch(index):
        note(folder, index)
        return bytes(50_000)

    return sum([len(await step(fetch, index, idempotent=True)) for index in range(10)])


def resumes_with_at_most_one_repeat(store, folder):
    assert 0 < len(effects(folder)) < 10
    assert Exec(store.run("r", bulky, folder)) == 500_000
    assert len(effects(folder)) <= 11
    assert store._database.read(lambda db: db.execute("PRAGMA integrity_check").fetchone()) == ("ok",)


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.database._PAUSES", (0,))
    store._database.read(lambda db: db.execute("PRAGMA max_page_count = 50").fetchall())
    with pytest.raises(StoreError, match="the disk is full; free some space"):
        Exec(store.run("r", bulky, folder))
    store.close()
    resumes_with_at_most_one_repeat(store, folder)


def test_writes_that_the_kernel_refuses_damage_nothing(store, folder, monkeypatch):
    def cramped():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        with pytest.raises(StoreError, match="free space"):
            Exec(store.run("r", bulky, folder))

    monkeypatch.setattr("taktio.durable.sqlite.database._PAUSES", (0,))
    assert wait(fork(cramped)) == 0
    resumes_with_at_most_one_repeat(store, folder)


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def newer(path):
    Store(path).close()
    sql(path, "PRAGMA user_version = 3")


def truncated(path):
    Store(path).close()
    os.truncate(path, 5000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("name,total\n" * 200), "not a taktio store"),
        (lambda path: path.write_text("x"), "not a taktio store"),
        (lambda path: sql(path, "CREATE TABLE runs (theirs)"), "another program's file"),
        (newer, "newer than this release's 2.*upgrade taktio"),
        (truncated, "damaged"),
    ],
)
def test_a_file_that_is_not_ours_to_use_is_refused_and_left_alone(tmp_path, make, message):
    make(path := tmp_path / "runs.db")
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StoreError, match=message):
        Store(path)
    assert (path.read_bytes(), path.stat().st_mode) == before and os.listdir(tmp_path) == ["runs.db"]


def test_bad_paths_say_what_to_do(tmp_path):
    with pytest.raises(StoreError, match="must be a file"):
        Store(tmp_path)
    with pytest.raises(StoreError, match="there is no store"):
        Store(tmp_path / "absent.db", create=False)
    with pytest.raises(ValueError, match="give a path"):
        Store(":memory:")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "damage", ["UPDATE steps SET value = x'c1'", "DELETE FROM steps WHERE id = (SELECT min(id) FROM steps)"]
)
def test_a_damaged_history_is_a_clear_error_and_performs_nothing(store, folder, damage):
    async def program():
        await step(note, folder, "once")
        await Approval("?")

    park(store.run("r", program))
    store.close()
    sql(store.path, damage)
    with pytest.raises(StoreError, match="run 'r' is damaged"):
        Exec(store.run("r", program))
    assert effects(folder) == ["once"]


def test_a_steps_unencodable_result_is_an_error_and_the_step_is_not_repeated(store, folder):
    def opaque():
        note(folder, "ran")
        return threading.Lock()

    for _ in range(2):
        with pytest.raises(Unrecordable, match=r"step 1 \(opaque\) ran.*lock cannot be recorded"):
            Exec(store.run("r", step, opaque))
    assert effects(folder) == ["ran"]


def test_a_runs_unencodable_result_leaves_it_to_be_mended(store, folder):
    async def program():
        await step(note, folder, "ran")
        return result

    result = object()
    with pytest.raises(Unrecordable, match="cannot return its result"):
        Exec(store.run("r", program))
    result = "mended"
    assert Exec(store.run("r", program)) == "mended" and effects(folder) == ["ran"]


@pytest.mark.parametrize("run_id", ["", "a\nb", "x" * 501, 7])
def test_bad_ids_are_refused(store, run_id):
    with pytest.raises((TypeError, ValueError), match="a run's id"):
        store.run(run_id, print)


def test_a_history_says_where_when_and_what(store, folder):
    async def program():
        await Ask(Priced(folder), "Hi", name="planner")
        await concurrent(folder)

    park(store.run("r", program))
    history = store.history("r")
    ask, *_, last = history
    assert (ask.kind, ask.label, ask.tokens, ask.cost, ask.branch) == ("ask", "Ask planner", 100, 0.1, ())
    assert ask.result == "more" and ask.started <= ask.ended
    assert [info.branch for info in history[1:4]] == [(0,), (1,), (2,)]
    assert [info.outcome for info in history].count("cancelled") == 2
    assert (last.label, last.outcome, last.ended) == ("Approval: Go on?", "pending", None)
    assert msgspec.json.encode([history, store.runs()])


def test_pruning_deletes_only_old_runs_that_have_ended(store):
    park(store.run("parked", Approval, "?"))
    Exec(store.run("done", step, abs, 1))
    assert (
        [run.id for run in store.runs(status="done")] == [run.id for run in store.runs(limit=1)] == ["done"]
    )
    assert store.prune(older_than=3600) == store.prune(older_than=0, prefix="other") == []
    assert store.prune(older_than=0, dry_run=True) == store.prune(older_than=0) == ["done"]
    with pytest.raises(NotFound):
        store.history("done")
    assert Exec(store.run("next", step, abs, 2)) == 2 and len(store.history("next")) == 1
    assert store.status("parked").waiting


def test_pruning_spares_a_child_whose_parent_has_yet_to_collect_it(store):
    park(store.run("parent", lambda: store.run("child", Approval, "?")))
    store.approve("child")
    Exec(store.run("child", Approval, "?"))
    assert store.prune(older_than=0) == []
