import copy
import pickle

import msgspec
import pytest

from taktio._project import read_document
from taktio.agents import InvalidOutput
from taktio.workflows import Workflow, WorkflowError
from taktio.workflows.format.loader import load
from taktio.workflows.format.model import CommandGate, OutputContract
from taktio.workflows.format.prompts import participants, with_facets

OK = [{"condition": "ok"}]
ALL_OK = [{"condition": "all(ok)", "next": "COMPLETE"}]
SUB = {"name": "a", "rules": OK}

EVERY_KEY = """
name: all
description: Every key.
max_steps: infinite
initial_step: work
interactive_mode: quiet
capabilities: readonly
workflow_config: {runtime: {prepare: [node]}}
schemas: {alias: real}
report_formats: {short: One line.}
mcp_servers: {docs: {command: serve, args: [-p, 1], env: {TOKEN: hunter2}}}
facet_pools: {pool: {uses: shared}}
loop_monitors:
  - {cycle: [work, panel], ignore_steps: [team], judge: {rules: [{condition: stop, next: ABORT}]}}
steps:
  - name: team
    persona: planner
    team_leader: {part_persona: coder, part_edit: true, part_tags: [p], part_allowed_tools: [Edit]}
    edit: false
    rules: [{condition: ok, next: COMPLETE}]
  - name: work
    persona_name: Worker
    session: compact
    session_key: k
    delay_before_ms: 5
    requires_user_input: true
    policy: testing
    mcp: [docs]
    structured_output: {schema_ref: alias}
    output_contracts: {report: [{name: r.md, format: short, order: Write it., use_judge: false}]}
    quality_gates: [Be brief., {type: command, command: make, timeout_ms: 9}]
    dynamic_facets: {pool: pool, max_selected: 2, selector: {instruction: Pick some.}}
    review_completion: {min_retry: 1}
    rules: [{condition: ok, next: panel, appendix: More.}]
  - name: panel
    concurrency: 2
    edit: false
    parallel:
      fixed: [{name: f, rules: &ok [{condition: ok, next: anywhere}]}]
      pool: [{name: p, description: P, rules: *ok}, {name: q, description: Q, rules: *ok}]
      selection: {mode: cumulative, reports: [r.md]}
    rules: [{condition: any("error"), next: work}, {condition: all("ok"), next: team}]
"""


@pytest.fixture
def everything(project):
    opt_ins = {"workflow_command_gates": {"custom_scripts": True}, "workflow_mcp_servers": {"stdio": True}}
    project.write(".takt/config.yaml", opt_ins)
    project.write(".takt/schemas/real.json", {"type": "object"})
    candidates = [{"id": n, "description": n, "policy": ["testing", f"rule {n}"]} for n in "xyz"]
    project.write(".takt/facet-pools/shared.yaml", {"candidates": candidates})
    return project.workflow(EVERY_KEY)


def test_every_key_reaches_the_model(everything):
    team, work, panel = everything.steps
    assert (everything.max_steps, everything.initial_step, everything.prepare) == (None, "work", ("node",))
    assert everything.warnings == ()
    assert (team.team.leader.caller, team.team.worker.caller, team.must_not_edit) == (
        "planner",
        "coder",
        False,
    )
    assert (work.instruction, work.caller, work.conversation, work.session) == (
        "{task}",
        "default",
        "k",
        "compact",
    )
    assert work.reports == (OutputContract("r.md", "One line.", "Write it.", False),)
    assert work.gates == ("Be brief.", CommandGate("make", timeout_ms=9))
    assert (work.schema, work.mcp_servers[0].args) == ({"type": "object"}, ("-p", "1"))
    assert (work.completion_retry.min_retry, work.completion_retry.max_retry) == (1, 4)
    assert panel.routes_errors and panel.selection.cumulative and panel.steps[0].must_not_edit
    assert everything.loop_monitors[0].judge.name == "_loop_judge_work_panel"
    assert "hunter2" not in repr(everything)
    assert msgspec.json.decode(msgspec.json.encode(everything), type=Workflow) == everything
    with pytest.raises(AttributeError):
        work.edit = True


def test_selectors_picks(everything):
    _, work, panel = everything.steps
    assert [facet.text for facet in with_facets(work, ["z", "x"]).policies[1:]] == ["rule x", "rule z"]
    assert [sub.name for sub in participants(panel, ["q"])] == ["f", "q"]
    with pytest.raises(InvalidOutput, match="max_selected is 2"):
        with_facets(work, ["x", "y", "z"])
    with pytest.raises(InvalidOutput, match="unknown id 'f'"):
        participants(panel, ["f"])


@pytest.mark.slow
def test_a_value_of_the_wrong_type_anywhere_never_crashes(project, everything):
    document = read_document(project.root / "w.yaml").data()
    settings, refused = project.settings(), 0

    def paths(value, path=()):
        yield path
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from paths(value[key], (*path, key))

    for number, (*parents, last) in enumerate(list(paths(document))[1:]):
        holder = broken = copy.deepcopy(document)
        for key in parents:
            holder = holder[key]
        holder[last] = [None, [[]], {"a": {}}, "word", ""][number % 5]
        try:
            load(project.write("w.yaml", broken), settings=settings)
        except WorkflowError as error:
            assert error.problem.place.line
            refused += 1
    assert refused > 60


def test_an_error_gives_file_line_cause_and_fix(project):
    with pytest.raises(WorkflowError) as caught:
        project.workflow(
            "name: w\nsteps:\n  - name: review\n    rules:\n      - condition: ok\n        next: reveiw\n"
        )
    assert str(caught.value) == f"{project.root}/w.yaml:6: there is no step 'reveiw'. Did you mean 'review'?"
    assert pickle.loads(pickle.dumps(caught.value)).problem == caught.value.problem


