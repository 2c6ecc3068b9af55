"""`workflow doctor`: what looks like a mistake in a workflow that loads."""

from collections.abc import Iterator

from taktio._project import Place, Problem, choose_from, quote

from .conditions import Comparison, Condition, Contains, Exists, Ref
from .model import ABORT, COMPLETE, AgentStep, CallStep, ParallelStep, Step, SystemStep, Workflow
from .prompts import placed, placed_reports
from .rules import outcomes_of


def doubts(root: Workflow) -> list[Problem]:
    agents = [step for workflow in root.tree() for step in workflow.members() if isinstance(step, AgentStep)]
    warnings = [*root.warnings, *_unwritten_reports(root, agents)]
    for workflow in root.tree():
        warnings += _dead_ends(workflow)
        for step in workflow.members():
            warnings += _unrouted(step)
            warnings += _unknown_state(step, workflow)
    return list(dict.fromkeys(warnings))


def _dead_ends(workflow: Workflow) -> Iterator[Problem]:
    exits = {step.name: list(step.rules) for step in workflow.steps}
    for monitor in workflow.loop_monitors:
        exits[monitor.cycle[-1]] += monitor.judge.rules
    reached, pending = set(), [workflow.initial_step]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            rules = (rule for rule in exits.get(name, ()) if not rule.requires_user_input)
            pending += [COMPLETE if rule.returns else rule.next or ABORT for rule in rules]
    for step in workflow.steps:
        if step.name not in reached:
            yield Problem(
                step.place, f"no rule leads to the step {quote(step.name)}", "Route to it, or remove it."
            )
    if COMPLETE not in reached:
        yield Problem(Place(workflow.file), "no route leads to COMPLETE", "Add a rule with `next: COMPLETE`.")


def _unrouted(step: Step) -> Iterator[Problem]:
    if isinstance(step, CallStep):
        routed = {rule.condition.text for rule in step.rules}
        for result in (COMPLETE, *step.workflow.returns):
            if result not in routed:
                yield Problem(step.place, f"no rule takes the call's result {quote(result)}", "Add one.")
    if isinstance(step, ParallelStep):
        possible = dict.fromkeys(outcome for sub in step.steps for outcome in outcomes_of(sub))
        for rule in step.rules:
            for target in rule.condition.aggregate.targets if rule.condition.aggregate else ():
                if target not in possible:
                    cause = f"no sub-step has the outcome {quote(target)}"
                    yield Problem(rule.place, cause, choose_from(target, possible))


def _unwritten_reports(root: Workflow, agents: list[AgentStep]) -> Iterator[Problem]:
    written = dict.fromkeys(report.name for step in agents for report in step.reports)
    reads = [
        (step.place, "instruction", name) for step in agents for name in placed_reports(step.instruction)
    ]
    for step in (step for workflow in root.tree() for step in workflow.steps):
        if isinstance(step, ParallelStep) and step.selection:
            reads += [(step.place, "selector", name) for name in step.selection.reports]
    for place, reader, name in reads:
        if name not in written:
            fix = choose_from(name, written, otherwise="Add it to a step's `output_contracts`.")
            yield Problem(place, f"the {reader} reads {quote(name)}, which no step writes", fix)


def _unknown_state(step: Step, workflow: Workflow) -> Iterator[Problem]:
    schemas = {
        s.name: s.schema for s in workflow.members() if isinstance(s, AgentStep) and s.schema is not None
    }
    systems = [each.name for each in workflow.steps if isinstance(each, SystemStep)]
    reads = [(rule.place, ref.path) for rule in step.rules for ref in _refs(rule.condition)]
    if isinstance(step, AgentStep):
        for root in ("structured", "context", "effect"):
            reads += [
                (step.place, (root, *path.split("."))) for path in placed(step.instruction, root) if path
            ]
    for place, (root, source, *keys) in reads:
        if root != "structured":
            if source not in systems:
                fix = choose_from(source, systems, otherwise="Add one with `kind: system`.")
                yield Problem(place, f"there is no system step {quote(source)} to fill `{root}`", fix)
        elif source not in schemas:
            fix = choose_from(source, schemas, otherwise="Give that step `structured_output`.")
            yield Problem(place, f"no step {quote(source)} has structured output", fix)
        elif keys and (known := schemas[source].get("properties")) and keys[0].partition("[")[0] not in known:
            yield Problem(
                place, f"the schema of {quote(source)} has no {quote(keys[0])}", choose_from(keys[0], known)
            )


def _refs(condition: Condition) -> Iterator[Ref]:
    for clause in (clause for clauses in condition.when for clause in clauses):
        if isinstance(clause, Contains | Exists):
            yield clause.items
        else:
            operands = (clause.left, clause.right) if isinstance(clause, Comparison) else (clause.operand,)
            yield from (operand for operand in operands if isinstance(operand, Ref))
