"""The FastAPI example, under `kill -9`."""

import json
import re
import subprocess
from contextlib import contextmanager

import httpx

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
