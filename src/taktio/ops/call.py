"""Calling code that was not written for taktio: on a thread, or on an asyncio loop."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar, overload

from taktio.core.fiber import running
from taktio.core.op import ROOT_HANDLERS, Op, context_with
from taktio.core.programs import discard, running_event_loop
from taktio.ops.primitives import Deliver, Offload
from taktio.ops.threads import InThread, Start, forget, start_thread

T = TypeVar("T")

# Gives the `Start` for a blocking call, if a layer above must know whether that one has begun.
START_OF: ContextVar[Callable[[Call[Any]], Start | None] | None] = ContextVar("taktio.start_of", default=None)


class Call(Op[T]):
    """Call a blocking function on a thread, or an asyncio coroutine function on an asyncio loop.

    That loop is the caller's if it has one, and otherwise one that taktio keeps on a thread. Cancelling
    cancels a coroutine and waits for it; a blocking call cannot be stopped, and is left to finish.

    Args:
        function: A blocking function or a coroutine function.
        *args: Its arguments. Use `functools.partial` for keywords.
    """

    __slots__ = ("args", "function")

    @overload
    def __init__(self, function: Callable[..., Awaitable[T]], *args: Any) -> None: ...
    @overload
    def __init__(self, function: Callable[..., T], *args: Any) -> None: ...
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        if not callable(function):
            raise TypeError(
                f"Call needs a function, got {type(function).__name__}; write Call(f, x), not Call(f(x))"
            )
        self.function = function
        self.args = args

    async def perform(self) -> T:
        context = context_with(ROOT_HANDLERS.get())
        if iscoroutinefunction(self.function):
            result = self.function(*self.args)
        else:
            start = None if (start_of := START_OF.get()) is None else start_of(self)
            result = await InThread(
                context.copy().run, self.function, *self.args, abandon=forget, start=start
            )
        if not isawaitable(result):
            return result  # type: ignore[no-any-return]
        if running() is None and running_event_loop() is not None:
            return await result  # type: ignore[no-any-return]
        try:
            return await OnAsyncio(result, context, _background_loop.get)  # type: ignore[no-any-return]
        finally:
            discard(result)  # It may have been cancelled before it began.

    def __repr__(self) -> str:
        return f"Call({getattr(self.function, '__qualname__', type(self.function).__name__)})"


class OnAsyncio(Offload):
    """Await something on the event loop that `loop` gives, which another thread runs."""

    __slots__ = ("_awaitable", "_context", "_loop")

    def __init__(
        self, awaitable: Awaitable[Any], context: Context, loop: Callable[[], asyncio.AbstractEventLoop]
    ) -> None:
        self._awaitable = awaitable
        self._context = context
        self._loop = loop

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        loop = self._loop()
        tasks: list[asyncio.Task[Any]] = []

        def report(task: asyncio.Task[tuple[Any, BaseException | None]]) -> None:
            deliver(*((None, asyncio.CancelledError()) if task.cancelled() else task.result()))

        def start() -> None:
            tasks.append(loop.create_task(self._outcome(), context=self._context))
            tasks[0].add_done_callback(report)

        def stop() -> bool:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            return False

        loop.call_soon_threadsafe(start)
        return stop

    async def _outcome(self) -> tuple[Any, BaseException | None]:
        try:
            return await self._awaitable, None
        except BaseException as error:  # SystemExit out of a task would end the shared loop.
            return None, error


class _BackgroundLoop:
    """One asyncio loop for the whole process, so that clients made in one `Call` work in the next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                try:
                    start_thread(loop.run_forever, "taktio-asyncio")
                except OSError:
                    loop.close()
                    raise
                self._loop = loop
            return self._loop


_background_loop = _BackgroundLoop()
os.register_at_fork(after_in_child=_background_loop.__init__)  # type: ignore[misc]
