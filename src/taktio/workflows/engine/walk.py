"""From step to step, by the rules."""

from collections.abc import Awaitable
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

from taktio import ops
from taktio._project import quote, safe_name
from taktio.observe import section

from ..folder import digest
from ..format.conditions import RuleState
from ..format.model import ABORT, COMPLETE, AgentStep, CallStep, LoopMonitor, ParallelStep, Step, SystemStep
from ..format.routing import Match, fired_monitor, match_label
from ..records import Abort, Frame
from .checks import check_protected, first_failure, protection_for, save_protected
from .judging import JudgeFailed
from .parallel import GateFailed, run_parallel
from .state import WorkflowScope, ask_user, check_budget
from .system import run_system_step
from .work import StepResult, make_prompt, run_agent_step, with_picked_facets

_REPEATS_WORTH_A_WARNING = 10
_Ending = TypeVar("_Ending", bound=StepResult | GateFailed)


class _CallResult(StepResult, frozen=True):
    failure: Abort | None


async def walk(scope: WorkflowScope) -> str:
    """Run one workflow. Returns COMPLETE or the label of a `return`, and raises `Abort` for ABORT."""
    frame, workflow = scope.frame, scope.workflow
    if not any(step.name == frame.step for step in workflow.steps):  # A retry, after the file was edited.
        frame.step = workflow.initial_step
    entered: set[tuple[str, int]] = set()
    while True:
        step = workflow.step(frame.step)
        if (step.name, scope.run.iteration) in entered:  # Calls are free, so `max_steps` cannot end this.
            raise Abort("max_steps", f"{quote(step.name)} was called again with no step taken in between")
        entered.add((step.name, scope.run.iteration))
        with scope.identified(step):
            done = await _visit(scope, step)
        if done is None:
            continue
        if done.match.rule.returns:
            return done.match.rule.returns
        destination = _destination(step, done)
        frame.callees, frame.finished = {}, {}
        if destination != COMPLETE and (fired := _monitor(scope, step.name, destination)):
            frame.step = destination
            judge = fired[0].judge
            with scope.identified(judge):
                verdict = await _judge_loop(scope, judge, cycle_count=fired[1])
            if verdict:
                if verdict.match.rule.returns:
                    return verdict.match.rule.returns
                destination = _destination(judge, verdict)
        if destination == COMPLETE:
            return COMPLETE
        frame.step = destination


def _destination(step: Step, done: StepResult) -> str:
    rule = done.match.rule
    matched = f"the step {quote(step.name)} matched {quote(rule.condition.text)}"
    if rule.next is None:
        raise Abort("rule_no_match", f"{matched}, which has no `next`")
    if rule.next == ABORT:
        raise (isinstance(done, _CallResult) and done.failure) or Abort(
            "abort", f"{matched}, which leads to ABORT"
        )
    return rule.next


async def _visit(scope: WorkflowScope, step: Step) -> StepResult | None:
    """Run a step and its gates. None says to run it again."""
    run = scope.run
    if step.requires_user_input and not scope.interactive:
        cause = f"the step {quote(step.name)} has `requires_user_input`, and this run is not interactive"
        raise Abort("user_input", f"{cause}; start it from the conversation that `taktio` opens")
    if not isinstance(step, CallStep):
        await check_budget(run, step.name)
        _count(scope, step)
    if step.delay_before_ms:
        await run.folder.flush()
        await ops.Sleep(step.delay_before_ms / 1000)
    try:
        done = await _run_protected(scope, step)
    except Abort as abort:
        if abort.reason != "blocked" or not scope.interactive:
            raise
        await ask_user(run, step.name, abort.message)
        scope.frame.finished = {}
        return None
    if isinstance(done, GateFailed):
        scope.set_reply(step.name, done.feedback, is_feedback=True)
    elif done.match.rule.requires_user_input:
        await ask_user(run, step.name, done.reply)
    else:
        return done
    return None


async def _run_protected(scope: WorkflowScope, step: Step) -> StepResult | GateFailed:
    run = scope.run
    if scope.is_protected or not (extent := run.protection or protection_for(run, step)):
        return await _run_gated(scope, step)
    await save_protected(run, extent)
    try:
        done = await _run_gated(replace(scope, is_protected=True), step)
    except Abort:
        await check_protected(run, is_last=True)
        raise
    if (following := _starts_at_once(scope, done)) and protection_for(run, following) == extent:
        run.folder.check(run.protected_files)  # That step takes over what is saved.
    else:
        await check_protected(run, is_last=True)
    return done


def _starts_at_once(scope: WorkflowScope, done: StepResult | GateFailed) -> Step | None:
    """The next step, if it is certain that nothing comes before it."""
    run, workflow = scope.run, scope.workflow
    if isinstance(done, GateFailed) or (rule := done.match.rule).requires_user_input:
        return None
    if rule.next in (None, COMPLETE, ABORT, *(monitor.cycle[0] for monitor in workflow.loop_monitors)):
        return None
    step = workflow.step(rule.next or "")
    is_out_of_steps = run.max_steps is not None and run.iteration >= run.max_steps
    return None if is_out_of_steps or step.delay_before_ms or step.requires_user_input else step


