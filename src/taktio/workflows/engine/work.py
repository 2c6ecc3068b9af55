"""An agent step: the work, the reports, and the judgment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio._project import WorkflowError, quote
from taktio.agents import InvalidOutput, Message, ModelError, PermanentError

from ..format.conditions import ConditionError
from ..format.model import AgentStep, CompletionRetry, OutputContract
from ..format.prompts import Values, expand, templates, with_facets, work_prompt
from ..format.routing import Match
from ..format.settings import choose_agent
from ..records import Abort
from ..scenario import Blocked
from .calls import READING_TOOLS, AgentAnswer, AgentCall, call_agent, call_for, persona_call
from .checks import check_tree, mark_tree
from .judging import as_sections, choose_rule, select
from .state import ChatHistory, RunState, WorkflowScope
from .team import lead_team

_NUDGE = "Your reply was empty. Finish the work, and then say what you did and what came of it."
_COMPLETION_JUDGE = (
    "You check whether a piece of work covers all that its instruction asked for, and no more."
)


class StepResult(Struct, frozen=True):
    reply: str
    match: Match


StepPrompt = tuple[AgentStep, Values, str]


class Gap(Struct):
    path: str
    reason: str


class Completeness(Struct):
    complete: bool
    reason: str
    missing_obligations: list[Gap]


@contextmanager
def failures_of(step: str) -> Iterator[None]:
    """Whatever goes wrong in a step ends its workflow, with a reason."""
    try:
        yield
    except Blocked as error:
        raise Abort("blocked", f"the step {quote(step)} is blocked: {error}") from None
    except (ModelError, WorkflowError) as error:
        raise Abort("agent_error", f"the step {quote(step)} failed: {error}") from None
    except ConditionError as error:
        raise Abort("bad_condition", f"the step {quote(step)} failed: {error}") from None


async def make_prompt(scope: WorkflowScope, step: AgentStep, *, cycle_count: int | None = None) -> StepPrompt:
    with failures_of(step.name):
        values = await scope.values(step.name, templates(scope.workflow, step))
        run, step = scope.run, replace(step, visit=values.step_iteration)
        # Without a shell, it can see the files as they are and not what was taken out of them.
        only_reads = step.must_not_edit or choose_agent(run.plan.settings, step).permission_mode == "readonly"
        changes = await run.changes() if only_reads and not run.is_format_1 else None
        values = replace(values, cycle_count=cycle_count, changes=changes)
        prompt = work_prompt(scope.workflow, step, values, directory=run.directory)
        if scope.frame.is_feedback and not step.pass_previous_response:
            prompt += f"\n\n## Your last attempt\n{scope.frame.reply}"
        return step, values, prompt


async def run_agent_step(
    scope: WorkflowScope, prompted: StepPrompt, *, retries_error: bool = False
) -> StepResult:
    run, (step, values, prompt) = scope.run, prompted
    with failures_of(step.name), _reports_due(scope, step) as due:
        mark = await mark_tree(scope, step) if step.must_not_edit else None
        with _conversation(run, step) as thread:
            if step.team:
                answer = AgentAnswer(await lead_team(scope, step, prompt, values))
            else:
                answer = await _work(run, step, prompt, thread, retries_error)
            if step.completion_retry:
                answer = await _complete(run, step, step.completion_retry, prompt, answer, thread)
            await check_tree(run, f"the step {quote(step.name)}", mark)
            reply = _keep(scope, step, answer)
            values = replace(values, state=scope.state())
            evidence = await _write_reports(scope, step, due, values, reply, thread)
        return StepResult(reply, await choose_rule(scope, step, step, scope.state(), evidence))


@contextmanager
def _reports_due(scope: WorkflowScope, step: AgentStep) -> Iterator[list[OutputContract]]:
    """What is still in the list at the end was not written, so any file of its name is an earlier visit's."""
    due = list(step.reports)
    try:
        yield due
    finally:
        for report in due:
            scope.run.folder.outdate(scope.frame.report_dir, report.name)
            scope.run.reports.pop(f"{scope.frame.report_dir}/{report.name}".removeprefix("reports/"), None)


async def with_picked_facets(scope: WorkflowScope, step: AgentStep) -> AgentStep:
    if not (facets := step.dynamic_facets):
        return step
    pool = {entry.id: entry.description for entry in facets.pool}
    with failures_of(step.name):
        picked = await select(
            scope, step, "dynamic-facet-selector", facets.selector, pool, most=facets.max_selected
        )
        return with_facets(step, picked)


@contextmanager
def _conversation(run: RunState, step: AgentStep) -> Iterator[ChatHistory]:
    """The step has its conversation to itself: a sub-step with the same persona starts another."""
    choice = choose_agent(run.plan.settings, step)
    key = (step.conversation, choice.provider, choice.model, *(server.name for server in step.mcp_servers))
    thread = run.threads.pop(key, None) or ChatHistory()
    if step.session == "refresh":
        thread.forget()
    elif step.session == "compact":  # Command-line agents compact by themselves.
        spoken = (each for each in thread.messages if each.role != "tool" and not each.tool_calls)
        thread.messages = tuple(Message(each.role, each.content) for each in spoken)
    yield thread
    run.threads[key] = thread


