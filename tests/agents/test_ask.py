import copy
from typing import Annotated, Literal

import msgspec
import pytest

from taktio import Event, Exec
from taktio.agents import (
    Ask,
    ClaudeCode,
    ContextOverflow,
    InvalidOutput,
    MCPServer,
    Message,
    Mock,
    OpenAI,
    PermanentError,
    Prices,
    RateLimited,
    Reply,
    ToolCall,
    TransientError,
    TruncatedStream,
    Usage,
    tool,
)
from taktio.agents.schema import closed, json_schema


class Finding(msgspec.Struct):
    line: Annotated[int, msgspec.Meta(ge=1)]
    level: Literal["low", "high"] = "low"


class Review(msgspec.Struct):
    findings: list[Finding]


class Tree(msgspec.Struct):
    children: list["Tree"]


STEP = {"type": "object", "properties": {"step": {"type": "integer", "minimum": 1}}, "required": ["step"]}


def test_text_is_streamed_to_plain_and_async_functions(host):
    heard = []

    async def hear(text):
        heard.append(text.upper())

    assert host(Ask(Mock(["hi"]), "?", on_text=heard.append)).text == "hi"
    host(Ask(Mock(["hi"]), "?", on_text=hear))
    assert heard == ["hi", "HI"]


@pytest.mark.parametrize(
    ("schema", "text", "output"),
    [
        (Review, '{"findings": [{"line": 3}]}', Review([Finding(3)])),
        (list[int], "[1, 2]", [1, 2]),
        (STEP, 'Here it is:\r\n```json\r\n{"step": 2}\r\n```\r\nDone.', {"step": 2}),
        (None, "plain", None),
    ],
)
def test_the_reply_is_checked_and_survives_being_stored(schema, text, output):
    ask = Ask(Mock([Reply(text, usage=Usage(5, 2), cost=0.5, conversation="c")]), "?", schema=schema)
    reply = Exec(ask)
    assert reply.output == output
    kind = Reply if schema in (None, STEP) else Reply[schema]
    for format in (msgspec.json, msgspec.msgpack):
        assert format.decode(format.encode(reply), type=kind) == reply


def test_a_miss_is_sent_back_once_with_its_cause_and_both_calls_are_charged():
    script = [Reply('{"step": 0}', usage=Usage(10, 1)), Reply('{"step": 1}', usage=Usage(20, 2))]
    mock = Mock(script, prices=Prices(input=1e6, output=2e6))
    reply = Exec(Ask(mock, "?", schema=STEP, permission="edit"))
    assert (reply.output, reply.usage, reply.cost) == ({"step": 1}, Usage(30, 3), 36)
    assert "$.step" in mock.asks[1].messages[-1].content
    assert [ask.permission for ask in mock.asks] == ["edit", "readonly"]


@pytest.mark.parametrize("repairs", [0, 1, 3])
def test_repairs_are_bounded(repairs):
    mock = Mock(lambda ask: Reply("no", usage=Usage(4, 1), cost=1.0))
    with pytest.raises(InvalidOutput) as caught:
        Exec(Ask(mock, "?", schema=Review, repairs=repairs))
    calls = repairs + 1
    assert (len(mock.asks), caught.value.tokens, caught.value.cost) == (calls, 5 * calls, calls)
    assert caught.value.text == "no"


def test_a_reply_that_was_cut_off_is_not_paid_for_twice():
    with pytest.raises(InvalidOutput, match="raise max_tokens"):
        Exec(Ask(Mock([Reply('{"fin', stop_reason="length")]), "?", schema=Review))


def test_prose_that_was_cut_off_is_repaired():
    mock = Mock([Reply("Let me think", stop_reason="length"), '{"step": 1}'])
    assert Exec(Ask(mock, "?", schema=STEP)).output == {"step": 1}


def test_deep_nesting_is_a_miss():
    with pytest.raises(InvalidOutput):
        Exec(Ask(Mock(["[" * 200_000]), "?", schema=STEP, repairs=0))


