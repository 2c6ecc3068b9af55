"""The `sock_*` calls that take something from a socket.

asyncio takes it in a callback and hands it over in a future, so a task that is cancelled in between
loses it. These only wait in the selector. The task itself takes the bytes, in the step that returns them.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from taktio.ops import leftovers

T = TypeVar("T")


class SocketCalls:
    """A part of the event loop."""

    __slots__ = ()

    async def sock_recv(self, sock: socket.socket, n: int) -> bytes:
        return await _when_readable(self, sock, _recv, sock, n)

    async def sock_recv_into(self, sock: socket.socket, buf: Any) -> int:
        return await _when_readable(self, sock, _recv_into, sock, buf)

    async def sock_recvfrom(self, sock: socket.socket, bufsize: int) -> tuple[bytes, Any]:
        return await _when_readable(self, sock, sock.recvfrom, bufsize)

    async def sock_recvfrom_into(self, sock: socket.socket, buf: Any, nbytes: int = 0) -> tuple[int, Any]:
        return await _when_readable(self, sock, sock.recvfrom_into, buf, nbytes)

    async def sock_accept(self, sock: socket.socket) -> tuple[socket.socket, Any]:
        connection, address = await _when_readable(self, sock, sock.accept)
        connection.setblocking(False)
        return connection, address


async def _when_readable(loop: Any, sock: socket.socket, take: Callable[..., T], *arguments: Any) -> T:
    if isinstance(sock, ssl.SSLSocket):
        raise TypeError("Socket cannot be of type SSLSocket")
    if loop.get_debug() and sock.gettimeout() != 0:
        raise ValueError("the socket must be non-blocking")
    while True:
        try:
            return take(*arguments)
        except BlockingIOError:
            pass
        fd, readable = sock.fileno(), loop.create_future()
        loop._ensure_fd_no_transport(fd)
        _forget_closed_namesake(loop, fd)
        handle = loop._add_reader(fd, _announce, readable)
        try:
            await readable
        finally:
            if not handle.cancelled():  # Otherwise another reader has taken its place.
                loop._remove_reader(fd)


def _forget_closed_namesake(loop: Any, fd: int) -> None:
    """A wait on a socket that was closed leaves its number in the selector, though not in the kernel."""
    key = loop._selector.get_map().get(fd)
    if key is not None and key.data[1] is None:
        loop._remove_reader(fd)


def _announce(readable: asyncio.Future[None]) -> None:
    if not readable.done():
        readable.set_result(None)


def _recv(sock: socket.socket, size: int) -> bytes:
    """Bytes that a cancelled `ops.Recv` put back come first."""
    if leftovers.by_descriptor and size > 0 and leftovers.waiting(sock.fileno()):
        return bytes(leftovers.take(sock.fileno(), size))
    return sock.recv(size)


def _recv_into(sock: socket.socket, buffer: Any) -> int:
    if leftovers.by_descriptor and leftovers.waiting(sock.fileno()):
        room = memoryview(buffer).cast("B")
        data = leftovers.take(sock.fileno(), len(room))
        room[: len(data)] = data
        return len(data)
    return sock.recv_into(buffer)
