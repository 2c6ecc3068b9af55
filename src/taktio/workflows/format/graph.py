"""`workflow graph`: a workflow as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from .model import ABORT, COMPLETE, CallStep, ParallelStep, Rule, Step, Workflow


def mermaid(workflow: Workflow) -> str:
    """Sub-steps and called workflows are drawn as boxes around their steps."""
    return "flowchart TD\n" + "".join(f"  {line}\n" for line in _chart(workflow, "w"))


def _text(text: str) -> str:
    """Names and labels never become ids, and lose every character that Mermaid or HTML could read."""
    return (
        '"' + re.sub(r"[^\w .,'()/?!=+-]", lambda found: f"#{ord(found[0])};", " ".join(text.split())) + '"'
    )


def _chart(workflow: Workflow, prefix: str) -> Iterator[str]:
    ids = {step.name: f"{prefix}_{number}" for number, step in enumerate(workflow.steps)}
    rules = [rule for step in workflow.members() for rule in step.rules]
    reached = {rule.returns or rule.next for rule in rules}
    ends = {
        end: f"{prefix}_e{n}" for n, end in enumerate((COMPLETE, ABORT, *workflow.returns)) if end in reached
    }

    def edges(source: str, rules: tuple[Rule, ...]) -> Iterator[str]:
        for rule in rules:
            if rule.requires_user_input:
                yield f"{source} -.->|{_text(rule.condition.text + ' (asks a person)')}| {source}"
            elif end := rule.returns or rule.next:
                target = ids[end] if rule.next in ids else ends[end]
                yield f"{source} -->|{_text(rule.condition.text)}| {target}"

    yield f"{prefix}_start((start)) --> {ids[workflow.initial_step]}"
    for step in workflow.steps:
        yield from _node(step, ids[step.name])
    yield from (f"{node}([{_text(end)}])" for end, node in ends.items())
    for step in workflow.steps:
        yield from edges(ids[step.name], step.rules)
    for number, monitor in enumerate(workflow.loop_monitors):
        judge = f"{prefix}_j{number}"
        yield f"{judge}{{{_text('loop judge')}}}"
        yield f"{ids[monitor.cycle[-1]]} -.->|{_text(f'after {monitor.threshold} rounds')}| {judge}"
        yield from edges(judge, monitor.judge.rules)


def _node(step: Step, node: str) -> Iterator[str]:
    if isinstance(step, CallStep):
        title, inside = f"{step.name} (calls {step.workflow.name})", list(_chart(step.workflow, node))
    elif isinstance(step, ParallelStep):
        title = f"{step.name} ({'selected, ' if step.selection else ''}in parallel)"
        inside = [line for n, sub in enumerate(step.steps) for line in _node(sub, f"{node}_{n}")]
    else:
        yield f"{node}[{_text(step.name)}]"
        return
    yield f"subgraph {node} [{_text(title)}]"
    yield from (f"  {line}" for line in inside)
    yield "end"
