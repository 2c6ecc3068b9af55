"""Workers that die, stop or change, and a server that restarts."""

import json
import signal
import subprocess
import sys
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest

from taktio import Exec, workflows
from taktio.durable import Diverged, NotFound, StoreError
from taktio.temporal import TemporalStore
from tests.durable.cases import effects
from tests.durable.support import park
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker, abandon_once, begin, environment, until


def test_an_approval_sent_while_no_worker_is_up_is_kept(own_store, hire, run_id, folder):
    store, first = own_store, hire("first")
    park(store.run(run_id, programs.asking, folder))
    first.kill()
    store.approve(run_id, note="hours")
    assert store.status(run_id).status == "ready"
    with pytest.raises(NotFound, match="no open approval"):
        store.deny(run_id)
    hire("second")
    assert Exec(store.resume(run_id)) == "after hours"
    assert effects(folder) == ["before", "after hours"]


def test_an_unknown_outcome_that_the_program_gives_up_on_parks_the_run(store, run_id, folder):
    (wait,) = park(store.run(run_id, programs.undecided, folder)).waiting
    assert effects(folder) == [wait.key, "looked", "bystander"]
    store.resolve(run_id, retry=True)
    assert Exec(store.resume(run_id)) == "charged"
    assert effects(folder) == [wait.key, "looked", "bystander", wait.key]
    assert [step.label for step in store.history(run_id) if step.kind == "step"] == ["charge_and_die", "note"]


def test_a_server_that_is_killed_in_mid_effect_loses_and_doubles_nothing(tmp_path, folder):
    server, workers = Server(tmp_path), []
    try:
        workers += [Worker(server, "queue", host, patience=15) for host in ("left", "right")]
        store = TemporalStore(server.address, task_queue="queue")
        begin(store, "run", programs.through_gates, folder, "one", "two")
        until(lambda: effects(folder) == ["one"])
        server.kill()
        for gate in ("one", "two"):
            Path(folder, f"{gate}.go").touch()
        server.start()
        assert Exec(store.resume("run")) == ["one", "two"]
        assert effects(folder) == ["one", "two"]
    finally:
        for process in (*workers, server):
            process.kill()


def test_a_server_with_a_lower_limit_than_usual_is_reported(tmp_path):
    server = Server(tmp_path, "--dynamic-config-value", "limit.numPendingActivities.error=5")
    worker, store = Worker(server, "queue", "only"), TemporalStore(server.address, task_queue="queue")
    try:
        with pytest.raises(StoreError, match=r"refuses the next steps.*pending activities"):
            Exec(store.run("run", programs.wide, 10))
        assert store.status("run").status == "interrupted"
        store.stop("run")
        until(lambda: store.status("run").status == "stopped")
    finally:
        worker.kill()
        server.kill()


def test_the_sdks_warnings_in_an_outage_stay_off_standard_output(tmp_path):
    server, warnings = Server(tmp_path), tmp_path / "warnings"
    argv = [sys.executable, "-m", "taktio", "worker", "--temporal", server.address]
    with warnings.open("w") as errors:
        worker = subprocess.Popen(argv, env=environment(tmp_path), stdout=subprocess.PIPE, stderr=errors)
    try:
        assert b"Serving" in worker.stdout.readline()
        server.kill()
        until(lambda: "gRPC" in warnings.read_text())
    finally:
        worker.kill()
        server.kill()
    assert worker.communicate()[0] == b""


def test_a_worker_that_stalls_past_its_heartbeat_still_reports_the_step(
    server, own_store, hire, run_id, folder
):
    worker = hire("only", patience=3)
    begin(own_store, run_id, programs.through_gates, folder, "one")
    until(lambda: effects(folder))
    worker.process.send_signal(signal.SIGSTOP)
    until(lambda: "ActivityTaskTimedOut" in server.cli("workflow", "show", "-w", run_id).stdout)
    Path(folder, "one.go").touch()
    worker.process.send_signal(signal.SIGCONT)
    assert Exec(own_store.resume(run_id)) == ["one"]
    assert effects(folder) == ["one"]


