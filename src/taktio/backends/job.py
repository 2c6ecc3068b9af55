"""A backend's record of one operation, which ends its life as that operation's completion."""

from __future__ import annotations

import errno
import os
import stat
from collections import OrderedDict
from typing import Any

from taktio.core.backend import Completion, Outcome
from taktio.core.inline import compiled
from taktio.core.op import unhandled
from taktio.core.token import Token
from taktio.ops import leftovers
from taktio.ops.primitives import Accept, Close, Fsync, Nop, Offload, Open, Read, Ready, Recv, Send, Write

_STREAM_CHUNK_BYTES = 1 << 20  # A buffer is made before the read, so an absurd size must not reach malloc.
_FILE_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFBLK)
_MOST_BYTES = 0x7FFFF000  # Linux moves no more in one call.


class Job(Completion):
    __slots__ = (
        "data",
        "fd",
        "filelike",
        "finished",
        "followers",
        "identity",
        "lane",
        "lent",
        "moved",
        "offset",
        "op",
        "pipe",
        "polling",
        "size",
        "sock",
        "started",
        "stop",
        "stopping",
        "streamed",
        "writes",
    )

    def describe(self, token: Token) -> None:
        if not compiled():
            self._blank()
        self.token = token
        self.op: Any = token.op
        self.fd = -1
        self.offset = -1
        self._aim(token.op)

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
        self.data: Any = None  # What there is to write.
        self.lent: Any = None  # Memory that the kernel is using.
        self.size = 0
        self.moved = 0  # Bytes written so far.
        self.polling = False  # Whether the ring only waits for it, and the backend makes the call.

    def _aim(self, op: Any) -> None:
        if isinstance(op, Nop):
            pass
        elif isinstance(op, Recv):
            recv = op
            self.size = min(recv.size, _STREAM_CHUNK_BYTES)
            self._on_stream(recv.sock, False)
        elif isinstance(op, Send):
            send = op
            self.data = send.data
            self._on_stream(send.sock, True)
        elif isinstance(op, Read):
            read = op
            self._on_descriptor(read.fd, read.offset, False)
            self.size = read.size if read.size <= _STREAM_CHUNK_BYTES else self._worth_reading(read.size)
        elif isinstance(op, Write):
            self.data = op.data
            self._on_descriptor(op.fd, op.offset, True)
        elif isinstance(op, Accept):
            self._on_stream(op.sock, False)
        elif isinstance(op, Ready):
            self._on_stream(op.target, op.write)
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

    def _on_stream(self, target: Any, writes: bool) -> None:
        if isinstance(target, int):
            status = os.fstat(target)
            self.fd = target
            self.identity = leftovers.identity_from(target, status)
            kind = stat.S_IFMT(status.st_mode)
            self.filelike = kind in _FILE_TYPES
            self.pipe = kind == stat.S_IFIFO
        else:
            self.fd = target.fileno()
            self.sock = target
            if self.fd < 0:
                raise closed_error()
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
        if self.sock is not None:
            return self.sock.fileno() != self.fd  # type: ignore[no-any-return]
        return leftovers.identify(self.fd) != self.identity  # type: ignore[no-any-return]


def closed_error() -> OSError:
    return OSError(errno.EBADF, "the socket or descriptor is closed")
