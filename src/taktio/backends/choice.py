"""Picking a backend by name."""

from __future__ import annotations

import errno
import sys
from collections.abc import Callable

from taktio.backends.system import SystemBackend, preferences
from taktio.backends.uring.backend import UringBackend
from taktio.backends.uring.ring import Ring
from taktio.core.backend import Backend, BackendError

NAMES = ("auto", "uring", "selectors")
RINGS = ("", "native", "liburing")

_HINTS = {
    errno.EPERM: "a seccomp profile (Docker's default one) or the kernel.io_uring_disabled sysctl forbids it",
    errno.ENOSYS: "this kernel or sandbox has no io_uring",
    errno.ENOMEM: "the locked-memory limit (ulimit -l) may be too low",
}


def resolve(name: object) -> tuple[str, str]:
    """What a name means in this environment: a backend, and which ring if there is a preference."""
    source, (preferred, ring) = "backend", preferences()
    if name == "auto":
        name, source = preferred or "auto", "TAKTIO_BACKEND"
    if not isinstance(name, str):
        raise TypeError(f"backend must be one of {NAMES} or a Backend, not {type(name).__name__}")
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {NAMES}, not {name!r}")
    if ring not in RINGS:
        raise ValueError(f"TAKTIO_RING must be one of {RINGS[1:]}, not {ring!r}")
    return name, ring


def open_backend(name: str = "auto") -> Backend:
    """A new built-in backend, for one of your own to wrap. Close it when you are done.

    Args:
        name: `"auto"`, `"uring"` or `"selectors"`.
    """
    backend = new_backend(name)
    if isinstance(backend, UringBackend):
        backend.movable = True
    return backend


def new_backend(name: str) -> Backend:
    """One that stays on this thread."""
    name, preference = resolve(name)
    backend: SystemBackend
    if name == "selectors":
        backend, reason = _selectors(), "selectors was asked for"
    else:
        try:
            kind, reason = _choose_ring(preference)
            backend = UringBackend(kind)
        except Exception as error:
            reason = f"io_uring is not available: {_explain(error)}"
            if name == "uring" or (preference and isinstance(error, ImportError)):
                unset = "unset TAKTIO_RING, and " if preference else ""
                raise BackendError(f"{reason}; {unset}use backend='auto' or 'selectors'") from error
            backend = _selectors()
    backend.reason = reason
    return backend


def _selectors() -> SystemBackend:
    from taktio.backends.selectors import SelectorBackend  # Not loaded where there is a ring.

    return SelectorBackend()


def _choose_ring(preference: str) -> tuple[Callable[[], Ring], str]:
    if sys.platform != "linux":
        raise OSError(f"it needs Linux, and this is {sys.platform}")
    reason = "TAKTIO_RING asked for liburing"
    if preference != "liburing":
        try:
            from taktio.backends.uring.native import NativeRing
        except ImportError:
            if preference:
                raise
            reason = "the native ring was not compiled; install with a C compiler for full speed"
        else:
            return NativeRing, "io_uring is available"
    from taktio.backends.uring.compatibility import check_liburing

    try:
        check_liburing()
    except ImportError as error:
        raise ImportError(str(error) if preference else f"{error}, and {reason}") from None
    from taktio.backends.uring.packaged import LiburingRing

    return LiburingRing, reason


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        hint = _HINTS.get(error.errno, error.strerror)
        return f"setting it up gave {errno.errorcode[error.errno]} ({hint})"
    return str(error)
