"""Takes runs to the limits on events and on pending activities: python -m tests.long.temporal_limits"""

import tempfile
import time

from taktio import Exec
from taktio.durable import Unrecordable
from taktio.temporal import TemporalStore
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker


def check(store):
    start = time.monotonic()
    assert Exec(store.run("wide", programs.wide, 2100)) == 2100
    print(f"2,100 steps at once, past Temporal's 2,000: {time.monotonic() - start:.0f} s", flush=True)
    try:
        Exec(store.run("restless", programs.restless))
    except Unrecordable as refusal:
        assert "48,000 events" in str(refusal)
        print(refusal)
    assert store.status("restless").status == "failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        worker = Worker(server, "limits", "only", patience=30)
        try:
            check(TemporalStore(server.address, task_queue="limits"))
        finally:
            print(worker.log.read_text()[-2000:])
            worker.kill()
            server.kill()
