"""Async steps that use asyncio, under a host that is not asyncio."""

import asyncio
import json
import os
import threading

import httpx
import pytest

from taktio import Event, Exec, gather, observe, ops, timeout
from taktio.agents import Ask, Mock
from taktio.durable import Budget, BudgetExceeded, Stopped, idempotency_key, step
from tests.durable.support import fork, wait


def test_a_step_mixes_asyncio_with_operations_and_keeps_its_key(store, backend):
    async def key_after(awaitable):
        await awaitable
        return idempotency_key()

    async def mixed():
        await asyncio.sleep(0.001)
        keys = await asyncio.gather(key_after(ops.Sleep(0.001)), key_after(asyncio.to_thread(int)))
        keys += await gather(key_after(asyncio.sleep(0.001)), key_after(ops.Run(["true"])))
        return len(set(keys)), threading.get_ident()

    async def program():
        return await gather(step(mixed), step(lambda: mixed()))

    assert Exec(store.run("r", program)) == [(1, threading.get_ident())] * 2


def test_an_httpx_client_serves_one_step_after_another(store):
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        for _ in range(2):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        writer.close()

    server = Exec(step(asyncio.start_server, serve, "127.0.0.1", 0))
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    client = httpx.AsyncClient(trust_env=False, verify=False)

    async def fetch():
        return (await client.get(url)).text

    async def program():
        return [await step(fetch), await step(fetch)]

    async def close():
        await client.aclose()
        server.close()

    assert Exec(store.run("r", program)) == ["hi", "hi"]
    Exec(step(close))
    assert len(connections) == 1


def test_asks_in_a_step_s_asyncio_tasks_count_against_the_budget(store):
    asked = []
    model = Mock(lambda ask: asked.append(1) or "again")

    async def chatter():
        while True:
            await asyncio.wait_for(Ask(model, "hello"), 60)

    async def program():
        await step(chatter)

    with pytest.raises(BudgetExceeded):
        Exec(store.run("r", program, budget=Budget(steps=4)))
    assert len(asked) == 3


@pytest.mark.parametrize("durable", [True, False])
def test_a_timeout_cancels_the_step_and_waits_for_its_clean_up(store, durable):
    cleaned = []

    async def slow():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(True)

    async def program():
        with pytest.raises(TimeoutError):
            async with timeout(0.02):
                await step(slow)
        return len(cleaned)

    assert Exec(store.run("r", program) if durable else program()) == 1


def test_a_stop_cancels_a_step_that_waits_in_asyncio(store):
    begun = Event()

    async def forever():
        begun.set()
        await asyncio.sleep(3600)

    async def program():
        await step(forever)

    async def operator():
        await begun.wait()
        store.stop("r")

    with pytest.raises(Stopped):
        Exec(gather(store.run("r", program), operator()))


def test_a_forked_child_leaves_its_parent_s_event_loop_working():
    def through_a_thread():
        assert Exec(step(asyncio.to_thread, abs, -1)) == 1

    through_a_thread()
    assert wait(fork(through_a_thread)) == 0
    through_a_thread()


def test_a_thread_s_event_loop_is_closed_with_it():
    def on_a_thread():
        thread = threading.Thread(target=lambda: Exec(step(asyncio.sleep, 0.001)))
        thread.start()
        thread.join()

    on_a_thread()
    before = len(os.listdir("/dev/fd"))
    on_a_thread()
    assert len(os.listdir("/dev/fd")) <= before


def test_a_step_is_logged_in_the_lane_of_its_branch(tmp_path):
    async def nap():
        await ops.Sleep(0)

    Exec(observe.logged(gather(ops.Nop(), step(nap)), tmp_path / "log"))
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [event["branch"] for event in events if event.get("name") == "Sleep"] == ["1.0"]


def test_asyncio_outside_a_step_is_refused_with_advice_that_helps(store, host):
    async def program():
        await asyncio.sleep(0.001)

    with pytest.raises(RuntimeError, match=r"move them into a durable\.step"):
        host(store.run("r", program))


def test_a_step_s_stray_cancellation_is_not_taken_for_its_owner_s(store):
    async def stray():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match=r"step 1 .* raised CancelledError"):
        Exec(store.run("r", step, stray))
    assert store.status("r").status == "interrupted"
