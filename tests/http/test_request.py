import gzip
import io
import itertools
import pickle
import random
import socket
import sys
import traceback
import tracemalloc
import zlib

import httpx
import msgspec
import pytest

import taktio
from taktio import Exec, http, ops
from taktio.http import Request, decoding
from tests.http.servers import CHUNKED, ENCODERS, after, chunk, echo, hang_up, reply, reset

GZIP = b"Content-Encoding: gzip\r\n"
KEY = "sk-very-secret"


def test_json_goes_and_comes_back_on_one_connection(run, serve):
    server = serve(echo)

    async def program():
        return [await Request("post", server.url + "/v1?a=b", json={"é": n}, timeout=20) for n in range(3)]

    assert [(r.status, r.json()) for r in run(program())] == [(200, {"é": n}) for n in range(3)]
    seen = server.requests[0]
    assert (seen.method, seen.target, server.connections) == ("POST", "/v1?a=b", 1)
    assert seen.headers["content-type"] == "application/json"
    assert seen.headers["host"] == f"127.0.0.1:{server.port}"


def test_headers_ignore_case_and_keep_repeats(serve):
    lines = b"Set-Cookie: a=1\r\nX-Empty:\r\nset-cookie:  b=2 \r\n"
    headers = Exec(Request("GET", serve(reply(b"", lines)).url)).headers
    assert headers.get_all("SET-COOKIE") == ["a=1", "b=2"]
    assert dict(headers) == {"set-cookie": "a=1, b=2", "x-empty": "", "content-length": "0"}
    assert "X-EMPTY" in headers and "cookie" not in headers and headers.get("no", 1) == 1


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_a_response_round_trips(serve, codec):
    request = Request("GET", serve(reply(b"\xff\0", b"X-A: \xe9\r\n", 404)).url)
    response = Exec(request)
    loaded = codec.decode(codec.encode(response), type=http.Response)
    assert loaded == response and (loaded.status, loaded.headers["x-a"], loaded.body) == (404, "é", b"\xff\0")
    with pytest.raises(http.StatusError) as caught:
        loaded.raise_for_status()
    assert pickle.loads(pickle.dumps(caught.value)).response == response


def test_a_handler_can_answer_in_place_of_the_server(dead_port):
    answer = {Request: lambda op: http.Response(201, {"X-Method": op.method}, op.content)}
    response = Exec(taktio.handle(Request("PUT", f"http://127.0.0.1:{dead_port}", json=[1]), answer))
    assert (response.status, response.headers["x-method"], response.json()) == (201, "PUT", [1])


def test_a_url_as_typed_is_encoded_and_its_user_becomes_basic_auth(serve):
    server = serve(echo)
    url = f" HTTP://me:p%40ss@LocalHost:{server.port}/a b/é%2F?q=x y#part"
    assert Exec(Request("GET", url, headers={"user-agent": "mine"})).text == "/a%20b/%C3%A9%2F?q=x%20y"
    headers = server.requests[0].headers
    assert (headers["authorization"], headers["user-agent"]) == ("Basic bWU6cEBzcw==", "mine")


async def pieces():
    for piece in (b"ab", b"", b"c"):
        yield piece


@pytest.mark.parametrize(
    "make",
    [lambda: "abc", lambda: bytearray(b"abc"), lambda: [b"a", b"bc"], pieces, lambda: io.BytesIO(b"abc")],
)
@pytest.mark.parametrize("headers", [None, {"Content-Length": "3"}, {"Transfer-Encoding": "chunked"}])
def test_every_kind_of_body(serve, make, headers):
    assert Exec(Request("POST", serve(echo).url, content=make(), headers=headers)).body == b"abc"


def test_a_used_up_body_is_not_sent_again_as_an_empty_one(serve):
    request = Request("POST", serve(echo).url, content=pieces())
    Exec(request)
    with pytest.raises(http.InvalidRequest, match="used up"):
        Exec(request)


@pytest.mark.parametrize("content", [b"abc", [b"abc"], [b"a"]])
def test_a_wrong_content_length_is_refused(serve, content):
    with pytest.raises(http.InvalidRequest, match="says 2 bytes"):
        Exec(Request("POST", serve(echo).url, content=content, headers={"Content-Length": "2"}))


@pytest.mark.parametrize("tls", [False, True])
def test_large_bodies_both_ways(backend, serve, authority, tls):
    data = random.Random(1).randbytes(3_000_000)
    server = serve(echo, tls=authority.server() if tls else None)
    with http.Pool(verify=authority.file) as pool:
        assert Exec(Request("POST", server.url, content=data, pool=pool)).body == data


