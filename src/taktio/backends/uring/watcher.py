"""A descriptor that turns readable when a ring has work.

The ring's own does not, since its completions are deferred, and a registered eventfd hears of them
15 ms late. So the descriptors that its jobs wait on are put in an epoll as well.

They stay there, edge-triggered, so that a socket costs one `epoll_ctl` and not two for each job. An event
is only a hint to enter the ring, and the kernel withdraws it once the ring has taken the bytes.
"""

from __future__ import annotations

import select
from contextlib import suppress
from typing import Any
from weakref import ref

from taktio.backends.job import Job, Lanes

_IN, _OUT, _EDGE = 1, 4, 1 << 31  # macOS imports this module, and has no `select.EPOLLIN`.


class RingWatcher:
    def __init__(self, lanes: Lanes, wakeup_fd: int) -> None:
        self._lanes = lanes
        self.epoll: Any = select.epoll()
        self.epoll.register(wakeup_fd, _IN)
        self.started: list[Job] = self._lanes.heads()  # Those that the ring has been given since `update`.
        self._sockets: dict[int, tuple[Any, int]] = {}  # What each number was added as, and for which events.
        self._reported: list[tuple[int, int]] = []

    def wait(self, timeout: float | None) -> None:
        """Take the events. One that no job wants would otherwise keep the descriptor readable."""
        self._reported += self.epoll.poll(timeout)

    def update(self) -> None:
        """After the ring was reaped, watch for the jobs that it still has."""
        while self.started:
            job = self.started.pop()
            if _is_waiting(job):
                self._add(job, False)
        while self._reported:
            fd, events = self._reported.pop()
            # epoll can hear a moment before the ring does, and must then report it again.
            for lane, others in (2 * fd, _OUT), (2 * fd + 1, _IN):
                head = self._lanes.head(lane)
                if head is not None and events != others and _is_waiting(head):
                    self._add(head, True)

    def _add(self, job: Job, afresh: bool) -> None:
        events = _OUT if job.writes else _IN
        other = self._lanes.head(job.lane ^ 1)
        if other is not None and _is_waiting(other):
            events = _IN | _OUT
        known = None if afresh or job.sock is None else self._sockets.get(job.fd)
        if (known is not None and known[0]() is job.sock and known[1] == events) or job.orphaned():
            return
        with suppress(PermissionError):  # It is always ready, and the ring says so at once.
            try:
                self.epoll.register(job.fd, events | _EDGE)
            except FileExistsError:
                self.epoll.modify(job.fd, events | _EDGE)
        if job.sock is None:
            self._sockets.pop(job.fd, None)
        else:
            self._sockets[job.fd] = ref(job.sock), events


def _is_waiting(job: Job) -> bool:
    return job.started and not job.finished and job.stop is None
