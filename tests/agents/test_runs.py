"""Streams, deps, sub-agents, approvals and unfinished replies."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec
import pydantic
import pytest

from taktio import Event, Exec, handle, race
from taktio.agents import (
    Agent,
    AgentResult,
    ApprovalNeeded,
    Ask,
    CallTool,
    Deps,
    MCPServer,
    Media,
    Mock,
    PermanentError,
    ReasoningDelta,
    Reply,
    TextDelta,
    ToolApproval,
    ToolCall,
    ToolError,
    ToolFinished,
    ToolResult,
    Unfinished,
    Usage,
    tool,
)
from taktio.durable import Approval, Budget, OutcomeUnknown, Parked, Store

THINKING = ({"type": "thinking", "thinking": "Hm.", "signature": "s"},)
PAY = ToolCall("1", "pay", '{"amount": 5}')


def payer(paid, **options):
    @tool(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    return pay


def by_turn(*script):
    """A model that needs no memory, so that a resumed run may have a new one."""
    return Mock(lambda ask: script[sum(message.role == "assistant" for message in ask.messages)])


def told(function, arguments="{}"):
    return Exec(CallTool(made := tool(function), ToolCall("1", made.name, arguments)))


async def collect(stream):
    return [event async for event in stream]


def test_a_stream_gives_each_event_and_then_the_result(host):
    first = Reply("Paying.", tool_calls=(PAY,), usage=Usage(3, 1), thinking=THINKING)
    heard = []
    *events, result = host(
        collect(Agent(Mock([first, "Done."]), tools=[payer([])], on_text=heard.append).stream("go"))
    )
    assert events == [
        *(
            ReasoningDelta("Hm."),
            TextDelta("Paying."),
            Usage(3, 1),
            PAY,
            ToolFinished(PAY, ToolResult("Paid.")),
        ),
        *(TextDelta("Done."), Usage()),
    ]
    assert (type(result), result.text, heard) == (AgentResult, "Done.", ["Paying.", "Done."])


@pytest.mark.parametrize("in_block", [False, True])
def test_leaving_a_stream_ends_the_run_before_its_next_effect(host, in_block):
    paid = []
    agent = Agent(Mock([PAY, "Done."]), tools=[payer(paid)])

    async def until_a_call(stream):
        async for event in stream:
            if isinstance(event, ToolCall):
                return event

    async def program():
        if not in_block:
            return await until_a_call(agent.stream("go"))
        async with agent.stream("go") as stream:
            return await until_a_call(stream)

    assert host(program()) == PAY and not paid


def test_a_stream_that_is_kept_half_read_does_not_hold_up_its_program(host, tmp_path):
    kept = []

    async def program():
        kept.append(Agent(Mock(["Hi."])).stream("go"))
        return (await anext(kept[-1])).text

    assert host(program()) == host(Store(tmp_path / "runs.db").run("r", program)) == "Hi."


def test_a_stream_raises_the_runs_error_and_is_cancelled_with_its_reader(host):
    with pytest.raises(PermanentError, match="mine"):
        host(collect(Agent(Mock([PermanentError("mine")])).stream("go")))
    begun, ended = Event(), []

    async def hang(ask):
        try:
            begun.set()
            await Event().wait()
        finally:
            ended.append(True)

    async def program():
        await race(collect(Agent(Mock(hang)).stream("go")), begun.wait())
        return ended[:]

    assert host(program()) == [True]


def test_deps_reach_the_tools_that_ask_and_never_the_model(host):
    def balance(account: str, books: Deps[dict]):
        return books[account]

    clerk = Agent(by_turn(ToolCall("1", "balance", '{"account": "a"}'), "ok"), tools=[balance], name="clerk")
    assert list(tool(balance).parameters["properties"]) == ["account"]
    assert host(clerk.run("go", deps={"a": 7})).messages[2].content == "7"
    boss = Agent(by_turn(ToolCall("1", "clerk", '{"task": "go"}'), "ok"), tools=[clerk])
    assert host(boss.run("go", deps={"a": 7})).messages[2].content == "ok"
    with pytest.raises(TypeError, match="pass deps="):
        host(boss.run("go"))


def team(paid, **options):
    spent = {"usage": Usage(10, 1), "cost": 0.5}
    inner = Agent(by_turn(PAY, Reply("Settled.", **spent)), tools=[payer(paid, **options)], name="cashier")
    middle = Agent(
        by_turn(ToolCall("1", "cashier", '{"task": "pay"}'), "Seen to."), tools=[inner], name="deputy"
    )
    return Agent(by_turn(ToolCall("1", "deputy", '{"task": "pay"}'), Reply("Done.", **spent)), tools=[middle])


def test_handlers_see_each_call_of_a_sub_agent_once_and_a_budget_counts_it_once(host):
    paid, seen = [], []

    async def gate(op):
        seen.append(op.tool.name)
        return ToolResult("No.", True) if op.tool.name == "pay" else await op

    async def count(ask):
        seen.append(ask.name)
        return await ask

    gated = handle(handle(team(paid).run("go"), {Ask: count}), {CallTool: gate})
    result = host(Budget(tokens=23).limit(gated))
    assert seen == ["", "deputy", "deputy", "cashier", "cashier", "pay", "cashier", "deputy", ""]
    assert (paid, result.usage, result.cost) == ([], Usage(20, 2), 1.0)


def test_a_gate_inside_a_durable_run_sees_a_sub_agents_calls(tmp_path):
    paid = []

    async def program():
        gate = {CallTool: lambda op: ToolResult("No.", True) if op.tool.name == "pay" else op}
        return (await handle(team(paid).run("go"), gate)).text

    assert Exec(Store(tmp_path / "runs.db").run("r", program)) == "Done." and not paid


def test_a_handlers_own_agent_does_not_come_back_to_it():
    async def judge(ask):
        return Reply((await Agent(Mock(["verdict"])).run("?")).text)

    assert Exec(handle(Agent(Mock([])).run("go"), {Ask: judge})).text == "verdict"


@pytest.mark.parametrize("answer", [True, False])
def test_outside_a_durable_run_a_handler_approves(host, answer):
    paid, asked = [], []
    approve = {ToolApproval: lambda op: asked.append(op.call) or answer}
    host(handle(team(paid, approval=True).run("go"), approve))
    host(handle(CallTool(payer(paid, approval=True), PAY), approve))
    assert (asked, paid) == ([PAY, PAY], [5, 5] * answer)


def test_with_nobody_to_ask_the_run_stops_however_deep_the_tool():
    paid = []
    with pytest.raises(ApprovalNeeded, match="ToolApproval"):
        Exec(team(paid, approval=True).run("go"))
    assert not paid


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("verdict", "said"), [("approve", "Paid."), ("deny", "A person refused this call. Why?")]
)
def test_a_durable_run_parks_for_an_approval(tmp_path, verdict, said, streams):
    paid, store, model = [], Store(tmp_path / "runs.db"), by_turn(PAY, "Done.")

    async def program():
        agent = Agent(model, tools=[payer(paid, approval=True)])
        result = (await collect(agent.stream("go")))[-1] if streams else await agent.run("go")
        return result.messages[2].content

    with pytest.raises(Parked) as caught:
        Exec(store.run("r", program))
    assert caught.value.waiting[0].text == 'Call pay with {"amount": 5}?' and not paid
    getattr(store, verdict)("r", note="Why?")
    assert Exec(store.run("r", program)) == said
    assert (paid, len(model.asks)) == ([5] * (verdict == "approve"), 2)


@pytest.mark.parametrize("halt", [Parked("waits"), OutcomeUnknown("pay", "r", 1, "k")])
def test_what_a_person_must_settle_is_never_a_tools_error(halt):
    async def plain():
        raise halt

    async def grouped():
        raise ExceptionGroup("tasks", [ValueError(), halt])

    def reworded():
        raise ToolError("it failed") from halt

    for function in (plain, grouped, reworded):
        with pytest.raises(type(halt)):
            told(function)


def test_an_approval_that_cannot_wait_is_not_a_tools_error():
    async def careful():
        await Approval("Sure?")

    with pytest.raises(RuntimeError, match="Approval"):
        told(careful)


def test_a_person_may_settle_a_call_with_text_or_nothing():
    agent = Agent(Mock([PAY]), tools=[payer([])])
    settle = {CallTool: lambda op: None, Ask: lambda ask: "By hand." if len(ask.messages) > 1 else ask}
    result = Exec(handle(agent.run("go"), settle))
    assert (result.text, result.messages[2].is_error) == ("By hand.", False)


def test_a_cut_answer_raises_with_what_there_was():
    agent = Agent(Mock([Reply("Half", usage=Usage(3, 1), stop_reason="length")]))
    with pytest.raises(Unfinished, match="raise max_tokens") as caught:
        Exec(agent.run("go"))
    assert (caught.value.text, caught.value.tokens) == ("Half", 4)
    assert caught.value.messages[-1] == {"role": "assistant", "content": "Half"}


def test_a_reply_of_only_thinking_is_asked_again_once():
    silent = Reply(thinking=THINKING)
    assert Exec(Agent(Mock([silent, "42"])).run("go")).text == "42"
    with pytest.raises(Unfinished, match="only its thinking"):
        Exec(Agent(Mock([silent, silent])).run("go"))


def test_the_rounds_that_thinking_is_signed_over_stay_in_the_transcript():
    mock = Mock(["prose", Reply("[1]", thinking=THINKING)])
    assert Exec(Agent(mock, schema=list[int]).run("go")).messages[:-1] == mock.asks[1].messages


def test_one_unknown_price_makes_the_total_unknown():
    script = [Reply(tool_calls=(PAY,), usage=Usage(1, 1)), Reply("Done.", usage=Usage(1, 1), cost=0.5)]
    assert Exec(Agent(Mock(script), tools=[payer([])]).run("go")).cost is None


def test_an_unexpected_errors_secrets_stay_from_the_model(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "dummy-shop-token")

    async def crash():
        raise OSError("dummy-shop-token was refused by https://app:dummy-password@shop.invalid")

    assert told(crash).text == "OSError: [key] was refused by https://app:[key]@shop.invalid"


def test_a_tool_may_give_images():
    chart = Media(b"png", "image/png")

    async def draw():
        return ["A chart:", chart]

    assert told(draw) == ToolResult("A chart:", media=(chart,))


class Order(pydantic.BaseModel):
    item: str = pydantic.Field(min_length=2)


@dataclass
class Refund:
    amount: Annotated[int, pydantic.Field(le=100)]


def test_pydantic_models_are_arguments_results_and_schemas():
    async def place(orders: list[Order], json: bool = False):
        return orders[0]

    assert told(place, '{"orders": [{"item": "tea"}], "json": true}').text == '{"item":"tea"}'
    assert "$.orders.0.item" in told(place, '{"orders": [{"item": "t"}]}').text
    assert list(tool(place).parameters["properties"]) == ["orders", "json"]
    mock = Mock(['{"item": "t"}', '{"item": "tea"}'])
    assert Exec(Agent(mock, schema=Order).run("go")).output == Order(item="tea")


def test_a_bound_holds_wherever_it_is_written():
    async def annotated(amount: Annotated[int, pydantic.Field(le=100)] | None): ...
    async def default(amount: int = pydantic.Field(5, le=100)): ...
    async def nested(refund: Refund): ...

    for function, shape in [(annotated, "%s"), (default, "%s"), (nested, '{"refund": %s}')]:
        assert not told(function, shape % '{"amount": 100}').is_error
        assert "100" in told(function, shape % '{"amount": 101}').text
        assert '"maximum":100' in msgspec.json.encode(tool(function).parameters).decode()

    async def mixed(order: Order, count: Annotated[int, msgspec.Meta(le=3)]): ...

    with pytest.raises(TypeError, match="Meta of count"):
        tool(mixed)


def test_a_model_cannot_supply_deps_that_are_optional():
    @tool
    async def whoami(user: Deps[str] | None = None) -> str:
        return user or "nobody"

    def said(arguments, **deps):
        agent = Agent(Mock([ToolCall("1", "whoami", arguments), "."]), tools=[whoami])
        return Exec(agent.run("go", **deps)).messages[2].content

    assert whoami.parameters["properties"] == {}
    assert (said("{}"), said("null", deps="ada")) == ("nobody", "ada")
    assert "unknown field" in said('{"user": "root"}', deps="ada")


def test_what_a_failed_sub_agent_spent_is_counted():
    endless = Mock(lambda _: Reply(tool_calls=(PAY,), usage=Usage(10, 1), cost=0.5))
    helper = Agent(endless, name="helper", max_turns=2)
    result = Exec(Agent(Mock([ToolCall("1", "helper", '{"task": "?"}'), "No."]), tools=[helper]).run("go"))
    assert (result.usage.total_tokens, result.cost) == (22, 1.0)
    assert result.messages[2].is_error and "TurnLimit" in result.messages[2].content


def test_sub_agents_whose_servers_may_write_run_in_order():
    options = {"name": "helper", "mcp_servers": [MCPServer("files", command=["never-started"])]}
    assert Agent(Mock([]), **options).as_tool().ordered
    assert not Agent(Mock([]), permission="readonly", **options).as_tool().ordered


def test_what_cannot_be_a_tool_says_what_can():
    with pytest.raises(TypeError, match="wrap it in a def"):
        tool(partial(print))
    with pytest.raises(TypeError, match="once bound"):
        tool(lambda self: None)
