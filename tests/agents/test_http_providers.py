import socket
import time
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest

from taktio import Exec, handle, http
from taktio.agents import (
    Agent,
    Anthropic,
    Ask,
    ContextOverflow,
    Message,
    ModelError,
    OpenAI,
    PermanentError,
    Prices,
    RateLimited,
    ToolCall,
    TransientError,
    TruncatedStream,
    Usage,
)
from tests.agents.standin import StandIn, completion, message_stream, response, stream, text_block, tool_block

KEY = "dummy-key-123456"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


def capture(name):
    """A real llama.cpp server's response."""
    return Path(__file__).with_name("captures").joinpath(f"{name}.http").read_bytes()


def ask(kind, server, raw, prompt="?", **options):
    server.script.append(raw)
    return Ask(kind("m", base_url=server.url, api_key=KEY), prompt, **options)


def failure(program):
    with pytest.raises(ModelError) as caught:
        Exec(program)
    return caught.value


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


async def double(n: int) -> int:
    return 2 * n


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_a_real_stream_is_read(kind, server, host):
    heard = []
    reply = host(ask(kind, server, capture(f"{kind.name}_stream_text"), on_text=heard.append))
    assert reply.text.startswith("The capital of France is") and reply.text == "".join(heard)
    assert len(heard) == 48
    assert (reply.usage, reply.stop_reason, reply.model) == (Usage(16, 48, 15), "length", "smol")


def test_a_real_streamed_tool_call_is_put_together(server):
    reply = Exec(ask(OpenAI, server, capture("openai_stream_tool_call"), on_text=print))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("get_weather", '{"city": "Paris"}')
    ]


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_a_stream_cut_anywhere_raises(kind, server):
    whole = capture(f"{kind.name}_stream_text")
    for cut in range(200, len(whole) - 40, 331):
        assert type(failure(ask(kind, server, whole[:cut], on_text=len))) is TruncatedStream


def test_a_stream_that_ends_cleanly_but_early_raises(server):
    for kind, raw in [
        (OpenAI, stream(delta(content="half"))),
        (OpenAI, stream("[DONE]")),
        (Anthropic, stream({"type": "message_start", "message": {}})),
    ]:
        assert type(failure(ask(kind, server, raw, on_text=len))) is TruncatedStream


def test_streams_keep_their_connection(server):
    for _ in range(2):
        Exec(ask(OpenAI, server, stream(delta("stop", content="a"), "[DONE]"), on_text=len))
        Exec(ask(Anthropic, server, message_stream(text_block("a")), on_text=len))
    assert len({request.peer for request in server.requests}) == 1


def test_parallel_calls_are_kept_apart_whatever_their_indexes(server):
    def call(index, id=None, **function):
        return delta(tool_calls=[{"index": index, "id": id, "function": function}])

    interleaved = [
        call(0, "a", name="f"),
        call(1, "b", name="g"),
        call(0, arguments="{}"),
        call(1, arguments="[]"),
    ]
    all_zero = [call(0, "a", name="f", arguments={}), call(0, "b", name="g", arguments="[]")]
    for events in (interleaved, all_zero):
        reply = Exec(ask(OpenAI, server, stream(*events, delta("stop")), on_text=len))
        assert reply.tool_calls == (ToolCall("a", "f", "{}"), ToolCall("b", "g", "[]"))
        assert reply.stop_reason == "tool_calls"


