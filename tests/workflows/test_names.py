"""A name that stands for nothing is refused, or pointed out where other workflows may have it."""

import pytest

from taktio import loops
from taktio.agents import Mock
from taktio.workflows import WorkflowError, load
from taktio.workflows.format import doubts
from tests.loops.test_rounds import play

RUNTIME = """\
    provider:
      defaults: {profile: p}
      profiles:
        p: {provider: claude, options: {allowed_tools: [Raed]}}
"""


@pytest.mark.parametrize(
    "fields",
    [
        {"provider_options": {"claude": {"allowed_tools": ["Glob", "Raed"]}}},
        {"provider": {"type": "claude"}, "team_leader": {"inspect_tools": ["Raed"]}},
        {"team_leader": {"part_allowed_tools": ["Raed"]}},
    ],
)
def test_a_misspelt_tool_in_a_step(bench, fields):
    bench.workflow(bench.step("a", "ok>COMPLETE", **fields))
    with pytest.raises(WorkflowError, match=r"w\.yaml:1: there is no tool 'Raed' .* Did you mean 'Read'\?"):
        load("w")


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("config", "provider_options:\n claude:\n  allowed_tools:\n  - Glob\n  - Raed", ":5: .*'Read'"),
        ("config", "provider_options: {openai: {allowed_tools: [Teleport]}}", ":1: .*Use one of: read"),
        ("runtime", RUNTIME, ":4: .*'Read'"),
        ("config", "provider_profiles: {claud: {default_permission_mode: readonly}}", ":1: .*'claude'"),
        ("config", "disabled_builtins: [fronted]", ":1: .*'frontend'"),
    ],
)
def test_a_misspelt_name_in_the_settings(bench, file, text, said):
    bench.write(f".takt/{file}.yaml", text)
    with pytest.raises(WorkflowError, match=rf"{file}\.yaml{said}"):
        load("mini")


def test_takt_s_names_load(bench):
    tools = ["Read", "Bash(git:*)", "WebSearch", "mcp__x__y", "todowrite"]
    options = {"claude": [*tools, "Teleport"], "openai": tools, "opencode": tools, "pi": ["find"]}
    config = {
        "provider_options": {name: {"allowed_tools": each} for name, each in options.items()},
        "provider_profiles": {name: {"default_permission_mode": "edit"} for name in ("claude-sdk", "kiro")},
        "disabled_builtins": ["backend-cqrs", "magi"],
    }
    bench.write(".takt/config.yaml", config)
    assert load("mini").warnings == ()


def test_a_misspelt_server_is_refused_before_the_first_step(bench):
    bench.write(".takt/config.yaml", {"workflow_mcp_servers": {"stdio": True}})
    fields = {"mcp_servers": {"github": {"command": "true"}}}
    fields["provider_options"] = {"mock": {"allowed_tools": ["mcp__githbu"]}}
    bench.workflow(bench.step("a", "ok>b"), bench.step("b", "ok>COMPLETE", **fields))
    with pytest.raises(WorkflowError, match="Did you mean 'github'"):
        bench.run()


GATES = {"quality_gates": ["Be brief."]}


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"provider_routing": {"steps": {"reveiw": "codex"}}}, "review"),
        ({"provider_routing": {"steps": {"w/reveiw": "codex"}}}, "w/review"),
        ({"provider_routing": {"tags": {"cheep": "codex"}}}, "cheap"),
        ({"persona_providers": {"codre": "codex"}}, "coder"),
        ({"takt_providers": {"asistant": "codex"}}, "assistant"),
        ({"provider_profiles": {"claude": {"step_permission_overrides": {"reveiw": "readonly"}}}}, "review"),
        ({"workflow_overrides": {"steps": {"reveiw": GATES}}}, "review"),
        ({"workflow_overrides": {"personas": {"codre": GATES}}}, "coder"),
        ({"workflow_overrides": {"steps": {"deploy": GATES, "review": GATES, "reviews": GATES}}}, None),
    ],
)
def test_a_near_miss_in_the_settings_is_pointed_out(bench, config, meant):
    bench.write(".takt/config.yaml", config)
    bench.workflow(bench.step("review", "ok>COMPLETE", persona="coder", tags=["cheap"]))
    assert [each.fix for each in load("w").warnings] == ([f"Did you mean {meant!r}?"] if meant else [])


def test_a_selector_s_report_that_nobody_writes_is_doubted(bench):
    plan = bench.step("a", "ok>b", output_contracts={"report": [{"name": "plan.md", "format": "Be brief."}]})
    panel = {"pool": [bench.step("c", "ok", description="Always.")], "selection": {"reports": ["plna.md"]}}
    bench.workflow(plan, bench.step("b", 'all("ok")>COMPLETE', parallel=panel))
    assert "Did you mean 'plan.md'?" in [each.fix for each in doubts(load("w"))]


@pytest.mark.parametrize("provider", ["mock", Mock([])])
def test_a_misspelt_tool_in_a_loop(bench, provider):
    parts = {"agents": {"maker": {"provider": provider}}, "action": {"agent": "maker"}}
    loop = loops.define(
        "job", objective="Do it.", gates=[{"command": "true"}], allow={"tools": ["raed"]}, **parts
    )
    with pytest.raises(loops.LoopError, match=r"allow\.tools: there is no tool 'raed' .* 'read'"):
        play(loop)
