import threading
from typing import Annotated, Literal

import msgspec
import pytest

from taktio import Event, Exec, Op, handle, race
from taktio.agents import (
    Agent,
    Ask,
    CallTool,
    Mock,
    RateLimited,
    Reply,
    ToolCall,
    ToolError,
    ToolResult,
    TurnLimit,
    Usage,
    tool,
)


class Place(msgspec.Struct):
    city: str


def calls(*pairs):
    return Reply(tool_calls=tuple(ToolCall(str(i), *pair) for i, pair in enumerate(pairs)), usage=Usage(3, 1))


def call(function, arguments="{}"):
    return Exec(CallTool(function, ToolCall("1", function.name, arguments)))


@tool(idempotent=True)
async def weather(place: Place, days: Annotated[int, msgspec.Meta(le=7)] = 1, unit: Literal["C", "F"] = "C"):
    """The forecast."""
    return {"city": place.city, "days": days}


def test_the_schema_comes_from_the_annotations():
    schema = weather.parameters
    assert (weather.name, weather.description, weather.idempotent) == ("weather", "The forecast.", True)
    assert schema["required"] == ["place"] and schema["$defs"]["Place"]["required"] == ["city"]
    assert schema["properties"]["days"] == {"type": "integer", "maximum": 7, "default": 1}
    assert call(weather, '{"place": {"city": "Oslo"}, "days": "2"}').text == '{"city":"Oslo","days":2}'
    assert Exec(weather(Place("Rome")))["city"] == "Rome"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("", "`place`"), ("{", "truncated"), ('{"place": {"city": 1}}', "$.place.city"), ('{"x": 1}', "`x`")],
)
def test_bad_arguments_are_explained_to_the_model(arguments, cause):
    result = call(weather, arguments)
    assert result.is_error and cause in result.text


