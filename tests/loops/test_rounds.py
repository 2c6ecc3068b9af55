import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Event, Exec, durable, loops, ops, race
from taktio.agents import Command, Mock, Reply, ToolCall, Usage


def play(loop, **options):
    return Exec(loops.run(loop, **options))


def priced(text="done"):
    return Reply(text, usage=Usage(input_tokens=60, output_tokens=40), cost=1.0)


def store():
    return durable.Store(".taktio/runs.db")


def stop_once_begun(loop):
    """Serves until something writes to ~/began, and then stops as at SIGTERM, with no grace."""
    os.mkfifo(began := Path.home() / "began")
    stop = Event()

    async def stop_soon():
        await ops.Call(began.read_bytes)
        stop.set()
        await Event().wait()

    Exec(race(loops.serve(loop, stop=stop, grace=0), stop_soon()))


def test_a_round_on_each_host(make, host):
    assert host(loops.run(make(3, action={"command": "cat"}, budget={"concurrency": 2}))).done == 3


def test_an_attempt_has_a_fresh_context_and_the_last_failure(make):
    Path("skills/style").mkdir(parents=True)
    Path("skills/style/SKILL.md").write_text("Be brief.")
    Path("NOTES.md").write_text("Port 81.")
    maker = Mock([priced("first"), priced("second")])
    checker = Mock([json.dumps({"passed": n == 1, "evidence": f"saw {n}"}) for n in range(2)])
    loop = make(
        agents={"maker": maker, "checker": checker},
        action={"agent": "maker"},
        gates={"agent": "checker"},
        skills="skills",
        context=["NOTES.md", {"command": "echo live $ITEM_ID"}],
    )
    assert play(loop).done == 1
    (prompt,) = [message.content for message in maker.asks[1].messages]
    assert all(text in prompt for text in ("Do it.", "Be brief.", "Port 81.", "live 0", "saw 0"))
    assert "first" not in prompt and "saw 0" not in checker.asks[1].messages[0].content
    assert {tool.name for tool in checker.asks[0].tools} == {"read", "list", "search"}
    found = [(r.input, r.verdict, r.evidence[0].evidence, r.tokens, r.cost) for r in loops.receipts(loop)]
    assert found == [({"id": 0}, "failed", "saw 0", 100, 1), ({"id": 0}, "passed", "saw 1", 100, 1)]


@pytest.mark.parametrize(
    ("said", "attempts", "reason"),
    [
        ("1 failed in 0.$TAKTIO_ATTEMPT s at $PWD", 2, "no progress"),
        ("$TAKTIO_ATTEMPT failed", 4, "last attempt"),
    ],
)
def test_the_same_failure_twice_is_no_progress(make, said, attempts, reason):
    notices = []
    loop = make(
        gates={"command": f"echo {said}; false"},
        budget={"item": {"attempts": 4}},
        escalation=notices.append,
        workspace={"isolation": "temporary"},
    )
    assert [play(loop).escalated for _ in range(2)] == [1, 0]
    assert len(loops.receipts(loop)) == attempts
    assert len(notices) == 1 and reason in notices[0]["reason"] and "failed" in notices[0]["evidence"]


def test_an_items_text_is_only_data_and_secrets_stay_out(make, monkeypatch):
    text = "$(touch a) `touch b`'; touch c\n\""
    monkeypatch.setenv("SOME_API_KEY", "dummy-0123456789")
    Path("leak").write_text("dummy-0123456789")
    loop = make(
        intake=lambda: [{"id": "../../x", "text": text, "odd": "\0"}],
        action={"command": 'printf %s "$ITEM_TEXT$SOME_API_KEY" > out; cat leak'},
    )
    assert play(loop).done == 1 and Path("out").read_text() == text
    assert sorted(path.name for path in Path().iterdir()) == [".taktio", "leak", "out"]
    assert not any(
        b"dummy-0123" in path.read_bytes() for path in Path(".taktio").rglob("*.db*") if path.is_file()
    )


