"""One connection: a socket, under as many layers of TLS as it has (two, through an https proxy)."""

from __future__ import annotations

import select
import socket
import ssl
from contextlib import suppress

from taktio.http.parsing import ResponseParser
from taktio.http.urls import Origin, Proxy
from taktio.ops import Recv, Send, leftovers

# Each waiting read holds a buffer, so it starts small and grows only while the socket keeps filling it.
_LEAST_READ_BYTES = 1 << 12
_MOST_READ_BYTES = 1 << 18
_RECORD_BYTES = 16384


class TlsLayer:
    """TLS in memory. The socket beneath stays a plain one, which any backend can serve."""

    __slots__ = ("_incoming", "_session", "ended", "outgoing")

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self.outgoing, server_hostname=name.rstrip("."))
        self.ended = False  # Whether the peer has said goodbye.

    def handshake(self, data: bytes) -> bool:
        """Advance the handshake, and say whether it is over. Either way, `outgoing` must be sent."""
        self._incoming.write(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self._session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """All that can be read now: nothing, if `data` does not complete a record."""
        incoming, read = self._incoming, self._session.read
        incoming.write(data)
        records = []
        try:
            while incoming.pending:  # Each read takes one whole record, so none is left inside the session.
                record = read(_RECORD_BYTES)
                if not record:
                    self.ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)


class HttpConnection:
    __slots__ = ("_poller", "_recv", "expires", "layers", "must_close", "origin", "parser", "proxy", "sock")

    def __init__(self, sock: socket.socket, origin: Origin) -> None:
        self.sock = sock
        self.origin = origin
        self.proxy: Proxy | None = None  # One that takes whole requests. A tunnel needs no further thought.
        self.layers: list[TlsLayer] = []  # The one nearest the socket comes first.
        self.parser = ResponseParser()
        self.expires = 0.0
        self.must_close = False  # Whether our side of the exchange rules out another.
        self._recv = Recv(sock, _LEAST_READ_BYTES)
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)

    def send(self, data: bytes) -> Send:
        for layer in self.layers[::-1]:
            data = layer.encrypt(data)
        return Send(self.sock, data)

    async def receive(self) -> bytes:
        """Some bytes, or none once the peer has closed."""
        while not (self.layers and self.layers[-1].ended):
            recv = self._recv
            data = await recv
            if len(data) == recv.size:
                self._recv = Recv(self.sock, min(4 * recv.size, _MOST_READ_BYTES))
            elif recv.size > _LEAST_READ_BYTES > len(data):
                self._recv = Recv(self.sock, _LEAST_READ_BYTES)
            if not (data and self.layers):
                return data
            if data := self._decrypt(data):
                return data
            if self.layers[-1].outgoing.pending:  # The server is renegotiating, and waits for our answer.
                await self.send(b"")
        return b""

    def receive_nowait(self) -> bytes:
        """What has already arrived, if anything."""
        if leftovers.waiting(self.sock.fileno()):  # A cancelled read took bytes that come before these.
            return b""
        try:
            return self._decrypt(self.sock.recv(_LEAST_READ_BYTES))
        except OSError:
            return b""

    def stale(self) -> bool:
        """Whether the server has closed it, or spoken out of turn, since the last response."""
        return bool(self._poller.poll(0) or (self.layers and self.layers[-1].ended))

    def interrupt(self) -> None:
        """End another task's wait on it. Closing would not."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.sock.close()
        self.parser.close()

    def _decrypt(self, data: bytes) -> bytes:
        for layer in self.layers:
            data = layer.decrypt(data)
        return data
