"""The real SDKs on our transport, against loopback."""

import asyncio
import json
import socket

import anthropic
import openai
import pytest

from taktio.http import Httpx2Client
from tests.http.servers import END, SSE, chunk, hang_up, json_reply

HI = [{"role": "user", "content": "hi"}]
COMMON = {"id": "1", "created": 1, "model": "m"}


def openai_at(server, **options):
    return openai.AsyncOpenAI(base_url=server.url, api_key="dummy", http_client=Httpx2Client(), **options)


def completion(**message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return json_reply({**COMMON, "object": "chat.completion", "choices": [choice]})


def delta(text):
    data = {
        **COMMON,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": {"content": text}}],
    }
    return chunk(f"data: {json.dumps(data)}\n\n".encode())


def test_openai_retries_streams_and_keeps_its_connection(serve, patient):
    limited = json_reply({}, 429).replace(b"\r\n", b"\r\nretry-after-ms: 1\r\n", 1)
    streamed = [SSE, delta("a"), delta("b"), chunk(b"data: [DONE]\n\n"), END]
    answers = [limited, completion(content="hello"), streamed, streamed]
    server = serve(lambda _: answers.pop(0))

    async def main():
        async with openai_at(server) as sdk:
            texts = [(await sdk.chat.completions.create(model="m", messages=HI)).choices[0].message.content]
            for _ in range(2):
                stream = await sdk.chat.completions.create(model="m", messages=HI, stream=True)
                texts += [part.choices[0].delta.content async for part in stream]
            return texts

    assert asyncio.run(main()) == ["hello", "a", "b", "a", "b"]
    assert (server.connections, server.requests[0].headers["authorization"]) == (1, "Bearer dummy")


@pytest.mark.parametrize(
    ("script", "seconds", "kind"),
    [([], 0.05, openai.APITimeoutError), ([SSE, delta("a"), hang_up], 20, openai.APIConnectionError)],
)
def test_openai_raises_its_own_errors(serve, script, seconds, kind):
    async def main():
        async with openai_at(serve(*script), max_retries=0, timeout=seconds) as sdk:
            async for _ in await sdk.chat.completions.create(model="m", messages=HI, stream=True):
                pass

    with pytest.raises(kind):
        asyncio.run(main())


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_the_clients_timeouts_are_the_sdks(sdk):
    assert Httpx2Client().timeout == sdk.DEFAULT_TIMEOUT


def test_anthropic(serve):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "streamed"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    answers = [
        json_reply({**message, "content": [{"type": "text", "text": "whole"}]}),
        [SSE, [chunk(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode()) for e in events], END],
    ]
    server = serve(lambda _: answers.pop(0))

    async def main():
        async with anthropic.AsyncAnthropic(
            base_url=server.url, api_key="dummy", http_client=Httpx2Client()
        ) as sdk:
            whole = await sdk.messages.create(model="m", max_tokens=9, messages=HI)
            async with sdk.messages.stream(model="m", max_tokens=9, messages=HI) as stream:
                return whole.content[0].text, await stream.get_final_text()

    assert asyncio.run(main()) == ("whole", "streamed")
    assert server.connections == 1


def test_pydantic_ai_calls_a_tool(serve):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def answer(seen):
        last = json.loads(seen.body)["messages"][-1]
        call = {"id": "c", "type": "function", "function": {"name": "double", "arguments": '{"n": 21}'}}
        return (
            completion(content=last["content"]) if last["role"] == "tool" else completion(tool_calls=[call])
        )

    def double(n: int) -> int:
        return 2 * n

    async def main():
        async with Httpx2Client() as http_client:
            provider = OpenAIProvider(base_url=serve(answer).url, api_key="dummy", http_client=http_client)
            return await Agent(OpenAIChatModel("m", provider=provider), tools=[double]).run("hi")

    assert asyncio.run(main()).output == "42"


def test_mcp_over_streamable_http():
    import uvicorn
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client
    from mcp.server.mcpserver import MCPServer

    tools = MCPServer("sums", log_level="ERROR")

    @tools.tool()
    def add(a: int, b: int) -> int:
        return a + b

    async def call(url):
        async with (
            Httpx2Client() as http_client,
            streamable_http_client(url, http_client=http_client) as (read, write, *_),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            return (await session.call_tool("add", {"a": 2, "b": 3})).content[0].text

    async def main(listener):
        server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            return await call(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
        finally:
            server.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(main(listener)) == "5"
