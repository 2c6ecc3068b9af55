"""Vendors' SDKs and frameworks on a worker: their calls, values, errors and prices, across a deploy."""

import base64
import re
from datetime import timedelta

import openai
import pytest

from taktio import Exec
from taktio.durable import Budget, BudgetExceeded
from taktio.temporal import TemporalStore
from tests.durable import slow_model_calls as calls
from tests.durable.cases import effects
from tests.durable.nested_cases import deploy
from tests.durable.stand_in import KEY, TOKENS, model_server
from tests.durable.support import park
from tests.durable.test_values import SITE, Page, Site
from tests.temporal import with_sdks
from tests.temporal.cluster import Worker


@pytest.fixture(autouse=True)
def time_to_import(monkeypatch, short_workflow_tasks):
    monkeypatch.setattr("taktio.temporal.remote.TASK_AT_MOST", timedelta(seconds=60))


@pytest.fixture(scope="module")
def worker(server):
    worker = Worker(server, "sdks", "only", patience=30).ready()
    yield worker
    worker.kill()


@pytest.fixture
def store(server, worker):
    return TemporalStore(server.address, task_queue="sdks")


@pytest.fixture
def model():
    with model_server() as server:
        yield server


def payloads(server, run_id):
    history = server.cli("workflow", "show", "--workflow-id", run_id, "--output", "json").stdout
    return b"".join(map(base64.b64decode, re.findall(r'"data":\s*"([^"]*)"', history)))


def replayed(store, run_id, folder, call, url):
    """What the call gave, live and then on a replay."""
    park(store.run(run_id, with_sdks.calling, folder, call.__name__, url))
    store.approve(run_id)
    assert Exec(store.resume(run_id))
    return effects(folder)


@pytest.mark.parametrize("call", calls.WHOLE + calls.STREAMED)
def test_a_call_is_made_once_and_charged_once_and_its_request_is_not_kept(
    server, store, run_id, folder, model, call
):
    live, again = replayed(store, run_id, folder, call, model.url)
    assert live == again and model.calls == ["apples/0"]
    run = store.status(run_id)
    assert run.tokens == TOKENS and (call is calls.embeddings or 0 < run.cost < 0.01)
    kept = payloads(server, run_id)
    assert b"content-type" in kept and KEY.encode() not in kept and b"marmalade" not in kept


def test_no_other_request_is_recorded(server, store, run_id, folder, model):
    replayed(store, run_id, folder, calls.other_request, model.url)
    assert model.calls == ["other"] * 2 and b"not a model" not in payloads(server, run_id)


@pytest.mark.parametrize("call", [calls.chat_stream, calls.blocking_chat_stream_on_a_thread])
def test_a_stream_that_broke_is_charged_for_and_asked_for_again(store, run_id, folder, model, call):
    fates = iter(["break"])
    model.before = lambda name: next(fates, None)
    live, again = replayed(store, run_id, folder, call, model.url)
    assert live == again and model.calls == ["apples/0"]
    assert TOKENS < store.status(run_id).tokens < 2 * TOKENS


def test_an_unknown_cost_is_shown_as_unknown(store, run_id, model):
    Exec(store.run(run_id, with_sdks.asking, model.url, "home-made", 2))
    assert (store.status(run_id).cost, store.status(run_id).tokens) == (None, 2 * TOKENS)
    assert [step.cost for step in store.history(run_id)] == [None]


def test_and_stops_a_run_with_a_cost_cap_at_once(store, run_id, model):
    with pytest.raises(BudgetExceeded, match="price is unknown"):
        Exec(store.run(run_id, with_sdks.asking, model.url, "home-made", 2, budget=Budget(cost=5)))
    assert len(model.calls) == 1


def test_an_sdks_error_reaches_the_client_with_its_response(server, store, run_id, model):
    model.before = lambda name: 400
    with pytest.raises(openai.BadRequestError) as caught:
        Exec(store.run(run_id, with_sdks.asking, model.url, "gpt-4o", 1))
    assert caught.value.response.status_code == 400 and KEY.encode() not in payloads(server, run_id)


def test_retry_knows_an_sdks_error_and_waits_as_it_asks(store, run_id, folder):
    Exec(store.run(run_id, with_sdks.retrying, folder))
    first, second = map(float, effects(folder))
    assert second - first >= 2


def test_values_and_errors_outlast_a_deploy_that_adds_a_field(store, worker, run_id, folder):
    park(store.run(run_id, with_sdks.ordering, folder))
    deploy(folder)
    worker.kill()
    worker.revive()
    store.approve(run_id)
    page, parsed, order, problems = Exec(store.resume(run_id))
    assert page == Page[Site](items=SITE) and parsed == SITE
    assert (order, problems) == ({"item": "lamp", "tags": []}, ["greater_than", "value_error"])
    assert effects(folder) == ["item='lamp'"]


@pytest.mark.parametrize("framework", ["with_pydantic_ai", "with_openai_agents", "with_langgraph"])
def test_a_reworded_agent_goes_on_from_a_denial(store, run_id, folder, model, framework):
    assert park(store.run(run_id, with_sdks.ticket, folder, framework, model.url)).waiting[0].text == "Wipe?"
    deploy(folder)
    store.deny(run_id)
    answer = Exec(store.resume(run_id))
    assert "not today" in answer and "paid,paid,refused" in answer
    assert sorted(effects(folder)) == ["A", "B", "fail"]
    assert model.calls == ["a/0", "a/1", "a/2", "a/3"]
