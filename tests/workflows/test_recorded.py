"""The engine routes each case as takt did, with the same agent calls."""

import json
import shutil
from pathlib import Path

import pytest

from taktio import Event, Exec, handle, race
from taktio.durable import Approval, Parked, Store
from taktio.workflows import Result
from taktio.workflows.folder import EventsLogged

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


@pytest.mark.parametrize("name", ["parallel-all-any", "workflow-call"])
def test_a_run_cut_off_after_every_write_repeats_no_call_and_no_line(bench, name):
    expected = set_up(bench, CASES[0].with_name(name))
    written = []

    async def advance():
        cut = Event()

        async def after_a_write(op):
            events = [{**event, "time": 0} for event in op.events]
            if written[-1:] != [events]:  # The files have it, and the journal does not know yet.
                written.append(events)
                cut.set()
                await Event().wait()

        program = handle(bench.program("workflow.yaml", run_id="r"), {EventsLogged: after_a_write})
        return await race(program, cut.wait())

    while not isinstance(result := Exec(advance()), Result):
        pass
    assert len(written) > len(expected["agent_calls"]) == len(bench.prompts())
    assert (
        [event["step"] for event in bench.events(result, "step_start")] == expected["steps"] == result.steps
    )
    assert [event["persona"] for event in bench.events(result, "agent_call")] == expected["agent_calls"]


def test_a_replay_reads_neither_the_files_nor_the_environment(bench):
    expected = set_up(bench, CASES[0].with_name("report"))

    async def outer():
        result = await bench.program("workflow.yaml")
        await Approval("Go on?")
        return result.agent_calls

    with Store(bench.outside / "outer.db") as store:
        with pytest.raises(Parked):
            Exec(store.run("outer", outer))
        bench.monkeypatch.delenv("TAKT_MOCK_SCENARIO")
        bench.monkeypatch.chdir(bench.outside)
        shutil.rmtree(bench.root)
        store.approve("outer")
        assert Exec(store.run("outer", outer)) == expected["agent_calls"]
    assert not bench.root.exists()
