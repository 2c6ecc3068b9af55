"""Which backend is in use, and why."""

from dataclasses import dataclass
from typing import Any

from taktio.backends.selectors import SelectorBackend
from taktio.backends.uring.backend import UringBackend
from taktio.core.fiber import running
from taktio.core.loop import Proactor
from taktio.core.op import current_host
from taktio.core.programs import running_event_loop
from taktio.hosts.loops import in_trio, loop_for


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """What `backend_info()` gives.

    Attributes:
        name: "uring", "selectors", or the class of a backend that was passed in.
        ring: "native" or "liburing", or None without io_uring.
        reason: Why this backend was chosen.
        operations: How many it has been given so far.
        kernel_entries: How many system calls it has made for them, on the loop's thread.
    """

    name: str
    ring: str | None
    reason: str
    operations: int
    kernel_entries: int


def backend_info() -> BackendInfo:
    """Which backend serves the running program or, outside one, would serve `Exec`; and why."""
    host = running()
    if host is None and (running_event_loop() is not None or in_trio()):
        return describe(current_host().io_loop().backend)
    return describe((host if isinstance(host, Proactor) else loop_for("auto", watched=False)).backend)


def describe(backend: Any) -> BackendInfo:
    if isinstance(backend, UringBackend):
        ring = backend.ring
        entries = ring.entries + backend.kernel_entries
        return BackendInfo("uring", ring.name, backend.reason, backend.operations, entries)
    if type(backend) is SelectorBackend:
        return BackendInfo("selectors", None, backend.reason, backend.operations, backend.kernel_entries)
    return BackendInfo(type(backend).__name__, None, "it was passed in", 0, 0)
