"""The transport for httpx and for httpx2. They have one interface, but each wants its own classes."""

from __future__ import annotations

import sys
from functools import cache, partial
from math import inf
from types import ModuleType
from typing import Any, Self

from taktio.http import errors, urls
from taktio.http.decoding import MOST_BODY_BYTES, Inflater, inflater_for, is_encoded
from taktio.http.dialing import Cert, Verify
from taktio.http.errors import HttpError, Phase, TimedOut
from taktio.http.exchange import Exchange
from taktio.http.pool import Pool
from taktio.http.response import Headers
from taktio.http.urls import Proxy
from taktio.http.writing import make_head

_TIMEOUTS = {
    "pool": "PoolTimeout",
    "connect": "ConnectTimeout",
    "write": "WriteTimeout",
    "read": "ReadTimeout",
}
_ERRORS = {  # The first that fits. httpx calls everything in a failed handshake a ConnectError.
    errors.UnsupportedScheme: "UnsupportedProtocol",
    errors.InvalidRequest: "LocalProtocolError",
    errors.ProxyError: "ProxyError",
    errors.ConnectError: "ConnectError",
    errors.NetworkError: "ReadError",
    HttpError: "RemoteProtocolError",
}
_HARMLESS_BYTES = MOST_BODY_BYTES // 1032  # No less deflate data can inflate past the limit.


class ResponseBody:
    """The body as it was sent. The client decompresses it with no limit, so we look ahead for a bomb."""

    library: ModuleType

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._lookahead = inflater = inflater_for(exchange.head, MOST_BODY_BYTES)
        if inflater and inflater.layers == 1 and exchange.complete and len(exchange.ready) < _HARMLESS_BYTES:
            self._lookahead = None

    def whole(self) -> bytes | None:
        """The body, if all of it has come and it needs no decoding."""
        exchange = self._exchange
        return exchange.ready if exchange.complete and not is_encoded(exchange.head) else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            data = await self._exchange.read()
        except HttpError as error:
            raise _translated(self.library, error) from error
        if not data:
            raise StopAsyncIteration
        if self._lookahead is not None:
            self._look_ahead(self._lookahead, data)
        return data

    async def aclose(self) -> None:
        exchange = self._exchange
        if not exchange.complete:
            try:
                if isinstance(sys.exception(), GeneratorExit | None):  # Not while failing, or cancelled.
                    await exchange.linger()
            finally:
                exchange.close()

    def _look_ahead(self, inflater: Inflater, data: bytes) -> None:
        inflater.feed(data)
        try:
            while inflater.take():
                pass
        except errors.DecodingError:
            self._lookahead = None  # The client will say so, if it decompresses at all.
        except errors.TooLarge as error:
            self._exchange.close()
            raise self.library.DecodingError(str(error)) from error


class QuickRead:
    """For the library's Response. Its `aread` puts even a body that came whole with the headers through
    several generators, a decoder and a chunker, which costs as much as the whole exchange.

    This sets two of its private attributes, and only while the stream is exactly as the client left it.
    """

    async def aread(self: Any) -> bytes:
        stream = self.stream
        body = getattr(stream, "_stream", None) if type(stream).__name__ == "BoundAsyncStream" else None
        touched = self.is_stream_consumed or self.is_closed
        if touched or not isinstance(body, ResponseBody) or (content := body.whole()) is None:
            return await super().aread()  # type: ignore[misc,no-any-return]
        self._content, self._num_bytes_downloaded = content, len(content)
        self.is_stream_consumed = self.is_closed = True
        await stream.aclose()
        return content


class Transport:
    library: ModuleType
    body_class: type[ResponseBody]
    response_class: type

    def __init__(
        self,
        *,
        verify: Verify = True,
        cert: Cert | None = None,
        trust_env: bool = True,
        limits: Any = None,
        proxy: Any = None,
    ) -> None:
        """The options mean what they do for the library's `AsyncHTTPTransport`.

        A client with a transport of its own ignores the proxy variables, so this one reads them.
        """
        if proxy is not None and not isinstance(proxy, self.library.Proxy):
            proxy = self.library.Proxy(proxy)
        url = None if proxy is None else str(proxy.url)
        self._pool = Pool(verify=verify, cert=cert, trust_env=trust_env, proxy=url, **_pool_limits(limits))
        dialer = self._pool._dialer
        if verify is True and cert is None:  # Trust whom the library would.
            dialer.context = cache(partial(self.library.create_ssl_context, trust_env=trust_env))
        if dialer.proxy is not None:
            dialer.proxy, dialer.proxy_context = _with_headers(dialer.proxy, proxy), proxy.ssl_context

    async def handle_async_request(self, request: Any) -> Any:
        url, extensions, body = request.url, request.extensions, request.stream
        if type(body) is self.library.ByteStream:
            body = b"".join(body)
        try:
            origin = urls.origin_of(
                url.scheme, url.raw_host.decode(), url.port, extensions.get("sni_hostname")
            )
            head = make_head(
                origin, request.method, extensions.get("target") or url.raw_path, request.headers.raw
            )
            exchange = Exchange(head, partial(_time_limit, extensions))
            await exchange.start(self._pool, body)
        except HttpError as error:
            raise _translated(self.library, error) from error
        return self._response(exchange)

    async def aclose(self) -> None:
        self._pool.close()

    def _response(self, exchange: Exchange) -> Any:
        line, _, block = exchange.head.partition(b"\n")
        response = self.response_class(
            exchange.status,
            headers=Headers(block).raw(),
            stream=self.body_class(exchange),
            extensions={"http_version": line[:8], "reason_phrase": line[13:].rstrip(b"\r")},
        )
        if block.isascii():
            response.headers.encoding = "ascii"  # Or it decodes every header to find that out.
        return response


def _time_limit(extensions: dict[str, Any], phase: Phase) -> float | None:
    # Looked up for each wait: the SDKs change the read timeout once the headers have come.
    timeouts = extensions.get("timeout")
    seconds = timeouts.get(phase) if timeouts else None
    return seconds if seconds is None or seconds > 0 else 0


def _translated(library: ModuleType, error: HttpError) -> Exception:
    if isinstance(error, TimedOut):
        name = _TIMEOUTS[error.phase]
    else:
        name = next(name for kind, name in _ERRORS.items() if isinstance(error, kind))
    return getattr(library, name)(str(error))  # type: ignore[no-any-return]


def _pool_limits(limits: Any) -> dict[str, Any]:
    if limits is None:
        return {}
    given = {
        "max_connections": limits.max_connections,
        "max_idle": limits.max_keepalive_connections,
        "idle_seconds": limits.keepalive_expiry,
    }
    return {name: inf if value is None else value for name, value in given.items()}


def _with_headers(ours: Proxy, theirs: Any) -> Proxy:
    headers = theirs.headers.raw
    if theirs.raw_auth is not None:
        headers = [(b"Proxy-Authorization", urls.basic(*theirs.raw_auth)), *headers]
    return Proxy(ours.origin, make_head(ours.origin, "CONNECT", b"*", headers).lines)
