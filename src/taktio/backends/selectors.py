"""Readiness, made to look like completion: try the call, and watch the descriptor if it would block."""

from __future__ import annotations

from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Any

from taktio.backends.job import Job
from taktio.backends.system import SystemBackend
from taktio.ops.primitives import Nop, Ready


class SelectorBackend(SystemBackend):
    def __init__(self) -> None:
        self._selector: Any = None
        self._outer: Any = None
        self._has_stale_entries = False
        SystemBackend.__init__(self)
        self._watchers: dict[int, list[Job | None]] = {}  # The reader and the writer of each descriptor.
        self._renew_selector()

    def fileno(self) -> int | None:
        if self._outer is None:  # It stays the same when the selector behind it is renewed.
            self._outer = DefaultSelector()
            self._outer.register(self._selector.fileno(), EVENT_READ)
        return self._outer.fileno()  # type: ignore[no-any-return]

    def backlog(self) -> bool:
        return self._has_stale_entries

    def start(self, job: Job) -> None:
        if isinstance(job.op, Nop):
            self.finish(job, None, None)
        else:
            self.perform(job)

    def watch(self, job: Job) -> None:
        try:
            self._register(job)
        except PermissionError:  # epoll's way of saying that this kind of file is always ready.
            if isinstance(job.op, Ready):
                self.finish(job, None, None)
            else:
                self.use_thread(job)
        except OSError as error:
            self.finish(job, None, error)

    def abort(self, job: Job) -> None:
        self._unwatch(job)
        self.again(job)

    def wait(self, timeout: float | None) -> None:
        if self._has_stale_entries:
            self._renew_selector()
        if self._done and not (self._watchers or self.on_threads):
            return
        self.kernel_entries += 1
        for key, events in self._selector.select(timeout):
            if key.data is None:
                self.collect_results()
                continue
            reader, writer = key.data
            if writer is not None and events & EVENT_WRITE:
                self._unwatch(writer)
                self.resume(writer)
            if reader is not None and events & EVENT_READ:
                self._unwatch(reader)
                self.resume(reader)

    def release(self, inherited: bool) -> None:
        for selector in self._selector, self._outer:
            if selector is not None:
                selector.close()

    def _renew_selector(self) -> None:
        """epoll cannot drop a closed descriptor that has a duplicate somewhere, and reports it for ever."""
        old, new = self._selector, DefaultSelector()
        new.register(self.wakeups.read_fd, EVENT_READ)
        for fd, pair in list(self._watchers.items()):
            if any(job is not None and job.orphaned() for job in pair):
                del self._watchers[fd]  # The sweep will fail its jobs.
            else:
                new.register(fd, old.get_key(fd).events, pair)
        if self._outer is not None:
            self._outer.unregister(old.fileno())
            self._outer.register(new.fileno(), EVENT_READ)
        if old is not None:
            old.close()
        self._selector, self._has_stale_entries = new, False

    def _register(self, job: Job) -> None:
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
            self._has_stale_entries = self._has_stale_entries or job.orphaned()
