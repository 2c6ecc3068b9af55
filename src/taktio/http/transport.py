"""The transports and the client, for httpx and httpx2 alike.

A request goes one of three ways. Usually it goes straight to our pool. If a tracer or a mock has wrapped
the library's own transport, it goes through that wrapper, and then to our pool. And the library's own
transport takes what we do not serve, and everything while httpcore is mocked.
"""

from __future__ import annotations

import os
import socket
import ssl
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from math import inf
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

from taktio._interception import INTERCEPTOR, intercept, intercept_blocking
from taktio.http import urls
from taktio.http.adapting import Library
from taktio.http.blocking import BlockingDialer, SharedPool, finish
from taktio.http.dialing import Cert, Verify, make_context
from taktio.http.errors import HttpError
from taktio.http.exchange import Exchange
from taktio.http.internals import TransportFactory, stock_transport_on
from taktio.http.parsing import header_pairs
from taktio.http.pool import Pool
from taktio.http.urls import Proxy
from taktio.http.writing import RequestHead, make_head

_HTTP_SCHEMES = {"ws": "http", "wss": "https"}
# As the anthropic SDK sets them, so that a router does not forget a connection while a model thinks.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in [("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 60), ("TCP_KEEPCNT", 5)]
    if hasattr(socket, name)
]


class AsyncTransport:
    library: ClassVar[Library]
    response_class: ClassVar[type]
    in_client: ClassVar[bool] = False  # A client reads the proxy variables itself.

    def __init__(
        self,
        *,
        verify: Verify = True,
        cert: Cert | None = None,
        trust_env: bool = True,
        http1: bool = True,
        http2: bool = False,
        limits: Any = None,
        proxy: Any = None,
        uds: str | None = None,
        local_address: str | None = None,
        retries: int = 0,
        socket_options: Iterable[tuple[Any, ...]] | None = None,
    ) -> None:
        module = self.library.module
        if proxy is not None and not isinstance(proxy, module.Proxy):
            proxy = module.Proxy(proxy)
        self._connections = Pool(trust_env=trust_env and not self.in_client, **_pool_limits(limits))
        dialer = self._connections._dialer
        default_context = partial(module.create_ssl_context, trust_env=trust_env)  # Trust whom it would.
        dialer.context = _context(default_context, verify, cert)
        dialer.uds, dialer.local_address, dialer.retries = uds, local_address, retries
        dialer.socket_options = list(socket_options or ())
        self._proxy, self._http2 = proxy, http2
        self._serves_none = (http2 and not http1) or (proxy is not None and _is_socks(str(proxy.url)))
        if proxy is not None and not self._serves_none:
            dialer.proxy = _our_proxy(proxy)
            if proxy.ssl_context is not None or self.in_client:
                dialer.proxy_context = _context(default_context, proxy.ssl_context or True, None)
        self._socks_variables = (
            dialer.trust_env
            and proxy is None
            and any(name.lower().endswith("_proxy") and _is_socks(url) for name, url in os.environ.items())
        )
        self._options: dict[str, Any] = {
            "http1": http1,
            "http2": http2,
            "uds": uds,
            "local_address": local_address,
        }
        self._options |= {"retries": retries, "socket_options": dialer.socket_options}
        self._options |= {} if limits is None else {"limits": limits}
        self._stock: dict[tuple[type, Any], Any] = {}
        if self._serves_none:
            self._stock_transport(module.AsyncHTTPTransport, proxy)  # Which names a missing package now.

    async def handle_async_request(self, request: Any) -> Any:
        """Send one of the library's requests, and give its response with the body unread."""
        interceptor = INTERCEPTOR.get()
        if interceptor is not None:
            return await intercept(interceptor, self.library.module, request, self.handle_async_request)
        library = self.library
        stock = library.module.AsyncHTTPTransport
        try:
            head = _head_of(request)
            if self._hands_over(request, head, "AsyncConnectionPool", "handle_async_request"):
                return await self._stock_for(stock, head).handle_async_request(request)
            if _is_wrapped(stock.handle_async_request, library.module.__name__):
                pool = SimpleNamespace(handle_async_request=self._handle_core_request)
                response = await stock_transport_on(stock, pool).handle_async_request(request)
                return self._adopt(response, request)
            exchange = Exchange(head, request.extensions)
            await exchange.start(self._connections._local_pool(), self._body(request.stream))
        except HttpError as error:
            raise library.error(error) from error
        return _response(self.response_class, exchange, library.async_body(exchange, library), request)

    async def aclose(self) -> None:
        """Close the connections."""
        self._connections.close()
        for transport in self._stock.values():
            if hasattr(transport, "aclose"):
                await transport.aclose()

    async def _handle_core_request(self, request: Any) -> Any:
        exchange = Exchange(_head_of_core(request), request.extensions)
        try:
            await exchange.start(self._connections._local_pool(), self._body(request.stream))
        except HttpError as error:
            raise self.library.error(error) from error
        return _core_response(exchange, self.library.async_body(exchange, self.library))

    def _adopt(self, response: Any, request: Any) -> Any:
        """In our class, so that decoding it is bounded."""
        if type(response) is not self.library.module.Response or response.is_stream_consumed:
            return response
        parts = {name: getattr(response, name) for name in ("headers", "stream", "extensions")}
        return self.response_class(response.status_code, request=request, **parts)

    def _body(self, stream: Any) -> Any:
        return b"".join(stream) if type(stream) is self.library.module.ByteStream else stream

    def _hands_over(self, request: Any, head: RequestHead, pool: str, method: str) -> bool:
        if self._serves_none or (self._http2 and head.origin.scheme == "https"):
            return True
        if head.upgrades or head.method == b"CONNECT" or "trace" in request.extensions:
            return True
        if self._socks_variables and _is_socks(urls.proxy_variable(head.origin)[1]):
            return True
        name = self.library.core
        if _is_mocked(name, pool, method):
            return True
        if name != "httpcore" and "respx" in sys.modules and _is_mocked("httpcore", pool, method):
            warnings.warn(
                f"httpx is mocked, but this request uses httpx2 and goes to {head.origin} for real; "
                "use http.HttpxClient, or a mock that knows httpx2",
                RuntimeWarning,
                stacklevel=1,
            )
        return False

    def _stock_for(self, kind: type, head: RequestHead) -> Any:
        proxy = self._proxy
        if proxy is None and self._connections._dialer.trust_env:
            url = urls.proxy_variable(head.origin)[1]
            proxy = (url if "://" in url else f"http://{url}") if url else None
        return self._stock_transport(kind, proxy)

    def _stock_transport(self, kind: type, proxy: Any) -> Any:
        if (kind, proxy) not in self._stock:
            made = kind(verify=self._connections._dialer.context(), proxy=proxy, **self._options)
            self._stock.setdefault((kind, proxy), made)
        return self._stock[kind, proxy]


