"""Jobs as ring entries.

A job's tag is its slot in a table, with a serial number above it. A cancel names the whole tag, so
one that arrives after the slot was recycled finds nothing. The slot holds the job, and the job its
buffer, until the kernel's last word on it.

`Nop` and reads at an offset have no lane and never take two turns, so they skip the job: their
slot holds the token, and `token.job` the buffer.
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
from taktio.backends.uring.ring import Requester, Ring
from taktio.core.backend import BackendError, Completion
from taktio.core.loop import Proactor, Table
from taktio.core.token import Token
from taktio.ops.files import open_call
from taktio.ops.primitives import Accept, Fsync, Nop, Open, Read, Ready, Recv, Send, Write
from taktio.ops.threads import InThread, forget

_IGNORED, _MAIL = 0, 1  # Tags that belong to no job.
_SLOT_BITS = 24
_SLOT_MASK = (1 << 24) - 1
_SERIAL_MASK = (1 << 39) - 1
_SHORTCUT_BYTES = 1 << 20
_CLOSING_SECONDS = 2.0
_STOPPED = (errno.ECANCELED, errno.EINTR)  # The second, for a request that a kernel worker had begun.

_abandoned: list[Any] = []  # Memory that the kernel may still write to.


class UringBackend(SystemBackend):
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._table = Table()
        self._serial = 0
        self._loop: Proactor | None = None  # While it is polling.
        SystemBackend.__init__(self)
        self._expecting_mail = False

    def fileno(self) -> int | None:
        return self.ring.fileno()

    def backlog(self) -> bool:
        return self.ring.backlog()

    def submit(self, token: Token) -> None:
        op = token.op
        if isinstance(op, Nop):
            self.ring.nop(self._occupy(token, token))
            self.operations += 1
            return
        if isinstance(op, Read):
            read = op
            if read.offset is not None and read.size <= _SHORTCUT_BYTES:
                token.job = self.ring.read(self._occupy(token, token), read.fd, read.size, read.offset)
                self.operations += 1
                return
        SystemBackend.submit(self, token)

    def cancel(self, token: Token) -> None:
        if isinstance(token.job, Job):
            SystemBackend.cancel(self, token)
        elif token.job is not None:
            self.ring.cancel(_IGNORED, token.ticket)

    def _poll_for(self, loop: Any, timeout: float | None) -> list[Completion]:
        self._loop = loop
        try:
            return self.poll(timeout)
        finally:
            self._loop = None

    def start(self, job: Job) -> None:
        if job.terminal and isinstance(job.op, Write):  # The ring would block in it, and the loop too.
            self.offload(job, InThread(os.write, job.fd, job.data[job.moved :], abandon=forget))
            return
        tag = self._occupy(job.token, job)
        try:
            self._queue(job, tag)
        except BaseException:
            self._vacate(tag)
            raise

    def abort(self, job: Job) -> None:
        self.ring.cancel(_IGNORED, job.token.ticket)

    def wait(self, timeout: float | None) -> None:
        ring = self.ring
        if not self._expecting_mail:
            self._expecting_mail = True
            ring.poll(_MAIL, self.mailbox.read_fd, False)
        ring.enter(timeout)
        while ring.advance():
            if ring.tag > _MAIL:
                occupant = self._table.slots[ring.tag & _SLOT_MASK]
                if type(occupant) is Job:
                    self._complete(occupant, ring.result)
                elif isinstance(occupant, Requester):
                    requester = occupant
                    if not ring.more:
                        self._vacate(ring.tag)
                    requester.completed(ring)
                else:
                    self._complete_shortcut(occupant, ring.result)
            elif ring.tag == _MAIL:
                self.read_mail()
                ring.poll(_MAIL, self.mailbox.read_fd, False)

    def release(self, inherited: bool) -> None:
        if not inherited and self._table.live and not self._empty_the_ring():
            _abandoned.append((self.ring, self._table))
        else:
            self.ring.close()

    def _empty_the_ring(self) -> bool:
        deadline = monotonic() + _CLOSING_SECONDS
        try:
            for occupant in self._table.items():
                if isinstance(occupant, Requester):
                    occupant.withdraw(self.ring)
                else:
                    self.cancel(occupant.token if isinstance(occupant, Job) else occupant)
            while self._table.live and monotonic() < deadline:
                self.wait(0.05)
        except BackendError:  # Only the thread that made a deferring ring may enter it.
            return False
        return not self._table.live

    def enlist(self, occupant: Job | Token | Requester) -> int:
        """A tag for one entry. Its slot holds `occupant` until that entry's last completion."""
        slot = self._table.add(occupant)
        self._serial = (self._serial & _SERIAL_MASK) + 1
        return self._serial << _SLOT_BITS | slot

    def _occupy(self, token: Token, occupant: Job | Token) -> int:
        token.ticket = self.enlist(occupant)
        return token.ticket

    def _vacate(self, tag: int) -> None:
        self._table.remove(tag & _SLOT_MASK)

    def _queue(self, job: Job, tag: int) -> None:
        ring, op = self.ring, job.op
        if job.polling or isinstance(op, Ready):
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
                self.offload(job, open_call(op))
                self._vacate(tag)

    def _complete(self, job: Job, result: int) -> None:
        op, more = job.op, self.ring.more
        if not more:
            self._vacate(job.token.ticket)
        if result < 0:
            self._fail(job, -result)
        elif job.polling:
            job.polling = False
            self.again(job)
        elif isinstance(op, (Recv, Read)):
            self._deliver(job, self.ring.received(job.lent, result), more)
        elif isinstance(op, (Send, Write)):
            self.wrote(job, result)
        elif isinstance(op, Accept):
            self._deliver(job, _adopt(job.sock, result), more)
        else:
            self.finish(job, result if isinstance(op, Open) else None, None)

    def _complete_shortcut(self, token: Token, result: int) -> None:
        self._vacate(token.ticket)
        buffer, token.job = token.job, None
        if result < 0:
            error = CancelledError() if -result in _STOPPED else OSError(-result, os.strerror(-result))
            self._done.append(Completion(token, error=error))
            return
        value = None if buffer is None else self.ring.received(buffer, result)
        if self._loop is not None and token.owner is self._loop:
            self._loop._succeed(token, value)
        else:
            self._done.append(Completion(token, value))

    def _deliver(self, job: Job, value: Any, more: bool) -> None:
        if more:
            self.progress(job, value)
        else:
            self.finish(job, value, None)

    def _fail(self, job: Job, code: int) -> None:
        if code == errno.EAGAIN and job.streamed:  # Older kernels honour O_NONBLOCK.
            job.polling = True
            self.again(job)
        elif code == errno.ENOBUFS and isinstance(job.op, Recv) and job.lent is None:
            job.size = self.ring.multishot_recv_bytes - 1  # The pool is empty: bring a buffer this time.
            self.again(job)
        elif code in _STOPPED or (code == errno.ECONNABORTED and isinstance(job.op, Accept)):
            self.again(job)  # Which finishes it, if it was told to stop.
        elif isinstance(job.op, Open):
            self.finish(job, None, OSError(code, os.strerror(code), job.op.path))
        else:
            self.finish(job, None, OSError(code, os.strerror(code)))


def _is_stream(job: Job) -> bool:
    """A provided buffer would cut a long datagram short."""
    return job.sock.type == socket.SOCK_STREAM  # type: ignore[no-any-return]


def _adopt(listener: socket.socket, fd: int) -> tuple[socket.socket, Any]:
    connection = socket.socket(listener.family, listener.type, listener.proto, fd)
    try:
        return connection, connection.getpeername()
    except OSError:  # The peer has reset it already, but what it sent first can still be read.
        return connection, ("", 0)
