"""Each kind of model call, made with its vendor's SDK, is recorded and replayed."""

import asyncio
import zlib
from pathlib import Path

import anthropic
import httpx2
import openai
import pydantic
import pytest
from google import genai

from taktio import Exec, http
from taktio.durable import Approval, Retry, step
from taktio.durable.codec import Codec
from taktio.durable.sqlite import nested, tables
from tests.durable import stand_in
from tests.durable.stand_in import KEY, TOKENS, model_server
from tests.durable.support import park

QUESTION = "Tell me of marmalade recipes for apples"
MESSAGES = [{"role": "user", "content": QUESTION}]
GPT, CLAUDE, GEMINI = {"model": "gpt-4o"}, {"model": "claude-sonnet-4-5"}, {"model": "gemini-2.5-flash"}


def with_openai(url):
    return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http.Httpx2Client(), max_retries=1)


def with_blocking_openai(url):
    client = httpx2.Client(transport=http.Httpx2Transport())
    return openai.OpenAI(base_url=url, api_key=KEY, http_client=client)


def with_anthropic(url):
    return anthropic.AsyncAnthropic(base_url=url[:-3], api_key=KEY, http_client=http.Httpx2Client())


def with_gemini(url):
    options = {"base_url": url[:-3], "httpx_async_client": http.HttpxClient()}
    return genai.Client(api_key=KEY, vertexai=False, http_options=options)


async def chat(url):
    return await with_openai(url).chat.completions.create(**GPT, messages=MESSAGES)


async def chat_stream(url):
    stream = await with_openai(url).chat.completions.create(**GPT, messages=MESSAGES, stream=True)
    return [chunk async for chunk in stream]


async def blocking_chat(url):
    return with_blocking_openai(url).chat.completions.create(**GPT, messages=MESSAGES)


async def blocking_chat_stream_on_a_thread(url):
    create = with_blocking_openai(url).chat.completions.create
    return await asyncio.to_thread(lambda: list(create(**GPT, messages=MESSAGES, stream=True)))


async def responses(url):
    return await with_openai(url).responses.create(**GPT, input=QUESTION)


async def responses_stream(url):
    async for event in await with_openai(url).responses.create(**GPT, input=QUESTION, stream=True):
        if event.type == "response.completed":
            return event.response


async def messages(url):
    return await with_anthropic(url).messages.create(**CLAUDE, max_tokens=99, messages=MESSAGES)


async def messages_stream(url):
    async with with_anthropic(url).messages.stream(**CLAUDE, max_tokens=99, messages=MESSAGES) as stream:
        return await stream.get_final_message()


async def gemini(url):
    client = with_gemini(url)
    reply = await client.aio.models.generate_content(**GEMINI, contents=QUESTION)
    return reply.response_id, reply.text


async def gemini_stream(url):
    client = with_gemini(url)
    stream = await client.aio.models.generate_content_stream(**GEMINI, contents=QUESTION)
    return [(piece.response_id, piece.text) async for piece in stream]


async def embeddings(url):
    return await with_openai(url).embeddings.create(model="text-embedding-3-small", input=QUESTION)


async def other_request(url):
    async with http.Httpx2Client() as client:
        return (await client.post(f"{url}/rooms/7/send", json={"model": "T", "messages": ["hi"]})).text


WHOLE = [chat, blocking_chat, responses, messages, gemini, embeddings]
STREAMED = [chat_stream, blocking_chat_stream_on_a_thread, responses_stream, messages_stream, gemini_stream]


@pytest.fixture
def model():
    with model_server() as server:
        yield server


def replayed(store, call, url):
    """What the call gave, live and then on a replay."""
    replies = []

    async def ask():
        replies.append(repr(await call(url)))
        return (await Approval("Go on?")).approved

    async def program():
        return await Retry(base=0, on=Exception, attempts=2).run(step(ask, idempotent=True))

    park(store.run("run", program))
    store.approve("run")
    assert Exec(store.run("run", program))
    return replies


def stored(store):
    return b"".join(path.read_bytes() for path in Path(store.path).parent.glob("runs.db*") if path.is_file())


