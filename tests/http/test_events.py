import asyncio
import gzip
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import taktio
from taktio import Exec, http, ops
from taktio.core.lowlevel import current_host
from taktio.http import Event, Request
from taktio.http.parsing import EventParser
from tests.http.servers import CHUNKED, END, SSE, after, chunk, hang_up, json_reply, reply


def parse(pieces):
    parser = EventParser(10_000)
    for piece in pieces:
        parser.feed(piece)
    return [parser.pop() for _ in iter(lambda: parser.oldest, None)]


def message(data, id=""):
    return Event("message", data, id)


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (b"data: a\ndata:b\ndata:  c\n\n", [message("a\nb\n c")]),
        (b"data\n\ndata\ndata\n\n", [message(""), message("\n")]),
        (b"data: a\r\rdata: b\r\n\r\ndata: c\n\r", [message("a"), message("b"), message("c")]),
        (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [message("a")]),
        (b": hi\n\nevent: lost\n\nData: x\ndata : y\ndata: z\n\n", [message("z")]),
        (b"event: e\nid: 1\ndata: a\n\nid: \0\ndata: b\n\n", [Event("e", "a", "1"), message("b", "1")]),
        (b"id: 1\n\ndata: a\n\nid\ndata: b\n\n", [message("a", "1"), message("b")]),
        (
            "data: é\u2028\x85\f😀\n\n".encode() + b"data: \xff\n\n",
            [message("é\u2028\x85\f😀"), message("\ufffd")],
        ),
    ],
)
def test_the_standard_at_every_split(wire, expected):
    assert parse(bytes([byte]) for byte in wire) == expected
    for at in range(1, len(wire)):
        assert parse([wire[:at], wire[at:]]) == expected


def by_the_book(wire):
    events, name, data, last_id = [], "", "", ""
    for line in re.split("\r\n|\r|\n", wire.decode("utf-8", "replace").removeprefix("\ufeff"))[:-1]:
        field, value = re.fullmatch("([^:]*)(?:: ?(.*))?", line).groups("")
        if not line:
            events += [Event(name or "message", data[:-1], last_id)] if data else []
            name = data = ""
        name = value if field == "event" else name
        data += value + "\n" if field == "data" else ""
        last_id = value if field == "id" and "\0" not in value else last_id
    return events


PARTS = [
    b"data:",
    b"data: a\n\n",
    b"data",
    b"event:",
    b"id:",
    b":",
    b" ",
    b"\n",
    b"\n\n",
    b"\r",
    b"\xef\xbb\xbf",
    b"\xc3",
    b"\xa9",
    b"\0",
]


@given(st.lists(st.sampled_from(PARTS), min_size=20, max_size=80), st.integers(1, 30))
def test_any_stream_parses_as_the_standard_says(parts, size):
    wire = b"".join(parts)
    assert parse(wire[at : at + size] for at in range(0, len(wire), size)) == by_the_book(wire)


async def collect(request, into, **options):
    async for event in http.events(request, **options):
        into.append(event.data)
    return into


def test_events_arrive_before_the_stream_ends(run, serve):
    seen_first = threading.Event()
    server = serve(SSE + chunk(b"retry: 5\ndata: a\n\n"), after(seen_first), chunk(b"data: b\n\n: bye") + END)

    async def program():
        async with http.events(Request("POST", server.url, json={}, timeout=10)) as stream:
            first = await anext(stream)
            seen_first.set()
            return stream.status, stream.retry, [first] + [event async for event in stream]

    assert run(program()) == (200, 5, [message("a"), message("b")])
    assert server.requests[0].headers["accept"] == "text/event-stream"


def test_gzipped_events(serve):
    server = serve(reply(gzip.compress(b"data: a\n\n"), b"Content-Encoding: gzip\r\n"))
    assert Exec(collect(Request("GET", server.url), [])) == ["a"]


@pytest.mark.parametrize(
    ("rest", "kind"),
    [
        ([chunk(b"data: hal") + END], http.Truncated),
        ([chunk(b"data: whole line\n") + END], http.Truncated),
        ([chunk(b"event: e\n") + END], http.Truncated),
        ([hang_up], http.Truncated),
        ([b"not a chunk\r\n"], http.ProtocolError),
        ([chunk(b"data: " + b"x" * 200)], http.TooLarge),
        ([chunk(b"data\n" * 200)], http.TooLarge),
    ],
)
def test_a_broken_stream_gives_its_good_events_and_then_raises(serve, rest, kind):
    server, got = serve(SSE + chunk(b"data: a\n\n"), rest), []
    with pytest.raises(kind):
        Exec(collect(Request("GET", server.url, pool=http.Pool(max_idle=0)), got, max_event=100))
    assert got == ["a"]
    server.wait_all_closed()


