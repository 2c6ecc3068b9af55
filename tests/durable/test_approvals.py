import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import taktio
from taktio import Exec, ops
from taktio.agents import Agent, CallTool, Provider, Reply, ToolCall, ToolResult, tool
from taktio.durable import Approval, Budget, NotFound, Store, step
from tests.durable.cases import effects, note, two_approvals
from tests.durable.support import elsewhere, once, park, until


def test_who_answered_what_is_recorded(store):
    (wait,) = park(store.run("r", Approval, "Ship <b>it</b>?")).waiting
    assert (wait.id, wait.text, store.status("r").status) == ("1", "Ship <b>it</b>?", "parked")
    store.approve("r", by="ops", note="fine", value=(1, 2))
    assert store.status("r").status == "ready" and store.status("r").waiting == ()
    answer = Exec(store.run("r", Approval, "Ship <b>it</b>?"))
    assert (answer.by, answer.note, answer.value) == ("ops", "fine", (1, 2))
    (info,) = store.history("r")
    assert (info.answer.by, info.answer.approved, info.ended) == ("ops", True, answer.at)


def test_an_answer_must_name_one_open_approval(store):
    park(store.run("r", two_approvals))
    with pytest.raises(NotFound, match=r"more than one.*'left'.*'right'"):
        store.approve("r")
    with pytest.raises(NotFound, match="no open approval 'middle'"):
        store.approve("r", "middle")
    store.approve("r", "left")
    with pytest.raises(NotFound, match="no open approval 'left'"):
        store.deny("r", "left")
    assert [wait.id for wait in park(store.run("r", two_approvals)).waiting] == ["right"]


def test_of_simultaneous_answers_exactly_one_is_acknowledged(store):
    def answer(name):
        try:
            return Store(store.path).approve("r", by=name) and name
        except NotFound:
            return None

    park(store.run("r", Approval, "?"))
    with ThreadPoolExecutor(6) as pool:
        acknowledged = [name for name in pool.map(answer, "abcdef") if name]
    assert acknowledged == [Exec(store.run("r", Approval, "?")).by]


def test_an_answer_after_the_deadline_is_refused(store, monkeypatch):
    parked = park(store.run("r", lambda: Approval("?", timeout=600)))
    assert parked.wake_at == parked.waiting[0].deadline == pytest.approx(time.time() + 600, abs=30)
    monkeypatch.setattr(time, "time", lambda: parked.wake_at + 1)
    assert store.status("r").status == "ready"
    with pytest.raises(NotFound, match="expired"):
        store.approve("r")


def test_a_waiting_owner_sees_the_deadline(store, host):
    assert host(store.run("r", lambda: Approval("?", timeout=0.02), wait=True)).expired


def test_a_waiting_owner_hears_another_process(store, backend):
    def operator():
        until(lambda: store.status("r").waiting)
        store.approve("r", by="elsewhere")

    with elsewhere(operator):
        assert Exec(store.run("r", Approval, "?", wait=True)).by == "elsewhere"


def test_other_branches_go_on_and_an_answer_reaches_a_busy_run(store, folder):
    async def asking():
        await Approval("?")
        await step(note, folder, "approved")

    async def program():
        await taktio.gather(asking(), step(once, lambda: effects(folder)))

    async def operator():
        await once(lambda: store.status("r").waiting)
        store.approve("r")

    Exec(taktio.gather(store.run("r", program), operator()))
    assert store.status("r").status == "done"


def test_a_near_timer_is_waited_for_and_a_far_one_parks(store):
    async def limited(seconds):
        async with taktio.timeout(seconds):
            return bool(await Approval("?"))

    with pytest.raises(TimeoutError):
        Exec(store.run("near", limited, 0.02))
    with pytest.raises(NotFound, match="it is failed"):
        store.approve("near")
    assert park(store.run("far", limited, 3600)).wake_at > time.time() + 3000
    store.approve("far")
    assert Exec(store.run("far", limited, 3600)) is True


def test_an_approval_outside_a_run_says_where_it_belongs():
    with pytest.raises(RuntimeError, match="needs a run that it can park"):
        Exec(step(Approval, "?"))


def test_a_handler_gates_an_agents_tools_and_no_call_is_repeated(store, folder):
    @tool
    def deploy() -> str:
        return note(folder, "deployed")

    class Eager(Provider):
        async def reply(self, ask):
            note(folder, "asked")
            last = ask.messages[-1]
            return (
                Reply(last.content) if last.role == "tool" else Reply(tool_calls=(ToolCall("1", "deploy"),))
            )

    async def gate(call):
        return await call if await Approval(call.tool.name) else ToolResult("refused", is_error=True)

    async def program():
        return await taktio.handle(Agent(Eager(), tools=[deploy]).run("Go"), {CallTool: gate})

    assert park(store.run("r", program)).waiting[0].text == "deploy"
    store.approve("r")
    assert Exec(store.run("r", program)).text == "deployed"
    assert effects(folder) == ["asked", "deployed", "asked"]
    assert [info.result for info in store.history("r")][::2] == ["deploy({})", "deployed"]


def test_a_parent_parks_with_its_child(store, folder, host):
    async def child():
        await step(note, folder, "child")
        return (await Approval("?", id="inner")).value

    async def parent():
        return await store.run("child", child)

    (wait,) = park(store.run("parent", parent)).waiting
    assert (wait.run_id, wait.id) == ("child", "inner")
    store.approve("child", value=5)
    assert store.status("parent").status == "ready"
    assert host(store.run("parent", parent)) == 5
    assert effects(folder) == ["child"] and store.status("parent").steps == 2


def test_approving_while_100_runs_write_is_never_refused(store):
    async def busy():
        while True:
            await ops.Nop()

    async def asking():
        return [(await Approval("?")).value for _ in range(15)]

    def writers():
        unbounded = Budget(steps=None)
        others = [store.run(f"busy-{index}", busy, budget=unbounded) for index in range(100)]
        Exec(taktio.gather(store.run("asking", asking, wait=True), *others))

    with elsewhere(writers):
        until(lambda: store.status("busy-99").steps)
        for value in range(15):
            until(lambda: store.status("asking").waiting)
            with Store(store.path) as fresh:
                fresh.approve("asking", value=value)
        until(lambda: store.status("asking").status == "done")
    assert Exec(store.run("asking", asking)) == list(range(15))


def test_waiting_for_approvals_covers_those_of_a_child(store):
    async def child():
        return bool(await Approval("Go?"))

    async def parent():
        return await store.run("child", child)

    async def operator():
        while not [run for run in store.runs() if run.id == "child" and run.waiting]:
            await ops.Sleep(0.005)
        await ops.Sleep(0.03)
        store.approve("child")

    assert Exec(taktio.gather(store.run("r", parent, wait=True), operator()))[0] is True
