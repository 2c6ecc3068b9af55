"""The `sock_*` calls, and readers and writers.

asyncio takes bytes in a callback and hands them over in a future, so a task that is cancelled in between
loses them. Here a receive only waits in the selector. The task takes the bytes in the step that returns them.

As on uvloop, closing a socket object that the loop waits on takes effect when the wait ends. Until then its
number cannot pass to another file.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from taktio.ops import leftovers

T = TypeVar("T")

SelectorEventLoop: Any = asyncio.SelectorEventLoop  # Its stubs leave out the hooks that we use.


class SocketCalls(SelectorEventLoop):  # type: ignore[misc]
    """A part of the event loop."""

    def __init__(self, selector: object) -> None:
        self._kept_open: dict[Hashable, Any] = {}
        super().__init__(selector)

    def close(self) -> None:
        super().close()
        for wait in list(self._kept_open):
            self._let_close(wait)

    def add_reader(self, fd: Any, callback: Any, *args: Any) -> None:
        super().add_reader(fd, callback, *args)
        self._keep_open(("read", _number(fd)), fd)

    def add_writer(self, fd: Any, callback: Any, *args: Any) -> None:
        super().add_writer(fd, callback, *args)
        self._keep_open(("write", _number(fd)), fd)

    def remove_reader(self, fd: Any) -> bool:
        removed: bool = super().remove_reader(fd)
        self._let_close(("read", _number(fd)))
        return removed

    def remove_writer(self, fd: Any) -> bool:
        removed: bool = super().remove_writer(fd)
        self._let_close(("write", _number(fd)))
        return removed

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        await self._while_open(sock, super().sock_connect(sock, address))

    async def sock_sendall(self, sock: socket.socket, data: Any) -> None:
        await self._while_open(sock, super().sock_sendall(sock, data))

    async def sock_sendto(self, sock: socket.socket, data: Any, address: Any) -> Any:
        return await self._while_open(sock, super().sock_sendto(sock, data, address))

    async def sock_recv(self, sock: socket.socket, n: int) -> bytes:
        return await self._when_readable(sock, _recv, sock, n)

    async def sock_recv_into(self, sock: socket.socket, buf: Any) -> int:
        return await self._when_readable(sock, _recv_into, sock, buf)

    async def sock_recvfrom(self, sock: socket.socket, bufsize: int) -> tuple[bytes, Any]:
        return await self._when_readable(sock, sock.recvfrom, bufsize)

    async def sock_recvfrom_into(self, sock: socket.socket, buf: Any, nbytes: int = 0) -> tuple[int, Any]:
        return await self._when_readable(sock, sock.recvfrom_into, buf, nbytes)

    async def sock_accept(self, sock: socket.socket) -> tuple[socket.socket, Any]:
        connection, address = await self._when_readable(sock, sock.accept)
        connection.setblocking(False)
        return connection, address

    async def _when_readable(self, sock: socket.socket, take: Callable[..., T], *arguments: Any) -> T:
        if isinstance(sock, ssl.SSLSocket):
            raise TypeError("Socket cannot be of type SSLSocket")
        if self.get_debug() and sock.gettimeout() != 0:
            raise ValueError("the socket must be non-blocking")
        try:
            return take(*arguments)
        except BlockingIOError:
            pass
        return await self._while_open(sock, self._wait_to_take(sock.fileno(), take, arguments))

    async def _wait_to_take(self, fd: int, take: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._ensure_fd_no_transport(fd)
        while True:
            readable = self.create_future()
            handle = self._add_reader(fd, _announce, readable)
            try:
                await readable
            finally:
                if not handle.cancelled():  # Otherwise another reader has taken its place.
                    self._remove_reader(fd)
            try:
                return take(*arguments)
            except BlockingIOError:
                pass

    async def _while_open(self, sock: socket.socket, wait: Awaitable[T]) -> T:
        self._keep_open(key := object(), sock)
        try:
            return await wait
        finally:
            self._let_close(key)

    def _keep_open(self, wait: Hashable, target: Any) -> None:
        """By the count with which `socket.makefile` does the same."""
        if issubclass(type(target), socket.socket) and self._kept_open.get(wait) is not target:
            self._let_close(wait)
            self._kept_open[wait] = target
            self._kept_open[wait]._io_refs += 1

    def _let_close(self, wait: Hashable) -> None:
        if wait in self._kept_open:
            self._kept_open.pop(wait)._decref_socketios()


def _number(target: Any) -> int:
    return target if isinstance(target, int) else int(target.fileno())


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
