"""A backend's record of one operation, which ends its life as that operation's completion, and its turn.

A stream has two lanes, numbered from its descriptor: one for reading and one for writing. Only a
lane's head is given to the system, so that sends do not mix and leftover bytes are read first.

Neither io_uring nor epoll says when a descriptor is closed under a wait, so the lanes are swept
for those: often while there is traffic, and less and less while there is none.
"""

from __future__ import annotations

import errno
import os
import stat
from collections import OrderedDict
from socket import socket
from time import monotonic
from typing import Any, cast

from taktio.core.backend import Completion, Outcome
from taktio.core.inline import compiled, fileno, put
from taktio.core.op import unhandled
from taktio.core.token import Token
from taktio.ops.leftovers import identify, identify_socket
from taktio.ops.primitives import Accept, Close, Fsync, Nop, Offload, Open, Read, Ready, Recv, Send, Write

_STREAM_CHUNK_BYTES = 1 << 20  # A buffer is made before the read, so an absurd size must not reach malloc.
_FILE_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFBLK)
_MOST_BYTES = 0x7FFFF000  # Linux moves no more in one call.
_SWEEP_BUSY_SECONDS = 0.1
_SWEEP_IDLE_SECONDS = 2.0
_SWEEP_SECONDS_PER_LANE = 50e-6


class Job(Completion):
    def describe(self, token: Token) -> None:
        if not compiled():
            self._blank()
        self.token = token
        self.op: Any = token.op
        self.fd = -1
        self.offset = -1
        if isinstance(self.op, Recv):
            self.size = min(cast(Recv, self.op).size, _STREAM_CHUNK_BYTES)
            self._on_socket(cast(Recv, self.op).sock, False)
            cast(Recv, self.op)._file = identify_socket(self.sock, self.fd)
        elif isinstance(self.op, Send):
            self.data: Any = cast(Send, self.op).data
            self._on_socket(cast(Send, self.op).sock, True)
        elif not isinstance(self.op, Nop):
            self._aim(self.op)

    def _blank(self) -> None:
        self.value = self.error = None
        self.more = False
        self.started = False  # Whether the kernel, or a thread, has it now.
        self.finished = False
        self.stopping: BaseException | None = None  # Why it was told to stop.
        self.stop: Any = None  # Stops it, if it is on a thread.
        self.sock: Any = None
        self.identity: Any = None  # Of the file that a bare descriptor named at the start.
        self.filelike = False  # Always ready, as a file is and a pipe is not.
        self.pipe = False
        self.writes = False
        self.streamed = False  # Whether its order on its descriptor matters.
        self.lane = 0  # If so, which end of which stream it is at.
        self.followers: OrderedDict[Job, None] | None = None
        self.data = None  # What there is to write.
        self.in_use: Any = None  # Memory that the kernel is using, or the call that a thread is making.
        self.size = 0
        self.moved = 0  # Bytes written so far.
        self.polling = False  # Whether the ring only waits for it, and the backend makes the call.

    def _aim(self, op: Any) -> None:
        if isinstance(op, Read):
            read = op
            self._on_descriptor(read.fd, read.offset, False)
            read._file = self.identity
            self.size = read.size if read.size <= _STREAM_CHUNK_BYTES else self._worth_reading(read.size)
        elif isinstance(op, Write):
            self.data = op.data
            self._on_descriptor(op.fd, op.offset, True)
        elif isinstance(op, Accept):
            self._on_socket(op.sock, False)
        elif isinstance(op, Ready):
            self.polling = True
            if isinstance(op.target, int):
                self._on_stream(op.target, op.write)
            else:
                self._on_socket(op.target, op.write)
        elif isinstance(op, Fsync):
            self._on_descriptor(op.fd, 0, False)
        elif not isinstance(op, (Open, Close, Offload)):
            raise unhandled(op)

    def _on_descriptor(self, fd: int, offset: int | None, writes: bool) -> None:
        if fd < 0:
            raise closed_error()
        if offset is None:
            self._on_stream(fd, writes)
        else:
            self.fd = fd
            self.offset = offset
            self.writes = writes

    def _on_socket(self, sock: Any, writes: bool) -> None:
        self.sock = sock
        self.fd = fileno(sock) if type(sock) is socket else sock.fileno()
        if self.fd < 0:
            raise closed_error()
        self._take_lane(writes)

    def _on_stream(self, fd: int, writes: bool) -> None:
        self.fd = fd
        self.identity = identify(fd)
        if self.identity is None:
            raise closed_error()
        self.filelike = self.identity[2] in _FILE_TYPES
        self.pipe = self.identity[2] == stat.S_IFIFO
        self._take_lane(writes)

    def _take_lane(self, writes: bool) -> None:
        self.writes = writes
        self.streamed = True
        self.lane = 2 * self.fd + writes

    def _worth_reading(self, size: int) -> int:
        status = os.fstat(self.fd)
        available = size if stat.S_ISBLK(status.st_mode) else status.st_size
        return min(size, max(available, _STREAM_CHUNK_BYTES), _MOST_BYTES)

    @property
    def outcome(self) -> Outcome:
        """Never WOULD_BLOCK: a `BlockingIOError` here is a called function's, and must not run it again."""
        return Outcome.DONE if self.error is None else Outcome.FAILURE

    def orphaned(self) -> bool:
        """Whether its stream was closed behind its back. The number may name another file by now."""
        if type(self.sock) is socket:
            return fileno(self.sock) != self.fd
        if self.sock is not None:
            return self.sock.fileno() != self.fd  # type: ignore[no-any-return]
        return identify(self.fd) != self.identity  # type: ignore[no-any-return]


