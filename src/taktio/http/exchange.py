"""One request and its response, from claiming a slot in the pool to giving it back.

The slot and the connection go back the moment the last byte has arrived, or anything fails.
Giving them back never waits, so no cancellation can get in its way.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable
from threading import get_ident

from taktio import timeout
from taktio.http.connection import HttpConnection
from taktio.http.errors import HttpError, NetworkError, Phase, TimedOut, Truncated
from taktio.http.pool import LocalPool, Pool
from taktio.http.writing import Body, RequestHead, StreamedBody, framing_line

TimeLimit = Callable[[Phase], float | None]  # Seconds for one wait in that phase.

LINGER_SECONDS = 0.05
_LINGER_BYTES = 1 << 16
_SEND_BYTES = 1 << 18  # The write timeout is for this much progress, not for a whole upload.


class Exchange:
    __slots__ = (
        "_busy",
        "_connection",
        "_error",
        "_pool",
        "head",
        "phase",
        "ready",
        "request",
        "status",
        "time_limit",
    )

    def __init__(self, request: RequestHead, time_limit: TimeLimit) -> None:
        self.request = request
        self.time_limit = time_limit
        self.phase: Phase = "pool"
        self.status = 0
        self.head = b""
        self.ready = b""  # Of the body: received, and not yet read.
        self._pool: LocalPool | None = None  # While we hold a slot.
        self._connection: HttpConnection | None = None
        self._error: HttpError | None = None  # For `read` to raise after `ready`.
        self._busy = False  # Whether some task is waiting in one of our methods.

    @property
    def complete(self) -> bool:
        """Whether `ready` is all the rest of the body."""
        return self._pool is None and self._error is None

    async def start(self, owner: Pool, body: Body) -> None:
        """Send the request, and wait for the response's head."""
        request, pool = self.request, owner._local_pool()
        framing = framing_line(request, body)
        self._busy = True
        try:
            if not pool.claim_nowait():
                await self._queue(pool)
            self._pool = pool
            connection = self._connection = pool.take(request.origin)
            if connection is not None:
                try:
                    return await self._round_trip(connection, framing, body)
                except (NetworkError, Truncated):
                    # The server may have hung up just as we wrote, or after it acted. We cannot tell which.
                    harmless = request.idempotent and isinstance(body, bytes)
                    if not harmless or connection.parser.started or self._error is not None:
                        raise
                    connection.close()
            await self._round_trip(await self._dial(pool), framing, body)
        except BaseException:
            self._release(keep=False)
            raise
        finally:
            self._stop_waiting()

    async def read(self) -> bytes:
        """More of the body as it was sent, or b"" at its end."""
        while not self.ready and (connection := self._connection) is not None:
            await self._receive_body(connection, self.time_limit("read"))
        if not self.ready and self._error is not None:
            raise self._error
        data, self.ready = self.ready, b""
        return data

    async def linger(self) -> None:
        """Wait a moment for a body that is about to end, so that its connection can be kept."""
        connection = self._connection
        if connection is None or self._busy or connection.parser.ends_with_connection():
            return
        self._busy = True
        try:
            async with timeout(LINGER_SECONDS):
                while (
                    self._connection is not None and self._error is None and len(self.ready) < _LINGER_BYTES
                ):
                    connection.parser.feed(await connection.receive())
                    self._collect(connection)
        except TimeoutError:
            pass
        except OSError as error:
            self._fail(self._broken(error))
        finally:
            self._stop_waiting()

    def close(self) -> None:
        """Give up the rest of the body. The connection is kept if that has already arrived."""
        connection = self._connection if self._pool and self._pool.thread == get_ident() else None
        if self._busy:  # That task will release it.
            self._error = _closed()
            if connection is not None:
                connection.interrupt()
            return
        if connection is not None and (data := connection.receive_nowait()):
            connection.parser.feed(data)
            self._collect(connection)
        if self._pool is not None:
            self._fail(_closed())

    def timed_out(self, seconds: float | None) -> TimedOut:
        origin = self.request.origin
        what = {
            "pool": "waiting for a free connection; close streams when done, or raise max_connections",
            "connect": f"connecting to {origin}",
            "write": f"sending to {origin}",
            "read": f"waiting for {origin} to {'send more' if self.status else 'answer'}",
        }[self.phase]
        return TimedOut(f"timed out after {seconds or 0:g} s {what}", self.phase)

    def __del__(self) -> None:
        if self._pool is not None:
            self.close()

    async def _queue(self, pool: LocalPool) -> None:
        seconds = self.time_limit("pool")
        try:
            async with timeout(seconds):
                await pool.claim()
        except TimeoutError:
            raise self.timed_out(seconds) from None

    async def _dial(self, pool: LocalPool) -> HttpConnection:
        self.phase, seconds = "connect", self.time_limit("connect")
        pool.make_room()
        try:
            async with timeout(seconds):
                self._connection = await pool.dialer.dial(self.request.origin)
        except TimeoutError:
            raise self.timed_out(seconds) from None
        return self._connection

    async def _round_trip(self, connection: HttpConnection, framing: bytes, body: Body) -> None:
        if self._error is not None:  # Closed while it waited for a connection.
            raise self._error
        request, parser = self.request, connection.parser
        head = request.encode(framing, connection.proxy)
        parser.expect(request.method)
        self.phase = "write"
        if isinstance(body, bytes) and not request.chunked:
            sent = await self._send(connection, head + body)
        else:
            sent = await self._send_pieces(connection, head, StreamedBody(body, request.length))
        connection.must_close = request.closes or not sent
        self.phase, seconds = "read", self.time_limit("read")
        while not parser.status:
            try:
                async with timeout(seconds):
                    data = await connection.receive()
            except OSError as error:
                raise self._failure(error, seconds) from error
            parser.feed(data)
            if parser.error is not None and not parser.status:
                raise parser.error
        self.status, self.head = parser.status, parser.head
        self._collect(connection)

    async def _send(self, connection: HttpConnection, data: bytes) -> bool:
        """False if the server has stopped listening. It may have said why first, as with a 413."""
        seconds = self.time_limit("write")
        try:
            for start in range(0, len(data), _SEND_BYTES):
                async with timeout(seconds):
                    await connection.send(data[start : start + _SEND_BYTES])
        except TimeoutError:
            raise self.timed_out(seconds) from None
        except OSError:
            return False
        return True

    async def _send_pieces(self, connection: HttpConnection, head: bytes, pieces: StreamedBody) -> bool:
        sent = await self._send(connection, head)
        while sent and (piece := await pieces.next()):
            sent = await self._send(connection, piece)
        return sent

    async def _receive_body(self, connection: HttpConnection, seconds: float | None) -> None:
        if self._busy:
            raise RuntimeError("another task is already reading this response")
        self._busy = True
        try:
            async with timeout(seconds):
                data = await connection.receive()
        except OSError as error:
            self._fail(self._failure(error, seconds))
        else:
            connection.parser.feed(data)
            self._collect(connection)
        finally:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._busy = False
        if self._error is not None:
            self._release(keep=False)

    def _collect(self, connection: HttpConnection) -> None:
        parser = connection.parser
        self.ready += parser.take()
        if parser.error is not None:
            self._fail(parser.error)
        elif parser.done:
            self._release(keep=parser.reusable and not connection.must_close and self._error is None)

    def _fail(self, error: HttpError) -> None:
        self._error = self._error or error
        self._release(keep=False)

    def _release(self, keep: bool) -> None:
        connection, pool = self._connection, self._pool
        self._connection = self._pool = None
        if pool is None:
            return
        same_thread = pool.thread == get_ident()
        if connection is not None:
            if keep and same_thread:
                pool.put(connection)
            else:
                connection.close()
        if same_thread:
            pool.free_slot()
        else:
            pool.free_slot_threadsafe()

    def _failure(self, error: OSError, seconds: float | None) -> HttpError:
        return self.timed_out(seconds) if isinstance(error, TimeoutError) else self._broken(error)

    def _broken(self, error: OSError) -> NetworkError:
        cause = error.reason if isinstance(error, ssl.SSLError) else error.strerror
        broken = NetworkError(f"the connection to {self.request.origin} broke: {cause}")
        broken.__cause__ = error
        return broken


def _closed() -> NetworkError:
    return NetworkError("the response was closed before its body had been read")