def stop_reading(seen):
    seen.sock.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("ending", [reset, stop_reading, None])
@pytest.mark.parametrize("client", ["bytes", "pieces", "tls", "blocking"])
def test_an_early_refusal_of_an_upload_is_delivered(serve, authority, client, ending):
    refusal, tls = reply(b"too big", status=413), authority.server() if client == "tls" else None
    server = serve(refusal, ending, lambda _: after(server.stopping), reads_body=False, tls=tls)
    content = bytes(30_000_000) if client == "bytes" else itertools.repeat(bytes(100_000))
    if client == "blocking":
        assert (
            httpx.Client(transport=http.HttpxTransport(), timeout=None).post(server.url, content=content).text
            == "too big"
        )
    else:
        request = Request("POST", server.url, content=content, pool=http.Pool(verify=False), timeout=None)
        assert Exec(request).body == b"too big"


def test_an_early_yes_does_not_cut_the_upload_short(host, serve):
    bodies = []
    server = serve(reply(), lambda seen: seen.read_body() or server.note(bodies, seen.body), reads_body=False)
    assert host(Request("POST", server.url, content=bytes(8_000_000))).body == b"ok"
    server.wait_until(lambda: bodies)
    assert len(bodies[0]) == 8_000_000


def redirect(status, location):
    return reply(b"moved", b"Location: %b\r\n" % location.encode(), status)


@pytest.mark.parametrize(
    ("status", "method", "then"),
    [
        (301, "POST", "GET"),
        (302, "PUT", "PUT"),
        (303, "PUT", "GET"),
        (307, "POST", "POST"),
        (308, "POST", "POST"),
    ],
)
def test_a_redirect_is_followed_only_when_asked(serve, status, method, then):
    server = serve(lambda seen: redirect(status, "../b?c#d") if seen.target == "/x/a" else echo)
    options = {"json": 1, "headers": {"Authorization": KEY}}
    assert Exec(Request(method, server.url + "/x/a", **options)).status == status
    assert Exec(Request(method, server.url + "/x/a", follow_redirects=True, **options)).status == 200
    last = server.requests[-1]
    assert (last.method, last.target, last.headers["authorization"], server.connections) == (
        then,
        "/b?c",
        KEY,
        1,
    )
    assert (last.body, "content-type" in last.headers) == ((b"", False) if then == "GET" else (b"1", True))


def test_credentials_do_not_follow_a_redirect_to_another_origin(serve):
    far = serve(reply(b"data: a\n\n"))
    near = serve(redirect(307, far.url))
    headers = dict.fromkeys(["Cookie", "X-Api-Key", "api-key", "X-Amz-Security-Token"], KEY) | {
        "X-Trace": "1"
    }
    request = Request("GET", near.url.replace("//", "//me:pw@"), headers=headers, follow_redirects=True)
    assert Exec(request).status == 200 and Exec(anext(http.events(request))).data == "a"
    assert set(far.requests[0].headers) == {"host", "user-agent", "accept-encoding", "x-trace"}
    assert set(far.requests[1].headers) - set(far.requests[0].headers) == {"accept"}
    assert far.requests[0].headers["host"] == f"127.0.0.1:{far.port}"


def test_redirects_that_cannot_be_followed(serve, dead_port):
    def follow(status, location, content=b"1"):
        Exec(Request("POST", serve(redirect(status, location)).url, content=content, follow_redirects=True))

    with pytest.raises(http.TooLarge, match="20 times"):
        follow(307, "/")
    with pytest.raises(http.ProtocolError, match="cannot be followed"):
        follow(302, "file:///nothing")
    with pytest.raises(http.InvalidRequest, match="used up"):
        follow(307, "/", pieces())
    with pytest.raises(http.NetworkError):  # Not a ConnectError, which would invite sending it again.
        follow(303, f"http://127.0.0.1:{dead_port}")


def test_a_host_is_encoded_by_idna_2008(serve):
    with http.Pool(proxy=serve(echo).url) as pool:
        assert Exec(Request("GET", "http://Straße.test/", pool=pool)).text == "http://xn--strae-oqa.test/"
    with pytest.raises(http.InvalidRequest):
        Request("GET", "http://a\u200db.test/")


TEXT = b"".join(b"line %d\n" % n for n in range(60_000))


