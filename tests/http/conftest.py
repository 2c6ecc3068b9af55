import socket
import ssl

import httpx
import httpx2
import pytest
import trustme

from taktio.http import exchange, pool
from tests.http.servers import Server


@pytest.fixture
def serve():
    servers = []

    def start(*script, kind=Server, **options):
        servers.append(kind(*script, **options))
        return servers[-1]

    yield start
    pool.DEFAULT.close()
    for server in servers:
        server.stop()


@pytest.fixture(params=[httpx, httpx2], ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture
def dead_port():
    """One that refuses connections, and that nobody else can take."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@pytest.fixture
def patient(monkeypatch):
    """On a loaded machine, the end of a body may take longer than the usual moment."""
    monkeypatch.setattr(exchange, "LINGER_SECONDS", 20)


class Authority:
    def __init__(self, folder):
        self.ca, self.file = trustme.CA(), folder / "ca.pem"
        self.ca.cert_pem.write_to_path(self.file)

    def server(self, name="127.0.0.1", **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(name, **options).configure_cert(context)
        return context

    def client(self):
        return ssl.create_default_context(cafile=self.file)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))
