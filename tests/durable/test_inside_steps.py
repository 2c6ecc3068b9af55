"""Requests inside a step that look alike, fail side by side, or come from what the step leaves behind."""

import asyncio
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Annotated
from uuid import uuid4

import httpx2
import pytest

import taktio
from taktio import Exec, gather, http, ops, race
from taktio.durable import Approval, Diverged, Retry, Stopped, as_step, idempotency_key, patched, step
from taktio.durable.model_wire import is_ending
from tests.durable.cases import die_once, effects, note
from tests.durable.nested_cases import act, act_plainly, chat, deploy, deployed, is_rerun, refunding
from tests.durable.stand_in import KEY, model_server
from tests.durable.support import crash, once, park, until


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path)


@pytest.fixture
def run(store, monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 0.3)

    async def program(function):
        return await step(function, idempotent=True)

    return lambda function: store.run("r", program, function)


@dataclass
class RunContext:
    __module__ = "pydantic_ai"
    deps: str
    tool_call_id: str


class Account:
    def __init__(self, name):
        self.name = name

    @as_step
    async def close(self):
        return self.name


@as_step
async def close(context):
    return context.deps


class PrivateAccount:
    def __init__(self, name):
        self._name = name

    @as_step
    async def close(self):
        return self._name


@as_step
async def close_injected(name: Annotated[str, "InjectedState"]):
    return name


@as_step
async def kind_of(query):
    return type(query).__name__


NAME = ContextVar("name")


@as_step
async def name_in_context():
    return NAME.get()


async def after_a_step_of_its_own(name):
    await asyncio.sleep(0.1 * (name == "b"))
    NAME.set(await step(str, name))
    return await name_in_context()


QUERIES = {name: make_dataclass(name, ["customer"]) for name in "ab"}

CALLERS = {
    "what it follows": after_a_step_of_its_own,
    "a call id that repeats": lambda name: close(RunContext(name, "call_0")),
    "injected state": close_injected,
    "private fields": lambda name: PrivateAccount(name).close(),
    "an argument's class": lambda name: kind_of(QUERIES[name]("ann")),
    "call id": lambda name: close(RunContext(name, f"call_{name}")),
    "dependencies": lambda name: close(RunContext(name, f"pyd_ai_{uuid4().hex}")),
    "object": lambda name: Account(name).close(),
    "closure": lambda name: step(lambda: name),
}


@pytest.mark.parametrize("before", ["ba", "b"])
@pytest.mark.parametrize("caller", CALLERS)
def test_equal_calls_keep_their_own_results_in_another_order(run, store, caller, before):
    order = before

    async def call(name):
        return await CALLERS[caller](name)

    async def work():
        results = await asyncio.gather(*map(call, order))
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    order = "ab"
    assert Exec(run(work)) == ["a", "b"]


@pytest.mark.parametrize("before", ["ba", "b"])
def test_equal_model_calls_keep_their_replies_by_what_each_branch_did_before(run, store, folder, before):
    order, replies = before, {}

    async def ask(client, name):
        await act(folder, name)
        reply = await chat(client, model.url, "", "apples")
        assert replies.setdefault(name, reply) == reply

    async def work():
        async with http.Httpx2Client() as client:
            tasks = []
            for name in order:
                tasks.append(asyncio.create_task(ask(client, name)))
                await asyncio.sleep(0.03)
            await asyncio.gather(*tasks)
        return bool(await Approval("Go on?"))

    with model_server() as model:
        park(run(work))
        store.approve("r")
        order = "ab"
        assert Exec(run(work))
    assert len(set(replies.values())) == len(model.calls) == 2


