"""A project that was set up for takt: its facets, its queue, and the commands that its users type."""

import json
import os
from pathlib import Path

import pytest

from taktio import workflows
from tests.workflows.conftest import writes


def install_takt(bench, package):
    bench.write(f"{package}/builtins/en/facets/instructions/mend-it.md", "# Mending\nMend the {report} file.")
    step = {"name": "a", "instruction": "mend-it", "rules": [{"when": "true", "next": "COMPLETE"}]}
    bench.write(f"{package}/builtins/en/workflows/theirs.yaml", {"name": "theirs", "steps": [step]})
    return bench.write(f"{package}/bin/takt", "")


@pytest.mark.parametrize("where", ["npm", "pnpm", "node_modules", "repertoire"])
def test_an_installed_takt_is_found_with_no_setting(bench, where):
    bench.monkeypatch.setenv("PATH", str(bench.outside / "bin"))
    bench.workflow(bench.step("a", "ok>COMPLETE", instruction="mend-it"))
    with pytest.raises(workflows.WorkflowError, match=r"w\.yaml:1: .*npm install -g takt"):
        workflows.load("w")
    if where == "npm":
        (program := install_takt(bench, "../somewhere/takt")).chmod(0o755)
        (bench.outside / "bin").mkdir()
        os.symlink(program, bench.outside / "bin/takt")
    elif where == "pnpm":
        install_takt(bench, "../bin/global/5/node_modules/takt")
        bench.write("../bin/takt", "").chmod(0o755)
    elif where == "node_modules":
        install_takt(bench, "node_modules/takt")
    else:
        bench.write("../home/.takt/repertoire/@a/b/facets/instructions/mend-it.md", "Mend the {report} file.")
    assert "Mend the {report} file." in workflows.load("w").steps[0].instruction


def test_takts_own_can_be_listed_run_ejected_and_switched_off(owner):
    install_takt(owner, "node_modules/takt")
    owner.write(".takt/facets/instructions/mine.md", "My own")
    assert owner.type("catalog", "instructions") == 0
    rows = [line.split() for line in owner.out.splitlines()]
    assert ["instructions", "mend-it", "takt", "Mending"] in rows and "coder" not in owner.out.split()
    assert ["instructions", "mine", "project", "My", "own"] in rows
    assert owner.type("-w", "theirs", "-t", "x") == 0
    owner.write(".takt/config.yaml", "disabled_builtins: [theirs]")
    assert owner.type("-w", "theirs", "-t", "x") == 1 and "switched off" in owner.err
    assert (owner.type("eject", "theirs"), owner.type("-w", "theirs", "-t", "x")) == (0, 0)


def tasks(owner):
    assert owner.type("list", "--json") == 0
    return json.loads(owner.out)["tasks"]


def test_takts_pending_tasks_run_once_and_its_file_is_left_alone(owner):
    owner.workflow(owner.step("a", "ok>b"), owner.step("b", "ok>COMPLETE"))
    owner.write(".takt/tasks/two/order.md", "Second")
    pending = {
        "status": "pending",
        "workflow": "w",
        "started_at": None,
        "created_at": "2026-01-02T03:04:05.000Z",
    }
    entries = [
        {"name": "one", "content": "First", "branch": "first", "auto_pr": True, "issue": 3, **pending},
        {"name": "two", "task_dir": ".takt/tasks/two", "start_step": "b", "retry_note": "Mind it", **pending},
        {"name": "halfway", "content": "x", "resume_point": {}, **pending},
        {"name": "old", "content": "x", "status": "completed"},
        {"name": "broke", "content": "x", "status": "failed"},
    ]
    before = owner.write(".takt/tasks.yaml", {"tasks": entries}).read_text()
    assert [task["task"] for task in tasks(owner)] == ["First", "Second\n\nMind it"]
    assert "`resume_point`" in owner.err and "'broke' (failed)" in owner.err and "'old'" not in owner.err
    owner.script(("a", "done", writes("f")))
    assert owner.type("run", "--json") == 0
    assert [run["steps"] for run in json.loads(owner.out)["runs"]] == [["a", "b"], ["b"]]
    assert "Closes #3" in owner.gh.log() and owner.git("-C", "../remote.git", "show", "first:f") == "x"
    assert (owner.type("list", "merge", "first"), owner.type("run")) == (0, 0) and len(owner.prompts()) == 3
    assert len(tasks(owner)) == 1 and Path(".takt/tasks.yaml").read_text() == before
    owner.write(".takt/tasks.yaml", before.replace("T03:04:05.000Z", " 03:04:05+00:00"))
    owner.write(".takt/tasks/two/order.md", "")
    assert len(tasks(owner)) == 1
    owner.write(".takt/tasks.yaml", {"tasks": [entries[1] | {"name": "blank", "retry_note": None}]})
    assert owner.type("run") == 1 and "the task is empty" in owner.err


