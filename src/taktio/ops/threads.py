"""Blocking calls, on a pool of threads.

They are daemon threads, unlike those of `concurrent.futures`: a call that was abandoned must not
keep the process from exiting after Ctrl-C.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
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
    def __init__(self) -> None:
        self._queue: SimpleQueue[_Work] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        self._excused = 0

    def submit(self, work: _Work) -> None:
        with self._lock:
            self._staff(self._unfinished + 1)
            self._unfinished += 1
        self._queue.put(work)

    def excuse(self, change: int) -> None:
        """An abandoned call may never return, so its thread does not count against the limit."""
        with self._lock:
            self._excused += change
            self._staff(self._unfinished)

    def _staff(self, wanted: int) -> None:
        if self._threads < min(wanted, MOST_THREADS + self._excused):
            threading.Thread(target=self._serve, name="taktio-worker", daemon=True).start()
            self._threads += 1

    def _serve(self) -> None:
        while True:
            try:
                self._do(self._queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return

    def _do(self, work: _Work) -> None:
        outcome = work.run()
        with self._lock:  # Before reporting, or the caller's next call would start a needless thread.
            self._unfinished -= 1
        if outcome is not None:
            work.report(*outcome)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
