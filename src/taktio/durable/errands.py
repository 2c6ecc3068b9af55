"""Work that a loop does for no task, and so for a fraction of a task's cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taktio import Op, Token
from taktio.core.lowlevel import Host, Proactor


class Errand(Token):
    """An operation whose outcome goes to a function."""

    __slots__ = ("_loop", "_then")

    def __init__(self, host: Host, op: Op[Any], then: Callable[[Any, BaseException | None], None]) -> None:
        self._bind(op)
        self._then: Any = then
        self._loop = host.io_loop()
        self._loop.begin(self)
        host.request_tick()

    def cancel(self) -> None:
        """Withdraw the operation, and tell nobody how it ends."""
        self._then = None
        self._loop.withdraw(self)

    def _wake(self) -> None:
        if self._then is not None:
            self._loop.ready.append(self)

    def _resume(self) -> None:
        if self._then is not None:
            self._then(self.value, self.error)


class Soon(Token):
    """Calls a function after the programs that are now ready, once however often it is asked."""

    __slots__ = ("_asked", "_function", "_loop")

    def __init__(self, loop: Proactor, function: Callable[[], None]) -> None:
        self._bind(Op())
        self._loop = loop
        self._function = function
        self._asked = False

    def ask(self) -> None:
        if not self._asked:
            self._asked = True
            self._loop.ready.append(self)

    def _resume(self) -> None:
        self._asked = False
        self._function()
