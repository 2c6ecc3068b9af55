"""Real libraries on the event loop: make test-event-loop. It needs PostgreSQL and redis-server."""

import asyncio
import glob
import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import aiohttp
import asyncpg
import pytest
import redis.asyncio
import trustme
import websockets
from aiohttp import web
from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import StreamingResponse
from mcp import ClientSession, StdioServerParameters, stdio_client

from taktio import ops
from tests.support import eventually

HOST = "127.0.0.1"
BODIES = [random.Random(size).randbytes(size) for size in (1, 100, 20_000, 900_000)]

app = FastAPI()


@app.get("/loop")
async def which_loop():
    await ops.Nop()
    return type(asyncio.get_running_loop()).__module__


@app.post("/echo")
async def echo(request: Request):
    return Response(await request.body())


@app.get("/stream")
def stream():  # On a thread.
    return StreamingResponse(iter(BODIES))


@app.websocket("/socket")
async def echo_messages(connection: WebSocket):
    await connection.accept()
    async for message in connection.iter_bytes():
        await connection.send_bytes(message)


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    def listening():
        assert server.poll() is None, f"{command[0]} exited"
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as server:
        try:
            eventually(listening, 60)
            yield server
        finally:
            server.send_signal(signal.SIGINT)


@pytest.fixture
def tls(tmp_path):
    authority, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(client)
    return tmp_path / "server.pem", client


async def echoes(session, url):
    async def one(body):
        async with session.post(url, data=body) as reply:
            assert await reply.read() == body

    await asyncio.gather(*map(one, BODIES * 10 + BODIES[:2] * 200))


@pytest.mark.parametrize("secure", ["", "s"])
@pytest.mark.parametrize("options", [["--http=httptools"], ["--http=h11", "--workers=2"]])
async def test_uvicorn_with_fastapi_and_websockets(loop, tls, secure, options):
    address = f"{HOST}:{(port := free_port())}"
    command = [sys.executable, "-m", "uvicorn", f"{__name__}:app", "--loop=taktio.aio:new_event_loop"]
    command += [f"--host={HOST}", f"--port={port}", "--log-level=warning", *options]
    command += ["--timeout-keep-alive=300", "--timeout-worker-healthcheck=300"]  # For a busy machine.
    with serving(command + [f"--ssl-certfile={tls[0]}"] * len(secure), port) as server:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls[1])) as session:
            async with session.get(f"http{secure}://{address}/loop") as reply:
                assert await reply.json() == type(loop).__module__
            await echoes(session, f"http{secure}://{address}/echo")
            async with session.get(f"http{secure}://{address}/stream") as reply:
                assert await reply.read() == b"".join(BODIES)
        settings = {"ssl": tls[1] if secure else None, "proxy": None}
        async with websockets.connect(f"ws{secure}://{address}/socket", **settings) as connection:
            for body in BODIES + BODIES[:2] * 200:
                await connection.send(body)
                assert await connection.recv() == body
    assert server.returncode == 0


@pytest.mark.parametrize("secure", ["", "s"])
async def test_aiohttp_client_and_server(loop, tls, secure, tmp_path):
    async def echo(request):
        return web.Response(body=await request.read())

    async def echo_messages(request):
        await (connection := web.WebSocketResponse()).prepare(request)
        async for message in connection:
            await connection.send_bytes(message.data)
        return connection

    (tmp_path / "file").write_bytes(BODIES[-1])
    application = web.Application()
    application.add_routes(
        [web.post("/", echo), web.get("/socket", echo_messages), web.static("/f", tmp_path)]
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tls[0])
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, HOST, 0, ssl_context=context if secure else None).start()
    url = f"http{secure}://{HOST}:{runner.addresses[0][1]}"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls[1])) as session:
        await echoes(session, url)
        async with session.get(f"{url}/f/file") as reply:
            assert await reply.read() == BODIES[-1]
        async with session.ws_connect(f"{url}/socket") as connection:
            for body in BODIES:
                await connection.send_bytes(body)
                assert await connection.receive_bytes() == body
    await runner.cleanup()