@pytest.mark.parametrize("call", WHOLE + STREAMED)
def test_a_call_is_made_once_and_charged_once_and_its_request_is_not_kept(store, model, call):
    live, again = replayed(store, call, model.url)
    assert live == again and model.calls == ["apples/0"]
    run = store.status("run")
    assert run.tokens == TOKENS
    assert (
        call is embeddings or 0 < run.cost < 0.01
    )  # Embeddings have a price only at their vendor's address.
    assert KEY.encode() not in stored(store) and b"marmalade" not in stored(store)


@pytest.mark.parametrize("call", STREAMED)
def test_a_stream_that_broke_is_charged_for_and_asked_for_again(store, model, call):
    fates = iter(["break"])
    model.before = lambda name: next(fates, None)
    live, again = replayed(store, call, model.url)
    assert live == again and model.calls == ["apples/0"]
    assert TOKENS < store.status("run").tokens < 2 * TOKENS


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_refusal_that_quotes_the_key_is_kept_without_it(store, model, status):
    fates = iter([status])
    model.before = lambda name: next(fates, None)

    async def call(url):
        try:
            return await chat(url)
        except openai.APIStatusError as error:
            raise RuntimeError(error.status_code) from None

    live, again = replayed(store, call, model.url)
    assert live == again and model.calls == ["apples/0"]
    assert KEY.encode() not in stored(store)


def test_so_is_one_that_quotes_a_key_from_the_query(store, model):
    model.before = lambda name: 400

    async def call(url):
        body = {"contents": [{"parts": [{"text": QUESTION}]}]}
        async with http.HttpxClient(params={"key": KEY}) as client:
            return (await client.post(f"{url}/models/m:generateContent", json=body)).text

    assert [KEY in text for text in replayed(store, call, model.url)] == [False, False]
    assert KEY.encode() not in stored(store)


def test_no_other_request_is_recorded(store, model):
    replayed(store, other_request, model.url)
    assert model.calls == ["other"] * 2
    assert b"not a model" not in stored(store)


@pytest.mark.parametrize("call", [chat, chat_stream, blocking_chat_stream_on_a_thread])
def test_a_long_reply_that_came_compressed_is_replayed(store, model, call, monkeypatch):
    monkeypatch.setitem(MESSAGES[0], "content", f"Spell {'pear' * 100_000}")
    model.compresses = True
    live, again = replayed(store, call, model.url)
    assert live == again and "pear" * 100_000 in live and len(model.calls) == 1
    assert store.status("run").tokens == TOKENS and b"pear" * 100 not in stored(store)


@pytest.mark.parametrize("call", [chat, responses_stream])
def test_a_long_reply_does_not_hide_a_secret_from_the_store_by_being_compressed(
    store, model, call, monkeypatch
):
    monkeypatch.setenv("DB_PASSWORD", secret := "dummy-password-0123")
    monkeypatch.setitem(MESSAGES[0], "content", question := f"Spell {'pear' * 100_000}{secret}")
    monkeypatch.setitem(globals(), "QUESTION", question)
    live, again = replayed(store, call, model.url)
    assert live == again and secret in live and len(model.calls) == 1

    monkeypatch.delenv("DB_PASSWORD")
    value = store._database.read(lambda db: nested.value(db, 1, next(tables.history(db, 1)), 1))
    *_, body, is_compressed = Codec().decode(value)
    assert secret.encode() not in (zlib.decompress(body) if is_compressed else body)


class Recipe(pydantic.BaseModel):
    fruit: str
    grams: list[int]


async def parsed_chat(url):
    return await with_openai(url).chat.completions.parse(**GPT, messages=MESSAGES, response_format=Recipe)


async def parsed_response(url):
    return await with_openai(url).responses.parse(**GPT, input=QUESTION, text_format=Recipe)


@pytest.mark.parametrize("call", [parsed_chat, parsed_response])
def test_what_parse_gives_survives_a_resume(store, model, call, monkeypatch):
    recipe, live, given = Recipe(fruit="apple", grams=[500, 250]), [], []
    monkeypatch.setattr(stand_in, "decide", lambda *_: ("recipe", recipe.model_dump_json(), []))

    async def ask():
        live.append(await call(model.url))
        return live[0]

    async def program():
        given.append(reply := await step(ask))
        await Approval("Go on?")
        return reply.choices[0].message.parsed if call is parsed_chat else reply.output_parsed

    park(store.run("run", program))
    store.approve("run")
    assert Exec(store.run("run", program)) == recipe
    assert given == live * 2 and model.calls == ["recipe"]
