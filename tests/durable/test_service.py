"""A service that hosts runs: tasks, `start`, `serve` and `events`."""

import asyncio
import inspect
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import taktio
from taktio import Exec, ops, race
from taktio.durable import Approval, Budget, Diverged, NotFound, Stopped, Store, Unrecordable, step
from tests.durable.cases import die_once, effects, note
from tests.durable.support import crash, elsewhere, fork, once, park, until, wait


async def noting(folder, *texts):
    return [await step(note, folder, text) for text in texts]


async def asking(folder, timeout=None):
    await step(note, folder, "before")
    return {"approved": bool(await Approval("Go on?", timeout=timeout))}


async def ended(store, *run_ids):
    return [[event async for event in store.events(run_id)][-1] for run_id in run_ids]


def serving(store, program, host=Exec, **options):
    return host(race(store.serve(**options), program))


def test_a_run_can_be_an_asyncio_task(store, folder):
    async def main():
        program = store.run("r", noting, folder, "a")
        assert await asyncio.create_task(program) == await asyncio.create_task(program) == ["a"]
        waiting = asyncio.create_task(store.run("w", asking, folder, wait=True))
        await once(lambda: store.status("w").waiting)
        waiting.cancel()
        with suppress(asyncio.CancelledError):
            await waiting
        assert waiting.cancelled() and store.status("w").status == "interrupted"

    asyncio.run(main())
    assert effects(folder) == ["a", "before"]


def test_frameworks_take_run_and_resume_for_async_functions(store, folder):
    import trio
    from starlette.background import BackgroundTask

    async def under_trio():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.resume, "started")

    assert inspect.iscoroutinefunction(store.run) and "run_id" in inspect.signature(store.run).parameters
    asyncio.run(BackgroundTask(store.run, "r", noting, folder, "a", budget=Budget(steps=1))())
    store.start("started", noting, folder, "b")
    trio.run(under_trio)
    assert effects(folder) == ["a", "b"]


def test_starting_records_a_run_once_and_performs_nothing(store, folder):
    assert store.start("r", noting, folder, "a", budget=Budget(steps=7)).status == "ready"
    assert Exec(store.start("r", noting, folder, "a")).budget.steps == 7
    assert [run.id for run in Store(store.path).runs(status="ready")] == ["r"] and effects(folder) == []
    with pytest.raises(Diverged, match="other arguments"):
        store.start("r", noting, folder, "b")
    with pytest.raises(Unrecordable, match="top level"):
        store.start("local", lambda: noting(folder))
    with pytest.raises(Unrecordable, match="cannot be recorded"):
        store.start("opaque", noting, object())
    assert len(store.runs()) == 1


