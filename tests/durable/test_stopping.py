"""What a stopping server holds back: calls that wait for a thread, and children inside steps."""

import asyncio
import time
from pathlib import Path

import pytest

from taktio import Exec, gather, ops, race
from taktio.agents import Agent, Mock, ToolCall, tool
from taktio.durable import Approval, step
from taktio.durable.sqlite.driver import SERVED
from taktio.ops import threads
from tests.durable.cases import effects, note
from tests.durable.support import once, park, until
from tests.durable.test_children import run
from tests.durable.test_service import ended, serving


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads.ThreadPool(1))
    return threads._pool


def until_the_stop(folder):
    note(folder, "first")
    until(lambda: SERVED.get().is_paused)
    time.sleep(0.03)


def queued(folder, way):
    def second() -> str:
        return note(folder, "second")

    if way == "tool":
        replies = ["done"] if "resumed" in effects(folder) else [ToolCall("1", "second", "{}")]
        return Agent(Mock(replies), tools=[tool(second)]).run("go")
    return ops.Call(second) if way == "call" else step(second)


async def crowded(folder, way):
    await gather(step(until_the_stop, folder), queued(folder, way))


async def crowded_inside(folder, way):
    await step(crowded, folder, way, idempotent=True)


@pytest.mark.parametrize(
    ("function", "way"), [(crowded, "step"), (crowded, "call"), (crowded, "tool"), (crowded_inside, "step")]
)
def test_a_call_that_waits_for_a_thread_is_left_to_the_next_server(store, folder, pool, function, way):
    store.start("r", function, folder, way)
    serving(store, once(lambda: effects(folder) and pool._queue), grace=600)
    assert effects(folder) == ["first"]
    note(folder, "resumed")
    Exec(store.resume("r"))
    assert effects(folder) == ["first", "resumed", "second"]


def asking_first(folder):
    Exec(Approval("?"))
    note(folder, "second")


@pytest.mark.parametrize("has_parked", [False, True])
def test_nor_is_its_outcome_unknown_when_its_run_is_cancelled(store, folder, monkeypatch, has_parked):
    program = store.run(
        "r", lambda: step(asking_first, folder) if has_parked else step(note, folder, "second")
    )
    if has_parked:
        park(program)
        store.approve("r")
    monkeypatch.setattr(threads, "_pool", pool := threads.ThreadPool(1))
    hog = ops.Call(until, Path(folder, "free").exists)
    Exec(race(hog, program, once(lambda: store.history("r") and pool._queue and not pool._waking)))
    Path(folder, "free").touch()
    monkeypatch.undo()
    Exec(program)
    assert effects(folder) == ["second"]


async def two_steps(folder):
    await step(until_the_stop, folder)
    await step(note, folder, "second")


async def delegating(folder, idempotent):
    async def delegate():
        await run(folder, "child", two_steps)

    await step(delegate, idempotent=idempotent)


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_child_inside_a_step_pauses_only_if_that_step_can_start_again(store, folder, idempotent):
    store.start("r", delegating, folder, idempotent)
    serving(store, once(lambda: effects(folder)), grace=600)
    assert effects(folder) == ["first"] + ["second"] * (not idempotent)
    assert serving(store, ended(store, "r"))[0].run.status == "done"
    assert effects(folder) == ["first", "second"]


def test_a_plain_step_needs_no_second_thread_of_the_pool_to_keep_a_record(store, pool):
    def ask():
        return asyncio.run(asyncio.to_thread(lambda: Exec(Approval("Go on?")).approved))

    async def program():
        return await step(ask)

    park(store.run("r", program))
    store.approve("r")
    assert Exec(store.run("r", program)) is True


async def delegating_plainly(folder):
    await step(lambda: Exec(run(folder, "child", two_steps)), idempotent=True)


def test_a_child_that_a_plain_step_drives_is_let_go_with_its_server(store, folder):
    store.start("r", delegating_plainly, folder)
    serving(store, once(lambda: effects(folder)), grace=600)
    assert serving(store, ended(store, "r"))[0].run.status == "done"
    assert effects(folder) == ["first", "second"]
