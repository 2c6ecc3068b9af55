import pytest

from taktio._project import Place
from taktio.workflows.format.conditions import RuleState, parse_condition
from taktio.workflows.format.model import LoopMonitor, Rule
from taktio.workflows.format.routing import (
    candidates,
    fired_monitor,
    match_label,
    match_without_judge,
    read_verdict,
)

STATE = RuleState()
OPTIONS = ("a", "b")


def rules(*texts):
    """A leading ? marks an interactive-only rule."""
    place = Place("w.yaml")
    return [Rule(parse_condition(t.lstrip("?")), place, interactive_only=t[0] == "?") for t in texts]


@pytest.mark.parametrize(
    ("texts", "index"),
    [
        (("when(false)", "when(true)", "a", "b"), 1),
        (("a", "when(true)", "b"), None),
        (("a && when(false)", "when(false)", "a"), 2),
        (("a && when(false)", "when(true)"), 1),
        (("?ask", "when(true)", "a", "b"), 1),
        (("?ask", "a"), 1),
        (("when(false)",), None),
    ],
)
def test_selection_without_a_judge(texts, index):
    match = match_without_judge(rules(*texts), STATE, interactive=False)
    assert (match and match.index) == index


def test_candidates_are_distinct_labels():
    mixed = rules("?ask", "b && when(false)", "when(true)", "a", "b")
    assert list(candidates(mixed, interactive=False)) == ["b", "a"]
    assert list(candidates(mixed, interactive=True)) == ["ask", "b", "a"]


def test_the_method_names_what_decided():
    mixed = rules("a", "any(x)", "when(true)")
    found = [
        match_label(mixed, RuleState(outcomes=(outcome,)), label, "ai_judge", interactive=False).method
        for label, outcome in (("a", "x"), ("b", "x"), ("b", "y"))
    ]
    assert found == ["ai_judge", "aggregate", "auto_select"]


@pytest.mark.parametrize(
    ("stage", "text", "label"),
    [
        ("structured_output", '{"step": 2, "reason": ""}', "b"),
        ("structured_output", '{"step": 2}', None),
        ("structured_output", 'So:\n```json\n{"step": 1, "reason": "r"}\n```', "a"),
        ("structured_output", '{"step": true, "reason": "r"}', None),
        ("structured_output", '{"step": 0, "reason": "r"}', None),
        ("structured_output", "[C++:1]", None),
        ("phase3_tag", "[C++:1] no, [c++:2]", "b"),
        ("phase3_tag", "[C++:1] [C++:3]", None),
        ("phase3_tag", "[OTHER:1]", None),
        ("ai_judge", '{"matched_index": 2, "reason": "[JUDGE:1]"}', "b"),
        ("ai_judge", "[JUDGE:1] [JUDGE:2]", "a"),
    ],
)
def test_verdicts(stage, text, label):
    verdict = read_verdict(stage, "c++", OPTIONS, text)
    assert verdict == label


@pytest.mark.parametrize(
    ("history", "destination", "count"),
    [("xabab", "a", 2), ("ababab", "a", 3), ("aibiab", "a", 2), ("abab", "b", None), ("abxab", "a", None)],
)
def test_loop_monitor(history, destination, count):
    monitor = LoopMonitor(("a", "b"), judge=None, threshold=2, ignore_steps=("i",))
    fired = fired_monitor([monitor], list(history), destination)
    assert (fired and fired[1]) == count
