import asyncio
import os
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

import taktio
from taktio import Exec, http, ops
from taktio.http import Pool, Request
from tests.http.servers import CHUNKED, after, chunk, echo, hang_up, reply, reset


def test_many_requests_share_a_small_pool(host, serve):
    server = serve(echo)
    with Pool(max_connections=5) as pool:
        responses = host(taktio.gather(*[Request("GET", f"{server.url}/{n}", pool=pool) for n in range(200)]))
    assert [response.text for response in responses] == [f"/{n}" for n in range(200)]
    assert server.connections <= 5
    server.wait_all_closed()


def test_the_work_for_a_request_does_not_grow_with_the_pool(serve):
    def lines_run(idle):
        barrier = threading.Barrier(idle)
        server, lines = serve(lambda seen: after(barrier) if seen.target == "/all" else None, echo), []

        def trace(frame, event, _):
            lines.append(event)
            return trace if f"taktio{os.sep}http" in frame.f_code.co_filename else None

        with Pool(idle_seconds=60) as pool:
            Exec(taktio.gather(*[Request("GET", server.url + "/all", pool=pool) for _ in range(idle)]))
            request, before = Request("GET", server.url, pool=pool), sys.gettrace()
            sys.settrace(trace)
            try:
                Exec(request)
            finally:
                sys.settrace(before)
        assert server.connections == idle
        return lines.count("line")

    assert 0 < lines_run(200) <= lines_run(2)


def test_cancelling_at_random_leaks_no_slot_and_mixes_no_answers(run, serve):
    barrier, chance = threading.Barrier(10), random.Random(4)
    scripts = {"/stall": [], "/half": [CHUNKED + chunk(b"a")], "/all": [after(barrier), echo]}
    server, pool = serve(lambda seen: scripts.get(seen.target, echo)), Pool(max_connections=10)

    async def attempt(path, seconds):
        with suppress(TimeoutError):
            async with taktio.timeout(seconds):
                assert (await Request("GET", server.url + path, pool=pool)).text == path

    async def program():
        paths = [chance.choice(["/stall", "/half", f"/{n}", f"/{n}", f"/{n}"]) for n in range(120)]
        await taktio.gather(*[attempt(path, chance.random() ** 2 * 0.06) for path in paths])
        return await taktio.gather(*[Request("GET", server.url + "/all", pool=pool) for _ in range(10)])

    assert len(run(program())) == 10  # The server answers only when it holds ten at once.
    pool.close()
    server.wait_all_closed()


def test_a_full_pool_times_out_and_a_dropped_stream_frees_its_slot(serve):
    server, pool = serve(lambda seen: reply() if seen.target == "/ok" else CHUNKED), Pool(max_connections=1)
    request = Request("GET", server.url + "/ok", pool=pool, timeout=http.Timeout(pool=0.02))
    held = [Exec(http.stream(Request("GET", server.url, pool=pool)).__aenter__())]
    with pytest.raises(http.TimedOut, match="max_connections") as caught:
        Exec(request)
    assert caught.value.phase == "pool"
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(held.clear).result()
    assert Exec(request).body == b"ok"


@pytest.mark.parametrize("ending", [hang_up, reset, reply(b"late", status=408)])
def test_a_connection_that_went_stale_while_idle_is_not_used(serve, ending):
    idle, done = threading.Event(), []
    server = serve(echo, after(idle), ending, lambda seen: server.note(done, seen))
    Exec(Request("POST", server.url, content=b"1"))
    idle.set()
    server.wait_until(lambda: done or server.closed)
    idle.clear()
    assert Exec(Request("POST", server.url, content=b"2")).body == b"2"
    idle.set()
    assert [seen.body for seen in server.requests] == [b"1", b"2"]


@pytest.mark.parametrize("ending", [hang_up, reset])
@pytest.mark.parametrize(
    ("method", "idempotent", "sent"),
    [
        ("GET", None, 2),
        ("PUT", None, 2),
        ("POST", None, 1),
        ("PATCH", None, 1),
        ("POST", True, 2),
        ("DELETE", False, 1),
    ],
)
def test_only_an_idempotent_request_is_sent_again(serve, ending, method, idempotent, sent):
    server = serve(lambda _: ending if len(server.requests) == 2 else echo)
    Exec(Request("GET", server.url))
    try:
        assert Exec(Request(method, server.url, idempotent=idempotent)).status == 200 and sent == 2
    except (http.Truncated, http.NetworkError):
        assert sent == 1
    assert len(server.requests) == 1 + sent


