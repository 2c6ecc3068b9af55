import msgspec
import pytest

from taktio.workflows.format.model import CommandGate
from taktio.workflows.format.settings import Settings, choose_agent, choose_assistant

RUNTIME = """
version: 1
provider:
  defaults: {ladder: [small, large]}
  profiles:
    small: {provider: codex, model: s, options: {reasoning_effort: low}}
    large: {extends: small, model: l, permission_mode: full}
    other: {provider: claude, capabilities: readonly}
  targets:
    personas: {coder: {profile: large}}
    tags: {a: {profile: large}, b: {profile: other}}
    steps: {w/special: {profile: other}}
    internal_agents: {assistant: {profile: other}, selector: {profile: large}}
"""


def choice(project, top=None, flags=None, **fields):
    return choose_agent(project.settings(**flags or {}), project.step(top, **fields))


def test_defaults(project):
    found = choice(project)
    assert (found.provider, found.model, found.permission_mode, found.allowed_tools) == (
        "claude",
        None,
        "edit",
        None,
    )


def test_each_source_beats_the_one_before(project):
    project.write("~/config.yaml", {"provider": "codex", "model": "user"})
    assert choice(project).model == "user"
    routing = {"personas": {"coder": {"model": "persona"}}, "tags": {"t": {"model": "tag"}}}
    routing["steps"] = {"named": {"model": "step"}}
    project.write(".takt/config.yaml", {"model": "project", "provider_routing": routing})
    assert (choice(project).provider, choice(project).model) == ("codex", "project")
    given = {}
    for model, more in {
        "workflow": {"top": {"workflow_config": {"model": "workflow"}}},
        "persona": {"persona": "coder"},
        "tag": {"tags": ["t"]},
        "step": {"name": "named"},
        "file": {"model": "file"},
    }.items():
        given |= more
        assert choice(project, **given).model == model
    project.env["TAKT_MODEL"] = "env"
    assert choice(project, **given).model == "env"
    assert choice(project, flags={"model": "flag"}, **given).model == "flag"


def test_a_model_stays_with_its_provider(project):
    project.write(".takt/config.yaml", {"provider": "codex", "model": "gpt"})
    assert choice(project, provider="claude").model is None
    assert choice(project, provider="claude", model="opus", flags={"provider": "codex"}).model == "gpt"


def test_older_files_keep_their_provider_keys(project):
    top = {"workflow_config": {"provider_options": {"codex": {"reasoning_effort": "high"}}}}
    provider = {"type": "codex", "model": "m", "network_access": True}
    found = choice(project, top, provider=provider, provider_options={"codex": {"skills": {"repo": False}}})
    assert (found.provider, found.model) == ("codex", "m")
    assert found.options == {"reasoning_effort": "high", "network_access": True, "skills": {"repo": False}}


def test_environment_reaches_nested_keys(project):
    project.env |= {
        "TAKT_PROVIDER": "codex",
        "TAKT_PROVIDER_OPTIONS_CODEX_NETWORK_ACCESS": "false",
        "TAKT_PROVIDER_OPTIONS_CODEX_SKILLS_USER": "false",
        "TAKT_PROVIDER_PROFILES_CODEX_DEFAULT_PERMISSION_MODE": "full",
        "TAKT_WORKFLOW_COMMAND_GATES_CUSTOM_SCRIPTS": "true",
        "TAKT_MOCK_SCENARIO": "ignored.json",
    }
    gates = [{"type": "command", "command": "true"}]
    found = choice(project, capabilities=["edit", "enable-skills"], quality_gates=gates)
    assert found.options == {"network_access": False, "skills": {"repo": True, "user": False}}
    assert found.permission_mode == "full"
    project.env["TAKT_CONCURRENCY"] = "11"
    assert "$TAKT_CONCURRENCY: concurrency: expected a whole number <= 10" in project.refusal(
        project.settings
    )