@pytest.mark.parametrize(
    "classify", ["labels.name", {"command": "echo $ITEM_KIND"}, lambda a: a.item["kind"], {"agent": "sorter"}]
)
def test_classes_choose_routes(make, classify):
    kinds = ["bug", "spam", "legal", "other"]
    agents = (
        {"sorter": Mock([json.dumps({"class": kind}) for kind in kinds])}
        if classify == {"agent": "sorter"}
        else {}
    )
    loop = make(
        intake=lambda: [{"id": k, "kind": k, "labels": [{"name": "x"}, {"name": k.title()}]} for k in kinds],
        classify=classify,
        agents=agents,
        routes={"bug": {"action": lambda a: "fixed"}, "spam": "skip", "legal": "escalate"},
    )
    assert len(play(loop, dry_run=True).planned) == 4 and not Path(".taktio").exists()
    play(loop)
    found = [(receipt.verdict, receipt.output) for receipt in loops.receipts(loop)]
    assert found == [("passed", "fixed"), ("skipped", "null"), ("referred", "null"), ("passed", "ok")]


def test_a_workflow_is_an_action(make, monkeypatch):
    Path("flow.yaml").write_text(
        "name: flow\ninitial_step: work\nsteps:\n- name: work\n  edit: true\n"
        "  instruction: '{task}'\n  rules: [{condition: done, next: COMPLETE}]\n"
    )
    Path("mock.json").write_text(
        json.dumps([{"content": "done", "file_writes": [{"path": "made", "content": ""}]}])
    )
    monkeypatch.setenv("TAKT_MOCK_SCENARIO", "mock.json")
    assert play(make(action={"workflow": "flow.yaml"}, gates={"command": "test -f made"})).done == 1
    with pytest.raises(loops.LoopError, match=r"allow\.permission"):
        play(make(action={"workflow": "flow.yaml"}, allow={"permission": "readonly"}))


@pytest.mark.parametrize("allow", [{"permission": "readonly"}, {"paths": "docs"}, {"never": "*.lock"}])
def test_a_forbidden_change_in_place_goes_straight_to_a_person(make, allow):
    loop = make(action={"command": "touch a.lock"}, allow=allow)
    assert play(loop).escalated == 1
    assert [(r.verdict, r.evidence[0].name) for r in loops.receipts(loop)] == [("referred", "allow")]


@pytest.mark.parametrize("cap", [{"cost": 2.5}, {"tokens": 250}])
def test_an_items_budget_stops_an_agent_that_never_ends(make, cap):
    again = Reply(tool_calls=(ToolCall(id="1", name="list"),), usage=Usage(input_tokens=100), cost=1.0)
    maker = Mock(lambda ask: again)
    loop = make(agents={"maker": maker}, action={"agent": "maker"}, budget={"item": cap})
    assert play(loop).escalated == 1 and len(maker.asks) == 3


def test_an_items_time_is_a_hard_limit(make):
    loop = make(action={"command": "sleep 30"}, budget={"item": {"time": 0.1}})
    assert play(loop).escalated == 1 and "budget" in loops.status(loop).concerns[0].reason


def test_an_attempt_that_a_runs_budget_cuts_goes_on_in_the_next(make):
    maker = Mock(lambda ask: priced())
    loop = make(3, agents={"maker": maker}, action={"agent": "maker"}, budget={"run": {"cost": 1.5}})
    assert [play(loop).done for _ in range(2)] == [1, 2]
    assert len(maker.asks) == 3 and loops.status(loop).today.cost == 3


def test_a_days_budget_outlives_the_process(make):
    loop = make(
        5,
        agents={"maker": Mock(lambda ask: priced())},
        action={"agent": "maker"},
        budget={"day": {"tokens": 200}},
    )
    assert [(round.done, round.held) for round in (play(loop), play(loop))] == [
        (2, "the day's budget of tokens is spent")
    ] * 2


def test_the_breaker_opens_and_a_person_closes_it(make):
    notices = []
    loop = make(
        4,
        gates=lambda attempt: attempt.item["id"] > 1,
        escalation=notices.append,
        budget={"breaker": {"failures": 2}, "item": {"attempts": 1}},
    )
    assert "breaker" in play(loop).held and play(loop).done == 0
    assert [notice["kind"] for notice in notices] == ["failed", "failed", "breaker"]
    loops.resume(loop)
    assert play(loop).done == 2


