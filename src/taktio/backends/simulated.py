"""A backend for tests: real files and sockets, under a virtual clock and seeded faults."""

from __future__ import annotations

import errno
import os
import socket
import time
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import Any

from taktio.backends.job import Job
from taktio.backends.selectors import SelectorBackend
from taktio.core.backend import Completion
from taktio.ops import process
from taktio.ops.primitives import Offload
from taktio.ops.threads import FileCall


class SimulatedBackend(SelectorBackend):
    """The same seed gives the same run, as long as all that the program talks to is on its loop.

    The clock jumps whenever every program waits. While a thread or a child process is at work it keeps
    real time instead.

    Args:
        seed: Decides every delay, cut and failure.
        latency: The most virtual seconds that a completion is late by, which reorders them.
        short: The probability that a read or write is cut short.
        errors: The probability that a read or write fails.
        start: The clock's first reading, in seconds since 1970.
        grace: Real seconds to wait for a socket before the clock jumps.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        latency: float = 0.001,
        short: float = 0.25,
        errors: float = 0.0,
        start: float = 1_767_225_600.0,  # 2026-01-01 00:00 UTC
        grace: float = 0.0,
    ) -> None:
        self._late: list[tuple[float, int, Job, Any, BaseException | None]] = []
        super().__init__()
        self._random = Random(seed)
        self._latency, self._short, self._errors = latency, short, errors
        self._epoch, self._grace = start, grace
        self._now = 0.0
        self._timeout: float | None = None
        self._order = count()

    def monotonic(self) -> float:
        return self._now

    def time(self) -> float:
        return self._epoch + self._now

    def fileno(self) -> None:
        """None: an event loop's other tasks would not be on this clock."""

    def poll(self, timeout: float | None) -> list[Completion]:
        self._timeout = timeout  # `wait` gets it shortened to the next sweep, which is in real time.
        return super().poll(timeout)

    def wait(self, timeout: float | None) -> None:
        super().wait(0)
        if self._timeout == 0 or self.patience() == 0:
            self._now += self._latency / 8
        else:
            self._idle(inf if timeout is None else timeout)
        while self._late and self._late[0][0] <= self._now:
            self._release_next()

    def finish(self, job: Job, value: Any, error: BaseException | None) -> None:
        if not job.started:
            super().finish(job, value, error)
            return
        job.finished = True  # As in a kernel: done, not yet reaped, and too late to cancel.
        due = self._now + self._random.uniform(0, self._latency)
        heappush(self._late, (due, next(self._order), job, value, error))

    def offload(self, job: Job, op: Offload) -> None:
        if not isinstance(op, FileCall):
            super().offload(job, op)
            return
        try:
            value = op.function(*op.args)
        except Exception as error:
            self.finish(job, None, error)
        else:
            self.returned(job, value, None)

    def release(self, inherited: bool) -> None:
        while self._late and not inherited:
            self._release_next()
        super().release(inherited)

    def _release_next(self) -> None:
        _, _, job, value, error = heappop(self._late)
        super().finish(job, value, error)

    def _idle(self, real_limit: float) -> None:
        timer = inf if self._timeout is None else self._now + self._timeout
        if self._late:
            self._now = max(self._now, min(timer, self._late[0][0]))
        elif timer == inf or self.on_threads or process.living:
            began = time.monotonic()
            super().wait(None if real_limit == inf else real_limit)
            self._now = min(timer, self._now + time.monotonic() - began)
        else:
            if self._grace and self.patience() is not None:
                super().wait(self._grace)
            if not self._late and self.patience() != 0:
                self._now = timer

    def allowance(self, job: Job) -> int:
        size = len(job.data) - job.moved if job.writes else job.size
        if size and self._random.random() < self._errors:
            code = errno.ECONNRESET if job.sock is not None else errno.ENOSPC if job.writes else errno.EIO
            raise OSError(code, f"{os.strerror(code)} (injected)")
        is_stream = job.sock is None or job.sock.type == socket.SOCK_STREAM
        if size > 1 and is_stream and self._random.random() < self._short:
            return int(size ** self._random.random())  # Small cuts are as likely as large ones.
        return super().allowance(job)
