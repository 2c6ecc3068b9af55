"""Which rule wins, what a judge answered, and when a loop monitor steps in.

After a step's work and reports, an engine does this:

    match = match_without_judge(step.rules, state, interactive=interactive)
    if match is None and len(options := candidates(step.rules, interactive=interactive)) > 1:
        ...  # Ask the judge stages in turn, until `read_verdict` gives one of the options.
        match = match_label(step.rules, state, label, stage, interactive=interactive)

No match aborts the run with `rule_no_match`, and a `ConditionError` aborts it too.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .conditions import RuleState, holds
from .model import LoopMonitor, Rule

JudgeStage = Literal["structured_output", "phase3_tag", "ai_judge"]
Method = Literal["auto_select", "aggregate", "structured_output", "phase3_tag", "ai_judge"]
JUDGE_STAGES: tuple[JudgeStage, ...] = ("structured_output", "phase3_tag", "ai_judge")


class Match(Struct, frozen=True):
    """`index` counts all of the step's rules from 0, the hidden ones too."""

    index: int
    rule: Rule
    method: Method


def _visible(rules: Sequence[Rule], interactive: bool) -> Iterator[tuple[int, Rule]]:
    return ((index, rule) for index, rule in enumerate(rules) if interactive or not rule.interactive_only)


def candidates(rules: Sequence[Rule], *, interactive: bool) -> dict[str, str | None]:
    """Each distinct label and its appendix, in order of first appearance. Judges number them from 1."""
    visible = (rule for _, rule in _visible(rules, interactive))
    return {rule.condition.label: rule.appendix for rule in visible if rule.condition.label is not None}


def match_without_judge(rules: Sequence[Rule], state: RuleState, *, interactive: bool) -> Match | None:
    """A rule ahead of the first label, else the winner given a sole label, which needs no judge."""
    for index, rule in _visible(rules, interactive):
        if rule.condition.label is not None:
            break
        if holds(rule.condition, state):
            return Match(index, rule, _method(rule, "auto_select"))
    options = candidates(rules, interactive=interactive)
    if len(options) != 1:
        return None
    return match_label(rules, state, next(iter(options)), "auto_select", interactive=interactive)


def match_label(
    rules: Sequence[Rule], state: RuleState, label: str, method: Method, *, interactive: bool
) -> Match | None:
    """The first rule that holds, now that `method` has selected `label`."""
    for index, rule in _visible(rules, interactive):
        if holds(rule.condition, state, label):
            return Match(index, rule, _method(rule, method))
    return None


def _method(rule: Rule, for_label: Method) -> Method:
    if rule.condition.aggregate:
        return "aggregate"
    return "auto_select" if rule.condition.label is None else for_label


def read_verdict(
    stage: JudgeStage, step_name: str, options: Sequence[str], text: str, structured: Any = None
) -> str | None:
    """The option that a judge's reply names, or None to go on to the next stage.

    `structured` is the provider's native structured output, if it gave any.
    """
    number: Any = None
    if stage == "phase3_tag":
        tags = re.findall(rf"\[{re.escape(step_name)}:([0-9]{{1,9}})\]", text, re.IGNORECASE)
        number = int(tags[-1]) if tags else None
    else:
        answer = structured if isinstance(structured, dict) else json_object_in(text) or {}
        if isinstance(answer.get("reason"), str):
            number = answer.get("step" if stage == "structured_output" else "matched_index")
    valid = range(1, len(options) + 1)
    if stage == "ai_judge" and number not in valid:
        tag = re.search(r"\[JUDGE:([0-9]{1,9})\]", text, re.IGNORECASE)
        number = int(tag[1]) if tag else None
    return options[int(number) - 1] if number in valid and not isinstance(number, bool) else None


def json_object_in(text: str) -> dict[str, Any] | None:
    """The JSON object that a reply is, or else the one in its last code fence that holds one."""
    for source in (text, *reversed(text.split("```")[1::2])):
        try:
            return msgspec.json.decode(source.strip().removeprefix("json"), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            continue
    return None


def fired_monitor(
    monitors: Sequence[LoopMonitor], history: Sequence[str], destination: str
) -> tuple[LoopMonitor, int] | None:
    """The first monitor that fires before `destination` is entered, with its {cycle_count}.

    `history` names each step that led to another step, the one just finished included. The engine runs the
    monitor's judge, goes where the judge's rule says, and clears the history.
    """
    for monitor in monitors:
        if destination != monitor.cycle[0]:
            continue
        seen = tuple(name for name in history if name not in monitor.ignore_steps)
        count, end, length = 0, len(seen), len(monitor.cycle)
        while end >= length and seen[end - length : end] == monitor.cycle:
            count, end = count + 1, end - length
        if count >= monitor.threshold:
            return monitor, count
    return None
