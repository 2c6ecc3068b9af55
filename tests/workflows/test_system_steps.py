"""System steps, on real repositories and a stand-in for gh."""

import json
from pathlib import Path

import pytest

from taktio.agents import Mock
from tests.workflows.conftest import writes

PULL = {"number": 5, "title": "T", "headRefName": "takt/x", "baseRefName": "main", "author": {"login": "bot"}}


def system(name, then, **keys):
    return {"name": name, "kind": "system", "rules": [{"condition": "when(true)", "next": then}], **keys}


def effects(owner, *entries, **options):
    """The result of each, from one step."""
    owner.workflow(system("s", "COMPLETE", effects=entries), name="s")
    return owner.events(owner.run("s", **options), "effect")


def test_inputs_reach_rules_and_prompts_and_selections_take_turns(owner):
    managed = PULL | {"body": "<!-- takt:managed -->"}
    others = [PULL | {"number": 7}, managed | {"number": 8, "isCrossRepository": True}]
    owner.gh.answers(
        "pr list", [managed, managed | {"number": 6}, *others, PULL | {"number": 9, "headRefName": "main"}]
    )
    titles = "Slow parser", "The parser is wrong", "Parser docs"
    issues = [
        {"number": n, "title": t, "labels": [{"name": "Regression"}] * (n < 3)}
        for n, t in enumerate(titles, 1)
    ]
    owner.gh.answers("issue list", issues)
    where = {"head_branch": "takt/*", "managed_by_takt": True, "same_repository": True}
    inputs = [
        {"type": f"{name}_context", "as": name} for name in ("task", "branch", "pr", "issue", "task_queue")
    ]
    inputs += [{"type": f"pr_{name}", "as": name, "where": where} for name in ("list", "selection")]
    inputs += [
        {"type": "issue_selection", "as": "one"},
        {"type": "issue_list", "as": "rest", "exclude_selected_from": "one"},
    ]
    shown = "selection.number list.length pr.number branch.name task_queue.pending_count issue.exists"
    rules = [
        {"condition": "when(context.s.one.number == 1)", "next": "COMPLETE"},
        {"condition": "when(true)", "next": "a"},
    ]
    owner.workflow(
        system("s", "a", system_inputs=inputs) | {"rules": rules},
        owner.step(
            "a",
            "ok>s",
            instruction=" ".join(f"{{context:s.{path}}}" for path in shown.split()) + "\n{context:s.rest}",
        ),
        name="s",
    )
    assert owner.type("add", "-w", "w", "x") == 0
    assert owner.run("s").steps == ["s", "a", "s", "a", "s"]
    first, second = (prompt.partition("## Instruction\n")[2].split("\n") for prompt in owner.prompts())
    assert (first[0], second[0]) == ("6 2 9 main 1 false", "5 2 9 main 1 false")
    assert json.loads(first[1])[0] == {
        "number": 2,
        "category_codes": ["bug"],
        "related_open_issue_numbers": [1],
        "related_open_issue_count": 1,
        "duplicate_candidate": True,
        "max_related_issue_overlap_score": 6,
        "selected_issue_overlap_score": 1,
        "selected_issue_duplicate_candidate": True,
    }


