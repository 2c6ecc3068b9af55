"""Each contender's way to make one chat-completion call, whole or streamed, and to check its answer.

A client is a context manager that gives `call(url, events)`. `events` is how many to expect, or 0 for a
whole reply. `ca` is the file of the server's CA.
"""

import asyncio
import json
import random
import ssl
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

from benches.http_server import ANSWER, COMPLETION, EVENT_SECONDS, STREAM_HEAD, TOKEN

HEADERS = {"Authorization": "Bearer dummy"}
MESSAGES = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Why? " * 60}]
BODY = {"model": "stand-in", "messages": MESSAGES}
SECONDS = 600


def check(completion):
    assert completion["choices"][0]["message"]["content"] == ANSWER


def check_events(found, events):
    assert len(found) == events + 1 and found[-1] == "[DONE]"
    assert json.loads(found[0])["choices"][0]["delta"]["content"] == "word "


def check_chunks(chunks, events):
    """For clients with no event parser. They are spared the work of one."""
    assert b"".join(chunks).count(b"\n\n") == events + 1


@asynccontextmanager
async def taktio_client(ca):
    from taktio import http

    async def call(url, events):
        request = http.Request("POST", url, headers=HEADERS, json=BODY, timeout=SECONDS, pool=pool)
        if events:
            check_events([event.data async for event in http.events(request)], events)
        else:
            check((await request).json())

    with http.Pool(verify=ca) as pool:
        yield call


@asynccontextmanager
async def aiohttp_client(ca):
    import aiohttp

    async def call(url, events):
        async with session.post(url, headers=HEADERS, json=BODY) as response:
            if events:  # The least parsing that would serve.
                lines = response.content
                check_events(
                    [line[6:-1].decode() async for line in lines if line.startswith(b"data: ")], events
                )
            else:
                check(await response.json())

    connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=ca))
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(SECONDS)) as session:
        yield call


@asynccontextmanager
async def pyreqwest_client(ca):
    from pyreqwest.client import ClientBuilder

    async def call(url, events):
        request = client.post(url).headers(HEADERS).body_json(BODY)
        if not events:
            return check(await (await request.build().send()).json())
        # By default it holds back 64 KiB, and would give a model's events seconds late.
        async with request.streamed_read_buffer_limit(0).build_streamed() as response:
            reader, chunks = response.body_reader, []
            while (chunk := await reader.read_chunk()) is not None:
                chunks.append(chunk)
        check_chunks(chunks, events)

    builder = (
        ClientBuilder().timeout(timedelta(seconds=SECONDS)).add_root_certificate_pem(Path(ca).read_bytes())
    )
    async with builder.build() as client:
        yield call


@asynccontextmanager
async def aiosonic_client(ca):
    import aiosonic
    from aiosonic.pools import PoolConfig
    from aiosonic.timeout import Timeouts

    async def call(url, events):
        response = await client.post(
            url, headers=HEADERS, json=BODY, ssl=context if url.startswith("https") else None
        )
        if events:
            check_chunks([chunk async for chunk in response.read_chunks()], events)
        else:
            check(await response.json())

    context, pools = (
        ssl.create_default_context(cafile=ca),
        {":default": PoolConfig(500, max_conn_requests=None)},
    )
    timeouts = Timeouts(
        sock_connect=SECONDS, sock_read=SECONDS, pool_acquire=SECONDS, request_timeout=SECONDS
    )
    connector = aiosonic.TCPConnector(pools, timeouts, pool_cls=aiosonic.pools.SmartPool)
    async with aiosonic.HTTPClient(connector) as client:
        yield call


def canned(httpx2, paced):
    """A transport that does no I/O, to show what the layers above it cost."""
    head, _, body = COMPLETION.partition(b"\r\n\r\n")
    whole, streamed = (
        [line.split(b": ") for line in it.strip().splitlines()[1:]] for it in (head, STREAM_HEAD)
    )
    token = TOKEN.partition(b"\r\n")[2][:-2]

    class Events(httpx2.AsyncByteStream):
        def __init__(self, count):
            self.count = count

        async def __aiter__(self):
            await asyncio.sleep(paced and random.uniform(0, EVENT_SECONDS))
            for _ in range(self.count):
                yield token
                await asyncio.sleep(paced and EVENT_SECONDS)
            yield b"data: [DONE]\n\n"

    class Canned(httpx2.AsyncBaseTransport):
        async def handle_async_request(self, request):
            await asyncio.sleep(0)
            path = request.url.raw_path
            if path.startswith(b"/stream/"):
                return httpx2.Response(200, headers=streamed, stream=Events(int(path.split(b"/")[2])))
            return httpx2.Response(200, headers=whole, stream=httpx2.ByteStream(body))

    return Canned()


def httpx2_on(transport, ca):
    import httpx2

    limits = httpx2.Limits(max_connections=1000, max_keepalive_connections=1000, keepalive_expiry=60)
    options = {"verify": ssl.create_default_context(cafile=ca), "limits": limits}
    if transport == "taktio":
        from taktio.http import Httpx2Client

        return Httpx2Client(timeout=SECONDS, **options)
    if transport == "aiohttp":
        from httpx_aiohttp.httpx2 import AiohttpTransport

        chosen = AiohttpTransport(**options)
    elif transport == "pyqwest":
        from pyqwest import HTTPTransport, HTTPVersion
        from pyqwest.httpx2 import AsyncPyqwestTransport

        inner = HTTPTransport(
            tls_ca_cert=Path(ca).read_bytes(), http_version=HTTPVersion.HTTP1, enable_otel=False
        )
        chosen = AsyncPyqwestTransport(inner)
    elif transport == "stock":
        chosen = httpx2.AsyncHTTPTransport(**options)
    else:
        chosen = canned(httpx2, {"nothing": False, "timers": True}[transport])
    return httpx2.AsyncClient(transport=chosen, timeout=SECONDS)


@asynccontextmanager
async def httpx2_client(transport, ca):
    async def call(url, events):
        if not events:
            return check((await client.post(url, headers=HEADERS, json=BODY)).json())
        async with client.stream("POST", url, headers=HEADERS, json=BODY) as response:
            lines = response.aiter_lines()
            check_events([line[6:] async for line in lines if line.startswith("data: ")], events)

    async with httpx2_on(transport, ca) as client:
        yield call


def for_each_url(make):
    """An SDK's client is made for one base URL, and is kept."""
    made = {}
    return lambda url: made.get(url) or made.setdefault(url, make(url.removesuffix("/chat/completions")))


@asynccontextmanager
async def openai_client(transport, ca):
    import openai

    async def call(url, events):
        answer = await sdk(url).chat.completions.create(
            model="stand-in", messages=MESSAGES, stream=bool(events)
        )
        if events:
            assert [chunk.choices[0].delta.content async for chunk in answer] == ["word "] * events
        else:
            assert answer.choices[0].message.content == ANSWER

    async with httpx2_on(transport, ca) as client:
        sdk = for_each_url(
            lambda base: openai.AsyncOpenAI(base_url=base, api_key="dummy", http_client=client)
        )
        yield call


@asynccontextmanager
async def pydantic_ai_client(transport, ca):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def make(base):
        provider = OpenAIProvider(base_url=base, api_key="dummy", http_client=client)
        return Agent(OpenAIChatModel("stand-in", provider=provider), instructions=MESSAGES[0]["content"])

    async def call(url, events):
        assert (await agent(url).run(MESSAGES[1]["content"])).output == ANSWER

    async with httpx2_on(transport, ca) as client:
        agent = for_each_url(make)
        yield call
