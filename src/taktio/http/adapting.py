"""Responses and errors in httpx's or httpx2's own classes. They have one interface, but share no class."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection
from functools import cached_property, partial
from types import ModuleType
from typing import Any, ClassVar

from taktio.http import errors
from taktio.http.decoding import MOST_BODY_BYTES, Decoder, coding_for, codings_in
from taktio.http.errors import HttpError, TimedOut
from taktio.http.internals import ExchangeBody, plain_content, plain_exchange, plain_pieces, set_content

_ERRORS = {  # The first that fits. httpx calls everything in a failed handshake a ConnectError.
    errors.UnsupportedScheme: "UnsupportedProtocol",
    errors.InvalidRequest: "LocalProtocolError",
    errors.ProxyError: "ProxyError",
    errors.ConnectError: "ConnectError",
    errors.NetworkError: "ReadError",
    HttpError: "RemoteProtocolError",
}


class Library:
    """httpx or httpx2. `core` names its httpcore, and `lenient` the codings whose bad ends it forgives."""

    def __init__(self, module: ModuleType, response: Any, core: str, lenient: Collection[str]) -> None:
        self.module: Any = module
        self.response, response.library = response, self
        self.core = core
        self.lenient = lenient
        self.async_body = type("AsyncBody", (ExchangeBody, module.AsyncByteStream), {"__iter__": None})
        self.blocking_body = type("BlockingBody", (ExchangeBody, module.SyncByteStream), {"__aiter__": None})

    @cached_property
    def codings(self) -> list[str]:
        """Those that it would decode. It leaves any other body as it came, and so must we."""
        client = self.module.AsyncClient(transport=self.module.AsyncBaseTransport())
        return codings_in(client.headers["accept-encoding"])

    def error(self, error: HttpError, request: Any = None) -> Exception:
        if isinstance(error, TimedOut):
            name = f"{error.phase.title()}Timeout"
        else:
            name = next(name for kind, name in _ERRORS.items() if isinstance(error, kind))
        return getattr(self.module, name)(str(error), request=request)  # type: ignore[no-any-return]


class ResponseReading:
    """For the library's Response: a short way for a plain body, and decoding that lets the loop turn."""

    library: ClassVar[Library]

    @property
    def has_redirect_location(self: Any) -> bool:
        return self.status_code // 100 == 3 and super().has_redirect_location  # type: ignore[misc,no-any-return]

    async def aread(self: Any) -> bytes:
        if (content := plain_content(self)) is None:
            return await super().aread()  # type: ignore[misc,no-any-return]
        set_content(self, content)
        self.is_stream_consumed = self.is_closed = True
        await self.stream.aclose()
        return content

    def aiter_bytes(self: Any, chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
        if chunk_size is None and (exchange := plain_exchange(self)):
            return plain_pieces(self, exchange)
        if not (self.is_stream_consumed or self.is_closed):
            names = codings_in(self.headers.get("content-encoding", ""), self.library.codings)
            if names and all(map(coding_for, names)):
                pieces, rechunker = _decoded_pieces(self, names), self.library.module.Response
                return (
                    pieces if chunk_size is None else rechunker(200, content=pieces).aiter_bytes(chunk_size)
                )
        return super().aiter_bytes(chunk_size)  # type: ignore[misc,no-any-return]


async def _decoded_pieces(response: Any, names: list[str]) -> AsyncGenerator[bytes, None]:
    raw = response.aiter_raw()
    try:
        decoder = Decoder(names, partial(anext, raw, b""), MOST_BODY_BYTES, response.library.lenient)
        while piece := await decoder.read():
            yield piece
    except HttpError as error:
        raise response.library.module.DecodingError(str(error), request=response.request) from error
    finally:
        await raw.aclose()
        await response.aclose()
