"""A rule's condition: its grammar, and whether it holds. Missing state and wrong types are errors.

condition = (label | aggregate) ["&&" when] | when
aggregate = ("all" | "any") "(" target {"," target} ")"
when      = "when(" conj {"||" conj} ")"            conj = clause {"&&" clause}
clause    = true | false | ref | operand OP operand | contains(ref, operand) | exists(ref, pred {"&&" pred})
"""

import operator
import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from taktio._project import choose_from, quote

_CONDITION_CHARS = 4_000


class ConditionError(ValueError):
    """A condition cannot be parsed, or reads state that is missing or of the wrong type."""


class Ref(Struct, frozen=True, tag="ref"):
    """`structured.grade.flags[0]` is the path ("structured", "grade", "flags", "0")."""

    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.path)


class Constant(Struct, frozen=True, tag="constant"):
    value: str | bool | int | float | None


Operand = Ref | Constant


class Truth(Struct, frozen=True, tag="truth"):
    operand: Operand


class Comparison(Struct, frozen=True, tag="comparison"):
    left: Operand
    operator: str
    right: Operand


class Contains(Struct, frozen=True, tag="contains"):
    items: Ref
    value: Operand


class Exists(Struct, frozen=True, tag="exists"):
    items: Ref
    tests: tuple[Comparison | Contains, ...]


Clause = Truth | Comparison | Contains | Exists


class Aggregate(Struct, frozen=True):
    """`targets` are compared with the `Condition.text` of the rule that each sub-step matched."""

    kind: Literal["all", "any"]
    targets: tuple[str, ...]


class Condition(Struct, frozen=True, omit_defaults=True):
    """Holds when every part that it has holds. `when` is alternatives, each of clauses that must all hold."""

    text: str
    label: str | None = None
    aggregate: Aggregate | None = None
    when: tuple[tuple[Clause, ...], ...] = ()


_STRING = r'"(?:[^"\\]|\\.)*"'
_CALL = re.compile(r"(all|any|when|ai)\((.*)", re.DOTALL)
_TOKEN = re.compile(rf'{_STRING}|&&|\|\||[=!<>]=|[^\s"&|=!<>(),]+|\S', re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
_PATH = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[[0-9]+\])+")
_WORDS = {"true": True, "false": False, "null": None}
_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")


def parse_condition(source: str) -> Condition:
    if len(source) > _CONDITION_CHARS:
        raise ConditionError(f"the condition is over the limit of {_CONDITION_CHARS:,} characters")
    return _parse(source, aggregates=True)


def parse_ref(source: str, roots: tuple[str, ...] = ("structured", "context", "effect")) -> Ref:
    path = tuple(re.findall(r"[^.\[\]]+", source))
    if not _PATH.fullmatch(source) or path[0] not in roots:
        raise ConditionError(f"expected a reference such as structured.STEP.KEY, found {quote(source)}")
    return Ref(path)


def _parse(source: str, *, aggregates: bool) -> Condition:
    first, *rest = (_term(part, aggregates) for part in _split(source, "&&"))
    if not rest:
        return first
    if len(rest) > 1 or first.when or not rest[0].when:
        raise ConditionError("`&&` may only join a label, all(...) or any(...) to one when(...) after it")
    return Condition(f"{first.text} && {rest[0].text}", first.label, first.aggregate, rest[0].when)


def _term(text: str, aggregates: bool) -> Condition:
    if not text:
        raise ConditionError("expected a label, when(...), all(...) or any(...), found nothing")
    if not (call := _CALL.fullmatch(text)):
        return Condition(text, label=text)
    function, inside = call[1], call[2][:-1].strip()
    if not text.endswith(")") or not inside:
        raise ConditionError(f"{function}( must hold something and end the condition with )")
    if function == "when":
        return Condition(f"when({inside})", when=_WhenParser(inside).parse())
    if function == "ai":
        if not (label := _unquote(inside).strip()):
            raise ConditionError("ai(...) holds no text")
        return Condition(label, label=label)
    if not aggregates:
        raise ConditionError("all(...) and any(...) cannot hold one another")
    targets = tuple(_parse(_unquote(part), aggregates=False).text for part in _split(inside, ","))
    return Condition(text, aggregate=Aggregate("all" if function == "all" else "any", targets))


