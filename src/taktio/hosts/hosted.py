"""What the asyncio and trio hosts share: a program's children are that library's own tasks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from taktio.core.backend import BackendError
from taktio.core.loop import Proactor
from taktio.core.programs import check_program
from taktio.core.scheduler import HOSTED_BRANCH, Handle


class HostedTask(Handle[Any]):
    def __init__(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> None:
        check_program(program)
        super().__init__(HOSTED_BRANCH.get(), observer)
        self.program: Any = program

    async def outcome(self) -> tuple[Any, BaseException | None]:
        HOSTED_BRANCH.set(self)
        program, self.program = self.program, None
        try:
            return await program, None
        except GeneratorExit:
            raise
        except BaseException as error:
            return None, error


def descriptor_of(loop: Proactor) -> int:
    fd = loop.backend.fileno()
    if fd is None:
        raise BackendError(
            f"{type(loop.backend).__name__} has no fileno() for an event loop to watch; use taktio.Exec"
        )
    return fd
