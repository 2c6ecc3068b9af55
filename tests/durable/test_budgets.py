"""Budgets and retries."""

import time

import pytest

import taktio
from taktio import Exec, ops
from taktio.agents import (
    Agent,
    Ask,
    Mock,
    PermanentError,
    Provider,
    RateLimited,
    Reply,
    ToolCall,
    TransientError,
    Usage,
    tool,
)
from taktio.durable import Approval, Budget, BudgetExceeded, Retry, step
from taktio.http import Response, StatusError
from tests.durable.cases import Priced, Unpriced, die_once, effects, note, unpriced
from tests.durable.support import crash, park


async def chatting(folder):
    while True:
        await Ask(Priced(folder), "Go on")


def test_an_agent_that_never_finishes_is_stopped_by_the_defaults(store):
    @tool
    def look() -> str:
        """Look."""
        return "nothing"

    class Restless(Provider):
        async def reply(self, ask):
            return Reply(tool_calls=(ToolCall("1", "look"),), usage=Usage(100_000, 100))

    with pytest.raises(BudgetExceeded, match="tokens"):
        Exec(store.run("r", lambda: Agent(Restless(), tools=[look], max_turns=10**9).run("Find it")))
    assert store.status("r").steps <= 200
    assert None not in (Budget().steps, Budget().seconds, Budget().tokens, Budget().cost)


@pytest.mark.parametrize("cap", [{"tokens": 300}, {"cost": 0.3}, {"steps": 3}])
def test_each_cap_holds(store, folder, cap):
    with pytest.raises(BudgetExceeded) as exceeded:
        Exec(store.run("r", chatting, folder, budget=Budget(**cap)))
    info = store.status("r")
    assert [exceeded.value.limit] == list(cap) and len(effects(folder)) == 3
    assert (info.status, info.steps, info.tokens, info.cost) == ("over_budget", 3, 300, 0.3)


def test_a_run_that_spends_exactly_its_budget_finishes(store, folder):
    async def program():
        async with taktio.timeout(60):
            await Ask(Priced(folder), "Once")
            return await step(abs, await ops.Now()) > 0

    assert Exec(store.run("r", program, budget=Budget(steps=2, tokens=100, cost=0.1)))


def test_time_runs_out_in_the_middle_of_a_tool(store, host):
    with pytest.raises(BudgetExceeded, match="seconds"):
        host(store.run("r", ops.Run, ["sleep", "60"], budget=Budget(seconds=0.05)))
    assert store.status("r").seconds >= 0.045


def test_time_counts_across_a_kill(store, folder):
    async def program():
        await ops.Sleep(0.1)
        await step(die_once, folder, idempotent=True)
        await step(note, folder, "too late")

    crash(store.run("r", program))
    with pytest.raises(BudgetExceeded, match="seconds"):
        Exec(store.run("r", program, budget=Budget(seconds=0.09)))
    assert effects(folder) == []


def test_time_parked_is_free(store):
    park(store.run("r", Approval, "?"))
    time.sleep(0.1)
    store.approve("r")
    Exec(store.run("r", Approval, "?"))
    info = store.status("r")
    assert info.seconds <= info.updated - info.created - 0.099


def test_a_failed_call_is_charged_too(store):
    class Failing(Provider):
        async def reply(self, ask):
            error = TransientError("cut off")
            error.tokens, error.cost = 7, 0.25
            raise error

    with pytest.raises(TransientError):
        Exec(store.run("r", Retry(attempts=2, base=0).run, Ask(Failing(), "Hi")))
    assert (store.status("r").tokens, store.status("r").cost) == (14, 0.5)


@pytest.mark.parametrize("handlers", [{}, {taktio.Op: lambda op: op}])
def test_a_child_run_spends_its_parents_budget(store, folder, handlers):
    async def parent():
        await store.run("child", step, chatting, folder)

    with pytest.raises(BudgetExceeded) as exceeded:
        Exec(taktio.handle(store.run("parent", parent, budget=Budget(tokens=400)), handlers))
    assert exceeded.value.run_id == "parent" and len(effects(folder)) == 4
    assert [(run.status, run.tokens, run.steps) for run in store.runs()] == [
        ("interrupted", 400, 5),
        ("over_budget", 400, 6),
    ]


def test_a_parent_may_catch_its_childs_overspending(store, folder):
    async def parent():
        try:
            await store.run("child", chatting, folder, budget=Budget(steps=2))
        except BudgetExceeded as exceeded:
            return exceeded.run_id

    assert Exec(store.run("parent", parent)) == "child" and store.status("parent").tokens == 200


