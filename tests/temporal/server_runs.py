"""Runs on two workers: cancellation, limits and the commands."""

import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from taktio import Exec
from taktio.durable import Budget, BudgetExceeded, Diverged, NotFound, Parked, Stopped, Unrecordable
from tests.conftest import HOSTS
from tests.durable.cases import effects
from tests.durable.nested_cases import changed, deploy
from tests.durable.support import park
from tests.support import is_dead
from tests.temporal import programs
from tests.temporal.cluster import ROOT, begin, environment, tool_of, until


def events_of(server, run_id):
    return json.loads(server.cli("workflow", "show", "-w", run_id, "-o", "json").stdout)["events"]


def test_a_step_is_an_activity_named_by_its_key_and_never_retried(server, store, run_id):
    import taktio

    backend, key = Exec(store.run(run_id, programs.backend_and_key))
    assert backend == taktio.backend_info().name
    kind = "activityTaskScheduledEventAttributes"
    (activity,) = [event[kind] for event in events_of(server, run_id) if kind in event]
    assert (activity["activityId"], activity["retryPolicy"]["maximumAttempts"]) == (key, 1)


def test_any_host_may_wait_for_a_run(store, run_id):
    assert [host(store.run(run_id, programs.wide, 3)) for host in HOSTS.values()] == [3] * len(HOSTS)
    with pytest.raises(Diverged, match="other arguments"):
        Exec(store.run(run_id, programs.wide, 4))


def test_heartbeats_keep_a_long_step_alive(server, store, run_id):
    assert Exec(store.run(run_id, programs.slow, 4.5)) == "slept"
    assert [step.attempt for step in store.history(run_id)] == [1]


def test_a_program_that_watches_the_clock_sees_it_move(store, run_id):
    assert Exec(store.run(run_id, programs.watching_the_clock)) == "on time"


def test_the_loser_of_a_race_has_its_tool_killed(store, run_id, folder):
    park(store.run(run_id, programs.racing, folder))
    assert is_dead(tool_of(folder))
    assert [step.outcome for step in store.history(run_id)] == ["cancelled", "ok", "pending"]


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_stopping_a_run_kills_its_tool(server, store, run_id, folder, how):
    begin(store, run_id, programs.long_tool, folder)
    pid = tool_of(folder)
    if how == "stop":
        assert store.stop(run_id, by="ops", note="enough")
    else:
        server.cli("workflow", "cancel", "-w", run_id)
    with pytest.raises(Stopped, match="by ops: enough" if how == "stop" else "cancellation"):
        Exec(store.resume(run_id))
    assert is_dead(pid)
    assert not store.stop(run_id)


def test_a_time_budget_ends_a_run_and_its_tool(store, run_id, folder):
    with pytest.raises(BudgetExceeded, match="seconds=2"):
        Exec(store.run(run_id, programs.long_tool, folder, budget=Budget(seconds=2)))
    assert is_dead(tool_of(folder))
    assert store.status(run_id).status == "over_budget"


def test_a_run_may_halt_as_it_cancels_a_step(store, run_id, folder):
    with pytest.raises(BudgetExceeded, match="steps=2"):
        Exec(store.run(run_id, programs.changing_tack, folder, budget=Budget(steps=2)))
    assert is_dead(tool_of(folder))


def test_a_parked_run_takes_a_new_budget(store, run_id, folder):
    park(store.run(run_id, programs.asking, folder, budget=Budget(steps=1)))
    park(store.resume(run_id, budget=Budget(steps=2)))
    store.approve(run_id, note="all")
    assert Exec(store.resume(run_id)) == "after all"


def test_a_deadlock_is_an_error(store, run_id):
    with pytest.raises(RuntimeError, match="deadlocked"):
        Exec(store.run(run_id, programs.deadlocked))


def test_asyncio_in_a_program_gets_the_advice_that_a_store_gives(store, run_id):
    with pytest.raises(RuntimeError, match=r"move them into a durable\.step"):
        Exec(store.run(run_id, programs.with_asyncio))


