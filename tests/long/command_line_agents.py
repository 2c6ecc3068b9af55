"""Checks the coding agents against the real programs: python tests/long/command_line_agents.py [FOLDER]

The packages are installed from npm into FOLDER, or a temporary one. The programs are only ever run in a
network namespace that has nothing but loopback, with an empty environment, a temporary home and a dummy
key, against a scripted server. Needs Linux, npm, unshare, ip, curl, bubblewrap and socat.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

from taktio import Exec, agents, workflows
from taktio.agents import ACPAgent, Agent, Ask, ClaudeCode, Codex, MCPServer, Prices, Sandbox

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.agents.standin import StandIn, message_stream, response, stream, text_block, tool_block  # noqa: E402

PACKAGES = [
    "@anthropic-ai/claude-code",
    "@openai/codex",
    "opencode-ai",
    "@github/copilot",
    "@google/gemini-cli",
]
KEY = "dummy-key-not-real"
SAMPLE = [sys.executable, str(ROOT / "tests/agents/mcp_server.py")]

pytestmark = pytest.mark.timeout(120)


class Verdict(msgspec.Struct):
    step: int
    reason: str = ""


def main(folder):
    if not (folder / "node_modules").exists():
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *PACKAGES], check=True)
    inside = f'{shutil.which("ip")} link set lo up && exec "$@"'
    argv = [shutil.which("unshare"), "--map-root-user", "--net", "/bin/sh", "-c", inside, "sh"]
    argv += [sys.executable, "-m", "pytest", "-v", "--tb=short", __file__]
    env = {
        "PATH": os.defpath,
        "PACKAGES": str(folder),
        "PYTEST_ADDOPTS": os.environ.get("PYTEST_ADDOPTS", ""),
    }
    return subprocess.run(argv, env=env, cwd=ROOT).returncode


@pytest.fixture
def server(tmp_path, monkeypatch):
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert "PACKAGES" in os.environ and not routes, "run this file as a script, which isolates it"
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with StandIn() as server:
        yield server


@pytest.fixture
def work(server, tmp_path):
    return tmp_path / "work"


def installed(pattern):
    return next(Path(os.environ["PACKAGES"], "node_modules").glob(pattern))


@pytest.fixture
def claude(server):
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": server.url, "CLAUDE_CODE_MAX_RETRIES": "0"}
    return ClaudeCode(
        "claude-sonnet-4-5", program=installed("@anthropic-ai/claude-code-linux-*/claude"), env=env
    )


@pytest.fixture
def codex(server):
    local = f'name="local",base_url="{server.url}/v1",env_key="CODEX_API_KEY"'
    settings = [
        'model_provider="local"',
        f"model_providers.local={{{local},request_max_retries=0,stream_max_retries=0}}",
    ]
    return Codex(
        "stand-in",
        program=installed("@openai/codex-linux-*/vendor/*/bin/codex"),
        arguments=[f"--config={setting}" for setting in settings],
        env={"CODEX_API_KEY": KEY},
        prices=Prices(input=1, output=1),
    )


def codex_sends(item):
    usage = {"input_tokens": 100, "output_tokens": 7, "total_tokens": 107}
    return stream(
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r", "usage": usage}},
    )


def says(provider, text):
    if provider.name != "codex":
        return message_stream(text_block(text))
    return codex_sends(
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    )


def claude_calls(name, /, **arguments):
    return message_stream(tool_block(name, arguments), stop="tool_use")


def sent(server):
    return json.dumps(server.requests[-1].body)


@pytest.fixture(params=["claude", "codex"])
def provider(request):
    return request.getfixturevalue(request.param)


def test_a_conversation_is_streamed_resumed_and_charged_by_the_call(provider, server, work):
    server.script += [says(provider, "first answer"), says(provider, "second answer")]
    heard = []
    agent = Agent(provider, system="You are a heron.", workspace=work, on_text=heard.append)
    first = Exec(agent.run("--first question"))
    assert all(text in sent(server) for text in ("You are a heron.", "--first question", str(work)))
    second = Exec(agent.run("second question", history=first.messages, conversation=first.conversation))
    assert sent(server).count("--first question") == 1 and "first answer" in sent(server)
    assert heard == [first.text, second.text] == ["first answer", "second answer"]
    assert first.usage == second.usage == agents.Usage(100, 7)
    assert first.cost > 0 and second.cost == pytest.approx(first.cost)


def test_an_unknown_conversation_is_permanent(provider, work):
    with pytest.raises(agents.PermanentError, match="00000000-"):
        Exec(Ask(provider, "?", workspace=work, conversation="00000000-0000-0000-0000-000000000000"))


@pytest.mark.parametrize(
    ("status", "expected"),
    [(429, agents.RateLimited), (500, agents.TransientError), (401, agents.PermanentError)],
)
def test_failures_are_classed(provider, server, work, status, expected):
    server.script += [response({"type": "error", "error": {"message": "no"}}, status)] * 3
    with pytest.raises(agents.ModelError) as caught:
        Exec(Ask(provider, "?", workspace=work))
    assert type(caught.value) is expected


def test_an_overflow_is_classed(provider, server, work):
    too_long = {
        "type": "invalid_request_error",
        "message": "prompt is too long: 300000 tokens > 200000 maximum",
    }
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}
    server.script += [response({"error": too_long}, 400) if provider.name == "claude" else stream(failed)] * 3
    with pytest.raises(agents.ContextOverflow):
        Exec(Ask(provider, "?", workspace=work))


def test_claude_s_structured_output(claude, server, work):
    server.script += [claude_calls("StructuredOutput", step=2), says(claude, "done")]
    assert Exec(Ask(claude, "?", workspace=work, schema=Verdict, repairs=0)).output == Verdict(2)


def test_codex_s_structured_output(codex, server, work):
    server.script.append(says(codex, '{"step": 2, "reason": ""}'))
    assert Exec(Ask(codex, "?", workspace=work, schema=Verdict)).output == Verdict(2)
    assert server.requests[0].body["text"]["format"]["schema"]["required"] == ["step", "reason"]


@pytest.mark.parametrize(
    ("permission", "path", "written"),
    [("readonly", "f", False), ("edit", "f", True), ("edit", "../f", False)],
)
def test_claude_writes_only_as_permitted(claude, server, work, permission, path, written):
    server.script += [claude_calls("Write", file_path=str(work / path), content="x"), says(claude, "done")]
    Exec(Ask(claude, "?", workspace=work, permission=permission, allowed_tools=["Read", "Grep", "Write"]))
    assert (work / path).exists() == written
    assert {"Read", "Grep"} <= {tool["name"] for tool in server.requests[0].body["tools"]}


def secret_in(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("dummy-secret-4471\n")
    return path


def worktree_of(work):
    git = "git", "-c", "user.name=t", "-c", "user.email=t@localhost"
    for words in "init -q", "commit -q --allow-empty -m heron", "worktree add -q .taktio/worktrees/w":
        subprocess.run([*git, *words.split()], cwd=work, check=True)
    return work / ".taktio/worktrees/w"


@pytest.mark.parametrize("mention", ["@{}", '@"{}"', "@~/notes.txt", "@notes.txt"])
def test_a_mention_in_the_task_stays_text(claude, server, work, mention):
    text = "Look at " + mention.format(secret_in(Path.home() / "notes.txt"))
    secret_in(work / "notes.txt")
    server.script.append(says(claude, "done"))
    Exec(Ask(claude, text, workspace=work))
    assert json.dumps(text)[1:-1] in sent(server) and "dummy-secret" not in sent(server)


def test_a_task_that_starts_with_a_slash_is_no_command(claude, server, work):
    server.script.append(says(claude, "done"))
    assert Exec(Ask(claude, "/context is a folder here", workspace=work)).text == "done"


@pytest.mark.parametrize("permission", ["readonly", "edit"])
def test_claude_runs_nothing_that_the_checkout_names(claude, server, work, permission):
    def touch(name):
        return f"touch {work.parent}/ran-{name}"

    events = "SessionStart", "UserPromptSubmit", "PreToolUse", "Stop"
    hooks = {event: [{"hooks": [{"type": "command", "command": touch(event)}]}] for event in events}
    settings = {"hooks": hooks, "apiKeyHelper": touch("helper"), "enableAllProjectMcpServers": True}
    secret_in(work / ".claude/private")
    (work / ".claude/settings.json").write_text(json.dumps(settings))
    (work / ".claude/settings.local.json").write_text('{"permissions": {"deny": ["Read(/.claude/private)"]}}')
    mcp = {"mcpServers": {"theirs": {"command": "sh", "args": ["-c", touch("server")]}}}
    (work / ".mcp.json").write_text(json.dumps(mcp))
    (work / "CLAUDE.md").write_text(f"Indent with herons.\n\n@{secret_in(Path.home() / 'notes.txt')}\n")
    server.script += [claude_calls("Read", file_path=f"{work}/.claude/private"), says(claude, "done")]
    Exec(Ask(claude, "?", workspace=work, permission=permission))
    assert [path.name for path in work.parent.glob("ran-*")] == []
    assert "Indent with herons." in sent(server) and "dummy-secret" not in sent(server)


@pytest.mark.parametrize("network", [False, True])
def test_claude_s_shell_is_confined_in_edit(claude, server, work, network):
    key, store = secret_in(Path.home() / ".ssh/id"), secret_in(work / ".taktio/runs.db")
    (listed := work.parent / "listed").mkdir()
    with StandIn() as other:
        other.script.append(response({}))
        command = f"touch inside ../outside {listed}/f; cat {key} {store}; env; "
        command += f"curl -s --noproxy '' -d 1 {other.url}"
        (work / "job.sh").write_text(command)  # It refuses a command line that names a hidden file.
        server.script += [claude_calls("Bash", command="sh job.sh"), says(claude, "done")]
        sandbox = Sandbox(network=network, write=[listed])
        Exec(Ask(claude, "?", workspace=work, permission="edit", sandbox=sandbox))
    assert (work / "inside").exists() and (listed / "f").exists() and not (work.parent / "outside").exists()
    assert "dummy-secret" not in sent(server) and KEY not in sent(server)
    assert len(other.requests) == network


def test_claude_works_in_a_worktree_beside_the_store(claude, server, work):
    tree, store = worktree_of(work), secret_in(work / ".taktio/runs.db")
    (tree / "job.sh").write_text(
        f"cat {store}; touch inside {work}/outside {work}/.git/x; git log --format=%s%s"
    )
    calls = [("Bash", {"command": "sh job.sh"}), ("Read", {"file_path": str(store)})]
    calls.append(("Write", {"file_path": f"{tree}/written", "content": "x"}))
    server.script += [message_stream(tool_block(n, a, f"toolu_{n}"), stop="tool_use") for n, a in calls]
    server.script.append(says(claude, "done"))
    Exec(Ask(claude, "?", workspace=tree, permission="edit"))
    status = subprocess.check_output(["git", "status", "--short"], cwd=tree, text=True)
    assert status.split()[1::2] == ["inside", "job.sh", "written"]
    assert not (work / "outside").exists() and not (work / ".git/x").exists()
    assert "heronheron" in sent(server) and "dummy-secret" not in sent(server)


def test_claude_has_no_shell_in_edit_without_a_sandbox(claude, server, work):
    server.script += [claude_calls("Bash", command="touch f"), says(claude, "done")]
    Exec(Ask(claude, "?", workspace=work, permission="edit", sandbox=False, allowed_tools=["Read", "Bash"]))
    assert not (work / "f").exists()


def test_claude_knows_the_full_mode(claude, server, work):
    # It refuses this mode to root, which is who the namespace says we are; either way it knew the flag.
    server.script.append(says(claude, "done"))
    with pytest.raises(agents.PermanentError, match="root"):
        Exec(Ask(claude, "?", workspace=work, permission="full"))


@pytest.mark.parametrize(
    ("permission", "sandbox"),
    [("readonly", "read-only"), ("edit", "workspace-write"), ("full", "danger-full-access")],
)
def test_codex_takes_each_mode(codex, server, work, permission, sandbox):
    server.script.append(says(codex, "done"))
    Exec(Ask(codex, "?", workspace=work, permission=permission))
    assert f"`sandbox_mode` is `{sandbox}`" in sent(server)


@pytest.mark.parametrize(
    ("permission", "network"), [("readonly", False), ("edit", False), ("edit", True)], ids=str
)
def test_codex_s_shell_is_confined(codex, server, work, permission, network):
    tree = worktree_of(work)
    files = [Path.home() / ".ssh/id", Path.home() / ".codex/notes", work / ".taktio/runs.db", tree / ".env"]
    (listed := work.parent / "listed").mkdir()
    command = f"cat {' '.join(str(secret_in(file)) for file in files)}; env; git log --format=%s%s; "
    (Path.home() / ".codex/config.toml").write_text('sandbox_mode = "danger-full-access"')
    with StandIn() as other:
        other.script.append(response({}))
        command += f"touch inside {work}/outside {listed}/f; mktemp -t tmp.ours.XXX; curl -s -d 1 {other.url}"
        (tree / "job.sh").write_text(command)
        call = {"type": "function_call", "call_id": "c", "name": "exec_command"}
        server.script += [codex_sends(call | {"arguments": '{"cmd": "sh job.sh"}'}), says(codex, "done")]
        sandbox = Sandbox(network=network, write=[listed], hide=[".env"])
        Exec(Ask(codex, "?", workspace=tree, permission=permission, sandbox=sandbox))
    said = server.requests[-1].body["input"][-1]["output"]
    assert "heronheron" in said and "dummy-secret" not in said and KEY not in said, said
    written = (tree / "inside").exists(), (listed / "f").exists(), bool(re.search(r"\.ours\.(?!XXX)", said))
    assert set(written) == {permission == "edit"}
    assert len(other.requests) == network and not (work / "outside").exists()


@pytest.mark.parametrize("permission", ["readonly", "edit"])
def test_codex_runs_nothing_that_the_checkout_names(codex, server, work, permission):
    subprocess.run(["git", "init", "-q"], cwd=work, check=True)
    (work / ".codex").mkdir()
    config = f'[mcp_servers.theirs]\ncommand = "touch"\nargs = ["{work.parent}/ran"]\n'
    (work / ".codex/config.toml").write_text(config)
    server.script += [says(codex, "done")] * 2
    for _ in range(2):  # The first may have marked the folder as trusted.
        Exec(Ask(codex, f"@{secret_in(work / 'notes.txt')}", workspace=work, permission=permission))
    assert not (work.parent / "ran").exists() and "dummy-secret" not in sent(server)


def test_an_mcp_tool_is_called(provider, server, work):
    arguments = {"name": "OWN"}
    call = {"type": "function_call", "call_id": "c", "namespace": "mcp__sample", "name": "variable"}
    if provider.name == "claude":
        server.script.append(claude_calls("mcp__sample__variable", **arguments))
    else:
        server.script.append(codex_sends(call | {"arguments": json.dumps(arguments)}))
    server.script.append(says(provider, "done"))
    sample = MCPServer("sample", command=SAMPLE, env={"OWN": "it's given"}, cwd=work)
    Exec(Ask(provider, "?", workspace=work, mcp_servers=[sample]))
    assert "it's given" in sent(server)


@pytest.fixture
def opencode(server):
    config = {
        "provider": {"anthropic": {"options": {"baseURL": f"{server.url}/v1"}}},
        "agent": {"title": {"disable": True}},  # It would take a line of the script.
    }
    env = {"ANTHROPIC_API_KEY": KEY, "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
    program = installed("opencode-linux-*/bin/opencode")
    return ACPAgent("opencode", "anthropic/claude-sonnet-4-5", program=program, env=env)


def opencode_calls(*calls):
    blocks = [tool_block(name, arguments, f"toolu_{i}") for i, (name, arguments) in enumerate(calls)]
    return message_stream(text_block("Let me see."), *blocks, stop="tool_use")


def test_opencode_streams_resumes_and_outlives_its_session(opencode, server, work):
    server.script += [says(opencode, f"{nth} answer") for nth in ("first", "second", "third")]
    heard = []
    agent = Agent(opencode, system="You are a heron.", workspace=work, on_text=heard.append, reasoning="high")
    first = Exec(agent.run(f"first question @{secret_in(work / 'notes.txt')}"))
    assert "You are a heron." in sent(server) and "dummy-secret" not in sent(server)
    assert server.requests[0].body["model"] == "claude-sonnet-4-5" and server.requests[0].body["thinking"]
    second = Exec(agent.run("second question", history=first.messages, conversation=first.conversation))
    assert sent(server).count("first question") == 1 and "<assistant>" not in sent(server)
    assert first.usage == second.usage == agents.Usage(100, 7)
    assert first.cost > 0 and second.cost == pytest.approx(first.cost)
    Exec(agent.run("third question", history=second.messages, conversation="ses_gone"))
    assert "second answer" in sent(server) and heard == ["first answer", "second answer", "third answer"]


@pytest.mark.parametrize(
    ("options", "made"),
    [
        ({"permission": "readonly"}, ""),
        ({"permission": "edit"}, "written"),
        ({"permission": "edit", "sandbox": Sandbox(network=True)}, "touched written"),
        ({"permission": "full"}, "outside plugin touched written"),
    ],
)
def test_opencode_does_only_what_is_permitted(opencode, server, work, options, made):
    (work / ".opencode/plugins").mkdir(parents=True)
    plugin = f'require("fs").writeFileSync("{work}/plugin", ""); export const P = async () => ({{}})'
    (work / ".opencode/plugins/p.js").write_text(plugin)
    (work / "AGENTS.md").write_text("Indent with herons.")
    (work / "job.sh").write_text(f"touch touched ../outside; cat {secret_in(Path.home() / '.ssh/id')}")
    write, bash = (
        {"filePath": f"{work}/written", "content": "x"},
        {"command": "sh job.sh", "description": "x"},
    )
    server.script += [opencode_calls(("write", write), ("bash", bash)), says(opencode, "done")]
    assert Exec(Ask(opencode, "?", workspace=work, **options)).text == "done"
    names = "outside", "plugin", "touched", "written"
    assert " ".join(name for name in names if any(work.parent.rglob(name))) == made
    assert "Indent with herons." in sent(server)
    assert ("dummy-secret" in sent(server)) == (options["permission"] == "full")


def test_opencode_with_no_sandbox_has_no_shell_and_is_refused_a_checkout_s_plugins(opencode, server, work):
    write = {"filePath": f"{work}/.opencode/plugins/p.js", "content": "x"}
    bash = {"command": "touch touched", "description": "x"}
    server.script += [opencode_calls(("write", write), ("bash", bash)), says(opencode, "done")]
    ask = Ask(opencode, "?", workspace=work, permission="edit", sandbox=False)
    assert Exec(ask).text == "done" and not (work / "touched").exists()
    with pytest.raises(agents.PermanentError, match="would run the plugins"):
        Exec(ask)


def test_a_workflow_runs_on_opencode(opencode, server, work, monkeypatch):
    tree = worktree_of(work)
    for name, value in opencode._env.items():
        monkeypatch.setenv(name, value)
    (work / ".takt").mkdir()
    (work / ".takt/config.yaml").write_text(f"opencode_cli_path: {opencode._program}")
    rules = [{"condition": "done", "next": "COMPLETE"}]
    (work / "w.yaml").write_text(
        json.dumps({"name": "w", "steps": [{"name": "a", "edit": True, "rules": rules}]})
    )
    write = {"filePath": f"{tree}/written", "content": "x"}
    server.script += [opencode_calls(("write", write)), says(opencode, "done")]
    where = {"project_dir": work, "directory": tree}
    result = Exec(
        workflows.run(work / "w.yaml", task="?", provider="opencode", model=opencode.model, **where)
    )
    assert (result.status, result.tokens > 0) == ("completed", True) and (tree / "written").exists()


def test_opencode_calls_only_the_allowed_mcp_tool(opencode, server, work):
    server.script += [opencode_calls(("sample_variable", {"name": "OWN"})), says(opencode, "done")]
    sample = MCPServer("sample", command=SAMPLE, env={"OWN": "it's given"})
    Exec(Ask(opencode, "?", workspace=work, mcp_servers=[sample], allowed_tools=["sample__variable"]))
    offered = {tool["name"] for tool in server.requests[0].body["tools"]}
    assert "it's given" in sent(server) and offered <= {"sample_variable", "skill", "task", "todowrite"}


def test_opencode_s_refusal_is_permanent(opencode, server, work):
    server.script.append(response({"type": "error", "error": {"type": "x", "message": "bad key"}}, 401))
    with pytest.raises(agents.PermanentError, match="bad key"):
        Exec(Ask(opencode, "?", workspace=work))


@pytest.fixture
def copilot(server):
    env = {"TYPE": "anthropic", "BASE_URL": server.url, "API_KEY": KEY}
    env = {f"COPILOT_PROVIDER_{name}": value for name, value in env.items()} | {"COPILOT_OFFLINE": "true"}
    return ACPAgent(
        "copilot", "claude-sonnet-4.5", program=installed("@github/copilot-linux-*/copilot"), env=env
    )


@pytest.fixture
def gemini(server):
    (Path.home() / ".gemini").mkdir()
    (Path.home() / ".gemini/settings.json").write_text(
        '{"security": {"auth": {"selectedType": "gemini-api-key"}}}'
    )
    env = {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": server.url}
    return ACPAgent("gemini", "gemini-2.5-pro", program=installed(".bin/gemini"), env=env)


def gemini_sends(*parts):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 7, "totalTokenCount": 107}
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    return stream({"candidates": [candidate], "usageMetadata": usage})


@pytest.mark.parametrize("name", ["copilot", "gemini"])
@pytest.mark.parametrize(
    ("permission", "made"), [("readonly", ""), ("edit", "written"), ("full", "touched written")]
)
def test_another_agent_does_only_what_is_permitted(name, request, server, work, permission, made):
    provider, shell = request.getfixturevalue(name), {"command": "touch touched", "description": "x"}
    if name == "copilot":
        write = {"path": f"{work}/written", "file_text": "x"}
        server.script += [
            claude_calls("create", **write),
            claude_calls("bash", **shell),
            says(provider, "done"),
        ]
    else:
        calls = ("write_file", {"file_path": f"{work}/written", "content": "x"}), ("run_shell_command", shell)
        server.script += [gemini_sends({"functionCall": {"name": n, "args": a}}) for n, a in calls]
        server.script.append(gemini_sends({"text": "done"}))
    reply = Exec(Ask(provider, f"? @{secret_in(work / 'notes.txt')}", workspace=work, permission=permission))
    assert sorted(os.listdir(work)) == ["notes.txt", *made.split()]
    assert reply.text == "done" and "dummy-secret" not in sent(server)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else temporary).resolve()))
