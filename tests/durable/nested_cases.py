"""What must hold inside a step, and across a deploy, wherever a run is kept. `cases.py` explains `runs`.

A program reads the file `deployed` where its code would have been changed.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from taktio import Event, Exec, gather, http, ops, race, timeout
from taktio.agents import Agent, Ask, Mock, ToolCall, tool
from taktio.durable import (
    Approval,
    Budget,
    BudgetExceeded,
    Diverged,
    OutcomeUnknown,
    Parked,
    Retry,
    Stopped,
    Store,
    Unrecordable,
    as_step,
    charge,
    idempotency_key,
    patched,
    step,
)
from tests.durable.cases import die_once, effects, note
from tests.durable.stand_in import KEY, model_server
from tests.durable.support import until


def deployed(folder):
    return Path(folder, "deployed").exists()


def deploy(folder):
    Path(folder, "deployed").touch()


def is_rerun(folder):
    return Path(folder, "died").exists()


@as_step
async def act(folder, name):
    return note(folder, name)


@as_step
def act_plainly(folder, name):
    return note(folder, name)


@as_step
async def act_and_die(folder):
    note(folder, idempotency_key())
    die_once(folder)
    return "acted"


async def outer(name, *args):
    return await step(globals()[name], *args, idempotent=True)


async def unsafe_outer(name, *args):
    return await step(globals()[name], *args)


def in_a_new_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


async def from_everywhere(folder):
    with ThreadPoolExecutor(1) as pool:
        calls = [
            act(folder, "task"),
            act(folder, "twice"),
            act(folder, name="twice"),
            asyncio.to_thread(act_plainly, folder, "thread"),
            asyncio.to_thread(lambda: asyncio.run(act(folder, "other loop"))),
            asyncio.to_thread(lambda: Exec(step(note, folder, "exec"))),
            asyncio.to_thread(in_a_new_thread, act_plainly, folder, "new thread"),
            asyncio.wrap_future(pool.submit(act_plainly, folder, "pool")),
        ]
        results = await asyncio.gather(*(calls[::-1] if is_rerun(folder) else calls))
    act_plainly(folder, "on the loop")
    die_once(folder)
    return sorted(filter(None, results))


def plain_outer(folder):
    act_plainly(folder, "first")
    answer = Exec(Approval("Go on?"))
    return act_plainly(folder, answer.note)


async def swallowing(folder):
    await act(folder, "before")
    try:
        return await act_and_die(folder)
    except Exception as error:
        return note(folder, f"swallowed {error}")


async def reconciling(folder):
    try:
        return await act_and_die(folder)
    except OutcomeUnknown as unknown:
        return "found" if unknown.key in effects(folder) else "lost"


async def straying(folder):
    await act(folder, "order 2" if deployed(folder) else "order 1")
    await Approval("Go on?")
    return "ended"


async def overtaken(folder):
    async def late():
        await ops.Sleep(0.2 if is_rerun(folder) else 0)
        await act(folder, "a")
        die_once(folder)

    async def early():
        await ops.Sleep(0 if is_rerun(folder) else 60)
        await act(folder, "b")

    await gather(late(), early())


async def asking(folder):
    async def ask(name):
        try:
            answer = await Approval(f"{name}?", id=name)
        except Exception:
            return "swallowed"
        return await act(folder, f"{name} {answer.value}") if answer else answer.note

    async def slow():
        await ops.Sleep(0.3)
        return note(folder, "slow")

    await act(folder, "before")
    return await gather(ask("left"), ask("right"), step(slow))


async def ignoring(folder, goes_on):
    await Approval("Go on?")
    if goes_on:
        await act(folder, "acted")


async def expiring(folder):
    return (await Approval("Quick?", timeout=0.01)).expired


async def spoiling(folder):
    await ops.Run(["touch", f"{folder}/touched"])
    await Approval("Go on?")


async def losing_a_race(folder):
    await race(Approval("Never mind?"), ops.Sleep(0.01))
    return (await Approval("Go on?")).approved


async def timing_out(folder):
    async def hang():
        note(folder, "hung")
        await ops.Sleep(60)

    try:
        async with timeout(0.5):
            await step(hang)
    except TimeoutError:
        return (await Approval("Go on?")).approved


async def in_time_or_not(folder):
    async def look():
        await ops.Sleep(0 if deployed(folder) else 60)

    try:
        async with timeout(0.3):
            await step(look, idempotent=True)
        await step(note, folder, "shipped")
    except TimeoutError:
        await act(folder, "refunded")
    return (await Approval("Go on?")).approved


@as_step(idempotent=True)
async def pay(folder, memo):
    note(folder, idempotency_key())
    if memo == "fatal":
        die_once(folder)


async def paying(folder, memo):
    await pay(folder, "reworded" if is_rerun(folder) else memo)
    die_once(folder)


async def paying_as_a_model_says(folder):
    memo = await Ask(Mock(lambda ask: note(folder, f"memo {len(effects(folder))}")), "Word a memo")
    await pay(folder, memo.text)
    if "tried" not in effects(folder):
        raise ConnectionError(note(folder, "tried"))


async def paying_again(folder):
    return await Retry(base=0).run(step(paying_as_a_model_says, folder, idempotent=True))


async def remembering(folder):
    if "asked" in effects(folder):
        return "nothing to do"
    note(folder, "asked")
    return (await Approval("Go on?")).approved


async def child(folder):
    return await step(note, folder, f"child {(await Approval('Child?')).note}")


async def parent(folder):
    await act(folder, "before")
    try:
        with Store(Path(folder, "children.db")) as store:
            return await store.run("child", child, folder)
    except Exception:
        return "swallowed"


async def failing_once(folder):
    await act(folder, "refund")
    if effects(folder).count("tried") < 1:
        note(folder, "tried")
        raise ConnectionError
    return "through"


async def retried(folder):
    return await Retry(base=0).run(step(failing_once, folder))


async def delegating(folder):
    def model(ask):
        note(folder, f"ask {ask.name}")
        if len(ask.messages) > 1:
            return ask.messages[-1].content
        return (
            ToolCall("1", "helper", '{"task": "Go"}') if ask.name == "lead" else ToolCall("2", "wipe", "{}")
        )

    @tool(approval=True)
    def wipe() -> str:
        return note(folder, "wiped")

    helper = Agent(Mock(model), tools=[wipe], name="helper")
    return (await Agent(Mock(model), tools=[helper], name="lead").run("Clean up")).text


async def blocking_on_an_agent(folder, where):
    @tool
    def refund() -> str:
        return note(folder, "refund")

    def model(ask):
        return note(folder, "ask") if len(ask.messages) > 1 else ToolCall("1", "refund", "{}")

    def work():
        return Exec(Agent(Mock(model), tools=[refund]).run("Go")).text

    if where == "pool":
        with ThreadPoolExecutor(1) as pool:
            await asyncio.wrap_future(pool.submit(work))
    else:
        await (ops.Call(work) if where == "call" else asyncio.to_thread(work))
    return (await Approval("Go on?")).approved


def plain_parent(folder):
    try:
        with Store(Path(folder, "children.db")) as store:
            act_plainly(folder, "before")
            return Exec(store.run("child", child, folder))
    except Exception:
        return "swallowed"


async def chat(client, url, system, question, *, stream=False):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"model": "gpt-4o", "messages": messages, "stream": stream}
    headers = {"authorization": f"Bearer {KEY}"}
    return (await client.post(f"{url}/chat/completions", json=body, headers=headers)).text


async def chatting(folder, url):
    system = "Be brief. It is 2 May 2031." if deployed(folder) else "Be breif, on 2031-05-01."
    questions = ["Tell me of apples", "Tell me about pears" if deployed(folder) else "Tell me of pears"]
    async with http.Httpx2Client() as client:
        asks = [chat(client, url, system, each, stream="pears" in each) for each in questions]
        replies = await asyncio.gather(*(asks[::-1] if deployed(folder) else asks))
    await act(folder, repr(sorted(replies)))
    await Approval("Go on?")
    return repr(sorted(replies))


async def falling_back(folder, url):
    async with http.Httpx2Client() as client:
        try:
            async with timeout(1):
                way = "first" if "done(apples)" in await chat(client, url, "", "apples") else "refused"
        except (httpx2.TransportError, TimeoutError) as error:
            way = repr(error)
    await act(folder, way)
    return await Approval("Go on?") and way


class Opaque:
    pass


@as_step
async def act_opaquely(folder):
    note(folder, "acted")
    return Opaque()


async def losing_a_result(folder):
    try:
        await act_opaquely(folder)
    except Exception:
        note(folder, "told the model")


async def chatting_for_ever(url):
    async with http.Httpx2Client() as client:
        while True:
            await chat(client, url, "", "Tell me more")


async def charging(folder):
    while True:
        await act(folder, "turn")
        charge(tokens=10, cost=0.4)


async def reworded(folder):
    model = Mock(lambda ask: note(folder, "asked"))
    prompt = "Write to the customer, today" if deployed(folder) else "Draft a reply"
    draft = await Agent(model, system=prompt.upper()).run(prompt)
    return draft.text if await Approval("Send?") else None


async def swapped(folder):
    model = Mock(lambda ask: ask.messages[0].content)
    replies = [(await Ask(model, each)).text for each in ("ba" if deployed(folder) else "ab")]
    await Approval("Go on?")
    return replies


async def patching(folder):
    for place in ("early", "late"):
        is_new = deployed(folder) and patched(place)
        await step(note, folder, f"{place} {'new' if is_new else 'old'}")
        if not await Approval(f"After {place}?"):
            return


async def reworded_and_patched(folder):
    await Ask(Mock(lambda ask: note(folder, "asked")), "Be brief" if deployed(folder) else "Be breif")
    await step(note, folder, "new" if deployed(folder) and patched("new") else "old")
    await Approval("Go on?")


async def holding(folder):
    async def release():
        await act(folder, "release" if patched("hold") else "charge")

    if deployed(folder) and patched("hold"):
        await step(note, folder, "hold")
    if await Approval("Go on?"):
        await step(release, idempotent=True)


async def changed(folder, change):
    change = deployed(folder) and change
    if change == "added":
        await step(note, folder, "earlier")
    if change != "dropped":
        await step(note, folder, "other" if change == "arguments" else "first")
    return (await Approval("Go on?")).approved


async def renamed(folder):
    await (asyncio.to_thread(act_plainly, folder, "once") if deployed(folder) else act(folder, "once"))
    await Approval("Go on?")


async def in_no_fixed_order(folder, url, saves=False):
    replies = {}
    async with http.Httpx2Client() as client:
        for fruit in ["pears", "apples"] if is_rerun(folder) else ["apples", "pears"]:
            replies[fruit] = await chat(client, url, "", f"Tell me of {fruit}")
            if saves:
                await step(note, folder, f"{fruit} {fruit in replies[fruit]}", idempotent=True)
            die_once(folder)
    return replies


async def refunding(folder):
    await act(folder, "refund")
    await ops.Sleep(0 if deployed(folder) else 600)


async def raising_again(folder):
    doubted = Event()

    async def doubting():
        try:
            await act_and_die(folder)
        except OutcomeUnknown:
            doubted.set()
            await step(until, lambda: "refund" in effects(folder), idempotent=True)
            raise
        doubted.set()

    async def acting():
        await doubted.wait()
        await step(refunding, folder, idempotent=True)

    await gather(doubting(), acting())


class NestedCases:
    @pytest.fixture
    def folder(self, tmp_path):
        return str(tmp_path)

    @pytest.fixture
    def model(self):
        with model_server() as server:
            yield server

    @pytest.fixture
    def redeploy(self, folder):
        return lambda: deploy(folder)

    def parked(self, run, *args):
        with pytest.raises(Parked) as parked:
            run(*args)
        return parked.value.waiting

    def test_steps_from_any_task_or_thread_are_not_repeated_in_any_order(self, runs, folder):
        results = runs.survive(outer, "from_everywhere", folder)
        assert results == ["exec", "other loop", "pool", "task", "thread", "twice", "twice"]
        assert sorted(effects(folder)) == sorted([*results, "new thread", "on the loop"])

    def test_a_plain_step_records_and_parks(self, runs, folder):
        self.parked(runs.run, unsafe_outer, "plain_outer", folder)
        runs.approve(None, note="second")
        assert runs.run(unsafe_outer, "plain_outer", folder) == "second"
        assert effects(folder) == ["first", "second"]

    @pytest.mark.parametrize(
        ("verdict", "result", "starts"), [({"value": "seen"}, "seen", 1), ({"retry": True}, "acted", 2)]
    )
    def test_an_unknown_outcome_parks_and_cannot_be_swallowed(self, runs, folder, verdict, result, starts):
        (wait,) = self.parked(runs.survive, outer, "swallowing", folder)
        assert (wait.kind, wait.id) == ("unknown", "1.2") and wait.text.startswith("act_and_die(folder='/")
        runs.resolve(**verdict)
        assert runs.run(outer, "swallowing", folder) == result
        assert effects(folder) == ["before", *[wait.key] * starts]

    def test_code_that_names_an_unknown_outcome_is_given_it(self, runs, folder):
        assert runs.survive(outer, "reconciling", folder) == "found"
        assert len(effects(folder)) == 1

    def test_going_back_to_an_unknown_outcome_keeps_the_effects_inside_another_branch(self, runs, folder):
        self.parked(runs.survive, raising_again, folder)
        deploy(folder)
        runs.resolve(value=None)
        runs.run(raising_again, folder)
        assert effects(folder)[1:] == ["refund"]

    def test_an_unsafe_effect_under_new_arguments_has_diverged(self, runs, folder):
        self.parked(runs.run, unsafe_outer, "straying", folder)
        deploy(folder)
        runs.approve(None)
        with pytest.raises(Diverged, match="act with other arguments"):
            runs.run(unsafe_outer, "straying", folder)
        Path(folder, "deployed").unlink()
        assert runs.run(unsafe_outer, "straying", folder) == "ended"
        assert effects(folder) == ["order 1"]

    def test_a_new_effect_that_overtakes_a_recorded_one_has_not(self, runs, folder):
        runs.survive(outer, "overtaken", folder)
        assert effects(folder) == ["a", "b"]

    def test_parallel_approvals_park_once_their_neighbours_have_finished(self, runs, folder):
        waits = self.parked(runs.run, unsafe_outer, "asking", folder)
        assert [(wait.id, wait.text) for wait in waits] == [("left", "left?"), ("right", "right?")]
        runs.deny("right", note="no")
        assert [wait.id for wait in self.parked(runs.run, unsafe_outer, "asking", folder)] == ["left"]
        runs.approve("left", value=5)
        assert runs.run(unsafe_outer, "asking", folder) == ["left 5", "no", "slow"]
        assert effects(folder) == ["before", "slow", "left 5"]

    @pytest.mark.parametrize("goes_on", [True, False])
    def test_a_denial_that_a_step_ignores_stops_the_run(self, runs, folder, goes_on):
        self.parked(runs.run, outer, "ignoring", folder, goes_on)
        runs.deny(None)
        with pytest.raises(Stopped, match="never looked"):
            runs.run(outer, "ignoring", folder, goes_on)
        assert effects(folder) == []

    def test_an_approval_inside_a_step_expires(self, runs, folder):
        try:
            assert runs.run(outer, "expiring", folder) is True
        except Parked:
            assert runs.run(outer, "expiring", folder) is True

    def test_an_unsafe_step_that_has_had_an_unrecorded_effect_may_not_park(self, runs, folder):
        with pytest.raises(RuntimeError, match="repeat its Run touch; put that in a step"):
            runs.run(unsafe_outer, "spoiling", folder)

    def test_an_approval_that_lost_a_race_is_not_shown(self, runs, folder):
        assert [wait.text for wait in self.parked(runs.run, outer, "losing_a_race", folder)] == ["Go on?"]

    def test_an_unsafe_step_that_timed_out_times_out_again_without_starting(self, runs, folder):
        self.parked(runs.run, outer, "timing_out", folder)
        runs.approve(None)
        assert runs.run(outer, "timing_out", folder) is True
        assert effects(folder) == ["hung"]

    def test_so_does_an_idempotent_one_if_its_step_went_another_way(self, runs, folder):
        self.parked(runs.run, outer, "in_time_or_not", folder)
        deploy(folder)
        runs.approve(None)
        assert runs.run(outer, "in_time_or_not", folder) is True
        assert effects(folder) == ["refunded"]

    @pytest.mark.parametrize("fate", ["drop", 401, pytest.param("hang", marks=pytest.mark.slow)])
    def test_a_model_call_that_a_step_gave_up_on_fails_again_unsent(self, runs, folder, model, fate):
        released = threading.Event()
        model.before = lambda name: released.wait() and "drop" if fate == "hang" else fate
        try:
            self.parked(runs.run, outer, "falling_back", folder, model.url)
        finally:
            released.set()
        model.before = lambda name: None
        runs.approve(None)
        assert [runs.run(outer, "falling_back", folder, model.url)] == effects(folder) != ["first"]
        assert model.calls == []

    @pytest.mark.slow
    @pytest.mark.parametrize("memo", ["fatal", "finished"])
    def test_an_effect_that_has_used_its_key_is_not_given_another(self, runs, folder, memo):
        with pytest.raises(Diverged, match=r"pay with other arguments.*repeat its finished effects"):
            runs.survive(outer, "paying", folder, memo)
        assert len(effects(folder)) == 1

    def test_nor_does_a_retry_have_the_model_word_it_anew(self, runs, folder):
        runs.run(paying_again, folder)
        memo, _, tried = effects(folder)
        assert (memo, tried) == ("memo 0", "tried")

    def test_a_step_that_does_not_come_back_to_what_was_approved_has_diverged(self, runs, folder):
        self.parked(runs.run, outer, "remembering", folder)
        runs.approve(None)
        for _ in range(2):
            with pytest.raises(Diverged, match=r"which was approved.*session or checkpointer"):
                runs.run(outer, "remembering", folder)

    @pytest.mark.parametrize("where", ["thread", "pool", "call"])
    def test_what_an_exec_inside_a_step_asks_for_is_recorded(self, runs, folder, where):
        self.parked(runs.run, outer, "blocking_on_an_agent", folder, where)
        runs.approve(None)
        assert runs.run(outer, "blocking_on_an_agent", folder, where) is True
        assert effects(folder) == ["refund", "ask"]

    @pytest.mark.parametrize("parent", ["parent", "plain_parent"])
    def test_a_child_that_parks_inside_a_step_parks_its_parent(self, runs, folder, parent):
        (wait,) = self.parked(runs.run, unsafe_outer, parent, folder)
        assert (wait.run_id, wait.text) == ("child", "Child?")
        with Store(Path(folder, "children.db")) as children:
            children.approve("child", note="yes")
        while True:  # A worker looks at its children once a second.
            try:
                assert runs.run(unsafe_outer, parent, folder) == "child yes"
                break
            except Parked:
                Exec(ops.Sleep(0.1))
        assert effects(folder) == ["before", "child yes"]

    def test_a_retry_of_a_step_does_not_repeat_the_effects_inside_it(self, runs, folder):
        assert runs.run(retried, folder) == "through"
        assert effects(folder) == ["refund", "tried"]

    def test_a_sub_agents_tool_waits_for_approval(self, runs, folder):
        (wait,) = self.parked(runs.run, delegating, folder)
        assert wait.text == "Call wipe with {}?"
        runs.approve(None)
        assert runs.run(delegating, folder) == "wiped"
        assert effects(folder) == ["ask lead", "ask helper", "wiped", "ask helper", "ask lead"]

    def test_model_calls_are_replayed_though_reworded_and_reordered(self, runs, folder, model):
        self.parked(runs.run, outer, "chatting", folder, model.url)
        deploy(folder)
        runs.approve(None)
        assert [runs.run(outer, "chatting", folder, model.url)] == effects(folder)
        assert sorted(model.calls) == ["apples/0", "pears/0"]

    def test_a_result_that_cannot_be_recorded_fails_its_step_at_once(self, runs, folder):
        with pytest.raises(Unrecordable, match="act_opaquely ran, but its result is lost: a Opaque cannot"):
            runs.run(outer, "losing_a_result", folder)
        assert effects(folder) == ["acted"]

    def test_model_calls_count_against_the_budget(self, runs, model):
        with pytest.raises(BudgetExceeded, match="tokens=300"):
            runs.run(outer, "chatting_for_ever", model.url, budget=Budget(tokens=300))
        assert len(model.calls) == 3

    def test_so_does_a_charge(self, runs, folder):
        with pytest.raises(BudgetExceeded, match="cost=1"):
            runs.run(outer, "charging", folder, budget=Budget(cost=1))
        assert effects(folder) == ["turn"] * 3

    def test_a_reworded_agent_goes_on(self, runs, folder, redeploy):
        self.parked(runs.run, reworded, folder)
        redeploy()
        runs.approve(None)
        assert [runs.run(reworded, folder)] == effects(folder) == ["asked"]

    def test_model_calls_that_changed_places_have_diverged(self, runs, folder, redeploy):
        self.parked(runs.run, swapped, folder)
        redeploy()
        runs.approve(None)
        with pytest.raises(Diverged, match="another order"):
            runs.run(swapped, folder)
        Path(folder, "deployed").unlink()

    def test_a_patch_is_taken_only_where_the_run_has_not_yet_been(self, runs, folder, redeploy):
        self.parked(runs.run, patching, folder)
        redeploy()
        runs.approve(None)
        self.parked(runs.run, patching, folder)
        redeploy()
        runs.approve(None)
        runs.run(patching, folder)
        assert effects(folder) == ["early old", "late new"]

    def test_a_step_gets_the_patch_that_its_run_got(self, runs, folder, redeploy):
        self.parked(runs.run, holding, folder)
        redeploy()
        runs.approve(None)
        runs.run(holding, folder)
        assert effects(folder) == ["charge"]

    def test_a_check_passes_a_rewording_and_a_patch_and_performs_nothing(self, runs, folder):
        self.parked(runs.run, reworded_and_patched, folder)
        deploy(folder)
        assert runs.check() == __file__
        assert effects(folder) == ["asked", "old"]

    @pytest.mark.parametrize("change", ["arguments", "dropped", "added"])
    def test_a_check_finds_a_change_that_would_strand_a_run(self, runs, folder, change):
        self.parked(runs.run, changed, folder, change)
        assert runs.check() == __file__
        deploy(folder)
        with pytest.raises(Diverged):
            runs.check()
        Path(folder, "deployed").unlink()
        runs.approve(None)
        assert runs.run(changed, folder, change) is True
        assert effects(folder) == ["first"]

    def test_an_unsafe_effect_under_a_new_name_has_diverged(self, runs, folder):
        self.parked(runs.run, outer, "renamed", folder)
        deploy(folder)
        runs.approve(None)
        with pytest.raises(Diverged, match="act_plainly"):
            runs.run(outer, "renamed", folder)
        assert effects(folder) == ["once"]

    def test_a_like_question_is_not_given_the_reply_to_another(self, runs, folder, model):
        replies = runs.survive(outer, "in_no_fixed_order", folder, model.url)
        assert all(f"done({fruit})" in replies[fruit] for fruit in ("apples", "pears"))
        assert sorted(model.calls) == ["apples/0", "pears/0"]

    def test_nor_is_a_reply_that_was_mistaken_acted_on(self, runs, folder, model):
        with pytest.raises(Diverged):
            runs.survive(outer, "in_no_fixed_order", folder, model.url, True)
        assert effects(folder) == ["apples True"]

    def test_and_so_inside_a_step(self, runs, folder):
        self.parked(runs.run, outer, "patching", folder)
        deploy(folder)
        for _ in range(2):
            runs.approve(None)
            try:
                runs.run(outer, "patching", folder)
            except Parked:
                continue
        assert effects(folder) == ["early old", "late new"]