def test_a_program_that_exits_ends_no_worker(store, pair, run_id):
    with pytest.raises(RuntimeError, match="SystemExit"):
        Exec(store.run(run_id, programs.exiting))
    assert [worker.process.poll() for worker in pair] == [None, None]


def test_four_megabytes_from_a_tool_fail_once_and_clearly(store, run_id, folder):
    refusal = Exec(store.run(run_id, programs.one_big, folder, 4 << 20))
    assert "ran, but its result is lost" in refusal and "Temporal's limit of 2,000,000" in refusal
    assert effects(folder) == ["big"]


def test_the_largest_value_allowed_goes_through(store, run_id, folder):
    assert Exec(store.run(run_id, programs.one_big, folder, 1_999_990)) == 1_999_990


def test_a_larger_one_inside_a_step_fails_that_step(store, run_id, folder):
    with pytest.raises(Unrecordable, match="big ran, but its result is lost"):
        Exec(store.run(run_id, programs.big_inside, folder))
    assert effects(folder) == ["big"]


def test_a_result_past_the_limit_fails_the_run(store, run_id):
    with pytest.raises(Unrecordable, match="cannot return its result"):
        Exec(store.run(run_id, programs.returning, 4 << 20))


def test_a_run_ends_itself_before_its_history_is_full(own_store, hire, run_id, folder, monkeypatch):
    monkeypatch.setattr("taktio.temporal.remote.TASK_AT_MOST", timedelta(seconds=60))
    hire("only", patience=30)
    with pytest.raises(Unrecordable, match="bytes that a history on Temporal can hold"):
        Exec(own_store.run(run_id, programs.many_big, folder, "noise"))
    assert own_store.status(run_id).status == "failed"
    assert 20 < len(effects(folder)) < 26


def test_results_that_compress_well_cannot_fill_a_workers_memory(own_store, hire, run_id, folder):
    limits = "m.VALUE_BYTES_MAX = 7 << 20; m.HISTORY_BYTES_MAX = 8 << 20"
    Path(folder, "sitecustomize.py").write_text(f"import taktio.temporal.messages as m; {limits}")
    hire("only", PYTHONPATH=folder, patience=10)
    with pytest.raises(Unrecordable, match="bytes that a history on Temporal can hold"):
        Exec(own_store.run(run_id, programs.many_big, folder, "zeros"))
    assert len(effects(folder)) == 8


def test_results_that_overfill_a_history_all_at_once_end_the_run_clearly(store, run_id, folder):
    with pytest.raises((Unrecordable, Stopped), match="split the work into child runs"):
        Exec(store.run(run_id, programs.many_big_at_once, folder))
    assert len(effects(folder)) <= 40


def test_a_run_ends_itself_before_it_can_take_no_more_signals(own_store, hire, run_id, folder):
    Path(folder, "sitecustomize.py").write_text("import taktio.temporal.messages as m; m.SIGNALS_MAX = 20")
    hire("only", PYTHONPATH=folder)
    with pytest.raises(Unrecordable, match="20 signals"):
        Exec(own_store.run(run_id, programs.chatty, folder, 5000, budget=Budget(cost=None)))
    assert own_store.status(run_id).status == "failed"
    assert 20 <= len(effects(folder)) < 5000


def test_too_many_steps_at_once_are_refused_before_any_starts(store, run_id):
    with pytest.raises(Unrecordable, match="10,000 steps open at once"):
        Exec(store.run(run_id, programs.wide, 10_001))
    assert store.status(run_id).steps == 0


def test_an_agent_of_closures_runs_and_its_transcript_is_not_sent_again(server, store, run_id):
    assert Exec(store.run(run_id, programs.talking, 20)) == 21
    described = json.loads(server.cli("workflow", "describe", "-w", run_id, "-o", "json").stdout)
    assert int(described["workflowExecutionInfo"]["historySizeBytes"]) < 200_000  # Prompts would be 420,000.


