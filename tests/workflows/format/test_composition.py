"""Calls, parameters and fragments."""

import pytest

from taktio.workflows.format import lookup

DONE = [{"condition": "COMPLETE", "next": "COMPLETE"}]
POLICIES = {"type": "facet_ref[]", "facet_kind": "policy"}


def callee(project, name, *steps, top=None, **interface):
    steps = [{"name": f"s{n}", "rules": DONE} | step for n, step in enumerate(steps)]
    document = {"name": name, "subworkflow": {"callable": True} | interface, "steps": steps}
    project.write(f".takt/workflows/{name}.yaml", document | (top or {}))


def call(project, name, top=None, **fields):
    return project.step(top, call=name, **{"rules": DONE} | fields).workflow


def test_arguments_are_forwarded_and_spliced(project):
    callee(project, "inner", {"policy": ["A 1", {"$param": "p"}]}, params={"p": POLICIES})
    params = {"p": POLICIES, "to": {"type": "workflow_ref", "default": "inner"}}
    callee(
        project, "outer", {"call": {"$param": "to"}, "args": {"p": [{"$param": "p"}, "C 3"]}}, params=params
    )
    outer = call(project, "outer", {"policies": {"mine": "B 2"}}, args={"p": ["mine"]})
    assert [facet.text for facet in outer.steps[0].workflow.steps[0].policies] == ["A 1", "B 2", "C 3"]


def test_callees_inherit(project):
    for name in "ab":
        project.write(f".takt/workflows/rules/{name}.md", name)
    callee(project, "inner", {})
    callee(
        project, "outer", {"call": "./inner.yaml", "vars": {"y": 2}}, top={"all_steps": {"rules": ["b", "a"]}}
    )
    top = {"all_steps": {"rules": ["a"]}, "workflow_config": {"provider": "codex"}}
    inner = call(project, "outer", top, vars={"x": "1", "y": "1"}, overrides={"model": "m"}).steps[0].workflow
    assert [rule.text for rule in inner.shared_rules] == ["a", "b"]
    assert inner.vars == {"x": "1", "y": "2"}
    assert (inner.steps[0].workflow_target.provider, inner.steps[0].workflow_target.model) == ("codex", "m")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs a value for its parameter 'who'"),
        ({"args": {"whom": "x"}}, "Did you mean 'who'"),
        ({"args": {"who": ["x"]}}, "is one facet_ref, found a list"),
        ({"args": {"who": {"$param": "x"}}}, "declares no parameter 'x'"),
        ({"args": {"who": "x"}, "rules": [{"condition": "redoo", "next": "s"}]}, "Did you mean 'redo'"),
    ],
)
def test_bad_calls(project, fields, message):
    params = {"who": {"type": "facet_ref", "facet_kind": "persona"}}
    callee(project, "c", {"persona": {"$param": "who"}}, params=params, returns=["redo"])
    assert message in project.refusal(call, project, "c", **fields)


def test_a_parameter_must_fit_its_field(project):
    callee(project, "c", {"persona": {"$param": "p"}}, params={"p": POLICIES | {"default": []}})
    assert "takes a persona parameter" in project.refusal(call, project, "c")


def test_only_callable_workflows_are_called(project):
    assert "is not callable" in project.refusal(call, project, "review")


def test_call_depth_and_cycles(project):
    for n in range(4):
        callee(project, f"c{n}", {"call": f"c{n + 1}"})
    callee(project, "c4", {})
    assert len(list(call(project, "c1").tree())) == 4
    assert "over the limit of 5 deep" in project.refusal(call, project, "c0")
    callee(project, "c4", {"call": "c3"})
    assert "cycle: w -> c3 -> c4 -> c3" in project.refusal(call, project, "c3")


def test_calls_cannot_multiply_without_limit(project, monkeypatch):
    monkeypatch.setitem(lookup.LIMITS, "steps", 100)
    for n in range(3):
        callee(project, f"c{n}", *[{"call": f"c{n + 1}"}] * 20)
    callee(project, "c3", {})
    assert "over the limit of 100 steps" in project.refusal(call, project, "c0")


def test_fragments_merge(project):
    project.write("~/steps/base.yaml", {"tags": ["a", "b"], "edit": True, "team_leader": {"timeout_ms": 5}})
    project.write(".takt/steps/mid.yaml", {"uses": "base", "name": "m", "team_leader": {"max_parts": 2}})
    step = project.step(uses="mid", tags=["c"])
    assert (step.name, step.tags, step.edit) == ("s", ("c",), True)
    assert (step.team.timeout_ms, step.team.max_concurrency) == (5, 2)
    workflow = project.workflow({"name": "w", "steps": [{"uses": n, "rules": DONE} for n in ("mid", "base")]})
    assert [step.name for step in workflow.steps] == ["m", "base"]


def test_rules_are_shared_out_to_a_parallel_fragment(project):
    project.write(".takt/steps/pair.yaml", {"parallel": [{"name": "a"}, {"name": "b"}]})
    rules = {
        "self": [{"condition": "all(x, y)", "next": "COMPLETE"}],
        "parallel": {"a": [{"condition": "x"}]},
    }
    assert "'b' has no rules" in project.refusal(project.step, uses="pair", rules=rules)
    rules["parallel"]["b"] = [{"condition": "y"}]
    assert [sub.rules[0].condition.text for sub in project.step(uses="pair", rules=rules).steps] == ["x", "y"]


@pytest.mark.parametrize(
    ("fragment", "message"),
    [
        ({"rules": DONE}, "cannot hold `rules`"),
        ({"uses": "f"}, "cycle: f -> f"),
        ({"uses": "above"}, "'above' was not found"),
        ({"policy": {"$param": "p"}}, "declares no parameter"),
        ({"params": {"p": POLICIES}}, "needs a value"),
        ({"call": "default"}, "from outside the project"),
        ({"allow_git_commit": True}, "from outside the project"),
        ({"edit": "perhaps"}, "f.yaml:2: steps[0].edit: expected true or false"),
    ],
)
def test_bad_fragments(project, fragment, message):
    project.write(".takt/steps/above.yaml", {"edit": True})
    project.write("~/steps/f.yaml", fragment)
    assert message in project.refusal(project.step, uses="f")


def test_a_projects_own_fragment_may_allow_commits(project):
    project.write(".takt/steps/f.yaml", {"allow_git_commit": True})
    assert project.step(uses="f").allow_git_commit


def test_parameters_cannot_double_without_limit(project):
    for n in range(12):
        doubled = {"p": [{"$param": "p"}] * 2}
        project.write(
            f".takt/steps/f{n}.yaml", {"params": {"p": POLICIES}, "uses": f"f{n + 1}", "with": doubled}
        )
    assert "1,000 items" in project.refusal(project.step, uses="f0", **{"with": {"p": ["x"]}})
