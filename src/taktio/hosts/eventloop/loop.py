"""asyncio's own event loop, with its tick, its callbacks and its stream transports replaced.

Servers, datagrams, pipes, subprocesses and signals are asyncio's code, on asyncio's selector. The loop
never waits in that selector: the ring polls its descriptor. Subclassing asyncio's loop means using its
private hooks; `make test-event-loop` holds them to each Python that we support.

The loop has no ring of its own. While it runs it borrows the one that `Exec` uses on that thread, and
when it stops it leaves nothing of its own in flight. So it may move between threads, as asyncio's may.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import socket
import sys
import weakref
from asyncio.log import logger
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import cached_property
from typing import Any

from taktio.backends.choice import new_backend
from taktio.core.backend import BackendError
from taktio.core.fiber import running
from taktio.core.loop import Proactor
from taktio.core.programs import running_event_loop
from taktio.hosts.eventloop.children import start_child
from taktio.hosts.eventloop.choice import is_native
from taktio.hosts.eventloop.datagrams import DatagramTransport
from taktio.hosts.eventloop.sockets import SocketCalls
from taktio.hosts.eventloop.streams import Streams
from taktio.hosts.eventloop.ticks import RingHost, Ticker
from taktio.hosts.eventloop.transports import SocketTransport, watched_socket_class
from taktio.hosts.interrupts import guard_handlers, release_handlers
from taktio.hosts.loops import forget_closed_event_loops, loop_for, thread
from taktio.hosts.on_asyncio import FutureToken

_SWEEP_SECONDS = 0.5
_SWEEP_SECONDS_PER_SOCKET = 100e-6

_running: weakref.WeakSet[EventLoop] = weakref.WeakSet()


class _AsyncioCalls(SocketCalls):
    """Where `Ticker` sends the calls that it does not take itself."""

    def call_at(self, when: Any, callback: Any, *args: Any, context: Context | None = None) -> Any:
        handle = super().call_at(when, callback, *args, context=context)
        if handle._source_traceback:
            del handle._source_traceback[-1]
        handle._scheduled = self._set_timer(when, self._scheduled.pop())  # From asyncio's heap to ours.
        return handle

    def _timer_handle_cancelled(self, handle: Any) -> None:
        self._drop_timer(handle._scheduled)


class EventLoop(Ticker, _AsyncioCalls):
    """An asyncio event loop that waits in io_uring. `taktio.aio.new_event_loop` makes one."""

    def __init__(self) -> None:
        self._closed = True  # For `__del__`, should there be no descriptor left for a selector.
        selector = selectors.EpollSelector()
        self._streams = Streams(selector.fileno())
        self._host: RingHost | None = None
        self._connected: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._swept: weakref.WeakSet[SocketTransport] = weakref.WeakSet()
        self._sweeping = False
        _AsyncioCalls.__init__(self, selector)

    def run_forever(self) -> None:
        self._check_closed()
        self._check_running()
        with self._on_the_ring():
            super().run_forever()

    def close(self) -> None:
        super().close()
        self._forget()
        self._streams.forget()
        host, self._host = self._host, None
        if host in thread.asyncio_hosts:
            running_loop = running_event_loop()  # If it is one of ours, it is in the middle of a tick.
            for proactor in forget_closed_event_loops():
                if not proactor.tasks and getattr(running_loop, "_taktio_proactor", None) is not proactor:
                    proactor.tick(0)

    @contextmanager
    def _on_the_ring(self) -> Iterator[None]:
        proactor = loop_for("auto", watched=False)
        # A program under `Exec`, or a signal's handler there, may be blocking its loop to run this one.
        if nested := running() is not None or proactor.tasks > 0:
            proactor = Proactor(new_backend("auto"))
        backend: Any = proactor.backend
        if not is_native(backend):
            raise BackendError(
                f"this event loop needs the native ring, which this thread cannot have ({backend.reason}); "
                "call taktio.aio.new_event_loop() on the thread that will run the loop"
            )
        if self._host is None or self._host.loop is not proactor:
            if self._host is not None:
                self._host._fail_moved_waits()
            self._host = RingHost(self, proactor)
        host = thread.asyncio_host = self._host
        if host not in thread.asyncio_hosts:
            thread.asyncio_hosts.append(host)
        self._streams.join(backend)
        self._attach(host)
        _running.add(self)
        try:
            guard_handlers(self)
            yield
        finally:
            try:
                if not backend.closed:
                    self._leave_the_ring()
            finally:
                _running.discard(self)
                self._leave_the_proactor(host)
                self._detach()
                self._streams.leave()
                if nested:
                    host._fail_moved_waits()
                    backend.close()
                release_handlers(self)

    def _leave_the_ring(self) -> None:
        streams = [each._stream for each in self._transports.values() if isinstance(each, SocketTransport)]
        self._streams.start_leaving()
        interruption = None
        for stream in streams:
            stream.update()
        while True:
            try:
                self._streams.submit()
                if not self._streams.in_flight:
                    break
                self._exchange(None)
            except BackendError:
                raise
            except BaseException as error:  # From a signal's handler. Cancels end at once, so see them out.
                interruption = error
        for stream in streams:
            stream.update()  # The next run arms them again.
        if interruption is not None:
            raise interruption

    def _leave_the_proactor(self, host: RingHost) -> None:
        """Tasks that it has woken become callbacks, since it may have failed and never tick again."""
        ready = host.loop.ready
        for token in [each for each in ready if isinstance(each, FutureToken) and each._host is host]:
            ready.remove(token)
            token._call_soon()
        thread.asyncio_host = None
        if host.loop.stalled() and host in thread.asyncio_hosts:
            thread.asyncio_hosts.remove(host)

    # Debug mode.

    def _run_timed(self, handle: Any, subject: object = None) -> None:
        self._current_handle = handle
        started = self.time()
        try:
            handle._run()
        finally:
            self._current_handle = None
        seconds = self.time() - started
        if seconds >= self.slow_callback_duration:
            subject = subject or asyncio.base_events._format_handle(handle)  # type: ignore[attr-defined]
            logger.warning("Executing %s took %.3f seconds", subject, seconds)

    def _attend_timed(self, attend: Callable[[], None], transport: SocketTransport) -> None:
        self._run_timed(asyncio.Handle(attend, (), self), transport.get_protocol())

    _make_subprocess_transport = start_child

    def _make_datagram_transport(
        self, sock: socket.socket, protocol: Any, address: Any = None, waiter: Any = None, extra: Any = None
    ) -> DatagramTransport:
        self._ensure_fd_no_transport(sock.fileno())
        return DatagramTransport(self, sock, protocol, address, waiter, extra)

    # Stream transports.

    def _accept_connection(
        self, factory: Any, listener: Any, tls: Any = None, server: Any = None, backlog: int = 100, *rest: Any
    ) -> None:
        """asyncio starts a task for each connection, which only a TLS handshake needs."""
        if not (tls or self._debug) and type(listener) is socket.socket:
            listening: Any = super(socket.socket, listener)  # Whose attributes are not made into enums.
            for _ in range(max(backlog, 1)):
                try:
                    fd, address = listening._accept()
                except BlockingIOError:
                    return
                except OSError:
                    break  # asyncio meets it again, and knows what to do.
                sock = socket.socket(listening.family, listening.type, listening.proto, fd)
                sock.setblocking(False)
                copy_context().run(self._serve, factory, sock, address, server)
                if not server.is_serving():
                    return
            else:
                return
        super()._accept_connection(factory, listener, tls, server, backlog, *rest)

    def _serve(self, factory: Any, sock: socket.socket, address: Any, server: Any) -> None:
        try:
            SocketTransport(self, sock, factory(), None, {"peername": address}, server, borrowed=False)
        except BaseException:
            sock.close()
            raise

    async def _connect_sock(self, *arguments: Any) -> socket.socket:
        connecting = super()._connect_sock(*arguments)
        del arguments  # They include the list of errors, whose tracebacks would hold this frame.
        sock: socket.socket = await connecting
        self._connected.add(sock)
        return sock

    def _make_socket_transport(
        self, sock: socket.socket, protocol: Any, waiter: Any = None, *, extra: Any = None, server: Any = None
    ) -> SocketTransport:
        borrowed = server is None and sock not in self._connected
        if server is None:
            self._connected.discard(sock)
        return SocketTransport(self, sock, protocol, waiter, extra, server, borrowed=borrowed)

    def _make_ssl_transport(
        self,
        sock: socket.socket,
        protocol: Any,
        context: Any,
        waiter: Any = None,
        *,
        extra: Any = None,
        server: Any = None,
        **options: Any,
    ) -> Any:
        tls = SSLProtocol(self, protocol, context, waiter, **options)
        self._make_socket_transport(sock, tls, extra=extra, server=server)
        return tls._app_transport

    _sendfile_native = staticmethod(SocketTransport._sendfile)

    @cached_property
    def _watched_socket(self) -> type[socket.socket]:
        return watched_socket_class(self._transports)

    def _register(self, fd: int, transport: SocketTransport) -> None:
        if fd in self._transports:
            self._ensure_fd_no_transport(fd)
        self._transports[fd] = transport

    def _unregister(self, fd: int, transport: SocketTransport) -> None:
        if self._transports.get(fd) is transport:
            del self._transports[fd]
        if transport._stream.must_check:
            self._swept.discard(transport)

    def _ensure_fd_no_transport(self, fd: Any) -> None:
        earlier = self._transports.get(fd) if isinstance(fd, int) else None
        if isinstance(earlier, SocketTransport):
            earlier._has_socket()  # Its number may have been closed, and given out again.
        super()._ensure_fd_no_transport(fd)

    def _count_client(self, count: Callable[..., None], transport: SocketTransport) -> None:
        if sys.version_info >= (3, 13):
            count(transport)
        else:
            count()

    def _sweep(self, transport: SocketTransport) -> None:
        """The ring keeps a socket open after its number is closed, so look now and then whether it was."""
        self._swept.add(transport)
        if not self._sweeping and not self._closed:
            self._sweeping = True
            self.call_soon_threadsafe(self._sweep_on, context=Context())

    def _sweep_on(self) -> None:
        for transport in list(self._swept):
            transport._has_socket()
        self._sweeping = bool(self._swept)
        if self._sweeping:
            self.call_later(max(_SWEEP_SECONDS, len(self._swept) * _SWEEP_SECONDS_PER_SOCKET), self._sweep_on)


def _after_fork() -> None:
    for loop in _running:
        loop._disown()


os.register_at_fork(after_in_child=_after_fork)
