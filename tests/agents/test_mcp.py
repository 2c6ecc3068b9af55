import json
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, Op, gather, handle, race
from taktio.agents import Agent, MCPServer, Mock, PermanentError, Reply, ToolCall
from tests.agents.processes import assert_dies, assert_dies_with_its_parent, is_dead, line_written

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


def test_a_killed_client_leaves_no_orphan(pid_file):
    script = """if True:
        import sys, taktio
        from taktio.agents import Agent, MCPServer, Mock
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
