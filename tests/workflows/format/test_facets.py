import pytest

from taktio.workflows import WorkflowError

PACKAGE = "~/repertoire/@acme/flows"
ONE_STEP = {
    "name": "w",
    "steps": [{"name": "s", "persona": "coder", "rules": [{"condition": "ok", "next": "ABORT"}]}],
}


def test_layers_are_searched_in_order(project):
    project.write(".takt/config.yaml", "lookup_dirs: [theirs]")
    project.write("theirs/en/facets/personas/coder.md", "extra")
    project.write("theirs/en/facets/personas/poet.md", "a poet")
    assert project.step(persona="poet").persona.text == "a poet"
    assert project.step(persona="coder").persona.text.startswith("You are a senior engineer")
    for layer in ("~", ".takt"):
        project.write(f"{layer}/facets/personas/coder.md", layer)
        assert project.step(persona="coder").persona.text == layer


def test_a_lookup_folders_workflow_prefers_its_own_facets(project):
    project.env["TAKT_LOOKUP_DIRS"] = "theirs"
    project.write("theirs/facets/personas/coder.md", "extra")
    project.write("theirs/workflows/theirs.yml", ONE_STEP)
    assert project.load("theirs").steps[0].persona.text == "extra"


def test_packages(project):
    project.write(".takt/facets/personas/coder.md", "project")
    project.write(f"{PACKAGE}/facets/personas/coder.md", "package")
    project.write(f"{PACKAGE}/workflows/ship.yaml", ONE_STEP)
    assert project.load("@acme/flows/ship").steps[0].persona.text == "package"
    assert project.step(persona="@acme/flows/coder").persona.text == "package"
    assert "Install a package" in project.refusal(project.load, "@acme/flows/../flows/workflows/ship")


def test_aliases_paths_and_text(project):
    project.write("agents/a.md", "from a file")
    top = {"personas": {"a": "./agents/a.md", "b": "You are B."}, "instructions": {"go": "Go on."}}
    personas = [project.step(top, persona=ref).persona for ref in ("a", "agents/a.md", "b")]
    assert [(p.caller, p.text) for p in personas] == [*[("agents/a", "from a file")] * 2, ("b", "You are B.")]
    workflow = project.with_step(top, instruction=["go", "Update README.md"])
    assert (workflow.steps[0].instruction, workflow.warnings) == ("Go on.\n\n---\n\nUpdate README.md", ())


@pytest.mark.parametrize("name", ["codr", "CODER", "coder.", "\uff43\uff4f\uff44\uff45\uff52"])
def test_a_mistyped_name_is_refused_with_a_suggestion(project, name):
    with pytest.raises(WorkflowError, match="Did you mean 'coder'"):
        project.with_step(persona=name)


@pytest.mark.parametrize(
    "keys",
    [
        {"persona": "./personas/gone.md"},
        {"persona": "@owner/package/gone"},
        {"output_contracts": {"report": [{"name": "r.md", "format": "audit-findings"}]}},
    ],
)
def test_a_name_that_cannot_be_meant_as_text_is_refused(project, keys):
    with pytest.raises(WorkflowError, match="was not found"):
        project.with_step(**keys)


def test_a_persona_may_be_only_a_label(project):
    workflow = project.with_step(persona="poet", instruction="確認してください")
    assert workflow.steps[0].persona.text == "poet" and len(workflow.warnings) == 1


def test_extends_then_includes_from_the_files_layer_down(project):
    project.write("~/facets/instructions/i.md", "user {{include:policies/p}}")
    project.write("~/facets/partials/policies/p.md", "low")
    project.write(".takt/facets/partials/policies/p.md", "high {{include:knowledge/k}}")
    project.write(".takt/facets/partials/knowledge/k.md", "deep")
    assert project.step(instruction="i").instruction == "user low"
    project.write(".takt/facets/instructions/i.md", "before\n{extends:i}\nafter")
    assert project.step(instruction="i").instruction == "before\nuser high deep\nafter"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n{extends:nothing}", "i.md:2: 'nothing' is in no facets/instructions folder"),
        ("{extends:plan}\n{extends:fix}", "i.md:2: this is the file's second"),
        ("{extends:j}", "cycle: i -> j -> i"),
        ("\n\n{{include:instructions/verfy}}", "i.md:3: 'verfy'"),
        ("{{include:policies/loop}}", "cycle: i -> loop -> loop"),
        ("{{include:policies/../../instructions/j}}", "is in no"),
        ("{{include:personas/x}}", "found the kind 'personas'"),
        (b"ok\ncaf\xe9", "i.md:2: the file is not UTF-8"),
    ],
)
def test_broken_facets(project, text, message):
    project.write(".takt/facets/instructions/i.md", text)
    project.write(".takt/facets/instructions/j.md", "{extends:i}")
    project.write(".takt/facets/partials/policies/loop.md", "{{include:policies/loop}}")
    assert message in project.refusal(project.step, instruction="i")


def test_an_include_bomb_is_refused(project):
    for n in range(40):
        project.write(f".takt/facets/partials/policies/{n}.md", f"{{{{include:policies/{n + 1}}}}}" * 2)
    project.write(".takt/facets/partials/policies/40.md", "x")
    project.write(".takt/facets/policies/p.md", "{{include:policies/0}}")
    assert "over the limit" in project.refusal(project.step, policy="p")