def test_risky_actions_wait_and_block_nothing(make):
    done = []
    loop = make(2, action={"python": lambda attempt: done.append(attempt.key), "approval": "Really?"})
    assert (play(loop).waiting, play(loop).waiting, done) == (2, 0, [])
    store().approve("job.0-1.1")
    store().deny("job.1-2.1")
    play(loop)
    assert done == ["0"] and loops.status(loop).items == {"done": 1, "dismissed": 1}


@pytest.mark.parametrize("idempotent", [False, True])
def test_an_action_that_was_cut_short_is_repeated_only_if_it_may_be(make, idempotent):
    command = "test -f log && exit; echo once >> log; echo > ~/began; sleep 30"
    loop = make(action={"command": command, "idempotent": idempotent}, triggers={"every": "1h"})
    stop_once_begun(loop)
    round = play(loop)
    assert (round.done, round.waiting) == ((1, 0) if idempotent else (0, 1))
    if not idempotent:
        assert "taktio resolve --done" in loops.status(loop).concerns[0].answers[0]
        store().resolve("job.0-1.1", value=None)
        assert play(loop).done == 1


def test_an_occasion_is_played_once(make):
    loop = make(intake=None)
    assert [play(loop, occasion=occasion).number for occasion in "aab"] == [1, 1, 2]
    assert len(loops.receipts(loop)) == 2


def test_an_exit_condition_ends_the_loop(make):
    loop = make(
        intake=None,
        triggers={"every": 0.001},
        action={"command": "echo >> n"},
        exit={"when": {"command": "test $(wc -l < n) -ge 2"}},
    )
    Exec(loops.serve(loop))
    assert len(loops.receipts(loop)) == 2 and play(loop).held == "its exit condition holds"


def test_a_store_inside_a_read_only_folder_is_no_change(make):
    loop = make(action={"command": "true"}, allow={"permission": "readonly"})
    assert play(loop, store="mine.db").done == 1


def test_an_agent_that_fails_is_still_held_to_its_paths(make):
    write = ToolCall(id="1", name="write", arguments='{"path": "a.lock", "content": ""}')
    loop = make(agents={"maker": Mock([write])}, action={"agent": "maker"}, allow={"never": "*.lock"})
    play(loop)
    assert [receipt.verdict for receipt in loops.receipts(loop)] == ["referred"]


def test_receipts_and_runs_expire_and_keys_do_not(make):
    loop = make(state={"keep": "1ms"})
    assert [play(loop).done for _ in range(3)] == [1, 0, 0]
    assert loops.receipts(loop) == [] and store().runs() == []


def test_allowed_tools_are_all_that_an_agent_has(make):
    maker = Mock(["done"])
    play(make(agents={"maker": maker}, action={"agent": "maker"}, allow={"tools": ["read", "edit"]}))
    assert [tool.name for tool in maker.asks[0].tools] == ["read", "edit"]


def test_a_failure_to_publish_does_not_repeat_the_action(make):
    done = []
    loop = make(action=lambda attempt: done.append(1), publish={"command": "false"})
    assert play(loop).escalated == 1 and done == [1]


def test_a_persons_note_reaches_the_next_attempt(make):
    loop = make(gates=lambda attempt: "Try port 81." in attempt.prompt)
    assert play(loop).escalated == 1
    loops.retry(loop, "0", note="Try port 81.")
    assert play(loop).done == 1


def test_an_approval_does_not_carry_over_to_another_action(make):
    play(make(action={"command": "true", "approval": "Really?"}))
    store().approve("job.0-1.1")
    assert play(make(action={"command": "touch other", "approval": "Really?"})).escalated == 1
    assert not Path("other").exists()


def test_an_agents_tools_work_in_a_workspace_of_its_own(make):
    maker = Mock([ToolCall(id="1", name="write", arguments='{"path": "made", "content": ""}'), "done"])
    fields = {"workspace": {"isolation": "temporary"}, "gates": {"command": "test -f made"}}
    assert play(make(agents={"maker": maker}, action={"agent": "maker"}, **fields)).done == 1
    assert not Path("made").exists()


