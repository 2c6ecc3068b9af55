"""What the asyncio and trio hosts share: a program's children are that library's own tasks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from taktio.core.backend import BackendError
from taktio.core.loop import Proactor
from taktio.core.programs import check_program, outcome_of
from taktio.core.scheduler import HOSTED_BRANCH, Handle


class HostedTask(Handle[Any]):
    def __init__(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> None:
        check_program(program)
        Handle.__init__(self, HOSTED_BRANCH.get(), observer)
        self.program: Any = program

    def outcome(self) -> Awaitable[tuple[Any, BaseException | None]]:
        """To be awaited at once, by the host's own task."""
        HOSTED_BRANCH.set(self)
        program, self.program = self.program, None
        return outcome_of(program)


def descriptor_of(loop: Proactor) -> int:
    fd = loop.backend.fileno()
    if fd is None:
        raise BackendError(
            f"{type(loop.backend).__name__} has no fileno() for an event loop to watch; use taktio.Exec"
        )
    return fd