@pytest.mark.parametrize("status", [429, 200])
def test_a_reply_that_is_not_a_stream_comes_with_the_error(serve, status):
    with pytest.raises(http.StatusError) as caught:
        Exec(collect(Request("GET", serve(json_reply({"error": "no"}, status)).url), []))
    assert (caught.value.response.status, caught.value.response.json()) == (status, {"error": "no"})


@pytest.mark.parametrize("with_block", [True, False])
def test_stopping_at_the_last_event_keeps_the_connection(host, serve, patient, with_block):
    last = b"stop" if with_block else b"[DONE]"
    lingering = threading.Semaphore(0)
    server = serve(SSE + chunk(b"data: %b\n\n" % last), lambda _: lingering.acquire() and END)

    async def sleep(op):
        if op.seconds == 20:  # The wait for the body's end has begun.
            lingering.release()
        await op

    async def program():
        for _ in range(3):
            if with_block:
                async with http.events(Request("POST", server.url)) as stream:
                    await anext(stream)
            else:
                async for _ in http.events(Request("POST", server.url)):
                    break

    host(taktio.handle(program(), {ops.Sleep: sleep}))
    assert (len(server.requests), server.connections) == (3, 1)


def test_leaving_an_endless_stream_hangs_up(host, serve):
    server = serve(SSE + chunk(b"data: a\n\n"))

    async def program():
        async for _ in http.events(Request("POST", server.url)):
            break
        async with http.events(Request("POST", server.url)):
            pass

    host(program())
    server.wait_all_closed()


def test_a_cancelled_read_loses_no_bytes(host, serve):
    numbers = [b"%d," % n for n in range(100)]
    timed_out = threading.Semaphore(0)  # Each number races with the next read's cancellation.
    server = serve(
        CHUNKED, [[chunk(number), lambda _: timed_out.acquire() and None] for number in numbers], END
    )

    async def program():
        got = b""
        async with http.stream(Request("GET", server.url)) as body:
            while True:
                try:
                    async with taktio.timeout(0.0001):
                        got += await anext(body)
                except TimeoutError:
                    timed_out.release()
                except StopAsyncIteration:
                    return got

    assert host(program()) == b"".join(numbers)


def test_closing_a_stream_ends_another_tasks_read(host, serve):
    server = serve(b"HTTP/1.1 200 OK\r\n\r\n")

    async def close(body):
        await ops.Nop()
        await body.aclose()

    async def program():
        async with http.stream(Request("GET", server.url)) as body:
            await taktio.gather(body.read(), close(body))

    with pytest.raises(http.NetworkError, match="closed before"):
        host(program())
    server.wait_all_closed()


@pytest.mark.parametrize("waiting_for", ["a connection", "the headers"])
def test_closing_a_stream_that_another_task_is_opening_sends_nothing_more(serve, waiting_for):
    server = serve(lambda seen: {"/ok": reply(), "/held": CHUNKED}.get(seen.target))
    pool = http.Pool(max_connections=1)
    body, held = (http.stream(Request("GET", server.url + path, pool=pool)) for path in ("/", "/held"))

    async def close():
        await ops.Call(server.wait_until, lambda: len(server.requests) == 2)
        body.close()
        held.close()

    async def program():
        await Request("GET", server.url + "/ok", pool=pool)
        if waiting_for == "a connection":
            await held.__aenter__()
        with pytest.raises(http.HttpError):
            await taktio.gather(body.read(), close())
        await Request("GET", server.url + "/ok", pool=pool)

    with pool:
        Exec(program())
    assert len(server.requests) == 3


def lockstep(serve, answers, **options):
    """A server that sends each answer when the semaphore is released."""
    asked = threading.Semaphore(1)
    return asked, serve(SSE, [[lambda _: asked.acquire() and None, answer] for answer in answers], **options)


