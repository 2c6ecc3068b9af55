"""Runs under FastAPI: its background tasks, and the example under `kill -9`."""

import asyncio
import json
import re
import subprocess
from contextlib import contextmanager

import httpx
from fastapi import BackgroundTasks, FastAPI

from taktio.durable import step
from tests.durable.cases import effects, note
from tests.durable.support import until
from tests.test_examples import example, scrubbed


@contextmanager
def service(folder):
    """A client of a service that is killed at the end of the block."""
    options = {
        "cwd": folder,
        "env": scrubbed(folder),
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.PIPE,
    }
    with subprocess.Popen(example("service.py", 0), text=True, **options) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=f"{url}/refunds", timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def events(client, after=0):
    with client.stream("GET", "/7/events", headers={"Last-Event-ID": str(after)}) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_a_refund_and_its_reader_outlive_three_kills(tmp_path):
    seen = []
    with service(tmp_path) as client:
        assert client.get("/7/events").status_code == 404
        assert client.put("/7").status_code == 202
    with service(tmp_path) as client:
        for event in events(client):
            seen.append(event)
            if event["run"] and event["run"]["status"] == "parked":
                break
        assert seen[-1]["run"]["waiting"][0]["text"] == "Refund $40 for 7?"
    with service(tmp_path) as client:
        assert client.post("/7/approval").status_code == 204
        until(lambda: list((tmp_path / "bank").iterdir()))
    with service(tmp_path) as client:
        seen += events(client, seen[-1]["id"])
        assert client.put("/7").json() == {"status": "done"}
    steps = [(event["id"], event["step"]["label"].split(":")[0]) for event in seen if event["step"]]
    assert steps == [(1, "look_up"), (2, "Approval"), (3, "pay")] and seen[-1]["result"] == "refunded $40"
    assert len(list((tmp_path / "bank").iterdir())) == 1


def test_a_run_is_a_background_task_that_happens_once(store, folder):
    app = FastAPI()

    async def refund(order):
        return await step(note, folder, order)

    @app.put("/refunds/{order}", status_code=202)
    async def accept(order: str, tasks: BackgroundTasks):
        tasks.add_task(store.run, f"refund-{order}", refund, order)

    async def main():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://127.0.0.1"
        ) as client:
            return [(await client.put(f"/refunds/{order}")).status_code for order in "778"]

    assert asyncio.run(main()) == [202] * 3
    assert effects(folder) == ["7", "8"]
    assert [(run.id, run.status) for run in store.runs()] == [("refund-8", "done"), ("refund-7", "done")]