async def _run_gated(scope: WorkflowScope, step: Step) -> StepResult | GateFailed:
    done = await _run_step(scope, step)
    if isinstance(done, GateFailed):
        return done
    scope.set_reply(step.name, done.reply)
    gives_up = done.match.rule.next == ABORT and not done.match.rule.requires_user_input
    failure = None if gives_up else await first_failure(scope, step)
    return GateFailed(failure) if failure else done


async def _run_step(scope: WorkflowScope, step: Step) -> StepResult | GateFailed:
    if isinstance(step, SystemStep):
        return await _logged(scope, step, run_system_step(scope, step))
    if isinstance(step, CallStep):
        return await _call(scope, step)
    if isinstance(step, ParallelStep):
        return await _logged(scope, step, run_parallel(scope, step, _call))
    # A step whose prompt cannot be made has not started.
    prompted = await make_prompt(scope, await with_picked_facets(scope, step))
    return await _logged(scope, step, run_agent_step(scope, prompted))


def _count(scope: WorkflowScope, step: Step) -> None:
    scope.run.iteration += 1
    scope.frame.visits[step.name] = scope.frame.visits.get(step.name, 0) + 1


def _start(scope: WorkflowScope, step: Step) -> None:
    run = scope.run
    run.steps.append(step.name)
    run.folder.log(
        "step_start",
        step=step.name,
        workflow=scope.workflow.name,
        iteration=run.iteration,
        max_steps=run.max_steps,
    )
    run.folder.transcribe(f"## {run.iteration}. {step.name}", "")
    most = _REPEATS_WORTH_A_WARNING
    if len(list(takewhile(step.name.__eq__, reversed(run.steps[-most - 2 :])))) == most + 1:
        run.folder.log("warning", text=f"the step {quote(step.name)} has run over {most} times in a row")


async def _logged(scope: WorkflowScope, step: Step, work: Awaitable[_Ending]) -> _Ending:
    run = scope.run

    def complete(match: Match | None, error: str | None = None) -> None:
        run.folder.log(
            "step_complete",
            step=step.name,
            rule=match and match.index,
            method=match and match.method,
            condition=match and match.rule.condition.text,
            error=error,
            tokens=run.tokens,
            cost=run.cost,
        )

    _start(scope, step)
    try:
        with section(step.name):
            done = await work
    except Abort as abort:
        if abort.reason != "rule_no_match":
            complete(None, abort.message)
        raise
    complete(done.match if isinstance(done, StepResult) else None)
    return done


async def _call(scope: WorkflowScope, step: CallStep) -> StepResult:
    run, frame, callee = scope.run, scope.frame, step.workflow
    site = f"{run.iteration}-{safe_name(step.name)}-{digest(frame.report_dir + step.name)[:4]}"
    inner = frame.callees.setdefault(step.name, Frame(callee.initial_step, f"reports/subworkflows/{site}"))
    outer = (frame.report_dir, *scope.outer_report_dirs)
    run.folder.log("call_start", step=step.name, workflow=callee.name)
    failure = None
    try:
        result = await walk(replace(scope, workflow=callee, frame=inner, outer_report_dirs=outer))
        del frame.callees[step.name]  # After a failure it stays, for a retry to go on from.
    except Abort as abort:
        result, failure = ABORT, abort
    run.folder.log("call_complete", step=step.name, result=result, error=failure and failure.message)
    if not (
        match := match_label(step.rules, RuleState(), result, "auto_select", interactive=scope.interactive)
    ):
        raise failure or Abort(
            "rule_no_match", f"no rule of {quote(step.name)} takes the result {quote(result)}"
        )
    return _CallResult(inner.reply, match, failure)


def _monitor(scope: WorkflowScope, left: str, destination: str) -> tuple[LoopMonitor, int] | None:
    """Note the step that was left. Gives the monitor that then fires, with its count of rounds."""
    frame, monitors = scope.frame, scope.workflow.loop_monitors
    if monitors:
        frame.history.append(left)
    if fired := fired_monitor(monitors, frame.history, destination):
        frame.history = []
    return fired


async def _judge_loop(scope: WorkflowScope, judge: AgentStep, *, cycle_count: int) -> StepResult | None:
    """None if the judge fails, which lets the loop go on."""
    while True:
        _count(scope, judge)
        prompted = await make_prompt(scope, judge, cycle_count=cycle_count)
        try:
            done = await _logged(scope, judge, run_agent_step(scope, prompted))
        except Abort as abort:
            if abort.reason not in ("agent_error", "blocked") or isinstance(abort, JudgeFailed):
                raise
            return None
        scope.set_reply(judge.name, done.reply)
        if not done.match.rule.requires_user_input:
            return done
        await ask_user(scope.run, judge.name, done.reply)
