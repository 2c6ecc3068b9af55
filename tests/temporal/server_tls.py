"""Clients and workers behind TLS. The dev server has none, so a terminator stands before it."""

import asyncio
import ssl
import threading
from contextlib import suppress
from types import SimpleNamespace

import hpack
import pytest
import trustme

from taktio import Exec
from taktio.durable import StoreError
from taktio.temporal import TemporalStore
from tests.temporal import programs
from tests.temporal.cluster import Worker

KEY = "dummy-key-of-some-length"
PREFACE_BYTES, HEADERS_FRAME = 24, 1


class Terminator:
    """Wants a client's certificate, and notes the headers of each request that it passes on."""

    def __init__(self, authority, upstream_port):
        self.requests = []
        self._upstream_port = upstream_port
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._context.verify_mode = ssl.CERT_REQUIRED
        self._context.set_alpn_protocols(["h2"])
        authority.configure_trust(self._context)
        authority.issue_cert("127.0.0.1").configure_cert(self._context)
        self._up, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self._thread.start()
        self._up.wait()

    def close(self):
        self._done.set()
        self._thread.join()

    async def _serve(self):
        listener = await asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=self._context)
        self.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        self._up.set()
        await asyncio.to_thread(self._done.wait)
        listener.close()

    async def _relay(self, from_client, to_client):
        async def replies():
            while data := await from_server.read(1 << 16):
                to_client.write(data)

        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream_port)
        replying, decoder = asyncio.create_task(replies()), hpack.Decoder()
        with suppress(EOFError, OSError, asyncio.CancelledError):
            to_server.write(await from_client.readexactly(PREFACE_BYTES))
            while head := await from_client.readexactly(9):
                body = await from_client.readexactly(int.from_bytes(head[:3]))
                if head[3] == HEADERS_FRAME:
                    self.requests.append(dict(decoder.decode(body)))
                to_server.write(head + body)
        replying.cancel()
        to_server.close()
        to_client.transport.abort()


@pytest.fixture
def tls(server, tmp_path, monkeypatch):
    authority = trustme.CA()
    client = authority.issue_cert("client.test")
    files = {
        "SERVER_CA_CERT": authority.cert_pem,
        "CLIENT_CERT": client.cert_chain_pems[0],
        "CLIENT_KEY": client.private_key_pem,
    }
    settings = {"TEMPORAL_API_KEY": KEY}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
        settings[f"TEMPORAL_TLS_{name}_PATH"] = str(tmp_path / name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    terminator = Terminator(authority, server.port)
    yield SimpleNamespace(
        address=terminator.address, requests=terminator.requests, settings=settings, folder=tmp_path
    )
    terminator.close()


def test_a_run_goes_through_mutual_tls_with_the_key_on_each_request(tls, run_id):
    worker = Worker(tls, run_id, "only", **tls.settings)
    try:
        worker.ready()
        assert Exec(TemporalStore(tls.address, task_queue=run_id).run(run_id, programs.wide, 2)) == 2
    finally:
        worker.kill()
    methods = {request[":path"].rpartition("/")[2] for request in tls.requests}
    assert {"StartWorkflowExecution", "RespondActivityTaskCompleted"} <= methods
    assert {request.get("authorization") for request in tls.requests} == {f"Bearer {KEY}"}
    assert KEY not in worker.log.read_text()


def test_a_server_that_is_not_trusted_never_gets_the_key(tls):
    trustme.CA().cert_pem.write_to_path(tls.settings["TEMPORAL_TLS_SERVER_CA_CERT_PATH"])
    with pytest.raises(StoreError, match=r"certificate is not trusted.*TEMPORAL_TLS_SERVER_CA_CERT_PATH"):
        TemporalStore(tls.address).runs()
    assert tls.requests == []


def test_a_key_is_not_sent_to_a_server_without_tls(server, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", KEY)
    with pytest.raises(StoreError, match="does not speak TLS"):
        TemporalStore(server.address).runs()