def test_agents_that_have_each_others_call_ids_have_diverged(run, store, monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.STRAY_SECONDS", 0.05)
    ids = "12"

    async def work():
        results = await asyncio.gather(*map(close, map(RunContext, "ab", ids)))
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    ids = "21"
    with pytest.raises(Diverged, match="another agent's call of close"):
        Exec(run(work))


def test_a_call_id_tells_calls_apart_where_their_context_differs_on_each_start(run, store):
    ids = "12"

    @as_step
    async def echo(context):
        return context.tool_call_id

    async def work():
        results = [await echo(RunContext(uuid4().hex, id)) for id in ids]
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    ids = "21"
    assert Exec(run(work)) == ["2", "1"]


@pytest.mark.parametrize("failure", ["a timeout", "a neighbour"])
def test_a_retry_performs_at_once_what_the_failure_had_cancelled(store, folder, failure, monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal._TIMEOUT_MARGIN_SECONDS", 600)

    @as_step(idempotent=True)
    async def look():
        await asyncio.sleep(0 if effects(folder) else 600)

    @as_step(idempotent=True)
    async def neighbour():
        if not effects(folder):
            raise ConnectionError

    async def work():
        try:
            await (asyncio.wait_for(look(), 0.1) if failure == "a timeout" else gather(look(), neighbour()))
        except Exception:
            await act(folder, "alerted")
            raise

    async def program():
        await Retry(attempts=2, base=0).run(step(work))

    Exec(store.run("r", program))
    assert effects(folder) == ["alerted"]


def test_a_stream_that_is_read_only_to_its_finish_reason_is_recorded(run, store):
    read = []

    async def work():
        body = {"model": "m", "messages": [{"role": "user", "content": "apples"}], "stream": True}
        url = f"{model.url}/chat/completions"
        async with http.Httpx2Client() as client, client.stream("POST", url, json=body) as reply:
            async for line in reply.aiter_lines():
                if "finish_reason" in line:
                    read.append(line)
                    break
        return bool(await Approval("Go on?"))

    with model_server() as model:
        model.gap = 0.02
        park(run(work))
        store.approve("r")
        assert Exec(run(work))
    assert read[0] == read[1] and model.calls == ["apples/0"]


def test_a_slow_branch_keeps_its_reply_from_one_with_another_system_prompt(run, store):
    delays = {"French": 0}

    async def translate(client, language):
        await asyncio.sleep(delays[language])
        return await chat(client, model.url, f"Put it in {language}", "apples")

    async def work():
        async with http.Httpx2Client() as client:
            replies = await asyncio.gather(*[translate(client, language) for language in delays])
        return await Approval("Go on?") and replies

    with model_server() as model:
        park(run(work))
        store.approve("r")
        delays = {"French": 0.15, "German": 0}
        assert len(set(Exec(run(work)))) == len(model.calls) == 2


def test_a_caller_that_differs_on_each_start_is_matched_by_count(run, store):
    names = iter("abcd")

    async def work():
        results = [await Account(next(names)).close() for _ in range(2)]
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    assert Exec(run(work)) == ["a", "b"]


def test_a_caller_whose_record_another_took_has_diverged(run, store):
    order = "b"

    async def work():
        results = [await Account(name).close() for name in order]
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    order = "ab"
    with pytest.raises(Diverged):
        Exec(run(work))


def test_an_object_that_its_steps_change_keeps_its_order(run, store):
    class Door:
        def __init__(self):
            self.state, self.pushes = "shut", []

        @as_step
        async def push(self):
            self.state = "open" if self.state == "shut" else "shut"
            self.pushes.append(None)
            return len(self.pushes)

    async def work():
        door = Door()
        results = [await door.push() for _ in range(3)]
        return await Approval("Go on?") and results

    park(run(work))
    store.approve("r")
    assert Exec(run(work)) == [1, 2, 3]


def test_of_two_equal_calls_the_one_cut_short_keeps_its_key(run, folder):
    @as_step(idempotent=True)
    async def pay():
        note(folder, idempotency_key())
        if len(effects(folder)) == 1:
            await asyncio.Event().wait()

    async def work():
        for paid in asyncio.as_completed([pay(), pay()]):
            await paid
            die_once(folder)

    crash(run(work))
    Exec(run(work))
    first, second, again = effects(folder)
    assert again == first != second


def test_each_caller_keeps_its_key_though_none_had_finished(run, folder):
    @as_step(idempotent=True)
    async def pay(context):
        note(folder, f"{context.deps} {idempotency_key()}")
        die_once(folder)

    async def work():
        names = "ba" if is_rerun(folder) else "ab"
        await asyncio.gather(*[pay(RunContext(name, f"call_{name}")) for name in names])

    crash(run(work))
    Exec(run(work))
    assert len(effects(folder)) == 3 and len(set(effects(folder))) == 2


@pytest.mark.parametrize("failure", [429, 401, "break", "drop"])
def test_a_retry_repeats_the_model_call_that_failed_and_not_its_neighbours(store, folder, failure):
    failures = [failure]

    async def work():
        async with http.Httpx2Client() as client:

            async def failing():
                body = {"model": "m", "messages": [{"role": "user", "content": "apples"}], "stream": True}
                (await client.post(f"{model.url}/chat/completions", json=body)).raise_for_status()

            (error,) = await asyncio.gather(failing(), return_exceptions=True)
            await act(folder, "acted")
            await chat(client, model.url, "", "pears")
        if error:
            raise ConnectionError from error

    async def program():
        await Retry(attempts=2, base=0).run(step(work))

    with model_server() as model:
        model.before = lambda name: failures and failures.pop()
        Exec(store.run("r", program))
    assert model.calls == ["pears/0", "apples/0"]
    assert effects(folder) == ["acted"]


@pytest.mark.parametrize("attempts", [2, 3])
def test_the_tries_of_a_retry_inside_a_step_share_their_key_and_their_effects(run, store, folder, attempts):
    keys = []

    @as_step
    async def pay():
        keys.append(idempotency_key())
        if len(keys) < 3:
            raise ConnectionError
        return "paid"

    async def order():
        await act(folder, "reserved")
        return await pay()

    async def work():
        try:
            outcome = await Retry(attempts=attempts, base=0).run(step(order))
        except ConnectionError:
            outcome = "failed"
        return await Approval("Go on?") and outcome

    park(run(work))
    store.approve("r")
    assert Exec(run(work)) == {2: "failed", 3: "paid"}[attempts]
    assert keys == keys[:1] * attempts
    assert effects(folder) == ["reserved"]


def test_reopening_a_run_keeps_the_effects_inside_another_branchs_step(store, folder):
    def check():
        if not deployed(folder):
            raise LookupError

    async def program():
        checked = taktio.Event()

        async def checking():
            try:
                await step(check)
            finally:
                checked.set()
                await step(until, lambda: effects(folder), idempotent=True)

        async def acting():
            await checked.wait()
            await step(refunding, folder, idempotent=True)

        await gather(checking(), acting())

    for _ in range(2):
        with pytest.raises(LookupError):
            Exec(store.run("r", program))
        store.reopen("r")
    deploy(folder)
    Exec(store.run("r", program))
    assert effects(folder) == ["refund"]


@pytest.mark.parametrize(
    ("status", "stream"), [(400, False), (401, False), ("error", False), ("error", True)]
)
def test_a_key_that_a_refusal_quotes_does_not_reach_the_store_in_an_error(run, store, status, stream):
    async def work():
        async with http.Httpx2Client() as client:
            raise RuntimeError(await chat(client, model.url, "", "apples", stream=stream))

    with model_server() as model, pytest.raises(RuntimeError, match="no, "):
        model.before, model.gap = lambda name: status, 0.02
        Exec(run(work))
    files = [file for file in Path(store.path).parent.iterdir() if file.is_file()]
    assert files and not any(KEY.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("where", ["task", "step", "thread"])
def test_a_denial_that_a_tool_ignores_stops_the_next_effect_anywhere(run, store, folder, where):
    async def tool():
        await Approval("Go on?")

    def plain_tool():
        Exec(Approval("Go on?"))

    async def work():
        tools = {"task": tool, "step": as_step(tool), "thread": lambda: asyncio.to_thread(plain_tool)}
        await asyncio.create_task(tools[where]())
        await act(folder, "acted")

    park(run(work))
    store.deny("r")
    with pytest.raises(Stopped, match="never looked"):
        Exec(run(work))
    assert effects(folder) == []


def test_a_thread_that_outlives_its_step_makes_plain_calls_with_keys_of_their_own(run):
    ended, keys = Event(), []

    @as_step
    async def send():
        keys.append(idempotency_key())

    def later():
        ended.wait()
        for _ in range(2):
            asyncio.run(send())

    thread = Thread(target=later)
    Exec(run(lambda: thread.start()))
    ended.set()
    thread.join()
    assert len(set(keys)) == 2


def test_a_forked_worker_does_not_write_over_its_steps_records(run, folder):
    def work():
        act_plainly(folder, "before")
        worker = multiprocessing.get_context("fork").Process(target=act_plainly, args=(folder, "worker"))
        if not is_rerun(folder):
            worker.start()
            worker.join()
        act_plainly(folder, "after")
        die_once(folder)

    crash(run(work))
    Exec(run(work))
    assert effects(folder) == ["before", "worker", "after"]


def test_a_pool_serves_others_as_before_once_its_step_has_parked(run, folder):
    def work():
        pool.submit(act_plainly, folder, "inside").result()
        return Exec(Approval("Go on?"))

    with ThreadPoolExecutor(1) as pool:
        park(run(work))
        assert pool.submit(act_plainly, folder, "outside").result() == "outside"


@pytest.mark.slow
def test_a_step_reaches_its_threads_in_a_program_with_no_as_step(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
from taktio import Exec, durable

def work():
    return ThreadPoolExecutor().submit(durable.idempotency_key).result() == durable.idempotency_key()

async def program():
    return await durable.step(work)

assert Exec(durable.Store("runs.db").run("r", program))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_request_that_another_worker_picks_up_does_not_wait_for_its_record(run, store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 600)
    shares = ["ab", "cd"]

    async def worker(orders):
        return [await act(folder, order) for order in orders]

    async def work():
        await asyncio.gather(*map(worker, shares))
        return bool(await Approval("Go on?"))

    park(run(work))
    store.approve("r")
    shares = ["ad", "cb"]
    assert Exec(run(work))
    assert sorted(effects(folder)) == list("abcd")


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_timeout_during_a_guess_has_diverged(run, store, folder, monkeypatch, idempotent):
    monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 600)
    seconds = 600

    async def work():
        try:
            await asyncio.wait_for(Account(uuid4().hex).close(), seconds)
        except TimeoutError:
            await step(note, folder, "refunded", idempotent=idempotent)
        return bool(await Approval("Go on?"))

    park(run(work))
    store.approve("r")
    seconds = 0.05
    with pytest.raises(Diverged, match="gave up"):
        Exec(run(work))
    assert effects(folder) == []


@pytest.mark.parametrize("where", ["thread", "task"])
@pytest.mark.slow
def test_a_timeout_that_cancels_nothing_strikes_again(run, store, folder, where):
    began = Event()

    @as_step(idempotent=True)
    def look():
        began.set()
        until(lambda: effects(folder))
        time.sleep(0.3)

    async def work():
        looking = asyncio.ensure_future(asyncio.to_thread(look) if where == "thread" else step(look))
        await asyncio.to_thread(began.wait)
        done, _ = await asyncio.wait([looking], timeout=0.1)
        await (step(note, folder, "shipped") if done else act(folder, "refunded"))
        return bool(await Approval("Go on?"))

    park(run(work))
    store.approve("r")
    assert Exec(run(work))
    assert effects(folder) == ["refunded"]


def test_equal_requests_time_out_and_succeed_in_their_first_order(run, store):
    waits = [600, 0]

    @as_step(idempotent=True)
    async def probe():
        await asyncio.sleep(waits.pop(0))
        return "up"

    async def work():
        found = [await race(probe(), ops.Sleep(0.2)), await probe()]
        return await Approval("Go on?") and found

    park(run(work))
    store.approve("r")
    assert Exec(run(work)) == [None, "up"]


def test_a_denial_may_make_a_granted_approval_needless(run, store):
    async def sign(who):
        await asyncio.sleep(600 if is_answered and who == "finance" else 0)
        if not await Approval("Sign?", id=who):
            raise PermissionError(who)

    async def work():
        try:
            await gather(sign("finance"), sign("legal"))
        except PermissionError as veto:
            return str(veto)

    is_answered = False
    park(run(work))
    store.approve("r", "finance")
    store.deny("r", "legal")
    is_answered = True
    assert Exec(run(work)) == "legal"


@pytest.mark.parametrize("fate", ["drop", 401, 500])
def test_one_retry_asks_again_every_model_call_of_an_outage(store, folder, fate):
    async def ask(client, fruit):
        body = {"model": "m", "messages": [{"role": "user", "content": fruit}]}
        (await client.post(f"{model.url}/chat/completions", json=body)).raise_for_status()

    async def work():
        async with http.Httpx2Client() as client:
            errors = await asyncio.gather(*[ask(client, each) for each in "abc"], return_exceptions=True)
        if any(errors):
            await act(folder, "alerted")
            raise errors[0]

    async def program():
        await Retry(attempts=2, base=0, on=httpx2.HTTPError).run(step(work))

    with model_server() as model:
        model.before = lambda name: None if effects(folder) else fate
        Exec(store.run("r", program))
    assert sorted(model.calls) == ["a/0", "b/0", "c/0"]


def test_a_retry_reaches_a_failure_two_steps_deep(store, folder):
    failures = [ConnectionError()]

    async def send():
        if failures:
            raise failures.pop()

    async def tool():
        await act(folder, "reserved")
        await step(send)

    async def work():
        await step(tool)

    async def program():
        await Retry(attempts=2, base=0).run(step(work))

    Exec(store.run("r", program))
    assert effects(folder) == ["reserved"]


def test_reopening_a_run_reopens_the_child_that_failed_inside_a_tool(run, store, folder):
    def pay():
        return note(folder, "paid") if deployed(folder) else 1 / 0

    async def child():
        return await step(pay)

    @as_step
    async def tool():
        return await store.run("child", child)

    async def work():
        return await tool()

    with pytest.raises(ZeroDivisionError):
        Exec(run(work))
    deploy(folder)
    store.reopen("r")
    assert Exec(run(work)) == "paid"


def test_a_patch_after_an_approval_is_taken_whatever_a_neighbour_had_done(run, store, folder):
    async def asking():
        return await Approval("Go on?") and patched("check")

    async def mailing():
        await asyncio.sleep(0.03)
        await act(folder, "mailed")

    async def work():
        return (await gather(asking(), mailing()))[0]

    park(run(work))
    store.approve("r")
    assert Exec(run(work)) is True


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (b'{"choices": [{"finish_reason": "stop"}]}', True),
        (b'{"error": {"message": "no"}}', True),
        (b'{"type": "error"}', True),
        (b'{"choices": [{"finish_reason": null, "delta": {"content": "error"}}]}', False),
        (b'{"type": "response.created", "response": {"tools": [{"error": {"type": "string"}}]}}', False),
    ],
)
def test_only_the_end_of_a_stream_is_held_back(event, expected):
    assert is_ending(bytearray(b"data: %b\n\n" % event), 0) is expected


def test_a_retry_does_not_ask_again_a_model_call_whose_fallback_has_had_an_effect(store, folder):
    fates, failures = [503], [ConnectionError()]

    async def work():
        async with http.Httpx2Client() as client:
            reply = await chat(client, model.url, "", "apples")
        await (step(note, folder, "sent") if "done" in reply else act(folder, "escalated"))
        if failures:
            raise failures.pop()

    async def program():
        await Retry(attempts=2, base=0).run(step(work))

    with model_server() as model:
        model.before = lambda name: fates and fates.pop()
        Exec(store.run("r", program))
    assert effects(folder) == ["escalated"]


def test_reopening_a_run_leaves_a_child_whose_failure_was_handled(run, store, folder):
    def charge():
        return note(folder, "card") if deployed(folder) else 1 / 0

    async def child():
        return await step(charge)

    async def work():
        with suppress(ZeroDivisionError):
            await store.run("child", child)
        return {True: "ended"}[deployed(folder)]

    with pytest.raises(KeyError):
        Exec(run(work))
    deploy(folder)
    store.reopen("r")
    assert Exec(run(work)) == "ended"
    assert effects(folder) == []


def test_a_neighbours_failure_during_a_guess_is_no_divergence(store, folder, monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 0.3)
    failures = [ConnectionError(), ConnectionError()]

    async def fetch():
        await once(lambda: effects(folder))
        await asyncio.sleep(0.05)
        if failures:
            raise failures.pop()

    @as_step
    async def plan(context):
        return note(folder, "planned")

    async def work():
        return (await gather(plan(RunContext(uuid4().hex, "1")), fetch()))[0]

    async def program():
        return await Retry(attempts=3, base=0).run(step(work))

    assert [Exec(store.run("r", program))] == effects(folder) == ["planned"]
