"""The ready clients beside their libraries' own, and the transports under the blocking client."""

import asyncio
import gzip
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
import pytest
import respx
import trustme

from taktio import http
from taktio._guard import is_transient
from taktio._interception import INTERCEPTOR
from tests.http.servers import CHUNKED, END, after, chunk, echo, relay, reply

CLIENTS = {httpx: http.HttpxClient, httpx2: http.Httpx2Client}
TRANSPORTS = {httpx: http.HttpxTransport, httpx2: http.Httpx2Transport}


def fetch(client, url, **options):
    async def main():
        async with client:
            return await client.get(url, **options)

    return asyncio.run(main())


def is_ours(response):
    return type(response.extensions["network_stream"]).__module__.startswith("taktio")


def test_the_defaults_are_the_sdks(library, serve):
    server = serve(lambda seen: reply(b"", b"Location: /b\r\n", 307) if seen.target == "/" else echo)
    client = CLIENTS[library]()
    assert isinstance(client, library.AsyncClient)
    assert client.timeout.as_dict() == {"connect": 5, "read": 600, "write": 600, "pool": 600}
    response = fetch(client, server.url)
    assert response.text == "/b" and is_ours(response)
    assert fetch(CLIENTS[library](follow_redirects=False), server.url).status_code == 307
    assert CLIENTS[library](timeout=None).timeout.read is None


def test_verify_and_cert_are_obeyed(library, serve, authority, tmp_path, monkeypatch):
    context, file, other = authority.server(), tmp_path / "me.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.ca.configure_trust(context)
    authority.ca.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(file)
    trustme.CA().configure_trust(other)
    server = serve(echo, tls=context)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert fetch(CLIENTS[library](cert=str(file)), server.url).status_code == 200
    with pytest.raises(library.ConnectError, match="refused the client's certificate") as caught:
        fetch(CLIENTS[library](), server.url)
    assert not is_transient(caught.value) and not is_transient(caught.value.__cause__)
    with pytest.raises(library.ConnectError, match="cannot be trusted"):
        fetch(CLIENTS[library](verify=other, cert=str(file)), server.url)


