"""What each API is sent, and what servers really send back."""

import json
import mimetypes

import msgspec
import pytest

from taktio import Exec, handle, http
from taktio.agents import (
    Agent,
    Anthropic,
    Ask,
    ContextOverflow,
    Media,
    Message,
    OpenAI,
    PermanentError,
    Prices,
    RateLimited,
    ReasoningDelta,
    Restart,
    TextDelta,
    ToolCall,
    ToolError,
    TransientError,
    TruncatedStream,
    Usage,
)
from taktio.agents.pricing import cost_of
from taktio.agents.providers.chat import ChatCompletions
from taktio.durable import Approval, Parked, Retry, Store
from tests.agents.standin import StandIn, completion, message_stream, response, stream, text_block
from tests.agents.test_http_providers import KEY, delta, double, failure

IMAGE, PAPER = Media(b"png", "image/png"), Media(b"pdf", name="a.pdf")
CALL = {"id": "a", "type": "function", "function": {"name": "double", "arguments": '{"n": 2}'}}
SIGNED = {"extra_content": {"google": {"thought_signature": "sig"}}}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [{"text": "Hm."}], "encrypted_content": "secret"},
    {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary"}
    | {"content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "double", "arguments": '{"n": 2}'},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "one"},
    {"type": "text", "text": "Wait.", "citations": [{"type": "char_location"}]},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "2"}},
    {"type": "redacted_thinking", "data": "two"},
    {"type": "tool_use", "id": "a", "name": "double", "input": {"n": 2}},
]
DONE = {
    "chat": completion("4"),
    "responses": response({"output": [{"type": "message", "content": [{"text": "4"}]}]}),
    "messages": response({"content": [{"type": "text", "text": "4"}]}),
}


@pytest.fixture(scope="module")
def shared_server():
    with StandIn() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.script.clear()
    shared_server.requests.clear()
    return shared_server


def model(server, api, *script, name="m", **options):
    server.script += script
    if api == "messages":
        return Anthropic(name, base_url=server.url, api_key=KEY, **options)
    return OpenAI(name, api=api, base_url=server.url, api_key=KEY, **options)


def said(**message):
    return response({"choices": [{"message": message, "finish_reason": "stop"}]})


def sent(server, api, prompt="?", provider={}, **options):  # noqa: B006
    Exec(Ask(model(server, api, DONE[api], **provider), prompt, **options))
    return server.requests[-1].body


def chat_turn(**fields):
    message = {"role": "assistant", "content": None, "tool_calls": [CALL], **fields}
    return "chat", said(**message), [message]


MISTRAL = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    {"type": "text", "text": "So."},
]
TURNS = {
    "deepseek": chat_turn(reasoning_content="Hm."),
    "deepseek with no thoughts": chat_turn(reasoning_content=""),
    "gemini": chat_turn(tool_calls=[CALL | SIGNED, CALL | {"id": "b"}]),
    "openrouter": chat_turn(
        reasoning="Hm.", reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}]
    ),
    "mistral": chat_turn(content=MISTRAL),
    "responses": ("responses", response({"output": ITEMS}), ITEMS),
    "anthropic": ("messages", response({"content": BLOCKS}), [{"role": "assistant", "content": BLOCKS}]),
}


@pytest.mark.parametrize(("api", "turn", "expected"), TURNS.values(), ids=TURNS)
def test_a_turn_goes_back_unchanged_through_a_journal_and_json(server, tmp_path, api, turn, expected):
    agent, store = (
        Agent(model(server, api, turn, DONE[api], DONE[api]), tools=[double]),
        Store(tmp_path / "db"),
    )

    async def pause(ask):
        return await ask if len(ask.messages) == 1 or await Approval("Go on?") else None

    async def program():
        return msgspec.json.encode((await handle(agent.run("?"), {Ask: pause})).messages)

    with pytest.raises(Parked):
        Exec(store.run("r", program))
    store.approve("r")
    Exec(agent.run("More", history=json.loads(Exec(store.run("r", program)))))
    for request in server.requests[1:]:
        assert (request.body.get("messages") or request.body["input"])[1 : 1 + len(expected)] == expected
    assert len(server.requests) == 3


