"""Whose turn it is at each end of each stream.

A stream has two lanes, numbered from its descriptor: one for reading and one for writing. Only a
lane's head is given to the system, so that sends do not mix and leftover bytes are read first.

Neither io_uring nor epoll says when a descriptor is closed under a wait, so the lanes are swept
for those: often while there is traffic, and less and less while there is none.
"""

from __future__ import annotations

from collections import OrderedDict
from time import monotonic
from typing import Any

from taktio.backends.job import Job
from taktio.core.inline import put

_SWEEP_BUSY_SECONDS = 0.1
_SWEEP_IDLE_SECONDS = 2.0
_SWEEP_SECONDS_PER_LANE = 50e-6


class Lanes:
    __slots__ = ("_heads", "_sweep_at", "_sweep_seconds", "_traffic", "busy")

    def __init__(self) -> None:
        self._heads: list[Any] = []
        self.busy = 0
        self._traffic = False
        self._sweep_at = 0.0
        self._sweep_seconds = _SWEEP_BUSY_SECONDS

    def head(self, lane: int) -> Job | None:
        return self._heads[lane] if 0 <= lane < len(self._heads) else None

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
