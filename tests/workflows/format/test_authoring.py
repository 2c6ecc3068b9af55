"""The bundled workflows, doctor, graph, init, eject and the schema for editors."""

import json
from pathlib import Path

import jsonschema
import pytest

from taktio._project import read_document
from taktio.workflows.format.authoring import eject_files, init_files, list_workflows, mermaid, write_new
from taktio.workflows.format.doctor import doubts
from taktio.workflows.format.loader import load
from taktio.workflows.format.lookup import BUNDLED
from taktio.workflows.format.model import AgentStep
from taktio.workflows.format.prompts import Values, work_prompt
from taktio.workflows.format.routing import fired_monitor
from taktio.workflows.format.syntax import json_schema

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
    assert doubts(load(name, settings=project.settings())) == []
    values = Values(task="T", report_dir="reports", review_scope="a.py", cycle_count=3)
    for workflow in project.load(name).tree():
        for step in workflow.members():
            if isinstance(step, AgentStep):
                assert "{" not in work_prompt(workflow, step, values, directory=".")
                assert step.must_not_edit != (step.caller == "coder")


def test_default_escalates_a_loop_to_a_person(project):
    workflow = project.load("default")
    history = ["plan", "write_tests", "implement", *["review", "fix"] * 3]
    monitor, _ = fired_monitor(workflow.loop_monitors, history, "review")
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
    assert [listing.name for listing in list_workflows(project.settings())] == NAMES
    project.write(".takt/config.yaml", "disabled_builtins: [default]")
    project.write(".takt/workflows/hidden.yaml", "subworkflow: {visibility: internal}")
    project.write(".takt/workflows/torn.yaml", "a: [")
    assert {listing.name for listing in list_workflows(project.settings())} ^ set(NAMES) == {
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
    warnings = doubts(load(path, settings=project.settings()))
    expected = [
        "'gone.md'",
        "the step 'b'",
        "to COMPLETE",
        "mean 'score'",
        "no step 'b' has",
        "mean 'approved'",
    ]
    assert all(part in str(warning) for part, warning in zip(expected, warnings, strict=True))


def test_graph(project):
    rules = [
        {"condition": 'say "<b>" | x', "next": "COMPLETE"},
        {"condition": "ask", "requires_user_input": True},
    ]
    assert mermaid(project.with_step(name="end]", rules=rules)).splitlines() == [
        "flowchart TD",
        "  w_start((start)) --> w_0",
        '  w_0["end#93;"]',
        '  w_e0(["COMPLETE"])',
        '  w_0 -->|"say #34;#60;b#62;#34; #124; x"| w_e0',
        '  w_0 -.->|"ask (asks a person)"| w_0',
    ]
    chart = mermaid(project.load("frontend"))
    assert all(part in chart for part in ("develop (calls default)", '"security-review"', "after 3 rounds"))


def test_init_writes_a_clean_workflow_and_overwrites_nothing(project):
    settings = project.settings()
    (path,) = write_new(init_files("no", settings, description='a: "b"\n# c'))
    assert doubts(load("no", settings=settings)) == []
    assert project.load("no").description == 'a: "b"\n# c'
    path.write_text("mine")
    assert (write_new(init_files("no", settings)), path.read_text()) == ([], "mine")
    assert "cannot be a workflow's name" in project.refusal(init_files, "../x", settings)


def test_eject_copies_all_that_shapes_the_workflow(project):
    settings, before = project.settings(), mermaid(project.load("frontend"))
    write_new(eject_files("frontend", settings))
    ejected = project.load("frontend")
    files = {step.place.file for workflow in ejected.tree() for step in workflow.members()}
    assert all(file.startswith(str(project.root)) for file in files)
    assert mermaid(ejected) == before
    facet = eject_files("coder", settings, kind="persona", user=True)
    assert list(facet) == [project.root / "home/.takt/facets/personas/coder.md"]
    assert "Did you mean 'mini'" in project.refusal(eject_files, "minni", settings)


def test_the_published_schema_is_the_loaders():
    published = Path(__file__).parents[3] / "docs/reference/workflow.schema.json"
    """To renew the file, write `json.dumps(json_schema(), indent=1)` to it."""
    assert json.loads(published.read_text()) == json_schema()


def test_the_schema_agrees_with_the_loader(project):
    validator = jsonschema.Draft7Validator(json_schema())
    cases = (Path(__file__).parent.parent / "cases").rglob("*.yaml")
    for path in [*BUNDLED.glob("workflows/*.yaml"), *(path for path in cases if path.name != "config.yaml")]:
        validator.validate(read_document(path).data())
    for fields in ({"edit": 3}, {"session": "x"}, {"arpeggio": {}}, {"rules": [{"next": "s"}]}):
        project.refusal(project.step, **fields)
        assert not validator.is_valid(read_document(project.root / "w.yaml").data())
