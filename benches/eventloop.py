"""Unchanged asyncio programs on taktio's event loop, beside the fastest other loops. It needs wrk."""

import asyncio
import gc
import re
import resource
import ssl
import subprocess
import sys
import time
from functools import partial
from importlib import import_module

from benches.harness import Ratio, Work

HOST = "127.0.0.1"
SMALL, LARGE = 64, 64 << 10
OURS, AIOFASTNET = "taktio", "uvloop with aiofastnet"
PEERS = ["uvloop", "rloop", AIOFASTNET]


def run(name, coroutine):
    make = import_module({OURS: "taktio.aio", AIOFASTNET: "uvloop"}.get(name, name)).new_event_loop
    if name == AIOFASTNET:
        make = import_module("aiofastnet").loop_factory(make)
    with asyncio.Runner(loop_factory=make) as runner:
        assert type(runner.get_loop()).__module__.startswith("taktio") == (name == OURS)
        return runner.run(coroutine)


def port_of(server):
    return server.sockets[0].getsockname()[1]


class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.write = transport.write

    def data_received(self, data):
        self.write(data)


async def protocols(meter, pairs=128, total=128_000):
    loop, message = asyncio.get_running_loop(), bytes(range(SMALL))

    class Client(asyncio.Protocol):
        def connection_made(self, transport):
            self.write, self.left, self.done = transport.write, total // pairs, loop.create_future()

        def data_received(self, data):
            assert data == message
            self.left -= 1
            self.write(data) if self.left else self.done.set_result(None)

    server = await loop.create_server(Echo, HOST, 0)
    clients = [await loop.create_connection(Client, HOST, port_of(server)) for _ in range(pairs)]
    with meter.rate(total):
        for transport, _ in clients:
            transport.write(message)
        await asyncio.gather(*[client.done for _, client in clients])
    for transport, _ in clients:
        transport.close()
    server.close()


def tls_contexts():
    import trustme

    authority = trustme.CA()
    server, client = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert(HOST).configure_cert(server)
    authority.configure_trust(client)
    return server, client


async def streams(meter, pairs=128, size=SMALL, total=64_000, tls=False):
    message = bytes(range(SMALL)) * (size // SMALL)
    server_tls, client_tls = tls_contexts() if tls else (None, None)

    async def serve(reader, writer):
        while data := await reader.read(size):
            writer.write(data)
            await writer.drain()
        writer.close()

    async def ask(reader, writer):
        for _ in range(total // pairs):
            writer.write(message)  # No drain: reading the reply is back-pressure enough.
            assert await reader.readexactly(size) == message

    server = await asyncio.start_server(serve, HOST, 0, ssl=server_tls)
    clients = [await asyncio.open_connection(HOST, port_of(server), ssl=client_tls) for _ in range(pairs)]
    with meter.rate(total):
        await asyncio.gather(*[ask(*client) for client in clients])
    for _, writer in clients:
        writer.close()
    server.close()


async def bare_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"5")]})
    await send({"type": "http.response.body", "body": b"hello"})


def fastapi_app():
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/")
    async def hello() -> dict[str, str]:
        return {"hello": "world"}

    return app


