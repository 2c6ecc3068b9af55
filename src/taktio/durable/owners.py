"""Who is driving which run, and how to get their attention. It all lives in a folder beside the store.

A run's owner holds a POSIX lock on one byte of `locks`. The kernel frees it the moment the process
dies, and a forked child does not inherit it. But such a lock belongs to the whole process, and goes
when any descriptor of the file is closed: hence one descriptor, and a set of our own, for each process.

Each loop that owns runs listens on a FIFO, its bell, so that nothing has to poll for a stop or an answer.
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
from hashlib import blake2b

_guard = threading.RLock()
_files: dict[str, tuple[int, set[int]]] = {}


def place_of(run_id: str) -> int:
    return int.from_bytes(blake2b(run_id.encode(), digest_size=8).digest()) >> 2


class Owners:
    def __init__(self, store: str) -> None:
        self._folder = f"{store}-owners"

    def claim(self, place: int) -> bool:
        with self._locks() as (fd, held):
            if place in held:
                return False
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            except (BlockingIOError, PermissionError):
                return False
            held.add(place)
            return True

    def release(self, place: int) -> None:
        with self._locks() as (fd, held):
            held.discard(place)
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, place)

    def is_owned(self, place: int) -> bool:
        """Asks without taking the lock, which would turn a real owner away."""
        with self._locks() as (fd, held):
            return place in held or _is_locked(fd, place)

    def hang_bell(self) -> tuple[str, int]:
        path = os.path.join(self._folder, f"{os.getpid()}-{os.urandom(4).hex()}")
        os.mkfifo(path, 0o600)
        try:
            fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            os.unlink(path)
            raise
        os.rename(path, f"{path}.bell")  # Only now: a bell that nobody reads is taken down.
        return f"{path}.bell", fd

    def ring(self, place: int) -> None:
        """Tell every living owner that a run has news, and take down the bells of the dead."""
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                if name.endswith(".bell"):
                    _ring(os.path.join(self._folder, name), place)

    @contextmanager
    def _locks(self) -> Iterator[tuple[int, set[int]]]:
        with _guard:
            if self._folder not in _files:
                with suppress(FileExistsError):
                    os.mkdir(self._folder, 0o700)
                _files[self._folder] = os.open(f"{self._folder}/locks", os.O_RDWR | os.O_CREAT, 0o600), set()
            fd, held = _files[self._folder]
            try:
                yield fd, held
            finally:
                if not held:
                    del _files[self._folder]
                    os.close(fd)


def _is_locked(fd: int, place: int) -> bool:
    # `os.lockf` would test at the file's position, and no file system seeks this far.
    if sys.platform == "linux":
        layout, fields, kind = "hhqqi", (fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0), 0
    else:
        layout, fields, kind = "qqihh", (place, 1, 0, fcntl.F_WRLCK, os.SEEK_SET), 3
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(f"{layout}8x", *fields))
    return bool(struct.unpack(f"{layout}8x", answer)[kind] != fcntl.F_UNLCK)


def _ring(path: str, place: int) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            with suppress(FileNotFoundError):
                os.unlink(path)
        return
    try:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(fd, place.to_bytes(8))
    finally:
        os.close(fd)


def _forget() -> None:
    global _guard
    _guard = threading.RLock()
    while _files:
        os.close(_files.popitem()[1][0])


os.register_at_fork(after_in_child=_forget)
