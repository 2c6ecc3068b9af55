"""Checks of a step's work: its command gates, `edit: false`, and the files that direct and judge it."""

import os

from taktio import _project, durable
from taktio._guard import Sandbox, child_environment
from taktio._project import CommandResult, GitError, safe_name

from .. import protection
from ..environment import PreparedEnvironment
from ..format.model import AgentStep, CallStep, CommandGate, ParallelStep, Step
from ..format.settings import every_choice
from ..plan import agent_steps
from ..providers import HTTP
from ..records import Abort
from .state import Protection, RunState, WorkflowScope

_SHOWN_HEAD, _SHOWN_TAIL = 2_000, 6_000  # Test runners put their summary last.


async def first_failure(scope: WorkflowScope, step: Step) -> str | None:
    """Run the step's gates in order. Returns what to tell the agent about the first that fails."""
    run, gates = scope.run, [gate for gate in step.gates if isinstance(gate, CommandGate)]
    if gates and scope.is_protected:
        await check_protected(run, is_last=False)
    for gate in gates:
        name = gate.name or gate.command
        run.folder.log("gate_start", step=step.name, gate=name)
        await run.folder.flush()
        result, run.diff = await _run_gate(run, gate), None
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


async def _run_gate(run: RunState, gate: CommandGate) -> CommandResult:
    arguments = gate, run.directory, run.environment
    confinement = [] if run.is_format_1 else [run.sandbox]  # Its settings could not name what a gate needs.
    if run.ignored is None:
        return await durable.step(run_gate, *arguments, *confinement, idempotent=True)
    keep = (
        *run.ignored,
        *run.plan.settings.keep_ignored,
        *(g for w in run.plan.workflow.tree() for g in w.keep_ignored),
    )
    async with run.turn:
        return await durable.step(
            run_gate_on_commit, *arguments, run.base_commit, keep, *confinement, idempotent=True
        )


async def run_gate(
    gate: CommandGate, directory: str, environment: str | None, sandbox: Sandbox | None = None
) -> CommandResult:
    """Run a gate's script with both streams in `output`, and with no provider's key."""
    done = await _project.run_command(
        _project.strict_shell(f"exec 2>&1; {gate.command}"),
        os.path.join(directory, gate.cwd),
        {**child_environment(), **PreparedEnvironment(environment)},
        timeout=gate.timeout_ms / 1000,
        output_bytes=_project.LOG_BYTES,
        sandbox=sandbox,
        workspace=directory,
    )
    return CommandResult(done.failure, done.output + done.errors if done.failure else "")


async def run_gate_on_commit(
    gate: CommandGate,
    directory: str,
    environment: str | None,
    base: str,
    keep: tuple[str, ...],
    sandbox: Sandbox | None = None,
) -> CommandResult:
    """Run a gate on only what a commit would hold, and what `keep` names."""
    try:
        if problem := await _project.submodule_problem(directory, base):
            return CommandResult(problem)
        try:
            hidden = await _project.set_aside(directory, keep)
            done = await run_gate(gate, directory, environment, sandbox)
        finally:
            await _project.put_back(directory)
    except GitError as error:
        return CommandResult(str(error))
    if not (done.failure and hidden):
        return done
    note = "will not be committed, so the gate did not see them (`keep_ignored` in the workflow lets it)"
    return CommandResult(done.failure, f"{done.output}\n\ngit ignores {', '.join(hidden[:20])}. They {note}.")


def protection_for(run: RunState, step: Step) -> Protection | None:
    """None if no agent of the step can write. A called workflow's steps answer for themselves."""
    members = step.steps if isinstance(step, ParallelStep) else () if isinstance(step, CallStep) else (step,)
    agents = [a for m in members for a in (agent_steps(m.workflow) if isinstance(m, CallStep) else [m])]
    writers = [a for a in agents if isinstance(a, AgentStep) and _could_write(run, a)]
    if run.is_format_1 or not writers:
        return None
    choices = (choice for agent in writers for choice in every_choice(run.plan.settings, agent))
    roams = any(each.permission_mode == "full" or each.provider == "command" for each in choices)
    return "originals too" if roams else "working directory"


async def save_protected(run: RunState, extent: Protection) -> None:
    if run.protection != extent:
        await durable.step(protection.save, run.protected_files, extent == "originals too", idempotent=True)
    run.protection = extent


async def check_protected(run: RunState, *, is_last: bool) -> None:
    """Undo changes to the workflow, the settings and the gates' scripts, and fail the run for them."""
    run.folder.check(None)
    changed = await durable.step(protection.undo, run.protected_files, is_last, idempotent=True)
    run.protection = None if is_last else run.protection
    if changed:
        raise Abort(
            "edit_forbidden",
            "these direct or judge the run, and changed while its agents worked: "
            f"{', '.join(changed[:20])}. They were put back, and the changed ones are in "
            f"{run.folder.path}/rejected. To allow this, list them in the workflow's `allow_rewrite`",
        )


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
    """An HTTP model that must not edit gets only our tools that read, and a scenario writes what it lists."""
    # A provider from Python is any code, and a team has providers of its own.
    if run.provider is not None or step.team or step.mcp_servers:
        return True
    settings = run.plan.settings
    providers = {choice.provider for choice in every_choice(settings, step)}
    if "mock" in providers and any(entry.file_writes for entry in run.plan.scenario):
        return True
    return not providers <= {*(HTTP if step.must_not_edit else ()), "mock"}
