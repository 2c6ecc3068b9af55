"""Children in a SQLite store: who resumes them, who stops them, and when they may be pruned."""

import asyncio
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from taktio import Exec, gather, ops, race
from taktio.durable import AlreadyRunning, Approval, Parked, Store, step
from tests.durable.cases import die_once, effects, note
from tests.durable.support import crash, once, park
from tests.durable.test_service import asking, ended, serving


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.PARK_SECONDS", 0)
    monkeypatch.setattr("taktio.durable.sqlite.service.POLL_SECONDS", 0.02)


def run(folder, run_id, function, *args):
    return Store(f"{folder}/runs.db").run(run_id, function, folder, *args)


async def awaiting(folder, name="asking"):
    return await run(folder, "child", globals()[name])


async def in_a_step(folder, name="asking", idempotent=True):
    return await step(awaiting, folder, name, idempotent=idempotent)


def statuses(store):
    return {run.id: run.status for run in store.runs()}


async def shipping(folder):
    await step(note, folder, "charged")
    await ops.ReadFile(f"{folder}/mended")


def test_pruning_spares_the_descendants_of_a_run_that_may_be_reopened(store, folder):
    program = store.run("top", run, folder, "parent", awaiting, "shipping")
    with pytest.raises(FileNotFoundError):
        Exec(program)
    store._database.write(lambda db: db.execute("UPDATE runs SET updated = 0 WHERE id != 'top'"))
    assert store.prune(older_than=60) == store.prune(older_than=0, prefix="child") == []
    assert store.prune(older_than=0, dry_run=True) == ["top", "parent", "child"]
    Path(folder, "mended").touch()
    store.reopen("top")
    Exec(program)
    assert effects(folder) == ["charged"] and store.prune(older_than=60, prefix="child") == []
    assert store.prune(older_than=0, prefix="child") == ["child"]


def test_and_a_child_inside_a_step(store, folder):
    park(store.run("parent", in_a_step, folder))
    store.stop("child")
    assert store.prune(older_than=0) == []


@pytest.mark.parametrize("parent", [awaiting, in_a_step])
def test_each_parent_of_a_shared_child_is_served(store, folder, parent):
    for name in "abc":
        park(store.run(name, parent, folder))
    store.stop("a")
    store.approve("child")
    assert [event.result for event in serving(store, ended(store, "b", "c"))] == [{"approved": True}] * 2
    assert effects(folder) == ["before"]


async def asking_twice(folder):
    return bool(await Approval("?")) and bool(await Approval("?", timeout=600))


def test_a_parent_learns_of_a_deadline_that_another_drove_their_child_to(store, folder):
    park(store.run("a", awaiting, folder, "asking_twice"))
    store.approve("child")
    store._database.write(lambda db: db.execute("UPDATE runs SET status = 'parked' WHERE id = 'a'"))
    due = park(store.run("b", awaiting, folder, "asking_twice")).wake_at
    serving(store, once(lambda: store.status("a").wake_at == due))


async def gated(folder):
    await step(once, Path(folder, "open").exists, name="gate")
    return await step(note, folder, "child")


def test_a_parent_waits_for_a_child_that_has_another_owner(store, folder):
    async def client():
        store.start("child", gated, folder)
        await once(lambda: store.history("child"))
        store.start("parent", awaiting, folder, "gated")
        await once(lambda: store._database.read(lambda db: db.execute("SELECT * FROM awaits").fetchall()))
        Path(folder, "open").touch()
        return await ended(store, "parent")

    serving(store, client())
    assert [entry.attempt for entry in store.history("parent")] == [1] and effects(folder) == ["child"]


def test_but_not_for_one_that_waits_for_it(store):
    async def awaiting_the_other(own, other):
        await step(once, lambda: len(store.runs()) == 2, idempotent=True)
        await store.run(other, awaiting_the_other, other, own)

    with pytest.raises(AlreadyRunning):
        Exec(gather(*[store.run(a, awaiting_the_other, a, b) for a, b in ("ab", "ba")]))
    with pytest.raises(AlreadyRunning):
        Exec(store.run("self", lambda: store.run("self", abs)))


async def impatient(folder, fails=False):
    await race(awaiting(folder), Approval("Give up?", id="enough"))
    assert not fails


def give_up(store, folder, fails=False):
    park(store.run("parent", impatient, folder, fails))
    store.approve("parent", "enough")
    with suppress(AssertionError):
        Exec(store.run("parent", impatient, folder, fails))


