"""A parallel step: which sub-steps run, and what their outcomes come to."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from msgspec import Struct, structs

from taktio import Semaphore, gather
from taktio._project import quote

from ..format.conditions import Condition
from ..format.model import ABORT, AgentStep, CallStep, ParallelStep, Rule
from ..format.prompts import participants
from ..plan import agent_steps
from ..records import Abort, SubStepOutcome
from .checks import check_tree, first_failure, mark_tree
from .judging import choose_rule, select
from .state import WorkflowScope
from .work import StepResult, failures_of, make_prompt, run_agent_step, with_picked_facets

_ERROR_ROUNDS = 3
RunCall = Callable[[WorkflowScope, CallStep], Awaitable[StepResult]]


class GateFailed(Struct, frozen=True):
    feedback: str


async def run_parallel(
    scope: WorkflowScope, step: ParallelStep, run_call: RunCall
) -> StepResult | GateFailed:
    with failures_of(step.name):
        subs = [
            await with_picked_facets(scope, sub) if isinstance(sub, AgentStep) else sub
            for sub in await _participants(scope, step)
        ]
        feedback: list[str] = []
        settled = await _settle_all(scope, step, subs, feedback, run_call)
        outcomes = _outcomes(scope, step, settled)
        scope.frame.finished = {}
        reply = "\n\n".join(f"## {sub.name}\n{each.reply}" for sub, each in zip(subs, outcomes, strict=True))
        state = scope.state(tuple(each.label for each in outcomes))
        if feedback:
            with suppress(Abort):  # Only giving up outranks a failed gate.
                if (match := await choose_rule(scope, step, None, state, "")).rule.next == ABORT:
                    return StepResult(reply, match)
            return GateFailed("\n\n".join(feedback))
        return StepResult(reply, await choose_rule(scope, step, _first_agent(step), state, reply))


async def _settle_all(
    scope: WorkflowScope,
    step: ParallelStep,
    subs: list[AgentStep | CallStep],
    feedback: list[str],
    run_call: RunCall,
) -> list[SubStepOutcome | Abort]:
    """Nobody can tell which of several reviewers changed a file, so one check of the tree serves them all."""
    at_once = step.concurrency != 1 and len(subs) > 1
    readers = [sub for sub in subs if isinstance(sub, AgentStep) and _only_reads(sub)]
    mark = await mark_tree(scope, *readers) if at_once and len(readers) == len(subs) else None
    if mark or (at_once and not all(agent.must_not_edit for agent in _agents(subs))):
        scope = replace(scope, shares_tree=True)
    slots = Semaphore(step.concurrency or len(subs))
    settled = await gather(*(_settle(scope, sub, slots, feedback, run_call) for sub in subs))
    finished, scope.frame.finished = scope.frame.finished, {}  # If the check fails, a retry runs them all.
    await check_tree(scope.run, f"every sub-step of {quote(step.name)}", mark)
    scope.frame.finished = finished
    return list(settled)


def _only_reads(sub: AgentStep) -> bool:
    """A command gate may write files. Nor does a callee count: it may wait for a person who does."""
    return sub.must_not_edit and all(isinstance(g, str) for g in sub.gates)


def _agents(subs: Iterable[AgentStep | CallStep]) -> Iterator[AgentStep]:
    for sub in subs:
        yield from agent_steps(sub.workflow) if isinstance(sub, CallStep) else [sub]


def _first_agent(step: ParallelStep) -> AgentStep:
    """A group has no agent of its own, so its judge and its selector borrow the first one's provider."""
    agent = next(_agents(step.steps), AgentStep(name="", place=step.place, workflow=""))
    return structs.replace(agent, name=step.name)


async def _participants(scope: WorkflowScope, step: ParallelStep) -> tuple[AgentStep | CallStep, ...]:
    if not (selection := step.selection):
        return step.steps
    pool = {sub.name: sub.description for sub in step.steps if sub.name in selection.pool}
    caller = _first_agent(step), "dynamic-parallel-selector"
    picked = await select(scope, *caller, selection.selector, pool, reports=selection.reports)
    if selection.cumulative:
        picked = list(dict.fromkeys(scope.frame.picks.get(step.name, []) + picked))
    subs = participants(step, picked)
    scope.frame.picks[step.name] = picked
    return subs


async def _settle(
    scope: WorkflowScope, sub: AgentStep | CallStep, slots: Semaphore, feedback: list[str], run_call: RunCall
) -> SubStepOutcome | Abort:
    """A failure is returned, not raised, so that the other sub-steps finish."""
    frame, folder = scope.frame, scope.run.folder
    if sub.name in frame.finished:  # By the run that this one retries.
        return frame.finished[sub.name]
    async with slots:
        frame.visits[sub.name] = frame.visits.get(sub.name, 0) + 1
        folder.log("substep_start", step=sub.name)
        try:
            with scope.identified(sub):
                done = await (run_call(scope, sub) if isinstance(sub, CallStep) else _run_agent(scope, sub))
        except Abort as abort:
            folder.log("substep_complete", step=sub.name, error=abort.message)
            is_unrouted = isinstance(sub, CallStep)  # A callee's failure is ABORT, and never "error".
            return Abort("rule_no_match", abort.message) if is_unrouted else abort
        outcome = SubStepOutcome(done.match.rule.condition.text, done.reply)
        folder.log("substep_complete", step=sub.name, condition=outcome.label)
        if failure := await first_failure(scope, sub):
            feedback.append(f"In {sub.name}: {failure}")
        else:
            frame.finished[sub.name] = outcome
        return outcome


async def _run_agent(scope: WorkflowScope, sub: AgentStep) -> StepResult:
    """One with no rules just does its work. It gets a label that no aggregate can name."""
    rules = sub.rules or (Rule(Condition("", label=""), sub.place),)
    prompted = await make_prompt(scope, structs.replace(sub, rules=rules))
    return await run_agent_step(scope, prompted, retries_error=True)


def _outcomes(
    scope: WorkflowScope, step: ParallelStep, settled: list[SubStepOutcome | Abort]
) -> list[SubStepOutcome]:
    aborts = [each for each in settled if isinstance(each, Abort)]
    errors = [each for each in aborts if each.reason == "agent_error"]
    blocks = [each for each in aborts if each.reason == "blocked"]
    for abort in aborts:
        if abort not in errors and abort not in blocks:
            raise abort
    if errors and not step.routes_errors:
        raise errors[0]
    rounds = scope.frame.error_rounds[step.name] = (
        scope.frame.error_rounds.get(step.name, 0) + 1 if errors else 0
    )
    if rounds > _ERROR_ROUNDS:
        scope.frame.error_rounds[step.name] = 0
        raise Abort("agent_error", f"{quote(step.name)} had errors {rounds} rounds running: {errors[0]}")
    if blocks:
        raise blocks[0]
    return [SubStepOutcome("error", each.message) if isinstance(each, Abort) else each for each in settled]
