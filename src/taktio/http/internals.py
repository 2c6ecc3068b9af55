"""Every use of a private part of httpx or httpx2. Each is tested against the library's own behaviour.

- `Response._content`, `._num_bytes_downloaded` and the bound stream's `._stream`. The library puts even a
  plain body through several generators, a decoder and a chunker, which costs as much as the exchange.
- `Headers._list`, which the parser fills, where the library would check each name and value again.
- `AsyncClient._send_handling_auth` and `._send_handling_redirects`. Even with no authentication, the first
  runs a flow for it, in an async generator. If it were renamed, it would only run that again.
- `AsyncClient._init_transport` and `._init_proxy_transport`. Through them the client routes by its own
  rules for mounts and proxy variables. If they were renamed, it would work on its own transports.
- The stock transports' `._pool`. Tracers wrap those transports' methods, so a traced request goes
  through one whose pool is ours.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Self

from taktio.core.lowlevel import unsuspended
from taktio.http.errors import HttpError
from taktio.http.exchange import Exchange
from taktio.http.parsing import header_fields
from taktio.http.response import headers_of


class ExchangeBody:
    """A response's stream, async or blocking, of the kind that the short ways below may read."""

    def __init__(self, exchange: Exchange, library: Any) -> None:
        self.exchange = exchange
        self.library = library

    def response(self, kind: type, request: Any) -> Any:
        """The response that it is the body of."""
        parser = self.exchange.parser
        response = kind(parser.status, stream=self, request=request, extensions=self._extensions())
        response.headers._list += header_fields(parser.head)
        if parser.head.isascii():
            response.headers.encoding = "ascii"  # Or it decodes every header to find that out.
        return response

    def core_response(self) -> Any:
        """The same, as httpcore would give it."""
        status, headers = self.exchange.parser.status, headers_of(self.exchange.parser.head).raw()
        return SimpleNamespace(status=status, headers=headers, stream=self, extensions=self._extensions())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            if data := await self.exchange.read():
                return data
        except HttpError as error:
            raise self.library.error(error) from error
        raise StopAsyncIteration

    async def aclose(self) -> None:
        try:
            if not self.exchange.complete() and isinstance(sys.exception(), GeneratorExit | None):
                await self.exchange.linger()  # But not while failing, or cancelled.
        finally:
            self.exchange.close()

    def __iter__(self) -> Iterator[bytes]:
        with suppress(StopAsyncIteration):
            while True:
                yield unsuspended(self.__anext__())

    def close(self) -> None:
        unsuspended(self.aclose())

    def _extensions(self) -> dict[str, Any]:
        line, connection = self.exchange.parser.head.partition(b"\r")[0], self.exchange.connection
        return {"http_version": line[:8], "reason_phrase": line[13:], "network_stream": connection}


def plain_exchange(response: Any) -> Exchange | None:
    """Its exchange, if the body is as the client left it and needs no decoding."""
    body = _unread_body(response)
    return body.exchange if isinstance(body, ExchangeBody) and not body.exchange.parser.encoded else None


def plain_content(response: Any) -> bytes | None:
    """Its body, if that is unread, all here, and needs no decoding."""
    body = _unread_body(response)
    if isinstance(body, ExchangeBody):
        exchange = body.exchange
        return exchange.parser.take() if not exchange.parser.encoded and exchange.complete() else None
    is_plain = type(body) is response.library.module.ByteStream and "content-encoding" not in response.headers
    return b"".join(body) if is_plain else None


def _unread_body(response: Any) -> Any:
    if response.is_stream_consumed or response.is_closed:
        return None
    stream = response.stream
    return getattr(stream, "_stream", None) if type(stream).__name__ == "BoundAsyncStream" else stream


def set_content(response: Any, content: bytes) -> None:
    response._content, response._num_bytes_downloaded = content, len(content)


async def plain_pieces(response: Any, exchange: Exchange) -> AsyncGenerator[bytes, None]:
    if response.is_stream_consumed or response.is_closed:  # Since this generator was made.
        await anext(response.aiter_raw())  # Which raises the library's error for that.
    response.is_stream_consumed = True
    try:
        while data := await exchange.read():
            response._num_bytes_downloaded += len(data)
            yield data
    except HttpError as error:
        raise response.library.error(error, response.request) from error
    finally:
        await response.aclose()


def stock_transport_on(kind: Any, send: Callable[[Any], Any]) -> Any:
    transport = kind.__new__(kind)
    transport._pool = SimpleNamespace(handle_request=send, handle_async_request=send)
    return transport


class ClientHooks:
    """Has a client ask `_new_transport` for each transport that it would make, and skip empty work."""

    _new_transport: Callable[..., Any]
    _no_auth: type

    def _send_handling_auth(self: Any, request: Any, auth: Any, *more: Any, **options: Any) -> Any:
        if type(auth) is self._no_auth:
            return self._send_handling_redirects(request, *more, **options)
        return super()._send_handling_auth(request, auth, *more, **options)  # type: ignore[misc]

    def _init_transport(self, *_: Any, **options: Any) -> Any:
        return options.pop("transport", None) or self._new_transport(**options)

    def _init_proxy_transport(self, proxy: Any, *_: Any, **options: Any) -> Any:
        return self._new_transport(proxy=proxy, **options)
