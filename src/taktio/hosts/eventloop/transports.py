"""The transport of a TCP or Unix stream: its life, its backlog and its flow control.

`streams.pyx` moves the bytes. Reading ahead and holding writes are safe only while nobody else can use
the socket, so a transport is told when its socket is closed or detached, or gives its number away.
"""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import warnings
from asyncio.log import logger
from asyncio.trsock import TransportSocket
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from itertools import islice
from typing import TYPE_CHECKING, Any

from taktio.hosts.eventloop.streams import Stream, TlsShortcut, call_in
from taktio.hosts.eventloop.tls import TlsProtocol, adopt_tls, is_buffered
from taktio.ops import leftovers

if TYPE_CHECKING:
    from taktio.hosts.eventloop.loop import EventLoop

_FlowControlled: Any = asyncio.transports._FlowControlMixin  # `loop.sendfile` asks for one.
_HIGH_WATER_BYTES, _LOW_WATER_BYTES = 64 << 10, 16 << 10
_MOST_HELD_BYTES = 16 << 10  # Above this, copying a write costs more than sending it alone.
_MOST_PARTS = os.sysconf("SC_IOV_MAX")
_IGNORED_WRITES_TO_WARN = 5
_TCP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def watched_socket_class(transports: Mapping[int, Any]) -> type[socket.socket]:
    """The class that a socket has while one of `transports` uses it."""

    def telling(name: str, news: Callable[[SocketTransport], None]) -> Callable[..., Any]:
        method = getattr(socket.socket, name)

        def tell_and_call(sock: socket.socket, *arguments: Any) -> Any:
            transport = transports.get(socket.socket.fileno(sock))
            if isinstance(transport, SocketTransport) and transport._sock is sock:
                news(transport)
            return method(sock, *arguments)

        return tell_and_call

    def dup(sock: socket.socket) -> socket.socket:
        """A plain socket, which is the only kind that `multiprocessing` can hand to another process."""
        duplicate = socket.socket.dup(sock)
        duplicate.__class__ = socket.socket
        return duplicate

    news = {
        "fileno": SocketTransport._share_socket,
        **dict.fromkeys(["close", "detach"], SocketTransport._lose_socket),
        # These must follow what was written before, as must TCP_CORK and SO_LINGER.
        **dict.fromkeys(["send", "sendall", "sendmsg", "shutdown", "setsockopt"], SocketTransport._flush),
    }
    methods = {name: telling(name, news[name]) for name in news}
    return type("WatchedSocket", (socket.socket,), {"__slots__": (), "dup": dup, **methods})


