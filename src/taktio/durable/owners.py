"""A store's locks, by number."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from hashlib import blake2b

from taktio.durable.sqlite.locks import FileLock


def place_of(run_id: str) -> int:
    return int.from_bytes(blake2b(run_id.encode(), digest_size=8).digest()) >> 2


class Owners:
    def __init__(self, store: str) -> None:
        self._folder = f"{store}-owners"

    def _lock(self, place: int) -> FileLock:
        lock = FileLock(f"{self._folder}/locks")
        lock.byte = place
        return lock

    def claim(self, place: int) -> bool:
        return self._lock(place).acquire()

    def release(self, place: int) -> None:
        self._lock(place).release()

    def is_owned(self, place: int) -> bool:
        return self._lock(place).locked()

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
