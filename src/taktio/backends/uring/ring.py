"""The thin interface that the io_uring backend needs from a ring.

Each request method queues one entry under `tag`. It returns whatever the kernel will read or
write, which the caller must keep alive until that tag's last completion.
"""

from __future__ import annotations

from typing import Any


class Ring:
    def __init__(self, name: str) -> None:
        self.name = name
        self.entries = 0  # Into the kernel.
        self.multishot_accept = False
        self.multishot_recv_bytes = 0  # The size of a provided buffer; 0 where there are none.
        # The completion that `advance` last stopped at:
        self.tag = 0
        self.result = 0
        self.more = False

    def nop(self, tag: int) -> None:
        raise NotImplementedError

    def read(self, tag: int, fd: int, size: int, offset: int) -> Any:
        """An `offset` of -1 is the descriptor's own position."""
        raise NotImplementedError

    def write(self, tag: int, fd: int, data: bytes, start: int, offset: int) -> Any:
        raise NotImplementedError

    def recv(self, tag: int, fd: int, size: int) -> Any:
        raise NotImplementedError

    def received(self, buffer: Any, count: int) -> bytes:
        """What the present completion put into the `buffer` that `read` or `recv` gave, which is spent."""
        raise NotImplementedError

    def recv_many(self, tag: int, fd: int) -> bool:
        """Lends no buffer. False if the kernel turns out not to provide any, and nothing was queued."""
        raise NotImplementedError

    def send(self, tag: int, fd: int, data: bytes, start: int) -> Any:
        raise NotImplementedError

    def send_now(self, tag: int, fd: int, address: int, size: int) -> None:
        """Sends what fits, or gives EAGAIN, as it is submitted. Only the native ring has it."""
        raise NotImplementedError

    def accept(self, tag: int, fd: int, many: bool) -> None:
        raise NotImplementedError

    def poll(self, tag: int, fd: int, writable: bool) -> None:
        raise NotImplementedError

    def open(self, tag: int, path: str, flags: int, mode: int) -> Any:
        """None if this ring cannot express the path, and nothing was queued."""
        raise NotImplementedError

    def fsync(self, tag: int, fd: int) -> None:
        raise NotImplementedError

    def cancel(self, tag: int, target: int) -> None:
        raise NotImplementedError

    def enter(self, timeout: float | None) -> None:
        """Submit what is queued, and wait for a completion with the GIL released."""
        raise NotImplementedError

    def advance(self) -> bool:
        """Move to the next completion. False when there are no more for this tick."""
        raise NotImplementedError

    def backlog(self) -> bool:
        """Whether there is anything to submit or to reap."""
        raise NotImplementedError

    def fileno(self) -> int:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Requester:
    """Queues its own entries, under tags from `UringBackend.enlist`, and has no token or job."""

    def completed(self, ring: Ring) -> None:
        """Note the ring's present completion. It runs inside the backend's wait, so calls no user's code."""
        raise NotImplementedError

    def withdraw(self, ring: Ring) -> None:
        """Cancel every entry that is in flight."""
        raise NotImplementedError
