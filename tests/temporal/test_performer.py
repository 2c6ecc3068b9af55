"""A worker's memory of its tickets, with a server that is away."""

import asyncio
import dataclasses
from contextlib import closing
from types import SimpleNamespace

import pytest

pytest.importorskip("temporalio")

from temporalio.service import RPCError, RPCStatusCode
from temporalio.testing import ActivityEnvironment

from taktio.durable import Budget, step
from taktio.durable.run import Codec, Replay
from taktio.temporal.driver import new_replay
from taktio.temporal.hosting import STEPPED
from taktio.temporal.messages import Home, Report, Ticket, Totals, pack, unpack
from taktio.temporal.performer import Follower, Performer
from taktio.temporal.store import start_of
from tests.durable.cases import as_tenant, tenant


class Worker:
    def __init__(self):
        self.effects, self.asked = [], asyncio.Event()
        self.replay = STEPPED["execution"] = Replay("run", self.program, (), Codec())
        self.replay.catch_up([])
        entry = self.replay.open[1].job
        self.ticket = pack(Ticket(1, 1, entry.label, entry.digest, "key", Budget(), Totals(), 1, 0))
        handle = SimpleNamespace(id="run", run_id="execution", describe=self.describe)
        client = SimpleNamespace(get_workflow_handle=lambda *_, **__: handle)
        self.performer = Performer(client, Home("queue", "host", 0.01))

    async def program(self):
        await step(self.effects.append, "charged")

    async def describe(self):
        self.asked.set()
        raise RPCError("away", RPCStatusCode.UNAVAILABLE, b"")

    async def send(self, activity):
        environment = ActivityEnvironment()
        environment.info = dataclasses.replace(environment.info, workflow_run_id="execution")
        return await environment.run(activity, self.ticket)

    async def perform(self):
        return unpack(await self.send(self.performer.perform), Report).outcome


def test_a_ticket_is_remembered_for_as_long_as_the_server_is_away():
    async def main():
        worker = Worker()
        tidying = asyncio.create_task(worker.performer.tidy())
        first = await worker.perform()
        await worker.asked.wait()
        second = await worker.perform()
        tidying.cancel()
        return first, second, worker.effects

    assert asyncio.run(main()) == ("ok", "ok", ["charged"])


def test_a_cancellation_that_overtakes_its_step_prevents_it():
    async def main():
        worker = Worker()
        await worker.send(worker.performer.cancel)
        return await worker.perform(), worker.effects

    assert asyncio.run(main()) == ("cancelled", [])


def test_a_step_is_not_taken_from_a_program_that_has_been_unwound(monkeypatch):
    """As one is when its run continues as new on another worker."""
    start = start_of(as_tenant, ("a",), None, None)
    unwound = STEPPED["execution"] = new_replay("run", start)
    unwound.catch_up()
    entry = unwound.open[1].job
    unwound.abandon()
    monkeypatch.setattr("taktio.temporal.performer.first_input", lambda _: asyncio.sleep(0, start))
    handle = SimpleNamespace(id="run", query=lambda *_, **__: asyncio.sleep(0, pack([])))

    async def main():
        with closing(Follower(handle, "execution")) as follower:
            await follower.operation(Ticket(1, 1, entry.label, entry.digest, "key", Budget(), Totals(), 1, 0))
            return tenant.get()

    assert asyncio.run(main()) == "a"
