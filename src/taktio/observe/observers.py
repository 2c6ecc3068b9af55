"""The handler under the token log and the spans.

A handler that forwards an operation does not see the operations that it is made of. So when no outer
handler wants one, this handler performs it itself, with every observer in force put back around it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

from taktio import Op, handle
from taktio.core.lowlevel import Bound, Primitive, is_handled
from taktio.observe.describing import (
    Attributes,
    describe,
    describe_error,
    describe_result,
    is_cancellation,
    plain_attributes,
)

__all__ = ["on_behalf_of", "section"]

T = TypeVar("T")


class Observer(Protocol):
    def begin(self, about: Attributes, parent: Any) -> Any:
        """Note a start, inside what an earlier call returned `parent` for. Return None to pass."""

    def end(self, begun: Any, outcome: Attributes, error: BaseException | None) -> None: ...

    def rejoin(self, begun: Any) -> None:
        """The rest of this task is part of something that was begun in another."""


# Each observer in force, and the innermost thing that it has begun in this task.
_PARENTS: ContextVar[Mapping[Observer, Any] | None] = ContextVar("taktio.observers", default=None)
_UNOBSERVED = nullcontext()


class _Interval:
    """From the start of an operation or a section to its end."""

    __slots__ = ("_about", "_begun", "_observers", "_parents", "outcome")

    def __init__(self, observers: Iterable[Observer], about: Attributes) -> None:
        self._observers = observers
        self._about = about
        self.outcome: Attributes = {}

    def __enter__(self) -> None:
        parents = _PARENTS.get() or {}
        self._begun = {
            observer: begun
            for observer in self._observers
            if (begun := observer.begin(self._about, parents.get(observer))) is not None
        }
        self._parents = Bound(_PARENTS, {**parents, **self._begun})

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._parents.__exit__()
        if error is not None and not is_cancellation(error):
            self.outcome = describe_error(error)
        for observer, begun in reversed(self._begun.items()):
            observer.end(begun, self.outcome, error)


async def observed(program: Awaitable[T], observer: Observer, name: str | None = None) -> T:
    name = name or getattr(program, "__name__", "program")
    with _Interval([observer], plain_attributes({"name": name, "kind": "program"})):
        return await handle(program, {Op: partial(_serve, [observer])})


async def _serve(observers: Iterable[Observer], op: Op[T]) -> T:
    interval = _Interval(observers, describe(op))
    with interval:
        if isinstance(op, Primitive) or is_handled(op):
            result: T = await op
        else:
            result = await handle(_performed(op), {Op: partial(_serve, _PARENTS.get() or ())})
        interval.outcome = describe_result(op, result)
        return result


async def _performed(op: Op[T]) -> T:
    return await op.perform()


def on_behalf_of(requester: Context) -> None:
    """For a task that performs another's operation, as a journal's do: take its place among the sections."""
    if (ours := _PARENTS.get()) is not None:
        theirs = requester.get(_PARENTS) or {}
        parents = {observer: theirs.get(observer, begun) for observer, begun in ours.items()}
        _PARENTS.set(parents)
        for observer, begun in parents.items():
            observer.rejoin(begun)


def section(name: str, *, attributes: Mapping[str, Any] | None = None) -> AbstractContextManager[None]:
    """`with section("plan"):` groups the operations inside it. It is not an operation itself.

    Args:
        name: What logs and spans call it.
        attributes: Further texts and numbers to record with it.
    """
    observers = _PARENTS.get()
    if observers is None:
        return _UNOBSERVED
    return _Interval(
        observers, plain_attributes({**(attributes or {}), "name": name or "section", "kind": "section"})
    )
