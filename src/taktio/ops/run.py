"""Running a tool to its end."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from taktio.core.groups import gather
from taktio.core.op import Op
from taktio.core.timers import duration
from taktio.core.timers import timeout as time_limit
from taktio.ops.primitives import Bytes, Nop, Read, StrPath, Write, checked_bytes, checked_count
from taktio.ops.process import ChildCommand, Process

_PIPE_BYTES = 1 << 16
_OUTPUT_BYTES_MAX = 64 << 20


@dataclass(frozen=True, slots=True)
class RunResult:
    """What `Run` gives.

    Attributes:
        returncode: The program's status, or minus the signal that ended it.
        stdout: Its standard output.
        stderr: Its standard error.
        truncated: Whether either stream went past the `max_output` that was passed.
    """

    returncode: int
    stdout: bytes
    stderr: bytes
    truncated: bool = False


class RunTimeout(TimeoutError):
    """The tool ran out of time, and was killed. `stdout` and `stderr` hold what it had written."""

    stdout = b""
    stderr = b""


class Run(ChildCommand, Op[RunResult]):
    """Run a program until it has exited and its output has ended, and give a `RunResult`.

    A timeout or a cancellation kills its whole process group.

    Args:
        argv: The program and its arguments. No shell reads them.
        cwd: The child's folder, if not this process's.
        env: The child's whole environment, if not this process's.
        input: Its standard input, which is otherwise empty.
        timeout: The seconds that it may take.
        max_output: How many bytes of each stream to keep. The rest is dropped, and `truncated` says so.
            Without it, more than 64 MiB on either stream is an error.
        tether: Whether its group dies with this process, even by `kill -9`. That costs one idle `sh`.

    Raises:
        RunTimeout: It ran out of time.
        OSError: It could not be started or, with `errno.EFBIG`, was killed for writing too much.
    """

    def __init__(
        self,
        argv: Sequence[StrPath],
        *,
        input: Bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int | None = None,
        tether: bool = False,
    ) -> None:
        super().__init__(argv, cwd, env, tether)
        self.input = None if input is None else checked_bytes(input)
        self.timeout = None if timeout is None else duration(timeout, "timeout")
        self.max_output = None if max_output is None else checked_count(max_output, "max_output", 2**63)

    async def perform(self) -> RunResult:
        await Nop()  # A cancellation that is owed must come before the tool starts.
        stdout, stderr = _Capture(self, "standard output"), _Capture(self, "standard error")
        process = Process(self, stdin=bool(self.input))
        try:
            async with time_limit(self.timeout):
                feeding = [_feed(process, self.input)] if self.input else []
                await gather(stdout.drain(process.stdout), stderr.drain(process.stderr), *feeding)
                returncode = await process.wait()
        except BaseException as error:
            await process.aclose()
            if not isinstance(error, TimeoutError) or self.timeout is None:
                raise
            late = RunTimeout(f"{self.argv[0]} was killed at its timeout of {self.timeout:g} s")
            late.stdout, late.stderr = stdout.kept(), stderr.kept()
            raise late from None
        process._release()  # What it left running in the background, it meant to.
        return RunResult(returncode, stdout.kept(), stderr.kept(), stdout.room < 0 or stderr.room < 0)


class _Capture:
    def __init__(self, run: Run, stream: str) -> None:
        self.room = _OUTPUT_BYTES_MAX if run.max_output is None else run.max_output
        self._run = run
        self._stream = stream
        self._chunks: list[bytes] = []

    async def drain(self, fd: int) -> None:
        while chunk := await Read(fd, _PIPE_BYTES):
            if self.room > 0:
                self._chunks.append(chunk[: self.room])
            self.room -= len(chunk)
            if self.room < 0 and self._run.max_output is None:
                self._chunks.clear()  # The error's traceback would keep them.
                raise OSError(
                    errno.EFBIG,
                    f"{self._run.argv[0]} was killed for writing over {_OUTPUT_BYTES_MAX >> 20} MiB to "
                    f"{self._stream}; pass max_output to keep that many bytes and drop the rest, "
                    "or stream it with ops.Spawn",
                )

    def kept(self) -> bytes:
        return b"".join(self._chunks)


async def _feed(process: Process, data: bytes) -> None:
    os.set_blocking(process.stdin, False)
    with suppress(BrokenPipeError):  # A tool need not read all its input.
        await Write(process.stdin, data)
    await process.close_stdin()
