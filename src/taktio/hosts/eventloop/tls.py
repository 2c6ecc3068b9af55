"""asyncio's TLS layer, mended where uvloop's does better. `TlsShortcut` moves an open connection's bytes.

- Whoever awaits the handshake runs before the first bytes are delivered.
- After `close`, what the peer still sends is dropped, and does not fail or stall the shutdown.
- The protocol's callbacks keep the connection's context, whoever causes them.
"""

from __future__ import annotations

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol, SSLProtocolState
from contextlib import suppress
from contextvars import Context
from typing import Any

from taktio.hosts.eventloop.streams import call_in

_SSLProtocol: Any = SSLProtocol  # Its stubs leave out what is overridden here.
_RECORD_BYTES = 16 << 10
_ADDRESSES = ("sockname", "peername")


def is_buffered(protocol: object) -> bool:
    """As uvloop has it, a protocol that has `get_buffer` need not inherit from `BufferedProtocol`."""
    return isinstance(protocol, asyncio.BufferedProtocol) or (
        isinstance(protocol, asyncio.BaseProtocol)
        and not isinstance(protocol, asyncio.Protocol)
        and hasattr(protocol, "get_buffer")
    )


def adopt_tls(protocol: Any, context: Context) -> None:
    """`start_tls` makes its own `SSLProtocol`, and we first see it as a transport is given it."""
    if type(protocol) is SSLProtocol:
        adopted: Any = protocol
        adopted.__class__ = TlsProtocol
        adopted._adopted(context)


class TlsProtocol(_SSLProtocol):  # type: ignore[misc]
    _withholding = False  # Whether the protocol is given no bytes: not yet, or no more.
    _closed_by_app = False

    def _adopted(self, context: Context) -> None:
        self._context = context
        self._set_app_protocol(self._app_protocol)
        self._ssl_buffer = bytearray()  # 256 KiB, which `get_buffer` makes again if it is ever called.
        self._ssl_buffer_view = memoryview(self._ssl_buffer)

    def _set_app_protocol(self, protocol: Any) -> None:
        adopt_tls(protocol, self._context)
        super()._set_app_protocol(protocol)
        if is_buffered(protocol):
            self._app_protocol_get_buffer = protocol.get_buffer
            self._app_protocol_buffer_updated = protocol.buffer_updated
            self._app_protocol_is_buffer = True

    def _on_handshake_complete(self, error: Any) -> None:
        self._withholding = True
        try:
            super()._on_handshake_complete(error)
        finally:
            error = None  # Its traceback has this frame.
            self._loop.call_soon(self._start_delivering, context=self._context)

    def _start_delivering(self) -> None:
        if self._withholding and not self._closed_by_app:
            self._withholding = False
            self._do_read()

    def eof_received(self) -> Any:
        self._start_delivering()
        self._deliver_all()
        return super().eof_received()

    def _do_flush(self) -> None:
        self._deliver_all()
        if not self._app_reading_paused:
            super()._do_flush()

    def _deliver_all(self) -> None:
        """asyncio fills a protocol's buffer just once before it shuts down, and drops the rest."""
        before = None
        while (unread := (self._incoming.pending, self._sslobj.pending())) not in (before, (0, 0)):
            before = unread
            self._do_read()

    def connection_lost(self, error: BaseException | None) -> None:
        self._start_delivering()
        if self._app_transport is not None:
            self._app_transport.__dict__.pop("write", None)  # The shortcut's, which keeps all this alive.
        if self._transport is not None:  # The end may come before whoever connected has asked for these.
            self._extra.update({name: self._transport.get_extra_info(name) for name in _ADDRESSES})
        super().connection_lost(error)

    def _do_read(self) -> None:
        if not self._withholding:
            super()._do_read()
        elif self._state in (SSLProtocolState.WRAPPED, SSLProtocolState.FLUSHING):
            try:
                self._do_write()
            except Exception as error:
                self._fatal_error(error, "Fatal error on SSL protocol")

    def _do_read__buffered(self) -> None:
        """asyncio's reads a second record into a slice, which of a `bytearray` is a copy."""
        filled, count = 0, None
        with memoryview(self._app_protocol_get_buffer(self._incoming.pending)).cast("B") as room:
            if not room:
                raise RuntimeError("get_buffer() returned an empty buffer")
            with suppress(ssl.SSLWantReadError, ssl.SSLSyscallError):
                while filled < len(room) and count != 0:
                    count = self._sslobj.read(len(room) - filled, room[filled:])
                    filled += count
            if filled == len(room):
                self._loop.call_soon(self._do_read)
        if filled:
            self._app_protocol_buffer_updated(filled)
        if count == 0:
            self._call_eof_received()
            self._start_shutdown()

    def _resume_reading(self) -> None:
        call_in(self._context, super()._resume_reading)

    def _control_app_writing(self) -> None:
        call_in(self._context, super()._control_app_writing)

    def _start_shutdown(self) -> None:
        self._withholding = self._closed_by_app = True
        self._app_reading_paused = False
        if self._state is SSLProtocolState.FLUSHING and self._eof_received:
            self._loop.call_soon(self._finish_flushing, context=self._context)
        call_in(self._context, super()._start_shutdown)

    def _finish_flushing(self) -> None:
        """The peer has finished, and only the protocol's pause kept the connection open."""
        if self._state is SSLProtocolState.FLUSHING:
            self._do_flush()

    def _do_shutdown(self) -> None:
        with suppress(ssl.SSLError):  # `unwrap` meets it again, if it matters.
            while self._sslobj.read(_RECORD_BYTES):
                pass
        if self._transport is not None:
            self._control_ssl_reading()
        super()._do_shutdown()
