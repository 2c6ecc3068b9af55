"""The workflow commands, as a user types them, on real repositories."""

import io
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from taktio.cli import main
from tests.workflows.conftest import bench  # noqa: F401

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent.parent
MOCK = ("--provider", "mock")
ERROR = {"status": "error", "error": "boom"}
ASKS = [{"condition": "ask", "requires_user_input": True}, {"condition": "ok", "next": "COMPLETE"}]
NASTY = "-x $(touch pwned) `touch pwned` \"'; touch pwned #\n\n::error::x {task} \x1b]0;title\x07"
GH = """\
#!/bin/sh
printf '%s\\n' "$@" >> "$0.arguments"
case "$1 $2" in
"issue view") [ "$3" = 7 ] && echo '{"title": "Add f", "body": "Please", "comments": [{"body": "Soon"}]}' ;;
"pr list") echo '[]' ;;
"pr create") cat > "$0.body"; [ ! -e "$0.down" ] && echo http://127.0.0.1/pull/1 ;;
esac
"""


def writes(path, content="x\n"):
    return {"file_writes": [{"path": path, "content": content}]}


@pytest.fixture
def user(bench, capsys):  # noqa: F811
    """A repository with a workflow `w`, a bare remote and a stand-in gh. `user.type` runs a command."""

    def type(*argv, stdin=""):
        bench.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code = main(argv)
        bench.out, bench.err = capsys.readouterr()
        return code

    bench.type = type
    bench.gh = bench.outside / "bin" / "gh"
    bench.gh.parent.mkdir()
    bench.gh.write_text(GH)
    bench.gh.chmod(0o755)
    bench.monkeypatch.setenv("PATH", f"{bench.gh.parent}{os.pathsep}{os.environ['PATH']}")
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    bench.commit()
    bench.git("init", "-q", "--bare", "../remote.git")
    bench.git("remote", "add", "origin", str(bench.outside / "remote.git"))
    return bench


def statuses(user):
    assert user.type("list", "--json") == 0
    return [task["status"] for task in json.loads(user.out)["tasks"]]


@pytest.mark.parametrize("name", ["workflow-call", "no-match"])
def test_json_and_exit_code_are_those_of_the_cases(user, name):
    shutil.copytree(ROOT / "tests/workflows/cases" / name, user.root, dirs_exist_ok=True)
    user.monkeypatch.setenv("TAKT_MOCK_SCENARIO", "scenario.json")
    expected = json.loads(Path("expected.json").read_text())
    code = user.type("--pipeline", "--skip-git", *MOCK, "-w", "./workflow.yaml", "-t", "demo task", "--json")
    found = json.loads(user.out) | {"exit_code": code}
    assert all(found[key] == expected[key] for key in ("exit_code", "status", "steps", "agent_calls"))
    assert user.type("show", found["run_id"]) == 0


def test_piped_output_is_plain_lines_and_model_text_stays_text(user):
    user.workflow(user.step("a", "ok>COMPLETE"))
    user.script(("a", NASTY))
    assert user.type(*MOCK, "-w", "w", "-t", "x") == 0
    assert "[1/10] a\n  a: ok (" in user.out and "Completed: 1 step" in user.out and "persona" in user.err
    assert "\x1b" not in user.out and "\\x1b]0;title" in user.out
    assert user.type(*MOCK, "-w", "w", "-q", "a task in words") == 0 and user.out.count("\n") == 1


@pytest.mark.parametrize(
    ("argv", "code", "message"),
    [
        (["-w", "broken.yaml", "-t", "x"], 1, "broken.yaml:3: "),
        (["-w", "defualt", "-t", "x"], 1, "Did you mean 'default'?"),
        (["-w", "brokn.yml", "-t", "x"], 1, "Did you mean 'broken.yaml'?"),
        (["broken.yaml"], 1, "write `taktio -w broken.yaml -t"),
        (["--wrkflow", "w", "-t", "x"], 1, "did you mean --workflow?"),
        (["-w", "mini", "-t", "x", "--provider", "opnai"], 1, "taktio: settings: there is no provider"),
        (["--pipeline", "-w", "w"], 1, "needs a task"),
        (["--pipeline", "-t", "x"], 1, "needs a workflow"),
        (["-w", "w", "-t", "fix", "it"], 1, "given twice"),
        (["-w", "w", "-t", "caf\udce9"], 1, "not valid UTF-8"),
        (["-w", "w"], 1, "no task"),
        (["--pipeline", "-w", "w", "-i", "8"], 2, "cannot read issue #8"),
        (["--pipeline", "-w", "w", "-t", "x", "-b", "a..b"], 4, "cannot be the name of a branch"),
    ],
)
def test_refusals_come_before_any_agent(user, argv, code, message):
    user.write("broken.yaml", "name: b\nsteps:\n  - {name: a, rules: [{condition: ok, next: nowhere}]}\n")
    assert user.type(*MOCK, *argv) == code and message in user.err
    assert not (user.outside / "prompts.jsonl").exists()