@pytest.mark.parametrize("source", ["deepseek", "gemini", "responses", "anthropic"])
def test_what_one_provider_wrote_for_itself_goes_to_no_other(server, source):
    api, turn, _ = TURNS[source]
    history = [Message("user", "?"), Exec(Ask(model(server, api, turn), "?")).message]
    requests = []
    for other in (OpenAI("n", base_url="http://other.invalid", api=each) for each in ("chat", "responses")):
        refuse = {http.Request: lambda op: requests.append(op.content) or http.Response(400, {}, b"")}
        failure(handle(Ask(other, history), refuse))
    assert not any(word in b"".join(requests) for word in (b"Hm.", b"sig", b"secret", b"ws_1", b"fc_1"))
    assert all(b"double" in each for each in requests)


def test_streamed_reasoning_is_put_together(server):
    def detail(**fields):
        return delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **fields}])

    pieces = [detail(text="H"), detail(text="m."), detail(text="", signature="s")]
    raw = stream(*pieces, delta(tool_calls=[CALL | SIGNED]), delta("tool_calls"))
    Exec(Agent(model(server, "chat", raw, DONE["chat"]), tools=[double], on_text=len).run("?"))
    turn = server.requests[1].body["messages"][1]
    assert turn["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Hm.", "signature": "s"}
    ]
    assert turn["tool_calls"] == [CALL | SIGNED]


def test_a_streamed_response_is_read_from_its_items(server):
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}
    raw = stream(
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm."},
        {"type": "response.output_text.delta", "delta": "Wait."},
        *[
            {"type": "response.output_item.done", "output_index": i, "item": each}
            for i, each in enumerate(ITEMS)
        ],
        {"type": "response.completed", "response": {"output": [], "usage": usage}},
    )
    agent = Agent(model(server, "responses", raw, DONE["responses"]), tools=[double], reasoning="low")

    async def program():
        return [event async for event in agent.stream("?")]

    call = ToolCall("a", "double", '{"n": 2}')
    assert Exec(program())[:4] == [ReasoningDelta("Hm."), TextDelta("Wait."), Usage(9, 2, 4), call]
    body = server.requests[1].body
    assert body["input"][1:] == [*ITEMS, {"type": "function_call_output", "call_id": "a", "output": "4"}]
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


def test_a_response_that_did_not_finish_says_so(server):
    def ask(raw):
        return Ask(model(server, "responses", raw), "?", on_text=len)

    cut = {"output": [], "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    assert Exec(ask(response(cut))).stop_reason == "length"
    at_the_limit = response({"output": [], "status": "completed", "usage": {"output_tokens": 3}})
    assert Exec(Ask(model(server, "responses", at_the_limit), "?", max_tokens=3)).stop_reason == "length"
    failed = {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "oops"}}}
    assert type(failure(ask(stream(failed)))) is TransientError
    assert type(failure(ask(stream({"type": "error", "code": "rate_limit_exceeded"})))) is RateLimited
    assert type(failure(ask(stream({"type": "response.output_text.delta", "delta": "a"})))) is TruncatedStream


def test_images_and_pdfs_go_in_each_apis_own_form(server):
    calls = ToolCall("a", "draw"), ToolCall("b", "draw")
    results = [Message("tool", [IMAGE], tool_call_id="a"), Message("tool", "none", tool_call_id="b")]
    history = [Message("user", ["Look", IMAGE, PAPER]), Message("assistant", "", calls), *results]
    history = json.loads(msgspec.json.encode(history))
    image, paper = (
        "data:image/png;base64,cG5n",
        {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"},
    )

    chat = sent(server, "chat", history)["messages"]
    assert [message["role"] for message in chat] == ["user", "assistant", "tool", "tool", "user"]
    assert chat[0]["content"][1:] == [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "file", "file": paper},
    ]
    assert chat[4]["content"][1] == chat[0]["content"][1]

    items = sent(server, "responses", history)["input"]
    assert items[0]["content"][2] == {"type": "input_file", **paper}
    assert items[3]["output"] == [{"type": "input_image", "image_url": image, "detail": "auto"}]

    turns = sent(server, "messages", history)["messages"]
    assert [block["type"] for block in turns[0]["content"]] == ["text", "image", "document"]
    source = {"type": "base64", "media_type": "image/png", "data": "cG5n"}
    assert turns[2]["content"][0]["content"] == [{"type": "image", "source": source}]


