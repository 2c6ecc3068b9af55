"""Real frameworks' agents, whose worker is killed. A loss takes seconds to notice, so few are tried."""

import os
from datetime import timedelta
from importlib import import_module

import pytest

from taktio import Exec
from tests.durable.frameworks.trial import Setting, servers, try_out

PLACES = range(7, 30, int(os.environ.get("TAKTIO_TEST_STRIDE", 12)))


@pytest.mark.parametrize("name", ["pydantic_ai", "openai_agents", "langgraph"])
def test_nothing_that_finished_runs_twice(name, own_store, hire, run_id, folder, monkeypatch):
    monkeypatch.setattr("taktio.temporal.remote.TASK_AT_MOST", timedelta(seconds=20))  # Enough to import one.
    framework = import_module(f"tests.durable.frameworks.with_{name}")
    workers = [hire(host, patience=5) for host in ("left", "right")]

    def drive():
        return Exec(own_store.run(id, framework.ticket, setting))

    with servers(folder) as urls:
        for index, fatal in enumerate(PLACES):
            id, setting = f"{run_id}-{fatal}", Setting(folder, *urls, index % 2 == 1, fatal)
            assert try_out(own_store, id, framework, setting, drive)
            for worker in workers:
                worker.revive()