def test_a_failed_direct_run_exits_1_and_resume_goes_on_from_its_step(user):
    user.workflow(user.step("a", "ok>b"), user.step("b", "ok>COMPLETE"))
    user.script(("b", "", ERROR))
    assert user.type(*MOCK, "-w", "w", "-t", "x", "--json") == 1
    run_id = json.loads(user.out)["run_id"]
    assert user.type("resume", run_id) == 1 and "boom" in user.err
    user.script()
    for _ in range(2):
        assert user.type("resume", run_id, "--json") == 0
        assert json.loads(user.out)["run_id"] == f"{run_id}.3"
    assert (len(user.prompts("a")), len(user.prompts("b"))) == (1, 3)


def test_a_pipeline_takes_an_issue_to_a_pull_request(user):
    user.script(("a", "Added it.", writes("f")))
    assert user.type("--pipeline", *MOCK, "-w", "w", "-i", "7", "-b", "fix/7", "--auto-pr", "--draft") == 0
    assert "Pull request: http://127.0.0.1/pull/1" in user.out
    assert "Add f (#7)\n\nPlease\n\nComment:\nSoon" in user.prompts()[0]
    assert user.git("-C", "../remote.git", "show", "--name-only", "--format=%s", "fix/7") == "Add f (#7)\n\nf"
    assert "--base\nmain\n--draft" in Path(f"{user.gh}.arguments").read_text()
    assert Path(f"{user.gh}.body").read_text().endswith("Added it.\n\nCloses #7\n")


def test_a_pull_request_that_fails_exits_5_and_is_retried_alone(user):
    user.script(("a", "done", writes("f")))
    Path(f"{user.gh}.down").touch()
    assert user.type(*MOCK, "-w", "w", "-t", "x", "--auto-pr", "--json") == 5
    Path(f"{user.gh}.down").unlink()
    assert user.type("resume", json.loads(user.out)["run_id"]) == 0 and "pull/1" in user.out
    assert len(user.prompts()) == 1 and not Path("f").exists()


def test_queued_tasks_run_at_once_and_leave_the_checkout_alone(user):
    # Each gate passes only when all three tasks have reached theirs.
    for name in "arrived", "go":
        os.mkfifo(user.outside / name)
    arrived, go = (open(user.outside / name, "r+b", buffering=0) for name in ("arrived", "go"))  # noqa: SIM115
    meet = f'echo > "{arrived.name}"; read line < "{go.name}"'

    def let_them_go():
        with arrived:
            go.write(b"".join(arrived.read(1) for _ in range(3)))

    threading.Thread(target=let_them_go, daemon=True).start()
    config = {"concurrency": 3, "workflow_command_gates": {"custom_scripts": True}}
    user.write(".takt/config.yaml", config | {"sandbox": {"write": [str(user.outside)]}})
    user.workflow(user.step("a", "ok>COMPLETE", quality_gates=[{"type": "command", "command": meet}]))
    user.script(("a", "done", writes("f")))
    before = user.git("status", "--porcelain", "--branch")
    for task in ("first", "第二", NASTY):
        assert user.type("add", *MOCK, "-w", "w", stdin=task) == 0
    user.write(".taktio/tasks/junk.json", "{")
    assert statuses(user) == ["pending"] * 3 and "junk.json is not a task" in user.err
    assert user.type("run") == 0 and statuses(user) == ["completed"] * 3
    assert user.git("status", "--porcelain", "--branch") == before and not list(user.outside.rglob("pwned"))
    go.close()
    assert user.git("worktree", "list").count("\n") == 0
    assert user.type("run") == 0 and "No task is ready" in user.out and len(user.prompts()) == 3

    assert user.type("list", "diff", "first") == 0 and "+++ b/f\n@@ -0,0 +1 @@\n+x\n" in user.out
    assert user.type("list", "delete", "第二") == 1 and "--yes" in user.err
    assert user.type("list", "delete", "第二", "--yes") == 0
    assert user.type("list", "merge", "first") == 0 and Path("f").read_text() == "x\n"
    assert statuses(user) == ["completed"] and user.git("branch", "--list", "taktio/*").count("\n") == 0


