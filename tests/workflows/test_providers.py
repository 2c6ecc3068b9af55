"""The settings reach each kind of provider. Every one here is a stand-in."""

import json
import sys
from pathlib import Path

import pytest

from taktio import workflows
from taktio._guard import sandbox_support
from taktio.agents import Mock, ToolCall
from taktio.cli import main
from taktio.durable import Store
from tests.agents.standin import StandIn, completion, response

BUNDLED = ["default", "mini", "review"]
BUNDLED += [f"{side}{size}" for side in ("frontend", "backend", "dual") for size in ("", "-mini")]


def stand_in(path, source):
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("name", BUNDLED)
@pytest.mark.slow
def test_a_bundled_workflow_runs_to_its_end(bench, name):
    bench.script(*[1] * 6)
    result = bench.run(name)
    assert result.status == "completed" and "review" in result.steps and result.reports
    assert not any("{review_scope}" in prompt or "{report" in prompt for prompt in bench.prompts())


def test_any_command_can_be_the_agent(bench):
    argv = [stand_in(bench.outside / "agent", 'grep -c "demo task"; echo "$TAKTIO_PERMISSION"')]
    bench.write(".takt/config.yaml", {"provider_options": {"command": {"argv": argv}}})
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    assert bench.run(provider="command").reply.split() == ["1", "edit"]


def test_codex_gets_its_options(bench):
    item = {"type": "item.completed", "item": {"type": "agent_message", "text": "fine"}}
    events = [{"type": "thread.started", "thread_id": "t"}, item, {"type": "turn.completed", "usage": {}}]
    lines = "".join(f"echo '{json.dumps(event)}'\n" for event in events)
    client = stand_in(bench.outside / "codex-stand-in", f'echo "$@" > "$0.log"; echo codex-cli 1.0\n{lines}')
    options = {"codex": {"reasoning_effort": "low", "network_access": True}}
    bench.workflow(bench.step("a", "ok>COMPLETE", provider_options=options))
    assert bench.run(provider="codex").reply == "fine"
    given = Path(f"{client}.log").read_text()
    assert '--config=model_reasoning_effort="low"' in given and '"network"={"enabled"=true}' in given


def test_steps_use_different_servers_and_a_real_429_is_waited_out(bench):
    bench.monkeypatch.setenv("STAND_IN", "dummy-key")
    with StandIn() as server:
        options = {"base_url": server.url, "api_key_env": "STAND_IN"}
        bench.write(".takt/config.yaml", {"provider_options": {"openai": options, "anthropic": options}})
        bench.workflow(
            bench.step("a", "ok>b", provider="openai", model="one"),
            bench.step("b", "ok>COMPLETE", provider="anthropic", model="two"),
        )
        limited = response({"error": {"message": "slow down"}}, 429, retry_after="0.01")
        message = {"content": [{"type": "text", "text": "second"}], "usage": {"input_tokens": 5}}
        server.script = [limited, completion("first"), response(message)]
        result = bench.run(provider=None)
    assert (result.reply, result.tokens) == ("second", 112)
    assert [request.body["model"] for request in server.requests] == ["one", "one", "two"]
    assert server.requests[2].headers["x-api-key"] == "dummy-key"


def checks_of_the_tree(result):
    with Store(".taktio/runs.db") as store:
        return sum(step.label == "changes_since" for step in store.history(result.run_id))


def test_an_http_model_that_may_not_edit_cannot_so_the_tree_is_not_checked(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=False))
    bench.monkeypatch.setenv("STAND_IN", "dummy-key")
    call = {"id": "1", "function": {"name": "write", "arguments": '{"path": "stray", "content": ""}'}}
    writing = response({"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]})
    with StandIn() as server:
        options = {"openai": {"base_url": server.url, "api_key_env": "STAND_IN"}}
        profiles = {"openai": {"default_permission_mode": "full"}}
        bench.write(".takt/config.yaml", {"provider_options": options, "provider_profiles": profiles})
        server.script = [writing, completion("fine")]
        result = bench.run(provider="openai", model="m")
    assert "there is no tool named write" in server.requests[1].body["messages"][-1]["content"]
    assert (result.status, checks_of_the_tree(result), Path("stray").exists()) == ("completed", 0, False)


@pytest.mark.parametrize("provider", ["command", "mock"])
@pytest.mark.parametrize("sandbox", [True, False])
def test_a_program_is_held_to_edit_false_even_as_a_fallback(bench, provider, sandbox):
    options = {"command": {"argv": [stand_in(bench.outside / "agent", "touch stray; echo fine")]}}
    chain = {"switch_chain": [{"provider": "command"}]}
    config = {"provider_options": options, "rate_limit_fallback": chain, "sandbox": sandbox}
    bench.write(".takt/config.yaml", config)
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=False))
    bench.script(("a", "", {"status": "rate_limited"}))
    result = bench.run(provider=provider)
    if sandbox and sandbox_support().program:
        assert result.status == "completed" and not Path("stray").exists()
    else:
        assert result.reason == "edit_forbidden"


