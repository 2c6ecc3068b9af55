"""How other threads, and signals, reach a backend that is waiting in the kernel."""

import os
from collections import deque
from contextlib import suppress
from typing import Any


class Mailbox:
    """A queue with a descriptor. It closes when nobody holds it, so a late sender finds it open."""

    def __init__(self) -> None:
        self.read_fd = self.write_fd = -1
        self.read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.read_fd, False)
        os.set_blocking(self.write_fd, False)
        self._letters: deque[tuple[Any, ...]] = deque()
        self._rung = False

    def post(self, *letter: Any) -> None:
        self._letters.append(letter)
        self.wake()

    def wake(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(BlockingIOError):  # A full pipe is readable already.
                os.write(self.write_fd, b"\0")

    def collect(self) -> list[tuple[Any, ...]]:
        with suppress(BlockingIOError):
            os.read(self.read_fd, 65536)
        self._rung = False  # Before taking the letters, so that none is posted unseen and unrung.
        return [self._letters.popleft() for _ in range(len(self._letters))]

    def __del__(self, close: Any = os.close) -> None:
        if self.read_fd >= 0:
            close(self.read_fd)
            close(self.write_fd)
