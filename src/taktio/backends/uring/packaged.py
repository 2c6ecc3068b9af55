"""A ring on the `liburing` package, for installs that compiled nothing. `ring.py` documents the methods.

The package holds the GIL while it waits, so this waits on the ring's descriptor instead. It cannot
provide buffers.
"""

from __future__ import annotations

import errno
import math
import os
import select
import socket
from collections import deque
from typing import Any

import liburing

from taktio.backends.uring.ring import Ring
from taktio.core.backend import BackendError

_SUBMISSIONS = 2048  # The completion queue is twice that.
_AT_POSITION = 2**64 - 1
_RESEND_BYTES = 1 << 20  # It takes only whole bytes objects, so the rest of a short write is a copy.
_NATIVE_WORKERS = 1 << 9
_CQE_MORE = 1 << 1


class LiburingRing(Ring):
    def __init__(self) -> None:
        super().__init__("liburing")
        self._ring: Any = liburing.Ring()
        liburing.io_uring_queue_init(_SUBMISSIONS, self._ring)
        self._cqe = liburing.Cqe()
        self._reaped: deque[tuple[int, int, bool]] = deque()
        self._readable = select.poll()
        self._readable.register(self._ring.ring_fd, select.POLLIN)
        try:
            if not self._ring.features & _NATIVE_WORKERS:
                raise OSError("it needs Linux 5.12 or later")
            liburing.io_uring_get_events(self._ring)  # A seccomp filter may allow the set-up and refuse this.
        except OSError:
            self.close()
            raise

    def nop(self, tag: int) -> None:
        self._queue(tag, liburing.io_uring_prep_nop)

    def read(self, tag: int, fd: int, size: int, offset: int) -> Any:
        buffer = bytearray(size)
        self._queue(tag, liburing.io_uring_prep_read, fd, buffer, _AT_POSITION if offset < 0 else offset)
        return buffer

    def write(self, tag: int, fd: int, data: bytes, start: int, offset: int) -> Any:
        part = data[start : start + _RESEND_BYTES]
        self._queue(tag, liburing.io_uring_prep_write, fd, part, _AT_POSITION if offset < 0 else offset)
        return part

    def recv(self, tag: int, fd: int, size: int) -> Any:
        buffer = bytearray(size)
        self._queue(tag, liburing.io_uring_prep_recv, fd, buffer)
        return buffer

    def received(self, buffer: Any, count: int) -> bytes:
        return bytes(memoryview(buffer)[:count])

    def send(self, tag: int, fd: int, data: bytes, start: int) -> Any:
        part = data[start : start + _RESEND_BYTES]
        self._queue(tag, liburing.io_uring_prep_send, fd, part, int(socket.MSG_NOSIGNAL))
        return part

    def accept(self, tag: int, fd: int, many: bool) -> None:
        self._queue(tag, liburing.io_uring_prep_accept, fd, None, int(socket.SOCK_CLOEXEC))

    def poll(self, tag: int, fd: int, writable: bool) -> None:
        self._queue(tag, liburing.io_uring_prep_poll_add, fd, select.POLLOUT if writable else select.POLLIN)

    def open(self, tag: int, path: str, flags: int, mode: int) -> Any:
        if not path.isascii():  # It encodes as UTF-8, whatever the file system's encoding is.
            return None
        self._queue(tag, liburing.io_uring_prep_open, path, flags | os.O_CLOEXEC, mode)
        return [path]

    def fsync(self, tag: int, fd: int) -> None:
        self._queue(tag, liburing.io_uring_prep_fsync, fd)

    def cancel(self, tag: int, target: int) -> None:
        self._queue(tag, liburing.io_uring_prep_cancel64, target)

    def enter(self, timeout: float | None) -> None:
        if self._unsubmitted():
            self._submit()
        if timeout != 0 and not self.backlog():
            self.entries += 1
            self._readable.poll(None if timeout is None else math.ceil(timeout * 1000))
        self._reap()

    def advance(self) -> bool:
        if not self._reaped:
            return False
        self.tag, self.result, self.more = self._reaped.popleft()
        return True

    def backlog(self) -> bool:
        return bool(self._reaped or self._unsubmitted() or liburing.io_uring_cq_ready(self._ring))

    def fileno(self) -> int:
        return int(self._ring.ring_fd)

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            liburing.io_uring_queue_exit(ring)

    def _unsubmitted(self) -> bool:
        return bool(liburing.io_uring_sq_ready(self._ring) or liburing.io_uring_cq_has_overflow(self._ring))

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
