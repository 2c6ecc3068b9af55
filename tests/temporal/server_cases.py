"""The cases that a store passes, and the workflows whose routing takt recorded."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from taktio import Exec, workflows
from tests.durable.cases import Cases
from tests.durable.nested_cases import NestedCases, deploy
from tests.workflows.test_recorded import CASES


class OnTemporal:
    def __init__(self, store, run_id):
        self._store = store
        self._id = run_id
        self.approve = partial(store.approve, run_id)
        self.deny = partial(store.deny, run_id)
        self.check = partial(store.check, run_id)
        self.resolve = partial(store.resolve, run_id)

    def run(self, function, *args, budget=None):
        return Exec(self._store.run(self._id, function, *args, budget=budget))

    survive = run  # The worker dies, and the other takes over.


class TestOnTemporal(Cases):
    @pytest.fixture
    def runs(self, store, run_id):
        yield OnTemporal(store, run_id)
        store.history(run_id)  # For which a worker must replay the whole run.


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_workflow_routes_as_takt_did(server, store, run_id, tmp_path, case):
    project = shutil.copytree(case, tmp_path / "project")
    shutil.copy(case / "scenario.json", server.folder)
    options = {"task": "demo task", "provider": "mock", "project_dir": project}
    result = Exec(workflows.run(project / "workflow.yaml", run_id=run_id, store=store, **options))
    events = [json.loads(line) for line in Path(result.folder, "log.jsonl").read_text().splitlines()]
    found = {
        "status": result.status,
        "steps": result.steps,
        "agent_calls": result.agent_calls,
        "iterations": [e["iteration"] for e in events if e["type"] == "step_start"],
        "matches": [[e["step"], e["rule"], e["method"]] for e in events if e["type"] == "step_complete"],
        "reports": sorted(path.name for path in Path(result.folder, "reports").iterdir()),
    }
    expected = json.loads((case / "expected.json").read_text())
    assert found == {key: expected[key] for key in found}
    assert store.status(run_id).status == {"completed": "done", "failed": "failed"}[result.status]
    asks = [step for step in store.history(run_id) if step.kind == "ask"]  # From a replay of the whole run.
    assert len(asks) == len(expected["agent_calls"])
    assert not (project / ".taktio/runs.db").exists()


class TestInsideStepsOnTemporal(NestedCases):
    @pytest.fixture
    def runs(self, store, run_id):
        yield OnTemporal(store, run_id)
        store.history(run_id)

    @pytest.fixture
    def redeploy(self, folder, pair):
        def redeploy():
            deploy(folder)
            for worker in pair:
                worker.kill()
                worker.revive()

        return redeploy


class Continuing:
    """The same cases, in runs that continue as new whenever they can."""

    @pytest.fixture(autouse=True)
    def shortest_histories(self, monkeypatch):
        monkeypatch.setattr("taktio.temporal.messages.CONTINUE_EVENTS", 1)


class TestContinuing(Continuing, TestOnTemporal):
    pass


class TestContinuingInsideSteps(Continuing, TestInsideStepsOnTemporal):
    pass