class Lanes:
    def __init__(self) -> None:
        self._heads: list[Any] = []
        self.busy = 0
        self._traffic = False
        self._sweep_at = 0.0
        self._sweep_seconds = _SWEEP_BUSY_SECONDS

    def head(self, lane: int) -> Job | None:
        return cast(Job, self._heads[lane]) if 0 <= lane < len(self._heads) else None

    def has_strangers(self, job: Job) -> bool:
        """Whether either lane of the job's number is led by what may be another stream's."""
        ours, other = self.head(job.lane), self.head(job.lane ^ 1)
        return (
            job.sock is None
            or (ours is not None and ours.sock is not job.sock)
            or (other is not None and other.sock is not job.sock)
        )

    def heads(self) -> list[Job]:
        return [head for head in self._heads if head is not None]

    def join(self, job: Job) -> bool:
        """Whether it is the job's turn at once."""
        self._traffic = True
        if job.lane >= len(self._heads):
            self._heads.extend([None] * (job.lane + 1))
        head = self._heads[job.lane]
        if head is None:
            put(self._heads, job.lane, job)
            self.busy += 1
            return True
        if head.followers is None:
            head.followers = OrderedDict()
        head.followers[job] = None
        return False

    def leave(self, job: Job) -> Job | None:
        """The job whose turn this makes it, if any."""
        head = self._heads[job.lane]
        if head is not job:
            if head is not None and head.followers:
                head.followers.pop(job, None)
            return None
        successor = None
        if job.followers:
            successor = job.followers.popitem(last=False)[0]
            successor.followers, job.followers = job.followers, None
        else:
            self.busy -= 1
        put(self._heads, job.lane, successor)
        return successor

    def clear(self, lane: int) -> list[Job]:
        """Empty a lane, and give the jobs that were in it."""
        head = self.head(lane)
        if head is None:
            return []
        jobs = [head, *(head.followers or ())]
        self._heads[lane] = head.followers = None
        self.busy -= 1
        return jobs

    def until_sweep(self) -> float:
        return max(0.0, self._sweep_at - monotonic())

    def sweep(self) -> list[int]:
        """The lanes whose streams have been closed behind their backs."""
        slower = min(2 * self._sweep_seconds, _SWEEP_IDLE_SECONDS)
        self._sweep_seconds = _SWEEP_BUSY_SECONDS if self._traffic else slower
        self._traffic = False
        self._sweep_at = monotonic() + max(self._sweep_seconds, self.busy * _SWEEP_SECONDS_PER_LANE)
        return [head.lane for head in self.heads() if head.orphaned()]


def closed_error() -> OSError:
    return OSError(errno.EBADF, "the socket or descriptor is closed")
