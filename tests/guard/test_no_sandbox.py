"""Workflows and loops on a machine that has no sandbox."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, loops
from taktio._guard import sandbox_support
from taktio.agents import Mock
from taktio.cli import main
from taktio.durable import Parked, Store
from taktio.workflows import WorkflowError
from tests.guard.test_sandbox import AS_IN_DOCKER
from tests.loops import fixture as stored_loop
from tests.loops.test_rounds import play
from tests.workflows import fixture_killed
from tests.workflows.archives import STORE, project_at
from tests.workflows.conftest import bench  # noqa: F401

GATES = [{"type": "command", "command": "touch ran"}]
REFUSAL = r"'touch ran' would run code that you did not write, .* no sandbox: .*`sandbox: false`"

needs_sandbox = pytest.mark.skipif(not sandbox_support().program, reason=sandbox_support().detail)


@pytest.fixture
def project(bench, machine):  # noqa: F811
    """Its provider is a program that leaves `../paid` behind."""

    def configure(**more):
        agent = {"argv": ["sh", "-c", f"touch {bench.outside}/paid; echo ok"]}
        config = {"provider": "command", "provider_options": {"command": agent}}
        bench.write(".takt/config.yaml", config | {"workflow_command_gates": {"custom_scripts": True}} | more)

    bench.configure, bench.lose_sandbox = configure, lambda: machine("launcher", "bubblewrap")
    configure()
    bench.workflow(bench.step("a", "ok>COMPLETE", quality_gates=GATES))
    return bench


@pytest.fixture
def bare(project):
    project.lose_sandbox()
    return project


def nothing_ran():
    return not (Path("ran").exists() or Path("../paid").exists())


@pytest.mark.parametrize("way_out", ["file", "variable"])
def test_a_workflow_is_refused_until_the_sandbox_is_switched_off(bare, way_out):
    for provider in None, (model := Mock(["ok"])):
        with pytest.raises(WorkflowError, match=rf"w\.yaml:1: the gate {REFUSAL}"):
            bare.run(provider=provider, run_id="r")
    assert nothing_ran() and not model.asks and not Path(STORE).exists()
    bare.configure(sandbox=False) if way_out == "file" else bare.monkeypatch.setenv("TAKT_SANDBOX", "false")
    assert bare.run(provider=model, run_id="r").status == "completed" and Path("ran").exists()


def test_a_gate_counts_wherever_it_is_written(bare):
    callee = bare.step("a", "ok>COMPLETE", edit=False, quality_gates=GATES)
    bare.workflow(callee, name="child", subworkflow={"callable": True})
    bare.workflow(bare.step("a", "ok>b"), bare.step("b", "COMPLETE>COMPLETE", call="child"))
    with pytest.raises(WorkflowError, match=REFUSAL):
        bare.run(provider=None)
    bare.configure(workflow_overrides={"quality_gates": GATES})
    with pytest.raises(WorkflowError, match=REFUSAL):
        bare.run("mini", provider=None)


def test_a_workflow_inside_a_program_is_refused(bare):
    model = Mock(["ok"])
    with Store("runs.db") as store, pytest.raises(WorkflowError, match=REFUSAL):
        Exec(store.run("r", lambda: bare.program(provider=model)))
    assert not model.asks


def test_the_doctor_of_workflows_says_so(bare, capsys):
    assert main(["workflow", "doctor"]) != 0 and "`sandbox: false`" in capsys.readouterr().out


def test_a_workflow_runs_if_no_gate_would_meet_a_model_s_code(bare):
    assert bare.run(provider="mock").status == "completed" and Path("ran").exists()
    for fields in {"edit": False, "quality_gates": GATES}, {"quality_gates": ["Keep it short."]}:
        bare.workflow(bare.step("a", "ok>COMPLETE", **fields))
        assert bare.run(provider=Mock(["ok"])).status == "completed"


def test_paths_that_cannot_be_hidden_are_refused(bare):
    bare.configure(sandbox={"hide": [".env"]})
    with pytest.raises(WorkflowError, match=r"would be able to read \.env"):
        bare.run(provider="mock")


@needs_sandbox
def test_a_run_that_lost_its_sandbox_is_held_until_that_is_switched_off(project, capsys):
    asking = project.step("a", rules=[{"condition": "ask", "requires_user_input": True}], provider="mock")
    asking["rules"].append({"condition": "ok", "next": "b"})
    project.workflow(asking, project.step("b", "ok>COMPLETE", quality_gates=GATES))
    project.script(("a", "Which?"), 1, ("a", "Done"), 2)
    with pytest.raises(Parked):
        project.run(provider=None, run_id="r")
    with Store(STORE) as store:
        store.approve("r")
    project.lose_sandbox()
    assert main(["resume", "r"]) != 0 and nothing_ran()
    assert re.search(REFUSAL, said := capsys.readouterr().err) and "diverged" not in said
    project.configure(sandbox=False)
    assert main(["resume", "r"]) == 0 and Path("ran").exists()


def job(**fields):
    usual = {"intake": lambda: [{"id": 1}], "gates": [{"command": "touch ran"}]}
    maker = {"agents": {"maker": {}}, "action": {"agent": "maker"}} if "action" not in fields else {}
    return loops.define("job", objective="Do it.", **usual | maker | fields)


PASSES = [{"python": lambda attempt: True}]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"agents": {"maker": {"provider": Mock([])}}},
        {"action": {"workflow": "mini"}},
        {
            "action": {"workflow": "w"},
            "gates": PASSES,
            "allow": {"sandbox": False},
        },
        {"gates": PASSES, "exit": {"when": {"command": "touch ran"}}},
        {"gates": PASSES, "triggers": [{"until": {"command": "touch ran"}}]},
        {"action": {"command": "true"}, "intake": "pull_requests", "workspace": {"isolation": "worktree"}},
    ],
)
def test_a_loop_is_refused(bare, fields):
    bare.write("../bin/gh", "#!/bin/sh\necho []").chmod(0o755)
    bare.monkeypatch.setenv("PATH", f"{bare.outside}/bin", prepend=":")
    bare.commit()
    with pytest.raises(loops.LoopError, match=REFUSAL):
        play(job(**fields))
    assert nothing_ran()


@pytest.mark.parametrize(
    "fields",
    [{"allow": {"sandbox": False}}, {"action": {"command": "true"}}, {"agents": {"maker": "mock"}}],
)
def test_a_loop_runs_without_a_model_or_with_the_sandbox_off(bare, fields):
    assert play(job(**fields)).done == 1 and Path("ran").exists()


@needs_sandbox
def test_an_attempt_that_lost_its_sandbox_is_held(project, capsys):
    loop = {
        "name": "job",
        "objective": "Do it.",
        "agents": {"maker": {}},
        "gates": [{"command": "touch ran"}],
    }
    loop["action"] = {"agent": "maker", "approval": "Begin?"}
    project.write("job.yaml", loop)
    Exec(loops.run("job.yaml"))
    with Store(STORE) as store:
        (run,) = store.runs(status="parked")
        store.approve(run.id)
    project.lose_sandbox()
    assert main(["resume", run.id]) != 0 and nothing_ran()
    assert "`sandbox: false`" in capsys.readouterr().err
    project.write("job.yaml", loop | {"allow": {"sandbox": False}})
    assert Exec(loops.run("job.yaml")).done == 1 and Path("ran").exists()


@pytest.mark.slow
def test_the_release_s_runs_go_on(machine, tmp_path, monkeypatch):
    machine("launcher", "bubblewrap")
    with project_at(f"{tmp_path}/workflows", fixture_killed.ARCHIVE), monkeypatch.context() as patch:
        patch.setattr("taktio.workflows.plan.has_writer", lambda *_, **__: True)  # It was made on the mock.
        (run,) = Path(".taktio/runs").glob("*-gate-*")
        assert main(["resume", run.name]) == 0 and Path("gate.txt").read_text() == "ran\nran\n"
    with project_at(f"{tmp_path}/loops", stored_loop.ARCHIVE):
        with Store(STORE) as store:
            store.approve("job.c-3.1"), store.approve("job.d-4.1")
        assert Exec(loops.run("job.yaml")).done == 3


@needs_sandbox
@pytest.mark.slow
def test_the_command_refuses_where_namespaces_are_forbidden(project):
    argv = ["unshare", "--map-root-user", sys.executable, "-c", AS_IN_DOCKER, sys.executable, "-m", "taktio"]
    done = subprocess.run([*argv, "-w", "w", "-t", "Do it."], capture_output=True, text=True)
    assert done.returncode == 1 and nothing_ran()
    assert "seccomp=unconfined" in done.stderr and "`sandbox: false`" in done.stderr
    project.configure(sandbox=False)
    subprocess.run([*argv, "-w", "w", "-t", "Do it."], check=True)
    assert Path("ran").exists()
