"""What a step costs on Temporal, beside the embedded store.

The server is Temporal's dev server with its SQLite file, on the same machine as one worker and the client.
A cluster adds network time, and has more cores to share. `make test-temporal` installs the server.
"""

import asyncio
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta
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


def bare_sdk(runs, steps, meter):
    """The same steps as plain activities, to show how much of the cost is Temporal's own."""
    from temporalio import activity, workflow
    from temporalio.client import Client
    from temporalio.worker import Worker as SdkWorker

    async def run(self, steps):
        number = 0
        for _ in range(steps):
            number = await workflow.execute_activity("increment", number, start_to_close_timeout=timedelta(1))
        return number

    run.__qualname__ = "Count.run"  # The SDK refuses a class that looks local.
    definition = workflow.defn(sandboxed=False)(type("Count", (), {"run": workflow.run(run)}))

    async def main():
        client, queue = await Client.connect(meter.setting), uuid4().hex
        start = partial(client.execute_workflow, "Count", task_queue=queue)
        async with SdkWorker(
            client, task_queue=queue, workflows=[definition], activities=[activity.defn(increment)]
        ):
            await start(2, id=uuid4().hex)
            with meter.microseconds(runs * steps, time.perf_counter):
                results = await asyncio.gather(*[start(steps, id=uuid4().hex) for _ in range(runs)])
        assert results == [steps] * runs

    asyncio.run(main())


WORKS = [
    Work(
        name,
        f"Wall time for each no-op step: {title}",
        "µs",
        {
            "embedded": partial(embedded, runs, steps),
            "temporal": partial(on_temporal, runs, steps),
            "temporal, bare SDK": partial(bare_sdk, runs, steps),
        },
        [Ratio("embedded", ["temporal"]), Ratio("temporal", ["temporal, bare SDK"])],
        lower_is_better=True,
        setup=cluster,
    )
    for name, title, runs, steps in [("one", "one run of 40", 1, 40), ("many", "20 runs of 10", 20, 10)]
]
