"""Files named server_*.py need a Temporal server, so only `make test-temporal` collects them."""

from datetime import timedelta
from uuid import uuid4

import pytest

from tests.temporal.cluster import Server, Worker


@pytest.fixture(autouse=True)
def no_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "TAKTIO_TEMPORAL", "TAKTIO_STORE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def short_workflow_tasks(request, monkeypatch):
    """It is how long a killed worker can hold up a run."""
    if request.path.name.startswith("server_"):
        monkeypatch.setattr("taktio.temporal.remote.TASK_AT_MOST", timedelta(seconds=5))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("temporal"))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def pair(server):
    scenario = {"TAKT_MOCK_SCENARIO": str(server.folder / "scenario.json")}
    workers = [Worker(server, "pair", host, **scenario) for host in ("left", "right")]
    yield workers
    for worker in workers:
        worker.kill()


@pytest.fixture
def store(server, pair):
    """Two workers, which stand for two machines."""
    from taktio.temporal import TemporalStore

    for worker in pair:
        worker.revive()
    return TemporalStore(server.address, task_queue="pair")


@pytest.fixture
def run_id():
    return uuid4().hex[:8]


@pytest.fixture
def own_store(server, run_id):
    """A task queue that only the workers from `hire` poll."""
    from taktio.temporal import TemporalStore

    return TemporalStore(server.address, task_queue=run_id)


@pytest.fixture
def hire(server, run_id):
    workers = []

    def hire(host, *options, **settings):
        workers.append(Worker(server, run_id, host, *options, **settings))
        return workers[-1].ready()

    yield hire
    for worker in workers:
        worker.kill()


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path)
