"""Submitting programs from other threads."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

from taktio.core.groups import TaskGroup
from taktio.core.programs import check_program, discard
from taktio.ops.primitives import Recv

T = TypeVar("T")


class Portal:
    """While its `async with` block is open, any thread may `submit` programs to run beside it.

    Leaving the block waits for those submitted so far; leaving it by an exception cancels them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inbox: deque[tuple[Awaitable[Any], Future[Any]]] = deque()
        self._unfinished: dict[Future[Any], Awaitable[Any]] = {}
        self._notifier: socket.socket | None = None
        self._group = TaskGroup()

    def submit(self, program: Awaitable[T]) -> Future[T]:
        """Start `program` from any thread, and give a `concurrent.futures.Future` of its result.

        Raises:
            RuntimeError: The portal's block is not open.
        """
        check_program(program)
        future: Future[T] = Future()
        with self._lock:
            if self._notifier is None:
                discard(program)
                raise RuntimeError("this Portal is not open; submit while its `async with` block is running")
            self._inbox.append((program, future))
            self._unfinished[future] = program
            with suppress(BlockingIOError):  # It is full, and so readable already.
                self._notifier.send(b"\0")
        return future

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        self._listener, self._notifier = socket.socketpair()
        self._notifier.setblocking(False)
        self._group.create_task(self._listen())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._lock:
            if self._notifier is not None:
                self._notifier.shutdown(socket.SHUT_WR)  # Unlike closing, this works if a fork has a copy.
                self._notifier.close()
            self._notifier = None
        try:
            await self._group.__aexit__(kind, error, traceback)
        except ExceptionGroup as group:
            if group.exceptions != (error,):  # The block's own error needs no wrapping.
                raise
        finally:
            self._listener.close()
            self._inbox.clear()
            while self._unfinished:
                future, program = self._unfinished.popitem()
                discard(program)
                future.cancel()
                future.set_running_or_notify_cancel()

    async def _listen(self) -> None:
        is_open = True
        while is_open:
            is_open = bool(await Recv(self._listener, 4096))
            while self._inbox:
                self._group.create_task(self._run(*self._inbox.popleft()))

    async def _run(self, program: Awaitable[T], future: Future[T]) -> None:
        del self._unfinished[future]
        if not future.set_running_or_notify_cancel():
            discard(program)
            return
        try:
            future.set_result(await program)
        except Exception as error:
            future.set_exception(error)
        except BaseException:
            future.set_exception(CancelledError())
            raise