def test_an_auth_flow_runs_whenever_there_is_one(library, serve):
    class Twice(library.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            request.headers["X-First"] = (yield request).text
            yield request

    server = serve(echo)
    assert len(fetch(CLIENTS[library](auth=Twice()), f"{server.url}/a").history) == 1
    fetch(CLIENTS[library](), server.url.replace("://", "://me:pw@"))
    assert server.requests[1].headers["x-first"] == "/a"
    assert server.requests[2].headers["authorization"] == "Basic bWU6cHc="


def test_limits_are_obeyed(library, serve):
    server, limits = serve(CHUNKED), library.Limits(max_connections=1)

    async def main():
        async with CLIENTS[library](limits=limits) as client, client.stream("GET", server.url):
            await client.get(server.url, timeout=library.Timeout(20, pool=0))

    with pytest.raises(library.PoolTimeout):
        asyncio.run(main())


@pytest.mark.parametrize("exempt", ["", "127.0.0.1", "127.0.0.0/8", "*"])
def test_a_client_routes_as_its_library_does(library, serve, monkeypatch, exempt):
    proxy, server = serve(reply(b"proxy")), serve(reply(b"direct"))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", exempt)
    mock = library.MockTransport(lambda _: library.Response(200, text="mock"))
    for options in [
        {},
        {"trust_env": False},
        {"proxy": proxy.url},
        {"transport": mock},
        {"mounts": {"all://": mock}},
    ]:
        ours, theirs = (
            fetch(kind(verify=False, **options), server.url)
            for kind in (CLIENTS[library], library.AsyncClient)
        )
        assert ours.text == theirs.text and (ours.text == "mock" or is_ours(ours))


def test_respx_answers_for_clients_and_transports(serve):
    server = serve(reply(b"real"))
    with respx.mock() as router:
        router.get(server.url + "/").respond(text="mock")
        assert fetch(http.HttpxClient(verify=False), server.url).text == "mock"
        assert httpx.Client(transport=http.HttpxTransport(verify=False)).get(server.url).text == "mock"
        with pytest.raises(AssertionError, match="not mocked"):
            fetch(http.HttpxClient(verify=False), server.url + "/other")
        assert not server.requests
        with pytest.warns(RuntimeWarning, match="for real"):  # respx does not know httpx2.
            fetch(http.Httpx2Client(), server.url)
    assert is_ours(fetch(http.HttpxClient(), server.url))


def test_a_wrapper_on_the_librarys_transport_sees_requests_that_stay_ours(library, serve, monkeypatch):
    server = serve(reply(gzip.compress(b"ok"), b"Content-Encoding: gzip\r\n"))

    def tracing(method):
        def traced(transport, request):
            request.headers["traceparent"] = "1"
            return method(transport, request)

        return traced

    for kind, name in [
        (library.AsyncHTTPTransport, "handle_async_request"),
        (library.HTTPTransport, "handle_request"),
    ]:
        monkeypatch.setattr(kind, name, tracing(getattr(kind, name)))
    with library.Client(transport=TRANSPORTS[library]()) as client:
        responses = [client.get(server.url), fetch(CLIENTS[library](), server.url)]
    assert [(response.text, is_ours(response)) for response in responses] == [("ok", True)] * 2
    assert [seen.headers["traceparent"] for seen in server.requests] == ["1", "1"]


def test_the_trace_extension_is_left_to_the_library(library, serve):
    events = []

    async def trace(name, _):
        events.append(name)

    fetch(CLIENTS[library](verify=False), serve(echo).url, extensions={"trace": trace})
    assert "connection.connect_tcp.complete" in events


@pytest.mark.parametrize("blocking", [False, True])
def test_the_transports_socket_settings(library, serve, tmp_path_factory, dead_port, blocking):
    def get(url, **options):
        transport = TRANSPORTS[library](**options)
        if blocking:
            return library.Client(transport=transport).get(url)
        return asyncio.run(library.AsyncClient(transport=transport).get(url))

    path = str(tmp_path_factory.mktemp("uds") / "s")
    serve(lambda seen: reply(seen.headers["host"].encode()), path=path)
    assert get(f"http://127.0.0.1:{dead_port}/", uds=path).text == f"127.0.0.1:{dead_port}"
    server, option = serve(echo), (socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    local = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"
    client_side = get(server.url, local_address=local, socket_options=[(*option, 1)]).extensions[
        "network_stream"
    ]
    assert server.requests[0].peer[0] == local
    assert client_side.get_extra_info("ssl_object") is None

    failures = [ConnectionRefusedError(111, "refused")]

    class Flaky(tuple):  # An option that fails the first socket it is set on.
        def __iter__(self):
            if failures:
                raise failures.pop()
            return iter((*option, 1))

    assert get(server.url, retries=1, socket_options=[Flaky()]).status_code == 200 and not failures
    with pytest.raises(library.ConnectError):
        get(f"http://127.0.0.1:{dead_port}", retries=1)


def test_a_client_sets_tcp_keep_alive_and_tells_of_its_connection(library, serve):
    server = serve(echo)

    async def main():
        async with CLIENTS[library]() as client:
            info = (await client.get(server.url)).extensions["network_stream"].get_extra_info
            return info("server_addr"), bool(
                info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            )

    assert asyncio.run(main()) == (("127.0.0.1", server.port), True)


def test_the_blocking_client_streams_through_a_tunnel_inside_a_running_loop(library, serve, authority):
    got_first = threading.Event()
    proxy = serve(relay)
    server = serve(
        CHUNKED, lambda seen: chunk(seen.body), after(got_first), chunk(b"!") + END, tls=authority.server()
    )
    transport = TRANSPORTS[library](verify=authority.client(), proxy=proxy.url)

    async def main():
        with library.Client(transport=transport) as client:
            with client.stream("POST", server.url, content=iter([b"a", b"b"])) as response:
                pieces = response.iter_bytes()
                first = next(pieces)
                got_first.set()
                assert [first, *pieces] == [b"ab", b"!"]
            assert client.post(server.url, content=bytes(3_000_000)).content == bytes(3_000_000) + b"!"

    asyncio.run(main())
    assert server.connections == 1
    server.wait_all_closed()


def test_the_blocking_clients_limit_counts_for_all_its_threads(serve):
    server = serve(lambda seen: CHUNKED if seen.target == "/held" else echo)
    transport = http.HttpxTransport(limits=httpx.Limits(max_connections=2))
    with (
        httpx.Client(transport=transport, base_url=server.url, timeout=20) as client,
        ThreadPoolExecutor(6) as threads,
    ):
        assert list(threads.map(lambda n: client.get(f"/{n}").text, range(40))) == [
            f"/{n}" for n in range(40)
        ]
        assert server.connections <= 2
        with client.stream("GET", "/held"), client.stream("GET", "/held"), pytest.raises(httpx.PoolTimeout):
            threads.submit(client.get, "/", timeout=httpx.Timeout(20, pool=0)).result()


def test_an_interceptor_sees_each_request_once_whichever_way_it_goes(library, serve):
    server, seen = serve(echo), []

    async def record(module, request, send, blocking):
        seen.append(request.url.path)
        return module.Response(200, text="kept") if request.url.path == "/kept" else await send(request)

    async def trace(*_):
        pass

    restore = INTERCEPTOR.set(record)
    try:
        assert fetch(CLIENTS[library](), server.url + "/kept").text == "kept"
        fetch(CLIENTS[library](verify=False), server.url + "/stock", extensions={"trace": trace})
        fetch(CLIENTS[library](transport=TRANSPORTS[library]()), server.url + "/twice")
        fetch(CLIENTS[library](transport=library.AsyncHTTPTransport(verify=False)), server.url + "/given")
        library.Client(transport=TRANSPORTS[library]()).get(server.url + "/blocking")
    finally:
        INTERCEPTOR.reset(restore)
    assert seen == ["/kept", "/stock", "/twice", "/given", "/blocking"]
    assert [each.target for each in server.requests] == seen[1:]


def test_importing_loads_neither_httpx_and_a_star_import_needs_neither():
    check = """if True:
        import sys
        sys.modules["httpx"] = None
        import taktio.http
        assert "httpx2" not in sys.modules
        from taktio.http import *
        assert Request and Httpx2Client and "HttpxClient" not in dir()
    """
    subprocess.run([sys.executable, "-c", check], check=True)


def test_verify_may_be_none_and_cert_a_list_as_in_the_library(
    library, serve, authority, tmp_path, monkeypatch
):
    server, file = serve(echo, tls=authority.server()), tmp_path / "me.pem"
    authority.ca.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(file)
    with pytest.raises(library.ConnectError, match="cannot be trusted"):
        fetch(CLIENTS[library](verify=None), server.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert fetch(CLIENTS[library](verify=None, cert=[str(file)] * 2), server.url).status_code == 200
