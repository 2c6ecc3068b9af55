"""The Agent Client Protocol, with a scripted agent. tests/long/command_line_agents.py runs real ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, agents
from taktio._guard import sandbox_support
from taktio.agents import ACPAgent, Agent, Ask, Sandbox

needs_sandbox = pytest.mark.skipif(not sandbox_support().program, reason=sandbox_support().detail)
SEEN = [Path(__file__).parent, sys.prefix]  # They may lie in /tmp.


@pytest.fixture
def program(tmp_path, monkeypatch):
    for name in "home", "work":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    path = tmp_path / "agent"
    path.write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("acp_agent.py")} "$@"\n')
    path.chmod(0o755)
    return path


def asking(provider, orders, **options):
    if options.get("permission") != "full":
        options.setdefault("sandbox", Sandbox(read=SEEN))
    return Ask(provider, json.dumps(orders), workspace=".", **options)


@pytest.mark.parametrize(
    ("name", "argv"),
    [
        ("cursor", "--model=m acp"),
        ("copilot", "--model=m --acp --stdio"),
        ("gemini", "--model=m --acp"),
    ],
)
def test_each_agent_is_started_its_own_way_with_only_its_own_key(program, name, argv, monkeypatch):
    for each in "cursor", "copilot", "gemini", "openai":
        monkeypatch.setenv(f"{each.upper()}_API_KEY", f"dummy-{each}")
    said = json.loads(Exec(asking(ACPAgent(name, "m", program=program), {})).text)
    assert (said["argv"], said["keys"]) == (argv.split(), [f"dummy-{name}"])


def test_it_works_on_every_host(program, host):
    heard = []
    assert host(asking(ACPAgent([program]), {}, on_text=heard.append)).text == heard[0]


def test_a_session_is_resumed_or_else_given_the_transcript(program):
    agent = Agent(ACPAgent([program]), workspace=".", permission="full")
    first = Exec(agent.run('{"first": 1}'))
    second = Exec(agent.run("{}", history=first.messages, conversation=first.conversation))
    assert json.loads(second.text)["prompt"] == "{}"
    anew = Exec(agent.run("{}", history=first.messages, conversation="gone"))
    assert '{"first": 1}' in json.loads(anew.text)["prompt"]


REQUESTS = [("read", "a"), ("read", "../a"), ("edit", "a"), ("edit", ".git/config"), ("execute", None)]


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"permission": "readonly"}, "y----"),
        ({"permission": "edit"}, "y-y--"),
        ({"permission": "edit", "allowed_tools": ["Edit"]}, "--y--"),
        pytest.param(
            {"permission": "edit", "sandbox": Sandbox(network=True, read=SEEN)}, "y-y-y", marks=needs_sandbox
        ),
        ({"permission": "full"}, "yyyyy"),
    ],
)
def test_an_agent_that_asks_is_answered_by_the_permission(program, options, allowed):
    answers = json.loads(Exec(asking(ACPAgent([program]), {"ask": REQUESTS}, **options)).text)["answers"]
    assert "".join({"allow_once": "y", "reject_once": "-"}[each] for each in answers) == allowed


def test_an_agent_that_stops_at_a_refusal_is_told_to_go_on(program):
    reply = Exec(asking(ACPAgent([program]), {"ask": [("execute", None)], "give up": True}))
    assert json.loads(reply.text)["prompt"] == "This is not permitted here: execute. Go on without it."


@needs_sandbox
@pytest.mark.parametrize(("permission", "written"), [("readonly", []), ("edit", ["inside"])])
def test_an_agent_that_does_not_ask_is_held_by_the_kernel(program, permission, written):
    Exec(asking(ACPAgent([program]), {"write": ["inside", "../outside"]}, permission=permission))
    assert os.listdir() == written and not Path("../outside").exists()


@pytest.mark.parametrize(
    ("orders", "expected", "words"),
    [
        ({"error": [-32000, "Authentication required"]}, agents.PermanentError, "sign in"),
        ({"error": [-32603, "Too Many Requests"]}, agents.RateLimited, "Too Many"),
        ({"exit": 3}, agents.TruncatedStream, "status 3"),
        ({"stop": "cancelled"}, agents.TruncatedStream, "cancelled"),
    ],
)
def test_failures_are_classed(program, orders, expected, words):
    with pytest.raises(expected, match=words):
        Exec(asking(ACPAgent([program]), orders))


def test_an_effort_that_the_agent_does_not_offer_is_refused(program):
    with pytest.raises(agents.PermanentError, match="does not offer the reasoning effort"):
        Exec(asking(ACPAgent([program], reasoning="high"), {}))


def test_the_package_is_imported_only_when_it_is_used():
    code = (
        "import sys, taktio.agents as a, taktio.workflows; a.ACPAgent('gemini'); print('acp' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
