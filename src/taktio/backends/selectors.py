"""Readiness, made to look like completion: try the call, and watch the descriptor if it would block.

Files are always "ready", so they go to the thread pool. A descriptor's blocking mode is its
owner's business, and is as it was whenever a program runs.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Any

from taktio.backends.job import Job
from taktio.backends.system import SystemBackend
from taktio.ops.files import open_call
from taktio.ops.primitives import Accept, Fsync, Nop, Open, Read, Ready, Recv, Send
from taktio.ops.threads import FileCall

_DONTWAIT = int(socket.MSG_DONTWAIT)
_SEND_HONOURS_DONTWAIT = sys.platform == "linux"
_MOST_BYTES = 1 << 30  # macOS refuses a single write past INT_MAX.


class SelectorBackend(SystemBackend):
    def __init__(self) -> None:
        self._selector: Any = None
        self._facade: Any = None
        self._haunted = False
        SystemBackend.__init__(self)
        self.kernel_entries = 0
        self._watchers: dict[int, list[Job | None]] = {}  # The reader and the writer of each descriptor.
        self._renew_selector()

    def fileno(self) -> int | None:
        if self._facade is None:  # It stays the same when the selector behind it is renewed.
            self._facade = DefaultSelector()
            self._facade.register(self._selector.fileno(), EVENT_READ)
        return self._facade.fileno()  # type: ignore[no-any-return]

    def backlog(self) -> bool:
        return self._haunted

    def start(self, job: Job) -> None:
        op = job.op
        if isinstance(op, Nop):
            self.finish(job, None, None)
        elif isinstance(op, Ready):
            self._watch_or_finish(job)
        elif not job.streamed or job.filelike:
            self.offload(job, self.file_call(job, _MOST_BYTES))
        else:
            self._attempt(job)

    def abort(self, job: Job) -> None:
        self._unwatch(job)
        self.again(job)

    def wait(self, timeout: float | None) -> None:
        if self._haunted:
            self._renew_selector()
        if self._done and not (self._watchers or self.on_threads):
            return
        self.kernel_entries += 1
        for key, events in self._selector.select(timeout):
            if key.data is None:
                self.read_mail()
                continue
            reader, writer = key.data
            if writer is not None and events & EVENT_WRITE:
                self._retry(writer)
            if reader is not None and events & EVENT_READ:
                self._retry(reader)

    def release(self, inherited: bool) -> None:
        for selector in self._selector, self._facade:
            if selector is not None:
                selector.close()

    def _renew_selector(self) -> None:
        """epoll cannot drop a closed descriptor that has a duplicate somewhere, and reports it for ever."""
        old, new = self._selector, DefaultSelector()
        new.register(self.mailbox.read_fd, EVENT_READ)
        for fd, pair in list(self._watchers.items()):
            if any(job is not None and job.orphaned() for job in pair):
                del self._watchers[fd]  # The sweep will fail its jobs.
            else:
                new.register(fd, old.get_key(fd).events, pair)
        if self._facade is not None:
            self._facade.unregister(old.fileno())
            self._facade.register(new.fileno(), EVENT_READ)
        if old is not None:
            old.close()
        self._selector, self._haunted = new, False

    def transfer(self, job: Job, most: int) -> Any:
        """One non-blocking system call, which moves at most `most` bytes."""
        op, sock = job.op, job.sock
        if job.writes:
            data = job.data
            if job.moved or len(data) > most:
                data = memoryview(data)[job.moved : job.moved + most]
            if isinstance(op, Send) and _SEND_HONOURS_DONTWAIT and not sock.gettimeout():
                return sock.send(data, _DONTWAIT)
            return _without_blocking(job.fd, os.write, data)
        if isinstance(op, Accept):
            return _accept(sock)
        if isinstance(op, Recv) and not sock.gettimeout():  # With a timeout, Python would wait first.
            return sock.recv(min(job.size, most), _DONTWAIT)
        return _without_blocking(job.fd, os.read, min(job.size, most))

    def _attempt(self, job: Job) -> None:
        self.kernel_entries += 1
        try:
            result = self.transfer(job, _MOST_BYTES)
        except BlockingIOError:
            self._watch_or_finish(job)
        except OSError as error:
            self.finish(job, None, error)
        else:
            self.returned(job, result, None)

    def _retry(self, job: Job) -> None:
        self._unwatch(job)
        if isinstance(job.op, Ready):
            self.finish(job, None, None)
        elif job.orphaned():
            self.again(job)
        else:
            self._attempt(job)

    def file_call(self, job: Job, most: int) -> FileCall:
        op = job.op
        if isinstance(op, Open):
            return open_call(op)
        if isinstance(op, Fsync):
            return FileCall(os.fsync, job.fd)
        if isinstance(op, Read):
            if job.offset < 0:
                return FileCall(os.read, job.fd, min(job.size, most))
            return FileCall(os.pread, job.fd, min(job.size, most), job.offset)
        data = memoryview(job.data)[job.moved : job.moved + most]
        if job.offset < 0:
            return FileCall(os.write, job.fd, data)
        return FileCall(os.pwrite, job.fd, data, job.offset + job.moved)

    def _watch_or_finish(self, job: Job) -> None:
        try:
            self._watch(job)
        except PermissionError:  # epoll's way of saying that this kind of file is always ready.
            self.finish(job, None, None)
        except OSError as error:
            self.finish(job, None, error)

    def _watch(self, job: Job) -> None:
        self.kernel_entries += 1
        pair = self._watchers.get(job.fd)
        if pair is None:
            pair = [None, None]
            self._selector.register(job.fd, EVENT_WRITE if job.writes else EVENT_READ, pair)
            self._watchers[job.fd] = pair
        else:
            self._selector.modify(job.fd, EVENT_READ | EVENT_WRITE, pair)
        pair[job.writes] = job

    def _unwatch(self, job: Job) -> None:
        pair = self._watchers.get(job.fd)
        if pair is None or pair[job.writes] is not job:
            return
        self.kernel_entries += 1
        pair[job.writes] = None
        other = pair[not job.writes]
        if other is not None and not other.orphaned():
            self._selector.modify(job.fd, EVENT_WRITE if other.writes else EVENT_READ, pair)
        else:
            self._selector.unregister(job.fd)
            del self._watchers[job.fd]
            self._haunted = self._haunted or job.orphaned()


def _without_blocking(fd: int, call: Callable[[int, Any], Any], argument: Any) -> Any:
    if not os.get_blocking(fd):
        return call(fd, argument)
    os.set_blocking(fd, False)
    try:
        return call(fd, argument)
    finally:
        os.set_blocking(fd, True)


def _accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    mode = listener.gettimeout()
    listener.setblocking(False)
    try:
        connection, address = listener.accept()
    except ConnectionAbortedError:  # The peer left while it was in the backlog.
        raise BlockingIOError from None
    finally:
        listener.settimeout(mode)
    connection.settimeout(socket.getdefaulttimeout())  # On macOS it inherits the listener's mode.
    return connection, address