def test_an_agent_speaks_chat_completions(server, run):
    server.script += [
        completion(calls=[("a", "double", '{"n": 2}'), ("b", "double", "{oops")]),
        completion("4"),
    ]
    provider = OpenAI(
        "m", base_url=f"{server.url}/v1/", api_key=KEY, options={"seed": 1}, prices=Prices(input=1, output=2)
    )
    result = run(Agent(provider, system="Be brief.", tools=[double], max_tokens=9).run("2?"))
    assert (result.text, result.usage, result.cost) == ("4", Usage(200, 14), pytest.approx(228e-6))
    request = server.requests[1]
    assert (request.path, request.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (request.body["seed"], request.body["max_tokens"]) == (1, 9)
    assert request.body["tools"][0]["function"]["parameters"]["required"] == ["n"]
    system, _, assistant, good, bad = request.body["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == ['{"n": 2}', "{}"]
    assert good == {"role": "tool", "tool_call_id": "a", "content": "4"}
    assert bad["content"].startswith("Error: bad arguments")


def test_an_agent_speaks_messages_and_returns_its_thinking(server):
    thinking = [
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": "hm"},
        {"type": "signature_delta", "signature": "sig"},
    ]
    calls = [tool_block("double", {"n": 2}, "a"), tool_block("triple", {}, "b")]
    server.script.append(message_stream(thinking, text_block(), *calls, stop="tool_use"))
    server.script.append(response({"content": [{"type": "text", "text": "4"}], "usage": {"input_tokens": 5}}))
    heard = []
    agent = Agent(
        Anthropic("m", base_url=server.url, api_key=KEY), system="S", tools=[double], on_text=heard.append
    )
    result = Exec(agent.run("2?"))
    assert (result.text, heard, result.usage) == ("4", ["4"], Usage(105, 7))
    request = server.requests[1]
    assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", KEY)
    _, assistant, results = request.body["messages"]
    assert assistant["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "tool_use", "id": "a", "name": "double", "input": {"n": 2}},
        {"type": "tool_use", "id": "b", "name": "triple", "input": {}},
    ]
    assert [(r["tool_use_id"], r["is_error"]) for r in results["content"]] == [("a", False), ("b", True)]


def test_a_schema_goes_in_each_api_s_own_field(server):
    assert Exec(ask(OpenAI, server, completion('{"n": 1}'), schema=SCHEMA)).output == {"n": 1}
    raw = response({"content": [{"type": "text", "text": '{"n": 2}'}]})
    assert Exec(ask(Anthropic, server, raw, schema=SCHEMA)).output == {"n": 2}
    openai, anthropic = (request.body for request in server.requests)
    assert openai["response_format"]["json_schema"]["schema"] == SCHEMA
    assert anthropic["output_config"]["format"]["schema"]["properties"] == {"n": {"type": "integer"}}
    assert '"minimum":1' in anthropic["system"][0]["text"]


def test_a_cost_from_the_server_is_used(server):
    assert Exec(ask(OpenAI, server, completion("a", usage={"cost": 0.25}))).cost == 0.25
    assert Exec(ask(OpenAI, server, completion("a"))).cost is None


@pytest.mark.parametrize("on_text", [None, len])
@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (429, {"code": "rate_limit_exceeded"}, RateLimited),
        (429, {"type": "insufficient_quota", "code": "insufficient_quota"}, PermanentError),
        (
            429,
            {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
            PermanentError,
        ),
        (400, {"code": "context_length_exceeded"}, ContextOverflow),
        (400, {"type": "invalid_request_error", "message": "prompt is too long: 9 > 8"}, ContextOverflow),
        (400, {"message": "rate limit, overloaded, try again"}, PermanentError),
        (401, {"type": "authentication_error"}, PermanentError),
        (404, "model not found", PermanentError),
        (408, None, TransientError),
        (529, {"type": "overloaded_error"}, TransientError),
    ],
)
def test_errors_are_classed_by_status_and_code(server, status, error, expected, on_text):
    found = failure(ask(OpenAI, server, response({"error": error}, status), on_text=on_text))
    assert (type(found), found.status) == (expected, status)


@pytest.mark.parametrize(
    ("kind", "raw", "expected"),
    [
        (OpenAI, capture("openai_error_context"), ContextOverflow),
        (OpenAI, stream(delta(content="a"), {"error": {"code": 503, "message": "busy"}}), TransientError),
        (Anthropic, stream({"type": "error", "error": {"type": "overloaded_error"}}), TransientError),
        (Anthropic, stream({"type": "error", "error": {"type": "rate_limit_error"}}), RateLimited),
        (OpenAI, response({"error": {"code": 429}}), RateLimited),
        (OpenAI, response(b"<html>Bad gateway</html>", 502, "text/html"), TransientError),
        (OpenAI, response(b"<html>Sign in</html>", 200, "text/html"), PermanentError),
        (OpenAI, response({"content": []}), PermanentError),
        (Anthropic, completion("the other API"), PermanentError),
        (OpenAI, stream("{not json"), PermanentError),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_other_failures_are_typed(server, kind, raw, expected):
    assert type(failure(ask(kind, server, raw, on_text=len))) is expected


def test_a_reply_that_talks_of_errors_is_not_one(server):
    text = "429 rate_limit_error: prompt is too long"
    assert Exec(ask(OpenAI, server, completion(text))).text == text


def test_retry_times_are_read_in_each_form(server):
    def retry_after(**headers):
        return failure(ask(Anthropic, server, response({}, 429, **headers))).retry_after

    assert retry_after(retry_after="7") == 7
    assert retry_after(retry_after="7", retry_after_ms="250") == 0.25
    assert 500 < retry_after(retry_after=formatdate(time.time() + 600, usegmt=True)) <= 600
    assert [retry_after(retry_after="soon"), retry_after(retry_after="nan"), retry_after()] == [None] * 3


def test_a_server_that_is_down_or_stalled_is_transient():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        provider = OpenAI("m", base_url=f"http://127.0.0.1:{ours.getsockname()[1]}", api_key=KEY)
        assert type(failure(Ask(provider, "?"))) is TransientError
        ours.listen()
        assert type(failure(Ask(provider, "?", timeout=0.05))) is TransientError


def test_a_key_that_the_server_repeats_stays_out_of_the_error(server):
    error = failure(ask(OpenAI, server, response({"error": {"message": f"bad key {KEY}\x1b[2J"}}, 401)))
    shown = "".join(traceback.format_exception(error))
    assert KEY not in shown and "\x1b" not in shown and "OPENAI_API_KEY" in shown


def test_the_environment_is_read_at_each_call(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    op = Ask(OpenAI("m", base_url=server.url), [Message("user", "?")])
    server.script += [completion("a")] * 2
    Exec(op)
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    Exec(op)
    assert [request.headers["authorization"] for request in server.requests] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_a_missing_key_is_named_and_nothing_is_sent(kind, server, monkeypatch):
    monkeypatch.setattr(kind, "_home", server.url)
    error = failure(Ask(kind("m", base_url=server.url), "?"))
    assert f"set {kind.name.upper()}_API_KEY, or pass api_key=" in str(error) and not server.requests


def test_the_request_is_an_operation_that_handlers_see(server):
    canned = http.Response(200, {}, b'{"choices": [{"message": {"content": "canned"}}]}')
    assert Exec(handle(ask(OpenAI, server, b""), {http.Request: lambda op: canned})).text == "canned"


def test_a_repair_round_constrains_a_server_that_the_first_round_could_not(server):
    server.script += [completion("It is one."), completion('{"n": 1}')]
    server.script += [
        message_stream(text_block("One.")),
        message_stream(text_block('{"n": 1}')),
    ]
    for kind in (OpenAI, Anthropic):
        agent = Agent(kind("m", base_url=server.url, api_key=KEY), tools=[double], schema=SCHEMA, on_text=len)
        result = Exec(agent.run("?"))
        assert (result.output, result.turns, result.usage) == ({"n": 1}, 1, Usage(200, 14))
    fields = [
        {"tools", "response_format", "output_config"} & set(request.body) for request in server.requests
    ]
    assert fields == [{"tools"}, {"response_format"}, {"tools"}, {"tools", "output_config"}]


@pytest.mark.parametrize("on_text", [None, len])
def test_a_call_survives_a_kept_connection_that_the_server_drops(server, on_text):
    Exec(ask(OpenAI, server, completion("first")))
    server.script.append(b"")
    assert Exec(ask(OpenAI, server, completion("second"), on_text=on_text)).text == "second"
    first, dropped, again = (request.peer for request in server.requests)
    assert first == dropped != again


@pytest.mark.parametrize(
    "raw",
    [
        stream(delta(content="Half"), delta("abort"), "[DONE]"),
        response({"choices": [{"message": {"content": "Half"}, "finish_reason": "abort"}]}),
        response(b'{"choices": [{"message": {"content": "Half'),
        response(b"\n \n"),
    ],
)
def test_a_reply_that_the_server_gave_up_on_is_truncated(server, raw):
    assert type(failure(ask(OpenAI, server, raw, on_text=len))) is TruncatedStream


def test_a_paused_turn_is_not_called_finished(server):
    raw = message_stream(text_block("Half"), stop="pause_turn")
    assert Exec(ask(Anthropic, server, raw, on_text=len)).stop_reason == "length"


def test_a_key_in_the_url_stays_out_of_the_error(server):
    server.script.append(lambda request: response(f"Cannot POST {request.path}".encode(), 404))
    error = failure(Ask(OpenAI("m", base_url=f"{server.url}?key={KEY}", api_key=""), "?"))
    assert "/chat/completions?key=[key]" in str(error)


@pytest.mark.parametrize("error", [http.ConnectError("mine"), TimeoutError("mine")])
def test_a_listener_s_own_error_is_not_taken_for_the_model_s(server, error):
    def listen(text):
        raise error

    with pytest.raises(type(error), match=r"^mine$"):
        Exec(ask(OpenAI, server, stream(delta("stop", content="Hi")), on_text=listen, timeout=60))
