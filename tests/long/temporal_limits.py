"""Takes runs past Temporal's limits on signals, pending activities and events: make test-temporal-long

Name some of the checks as arguments to make only those.
"""

import sys
import tempfile
import time

from taktio import Exec
from taktio.durable import Budget
from taktio.temporal import TemporalStore
from tests.durable.cases import effects
from tests.temporal import programs
from tests.temporal.cluster import Server, Worker

UNCAPPED = Budget(steps=None, tokens=None, cost=None)
UNSYNCED = "--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"  # It is never killed.


def chatty(store, folder):
    """11,000 model calls in one step, past Temporal's 10,000 signals, were each made once"""
    Exec(store.run("chatty", programs.chatty, folder, 11_000, budget=UNCAPPED))
    assert len(effects(folder)) == 11_000
    assert store.status("chatty").tokens == 1_100_000


def wide(store, folder):
    """2,100 steps at once, past Temporal's 2,000, all ended"""
    assert Exec(store.run("wide", programs.wide, 2100)) == 2100


def long(store, folder):
    """20,000 steps, which take over 60,000 events, all ended"""
    assert Exec(store.run("long", programs.counting, 20, 1000, budget=UNCAPPED)) == 20_000
    assert store.status("long").steps == len(store.history("long")) == 20_000


CHECKS = {check.__name__: check for check in (chatty, wide, long)}

if __name__ == "__main__":
    checks = [CHECKS[name] for name in sys.argv[1:] or CHECKS]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, *UNSYNCED)
        worker = Worker(server, "limits", "only", patience=30)
        try:
            for check in checks:
                began = time.monotonic()
                check(TemporalStore(server.address, task_queue="limits"), folder)
                print(f"{check.__doc__} in {time.monotonic() - began:.0f} s", flush=True)
        finally:
            print(worker.log.read_text()[-2000:])
            worker.kill()
            server.kill()
