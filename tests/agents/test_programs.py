"""The command-line providers, on small scripts. tests/long/command_line_agents.py runs the real programs."""

import json
import os
import signal
import sys
import time
import tomllib

import pytest

from taktio import Exec, ops, race
from taktio._guard import children
from taktio.agents import (
    Agent,
    Ask,
    ClaudeCode,
    Codex,
    Command,
    ContextOverflow,
    MCPServer,
    Media,
    Message,
    ModelError,
    PermanentError,
    RateLimited,
    Sandbox,
    TransientError,
    TruncatedStream,
    Usage,
)
from tests.agents.processes import assert_dies, assert_dies_with_its_parent, line_written

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
INIT = {"type": "system", "subtype": "init", "model": "opus"}
STARTED = {"type": "thread.started", "thread_id": "t1"}
SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$OLDPWD" > cwd; printf '%s\\n' "$@" > argv; env | grep =dummy- > env; cat > stdin
for a; do case "$a" in --*=/*) cat "${a#*=}";; esac; done > files
cat events
"""


class Fake:
    """A program that prints the events it is given, and keeps what it was called with."""

    def __init__(self, folder):
        self.folder = folder
        self.program = folder / "program"
        self.program.write_text(SCRIPT)
        self.program.chmod(0o755)

    def prints(self, *events):
        (self.folder / "events").write_text("\n".join(["a banner", *map(json.dumps, events)]))

    def __getitem__(self, name):
        return (self.folder / name).read_text()


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-anthropic")
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-openai")
    return Fake(tmp_path)


def result(calls=1, **fields):
    spent = {
        "opus": {"inputTokens": 90 * calls, "cacheReadInputTokens": 10 * calls, "outputTokens": 7 * calls}
    }
    totals = {"total_cost_usd": 0.25 * calls, "modelUsage": spent}
    return {"type": "result", "subtype": "success", "result": "hi", "session_id": "s1", **totals, **fields}


def turn(text, calls=1):
    return [
        STARTED,
        {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
        {"type": "turn.completed", "usage": {"input_tokens": 100 * calls, "output_tokens": 7 * calls}},
    ]


def failure(program):
    with pytest.raises(ModelError) as caught:
        Exec(program)
    return caught.value


def test_claude_is_given_everything_and_heard(fake, tmp_path, host):
    def piece(text, parent=None):
        event = {"delta": {"type": "text_delta", "text": text}}
        return {"type": "stream_event", "event": event, "parent_tool_use_id": parent}

    long = "é" * 200_000
    fake.prints(INIT, piece("h"), piece("aside", "toolu"), piece(long), result(structured_output={"n": 1}))
    (tmp_path / "work").mkdir()
    heard = []
    agent = Agent(
        ClaudeCode("opus", program=fake.program),
        system="Be brief.",
        workspace=tmp_path / "work",
        permission="edit",
        allowed_tools=["read", "Edit", "Bash(git *)", "db__*"],
        mcp_servers=[MCPServer("db", command=["db"], env={"TOKEN": "server-secret"})],
        schema=SCHEMA,
        on_text=heard.append,
    )
    done = host(agent.run(f"--help $(id) {long}"))
    assert (done.output, done.usage, done.cost, heard) == ({"n": 1}, Usage(100, 7, 10), 0.25, ["h", long])
    assert (fake["stdin"], fake["cwd"]) == (f"--help $(id) {long}", f"{tmp_path}/work\n")
    flags = {"--permission-mode=acceptEdits", "--tools=Read,Edit,Bash", "--allowed-tools=Bash(git *),mcp__db"}
    assert flags < set(fake["argv"].splitlines())
    assert "Be brief." in fake["files"] and "server-secret" in fake["files"] and "secret" not in fake["argv"]
    assert fake["env"] == "ANTHROPIC_API_KEY=dummy-anthropic\n"


def test_readonly_withholds_claude_s_other_tools_even_if_they_are_named(fake):
    fake.prints(result())
    Exec(Ask(ClaudeCode(program=fake.program), "?", allowed_tools=["Read", "Bash", "Write"]))
    assert "--tools=Read" in fake["argv"].split() and "Bash" not in fake["argv"]


@pytest.mark.parametrize(
    ("kind", "events", "flag"),
    [
        (ClaudeCode, lambda n: [result(n)], "--resume=s1"),
        (Codex, lambda n: turn("hi", n), "resume\n--\nt1\n-\n"),
    ],
)
def test_a_resumed_conversation_gets_only_what_is_new_and_is_charged_only_for_that(fake, kind, events, flag):
    agent = Agent(kind(program=fake.program))
    fake.prints(*events(1))
    first = Exec(agent.run("one"))
    fake.prints(*events(2))
    second = Exec(agent.run("two", history=first.messages, conversation=first.conversation))
    assert (second.usage, second.cost) == (first.usage, first.cost) and first.usage.total_tokens == 107
    assert fake["stdin"] == "two" and flag in fake["argv"]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([result(is_error=True, api_error_status=429)], RateLimited),
        ([result(is_error=True, api_error_status=529)], TransientError),
        ([result(is_error=True, api_error_status=400, terminal_reason="prompt_too_long")], ContextOverflow),
        ([{"type": "assistant", "error": "server_error"}, result(is_error=True)], TransientError),
        ([result(is_error=True, result="rate limit 429 overloaded")], PermanentError),
        ([result(subtype="error_max_turns")], PermanentError),
        ([result(total_cost_usd="much")], PermanentError),
        ([INIT], TruncatedStream),
        ([], PermanentError),
    ],
)
def test_claude_s_failures_are_classed_by_its_typed_fields(fake, events, expected):
    fake.prints(*events)
    assert type(failure(Ask(ClaudeCode(program=fake.program), "?"))) is expected


def test_claude_s_rate_limit_has_its_time_and_its_cost(fake):
    limit = {
        "type": "rate_limit_event",
        "rate_limit_info": {"status": "rejected", "resetsAt": time.time() + 900},
    }
    fake.prints(limit, {"type": "assistant", "error": "rate_limit"}, result(is_error=True))
    error = failure(Ask(ClaudeCode(program=fake.program), "?"))
    assert type(error) is RateLimited and 800 < error.retry_after <= 900
    assert (error.tokens, error.cost) == (107, 0.25)


@pytest.mark.parametrize(("version", "can_hide"), [("0.150.0", False), ("0.177.3", True), ("1.0.0", True)])
def test_a_file_is_hidden_from_codex_or_the_call_is_refused(fake, version, can_hide):
    fake.prints(f"codex-cli {version}", *turn("hi"))
    ask = Ask(Codex(program=fake.program), "?", workspace=fake.folder, sandbox=Sandbox(hide=["events"]))
    if can_hide:
        assert (
            Exec(ask).text == "hi" and '/events"="deny"' in fake["argv"] and "--sandbox" not in fake["argv"]
        )
    else:
        assert "npm install" in str(failure(ask))


def test_codex_is_given_everything_and_heard(fake):
    fake.prints({"type": "error", "message": "Reconnecting... 1/5"}, *turn('{"n": 1}'))
    server = MCPServer("db", url="http://127.0.0.1:1/mcp", headers={"Authorization": "dummy-bearer"})
    codex = Codex("gpt", program=fake.program)
    reply = Exec(Ask(codex, "?", system="Be brief.", permission="edit", schema=SCHEMA, mcp_servers=[server]))
    assert reply.output == {"n": 1} and fake["stdin"].startswith("Be brief.\n\n?")
    assert json.loads(fake["files"])["additionalProperties"] is False
    argv = fake["argv"].splitlines()
    config = tomllib.loads("\n".join(a.removeprefix("--config=") for a in argv if a.startswith("--config=")))
    variable = config["mcp_servers"]["db"]["env_http_headers"]["Authorization"]
    assert set(fake["env"].split()) == {"OPENAI_API_KEY=dummy-openai", f"{variable}=dummy-bearer"}
    assert "--sandbox=workspace-write" in argv and "dummy" not in fake["argv"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("exceeded retry limit, last status: 429 Too Many Requests", RateLimited),
        ("unexpected status 401 Unauthorized: 429 dummy-openai", PermanentError),
        ("Codex ran out of room in the model's context window.", ContextOverflow),
        (None, TruncatedStream),
    ],
)
def test_codex_s_failures_are_classed(fake, message, expected):
    fake.prints(
        *turn("You've hit your usage limit")[:2], {"type": "turn.failed", "error": {"message": message}}
    )
    error = failure(Ask(Codex(program=fake.program), "?"))
    assert type(error) is expected and "dummy-openai" not in str(error)


def test_a_missing_program_or_workspace_is_named(fake, tmp_path):
    assert "npm install -g @openai/codex" in str(failure(Ask(Codex(program=tmp_path / "absent"), "?")))
    assert "check the workspace" in str(failure(Ask(Command(["cat"]), "?", workspace=tmp_path / "absent")))


def test_any_command_gets_the_whole_transcript_and_no_key(fake, run):
    command = Command(["sh", "-c", 'cat; echo " $TAKTIO_PERMISSION$OPENAI_API_KEY"'])
    messages = [Message("user", "one"), Message("assistant", "two"), Message("user", "three")]
    text = run(Ask(command, messages, system="S")).text
    assert (
        text.startswith("S\n\n")
        and "<assistant>\ntwo\n</assistant>" in text
        and text.endswith("three readonly")
    )


@pytest.mark.parametrize(
    ("script", "expected"),
    [("exit 75", TransientError), ("exit 2", PermanentError), ("exec yes", PermanentError)],
)
def test_a_command_s_failures_are_classed(script, expected):
    assert type(failure(Ask(Command(["sh", "-c", script]), "?" * 200_000))) is expected


def test_a_cancelled_call_ends_the_program_s_whole_tree(tmp_path, host):
    command = Command(["sh", "-c", "sleep 600 & echo $! > pid; wait"])
    ask = Ask(command, "?", workspace=tmp_path, permission="edit")
    host(race(ask, line_written(tmp_path / "pid")))
    assert_dies(tmp_path / "pid")


def test_the_program_dies_with_a_killed_parent(tmp_path):
    script = """if True:
        import sys, taktio
        from taktio.agents import Ask, Command
        command = Command(["sh", "-c", "cat; echo $$ > pid; sleep 600"])
        taktio.Exec(Ask(command, "?", workspace=sys.argv[1], permission="edit"))
    """
    assert_dies_with_its_parent([sys.executable, "-c", script, tmp_path], tmp_path / "pid")


def test_unsupervised_a_daemon_that_holds_the_output_does_not_hold_the_call(monkeypatch):
    monkeypatch.setattr("taktio.agents.providers.command.supervised", list)
    monkeypatch.setattr(children, "_QUIET_SECONDS", 0.1)
    script = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    daemon = int(Exec(Ask(Command([sys.executable, "-ISc", script]), "?")).text)
    os.kill(daemon, signal.SIGKILL)  # It was still there, or this would raise.


def test_a_slow_listener_loses_nothing_after_the_program_has_exited(monkeypatch):
    monkeypatch.setattr(children, "_QUIET_SECONDS", 0.1)
    command = Command(["head", "-c", "100000", "/dev/zero"])
    assert len(Exec(Ask(command, "?", on_text=lambda text: ops.Sleep(0.25))).text) == 100_000


def test_unsupervised_a_daemon_that_keeps_printing_does_not_hold_the_call(monkeypatch):
    monkeypatch.setattr("taktio.agents.providers.command.supervised", list)
    monkeypatch.setattr(children, "_QUIET_SECONDS", 0.2)
    chatter = ["sh", "-c", "while echo; do sleep 0.01; done"]  # It ends when the pipe is closed.
    script = f"import subprocess; subprocess.Popen({chatter}, start_new_session=True); print('done')"
    assert Exec(Ask(Command([sys.executable, "-ISc", script]), "?", timeout=20)).text.strip() == "done"


def test_keys_that_a_program_was_given_stay_out_of_its_error():
    command = Command(["sh", "-c", 'echo "$A_TOKEN" "$(cat "$TAKTIO_MCP_FILE")" >&2; exit 1'])
    server = MCPServer("s", url="http://127.0.0.1:1/?key=dummy-in-url", headers={"A": "Bearer dummy-header"})
    said = str(failure(Ask(command, "?", env={"A_TOKEN": "dummy-variable"}, mcp_servers=[server])))
    assert "dummy" not in said and said.count("[key]") == 3


def test_a_listener_s_own_error_ends_the_program_and_reaches_the_caller(host):
    with pytest.raises(ZeroDivisionError):
        host(Ask(Command(["sh", "-c", "echo hi; sleep 600"]), "?", on_text=lambda text: 1 / 0))


def test_reasoning_is_passed_to_each_program(fake):
    fake.prints(INIT, result())
    Exec(Ask(ClaudeCode(program=fake.program, reasoning="high"), "?"))
    assert "--effort=high" in fake["argv"].splitlines()
    fake.prints(*turn("hi"))
    Exec(Ask(Codex(program=fake.program, reasoning="high"), "?", reasoning="low"))
    assert '--config=model_reasoning_effort="low"' in fake["argv"].splitlines()
    assert Exec(Ask(Command(["sh", "-c", "echo $TAKTIO_REASONING"]), "?", reasoning="max")).text == "max"


def test_claude_inherits_a_clouds_credentials_only_if_it_runs_there(fake, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-cloud")
    fake.prints(INIT, result())
    for env in ({}, {"CLAUDE_CODE_USE_BEDROCK": "1"}):
        Exec(Ask(ClaudeCode(program=fake.program, env=env), "?"))
        assert ("dummy-cloud" in fake["env"]) is bool(env)


def test_a_program_refuses_an_image_that_it_could_not_show():
    assert "takes only text" in str(failure(Ask(Command(["cat"]), ["?", Media(b"png", "image/png")])))
