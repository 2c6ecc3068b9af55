"""A step's work prompt, and the placeholders that fill it.

A template is read once, from left to right, and what is put in is never read again. So a task or a reply
keeps its braces, and nothing in it is expanded.
"""

import re
from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio._project import choose_from, quote
from taktio.agents import InvalidOutput

from .conditions import ConditionError, RuleState, parse_ref, read
from .model import AgentStep, CallStep, Facet, ParallelStep, Workflow

_PLACEHOLDER = re.compile(r"\{([a-z_]+)(?::([^{}\n]+))?\}")
EXCERPT_CHARS = 2_000


class Values(Struct, frozen=True, kw_only=True):
    """What fills placeholders. One whose value is None stays as written."""

    task: str
    user_inputs: tuple[str, ...] = ()
    previous_response: str | None = ""  # None when the step has `pass_previous_response: false`
    previous_response_path: str | None = None  # the full copy; without one, nothing is cut
    iteration: int = 1
    max_steps: int | None = None
    step_iteration: int = 1
    report_dir: str | None = None
    reports: Mapping[str, str] = {}  # the text of those that exist, among `placed(template, "report")`
    vars: Mapping[str, str] = {}
    state: RuleState = RuleState()
    review_scope: str | None = None
    cycle_count: int | None = None
    changes: str | None = None  # the diff, for a step that has no means to run git


def placed(template: str, name: str) -> list[str]:
    """The argument of each `{name:argument}` in a template, and "" for each `{name}`."""
    return [argument.strip() for found, argument in _PLACEHOLDER.findall(template) if found == name]


def placed_reports(template: str) -> list[str]:
    """A bare `{report}` names none, and stays as written."""
    return list(filter(None, placed(template, "report")))


def _excerpt(text: str, full_copy: str | None) -> str:
    if full_copy is None or len(text) <= EXCERPT_CHARS:
        return text
    return f"{text[:EXCERPT_CHARS]}\n\n[Cut short here. Read the whole text in {full_copy} before you go on.]"


def expand(template: str, values: Values) -> str:
    """Raises `ConditionError` for a state value that is missing or is not a scalar."""

    def fill(found: re.Match[str]) -> str:
        value = _plain(found[1], values) if found[2] is None else _named(found[1], found[2].strip(), values)
        return found[0] if value is None else str(value)

    return _PLACEHOLDER.sub(fill, template)


def _plain(name: str, values: Values) -> object:
    match name:
        case "task" | "iteration" | "step_iteration" | "report_dir" | "review_scope" | "cycle_count":
            return getattr(values, name)
        case "user_inputs":
            return "\n".join(values.user_inputs)
        case "max_steps":
            return values.max_steps or "infinite"
        case "previous_response" if values.previous_response is not None:
            return _excerpt(values.previous_response, values.previous_response_path)
    return None


def _named(name: str, argument: str, values: Values) -> str | None:
    match name:
        case "report":
            return values.reports.get(argument, f"(The report {argument} has not been written.)")
        case "var":
            return values.vars.get(argument, "unspecified")
        case "structured" | "context" | "effect":
            value = read(parse_ref(f"{name}.{argument}"), values.state)
            if isinstance(value, list | dict) and name != "context":
                raise ConditionError(f"{{{name}:{argument}}} is a list or an object. Name one value in it.")
            return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return None


SEPARATOR = "\n\n---\n\n"


def templates(workflow: Workflow, step: AgentStep) -> str:
    """All the text that is expanded for a step. `placed` on it tells which reports and git facts to fetch."""
    texts = [step.instruction, *(item.text for item in (*step.policies, *step.knowledge))]
    texts += [rule.text for rule in workflow.shared_rules]
    texts += [text for report in step.reports for text in (report.format, report.order or "")]
    return "\n".join(texts)


