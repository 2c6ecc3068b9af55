"""Bytes that were read for a program which was cancelled before it got them.

They wait here for the next read of that socket or pipe, on whichever loop or thread. An entry
records which file the descriptor named, because its number may be closed and used again.
"""

import os
import stat
from collections import deque

Identity = tuple[int, int]

by_descriptor: dict[int, tuple[Identity, deque[bytes]]] = {}
put_backs = [object()]  # Replaced each time, so that a backend can see that there is news.


def identify(fd: int) -> Identity | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def put_back(fd: int, data: bytes) -> None:
    identity = identify(fd)
    if not data or identity is None:
        return
    if stat.S_ISREG(os.fstat(fd).st_mode):
        os.lseek(fd, -len(data), os.SEEK_CUR)
        return
    if waiting(fd):
        by_descriptor[fd][1].appendleft(data)
    else:
        by_descriptor[fd] = identity, deque([data])
    put_backs[0] = object()


def oldest(fd: int, size: int, fresh: bytes) -> bytes:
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


def take(fd: int, size: int) -> bytes:
    """Up to `size` of the bytes that `waiting` has just found. Datagrams are not joined."""
    chunks = by_descriptor[fd][1]
    chunk = chunks.popleft()
    if len(chunk) > size:
        chunks.appendleft(chunk[size:])
    elif not chunks:
        del by_descriptor[fd]
    return chunk[:size]


os.register_at_fork(after_in_child=by_descriptor.clear)  # They are the parent's to read.
