"""Whether a condition holds. Missing state and mismatched types are errors, never false."""

import operator
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from taktio._project import choose_from, quote

from .conditions import (
    Aggregate,
    Clause,
    Comparison,
    Condition,
    ConditionError,
    Constant,
    Contains,
    Exists,
    Operand,
    Ref,
)

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_KINDS = {
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class State(Struct, frozen=True):
    """What conditions and placeholders can read, within one workflow of a call tree.

    `structured` maps a step's name to its latest JSON value. `outcomes` is for a parallel step: for each
    sub-step that ran, in file order, the `Condition.text` of the rule that it matched, or "error".
    """

    structured: Mapping[str, Any] = {}
    outcomes: tuple[str, ...] = ()


def holds(condition: Condition, state: State, label: str | None = None) -> bool:
    """`label` is the one selected for the step, if any. Raises `ConditionError`, which aborts a run."""
    if condition.label is not None and condition.label != label:
        return False
    if condition.aggregate and not _agrees(condition.aggregate, state.outcomes):
        return False
    return not condition.when or any(
        all(_is_true(clause, state) for clause in clauses) for clauses in condition.when
    )


def read(ref: Ref, state: State, item: Any = None) -> Any:
    root, *keys = ref.path
    value = {"item": item, "structured": state.structured}.get(root, {})  # Only system steps fill others.
    for key in keys:
        value = _descend(value, key, ref)
    return value


def _descend(value: Any, key: str, ref: Ref) -> Any:
    if isinstance(value, list):
        if key == "length":
            return len(value)
        if not key.isdecimal():
            return [_descend(item, key, ref) for item in value]
        if int(key) < len(value):
            return value[int(key)]
        raise ConditionError(f"{ref} is missing: the list has {len(value)} items. Test its .length first.")
    if not isinstance(value, Mapping):
        raise ConditionError(f"{ref} is missing: {_kind(value)} has no key {quote(key)}.")
    if key not in value:
        fix = choose_from(key, value, otherwise="Nothing has been recorded there yet.")
        raise ConditionError(f"{ref} is missing: there is no {quote(key)}. {fix}")
    return value[key]


def _agrees(aggregate: Aggregate, outcomes: tuple[str, ...]) -> bool:
    if aggregate.kind == "any":
        return any(outcome in aggregate.targets for outcome in outcomes)
    if len(aggregate.targets) > 1:
        return outcomes == aggregate.targets
    return set(outcomes) == set(aggregate.targets)


def _is_true(clause: Clause, state: State, item: Any = None) -> bool:
    def value_of(operand: Operand, kind: str | None = None) -> Any:
        value = operand.value if isinstance(operand, Constant) else read(operand, state, item)
        if kind and _kind(value) != kind:
            shown = operand if isinstance(operand, Ref) else repr(value)
            raise ConditionError(f"expected {shown} to be {kind}, found {_kind(value)}.")
        return value

    match clause:
        case Comparison(left, "==" | "!=" as sign, right):
            return _equal(value_of(left), value_of(right)) == (sign == "==")
        case Comparison(left, sign, right):
            return bool(_ORDERINGS[sign](value_of(left, "a number"), value_of(right, "a number")))
        case Contains(items, operand):
            members, wanted = value_of(items, "a list"), value_of(operand)
            return any(_equal(member, wanted) for member in members)
        case Exists(items, tests):
            members = value_of(items, "a list")
            return any(all(_is_true(test, state, member) for test in tests) for member in members)
        case _:
            return bool(value_of(clause.operand, "a boolean"))


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _equal(left: Any, right: Any) -> bool:
    # Python holds that True == 1.
    return _kind(left) == _kind(right) and bool(left == right)
