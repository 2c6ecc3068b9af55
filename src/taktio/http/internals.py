"""Every use of a private part of httpx or httpx2. Each is tested against the library's own behaviour.

- `Response._content`, `._num_bytes_downloaded` and the bound stream's `._stream`. The library puts even a
  plain body through several generators, a decoder and a chunker, which costs as much as the exchange.
- `AsyncClient._init_transport` and `._init_proxy_transport`. Through them the client routes by its own
  rules for mounts and proxy variables. If they were renamed, it would work on its own transports.
- The stock transports' `._pool`. Tracers wrap those transports' methods, so a traced request goes
  through one whose pool is ours.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from taktio.http.errors import HttpError
from taktio.http.exchange import Exchange


class ExchangeBody:
    """A response's stream, of the kind that the short ways below may read."""

    def __init__(self, exchange: Exchange, library: Any) -> None:
        self.exchange = exchange
        self.library = library


def plain_exchange(response: Any) -> Exchange | None:
    """Its exchange, if the body is as the client left it and needs no decoding."""
    stream = response.stream
    if response.is_stream_consumed or response.is_closed or type(stream).__name__ != "BoundAsyncStream":
        return None
    body = getattr(stream, "_stream", None)
    return body.exchange if isinstance(body, ExchangeBody) and not body.exchange.parser.encoded else None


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


def stock_transport_on(kind: Any, pool: Any) -> Any:
    transport = kind.__new__(kind)
    transport._pool = pool
    return transport


class TransportFactory:
    """Has a client ask `_new_transport` for each transport that it would make."""

    def _new_transport(self, **options: Any) -> Any:
        raise NotImplementedError

    def _init_transport(self, *_: Any, **options: Any) -> Any:
        return options.pop("transport", None) or self._new_transport(**options)

    def _init_proxy_transport(self, proxy: Any, *_: Any, **options: Any) -> Any:
        return self._new_transport(proxy=proxy, **options)
