"""Event, lock, semaphore and channel, for the programs of one thread on any host.

Waiters are served in order, and one that is cancelled takes nothing with it. A long run of awaits
that need not wait yields now and then, so that a loop over them can be timed out.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, Self, TypeVar

from taktio.core.op import Waiters, must_yield, next_tick

T = TypeVar("T")


class Event:
    """A flag that starts clear and, once set, stays set."""

    def __init__(self) -> None:
        self._set = False
        self._waiters = Waiters()

    def is_set(self) -> bool:
        """Whether `set` has been called."""
        return self._set

    def set(self) -> None:
        """Set the flag, and wake every program that waits for it."""
        self._set = True
        self._waiters.wake_all()

    async def wait(self) -> None:
        """Wait until the flag is set."""
        if not self._set:
            await self._waiters
        elif must_yield():
            await next_tick()


class Semaphore:
    """Lets `permits` programs at a time into an `async with` block."""

    def __init__(self, permits: int) -> None:
        if permits < 0:
            raise ValueError(f"permits must be zero or more, not {permits}")
        self._free = permits
        self._waiters = Waiters(give_back=self.release)

    def locked(self) -> bool:
        """Whether `acquire` would have to wait."""
        return not self._free

    async def acquire(self) -> None:
        """Take a permit, waiting in line for one. A cancelled call takes none."""
        if not self._free:
            await self._waiters
            return
        self._free -= 1
        if must_yield():
            try:
                await next_tick()  # With the permit in hand, so that nobody can jump the queue.
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Give a permit back, to the program that has waited longest if there is one."""
        if self._waiters:
            self._waiters.wake_one()  # The permit goes straight to it, so nobody can jump the queue.
        else:
            self._free += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


class Lock(Semaphore):
    """Lets one program at a time into an `async with` block. It is not re-entrant."""

    def __init__(self) -> None:
        super().__init__(1)

    def release(self) -> None:
        """Let the next program in. Raises `RuntimeError` if the lock is not held."""
        if not self.locked():
            raise RuntimeError("this lock is not held; release it once for each acquire")
        super().release()


class ChannelClosed(Exception):
    """A send on a closed channel, or a receive on one that is closed and empty."""


class Channel(Generic[T]):
    """A queue of at most `capacity` items: senders wait while it is full."""

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, not {capacity}")
        self._queue: deque[T] = deque()
        self._spaces = Semaphore(capacity)
        self._items = Semaphore(0)
        self._closed = False

    async def send(self, item: T) -> None:
        """Queue `item`. If this raises, for any reason, it was not queued."""
        if not self._closed:
            await self._spaces.acquire()
        elif must_yield():
            await next_tick()
        if self._closed:
            raise _closed()
        self._queue.append(item)
        self._items.release()

    async def receive(self) -> T:
        """Take the oldest item, waiting for one. A cancelled call takes none.

        Raises:
            ChannelClosed: The channel is closed and empty.
        """
        if self._closed and self._items.locked():
            if must_yield():
                await next_tick()
            raise _closed()
        await self._items.acquire()
        self._spaces.release()
        return self._queue.popleft()

    def close(self) -> None:
        """Refuse further sends. What is queued can still be received."""
        self._closed = True
        self._spaces._waiters.wake_all(_closed)
        self._items._waiters.wake_all(_closed)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except ChannelClosed:
            raise StopAsyncIteration from None


def _closed() -> ChannelClosed:
    return ChannelClosed("the channel has been closed")
