"""The client and the transport, in httpx2's own classes."""

import httpx2

from taktio.http.adapting import Library, ResponseReading
from taktio.http.transport import AsyncTransport, DualTransport, SdkClient


class _Httpx2Response(ResponseReading, httpx2.Response):
    pass


_LIBRARY = Library(httpx2, _Httpx2Response, "httpcore2", lenient=("deflate", "br"))


class Httpx2Transport(DualTransport, httpx2.AsyncBaseTransport, httpx2.BaseTransport):
    """A transport for `httpx2.AsyncClient` and `httpx2.Client`. For an async client, prefer `Httpx2Client`.

    A client that is given a transport ignores its own `verify`, `cert` and `limits`: pass them here.

    Args:
        verify: True for the CAs that httpx2 trusts, a CA file or folder, an `ssl.SSLContext`, or False.
        cert: A client certificate: a PEM file, `(certificate, key)` or `(certificate, key, password)`.
        trust_env: Whether the environment may name CAs and, without `proxy`, a proxy.
        http1: Whether HTTP/1.1 may be used.
        http2: Whether HTTP/2 may be used. Requests that might use it go to httpx2's own transport.
        limits: An `httpx2.Limits`. By default, those of `Pool`.
        proxy: A URL or an `httpx2.Proxy`. Requests through SOCKS go to httpx2's own transport.
        uds: The path of a Unix socket to connect to, whatever the URL's host.
        local_address: The IP address to connect from.
        retries: How many times to try again to connect. A request that was sent is not retried.
        socket_options: Arguments for `setsockopt` on each socket.
    """

    library = _LIBRARY


class _Httpx2ClientTransport(AsyncTransport, httpx2.AsyncBaseTransport):
    library = _LIBRARY
    in_client = True


class Httpx2Client(SdkClient, httpx2.AsyncClient):
    """An `httpx2.AsyncClient` whose I/O runs on taktio, to give to an SDK as its `http_client`.

    Its defaults are those of the openai and anthropic SDKs: 5 s to connect and 600 s for each other wait,
    1,000 connections of which 100 are kept, TCP keep-alive, and redirects followed.

    Args:
        **options: Any of `httpx2.AsyncClient`'s arguments. Requests that need HTTP/2, SOCKS or an upgrade
            go to httpx2's own transport.
    """

    transport_class = _Httpx2ClientTransport
