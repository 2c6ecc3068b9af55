"""asyncio's datagram transport, mended where uvloop's does better."""

from __future__ import annotations

import socket
from asyncio import selector_events
from contextvars import copy_context
from functools import partial
from typing import Any

from taktio.hosts.eventloop.streams import call_in

_SelectorDatagramTransport: Any = selector_events._SelectorDatagramTransport  # type: ignore[attr-defined]


class DatagramTransport(_SelectorDatagramTransport):  # type: ignore[misc]
    def __init__(self, loop: Any, sock: socket.socket, *arguments: Any) -> None:
        self._context = copy_context()
        super().__init__(loop, sock, *arguments)
        self._peername = self._extra["peername"]
        self._extra["peername"] = self._peername is not None  # asyncio takes an unnamed peer for none.
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            self.max_size = 1 << 16  # No UDP datagram is longer, and each read allocates this much.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._peername if name == "peername" else super().get_extra_info(name, default)

    def sendto(self, data: Any, addr: Any = None) -> None:
        if self._sock is not None:
            super().sendto(data, addr)

    def _call_connection_lost(self, error: BaseException | None) -> None:
        call_in(self._context, partial(super()._call_connection_lost, error))
