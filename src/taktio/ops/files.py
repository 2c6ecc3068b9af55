"""Whole files."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from taktio.core.op import Op
from taktio.ops.primitives import Bytes, Fsync, Open, Read, StrPath, Write, checked_bytes, checked_path
from taktio.ops.threads import FileCall, InThread, forget

_CHUNK_BYTES = 1 << 16
_KERNEL_PATHS = ("/dev/std", "/dev/fd/", "/proc/", "/sys/")


class Stat(Op[os.stat_result]):
    """A file's status, as `os.stat` gives it.

    Args:
        path: The file.
        follow_symlinks: If false, describe a symbolic link itself.
    """

    __slots__ = ("follow_symlinks", "path")

    def __init__(self, path: StrPath, *, follow_symlinks: bool = True) -> None:
        self.path = checked_path(path)
        self.follow_symlinks = follow_symlinks

    def perform(self) -> FileCall:
        return FileCall(os.stat if self.follow_symlinks else os.lstat, self.path, abandon=forget)

    def __repr__(self) -> str:
        return f"Stat({self.path!r})"


class ReadFile(Op[bytes]):
    """All of a file's bytes.

    Args:
        path: The file. A FIFO is read until its writer closes it.
    """

    __slots__ = ("path",)

    def __init__(self, path: StrPath) -> None:
        self.path = checked_path(path)

    async def perform(self) -> bytes:
        fd = await Open(self.path)
        try:
            status = os.fstat(fd)
            # With an offset, the ring reads what is cached without a thread.
            seekable = stat.S_ISREG(status.st_mode) and not self.path.startswith(_KERNEL_PATHS)
            chunks: list[bytes] = []
            total = 0
            # The size is a hint: files grow, and those in /proc have none.
            while chunk := await Read(
                fd, max(status.st_size - total, _CHUNK_BYTES), total if seekable else None
            ):
                chunks.append(chunk)
                total += len(chunk)
            return b"".join(chunks)
        except OSError as error:
            error.filename = self.path
            raise
        finally:
            os.close(fd)

    def __repr__(self) -> str:
        return f"ReadFile({self.path!r})"


class WriteFile(Op[None]):
    """Replace a file atomically and durably: readers, and a crash, see the old bytes or the new.

    Permissions are kept and symbolic links followed. A device or a FIFO is written in place.

    Args:
        path: The file. Its folder must be writable.
        data: All of its new bytes.
    """

    __slots__ = ("data", "path")

    def __init__(self, path: StrPath, data: Bytes) -> None:
        self.path = checked_path(path)
        self.data = checked_bytes(data)

    async def perform(self) -> None:
        try:
            target, old = await FileCall(_resolve, self.path, abandon=forget)
            if (old is None or stat.S_ISREG(old.st_mode)) and not self.path.startswith(_KERNEL_PATHS):
                await self._replace(target, old)
            else:
                await self._write_in_place()
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, self.path) from None  # Not the draft's name.

    async def _write_in_place(self) -> None:
        flags = os.O_WRONLY | (os.O_APPEND if os.path.islink(self.path) else 0)  # /dev/stdout may be a log.
        fd = await InThread(os.open, self.path, flags, abandon=os.close)  # Waits for a FIFO's reader.
        try:
            await Write(fd, self.data)
        finally:
            os.close(fd)

    async def _replace(self, target: str, old: os.stat_result | None) -> None:
        draft = os.path.join(os.path.dirname(target), f".taktio-{os.urandom(8).hex()}.tmp")
        try:
            fd = await Open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if old is None else 0o600)
            try:
                if old is not None:
                    with suppress(PermissionError):  # Only root may give a file away.
                        os.fchown(fd, old.st_uid, old.st_gid)
                    os.fchmod(fd, stat.S_IMODE(old.st_mode))
                await Write(fd, self.data, 0)
                await Fsync(fd)
            finally:
                os.close(fd)
            await FileCall(_publish, draft, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def __repr__(self) -> str:
        return f"WriteFile({self.path!r}, <{len(self.data)} bytes>)"


def _resolve(path: str) -> tuple[str, os.stat_result | None]:
    try:
        return os.path.realpath(path), os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return os.path.realpath(path), None


def _publish(draft: str, target: str) -> None:
    os.replace(draft, target)
    with suppress(OSError):  # The new bytes are in place, even where a folder cannot be read or synced.
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