def _split(text: str, separator: str) -> list[str]:
    """Splits at separators outside quotes and brackets. Labels are prose, so neither has to balance."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"{_STRING}|[()]|{separator}", text, re.DOTALL):
        if found[0] == separator and depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
        depth = max(0, depth + (found[0] == "(") - (found[0] == ")"))
    return [*parts, text[start:].strip()]


def _unquote(text: str) -> str:
    if re.fullmatch(_STRING, text, re.DOTALL):
        return re.sub(r'\\(["\\])', r"\1", text[1:-1])
    return text


class _WhenParser:
    def __init__(self, source: str) -> None:
        self._tokens: list[str] = _TOKEN.findall(source)[::-1]
        self._roots: tuple[str, ...] = ("structured", "context", "effect")

    def parse(self) -> tuple[tuple[Clause, ...], ...]:
        alternatives = [self._conjunction()]
        while self._accept("||"):
            alternatives.append(self._conjunction())
        if self._tokens:
            raise self._unexpected("&&, || or the end")
        return tuple(alternatives)

    def _conjunction(self) -> tuple[Clause, ...]:
        clauses = [self._clause()]
        while self._accept("&&"):
            clauses.append(self._clause())
        return tuple(clauses)

    def _clause(self) -> Clause:
        if self._accept("contains"):
            contains = Contains(self._list_argument(), self._operand())
            self._expect(")")
            return contains
        if "item" not in self._roots and self._accept("exists"):
            return self._exists()
        left = self._operand()
        if self._peek() in _OPERATORS:
            return Comparison(left, self._tokens.pop(), self._operand())
        if isinstance(left, Constant) and not isinstance(left.value, bool):
            raise self._unexpected("a comparison such as ==")
        return Truth(left)

    def _exists(self) -> Exists:
        items, outer = self._list_argument(), self._roots
        self._roots = (*outer, "item")
        tests: list[Comparison | Contains] = []
        for clause in self._conjunction():
            if isinstance(clause, Contains) or (isinstance(clause, Comparison) and clause.operator == "=="):
                tests.append(clause)
            else:
                raise ConditionError("exists(...) takes only == and contains(...) tests")
        self._roots = outer
        self._expect(")")
        return Exists(items, tuple(tests))

    def _list_argument(self) -> Ref:
        self._expect("(")
        if not isinstance(items := self._operand(), Ref):
            raise ConditionError(f"expected a reference to a list, found {items.value!r}")
        self._expect(",")
        return items

    def _operand(self) -> Operand:
        token = self._peek()
        if token in ("!", "("):
            raise ConditionError("when(...) has no negation and no grouping: use == false, && and ||")
        if not token:
            raise self._unexpected("a value")
        self._tokens.pop()
        if len(token) > 1 and token[0] == '"':
            return Constant(_unquote(token))
        if token in _WORDS:
            return Constant(_WORDS[token])
        if _NUMBER.fullmatch(token):
            return Constant(int(token) if "." not in token and len(token) < 19 else float(token))
        if "." not in token or token[0] == "'":
            raise ConditionError(
                f'expected a reference, number or "double-quoted text", found {quote(token)}'
            )
        return parse_ref(token, self._roots)

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected(quote(token))

    def _unexpected(self, expected: str) -> ConditionError:
        return ConditionError(
            f"expected {expected}, found {quote(self._peek()) if self._tokens else 'the end'}"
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


class RuleState(Struct, frozen=True):
    """What conditions and placeholders can read, within one workflow of a call tree.

    `structured` maps a step's name to its latest JSON value. `outcomes` is for a parallel step: for each
    sub-step that ran, in file order, the `Condition.text` of the rule that it matched, or "error".
    """

    structured: Mapping[str, Any] = {}
    outcomes: tuple[str, ...] = ()
    context: Mapping[str, Any] = {}  # By system step, as is `effect`.
    effect: Mapping[str, Any] = {}


def holds(condition: Condition, state: RuleState, label: str | None = None) -> bool:
    """`label` is the one selected for the step, if any. Raises `ConditionError`, which aborts a run."""
    if condition.label is not None and condition.label != label:
        return False
    if condition.aggregate and not _agrees(condition.aggregate, state.outcomes):
        return False
    return not condition.when or any(
        all(_is_true(clause, state) for clause in clauses) for clauses in condition.when
    )


def read(ref: Ref, state: RuleState, item: Any = None) -> Any:
    root, *keys = ref.path
    value = item if root == "item" else getattr(state, root)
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


def _is_true(clause: Clause, state: RuleState, item: Any = None) -> bool:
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