def test_a_tool_call_is_not_held_to_the_schema():
    reply = Exec(Ask(Mock([ToolCall("1", "f")]), "?", schema=Review))
    assert (reply.output, reply.stop_reason) == (None, "tool_calls")


def test_cached_tokens_have_their_own_prices():
    prices = Prices(input=3, output=15, cache_read=0.3, cache_write=3.75)
    assert prices.cost(Usage(1000, 100, 600, 200)) == pytest.approx((600 + 1500 + 180 + 750) / 1e6)


def test_a_timeout_is_transient():
    with pytest.raises(TransientError, match=r"0\.01 s"):
        Exec(Ask(Mock(lambda ask: Event().wait()), "?", timeout=0.01))


@pytest.mark.parametrize("kind", [RateLimited, TruncatedStream, ContextOverflow, InvalidOutput])
def test_errors_are_rebuilt_from_class_arguments_and_attributes(kind):
    error = kind("no", status=429, retry_after=2.5)
    args, attributes = msgspec.json.decode(msgspec.json.encode([error.args, vars(error)]))
    rebuilt = kind(*args)
    vars(rebuilt).update(attributes)
    for each in (rebuilt, copy.copy(error)):
        assert (str(each), each.status, each.retry_after) == ("no", 429, 2.5)


def test_only_a_call_that_can_change_things_is_not_idempotent():
    claude = ClaudeCode(program="/nonexistent")
    assert Ask(Mock([]), "?", permission="full").idempotent
    assert Ask(claude, "?").idempotent
    assert not Ask(claude, "?", permission="edit").idempotent
    assert not Ask(claude, "?", permission="full").idempotent
    assert not Ask(claude, "?", mcp_servers=[MCPServer("s", command=["true"])]).idempotent


def test_no_description_of_a_call_holds_its_key():
    ask = Ask(OpenAI("m", base_url="http://127.0.0.1:1", api_key="dummy-secret"), "?", schema=Review)
    assert (
        "dummy-secret"
        not in f"{ask} {ask.describe()} {msgspec.json.encode(ask.identity)} {vars(ask.provider)}"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Ask("hello", Mock([])), "provider first"),
        (lambda: Ask(Mock([]), []), "empty"),
        (lambda: Ask(Mock([]), [{"role": "system", "content": "x"}]), "system="),
        (lambda: Ask(Mock([]), "?", permission="write"), "'readonly', 'edit' or 'full'"),
        (lambda: Ask(Mock([]), "?", schema={"type": "obj"}), "not a valid JSON Schema"),
        (lambda: Ask(Mock([]), "?", schema={"$ref": "other.json"}), "other.json"),
        (lambda: Ask(ClaudeCode(), "?", tools=[tool(name="f")(lambda: 1)]), "over MCP"),
        (lambda: Ask(Mock([]), "?", tools=[len]), "@tool"),
        (lambda: Mock("text"), "list of replies"),
    ],
)
def test_mistakes_are_refused_before_any_call(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_script_raises_its_errors_and_says_when_it_has_run_out():
    ask = Ask(Mock([RateLimited("wait")]), [Message("user", "?")])
    with pytest.raises(RateLimited):
        Exec(ask)
    with pytest.raises(PermanentError, match="no line for call 2"):
        Exec(ask)


def test_a_schema_is_closed_for_strict_decoders_where_it_can_be():
    assert closed(Review, all_required=True)["properties"]["findings"]["items"] == {
        "type": "object",
        "properties": {"line": {"type": "integer"}, "level": {"enum": ["high", "low"], "type": "string"}},
        "required": ["line", "level"],
        "additionalProperties": False,
    }
    assert [closed(kind, all_required=True) for kind in (Tree, dict[str, int], list[int])] == [None] * 3
    assert json_schema(Tree)["type"] == "object" and "Tree" in json_schema(Tree)["$defs"]
