"""Talking to a child process."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from taktio import gather, ops, race

LINE_BYTES_MAX = 64 << 20
_PIPE_BYTES = 1 << 16
_QUIET_SECONDS = 1

Consumer = Callable[[bytes], Awaitable[None]]


class LineTooLong(Exception):
    pass


class Lines:
    """A consumer of chunks that passes on whole lines. The empty chunk that ends a stream ends a line too."""

    def __init__(self, consume: Consumer) -> None:
        self._consume = consume
        self._partial = bytearray()

    async def __call__(self, chunk: bytes) -> None:
        self._partial += chunk
        if len(self._partial) > LINE_BYTES_MAX:
            raise LineTooLong(f"it wrote a line of more than {LINE_BYTES_MAX >> 20} MiB")
        if b"\n" in chunk or not chunk:
            *lines, self._partial = (self._partial if chunk else self._partial + b"\n").split(b"\n")
            for line in lines:
                if line.strip():
                    await self._consume(bytes(line))


class Ends:
    """A consumer that keeps the first and the last `size` bytes of a stream."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept = bytearray()
        self._dropped = 0

    async def __call__(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - 2 * self._size) > 0:
            del self._kept[self._size : self._size + excess]
            self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[: self._size] + gap + self._kept[self._size :]).decode(errors="replace")


async def communicate(
    process: ops.Process, stdout: Consumer, stderr: Consumer, stdin: bytes | None = None
) -> int:
    """Feed a child and pass on its output until it exits, then end what it left running. Gives its status."""
    progress = 0  # Odd while `stdout` has a chunk, which it may keep for long.
    has_exited = False

    async def drain(fd: int, consume: Consumer, step: int) -> None:
        nonlocal progress
        while True:
            is_late = has_exited
            chunk = await ops.Read(fd, _PIPE_BYTES)
            # A short read after the exit has emptied the pipe. Whatever follows is a daemon's.
            is_last = not chunk or (is_late and len(chunk) < _PIPE_BYTES)
            progress += step
            await consume(chunk)
            if is_last and chunk:
                await consume(b"")
            progress += step
            if is_last:
                return

    async def feed() -> None:
        if stdin is not None:
            os.set_blocking(process.stdin, False)
            with suppress(BrokenPipeError):  # A child need not read all its input.
                await ops.Write(process.stdin, stdin)
            await process.close_stdin()

    async def pump() -> None:
        await gather(drain(process.stdout, stdout, 1), drain(process.stderr, stderr, 0), feed())

    async def watch() -> None:
        nonlocal has_exited
        await process.wait()
        process.kill()
        has_exited = True
        # The pipes end now, unless a daemon that has left the group holds them.
        seen = -1
        while progress != seen or progress % 2:
            seen = progress
            await ops.Sleep(_QUIET_SECONDS)

    await race(pump(), watch())
    return await process.wait()
