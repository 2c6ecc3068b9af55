"""The operations that backends perform themselves. Each checks its arguments when it is built."""

from __future__ import annotations

import os
from collections.abc import Callable
from operator import index
from socket import socket
from typing import Any, final

from taktio.core.fiber import build_quickly, share_instance
from taktio.core.op import Primitive
from taktio.ops.leftovers import put_back

StrPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Bytes = bytes | bytearray | memoryview

_INT_MAX = 2**31 - 1
_OFFSET_MAX = 2**63 - 1
_SOCKET = socket  # A C variable once compiled.


def checked_count(value: Any, name: str, most: int) -> int:
    if type(value) is not int:
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        value = index(value)
    if value < 0:
        raise ValueError(f"{name} must be zero or more, not {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, not {value}")
    return value  # type: ignore[no-any-return]


def checked_fd(fd: Any) -> int:
    if not isinstance(fd, int):
        raise TypeError(f"fd must be an int, not {type(fd).__name__}; pass file.fileno()")
    return fd if -1 <= fd <= _INT_MAX else -1  # -1 is what a closed socket has, and gives EBADF.


def checked_socket(sock: Any) -> socket:
    if type(sock) is not _SOCKET and (not isinstance(sock, socket) or hasattr(sock, "do_handshake")):
        # An SSLSocket's descriptor lies beneath its encryption.
        raise TypeError(f"expected a plain socket.socket, got {type(sock).__name__}")
    return sock  # type: ignore[no-any-return,unused-ignore]


def checked_bytes(data: Any) -> bytes:
    if type(data) is bytes:
        return data
    try:
        return memoryview(data).tobytes()  # A copy: the kernel may read it after the caller has changed it.
    except TypeError:
        advice = "; encode it first" if isinstance(data, str) else ""
        raise TypeError(f"data must be bytes, not {type(data).__name__}{advice}") from None


def checked_path(path: Any) -> str:
    name = os.fsdecode(path)
    if "\0" in name:
        raise ValueError(f"a path cannot hold a null byte: {name!r}")
    return name


@final
class Nop(Primitive[None]):
    """A round trip to the backend, and nothing else."""

    __slots__ = ()

    def undo(self, result: None) -> bool:
        return True


share_instance(Nop)


class Read(Primitive[bytes]):
    """Up to `size` bytes, from `offset` or the descriptor's own position. Empty at end-of-file.

    Args:
        fd: An open descriptor, blocking or not.
        size: The most bytes wanted. A stream gives at most 1 MiB at a time.
        offset: Where in a file, leaving its position alone. A pipe, socket or terminal gives `ESPIPE`.
    """

    __slots__ = ("_file", "fd", "offset", "size")
    __match_args__ = ("fd", "size", "offset")

    def __init__(self, fd: int, size: int, offset: int | None = None) -> None:
        self.fd = checked_fd(fd)
        self.size = checked_count(size, "size", _OFFSET_MAX)
        self.offset = None if offset is None else checked_count(offset, "offset", _OFFSET_MAX)
        self._file: object = None  # Which stream a backend last found at `fd`.

    def undo(self, result: bytes) -> bool:
        if self.offset is None:
            put_back(self.fd, result, self._file)
        return True

    def ends_stream(self, result: bytes) -> bool:
        return not result


class Write(Primitive[int]):
    """Write all of `data`, at `offset` or the descriptor's own position. Gives its length.

    Args:
        fd: An open descriptor, blocking or not.
        data: The bytes. A buffer that can change is copied.
        offset: Where in a file, leaving its position alone. A pipe, socket or terminal gives `ESPIPE`.
    """

    __slots__ = ("data", "fd", "offset")
    __match_args__ = ("fd", "data", "offset")

    def __init__(self, fd: int, data: Bytes, offset: int | None = None) -> None:
        self.fd = checked_fd(fd)
        self.data = checked_bytes(data)
        self.offset = None if offset is None else checked_count(offset, "offset", _OFFSET_MAX)