@pytest.mark.parametrize(("ending", "sent"), [(hang_up, 2), ([b"HTTP/1.1 2", hang_up], 1)])
def test_a_request_is_sent_again_only_once_and_only_if_nothing_was_answered(serve, ending, sent):
    server = serve(lambda seen: echo if seen.method == "GET" else ending)
    Exec(Request("GET", server.url))
    with pytest.raises(http.Truncated):
        Exec(Request("POST", server.url, idempotent=True))
    assert len(server.requests) == 1 + sent


@pytest.mark.parametrize(
    ("answer", "options", "headers"),
    [
        (reply(b"ok", b"Connection: close\r\n"), {}, None),
        (reply().replace(b"1.1", b"1.0"), {}, None),
        (reply() + reply(b"unasked"), {}, None),
        (reply(), {}, {"Connection": "close"}),
        (reply(), {"idle_seconds": 0}, None),
        (reply(), {"max_idle": 0}, None),
    ],
)
def test_connections_that_must_not_be_reused(serve, answer, options, headers):
    server = serve(answer)
    with Pool(**options) as pool:
        assert [Exec(Request("GET", server.url, headers=headers, pool=pool)).body for _ in "ab"] == [
            b"ok"
        ] * 2
    assert server.connections == 2


def test_an_idle_connection_makes_way_for_another_server(serve):
    first, second = serve(echo), serve(echo)
    with Pool(max_connections=1) as pool:
        for server in (first, second):
            Exec(Request("GET", server.url, pool=pool))
        first.wait_all_closed()
        assert not second.closed


def test_the_default_pool_serves_one_host_after_another(serve):
    server = serve(echo)

    async def get():
        return (await Request("GET", server.url)).status

    assert [Exec(get()), asyncio.run(get()), trio.run(get), asyncio.run(get()), Exec(get())] == [200] * 5
    assert server.connections == 1


def test_the_default_pool_across_threads(serve):
    server = serve(echo)

    def work(name):
        return all(Exec(Request("GET", f"{server.url}/{name}{n}")).text == f"/{name}{n}" for n in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, "abcd"))
    assert server.connections <= 4
    server.wait_all_closed()  # With their threads.


FORK = """
import os, sys
from taktio import Exec, http
get = lambda path: Exec(http.Request("GET", sys.argv[1] + path)).text
held = Exec(http.stream(http.Request("GET", sys.argv[1] + "/held" + "x" * 20000)).__aenter__())
assert get("/before") == "/before"
if not os.fork():
    del held
    os._exit(get("/child") != "/child")
assert os.wait()[1] == 0 and get("/after") == "/after" and len(Exec(held.read())) == 20005
"""


def test_a_forked_child_leaves_its_parents_connections_alone(serve):
    server = serve(echo)
    subprocess.run([sys.executable, "-c", FORK, server.url], check=True)
    used = {seen.target: seen.sock for seen in server.requests}
    assert used["/before"] is used["/after"] is not used["/child"]


@pytest.mark.parametrize("first", ["refuses", "stalls"])
def test_the_next_address_is_tried(host, serve, dead_port, first):
    server = serve(echo)
    addresses = [
        (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", p)) for p in (dead_port, server.port)
    ]

    async def connect(op):
        await (taktio.Event().wait() if first == "stalls" and op.address[1] == dead_port else op)

    request = Request("GET", f"http://localhost:{server.port}")
    assert (
        host(taktio.handle(request, {ops.Resolve: lambda _: addresses, ops.Connect: connect})).status == 200
    )
    with pytest.raises(http.ConnectError, match="refused"):
        host(
            taktio.handle(
                Request("GET", f"http://localhost:{dead_port}"), {ops.Resolve: lambda _: addresses[:1] * 3}
            )
        )
