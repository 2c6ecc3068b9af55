"""Takes runs to the limits on pending activities, events and signals: make test-temporal-long"""

import tempfile

from taktio import Exec
from taktio.durable import Budget, Unrecordable
from taktio.temporal import TemporalStore
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker


def refused(store, limit, function, *args):
    try:
        Exec(store.run(function.__name__, function, *args, budget=Budget(steps=None, cost=None)))
    except Unrecordable as refusal:
        assert limit in str(refusal), refusal
        print(refusal, flush=True)
    assert store.status(function.__name__).status == "failed"


def check(store, folder):
    assert Exec(store.run("wide", programs.wide, 2100)) == 2100
    print("2,100 steps at once, past Temporal's 2,000, all ended", flush=True)
    refused(store, "48,000 events", programs.restless)
    refused(store, "9,000 signals", programs.chatty, folder, 20_000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        worker = Worker(server, "limits", "only", patience=30)
        try:
            check(TemporalStore(server.address, task_queue="limits"), folder)
        finally:
            print(worker.log.read_text()[-2000:])
            worker.kill()
            server.kill()
