"""Bytes that were read for a program which was cancelled before it got them.

They wait here for the next read of that socket or pipe, on whichever loop or thread. An entry
records which file the descriptor named, because its number may be closed and used again.
"""

import os
import select
import stat
import sys
from collections import deque
from typing import Any

from taktio.core.inline import inode_of

Identity = tuple[int, ...]

# A listener's entry holds connections, which a thread accepted after their `Accept` was cancelled.
by_descriptor: dict[int, tuple[Identity, deque[Any]]] = {}
put_backs = [object()]  # Replaced each time, so that a backend can see that there is news.

_SHARED_INODES = (0, stat.S_IFCHR) if sys.platform == "linux" else ()  # eventfds and the like; terminals


class _Generations:
    """Tells apart open files with one inode, without holding them open.

    epoll knows a descriptor by its number and its open file, and forgets it when that file closes.
    """

    def __init__(self) -> None:
        self._epoll: Any = None
        self._counts: dict[int, int] = {}

    def of(self, fd: int) -> int:
        try:
            self._epoll = self._epoll or select.epoll()
            self._epoll.register(fd, 0)
        except OSError:  # It is there already, or is a device such as /dev/null, whose opens are all alike.
            return self._counts.get(fd, 0)
        count = self._counts[fd] = self._counts.get(fd, 0) + 1
        return count


_generations = _Generations()


def identify(fd: int) -> Identity | None:
    """Which open file a descriptor names: its device, inode and type, and more if need be. None if closed."""
    inode = inode_of(fd)
    return (*inode, _generations.of(fd)) if inode is not None and inode[2] in _SHARED_INODES else inode


def put_back(fd: int, data: Any) -> None:
    identity = identify(fd)
    if not data or identity is None:
        return
    if identity[2] == stat.S_IFREG:
        os.lseek(fd, -len(data), os.SEEK_CUR)
        return
    if waiting(fd):
        by_descriptor[fd][1].appendleft(data)
    else:
        by_descriptor[fd] = identity, deque([data])
    put_backs[0] = object()


def oldest(fd: int, size: int, fresh: bytes) -> Any:
    """What a read that got `fresh` should give, if bytes were put back while it was under way."""
    if not waiting(fd):
        return fresh
    if fresh:
        by_descriptor[fd][1].append(fresh)
    return take(fd, size)


def waiting(fd: int) -> bool:
    entry = by_descriptor.get(fd)
    if entry is not None and entry[0] != identify(fd):
        del by_descriptor[fd]
        return False
    return entry is not None


def take(fd: int, size: int) -> Any:
    """Up to `size` of the bytes that `waiting` has just found. Datagrams are not joined."""
    chunks = by_descriptor[fd][1]
    chunk = chunks.popleft()
    if type(chunk) is bytes and len(chunk) > size:
        chunks.appendleft(chunk[size:])
        return chunk[:size]
    if not chunks:
        del by_descriptor[fd]
    return chunk


os.register_at_fork(after_in_child=by_descriptor.clear)  # They are the parent's to read.
os.register_at_fork(after_in_child=_generations.__init__)  # type: ignore[misc]
