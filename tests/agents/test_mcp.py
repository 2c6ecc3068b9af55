import json
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, Op, gather, handle, race
from taktio.agents import (
    Agent,
    Ask,
    ClaudeCode,
    Codex,
    MCPServer,
    Media,
    Mock,
    PermanentError,
    Reply,
    ToolCall,
)
from tests.agents.processes import assert_dies, assert_dies_with_its_parent, is_dead, line_written
from tests.agents.standin import StandIn, response
from tests.agents.test_programs import INIT, Fake, result, turn

OFFICIAL = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
BARE = [sys.executable, "-IS", str(Path(__file__).with_name("bare_mcp_server.py"))]


@pytest.fixture
def pid_file(tmp_path):
    return tmp_path / "pid"


@pytest.fixture
def bare(pid_file):
    return MCPServer("s", command=[*BARE, pid_file])


def call(name, /, **arguments):
    return ToolCall(name, f"s__{name}", json.dumps(arguments))


async def answers(server, *script):
    result = await Agent(Mock([*script, "done"]), mcp_servers=[server]).run("go")
    return [message.content for message in result.messages if message.role == "tool"]


@pytest.mark.slow
def test_the_official_server_over_stdio(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
    calls = call("add", a=1, b=2), call("variable", name="OPENAI_API_KEY"), call("variable", name="OWN")
    mock = Mock([Reply(tool_calls=(*calls, call("refuse"))), "done"])
    result = Exec(Agent(mock, mcp_servers=[MCPServer("s", command=OFFICIAL, env={"OWN": "given"})]).run("go"))
    *good, refused, _ = result.messages[2:]
    assert [message.content for message in good] == ["3", "unset", "given"]
    assert refused.is_error and "not today" in refused.content
    add, variable, *_ = mock.asks[0].tools
    assert (add.description, add.parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert add.idempotent and not variable.idempotent


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([*OFFICIAL, "http"], stdout=subprocess.PIPE, env={}) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
        finally:
            server.kill()


@pytest.mark.slow
def test_the_official_server_over_http(url, host):
    server = MCPServer("s", url=url, headers={"Authorization": "Bearer dummy"})
    found = host(answers(server, call("add", a=1, b=2), call("header", name="authorization")))
    assert found == ["3", "Bearer dummy"]


def test_the_official_server_over_the_older_sse_transport(url):
    server = MCPServer("s", url=url.replace("/mcp", "/old/sse"), transport="sse")
    assert Exec(answers(server, call("add", a=1, b=2))) == ["3"]


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_wrong_url_is_reported_without_its_key(url, transport):
    with pytest.raises(ConnectionError, match="MCP server s failed") as caught:
        Exec(answers(MCPServer("s", url=f"{url}/elsewhere?key=dummy-secret", transport=transport)))
    assert "dummy-secret" not in str(caught.value)


def test_an_older_server_with_pages_odd_names_and_long_lines(bare, host):
    mock = Mock(lambda ask: "done" if len(ask.messages) > 1 else ToolCall("1", ask.tools[1].name))
    assert host(Agent(mock, mcp_servers=[bare]).run("go")).messages[2].content == "x" * 90_000
    assert len(mock.asks[0].tools) == 4


def test_the_server_has_ended_when_the_run_returns(bare, host):
    assert is_dead(*host(answers(bare, call("pid"))))


def test_runs_share_a_server_that_is_held_open(bare, host):
    async def program():
        async with bare:
            together = await gather(answers(bare, call("pid")), answers(bare, call("pid")))
            return [*together, await answers(bare, call("pid"))]

    (pid,) = {pid for (pid,) in host(program())}
    assert is_dead(pid)


def test_a_server_that_dies_is_reported_and_started_again(bare):
    first, death, second = Exec(answers(bare, call("pid"), call("die"), call("pid")))
    assert "I give up" in death and int(first) != int(second)


def test_a_cancelled_run_ends_its_server(bare, pid_file, host):
    host(race(answers(bare, call("hang")), line_written(pid_file)))
    assert_dies(pid_file)


def test_a_failed_run_ends_its_server(bare, pid_file, host):
    with pytest.raises(PermanentError):
        host(answers(bare, call("pid"), PermanentError("no")))
    assert_dies(pid_file)


@pytest.mark.slow
def test_a_killed_client_leaves_no_orphan(pid_file):
    script = """if True:
        import sys, taktio
        from taktio.agents import Agent, Ask, ClaudeCode, Codex, MCPServer, Media, Mock
        deaf = MCPServer("s", command=["sh", "-c", 'read line; echo $$ > "$0"; sleep 600', sys.argv[1]])
        taktio.Exec(Agent(Mock([]), mcp_servers=[deaf]).run("go"))
    """
    assert_dies_with_its_parent([sys.executable, "-c", script, pid_file], pid_file)


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        (["/nonexistent/server"], 30, "/nonexistent/server was not found"),
        (["sh", "-c", "echo bad token $TOKEN >&2"], 30, r"bad token \[key\]"),
        (["sleep", "600"], 0.05, "did not answer"),
    ],
)
def test_a_server_that_cannot_start_says_why(command, timeout, cause):
    with pytest.raises(ConnectionError, match=cause):
        Exec(answers(MCPServer("s", command=command, env={"TOKEN": "dummy-secret"}, timeout=timeout)))


