"""Child processes.

Each child leads a session of its own, so that it has no terminal to prompt on and one signal
reaches all that it starts. It is reaped last: until then its id, which is also its group's, cannot
be given to another process, and the group can be signalled safely.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from taktio.core.dispatch import Backoff
from taktio.core.groups import shield
from taktio.core.op import Op, must_yield, next_tick
from taktio.ops.launch import launch
from taktio.ops.leftovers import by_descriptor as leftovers
from taktio.ops.leftovers import identify
from taktio.ops.primitives import Close, Nop, Ready, StrPath

# Waits for its input to end, which it does when this process dies, however it dies.
_TETHER = 'read _; kill -s KILL -- "-$0"'
_PIDFD_OPEN = 434

living: set[int] = set()  # The simulator keeps real time while there are any.

# Our ends of the children's pipes, by descriptor. The file is noted too, since `Close` frees a number unseen.
_pipe_ends: dict[int, object] = {}
_fork_lock = threading.RLock()  # No other thread may fork between a pipe's making and its noting.


class ChildCommand:
    """What to start."""

    def __init__(
        self, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None, tether: bool
    ) -> None:
        if isinstance(argv, (str, bytes, os.PathLike)):
            raise TypeError(
                'argv must be a list, such as ["git", "status"]; for a shell use ["sh", "-c", text]'
            )
        self.argv = [os.fsdecode(argument) for argument in argv]
        if not self.argv:
            raise ValueError("argv is empty; its first item must name a program")
        self.cwd = None if cwd is None else os.fsdecode(cwd)
        self.env = None if env is None else dict(env)
        self.tether = tether

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.argv!r})"  # Not `env`, which may hold keys.


class Process:
    """A child that `Spawn` started. Leaving its `async with` block calls `aclose`.

    Attributes:
        stdin: A descriptor for `ops.Write`, or -1 once closed.
        stdout: A descriptor for `ops.Read`.
        stderr: A descriptor for `ops.Read`.
        pid: The id of the child, and of its process group.
        returncode: What `wait` gave, or None until then.
    """

    def __init__(self, command: ChildCommand, *, stdin: bool = True) -> None:
        self.stdin = self.stdout = self.stderr = self._pidfd = self._tether_fd = -1
        self.returncode: int | None = None
        self._tether = 0
        self._reaped = False
        theirs = [-1, -1, -1]
        try:
            if stdin:
                theirs[0], self.stdin = _pipe()
            self.stdout, theirs[1] = _pipe()
            self.stderr, theirs[2] = _pipe()
            self.pid = launch(command.argv, command.cwd, command.env, (theirs[0], theirs[1], theirs[2]))
        except BaseException:
            self._close_descriptors()
            raise
        finally:
            _close_all(*theirs)
        living.add(self.pid)
        try:
            if command.tether:
                self._start_tether()
        except BaseException:
            self.kill()
            self._release()
            raise

    async def wait(self) -> int:
        """Wait for the child to exit. Gives its status, or minus the signal that ended it."""
        if self.returncode is not None and must_yield():
            await next_tick()
        backoff = None
        while (returncode := self._peek()) is None:
            if self._pidfd < 0:  # Not before: a quick tool has exited by the time that anyone waits.
                self._pidfd = open_pidfd(self.pid)
            if self._pidfd >= 0:
                try:
                    await Ready(self._pidfd)
                except OSError:
                    if self.returncode is None:  # Otherwise `aclose` has seen the exit, and closed the pidfd.
                        raise
            else:
                await (backoff := backoff or Backoff()).wait()
        return returncode

    def kill(self, signal_number: int = signal.SIGKILL) -> None:
        """Send `signal_number` to the child's whole process group."""
        if self.pid in living:
            with suppress(ProcessLookupError, PermissionError):  # macOS says EPERM for a zombie.
                os.killpg(self.pid, signal_number)

    async def close_stdin(self) -> None:
        """Close the child's input, so that it reads end-of-file."""
        stdin, self.stdin = self.stdin, -1
        if stdin >= 0:
            await Close(stdin)

    async def aclose(self) -> None:
        """Kill the child's whole group, wait for the child, and close its descriptors."""
        if self.pid in living:
            self.kill()
            await shield(self._finish())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _finish(self) -> None:
        try:
            await self.wait()
            await self.close_stdin()
            for name in ("stdout", "stderr", "_pidfd"):  # Another task may still be waiting on them.
                if (fd := getattr(self, name)) >= 0:
                    setattr(self, name, -1)
                    await Close(fd)
        finally:
            self._release()

    def _start_tether(self) -> None:
        theirs, self._tether_fd = _pipe()
        try:
            self._tether = launch(["/bin/sh", "-c", _TETHER, str(self.pid)], None, {}, (theirs, -1, -1))
        finally:
            os.close(theirs)

    def _peek(self) -> int | None:
        if self.returncode is None:
            try:
                status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except (AttributeError, ChildProcessError):  # macOS before Python 3.13; SIGCHLD ignored.
                self._reap(os.WNOHANG)
            else:
                if status is not None:
                    self.returncode = status.si_status * (1 if status.si_code == os.CLD_EXITED else -1)
        return self.returncode

    def _release(self) -> None:
        """Reap a child that has exited or been killed, and close what is left."""
        living.discard(self.pid)
        tether, self._tether = self._tether, 0
        if tether:
            with suppress(ProcessLookupError, ChildProcessError):
                if not os.waitpid(tether, os.WNOHANG)[0]:  # Once it is reaped, its id may be another's.
                    os.kill(tether, signal.SIGKILL)
                    os.waitpid(tether, 0)
        if not self._reaped:
            self._reap(0)
        self._close_descriptors()

    def _reap(self, options: int) -> None:
        try:
            pid, status = os.waitpid(self.pid, options)
        except ChildProcessError:  # SIGCHLD is ignored, so the kernel has dropped the status.
            pid, status = self.pid, 0
        if pid:
            self._reaped = True
            self.returncode = os.waitstatus_to_exitcode(status)

    def _close_descriptors(self) -> None:
        _close_all(self.stdin, self.stdout, self.stderr, self._pidfd, self._tether_fd)
        self.stdin = self.stdout = self.stderr = self._pidfd = self._tether_fd = -1


