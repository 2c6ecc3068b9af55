"""Runs that outgrow one history."""

import json

import pytest

from taktio import Exec
from taktio.durable import Budget, Stopped
from tests.durable.cases import effects
from tests.durable.support import park
from tests.temporal import programs
from tests.temporal.cluster import until


@pytest.fixture(autouse=True)
def short_histories(monkeypatch):
    monkeypatch.setattr("taktio.temporal.messages.CONTINUE_EVENTS", 60)


def continuations(server, run_id):
    query = f"WorkflowId = '{run_id}' AND ExecutionStatus = 'ContinuedAsNew'"
    return len(json.loads(server.cli("workflow", "list", "--query", query, "--output", "json").stdout))


def test_a_run_goes_on_with_all_that_it_had_open(server, own_store, hire, run_id, folder):
    first = hire("first")
    created = own_store.start(run_id, programs.marathon, folder, 30).created
    assert park(own_store.resume(run_id)).waiting[0].text == "Finish?"
    first.kill()
    hire("second")
    own_store.approve(run_id, note="go")
    (now, drawn, is_patched), sizes, waited, note = Exec(own_store.resume(run_id))
    assert (is_patched, sizes, waited, note) == (True, [1_500_000] * 2, "waited", "go")
    assert len(effects(folder)) == len(set(effects(folder))) == 32
    assert [step.result for step in own_store.history(run_id) if step.kind in ("now", "random")] == [
        repr(now),
        repr(drawn),
    ]
    run = own_store.status(run_id)
    assert run.steps == 64 and run.created == pytest.approx(created, abs=0.01)
    until(lambda: continuations(server, run_id) >= 3)
    until(lambda: [each.status for each in own_store.runs() if each.id == run_id] == ["done"])

    async def events():
        return [event async for event in own_store.events(run_id, after=60)]

    *steps, last = Exec(events())
    assert [event.id for event in steps] == list(range(61, last.id + 1)) and last.result[2] == "waited"


def test_so_does_one_long_step_with_steps_inside(server, store, run_id, folder):
    park(store.run(run_id, programs.many_inside, folder, 60))
    store.approve(run_id, note="go")
    assert Exec(store.resume(run_id)) == "go"
    assert effects(folder) == [str(number) for number in range(60)]
    until(lambda: continuations(server, run_id) >= 1)


def test_a_step_that_never_stops_signalling_does_not_hold_its_run_back(server, store, run_id, folder):
    Exec(store.run(run_id, programs.chatty, folder, 400, budget=Budget(cost=None)))
    assert len(effects(folder)) == 400 and store.status(run_id).tokens == 40_000
    until(lambda: continuations(server, run_id) >= 2, 10)


def test_a_run_that_keeps_continuing_can_be_stopped(server, store, run_id, folder):
    store.start(run_id, programs.marathon, folder, 10_000)
    until(lambda: continuations(server, run_id) >= 1)
    store.stop(run_id)
    with pytest.raises(Stopped):
        Exec(store.resume(run_id))
