"""Connections kept for reuse.

Each thread has its own part of a pool, so nothing here locks. An idle connection has no operation in
flight and belongs to no loop: it serves the next `Exec` or `asyncio.run` as well as the last.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict, defaultdict, deque
from time import monotonic
from typing import Self
from weakref import WeakSet

from taktio import timeout
from taktio.core.lowlevel import Waiters, duration
from taktio.http import urls
from taktio.http.connection import HttpConnection
from taktio.http.dialing import Cert, Dialer, Verify, make_context, system_context
from taktio.http.errors import timed_out
from taktio.http.urls import Origin


class Pool:
    """Connections, and how to make them. The limits are for each thread that uses it.

    Args:
        max_connections: The most that are open at once. Further requests wait their turn.
        max_idle: The most that are kept for reuse.
        idle_seconds: How long one is kept.
        verify: True for the system's CAs, a CA file or folder, an `ssl.SSLContext`, or False.
        cert: A client certificate: a PEM file, `(certificate, key)` or `(certificate, key, password)`.
        proxy: The URL of an http or https proxy, with `user:password@` if it needs one.
        trust_env: Whether, without `proxy`, the usual environment variables name one.
    """

    def __init__(
        self,
        *,
        max_connections: int = 10_000,
        max_idle: int = 1_000,
        idle_seconds: float = 4.0,  # Many servers hang up after five, and a POST must not meet that moment.
        verify: Verify = True,
        cert: Cert | None = None,
        proxy: str | None = None,
        trust_env: bool = True,
    ) -> None:
        if max_connections < 1 or max_idle < 0:
            raise ValueError(
                f"max_connections must be at least 1 and max_idle at least 0, "
                f"not {max_connections} and {max_idle}"
            )
        self._limits = max_connections, max_idle, duration(idle_seconds, "idle_seconds")
        context = None if verify is True and cert is None else make_context(verify, cert)
        self._dialer = Dialer(
            system_context if context is None else lambda: context,
            urls.parse_proxy(proxy, "proxy=") if proxy else None,
            trust_env,
        )
        self._local = threading.local()

    def close(self) -> None:
        """Close the idle connections now, and the others as their requests end. The pool stays usable."""
        self._local_pool().close()
        self._local = threading.local()  # Which drops, and so closes, the other threads' parts.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _local_pool(self) -> LocalPool:
        pool: LocalPool | None = getattr(self._local, "pool", None)
        if pool is None or pool.thread is None:
            pool = self._local.pool = LocalPool(self._dialer, *self._limits)
        return pool


class LocalPool:
    """One thread's part of a pool. A request holds a slot from before it has a connection until after."""

    def __init__(self, dialer: Dialer, max_connections: int, max_idle: int, idle_seconds: float) -> None:
        self.dialer = dialer
        self.thread: int | None = threading.get_ident()  # None in the child of a fork.
        self._max_idle = max_idle
        self._idle_seconds = idle_seconds
        self._free = max_connections
        self._freed_by_other_threads: deque[None] = deque()
        # Both are oldest first, so the oldest of all is also the first of its origin.
        self._idle: OrderedDict[HttpConnection, None] = OrderedDict()
        self._by_origin: dict[Origin, deque[HttpConnection]] = defaultdict(deque)
        self._waiters: Waiters | None = None
        _local_pools.add(self)

    def is_local(self) -> bool:
        """Whether the caller may touch its connections."""
        return self.thread == threading.get_ident()

    def claim_nowait(self) -> bool:
        while self._freed_by_other_threads:
            self._freed_by_other_threads.pop()
            self._free_slot()
        if not self._free:
            return False
        self._free -= 1
        return True

    async def claim(self, seconds: float | None, origin: Origin) -> None:
        """Wait for a slot, after `claim_nowait` has failed."""
        if self._waiters is None:
            self._waiters = Waiters(give_back=self._free_slot)
        try:
            async with timeout(seconds):
                await self._waiters
        except TimeoutError:
            raise timed_out("pool", origin, seconds) from None

    def _free_slot(self) -> None:
        if self._waiters:
            self._waiters.wake_one()
        else:
            self._free += 1
            self._waiters = None  # It refers back to us, and would put off `__del__`.

    def take(self, origin: Origin) -> HttpConnection | None:
        """The newest idle connection that is still good."""
        idle, now = self._idle, monotonic()
        while idle and next(iter(idle)).expires <= now:
            self._close_oldest()
        connections = self._by_origin.get(origin)
        while connections:
            connection = connections.pop()
            del idle[connection]
            if not connection.stale():
                return connection
            connection.close()
        return None

    def release(self, connection: HttpConnection | None, keep: bool) -> None:
        """Free a slot, and keep or close its connection. The garbage collector may call it on any thread."""
        local = self.is_local()
        if connection is not None:
            if keep and local:
                self._keep(connection)
            else:
                connection.close()
        if local:
            self._free_slot()
        else:
            self._freed_by_other_threads.append(None)  # The next request collects it.

    def _keep(self, connection: HttpConnection) -> None:
        connection.detach()
        connection.expires = monotonic() + self._idle_seconds
        self._idle[connection] = None
        self._by_origin[connection.origin].append(connection)
        if len(self._idle) > self._max_idle:
            self._close_oldest()

    def make_room(self) -> None:
        """Before dialing: idle connections count against the limit too."""
        if len(self._idle) > self._free:
            self._close_oldest()
        if len(self._by_origin) > 2 * len(self._idle) + 64:  # A busy origin's queue is often empty, and kept.
            self._by_origin = defaultdict(deque, [each for each in self._by_origin.items() if each[1]])

    def close(self) -> None:
        self._max_idle = 0
        while self._idle:
            self._close_oldest()

    __del__ = close

    def _close_oldest(self) -> None:
        connection = self._idle.popitem(last=False)[0]
        self._by_origin[connection.origin].popleft()
        connection.close()


_local_pools: WeakSet[LocalPool] = WeakSet()


def _after_fork() -> None:
    # The sockets are the parent's. Closing our copies says nothing to the server; any other use would.
    for pool in list(_local_pools):
        pool.thread = None
        for connection in pool._idle:
            connection.close()
        pool._idle.clear()


os.register_at_fork(after_in_child=_after_fork)

DEFAULT = Pool()
