"""Waiting for another task instead of for a backend."""

from __future__ import annotations

from asyncio import CancelledError
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import Any

from taktio.core.host import current_host
from taktio.core.op import Op
from taktio.core.token import Token


class Waiters(Op[None]):
    """Tasks parked by awaiting this, first come first served. Handlers never see the wait.

    `give_back` is called for a task that was woken, and then cancelled before it could run.
    """

    __slots__ = ("_give_back", "_tokens")

    def __init__(self, give_back: Callable[[], None] | None = None) -> None:
        self._tokens: OrderedDict[Token, None] = OrderedDict()
        self._give_back = give_back

    def __len__(self) -> int:
        return len(self._tokens)

    def __await__(self) -> Generator[Any, Any, None]:
        token = current_host().token(self)
        token.owner = self
        self._tokens[token] = None
        return token.wait()  # type: ignore[no-any-return]

    def wake_one(self) -> None:
        self._tokens.popitem(last=False)[0].settle(None, None)

    def wake_all(self, error: Callable[[], BaseException] | None = None) -> None:
        while self._tokens:
            self._tokens.popitem(last=False)[0].settle(None, error and error())

    def withdraw(self, token: Token) -> None:
        del self._tokens[token]
        token.settle(None, CancelledError())

    def undo(self, result: None) -> bool:
        if self._give_back is not None:
            self._give_back()
        return True