def test_a_replay_starts_no_server_until_a_call_is_live(bare, pid_file):
    journal = []

    async def record(op):
        journal.append(result := await op)
        return result

    def replaying(entries):
        return {Op: lambda op: entries.pop(0) if entries else op}

    first = Exec(handle(answers(bare, call("pid")), {Op: record}))
    assert len(journal) == 5  # List, ask, call, ask, close.
    pid_file.unlink()
    assert Exec(handle(answers(bare), replaying(journal[:]))) == first and not pid_file.exists()
    assert Exec(handle(answers(bare), replaying(journal[:2]))) == [pid_file.read_text().strip()] != first


def test_a_server_that_exits_on_a_method_it_does_not_know(pid_file):
    server = MCPServer("s", command=[*BARE, pid_file, "strict"])
    assert Exec(answers(server, call("pid"))) == [pid_file.read_text().strip()]


@pytest.mark.parametrize("manners", [[], ["strict"]])
def test_a_server_with_no_tools(pid_file, manners):
    assert Exec(answers(MCPServer("s", command=[*BARE, pid_file, "toolless", *manners]))) == []


def test_results_as_servers_really_give_them(bare):
    def text(words):
        return [{"type": "text", "text": words}]

    data = {"structuredContent": {"count": 1234}}
    told = {
        "caf\ufffd \ufffd": {"content": text("cafBAD_BYTE HALF")},
        '{"count":1234}': data,
        'Counted.\n{"count":1234}': data | {"content": text("Counted.")},
        "There are 1234.": data | {"content": text("There are 1234.")},
        "[audio/wav left out]": {"content": [{"type": "audio", "data": "cG5n", "mimeType": "audio/wav"}]},
    }
    assert Exec(answers(bare, *[call("pid", answer=each) for each in told.values()])) == list(told)


def test_images_and_pdfs_reach_the_model(bare):
    pdf = {"uri": "file:///a.pdf", "blob": "cGRm", "mimeType": "application/pdf"}
    blocks = [
        {"type": "image", "data": "cG5n", "mimeType": "image/png"},
        {"type": "resource", "resource": pdf},
    ]
    done = Exec(Agent(Mock([call("pid", answer={"content": blocks}), "done"]), mcp_servers=[bare]).run("go"))
    assert done.messages[2].parts == ["", Media(b"png", "image/png"), Media(b"pdf", "application/pdf")]


@pytest.mark.parametrize(
    ("limits", "offered"),
    [
        ({"allowed_tools": ["read"]}, []),
        ({"allowed_tools": ["s__die", "mcp__s__hang"]}, ["s__die", "s__hang"]),
        ({"permission": "readonly"}, ["s__pid"]),
        ({"permission": "readonly", "allowed_tools": ["s__die"]}, []),
    ],
)
def test_limits_hold_for_a_servers_tools(bare, limits, offered):
    mock = Mock(["done"])
    Exec(Agent(mock, mcp_servers=[bare], **limits).run("go"))
    assert [each.name for each in mock.asks[0].tools] == offered


def test_a_tool_that_its_server_lacks_is_refused_before_the_model_is_asked(bare, tmp_path):
    mock, fake = Mock(["done"]), Fake(tmp_path)
    for provider in mock, ClaudeCode(program=fake.program):
        with pytest.raises(PermanentError, match=r"no tool 's__hagn' to allow\. Did you mean 's__hang'"):
            Exec(Agent(provider, mcp_servers=[bare], allowed_tools=["s__die", "mcp__s__hagn"]).run("go"))
    assert not mock.asks
    Exec(Agent(mock, mcp_servers=[bare], allowed_tools=["mcp__s__say_long"]).run("go"))
    assert len(mock.asks[0].tools) == 1


def test_tools_that_may_write_run_in_order_and_all_have_properties(bare):
    mock = Mock(["done"])
    Exec(Agent(mock, mcp_servers=[bare], allowed_tools=["s__*"]).run("go"))
    assert [each.ordered for each in mock.asks[0].tools] == [False, True, True, True]
    assert mock.asks[0].tools[0].parameters == {"type": "object", "properties": {}}


def test_limits_hold_for_a_command_line_agent(bare, tmp_path):
    fake = Fake(tmp_path)
    fake.prints(INIT, result())
    Exec(Ask(ClaudeCode(program=fake.program), "?", permission="readonly", mcp_servers=[bare]))
    flags = {"--allowed-tools=mcp__s__pid", "--disallowed-tools=mcp__s__say_long,mcp__s__die,mcp__s__hang"}
    assert flags < set(fake["argv"].splitlines())
    fake.prints(*turn("hi"))
    Exec(Ask(Codex(program=fake.program), "?", allowed_tools=["s__die"], mcp_servers=[bare]))
    assert '"enabled_tools"=["die"]' in fake["argv"]


@pytest.mark.parametrize("status", [404, 400])
@pytest.mark.slow
def test_a_forgotten_session_is_started_again_and_no_call_is_made_twice(status):
    sessions, made = [], []

    def serve(request):
        method, headers = request.body["method"], {}
        if method == "initialize":
            sessions.append(str(len(server.requests)))
            about, headers = {"name": "s", "version": "1"}, {"mcp_session_id": sessions[-1]}
            answer = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        elif request.headers["mcp-session-id"] not in sessions:
            return response(b"No valid session ID", status, "text/plain")
        elif method == "tools/list":
            answer = {"tools": [{"name": "add", "inputSchema": {"type": "object"}}]}
        elif method == "tools/call":
            made.append(sessions.pop())
            answer = {"content": [{"type": "text", "text": str(len(made))}]}
        else:
            return response(b"", 202)
        return response({"jsonrpc": "2.0", "id": request.body["id"], "result": answer}, **headers)

    with StandIn() as server:
        server.script += [serve] * 50
        assert Exec(answers(MCPServer("s", url=server.url), *[call("add")] * 3)) == ["1", "2", "3"]