@pytest.mark.parametrize("tls", [False, True])
def test_a_reader_that_keeps_up_or_falls_behind_gets_every_event_and_keeps_the_connection(
    run, serve, authority, tls
):
    texts = [str(n) * (30_000 if n == 7 else 1) for n in range(20)]
    answers = [[chunk(b"data: "), chunk(text.encode() + b"\n\n")] for text in texts]
    asked, server = lockstep(serve, [*answers, END], tls=authority.server() if tls else None)

    async def program():
        for _ in range(2):
            got = []
            async for event in http.events(Request("GET", server.url, pool=pool)):
                got.append(event.data)
                asked.release()
                if len(got) == 14:
                    await ops.Nop()
            assert got == texts
            asked.release()

    with http.Pool(verify=False) as pool:
        run(program())
    assert server.connections == 1


def test_one_receive_serves_a_stream_and_is_withdrawn_when_its_reader_pauses(serve):
    asked, server = lockstep(serve, [chunk(b"data: a\n\n")] * 30)

    async def program():
        async with http.events(Request("GET", server.url)) as stream:
            for n in range(30):
                await anext(stream)
                asked.release()
                if n == 5:
                    before = taktio.backend_info().operations
            submitted = taktio.backend_info().operations - before
            await ops.Nop()
            await ops.Nop()
            return submitted, current_host().io_loop().outstanding()

    with taktio.open_backend() as backend:
        multishot = getattr(getattr(backend, "ring", None), "multishot_recv_bytes", 0)
    submitted, outstanding = asyncio.run(program())
    assert (submitted == 0 or not multishot) and not outstanding


def test_a_stream_goes_on_under_another_loop_and_thread(serve):
    asked, server = lockstep(serve, [chunk(b"data: %d\n\n" % n) for n in range(24)])
    stream, got = http.events(Request("GET", server.url)), []

    async def some():
        for _ in range(6):
            got.append(int((await anext(stream)).data))
            asked.release()

    asyncio.run(some())
    Exec(some())
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(asyncio.run, some()).result()
    Exec(some())
    assert got == list(range(24))


def test_a_stream_that_falls_silent_times_out(run, serve):
    asked, server = lockstep(serve, [chunk(b"data: a\n\n")] * 6)

    async def program():
        async with http.Httpx2Client() as client, client.stream("GET", server.url) as response:
            pieces = response.aiter_bytes()
            for _ in range(6):
                await anext(pieces)
                asked.release()
            response.request.extensions["timeout"] = {"read": 0.01}
            await anext(pieces)

    with pytest.raises(httpx2.ReadTimeout):
        run(program())
    server.wait_all_closed()


def test_a_read_is_failed_when_its_event_loop_moves_to_another_thread(serve):
    server = serve(CHUNKED)
    stream, event_loop = http.stream(Request("GET", server.url)), asyncio.new_event_loop()
    event_loop.run_until_complete(stream.__aenter__())
    reading = event_loop.create_task(stream.read())
    event_loop.run_until_complete(asyncio.sleep(0))
    server.accepted[0].sendall(chunk(b"a"))
    with ThreadPoolExecutor(1) as elsewhere, pytest.raises(RuntimeError, match="moved to another thread"):
        elsewhere.submit(event_loop.run_until_complete, reading).result()
    event_loop.close()


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_many_streams_lose_nothing_to_bursts_pauses_and_cancellations(host, serve, authority, tls):
    chance = random.Random(2)
    texts = [f"{n}" + "x" * chance.choice([0, 0, 0, 0, 50, 40_000]) for n in range(40)]
    wire = "".join(f"data: {text}\n\n" for text in texts).encode()
    cuts = sorted(
        {0, len(wire), *chance.sample(range(len(wire)), 20), *(m.end() for m in re.finditer(b"\n\n", wire))}
    )
    server = serve(
        SSE, [chunk(wire[a:b]) for a, b in pairwise(cuts)], END, tls=authority.server() if tls else None
    )

    async def read():
        got = []
        async with http.events(Request("GET", server.url, pool=pool)) as stream:
            while len(got) < len(texts):
                with suppress(TimeoutError):
                    async with taktio.timeout(chance.choice([None, None, 0])):
                        got.append((await anext(stream)).data)
                if chance.random() < 0.1:
                    await ops.Nop()
        return got

    with http.Pool(verify=False) as pool:
        assert host(taktio.gather(*[read() for _ in range(8)])) == [texts] * 8
    server.wait_all_closed()
