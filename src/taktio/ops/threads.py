"""Calling code that was not written for taktio: on a pool of threads, or on an asyncio loop.

The pool's threads are daemons, unlike those of `concurrent.futures`: a call that was abandoned must not
keep the process from exiting after Ctrl-C.
"""

from __future__ import annotations

import asyncio
import errno
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar, overload

from taktio.core.fiber import running
from taktio.core.op import Op, context_with
from taktio.core.programs import discard, running_event_loop
from taktio.ops.primitives import Deliver, Offload

T = TypeVar("T")

MOST_THREADS = 128
_IDLE_SECONDS = 10


class Call(Op[T]):
    """Call a blocking function on a thread, or an asyncio coroutine function on an asyncio loop.

    That loop is the caller's if it has one, and otherwise one that taktio keeps on a thread. Cancelling
    cancels a coroutine and waits for it; a blocking call cannot be stopped, and is left to finish.

    Args:
        function: A blocking function or a coroutine function.
        *args: Its arguments. Use `functools.partial` for keywords.
    """

    __slots__ = ("args", "function")

    @overload
    def __init__(self, function: Callable[..., Awaitable[T]], *args: Any) -> None: ...
    @overload
    def __init__(self, function: Callable[..., T], *args: Any) -> None: ...
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        if not callable(function):
            raise TypeError(
                f"Call needs a function, got {type(function).__name__}; write Call(f, x), not Call(f(x))"
            )
        self.function = function
        self.args = args

    async def perform(self) -> T:
        context = context_with(None)  # Handlers belong to this thread.
        if iscoroutinefunction(self.function):
            result = self.function(*self.args)
        else:
            result = await InThread(context.copy().run, self.function, *self.args, abandon=forget)
        if not isawaitable(result):
            return result  # type: ignore[no-any-return]
        if running() is None and running_event_loop() is not None:
            return await result  # type: ignore[no-any-return]
        try:
            return await OnAsyncio(result, context, _background_loop.get)  # type: ignore[no-any-return]
        finally:
            discard(result)  # It may have been cancelled before it began.

    def __repr__(self) -> str:
        return f"Call({getattr(self.function, '__qualname__', type(self.function).__name__)})"


class InThread(Offload):
    """Call `function(*args)` on the pool. Cancelling waits for a call that has begun.

    With `abandon`, cancelling does not wait, and `abandon` is given the result if one still comes.
    """

    __slots__ = ("abandon", "args", "function", "pool")
    __match_args__ = ("function",)

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        abandon: Callable[[Any], object] | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        self.function = function
        self.args = args
        self.abandon = abandon
        self.pool = pool

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        pool = self.pool or (_file_pool if isinstance(self, FileCall) else _pool)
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


def _start_thread(target: Callable[[], object], name: str) -> None:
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
        # Never released: whoever gets one first, the worker or `stop`, decides that stage.
        self._start = threading.Lock()
        self._result = threading.Lock()

    def stop(self) -> bool:
        if self._start.acquire(blocking=False):
            return True
        if self._op.abandon is None or not self._result.acquire(blocking=False):
            return False
        self._pool.count_abandoned(1)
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
        self._pool.count_abandoned(-1)
        if error is None and self._op.abandon is not None:
            self._op.abandon(value)


class ThreadPool:
    """Wakes one thread at a time, which wakes the next only if work is left when it gets the GIL.

    So a burst of quick calls is served by one or two threads, and a burst of slow ones by a thread each.
    """

    def __init__(self, most: int = MOST_THREADS) -> None:
        self._most = most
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
            _start_thread(self._serve, "taktio-worker")
            self._threads += 1
        else:
            return
        self._waking = True

    def _serve(self) -> None:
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


class OnAsyncio(Offload):
    """Await something on the event loop that `loop` gives, which another thread runs."""

    __slots__ = ("_awaitable", "_context", "_loop")

    def __init__(
        self, awaitable: Awaitable[Any], context: Context, loop: Callable[[], asyncio.AbstractEventLoop]
    ) -> None:
        self._awaitable = awaitable
        self._context = context
        self._loop = loop

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        loop = self._loop()
        tasks: list[asyncio.Task[Any]] = []

        def report(task: asyncio.Task[tuple[Any, BaseException | None]]) -> None:
            deliver(*((None, asyncio.CancelledError()) if task.cancelled() else task.result()))

        def start() -> None:
            tasks.append(loop.create_task(self._outcome(), context=self._context))
            tasks[0].add_done_callback(report)

        def stop() -> bool:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            return False

        loop.call_soon_threadsafe(start)
        return stop

    async def _outcome(self) -> tuple[Any, BaseException | None]:
        try:
            return await self._awaitable, None
        except BaseException as error:  # SystemExit out of a task would end the shared loop.
            return None, error


class _BackgroundLoop:
    """One asyncio loop for the whole process, so that clients made in one `Call` work in the next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                try:
                    _start_thread(loop.run_forever, "taktio-asyncio")
                except OSError:
                    loop.close()
                    raise
                self._loop = loop
            return self._loop


_background_loop = _BackgroundLoop()
os.register_at_fork(after_in_child=_background_loop.__init__)  # type: ignore[misc]
_pool, _file_pool = ThreadPool(), ThreadPool()
os.register_at_fork(after_in_child=_file_pool.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
