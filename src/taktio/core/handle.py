"""A started program, as seen from outside."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Callable, Generator
from contextvars import ContextVar
from types import GenericAlias
from typing import Any, Generic, TypeVar

from taktio.core.fiber import running
from taktio.core.parking import Waiters

T_co = TypeVar("T_co", covariant=True)

# Set only in children that asyncio or trio runs; taktio's own scheduler knows its current task.
HOSTED_BRANCH: ContextVar[Handle[Any] | None] = ContextVar("taktio.branch", default=None)


class Handle(Generic[T_co]):
    """A running program. Await it for its result, or ask with the methods of an asyncio task."""

    __slots__ = (
        "__weakref__",
        "_children",
        "_done",
        "_error",
        "_index",
        "_joiners",
        "_observer",
        "_value",
        "parent",
    )

    @classmethod
    def __class_getitem__(cls, result: Any) -> Any:
        return GenericAlias(cls, result)  # The compiled class has no Generic base.

    def __init__(self, parent: Handle[Any] | None, observer: Callable[[Handle[Any]], None]) -> None:
        self._observer: Any = observer
        self._done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._joiners: Waiters | None = None
        self._children = 0
        self._move_to(parent)

    def _move_to(self, parent: Handle[Any] | None) -> None:
        self.parent = parent
        self._index = 0 if self.parent is None else self.parent._count_child()

    def _count_child(self) -> int:
        self._children += 1
        return self._children - 1

    @property
    def path(self) -> tuple[int, ...]:
        """Which child of which child this is, counted in starting order from its first ancestor."""
        path = []
        branch: Handle[Any] = self
        while branch.parent is not None:
            path.append(branch._index)
            branch = branch.parent
        return tuple(reversed(path))

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return isinstance(self._error, CancelledError)

    def exception(self) -> BaseException | None:
        if not self._done:
            raise RuntimeError("the program has not finished; await its handle, or run its loop, first")
        return self._error

    def result(self) -> T_co:
        error = self.exception()
        if error is not None:
            raise error
        return self._value  # type: ignore[no-any-return]

    def cancel(self) -> None:
        """Raise `asyncio.CancelledError` in the program, once, at its await."""
        raise NotImplementedError

    def finish(self, value: Any, error: BaseException | None) -> None:
        self._done = True
        self._value = value
        self._error = error
        observer, self._observer = self._observer, None
        observer(self)
        if self._joiners is not None:
            self._joiners.wake_all()

    def __await__(self) -> Generator[Any, Any, T_co]:
        if not self._done:
            if self._joiners is None:
                self._joiners = Waiters()
            yield from self._joiners.__await__()
        return self.result()


def current_branch() -> Handle[Any] | None:
    """The handle of the running program. None in a plain asyncio or trio task."""
    scheduler = running()
    return HOSTED_BRANCH.get() if scheduler is None else scheduler.current