def test_a_message_of_parts_is_still_text(tmp_path):
    message = Message("user", ["Is ", IMAGE, "a cat?"])
    assert (message.content, message.parts) == ("Is a cat?", ["Is ", IMAGE, "a cat?"])
    assert msgspec.structs.replace(message, content="Is it a dog?").parts == ["Is ", IMAGE, "it a dog?"]
    assert Message("user", ["Hi"]) == Message("user", "Hi")
    (tmp_path / "a.pdf").write_bytes(b"pdf")
    assert Media.from_file(tmp_path / "a.pdf") == PAPER
    with pytest.raises(ValueError, match="an image or a PDF, not text/plain"):
        Media(b"hi", name="a.txt")


def test_one_reasoning_setting_serves_every_api(server):
    assert sent(server, "chat", reasoning="high")["reasoning_effort"] == "high"
    assert sent(server, "responses", provider={"reasoning": "low"})["reasoning"] == {"effort": "low"}
    assert sent(server, "messages", reasoning="none")["thinking"] == {"type": "disabled"}
    for name in ("claude-opus-4-6", "claude-sonnet-5"):
        body = sent(server, "messages", provider={"name": name}, reasoning="high")
        assert (body["thinking"]["type"], body["output_config"]) == ("adaptive", {"effort": "high"})
    for name in ("claude-haiku-4-5", "claude-sonnet-4-20250514", "claude-3-7-sonnet-latest"):
        body = sent(server, "messages", provider={"name": name}, reasoning="high", max_tokens=4000)
        assert body["thinking"] == {"type": "enabled", "budget_tokens": 3000}
    with pytest.raises(ValueError, match="reasoning must be one of"):
        Ask(model(server, "chat"), "?", reasoning=True)


def test_anthropic_caches_the_prompt_unless_told_not_to(server):
    body = sent(server, "messages", system="S")
    assert "cache_control" in body["system"][0] and "cache_control" in body["messages"][0]["content"][0]
    assert "cache_control" not in str(sent(server, "messages", provider={"cache": False}, system="S"))


def test_a_paused_turn_goes_on(server):
    paused = response({"content": BLOCKS[1:3], "stop_reason": "pause_turn"})
    result = Exec(Agent(model(server, "messages", paused, DONE["messages"])).run("?"))
    assert server.requests[1].body["messages"][-1] == {"role": "assistant", "content": BLOCKS[1:3]}
    assert [message.content for message in result.messages] == ["?", "Wait.", "4"]


def test_thinking_over_a_history_that_has_changed_is_left_out(server):
    history = [
        Message("user", "edited"),
        Message("assistant", "A", thinking=(BLOCKS[0],)),
        Message("user", "?"),
    ]
    stale = response(
        {"error": {"message": "messages.1.content.0: Invalid `signature` in `thinking` block"}}, 400
    )
    assert Exec(Ask(model(server, "messages", stale, DONE["messages"]), history)).text == "4"
    assert server.requests[1].body["messages"][1]["content"] == [{"type": "text", "text": "A"}]
    assert failure(Ask(model(server, "messages", stale, stale), history)).status == 400


def test_an_error_result_is_never_empty(server):
    async def double(n: int):
        raise ToolError

    Exec(
        Agent(model(server, "messages", response({"content": BLOCKS}), DONE["messages"]), tools=[double]).run(
            "?"
        )
    )
    assert server.requests[1].body["messages"][2]["content"][0]["content"].strip()


