"""Client CPU for a chat-completion POST, with the server in another process.

Every contender but "Request, Exec" runs in plain uvloop tasks. Each encodes the same JSON, decodes the
answer and checks it, with a pool big enough for all its requests, opened before the clock starts.
"""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager
from functools import partial

from benches.harness import Ratio, Work
from benches.http_server import ANSWER, COMPLETION, EVENTS, allow_many_sockets, running

HEADERS = {"Authorization": "Bearer dummy"}
MESSAGES = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Why? " * 60}]
BODY = {"model": "stand-in", "messages": MESSAGES}
SECONDS = 600


def check(completion):
    assert completion["choices"][0]["message"]["content"] == ANSWER


def check_events(events):
    assert len(events) == EVENTS + 1 and events[-1] == "[DONE]"
    assert json.loads(events[0])["choices"][0]["delta"]["content"] == "word "


@asynccontextmanager
async def taktio_client(url, verify, streamed):
    from taktio import http

    async def post():
        check(
            (await http.Request("POST", url, headers=HEADERS, json=BODY, timeout=SECONDS, pool=pool)).json()
        )

    async def stream():
        request = http.Request("POST", url, headers=HEADERS, json=BODY, timeout=SECONDS, pool=pool)
        check_events([event.data async for event in http.events(request)])

    with http.Pool(verify=verify) as pool:
        yield stream if streamed else post


@asynccontextmanager
async def aiohttp_client(url, verify, streamed):
    import aiohttp

    async def post():
        async with session.post(url, headers=HEADERS, json=BODY) as response:
            check(await response.json())

    async def stream():  # aiohttp has no event parser, so this does the least that would serve.
        async with session.post(url, headers=HEADERS, json=BODY) as response:
            check_events(
                [line[6:-1].decode() async for line in response.content if line.startswith(b"data: ")]
            )

    connector = aiohttp.TCPConnector(limit=0, ssl=verify)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(SECONDS)) as session:
        yield stream if streamed else post


def canned(httpx2):
    """A transport that does no I/O, to show what the client itself costs."""
    head, _, body = COMPLETION.partition(b"\r\n\r\n")
    headers = [line.split(b": ") for line in head.splitlines()[1:]]

    class Canned(httpx2.AsyncBaseTransport):
        async def handle_async_request(self, request):
            await asyncio.sleep(0)
            return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(body))

    return Canned()


def httpx2_on(transport, verify):
    import httpx2

    limits = httpx2.Limits(max_connections=1000, max_keepalive_connections=1000, keepalive_expiry=60)
    if transport == "aiohttp":
        from httpx_aiohttp.httpx2 import AiohttpTransport as Transport
    elif transport == "taktio":
        from taktio.http import Httpx2Transport as Transport
    elif transport == "nothing":
        return httpx2.AsyncClient(transport=canned(httpx2), timeout=SECONDS)
    else:
        Transport = httpx2.AsyncHTTPTransport
    return httpx2.AsyncClient(transport=Transport(verify=verify, limits=limits), timeout=SECONDS)


@asynccontextmanager
async def httpx2_client(transport, url, verify, streamed):
    async def post():
        check((await client.post(url, headers=HEADERS, json=BODY)).json())

    async def stream():
        async with client.stream("POST", url, headers=HEADERS, json=BODY) as response:
            check_events([line[6:] async for line in response.aiter_lines() if line.startswith("data: ")])

    async with httpx2_on(transport, verify) as client:
        yield stream if streamed else post


@asynccontextmanager
async def openai_client(transport, url, verify, streamed):
    import openai

    async def post():
        completion = await client.chat.completions.create(model="stand-in", messages=MESSAGES)
        assert completion.choices[0].message.content == ANSWER

    base_url, http_client = url.removesuffix("/chat/completions"), httpx2_on(transport, verify)
    async with openai.AsyncOpenAI(base_url=base_url, api_key="dummy", http_client=http_client) as client:
        yield post


def contender(client, count, *, in_flight, tls=False, streamed=False, blocking=False):
    async def main(meter, gather):
        plain_port, tls_port, ca = meter.setting.split(maxsplit=2)
        origin = f"https://127.0.0.1:{tls_port}" if tls else f"http://127.0.0.1:{plain_port}"
        url = origin + ("/stream" if streamed else "/v1/chat/completions")
        each = max(1, count // in_flight)

        async def repeat(times):
            for _ in range(times):
                await call()

        async with client(url, ssl.create_default_context(cafile=ca), streamed) as call:
            await gather(*[repeat(1 if streamed else 2) for _ in range(in_flight)])
            with meter.microseconds(each * in_flight * (EVENTS if streamed else 1)):
                await gather(*[repeat(each) for _ in range(in_flight)])

    def run(meter):
        allow_many_sockets()
        if blocking:
            import taktio

            taktio.Exec(main(meter, taktio.gather))
        else:
            import uvloop

            uvloop.run(main(meter, asyncio.gather))

    return run


def work(name, title, contenders, ratios, unit="µs of CPU a request"):
    return Work(name, title, unit, contenders, ratios, lower_is_better=True, setup=running)


def clients(name, title, scale, targets=(None, None, None), unit="µs of CPU a request", **how):
    """Cheaper contenders make more requests, so that each runs for about as long."""
    own, bridged, bare = targets
    contenders = {
        "Request": contender(taktio_client, 12 * scale, **how),
        "Request, Exec": contender(taktio_client, 12 * scale, blocking=True, **how),
        "aiohttp": contender(aiohttp_client, 4 * scale, **how),
        "httpx2 on taktio": contender(partial(httpx2_client, "taktio"), 4 * scale, **how),
        "httpx2 on aiohttp": contender(partial(httpx2_client, "aiohttp"), 2 * scale, **how),
        "httpx2": contender(partial(httpx2_client, "own"), scale, **how),
    }
    ratios = [
        Ratio("httpx2 on taktio", ["httpx2"], own),
        Ratio("httpx2 on taktio", ["httpx2 on aiohttp"], bridged),
        Ratio("Request", ["aiohttp"], bare),
    ]
    return work(name, title, contenders, ratios, unit)


AT_100 = clients("100", "A chat-completion POST, 100 in flight", 1500, (5, 2, 3.5), in_flight=100)
AT_100.contenders["httpx2, no I/O"] = contender(partial(httpx2_client, "nothing"), 4000, in_flight=100)
AT_500 = clients("500", "A chat-completion POST, 500 in flight", 1000, (None, None, 2.5), in_flight=500)
AT_500.contenders["Request at 100"] = contender(taktio_client, 12_000, in_flight=100)
AT_500.ratios.append(Ratio("Request", ["Request at 100"], 0.67))

WORKS = [
    clients("1", "A chat-completion POST, 1 in flight", 500, in_flight=1),
    AT_100,
    AT_500,
    clients("tls", "The same over TLS, 100 in flight", 800, in_flight=100, tls=True),
    clients(
        "events", "Streamed events, 100 streams", 15, unit="µs of CPU an event", in_flight=100, streamed=True
    ),
    work(
        "openai",
        "The openai SDK, 100 in flight",
        {
            "on taktio": contender(partial(openai_client, "taktio"), 1000, in_flight=100),
            "on aiohttp": contender(partial(openai_client, "aiohttp"), 1000, in_flight=100),
            "on httpx2": contender(partial(openai_client, "own"), 600, in_flight=100),
        },
        [Ratio("on taktio", ["on httpx2"]), Ratio("on taktio", ["on aiohttp"])],
    ),
]
