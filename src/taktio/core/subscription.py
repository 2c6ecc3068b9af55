"""Operations that complete many times.

A route keeps one token in flight. A backend that can (multishot) completes it again and again;
with any other, the route submits a new one after each result. When `limit` results lie untaken
the route stops asking, so the rest wait in the kernel, where they hold the sender back.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from typing import Any, Generic, Self, TypeVar

from taktio.core.backend import Completion
from taktio.core.groups import shield
from taktio.core.op import Host, Op, Waiters, current_host, is_handled
from taktio.core.token import Token


class _RouteToken(Token):
    __slots__ = ("route",)

    def __init__(self, route: Subscription) -> None:
        self._bind(route.op)
        self.repeats = True
        self.route = route

    def _progress(self, value: Any, error: BaseException | None) -> None:
        self.route._receive(self, value, error, alive=True)

    def _wake(self) -> None:
        self.route._receive(self, self.value, self.error, alive=False)


class Subscription:
    """A subscription on a loop. Its events are `Completion`s; the last has `more` false."""

    def __init__(self, host: Host, op: Op[Any], limit: int) -> None:
        self.op = op
        self._host = host
        self._limit = limit
        self._events: deque[Completion] = deque()
        self._changed = Waiters()
        self._token: Token | None = None
        self._cancelled = False
        self._abandoned = False
        self._ended = False
        self._arm()

    def done(self) -> bool:
        """Whether the last event has arrived. It may not have been taken yet."""
        return self._ended

    def take(self, most: int | None = None) -> list[Completion]:
        """Remove and return the events so far, oldest first."""
        count = len(self._events) if most is None else min(most, len(self._events))
        events = [self._events.popleft() for _ in range(count)]
        if len(self._events) <= self._limit // 2:
            self._arm()
        return events

    def cancel(self) -> None:
        """Ask for the end. Events keep coming until the last, whose error is `CancelledError`."""
        self._cancelled = True
        if self._token is not None:
            self._pause(self._token)
        elif not self._ended:
            self._end(Completion(_RouteToken(self), error=CancelledError()))

    def _abandon(self) -> None:
        """Cancel, and take back every result that was not taken, so that none is lost."""
        self._abandoned = True
        self.cancel()
        if self._ended:
            self._undo_events()

    def _arm(self) -> None:
        if self._token is None and not self._ended:
            self._token = _RouteToken(self)
            self._host.io_loop().begin(self._token)
            self._host.request_tick()

    def _pause(self, token: Token) -> None:
        self._host.io_loop().withdraw(token)
        self._host.request_tick()

    def _receive(self, token: Token, value: Any, error: BaseException | None, *, alive: bool) -> None:
        if not alive:
            self._token = None
        if not isinstance(error, CancelledError):
            if not alive and (error is not None or self.op.ends_stream(value)):
                self._end(Completion(token, value, error=error))
                return
            self._events.append(Completion(token, value, error=error, more=True))
            self._changed.wake_all()
        full = len(self._events) >= self._limit
        if alive:
            if full:
                self._pause(token)
        elif self._cancelled:
            self._end(Completion(token, error=CancelledError()))
        elif not full:
            self._arm()

    def _end(self, last: Completion) -> None:
        self._ended = True
        self._events.append(last)
        if self._abandoned:
            self._undo_events()
        self._changed.wake_all()

    def _undo_events(self) -> None:
        while self._events:
            event = self._events.pop()  # Newest first: each goes back in front of the one before.
            if event.error is None:
                self.op.undo(event.value)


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

    Args:
        op: The operation to repeat, such as `ops.Recv`, `ops.Read` or `ops.Accept`.
        limit: How many untaken results pause the operation.
    """

    def __init__(self, op: Op[T], *, limit: int = 16) -> None:
        check_subscription(op, limit)
        self._op = op
        self._limit = limit
        self._route: Subscription | None = None
        self._over = False

    async def __aenter__(self) -> Self:
        if self._route is None and goes_to_backend(self._op) and not is_handled(self._op):
            self._route = Subscription(current_host(), self._op, self._limit)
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

    async def _next_event(self, route: Subscription) -> T:
        while not (events := route.take(1)):
            if route.done():
                self._over = True
                raise StopAsyncIteration
            await route._changed
        if events[0].error is not None:
            raise events[0].error
        return events[0].value  # type: ignore[no-any-return]


async def _until_done(route: Subscription) -> None:
    while not route.done():
        await route._changed
