import pytest

from taktio.workflows.format.conditions import ConditionError, RuleState
from taktio.workflows.format.lookup import report_path
from taktio.workflows.format.prompts import Values, expand, work_prompt


def test_placeholders():
    state = RuleState({"g": {"ok": True, "n": [2]}})
    values = Values(task="T", user_inputs=("a", "b"), max_steps=9, reports={"r.md": "R"}, state=state)
    template = "{task} {user_inputs} {iteration}/{max_steps} {report:r.md} {var:x} {structured:g.ok}"
    assert expand(template, values) == "T a\nb 1/9 R unspecified true"
    assert expand("{structured:g.n[0]}", values) == "2"
    assert expand("{nope} {cycle_count} {task:x}", values) == "{nope} {cycle_count} {task:x}"
    assert "has not been written" in expand("{report:other.md}", values)


@pytest.mark.parametrize("template", ["{structured:g.missing}", "{structured:g.n}", "{effect:a.b}"])
def test_state_must_be_there_and_scalar(template):
    with pytest.raises(ConditionError):
        expand(template, Values(task="", state=RuleState({"g": {"n": []}})))


def test_what_is_put_in_is_not_expanded_again():
    text = r"{iteration} {report:r.md} {structured:a.b} \1 $(id)"
    values = Values(task=text, previous_response=text, reports={"r.md": text})
    assert expand("{task}{previous_response}{report:r.md}", values) == text * 3


def test_a_long_reply_is_cut_with_a_pointer():
    cut = expand(
        "{previous_response}", Values(task="", previous_response="z" * 2001, previous_response_path="p.md")
    )
    assert cut.count("z") == 2000 and "p.md" in cut


def test_work_prompt_order(project):
    project.write(".takt/workflows/rules/top.md", "<top>")
    project.write(".takt/workflows/rules/late.md", "<late>")
    top = {"all_steps": {"rules": [{"ref": "late", "position": "before_instruction"}, "top"]}}
    workflow = project.with_step(
        top, instruction="<do>", policy="<pol>", knowledge="<kn>", quality_gates=["<gate>"]
    )
    values = Values(task="<task>", previous_response="<prev>", user_inputs=("<in>",))
    prompt = work_prompt(workflow, workflow.steps[0], values, directory="<dir>")
    marks = ["dir", "top", "kn", "task", "prev", "in", "late", "do", "gate", "pol"]
    assert sorted(marks, key=lambda mark: prompt.index(f"<{mark}>")) == marks


def test_placed_and_withheld_values(project):
    workflow = project.with_step(instruction="Do {task} {previous_response}", pass_previous_response=False)
    values = Values(task="<task>", previous_response="<prev>")
    prompt = work_prompt(workflow, workflow.steps[0], values, directory=".")
    assert prompt.count("<task>") == 1 and "{previous_response}" in prompt and "<prev>" not in prompt


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "/etc/x", "..\\x", "C:x", "~/x", ".", "a\0", "subworkflows/x"]
)
def test_a_report_cannot_leave_its_folder(project, name):
    assert "report" in project.refusal(project.step, output_contracts={"report": [{"name": name}]})
    assert "report" in project.refusal(project.step, instruction=f"Read {{report:{name}}}")


def test_a_link_cannot_lead_a_report_out(project):
    folder = project.write("reports/a/r.md", "").parent.parent
    (folder / "out").symlink_to(project.root)
    assert report_path(folder, "./a//r.md") == folder / "a/r.md"
    assert "leaves the report folder" in project.refusal(report_path, folder, "out/r.md")
