"""Where a higher layer can stand between the httpx clients and transports and the network."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

__all__ = ["INTERCEPTOR", "Interceptor"]


class Interceptor(Protocol):
    """Answers requests in place of a transport.

    `library` is httpx or httpx2, and requests and responses are its own. `send(request)` does what the
    transport would have done, and gives a response whose body is unread and still encoded.
    """

    async def handle_async_request(
        self, library: ModuleType, request: Any, send: Callable[[Any], Awaitable[Any]]
    ) -> Any: ...

    def handle_request(self, library: ModuleType, request: Any, send: Callable[[Any], Any]) -> Any: ...


INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("taktio.http.interceptor", default=None)


async def intercept(
    interceptor: Interceptor, library: ModuleType, request: Any, send: Callable[[Any], Awaitable[Any]]
) -> Any:
    restore = INTERCEPTOR.set(None)  # One transport may wrap another, and a request is offered once.
    try:
        return await interceptor.handle_async_request(library, request, send)
    finally:
        INTERCEPTOR.reset(restore)


def intercept_blocking(
    interceptor: Interceptor, library: ModuleType, request: Any, send: Callable[[Any], Any]
) -> Any:
    restore = INTERCEPTOR.set(None)
    try:
        return interceptor.handle_request(library, request, send)
    finally:
        INTERCEPTOR.reset(restore)
