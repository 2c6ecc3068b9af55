"""The recorded cases load, and the pure helpers alone reproduce the rules that takt matched."""

import json
from pathlib import Path

import msgspec
import pytest

from taktio.workflows import Workflow, load
from taktio.workflows.format.conditions import RuleState
from taktio.workflows.format.config import load_settings
from taktio.workflows.format.model import AgentStep
from taktio.workflows.format.routing import (
    JUDGE_STAGES,
    candidates,
    fired_monitor,
    match_label,
    match_without_judge,
    read_verdict,
)

CASES = sorted(path for path in (Path(__file__).parent.parent / "cases").iterdir() if path.is_dir())


def load_case(case, tmp_path):
    return load("workflow.yaml", settings=load_settings(case, env={"HOME": str(tmp_path)}))


def test_all_cases_are_here():
    assert len(CASES) == 16


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_loads_and_survives_a_journal(case, tmp_path):
    workflow = load_case(case, tmp_path)
    expected = json.loads((case / "expected.json").read_text())
    members = [step for below in workflow.tree() for step in below.members()]
    assert set(expected["steps"]) <= {step.name for step in members}
    callers = {step.caller for step in members if isinstance(step, AgentStep)}
    assert set(expected["agent_calls"]) <= callers | {"conductor", "default"}
    for codec in (msgspec.json, msgspec.msgpack):
        assert codec.decode(codec.encode(workflow), type=Workflow) == workflow


class Walk:
    """Follows a scenario through agent steps, with no I/O."""

    def __init__(self, scenario):
        self.scenario, self.calls, self.matches, self.structured = scenario, [], [], {}

    def ask(self, caller):
        self.calls.append(caller)
        fitting = (e for wanted in (caller, None) for e in self.scenario if e.get("persona") == wanted)
        if entry := next(fitting, None):
            self.scenario.remove(entry)
        return entry or {"content": ""}

    def visit(self, step):
        self.structured[step.name] = self.ask(step.caller).get("structured_output")
        for _ in step.reports:
            self.ask(step.caller)
        state = RuleState(self.structured)
        match = match_without_judge(step.rules, state, interactive=False)
        options = candidates(step.rules, interactive=False)
        for stage in JUDGE_STAGES:
            if match is None:
                reply = self.ask("default" if stage == "ai_judge" else "conductor")
                answer = reply["content"], reply.get("structured_output")
                if option := read_verdict(stage, step.name, list(options), *answer):
                    match = match_label(step.rules, state, option, stage, interactive=False)
        if match:
            self.matches.append([step.name, match.index, match.method])
        return match.rule.next if match else "ABORT"

    def run(self, workflow):
        name, history = workflow.initial_step, []
        while name not in ("COMPLETE", "ABORT") and len(self.matches) < workflow.max_steps:
            history.append(name)
            name = self.visit(workflow.step(name))
            if fired := fired_monitor(workflow.loop_monitors, history, name):
                name, history = self.visit(fired[0].judge), []
        return "completed" if name == "COMPLETE" else "failed"


NEED_AN_ENGINE = ("agent-error", "parallel", "quality-gate", "workflow-call")


@pytest.mark.parametrize(
    "case", [c for c in CASES if not c.name.startswith(NEED_AN_ENGINE)], ids=lambda c: c.name
)
def test_case_routes_as_recorded(case, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    walk = Walk(json.loads((case / "scenario.json").read_text()))
    assert walk.run(load_case(case, tmp_path)) == expected["status"]
    assert (walk.matches, walk.calls) == (expected["matches"], expected["agent_calls"])