def test_a_server_hears_of_starts_answers_and_deadlines(store, folder, host, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.service.POLL_SECONDS", 600)
    monkeypatch.setattr("taktio.durable.sqlite.driver.LINGER_SECONDS", 0)

    async def client():
        store.start("answered", asking, folder)
        await once(lambda: store.status("answered").status == "parked")
        store.start("due", asking, folder, 0.1)
        store.approve("answered")
        return await ended(store, "answered", "due")

    results = [event.result for event in serving(store, client(), host)]
    assert results == [{"approved": True}, {"approved": False}] and effects(folder) == ["before"] * 2


async def dying(folder):
    await step(note, folder, "first")
    await step(die_once, folder, idempotent=True)
    await step(note, folder, "last")


def test_a_server_takes_over_from_a_dead_one(store, folder):
    store.start("r", dying, folder)
    assert wait(fork(lambda: Exec(store.serve()))) == -signal.SIGKILL
    serving(store, ended(store, "r"))
    assert effects(folder) == ["first", "last"]


def test_servers_share_the_runs_and_repeat_none(store, folder):
    names = [f"run-{number}" for number in range(40)]
    with elsewhere(lambda: Exec(store.serve(limit=3))), elsewhere(lambda: Exec(store.serve(limit=3))):
        for name in names:
            store.start(name, noting, folder, name)
        until(lambda: len(store.runs(status="done")) == len(names))
    assert sorted(effects(folder)) == sorted(names)


class Gauge:
    now = most = 0


async def gauged():
    Gauge.now += 1
    Gauge.most = max(Gauge.most, Gauge.now)
    await once(lambda: Gauge.most >= 2)
    Gauge.now -= 1


async def crowding():
    await step(gauged)


async def hibernating():
    await ops.Sleep(3600)


def test_the_limit_holds_and_a_long_sleep_takes_no_place(store):
    for name in "ab":
        store.start(name, hibernating)
    for name in "cdefg":
        store.start(name, crowding)
    serving(store, ended(store, *"cdefg"), limit=2)
    assert Gauge.most == 2 and store.status("a").status == "parked" and store.status("a").wake_at
    with pytest.raises(ValueError, match="limit"):
        Exec(store.serve(limit=0))


async def parent(path, folder):
    with Store(path) as store:
        return await store.run(f"child in {folder}", asking, folder)


def test_a_child_goes_on_only_through_its_parent(store, folder, tmp_path):
    other = str(tmp_path / "other")
    (tmp_path / "other").mkdir()
    park(store.run("stopped", parent, store.path, other))
    store.approve("stopped")
    store._database.write(lambda db: db.execute("UPDATE runs SET status = 'failed' WHERE id = 'stopped'"))
    park(store.run("parent", parent, store.path, folder))
    store.approve(f"child in {folder}")
    assert serving(store, ended(store, "parent"))[0].result == {"approved": True}
    assert store.status(f"child in {other}").status == "ready"


@pytest.mark.parametrize("is_running", [False, True])
def test_a_child_is_stopped_and_reopened_with_its_parent(store, folder, is_running):
    async def stopping():
        await once(lambda: store.status("r").waiting or store.status(f"child in {folder}").waiting)
        store.stop("r")
        await ops.Sleep(600)

    if is_running:
        with pytest.raises(Stopped):
            Exec(race(store.run("r", parent, store.path, folder, wait=True), stopping()))
    else:
        park(store.run("r", parent, store.path, folder))
        store.stop("r")
    child = store.status(f"child in {folder}")
    assert (child.status, child.waiting) == ("stopped", ())
    store.reopen("r")
    park(store.run("r", parent, store.path, folder))
    store.approve("r")
    assert Exec(store.run("r", parent, store.path, folder)) == {"approved": True}
    assert effects(folder) == ["before"]


def test_so_are_those_that_died_with_it(store, folder):
    async def descend(depth):
        await (store.run(f"child {depth}", descend, depth - 1) if depth else step(die_once, folder))

    crash(store.run("r", descend, 2))
    store.stop("r")
    assert [run.status for run in store.runs()] == ["stopped"] * 3


def kill(folder):
    note(folder, "started")
    if not Path(folder, "mended").exists():
        os.kill(os.getpid(), signal.SIGKILL)


async def poisonous(folder):
    await step(kill, folder, idempotent=True)


async def advancing(folder):
    async def outer():
        for index in range(4):
            await step(
                die_once, os.makedirs(place := f"{folder}/{index}", exist_ok=True) or place, idempotent=True
            )

    await step(outer, idempotent=True)


def serve_until_it_lives(store, *run_ids):
    async def settled():
        await once(lambda: all(store.status(id).status in ("parked", "done") for id in run_ids))

    while wait(fork(lambda: serving(store, settled()))) == -signal.SIGKILL:
        pass


def test_a_step_that_kills_each_server_is_put_to_a_person(store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.driver.DEATHS_MAX", 3)
    store.start("r", poisonous, folder)
    serve_until_it_lives(store, "r")
    assert [wait.kind for wait in park(store.resume("r")).waiting] == ["unknown"]
    assert effects(folder) == ["started"] * 3
    Path(folder, "mended").touch()
    store.resolve("r", retry=True)
    serve_until_it_lives(store, "r")
    assert store.status("r").status == "done"


async def delegating(path, folder, depth):
    if not depth:
        return await advancing(folder)
    with Store(path) as store:
        await store.run(f"child {depth}", delegating, path, folder, depth - 1)


@pytest.mark.parametrize("depth", [0, 2])
def test_deaths_between_which_a_run_or_its_child_moves_are_not_held_against_it(
    store, folder, monkeypatch, depth
):
    monkeypatch.setattr("taktio.durable.sqlite.driver.DEATHS_MAX", 2)
    store.start("r", delegating, store.path, folder, depth)
    serve_until_it_lives(store, "r")
    assert store.status("r").status == "done"


async def dawdling():
    await step(asyncio.sleep, 0.1, idempotent=True)


def test_nor_does_such_a_step_drag_down_the_runs_beside_it(store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.driver.DEATHS_MAX", 5)
    store.start("r", poisonous, folder)
    store.start("bystander", dawdling)
    serve_until_it_lives(store, "bystander")
    assert store.status("bystander").status == "done"


async def slowly(folder, seconds):
    note(folder, "begun")
    await ops.Sleep(seconds)


async def deploying(folder, seconds):
    await step(slowly, folder, seconds)
    await step(note, folder, "next")


def test_a_cancelled_server_lets_effects_end_and_starts_no_more(store, folder, host):
    store.start("r", deploying, folder, 0.2)
    serving(store, once(lambda: effects(folder)), host)
    assert store.history("r")[0].outcome == "ok" and effects(folder) == ["begun"]
    serving(store, ended(store, "r"), host)
    assert effects(folder) == ["begun", "next"]


async def deploying_an_agent(folder):
    await step(deploying, folder, 0.2, idempotent=True)


def test_nor_does_it_start_effects_inside_a_step_that_can_start_again(store, folder):
    store.start("r", deploying_an_agent, folder)
    serving(store, once(lambda: effects(folder)), grace=600)
    assert effects(folder) == ["begun"] and store.status("r").status == "interrupted"
    serving(store, ended(store, "r"))
    assert effects(folder) == ["begun", "next"]


def test_the_grace_has_an_end(store, folder):
    store.start("r", deploying, folder, 600)
    serving(store, once(lambda: effects(folder)), grace=0)
    assert park(store.resume("r")).waiting[0].kind == "unknown"


async def failing():
    raise KeyError("boom")


async def exiting(folder):
    note(folder, "entered")
    raise SystemExit(3)


def test_a_bad_run_neither_ends_the_server_nor_spins_it(store, folder, caplog):
    park(store.run("closure", lambda: Approval("?")))
    store.approve("closure")
    store.start("failing", failing)
    store.start("exiting", exiting, folder)
    store.start("good", noting, folder, "good")

    async def client():
        await once(lambda: len(caplog.records) >= 3)
        return await ended(store, "failing", "good")

    with caplog.at_level(logging.WARNING, "taktio.durable"):
        assert [event.run.status for event in serving(store, client(), limit=1)] == ["failed", "done"]
    assert caplog.text.count("leaves run 'closure' alone") == 1 and "KeyError" in caplog.text
    assert store.status("exiting").status == "interrupted" and effects(folder).count("entered") < 10


def test_a_run_pruned_on_its_way_to_being_resumed_does_not_start_afresh(store, folder):
    Exec(store.run("r", noting, folder, "once"))
    program = store.resume("r")
    store.prune(older_than=0)
    with pytest.raises(NotFound, match="pruned"):
        Exec(program)
    assert effects(folder) == ["once"]


async def wide():
    await taktio.gather(*[step(abs, number) for number in range(210)])


def test_a_reader_goes_on_from_any_event(store):
    async def read(after):
        return [event async for event in store.events("r", after=after)]

    Exec(store.run("r", wide))
    *steps, last = Exec(read(None))
    assert [event.id for event in steps] == list(range(1, 211)) and last.run.status == "done"
    assert sorted(int(event.step.result) for event in steps) == list(range(210))
    for after in 0, "", 7, "7", 210:
        assert Exec(read(after)) == [*steps[int(after or 0) :], last]
    for after in -1, "1; --", "9" * 5000, 1.5:
        with pytest.raises(ValueError, match="id of an event"):
            store.events("r", after=after)
    with pytest.raises(NotFound):
        Exec(ended(store, "absent"))


def test_an_id_is_not_used_again_when_a_run_is_reopened(store):
    numbers = iter([0, 1])

    async def program():
        return await step(lambda: 1 // next(numbers))

    async def read(after):
        return [event async for event in store.events("r", after=after)]

    with pytest.raises(ZeroDivisionError):
        Exec(store.run("r", program))
    seen = Exec(read(None))[-1].id
    store.reopen("r")
    Exec(store.run("r", program))
    assert [(event.kind, event.id) for event in Exec(read(seen))] == [("step", 2), ("status", 2)]
