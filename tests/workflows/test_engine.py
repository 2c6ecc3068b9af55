"""Routing beyond the recorded cases."""

import json
from pathlib import Path

import pytest

from taktio import Event, workflows
from taktio.agents import Mock
from taktio.durable import Parked, Store

ERROR = {"status": "error", "error": "boom"}


def answer(persona, **output):
    return {"persona": persona, "content": "", "structured_output": output}


def panel(bench, *routes, **fields):
    subs = [bench.step(name, "ok") for name in "ab"]
    return bench.step("panel", *routes, **{"parallel": subs, "concurrency": 1, **fields})


def test_an_empty_reply_is_nudged_then_tried_afresh_then_fails(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.script(("a", ""), ("a", " "), ("a", "at last"))
    assert bench.run().reply == "at last"
    first, nudge, afresh = bench.prompts()
    assert first == afresh and "empty" in nudge
    bench.script(*[("a", "")] * 3)
    assert bench.run().reason == "agent_error"


def test_reports_are_the_evidence_and_reach_later_steps(bench):
    reports = {
        "report": [{"name": "sub/r.md", "format": "Use a table"}, {"name": "x.md", "use_judge": False}]
    }
    bench.workflow(
        bench.step("a", "yes>b", "no>ABORT", output_contracts=reports),
        bench.step("b", "ok>COMPLETE", instruction="Read {report:sub/r.md} and {report:none.md}"),
    )
    bench.script(("a", "WORK"), ("a", ""), ("a", "REPORT {task}"), ("a", "ASIDE"), 1)
    result = bench.run()
    (judged,) = bench.prompts("conductor")
    assert "REPORT" in judged and "WORK" in judged and "ASIDE" not in judged
    assert "WORK" in bench.prompts("a")[2]  # The retry is a new conversation, so it is told what was done.
    assert "Read REPORT {task}\n and (The report none.md has not been written.)" in bench.prompts("b")[0]
    assert result.reports == ["sub/r.md", "x.md"]
    assert Path(result.folder, "reports/sub/r.md").read_text() == "REPORT {task}\n"


def test_a_step_goes_on_without_a_report_that_it_cannot_get(bench):
    bench.workflow(
        bench.step("a", "yes>COMPLETE", "no>ABORT", output_contracts={"report": [{"name": "r.md"}]})
    )
    bench.script(("a", "WORK"), ("a", ""), ("a", "", ERROR), 1)
    result = bench.run()
    assert (result.status, result.reports) == ("completed", [])
    assert "WORK" in bench.prompts("conductor")[0]


def test_a_long_reply_is_cut_and_its_copy_is_there_to_read(bench):
    bench.workflow(bench.step("../a", "ok>b", persona="a"), bench.step("b", "ok>COMPLETE"))
    bench.script(("a", "x" * 3000))
    (copy,) = Path(bench.run().folder, "context/replies").iterdir()
    assert copy.read_text() == "x" * 3000
    assert str(copy) in bench.prompts("b")[0] and "x" * 2001 not in bench.prompts("b")[0]


def test_task_and_replies_are_never_expanded(bench):
    text = "{task} {report:r.md} {structured:no.such} {{include:policies/x}} $(touch pwned) `id` ${HOME}"
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>COMPLETE"))
    bench.script(("a", text))
    assert bench.run(task=text).status == "completed"
    assert bench.prompts("b")[0].count(text) == 2


@pytest.mark.parametrize("output", [None, {"score": "high"}])
def test_missing_or_invalid_structured_output_aborts(bench, output):
    bench.write(".takt/schemas/g.json", {"type": "object", "properties": {"score": {"type": "integer"}}})
    bench.workflow(bench.step("a", "ok>COMPLETE", structured_output={"schema_ref": "g"}))
    bench.script(("a", "prose", {"structured_output": output}))
    result = bench.run()
    assert (result.reason, result.agent_calls) == ("agent_error", ["a"])


def test_a_condition_on_missing_state_aborts(bench):
    bench.workflow(bench.step("a", "when(structured.a.x == 1)>COMPLETE"))
    assert bench.run().reason == "bad_condition"


def test_a_sub_step_error_is_retried_once_and_then_fails_the_group(bench):
    bench.workflow(panel(bench, 'all("ok")>COMPLETE'))
    bench.script(("a", "", ERROR), ("a", "A"), ("b", "B"))
    assert bench.run().reply == "## a\nA\n\n## b\nB"
    bench.script(("a", "", ERROR), ("a", "", ERROR))
    result = bench.run()
    assert (result.reason, result.agent_calls) == ("agent_error", ["a", "a", "b"])


def test_errors_can_be_routed_but_not_for_a_fourth_round(bench):
    bench.workflow(panel(bench, 'any("error")>panel', 'all("ok")>COMPLETE'))
    bench.script(*[("a", "", ERROR)] * 6)
    assert bench.run().steps == ["panel"] * 4
    bench.script(*[("a", "", ERROR)] * 8)
    result = bench.run()
    assert (result.reason, result.steps) == ("agent_error", ["panel"] * 4)


def test_sub_steps_run_at_the_same_time(bench):

    arrived = {"a": Event(), "b": Event()}

    async def meet(ask):
        arrived[ask.name].set()
        await arrived["b" if ask.name == "a" else "a"].wait()
        return "met"

    bench.workflow(panel(bench, 'all("ok")>COMPLETE', concurrency=2))
    assert bench.run(provider=Mock(meet)).status == "completed"


@pytest.mark.parametrize(("mode", "second"), [("replace", ["y"]), ("cumulative", ["x", "y"])])
def test_dynamic_parallel(bench, mode, second):
    pool = [bench.step(name, "ok", description=f"about {name}") for name in "xy"]
    parallel = {"fixed": [bench.step("f", "ok")], "pool": pool, "selection": {"mode": mode}}
    bench.workflow(bench.step("p", 'all("ok")>p', parallel=parallel, concurrency=1), max_steps=3)
    name = "dynamic-parallel-selector"
    bench.script(*(answer(name, selected_ids=[pick], rationale="") for pick in ("x", "y", "z")))
    result = bench.run()
    assert result.agent_calls == [name, "f", "x", name, "f", *second, name]
    assert "unknown id 'z'" in result.error and "- x: about x" in bench.prompts(name)[0]


def test_dynamic_facets_add_only_what_was_picked(bench):
    pool = {"candidates": [{"id": id, "description": id, "policy": f"Mind the {id}."} for id in ("ui", "db")]}
    step = bench.step("a", "ok>COMPLETE", dynamic_facets={"pool": "p"})
    bench.workflow(step, facet_pools={"p": pool})
    bench.script(answer("dynamic-facet-selector", selected_ids=["db"], rationale="r"))
    assert bench.run().agent_calls == ["dynamic-facet-selector", "a"]
    assert "Mind the db." in bench.prompts("a")[0] and "Mind the ui." not in bench.prompts("a")[0]


def test_a_step_whose_prompt_cannot_be_made_has_not_started(bench):
    pool = {"p": {"candidates": [{"id": "ui", "description": "d", "policy": "Mind it."}]}}
    bench.workflow(bench.step("a", "ok>COMPLETE", dynamic_facets={"pool": "p"}), facet_pools=pool)
    bench.script(answer("dynamic-facet-selector", selected_ids=["ui", "ui"], rationale=""))
    result = bench.run()
    assert result.steps == [] and "twice" in result.error
    bench.workflow(bench.step("a", "ok>COMPLETE", instruction="Use {structured:b.n}"))
    result = bench.run()
    assert (result.reason, result.steps) == ("bad_condition", [])


def test_a_failed_selector_or_callee_is_not_a_sub_steps_error(bench):
    pool = {"p": {"candidates": [{"id": "ui", "description": "d", "policy": "Mind it."}]}}
    bench.workflow(bench.step("in", "ok>COMPLETE"), name="child", subworkflow={"callable": True})
    bench.script(("in", "", ERROR))
    for sub, calls in (
        (bench.step("b", "ok", dynamic_facets={"pool": "p"}), ["dynamic-facet-selector"]),
        (bench.step("b", "COMPLETE", call="child"), ["a", "in"]),
    ):
        group = bench.step("p", 'any("error")>COMPLETE', parallel=[bench.step("a", "ok"), sub], concurrency=1)
        bench.workflow(group, facet_pools=pool)
        result = bench.run()
        assert (result.status, result.agent_calls) == ("failed", calls)


def test_sub_steps_at_once_take_a_scenarios_verdicts_in_file_order(bench):
    subs = [bench.step(name, "yes", "no", edit=False) for name in "abcdef"]
    bench.workflow(bench.step("p", 'all("yes", "no", "no", "yes", "no", "yes")>COMPLETE', parallel=subs))
    bench.script(1, 2, 2, 1, 2, 1)
    result = bench.run()
    assert (result.status, result.agent_calls) == ("completed", [*"abcdef", *["conductor"] * 6])


def parts(*ids):
    return [{"id": id, "title": f"T{id}", "instruction": f"Do {id}"} for id in ids]


def progress(*ids, done=False, cancel=()):
    return answer("boss", done=done, reasoning="", cancelPartIds=cancel, parts=parts(*ids))


def team_of(bench, **keys):
    team = {"persona": "boss", "part_persona": "hand", **keys}
    bench.workflow(bench.step("t", "ok>COMPLETE", team_leader=team), max_steps=1)


def test_a_leader_hears_of_each_success_and_the_team_costs_one_unit(bench):
    team_of(bench, max_concurrency=1)
    bench.script(
        answer("boss", parts=parts("1", "2", "spare")),
        progress("2", "3", cancel=["spare"]),
        progress(done=True),
        *[("hand", "one"), ("hand", "", ERROR), ("hand", "three")],
    )
    result = bench.run()
    assert result.agent_calls == ["boss", "hand", "boss", "hand", "hand", "boss"]
    assert result.status == "completed" and all(word in result.reply for word in ("one", "boom", "three"))
    assert "Do 3" in bench.prompts("hand")[2] and "boom" in bench.prompts("boss")[2]


def test_a_leader_cancels_a_running_part_and_a_replay_agrees(bench):
    rules = [{"condition": "ask", "requires_user_input": True}, {"condition": "ok", "next": "COMPLETE"}]
    team = bench.step("t", "ok>q", team_leader={"persona": "boss", "part_persona": "hand"})
    bench.workflow(team, bench.step("q", rules=rules))
    hands = ("hand", "", {"wait_for_abort": True}), ("hand", "two")
    bench.script(answer("boss", parts=parts("1", "2")), *hands, progress(done=True, cancel=["1"]), 1, 2)
    with pytest.raises(Parked):
        bench.run(run_id="r")
    with Store(".taktio/runs.db") as store:
        store.approve("r")
    assert bench.run(run_id="r").agent_calls == ["boss", "hand", "hand", "boss", *["q", "conductor"] * 2]
    assert len(bench.prompts("boss")) == 2 and "Do 1" not in bench.prompts("q")[0]


def test_a_bad_split_is_asked_for_three_times_and_may_be_a_list_in_text(bench):
    team_of(bench, initial_max_parts=1)
    bad = ("boss", "prose"), answer("boss", parts=parts("1", "2"))
    bench.script(*bad, ("boss", f"```json\n{json.dumps(parts('1'))}\n```"))
    assert bench.run().agent_calls == ["boss"] * 3 + ["hand", "boss"]
    assert "found ['1', '2']" in bench.prompts("boss")[2]
    bench.script(*bad)
    assert "could not split" in bench.run().error


def test_a_part_that_runs_out_of_time_can_fail_the_team(bench):
    team = {"persona": "boss", "part_persona": "hand", "timeout_ms": 300, "fail_on_part_error": True}
    bench.workflow(bench.step("t", "ok>COMPLETE", team_leader=team))
    bench.script(answer("boss", parts=parts("1", "2")), ("hand", "", {"wait_for_abort": True}))
    assert "part 1: Failed: it took over 0.3 s" in bench.run().error


def test_completion_retry_sends_the_work_back_with_the_gaps(bench):
    judge = "review-completion-judge"
    bench.workflow(bench.step("a", "ok>COMPLETE", completion_retry={"retry_instruction": "Look once more."}))
    bench.script(
        ("a", "first"),
        answer(judge, complete=False, reason="r", missing_obligations=[{"path": "x.py", "reason": "unread"}]),
        ("a", "second"),
        answer(judge, complete=True, reason="r", missing_obligations=[]),
    )
    result = bench.run()
    assert (result.reply, result.agent_calls) == ("second", ["a", judge, "a", judge])
    assert bench.prompts("a")[1] == "Look once more.\n- x.py: unread"


def test_a_completion_verdict_that_names_no_gap_sends_nothing_back(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", completion_retry={"retry_instruction": "Look once more."}))
    bench.script(answer("review-completion-judge", complete=False, reason="r", missing_obligations=[]))
    assert bench.run().agent_calls == ["a", "review-completion-judge"]


SCHEMA = {"structured_output": {"schema_ref": "any"}}
REPORTS = {"output_contracts": {"report": [{"name": "r.md"}, {"name": "s.md"}]}}
TWO = {"rules": [{"condition": "yes", "next": "COMPLETE"}, {"condition": "no", "next": "ABORT"}]}
EMPTY, FAILS, JUDGE_FAILS = ("a", ""), ("a", "", ERROR), ("conductor", "", ERROR)


@pytest.mark.parametrize(
    ("fields", "script", "reason", "calls"),
    [
        (REPORTS, [("a", "work"), EMPTY, EMPTY], None, "a a a"),
        (SCHEMA, [EMPTY, answer("a", n=1)], None, "a a"),
        (SCHEMA, [("a", '{"n": 1}')], "agent_error", "a"),
        (TWO, [JUDGE_FAILS, JUDGE_FAILS], "agent_error", "a conductor conductor"),
        (TWO, [9, 1], "agent_error", "a conductor conductor"),
        (TWO, [9, answer("conductor", content="[a:1]")], None, "a conductor conductor"),
        (TWO, [answer("conductor", step=2), ("conductor", "[A:1]")], None, "a conductor conductor"),
    ],
)
def test_poor_replies_cost_the_calls_that_they_do_in_takt(bench, fields, script, reason, calls):
    bench.write(".takt/schemas/any.json", {"type": "object"})
    bench.workflow(bench.step("a", "ok>COMPLETE", **fields))
    bench.script(*script)
    result = bench.run()
    assert (result.reason, result.agent_calls) == (reason, calls.split())


@pytest.mark.parametrize(
    ("script", "reason"),
    [([EMPTY] * 3, "agent_error"), ([EMPTY, FAILS], None), ([FAILS, EMPTY, EMPTY], "agent_error")],
)
def test_a_sub_step_has_three_work_calls_in_all_and_may_have_no_rules(bench, script, reason):
    subs = [bench.step("a", "ok"), bench.step("b")]
    bench.workflow(bench.step("p", 'all("ok")>ABORT', 'any("ok")>COMPLETE', parallel=subs, concurrency=1))
    bench.script(*script)
    result = bench.run()
    assert (result.reason, result.agent_calls) == (reason, ["a", "a", "a", "b"])


def test_a_callee_has_its_own_reports_and_sees_its_callers(bench):
    report = {"report": [{"name": "r.md"}]}
    inner = bench.step("in", "ok>COMPLETE", instruction="{report:r.md} {var:v}", output_contracts=report)
    bench.workflow(inner, name="child", subworkflow={"callable": True})
    call = bench.step("c", "COMPLETE", call="child", vars={"v": "VALUE"})
    bench.workflow(
        bench.step("a", "ok>p", output_contracts=report),
        bench.step("p", 'all("COMPLETE")>COMPLETE', parallel=[call]),
    )
    bench.script(("a", "SECRET REPLY"), ("a", "OUTER"), ("in", "done"), ("in", "INNER"))
    result = bench.run()
    prompt = bench.prompts("in")[0]
    assert "OUTER\n VALUE" in prompt and "SECRET REPLY" not in prompt
    assert result.steps == ["a", "p", "in"]
    assert [Path(result.folder, "reports", name).read_text() for name in result.reports] == [
        "OUTER\n",
        "INNER\n",
    ]


def test_a_call_that_loops_on_an_exhausted_budget_ends(bench):
    bench.workflow(bench.step("in", "ok>in"), name="child", subworkflow={"callable": True})
    bench.workflow(bench.step("c", "COMPLETE>COMPLETE", "ABORT>c", call="child"), max_steps=2)
    result = bench.run()
    assert (result.reason, result.steps) == ("max_steps", ["in", "in"])


def test_a_loop_judge_that_fails_leaves_the_route_alone(bench):
    judge = {"persona": "j", "rules": [{"condition": "stuck", "next": "ABORT"}]}
    monitor = {"cycle": ["a", "b"], "threshold": 1, "judge": judge}
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>a"), loop_monitors=[monitor])
    bench.script(("j", "", ERROR))
    assert bench.run().steps == ["a", "b", "_loop_judge_a_b"] * 2
    monitor["judge"] = {"persona": "j", **TWO}
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>a"), loop_monitors=[monitor])
    bench.script(JUDGE_FAILS, JUDGE_FAILS)  # Its work was done, so there is no route to fall back on.
    assert bench.run().steps == ["a", "b", "_loop_judge_a_b"]


def test_a_loop_judge_may_ask_a_person_and_may_return(bench):
    rules = [{"condition": "unsure", "requires_user_input": True}, {"condition": "stuck", "return": "stuck"}]
    monitor = {"cycle": ["a", "b"], "threshold": 1, "judge": {"persona": "j", "rules": rules}}
    top = {"loop_monitors": [monitor], "subworkflow": {"callable": True, "returns": ["stuck"]}}
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>a"), **top)
    bench.script(1, 2)
    with pytest.raises(Parked):
        bench.run(run_id="r")
    with Store(".taktio/runs.db") as store:
        store.approve("r", note="Give up")
    assert bench.run(run_id="r").returned == "stuck" and "Give up" in bench.prompts("j")[1]


def test_blocked_and_a_step_for_people_abort_an_unattended_run(bench):
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>COMPLETE", requires_user_input=True))
    assert (bench.run().reason, bench.run(interactive=True).status) == ("user_input", "completed")
    bench.script(("a", "need a key", {"status": "blocked"}))
    assert bench.run().error == "the step 'a' is blocked: need a key"


def test_the_run_folder_can_be_read(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.script(("a", "All done."))
    result = bench.run(run_id="../odd id")
    folder = Path(result.folder)
    assert folder.parent == bench.root / ".taktio/runs"
    assert json.loads((folder / "meta.json").read_text())["status"] == "completed"
    assert "## 1. a\n\n### Reply of a\n\nAll done." in (folder / "trace.md").read_text()
    assert "the persona 'a'" in bench.events(result, "workflow_start")[0]["warnings"][0]


@pytest.mark.parametrize(
    ("options", "scenario", "message"),
    [
        ({"provider": "cluade"}, "[]", "Did you mean 'claude'"),
        ({"provider": "openai"}, "[]", "needs a model"),
        ({}, '[{"persona": "a"}]', "missing required field `content`"),
        ({}, '[{"content": "", "file_writes": [{"path": "../x", "content": ""}]}]', "outside the working"),
        ({"retry_of": "nothing"}, "[]", "nothing to retry"),
        ({"directory": "absent"}, "[]", "not a folder"),
        ({"task": " \n"}, "[]", "the task is empty"),
        ({"task": "x" * 2**21}, "[]", "the limit is 1 MiB"),
    ],
)
def test_what_cannot_run_is_refused_first_and_leaves_nothing(bench, options, scenario, message):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(bench.write("s.json", scenario)))
    with pytest.raises(ValueError if "task" in options else workflows.WorkflowError, match=message):
        bench.run(**options)
    assert not (bench.root / ".taktio").exists()


def test_a_report_cannot_follow_a_link_out_of_its_folder(bench):

    def plant(ask):
        link = bench.root / ".taktio/runs/r/reports/r.md"
        if not link.is_symlink():
            link.symlink_to(bench.outside / "target")
        return "text"

    bench.workflow(bench.step("a", "ok>COMPLETE", output_contracts={"report": [{"name": "r.md"}]}))
    result = bench.run(provider=Mock(plant), run_id="r")
    assert result.status == "failed" and "leaves the report folder" in result.error
    assert not (bench.outside / "target").exists()