@pytest.mark.parametrize(
    ("fields", "mode"),
    [
        ({}, "readonly"),
        ({"edit": True}, "edit"),
        ({"edit": True, "required_permission_mode": "readonly"}, "readonly"),
        ({"required_permission_mode": "full"}, "full"),
        ({"name": "risky", "edit": False, "required_permission_mode": "readonly"}, "full"),
    ],
)
def test_permission_modes(project, fields, mode):
    user = {"default_permission_mode": "edit", "step_permission_overrides": {"risky": "full"}}
    project.write("~/config.yaml", {"provider_profiles": {"claude": user}})
    project.write(
        ".takt/config.yaml", {"provider_profiles": {"claude": {"default_permission_mode": "readonly"}}}
    )
    assert choice(project, **fields).permission_mode == mode


def test_editing_tools_are_stripped(project):
    top, report = {"capabilities": "edit"}, {"output_contracts": {"report": [{"name": "r.md"}]}}
    reading = ("Read", "Glob", "Grep", "WebSearch", "WebFetch")
    assert (
        choice(project, top, edit=False).allowed_tools
        == choice(project, top, **report).allowed_tools
        == reading
    )
    assert "Write" in choice(project, top, edit=True, **report).allowed_tools
    assert "Write" not in choice(project, top, edit=True, capabilities="readonly").allowed_tools


def test_configured_gates_come_first_and_need_no_opt_in(project):
    command = {"type": "command", "command": "make"}
    user = {
        "quality_gates": ["u"],
        "quality_gates_edit_only": True,
        "personas": {"coder": {"quality_gates": ["p"]}},
    }
    project.write("~/config.yaml", {"workflow_overrides": user})
    project.write(".takt/config.yaml", {"workflow_overrides": {"steps": {"s": {"quality_gates": [command]}}}})
    gates = project.step(persona="coder", edit=True, quality_gates=["own", "p"]).gates
    assert gates == ("u", "p", CommandGate("make"), "own")
    assert project.step().gates == (CommandGate("make"),)


def test_runtime_profiles(project):
    project.write("~/runtime.yaml", RUNTIME)
    assert (choice(project).model, choice(project).options) == ("s", {"reasoning_effort": "low"})
    found = choice(project, persona="coder")
    assert (found.provider, found.model, found.permission_mode) == ("codex", "l", "full")
    assert choice(project, name="special", tags=["a", "b"]).provider == "claude"
    assert choose_assistant(project.settings()).provider == "claude"
    assert choose_agent(project.settings(), project.step(), role="selector").model == "l"
    assert "different profiles" in project.refusal(project.step, tags=["a", "b"])
    here = {"assignments": {"x": {"defaults": {"profile": "large"}}}, "directories": {str(project.root): "x"}}
    project.write(".takt/runtime.yaml", {"provider": here})
    assert choice(project).model == "l"
    project.write(".takt/runtime.yaml", "provider: {defaults: {profile: lrage}}")
    assert "Did you mean 'large'" in project.refusal(project.settings)


def test_two_homes_for_the_provider_are_refused(project):
    project.write(".takt/config.yaml", "provider: codex")
    project.write(".takt/runtime.yaml", "version: 1")
    assert choice(project).provider == "codex"
    project.write(".takt/runtime.yaml", RUNTIME)
    assert "config.yaml:1: `provider` is set here" in project.refusal(project.settings)


def test_rate_limit_fallback(project):
    project.write(".takt/config.yaml", "rate_limit_fallback: {switch_chain: [{provider: codex}]}")
    settings = project.settings(provider="claude", model="opus")
    found = choose_agent(settings, project.step(), fallback=settings.rate_limit_chain[0])
    assert (found.provider, found.model) == ("codex", None)


def test_settings_can_be_stored_and_hold_no_keys(project):
    project.env["TAKT_CONFIG_DIR"] = str(project.root / "elsewhere")
    project.write("elsewhere/config.yaml", "anthropic_api_key: dummy-key\nlog_level: info")
    assert "Export ANTHROPIC_API_KEY" in project.refusal(project.settings)
    project.env["ANTHROPIC_API_KEY"] = "another-dummy"
    settings = project.settings()
    stored = msgspec.json.encode(settings)
    assert msgspec.json.decode(stored, type=Settings) == settings and b"dummy-key" not in stored
