"""The sandbox as workflows and loops use it. Every secret is a dummy."""

import json
import socket
import sys
from pathlib import Path

import pytest

from taktio import loops
from taktio._guard import sandbox_support
from taktio.agents import Mock, ToolCall
from taktio.workflows import WorkflowError
from tests.loops.test_rounds import play
from tests.workflows.conftest import bench  # noqa: F401

SECRET = "dummy-secret-4471"

pytestmark = pytest.mark.skipif(not sandbox_support().program, reason=sandbox_support().detail)


@pytest.fixture
def project(bench):  # noqa: F811
    """`project.command` tries to read secrets, write outside and connect, and notes what it could do."""
    bench.write("../home/.ssh/id", SECRET), bench.write("../beside/file", "")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import _socket as s; s.socket().connect({server.getsockname()})"
        attempts = {
            "key": "cat ~/.ssh/id",
            "store": f"cat {bench.root}/.taktio/*.db",
            "write": f"touch {bench.outside}/beside/new",
            "network": f'{sys.executable} -ISc "{connect}"',
        }
        bench.write(
            "try.sh", "\n".join(f"! {code} >/dev/null || echo {name}" for name, code in attempts.items())
        )
        bench.write("../notes/could", "")
        bench.command = f"sh try.sh > {bench.outside}/notes/could; touch made"
        bench.could = lambda: (bench.outside / "notes/could").read_text().split()
        bench.usual = {"read": [str(bench.outside), sys.prefix], "write": [f"{bench.outside}/notes"]}
        yield bench


def settings(project, case):
    wider = {"network": True, "write": [*project.usual["write"], f"{project.outside}/beside"]}
    return {"usual": project.usual, "wider": project.usual | wider, "off": False}[case]


CASES = [
    ("usual", ""),
    pytest.param("wider", "write network", marks=pytest.mark.slow),
    pytest.param("off", "key store write network", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("case", "could"), CASES)
def test_a_workflow_s_gate_is_confined(project, case, could):
    config = {"workflow_command_gates": {"custom_scripts": True}, "sandbox": settings(project, case)}
    project.write(".takt/config.yaml", config)
    gates = [{"type": "command", "command": project.command}]
    project.workflow(project.step("a", "ok>COMPLETE", quality_gates=gates))
    assert project.run().status == "completed" and Path("made").exists()
    assert project.could() == could.split()


@pytest.mark.parametrize(("case", "could"), CASES)
def test_a_loop_s_gate_is_confined_in_its_worktree(project, case, could):
    project.commit()
    loop = loops.define(
        "job",
        objective="Do it.",
        intake=lambda: [{"id": 1}],
        action={"command": "echo changed > file"},
        gates=[{"command": f"{project.command}; git diff HEAD^ | grep -q changed"}],
        workspace={"isolation": "worktree"},
        allow={"sandbox": settings(project, case)},
    )
    assert play(loop).done == 1 and project.could() == could.split()


def shell(command):
    return ToolCall("1", "shell", json.dumps({"command": command}))


def test_a_step_that_edits_has_a_confined_shell_and_one_that_may_not_has_none(project):
    project.write(".takt/config.yaml", {"sandbox": project.usual})
    project.workflow(project.step("a", "ok>b", edit=True), project.step("b", "ok>COMPLETE", edit=False))
    assert (
        project.run(provider=Mock([shell(project.command), "ok", shell("rm made"), "ok"])).status
        == "completed"
    )
    assert Path("made").exists() and project.could() == []


def test_a_gate_that_was_refused_says_which_settings_allow_more(project):
    project.write(".takt/config.yaml", {"workflow_command_gates": {"custom_scripts": True}})
    project.commit()
    gates = [{"type": "command", "command": "test -e again || { touch again .git/new; }"}]
    project.workflow(project.step("a", "ok>COMPLETE", quality_gates=gates))
    assert project.run().status == "completed" and "`write` and `network`" in project.prompts("a")[1]


@pytest.mark.parametrize("wrong", [{"netwrok": True}, {"hide": ["*.pem"]}, {"enabled": False, "hide": ["a"]}])
def test_a_setting_that_cannot_be_obeyed_is_refused_with_its_line(project, wrong):
    project.write(".takt/config.yaml", {"sandbox": wrong})
    project.workflow(project.step("a", "ok>COMPLETE"))
    with pytest.raises(WorkflowError, match=r"config\.yaml:1"):
        project.run()


def test_git_is_not_run_in_a_repository_that_a_command_made(project):
    ran = project.outside / "ran"
    command = (
        "git init -q sub; cd sub; echo a > f; git add f; git -c user.name=t -c user.email=t@t commit -qm a"
    )
    command += f"; git config core.fsmonitor 'touch {ran}'"
    project.workflow(project.step("a", "ok>b", edit=True), project.step("b", "ok>COMPLETE", edit=False))
    project.commit()
    result = project.run(provider=Mock([shell(command), "ok", "ok"]), branch="work")
    assert "nested repository" in result.error and not ran.exists()


def with_goal(project, command):
    return loops.define(
        "job",
        objective="Do it.",
        intake=list,
        agents={"maker": {"provider": Mock(["Done."])}},
        action={"agent": "maker"},
        gates=[{"command": "sh try.sh"}],
        exit={"when": {"command": command}},
        allow={"sandbox": project.usual},
    )


def test_the_goal_of_a_loop_with_an_agent_is_confined(project, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    play(loop := with_goal(project, f'{project.command}; test -z "$DEPLOY_TOKEN"'))
    assert project.could() == [] and "exit condition holds" in loops.status(loop).held


def test_what_a_goal_runs_cannot_rewrite_a_gate(project):
    before = Path("try.sh").read_text()
    play(loop := with_goal(project, "echo 'exit 0' > try.sh"))
    assert Path("try.sh").read_text() == before and loops.status(loop).held is None