def test_a_provider_from_python_is_held_to_edit_false(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=False))
    assert bench.run(provider=Mock(lambda _: bench.write("stray", "x").name)).reason == "edit_forbidden"


def test_a_key_in_a_file_is_refused_and_not_shown(bench):
    options = {"openai": {"base_url": "http://127.0.0.1:9", "api_key": "dummy-key"}}
    bench.workflow(bench.step("a", "ok>COMPLETE", provider_options=options))
    with pytest.raises(workflows.WorkflowError, match="api_key_env") as caught:
        bench.run(provider="openai", model="m")
    assert "dummy-key" not in str(caught.value)


def test_max_cost_stops_a_run_and_a_larger_budget_takes_it_on(bench, capsys):
    line = json.dumps({"type": "result", "result": "fine", "session_id": "s", "total_cost_usd": 1})
    client = stand_in(bench.outside / "claude-stand-in", f"echo >> \"$0.log\"; echo '{line}'")
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>COMPLETE"))
    assert main(["--provider", "claude", "-w", "w", "-t", "x", "--max-cost", "0.5", "--json"]) == 1
    out, err = capsys.readouterr()
    assert "--budget cost=N" in err and Path(f"{client}.log").read_text() == "\n"
    assert main(["resume", json.loads(out)["run_id"], "--budget", "cost=5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cost"] == 2


SERVER = """\
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
            "serverInfo": {"name": "t", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "size", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": str(len(os.environ["PASS"]))}]},
    }
    if "id" in asked:
        known = asked["method"] in results
        body = {"result": results[asked["method"]]} if known else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **body}), flush=True)
"""


@pytest.mark.slow
def test_an_mcp_server_serves_a_model_that_has_no_client_of_its_own(bench):

    def model(ask):
        last = ask.messages[-1]
        return last.content if last.role == "tool" else ToolCall("1", ask.tools[-1].name)

    bench.monkeypatch.setenv("TRACKER", "12345")
    bench.write(".takt/config.yaml", {"workflow_mcp_servers": {"stdio": True}})
    bench.write("server.py", SERVER)
    server = {"command": sys.executable, "args": ["server.py"], "env": {"PASS": "${TRACKER}"}}
    bench.workflow(bench.step("a", "ok>COMPLETE", mcp_servers={"my.tracker": server}))
    assert bench.run(provider=Mock(model)).reply == "5"
    options = {"mock": {"allowed_tools": ["s__szie"]}}
    bench.workflow(bench.step("a", "ok>COMPLETE", mcp_servers={"s": server}, provider_options=options))
    assert "Did you mean 's__size'?" in bench.run(provider=Mock(model)).error


@pytest.mark.parametrize(
    ("provider", "missing"),
    [
        ("claude", "claude-stand-in"),
        ("cursor", "cursor-agent"),
        ("openai", "OPENAI_API_KEY"),
        ("kiro", "kiro"),
    ],
)
def test_doctor_does_not_pass_a_workflow_whose_provider_cannot_run(bench, capsys, provider, missing):
    bench.monkeypatch.setenv("PATH", str(bench.outside))
    bench.workflow(bench.step("a", "ok>COMPLETE", provider=provider, model="m"))
    assert main(["workflow", "doctor"]) == 1
    assert missing in (said := capsys.readouterr().out) and "can run" not in said


def test_doctor_wants_both_the_program_and_the_package_of_an_acp_agent(bench, capsys):
    bench.write(".takt/config.yaml", {"gemini_cli_path": stand_in(bench.outside / "agent", "")})
    bench.workflow(bench.step("a", "ok>COMPLETE", provider="gemini"))
    assert main(["workflow", "doctor"]) == 0 and "can run" in capsys.readouterr().out
    bench.monkeypatch.setitem(sys.modules, "acp", None)
    assert (
        main(["workflow", "doctor"]) == 1 and "pip install agent-client-protocol" in capsys.readouterr().out
    )
