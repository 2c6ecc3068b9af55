"""One request and its response, from claiming a slot in the pool to giving it back.

The slot and the connection go back as soon as the reader has seen the last byte, or anything fails.
Giving them back never waits, so no cancellation can get in its way.
"""

from __future__ import annotations

from collections.abc import Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any

from taktio.http.errors import HttpError, NetworkError, Phase, TimedOut, Truncated, timed_out
from taktio.http.parsing import EventParser, ResponseParser
from taktio.http.writing import Body, RequestHead, framing_line

if TYPE_CHECKING:
    from taktio.http.pool import LocalPool
    from taktio.http.response import Event

LINGER_SECONDS = 0.05
_LINGER_BYTES = 1 << 16
_SMALL_REQUEST_BYTES = 1 << 12  # No socket's buffer is smaller.


class Exchange:
    """`settings["timeout"]` has the seconds for each phase, as in httpx. It is read again for each wait."""

    def __init__(self, request: RequestHead, settings: dict[str, Any]) -> None:
        self._pool: LocalPool | None = None  # While we hold a slot.
        self._connection: Any = None
        self._settings = settings
        self._waiting = False  # Whether some task is waiting in one of our methods.
        self._closed = False
        self._prepare(request)

    def _prepare(self, request: RequestHead) -> None:
        self.request = request
        self.parser = ResponseParser(request.method)
        self.connection: Any = None  # The one that was used, even once it has been given back.
        self.phase: Phase = "pool"
        self._error: BaseException | None = None  # To raise after what came before it.

    def complete(self) -> bool:
        """Whether all the rest of the body has arrived."""
        return self._pool is None and self._error is None

    async def start(self, pool: LocalPool, body: Body) -> None:
        """Send the request, and wait for the response's head."""
        request = self.request
        framing = framing_line(request, body)
        self._waiting = True
        try:
            if not pool.claim_nowait():
                await pool.claim(self._seconds("pool"), request.origin)
            self._pool = pool
            self.connection = self._connection = pool.take(request.origin)
            if self._connection is not None:
                try:
                    return await self._round_trip(framing, body)
                except (NetworkError, Truncated):
                    # The server may have hung up just as we wrote, or after it acted. We cannot tell which.
                    may_repeat = request.idempotent and type(body) is bytes
                    if not may_repeat or self.parser.received or self._closed:
                        raise
                    self._connection.close()
                    self._connection, self.parser = None, ResponseParser(request.method)
            self.phase = "connect"
            pool.make_room()
            self.connection = self._connection = await pool.dialer.dial(
                request.origin, self._seconds("connect")
            )
            await self._round_trip(framing, body)
        except BaseException:
            self._release(False)
            raise
        finally:
            self._stop_waiting()

    def redirect(self, request: RequestHead) -> None:
        """Drop the response, so that `start` sends this request."""
        self._release(False)
        self._prepare(request)

    def parse_events(self, events: EventParser) -> None:
        """From now on, the body is for an `EventIterator`."""
        self.parser.parse_events(events)
        self._settle()

    async def linger(self) -> None:
        """Wait a moment for a body that is about to end, so that its connection can be kept."""
        parser = self.parser
        if self._connection is None or self._waiting or parser.ends_with_connection():
            return
        most, deadline = parser.received + _LINGER_BYTES, monotonic() + LINGER_SECONDS
        self._waiting = True
        try:
            async with self._connection.limit(LINGER_SECONDS):
                while self._connection is not None and not self._closed and parser.received < most:
                    await self._connection.wait(max(0, deadline - monotonic()))
                    self._settle()
        except TimeoutError:
            pass
        finally:
            self._stop_waiting()

    def close(self) -> None:
        """Give up the rest of the body. The connection is kept if that has already arrived."""
        self._closed = True
        connection = self._connection if self._pool is not None and self._pool.is_local() else None
        if self._waiting:  # That task will release it.
            self._error = _closed_early()
            if connection is not None:
                connection.interrupt()
            return
        if connection is not None and not self._connection.busy():
            connection.receive_nowait()
            self._settle()
        if self._pool is not None:
            self._fail(_closed_early())

    def timed_out(self, seconds: float | None) -> TimedOut:
        return timed_out(self.phase, self.request.origin, seconds, answered=self.parser.status > 0)

    def __del__(self) -> None:
        if self._pool is not None:
            self.close()

    def _seconds(self, phase: Phase) -> float | None:
        limits = self._settings.get("timeout")
        seconds: float | None = limits.get(phase) if limits else None
        return seconds if seconds is None or seconds > 0 else 0

    async def _round_trip(self, framing: bytes, body: Body) -> None:
        if self._closed:  # While it waited for a connection.
            raise _closed_early()
        request, parser = self.request, self.parser
        connection = self._connection
        connection.expect(parser)
        connection.must_close = request.closes
        data = request.encode(framing, connection.proxy)
        if type(body) is bytes and not request.chunked:
            data, body = data + body, b""
        if body != b"" or request.chunked or (len(data) > _SMALL_REQUEST_BYTES and not connection.fits(data)):
            self.phase = "write"
            await connection.upload(data, request, body, self._seconds("write"))
            data = b""
        self.phase, seconds = "read", self._seconds("read")
        try:
            while not parser.status and parser.error is None:
                await connection.send_and_wait(data, seconds)
                data = b""
        except TimeoutError:
            raise self.timed_out(seconds) from None
        if not parser.status:
            raise connection.explain(parser.error)
        self._settle()

    async def read(self) -> Any:
        """More of the body as it was sent, or b"" at its end. After `parse_events`, the next event.

        One coroutine serves both ways: at a model's pace, each object on the path is a cache miss.
        """
        parser = self.parser
        while not parser.has_output():
            if self._connection is None:
                return self._end()
            if self._waiting:
                raise RuntimeError("another task is already reading this response")
            seconds = self._seconds("read")
            self._waiting = True
            try:
                if not parser.ended() or self._connection.busy():
                    await self._connection.send_and_wait(b"", seconds)
                self._settle()
            except TimeoutError:
                self._fail(self.timed_out(seconds))
            finally:
                self._stop_waiting()
        if parser.events is None:
            return parser.take()
        if self._connection is not None and parser.events.says_done():
            await self.linger()
        return parser.events.pop()

    def _end(self) -> bytes:
        if self._error is not None:
            raise self._error
        if self.parser.events is None:
            return b""
        self.parser.events.finish()
        raise StopAsyncIteration

    def _stop_waiting(self) -> None:
        self._waiting = False
        if self._error is not None:
            self._release(False)

    def _settle(self) -> None:
        """Give the connection back if the response is over."""
        parser = self.parser
        if parser.error is not None:
            self._fail(self.connection.explain(parser.error))
        elif parser.done and self._connection is not None and not self._connection.busy():
            self._release(parser.reusable and not self._connection.must_close and self._error is None)

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._release(False)

    def _release(self, keep: bool) -> None:
        connection, pool = self._connection, self._pool
        self._connection = self._pool = None
        if pool is not None:
            pool.release(connection, keep)


class EventIterator:
    """Takes events straight from an exchange, once `_direct` names one that parses them."""

    def __init__(self) -> None:
        self._direct: Exchange | None = None

    def __anext__(self) -> Coroutine[Any, Any, Event]:
        return self._next_event() if self._direct is None else self._direct.read()

    def _next_event(self) -> Coroutine[Any, Any, Event]:
        raise NotImplementedError


def _closed_early() -> HttpError:
    return NetworkError("the response was closed before its body had been read")