def test_options_add_to_the_agents_tools_and_settings(server):
    options = {"tools": [{"type": "web_search"}], "reasoning": {"summary": "auto"}}
    Exec(
        Agent(
            model(server, "responses", DONE["responses"], options=options), tools=[double], reasoning="low"
        ).run("?")
    )
    body = server.requests[0].body
    assert [each["type"] for each in body["tools"]] == ["function", "web_search"]
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert "replace the agent's tools" in str(
        failure(Agent(model(server, "chat", options={"tools": None}), tools=[double]).run("?"))
    )
    with pytest.raises(ValueError, match="options cannot set 'messages'"):
        model(server, "chat", options={"messages": []})


def test_streams_as_servers_really_send_them(server):
    def read(*events):
        heard = []
        reply = Exec(Ask(model(server, "chat", stream(*events, "[DONE]")), "?", on_text=heard.append))
        assert "".join(heard) == reply.text
        return reply

    assert read(delta(content=MISTRAL), delta(content=None, tool_calls=None)).text == "So."
    assert read(delta(content="a\ud83d"), delta(content="\ude00b\ude00")).text == "a😀b\ufffd"
    choices = [
        {"choices": [{"index": i, "delta": {"content": text}}]} for i, text in [(0, "Y"), (1, "N"), (0, "es")]
    ]
    assert read(*choices).text == "Yes"
    late = [
        {"index": 0, "id": "a"},
        {"index": 0, "function": {"name": "f"}},
        {"index": 0, "function": {"arguments": "[]"}},
    ]
    assert read(*[delta(tool_calls=[each]) for each in late]).tool_calls == (ToolCall("a", "f", "[]"),)
    apart = {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 1015}}
    assert read(delta(content="a"), apart).usage == Usage(10, 1005)


def test_nulls_and_lone_surrogates_are_taken_both_ways(server):
    raw = response(
        {"content": [{"type": "text", "text": "a\ud83d", "citations": None}], "usage": None, "model": None}
    )
    assert Exec(Ask(model(server, "messages", raw), "b\udc80")).text == "a\ufffd"
    assert server.requests[0].body["messages"][0]["content"][0]["text"] == "b\ufffd"


def test_the_cause_inside_a_gateways_error_is_found(server):
    upstream = json.dumps({"type": "error", "error": {"message": "prompt is too long"}})
    wrapped = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": upstream}}}
    error = failure(Ask(model(server, "chat", response(wrapped, 400)), "?"))
    assert type(error) is ContextOverflow and "Provider returned error: prompt is too long" in str(error)
    assert str(
        failure(Ask(model(server, "chat", response([{"error": {"message": "No."}}], 400)), "?"))
    ).endswith("400: No.")


def test_a_bad_tool_call_is_asked_again_and_a_hopeless_refusal_is_not(server):
    bad = response({"error": {"code": "tool_use_failed"}}, 400)
    assert Exec(Ask(model(server, "chat", bad, DONE["chat"]), "?")).text == "4"
    assert isinstance(failure(Ask(model(server, "chat", bad, bad), "?")), TransientError)
    hopeless = response({}, 529, x_should_retry="false")
    assert type(failure(Ask(model(server, "messages", hopeless), "?"))) is PermanentError


def test_a_long_timeout_is_not_cut_short_by_the_requests_own(server):
    limits = []
    note = {http.Request: lambda op: limits.append(op.timeout.read) or op}
    for seconds in (None, 3600):
        Exec(handle(Ask(model(server, "chat", DONE["chat"]), "?", timeout=seconds).perform(), note))
    assert limits == [600, None]


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_the_environments_key_goes_to_no_other_host(server, kind, monkeypatch):
    monkeypatch.setenv(f"{kind.name.upper()}_API_KEY", KEY)
    monkeypatch.setenv(f"{kind.name.upper()}_BASE_URL", "http://127.0.0.1:1")
    server.script.append(response({}, 401))
    assert "pass api_key=" in str(failure(Ask(kind("m", base_url=server.url), "?")))
    assert KEY not in str(server.requests[0].headers)


