"""The thin interface that the io_uring backend needs from a ring.

Each request method queues one entry under `tag`. It returns whatever the kernel will read or
write, which the caller must keep alive until that tag's last completion.

The kernel tells a thread of a ring's affairs as it would of a signal, which cuts short a write that
the thread is blocked in. It has three occasions to, and a ring gives it none:

- A completion. Every ring has DEFER_TASKRUN (Linux 6.1), so finished I/O waits until we enter.
- Starting a kernel worker. A ring has no request that can need one: no open, file write or fsync.
- Closing the ring. Rings stay in their thread's `RingPool` until that thread exits.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

TOO_OLD = "it needs Linux 6.1 or later, without which completions interrupt the program's own system calls"


class Ring:
    def __init__(self, name: str) -> None:
        self.name = name
        self.entries = 0  # Into the kernel.
        self.can_wait = True  # If not, `enter` only ever gets a timeout of 0.
        self.multishot_accept = False
        self.multishot_recv_bytes = 0  # The size of a provided buffer; 0 where there are none.
        # The completion that `advance` last stopped at:
        self.tag = 0
        self.result = 0
        self.more = False

    def check(self) -> None:
        """Raise `OSError` unless it can be entered. A seccomp filter may allow only the set-up."""
        raise NotImplementedError

    def nop(self, tag: int) -> None:
        raise NotImplementedError

    def read(self, tag: int, fd: int, size: int, offset: int) -> Any:
        """Reads what is cached, and may stop there. Gives EAGAIN if nothing is."""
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


class RingPool:
    """One thread's idle rings. It lasts until the thread has exited and its backends have closed."""

    def __init__(self) -> None:
        self._idle: dict[Callable[[], Ring], list[Ring]] = {}

    def take(self, kind: Callable[[], Ring]) -> Ring:
        idle = self._idle.setdefault(kind, [])
        if not idle:
            idle.append(kind())
        idle[0].check()  # If it fails, it stays open all the same.
        ring = idle.pop(0)
        ring.entries = 0
        return ring

    def give_back(self, kind: Callable[[], Ring], ring: Ring) -> None:
        self._idle[kind].append(ring)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # The main thread may have more to print.
            for rings in self._idle.values():
                for ring in rings:
                    ring.close()


class _ThreadRings(threading.local):
    def __init__(self) -> None:
        self.pool = RingPool()


this_thread = _ThreadRings()
os.register_at_fork(after_in_child=this_thread.__init__)  # type: ignore[misc]
