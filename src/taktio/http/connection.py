"""One connection: a socket, under as many layers of TLS as it has (two, through an https proxy)."""

from __future__ import annotations

import select
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from taktio import Event, race, timeout
from taktio.http.errors import HttpError, NetworkError, TlsError, Truncated, timed_out
from taktio.http.parsing import HTTP2_ADVICE
from taktio.http.receiving import Receiver
from taktio.http.urls import Origin, Proxy
from taktio.http.writing import Body, RequestHead, send_body
from taktio.ops import Send
from taktio.ops.lowlevel import has_leftovers

_ARRIVED_BYTES = 1 << 14
_SEND_BYTES = 1 << 18  # The write timeout is for this much progress, not for a whole upload.
_EARLY_REPLY_BYTES = 1 << 18  # The most that is read of a response while the upload goes on.
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "ACCESS_DENIED", "DECRYPT_ERROR")


class HttpConnection(Receiver):
    __slots__ = ("_poller", "expires", "origin", "proxy")
    blocks = False
    limit: Callable[[float | None], AbstractAsyncContextManager[Any]] = timeout

    def __init__(self, sock: socket.socket, origin: Origin) -> None:
        super().__init__(sock, self.blocks)
        self.origin = origin
        self.proxy: Proxy | None = None  # One that takes whole requests. A tunnel needs no further thought.
        self.expires = 0.0  # Until it has first been kept.
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)

    async def receive(self, seconds: float | None) -> bytes:
        """Bytes as they are on the wire, or none once the peer has closed."""
        async with timeout(seconds):
            data = await self.next_read
        self.resize_reads(len(data))
        return data

    async def send(self, data: bytes, seconds: float | None) -> None:
        for start in range(0, len(data) or 1, _SEND_BYTES):  # With no data, TLS may still owe something.
            if piece := self.encrypt(data[start : start + _SEND_BYTES]):
                async with timeout(seconds):
                    await Send(self.sock, piece)

    async def wait_by_operations(self, seconds: float | None, request: bytes) -> None:
        try:
            await self.send(request, seconds)
        except ConnectionError:  # The server may have said why.
            self.must_close = True
        try:
            self.feed(await self.receive(seconds))
        except OSError as error:
            if isinstance(error, TimeoutError) and error.errno is None:
                raise
            self.fail(error)

    def fits(self, data: bytes) -> bool:
        """Whether sending cannot block. Half of the socket's buffer is for the kernel's own use."""
        return 2 * len(data) <= self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)

    async def upload(self, start: bytes, request: RequestHead, rest: Body, seconds: float | None) -> None:
        """Send a request that may block, and stop if the server refuses it or stops listening first."""

        async def sent(data: bytes) -> bool:
            try:
                await self.send(data, seconds)
            except OSError as error:
                if isinstance(error, TimeoutError) and not self.parser.status:
                    raise timed_out("write", self.origin, seconds) from None
                return False
            return True

        async def send_all() -> bool:
            is_streamed = rest != b"" or request.chunked
            return await sent(start) and (not is_streamed or await send_body(rest, request.length, sent))

        if not await self._until_refused(send_all()):
            self.must_close = True

    def receive_nowait(self) -> None:
        """Parse what has already arrived, if anything."""
        if not has_leftovers(self.sock.fileno()):  # Or a cancelled read took bytes that come before.
            with suppress(OSError):
                self.feed(self.sock.recv(_ARRIVED_BYTES))

    def stale(self) -> bool:
        """Whether the server has closed it, or spoken out of turn, since the last response."""
        return bool(self._poller.poll(0) or (self.layers and self.layers[-1].ended))

    def interrupt(self) -> None:
        """End another task's wait on it. Closing would not."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.sock.close()

    def explain(self, error: BaseException) -> BaseException:
        """What to raise for an error that ended a response."""
        unanswered = not self.expires and self.parser is not None and not self.parser.received
        found = error
        if isinstance(error, OSError) and not isinstance(error, HttpError):
            # Under TLS 1.3 our handshake is over before the server has judged our certificate.
            refusal = refused_certificate(error, self.origin) if unanswered else None
            cause = error.reason if isinstance(error, ssl.SSLError) else error.strerror
            found = refusal or NetworkError(f"the connection to {self.origin} broke: {cause}")
            found.__cause__ = error
        no_protocol = self.origin.scheme == "https" and not self.layers[-1].session.selected_alpn_protocol()
        if unanswered and no_protocol and isinstance(found, NetworkError | Truncated):
            found.args = (f"{found}. It did not offer HTTP/1.1; if it speaks only HTTP/2, {HTTP2_ADVICE}",)
        return found

    def get_extra_info(self, name: str) -> Any:
        """What httpx's `network_stream` extension tells of a connection."""
        if name == "ssl_object":
            return self.layers[-1].session if self.layers else None
        if name == "socket":
            return self.sock
        ask = {"client_addr": self.sock.getsockname, "server_addr": self.sock.getpeername}.get(name)
        with suppress(OSError):
            return ask and ask()

    def _until_refused(self, upload: Awaitable[bool]) -> Awaitable[bool]:
        async def listen() -> bool:
            while self._expects_early_reply():
                await self.wait(None)
            if not self._is_refused():
                await Event().wait()  # A server that has said yes may well want the rest.
            return False

        return race(upload, listen())

    def _expects_early_reply(self) -> bool:
        parser = self.parser
        return not parser.ended() and parser.received < _EARLY_REPLY_BYTES

    def _is_refused(self) -> bool:
        parser = self.parser
        return parser.error is not None or (parser.status >= 300 and not self._expects_early_reply())


def refused_certificate(error: OSError, where: object) -> TlsError | None:
    reason = getattr(error, "reason", None) or ""
    if "ALERT" not in reason or not any(word in reason for word in _CERTIFICATE_ALERTS):
        return None
    return TlsError(f"{where} refused the client's certificate: {reason}; pass one that it trusts as cert=")
