"""Reading a step's rules, and refusing those that could not be followed."""

from collections.abc import Callable, Collection, Sequence

from taktio._project import Node, Problem, choose_from, quote, refusal

from .conditions import ConditionError, parse_condition
from .model import ABORT, COMPLETE, AgentStep, CallStep, ParallelStep, Rule

Warn = Callable[[Problem], None]
_GRAMMAR = 'Write a label, when(structured.STEP.KEY == "x"), all("label") or any("label").'


def read_rules(
    step: Node, steps: Collection[str] | None, returns: Collection[str], warn: Warn
) -> tuple[Rule, ...]:
    """`steps` names the destinations. It is None for a sub-step, whose `next` is ignored."""
    rules = tuple(_read_rule(node, steps, returns) for node in step["rules"])
    if not rules and steps is not None:
        warn(step.warning("this step has no rules, so a run that reaches it aborts", "Add `rules`."))
    appendices: dict[str, str | None] = {}
    for rule in rules:
        label = rule.condition.label
        if label and appendices.setdefault(label, rule.appendix) != rule.appendix:
            cause = f"rules with the label {quote(label)} differ in `appendix`"
            raise refusal(rule.place, cause, "Give them the same one.")
        if rule.condition.aggregate and not step["parallel"]:
            cause = "all(...) and any(...) count sub-steps, and this step has none"
            raise refusal(rule.place, cause, "Use a label, or add `parallel`.")
        if steps is not None and not (rule.next or rule.returns or rule.requires_user_input):
            warn(Problem(rule.place, "this rule leads nowhere, so a run that takes it aborts", "Add `next`."))
    return rules


def _read_rule(node: Node, steps: Collection[str] | None, returns: Collection[str]) -> Rule:
    written = node["condition"] or node["when"]  # Earlier releases of takt have `when: X` for `when(X)`.
    if bool(node["condition"]) == bool(node["when"]):
        raise node.error("a rule needs one `condition`, or else one `when`", "Write `condition: LABEL`.")
    try:
        condition = parse_condition(f"when({written.text()})" if node["when"] else written.text())
    except ConditionError as error:
        raise written.error(f"invalid condition: {error}", _GRAMMAR) from None
    destination, result = node["next"], node["return"]
    if result and steps is None:
        raise result.error("a parallel sub-step cannot `return`", "Return from a rule of its parent.")
    if result and destination:
        raise result.error("this rule has both `next` and `return`", "Keep one.")
    return Rule(
        condition,
        node.place,
        known_step(destination, [*steps, COMPLETE, ABORT]) if destination and steps is not None else None,
        result.among(returns, "`subworkflow.returns`") if result else None,
        node["appendix"].optional_text(),
        node["interactive_only"].flag(),
        node["requires_user_input"].flag(),
    )


def known_step(name: Node, steps: Collection[str]) -> str:
    if name.text() not in steps:
        raise name.error(f"there is no step {name.describe()}", choose_from(name.text(), steps))
    return name.text()


def check_call_rules(step: CallStep) -> None:
    results = (COMPLETE, ABORT, *step.workflow.returns)
    for rule in step.rules:
        if rule.condition.text not in results:
            cause = f"the workflow {quote(step.workflow.name)} cannot end with {quote(rule.condition.text)}"
            raise refusal(rule.place, cause, choose_from(rule.condition.text, results))


def check_aggregates(step: ParallelStep, warn: Warn) -> None:
    for rule in step.rules:
        if not (aggregate := rule.condition.aggregate):
            continue
        targets = aggregate.targets
        if step.selection:
            _check_dynamic(rule, targets, step.steps)
        elif aggregate.kind == "all" and len(targets) not in (1, len(step.steps)):
            cause = f"all(...) names {len(targets)} outcomes for {len(step.steps)} sub-steps, and never holds"
            warn(Problem(rule.place, cause, "Name one for all of them, or one for each."))


def outcomes_of(step: AgentStep | CallStep) -> list[str]:
    return [*(rule.condition.text for rule in step.rules), "error"]


def _check_dynamic(rule: Rule, targets: tuple[str, ...], subs: Sequence[AgentStep | CallStep]) -> None:
    if len(targets) != 1 or parse_condition(targets[0]).when:
        cause = "in a dynamic parallel step, all(...) and any(...) take one plain label"
        raise refusal(rule.place, cause, "Write a rule for each label.")
    for sub in subs:
        if targets[0] not in outcomes_of(sub):
            cause = f"the sub-step {quote(sub.name)} has no rule {quote(targets[0])}"
            raise refusal(rule.place, cause, "Give every sub-step of a dynamic parallel step that label.")
