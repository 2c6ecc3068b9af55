"""Jobs as ring entries.

A job's tag is its slot in a table, with a serial number and its kind above it. A cancel names the whole
tag, so one that arrives after the slot was recycled finds nothing. The slot holds the job, and the job its
buffer, until the kernel's last word on it.

`Nop` and reads at an offset have no lane and never take two turns, so they skip the job: their
slot holds the token, and `token.job` the buffer.

The ring gets only what it can do without a kernel worker. It waits for pipes and terminals, but the
backend reads and writes them; files go to threads, but for what is cached.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from fcntl import F_GETFL, fcntl
from select import POLLHUP, POLLIN
from time import monotonic
from typing import Any, cast

from taktio.backends.job import Job
from taktio.backends.system import SystemBackend
from taktio.backends.uring.ring import Requester, Ring, RingPool, this_thread
from taktio.backends.uring.watcher import RingWatcher
from taktio.core.backend import BackendError, Completion
from taktio.core.loop import Table
from taktio.core.token import Token
from taktio.ops.primitives import Accept, Nop, Read, Recv

_IGNORED, _WAKEUP = 0, 1  # Tags that belong to no job.
_SLOT_BITS = 24
_SLOT_MASK = (1 << 24) - 1
_SERIAL_MASK = (1 << 36) - 1
_JOB, _SHORTCUT = 1 << 61, 1 << 62  # Bits of a tag that say what its slot holds, if not a `Requester`.
_SHORTCUT_BYTES = 1 << 20
_CLOSING_SECONDS = 2.0
_DIRECT_READ_SECONDS = 0.001  # epoll cannot watch a disk, and a read with O_DIRECT waits for one.
_NOT_CACHED = (errno.EAGAIN, errno.EOPNOTSUPP)
_GIVEN_UP = (errno.ECANCELED, errno.EINTR, errno.EAGAIN)

_leaked: list[Any] = []  # Memory that the kernel may still write to.


class UringBackend(SystemBackend):
    def __init__(self, kind: Callable[[], Ring]) -> None:
        self.movable = False  # Whether its owner may hand it to another thread while it is idle.
        self._kind = kind
        self._pool: RingPool | None = this_thread.pool
        self.ring = this_thread.pool.take(kind)
        self._watcher: RingWatcher | None = None
        self._reads = 0
        self._seekable: set[int] = set()  # As found since the last wait.
        self._table = Table()
        self._serial = 0
        SystemBackend.__init__(self)
        self._polling_wakeups = False
        if not self.ring.can_wait:
            self.fileno()

    def fileno(self) -> int | None:
        if self._watcher is None:
            self._watcher = RingWatcher(self._lanes, self.wakeups.read_fd)
            self._watcher.update()
        return self._watcher.epoll.fileno()  # type: ignore[no-any-return]

    def patience(self) -> float | None:
        seconds = SystemBackend.patience(self)
        return _DIRECT_READ_SECONDS if self._reads and seconds != 0 else seconds

    def backlog(self) -> bool:
        return self.ring.backlog()

    def submit(self, token: Token) -> None:
        if self.movable:
            self._follow_thread()
        if type(token.op) is Nop:
            self.ring.nop(self._occupy(token, token, _SHORTCUT))
            self.operations += 1
        elif type(token.op) is not Read or not self._read_cached(token, cast(Read, token.op)):
            SystemBackend.submit(self, token)

    def _read_cached(self, token: Token, read: Read) -> bool:
        if read.offset is None or read.size > _SHORTCUT_BYTES:
            return False
        if read.fd not in self._seekable:
            os.pread(read.fd, 0, 0)  # Refuses a pipe, whose offset the ring would ignore.
            self._seekable.add(read.fd)
        token.job = self.ring.read(self._occupy(token, token, _SHORTCUT), read.fd, read.size, read.offset)
        self._reads += 1
        self.operations += 1
        return True

    def cancel(self, token: Token) -> None:
        if isinstance(token.job, Job):
            SystemBackend.cancel(self, token)

    def start(self, job: Job) -> None:
        if job.pipe and not job.writes and not fcntl(job.fd, F_GETFL) & (os.O_WRONLY | os.O_NONBLOCK):
            self.watch(job)  # A child's pipe is mostly empty, and asking costs less than trying.
        elif job.sock is None or job.polling:
            self.perform(job)
        else:
            self._give_to_ring(job)

    def watch(self, job: Job) -> None:
        job.polling = True
        self._give_to_ring(job)

    def _give_to_ring(self, job: Job) -> None:
        tag = self._occupy(job.token, job, _JOB)
        try:
            self._queue(job, tag)
        except BaseException:
            self._table.remove(tag & _SLOT_MASK)
            raise
        if self._watcher is not None:
            self._watcher.started.append(job)

    def abort(self, job: Job) -> None:
        self.ring.cancel(_IGNORED, job.token.ticket)

    def wait(self, timeout: float | None) -> None:
        if self.movable:
            self._follow_thread()
        ring, watcher = self.ring, self._watcher
        if self._seekable:
            self._seekable.clear()
        if not self._polling_wakeups:
            self._polling_wakeups = True
            ring.poll(_WAKEUP, self.wakeups.read_fd, False)
        if watcher is not None and not ring.can_wait:
            self._wait_in_epoll(watcher, timeout)
        else:
            ring.enter(timeout)
        idle = True
        while ring.advance():
            idle = False
            if ring.tag > _WAKEUP:
                occupant = self._table.slots[ring.tag & _SLOT_MASK]
                if not ring.more:
                    self._table.remove(ring.tag & _SLOT_MASK)
                if ring.tag & _SHORTCUT:
                    token = cast(Token, occupant)
                    if token.job is None:
                        self._hand_over(token, None, ring.result)
                    else:
                        self._complete_read(token, cast(Read, token.op), ring.result)
                elif ring.tag & _JOB:
                    self._complete(cast(Job, occupant), ring.result)
                else:
                    cast(Requester, occupant).completed(ring)
            elif ring.tag == _WAKEUP:
                self._polling_wakeups = False
                self.collect_results()
        if watcher is not None:
            if idle and not watcher.started:  # The host may have been woken for nothing.
                watcher.wait(0)
            watcher.update()

    def _wait_in_epoll(self, watcher: RingWatcher, timeout: float | None) -> None:
        self.ring.enter(0)
        if timeout != 0 and not self.ring.backlog():
            watcher.update()
            self.kernel_entries += 1
            watcher.wait(_DIRECT_READ_SECONDS if self._reads else timeout)
            self.ring.enter(0)

    def release(self, inherited: bool) -> None:
        self.movable = False
        if inherited:
            self.ring.close()
        elif self._table.live and not self._empty_the_ring():
            _leaked.append((self.ring, self._table))
        elif self._pool is not None:
            self._pool.give_back(self._kind, self.ring)  # Its poll of our wake-up pipe ends when that closes.
        self._pool = None
        if self._watcher is not None:
            self._watcher.epoll.close()

    def _follow_thread(self) -> None:
        """Only the thread that made a ring may enter it."""
        pool = this_thread.pool
        if pool is not self._pool and self._pool is not None:
            if self._table.live:
                raise BackendError("it has another thread's operations in flight; give each thread a backend")
            ring = pool.take(self._kind)
            self._pool.give_back(self._kind, self.ring)
            self._pool, self.ring, self._polling_wakeups = pool, ring, False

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
        except BackendError:  # Only the thread that made a ring may enter it.
            return False
        return not self._table.live

    def enlist(self, occupant: Job | Token | Requester) -> int:
        """A tag for one entry. Its slot holds `occupant` until that entry's last completion."""
        slot = self._table.add(occupant)
        self._serial = (self._serial & _SERIAL_MASK) + 1
        return self._serial << _SLOT_BITS | slot

    def _occupy(self, token: Token, occupant: Job | Token, kind: int) -> int:
        token.ticket = self.enlist(occupant) | kind
        return token.ticket

    def _queue(self, job: Job, tag: int) -> None:
        ring = self.ring
        if job.polling:
            ring.poll(tag, job.fd, job.writes)
        elif job.writes:
            job.in_use = ring.send(tag, job.fd, job.data, job.moved)
        elif isinstance(job.op, Recv):
            many = job.token.repeats and 0 < ring.multishot_recv_bytes <= job.size and _is_tcp(job)
            job.in_use = None if many and ring.recv_many(tag, job.fd) else ring.recv(tag, job.fd, job.size)
        else:
            ring.accept(tag, job.fd, job.token.repeats and ring.multishot_accept)

    def _complete(self, job: Job, result: int) -> None:
        if result < 0:
            self._fail(job, -result)
        elif job.pipe and result & (POLLIN | POLLHUP) == POLLHUP and isinstance(job.op, Read):
            self.finish(job, b"", None)
        elif job.polling:
            self.resume(job)
        elif job.writes:
            self.wrote(job, result)
        elif isinstance(job.op, Recv):
            self._deliver(job, self.ring.received(job.in_use, result))
        else:
            self._deliver(job, _adopt(job.sock, result))

    def _complete_read(self, token: Token, read: Read, result: int) -> None:
        buffer, token.job = token.job, None
        self._reads -= 1
        if result != read.size and _has_more_on_disk(read, result):
            self.operations -= 1
            SystemBackend.submit(self, token)
        else:
            self._hand_over(token, self.ring.received(buffer, max(result, 0)), result)

    def _hand_over(self, token: Token, value: Any, result: int) -> None:
        if result < 0:
            self._done.append(Completion(token, error=OSError(-result, os.strerror(-result))))
        elif self._loop is not None and token.owner is self._loop:
            self._loop._succeed(token, value)
        else:
            self._done.append(Completion(token, value))

    def _deliver(self, job: Job, value: Any) -> None:
        if self.ring.more:
            self.progress(job, value)
        else:
            self.finish(job, value, None)

    def _fail(self, job: Job, code: int) -> None:
        if code in _GIVEN_UP:
            # If we did not ask for that, the kernel wanted a worker and had none, so we make the call.
            job.polling = True
            self.again(job)  # Which finishes it, if it was told to stop.
        elif code == errno.ENOBUFS and isinstance(job.op, Recv) and job.in_use is None:
            job.size = self.ring.multishot_recv_bytes - 1  # The pool is empty: bring a buffer this time.
            self.again(job)
        elif code == errno.ECONNABORTED and isinstance(job.op, Accept):
            self.again(job)
        else:
            self.finish(job, None, OSError(code, os.strerror(code)))


def _has_more_on_disk(read: Read, result: int) -> bool:
    """Whether a read that fell short stopped at the end of the cache, and not of the file."""
    if result <= 0:
        return -result in _NOT_CACHED
    try:
        return (read.offset or 0) + result != os.fstat(read.fd).st_size
    except OSError:
        return False


def _is_tcp(job: Job) -> bool:
    """Whether a multishot receive is safe.

    A provided buffer would cut a long datagram short, and on a Unix socket kernels from before March 2026
    can miss the end of the stream (liburing issue 1549).
    """
    return job.sock.type == socket.SOCK_STREAM and job.sock.family != socket.AF_UNIX  # type: ignore[no-any-return]


def _adopt(listener: socket.socket, fd: int) -> tuple[socket.socket, Any]:
    connection = socket.socket(listener.family, listener.type, listener.proto, fd)
    try:
        return connection, connection.getpeername()
    except OSError:  # The peer has reset it already, but what it sent first can still be read.
        return connection, ("", 0)
