"""A server and the runs that give it trouble: when it takes them again, and what it logs."""

import errno
import subprocess
import sys
from asyncio import CancelledError
from importlib import import_module

import pytest

from taktio import Exec, ops
from taktio.durable import Approval, NotFound, entrypoints
from taktio.durable.sqlite import service
from tests.durable.cases import effects
from tests.durable.support import once, park
from tests.durable.test_service import asking, ended, noting, serving
from tests.test_examples import scrubbed


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(service, "backoff", lambda *_: 0.01)


def sql(store, statement):
    store._database.write(lambda db: db.execute(statement))


@pytest.mark.parametrize("place", [(service, "_unattended"), (entrypoints, "import_module")])
def test_a_server_outlives_a_lack_of_descriptors(store, folder, monkeypatch, caplog, place):
    def fail(*_, original=getattr(*place)):  # noqa: B008
        monkeypatch.setattr(*place, original)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(*place, fail)
    store.start("r", noting, folder, "a")
    assert serving(store, ended(store, "r"))[0].result == ["a"] and "Too many open files" in caplog.text


def test_what_ends_a_server_is_logged(store, monkeypatch, caplog):
    monkeypatch.setattr(service, "_unattended", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Exec(store.serve())
    assert "has ended: ZeroDivisionError" in caplog.text


async def asking_twice(folder):
    return bool(await Approval("?")) and bool(await Approval("?"))


@pytest.mark.parametrize("function", ["absent:function", f"{asking.__module__}:asking"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_that_was_set_aside_is_taken_once_it_has_changed(store, folder, caplog, function, is_replaced):
    park(store.run("r", asking_twice, folder))
    store.approve("r")
    sql(store, f"UPDATE runs SET function = '{function}'")

    async def client():
        await once(lambda: caplog.records)
        await ops.Sleep(0.03)
        if is_replaced:
            store.stop("r")
            await once(lambda: store.prune(older_than=0))
            store.start("r", noting, folder)
        else:
            with pytest.raises(Exception, match="is parked"):
                await store.run("r", asking_twice, folder)
            store.approve("r")
        return await ended(store, "r")

    assert serving(store, client())[0].run.status == "done" and len(caplog.records) == 1


async def cancelling():
    raise CancelledError


def test_a_function_that_raises_a_cancellation_is_logged_and_waits(store, folder, monkeypatch, caplog):
    monkeypatch.setattr(service, "backoff", lambda *_: 600)
    store.start("bad", cancelling)
    store.start("good", noting, folder)
    serving(store, ended(store, "good"), limit=1)
    assert caplog.text.count("run 'bad' is interrupted: CancelledError") == 1


@pytest.mark.parametrize("deaths", [1, 2])
def test_a_run_that_lost_its_process_keeps_its_place(store, folder, deaths):
    for name in "abc":
        store.start(name, noting, folder, name)
    sql(store, f"UPDATE runs SET deaths = {deaths} WHERE id = 'b'")
    serving(store, ended(store, *"abc"), limit=1)
    assert effects(folder) == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["removed", "__main__"])
def test_a_failed_import_leaves_the_path_as_it_was(folder, name):
    before = list(sys.path)
    with pytest.raises(NotFound):
        entrypoints.load("r", f"{name}:job", f"{folder}/removed.py")
    assert sys.path == before


def test_a_server_warns_once_of_code_that_is_not_its_own(store, tmp_path, monkeypatch, caplog):
    (tmp_path / "old_release.py").write_text("async def job(): pass")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    for name in "ab":
        store.start(name, import_module("old_release").job)
    del sys.path[-1], sys.modules["old_release"]
    serving(store, ended(store, *"ab"))
    del sys.modules["old_release"]
    assert caplog.text.count(f"use {tmp_path}/old_release.py") == 1


SPAWNING = """
import dataclasses, multiprocessing
from taktio.durable import Store

@dataclasses.dataclass
class Order:
    number: int

async def job(order):
    return order.number

def produce():
    Store("runs.db").start("r", job, Order(7))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=produce).start()
"""


@pytest.mark.slow
def test_a_run_that_a_spawned_worker_started_can_be_resumed(store, tmp_path):
    (tmp_path / "main.py").write_text(SPAWNING)
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, env=scrubbed(tmp_path), check=True)
    assert store.status("r").function == "__main__:job" and Exec(store.resume("r")) == 7