class DualTransport(AsyncTransport):
    """Serves the blocking client too."""

    _shared: SharedPool | None = None

    def handle_request(self, request: Any) -> Any:
        """The same, for the blocking client."""
        interceptor = INTERCEPTOR.get()
        if interceptor is not None:
            return intercept_blocking(interceptor, self.library.module, request, self.handle_request)
        module = self.library.module
        stock = module.HTTPTransport
        try:
            head = _head_of(request)
        except HttpError as error:
            raise self.library.error(error) from error
        if self._hands_over(request, head, "ConnectionPool", "handle_request"):
            return self._stock_for(stock, head).handle_request(request)
        if _is_wrapped(stock.handle_request, module.__name__):
            pool = SimpleNamespace(
                handle_request=lambda it: _core_response(*self._send(_head_of_core(it), it))
            )
            return stock_transport_on(stock, pool).handle_request(request)
        return _response(module.Response, *self._send(head, request), request)

    def close(self) -> None:
        """Close the blocking client's connections."""
        if (pool := vars(self).pop("_shared", None)) is not None:
            pool.close()
        for transport in self._stock.values():
            if hasattr(transport, "close"):
                transport.close()

    def _send(self, head: RequestHead, request: Any) -> tuple[Exchange, Any]:
        exchange, body = Exchange(head, request.extensions), self._body(request.stream)
        try:
            finish(exchange.start(self._shared_pool(), body if type(body) is bytes else iter(body)))
        except HttpError as error:
            raise self.library.error(error) from error
        return exchange, self.library.blocking_body(exchange, self.library)

    def _shared_pool(self) -> SharedPool:
        if self._shared is not None and self._shared.thread is None:  # It is the parent process's.
            del self._shared
        if (pool := self._shared) is None:
            made = SharedPool(BlockingDialer(**vars(self._connections._dialer)), *self._connections._limits)
            pool = vars(self).setdefault("_shared", made)  # Another thread may have been first.
        return pool


