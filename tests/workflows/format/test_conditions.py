import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taktio.workflows.format.conditions import ConditionError, RuleState, holds, parse_condition

GRADE = {
    "score": 8,
    "ok": True,
    "note": 'a "b" && (c',
    "none": None,
    "flags": ["x", 1],
    "items": [{"id": 1, "tags": ["p"]}, {"id": 2, "tags": ["q"]}],
}


def when(text):
    return holds(parse_condition(f"when({text.replace('$', 'structured.a-1.')})"), RuleState({"a-1": GRADE}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("true", True),
        ("$ok", True),
        ("$score>=8&&$score<8.5", True),
        ("$score == 8.0", True),
        ('$score == "8"', False),
        ("$ok == 1", False),
        ("$ok != 1", True),
        ("$none == null", True),
        ("-1 < $score", True),
        (r'$note == "a \"b\" && (c"', True),
        ("true || false && false", True),
        ("false && $missing || false", False),
        ("true || $missing", True),
        ('$flags.length == 2 && $flags[0] == "x" && $flags.1 == 1', True),
        ("contains($flags, true)", False),
        ("contains($items.id, 2)", True),
        ('exists($items, item.id == 2 && contains(item.tags, "q"))', True),
        ('exists($items, item.id == 1 && contains(item.tags, "q"))', False),
    ],
)
def test_when(text, expected):
    assert when(text) is expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("$scor == 1", "Did you mean 'score'"),
        ("$score", "to be a boolean, found a number"),
        ("$ok > 0", "to be a number, found a boolean"),
        ("$flags[2] == 1", "has 2 items"),
        ('contains($note, "a")', "to be a list"),
        ("context.a.b == 1", "is missing"),
        ("$note.__class__ == 1", "text has no key"),
    ],
)
def test_missing_or_mistyped_state_is_an_error(text, message):
    with pytest.raises(ConditionError, match=message):
        when(text)


@pytest.mark.parametrize(
    "label", ["x == 1", "it's done (mostly", "1) ok", "a || b", "all good", "承認", "f(a && b)"]
)
def test_other_text_is_a_label(label):
    assert parse_condition(f" {label} ").label == label


def test_ai_is_a_label():
    assert parse_condition('ai("looks good")') == parse_condition("looks good")


@pytest.mark.parametrize(
    "text",
    [
        *("", "a && b", "when(true) && a", "a && when(true) && when(true)", "when()", "when(true", "all()"),
        *("when(!structured.a.b)", "when((true))", "when(1)", "when(x == 1)", "when(item.a == 1)"),
        *("when(structured.a.b = 1)", "when(structured.a.b == 'x')", 'all(any("a"))', 'all("a",)'),
        *("when(exists(structured.a.b, item.n > 1))", 'when(__import__("os"))', "when(true) or x"),
        pytest.param("x" * 4001, id="long"),
    ],
)
def test_bad_conditions_are_refused(text):
    with pytest.raises(ConditionError):
        parse_condition(text)


@pytest.mark.parametrize(
    ("text", "outcomes", "expected"),
    [
        ('all("a")', ("a", "a"), True),
        ("all(a)", ("a", "b"), False),
        ("all(a)", (), False),
        ('all("a", "b")', ("a", "b"), True),
        ('all("a", "b")', ("b", "a"), False),
        ('any("x, y", "b")', ("a", "x, y"), True),
        ('any("a")', ("a && when(true)",), False),
        ('any("a&&when(true)")', ("a && when(true)",), True),
        ('any("a") && when(false)', ("a",), False),
    ],
)
def test_aggregates(text, outcomes, expected):
    assert holds(parse_condition(text), RuleState(outcomes=outcomes)) is expected


PIECES = '( ) , && || == < " \\ . [ ] 1 true contains( exists( item.id structured.g structured.g.items'


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["when", "all", "ai"]), st.lists(st.sampled_from(PIECES.split()), max_size=8))
def test_any_text_gives_an_answer_or_a_condition_error(function, pieces):
    with contextlib.suppress(ConditionError):
        condition = parse_condition(f"{function}({' '.join(pieces)})")
        assert holds(condition, RuleState({"g": GRADE})) in (True, False)
