"""Where a higher layer can stand between the httpx clients and transports and the network."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from taktio.core.lowlevel import Bound, called, unsuspended

# Answers a request in place of a transport, given httpx or httpx2, that library's request, what the transport
# would have done with it, and whether that blocks. If it does, the interceptor must not suspend either.
Interceptor = Callable[[ModuleType, Any, Callable[[Any], Awaitable[Any]], bool], Coroutine[Any, Any, Any]]

INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("taktio.http.interceptor", default=None)


async def intercept(interceptor: Interceptor, library: ModuleType, request: Any, send: Any) -> Any:
    with Bound(INTERCEPTOR, None):  # One transport may wrap another, and a request is offered once.
        return await interceptor(library, request, send, False)


def intercept_blocking(interceptor: Interceptor, library: ModuleType, request: Any, send: Any) -> Any:
    with Bound(INTERCEPTOR, None):
        return unsuspended(interceptor(library, request, partial(called, send), True))