async def uvicorn_under_wrk(meter, make_app):
    import uvicorn

    def load(seconds):
        command = ["wrk", "-t1", "-c100", f"-d{seconds}s", f"http://{HOST}:{port_of(server.servers[0])}/"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "Non-2xx" not in report and "Socket errors" not in report, report
        return int(re.search(r"(\d+) requests in", report)[1])

    options = {"http": "httptools", "lifespan": "off", "access_log": False, "log_level": "error"}
    server = uvicorn.Server(uvicorn.Config(make_app(), host=HOST, port=0, **options))
    serving = asyncio.create_task(server.serve())
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    started = time.process_time()
    requests = await asyncio.to_thread(load, 2)
    meter.value = requests / (time.process_time() - started)
    server.should_exit = True
    await serving


async def futures(meter, tasks=256, total=1_024_000):
    loop = asyncio.get_running_loop()

    async def task():
        for _ in range(total // tasks):
            future = loop.create_future()
            loop.call_soon(future.set_result, 1)
            assert await future == 1

    with meter.rate(total):
        await asyncio.gather(*[task() for _ in range(tasks)])


async def callbacks(meter, chains=256, total=2_048_000):
    loop = asyncio.get_running_loop()

    def step(left, done):
        loop.call_soon(step, left - 1, done) if left else done.set_result(None)

    ends = [loop.create_future() for _ in range(chains)]
    with meter.rate(total):
        for done in ends:
            step(total // chains, done)
        await asyncio.gather(*ends)


async def connections(meter, clients=32, total=4800):
    async def serve(reader, writer):
        writer.write(await reader.read(1))
        writer.close()

    async def ask():
        for _ in range(total // clients):
            reader, writer = await asyncio.open_connection(HOST, port_of(server))
            writer.write(b"x")
            assert await reader.read() == b"x"
            writer.close()

    server = await asyncio.start_server(serve, HOST, 0)
    with meter.rate(total):
        await asyncio.gather(*[ask() for _ in range(clients)])
    server.close()


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


IDLE_CLIENTS = """
import socket, sys
clients = []
for line in sys.stdin:
    for _ in range(int(line)):
        clients.append(client := socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
        client.send(b"x")
        assert client.recv(1) == b"x"
    print(len(clients), flush=True)
"""


async def idle_memory(meter, count=10_000, warm=500):
    """The server's side of connections that have each echoed one message."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = await asyncio.get_running_loop().create_server(Echo, HOST, 0)
    command, pipe = [sys.executable, "-c", IDLE_CLIENTS, str(port_of(server))], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as clients:

        async def connect(more):
            print(more, file=clients.stdin, flush=True)
            return int(await asyncio.to_thread(clients.stdout.readline))

        await connect(warm)
        before = resident_bytes()
        assert await connect(count) == warm + count
        meter.value = (resident_bytes() - before) / count
    server.close()


def work(name, title, unit, program, target, peers=PEERS, **options):
    def trial(loop, meter):
        bytearray(4 << 20)  # Freeing it ends malloc's use of mmap for read buffers, as in any older process.
        run(loop, program(meter))

    contenders = {loop: partial(trial, loop) for loop in [OURS, *peers]}
    return Work(name, title, unit, contenders, [Ratio(OURS, peers, target)], **options)


TRIPS, REQUESTS = "round trips per CPU-second", "requests per CPU-second of the server"
WORKS = [
    work("protocols", "Protocols, TCP echo, 64 B, 128 pairs", TRIPS, protocols, 1.2),
    work("streams", "Streams, TCP echo, 64 B, 128 pairs", TRIPS, streams, 1.15),
    work("pair", "Streams, TCP echo, 64 B, one pair", TRIPS, partial(streams, pairs=1, total=40_000), 1),
    work("large", "Streams, TCP echo, 64 KiB, 128 pairs", TRIPS, partial(streams, size=LARGE, total=6400), 1),
    work(
        "tls",
        "Streams, TLS echo, 64 B, 128 pairs",
        TRIPS,
        partial(streams, tls=True, total=38_400),
        1,
        ["uvloop", AIOFASTNET],
    ),
    work(
        "uvicorn",
        "uvicorn, a bare app, 100 connections from wrk",
        REQUESTS,
        partial(uvicorn_under_wrk, make_app=lambda: bare_app),
        1.2,
    ),
    work(
        "fastapi",
        "uvicorn and FastAPI, 100 connections from wrk",
        REQUESTS,
        partial(uvicorn_under_wrk, make_app=fastapi_app),
        1.2,
    ),
    work("futures", "Futures, 256 tasks", "per CPU-second", futures, 1, PEERS[:2]),
    work("callbacks", "call_soon, 256 chains", "per CPU-second", callbacks, 1, PEERS[:2]),
    work(
        "connections",
        "Streams, a new connection for each echo",
        "per CPU-second",
        connections,
        None,
        ["uvloop", AIOFASTNET],
    ),
    work("idle", "An idle connection, of 10,000", "bytes", idle_memory, 1, ["uvloop"], lower_is_better=True),
]
