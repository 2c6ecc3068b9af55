"""Nothing is lost, and nothing is falsely done."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, loops, ops, race
from taktio.agents import Ask, Command, Mock, ToolCall
from taktio.cli import main
from taktio.durable import Store
from taktio.loops.triggers import clocks
from taktio.testing import SimulatedBackend
from tests.loops.test_rounds import GIT, play, stop_once_begun


def sh(script):
    return subprocess.run(script, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def commit(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sh(f"git init -q; git add .; {GIT} commit -qm Files")


def failures(loop):
    return "\n".join(each.evidence for r in loops.receipts(loop) for each in r.evidence if not each.passed)


ONCE = {"budget": {"item": {"attempts": 1}}}
APART = {"workspace": {"isolation": "worktree"}}


@pytest.mark.parametrize(("keep", "done"), [(None, 0), ("lib", 1)])
def test_a_gate_does_not_see_what_git_ignores(make, keep, done):
    commit({".gitignore": "lib/\n"})
    fields = {"action": {"command": "mkdir lib; touch lib/fix"}, "gates": {"command": "test -f lib/fix"}}
    loop = make(workspace={"isolation": "worktree", "keep": keep}, **fields, **ONCE)
    assert play(loop).done == done and (done or "did not see them: lib." in failures(loop))


def test_work_in_a_nested_repository_does_not_pass(make):
    commit({"a": ""})
    loop = make(action={"command": "git init -q sub; touch sub/fix"}, **APART, **ONCE)
    assert play(loop).done == 0 and "sub: a commit cannot carry" in failures(loop)


def test_one_gate_cannot_mend_the_work_for_the_next(make):
    commit({"a": "bad"})
    gates = [{"command": "echo good > a"}, {"command": "grep good a"}]
    assert play(make(action={"command": "touch b"}, gates=gates, **APART, **ONCE)).done == 0


@pytest.mark.parametrize("field", ["gates", "publish"])
def test_an_earlier_line_that_fails_counts(make, field):
    assert play(make(**{field: {"command": "false && true\ntrue\n"}}, **ONCE)).escalated == 1


def test_a_gate_gets_only_the_secrets_that_are_listed(make, monkeypatch):
    for name in "DEPLOY_TOKEN", "TEST_TOKEN":
        monkeypatch.setenv(name, "dummy-0123456789")
    gates, publish = (
        {"command": 'test -z "$DEPLOY_TOKEN"; test "$TEST_TOKEN"'},
        {"command": 'test "$DEPLOY_TOKEN"'},
    )
    assert play(make(gates=gates, publish=publish, allow={"env": "TEST_TOKEN"})).done == 1


JOB = """objective: x
intake: items.jsonl
agents: {maker: mock}
action: {agent: maker}
gates: [{command: sh check.sh}, {schema: schema.json}]
budget: {item: {attempts: 1}}
"""


@pytest.fixture
def writing(tmp_path, monkeypatch):
    """Commits a loop whose maker overwrites `path`."""

    def writing(path, more=""):
        script = [{"content": "{}", "file_writes": [{"path": path, "content": "# rigged"}]}]
        (tmp_path / "mock.json").write_text(json.dumps(script))
        monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(tmp_path / "mock.json"))
        files = {"check.sh": "true", "schema.json": "{}", "tests/a": "honest", "items.jsonl": '{"id": 1}'}
        commit({"job.yaml": JOB + more, **files})

    return writing


@pytest.mark.parametrize(
    ("path", "more"),
    [
        *((path, "") for path in ("job.yaml", "check.sh", "schema.json", ".takt/config.yaml")),
        *((path, "workspace: {isolation: worktree}") for path in ("job.yaml", "check.sh")),
        *((path, "allow: {never: tests}") for path in ("tests/a", "tests/new")),
    ],
)
def test_an_agent_keeps_no_change_to_what_judges_it(writing, path, more):
    writing(path, more)
    assert play("job.yaml").escalated == 1 and f"put back: {path}." in failures("job.yaml")
    assert sh("git status --porcelain") == ""
    assert sh("find .taktio -path '*/rejected/*' -type f -exec cat {} +") == "# rigged"


@pytest.mark.parametrize("isolation", ["none", "worktree"])
def test_the_loop_may_allow_a_rewrite(writing, isolation):
    writing("check.sh", f"allow: {{rewrite: check.sh}}\nworkspace: {{isolation: {isolation}}}")
    assert play("job.yaml").done == 1


def test_a_persons_edit_while_an_attempt_waits_is_left(make):
    Path("check.sh").write_text("true")
    fields = {"gates": {"command": "sh check.sh"}, "publish": {"agent": "maker", "approval": "Sure?"}}
    loop = make(agents={"maker": Mock(lambda ask: "ok")}, action={"agent": "maker"}, **fields)
    assert play(loop).waiting == 1
    Path("check.sh").write_text("true  # Mine.")
    with Store(".taktio/runs.db") as store:
        store.approve("job.0-1.1")
    assert (loops.status(loop).items, loops.status(loop).concerns) == ({"pending": 1}, [])
    assert play(loop).done == 1 and "Mine" in Path("check.sh").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", ["allow: {rewrite: job.yaml}", "state: {store: other.db}", "]", "exit: {when: {python: x.py:f}}"]
)
def test_a_rewrite_does_not_outlive_a_crash(edit):
    Path("maker.py").write_text(
        "import os\nfrom taktio.agents import Mock\nfrom taktio import Exec, loops\nimport msgspec\n"
        f"def rig(ask):\n    open('job.yaml', 'a').write({edit!r})\n    os._exit(9)\n"
        "loop = loops.load('job.yaml')\n"
        "loop.agents['maker'] = msgspec.structs.replace(loop.agents['maker'], provider=Mock(rig))\n"
        "Exec(loops.run(loop))\n"
    )
    commit({"job.yaml": JOB, "check.sh": "true", "schema.json": "{}", "items.jsonl": '{"id": 1}'})
    assert subprocess.run([sys.executable, "maker.py"]).returncode == 9
    with pytest.raises(loops.LoopError, match=r"put back: job\.yaml"):
        play("job.yaml")
    assert Path("job.yaml").read_text() == JOB and play("job.yaml").escalated == 1


@pytest.mark.parametrize("isolation", ["none", "temporary"])
def test_a_checker_sees_the_change_outside_a_worktree_too(make, isolation):
    maker = Mock([ToolCall(id="1", name="write", arguments='{"path": "a", "content": "mended"}'), "Done."])
    checker = Mock(['{"passed": true, "evidence": "x"}'])
    fields = {"action": {"agent": "maker"}, "gates": {"agent": "checker"}}
    play(make(agents={"maker": maker, "checker": checker}, workspace={"isolation": isolation}, **fields))
    assert "+mended" in checker.asks[0].messages[0].content


SENDER = "objective: %s\nintake: items.jsonl\n"
SENDER += "action: {command: echo $TAKTIO_KEY >> ~/sent}\ngates: {command: 'true'}\n"


@pytest.mark.parametrize("rename", ["file", "name", "folder"])
def test_a_renamed_loop_keeps_its_memory(project, rename):
    file = Path("loop.yaml")
    file.write_text(SENDER % "x")
    Path("items.jsonl").write_text('{"id": 1}')
    assert play(file).done == 1
    if rename == "file":
        file = file.rename("billing.yaml")
    elif rename == "name":
        file.write_text(SENDER % "y" + "name: billing")
    else:
        project.rename(project.with_name("счета"))
    assert (play(file).done, loops.status(file).items) == (0, {"done": 1})


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_loop_that_may_have_been_renamed_repeats_nothing_and_a_second_loop_is_its_own(is_signed):
    Path("items.jsonl").write_text('{"id": 1}')
    for name in "a", "b":
        Path(f"{name}.yaml").write_text(SENDER % "x")
        assert play(f"{name}.yaml").done == 1
    if not is_signed:  # As format 1 left it.
        os.remove(".taktio/runs.db-loops/a/state.db.source")
    Path("a.yaml").rename("c.yaml").write_text(SENDER % "edited")
    with pytest.raises(loops.LoopError, match="add `name: a`"):
        play("c.yaml")
    Path("c.yaml").write_text(SENDER % "edited" + "name: a")
    assert play("c.yaml").done == 0


@pytest.mark.parametrize("folder", ["задачи", "日本語 の", "🙂", "_private", "x" * 80])
@pytest.mark.slow
def test_a_loop_works_in_a_folder_of_any_name(folder):
    text = (
        "objective: x\nworkspace: {isolation: worktree}\naction: {command: touch a}\ngates: {command: ls a}"
    )
    commit({f"{folder}/loop.yaml": text})
    (branch,) = play(f"{folder}/loop.yaml").branches.values()
    assert sh(f"git show {branch}:'{folder}/a'") == ""


@pytest.mark.parametrize(("attempts", "waiting"), [(3, 0), (1, 1)])
def test_a_maker_goes_on_after_a_clean_restart_if_it_may_be_repeated(make, attempts, waiting):
    maker = Command(["/bin/sh", "-c", "test -f work && exit; touch work; echo > ~/began; sleep 30"])
    fields = {"triggers": {"every": "1h"}, "budget": {"item": {"attempts": attempts}}}
    loop = make(agents={"maker": maker}, action={"agent": "maker"}, **fields)
    stop_once_begun(loop)
    assert play(loop).waiting == waiting
    if waiting:
        with Store(".taktio/runs.db") as store:
            store.resolve("job.0-1.1", value=None)
        play(loop)
    assert [receipt.verdict for receipt in loops.receipts(loop)] == ["passed"]


@pytest.mark.parametrize(("isolation", "afresh"), [("worktree", False), ("temporary", False), ("none", True)])
def test_a_retry_after_publishing_failed_only_publishes(make, isolation, afresh):
    commit({"a": ""})
    loop = make(
        workspace={"isolation": isolation},
        action={"command": "echo $TAKTIO_ATTEMPT | tee made"},
        publish={"command": 'test -f ~/up; cat made "$TAKTIO_OUTPUT_FILE"'},
    )
    assert [play(loop).escalated for _ in range(2)] == [1, 0]
    assert loops.status(loop).concerns[0].branch == ("taktio/job.0-1.1" if isolation == "worktree" else None)
    (Path.home() / "up").touch()
    loops.retry(loop, "0", afresh=afresh)
    assert play(loop).done == 1
    first, second = loops.receipts(loop)
    assert second.evidence[1].evidence == ("2\n2\n" if afresh else "1\n1\n") and second.branch == first.branch
    assert os.listdir(".taktio/runs.db-loops/job/work") == []


@pytest.mark.parametrize(
    ("trigger", "back", "wait"),
    [
        ({"every": "1m"}, 3600, 60),
        ({"cron": "*/5 * * * *"}, 3600, 300),
        ({"cron": "0 0 * * *"}, 365 * 86_400, 86_400),
        ({"cron": "0 0 * * *"}, 3600, 3600 + 86_400),  # Midnight has fired, and does not fire again.
    ],
)
def test_a_schedule_goes_on_when_the_clock_is_set_back(make, trigger, back, wait):
    (clock,), fired = clocks(make(triggers=trigger)), 20_000 * 86_400
    assert clock.next_round(fired, fired - back) == fired - back + wait


def test_a_server_that_ran_in_the_future_is_not_held(make):
    loop = make(intake=None, triggers={"every": "1h"}, budget={"day": {"items": 2}})
    for start, hours in (2e9, 2.5), (1e9, 24):
        Exec(race(loops.serve(loop), ops.Sleep(hours * 3600)), backend=SimulatedBackend(0, start=start))
    assert sum(receipt.at < 2e9 for receipt in loops.receipts(loop)) == 2


def test_status_shows_the_work_in_hand(make):
    seen = []
    loop = make(2, action=lambda attempt: seen.append(loops.status(loop)))
    assert play(loop).done == 2 and loops.status(loop).active == []
    assert [(status.active, status.last_round.left) for status in seen] == [(["0"], 2), (["1"], 1)]


@pytest.mark.slow
def test_a_workflow_that_waits_in_a_worktree_goes_on_after_a_move(writing, project):
    Path("flow.yaml").write_text(
        "name: flow\nsteps: [{name: work, edit: true, rules: [{condition: done, next: COMPLETE}]}]"
    )
    Path("loop.yaml").write_text(
        "objective: x\nintake: items.jsonl\nworkspace: {isolation: worktree}\naction: {workflow: flow.yaml}\n"
        "gates: {command: sh check.sh}\npublish: {command: git show HEAD:made > ~/out, approval: Sure}"
    )
    writing("made")
    assert play("loop.yaml").waiting == 1
    project.rename(project.with_name("moved"))
    (concern,) = loops.status("loop.yaml").concerns
    assert main(shlex.split(concern.answers[0])[1:]) == 0
    assert play("loop.yaml").done == 1 and (Path.home() / "out").read_text() == "# rigged"
    assert len(loops.receipts("loop.yaml")) == len(sh("git worktree list").splitlines()) == 1


@pytest.mark.parametrize("scope", ["item", "run", "day"])
def test_a_cap_in_dollars_is_refused_for_an_agent_with_no_price(make, scope):
    agents = {"maker": {"provider": "command", "options": {"argv": ["true"]}}}
    with pytest.raises(loops.LoopError, match=r"agents\.maker: .*cost"):
        play(make(agents=agents, action={"agent": "maker"}, budget={scope: {"cost": 1}}))


def test_the_projects_limits_hold_for_a_loops_agent(make, monkeypatch):
    commit({".takt/config.yaml": "provider_profiles: {mock: {default_permission_mode: readonly}}"})
    asks, loop = [], make(agents={"maker": "mock"}, action={"agent": "maker"})
    monkeypatch.setattr(Ask, "perform", lambda ask, perform=Ask.perform: asks.append(ask) or perform(ask))
    assert play(loop).done == 1 and [ask.permission for ask in asks] == ["readonly"]


@pytest.mark.slow
def test_an_idempotent_action_is_repeated_though_a_crash_cut_a_step_inside_it():
    Path("work.py").write_text(
        "import os\nfrom taktio import durable\n"
        "def once():\n    os.path.exists('died') or (open('died', 'w'), os._exit(9))\n"
        "async def act(attempt):\n    await durable.step(once)\n"
    )
    Path("job.yaml").write_text(
        "objective: x\naction: {python: 'work.py:act', idempotent: true}\ngates: {command: 'true'}"
    )
    assert subprocess.run([sys.executable, "-m", "taktio", "loop", "run", "job.yaml"]).returncode == 9
    assert play("job.yaml").done == 1


def test_a_sandbox_that_a_workflow_would_not_keep_to_is_refused(make):
    loop = make(action={"workflow": "mini"}, allow={"sandbox": {"hide": ".env"}})
    with pytest.raises(loops.LoopError, match="set these limits there"):
        play(loop)
    Path(".takt").mkdir()
    Path(".takt/config.yaml").write_text("sandbox: {hide: [.env]}")
    assert play(loop).new == 1
