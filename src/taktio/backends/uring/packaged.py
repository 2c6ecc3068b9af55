"""A ring on the `liburing` package, for installs that compiled nothing. `ring.py` documents the methods.

The package holds the GIL while it waits, so the backend waits in epoll instead. It cannot provide buffers.
"""

from __future__ import annotations

import errno
import os
import select
import socket
from collections import deque
from typing import Any

import liburing

from taktio.backends.uring.ring import TOO_OLD, Ring
from taktio.core.backend import BackendError

_SUBMISSIONS = 2048  # The completion queue is twice that.
_RESEND_BYTES = 1 << 20  # It takes only whole bytes objects, so the rest of a short write is a copy.
_SETUP_FLAGS = 1 << 7 | 1 << 12 | 1 << 13  # SUBMIT_ALL, SINGLE_ISSUER and DEFER_TASKRUN
_MOST_REENTRIES = 64  # Bounds a tick.
_CQE_MORE = 1 << 1


class LiburingRing(Ring):
    def __init__(self) -> None:
        super().__init__("liburing")
        self._ring: Any = liburing.Ring()
        try:
            liburing.io_uring_queue_init(_SUBMISSIONS, self._ring, _SETUP_FLAGS)
        except OSError as error:
            raise (OSError(errno.EINVAL, TOO_OLD) if error.errno == errno.EINVAL else error) from None
        self.can_wait = False
        self._cqe = liburing.Cqe()
        self._reaped: deque[tuple[int, int, bool]] = deque()
        self._readable = select.poll()
        self._readable.register(self._ring.ring_fd, select.POLLIN)

    def check(self) -> None:
        liburing.io_uring_get_events(self._ring)

    def nop(self, tag: int) -> None:
        self._queue(tag, liburing.io_uring_prep_nop)

    def read(self, tag: int, fd: int, size: int, offset: int) -> Any:
        buffer = bytearray(size)
        vector = liburing.Iovec([buffer])  # Only the vectored read takes flags.
        self._queue(tag, liburing.io_uring_prep_readv, fd, vector, offset, os.RWF_NOWAIT)
        return buffer, vector

    def recv(self, tag: int, fd: int, size: int) -> Any:
        buffer = bytearray(size)
        self._queue(tag, liburing.io_uring_prep_recv, fd, buffer)
        return (buffer,)

    def received(self, buffer: Any, count: int) -> bytes:
        return bytes(memoryview(buffer[0])[:count])

    def send(self, tag: int, fd: int, data: bytes, start: int) -> Any:
        part = data[start : start + _RESEND_BYTES]
        self._queue(tag, liburing.io_uring_prep_send, fd, part, int(socket.MSG_NOSIGNAL))
        return part

    def accept(self, tag: int, fd: int, many: bool) -> None:
        self._queue(tag, liburing.io_uring_prep_accept, fd, None, int(socket.SOCK_CLOEXEC))

    def poll(self, tag: int, fd: int, writable: bool) -> None:
        self._queue(tag, liburing.io_uring_prep_poll_add, fd, select.POLLOUT if writable else select.POLLIN)

    def cancel(self, tag: int, target: int) -> None:
        self._queue(tag, liburing.io_uring_prep_cancel64, target)

    def enter(self, timeout: float | None) -> None:
        for _ in range(_MOST_REENTRIES):
            if not (liburing.io_uring_sq_ready(self._ring) or self._withheld()):
                break
            self._submit()
            self._reap()

    def advance(self) -> bool:
        if not self._reaped:
            return False
        self.tag, self.result, self.more = self._reaped.popleft()
        return True

    def backlog(self) -> bool:
        return bool(self._reaped or liburing.io_uring_sq_ready(self._ring) or self._withheld())

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            liburing.io_uring_queue_exit(ring)

    def _withheld(self) -> bool:
        """The package hides the flag for deferred completions, but the descriptor reports them when asked."""
        return bool(self._readable.poll(0))

    def _queue(self, tag: int, prepare: Any, *arguments: Any) -> None:
        while not liburing.io_uring_sq_space_left(self._ring):
            self._submit()
            self._reap()
        sqe = liburing.io_uring_get_sqe(self._ring)
        try:
            prepare(sqe, *arguments)
        except Exception:  # The entry cannot be given back, and still holds an old request.
            liburing.io_uring_prep_nop(sqe)
            sqe.user_data = 0
            raise
        sqe.user_data = tag

    def _submit(self) -> None:
        self.entries += 1
        try:
            liburing.io_uring_submit_and_get_events(self._ring)
        except OSError as error:
            if error.errno not in (errno.EINTR, errno.EBUSY, errno.EAGAIN):
                raise BackendError(f"io_uring_enter failed: {error}") from error

    def _reap(self) -> None:
        ring, holder = self._ring, self._cqe
        for _ in range(liburing.io_uring_cq_ready(ring)):
            liburing.io_uring_peek_cqe(ring, holder)
            cqe = holder[0]
            try:
                result = cqe.res
            except OSError as error:  # Its way of giving a negative result.
                result = -(error.errno or errno.EIO)
            self._reaped.append((cqe.user_data, result, bool(cqe.flags & _CQE_MORE)))
            liburing.io_uring_cq_advance(ring, 1)