def work_prompt(workflow: Workflow, step: AgentStep, values: Values, *, directory: str) -> str:
    """The message that starts a step's work; its persona is the system prompt.

    Policy and knowledge go in whole: a pointer to them costs a turn, and is often not followed.
    """
    values = replace(values, vars=workflow.vars)
    if not step.pass_previous_response:
        values = replace(values, previous_response=None)

    def unless_placed(name: str) -> str:
        absent = placed(step.instruction, name) or getattr(values, name) is None
        return "" if absent else expand(f"{{{name}}}", values)

    def joined(facets: Iterable[Facet]) -> str:
        return expand(SEPARATOR.join(facet.text for facet in facets), values)

    def shared(before_instruction: bool) -> list[str]:
        rules = workflow.shared_rules
        return [expand(rule.text, values) for rule in rules if rule.before_instruction == before_instruction]

    sections = {
        "Working directory": directory,
        "Standing rules": "\n\n".join([_standing_rules(step), *shared(False)]),
        "Knowledge": joined(step.knowledge),
        "Where you are": _position(workflow, step, values),
        "Task": unless_placed("task"),
        "Previous reply": unless_placed("previous_response"),
        "Changes in the working directory": values.changes or "",
        "Answers from the user": unless_placed("user_inputs"),
        "Rules for every step": "\n\n".join(shared(True)),
        "Instruction": expand(step.instruction, values),
        "Before you finish": "\n".join(f"- {gate}" for gate in step.gates if isinstance(gate, str)),
        "Policy": joined(step.policies),
    }
    return "\n\n".join(f"## {title}\n{text}" for title, text in sections.items() if text.strip())


def _standing_rules(step: AgentStep) -> str:
    rules = ["Stay in the working directory."]
    if not step.allow_git_commit:
        rules.append("Do not run git add, git commit or git push: the workflow does that.")
    if step.edit is not None:
        rules.append("You may edit files." if step.edit else "Do not create, change or delete any file.")
    if step.reports:
        rules.append("You will be asked for your report afterwards; do not write it to a file yourself.")
    return "\n".join(f"- {rule}" for rule in rules)


def _position(workflow: Workflow, step: AgentStep, values: Values) -> str:
    budget = f" of at most {values.max_steps}" if values.max_steps else ""
    lines = [
        f"Workflow: {workflow.name}" + (f" ({workflow.description.strip()})" if workflow.description else ""),
        f"Its steps: {', '.join(other.name for other in workflow.steps)}",
        f"This step: {step.name}, visit {values.step_iteration}; step {values.iteration}{budget} in the run",
    ]
    if values.report_dir:
        lines.append(f"Reports: {values.report_dir}")
    return "\n".join(lines)


def with_facets(step: AgentStep, selected_ids: Collection[str]) -> AgentStep:
    """The step with its selector's picks after its own facets. Raises `InvalidOutput` for a bad pick."""
    pool = step.dynamic_facets.pool if step.dynamic_facets else ()
    _check_ids(selected_ids, [entry.id for entry in pool])
    most = step.dynamic_facets and step.dynamic_facets.max_selected
    if most and len(set(selected_ids)) > most:
        raise InvalidOutput(
            f"the selector picked {len(set(selected_ids))} facets, and max_selected is {most}"
        )
    picked = [entry for entry in pool if entry.id in selected_ids]
    policies = (*step.policies, *(facet for entry in picked for facet in entry.policies))
    knowledge = (*step.knowledge, *(facet for entry in picked for facet in entry.knowledge))
    return replace(step, policies=_distinct(policies), knowledge=_distinct(knowledge))


def participants(step: ParallelStep, selected_ids: Collection[str] = ()) -> tuple[AgentStep | CallStep, ...]:
    """The sub-steps to run, in file order. Raises `InvalidOutput` for a bad pick, or if none is left."""
    pool = step.selection.pool if step.selection else ()
    _check_ids(selected_ids, pool)
    chosen = tuple(sub for sub in step.steps if sub.name not in pool or sub.name in selected_ids)
    if not chosen:
        raise InvalidOutput(f"the selector picked no sub-step of {quote(step.name)}, which has no fixed one")
    return chosen


def _distinct(facets: Iterable[Facet]) -> tuple[Facet, ...]:
    return tuple({facet.text: facet for facet in facets}.values())


def _check_ids(selected_ids: Iterable[str], known: Collection[str]) -> None:
    for picked in selected_ids:
        if picked not in known:
            raise InvalidOutput(
                f"the selector picked the unknown id {quote(picked)}. {choose_from(picked, known)}"
            )
