"""Client CPU for chat completions, whole and streamed, with the server in another process.

Contenders run in plain uvloop tasks, unless their name says `Exec` or our loop. Each sends the same JSON
and checks the answer, with a pool big enough for all its requests, opened before the clock starts.
"""

import asyncio
from functools import partial

from benches import http_clients as clients
from benches.harness import Ratio, Work
from benches.http_server import allow_many_sockets, running

EVENTS = 100  # In each stream, which so lasts two seconds.


def contender(client, count=0, *, in_flight=100, tls=False, host="uvloop"):
    """Makes `count` whole requests in all or, with no count, one stream for each that is in flight."""

    async def main(meter, gather):
        plain_port, tls_port, ca = meter.setting.split(maxsplit=2)
        origin = f"https://127.0.0.1:{tls_port}" if tls else f"http://127.0.0.1:{plain_port}"

        async def repeat(times, events):
            url = f"{origin}{f'/stream/{events}' if events else ''}/v1/chat/completions"
            for _ in range(times):
                await call(url, events)

        each = max(1, count // in_flight)
        async with client(ca) as call:
            await gather(*[repeat(2, 0 if count else 2) for _ in range(in_flight)])
            with meter.microseconds(in_flight * (each if count else EVENTS)):
                await gather(*[repeat(each, 0 if count else EVENTS) for _ in range(in_flight)])

    def run(meter):
        allow_many_sockets()
        if host == "uvloop":
            import uvloop

            return uvloop.run(main(meter, asyncio.gather))
        import taktio

        if host == "Exec":
            return taktio.Exec(main(meter, taktio.gather))
        return taktio.aio.run(main(meter, asyncio.gather))

    return run


def work(name, title, contenders, ratios, unit="a request"):
    return Work(name, title, f"µs of CPU {unit}", contenders, ratios, lower_is_better=True, setup=running)


NATIVE_PEERS = ["aiohttp", "pyreqwest", "aiosonic"]
HTTPX2_PEERS = ["httpx2 on aiohttp", "httpx2 on pyqwest"]


def bare(name, title, scale, targets=(None, None, None), unit="a request", **how):
    """Cheaper contenders make more requests, so that each runs for about as long."""
    httpx2 = partial(partial, clients.httpx2_client)
    contenders = {
        "Request": contender(clients.taktio_client, 12 * scale, **how),
        "Request, our loop": contender(clients.taktio_client, 12 * scale, host="ours", **how),
        "Request, Exec": contender(clients.taktio_client, 12 * scale, host="Exec", **how),
        "aiohttp": contender(clients.aiohttp_client, 4 * scale, **how),
        "pyreqwest": contender(clients.pyreqwest_client, 8 * scale, **how),
        "aiosonic": contender(clients.aiosonic_client, 4 * scale, **how),
        "Httpx2Client": contender(httpx2("taktio"), 4 * scale, **how),
        "httpx2 on aiohttp": contender(httpx2("aiohttp"), 2 * scale, **how),
        "httpx2 on pyqwest": contender(httpx2("pyqwest"), 2 * scale, **how),
        "httpx2": contender(httpx2("stock"), scale, **how),
        "httpx2, no I/O": contender(httpx2("nothing"), 4 * scale, **how),
    }
    ratios = [
        Ratio("Request", NATIVE_PEERS, targets[0]),
        Ratio("Request, our loop", NATIVE_PEERS, targets[1]),
        Ratio("Httpx2Client", HTTPX2_PEERS, targets[2]),
        Ratio("Httpx2Client", ["httpx2"]),
    ]
    return work(name, title, contenders, ratios, unit)


def stack(name, title, client, count, target=None, unit="a request"):
    contenders = {
        "on taktio": contender(partial(client, "taktio"), count),
        "on taktio, our loop": contender(partial(client, "taktio"), count, host="ours"),
        "on aiohttp": contender(partial(client, "aiohttp"), count),
        "stock": contender(partial(client, "stock"), count),
        "no I/O": contender(partial(client, "nothing"), count),
    }
    if not count:  # Code that runs now and then finds the CPU's caches cold, whatever wakes it.
        contenders["no I/O, paced by timers"] = contender(partial(client, "timers"))
    ratios = [
        Ratio("on taktio", ["stock"]),
        Ratio("on taktio", ["on aiohttp"]),
        Ratio("on taktio, our loop", ["on aiohttp"], target),
    ]
    return work(name, title, contenders, ratios, unit)


AT_500 = bare("500", "A chat-completion POST, 500 in flight", 1000, in_flight=500)
AT_500.contenders["Request at 100"] = contender(clients.taktio_client, 12_000)
AT_500.ratios.append(Ratio("Request", ["Request at 100"], 0.67))
PACED = "100 streams of 50 events a second"

WORKS = [
    bare("1", "A chat-completion POST, 1 in flight", 500, in_flight=1),
    bare("100", "A chat-completion POST, 100 in flight", 1000, (2, None, 2.3)),
    AT_500,
    bare("tls", "The same over TLS, 100 in flight", 800, tls=True),
    bare("events", PACED, 0, (1.1, 1.5, None), "an event"),
    bare("tls-events", f"{PACED}, over TLS", 0, unit="an event", tls=True),
    stack("openai", "The openai SDK, 100 in flight", clients.openai_client, 1000),
    stack("openai-events", f"The openai SDK, {PACED}", clients.openai_client, 0, 1.4, "a chunk"),
    stack("pydantic-ai", "A pydantic-ai turn, 100 in flight", clients.pydantic_ai_client, 400, unit="a turn"),
]