class SocketTransport(_FlowControlled):  # type: ignore[misc]
    """Behaves as asyncio's transport for a stream socket does."""

    _start_tls_compatible = True
    _sendfile_compatible = asyncio.constants._SendfileMode.TRY_NATIVE

    # Defaults live here, so that an idle connection does not pay for them.
    _sock: Any = None
    _server: Any = None
    _socket_view: TransportSocket | None = None
    _backlog: deque[bytes | memoryview] | None = None
    _backlog_bytes = 0
    _started = False
    _paused = False
    _peer_done = False
    _eof_written = False
    _closing = False
    _lost = False  # Whether `connection_lost` is scheduled.
    _ignored_writes = 0
    _emptied: asyncio.Future[None] | None = None  # Set during `sendfile`.

    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        waiter: asyncio.Future[None] | None,
        extra: dict[str, Any] | None,
        server: Any,
        *,
        borrowed: bool,
    ) -> None:
        """A `borrowed` socket came from the caller, who may know its number."""
        fd = sock.fileno()
        self._loop = loop
        self._protocol_paused = False
        self._high_water, self._low_water = _HIGH_WATER_BYTES, _LOW_WATER_BYTES
        self._stream = stream = Stream(loop._streams, self, fd, copy_context())
        self.write = stream.write
        self._sockname = _address(sock.getsockname)
        self._peername = extra["peername"] if extra and "peername" in extra else _address(sock.getpeername)
        self.set_protocol(protocol)
        stream.most_held = _MOST_HELD_BYTES
        if super(socket.socket, sock).family not in _TCP_FAMILIES:
            stream.must_poll = True  # On a Unix socket, a multishot receive can miss the end of the stream.
        elif sock.proto in (0, socket.IPPROTO_TCP):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop._register(fd, self)
        self._sock = sock  # Only now is it ours to close.
        if type(sock) is socket.socket:
            sock.__class__ = loop._watched_socket
        else:
            self._share_socket()
        if borrowed:
            self._distrust_number()
            self._take_leftovers(fd)
        if server is not None:
            self._server = server
            loop._count_client(server._attach, self)
        loop.call_soon(self._start, protocol, waiter, context=stream.context)

    def _take_leftovers(self, fd: int) -> None:
        chunks = []
        while leftovers.waiting(fd):
            chunks.append(leftovers.take(fd, _HIGH_WATER_BYTES))
        if chunks:
            self._stream.put_back(b"".join(chunks))

    def _start(self, protocol: asyncio.BaseProtocol, waiter: asyncio.Future[None] | None) -> None:
        try:
            protocol.connection_made(self)
        finally:
            if waiter is None or waiter.cancelled():
                self._start_reading()
            else:  # As in asyncio, whoever connected runs before the first bytes are delivered.
                waiter.set_result(None)
                self._loop.call_soon(self._start_reading)

    def _start_reading(self) -> None:
        self._started = True
        self._update()

    def _update(self) -> None:
        stream = self._stream
        usable = stream.fd >= 0
        stream.reading = usable and self._started and not (self._paused or self._closing or self._peer_done)
        stream.writing = usable and bool(self._backlog)
        refusing = self._lost or self._eof_written or self._emptied is not None
        stream.diverted = stream.writing or refusing or not usable
        stream.update()

    def __repr__(self) -> str:
        state = " closed" if self._sock is None else " closing" if self._closing else ""
        reading = "polling" if self._stream.reading else "idle"
        return f"<SocketTransport{state} fd={self._stream.fd} read={reading} bufsize={self._backlog_bytes}>"

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "socket":
            self._socket_view = self._socket_view or TransportSocket(self._sock or self._closed_sock)
            return self._socket_view
        if name == "peername":
            return self._peername
        return self._sockname if name == "sockname" else default

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol  # type: ignore[no-any-return]

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        stream = self._stream
        self._protocol: Any = protocol
        adopt_tls(protocol, stream.context)
        if type(protocol) is TlsProtocol:
            tls: Any = protocol
            stream.receiver, stream.buffered = TlsShortcut(stream, tls), False
            if tls._app_transport is not None:
                tls._app_transport.write = stream.receiver.write
        else:
            stream.receiver, stream.buffered = protocol, is_buffered(protocol)
            if stream.buffered:
                stream.update()  # It may have been reading ahead for the last protocol.

    # Reading.

    def is_reading(self) -> bool:
        return not (self._closing or self._paused)

    def pause_reading(self) -> None:
        if self.is_reading():
            self._paused = True
            self._update()

    def resume_reading(self) -> None:
        if self._paused and not self._closing:
            self._paused = self._peer_done = False  # As in asyncio, the end is then reported again.
            self._update()

    def _peer_finished(self) -> None:
        self._peer_done = True
        self._update()
        try:
            keep_open = self._protocol.eof_received()
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._protocol_failed(error, "eof_received")
        else:
            if not keep_open:
                self.close()

    # Writing.

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        self._stream.write(b"".join(list_of_data))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not (self._closing or self._eof_written):
            self._eof_written = True
            self._update()
            self._end_if_sent()

    def _end_if_sent(self) -> None:
        """Do what `close` or `write_eof` asked. With a backlog, `_send_backlog` does it."""
        if not self._stream.flush():
            self._loop.call_soon_threadsafe(self._end_if_sent)
        elif self._backlog:
            pass
        elif self._closing:
            self._force_close(None)
        elif self._has_socket():
            self._sock.shutdown(socket.SHUT_WR)

    def get_write_buffer_size(self) -> int:
        self._flush()
        return self._backlog_bytes

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._flush()
        super().set_write_buffer_limits(high, low)
        self._stream.most_held = int(min(self._high_water, self._stream.most_held))

    def _maybe_pause_protocol(self) -> None:
        if self._backlog_bytes > self._high_water:
            call_in(self._stream.context, super()._maybe_pause_protocol)

    def _flush(self) -> None:
        self._stream.flush()

    def _queue(self, data: bytes | memoryview) -> None:
        if self._eof_written:
            raise RuntimeError("Cannot call write() after write_eof()")
        if self._emptied is not None:
            raise RuntimeError("unable to write; sendfile is in progress")
        if self._lost or self._stream.fd < 0:
            self._ignored_writes += 1
            if self._ignored_writes >= _IGNORED_WRITES_TO_WARN:
                logger.warning("socket.send() raised exception.")
        elif data:
            self._grow_backlog(data).append(data)
            self._update()
            self._maybe_pause_protocol()

    def _returned_unsent(self, data: bytes, code: int) -> None:
        """A held write did not fit, or failed. Another transport's `write` may be on the stack."""
        if code:
            self._failed(code, "write")
        elif not self._lost:
            self._grow_backlog(data).appendleft(data)
            self._update()
            self._loop.call_soon(self._maybe_pause_protocol)

    def _grow_backlog(self, data: bytes | memoryview) -> deque[bytes | memoryview]:
        if self._backlog is None:
            self._backlog = deque()
        self._backlog_bytes += len(data)
        return self._backlog

    def _send_backlog(self) -> None:
        backlog = self._backlog
        if not backlog or not self._has_socket():
            return
        try:
            sent = self._sock.sendmsg(islice(backlog, _MOST_PARTS), (), socket.MSG_NOSIGNAL)
            self._backlog_bytes -= sent
            while sent:
                part = backlog.popleft()
                if len(part) > sent:
                    backlog.appendleft(memoryview(part)[sent:])
                sent = max(0, sent - len(part))
            if not backlog:
                self._backlog = None
                self._update()
                if self._eof_written:
                    self._sock.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError as error:
            self._fatal_error(error, "Fatal write error on socket transport")
            return
        self._maybe_resume_protocol()
        if not self._backlog and self._emptied is not None and not self._emptied.done():
            self._emptied.set_result(None)
        if self._closing:
            self._end_if_sent()

    async def _sendfile(self, file: Any, offset: int, count: int | None) -> int:
        if self._emptied is not None:
            raise RuntimeError("another sendfile is in progress on this transport; await it first")
        self._flush()
        was_reading = self.is_reading()
        self._emptied = self._loop.create_future()
        self.pause_reading()
        self._update()
        try:
            if self._backlog:
                await self._emptied
            if self._lost or not self._has_socket():
                raise ConnectionError("Connection is closed by peer")
            with self._sock.dup() as own:  # The transport's number may be closed meanwhile.
                sent: int = await self._loop.sock_sendfile(own, file, offset, count, fallback=False)
                return sent
        finally:
            self._emptied = None
            self._update()
            if was_reading:
                self.resume_reading()

    # Others' use of the socket.

    def _distrust_number(self) -> None:
        self._stream.must_check = True
        self._loop._sweep(self)

    def _share_socket(self) -> None:
        """Someone has the number, and may read, write or close it unseen. Keep nothing in between."""
        stream = self._stream
        if stream.most_held or not (stream.must_poll and stream.must_check):
            self._flush()
            stream.most_held, stream.must_poll = 0, True
            stream.update()
            self._distrust_number()
            self._loop._write_to_self()  # Another thread may be asking, while the ring reads ahead.

    def _has_socket(self) -> bool:
        if not self._stream.intact():
            self._lose_socket()
        return self._stream.fd >= 0

    def _lose_socket(self) -> None:
        """The socket is about to be closed or detached behind our back, or its number has been."""
        stream = self._stream
        fd = stream.fd
        if fd < 0:
            return
        if stream.intact():
            self._flush()
            leftovers.put_back(fd, stream.take_unread() or b"")
        else:
            socket.socket.detach(self._sock)  # Or closing it would close another's file.
        self._loop._unregister(fd, self)
        stream.give_up()
        if not self._loop.is_closed():
            error = OSError(errno.EBADF, "the transport's socket was closed or detached by someone else")
            self._loop.call_soon_threadsafe(self._force_close, error)

    # Closing.

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._update()
            self._end_if_sent()

    def abort(self) -> None:
        self._force_close(None)

    def _failed(self, code: int, action: str) -> None:
        self._fatal_error(OSError(code, os.strerror(code)), f"Fatal {action} error on socket transport")

    def _protocol_failed(self, error: BaseException, method: str) -> None:
        self._fatal_error(error, f"Fatal error: protocol.{method}() call failed.")

    def _fatal_error(self, error: BaseException, message: str = "Fatal error on transport") -> None:
        if not isinstance(error, OSError):
            self._loop.call_exception_handler(
                {"message": message, "exception": error, "transport": self, "protocol": self._protocol}
            )
        elif self._loop.get_debug():
            logger.debug("%r: %s", self, message, exc_info=error)
        self._force_close(error)

    def _force_close(self, error: BaseException | None) -> None:
        self._flush()  # asyncio would have sent those bytes already.
        if not self._lost:
            self._lost = self._closing = True
            if self._backlog:
                self._backlog, self._backlog_bytes = None, 0
            self._update()
            self._loop.call_soon(self._finish, error, context=self._stream.context)

    def _finish(self, error: BaseException | None) -> None:
        try:
            self._protocol.connection_lost(error)
        finally:
            self._release()
            if self._emptied is not None and not self._emptied.done():
                self._emptied.set_exception(ConnectionError("Connection is closed by peer"))

    def _release(self) -> None:
        stream, sock = self._stream, self._sock
        if stream.fd >= 0 and not stream.intact():
            socket.socket.detach(sock)
        self._loop._unregister(stream.fd, self)
        stream.give_up()
        stream.take_unread()
        self._closed_sock = sock
        self._sock = self._protocol = stream.transport = stream.receiver = None
        if type(sock) is self._loop._watched_socket:
            sock.__class__ = socket.socket
        sock.close()
        if self._server is not None:
            server, self._server = self._server, None
            self._loop._count_client(server._detach, self)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if self._sock is not None:
            warn(f"unclosed transport {self!r}", ResourceWarning, source=self)
            if self._stream.intact():
                socket.socket.close(self._sock)
            else:
                socket.socket.detach(self._sock)


def _address(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except OSError:
        return None