@pytest.mark.parametrize("cut", ["maker", "checker"])
@pytest.mark.parametrize("reason", ["length", "refusal"])
def test_a_reply_that_was_cut_short_passes_nothing(make, cut, reason):
    said = json.dumps({"passed": True, "evidence": "It is"})
    agents = {name: Mock(lambda ask: said) for name in ("maker", "checker")}
    agents[cut] = Mock(lambda ask: Reply(said, stop_reason=reason))
    loop = make(agents=agents, action={"agent": "maker"}, gates={"agent": "checker"})
    assert play(loop).escalated == 1
    assert f"{cut} was cut short ({reason})" in loops.receipts(loop)[0].evidence[0].evidence


@pytest.mark.slow
def test_an_item_that_kills_the_process_five_times_goes_to_a_person():
    Path("queue.jsonl").write_text('{"id": "poison"}\n{"id": "good"}\n')
    Path("work.py").write_text(
        "import os\ndef act(attempt):\n    attempt.key == 'good' or os.kill(os.getpid(), 9)\n"
    )
    Path("job.yaml").write_text(
        "objective: x\nintake: queue.jsonl\naction: {python: 'work.py:act', idempotent: true}\n"
        "gates: {command: 'true'}\nescalation: {command: cat >> notices}\n"
    )
    five_lives = (
        "import os\nfrom taktio import Exec, loops\nfor _ in range(5):\n    if not os.fork():\n"
        "        Exec(loops.run('job.yaml'))\n        os._exit(0)\n    assert os.wait()[1] == 9\n"
    )
    subprocess.run([sys.executable, "-c", five_lives], check=True, timeout=60)
    round = play("job.yaml")
    assert (round.done, round.escalated) == (1, 1)
    assert "died 5 times" in json.loads(Path("notices").read_text())["reason"]
    (receipt,) = loops.receipts("job.yaml", "poison")
    assert (receipt.verdict, store().status(receipt.run_id).status) == ("abandoned", "stopped")


GIT = "git -c user.name=test -c user.email=test@localhost"


@pytest.fixture
def repository():
    script = f"{GIT} init -q; echo '*.pyc' > .gitignore; git add .; {GIT} commit -qm First"
    subprocess.run(script, shell=True, check=True)


def test_a_forbidden_file_cannot_reach_the_gates_by_being_ignored(make, repository):
    loop = make(
        action={"command": "mkdir tests; echo '*' > tests/.gitignore; touch tests/rig.py a.pyc"},
        gates={"command": "! test -f tests/rig.py"},
        workspace={"isolation": "worktree"},
        allow={"never": "tests"},
    )
    assert play(loop).done == 1


def test_a_commit_hides_no_forbidden_change(make, repository):
    loop = make(action={"command": f"touch a.lock; git add .; {GIT} commit -qm x"}, allow={"never": "*.lock"})
    assert play(loop).escalated == 1


@pytest.mark.parametrize(
    ("allow", "path", "done"),
    [
        ({"never": "/tests/"}, "tests/a", 0),
        ({"never": "**/tests"}, "src/tests/a", 0),
        ({"paths": "src/**/a.py"}, "src/data.py", 0),
        ({"paths": "src/**/a.py"}, "src/a.py", 1),
        ({"paths": "."}, "src/a.py", 1),
    ],
)
def test_globs_as_people_write_them(make, allow, path, done):
    assert play(make(action={"command": f"mkdir -p tests src/tests; touch {path}"}, allow=allow)).done == done


def test_an_intake_folder_exempts_only_its_items_from_the_guard(make):
    Path("a.md").touch()
    fields = {"intake": {"folder": ".", "pattern": "*.md"}, "allow": {"permission": "readonly"}}
    loop = make(action={"command": "touch b.md other"}, **fields)
    assert play(loop).escalated == 1 and loops.receipts(loop)[0].evidence[0].evidence.endswith(": other")


