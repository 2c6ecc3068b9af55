"""The bundled workflows, doctor, graph, init, eject and the schema for editors."""

import json
from pathlib import Path

import jsonschema
import pytest

from taktio.workflows import format as fmt
from taktio.workflows.format.lookup import BUNDLED

NAMES = [
    "backend",
    "backend-mini",
    "default",
    "dual",
    "dual-mini",
    "frontend",
    "frontend-mini",
    "mini",
    "review",
]


@pytest.mark.parametrize("name", NAMES)
def test_bundled_workflows_are_clean_and_their_prompts_complete(project, name):
    assert fmt.diagnose(name, settings=project.settings()) == fmt.Diagnosis(None)
    values = fmt.Values(task="T", report_dir="reports", review_scope="a.py", cycle_count=3)
    for workflow in project.load(name).tree():
        for step in workflow.members():
            if isinstance(step, fmt.AgentStep):
                assert "{" not in fmt.work_prompt(workflow, step, values, directory=".")
                assert step.must_not_edit != (step.caller == "coder")


def test_default_escalates_a_loop_to_a_person(project):
    workflow = project.load("default")
    history = ["plan", "write_tests", "implement", *["review", "fix"] * 3]
    monitor, _ = fmt.fired_monitor(workflow.loop_monitors, history, "review")
    checkpoint = workflow.step(monitor.judge.rules[-1].next).rules[0]
    assert checkpoint.requires_user_input and not checkpoint.interactive_only


def test_variants_add_their_knowledge(project):
    reviewer = project.load("dual").steps[0].workflow.step("review").steps[0]
    assert [facet.name for facet in reviewer.knowledge] == [
        "architecture",
        "frontend",
        "backend",
        "client-server",
    ]


def test_listing_and_switching_off(project):
    assert [listing.name for listing in fmt.list_workflows(project.settings())] == NAMES
    project.write(".takt/config.yaml", "disabled_builtins: [default]")
    project.write(".takt/workflows/hidden.yaml", "subworkflow: {visibility: internal}")
    project.write(".takt/workflows/torn.yaml", "a: [")
    assert {listing.name for listing in fmt.list_workflows(project.settings())} ^ set(NAMES) == {
        "default",
        "torn",
    }
    assert "switched off" in project.refusal(project.load, "default")
    assert project.load("frontend").name == "frontend"
    assert "Did you mean 'review'" in project.refusal(project.load, "reveiw")


def test_doctor(project):
    project.write(".takt/schemas/grade.json", {"properties": {"score": {}}})
    path = project.write(
        "w.yaml",
        """
        name: w
        steps:
          - name: a
            instruction: Read {report:gone.md} and {structured:b.x}
            structured_output: {schema_ref: grade}
            rules: [{condition: when(structured.a.scor > 1), next: ABORT}]
          - name: b
            parallel: [{name: c, rules: [{condition: approved}]}]
            rules: [{condition: all("aproved"), next: COMPLETE}]
        """,
    )
    diagnosis = fmt.diagnose(path, settings=project.settings())
    expected = [
        "'gone.md'",
        "the step 'b'",
        "to COMPLETE",
        "mean 'score'",
        "no step 'b' has",
        "mean 'approved'",
    ]
    assert diagnosis.error is None
    assert all(part in str(warning) for part, warning in zip(expected, diagnosis.warnings, strict=True))
    assert "cannot read it" in fmt.diagnose("none.yaml", settings=project.settings()).error.cause


def test_graph(project):
    rules = [
        {"condition": 'say "<b>" | x', "next": "COMPLETE"},
        {"condition": "ask", "requires_user_input": True},
    ]
    assert fmt.mermaid(project.with_step(name="end]", rules=rules)).splitlines() == [
        "flowchart TD",
        "  w_start((start)) --> w_0",
        '  w_0["end#93;"]',
        '  w_e0(["COMPLETE"])',
        '  w_0 -->|"say #34;#60;b#62;#34; #124; x"| w_e0',
        '  w_0 -.->|"ask (asks a person)"| w_0',
    ]
    chart = fmt.mermaid(project.load("frontend"))
    assert all(part in chart for part in ("develop (calls default)", '"security-review"', "after 3 rounds"))


def test_init_writes_a_clean_workflow_and_overwrites_nothing(project):
    settings = project.settings()
    (path,) = fmt.write_new(fmt.init_files("no", settings, description='a: "b"\n# c'))
    assert fmt.diagnose("no", settings=settings) == fmt.Diagnosis(None)
    assert project.load("no").description == 'a: "b"\n# c'
    path.write_text("mine")
    assert (fmt.write_new(fmt.init_files("no", settings)), path.read_text()) == ([], "mine")
    assert "cannot be a workflow's name" in project.refusal(fmt.init_files, "../x", settings)


def test_eject_copies_all_that_shapes_the_workflow(project):
    settings, before = project.settings(), fmt.mermaid(project.load("frontend"))
    fmt.write_new(fmt.eject_files("frontend", settings))
    ejected = project.load("frontend")
    files = {step.place.file for workflow in ejected.tree() for step in workflow.members()}
    assert all(file.startswith(str(project.root)) for file in files)
    assert fmt.mermaid(ejected) == before
    facet = fmt.eject_files("coder", settings, kind="persona", user=True)
    assert list(facet) == [project.root / "home/.takt/facets/personas/coder.md"]
    assert "Did you mean 'mini'" in project.refusal(fmt.eject_files, "minni", settings)


def test_the_published_schema_is_the_loaders():
    published = Path(__file__).parents[3] / "docs/reference/workflow.schema.json"
    """To renew the file, write `json.dumps(json_schema(), indent=1)` to it."""
    assert json.loads(published.read_text()) == fmt.json_schema()


def test_the_schema_agrees_with_the_loader(project):
    validator = jsonschema.Draft7Validator(fmt.json_schema())
    cases = (Path(__file__).parent.parent / "cases").rglob("*.yaml")
    for path in [*BUNDLED.glob("workflows/*.yaml"), *(path for path in cases if path.name != "config.yaml")]:
        validator.validate(fmt.read_yaml(path))
    for fields in ({"edit": 3}, {"session": "x"}, {"arpeggio": {}}, {"rules": [{"next": "s"}]}):
        project.refusal(project.step, **fields)
        assert not validator.is_valid(fmt.read_yaml(project.root / "w.yaml"))
