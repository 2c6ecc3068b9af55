"""What the backends share, so that they cannot differ in it.

- A stream's jobs take turns, in its `Lanes`.
- Jobs start in `poll`, just before the kernel is entered. A job cancelled earlier never starts,
  and a descriptor that was closed and reused in between is noticed.
- `Close` ends the waits on its descriptor at once. After a plain `close()`, a sweep finds them.
- Files are always "ready", so calls on them go to the thread pool.
"""

from __future__ import annotations

import os
import sys
import weakref
from asyncio import CancelledError
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, cast

from taktio.backends.calls import call_now, call_on_thread
from taktio.backends.job import Job, Lanes, closed_error
from taktio.core.backend import Backend, BackendError, Completion
from taktio.core.inline import getenv
from taktio.core.loop import Proactor
from taktio.core.token import Token
from taktio.ops import leftovers
from taktio.ops.primitives import Accept, Close, Offload, Ready
from taktio.ops.threads import FileCall

_MOST_BYTES = 1 << 30  # macOS refuses a single write past INT_MAX.
_GRACE_SECONDS = 0.1  # For a cancelled call on a thread to return, before it is taken to be stuck.

_leftovers = leftovers.by_descriptor
_put_backs = leftovers.put_backs
_NOTHING: list[Completion] = []  # Only for the loop, which does not change it.
_open_backends: weakref.WeakSet[SystemBackend] = weakref.WeakSet()


def preferences() -> tuple[str, str]:
    """The backend and the ring that the environment asks for."""
    return getenv(b"TAKTIO_BACKEND"), getenv(b"TAKTIO_RING")


class WakeupQueue:
    """How threads and signals wake a backend. It closes when nobody holds it, so a late sender is safe."""

    def __init__(self) -> None:
        self.read_fd = self.write_fd = -1
        self.read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.read_fd, False)
        os.set_blocking(self.write_fd, False)
        self._results: deque[tuple[Any, ...]] = deque()
        self._signalled = False

    def post(self, *result: Any) -> None:
        self._results.append(result)
        self.wake()

    def wake(self) -> None:
        if not self._signalled:
            self._signalled = True
            with suppress(BlockingIOError):  # A full pipe is readable already.
                os.write(self.write_fd, b"\0")

    def collect(self) -> list[tuple[Any, ...]]:
        with suppress(BlockingIOError):
            os.read(self.read_fd, 65536)
        self._signalled = False  # Before taking the results, so that none is posted unseen and unsignalled.
        return [self._results.popleft() for _ in range(len(self._results))]

    def __del__(self, close: Any = os.close) -> None:
        if self.read_fd >= 0:
            close(self.read_fd)
            close(self.write_fd)