def test_a_retry_voids_the_text_so_far(server):
    broken, whole = (
        stream(delta(content="It is ")),
        stream(delta(content="It is "), delta("stop", content="4")),
    )
    heard = []
    agent = Agent(model(server, "chat", broken, whole), on_text=heard.append)

    async def program():
        return [event async for event in agent.stream("?")]

    events = Exec(handle(program(), {Ask: Retry(base=0).run}))
    assert list(map(type, events[:4])) == [TextDelta, Restart, TextDelta, TextDelta]
    assert list(map(type, heard)) == [str, Restart, str, str]


def test_a_stream_that_broke_is_charged_by_an_estimate(server):
    prices = Prices(input=1e6, output=1e6)
    chat = model(server, "chat", stream(delta(content="four" * 100)), prices=prices)
    error = failure(Ask(chat, ["for " * 1000, Media(bytes(1 << 20), "image/png")], on_text=len))
    assert 2600 < error.tokens == error.cost < 2700
    raw = message_stream(text_block("four" * 100)).replace(b"message_stop", b"message_lost")
    error = failure(Ask(model(server, "messages", raw), "?", on_text=len))
    assert error.tokens == 200 and error.cost > 0  # At the price of the model that the stream named.


def test_list_prices_are_those_of_genai_prices(server):
    import genai_prices

    for name, url in [
        ("claude-sonnet-4-5", "https://api.anthropic.com"),
        ("gpt-4o", "https://api.openai.com/v1"),
    ]:
        for size in (1000, 200_000, 200_001):
            usage = Usage(size, 70, 300, 200 * ("claude" in name))
            theirs = genai_prices.Usage(**msgspec.structs.asdict(usage))
            expected = genai_prices.calc_price(theirs, name, provider_api_url=url).total_price
            assert cost_of(usage, name, url) == pytest.approx(float(expected))
    assert (
        Exec(Ask(model(server, "chat", completion("a"), name="gpt-4o"), "?")).cost
        == cost_of(Usage(100, 7), "gpt-4o")
        > 0
    )
    assert cost_of(Usage(1, 1), "deepseek-chat", "https://api.deepseek.com") > 0
    assert cost_of(Usage(1, 1), "deepseek-chat", server.url) is None


@pytest.mark.parametrize("on_text", [None, len])
def test_a_choice_may_hold_both_a_message_and_a_delta(server, on_text):
    def choice(so_far, piece):
        return {"choices": [{"message": {"content": so_far}, "delta": {"content": piece}}]}

    pieces = stream(choice("One", "One"), choice("One two", " two"), "[DONE]")
    provider = model(server, "chat", pieces if on_text else response(choice("One two", "")))
    assert Exec(Ask(provider, "Count.", on_text=on_text)).text == "One two"


def test_items_lose_their_ids_if_the_reasoning_before_them_cannot_go_back(server):
    unencrypted = {"type": "reasoning", "id": "rs_1", "summary": []}
    first = response({"output": [unencrypted, ITEMS[1], ITEMS[3]]})
    Exec(Agent(model(server, "responses", first, DONE["responses"]), tools=[double]).run("Double 2."))
    _, text, call, _ = server.requests[1].body["input"]
    assert "id" not in text and "id" not in call
    assert (text["phase"], call["call_id"]) == ("commentary", "a")


def test_a_gateway_may_end_a_stream_of_messages_with_done(server):
    piece = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "4"}}
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    provider = model(server, "messages", stream(piece, ending, "[DONE]"), stream(piece, "[DONE]"))
    assert Exec(Ask(provider, "2 + 2?", on_text=len)).text == "4"
    with pytest.raises(TruncatedStream):
        Exec(Ask(provider, "2 + 2?", on_text=len))


def test_calls_that_came_with_no_id_get_one_of_their_own_in_each_turn(server):
    turn = completion(calls=[(None, "double", '{"n": 2}')])
    result = Exec(Agent(model(server, "chat", turn, turn, DONE["chat"]), tools=[double]).run("Twice."))
    assert len({call.id for message in result.messages for call in message.tool_calls}) == 2


def test_a_webp_image_is_known_without_the_systems_table_of_types(monkeypatch):
    monkeypatch.setattr(mimetypes, "_db", mimetypes.MimeTypes())
    assert Media(b"webp", name="chart.webp").media_type == "image/webp"