def test_a_child_is_stopped_once_its_parent_is_done_without_it(store, folder):
    give_up(store, folder)
    assert statuses(store) == {"parent": "done", "child": "stopped"}
    store.reopen("child")
    serving(store, once(lambda: store.status("child").status == "parked"))


def test_or_is_pruned(store, folder):
    give_up(store, folder, fails=True)
    assert store.prune(older_than=0) == ["parent"] and statuses(store) == {"child": "stopped"}


@pytest.mark.parametrize("call", [("child", asking), ("other", awaiting)])
def test_unless_it_began_by_itself_or_another_awaits_it(store, folder, call):
    park(store.run(*call, folder))
    give_up(store, folder)
    store.approve("child")
    assert serving(store, ended(store, call[0]))[0].result == {"approved": True}


@pytest.mark.parametrize("begins_in_the_step", [False, True])
def test_a_run_in_a_task_that_outlives_its_step_is_served(store, folder, begins_in_the_step):
    tasks, has_ended = [], lambda: store.history("first")[0].outcome == "ok"

    async def later():
        await once(lambda: begins_in_the_step or has_ended())
        await store.run("later", gated_question, folder)

    async def kick():
        tasks.append(asyncio.create_task(later()))
        await once(lambda: not begins_in_the_step or store.history("later"))

    async def main():
        with suppress(Parked):
            await store.run("first", lambda: gather(step(kick), Approval("?")))
        Path(folder, "open").touch()
        await asyncio.wait(tasks)
        tasks[0].cancelled() or tasks[0].exception()

    asyncio.run(main())
    store.approve("later")
    assert serving(store, ended(store, "later"))[0].result is True


async def gated_question(folder):
    await step(once, Path(folder, "open").exists, name="gate")
    return bool(await Approval("?"))


async def hibernating(folder):
    await ops.Sleep(3600)


def test_a_served_parent_parks_while_its_child_sleeps(store, folder):
    store.start("parent", awaiting, folder, "hibernating")
    serving(store, once(lambda: store.status("parent").status == "parked"))
    assert store.status("parent").wake_at == store.status("child").wake_at is not None
    assert store.history("parent")[0].attempt == 1
    store.stop("child")
    assert serving(store, ended(store, "parent"))[0].run.status == "failed"


async def napping(folder):
    await ops.Sleep(0.1)


async def beside_a_step(folder, name):
    await race(globals()[name](folder, "napping"), step(ops.Sleep, 600, idempotent=True))


@pytest.mark.parametrize("name", ["awaiting", "in_a_step"])
def test_such_a_child_wakes_though_its_parent_is_busy(store, folder, monkeypatch, name):
    monkeypatch.setattr("taktio.durable.sqlite.driver._LONG_SLEEP_SECONDS", 0)
    store.start("parent", beside_a_step, folder, name)
    assert serving(store, ended(store, "parent"))[0].run.status == "done"


@pytest.mark.parametrize("idempotent", [False, True])
def test_it_does_not_park_a_step_whose_timeout_would_be_lost(store, folder, monkeypatch, idempotent):
    monkeypatch.setattr("taktio.durable.sqlite.driver._LONG_SLEEP_SECONDS", 0)
    store.start("parent", in_a_step, folder, "napping", idempotent)
    serving(store, ended(store, "parent"))
    assert [entry.attempt for entry in store.history("parent")] == [1]


def test_an_answer_does_not_wake_a_run_whose_child_cannot_pass_it_on(store, folder):
    async def dying():
        await once(lambda: store.status("middle").waiting)
        die_once(folder)

    async def middle():
        leaf = store.run("leaf", lambda: gather(Approval("?", id="a"), Approval("?", id="b")))
        await gather(leaf, step(dying))

    async def top():
        await store.run("middle", middle)

    crash(store.run("top", top))
    park(store.run("top", top))
    store.approve("top", "a")
    assert store.status("top").status == "parked"
    assert [wait.id for wait in park(store.run("top", top)).waiting] == ["b", "2"]


def test_a_child_of_format_1_is_still_one(tmp_path):
    path = shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path)
    with closing(sqlite3.connect(path)) as db, db:
        first = "SELECT (serial << 32) + 1 FROM runs WHERE id = 'parked'"
        db.execute(f"UPDATE steps SET kind = 'child', label = 'Child failed' WHERE id = ({first})")
    with Store(path) as store:
        assert store.prune(older_than=0, prefix="failed") == []
