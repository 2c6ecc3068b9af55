"""Operations: descriptions of work, which programs await."""

from __future__ import annotations

from collections.abc import Awaitable, Generator
from contextvars import ContextVar
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from taktio.core.fiber import lookup, running
from taktio.core.host import current_host

if TYPE_CHECKING:
    from taktio.core.handlers import Handlers

T_co = TypeVar("T_co", covariant=True)

HANDLERS: ContextVar[Handlers | None] = ContextVar("taktio.handlers", default=None)
_HANDLERS = HANDLERS  # A C variable once compiled.


class Op(Generic[T_co]):
    """An operation whose result is a `T`. Building one does nothing; each await performs it anew.

    An awaited operation goes to the innermost handler that wants it, and otherwise to `perform`.
    """

    __slots__ = ()

    @classmethod
    def __class_getitem__(cls, result: Any) -> Any:
        return GenericAlias(cls, result)  # The compiled class has no Generic base.

    def perform(self) -> Awaitable[T_co]:
        """Do the work. Override it to build an operation from others; by default the backend does it."""
        return Submission(self)

    def undo(self, result: Any) -> bool:
        """Take back a result that its program, being cancelled, will not get. False if that cannot be."""
        return False

    def ends_stream(self, result: Any) -> bool:
        """Whether `result` says that a subscription to this operation is over, as end-of-file does."""
        return False

    def __getstate__(self) -> object:
        return object.__getstate__(
            self
        )  # Python will not copy an extension type's subclass unless it says so.

    def _unhandled(self) -> Any:
        return self.perform().__await__()

    def _offer_to(self, handlers: Handlers) -> Any:
        served = handlers.serve(self)
        return self._unhandled() if served is None else served.__await__()

    def __await__(self) -> Generator[Any, Any, T_co]:
        handlers = lookup(_HANDLERS)
        return self._unhandled() if handlers is None else self._offer_to(handlers)  # type: ignore[no-any-return]


class Primitive(Op[T_co]):
    """An operation that every backend performs, and that takes the short way there."""

    __slots__ = ()

    def _unhandled(self) -> Any:
        scheduler = running()
        return current_host().suspend(self) if scheduler is None else scheduler.suspend(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._fields()), ()

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in getattr(self, "__match_args__", ())}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(_brief, self._fields().values()))})"


class Submission:
    """Awaiting this hands an operation to the host as it is, past handlers and `perform`."""

    __slots__ = ("op",)

    def __init__(self, op: Op[Any]) -> None:
        self.op = op

    def __await__(self) -> Generator[Any, Any, Any]:
        return current_host().suspend(self.op)  # type: ignore[no-any-return]


def _brief(field: object) -> str:
    # Payloads may hold keys, and a repr ends up in logs.
    return f"<{len(field)} bytes>" if isinstance(field, bytes) else repr(field)


def unhandled(op: object) -> NotImplementedError:
    name = type(op).__name__
    return NotImplementedError(
        f"nothing handles the operation {name}; serve it with taktio.handle(program, {{{name}: ...}}) "
        f"or Exec(program, dispatcher=...), or give {name} a perform() method"
    )
