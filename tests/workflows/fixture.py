"""The project in format-1.zip, whose runs and tasks every later release must take to their ends.

`python -m tests.workflows.fixture` made that file. Never make it again: add another beside it.
Its workflow uses every kind of step, prompt and stored class, so that a change to any is noticed.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from taktio import Exec, handle, workflows
from taktio.agents import Ask, Reply, ToolCall, Usage
from taktio.durable import Parked, Store
from taktio.workflows import program, queue
from taktio.workflows.values import Request
from tests.workflows.archives import STORE, begin, pack, project_at

ARCHIVE = Path(__file__).resolve().with_name("format-1.zip")
TOP = "/tmp/taktio-workflows-1"

CONFIG = """
    provider: mock
    provider_options: {openai: {base_url: "http://127.0.0.1:9/v1"}, command: {argv: [echo, Noted.]}}
    provider_routing: {personas: {planner: {provider: openai, model: small}}}
    provider_profiles: {openai: {default_permission_mode: full}}
    workflow_overrides: {steps: {write: {quality_gates: [Keep it short.]}}}
    workflow_command_gates: {custom_scripts: true}
    workflow_mcp_servers: {http: true}
"""
TOUR = """
    name: tour
    description: A little of everything
    max_steps: 20
    colour: An unknown key, for a warning
    all_steps: {rules: [house]}
    workflow_config: {runtime: {prepare: [node]}}
    facet_pools:
      lore: {candidates: [{id: foxes, description: About foxes, knowledge: Foxes are red.}]}
    loop_monitors:
      - cycle: [write, reviews]
        threshold: 1
        judge: {persona: You supervise., rules: [{condition: improving, next: write}]}
    steps:
      - name: plan
        persona: planner
        output_contracts: {report: [{name: plan.md, format: One line.}]}
        rules: [{condition: planned, next: note}]
      - name: note
        provider: command
        edit: false
        rules: [{condition: noted, next: grade}]
      - name: grade
        persona: grader
        instruction: Grade {report:plan.md}
        policy: Be fair.
        dynamic_facets: {pool: lore}
        mcp_servers: {library: {url: "http://127.0.0.1:9/mcp"}}
        structured_output: {schema_ref: grade}
        rules:
          - {condition: 'when(contains(structured.grade.flags, "x"))', next: ABORT}
          - {condition: 'when(exists(structured.grade.flags, item.a == 1))', next: ABORT}
          - {condition: when(structured.grade.ok), next: share}
      - name: share
        persona: leader
        team_leader: {part_persona: worker}
        completion_retry: {max_retry: 1}
        rules: [{condition: shared, next: write}, {condition: stuck, next: ABORT}]
      - name: write
        persona: writer
        edit: true
        quality_gates: [{type: command, command: test -f story.txt}]
        rules: [{condition: written, next: reviews}]
      - name: reviews
        edit: false
        parallel:
          fixed:
            - {name: sense, persona: critic, rules: [{condition: approved}, {condition: rejected}]}
          pool:
            - name: style
              persona: stylist
              description: For prose
              rules: [{condition: approved}, {condition: rejected}]
        rules:
          - {condition: any("rejected"), next: write}
          - {condition: all("approved"), next: proof}
      - name: proof
        call: proofread
        rules: [{condition: clean, next: sign}]
      - name: sign
        persona: signer
        edit: true
        quality_gates: [{type: command, command: test -f story.txt}]
        rules:
          - {condition: asks, requires_user_input: true}
          - {condition: signed, next: COMPLETE}
"""
PROOFREAD = """
    name: proofread
    subworkflow: {callable: true, returns: [clean]}
    steps:
      - {name: skim, persona: reader, delay_before_ms: 1, rules: [{condition: skimmed, next: mark}]}
      - {name: mark, persona: marker, rules: [{condition: marked, return: clean}]}