class _GivenTransport:
    """One that a client was given. It is used as it is, but an interceptor still sees its requests."""

    def __init__(self, library: Library, transport: Any) -> None:
        self._library, self._given = library, transport

    async def handle_async_request(self, request: Any) -> Any:
        send = self._given.handle_async_request
        interceptor = INTERCEPTOR.get()
        return await (
            intercept(interceptor, self._library.module, request, send) if interceptor else send(request)
        )

    async def aclose(self) -> None:
        await self._given.aclose()

    async def __aenter__(self) -> Any:
        await self._given.__aenter__()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await self._given.__aexit__(*failure)


class SdkClient(TransportFactory):
    transport_class: ClassVar[type[AsyncTransport]]

    def __init__(self, **options: Any) -> None:
        library = self.transport_class.library
        options.setdefault("timeout", library.module.Timeout(600, connect=5))
        options.setdefault(
            "limits", library.module.Limits(max_connections=1000, max_keepalive_connections=100)
        )
        options.setdefault("follow_redirects", True)
        if options.get("transport") is not None:
            options["transport"] = _GivenTransport(library, options["transport"])
        if mounts := options.get("mounts"):
            options["mounts"] = {key: it and _GivenTransport(library, it) for key, it in mounts.items()}
        super().__init__(**options)

    def _new_transport(self, **options: Any) -> Any:
        return self.transport_class(socket_options=_KEEPALIVE, **options)


def _head_of(request: Any) -> RequestHead:
    url, extensions = request.url, request.extensions
    scheme = url.scheme
    origin = urls.origin_of(
        _HTTP_SCHEMES.get(scheme, scheme), url.raw_host.decode(), url.port, extensions.get("sni_hostname")
    )
    return make_head(origin, request.method, extensions.get("target") or url.raw_path, request.headers.raw)


def _head_of_core(request: Any) -> RequestHead:
    url, scheme = request.url, request.url.scheme.decode()
    origin = urls.origin_of(
        _HTTP_SCHEMES.get(scheme, scheme), url.host.decode(), url.port, request.extensions.get("sni_hostname")
    )
    return make_head(origin, request.method.decode(), url.target, request.headers)


def _extensions(exchange: Exchange) -> dict[str, Any]:
    line = exchange.parser.head.partition(b"\n")[0]
    return {
        "http_version": line[:8],
        "reason_phrase": line[13:].rstrip(b"\r"),
        "network_stream": exchange.connection,
    }


def _response(kind: type, exchange: Exchange, body: Any, request: Any) -> Any:
    parser = exchange.parser
    response = kind(
        parser.status,
        headers=header_pairs(parser.head),
        stream=body,
        request=request,
        extensions=_extensions(exchange),
    )
    if parser.head.isascii():
        response.headers.encoding = "ascii"  # Or it decodes every header to find that out.
    return response


def _core_response(exchange: Exchange, body: Any) -> Any:
    headers = header_pairs(exchange.parser.head)
    return SimpleNamespace(
        status=exchange.parser.status, headers=headers, stream=body, extensions=_extensions(exchange)
    )


def _is_wrapped(method: Any, package: str) -> bool:
    """Whether something has replaced one of a package's methods. A wrapper can copy all but its globals."""
    return (
        type(method) is not FunctionType
        or method.__globals__.get("__name__", "").partition(".")[0] != package
    )


def _is_mocked(core: str, pool: str, method: str) -> bool:
    kind = getattr(sys.modules.get(core), pool, None)
    return kind is not None and _is_wrapped(getattr(kind, method), core)


def _is_socks(url: str) -> bool:
    return url.lower().startswith("socks")


def _context(
    default: Callable[[], ssl.SSLContext], verify: Verify, cert: Cert | None
) -> Callable[[], ssl.SSLContext]:
    if verify is True and cert is None:
        return cache(default)
    context = make_context(default() if verify is True else verify, cert)
    return lambda: context


def _pool_limits(limits: Any) -> dict[str, Any]:
    if limits is None:
        return {}
    given = {
        "max_connections": limits.max_connections,
        "max_idle": limits.max_keepalive_connections,
        "idle_seconds": limits.keepalive_expiry,
    }
    return {name: inf if value is None else value for name, value in given.items()}


def _our_proxy(theirs: Any) -> Proxy:
    origin, headers = urls.parse_proxy(str(theirs.url), "proxy=").origin, theirs.headers.raw
    if theirs.raw_auth is not None:
        headers = [(b"Proxy-Authorization", urls.basic(*theirs.raw_auth)), *headers]
    return Proxy(origin, make_head(origin, "CONNECT", b"*", headers).lines)
