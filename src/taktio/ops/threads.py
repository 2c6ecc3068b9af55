"""Blocking calls, on a pool of threads.

They are daemon threads, unlike those of `concurrent.futures`: a call that was abandoned must not
keep the process from exiting after Ctrl-C.
"""

from __future__ import annotations

import errno
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from taktio.ops.primitives import Deliver, Offload

MOST_THREADS = 128
_IDLE_SECONDS = 10


class InThread(Offload):
    """Call `function(*args)` on the pool. Cancelling waits for a call that has begun.

    With `abandon`, cancelling does not wait, and `abandon` is given the result if one still comes.
    """

    __slots__ = ("abandon", "args", "function")
    __match_args__ = ("function",)

    def __init__(
        self, function: Callable[..., Any], *args: Any, abandon: Callable[[Any], object] | None = None
    ) -> None:
        self.function = function
        self.args = args
        self.abandon = abandon

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        work = _Work(self, deliver)
        _pool.submit(work)
        return work.stop


class FileCall(InThread):
    """A system call on a file. The simulator makes these inline, so that their order is the seed's."""

    __slots__ = ()


def forget(result: object) -> None:
    """For `abandon`, when a late result holds nothing to release."""


def no_thread_error() -> OSError:
    return OSError(
        errno.EAGAIN, "this needs a thread, and none can start; raise `ulimit -u` or the pids limit"
    )


class _Work:
    def __init__(self, op: InThread, deliver: Deliver) -> None:
        self._op = op
        self._deliver = deliver
        # Never released: whoever gets one first, the worker or `stop`, decides that stage.
        self._start = threading.Lock()
        self._result = threading.Lock()

    def stop(self) -> bool:
        if self._start.acquire(blocking=False):
            return True
        if self._op.abandon is None or not self._result.acquire(blocking=False):
            return False
        _pool.excuse(1)
        return True

    def run(self) -> tuple[Any, BaseException | None] | None:
        if not self._start.acquire(blocking=False):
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
        _pool.excuse(-1)
        if error is None and self._op.abandon is not None:
            self._op.abandon(value)


class _Pool:
    """Wakes one thread at a time, which wakes the next only if work is left when it gets the GIL.

    So a burst of quick calls is served by one or two threads, and a burst of slow ones by a thread each.
    """

    def __init__(self) -> None:
        self._queue: deque[_Work] = deque()
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._idle = 0
        self._excused = 0
        self._coming = False  # Whether a thread has been called, and has yet to look at the queue.

    def submit(self, work: _Work) -> None:
        with self._lock:
            if not self._coming:
                try:
                    self._call()
                except RuntimeError as refusal:
                    if self._threads <= self._excused:  # Otherwise one of them will get to it.
                        raise no_thread_error() from refusal
            self._queue.append(work)

    def excuse(self, change: int) -> None:
        """An abandoned call may never return, so its thread does not count against the limit."""
        with self._lock:
            self._excused += change
            self._call_for_the_rest()

    def _call_for_the_rest(self) -> None:
        if self._queue and not self._coming:
            with suppress(RuntimeError):  # No more threads can start: those there are will get to it.
                self._call()

    def _call(self) -> None:
        if self._idle:
            self._idle -= 1
            self._calls.put(None)
        elif self._threads < MOST_THREADS + self._excused:
            threading.Thread(target=self._serve, name="taktio-worker", daemon=True).start()
            self._threads += 1
        else:
            return
        self._coming = True

    def _serve(self) -> None:
        while True:
            self._drain()
            while not self._is_called():
                with self._lock:
                    if self._idle:  # Otherwise a call is on its way to this thread.
                        self._idle -= 1
                        self._threads -= 1
                        return

    def _is_called(self) -> bool:
        try:
            self._calls.get(timeout=_IDLE_SECONDS)
        except Empty:
            return False
        return True

    def _drain(self) -> None:
        with self._lock:
            self._coming = False
            work = self._take()
        while work is not None:
            outcome = work.run()
            with self._lock:  # Before reporting, or the caller's next call would start a needless thread.
                following = self._take()
            if outcome is not None:
                work.report(*outcome)
            work = following

    def _take(self) -> _Work | None:
        if not self._queue:
            self._idle += 1
            return None
        work = self._queue.popleft()
        self._call_for_the_rest()
        return work


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
