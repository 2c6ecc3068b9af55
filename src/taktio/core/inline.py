"""Helpers too small to be worth a call. Compiled modules take them from `inline.pxd` instead."""

import os
import stat
from contextvars import ContextVar
from socket import socket
from typing import Any


def lookup(variable: ContextVar[Any]) -> Any:
    return variable.get()


def fileno(sock: socket) -> int:
    """For what is known to be a socket."""
    return socket.fileno(sock)


def inode_of(fd: int) -> tuple[int, int, int] | None:
    """The device, number and type of a descriptor's file. None if it is closed."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino, stat.S_IFMT(status.st_mode)


def getenv(name: bytes) -> str:
    """Empty if it is not set. `os.environ` finds that by raising, which costs a tenth of a small `Exec`."""
    return os.environ.get(name.decode(), "")


def compiled() -> bool:
    """Whether objects start with every field None or zero, as an extension type's do."""
    return False


def unshared(target: object) -> bool:
    """Whether the caller's is the only reference, so that nobody could tell `target` from a new one."""
    return False


def put(items: list[Any], index: int, item: object) -> None:
    """For an index that is known to be in range."""
    items[index] = item
