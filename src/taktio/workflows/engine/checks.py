"""Checks of a step's work: its command gates, and `edit: false` against the working tree."""

import os

from taktio import _project, durable
from taktio._project import CommandResult, safe_name

from ..environment import PreparedEnvironment
from ..format import AgentStep, CommandGate, Step, choose_agent
from ..providers import HTTP
from ..records import Abort
from .state import RunState, WorkflowScope

_SHOWN_HEAD, _SHOWN_TAIL = 2_000, 6_000  # Test runners put their summary last.


async def first_failure(run: RunState, step: Step) -> str | None:
    """Run the step's gates in order. Returns what to tell the agent about the first that fails."""
    for gate in step.gates:
        if isinstance(gate, str):
            continue
        name = gate.name or gate.command
        run.folder.log("gate_start", step=step.name, gate=name)
        await run.folder.flush()
        result = await durable.step(run_gate, gate, run.directory, run.environment, idempotent=True)
        run.folder.log("gate_complete", step=step.name, gate=name, failure=result.failure)
        if result.failure:
            output = result.output
            path = run.folder.save("context/gates", f"{run.iteration}-{safe_name(step.name)}.log", output)
            if len(output) > _SHOWN_HEAD + _SHOWN_TAIL:
                output = f"{output[:_SHOWN_HEAD]}\n[The rest is in {path}.]\n{output[-_SHOWN_TAIL:]}"
            feedback = (
                f"The quality gate `{name}` failed: {result.failure}. Fix the cause.\n\n"
                f"$ {gate.command}\n{output or '(no output)'}"
            )
            run.folder.transcribe(f"### Gate of {step.name}", feedback)
            return feedback
    return None


async def run_gate(gate: CommandGate, directory: str, environment: str | None) -> CommandResult:
    where, seconds = os.path.join(directory, gate.cwd), gate.timeout_ms / 1000
    done = await _project.run_gate(gate.command, where, PreparedEnvironment(environment), timeout=seconds)
    return CommandResult(done.failure, done.output + done.errors if done.failure else "")


async def mark_tree(scope: WorkflowScope, *steps: AgentStep) -> str | None:
    """The tree as it is before `steps`, which must not edit. None if there is nothing to check."""
    run = scope.run
    if scope.shares_tree or not any(_could_write(run, step) for step in steps):
        return None
    mark = await durable.step(_project.mark_tree, run.directory, run.folder.path, idempotent=True)
    return run.folder.path + mark.rpartition(os.path.basename(run.folder.path))[2]  # It may have moved since.


async def check_tree(run: RunState, who: str, mark: str | None) -> None:
    if mark and (changed := await durable.step(_project.changes_since, run.directory, mark, idempotent=True)):
        raise Abort(
            "edit_forbidden",
            f"{who} has `edit: false`, and these changed while it ran: "
            f"{', '.join(changed[:20])}. Undo that, have git ignore them, or set `edit: true`",
        )


def _could_write(run: RunState, step: AgentStep) -> bool:
    """An HTTP model gets only our tools that read, and a scenario writes only what it lists."""
    # A provider from Python is any code, and a team has providers of its own.
    if run.provider is not None or step.team or step.mcp_servers:
        return True
    settings = run.plan.settings
    providers = {
        choose_agent(settings, step, role=role, fallback=fallback).provider
        for role in (None, *settings.routes.internal_agents)  # The step's judges.
        for fallback in (None, *settings.rate_limit_chain)
    }
    if "mock" in providers and any(entry.file_writes for entry in run.plan.scenario):
        return True
    return not providers <= {*HTTP, "mock"}
