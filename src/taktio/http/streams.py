"""Reading a response as it arrives: as bytes, or as server-sent events."""

from __future__ import annotations

from contextlib import suppress
from typing import Self

from taktio.http.decoding import BodyReader
from taktio.http.errors import HttpError, StatusError
from taktio.http.exchange import Exchange
from taktio.http.parsing import MOST_EVENT_BYTES, EventParser, headers_of
from taktio.http.pool import DEFAULT
from taktio.http.request import Request, with_defaults
from taktio.http.response import Event, Headers, Response
from taktio.http.writing import RequestHead

_MOST_ERROR_BYTES = 1 << 20


class _Stream:
    """The request is sent by `async with`, or else by the first read. `status` and `headers` are set then."""

    status: int
    headers: Headers

    def __init__(self, request: Request, head: RequestHead) -> None:
        self._request: Request | None = request
        self._exchange = Exchange(head, request.timeout._each_wait)
        self._body: BodyReader | None = None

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
        if self._body is None:
            await self._open()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            self.close()

    def __aiter__(self) -> Self:
        return self

    async def _open(self) -> BodyReader:
        request, exchange = self._request, self._exchange
        if request is None:
            raise RuntimeError("this stream was closed or failed to open; make a new one to send the request")
        self._request = None  # Its body may be large, and the stream long.
        await exchange.start(request.pool or DEFAULT, request._body())
        self.status, self.headers = exchange.status, headers_of(exchange.head)
        await self._accept()
        self._body = BodyReader(exchange, request.max_body)
        return self._body

    async def _accept(self) -> None:
        """Raise if the response is not one to read."""


class BodyStream(_Stream):
    """What `stream` returns."""

    async def __anext__(self) -> bytes:
        if piece := await (self._body or await self._open()).read():
            return piece
        raise StopAsyncIteration

    async def read(self) -> bytes:
        """All the rest of the body, within the request's `max_body`."""
        return await (self._body or await self._open()).read_all([])


class EventStream(_Stream):
    """What `events` returns."""

    def __init__(self, request: Request, max_event: int) -> None:
        super().__init__(request, with_defaults(request._head, [("Accept", "text/event-stream")]))
        self._parser = EventParser(max_event)
        self._error: HttpError | None = None

    @property
    def retry(self) -> int | None:
        """The milliseconds that the server asks a client to wait before it reconnects, if it has said."""
        return self._parser.retry

    async def __anext__(self) -> Event:
        events = self._parser.events
        while not events:
            if self._error is not None:
                raise self._error
            if not (data := await (self._body or await self._open()).read()):
                self._parser.finish()
                raise StopAsyncIteration
            try:
                self._parser.feed(data)
            except HttpError as error:  # The events before it are still good.
                self._error = error
                self.close()
        if len(events) == 1 and events[0].data == "[DONE]":
            await self._exchange.linger()  # Readers stop here, and a bare `break` gives no later chance.
        return events.popleft()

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
            await BodyReader(self._exchange, _MOST_ERROR_BYTES).read_all(pieces)
        raise StatusError(
            f"expected an event stream from {self._exchange.request.origin}, got {found}; "
            "see the error's .response",
            Response(self.status, self.headers, b"".join(pieces)),
        )


def stream(request: Request) -> BodyStream:
    """The response's body in decompressed pieces, whatever its status. Use it with `async with`."""
    return BodyStream(request, request._head)


def events(request: Request, *, max_event: int = MOST_EVENT_BYTES) -> EventStream:
    """The response's server-sent events. Iterate over it, with or without `async with`.

    Raises `StatusError` if the response is not 2xx, and `Truncated` if it stops in the middle.
    """
    return EventStream(request, max_event)