def test_a_conflict_changes_nothing(user):
    user.script(("a", "done", writes("f")))
    assert (user.type("add", *MOCK, "-w", "w", "x"), user.type("run")) == (0, 0)
    user.write("f", "mine\n")
    user.commit()
    assert user.type("list", "merge") == 4 and "Nothing was changed" in user.err
    assert user.git("status", "--porcelain") == "" and statuses(user) == ["completed"]


def test_a_failed_task_keeps_its_work_and_is_retried_in_its_worktree(user):
    user.workflow(user.step("a", "ok>b"), user.step("b", "ok>COMPLETE"))
    user.script(("a", "done", writes("f")), ("b", "", ERROR))
    assert (user.type("add", *MOCK, "-w", "w", "-b", "mine", "x"), user.type("run")) == (0, 1)
    assert statuses(user) == ["failed"] and user.type("list", "merge") == 1
    assert (
        user.type("list", "--non-interactive", "--action", "diff", "--branch", "mine") == 0
        and "+x" in user.out
    )
    user.script(("b", "done", writes("g")))
    assert user.type("list", "retry") == 0 and statuses(user) == ["completed"]
    assert user.git("diff", "--name-only", "main", "mine") == "f\ng" and len(user.prompts("a")) == 1


def test_a_checkpoint_exits_6_and_approve_takes_it_on(user):
    user.workflow(user.step("a", rules=ASKS))
    user.script(("a", "Which?"), 1, 2)
    assert user.type("--pipeline", "--skip-git", *MOCK, "-w", "w", "-t", "x", "--json") == 6
    found = json.loads(user.out)
    assert (found["status"], found["steps"], found["agent_calls"]) == ("waiting", ["a"], ["a", "conductor"])
    assert f"taktio approve {found['run_id']}" in user.err and found["questions"][0]["text"] == "Which?"
    assert user.type("approve", found["run_id"], "--note", "That one") == 0
    assert user.type("resume", found["run_id"], "--json") == 0 and json.loads(user.out)["steps"] == ["a", "a"]
    assert "That one" in user.prompts("a")[1]


def test_a_stopped_run_goes_on_only_when_reopened(user):
    user.workflow(user.step("a", rules=ASKS))
    user.script(1, 2)
    assert user.type(*MOCK, "-w", "w", "-t", "x", "--json") == 6
    run_id = json.loads(user.out)["run_id"]
    assert (user.type("stop", run_id), user.type("resume", run_id)) == (0, 1)
    assert f"taktio resume {run_id} --reopen" in user.err
    assert user.type("resume", run_id, "--reopen") == 6
    assert (user.type("approve", run_id), user.type("resume", run_id)) == (0, 0)


def script_instant(user, *first):
    part = {"id": "1", "title": "All", "instruction": "Write f"}
    plan = {"persona": "planner", "content": "", "structured_output": {"parts": [part]}}
    user.script(*first, plan, ("coder", "done", writes("f")), 1, 1, 1)


def test_exec_needs_no_workflow_and_may_skip_the_talk(user):
    script_instant(user)
    assert user.type("exec", *MOCK, "-t", "Make f", "--json") == 0
    assert json.loads(user.out)["steps"] == ["work", "review"] and Path("f").exists()
    script_instant(user, {"content": "Which file?"}, {"content": "THE TASK"})
    assert user.type("exec", *MOCK, stdin="Make a file\n/what\n/go f\n") == 0
    assert "Which file?" in user.err and "/play" in user.err and "THE TASK" in user.prompts("coder")[-1]


@pytest.mark.parametrize(("mode", "task"), [("passthrough", "my words"), ("quiet", "written up")])
def test_a_workflow_chooses_its_conversation(user, mode, task):
    user.workflow(user.step("a", "ok>COMPLETE"), interactive_mode=mode)
    user.script(("interactive", "written up"))
    assert user.type(*MOCK, "-w", "w", stdin="my words\n") == 0
    assert f"## Instruction\n{task}" in user.prompts("a")[0]


