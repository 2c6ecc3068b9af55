"""An operation's results as an async iterator."""

from __future__ import annotations

from typing import Generic, Self, TypeVar

from taktio.core.groups import shield
from taktio.core.handlers import is_handled
from taktio.core.host import current_host
from taktio.core.op import Op
from taktio.core.route import Route

T = TypeVar("T")


def check_subscription(op: object, limit: int) -> None:
    if not isinstance(op, Op):
        raise TypeError(
            f"expected an operation to subscribe to, such as ops.Recv(...), got {type(op).__name__}"
        )
    if limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}")


def goes_to_backend(op: Op[object]) -> bool:
    return type(op).perform is Op.perform


class subscribe(Generic[T]):
    """Perform `op` again and again, and iterate over its results until end-of-file or an error.

    Inside `async with` the operation runs ahead of the consumer by about `limit` results, and those
    left over at the end are taken back. Without it, each step of the iteration is one plain await.
    """

    def __init__(self, op: Op[T], *, limit: int = 16) -> None:
        check_subscription(op, limit)
        self._op = op
        self._limit = limit
        self._route: Route | None = None
        self._over = False

    async def __aenter__(self) -> Self:
        if self._route is None and goes_to_backend(self._op) and not is_handled(self._op):
            self._route = Route(current_host(), self._op, self._limit)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._over = True
        if self._route is not None:
            self._route._abandon()
            if not self._route.done():
                await shield(_until_done(self._route))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._over:
            result = await (self._op if self._route is None else self._next_event(self._route))
            if not self._over and not self._op.ends_stream(result):
                return result
        self._over = True
        raise StopAsyncIteration

    async def _next_event(self, route: Route) -> T:
        while not (events := route.take(1)):
            if route.done():
                self._over = True
                raise StopAsyncIteration
            await route._changed
        if events[0].error is not None:
            raise events[0].error
        return events[0].value  # type: ignore[no-any-return]


async def _until_done(route: Route) -> None:
    while not route.done():
        await route._changed
