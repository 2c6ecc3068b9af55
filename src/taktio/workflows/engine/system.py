"""A system step: its inputs, then its effects, then its rules."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from taktio import _project, durable
from taktio._project import GitError, quote
from taktio.agents import ModelError

from .. import system
from ..folder import digest
from ..format.conditions import ConditionError, parse_ref, read
from ..format.model import SystemStep
from ..format.prompts import Values, expand, work_prompt
from ..records import Abort
from ..system import Facts, SystemEffect
from .calls import call_agent, persona_call
from .judging import choose_rule
from .state import WorkflowScope
from .work import StepResult, failures_of

_STATE = re.compile(r"\{(context|structured|effect):([^{}\n]+)\}")


async def run_system_step(scope: WorkflowScope, step: SystemStep) -> StepResult:
    run, frame = scope.run, scope.frame
    request = replace(run.request, project_dir=run.plan.settings.project_dir, run_id=run.plan.run_id)
    if run.provider is not None:  # A queued task cannot be given that object, and follows the settings.
        request = replace(request, provider=None)
    with failures_of(step.name):
        try:
            arguments = step.inputs, request, run.directory, frame.context.get(step.name, {})
            frame.context[step.name] = await durable.step(system.read_inputs, *arguments, idempotent=True)
        except GitError as error:
            raise Abort("git", f"the step {quote(step.name)} could not read its inputs: {error}") from None
        for written in step.effects:
            effect = _filled(scope, written)
            # A retry of the run has the same key, so it does not repeat the effects before a failure.
            key = digest(
                f"{run.series}/{frame.report_dir}/{step.name}/{frame.passes.get(step.name, 0)}/{effect.type}"
            )
            if effect.type in ("sync_with_root", "resolve_conflicts_with_ai"):
                result = await _sync(scope, step, effect, key)
            else:
                result = await durable.step(system.act, effect, request, key, idempotent=True)
            frame.effect.setdefault(step.name, {})[effect.type] = result
            run.folder.log("effect", step=step.name, effect=effect.type, **result)
        reply = msgspec.json.encode(
            {"context": frame.context[step.name], "effect": frame.effect.get(step.name, {})}
        ).decode()
        match = await choose_rule(scope, step, step.agent, scope.state(), reply)
    frame.passes[step.name] = frame.passes.get(step.name, 0) + 1
    return StepResult(f"The system step {step.name} is done.", match)


def _filled(scope: WorkflowScope, written: Facts) -> SystemEffect:
    """A placeholder that stands alone keeps its value's type."""
    values = Values(task="", state=scope.state())

    def fill(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if alone := _STATE.fullmatch(value):
            return read(parse_ref(f"{alone[1]}.{alone[2]}"), values.state)
        return _STATE.sub(lambda found: expand(found[0], values), value)

    try:
        return msgspec.convert({key: fill(value) for key, value in written.items()}, SystemEffect)
    except msgspec.ValidationError as error:
        raise ConditionError(f"`{written['type']}` was given a wrong value: {error}") from None


async def _sync(scope: WorkflowScope, step: SystemStep, effect: SystemEffect, key: str) -> Facts:
    run, conflicts = scope.run, list[str]()
    folder = system.sync_folder(project := run.plan.settings.project_dir, key)
    try:
        branch, conflicts = await durable.step(system.begin_sync, project, effect.pr, key, idempotent=True)
        if conflicts and effect.type == "sync_with_root":
            result = system.ending(f"these conflict: {', '.join(conflicts)}", failed=False, conflicted=True)
        else:
            if conflicts and step.agent:
                prompt = work_prompt(
                    scope.workflow, step.agent, Values(task=run.request.task), directory=folder
                )
                await call_agent(run, persona_call(step.agent, prompt, directory=folder))
            await durable.step(system.push_sync, project, branch, conflicts, key, idempotent=True)
            result = system.ending(conflicted=False)
    except (GitError, ModelError) as error:
        result = system.ending(error, conflicted=bool(conflicts))
    await durable.step(_project.remove_worktree, project, folder, idempotent=True)
    return result
