"""What a step costs on Temporal, beside the embedded store.

The server is Temporal's dev server with its SQLite file, on the same machine as one worker and the client.
A cluster adds network time, and has more cores to share. tests/temporal/run.sh installs the server.
"""

import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

from benches.harness import Ratio, Work
from taktio import Exec, gather
from taktio.durable import Store, step


async def increment(number):
    return number + 1


async def count(steps):
    number = 0
    for _ in range(steps):
        number = await step(increment, number)
    return number


@contextmanager
def cluster():
    from tests.temporal.cluster import Server, Worker

    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        worker = Worker(server, "bench", "bench", patience=30)
        try:
            worker.ready()
            yield server.address
        finally:
            worker.kill()
            server.kill()


def measure(store, runs, steps, meter):
    Exec(store.run(uuid4().hex, count, 2))
    with meter.microseconds(runs * steps, time.perf_counter):
        results = Exec(gather(*[store.run(uuid4().hex, count, steps) for _ in range(runs)]))
    assert results == [steps] * runs


def embedded(runs, steps, meter):
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "store.db")) as store:
        measure(store, runs, steps, meter)


def on_temporal(runs, steps, meter):
    from taktio.temporal import TemporalStore

    measure(TemporalStore(meter.setting, task_queue="bench"), runs, steps, meter)


WORKS = [
    Work(
        name,
        f"Wall time for each no-op step: {title}",
        "µs",
        {"embedded": partial(embedded, runs, steps), "temporal": partial(on_temporal, runs, steps)},
        [Ratio("embedded", ["temporal"])],
        lower_is_better=True,
        setup=cluster,
    )
    for name, title, runs, steps in [("one", "one run of 200", 1, 200), ("many", "20 runs of 20", 20, 20)]
]