def ended(api, reason, **message):
    if api == "messages":
        return response({"content": BLOCKS[-1:], "stop_reason": reason, "usage": {"output_tokens": 7}})
    return response(
        {"choices": [{"message": message, "finish_reason": reason}], "usage": {"total_tokens": 7}}
    )


@pytest.mark.parametrize(
    ("api", "reason"),
    [
        ("chat", "function_call_filter: MALFORMED_FUNCTION_CALL"),
        ("chat", "tool_calls"),
        ("messages", "schema_enforcement_failed"),
    ],
)
def test_a_reply_that_ends_in_a_bad_call_is_paid_for_and_asked_again(server, api, reason):
    reply = Exec(Ask(model(server, api, ended(api, reason), ended(api, "stop", content="4")), "?"))
    assert len(server.requests) == 2 and reply.usage.total_tokens == 14
    error = failure(Ask(model(server, api, *[ended(api, reason)] * 2), "?"))
    assert isinstance(error, TransientError) and error.tokens == 14


def test_no_other_ending_passes_for_a_finished_answer(server):
    for reason in ("content_filter: PROHIBITED_CONTENT", "SAFETY"):
        assert Exec(Ask(model(server, "chat", ended("chat", reason)), "?")).stop_reason == "refusal"
    for api, answer in ("messages", ended("messages", "server_timeout")), ("chat", response({"choices": []})):
        assert type(failure(Ask(model(server, api, answer), "?"))) is TruncatedStream
    compacted = response(
        {"content": [{"type": "compaction", "content": "So far."}], "stop_reason": "compaction"}
    )
    assert Exec(Agent(model(server, "messages", compacted, DONE["messages"])).run("?")).text == "4"


@pytest.mark.parametrize(
    ("content", "usage"),
    [
        (None, {"completion_tokens": 9.0, "completion_tokens_details": {"reasoning_tokens": 9}}),
        (None, {"prompt_tokens": 1, "completion_tokens": 0, "total_tokens": 10}),
        ("<think>Hm.</think>\n", None),
    ],
)
def test_thinking_that_is_hidden_or_in_the_text_is_no_answer(server, content, usage):
    silent = response({"choices": [{"message": {"content": content}}], "usage": usage})
    answer = said(content="<think>Hm.</think>4")
    assert Exec(Agent(model(server, "chat", silent, answer)).run("?")).text.endswith("4")
    assert server.requests[-1].body["messages"][1]["content"]  # Servers refuse an empty turn.


def test_two_calls_never_share_an_id(server):
    first, second = Exec(Ask(model(server, "chat", said(tool_calls=[CALL, CALL])), "?")).tool_calls
    assert first.id == "a" != second.id


def test_another_models_calls_can_go_to_deepseek_and_gemini():
    history = [Message("assistant", [ToolCall("a", "f")]), Message("tool", "4", tool_call_id="a")]

    def turn_sent_to(host, name):
        provider = OpenAI(name, base_url="http://127.0.0.1:1", api_key=KEY)
        return ChatCompletions(provider, Ask(provider, history), host, False).body(history)["messages"][0]

    assert turn_sent_to("api.deepseek.com", "m")["reasoning_content"] == ""
    (call,) = turn_sent_to("generativelanguage.googleapis.com", "gemini-m")["tool_calls"]
    assert call["extra_content"] == {"google": {"thought_signature": "skip_thought_signature_validator"}}


def test_the_newest_claudes_have_room_to_think_and_can_be_told_not_to(server):
    newest = {"name": "claude-sonnet-5-5"}
    assert sent(server, "messages", provider=newest)["max_tokens"] > sent(server, "messages")["max_tokens"]
    assert sent(server, "messages", provider=newest, reasoning="none")["thinking"] == {
        "type": "between_tools"
    }


def test_a_spending_limit_is_not_waited_for(server):
    capped = response({"error": {"code": "project_spend_limit_exceeded"}}, 429)
    assert type(failure(Ask(model(server, "chat", capped), "?"))) is PermanentError