def test_authoring(user):
    assert user.type("workflow", "init", "mine") == 0 and user.type("workflow", "init", "mine") == 1
    assert user.type("eject", "mini") == 0 and Path(".takt/steps/plan-change.yaml").exists()
    assert user.type("eject", "output-contract", "plan") == 0 and "output-contracts/plan.md" in user.out
    assert user.type("workflow", "doctor", *MOCK) == 0 and user.out.count("can run") == 3
    assert user.type("workflow", "graph", "mine") == 0 and user.out.startswith("flowchart TD\n")
    assert user.type("workflow", "list") == 0 and "mine" in user.out and "instant" not in user.out
    assert user.type("workflow", "schema") == 0 and "steps" in json.loads(user.out)["properties"]
    user.workflow(user.step("a", "ok>nowhere"))
    assert user.type("workflow", "doctor", "w", "mine") == 1 and "w.yaml:1" in user.out
    user.workflow(user.step("a", "ok>COMPLETE", instruction="Score {structured:a.score} for {task}"))
    assert user.type("prompt", "w", "-t", "TASK") == 0 and "Score <structured:a.score> for TASK" in user.out


class Terminal:
    """The real command, on a pseudo-terminal."""

    def __init__(self, *argv):
        self.screen = ""
        self.fd, theirs = pty.openpty()
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        env = os.environ | {"TERM": "xterm", "LANG": "C.UTF-8", "COLUMNS": "120"}
        self.process = subprocess.Popen([sys.executable, "-m", "taktio", *argv], env=env, **streams)
        os.close(theirs)

    def after(self, text, typed=None):
        while text not in self.screen:
            assert select.select([self.fd], [], [], 30)[0], self.screen
            self.screen += os.read(self.fd, 4096).decode(errors="replace")
        self.screen = self.screen.partition(text)[2]
        if typed is not None:
            os.write(self.fd, f"{typed}\n".encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


def test_a_person_at_the_terminal_talks_answers_and_grants_steps(user):
    user.workflow(user.step("a", rules=[ASKS[0] | {"interactive_only": True}, ASKS[1]]), max_steps=1)
    user.script(
        ("interactive", "How big?"), ("interactive", "THE TASK"), ("a", "Which?", writes("hold")), 1, 2
    )
    os.mkfifo("hold")  # The step lasts until this is read.
    with Terminal(*MOCK) as terminal:
        terminal.after("Workflow [default]: ", "w")
        terminal.after("> ", "Make it")
        terminal.after("How big?")
        terminal.after("> ", "/go small")
        terminal.after("[run]: ", "")
        terminal.after("[1/1] a | 0:0")
        Path("hold").read_text()
        terminal.after("Which?")
        terminal.after("> ", "That one")
        terminal.after("How many more?")
        terminal.after("> ", "2")
        terminal.after("Completed: 2 steps")
        assert terminal.process.wait() == 0
    assert "THE TASK" in user.prompts("a")[0] and "That one" in user.prompts("a")[1]


@pytest.mark.slow
def test_watch_takes_up_new_and_answered_tasks(user):
    user.workflow(user.step("a", rules=ASKS))
    user.script(1, 2)
    with Terminal("watch", *MOCK) as terminal:
        terminal.after("Watching")
        assert user.type("add", *MOCK, "-w", "w", "x", "--json") == 0
        terminal.after("taktio resume")
        assert user.type("approve", json.loads(user.out)["id"]) == 0
        terminal.after("Completed: 2 steps")
        terminal.process.send_signal(2)
        assert terminal.process.wait() == 130


def test_the_action_passes_the_task_as_data(user):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    tools = user.outside / "taktio/bin"
    tools.mkdir(parents=True)
    for name, arguments in (("taktio", "-m taktio"), ("python", "")):
        (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (tools / name).chmod(0o755)
    step = action["runs"]["steps"][-1]
    inputs = {name: spec["default"] for name, spec in action["inputs"].items()}
    inputs |= {"task": NASTY, "workflow": "w", "provider": "mock", "github-token": "dummy"}
    env = {name: inputs[value.split()[1].removeprefix("inputs.")] for name, value in step["env"].items()}
    env |= {"RUNNER_TEMP": str(user.outside), "GITHUB_OUTPUT": str(user.outside / "outputs")}
    user.script(("a", "done", writes("f")))
    subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=os.environ | env, check=True)
    outputs = dict(line.split("=") for line in (user.outside / "outputs").read_text().splitlines())
    assert outputs.keys() == action["outputs"].keys() and outputs["pull-request"].endswith("/pull/1")
    assert NASTY in user.prompts()[0] and not list(user.outside.rglob("pwned"))
    assert user.git("-C", "../remote.git", "show", f"{outputs['branch']}:f") == "x"


def test_exec_works_alone_if_the_task_cannot_be_split(user):
    user.script(1, 1, 1)
    assert user.type("exec", *MOCK, "-t", "Make f", "--json") == 0
    assert json.loads(user.out)["steps"] == ["work", "work_alone", "review"]


def test_a_task_whose_run_was_pruned_is_not_run_again(user):
    user.script(("a", "done", writes(".taktio/runs/x")))
    assert (user.type("add", *MOCK, "-w", "w", "x"), user.type("run")) == (0, 0)
    assert "nothing was changed" in user.out
    assert user.type("prune", "--older-than", "0s") == 0 and "Deleted 1 " in user.out
    assert user.type("run") == 0 and statuses(user) == ["completed"] and len(user.prompts()) == 1


def test_work_is_never_committed_on_a_branch_that_the_user_has_moved_to(user):
    user.workflow(user.step("a", rules=ASKS))
    user.script(1, 2, ("a", "asks"), ("a", "done", writes("f")))
    assert user.type("--pipeline", *MOCK, "-w", "w", "-t", "x", "-b", "work", "--json") == 6
    run_id = json.loads(user.out)["run_id"]
    user.git("switch", "-q", "main")
    assert (user.type("approve", run_id), user.type("resume", run_id)) == (0, 4) and "switch back" in user.err
    user.git("switch", "-q", "work")
    assert user.type("resume", run_id) == 0
    assert user.git("-C", "../remote.git", "show", "work:f") == "x" and len(user.prompts("a")) == 2


def test_a_task_whose_workflow_broke_holds_up_no_other_and_runs_once_mended(user):
    user.workflow(user.step("a", "ok>COMPLETE"), name="v")
    assert (user.type("add", *MOCK, "-w", "v", "one"), user.type("add", *MOCK, "-w", "w", "two")) == (0, 0)
    user.workflow(user.step("a", "ok>nowhere"), name="v")
    assert user.type("run") == 1 and "v.yaml:1" in user.err and statuses(user) == ["pending", "completed"]
    user.workflow(user.step("a", "ok>COMPLETE"), name="v")
    assert user.type("run") == 0 and statuses(user) == ["completed"] * 2


def test_a_task_is_named_by_its_number_and_never_by_a_digit_of_its_id(user):
    assert user.type("list", "merge") == 1 and "there are no tasks" in user.err
    assert user.type("add", "-w", "w", *MOCK, "fix 3 things") == 0
    assert user.type("list", "delete", "3") == 1 and "from 1 to 1" in user.err
    assert user.type("add", "-w", "w", *MOCK, "second") == 0
    assert user.type("list", "delete", "2") == 0 and "second" in user.out


def test_with_no_agent_installed_the_failure_says_how_to_choose_one(user):
    assert user.type("-w", "w", "-t", "x") == 1
    assert all(words in user.err for words in ("npm install", "`claude_cli_path`", "--provider"))


def test_a_mock_with_no_scenario_says_where_verdicts_come_from(user):
    assert user.type(*MOCK, "-w", "mini", "-t", "x") == 1 and "TAKT_MOCK_SCENARIO" in user.err


def test_a_missing_scenario_names_its_variable(user):
    user.monkeypatch.setenv("TAKT_MOCK_SCENARIO", "replies.json")
    assert user.type(*MOCK, "-w", "mini", "-t", "x") == 1 and "TAKT_MOCK_SCENARIO, or unset" in user.err


def test_the_example_scenario_takes_mini_to_its_end(user):
    user.monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(ROOT / "examples/scenario.json"))
    assert user.type(*MOCK, "-w", "mini", "-t", "Say hello") == 0
    assert (user.root / "hello.txt").read_text() == "hello\n"