BAD_STEPS = {
    "a system step cannot have `persona`": {"mode": "system", "persona": "coder"},
    "Add `kind: system`": {"effects": []},
    "this `merge_pr` has no `pr`": {"kind": "system", "effects": [{"type": "merge_pr"}]},
    "this `close_pr` cannot have `body`": {
        "kind": "system",
        "effects": [{"type": "close_pr", "pr": 1, "body": "x"}],
    },
    "`auto_routing` is not supported": {"auto_routing": {"strategy": "cost"}},
    "give the step a `ladder`": {"promotion": [{"at": 2, "model": "big"}]},
    "a call cannot have `edit`": {"call": "mini", "edit": False},
    "to take these options. Did you mean 'openai'": {"provider_options": {"opnai": {"max_turns": 1}}},
    "'mend-parser' was not found": {"instruction": "mend-parser"},
    "npm install -g takt": {"instruction": "a", "top": {"instructions": {"a": "supervise"}}},
    "my notes/x.md: correct the path": {"policy": "./my notes/x.md"},
    "does not run arpeggio steps": {"arpeggio": {"source": "csv"}},
    "Rename it to `instruction`": {"instruction_template": "x"},
    "Use `required_permission_mode`": {"permission_mode": "edit"},
    "Did you mean 'refresh'": {"session": "refersh"},
    "name: this field is required": {"name": None},
    "ends a workflow": {"name": "ABORT"},
    "both `kind` and `mode`": {"kind": "agent", "mode": "agent"},
    "go together": {"kind": "workflow_call"},
    "both `parallel` and `team_leader`": {"parallel": [SUB], "team_leader": {}},
    "number <= 3": {"team_leader": {"max_concurrency": 4}},
    "invalid condition": {"rules": [{"condition": "a && b"}]},
    "this step has none": {"rules": ALL_OK},
    "not in `subworkflow.returns`": {"rules": [{"condition": "a", "return": "x"}]},
    "differ in `appendix`": {"rules": [{"condition": "a", "appendix": "x"}, {"condition": "a"}]},
    "Did you mean 'persona'": {"persnoa": "coder"},
    "Did you mean 'max_steps'": {"top": {"max_step": 3}},
    "the rule 'nothing' was not found": {"top": {"all_steps": {"rules": ["nothing"]}}},
    "the policy 'house-style' was not found": {"policy": "house-style"},
    "cannot have `output_contracts`": {"parallel": [SUB], "output_contracts": {"report": []}},
    "cannot have `part_allowed_tools`": {
        "provider": "codex",
        "team_leader": {"part_allowed_tools": ["Read"]},
    },
    "has no sub-steps": {"parallel": []},
    "sub-step name 'a' is also at": {"parallel": [SUB, SUB]},
    "`parallel` is not supported here": {"parallel": [SUB | {"parallel": [SUB]}]},
    "cannot `return`": {"parallel": [{"name": "a", "rules": [{"condition": "a", "return": "x"}]}]},
    "has no `description`": {"parallel": {"pool": [SUB]}},
    "has no rule 'ok'": {"parallel": {"pool": [{"name": "a", "description": "A"}]}, "rules": ALL_OK},
    "custom_scripts: true": {"quality_gates": [{"type": "command", "command": "true"}]},
    "{http: true}": {"mcp_servers": {"x": {"type": "http", "url": "http://127.0.0.1:1"}}},
    "not in `facet_pools`": {"dynamic_facets": {"pool": "p"}},
    "Did you mean 'readonly'": {"capabilities": "read-only"},
    "the schema 'x' was not found": {"structured_output": {"schema_ref": "x"}},
    "number >= 1": {"top": {"max_steps": 0}},
    "there is no step 'x'": {"top": {"initial_step": "x"}},
    "a prepare script": {"top": {"workflow_config": {"runtime": {"prepare": ["./setup.sh"]}}}},
    "Add `callable: true`": {"top": {"subworkflow": {"returns": ["x"]}}},
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_broken_steps_are_refused(project, message):
    assert message in project.refusal(project.step, **BAD_STEPS[message])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('{\n"type": }', "x.json:2: invalid JSON"),
        ('{"type": "objet"}', "at $.type"),
        ('{"items": {"$ref": "other.json"}}', "never fetched"),
        pytest.param("[" * 100_000, "nested over the limit", id="deep"),
    ],
)
def test_broken_schemas(project, schema, message):
    project.write(".takt/schemas/x.json", schema)
    assert message in project.refusal(project.step, structured_output={"schema_ref": "x"})


@pytest.mark.parametrize(
    "keys",
    [
        {"gates": ["make test"]},
        {"rules": [{"condition": "ok", "next": "COMPLETE", "gates": 1}]},
        {"parallel": [SUB | {"gates": 1}]},
    ],
)
def test_a_key_that_would_be_dropped_is_refused(project, keys):
    with pytest.raises(WorkflowError, match="gates: there is no such field"):
        project.with_step(**keys)


DOUBTFUL = {
    "has no rules": {"rules": None},
    "leads nowhere": {"rules": OK},
    "never holds": {"parallel": [SUB], "rules": [{"condition": "all(ok, ok)", "next": "s"}]},
}


@pytest.mark.parametrize("message", DOUBTFUL)
def test_doubtful_steps_load_with_a_warning(project, message):
    (warning,) = project.with_step(**DOUBTFUL[message]).warnings
    assert message in str(warning) and warning.place.line
