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
from weakref import ref

from taktio.core.inline import inode_of

Identity = tuple[int, ...]

# A listener's entry holds connections, which a thread accepted after their `Accept` was cancelled.
by_descriptor: dict[int, tuple[Identity, deque[Any]]] = {}
put_backs = [object()]  # Replaced each time, so that a backend can see that there is news.

# eventfds and the like; terminals; and named pipes, since a file system gives out a freed inode again.
_SHARED_INODES = (0, stat.S_IFCHR, stat.S_IFIFO) if sys.platform == "linux" else ()
_sockets: list[Any] = []  # By number: the socket object that was last seen with it, and what it named then.


def _device_of_pipes() -> int:
    reader, writer = os.pipe()
    os.close(writer)
    with open(reader, "rb", buffering=0):
        return os.fstat(reader).st_dev


_PIPES = _device_of_pipes()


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
    if inode is None or inode[0] == _PIPES or inode[2] not in _SHARED_INODES:
        return inode
    return (*inode, _generations.of(fd))


def identify_socket(sock: Any, fd: int) -> Any:
    """What `fd` named when `sock` was first seen with it. That takes no system call after the first."""
    if fd >= len(_sockets):
        _sockets.extend([None] * (fd + 1))
    known = _sockets[fd]
    if known is None or known[0]() is not sock:
        known = _sockets[fd] = ref(sock), identify(fd)
    return known[1]


def put_back(fd: int, data: Any, source: object = None) -> None:
    """`source` is the file that gave `data`. The number may have been closed since, and be another's."""
    identity = identify(fd)
    if not data or identity is None or (source is not None and source != identity):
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