def test_a_worker_told_to_stop_finishes_its_step(own_store, hire, run_id, folder):
    worker = hire("only", patience=20)
    begin(own_store, run_id, programs.through_gates, folder, "one")
    until(lambda: effects(folder))
    worker.process.terminate()
    time.sleep(0.3)  # The longer it has had the signal, the more this shows.
    Path(folder, "one.go").touch()
    assert worker.process.wait(60) == 0
    hire("next")
    assert (Exec(own_store.resume(run_id)), effects(folder)) == (["one"], ["one"])


def test_a_run_with_files_waits_for_its_machine_and_one_without_moves(own_store, hire, run_id, folder):
    store, first = own_store, hire("first")
    park(store.run(run_id, programs.staying, folder))
    park(store.run(f"{run_id}-free", programs.moving, folder))
    first.kill()
    hire("second")
    store.approve(run_id)
    store.approve(f"{run_id}-free")
    assert Exec(store.resume(f"{run_id}-free")) == ("first", "second")
    until(lambda: store.status(run_id).status == "interrupted")
    assert "its files are on first" in store.status(run_id).reason
    first.revive()  # The second goes on stepping the program, so the first must follow it.
    assert Exec(store.resume(run_id)) == ("first", [("first", 0), ("first", 1), ("first", 2)])


def test_a_worktree_outlives_its_worker_and_no_other_touches_it(own_store, hire, run_id, tmp_path):
    def git(*words):
        identity = "-c", "user.name=t", "-c", "user.email=t@localhost"
        return subprocess.check_output(["git", *identity, *words], cwd=project, text=True)

    def step(name, following):
        rules = [{"condition": "done", "next": following}]
        return {"name": name, "persona": name, "edit": True, "rules": rules}

    def entry(name, **more):
        return {"persona": name, "content": "done", "file_writes": [{"path": name, "content": name}], **more}

    project, scenario, calls = tmp_path / "project", tmp_path / "scenario.json", tmp_path / "calls"
    project.mkdir()
    (project / "w.yaml").write_text(
        json.dumps({"name": "w", "steps": [step("a", "b"), step("b", "COMPLETE")]})
    )
    scenario.write_text(json.dumps([entry("a"), entry("b", delay_ms=2000)]))
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Begin")

    def work():
        options = {"provider": "mock", "project_dir": project, "branch": "work", "run_id": run_id}
        return workflows.run(project / "w.yaml", task="Write", store=own_store, **options)

    owner = hire("owner", TAKT_MOCK_SCENARIO=str(scenario), TAKT_MOCK_CALL_LOG=str(calls))
    abandon_once(lambda: calls.exists() and '"personaName":"b"' in calls.read_text(), work())
    owner.kill()
    hire("other", TAKT_MOCK_SCENARIO=str(scenario), TAKT_MOCK_CALL_LOG=str(tmp_path / "other"))
    until(lambda: "its files are on owner" in own_store.status(run_id).reason)
    owner.revive()
    assert Exec(work()).status == "completed"
    assert git("ls-tree", "--name-only", "work").split() == ["a", "b", "w.yaml"]
    assert not (tmp_path / "other").exists()


JOB = """
from taktio.durable import Approval, step

async def job():
    await step({}, -1)
    await Approval("Go on?")
    return "finished"
"""


def test_missing_or_edited_code_holds_a_run_until_it_is_put_back(
    own_store, hire, run_id, tmp_path, monkeypatch
):
    store, source = own_store, tmp_path / "job_module.py"
    source.write_text(JOB.format("abs"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    job = import_module("job_module").job
    source.unlink()
    worker = hire("only", PYTHONDONTWRITEBYTECODE="1")
    with pytest.raises(NotFound, match="cannot load job_module:job"):
        Exec(store.run(run_id, job))
    source.write_text(JOB.format("abs"))
    park(store.run(run_id, job))
    worker.kill()
    source.write_text(JOB.format("float"))
    worker.revive()
    store.approve(run_id)
    with pytest.raises(Diverged, match="restore the code"):
        Exec(store.run(run_id, job))
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="a worker that has its code"):
        patch.setattr(
            "taktio.temporal.remote.CALL_AT_MOST", timedelta(seconds=3)
        )  # The query gets no answer.
        store.history(run_id)
    worker.kill()
    source.write_text(JOB.format("abs"))
    worker.revive()
    until(lambda: store.status(run_id).status == "done")
    assert Exec(store.run(run_id, job)) == "finished"
