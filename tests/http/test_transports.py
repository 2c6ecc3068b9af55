"""Each library on our transport and on its own, against the same servers."""

import asyncio
import gzip
import pickle
import threading

import anyio
import httpx
import httpx2
import pytest

from taktio import http
from tests.http.servers import CHUNKED, ENCODERS, END, after, chunk, echo, hang_up, relay, reply, reset

OURS = {httpx: http.HttpxTransport, httpx2: http.Httpx2Transport}
OK, GZIP = b"HTTP/1.1 200 OK\r\n", b"Content-Encoding: gzip\r\n"
AWKWARD = {
    "plain": [reply(b"ok", b"X-A: 1\r\nx-a:  2 \r\nX-Empty:\r\nX-B: \xe9\r\nSet-Cookie: a=b\r\n")],
    "a byte at a time": [bytes([byte]) for byte in reply()],
    "chunks and trailers": [CHUNKED, b"2;x=y\r\nab\r\n1 \r\nc\r\n0\r\nT: 1\r\n\r\n"],
    "until close": [b"HTTP/1.0 200 OK\r\n\r\nabc", hang_up],
    "interim": [b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nA: b\r\n\r\n", reply()],
    "no reason": [b"HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n"],
    "no content": [b"HTTP/1.1 204 No Content\r\n\r\n"],
    "not modified": [b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n"],
    "bare line feeds": [b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok"],
    "folded header": [reply(b"ok", b"A: b\r\n  c\r\n")],
    "length twice": [reply(b"ok", b"Content-Length: 2\r\n")],
    "length and chunks": [
        OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(b"ok") + END
    ],
    "surplus": [reply(b"ok", b"Connection: close\r\n") + b"more"],
    "gzip": [reply(gzip.compress(b"abc"), GZIP)],
    "gzip twice": [reply(gzip.compress(gzip.compress(b"abc")), GZIP * 2)],
    "bad gzip": [reply(b"not gzip at all", GZIP)],
    "redirect": [lambda seen: reply(b"", b"Location: /b\r\n", 307) if seen.target == "/" else echo],
    "control bytes": [b"HTTP/1.1 200 \x01\xff\r\nSet-Cookie: a=\x01\x7f\r\nContent-Length: 0\r\n\r\n"],
    "lengths in a list": [OK + b"Content-Length: 2, 2\r\n\r\nok"],
    "another version": [b"HTTP/2.0 999 Odd\r\nContent-Length: 0\r\n\r\n"],
    "gzip, cut": [reply(gzip.compress(b"abc")[:-4], GZIP)],
    "gzip, then more": [reply(gzip.compress(b"abc") + b"junk", GZIP)],
    "gzip, empty": [reply(b"", GZIP)],
    "brotli": [reply(ENCODERS["br"](b"abc"), b"Content-Encoding: br\r\n")],
    "zstd": [reply(ENCODERS["zstd"](b"abc"), b"Content-Encoding: zstd\r\n")],
    "unknown coding": [reply(b"abc", b"Content-Encoding: x-gzip\r\n")],
    "not http": [b"hello\r\n\r\n"],
    "bad header": [OK + b"a b: c\r\n\r\n"],
    "two lengths": [reply(b"ok", b"Content-Length: 3\r\n")],
    "negative length": [OK + b"Content-Length: -1\r\n\r\n"],
    "bad chunk": [CHUNKED + b"zz\r\n"],
    "long head": [OK + b"A: " + b"a" * 300_000],
    "no answer": [hang_up],
    "reset": [reset],
    "cut head": [OK, hang_up],
    "cut body": [reply(b"abc")[:-1], hang_up],
    "cut chunks": [CHUNKED + chunk(b"a"), hang_up],
    "stalled head": [],
    "stalled body": [CHUNKED],
}


def on_both(library, call, **options):
    """What `call(client)` gives or the class it raises, which must be the same on both transports."""

    async def outcome(transport):
        async with library.AsyncClient(transport=transport, timeout=20, follow_redirects=True) as client:
            try:
                r = await call(client)
            except library.HTTPError as error:
                return type(error)
            return r.content, r.status_code, r.reason_phrase, r.http_version, r.headers.raw, dict(r.cookies)

    options = {"verify": False, **options}
    ours, theirs = (
        asyncio.run(outcome(kind(**options))) for kind in (OURS[library], library.AsyncHTTPTransport)
    )
    assert ours == theirs
    return ours


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_servers(library, serve, case):
    server, timeout = serve(*AWKWARD[case]), library.Timeout(20, read=0.03 if "stalled" in case else 20)
    on_both(library, lambda client: client.post(server.url, content=b"hi", timeout=timeout))


@pytest.mark.parametrize("case", ["plain", "gzip", "until close", "reset", "cut body", "stalled body"])
def test_awkward_servers_and_the_blocking_client(library, serve, case):
    server, timeout = serve(*AWKWARD[case]), library.Timeout(20, read=0.03 if "stalled" in case else 20)

    def outcome(kind):
        with library.Client(transport=kind(verify=False), timeout=timeout) as client:
            try:
                response = client.post(server.url, files={"f": b"data"})
            except library.HTTPError as error:
                return type(error)
            return response.content, response.headers.raw

    assert outcome(OURS[library]) == outcome(library.HTTPTransport)


def test_a_cookie_goes_back_as_it_came(library, serve):
    server = serve(AWKWARD["control bytes"])

    async def call(client):
        await client.get(server.url)
        return await client.get(server.url)

    on_both(library, call)
    assert server.requests[1].headers["cookie"] == server.requests[3].headers["cookie"]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize(
    "answer", [reply(b"abcde"), reply(gzip.compress(b"abcde"), GZIP)], ids=["plain", "gzip"]
)
def test_reading_in_pieces(library, serve, answer, size):
    server, states = serve(answer), []

    async def call(client):
        async with client.stream("GET", server.url) as r:
            late = r.aiter_bytes()
            states.append(
                ([piece async for piece in r.aiter_bytes(size)], r.num_bytes_downloaded, r.is_closed)
            )
            with pytest.raises(library.StreamConsumed):
                await anext(late)
        return await client.get(server.url)

    on_both(library, call)
    assert states[0] == states[1]


def test_the_server_sees_the_same_requests(library, serve):
    server = serve(lambda seen: reply()[:-2] if seen.method == "HEAD" else echo)
    form = {"Content-Type": "multipart/form-data; boundary=x"}

    async def pieces():
        yield b"a"
        yield b"b"

    async def call(client):
        await client.head(server.url)
        await client.get(server.url + "/é", params={"a": "b c"}, auth=("me", "pw"))
        await client.post(server.url, files={"f": b"data"}, headers=form)
        return await client.put(server.url, content=pieces())

    assert on_both(library, call)[0] == b"ab"
    seen = [(seen.method, seen.target, seen.headers, seen.body) for seen in server.requests]
    assert seen[:4] == seen[4:] and server.connections == 2


@pytest.mark.parametrize("first", ["aread", "aiter_raw", "aclose", "wrap"])
def test_a_response_is_left_in_the_same_state(library, serve, first):
    server, states = serve(reply()), []

    class Shouting(library.AsyncByteStream):
        def __init__(self, stream):
            self._stream, self.aclose = stream, stream.aclose

        async def __aiter__(self):
            async for piece in self._stream:
                yield piece.upper()

    async def call(client):
        async with client.stream("GET", server.url) as r:
            if first == "wrap":
                r.stream = Shouting(r.stream)
            elif first == "aiter_raw":
                assert [piece async for piece in r.aiter_raw()] == [b"ok"]
            else:
                await getattr(r, first)()
            try:
                found = [await r.aread(), await r.aread(), pickle.loads(pickle.dumps(r)).text]
            except library.StreamError as error:
                found = type(error)
            states.append(
                (
                    found,
                    r.is_closed,
                    r.is_stream_consumed,
                    r.num_bytes_downloaded,
                    first == "wrap" or r.elapsed.days,
                )
            )
        return await client.get(server.url)

    on_both(library, call)
    assert states[0] == states[1]


def test_failures_before_a_response(library, serve, authority, dead_port):
    url, secure = serve(echo).url, serve(echo, tls=authority.server("other.test")).url
    assert on_both(library, lambda c: c.get(f"http://127.0.0.1:{dead_port}")) is library.ConnectError
    assert on_both(library, lambda c: c.get("ftp://127.0.0.1/")) is library.UnsupportedProtocol
    assert on_both(library, lambda c: c.get(url, headers={"A": "b\r\nC: d"})) is library.LocalProtocolError
    assert on_both(library, lambda c: c.get(secure), verify=True) is library.ConnectError
    named = {"sni_hostname": "other.test"}
    assert on_both(library, lambda c: c.get(secure, extensions=named), verify=authority.client())[1] == 200


def test_limits(library, serve):
    server = serve(CHUNKED)

    async def call(client):
        async with client.stream("GET", server.url):
            await client.get(server.url, timeout=library.Timeout(20, pool=0.02))

    assert on_both(library, call, limits=library.Limits(max_connections=1)) is library.PoolTimeout


def test_proxies(library, serve, authority, monkeypatch):
    proxy, server = serve(relay), serve(echo, tls=authority.server())
    assert on_both(library, lambda c: c.get(server.url), proxy=proxy.url.replace("//", "//me:pw@"))[1] == 200
    assert [seen.headers["proxy-authorization"] for seen in proxy.requests] == ["Basic bWU6cHc="] * 2
    assert (
        on_both(library, lambda c: c.get(server.url), proxy=serve(reply(status=407)).url)
        is library.ProxyError
    )
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    on_both(library, lambda c: c.get(server.url))
    assert len(proxy.requests) == 3  # Only ours reads the variable: the client does that for its own.


def test_a_read_timeout_changed_after_the_headers_counts(library, serve):
    server = serve(CHUNKED)

    async def call(client):
        async with client.stream("GET", server.url, timeout=None) as response:
            response.request.extensions["timeout"]["read"] = 0.02
            await response.aread()

    assert on_both(library, call) is library.ReadTimeout


@pytest.mark.parametrize("layers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_compression_bomb(library, serve, layers):
    bomb = gzip.compress(bytes(1 << 20)) * 1000
    server = serve(reply(gzip.compress(bomb) if layers == 2 else bomb, GZIP * layers))

    async def main():
        async with (
            library.AsyncClient(transport=OURS[library]()) as client,
            client.stream("GET", server.url) as r,
        ):
            async for _ in r.aiter_bytes():
                pass

    with pytest.raises(library.DecodingError, match="bomb"):
        asyncio.run(main())


@pytest.mark.parametrize("event_loop", ["asyncio", "trio"])
def test_streaming_cancelling_and_reuse_under_anyio(library, serve, patient, event_loop):
    got_first = threading.Event()
    finishing = [after(got_first), END]
    server = serve(CHUNKED + chunk(b"a"), lambda seen: finishing if seen.target == "/ends" else None)
    transport = OURS[library](limits=library.Limits(max_connections=1))

    async def main():
        async with library.AsyncClient(transport=transport, timeout=20) as client:
            with anyio.CancelScope() as scope:
                async with client.stream("GET", server.url) as response:
                    scope.cancel()
                    await response.aread()
            for _ in range(2):
                async with client.stream("GET", server.url + "/ends") as response:
                    pieces = response.aiter_raw()
                    assert await anext(pieces) == b"a"
                    got_first.set()
                await pieces.aclose()

    anyio.run(main, backend=event_loop)
    assert server.connections == 2
    server.wait_all_closed()
