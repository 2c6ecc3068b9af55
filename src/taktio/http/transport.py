"""The transports and the client, for httpx and httpx2 alike.

A request goes one of three ways. Usually it goes straight to our pool. If a tracer or a mock has wrapped
the library's own transport, it goes through that wrapper, and then to our pool. And the library's own
transport takes what we do not serve, and everything while httpcore is mocked.
"""

from __future__ import annotations

import socket
import ssl
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from math import inf
from types import FunctionType
from typing import Any, ClassVar
from urllib.request import getproxies

from taktio._interception import INTERCEPTOR, intercept, intercept_blocking
from taktio.core.lowlevel import unsuspended
from taktio.http import urls
from taktio.http.adapting import Library
from taktio.http.blocking import BlockingDialer, SharedPool
from taktio.http.dialing import Cert, Verify, make_context
from taktio.http.errors import HttpError
from taktio.http.exchange import Exchange
from taktio.http.internals import ClientHooks, ExchangeBody, stock_transport_on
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
        self._has_socks_variable = (
            dialer.trust_env and proxy is None and any(map(_is_socks, getproxies().values()))
        )
        self._options: dict[str, Any] = {"http1": http1, "http2": http2, "uds": uds, "retries": retries}
        self._options |= {"local_address": local_address, "socket_options": dialer.socket_options}
        self._options |= {} if limits is None else {"limits": limits}
        self._stock: dict[tuple[type, Any], Any] = {}
        if self._serves_none:
            self._stock_transport(module.AsyncHTTPTransport, proxy)  # Which names a missing package now.

    async def handle_async_request(self, request: Any) -> Any:
        """Send one of the library's requests, and give its response with the body unread."""
        library = self.library
        if (interceptor := INTERCEPTOR.get()) is not None:
            return await intercept(interceptor, library.module, request, self.handle_async_request)
        stock, head = library.module.AsyncHTTPTransport, self._head_of(request)
        if self._hands_over(request, head, "AsyncConnectionPool", "handle_async_request"):
            response = await self._stock_for(stock, head).handle_async_request(request)
        elif _is_wrapped(stock.handle_async_request, library.module.__name__):
            response = await stock_transport_on(stock, self._send_core).handle_async_request(request)
        else:
            return (await self._send(head, request)).response(library.response, request)
        if type(response) is library.module.Response:
            response.__class__ = library.response  # So that decoding it is bounded.
        return response

    async def aclose(self) -> None:
        """Close the connections."""
        self._connections.close()
        for transport in self._stock.values():
            if hasattr(transport, "aclose"):
                await transport.aclose()

    def _head_of(self, request: Any, core: bool = False) -> RequestHead:
        """`request` is the library's or, with `core`, its httpcore's."""
        url, extensions = request.url, request.extensions
        if core:
            scheme, host, method = url.scheme.decode(), url.host, request.method.decode()
            target, headers = url.target, request.headers
        else:
            scheme, host, method = url.scheme, url.raw_host, request.method
            target, headers = extensions.get("target") or url.raw_path, request.headers.raw
        try:
            scheme = _HTTP_SCHEMES.get(scheme, scheme)
            origin = urls.origin_of(scheme, host.decode(), url.port, extensions.get("sni_hostname"))
            return make_head(origin, method, target, headers)
        except HttpError as error:
            raise self.library.error(error) from error

    async def _send(self, head: RequestHead, request: Any, shared: SharedPool | None = None) -> ExchangeBody:
        """With the blocking client's pool, this never suspends."""
        library, exchange, body = self.library, Exchange(head, request.extensions), request.stream
        body = b"".join(body) if type(body) is library.module.ByteStream else iter(body) if shared else body
        try:
            await exchange.start(shared or self._connections._local_pool(), body)
        except HttpError as error:
            raise library.error(error) from error
        return (library.blocking_body if shared else library.async_body)(exchange, library)  # type: ignore[no-any-return]

    async def _send_core(self, request: Any, shared: SharedPool | None = None) -> Any:
        return (await self._send(self._head_of(request, core=True), request, shared)).core_response()

    def _hands_over(self, request: Any, head: RequestHead, pool: str, method: str) -> bool:
        if self._serves_none or (self._http2 and head.origin.scheme == "https"):
            return True
        if head.upgrades or head.method == b"CONNECT" or "trace" in request.extensions:
            return True
        if self._has_socks_variable and _is_socks(urls.proxy_variable(head.origin)[1]):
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
        module = self.library.module
        if (interceptor := INTERCEPTOR.get()) is not None:
            return intercept_blocking(interceptor, module, request, self.handle_request)
        stock, head, pool = module.HTTPTransport, self._head_of(request), self._shared_pool()
        if self._hands_over(request, head, "ConnectionPool", "handle_request"):
            return self._stock_for(stock, head).handle_request(request)
        if _is_wrapped(stock.handle_request, module.__name__):
            return stock_transport_on(
                stock, lambda it: unsuspended(self._send_core(it, pool))
            ).handle_request(request)
        return unsuspended(self._send(head, request, pool)).response(module.Response, request)

    def close(self) -> None:
        """Close the blocking client's connections."""
        if (pool := vars(self).pop("_shared", None)) is not None:
            pool.close()
        for transport in self._stock.values():
            if hasattr(transport, "close"):
                transport.close()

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
        if (interceptor := INTERCEPTOR.get()) is None:
            return await send(request)
        return await intercept(interceptor, self._library.module, request, send)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_given"), name)


class SdkClient(ClientHooks):
    transport_class: ClassVar[type[AsyncTransport]]

    def __init__(self, **options: Any) -> None:
        library = self.transport_class.library
        limits = library.module.Limits(max_connections=1000, max_keepalive_connections=100)
        defaults = {
            "timeout": library.module.Timeout(600, connect=5),
            "limits": limits,
            "follow_redirects": True,
        }
        if options.get("transport") is not None:
            options["transport"] = _GivenTransport(library, options["transport"])
        if mounts := options.get("mounts"):
            options["mounts"] = {key: it and _GivenTransport(library, it) for key, it in mounts.items()}
        self._new_transport = partial(self.transport_class, socket_options=_KEEPALIVE)
        self._no_auth = library.module.Auth
        super().__init__(**defaults | options)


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
