"""The engine routes each case as takt did, with the same agent calls."""

import json
import shutil
from pathlib import Path

import pytest

from taktio.durable import Store

CASES = sorted(path for path in (Path(__file__).parent / "cases").iterdir() if path.is_dir())


def set_up(bench, case):
    shutil.copytree(case, bench.root, dirs_exist_ok=True)
    bench.monkeypatch.setenv("TAKT_MOCK_SCENARIO", "scenario.json")
    return json.loads((case / "expected.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_routes_as_recorded(bench, case):
    expected = set_up(bench, case)
    result = bench.run("workflow.yaml")
    found = {
        "status": result.status,
        "steps": result.steps,
        "agent_calls": result.agent_calls,
        "iterations": [event["iteration"] for event in bench.events(result, "step_start")],
        "matches": [[e["step"], e["rule"], e["method"]] for e in bench.events(result, "step_complete")],
        "reports": sorted(path.name for path in Path(result.folder, "reports").iterdir()),
    }
    assert found == {key: expected[key] for key in found}
    assert len(bench.prompts()) == len(expected["agent_calls"])


def test_a_run_is_the_same_on_every_host(bench, host):
    expected = set_up(bench, CASES[0].with_name("parallel-all-any"))
    result = host(bench.program("workflow.yaml"))
    assert (result.steps, result.agent_calls) == (expected["steps"], expected["agent_calls"])


def test_inside_a_durable_program_it_is_part_of_that_run(bench, host):
    expected = set_up(bench, CASES[0].with_name("workflow-call"))

    async def outer():
        return (await bench.program("workflow.yaml")).steps

    with Store(bench.outside / "outer.db") as store:
        assert host(store.run("outer", outer)) == expected["steps"]
        assert [run.id for run in store.runs()] == ["outer"]
        assert sum(step.kind == "ask" for step in store.history("outer")) == len(expected["agent_calls"])
    assert not (bench.root / ".taktio/runs.db").exists()