def _pipe() -> tuple[int, int]:
    with _fork_lock:
        reader, writer = os.pipe()
        _pipe_ends[reader], _pipe_ends[writer] = identify(reader), identify(writer)
    return reader, writer


def open_pidfd(pid: int) -> int:
    """-1 where there are none, or they are forbidden; the caller then polls."""
    if sys.platform != "linux":
        return -1
    if not hasattr(os, "pidfd_open"):  # Python was built against old headers, as conda's is.
        import ctypes

        return int(ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0))
    try:
        return os.pidfd_open(pid)
    except OSError:
        return -1


def _close_all(*fds: int) -> None:
    for fd in fds:
        if fd >= 0:
            leftovers.pop(fd, None)
            os.close(fd)


class Spawn(ChildCommand, Op[Process]):
    """Start a long-lived child in a session of its own, and give its `Process`.

    Args:
        argv: The program and its arguments. No shell reads them.
        cwd: The child's folder, if not this process's.
        env: The child's whole environment, if not this process's.
        tether: Whether its group dies with this process, even by `kill -9`. That costs one idle `sh`.
    """

    def __init__(
        self,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        tether: bool = True,
    ) -> None:
        super().__init__(argv, cwd, env, tether)

    async def perform(self) -> Process:
        await Nop()  # A cancellation that is owed must come before the child starts.
        return Process(self)

    def undo(self, result: Process) -> bool:
        result.kill()
        result._release()
        return True


def _after_fork() -> None:
    """A fork's copy of a pipe would keep its reader from ever seeing the end, a child or a tether alike.

    Each number stays taken, so that a `Process` which the fork inherited cannot reach some other file.
    """
    _fork_lock.release()  # The forking thread keeps its identity.
    living.clear()
    while _pipe_ends:
        fd, noted = _pipe_ends.popitem()
        if identify(fd) == noted:
            with suppress(OSError):
                os.close(fd)  # First, so that there is a number to spare.
                if (null := os.open(os.devnull, os.O_RDONLY)) != fd:
                    os.dup2(null, fd, inheritable=False)
                    os.close(null)


os.register_at_fork(before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_after_fork)