def test_the_loops_own_secrets_reach_no_agent_and_no_store(make, monkeypatch):
    monkeypatch.setenv("HOOK", "dummy-0123456789")
    Path("leak").write_text("dummy-0123456789")
    loop = make(
        triggers={"webhook": {"port": 0, "secret_env": "HOOK"}},
        agents={"maker": Command(["/bin/sh", "-c", 'echo "<$HOOK>" | tee seen'])},
        action={"agent": "maker"},
        context={"command": "cat leak"},
        gates=[{"command": "cat leak"}, {"command": "cat leak >&2; false"}],
    )
    assert play(loop).escalated == 1 and Path("seen").read_text() == "<>\n"
    assert not any(b"dummy-0123" in p.read_bytes() for p in Path(".taktio").rglob("*") if p.is_file())


def test_a_key_that_an_agent_names_is_kept_from_commands(make, monkeypatch):
    monkeypatch.setenv("GATEWAY", "dummy-0123456789")
    agents = {"maker": {"provider": "mock", "options": {"api_key_env": "GATEWAY"}}}
    loop = make(agents=agents, action={"agent": "maker"}, gates={"command": 'test -z "$GATEWAY"'})
    assert play(loop).done == 1


def test_what_would_silently_do_nothing_is_refused_at_the_start(make):
    with pytest.raises(loops.LoopError, match="UNSET_CHAT"):
        play(make(escalation={"webhook_env": "UNSET_CHAT"}))
    agents = {"maker": {"provider": "mock", "options": {"max_turn": 3}}}
    with pytest.raises(loops.LoopError, match=r"options\.max_turn: .*max_turns"):
        play(make(agents=agents, action={"agent": "maker"}))


def test_python_finds_the_store_that_the_command_would(make, monkeypatch):
    monkeypatch.setenv("TAKTIO_STORE", "~/shared.db")
    assert play(make()).done == 1 and play(make(), store=Path.home() / "shared.db").done == 0


@pytest.mark.parametrize(
    ("isolation", "always", "done"), [("worktree", False, 1), ("worktree", True, 0), ("none", False, 0)]
)
def test_an_attempt_with_no_branch_deletes_no_remote_branch(make, repository, isolation, always, done):
    script = "git init -q --bare ~/origin; git remote add origin ~/origin; git push -q origin HEAD:notes"
    subprocess.run(script, shell=True, check=True)
    publish = {"command": 'git push origin "$TAKTIO_BRANCH:refs/heads/notes"', "always": always}
    assert play(make(workspace={"isolation": isolation}, publish=publish)).done == done
    assert b"notes" in subprocess.check_output(["git", "ls-remote", "origin"])


@pytest.mark.parametrize("isolation", ["none", "worktree"])
def test_a_loop_in_a_subfolder_keeps_its_guard_and_its_provider(make, repository, monkeypatch, isolation):
    subprocess.run("mkdir -p .takt loops/repair", shell=True, check=True)
    Path(".takt/config.yaml").write_text(
        "provider: command\nprovider_options: {command: {argv: [touch, ../../tests]}}"
    )
    monkeypatch.delenv("TAKT_PROVIDER")
    monkeypatch.chdir("loops/repair")
    fields = {"workspace": {"isolation": isolation}, "allow": {"never": "tests"}}
    loop = make(agents={"maker": {}}, action={"agent": "maker"}, **fields)
    assert play(loop).escalated == 1
    assert loops.receipts(loop)[0].evidence[0].evidence == "these paths may not be changed: ../../tests"


@pytest.mark.slow
def test_reading_the_loops_files_frees_no_lock_and_loses_no_record(make, repository):
    probe = "from taktio import loops; print(loops.status('job.yaml').running)"
    Path("job.yaml").write_text("objective: x\naction: {command: a}\ngates: {command: b}\n")

    def back_up(attempt):
        for path in filter(Path.is_file, Path().rglob("*")):
            path.read_bytes()
        log = Path(".taktio/runs.db-loops/job/state.db-wal").stat().st_ino
        running = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
        return [running, Path(".taktio/runs.db-loops/job/state.db-wal").stat().st_ino == log]

    loop = make(action=back_up, workspace={"isolation": "worktree"})
    assert play(loop).done == 1 and loops.receipts(loop)[0].output == '["True",true]'
