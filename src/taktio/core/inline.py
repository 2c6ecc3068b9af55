"""Helpers too small to be worth a call. Compiled modules take them from `inline.pxd` instead."""

from contextvars import ContextVar
from socket import socket
from typing import Any


def lookup(variable: ContextVar[Any]) -> Any:
    return variable.get()


def fileno(sock: socket) -> int:
    """For what is known to be a socket."""
    return socket.fileno(sock)


def compiled() -> bool:
    """Whether objects start with every field None or zero, as an extension type's do."""
    return False


def unshared(target: object) -> bool:
    """Whether the caller's is the only reference, so that nobody could tell `target` from a new one."""
    return False


def put(items: list[Any], index: int, item: object) -> None:
    """For an index that is known to be in range."""
    items[index] = item
