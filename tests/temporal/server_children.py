"""Runs that await runs."""

from pathlib import Path

import pytest

from taktio import Exec
from taktio.durable import NotFound, Stopped
from taktio.temporal import TemporalStore
from tests.durable.cases import effects
from tests.durable.support import park
from tests.support import is_dead
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker, begin, tool_of, until


@pytest.fixture
def child(run_id):
    return f"{run_id}-child"


@pytest.mark.parametrize(
    ("program", "done"), [(programs.parent, ["ask"]), (programs.parent_in_a_step, ["before", "ask"])]
)
def test_a_parent_parks_with_its_child_and_pays_for_it(server, store, run_id, child, folder, program, done):
    (wait,) = park(store.run(run_id, program, server.address, "pair", child, folder)).waiting
    assert (wait.run_id, wait.text) == (child, "Child?")
    store.approve(run_id, note="yes")
    assert Exec(store.resume(run_id)) == "yes"
    assert (store.status(run_id).tokens, effects(folder)) == (100, done)


@pytest.mark.parametrize("program", [programs.delegating, programs.delegating_in_a_step])
def test_stopping_a_parent_stops_its_child(server, store, run_id, child, folder, program):
    begin(store, run_id, program, server.address, "pair", child, folder)
    pid = tool_of(folder)
    store.stop(run_id)
    with pytest.raises(Stopped):
        Exec(store.resume(run_id))
    until(lambda: store.status(child).status == "stopped", 20)
    assert store.status(child).reason == f"stopped by its parent, {run_id}"
    assert is_dead(pid)


@pytest.mark.parametrize("program", [programs.parent, programs.parent_in_a_step])
def test_and_one_that_has_parked(server, store, run_id, child, folder, program):
    park(store.run(run_id, program, server.address, "pair", child, folder))
    store.stop(run_id)
    until(lambda: store.status(child).status == store.status(run_id).status == "stopped", 20)


def test_and_its_childs_child(server, store, run_id, child, folder):
    begin(store, run_id, programs.grandparent, server.address, "pair", child, folder)
    pid = tool_of(folder)
    store.stop(run_id)
    until(lambda: store.status(child).status == "stopped", 20)
    assert is_dead(pid)


@pytest.mark.parametrize("program", [programs.impatient, programs.impatient_in_a_step])
def test_a_child_that_loses_a_race_is_stopped_before_its_parent_goes_on(
    server, store, run_id, child, folder, program
):
    assert Exec(store.run(run_id, program, server.address, "pair", child, folder)) is True
    assert store.status(child).status == "stopped"


def test_children_that_have_ended_do_not_count_against_the_servers_limit(tmp_path):
    server = Server(tmp_path, "--dynamic-config-value", "limit.numPendingChildExecutions.error=6")
    worker = Worker(server, "few", "only", patience=30)
    try:
        store = TemporalStore(server.address, task_queue="few")
        assert park(store.run("r", programs.many_children, server.address, "few", "child", 10)).waiting
    finally:
        worker.kill()
        server.kill()


def test_a_child_outlives_its_parents_worker_and_is_stopped_by_the_next(
    server, store, own_store, hire, run_id, child, folder
):
    first = hire("first")
    begin(own_store, run_id, programs.delegating, server.address, "pair", child, folder)
    pid = tool_of(folder)
    first.kill()
    own_store.stop(run_id)
    assert not is_dead(pid)
    hire("second")
    until(lambda: store.status(child).status == "stopped", 30)
    assert is_dead(pid)


def test_a_child_that_no_worker_can_load_holds_its_parent_and_does_not_fail_it(
    server, store, hire, run_id, child, folder
):
    broken = Path(folder, "sitecustomize.py")
    broken.write_text("import tests.temporal.programs as programs; del programs.asking")
    worker = hire("broken", PYTHONPATH=f"{folder}:.")
    with pytest.raises(NotFound, match="cannot load"):
        Exec(store.run(run_id, programs.commissioning, server.address, run_id, child, folder))
    assert store.status(run_id).status == "interrupted"
    worker.kill()
    broken.unlink()
    worker.revive()
    park(store.resume(run_id))
    store.approve(run_id, note="all")
    assert Exec(store.resume(run_id)) == "after all"


@pytest.mark.parametrize("laps", [0, 25])
def test_terminating_a_parent_stops_its_child_though_its_worker_is_gone(
    server, store, own_store, hire, run_id, child, folder, laps, monkeypatch
):
    monkeypatch.setattr("taktio.temporal.messages.CONTINUE_EVENTS", 60)
    first = hire("first")
    own_store.start(run_id, programs.busy_parent, laps, server.address, "pair", child, folder)
    pid = tool_of(folder)
    until(lambda: "lapped" in effects(folder))
    assert store.status(child).status == "running"
    first.kill()
    assert server.cli("workflow", "terminate", "--workflow-id", run_id).returncode == 0
    hire("second")
    until(lambda: store.status(child).status == "stopped")
    assert store.status(child).reason == f"stopped by its parent, {run_id}" and is_dead(pid)
