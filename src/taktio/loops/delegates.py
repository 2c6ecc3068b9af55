"""From the name of an agent in a loop to a call of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from taktio import durable, handle
from taktio._project import choose_from, read_text, repository_root
from taktio.agents import Agent, Ask, Permission, Provider
from taktio.agents.permission import MODES
from taktio.loops.briefing import skill_files
from taktio.loops.commands import clip
from taktio.loops.definition import Loop
from taktio.loops.errors import Failed, LoopError
from taktio.workflows import format as formats
from taktio.workflows.plan import agent_steps
from taktio.workflows.providers import Configured, Options, check_choice, options_of
from taktio.workflows.scenario import Entry, ScenarioProvider, read_scenario

_RETRY = durable.Retry(attempts=4)


async def consult(
    loop: Loop, name: str, prompt: str, directory: str, turn: int, permission: Permission, schema: Any = None
) -> Any:
    """The agent's answer, from a context that holds `prompt` and nothing else."""
    role = loop.agents[name]
    provider, options = role.provider, dict[str, Any](max_turns=100)
    if not isinstance(provider, Provider):
        choice, programs, script = await durable.step(
            lambda: _choose(loop, name), idempotent=True, name="choose agent"
        )
        given = options_of(choice)
        options = {key: getattr(given, key) for key in ("max_turns", "max_tokens", "temperature", "timeout")}
        provider = Configured(choice, programs)
        if script:
            provider = ScenarioProvider(script[min(turn, len(script)) - 1], directory)
    duties = (
        [a.responsibility for a in loop.contract.agents if a.role.lower() == name.lower()]
        if loop.contract
        else []
    )
    system = "\n\n".join(filter(None, [*duties, role.prompt])) or None
    # An agent drops each `_API_KEY` by itself, but for the one that its client needs.
    hidden = sorted(n for n in loop.secret_names() if n not in loop.allow.env and not n.endswith("_API_KEY"))
    agent: Agent[Any] = Agent(
        provider,
        system=system,
        workspace=directory,
        permission=permission,
        allowed_tools=loop.allow.tools,
        schema=schema,
        name=name,
        env=dict.fromkeys(hidden, "") or None,
        **options,
    )
    result = await handle(agent.run(prompt), {Ask: lambda ask: _RETRY.run(ask) if ask.idempotent else ask})
    if result.stop_reason in ("length", "refusal"):
        raise Failed(f"the reply of {name} was cut short ({result.stop_reason}): {clip(result.text, 400)}")
    return result.text if schema is None else result.output


def check_surroundings(loop: Loop) -> None:
    """Refuse now what would otherwise fail every item. It reaches no agent."""
    if not os.path.isdir(loop.directory):
        raise LoopError(f"workspace.directory: {loop.directory} is not a folder; create it")
    if loop.workspace.isolation == "worktree" and repository_root(loop.directory) is None:
        raise LoopError(
            f"workspace.isolation: a worktree needs a git repository, and {loop.directory} is in none"
        )
    try:
        for file in [*skill_files(loop), *(Path(source.file) for source in loop.context if source.file)]:
            read_text(file)
        for name, role in loop.agents.items():
            if not isinstance(role.provider, Provider):
                _choose(loop, name)
        for route in map(loop.route, (None, *loop.routes)):
            for action in filter(None, (route.action, route.publish)):
                if action.workflow:
                    _check_workflow(loop, action.workflow)
    except formats.WorkflowError as error:
        raise LoopError(str(error)) from None


def workflow_path(loop: Loop, name: str) -> str:
    return os.path.join(loop.folder, name) if name.endswith((".yaml", ".yml")) else name


def _check_workflow(loop: Loop, name: str) -> None:
    settings = formats.load_settings(loop.directory)
    for step in agent_steps(formats.load(workflow_path(loop, name), settings=settings)):
        mode = formats.choose_agent(settings, step).permission_mode
        if MODES.index(mode) > MODES.index(loop.allow.permission or "full"):
            raise LoopError(
                f"allow.permission: the step {step.name!r} of {name} has `{mode}`; lower it, or allow it"
            )


def _choose(loop: Loop, name: str) -> tuple[formats.AgentChoice, dict[str, str], list[Entry]]:
    role = loop.agents[name]
    for option in sorted(role.options.keys() - {*Options.__struct_fields__, "api_key"}):
        fix = choose_from(option, Options.__struct_fields__)
        raise LoopError(f"agents.{name}.options.{option}: there is no such option. {fix}")
    settings = formats.load_settings(loop.directory, provider=role.provider, model=role.model)
    choice = formats.choose_assistant(settings, name)
    choice = replace(choice, options=choice.options | role.options)
    check_choice(choice, formats.Place(f"agents.{name}"))
    if choice.provider != "mock":
        return choice, settings.cli_paths, []
    script = [entry for entry in read_scenario() if entry.persona in (name, None)]
    return choice, {}, script or [Entry(f"Mock reply for {name}.")]
