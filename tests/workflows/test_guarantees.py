"""Where we do better on purpose, and what has gone wrong for users of similar tools."""

import json
import os
import sys
from pathlib import Path

import pytest

from taktio import Event, Exec, handle, ops, race
from taktio._guard import sandbox_support
from taktio.agents import Mock, RateLimited, Reply, ToolCall, TransientError
from taktio.durable import Parked, Store

ERROR = {"status": "error", "error": "boom"}


def writes(path, content="x"):
    return {"file_writes": [{"path": path, "content": content}]}


def allow_commands(bench):
    bench.write(
        ".takt/config.yaml",
        {
            "workflow_command_gates": {"custom_scripts": True},
            "workflow_runtime_prepare": {"custom_scripts": True},
            "workflow_mcp_servers": {"stdio": True},
        },
    )


def gate(command, **more):
    return [{"type": "command", "command": command, **more}]


def with_no_waiting(program):
    waits = []
    return Exec(handle(program, {ops.Sleep: lambda op: _skip(op, waits)})), waits


async def _skip(op, waits):
    if op.seconds == 60 or op.seconds > 86_400:  # A tool's timeout, and the run's own budget of time.
        return await op
    waits.append(round(op.seconds))


def test_a_rate_limit_waits_and_resumes_and_a_mention_of_one_does_not(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.script(
        *[("a", "slow down", {"status": "rate_limited"})] * 2, ("a", "Handled 429: rate limit exceeded.")
    )
    result, _ = with_no_waiting(bench.program())
    assert (result.status, result.steps, result.agent_calls) == ("completed", ["a"], ["a"] * 3)
    first, second = (event["seconds"] for event in bench.events(result, "rate_limited"))
    assert 0.5 <= first <= 1 <= second <= 2


def test_a_wait_follows_the_provider_and_keeps_the_tool_calls_before_it(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    write = ToolCall("1", "write", '{"path": "f", "content": "x"}')
    mock = Mock([write, RateLimited("429", retry_after=3600), TransientError("503"), "done"])
    result, waits = with_no_waiting(bench.program(provider=mock))
    assert (result.reply, round(waits[0], -2)) == ("done", 3600)
    assert [message.role for message in mock.asks[-1].messages] == ["user", "assistant", "tool"]


def test_a_provider_that_keeps_failing_ends_the_run(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    result, waits = with_no_waiting(bench.program(provider=Mock([TransientError("503")] * 9)))
    assert (result.reason, len(waits)) == ("agent_error", 3)


def test_a_rate_limit_moves_to_the_next_provider_of_the_chain(bench):
    bench.write(
        ".takt/config.yaml", {"rate_limit_fallback": {"switch_chain": [{"provider": "mock", "model": "b"}]}}
    )
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.script(("a", "", {"status": "rate_limited"}))
    result = bench.run(model="a")
    assert [event["model"] for event in bench.events(result, "agent_call")] == ["a", "b"]
    assert result.status == "completed" and not bench.events(result, "rate_limited")


def test_a_file_for_an_older_release_runs(bench):
    step = bench.step("a", 'ai("It is good")>COMPLETE', 'ai("It is bad")>ABORT', provider="mock", model="old")
    bench.workflow(step | {"provider_options": {"codex": {"network_access": True}}})
    bench.script(1)
    result = bench.run(provider=None)
    assert result.status == "completed" and "1. It is good" in bench.prompts("conductor")[0]
    assert {(e["provider"], e["model"]) for e in bench.events(result, "agent_call")} == {("mock", "old")}


def test_review_and_fix_without_progress_stop_and_escalate(bench):
    bench.script(1, 1, *[2, 1] * 2, 2, 1, ("supervisor", "stuck"), ("supervisor", "Shall I go on?"))
    with pytest.raises(Parked) as parked:
        bench.run("mini", run_id="r")
    assert [wait.text for wait in parked.value.waiting] == ["Shall I go on?"]
    with Store(".taktio/runs.db") as store:
        store.deny("r")
    result = bench.run("mini", run_id="r")
    assert result.steps[2:] == ["review", "fix"] * 2 + ["_loop_judge_review_fix", "escalate"]
    assert result.reason == "user_input"


def test_a_checkpoint_parks_and_the_answer_reaches_the_same_step(bench):
    rules = [
        {"condition": "ask", "next": "ABORT", "requires_user_input": True},
        {"condition": "ok", "next": "COMPLETE"},
    ]
    bench.workflow(bench.step("a", rules=rules))
    bench.script(("a", "Which colour?"), 1, ("a", "Blue it is"), 2)
    with pytest.raises(Parked):
        bench.run(run_id="r")
    assert json.loads(Path(".taktio/runs/r/meta.json").read_text())["status"] == "waiting"
    bench.workflow(bench.step("changed", "ok>ABORT"))  # The run has its own copy.
    with Store(".taktio/runs.db") as store:
        store.approve("r", note="blue {task}")
    result = bench.run(run_id="r")
    assert (result.status, result.steps) == ("completed", ["a", "a"])
    assert len(bench.prompts()) == 4 and "## Answers from the user\nblue {task}" in bench.prompts("a")[1]
    assert bench.run(run_id="r") == result and len(bench.prompts()) == 4


def test_a_retry_repeats_no_finished_step_or_sub_step(bench):
    subs = [bench.step("x", "ok"), bench.step("y", "ok", instruction="{report:r.md}")]
    group = bench.step("p", 'all("ok")>COMPLETE', parallel=subs)
    bench.workflow(bench.step("b", "ok>p"), group, name="child", subworkflow={"callable": True})
    first = bench.step("a", "ok>c", output_contracts={"report": [{"name": "r.md"}]})
    bench.workflow(first, bench.step("c", "COMPLETE>COMPLETE", "ABORT>ABORT", call="child"), max_steps=3)
    bench.script(("a", "work"), ("a", "PLAN"), ("x", "X"), *[("y", "", ERROR)] * 2)
    failed = bench.run()
    assert failed.error == "the step 'y' failed: boom"
    bench.script(("y", "Y"))
    result = bench.run(retry_of=failed.run_id)
    assert (result.status, result.agent_calls, result.reply) == ("completed", ["y"], "## x\nX\n\n## y\nY")
    assert "PLAN" in bench.prompts("y")[-1]


@pytest.mark.parametrize("passes_reply", [True, False])
def test_a_failed_gate_shows_its_output_and_leaves_the_way_to_abort_open(bench, passes_reply):
    allow_commands(bench)
    bench.monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-123")
    gates = gate("seq 5000; echo key=$OPENAI_API_KEY. E_$((6*7)) >&2; exit 3")
    step = bench.step(
        "a", "done>COMPLETE", "stuck>ABORT", quality_gates=gates, pass_previous_response=passes_reply
    )
    bench.workflow(step)
    bench.script(1, 2)
    result = bench.run()
    assert (result.reason, result.steps) == ("abort", ["a", "a"])
    assert "exit code 3" in bench.prompts("a")[1] and "5000\nkey=. E_42" in bench.prompts("a")[1]


@pytest.mark.parametrize(
    ("command", "more", "cause"),
    [
        ("sleep 60", {"timeout_ms": 50}, "killed after 0.05 s"),
        ("true", {"cwd": "absent"}, "could not start"),
    ],
)
def test_a_gate_has_limits(bench, command, more, cause):
    allow_commands(bench)
    bench.workflow(bench.step("a", "ok>COMPLETE", quality_gates=gate(command, **more)), max_steps=1)
    assert cause in bench.events(bench.run(), "gate_complete")[0]["failure"]


def test_a_sub_steps_gate_reruns_the_group_unless_it_aborts(bench):
    allow_commands(bench)
    subs = [bench.step("a", "ok", "bad", quality_gates=gate("false")), bench.step("b", "ok")]
    bench.workflow(bench.step("p", 'all("ok")>COMPLETE', 'any("bad")>ABORT', parallel=subs, concurrency=1))
    bench.script(1, 2)
    result = bench.run()
    assert (result.reason, result.agent_calls) == ("abort", ["a", "conductor", "b"] * 2)


@pytest.mark.parametrize("in_git", [True, False])
def test_a_step_that_may_not_edit_fails_if_it_does(bench, in_git):
    reviewer = bench.step("b", "ok>COMPLETE", edit=False, output_contracts={"report": [{"name": "r.md"}]})
    bench.workflow(bench.step("a", "ok>b", edit=True), reviewer)
    if in_git:
        bench.commit()
    bench.monkeypatch.setenv("TAKT_MOCK_CALL_LOG", "calls.jsonl")
    bench.script(("a", "w", writes("new file.py")), ("b", "r", writes(".taktio/note")))
    assert bench.run().status == "completed"
    bench.script(("a", "w", writes("new file.py")), ("b", "r", writes("new file.py", "yy")))
    result = bench.run()
    assert result.reason == "edit_forbidden" and "while it ran: new file.py." in result.error


def test_ignored_files_and_a_higher_mode_are_no_offence(bench):
    bench.write(".gitignore", "build/")
    higher = bench.step("b", "ok>COMPLETE", edit=False, required_permission_mode="edit")
    bench.workflow(bench.step("a", "ok>b", edit=False), higher)
    bench.commit()
    bench.script(("a", "r", writes("build/out")), ("b", "r", writes("source")))
    assert bench.run().status == "completed"


def test_a_reviewer_is_not_blamed_for_a_sibling_but_is_not_retried_for_its_own(bench):
    for sibling_edits, reason in ((True, None), (False, "edit_forbidden")):
        subs = [bench.step("a", "ok", edit=False), bench.step("b", "ok", edit=sibling_edits)]
        bench.workflow(bench.step("p", 'any("ok", "error")>COMPLETE', parallel=subs))
        written = Event()

        async def work(ask, written=written, name=f"{sibling_edits}"):
            if ask.name == "b":
                Path(name).touch()
                written.set()
            await written.wait()
            return "done"

        assert bench.run(provider=Mock(work)).reason == reason


def test_reviewers_share_one_check_of_the_tree_and_all_run_again_if_it_fails(bench):
    subs = [bench.step(name, "ok", edit=False) for name in "abc"]
    bench.workflow(bench.step("p", 'all("ok")>COMPLETE', parallel=subs))
    bench.commit()
    bench.script(("b", "r", writes("stray")))
    failed = bench.run()
    assert "while it ran: stray." in failed.error
    bench.script(("b", "r", writes("stray")))  # As it already is.
    result = bench.run(retry_of=failed.run_id)
    assert (result.status, result.agent_calls) == ("completed", ["a", "b", "c"])
    with Store(".taktio/runs.db") as store:
        assert sum("changes_since" in step.label for step in store.history(result.run_id)) == 1


def test_rights_and_conversations_follow_the_steps(bench):
    bench.workflow(
        bench.step(
            "look", "ok>change", persona="p", edit=False, output_contracts={"report": [{"name": "r"}]}
        ),
        bench.step("change", "ok>anew", persona="p", edit=True),
        bench.step("anew", "ok>COMPLETE", persona="p", session="refresh", required_permission_mode="full"),
    )
    mock = Mock(["fine"] * 4)
    bench.run(provider=mock)
    looking = ["read", "list", "search"]
    full = [*looking, "edit", "write", "shell"]
    tools = [looking, [], full if sandbox_support().program else full[:-1], full]
    assert [[tool.name for tool in ask.tools] for ask in mock.asks] == tools
    assert [len(ask.messages) for ask in mock.asks] == [1, 3, 5, 1]


def test_review_scope_names_what_the_run_changed(bench):
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>COMPLETE", instruction="{review_scope}"))
    bench.write("old", "1")
    bench.commit()
    bench.script(("a", "w", {"file_writes": [{"path": name, "content": "2"} for name in ("old", "né w")]}))
    bench.run()
    assert "## Instruction\n- old\n- né w (new)" in bench.prompts("b")[0]


def test_an_interrupted_tool_call_is_not_repeated_and_the_agent_is_told(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", required_permission_mode="full"))
    shell = ToolCall("1", "shell", '{"command": "echo x >> effects; echo > began; exec sleep 60"}')
    mock = Mock([shell, Reply("checked")])

    os.mkfifo("began")
    Exec(race(bench.program(provider=mock, run_id="r"), ops.Run(["cat", "began"])))
    assert bench.run(provider=mock, run_id="r").reply == "checked"
    assert "may or may not" in mock.asks[-1].messages[-1].content and len(mock.asks) == 2
    assert Path("effects").read_text() == "x\n"


def test_an_interrupted_command_line_agent_is_asked_again_with_a_warning(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    began = Event()

    async def work(ask):
        if not began.is_set():
            began.set()
            await Event().wait()
        return ask.messages[-1].content

    mock = Mock(work)
    mock.runs_tools = True
    Exec(race(bench.program(provider=mock, run_id="r"), began.wait()))
    assert "was cut short" in bench.run(provider=mock, run_id="r").reply


CLAUDE = """\
import json, os, sys
servers = [open(word.partition("=")[2]).read() for word in sys.argv if word.startswith("--mcp-config=")]
with open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps([sys.argv[1:], sys.stdin.read(), servers, os.environ.get("PREPARED")]), file=log)
print(json.dumps({"type": "result", "result": "fine", "session_id": "s-1", "total_cost_usd": 0.25}))
"""


def test_a_command_line_agent_gets_modes_servers_and_environment_and_no_secret_is_stored(bench):
    allow_commands(bench)
    client = bench.outside / "claude-stand-in"
    client.write_text(f"#!{sys.executable} -S\n{CLAUDE}")
    client.chmod(0o755)
    bench.write("prepare.sh", "echo PREPARED=hush-$((6*7))")
    bench.monkeypatch.setenv("TRACKER", "hush-tracker")
    bench.workflow(
        bench.step("a", "ok>b", persona="p", edit=True, mcp=["t"]),
        bench.step("b", "ok>COMPLETE", persona="p", required_permission_mode="full", mcp=["t"]),
        mcp_servers={"t": {"command": "tracker", "env": {"PASS": "${TRACKER}"}}},
        workflow_config={"runtime": {"prepare": ["prepare.sh"]}},
    )
    result = bench.run(provider="claude", model="m")
    assert result.status == "completed" and result.cost >= 0.25
    first, second = map(json.loads, Path(f"{client}.log").read_text().splitlines())
    assert (
        "acceptEdits" in str(first[0]) and "bypassPermissions" in str(second[0]) and "s-1" in str(second[0])
    )
    assert "hush-tracker" in first[2][0] and first[3] == "hush-42"
    stored = [path for path in Path(".taktio").rglob("*") if path.is_file() and b"hush-" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o77) for path in stored] == [("environment.json", 0)]


def test_a_branch_keeps_the_work_and_the_folder_keeps_what_an_agent_wrote_beside_its_reports(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.commit()
    files = [{"path": path, "content": "x"} for path in ("f", ".taktio/runs/r/reports/own.md")]
    bench.script(("a", "done", {"file_writes": files}))
    result = bench.run(branch="work", run_id="r")
    assert bench.git("show", "--name-only", "--format=%H %s", "work") == f"{result.commit} demo task\n\nf"
    assert Path(result.folder, "reports/own.md").exists() and bench.git("status", "--porcelain") == ""


def test_a_blocked_agent_asks_the_person_of_an_interactive_run(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.script(("a", "Which account?", {"status": "blocked"}))
    with pytest.raises(Parked):
        bench.run(run_id="r", interactive=True)
    with Store(".taktio/runs.db") as store:
        store.approve("r", note="The test one")
    result = bench.run(run_id="r", interactive=True)
    assert result.steps == ["a", "a"] and "The test one" in bench.prompts()[1]