@pytest.mark.parametrize(
    ("coding", "encode"),
    [
        (b"gzip", lambda: gzip.compress(TEXT, 1)),
        (b"GZIP", lambda: gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:], 1)),
        (b"deflate", lambda: zlib.compress(TEXT, 1)),
        (b"deflate", lambda: zlib.compress(TEXT, 1, wbits=-15)),
        (b"br", lambda: ENCODERS["br"](TEXT)),
        (b"zstd", lambda: ENCODERS["zstd"](TEXT)),
    ],
)
def test_compressed_bodies(serve, coding, encode):
    assert Exec(Request("GET", serve(reply(encode(), b"Content-Encoding: %b\r\n" % coding)).url)).body == TEXT


@pytest.fixture
def without(monkeypatch):
    """Hides packages from the decoders."""
    decoding.coding_for.cache_clear()
    yield lambda *names: [monkeypatch.setitem(sys.modules, name, None) for name in names]
    decoding.coding_for.cache_clear()


def test_zstandard_serves_in_place_of_zstd_and_a_missing_package_is_named(serve, without):
    without("compression.zstd", "backports.zstd", "brotli", "brotlicffi")
    assert (
        Exec(Request("GET", serve(reply(ENCODERS["zstd"](TEXT), b"Content-Encoding: zstd\r\n")).url)).body
        == TEXT
    )
    with pytest.raises(http.DecodingError, match="pip install 'brotli"):
        Exec(Request("GET", serve(reply(b"x", b"Content-Encoding: br\r\n")).url))


@pytest.mark.parametrize("case", [*ENCODERS, "empty members"])
@pytest.mark.parametrize("through", ["Request", "client"])
def test_decoding_lets_others_run(serve, case, through):
    if case in ENCODERS:
        body, coding = ENCODERS[case](bytes(8 << 20)), case
    else:
        body, coding = gzip.compress(gzip.compress(b"") * 4000), "gzip, gzip"
    url, turns = serve(reply(body, b"Content-Encoding: %b\r\n" % coding.encode())).url, []

    async def sleep(op):
        turns.append(op.seconds)
        await op

    program = Request("GET", url) if through == "Request" else http.Httpx2Client().get(url)
    Exec(taktio.handle(program, {ops.Sleep: sleep}))
    assert turns.count(0) >= (2 if case == "zstd" else 8)  # zstandard takes longer steps.


def test_head_has_no_body_whatever_its_headers_say(serve):
    server = serve(b"HTTP/1.1 200 OK\r\n" + GZIP + b"Content-Length: 99999999999\r\n\r\n")
    assert [Exec(Request("HEAD", server.url)).body for _ in range(2)] == [b"", b""]
    assert server.connections == 1


