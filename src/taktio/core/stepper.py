"""A scheduler with no backend, which hands its programs' operations out."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable
from contextvars import Context
from typing import Any

from taktio.core.handlers import Handlers
from taktio.core.op import Op, Submission, context_with, next_tick
from taktio.core.scheduler import Scheduler, TaskToken
from taktio.core.token import Token

# Its caller keeps the clock, so only an operation lets a timeout fire, and a journal records each one.
# So one is handed out only after so many awaits, or passes, that the program is surely spinning.
_SPINS_MAX = 250_000
_HAND_OUT = Handlers({Op: Submission}, None)


class Stepper(Scheduler):
    """Runs a program with no backend at all: its operations are handed out, to be settled by the caller.

    Given the same results in the same order, the program and all its children do the same again. That
    is what `step`, the journal and any other replaying runtime stand on.

    Call `run`, settle some tokens with `token.settle(value, error)`, and repeat until `finished`.

    Every operation that the program's own handlers leave is handed out whole, `Sleep` included.
    `token.task.path` says which branch asked.

    With `breaks_spins`, branches that run on and on without an operation are made to ask for a `Sleep(0)`.
    """

    def __init__(self, program: Awaitable[Any], *, breaks_spins: bool = True) -> None:
        Scheduler.__init__(self)
        self._breaks_spins = breaks_spins
        self._asked: dict[Any, None] = {}
        self._withdrawn: dict[Any, None] = {}
        self.main = self.launch(program, context_with(_HAND_OUT), _ignore)

    @property
    def finished(self) -> bool:
        return not self.tasks

    def run(self) -> tuple[list[TaskToken], list[TaskToken]]:
        """Run until every branch waits. Returns the tokens newly asked for, and those newly cancelled.

        A cancelled token still needs settling: with `CancelledError`, or with its real outcome.
        """
        passes = 0
        while self.ready:
            self.run_ready()
            passes += 1
            if passes == _SPINS_MAX and self.ready and self.tasks > 1 and self._breaks_spins:
                self.launch(self._hold_back(), Context(), _ignore)
        asked, withdrawn = list(self._asked), []
        self._asked.clear()
        if self._withdrawn:
            withdrawn = [token for token in self._withdrawn if not token.settled]
            self._withdrawn.clear()
        return asked, withdrawn

    def must_yield(self) -> bool:
        self.streak += 1
        return self.streak >= _SPINS_MAX and self.tasks > 1 and self._breaks_spins

    async def _hold_back(self) -> None:
        """Keep branches that only ever wake each other from running, until the caller has had a turn."""
        held = self.ready[:]
        self.ready.clear()
        try:
            await next_tick()
        finally:
            self.ready.extend(held)

    def begin(self, token: Token) -> None:
        token.owner = self
        self._asked[token] = None

    def withdraw(self, token: Token) -> None:
        if token in self._asked:  # Nobody has seen it yet.
            del self._asked[token]
            token.settle(None, CancelledError())
        else:
            self._withdrawn[token] = None


def _ignore(task: object) -> None:
    pass
