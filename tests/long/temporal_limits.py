"""Takes runs past Temporal's limits on pending activities, events and signals: make test-temporal-long"""

import tempfile

from taktio import Exec
from taktio.durable import Budget
from taktio.temporal import TemporalStore
from tests.durable.cases import effects
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker

UNCAPPED = Budget(steps=None, tokens=None, cost=None)


def check(store, folder):
    assert Exec(store.run("wide", programs.wide, 2100)) == 2100
    print("2,100 steps at once, past Temporal's 2,000, all ended", flush=True)
    assert Exec(store.run("long", programs.counting, 20, 1000, budget=UNCAPPED)) == 20_000
    assert store.status("long").steps == len(store.history("long")) == 20_000
    print("20,000 steps, which take over 60,000 events, all ended", flush=True)
    Exec(store.run("chatty", programs.chatty, folder, 11_000, budget=UNCAPPED))
    assert len(effects(folder)) == 11_000
    print("11,000 model calls in one step, past Temporal's 10,000 signals, were each made once", flush=True)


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