@pytest.mark.slow
def test_a_planned_task_gets_an_issue_a_base_and_a_managed_pull_request(owner):
    owner.write(".takt/schemas/next.json", {"type": "object"})
    planned = {"title": "Add f", "summary": "S", "goals": ["G"], "acceptance_criteria": [], "labels": ["bug"]}
    enqueue = {"type": "enqueue_task", "mode": "new", "workflow": "w", "task": "{structured:p.task_markdown}"}
    enqueue |= {
        "issue": "{structured:p.issue}",
        "worktree": {"enabled": True, "auto_pr": True, "managed_pr": True},
    }
    enqueue["base_branch"] = {"name": "improve", "create_if_missing": {"from": "main", "push": True}}
    owner.workflow(
        owner.step("p", "ok>s", structured_output={"schema_ref": "next"}),
        system("s", "COMPLETE", effects=[enqueue]),
        name="s",
    )
    owner.gh.answers("issue create", "http://127.0.0.1/o/r/issues/12\n")
    owner.script(("p", "", {"structured_output": planned | {"issue": {"create": True}}}))
    (result,) = owner.events(owner.run("s"), "effect")
    assert (result["success"], result["issueNumber"]) == (True, 12)
    assert "--title=Add f --body-file - --label=bug" in owner.gh.log()
    (again,) = effects(
        owner, {"type": "enqueue_task", "mode": "new", "workflow": "w", "task": "x", "issue_number": 12}
    )
    assert (again["success"], again["failed"], again["duplicate"]) == (False, False, True)
    owner.script(("a", "done", writes("f")))
    assert owner.type("run") == 0 and "- G" in owner.prompts("a")[0]
    assert "--head takt/" in owner.gh.log() and "--base improve" in owner.gh.log()
    assert owner.gh.log().endswith("Closes #12\n\n<!-- takt:managed -->\n")


def test_a_retry_repeats_no_effect_and_a_second_visit_does(owner):
    comment = {"type": "comment_pr", "pr": 5, "body": "Hello"}
    enqueue = {"type": "enqueue_task", "mode": "new", "workflow": "w", "task": "x"}
    owner.gh.answers("pr view", PULL)
    owner.workflow(
        system("s", "s", effects=[comment, enqueue, {"type": "close_pr", "pr": "{context:s.gone}"}]), name="s"
    )
    failed = owner.run("s")
    assert failed.reason == "bad_condition"
    owner.gh.answers("pr view", PULL | {"comments": [{"body": owner.gh.log()}]})
    owner.workflow(system("s", "s", effects=[comment, enqueue]), name="s", max_steps=2)
    assert owner.run("s", retry_of=failed.run_id).steps == ["s", "s"]
    assert owner.gh.log().count("pr comment") == len(list(Path(".taktio/tasks").iterdir())) == 2


@pytest.mark.parametrize(("verb", "state"), [("merge", "MERGED"), ("close", "CLOSED")])
def test_a_pull_request_is_ended_once_and_a_failure_is_a_result(owner, verb, state):
    effect = {"type": f"{verb}_pr", "pr": 5}
    assert effects(owner, effect)[0]["failed"]
    for now in "OPEN", state:
        owner.gh.answers("pr view", PULL | {"state": now})
        assert effects(owner, effect)[0]["success"] and owner.gh.log().count(f"pr {verb} 5") == 1


@pytest.mark.slow
def test_a_pull_request_is_synced_with_its_base_and_an_agent_resolves_conflicts(owner):
    def outcome(kind):
        (result,) = effects(owner, {"type": kind, "pr": 5})
        assert not list(Path(".taktio/worktrees").iterdir())
        return result["success"], result["failed"], result["conflicted"]

    owner.gh.answers("pr view", PULL)
    for branch in "takt/x", "main":
        owner.write("f", branch)
        owner.commit()
        owner.git("push", "-q", "origin", f"HEAD:{branch}")
        owner.git("reset", "-q", "--hard", "HEAD~")
    assert outcome("sync_with_root") == (False, False, True)
    assert outcome("resolve_conflicts_with_ai") == (False, True, True)
    assert owner.git("-C", "../remote.git", "show", "takt/x:f") == "takt/x"
    owner.script(("default", "done", writes("f", "both")))
    assert outcome("resolve_conflicts_with_ai") == outcome("sync_with_root") == (True, False, False)
    assert owner.git("-C", "../remote.git", "show", "takt/x:f") == "both"
    assert owner.git("-C", "../remote.git", "merge-base", "--is-ancestor", "main", "takt/x") == ""


def test_a_task_that_a_run_on_a_provider_object_queues_follows_the_settings(owner):
    effects(owner, {"type": "enqueue_task", "mode": "new", "workflow": "w", "task": "x"}, provider=Mock([]))
    (file,) = Path(".taktio/tasks").iterdir()
    assert "provider" not in json.loads(file.read_text())["request"]