def test_only_reopening_raises_the_budget_of_a_run_that_exceeded_it(store, folder):
    for budget in Budget(steps=1), Budget(steps=9):
        with pytest.raises(BudgetExceeded, match="steps=1;"):
            Exec(store.run("r", chatting, folder, budget=budget))
    store.reopen("r", budget=Budget(steps=3))
    with pytest.raises(BudgetExceeded, match="steps=3"):
        Exec(store.run("r", chatting, folder))
    assert len(effects(folder)) == 3


def test_a_budget_limits_any_program(folder, host):
    with pytest.raises(BudgetExceeded, match="cost"):
        host(Budget(cost=0.2).limit(Budget(cost=9).limit(step(chatting, folder))))
    assert len(effects(folder)) == 2
    with pytest.raises(BudgetExceeded, match="seconds"):
        host(Budget(seconds=0.01).limit(ops.Sleep(60)))
    with pytest.raises(TimeoutError):
        host(Budget().limit(ops.Run(["sleep", "60"], timeout=0.01)))


def test_a_budget_on_part_of_a_run_replays(store, folder):
    async def asks_twice():
        await taktio.gather(Ask(Priced(folder), "a"), Ask(Priced(folder), "b"))

    async def part():
        await step(asks_twice)
        await Approval("?")
        await chatting(folder)

    async def program():
        with pytest.raises(BudgetExceeded):
            await Budget(tokens=300).limit(part())
        return "carried on"

    park(store.run("r", program))
    store.approve("r")
    assert Exec(store.run("r", program)) == "carried on"
    assert len(effects(folder)) == 3 and store.status("r").tokens == 300


@pytest.mark.parametrize("cap", [-1, "5", float("nan"), True])
def test_a_bad_cap_is_refused(cap):
    with pytest.raises(ValueError, match="cost must be zero or more"):
        Budget(cost=cap)


def waits_of(retry, error):
    waits = []

    async def fail():
        raise error

    with pytest.raises(type(error)):
        Exec(taktio.handle(retry.run(fail), {ops.Sleep: lambda op: waits.append(op.seconds)}))
    return waits


def test_waits_double_up_to_the_cap_with_jitter():
    waits = waits_of(Retry(attempts=6, base=1, cap=8), ConnectionResetError())
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [1, 2, 4, 8, 8], strict=True))
    assert waits[3] != waits[4]


def test_a_retry_time_is_honoured_even_past_the_cap():
    (wait,) = waits_of(Retry(attempts=2, cap=1), RateLimited("later", retry_after=300))
    assert 300 <= wait <= 301


@pytest.mark.parametrize(
    "error", [PermanentError("no", retry_after=1), ValueError(), BudgetExceeded("spent")]
)
def test_other_errors_are_not_retried(error):
    assert waits_of(Retry(), error) == []


def test_an_http_status_is_retried_if_it_may_pass_and_no_sooner_than_it_says():
    dates = {"Date": "Fri, 25 Dec 2026 10:00:00 GMT", "Retry-After": "Fri, 25 Dec 2026 10:02:00 GMT"}
    for headers in dates, {"Retry-After": "120"}:
        assert waits_of(Retry(attempts=2, base=0), StatusError("", Response(503, headers))) == [120]
    assert waits_of(Retry(), StatusError("", Response(404, dates))) == []


def test_a_coroutine_is_refused():
    with pytest.raises(TypeError, match="only once"):
        Exec(Retry().run(chatting("")))


def test_an_absurd_count_of_tokens_ends_its_run_and_does_not_fail_the_store(store):
    model = Mock(lambda ask: Reply("hi", usage=Usage(10**30, 0)))

    async def talk():
        await Ask(model, "one")
        await Ask(model, "two")

    with pytest.raises(BudgetExceeded, match="tokens"):
        Exec(store.run("r", talk))


def test_an_unknown_cost_is_shown_as_unknown(store, folder):
    async def program():
        await Ask(Priced(folder), "a")
        await Ask(Unpriced(folder), "b")

    with pytest.raises(BudgetExceeded, match="price is unknown"):
        Exec(store.run("r", program, budget=Budget(cost=1)))
    store.reopen("r", budget=Budget(cost=1, needs_price=False))
    Exec(store.run("r", program))
    assert [each.cost for each in store.history("r")] == [0.1, None] and len(effects(folder)) == 2
    assert (store.status("r").cost, store.status("r").known_cost) == (None, 0.1)
    with pytest.raises(BudgetExceeded, match="price is unknown"):
        Exec(Budget(cost=1).limit(unpriced(folder)))