async def _work(
    run: RunState, step: AgentStep, prompt: str, thread: ChatHistory, retries_error: bool
) -> AgentAnswer:
    """At most three calls: an empty reply is nudged once, and any other try is in a new conversation."""
    message, nudged = prompt, False
    for tries_left in (2, 1, 0):
        try:
            answer = await call_agent(run, persona_call(step, message, schema=step.schema), thread)
        except ModelError as error:
            if not isinstance(error, InvalidOutput) or error.text.strip():
                if not (retries_error and tries_left) or isinstance(error, Blocked):
                    raise
                thread.forget()
                message, retries_error = prompt, False
                continue
            answer = AgentAnswer("")
        if answer.text.strip() or answer.output is not None:
            return answer
        if nudged:
            thread.forget()
        message, nudged = prompt if nudged else _NUDGE, True
    raise PermanentError("the agent's replies were empty")


async def _complete(
    run: RunState,
    step: AgentStep,
    retry: CompletionRetry,
    prompt: str,
    answer: AgentAnswer,
    thread: ChatHistory,
) -> AgentAnswer:
    """Send the work back until a judge finds it whole. A judge that fails holds nothing up."""
    gaps: list[Gap] = []
    for attempt in range(retry.max_retry + 1):
        if attempt:
            again = "\n".join([retry.instruction, *(f"- {gap.path}: {gap.reason}" for gap in gaps)])
            try:
                answer = await call_agent(run, persona_call(step, again, schema=step.schema), thread)
            except ModelError:
                continue
        question = (
            "Is the work `complete`? Give a `reason`, and list what is missing as `missing_obligations`."
        )
        sections = {"What was asked": prompt, "The reply": answer.text, "Question": question}
        name = "review-completion-judge"
        try:
            call = AgentCall(
                step, name, _COMPLETION_JUDGE, as_sections(sections), role=name, tools=READING_TOOLS
            )
            verdict = await call_for(run, call, Completeness)
        except ModelError:
            break
        gaps = verdict.missing_obligations
        contradicts_itself = verdict.complete == bool(gaps)
        if contradicts_itself or (verdict.complete and attempt >= retry.min_retry):
            break
    return answer


def _keep(scope: WorkflowScope, step: AgentStep, answer: AgentAnswer) -> str:
    reply = answer.text if answer.text.strip() else msgspec.json.encode(answer.output).decode()
    if step.schema is not None:
        scope.frame.structured[step.name] = with_task_text(answer.output)
    scope.run.folder.transcribe(f"### Reply of {step.name}", reply)
    return reply


async def _write_reports(
    scope: WorkflowScope,
    step: AgentStep,
    due: list[OutputContract],
    values: Values,
    reply: str,
    thread: ChatHistory,
) -> str:
    """Returns what the judge is to see. After a report that cannot be had, the rest are not asked for."""
    evidence = {}
    while due and (text := await _report(scope, step, due[0], values, reply, thread)) is not None:
        if (report := due.pop(0)).use_judge:
            evidence[f"The report {report.name}"] = text
    return as_sections({"The reply": reply} | evidence) if evidence else reply


async def _report(
    scope: WorkflowScope,
    step: AgentStep,
    report: OutputContract,
    values: Values,
    reply: str,
    thread: ChatHistory,
) -> str | None:
    order = report.order or f"Write the report {report.name} on the work that you have just done."
    request = {
        "Report": expand(order, values),
        "Format": expand(report.format, values),
        "Answer": "Your whole reply is saved as the file, so give its content and nothing else. Use no tool.",
    }
    for conversation in (thread, ChatHistory()):
        context = {} if conversation.messages else {"Task": values.task, "The work": reply}
        try:
            call = persona_call(step, as_sections(context | request), tools=())
            text = (await call_agent(scope.run, call, conversation)).text.strip()
        except Blocked:
            raise
        except ModelError:
            continue
        if text:
            scope.run.folder.save(scope.frame.report_dir, report.name, f"{text}\n")
            name = f"{scope.frame.report_dir}/{report.name}".removeprefix("reports/")
            scope.run.reports[name] = None
            scope.run.folder.log("report", step=step.name, name=name)
            await scope.run.folder.flush()
            return text
    scope.run.folder.log("warning", text=f"the step {quote(step.name)} did not write {quote(report.name)}")
    return None


def with_task_text(output: Any) -> Any:
    """takt's schema `followup-task` has no `task_markdown`, yet its workflows read one."""
    match output:
        case {
            "title": str(title),
            "summary": str(summary),
            "goals": list(goals),
            "acceptance_criteria": list(tests),
            "issue": dict(issue),
        } if "task_markdown" not in output:
            lines = [title, "", summary, "", "Goals:", *(f"- {goal}" for goal in goals)]
            lines += ["", "It is done when:", *(f"- {test}" for test in tests)]
            issue = {"title": title, "labels": output.get("labels", []), **issue}
            return {**output, "task_markdown": "\n".join(lines), "issue": issue}
    return output
