"""Runs a program with no backend at all: its operations are handed out, to be settled by the caller.

Given the same results in the same order, the program and all its children do the same again. That
is what `step`, the journal and any other replaying runtime stand on.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar

from taktio.core.handle import Handle
from taktio.core.handlers import Handlers, context_with
from taktio.core.op import Op, Submission
from taktio.core.scheduler import Scheduler, TaskToken
from taktio.core.token import Token

T = TypeVar("T")

_HAND_OUT = Handlers({Op: Submission}, None)


class Stepper(Scheduler, Generic[T]):
    """Call `run`, settle some tokens with `token.settle(value, error)`, and repeat until `finished`.

    Every operation that the program's own handlers leave is handed out whole, `Sleep` included.
    `token.task.path` says which branch asked.
    """

    def __init__(self, program: Awaitable[T]) -> None:
        super().__init__()
        self._asked: dict[Any, None] = {}
        self._withdrawn: dict[Any, None] = {}
        self.main: Handle[T] = self.launch(program, context_with(_HAND_OUT), lambda _: None)

    @property
    def finished(self) -> bool:
        return not self.tasks

    def run(self) -> tuple[list[TaskToken], list[TaskToken]]:
        """Run until every branch waits. Returns the tokens newly asked for, and those newly cancelled.

        A cancelled token still needs settling: with `CancelledError`, or with its real outcome.
        """
        while self.ready:
            self.run_ready()
        asked, withdrawn = list(self._asked), [token for token in self._withdrawn if not token.settled]
        self._asked.clear()
        self._withdrawn.clear()
        return asked, withdrawn

    def begin(self, token: Token) -> None:
        token.owner = self
        self._asked[token] = None

    def withdraw(self, token: Token) -> None:
        if token in self._asked:  # Nobody has seen it yet.
            del self._asked[token]
            token.settle(None, CancelledError())
        else:
            self._withdrawn[token] = None
