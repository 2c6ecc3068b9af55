"""Intercepting operations.

The handlers in force form a chain in a context variable, so a program's children inherit them on
every host. A handler runs in the task that awaited the operation, with only the outer part of the
chain in force: what it awaits, the operation itself included, goes outward.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, TypeVar

from taktio.core.op import HANDLERS, Op
from taktio.core.programs import check_program, discard

T = TypeVar("T")
Handler = Callable[[Any], Any]


class Handlers:
    """One link of the chain."""

    __slots__ = ("_by_class", "_table", "outer")

    def __init__(self, table: Mapping[Any, Handler], outer: Handlers | None) -> None:
        for kind, handler in table.items():
            if not (isinstance(kind, type) and issubclass(kind, Op) and callable(handler)):
                raise TypeError(
                    f"handlers must map Op classes to functions, but {kind!r} maps to {handler!r}"
                )
        self._table = dict(table)
        self._by_class: dict[type, Handler | None] = {}
        self.outer = outer

    def find(self, kind: type) -> tuple[Handler, Handlers | None] | None:
        """The innermost handler for this class of operation, and the chain outside it."""
        link: Handlers | None = self
        while link is not None:
            if kind not in link._by_class:
                link._by_class[kind] = next((link._table[b] for b in kind.__mro__ if b in link._table), None)
            if (handler := link._by_class[kind]) is not None:
                return handler, link.outer
            link = link.outer
        return None

    def serve(self, op: Op[Any]) -> Awaitable[Any] | None:
        found = self.find(type(op))
        return None if found is None else _under(found[1], found[0], op)

    def retire(self) -> None:
        """Stop intercepting: an asyncio task started under `handle` may outlive it."""
        self._table.clear()
        self._by_class.clear()


class Bound:
    """Gives a context variable a value within a `with` block."""

    __slots__ = ("_restore",)

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._restore = variable.set(value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        try:  # noqa: SIM105  `suppress` would be most of the cost.
            self._restore.var.reset(self._restore)
        except ValueError:  # The garbage collector closes a coroutine in some other context.
            pass


async def _under(chain: Handlers | None, function: Handler, argument: Any) -> Any:
    with Bound(HANDLERS, chain):
        result = function(argument)
        return await result if isawaitable(result) else result


async def handle(program: Awaitable[T], handlers: Mapping[Any, Handler]) -> T:
    """Run `program`, and its children, with some operations intercepted.

    Args:
        program: A coroutine, an operation or an Expr.
        handlers: Plain or async functions, by class of operation (`Op` itself for all). What one returns
            or raises is the result of the program's await; `return await op` forwards it.
    """
    check_program(program)
    try:
        link = Handlers(handlers, HANDLERS.get())
    except Exception:
        discard(program)
        raise
    try:
        return await _under(link, _itself, program)  # type: ignore[no-any-return]
    finally:
        link.retire()


def _itself(program: Awaitable[T]) -> Awaitable[T]:
    return program