def test_continue_takes_up_the_last_conversation(owner):
    assert owner.type("-w", "w", "-c", stdin="/go\n") == 1 and "no conversation" in owner.err
    owner.write(".takt/config.yaml", {"assistant": {"init_files": ["notes.md"]}})
    owner.write("notes.md", "HOUSE NOTES")
    owner.script(("interactive", "How big?"))
    owner.type("-w", "w", stdin="Make a shed\n")
    owner.script(("interactive", "THE TASK"))
    assert owner.type("-w", "w", "-c", stdin="/go\n") == 0 and "How big?" in owner.err
    turns = json.loads(Path(".taktio/conversation.json").read_text())["turns"]
    assert turns[:2] == [["user", "Make a shed"], ["assistant", "How big?"]] and len(turns) == 4
    assert "THE TASK" in owner.prompts("a")[0] and "HOUSE NOTES" in Path("../prompts.jsonl").read_text()


def test_a_bare_resume_takes_the_last_unfinished_run(owner):
    owner.script(("a", "", {"status": "error"}))
    assert [owner.type("-w", "w", "-t", task) for task in ("first", "second")] == [1, 1]
    owner.script()
    for task in "second", "first":
        assert owner.type("resume", "--json") == 0 and task in json.loads(owner.out)["run_id"]
    assert owner.type("resume") == 1 and "no workflow run is unfinished" in owner.err


def test_ignore_exceed_goes_past_max_steps(owner):
    owner.workflow(owner.step("a", "ok>b"), owner.step("b", "ok>COMPLETE"), max_steps=1)
    assert (owner.type("add", "-w", "w", "x"), owner.type("run", "--ignore-exceed")) == (0, 0)
    assert owner.type("-w", "w", "-t", "x") == 1
    owner.write(".takt/config.yaml", "ignore_exceed: true")
    assert owner.type("-w", "w", "-t", "x") == 0


@pytest.mark.parametrize("how", [[], ["--pipeline"], ["add"]])
@pytest.mark.slow
def test_a_review_is_answered_on_the_pull_requests_branch(owner, how):
    owner.git("push", "-q", "origin", "main:topic")
    pull = {"number": 5, "title": "Add f", "headRefName": "topic", "baseRefName": "main"}
    owner.gh.answers("pr view", pull | {"reviews": [{"body": "Too slow"}]})
    owner.gh.answers("api", {"path": "f", "line": 3, "body": "Rename this"})
    owner.script(("a", "done", writes("f")))
    assert (owner.type(*how, "-w", "w", "--pr", "5"), owner.type("run")) == (0, 0)
    assert "Too slow\n\nOn f:3:\nRename this" in owner.prompts()[0]
    assert owner.git("-C", "../remote.git", "show", "topic:f") == "x"
    owner.gh.answers("pr view", pull | {"headRefName": "release", "isCrossRepository": True})
    assert owner.type(*how, "-w", "w", "--pr", "5") == 2 and "fork" in owner.err


def completed_task(owner):
    owner.script(("a", "done", writes("f", "theirs\n")))
    assert (owner.type("add", "-w", "w", "-b", "work", "Make f"), owner.type("run")) == (0, 0)


@pytest.mark.slow
def test_try_stages_a_task_and_keeps_it(owner):
    completed_task(owner)
    assert owner.type("list", "try") == 0 and owner.git("status", "--porcelain") == "A  f" and tasks(owner)
    owner.write("f", "mine\n")
    owner.commit()
    assert owner.type("list", "try") == 4 and owner.git("status", "--porcelain") == ""


@pytest.mark.slow
def test_sync_brings_a_task_up_to_date_and_an_agent_resolves_conflicts(owner):
    completed_task(owner)
    owner.write("g", "x")
    owner.commit()
    assert (
        owner.type("list", "sync") == 0 and owner.git("show", "work:g") == "x" and len(owner.prompts()) == 1
    )
    owner.write("f", "mine\n")
    owner.commit()
    before = owner.git("rev-parse", "work")
    owner.script(("coder", "I did nothing"))
    assert owner.type("list", "sync") == 4 and "conflicts are left in f" in owner.err
    assert owner.git("rev-parse", "work") == before and tasks(owner)[0]["worktree"] is None
    owner.script(("coder", "Resolved", writes("f", "both\n")))
    assert (owner.type("list", "sync"), owner.type("list", "merge")) == (0, 0)
    assert Path("f").read_text() == "both\n"


@pytest.mark.slow
def test_instructions_follow_up_on_a_tasks_branch(owner):
    completed_task(owner)
    owner.script(("a", "", {"status": "error"}))
    assert owner.type("list", "instruct", "1", "Add g too") == 1 and tasks(owner)[0]["status"] == "failed"
    owner.script(("a", "done", writes("g")))
    assert owner.type("list", "retry") == 0 and tasks(owner)[0]["run_id"].endswith(".3")
    assert "Add g too" in owner.prompts()[-1] and "Make f" in owner.prompts()[-1]
    assert owner.git("log", "--format=%s", "--name-only", "main..work").split("\n")[::3] == [
        "Add g too",
        "Make f",
    ]