def test_functions_that_cannot_be_tools_are_refused():
    def bare(x): ...
    def starred(*x: int): ...
    def lazy():
        yield

    for function, message in [
        (bare, "needs an annotation"),
        (starred, "named arguments"),
        (lazy, "yields"),
        (lambda: 1, "name="),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tool(function)
    with pytest.raises(TypeError, match="list of names"):
        Agent(Mock([]), allowed_tools="read")
    with pytest.raises(ValueError, match="2 tools are named weather"):
        Agent(Mock([]), tools=[weather, weather])


def test_a_plain_function_runs_on_a_thread_and_is_not_assumed_idempotent():
    ident = tool(name="ident")(lambda: threading.get_ident())
    assert int(call(ident).text) != threading.get_ident() and not ident.idempotent


def test_a_tool_cannot_hang_or_flood():
    @tool(timeout=0.01)
    async def stuck():
        await Event().wait()

    assert call(stuck).is_error and "did not finish" in call(stuck).text
    flood = call(tool(name="flood")(lambda: "a" + "\udc80" * 1_000_000 + "z")).text
    assert len(flood.encode()) < 101_000 and flood[0] + flood[-1] == "az"


def test_calls_run_together_and_answer_in_order(run):
    second_ran = Event()

    async def first():
        await second_ran.wait()
        return "one"

    async def second():
        second_ran.set()
        return "two"

    mock = Mock([calls(("first",), ("second",)), "done"])
    result = run(Agent(mock, tools=[first, second]).run("go"))
    assert [(m.tool_call_id, m.content) for m in result.messages[2:4]] == [("0", "one"), ("1", "two")]
    assert (result.text, result.turns, result.usage) == ("done", 2, Usage(3, 1))


def test_tool_errors_go_to_the_model():
    async def crash():
        raise TimeoutError("its own")

    async def decline():
        raise ToolError("no")

    mock = Mock([calls(("crash",), ("decline",), ("invented",)), "sorry"])
    Exec(Agent(mock, tools=[crash, decline]).run("go"))
    assert [(m.is_error, m.content) for m in mock.asks[1].messages[2:]] == [
        (True, "TimeoutError: its own"),
        (True, "no"),
        (True, "there is no tool named invented; you have: crash, decline"),
    ]


def test_cancelling_a_run_cancels_its_tools(host):
    begun, ended = Event(), []

    async def slow():
        try:
            begun.set()
            await Event().wait()
        finally:
            ended.append(True)

    mock = Mock([calls(("slow",), ("slow",))])
    host(race(Agent(mock, tools=[slow]).run("go"), begun.wait()))
    assert ended == [True, True] and len(mock.asks) == 1


def test_turns_are_capped_and_the_work_can_go_on():
    endless = Mock(lambda ask: calls(("weather", '{"place": {"city": "Oslo"}}')))
    with pytest.raises(TurnLimit) as caught:
        Exec(Agent(endless, tools=[weather]).run("go"))
    assert len(endless.asks) == 20
    result = Exec(Agent(Mock(['{"city": "Oslo"}']), schema=Place).run(history=caught.value.messages))
    assert (result.output, len(result.messages)) == (Place("Oslo"), 42)


def test_a_failed_call_keeps_the_transcript():
    with pytest.raises(RateLimited) as caught:
        Exec(Agent(Mock([calls(("weather",)), RateLimited("wait")]), tools=[weather]).run("go"))
    assert [message["role"] for message in caught.value.messages] == ["user", "assistant", "tool"]


def test_a_conversation_goes_on_from_stored_json():
    mock = Mock([calls(("weather",)), "one", "two"])
    agent = Agent(mock, tools=[weather])
    first = Exec(agent.run("a"))
    Exec(agent.run("b", history=msgspec.json.decode(msgspec.json.encode(first.messages))))
    assert mock.asks[2].messages[:-1] == first.messages


def test_a_run_replays_from_its_recorded_operations_alone(tmp_path):
    script = [
        calls(("write", '{"path": "a", "content": "1"}'), ("read", '{"path": "a"}')),
        '{"city": "Oslo"}',
    ]
    agent = Agent(Mock(script), workspace=tmp_path, permission="edit", schema=Place)
    journal = []

    async def record(op):
        result = await op
        journal.append(
            (type(op), op.idempotent, msgspec.json.encode(op.identity), msgspec.json.encode(result))
        )
        return result

    def replay(op):
        _, _, identity, result = journal.pop(0)
        assert msgspec.json.encode(op.identity) == identity
        return msgspec.json.decode(result, type=Reply[Place] if isinstance(op, Ask) else ToolResult)

    first = Exec(handle(agent.run("go"), {Op: record}))
    assert [entry[:2] for entry in journal] == [(Ask, True), (CallTool, False), (CallTool, True), (Ask, True)]
    (tmp_path / "a").unlink()
    assert Exec(handle(agent.run("go"), {Op: replay})) == first
    assert not journal and not (tmp_path / "a").exists()


@pytest.mark.parametrize("stop", ["length", "refusal"])
def test_a_call_that_was_cut_off_is_not_made_and_a_refusal_says_so(stop):
    purged = []

    async def purge(only: str = "everything"):
        purged.append(only)

    cut = msgspec.structs.replace(calls(("purge", '{"only": "logs"}'), ("purge", "{}")), stop_reason=stop)
    result = Exec(Agent(Mock([cut, Reply("No", stop_reason="refusal")]), tools=[purge]).run("go"))
    assert purged == ["logs"] and result.stop_reason == "refusal"
    assert [(each.tool_call_id, each.is_error) for each in result.messages[2:4]] == [
        ("0", False),
        ("1", True),
    ]


def test_an_error_says_what_the_whole_run_spent():
    turn = msgspec.structs.replace(calls(("missing",)), cost=0.25)
    with pytest.raises(TurnLimit) as caught:
        Exec(Agent(Mock([turn, turn]), max_turns=2).run("go"))
    assert (caught.value.tokens, caught.value.cost) == (8, 0.5)


def test_a_default_may_be_a_list_and_each_call_has_its_own():
    @tool
    def tag(tags: list[str] = ["a"]):  # noqa: B006
        tags.append("b")
        return tags

    assert call(tag).text == call(tag).text == '["a","b"]'


def test_a_name_is_no_provider():
    with pytest.raises(TypeError, match=r"as OpenAI\(model\), not a str"):
        Agent("a-model")
