"""The programs whose runs are in format-1.db, which every later release must open.

`python -m tests.durable.fixture` made that file. Never make it again: add another beside it.
"""

import os
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import taktio
from taktio import ops
from taktio.agents import Ask, CallTool, Provider, Reply, ToolCall, Usage, tool
from taktio.durable import Approval, Budget, Store, step
from taktio.http import Request, Response
from tests.durable.support import crash

PATH = Path(__file__).with_name("format-1.db")
KEY = "0983e14f-f308-4137-bbb3-783d7d4bab75"
VALUES = [(1, "é"), {2: b"x"}, {3}, datetime(2026, 1, 2, tzinfo=UTC), Path("a"), 2**70]
PARKING_RESULT = "recorded", "5", 204, b"out\n", "quick", True


class Model(Provider):
    async def reply(self, ask):
        raise AssertionError("the reply should have come from the store")


@tool
def add(a: int, b: int) -> int:
    return a + b


async def varied():
    return await step(list, VALUES)


async def failing():
    await ops.ReadFile("/no/such/file")


async def parking():
    reply = await Ask(Model(), "Hello", system="Be brief")
    added = await CallTool(add, ToolCall("1", "add", '{"a": 2, "b": 3}'))
    response = await Request("POST", "http://127.0.0.1:9/hook", json={"a": 1})
    done = await ops.Run(["echo", "out"])
    await ops.Now()
    winner = await taktio.race(ops.Sleep(3600), step(str, "quick"))
    return (
        reply.text,
        added.text,
        response.status,
        done.stdout,
        winner,
        bool(await Approval("Ship?", id="ship")),
    )


async def dying():
    await step(lambda: os.kill(os.getpid(), signal.SIGKILL), name="charge")


def make(path):
    handlers = {Ask: lambda _: Reply("recorded", usage=Usage(10, 2)), Request: lambda _: Response(204)}
    with Store(path) as store:
        for name, program in ("done", varied), ("failed", failing), ("parked", parking):
            taktio.ExecError(taktio.handle(store.run(name, program, budget=Budget()), handlers))
        crash(store.run("unknown", dying))
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("UPDATE runs SET script = NULL")  # It would name the machine's own folders.
        db.execute("VACUUM")


if __name__ == "__main__":
    make(PATH)
