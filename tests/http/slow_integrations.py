"""The clients with the real tracer, and on the protocols that they leave to their libraries."""

import asyncio
import socket
import ssl

import h2.config
import h2.connection
import h2.events
import httpx
import httpx2
import pytest
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor, HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, TextMessage

from taktio import Exec, http
from tests.http.servers import Server, echo, pipe, reply
from tests.http.test_clients import CLIENTS, TRANSPORTS, fetch, is_ours


@pytest.mark.parametrize("scope", ["process", "client"])
def test_opentelemetry_gives_the_same_spans_and_headers(library, serve, dead_port, scope):
    server, exporter, provider = serve(reply(status=404)), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = {httpx: HTTPXClientInstrumentor, httpx2: HTTPX2ClientInstrumentor}[library]()

    def spans(make, get):
        exporter.clear()
        for url in (server.url, f"http://127.0.0.1:{dead_port}"):
            client = make()
            if scope == "client":
                tracer.instrument_client(client, tracer_provider=provider)
            try:
                ours = is_ours(get(client, url))
            except library.ConnectError:
                assert url != server.url
        found = exporter.get_finished_spans()
        assert f"{found[0].context.span_id:016x}" in server.requests[-1].headers["traceparent"]
        return ours, [
            (span.name, span.kind, dict(span.attributes), span.status.status_code) for span in found
        ]

    if scope == "process":
        tracer.instrument(tracer_provider=provider)
    try:
        stock = spans(library.AsyncClient, fetch)[1]
        assert len(stock) == 2
        assert spans(CLIENTS[library], fetch) == (True, stock)
        if scope == "process":
            assert spans(lambda: library.Client(transport=TRANSPORTS[library]()), library.Client.get) == (
                True,
                stock,
            )
    finally:
        if scope == "process":
            tracer.uninstrument()


class Http2Server(Server):
    def talk(self, sock):
        if isinstance(sock, ssl.SSLSocket):
            sock.do_handshake()
            if sock.selected_alpn_protocol() != "h2":
                return
        session = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        session.initiate_connection()
        sock.sendall(session.data_to_send())
        while data := sock.recv(65536):
            for event in [] if data.startswith(b"GET") else session.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    session.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            sock.sendall(session.data_to_send())


@pytest.mark.parametrize("tls", [False, True])
def test_http2_goes_to_the_library_and_a_request_says_why_it_cannot(library, serve, authority, tls):
    context = authority.server()
    context.set_alpn_protocols(["h2"])
    server = serve(kind=Http2Server, tls=context if tls else None)
    options = {"verify": authority.client(), "http2": True, "http1": tls}
    assert fetch(CLIENTS[library](**options), server.url).http_version == "HTTP/2"
    with library.Client(transport=TRANSPORTS[library](**options)) as client:
        assert client.get(server.url).http_version == "HTTP/2"
    with pytest.raises(http.HttpError, match="speaks only HTTP/2"):
        Exec(http.Request("GET", server.url, pool=http.Pool(verify=authority.file)))


class SocksServer(Server):
    def talk(self, sock):
        sock.recv(3)
        sock.sendall(b"\5\0")
        port = int.from_bytes(sock.recv(100)[-2:])
        with socket.create_connection(("127.0.0.1", port)) as far:
            sock.sendall(b"\5\0\0\1" + bytes(6))
            pipe(sock, far)


def test_socks_goes_to_the_library(library, serve, monkeypatch):
    proxy, server = serve(kind=SocksServer), serve(echo)
    url = proxy.url.replace("http", "socks5")
    assert fetch(CLIENTS[library](proxy=url), server.url).text == "/"
    monkeypatch.setenv("ALL_PROXY", url)
    assert fetch(CLIENTS[library](), server.url).text == "/"
    with library.Client(transport=TRANSPORTS[library]()) as client:
        assert client.get(server.url).text == "/"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert is_ours(fetch(CLIENTS[library](), server.url)) and proxy.connections == 3


class WebSocketServer(Server):
    def talk(self, sock):
        session = WSConnection(ConnectionType.SERVER)
        session.receive_data(sock.recv(65536))
        next(session.events())
        sock.sendall(session.send(AcceptConnection()))
        session.receive_data(sock.recv(65536))
        sock.sendall(session.send(TextMessage(next(session.events()).data.upper())))
        sock.recv(65536)


def test_a_websocket_goes_to_the_library(serve):
    url = serve(kind=WebSocketServer).url.replace("http", "ws")

    async def main():
        async with http.Httpx2Client() as client, client.websocket(url) as session:
            await session.send_text("hi")
            return await session.receive_text()

    assert asyncio.run(main()) == "HI"
