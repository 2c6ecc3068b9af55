"""The names in `allowed_tools`."""

import pytest

from taktio import Exec
from taktio.agents import ACPAgent, Agent, Ask, ClaudeCode, MCPServer, Mock
from taktio.agents.allowed import Settled
from tests.agents.test_programs import INIT, Fake, result

PROVIDERS = [Mock([]), ClaudeCode(program="/no/claude"), ACPAgent("opencode", program="/no/opencode")]
SLIPS = {"raed": "read", "Raed": "Read", "shel": "shell", "Bsah(git:*)": "Bash", "Web_Search": "WebSearch"}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_slip_is_refused_with_the_nearest_name(provider):
    for wrong, right in SLIPS.items():
        with pytest.raises(ValueError, match=f"Did you mean '{right}'"):
            Agent(provider, allowed_tools=["Glob", wrong])
        with pytest.raises(ValueError, match=f"Did you mean '{right}'"):
            Ask(provider, "?", allowed_tools=[f"Glob, {wrong}"])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_names_of_every_program_are_taken(provider):
    names = "Read Glob Bash(git:*) WebSearch Task mcp__x__y mcp__x x__* bash todowrite apply_patch list"
    Agent(provider, allowed_tools=names.split())
    Agent(provider, allowed_tools=Settled(["raed"]))


def test_a_name_like_no_other_is_left_to_claude_alone(tmp_path, caplog):
    for provider in PROVIDERS[0], PROVIDERS[2]:
        with pytest.raises(ValueError, match=r"no tool 'Teleport' to allow\. Use one of: read, list"):
            Agent(provider, allowed_tools=["Teleport"])
    fake = Fake(tmp_path)
    fake.prints(INIT | {"tools": ["Teleport"]}, result())
    Exec(
        Ask(ClaudeCode(program=fake.program), "?", permission="edit", allowed_tools=["Teleport", "Levitate"])
    )
    assert "--tools=Teleport,Levitate" in fake["argv"]
    assert caplog.messages == ["allowed_tools names 'Levitate', and claude offers no such tool"]


def test_an_agent_s_own_tools_may_be_named():
    def double(number: int) -> int:
        return 2 * number

    Agent(Mock([]), tools=[double], allowed_tools=["double"])
    with pytest.raises(ValueError, match="Did you mean 'double'"):
        Agent(Mock([]), tools=[double], allowed_tools=["duoble"])


def test_case_does_not_count_and_an_entry_may_hold_several(tmp_path):
    names = ["read", "glob, grep", "bash(echo f(a), b),webfetch"]
    Exec(Agent(model := Mock(["done"]), workspace=tmp_path, permission="full", allowed_tools=names).run("go"))
    assert [each.name for each in model.asks[0].tools] == ["read", "list", "search"]
    fake = Fake(tmp_path)
    fake.prints(INIT, result())
    Exec(Ask(ClaudeCode(program=fake.program), "?", permission="edit", allowed_tools=names))
    flags = {"--tools=Read,Glob,Grep,Bash,WebFetch", "--allowed-tools=Bash(echo f(a), b),WebFetch"}
    assert flags < set(fake["argv"].splitlines())


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_slip_in_a_server_s_name_is_refused(provider):
    servers = [MCPServer("github", command=["/no/server"])]
    with pytest.raises(ValueError, match=r"no MCP server 'githbu' to allow\. Did you mean 'github'"):
        Agent(provider, mcp_servers=servers, allowed_tools=["mcp__githbu__issue"])
    Agent(provider, mcp_servers=servers, allowed_tools=["github__*", "github2__*"])
