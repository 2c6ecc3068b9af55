"""Names and connections."""

from __future__ import annotations

import errno
import os
import socket
from typing import Any

from taktio.core.dispatch import Backoff
from taktio.core.op import Op
from taktio.ops.primitives import Nop, Ready, checked_socket
from taktio.ops.threads import InThread, forget

AddressInfo = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]


class Resolve(Op[list[AddressInfo]]):
    """Look a host up, off the loop's thread. Gives what `socket.getaddrinfo` does."""

    __slots__ = ("family", "host", "port", "type")

    def __init__(
        self, host: str | None, port: int | str | None, *, family: int = 0, type: int = socket.SOCK_STREAM
    ) -> None:
        self.host = host
        self.port = port
        self.family = family
        self.type = type

    async def perform(self) -> list[AddressInfo]:
        query = self.host, self.port, self.family, self.type
        if isinstance(self.port, int):
            if not 0 <= self.port <= 65535:  # getaddrinfo would wrap it round.
                raise ValueError(f"a port must be from 0 to 65535, not {self.port}")
            if _is_literal(self.host):
                return list(socket.getaddrinfo(*query, flags=socket.AI_NUMERICHOST))
        return await InThread(socket.getaddrinfo, *query, abandon=forget)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Resolve({self.host!r}, {self.port!r})"


class Connect(Op[None]):
    """Connect a socket. A host name is resolved first. The socket stays the caller's to close."""

    __slots__ = ("address", "sock")

    def __init__(self, sock: socket.socket, address: Any) -> None:
        self.sock = checked_socket(sock)
        self.address = os.fspath(address) if isinstance(address, os.PathLike) else address

    async def perform(self) -> None:
        sock, address = self.sock, self.address
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        if (
            is_ip
            and isinstance(address, tuple)
            and len(address) > 1
            and address[0]
            and not _is_literal(address[0])
        ):
            found = await Resolve(address[0], address[1], family=sock.family, type=sock.type)
            address = found[0][4]
        await Nop()  # A cancellation that is owed must come before the peer hears of us.
        backoff = Backoff()
        # A Unix listener with a full backlog says EAGAIN, and gives nothing to wait on.
        while (code := _start_connecting(sock, address)) == errno.EAGAIN and not is_ip:
            await backoff.wait()
        if code in (errno.EINPROGRESS, errno.EALREADY, errno.EINTR):
            await Ready(sock, write=True)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, f"{os.strerror(code)}: connecting to {self.address!r}")

    def __repr__(self) -> str:
        return f"Connect({self.address!r})"


def _start_connecting(sock: socket.socket, address: Any) -> int:
    mode = sock.gettimeout()
    if mode == 0:
        return sock.connect_ex(address)
    sock.setblocking(False)
    try:
        return sock.connect_ex(address)
    finally:
        sock.settimeout(mode)


def _is_literal(host: Any) -> bool:
    try:
        socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    except (OSError, TypeError, ValueError):
        return False
    return True
