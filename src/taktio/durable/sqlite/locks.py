"""Locks between processes, which the kernel frees the moment their holder dies, and news for holders.

They belong to an open file description. A POSIX lock belongs to the process, which loses it when any
descriptor of the file is closed: by a backup, or by an agent that reads the project's files.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import blake2b

from taktio import ops

SHARED, EXCLUSIVE, FREE = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
_LINUX = sys.platform == "linux"
_SET, _GET = (37, 36) if _LINUX else (90, 92)  # F_OFD_SETLK and F_OFD_GETLK, which Python may not name.
_FLOCK = struct.Struct("hhqqi8x" if _LINUX else "qqihh8x")
_POLL_SECONDS = 0.02

# One descriptor for each file, however many of its locks are held, and the bytes that it holds.
_files: dict[str, tuple[int, set[int]]] = {}
_guard = threading.RLock()
_handshake: list[int] = []  # A pipe, during a fork.


def lock_bytes(fd: int, kind: int, start: int, length: int = 1) -> bool:
    """Lock or free a range without waiting. False if another open file description is in the way."""
    try:
        fcntl.fcntl(fd, _SET, _request(kind, start, length))
    except (BlockingIOError, PermissionError):
        return False
    return True


@lru_cache(maxsize=64)
def _request(kind: int, start: int, length: int) -> bytes:
    if _LINUX:
        return _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return _FLOCK.pack(start, length, 0, kind, os.SEEK_SET)


class FileLock:
    """A lock that one task, thread or process holds at a time. A forked child does not inherit it.

    `async with lock` waits for it.

    Args:
        path: A file, which is made if it is missing, with its folder.
        name: Which of that file's locks this is.
    """

    def __init__(self, path: str | os.PathLike[str], name: str = "") -> None:
        self.path = os.path.abspath(path)
        self.byte = int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) >> 2

    def acquire(self) -> bool:
        """Take the lock if it is free, and say whether it was."""
        with self._file() as (fd, held):
            if self.byte in held or not lock_bytes(fd, EXCLUSIVE, self.byte):
                return False
            held.add(self.byte)
            return True

    def release(self) -> None:
        """Free the lock."""
        with self._file() as (fd, held):
            held.discard(self.byte)
            lock_bytes(fd, FREE, self.byte)

    def locked(self) -> bool:
        """Whether anyone holds it. This does not take the lock, which would turn a real holder away."""
        with self._file() as (fd, held):
            answer = _FLOCK.unpack(fcntl.fcntl(fd, _GET, _request(EXCLUSIVE, self.byte, 1)))
            return self.byte in held or answer[0 if _LINUX else 3] != FREE

    async def __aenter__(self) -> None:
        while not self.acquire():
            await ops.Sleep(_POLL_SECONDS)

    async def __aexit__(self, *_: object) -> None:
        self.release()

    @contextmanager
    def _file(self) -> Iterator[tuple[int, set[int]]]:
        with _guard:
            if self.path not in _files:
                if not os.path.isdir(folder := os.path.dirname(self.path)):
                    os.makedirs(folder, 0o700, exist_ok=True)
                _files[self.path] = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), set()
            fd, held = _files[self.path]
            try:
                yield fd, held
            finally:
                if not held:
                    del _files[self.path]
                    os.close(fd)


def store_lock(store: str, name: str) -> FileLock:
    """The lock called `name` beside the store at the path `store`. A run's owner holds that of its id."""
    return FileLock(f"{store}-owners/locks", name)


class Listener:
    """A FIFO beside a lock's file. Its `fd` is readable once `notify` is called for any lock of that file."""

    def __init__(self, lock: FileLock) -> None:
        path = os.path.join(os.path.dirname(lock.path), f"{os.getpid()}-{os.urandom(4).hex()}")
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.mkfifo(path, 0o600)
        try:
            self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            os.unlink(path)
            raise
        self._path = f"{path}.bell"
        os.rename(path, self._path)  # Only now: `notify` deletes one that nobody reads.

    def read(self) -> list[int]:
        """The `byte` of each lock whose holder has news."""
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return []
        return [int.from_bytes(data[start : start + 8]) for start in range(0, len(data), 8)]

    def close(self) -> None:
        """Stop listening."""
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        os.close(self.fd)


def notify(lock: FileLock) -> None:
    """Tell every living `Listener` that the holder of `lock` has news, and delete those of the dead."""
    with suppress(FileNotFoundError):
        for entry in list(os.scandir(os.path.dirname(lock.path))):
            if entry.name.endswith(".bell"):
                _write(entry.path, lock.byte.to_bytes(8))


def _write(path: str, data: bytes) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as fifo:
            fifo.write(data)
    except OSError as error:
        if error.errno == errno.ENXIO:
            with suppress(FileNotFoundError):
                os.unlink(path)


def _before_fork() -> None:
    _guard.acquire()
    if _files:
        _handshake.extend(os.pipe())


def _after_fork(*, in_child: bool) -> None:
    """The parent waits until the child has closed the files: were it to die first, its locks would stay."""
    try:
        while in_child and _files:
            os.close(_files.popitem()[1][0])
        if _handshake:
            os.close(_handshake.pop())
            with open(_handshake.pop(), "rb", buffering=0) as pipe:
                if not in_child:
                    pipe.read(1)
    finally:
        _guard.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
