"""The client and the transport, in httpx's own classes."""

import httpx

from taktio.http.adapting import Library, ResponseReading
from taktio.http.transport import AsyncTransport, DualTransport, SdkClient


class _HttpxResponse(ResponseReading, httpx.Response):
    pass


_LIBRARY = Library(httpx, _HttpxResponse, "httpcore", lenient=("gzip", "deflate", "br"))


class HttpxTransport(DualTransport, httpx.AsyncBaseTransport, httpx.BaseTransport):
    """A transport for `httpx.AsyncClient` and `httpx.Client`. For an async client, prefer `HttpxClient`.

    A client that is given a transport ignores its own `verify`, `cert` and `limits`: pass them here.

    Args:
        verify: True for the CAs that httpx trusts, a CA file or folder, an `ssl.SSLContext`, or False.
        cert: A client certificate: a PEM file, `(certificate, key)` or `(certificate, key, password)`.
        trust_env: Whether the environment may name CAs and, without `proxy`, a proxy.
        http1: Whether HTTP/1.1 may be used.
        http2: Whether HTTP/2 may be used. Requests that might use it go to httpx's own transport.
        limits: An `httpx.Limits`. By default, those of `Pool`.
        proxy: A URL or an `httpx.Proxy`. Requests through SOCKS go to httpx's own transport.
        uds: The path of a Unix socket to connect to, whatever the URL's host.
        local_address: The IP address to connect from.
        retries: How many times to try again to connect. A request that was sent is not retried.
        socket_options: Arguments for `setsockopt` on each socket.
    """

    library = _LIBRARY


class _HttpxClientTransport(AsyncTransport, httpx.AsyncBaseTransport):
    library = _LIBRARY
    in_client = True


class HttpxClient(SdkClient, httpx.AsyncClient):
    """An `httpx.AsyncClient` whose I/O runs on taktio, to give to an SDK as its `http_client`.

    Its defaults are those of the openai and anthropic SDKs: 5 s to connect and 600 s for each other wait,
    1,000 connections of which 100 are kept, TCP keep-alive, and redirects followed.

    Args:
        **options: Any of `httpx.AsyncClient`'s arguments. Requests that need HTTP/2, SOCKS or an upgrade
            go to httpx's own transport.
    """

    transport_class = _HttpxClientTransport
