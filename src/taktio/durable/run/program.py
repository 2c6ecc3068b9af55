"""The outermost frame of a run's program. Never compiled: `rehearsal` must be able to look through it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any

from taktio import Op
from taktio.core.lowlevel import HANDLERS, Handlers
from taktio.durable.budget import FRAMES
from taktio.durable.denials import DENIALS
from taktio.durable.describe import MATCHED_BY, name_of
from taktio.durable.operations import KEY, SCOPE
from taktio.durable.retry import SERIES

# A child run inherits its parent's context, but replaying it must not touch the parent's accounts.
_APART: dict[ContextVar[Any], Any] = {
    FRAMES: (),
    DENIALS: (),
    SERIES: None,
    KEY: None,
    SCOPE: None,
    MATCHED_BY: None,
}


async def program(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    hand_out: Callable[[Op[Any]], Awaitable[Any]],
    on_error: Callable[[BaseException], None],
) -> Any:
    HANDLERS.set(_HandOut(hand_out))
    for variable, blank in _APART.items():
        if variable.get() is not blank:
            variable.set(blank)
    try:
        called = function(*args)
        if not isawaitable(called):
            raise TypeError(
                f"a run's function must be async, but {name_of(function)} returned {type(called).__name__}; "
                "define it with `async def`, and call plain functions through durable.step"
            )
        return await called
    except BaseException as error:
        on_error(error)
        raise


class _HandOut(Handlers):
    """The end of the chain. It awaits nothing itself, so it can skip the putting in force of outer links."""

    __slots__ = ("serve",)

    def __init__(self, hand_out: Callable[[Op[Any]], Awaitable[Any]]) -> None:
        super().__init__({Op: lambda op: hand_out(op)}, None)  # Agents know our handlers by their module.
        self.serve = hand_out  # type: ignore[assignment,method-assign]
