"""Reading a response as it arrives: as bytes, or as server-sent events."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from taktio.http.errors import HttpError, StatusError
from taktio.http.exchange import EventIterator, Exchange
from taktio.http.parsing import MOST_EVENT_BYTES, EventParser
from taktio.http.request import Request, body_reader, exchange_settings, read_all
from taktio.http.response import Event, Headers, Response, headers_of
from taktio.http.writing import RequestHead

_MOST_ERROR_BYTES = 1 << 20


class _Stream:
    """The request is sent by `async with`, or else by the first read. `status` and `headers` are set then."""

    status: int
    headers: Headers

    def __init__(self, request: Request, head: RequestHead) -> None:
        self._request: Request | None = request
        self._exchange = Exchange(head, exchange_settings(request.timeout, False))
        self._max_body = request.max_body
        self._read: Callable[[], Awaitable[bytes]] | None = None  # Once it is open.

    def close(self) -> None:
        """Stop reading, at once. The connection is kept only if the body's end has already arrived."""
        self._request = None
        self._exchange.close()

    async def aclose(self) -> None:
        """Stop reading, but give the body's end a moment to arrive, so that the connection can be kept."""
        try:
            await self._exchange.linger()
        finally:
            self.close()

    async def __aenter__(self) -> Self:
        if self._read is None:
            await self._open()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            self.close()

    def __aiter__(self) -> Self:
        return self

    async def _open(self) -> Callable[[], Awaitable[bytes]]:
        request, exchange = self._request, self._exchange
        if request is None:
            raise RuntimeError("this stream was closed or failed to open; make a new one to send the request")
        self._request = None  # Its body may be large, and the stream long.
        try:
            await request._start(exchange)
            self.status, self.headers = exchange.parser.status, headers_of(exchange.parser.head)
            await self._accept()
            self._read = body_reader(exchange, self._max_body)
        except BaseException:
            exchange.close()
            raise
        return self._read

    async def _accept(self) -> None:
        """Raise if the response is not one to read."""

    async def _next_piece(self) -> bytes:
        try:
            return await (self._read or await self._open())()
        except HttpError:
            self._exchange.close()
            raise


class BodyStream(_Stream):
    """A response's body as it arrives: what `stream` returns."""

    async def __anext__(self) -> bytes:
        if piece := await self._next_piece():
            return piece
        raise StopAsyncIteration

    async def read(self) -> bytes:
        """All the rest of the body, within the request's `max_body`."""
        return await read_all(self._exchange, self._read or await self._open(), self._max_body, [])


class EventStream(_Stream, EventIterator):
    """A response's server-sent events as they arrive: what `events` returns."""

    def __init__(self, request: Request, max_event: int) -> None:
        super().__init__(request, request._head("text/event-stream"))
        self._parser = EventParser(max_event)
        EventIterator.__init__(self)
        self._error: HttpError | None = None

    @property
    def retry(self) -> int | None:
        """The milliseconds that the server asks a client to wait before it reconnects, if it has said."""
        return self._parser.retry

    async def _next_event(self) -> Event:
        if self._read is None:
            await self._open()
        if not self._exchange.parser.encoded:
            self._direct = self._exchange
            self._exchange.parse_events(self._parser)
            return await anext(self)
        while self._parser.oldest is None:
            if self._error is not None:
                raise self._error
            if not (data := await self._next_piece()):
                self._parser.finish()
                raise StopAsyncIteration
            try:
                self._parser.feed(data)
            except HttpError as error:  # The events before it are still good.
                self._error = error
                self.close()
        if self._parser.says_done():
            await self._exchange.linger()
        return self._parser.pop()

    async def _accept(self) -> None:
        kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not 200 <= self.status < 300:
            found = f"status {self.status}"
        elif kind not in ("text/event-stream", "text/plain", "") and self.status != 204:
            found = f"content of type {kind[:60]!r}"
        else:
            return
        pieces: list[bytes] = []
        with suppress(HttpError):  # The status says more than a fault in the body that explains it.
            read = body_reader(self._exchange, _MOST_ERROR_BYTES)
            await read_all(self._exchange, read, _MOST_ERROR_BYTES, pieces)
        raise StatusError(
            f"expected an event stream from {self._exchange.request.origin}, got {found}; "
            "see the error's .response",
            Response(self.status, self.headers, b"".join(pieces)),
        )


def stream(request: Request) -> BodyStream:
    """The response's body in decompressed pieces, whatever its status. Use it with `async with`.

    Args:
        request: What to send.
    """
    return BodyStream(request, request._head())


def events(request: Request, *, max_event: int = MOST_EVENT_BYTES) -> EventStream:
    """The response's server-sent events. Iterate over it, with or without `async with`.

    Raises `StatusError` if the response is not 2xx, and `Truncated` if it stops in the middle.

    Args:
        request: What to send.
        max_event: The most bytes in one event.
    """
    return EventStream(request, max_event)