"""
SHORT = """
    name: short
    steps:
      - {name: draft, persona: drafter, edit: true, rules: [{condition: drafted, next: both}]}
      - name: both
        parallel:
          - {name: count, persona: counter, rules: [{condition: clean}]}
          - {name: proof, call: proofread, rules: [{condition: clean}]}
        rules: [{condition: all("clean"), next: COMPLETE}]
"""
FILES = {
    ".takt/config.yaml": CONFIG,
    ".takt/workflows/tour.yaml": TOUR,
    ".takt/workflows/proofread.yaml": PROOFREAD,
    ".takt/workflows/short.yaml": SHORT,
    ".takt/workflows/rules/house.md": "Spell well.",
    ".takt/schemas/grade.json": '{"type": "object"}',
    "brief.txt": "A fox.",
}


def says(persona, content="", output=None, **more):
    return {"persona": persona, "content": content, "structured_output": output, **more}


def picks(number):
    return says("conductor", output={"step": number, "reason": "It says so."})


def writes(persona, path, content):
    return says(persona, f"I wrote {path}.", file_writes=[{"path": path, "content": content}])


def completeness(*gaps):
    missing = [{"path": gap, "reason": "It is missing."} for gap in gaps]
    output = {"complete": not gaps, "reason": "I looked.", "missing_obligations": missing}
    return says("review-completion-judge", output=output)


SCENARIO = [
    says("dynamic-facet-selector", output={"selected_ids": ["foxes"], "rationale": "It has a fox."}),
    says("grader", output={"ok": True, "flags": []}, text_chunks=[{"text": "Good"}]),
    says("leader", output={"parts": [{"id": "a", "title": "Names", "instruction": "Name the fox."}]}),
    says("worker", "Reynard."),
    says("leader", output={"done": True, "reasoning": "It has a name.", "cancelPartIds": [], "parts": []}),
    completeness("the den"),
    says("leader", "The den is under an oak. " * 100),
    completeness(),
    says("conductor", "No object here."),
    says("conductor", "No tag here."),
    says("default", "[JUDGE:1]"),
    says("writer", ""),
    says("writer", "I forgot the file."),
    writes("writer", "story.txt", "A fox.\n"),
    *[says("dynamic-parallel-selector", output={"selected_ids": ["style"], "rationale": "Prose."})] * 2,
    says("critic", status="error", error="The connection broke."),
    picks(2),
    picks(2),
    writes("writer", "story.txt", "A red fox.\n"),
    picks(1),
    picks(1),
    says("signer", "Which name shall I sign with?"),
    picks(1),
    writes("signer", "signature.txt", "Signed.\n"),
    picks(2),
]


async def model(ask):
    """Stands for the planner's server."""
    if ask.provider.name != "openai":
        return await ask
    if len(ask.messages) == 1:
        return Reply(tool_calls=(ToolCall("1", "read", '{"path": "brief.txt"}'),), usage=Usage(10, 2))
    return Reply("Write about a fox.", usage=Usage(20, 5))


def make(project):
    def script(*entries):
        os.environ["TAKT_MOCK_SCENARIO"] = path = f"{TOP}/scenario.json"
        Path(path).write_text(json.dumps(entries))

    def add(workflow, task):
        return Exec(queue.add(Request(workflow=workflow, task=task, project_dir=str(project)))).request

    begin(FILES)
    script(says("marker", status="blocked", error="I have no pen."))
    for run_id, earlier in ("first", None), ("failed", "first"):
        assert Exec(workflows.run("short", task="Fail", run_id=run_id, retry_of=earlier)).status == "failed"
    with Store(STORE) as store:
        script(writes("drafter", "draft.txt", "A draft.\n"))
        assert Exec(program.start(add("short", "Complete"), store)).commit
        script(*SCENARIO)
        with suppress(Parked):
            Exec(handle(program.start(add("tour", "Park"), store), {Ask: model}))
        assert store.runs(status="parked")
    add("short", "Stay pending")


if __name__ == "__main__":
    with project_at(TOP) as folder:
        make(folder)
        pack(ARCHIVE)
