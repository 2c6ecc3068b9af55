"""The blocking client's I/O: the same exchange, on a pool and connections that wait in system calls.

Their coroutines never suspend, so `unsuspended` runs one with no loop. That works on any thread, even
one whose own event loop is running.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Awaitable
from contextlib import nullcontext, suppress
from math import inf
from typing import Any

from taktio.http.connection import HttpConnection
from taktio.http.dialing import Dialer
from taktio.http.errors import timed_out
from taktio.http.pool import LocalPool
from taktio.http.urls import Origin

_LONGEST_POLL_SECONDS = 2_000_000  # Its milliseconds fit in a C int.


class BlockingConnection(HttpConnection):
    __slots__ = ()
    blocks = True
    limit = nullcontext  # Each wait has a limit of its own.

    async def receive(self, seconds: float | None) -> bytes:
        while True:
            self._poll(select.POLLIN, seconds)
            with suppress(BlockingIOError):
                return self.sock.recv(1 << 16)

    async def send(self, data: bytes, seconds: float | None) -> None:
        left = memoryview(self.encrypt(data))
        while left:
            try:
                left = left[self.sock.send(left) :]
            except BlockingIOError:
                listening = select.POLLIN if self._expects_early_reply() else 0
                if self._poll(select.POLLOUT | listening, seconds) & select.POLLIN:
                    self.receive_nowait()
                if self._is_refused():
                    raise BrokenPipeError from None

    def _until_refused(self, upload: Awaitable[bool]) -> Awaitable[bool]:
        return upload  # `send` listens for itself.

    def _poll(self, events: int, seconds: float | None) -> int:
        poller = select.poll()
        poller.register(self.sock, events)
        if not (
            ready := poller.poll(None if seconds is None else 1000 * min(seconds, _LONGEST_POLL_SECONDS))
        ):
            raise TimeoutError
        return ready[0][1]


class BlockingDialer(Dialer):
    connection_class = BlockingConnection

    async def _pause(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _resolve(self, origin: Origin) -> list[Any]:
        return socket.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)

    async def _connect_to_any(self, addresses: list[Any], seconds: float | None) -> socket.socket:
        for address in addresses[:-1]:
            with suppress(OSError):
                return await self._connect_to(address, seconds)
        return await self._connect_to(addresses[-1], seconds)

    async def _connect(self, sock: socket.socket, address: Any, seconds: float | None) -> None:
        sock.settimeout(None if seconds == inf else seconds)
        sock.connect(address)
        sock.setblocking(False)


class SharedPool(LocalPool):
    """One for all threads, so that its limits count for the whole client."""

    def __init__(self, dialer: Dialer, max_connections: int, max_idle: int, idle_seconds: float) -> None:
        self._changed = threading.Condition()  # Its lock is reentrant, as the garbage collector needs.
        super().__init__(dialer, max_connections, max_idle, idle_seconds)

    def is_local(self) -> bool:
        return self.thread is not None

    def claim_nowait(self) -> bool:
        with self._changed:
            return super().claim_nowait()

    async def claim(self, seconds: float | None, origin: Origin) -> None:
        with self._changed:
            if not self._changed.wait_for(self.claim_nowait, None if seconds == inf else seconds):
                raise timed_out("pool", origin, seconds)

    def take(self, origin: Origin) -> HttpConnection | None:
        with self._changed:
            return super().take(origin)

    def make_room(self) -> None:
        with self._changed:
            super().make_room()

    def release(self, connection: HttpConnection | None, keep: bool) -> None:
        if self.thread is None:  # After a fork, a thread that is gone may hold the lock.
            return super().release(connection, keep)
        with self._changed:
            super().release(connection, keep)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            super().close()
