"""Names and connections."""

from __future__ import annotations

import errno
import os
import socket
from contextlib import suppress
from typing import Any

from taktio.core.dispatch import Backoff
from taktio.core.op import Op
from taktio.ops.primitives import Nop, Ready, checked_socket
from taktio.ops.threads import InThread, forget

AddressInfo = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]


class Resolve(Op[list[AddressInfo]]):
    """Look a host up, off the loop's thread. Gives what `socket.getaddrinfo` does.

    Args:
        host: A name or an address. An address needs no thread.
        port: A number or a service's name.
        family: Give only addresses of this family; 0 is any.
        type: The type of socket that they are for.
    """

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
    """Connect a socket. A host name is resolved first. The socket stays the caller's to close.

    Args:
        sock: An IPv4, IPv6 or Unix socket.
        address: As for `socket.connect`. A name's addresses are tried in turn; the first error is raised.
    """

    __slots__ = ("address", "sock")

    def __init__(self, sock: socket.socket, address: Any) -> None:
        self.sock = checked_socket(sock)
        self.address = os.fspath(address) if isinstance(address, os.PathLike) else address

    async def perform(self) -> None:
        sock, address = self.sock, self.address
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        host = address[0] if is_ip and isinstance(address, tuple) and len(address) > 1 else None
        candidates = [address]
        if host and not _is_literal(host):
            found = await Resolve(host, address[1], family=sock.family, type=sock.type)
            candidates = [each[4] for each in found]
        await Nop()  # A cancellation that is owed must come before the peer hears of us.
        codes: list[int] = []
        for candidate in candidates:
            code = await self._try(candidate, is_ip)
            if codes and code == errno.ECONNABORTED:  # Linux spends a call on clearing the last failure.
                code = await self._try(candidate, is_ip)
            if not code:
                return
            codes.append(code)
        error = OSError(codes[0], f"{os.strerror(codes[0])}: connecting to {address!r}")
        for candidate, code in zip(candidates[1:], codes[1:], strict=True):
            error.add_note(f"{candidate[0]} was tried too: {os.strerror(code)}")
        raise error

    async def _try(self, address: Any, is_ip: bool) -> int:
        """Gives an errno, or 0."""
        backoff = Backoff()
        # A Unix listener with a full backlog says EAGAIN, and gives nothing to wait on.
        while (code := _start_connecting(self.sock, address)) == errno.EAGAIN and not is_ip:
            await backoff.wait()
        if code in (errno.EINPROGRESS, errno.EALREADY, errno.EINTR):
            await Ready(self.sock, write=True)
            code = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return code

    def __repr__(self) -> str:
        return f"Connect({self.address!r})"


def _start_connecting(sock: socket.socket, address: Any) -> int:
    mode = sock.gettimeout()
    if mode == 0 or sock.type == socket.SOCK_DGRAM or (mode is None and not os.get_blocking(sock.fileno())):
        return sock.connect_ex(address)  # It will not wait.
    # connect() has no flag for one call, and O_NONBLOCK is shared with whoever has a copy of the socket.
    # They cannot be using one that neither listens nor is connected.
    with suppress(OSError):
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) or sock.getpeername() is not None:
            return errno.EISCONN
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