@pytest.fixture
def postgres(tls):
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    assert initdb, "PostgreSQL's initdb was not found; install the server, or put its programs on PATH"
    initdb = os.path.realpath(initdb)
    as_user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(pem := shutil.copy(tls[0], folder), 0o600)
        for path in (folder, pem) if as_user else ():
            shutil.chown(path, "nobody")
        data, port = f"--pgdata={folder}/data", free_port()
        subprocess.run([initdb, data, "-U", "test", "-A", "trust", "-N"], check=True, **as_user)
        command = [os.path.join(os.path.dirname(initdb), "postgres"), "-D", f"{folder}/data", "-F", "-l"]
        command += [
            "-h",
            HOST,
            "-p",
            str(port),
            "-k",
            folder,
            f"--ssl_cert_file={pem}",
            f"--ssl_key_file={pem}",
        ]
        with serving(command, port, **as_user):
            ready = [os.path.join(os.path.dirname(initdb), "pg_isready"), "-q", "-h", HOST, "-p", str(port)]
            eventually(lambda: subprocess.run(ready).returncode == 0)
            yield folder, port


async def test_asyncpg_over_tcp_tls_and_a_unix_socket(loop, postgres, tls):
    folder, port = postgres
    for host, context in (HOST, False), (HOST, tls[1]), (folder, False):
        settings = {"host": host, "port": port, "ssl": context, "user": "test", "password": "dummy"}
        async with asyncpg.create_pool(database="postgres", min_size=2, max_size=8, **settings) as pool:
            bodies = BODIES + BODIES[:2] * 200
            assert await asyncio.gather(*[pool.fetchval("select $1::bytea", b) for b in bodies]) == bodies
            async with pool.acquire() as connection:
                await connection.execute("create temp table numbers (n int)")
                await connection.copy_records_to_table("numbers", records=[(n,) for n in range(50_000)])
                assert [n for (n,) in await connection.fetch("select n from numbers")] == list(range(50_000))
                with pytest.raises(TimeoutError):
                    await connection.execute("select pg_sleep(60)", timeout=0.05)
                heard = loop.create_future()
                await connection.add_listener("news", tell := lambda *news, to=heard: to.set_result(news[-1]))
                await pool.execute("notify news, 'hello'")
                assert await heard == "hello"
                await connection.remove_listener("news", tell)


async def test_redis(loop, tmp_path):
    port = free_port()
    with serving(["redis-server", "--bind", HOST, "--port", str(port), "--save", ""], port, cwd=tmp_path):
        async with redis.asyncio.Redis(host=HOST, port=port) as client:
            await asyncio.gather(*[client.set(len(body), body) for body in BODIES])
            assert await client.mget([len(body) for body in BODIES]) == BODIES
            async with client.pipeline() as pipeline:
                for _ in range(5000):
                    pipeline.incr("count")
                assert await pipeline.execute() == list(range(1, 5001))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.blpop("nothing"), 0.05)
            async with client.pubsub() as subscriber:
                await subscriber.subscribe("news")
                messages = subscriber.listen()
                assert (await anext(messages))["type"] == "subscribe"
                await client.publish("news", BODIES[2])
                assert (await anext(messages))["data"] == BODIES[2]


MCP_SERVER = """
import taktio
from mcp.server.mcpserver import MCPServer

server = MCPServer("shouter", log_level="ERROR")

@server.tool()
def shout(text: str) -> str:
    return text.upper()

taktio.aio.run(server.run_stdio_async())
"""


async def test_the_mcp_stdio_client(loop):
    path = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    server = StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER], env=path)
    async with stdio_client(server, sys.__stderr__) as pipes, ClientSession(*pipes) as session:
        await session.initialize()
        assert [tool.name for tool in (await session.list_tools()).tools] == ["shout"]
        texts = ["a" * 300_000, *map(str, range(20))]
        results = await asyncio.gather(*[session.call_tool("shout", {"text": text}) for text in texts])
        assert [result.content[0].text for result in results] == [text.upper() for text in texts]
