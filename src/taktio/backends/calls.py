"""The system call that performs a job: one that cannot block, or else one for a thread.

A descriptor's O_NONBLOCK belongs to its open file, which other processes may share. It is never changed.
"""

from __future__ import annotations

import errno
import os
import select
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from taktio.backends.job import Job, closed_error
from taktio.ops import leftovers
from taktio.ops.primitives import Accept, Fsync, Open, Recv, Send
from taktio.ops.threads import FileCall, forget

_DONTWAIT = int(socket.MSG_DONTWAIT)
_SEND_HONOURS_DONTWAIT = sys.platform == "linux"
_PIPE_BYTES = 1 << 16  # What a pipe holds, unless it was enlarged.
_NOWAIT = getattr(os, "RWF_NOWAIT", 0)


def call_now(job: Job, most: int) -> Any:
    """Move at most `most` bytes, or raise `BlockingIOError`. None if no call is sure not to block."""
    op, sock, fd = job.op, job.sock, job.fd
    if job.writes:
        data = job.data
        if job.moved or len(data) > most:
            data = memoryview(data)[job.moved : job.moved + most]
        if isinstance(op, Send) and _SEND_HONOURS_DONTWAIT and not sock.gettimeout():
            return sock.send(data, _DONTWAIT)
        return _without_waiting(os.pwritev, fd, data) if os.get_blocking(fd) else os.write(fd, data)
    size = min(job.size, most)
    if isinstance(op, Recv) and not sock.gettimeout():  # With a timeout, Python would wait first.
        return sock.recv(size, _DONTWAIT)
    if not os.get_blocking(fd):
        return _accept_now(sock) if isinstance(op, Accept) else os.read(fd, size)
    if isinstance(op, Accept):
        return None
    buffer = bytearray(min(size, _PIPE_BYTES) if job.pipe else size)
    count = _without_waiting(os.preadv, fd, buffer)
    return None if count is None else bytes(memoryview(buffer)[:count])


def call_on_thread(job: Job, most: int, wakeup: Callable[[], object]) -> FileCall:
    """The call for a file, or for a stream that is ready. `wakeup` tells of a result that was put back."""
    op, fd = job.op, job.fd
    if isinstance(op, Open):  # A FIFO may never open, so cancelling always waits only for a new file.
        abandon = None if op.flags & os.O_EXCL else os.close
        return FileCall(os.open, op.path, op.flags, op.mode, abandon=abandon)
    if isinstance(op, Fsync):
        return FileCall(os.fsync, fd)
    # Another process may use a stream first, and leave the thread blocked.
    may_stall = job.streamed and not job.filelike
    if job.writes:
        if may_stall and (job.sock is None or job.sock.type == socket.SOCK_STREAM):
            most = min(most, select.PIPE_BUF)  # All the room that being ready promises.
        data = memoryview(job.data)[job.moved : job.moved + most]
        if not job.streamed:
            return FileCall(os.pwrite, fd, data, job.offset + job.moved)
        return FileCall(_unless_closed, job, os.write, fd, data, abandon=forget if may_stall else None)
    if not job.streamed:
        return FileCall(os.pread, fd, min(job.size, most), job.offset)
    call = (_accept, job.sock) if isinstance(op, Accept) else (os.read, fd, min(job.size, most))
    return FileCall(_unless_closed, job, *call, abandon=partial(_keep, job, wakeup) if may_stall else None)


def _without_waiting(call: Callable[..., int], fd: int, buffer: Any) -> int | None:
    """Linux has a flag for one call on sockets and, since 6.4, pipes; not on FIFOs or terminals."""
    try:
        return call(fd, [buffer], -1, _NOWAIT) if _NOWAIT else None
    except NotImplementedError:
        return None
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.ENOSYS):
            return None
        raise


def _unless_closed(job: Job, call: Callable[..., Any], *arguments: Any) -> Any:
    if job.orphaned():  # While it waited for a thread.
        raise closed_error()
    return call(*arguments)


def _keep(job: Job, wakeup: Callable[[], object], result: Any) -> None:
    if not job.orphaned():
        leftovers.put_back(job.fd, result)
        wakeup()
    elif isinstance(job.op, Accept):
        job.op.undo(result)


def _accept_now(listener: socket.socket) -> tuple[socket.socket, Any]:
    seconds = listener.gettimeout()
    if not seconds:
        return _accept(listener)
    listener.settimeout(0)  # Only Python's own wait goes: O_NONBLOCK is set with either timeout.
    try:
        return _accept(listener)
    finally:
        listener.settimeout(seconds)


def _accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    try:
        connection, address = listener.accept()
    except ConnectionAbortedError:  # The peer left while it was in the backlog.
        raise BlockingIOError from None
    connection.settimeout(socket.getdefaulttimeout())  # On macOS it inherits the listener's mode.
    return connection, address
