"""Noticing that Ctrl-C, or an exit, has struck a program's own code.

It will not strike at the same place on replay. So nothing that the program does on its way out, in a
`finally` block or by cancelling its other branches, may go into the history.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from taktio import Handle, Op
from taktio.core.lowlevel import HANDLERS, Handlers, Stepper, Submission, TaskToken

_INTERRUPTIONS = KeyboardInterrupt, SystemExit


class WatchfulStepper(Stepper[Any]):
    """Sets `interruption` when a branch ends with one, or asks for an operation while handling one."""

    def __init__(self, program: Callable[[], Awaitable[Any]]) -> None:
        self.interruption: BaseException | None = None
        self._ambient = sys.exception()  # The caller's, which may resume a run in an `except` block.
        super().__init__(self._watched(program))

    def run(self) -> tuple[list[TaskToken], list[TaskToken]]:
        self._ambient = sys.exception()
        return Stepper.run(self)

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        def ended(branch: Handle[Any]) -> None:
            self._look_at(branch.exception())
            observer(branch)

        self._look_at(sys.exception())
        return super().spawn(program, ended)

    def withdraw(self, token: Any) -> None:
        self._look_at(sys.exception())
        super().withdraw(token)

    def hand_out(self, op: Op[Any]) -> Submission:
        if (error := sys.exception()) is not None:
            self._look_at(error)
        return Submission(op)

    async def _watched(self, program: Callable[[], Awaitable[Any]]) -> Any:
        HANDLERS.set(_HandOut(self.hand_out))
        try:
            return await program()
        except BaseException as error:
            self._look_at(error)
            raise

    def _look_at(self, error: BaseException | None) -> None:
        while error is not None and error is not self._ambient and self.interruption is None:
            if isinstance(error, _INTERRUPTIONS):
                self.interruption = error
            error = error.__context__


class _HandOut(Handlers):
    """The end of the chain. It awaits nothing itself, so it can skip the putting in force of outer links."""

    __slots__ = ("serve",)

    def __init__(self, hand_out: Callable[[Op[Any]], Submission]) -> None:
        super().__init__({Op: hand_out}, None)
        self.serve = hand_out  # type: ignore[assignment,method-assign]
