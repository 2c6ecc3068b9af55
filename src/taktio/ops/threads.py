"""Blocking calls on a pool of threads.

The pool's threads are daemons, unlike those of `concurrent.futures`: a call that was abandoned must not
keep the process from exiting after Ctrl-C.
"""

from __future__ import annotations

import errno
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from taktio.ops.primitives import Deliver, Offload

MOST_THREADS = 128
_IDLE_SECONDS = 10

# Whether one call is to begin. A worker appends True and whoever would prevent it False; the first stands.
Start = list[bool]


class InThread(Offload):
    """Call `function(*args)` on the pool. Cancelling waits for a call that has begun.

    With `abandon`, cancelling does not wait, and `abandon` is given the result if one still comes.
    Through `start`, the caller can learn whether the call has begun, or see that it never does.
    """

    __slots__ = ("abandon", "args", "function", "pool", "start")
    __match_args__ = ("function",)

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        abandon: Callable[[Any], object] | None = None,
        pool: ThreadPool | None = None,
        start: Start | None = None,
    ) -> None:
        self.function = function
        self.args = args
        self.abandon = abandon
        self.pool = pool
        self.start = start

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        pool = self.pool or (_file_pool if isinstance(self, FileCall) else _worker.inner or _pool)
        work = _ThreadCall(self, deliver, pool)
        pool.submit(work)
        return work.stop


class FileCall(InThread):
    """A system call on a file.

    These have a pool of their own, so that slow `Call`s do not hold them up. The simulator makes them
    inline, so that their order is the seed's.
    """

    __slots__ = ()


def forget(result: object) -> None:
    """For `abandon`, when a late result holds nothing to release."""


def start_thread(target: Callable[[], object], name: str) -> None:
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError as refusal:
        advice = "raise `ulimit -u` or the container's pids limit"
        raise OSError(errno.EAGAIN, f"this needs a thread, and none can start; {advice}") from refusal


class _ThreadCall:
    def __init__(self, op: InThread, deliver: Deliver, pool: ThreadPool) -> None:
        self._pool = pool
        self._op = op
        self._deliver = deliver
        self._start = [] if op.start is None else op.start
        self._result = threading.Lock()  # Never released: the worker or `stop` gets it, and so decides.

    def stop(self) -> bool:
        self._start.append(False)
        if not self._start[0]:
            return True
        if self._op.abandon is None or not self._result.acquire(blocking=False):
            return False
        self._pool.count_abandoned(1)
        return True

    def run(self) -> tuple[Any, BaseException | None] | None:
        self._start.append(True)
        if not self._start[0]:
            return None
        try:
            return self._op.function(*self._op.args), None
        except StopIteration as stop:  # Raised at an await, it would pass for a result.
            error = RuntimeError(f"{self._op.function!r} raised StopIteration")
            error.__cause__ = stop
            return None, error
        except BaseException as error:
            return None, error

    def report(self, value: Any, error: BaseException | None) -> None:
        if self._result.acquire(blocking=False):
            self._deliver(value, error)
            return
        self._pool.count_abandoned(-1)
        if error is None and self._op.abandon is not None:
            self._op.abandon(value)


class ThreadPool:
    """Wakes one thread at a time, which wakes the next only if work is left when it gets the GIL.

    So a burst of quick calls is served by one or two threads, and a burst of slow ones by a thread each.
    """

    def __init__(self, most: int = MOST_THREADS) -> None:
        self._most = most
        self._inner: ThreadPool | None = None
        self._queue: deque[_ThreadCall] = deque()
        self._wakeup = threading.Lock()  # Released to wake a thread.
        self._wakeup.acquire()
        self._lock = threading.Lock()
        self._threads = 0
        self._idle = 0
        self._abandoned = 0
        self._waking = False  # Whether a thread has been woken, and has yet to look at the queue.

    def submit(self, work: _ThreadCall) -> None:
        with self._lock:
            if not self._waking:
                try:
                    self._wake_one()
                except OSError:
                    if self._threads <= self._abandoned:  # Otherwise one of them will get to it.
                        raise
            self._queue.append(work)

    def count_abandoned(self, change: int) -> None:
        """An abandoned call may never return, so its thread does not count against the limit."""
        with self._lock:
            self._abandoned += change
            self._wake_if_needed()

    def _wake_if_needed(self) -> None:
        if self._queue and not self._waking:
            with suppress(OSError):  # No more threads can start: those there are will get to it.
                self._wake_one()

    def _wake_one(self) -> None:
        if self._idle:
            self._idle -= 1
            self._wakeup.release()
        elif self._threads < self._most + self._abandoned:
            start_thread(self._serve, "taktio-worker")
            self._threads += 1
        else:
            return
        self._waking = True

    def _serve(self) -> None:
        with self._lock:
            _worker.inner = self._inner = self._inner or ThreadPool()
        while True:
            self._drain()
            while not self._wakeup.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if self._idle:  # Otherwise a wake-up is on its way to this thread.
                        self._idle -= 1
                        self._threads -= 1
                        return

    def _drain(self) -> None:
        with self._lock:
            self._waking = False
            work = self._take()
        while work is not None:
            outcome = work.run()
            with self._lock:  # Before reporting, or the caller's next call would start a needless thread.
                following = self._take()
            if outcome is not None:
                work.report(*outcome)
            work = following

    def _take(self) -> _ThreadCall | None:
        if not self._queue:
            self._idle += 1
            return None
        work = self._queue.popleft()
        self._wake_if_needed()
        return work


class _Worker(threading.local):
    # For the calls that a call makes. On one pool, every thread could wait for one that is queued behind it.
    inner: ThreadPool | None = None


_pool, _file_pool, _worker = ThreadPool(), ThreadPool(), _Worker()
os.register_at_fork(after_in_child=lambda: setattr(_worker, "inner", None))
os.register_at_fork(after_in_child=_file_pool.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