class SystemBackend(Backend):
    """A subclass fills in `start`, `watch`, `abort`, `wait` and `release`."""

    def __init__(self) -> None:
        self.wakeups: Any = WakeupQueue()
        self.reason = ""
        self.operations = 0
        self.kernel_entries = 0
        self.on_threads = 0
        self.closed = False
        self._inherited = False
        self._waiting: list[Job] = []
        self._closing: list[Job] = []
        self._done: list[Completion] = []
        self._lanes = Lanes()
        self._loop: Proactor | None = None  # While it is polling, and takes results directly.
        self._on_files: dict[int, dict[Job, None]] = {}  # These may take turns, or a thread's time.
        self._closing_later: dict[int, list[Job]] = {}
        self._overdue: dict[Job, float] = {}  # When to abandon each call that is no longer wanted.
        self._leftovers_seen = _put_backs[0]
        _open_backends.add(self)

    def start(self, job: Job) -> None:
        raise NotImplementedError

    def watch(self, job: Job) -> None:
        """Call `resume` once the job's descriptor is ready."""
        raise NotImplementedError

    def abort(self, job: Job) -> None:
        """Take a started job back soon, through `again` if it has no result yet."""
        raise NotImplementedError

    def wait(self, timeout: float | None) -> None:
        """Enter the kernel and finish what is complete."""
        raise NotImplementedError

    def release(self, inherited: bool) -> None:
        """Free the kernel's objects. If `inherited` they are the parent process's, and are only let go."""
        raise NotImplementedError

    def backlog(self) -> bool:
        """Whether `wait` has work that `fileno()` will not announce."""
        return False

    def submit(self, token: Token) -> None:
        job = Job.__new__(Job)
        job.describe(token)
        token.job = job
        self.operations += 1
        if job.fd >= 0 and (not job.streamed or job.filelike):
            self._on_files.setdefault(job.fd, {})[job] = None
        if job.streamed:
            if self._lanes.has_strangers(job):
                self._evict_orphans(job.fd)
            if self._lanes.join(job):
                self._waiting.append(job)
        elif isinstance(job.op, Close):
            self._closing.append(job)
        else:
            self._waiting.append(job)

    def cancel(self, token: Token) -> None:
        job = token.job
        if job is not None and not isinstance(job.op, Close):
            self._stop(job, CancelledError())

    def poll(self, timeout: float | None) -> list[Completion]:
        if self.closed:
            raise BackendError("it was inherited across a fork" if self._inherited else "it has been closed")
        if self._lanes.busy and not self._lanes.until_sweep():
            for lane in self._lanes.sweep():
                self._evict(lane)
        if self._leftovers_seen is not _put_backs[0]:
            self._offer_leftovers()
        if self._overdue:
            self._abandon_overdue()
            timeout = _GRACE_SECONDS if timeout is None else min(timeout, _GRACE_SECONDS)
        if self._waiting:
            self._start_waiting()
        if self._done or self._waiting or self._closing:
            timeout = 0
        elif self._lanes.busy:
            until_sweep = self._lanes.until_sweep()
            if timeout is None or until_sweep < timeout:
                timeout = until_sweep
        self.wait(timeout)
        if self._closing:
            self._close_descriptors()  # After `wait`: the kernel has now seen all that named them.
        if self._loop is not None and not self._done:
            return _NOTHING
        done, self._done = self._done, []
        return done

    def _poll_for(self, loop: Any, timeout: float | None) -> list[Completion]:
        self._loop = loop
        try:
            return self.poll(timeout)
        finally:
            self._loop = None

    def patience(self) -> float | None:
        if self._waiting or self._done or self._closing or self.closed or self.backlog():
            return 0
        if self._lanes.busy and self._leftovers_seen is not _put_backs[0]:
            return 0
        if self._overdue:
            return _GRACE_SECONDS
        return self._lanes.until_sweep() if self._lanes.busy else None

    def wakeup_fd(self) -> int | None:
        return None if self.closed else self.wakeups.write_fd

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.release(self._inherited)
            for completion in self._done:
                if completion.error is None:
                    completion.token.op.undo(completion.value)
            self.wakeups = None

    def _raised_itself(self, error: Exception) -> bool:
        return self.closed or isinstance(error, BackendError)  # A fork can close it in mid-wait.

    def finish(self, job: Job, value: Any, error: BaseException | None) -> None:
        if type(value) is bytes and job.streamed:
            if job.stopping is not None and job.orphaned():  # They must not be put back for another file.
                value, error = None, job.stopping
            elif _leftovers and job.started:
                value = leftovers.oldest(job.fd, job.size, value)
        job.finished = True
        job.value = value
        job.error = error
        job.token.job = job.in_use = job.stop = None
        self._done.append(job)
        if job.streamed:
            successor = self._lanes.leave(job)
            if successor is not None:
                self._waiting.append(successor)
        if self._on_files and job.fd in self._on_files:
            self._leave_file(job)

    def progress(self, job: Job, value: Any) -> None:
        if _leftovers and type(value) is bytes:
            value = leftovers.oldest(job.fd, job.size, value)
        completion = Completion.__new__(Completion)
        completion.token, completion.value, completion.error, completion.more = job.token, value, None, True
        self._done.append(completion)

    def again(self, job: Job) -> None:
        """The system has let go of a job that is not finished."""
        job.started = False
        job.stop = None
        if job.stopping is None:
            self._waiting.append(job)
        else:
            self.finish(job, None, job.stopping)

    def perform(self, job: Job) -> None:
        """Start a job with ordinary system calls."""
        if isinstance(job.op, Ready):
            self.watch(job)
        elif job.streamed and not job.filelike:
            self._attempt(job, False)
        else:
            self.use_thread(job)

    def resume(self, job: Job) -> None:
        """The descriptor that was watched for the job is ready."""
        if isinstance(job.op, Ready):
            self.finish(job, None, None)
        elif job.stopping is not None or job.orphaned():
            self.again(job)
        else:
            self._attempt(job, True)

    def allowance(self, job: Job) -> int:
        """How many bytes the job's next call may move. The simulator cuts calls short, and fails them."""
        return _MOST_BYTES

    def use_thread(self, job: Job) -> None:
        if job.fd >= 0:
            self._on_files.setdefault(job.fd, {})[job] = None
        try:
            self.offload(job, call_on_thread(job, self.allowance(job), self.wakeups.wake))
        except OSError as error:
            self.finish(job, None, error)

    def offload(self, job: Job, op: Offload) -> None:
        job.stop = op.launch(partial(self.wakeups.post, job))
        job.in_use = op
        self.on_threads += 1

    def collect_results(self) -> None:
        for job, value, error in self.wakeups.collect():
            self.on_threads -= 1
            self.returned(job, value, error)

    def returned(self, job: Job, value: Any, error: BaseException | None) -> None:
        """A system call made for the job has returned."""
        if job.writes and error is None:
            self.wrote(job, value)
        elif isinstance(error, BlockingIOError) and isinstance(job.op, Accept):
            self.again(job)
        else:
            self.finish(job, value, error)

    def wrote(self, job: Job, count: int) -> None:
        job.moved += count
        if job.moved == len(job.data):
            self.finish(job, job.moved, None)
        else:
            self.again(job)

    def _attempt(self, job: Job, ready: bool) -> None:
        self.kernel_entries += 1
        try:
            result = call_now(job, self.allowance(job))
        except BlockingIOError:
            self.watch(job)
        except OSError as error:
            self.finish(job, None, error)
        else:
            if result is not None:
                self.returned(job, result, None)
            elif ready:
                self.use_thread(job)
            else:
                self.watch(job)

    def _start_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for writes in True, False:  # Writes first: they may be what the reads wait for.
            for each in waiting:
                job = cast(Job, each)
                if job.writes == writes and not job.finished:
                    try:
                        self._start(job)
                    except BackendError:
                        raise
                    except Exception as error:
                        self.finish(job, None, error)

    def _start(self, job: Job) -> None:
        job.started = True
        if not job.streamed and isinstance(job.op, Offload):
            self.offload(job, job.op)
        elif job.streamed and job.orphaned():
            self.finish(job, None, closed_error())
        elif not job.streamed or job.writes or not self._read_without_system(job):
            self.start(job)

    def _read_without_system(self, job: Job) -> bool:
        if _leftovers and leftovers.waiting(job.fd):
            job.started = False
            self.finish(job, None if isinstance(job.op, Ready) else leftovers.take(job.fd, job.size), None)
        elif not job.size and not isinstance(job.op, (Accept, Ready)):
            self.finish(job, b"", None)
        return job.finished

    def _stop(self, job: Job, reason: BaseException) -> None:
        if job.finished or job.stopping is not None:
            return
        job.stopping = reason
        if not job.started:
            self.finish(job, None, reason)
        elif job.stop is None:
            self.abort(job)
        elif job.in_use is not job.op and isinstance(job.in_use, FileCall) and job.in_use.abandon is not None:
            self._overdue[job] = monotonic() + _GRACE_SECONDS
        else:
            self._stop_thread(job)

    def _stop_thread(self, job: Job) -> None:
        if job.stop():
            self.on_threads -= 1
            self.again(job)

    def _abandon_overdue(self) -> None:
        for job, deadline in list(self._overdue.items()):
            if job.stop is None or deadline <= monotonic():
                del self._overdue[job]
                if job.stop is not None:
                    self._stop_thread(job)

    def _evict_orphans(self, fd: int) -> None:
        # Both lanes: a stale writer would otherwise pass for a watcher of the new file.
        for lane in range(2 * fd, 2 * fd + 2):
            head = self._lanes.head(lane)
            if head is not None and head.orphaned():
                self._evict(lane)

    def _leave_file(self, job: Job) -> None:
        users = self._on_files[job.fd]
        users.pop(job, None)
        if not users:
            del self._on_files[job.fd]
            self._closing += self._closing_later.pop(job.fd, ())

    def _offer_leftovers(self) -> None:
        """Restart any read that the system already has, where bytes have been put back meanwhile."""
        self._leftovers_seen = _put_backs[0]
        for fd in list(_leftovers):
            head = self._lanes.head(2 * fd)
            if head is not None and head.started and not head.finished:
                if head.stop is None:
                    self.abort(head)
                else:
                    self._overdue.setdefault(head, monotonic() + _GRACE_SECONDS)

    def _evict(self, lane: int) -> None:
        for job in self._lanes.clear(lane):
            self._stop(job, closed_error())

    def _close_descriptors(self) -> None:
        closing = self._closing
        self._closing = []
        for job in closing:
            target = job.op.target
            fd = target if isinstance(target, int) else target.fileno()
            self._evict(2 * fd)
            self._evict(2 * fd + 1)
            for user in list(self._on_files.get(fd, ())):
                self._stop(user, closed_error())
            if fd in self._on_files:  # Its number must not be given out while they may still use it.
                self._closing_later.setdefault(fd, []).append(job)
                continue
            _leftovers.pop(fd, None)
            try:
                if isinstance(target, int):
                    os.close(fd)
                else:
                    target.close()
            except OSError as error:
                self.finish(job, None, error)
            else:
                self.finish(job, None, None)
        if self.backlog():
            self.wait(0)  # The ring holds a socket open, with no FIN sent, until it has seen the cancels.

    def disown(self) -> None:
        self._inherited = True
        self._done = []
        self.close()

    def __del__(self) -> None:
        exiting = sys is None or sys.is_finalizing()  # Modules are being emptied, and the kernel cleans up.
        if not exiting and getattr(self, "wakeups", None) is not None:
            self.close()


def _after_fork() -> None:
    for backend in list(_open_backends):
        backend.disown()


os.register_at_fork(after_in_child=_after_fork)
