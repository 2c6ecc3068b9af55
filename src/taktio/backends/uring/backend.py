"""Jobs as ring entries.

A job's tag is its slot in a table, with a serial number above it. A cancel names the whole tag, so
one that arrives after the slot was recycled finds nothing. The slot holds the job, and the job its
buffer, until the kernel's last word on it.
"""

from __future__ import annotations

import errno
import os
import socket
from asyncio import CancelledError
from time import monotonic
from typing import Any

from taktio.backends.job import Job
from taktio.backends.system import SystemBackend
from taktio.backends.uring.ring import Ring
from taktio.core.backend import BackendError
from taktio.ops.primitives import Accept, Fsync, Nop, Open, Read, Ready, Recv, Send, Write
from taktio.ops.threads import InThread

_IGNORED, _MAIL = 0, 1  # Tags that belong to no job.
_SLOT_BITS = 24
_SLOT_MASK = (1 << 24) - 1
_SERIAL_MASK = (1 << 39) - 1
_CLOSING_SECONDS = 2.0

_abandoned: list[Any] = []  # Memory that the kernel may still write to.


class UringBackend(SystemBackend):
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._slots: list[Job | None] = []
        self._free: list[int] = []
        self._serial = 0
        SystemBackend.__init__(self)
        self._expecting_mail = False

    def fileno(self) -> int | None:
        return self.ring.fileno()

    def backlog(self) -> bool:
        return self.ring.backlog()

    def start(self, job: Job) -> None:
        tag = self._occupy(job)
        try:
            self._queue(job, tag)
        except BaseException:
            self._vacate(tag)
            raise

    def abort(self, job: Job) -> None:
        self.ring.cancel(_IGNORED, job.tag)

    def wait(self, timeout: float | None) -> None:
        ring = self.ring
        if not self._expecting_mail:
            self._expecting_mail = True
            ring.poll(_MAIL, self.mailbox.read_fd, False)
        ring.enter(timeout)
        while ring.advance():
            if ring.tag > _MAIL:
                self._complete(self._slots[ring.tag & _SLOT_MASK], ring.result)  # type: ignore[arg-type]
            elif ring.tag == _MAIL:
                self.read_mail()
                ring.poll(_MAIL, self.mailbox.read_fd, False)

    def release(self, inherited: bool) -> None:
        if not inherited and len(self._free) < len(self._slots) and not self._empty_the_ring():
            _abandoned.append((self.ring, self._slots))
        else:
            self.ring.close()

    def _empty_the_ring(self) -> bool:
        deadline = monotonic() + _CLOSING_SECONDS
        try:
            for job in self._slots:
                if job is not None:
                    self._stop(job, CancelledError())
            while len(self._free) < len(self._slots) and monotonic() < deadline:
                self.wait(0.05)
        except BackendError:  # Only the thread that made the ring may enter it.
            return False
        return len(self._free) == len(self._slots)

    def _occupy(self, job: Job) -> int:
        if self._free:
            slot = self._free.pop()
            self._slots[slot] = job
        else:
            slot = len(self._slots)
            self._slots.append(job)
        self._serial = (self._serial & _SERIAL_MASK) + 1
        job.tag = self._serial << _SLOT_BITS | slot
        return job.tag

    def _vacate(self, tag: int) -> None:
        slot = tag & _SLOT_MASK
        self._slots[slot] = None
        self._free.append(slot)

    def _queue(self, job: Job, tag: int) -> None:
        ring, op = self.ring, job.op
        if isinstance(op, Nop):
            ring.nop(tag)
        elif job.polling or isinstance(op, Ready):
            ring.poll(tag, job.fd, job.writes)
        elif isinstance(op, Recv):
            many = job.token.repeats and 0 < ring.multishot_recv_bytes <= job.size and _is_stream(job)
            job.lent = None if many and ring.recv_many(tag, job.fd) else ring.recv(tag, job.fd, job.size)
        elif isinstance(op, Send):
            job.lent = ring.send(tag, job.fd, job.data, job.moved)
        elif isinstance(op, Read):
            job.lent = ring.read(tag, job.fd, job.size, job.offset)
        elif isinstance(op, Write):
            offset = -1 if job.offset < 0 else job.offset + job.moved
            job.lent = ring.write(tag, job.fd, job.data, job.moved, offset)
        elif isinstance(op, Accept):
            ring.accept(tag, job.fd, job.token.repeats and ring.multishot_accept)
        elif isinstance(op, Fsync):
            ring.fsync(tag, job.fd)
        else:
            job.lent = ring.open(tag, op.path, op.flags, op.mode)
            if job.lent is None:
                self.offload(job, InThread(os.open, op.path, op.flags, op.mode, abandon=os.close))
                self._vacate(tag)

    def _complete(self, job: Job, result: int) -> None:
        op, more = job.op, self.ring.more
        if not more:
            self._vacate(job.tag)
        if result < 0:
            self._fail(job, -result)
        elif isinstance(op, Nop):
            self.finish(job, None, None)
        elif job.polling:
            job.polling = False
            self.again(job)
        elif isinstance(op, (Recv, Read)):
            self._deliver(job, self._received(job, result), more)
        elif isinstance(op, (Send, Write)):
            self.wrote(job, result)
        elif isinstance(op, Accept):
            accepted = _adopt(job.sock, result)
            if accepted is not None:
                self._deliver(job, accepted, more)
            elif not more:
                self.again(job)
        else:
            self.finish(job, result if isinstance(op, Open) else None, None)

    def _received(self, job: Job, count: int) -> bytes:
        buffer = job.lent
        if buffer is None:
            return self.ring.chunk or b""
        if type(buffer) is bytes:
            return buffer if count == job.size else buffer[:count]
        return bytes(memoryview(buffer)[:count])

    def _deliver(self, job: Job, value: Any, more: bool) -> None:
        if more:
            self.progress(job, value)
        else:
            self.finish(job, value, None)

    def _fail(self, job: Job, code: int) -> None:
        if code == errno.EAGAIN and job.lane is not None:  # Older kernels honour O_NONBLOCK.
            job.polling = True
            self.again(job)
        elif code == errno.ENOBUFS and isinstance(job.op, Recv) and job.lent is None:
            job.size = self.ring.multishot_recv_bytes - 1  # The pool is empty: bring a buffer this time.
            self.again(job)
        elif code in (errno.ECANCELED, errno.EINTR) or (
            code == errno.ECONNABORTED and isinstance(job.op, Accept)
        ):
            self.again(job)  # Which finishes it, if it was told to stop.
        elif isinstance(job.op, Open):
            self.finish(job, None, OSError(code, os.strerror(code), job.op.path))
        else:
            self.finish(job, None, OSError(code, os.strerror(code)))


def _is_stream(job: Job) -> bool:
    """A provided buffer would cut a long datagram short."""
    return job.sock.type == socket.SOCK_STREAM  # type: ignore[no-any-return]


def _adopt(listener: socket.socket, fd: int) -> tuple[socket.socket, Any] | None:
    connection = socket.socket(listener.family, listener.type, listener.proto, fd)
    try:
        return connection, connection.getpeername()
    except OSError:  # The peer has reset it already.
        connection.close()
        return None