class Recv(Primitive[bytes]):
    """Up to `size` bytes from a socket. Empty once the peer has closed.

    Args:
        sock: A plain socket, blocking or not.
        size: The most bytes wanted. It gives at most 1 MiB at a time.
    """

    __slots__ = ("_file", "size", "sock")
    __match_args__ = ("sock", "size")

    def __init__(self, sock: socket, size: int) -> None:
        self.sock = checked_socket(sock)
        self.size = checked_count(size, "size", _OFFSET_MAX)
        self._file: object = None  # As for `Read`.

    def undo(self, result: bytes) -> bool:
        put_back(self.sock.fileno(), result, self._file)
        return True

    def ends_stream(self, result: bytes) -> bool:
        return not result


class Send(Primitive[int]):
    """Send all of `data`, unmixed with any other `Send` on that socket. Gives its length.

    Args:
        sock: A plain socket, blocking or not.
        data: The bytes. A buffer that can change is copied.
    """

    __slots__ = ("data", "sock")
    __match_args__ = ("sock", "data")

    def __init__(self, sock: socket, data: Bytes) -> None:
        self.sock = checked_socket(sock)
        self.data = checked_bytes(data)


class Accept(Primitive[tuple[socket, Any]]):
    """The next connection to a listening socket, as `(socket, address)`.

    Args:
        sock: A listening socket, blocking or not.
    """

    __slots__ = ("sock",)
    __match_args__ = ("sock",)

    def __init__(self, sock: socket) -> None:
        self.sock = checked_socket(sock)

    def undo(self, result: tuple[socket, Any]) -> bool:
        result[0].close()
        return True


class Ready(Primitive[None]):
    """Wait until a socket or descriptor can be read or, with `write`, written.

    Args:
        target: A socket or a descriptor.
        write: Wait for room to write, not for something to read.
    """

    __slots__ = ("target", "write")
    __match_args__ = ("target", "write")

    def __init__(self, target: socket | int, *, write: bool = False) -> None:
        self.target = target if isinstance(target, socket) else checked_fd(target)
        self.write = write

    def undo(self, result: None) -> bool:
        return True


class Open(Primitive[int]):
    """Open a file as `os.open` does, and give its descriptor.

    Args:
        path: The file. Opening a FIFO waits for its other end.
        flags: The `os.O_*` flags. The descriptor is never inheritable.
        mode: The permissions of a new file, before the umask.
    """

    __slots__ = ("flags", "mode", "path")
    __match_args__ = ("path", "flags", "mode")

    def __init__(self, path: StrPath, flags: int = os.O_RDONLY, mode: int = 0o666) -> None:
        self.path = checked_path(path)
        self.flags = checked_count(flags, "flags", _INT_MAX)
        self.mode = checked_count(mode, "mode", 0o7777)

    def undo(self, result: int) -> bool:
        os.close(result)
        return True


class Close(Primitive[None]):
    """Close a socket or descriptor, failing what waits on it with `EBADF`. Cancelling does not stop it.

    Args:
        target: A socket or a descriptor.
    """

    __slots__ = ("target",)
    __match_args__ = ("target",)

    def __init__(self, target: socket | int) -> None:
        self.target = target if isinstance(target, socket) else checked_fd(target)


class Fsync(Primitive[None]):
    """Flush a file to its device.

    Args:
        fd: The file's descriptor.
    """

    __slots__ = ("fd",)
    __match_args__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = checked_fd(fd)

    def undo(self, result: None) -> bool:
        return True


build_quickly(Read, Write, Recv, Send)

Deliver = Callable[[Any, BaseException | None], None]


class Offload(Primitive[Any]):
    """Work that another thread does."""

    __slots__ = ()

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        """Start, and have that thread call `deliver(value, error)`.

        Returns a function that asks it to stop, and says whether `deliver` will now never be called.
        """
        raise NotImplementedError