BAD = {
    "not http": ([b"SSH-2.0-OpenSSH\r\n"], http.ProtocolError),
    "bad status": ([b"HTTP/1.1 2x0 OK\r\n\r\n"], http.ProtocolError),
    "bad header": ([b"HTTP/1.1 200 OK\r\nno colon\r\n\r\n"], http.ProtocolError),
    "two lengths": ([reply(b"ok", b"Content-Length: 3\r\n")], http.ProtocolError),
    "bad chunk": ([CHUNKED + b"zz\r\n"], http.ProtocolError),
    "no answer": ([hang_up], http.Truncated),
    "reset": ([reset], http.NetworkError),
    "cut head": ([b"HTTP/1.1 200 OK\r\nA: b", hang_up], http.Truncated),
    "cut body": ([reply(b"abcdef")[:-2], hang_up], http.Truncated),
    "cut chunks": ([CHUNKED + chunk(b"a"), hang_up], http.Truncated),
    "cut gzip": ([reply(gzip.compress(b"abc")[:-4], GZIP + b"Connection: close\r\n")], http.Truncated),
    "bad gzip": ([reply(b"plain text", GZIP)[:-1]], http.DecodingError),
    "long head": ([b"HTTP/1.1 200 OK\r\nA: " + b"a" * 200_000], http.TooLarge),
    "endless 100": ([b"HTTP/1.1 100 Continue\r\n\r\n" * 9000], http.TooLarge),
    "long trailer": ([CHUNKED + b"0\r\nA: " + b"a" * 400_000], http.TooLarge),
    "long length": ([b"HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n"], http.TooLarge),
    "long chunks": ([CHUNKED + chunk(bytes(5000))], http.TooLarge),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_response_gives_a_typed_error_with_no_key_and_frees_the_connection(serve, case):
    script, kind = BAD[case]
    server, pool = serve(*script), http.Pool(max_connections=1)
    url = f"http://me:{KEY}@127.0.0.1:{server.port}/?key={KEY}"
    for _ in range(2):
        with pytest.raises(kind) as caught:
            Exec(Request("POST", url, headers={"X-Key": KEY}, max_body=1000, pool=pool, timeout=20))
        assert KEY not in "".join(traceback.format_exception(caught.value))
        server.wait_all_closed()


def test_a_compression_bomb_is_stopped_before_it_fills_memory(serve):
    server = serve(reply(gzip.compress(bytes(4 << 20)) * 250, GZIP))

    async def skim():
        async for _ in http.stream(Request("GET", server.url, max_body=1 << 20)):
            pass

    tracemalloc.start()
    try:
        for program in (Request("GET", server.url, max_body=1 << 20), skim()):
            with pytest.raises(http.TooLarge):
                Exec(program)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("script", [[], [CHUNKED + chunk(b"a")]])
@pytest.mark.parametrize("timeout", [0.05, http.Timeout(read=0.05)])
def test_a_stalled_server_times_out(host, serve, script, timeout):
    server = serve(*script)
    with pytest.raises(TimeoutError, match=r"0\.05 s") as caught:
        host(Request("GET", server.url, timeout=timeout))
    assert isinstance(caught.value, http.TimedOut)
    server.wait_all_closed()


def test_a_number_limits_the_whole_of_an_endless_response(serve):
    server = serve(CHUNKED, itertools.repeat(chunk(b"a")))
    with pytest.raises(http.TimedOut):
        Exec(Request("GET", server.url, timeout=0.15))


def test_a_server_that_does_not_read_times_the_write_out(serve):
    server = serve(lambda _: after(server.stopping), reads_body=False)
    with pytest.raises(http.TimedOut) as caught:
        Exec(Request("POST", server.url, content=bytes(30_000_000), timeout=http.Timeout(write=0.05)))
    assert caught.value.phase == "write"


def test_a_refused_connection_names_the_server(dead_port):
    with pytest.raises(http.ConnectError, match=f"127.0.0.1:{dead_port}: Connection refused"):
        Exec(Request("GET", f"http://127.0.0.1:{dead_port}"))


@pytest.mark.parametrize(
    "change",
    [
        {"url": f"http://127.0.0.1/{KEY}\r\nA: b"},
        {"url": f"http://127.0.0.1/?{KEY}\n"},
        {"url": f"http://me:{KEY}/x@127.0.0.1/"},
        {"url": f"127.0.0.1/{KEY}"},
        {"url": "http:///path"},
        {"url": "http://127.0.0.1:70000"},
        {"method": "GET / HTTP/1.1\r\n"},
        {"headers": {"X-Key": KEY + "\n"}},
        {"headers": {"X-Key": KEY + "\rA: b"}},
        {"headers": {"X-Key": KEY + "é"}},
        {"headers": {f"X-Key: {KEY}": ""}},
        {"headers": {"A\r\nB": "c"}},
        {"headers": {"Content-Length": "1", "Transfer-Encoding": "chunked"}},
        {"content": b"a", "json": {}},
    ],
)
def test_a_bad_request_is_refused_when_built_and_not_quoted(change):
    with pytest.raises(http.InvalidRequest) as caught:
        Request(**{"method": "GET", "url": "http://127.0.0.1/", **change})
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_what_describes_a_request_holds_no_key():
    request = Request("POST", f"https://me:{KEY}@127.0.0.1/v1?{KEY}", headers={"X-Key": KEY}, json=KEY)
    assert repr(request) == "Request('POST', 'https://127.0.0.1/v1')"
    assert KEY not in repr([request.describe(), http.Response(200, {"A": KEY}).headers])
    assert not request.idempotent and Request("GET", request.url).idempotent


def test_a_handler_may_change_a_request_before_it_forwards(serve):
    old, new = serve(reply()), serve(reply())

    async def reroute(request):
        request.url, request.headers = new.url, [*request.headers, ("X-Added", "1")]
        return await request

    Exec(taktio.handle(Request("POST", old.url, json=[1]), {Request: reroute}))
    (seen,) = new.requests
    assert (seen.headers["x-added"], seen.headers["content-type"]) == ("1", "application/json")
    assert not old.requests


def test_every_layer_of_compression_is_undone_up_to_a_limit(serve):
    body = gzip.compress(zlib.compress(b"abc"))
    twice = b"Content-Encoding: deflate, identity\r\n" + GZIP
    assert Exec(Request("GET", serve(reply(body, twice)).url)).body == b"abc"
    with pytest.raises(http.Truncated):
        Exec(Request("GET", serve(reply(body[:-1], twice)).url))
    with pytest.raises(http.TooLarge, match="5 times"):
        Exec(Request("GET", serve(reply(body, GZIP * 2000)).url))
