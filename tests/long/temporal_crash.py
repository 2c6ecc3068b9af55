"""Kills each worker and the server under ten runs, and audits them: make test-temporal-long"""

import tempfile
import time

from taktio import Exec, gather, ops
from taktio.temporal import TemporalStore
from tests.durable.cases import effects
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker, until

RUNS, ROUNDS = 10, 10


def wreck(folder, server, workers):
    for paid, victim in (20, workers[0]), (70, server), (130, workers[1]):
        until(lambda paid=paid: len(effects(folder)) > paid, 300)
        victim.kill()
        time.sleep(6)
        victim.start()


def audit(folder, server, workers):
    store, ids = TemporalStore(server.address, task_queue="crash"), [f"run-{n}" for n in range(RUNS)]
    runs = [store.run(id, programs.paying, folder, ROUNDS) for id in ids]
    Exec(gather(*runs, ops.Call(wreck, folder, server, workers)))
    paid = effects(folder)
    assert len(paid) == len(set(paid)) == 2 * RUNS * ROUNDS
    unknown = sum(step.outcome == "unknown" for id in ids for step in store.history(id))
    print(f"{len(paid)} effects, each once; {unknown} were cut short and reconciled")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        workers = [Worker(server, "crash", host, patience=4) for host in ("left", "right")]
        try:
            audit(folder, server, workers)
        finally:
            for process in (*workers, server):
                process.kill()