def test_an_agent_keeps_its_mcp_server_between_steps(store, run_id):
    assert Exec(store.run(run_id, programs.adding, str(ROOT / "tests/agents/mcp_server.py"))) == "5"


def test_what_is_not_there_is_named(server, store):
    from taktio.durable import StoreError
    from taktio.temporal import TemporalStore

    with pytest.raises(NotFound, match="no run 'absent'"):
        store.approve("absent")
    with pytest.raises(StoreError, match="no namespace 'absent'"):
        TemporalStore(server.address, namespace="absent").status("run")


@pytest.fixture
def taktio(server, store, tmp_path):
    def taktio(*words, code=0, cwd=ROOT, **variables):
        env = environment(tmp_path, TEMPORAL_TASK_QUEUE="pair", **variables)
        argv = [sys.executable, "-m", "taktio", *words]
        done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=90)
        assert done.returncode == code, done.stderr
        return done.stdout

    return taktio


def test_the_commands_list_show_approve_and_stop(server, store, taktio, run_id, folder):
    there = f"--temporal={server.address}"
    for id in (run_id, f"{run_id}-2"):
        with pytest.raises(Parked):
            Exec(store.run(id, programs.asking, folder))
    until(lambda: run_id in [run.id for run in store.runs(status="parked")])
    assert "Ship it?" in taktio("runs", "--status=parked", TAKTIO_TEMPORAL=server.address)
    shown = taktio("show", run_id, there)
    assert "before" in shown and f"taktio approve {run_id} ship {there}" in shown
    assert "resume" not in taktio("approve", run_id, "--note=tea", there)
    assert Exec(store.resume(run_id)) == "after tea"
    taktio("stop", f"{run_id}-2", there)
    until(lambda: store.status(f"{run_id}-2").status == "stopped")


def test_the_command_checks_an_open_run(server, store, taktio, run_id, folder):
    with pytest.raises(Parked):
        Exec(store.run(run_id, changed, folder, "arguments"))
    words = "check", run_id, f"--temporal={server.address}"
    assert "1 of 1 can go on" in taktio(*words)
    deploy(folder)
    assert f"{run_id}: Diverged" in taktio(*words, code=1)
    assert store.status(run_id).status == "parked" and effects(folder) == ["first"]


def test_the_command_starts_a_workflow(server, store, taktio, tmp_path):
    (server.folder / "scenario.json").write_text('[{"content": "All done"}]')
    step = {"name": "work", "persona": "coder", "rules": [{"condition": "done", "next": "COMPLETE"}]}
    (tmp_path / "w.yaml").write_text(json.dumps({"name": "w", "steps": [step]}))
    words = "-w", "w.yaml", "-t", "A task", "--provider=mock", "--json", f"--temporal={server.address}"
    result = json.loads(taktio(*words, cwd=tmp_path))
    assert (result["status"], result["reply"]) == ("completed", "All done")
    assert store.status(result["run_id"]).status == "done"
    assert not (tmp_path / ".taktio/runs.db").exists()


def test_the_queue_is_run_and_listed(server, store, taktio, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    entry = {"content": "Done", "file_writes": [{"path": "new.txt", "content": "new"}]}
    (server.folder / "scenario.json").write_text(json.dumps([entry]))
    step = {"name": "work", "edit": True, "rules": [{"condition": "done", "next": "COMPLETE"}]}
    (project / "w.yaml").write_text(json.dumps({"name": "w", "steps": [step]}))
    script = "git init -q && git add . && git -c user.name=t -c user.email=t@localhost commit -qm Begin"
    subprocess.run(script, shell=True, cwd=project, env=environment(tmp_path), check=True)
    there = {"cwd": project, "TAKTIO_TEMPORAL": server.address}
    taktio("add", "-w", "w.yaml", "--provider=mock", "A task", **there)
    (run,) = json.loads(taktio("run", "--json", **there))["runs"]
    assert run["commit"] and store.status(run["run_id"]).status == "done"
    assert "completed" in taktio("list", **there)
