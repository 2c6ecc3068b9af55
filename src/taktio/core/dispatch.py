"""Serving operations by non-blocking attempts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from taktio.core.backoff import Backoff
from taktio.core.handlers import handle
from taktio.core.op import Op
from taktio.core.programs import discard

T = TypeVar("T")


class Dispatcher(Protocol):
    """Makes one attempt at one operation, and never waits. A plain function will do as well."""

    def dispatch(self, op: Any, /) -> Any:
        """Return the result, `More(result)`, or `NotImplemented` to pass the operation on.

        Raise `BlockingIOError` to be asked again later, or anything else to fail the operation.
        """


Dispatching = Dispatcher | Callable[[Any], Any]


@dataclass(frozen=True, slots=True)
class More:
    """A dispatcher's result for an operation that has further results to give."""

    value: Any


def attempt_of(dispatcher: Dispatching) -> Callable[[Any], Any]:
    attempt: Any = getattr(dispatcher, "dispatch", dispatcher)
    if not callable(attempt):
        raise TypeError(f"expected a dispatcher with a dispatch(op) method, got {type(dispatcher).__name__}")
    return attempt  # type: ignore[no-any-return]


def dispatched(program: Awaitable[T], dispatcher: Dispatching) -> Awaitable[T]:
    try:
        attempt = attempt_of(dispatcher)
    except TypeError:
        discard(program)
        raise

    async def serve(op: Op[Any]) -> Any:
        backoff = None
        while True:
            try:
                result = attempt(op)
                break
            except BlockingIOError:
                backoff = backoff or Backoff()
            await backoff.wait()
        if result is NotImplemented:
            return await op
        return result.value if isinstance(result, More) else result

    return handle(program, {Op: serve})
