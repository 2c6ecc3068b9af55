"""A loop that its owner turns."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Self, TypeVar

from taktio.backends.choice import open_backend
from taktio.core.backend import Backend
from taktio.core.loop import LONGEST_WAIT_SECONDS, Proactor
from taktio.core.op import Op
from taktio.core.programs import check_program, discard
from taktio.core.scheduler import Handle
from taktio.core.subscription import Subscription, check_subscription, goes_to_backend
from taktio.hosts.blocking import Exec, drive
from taktio.hosts.generators import AsyncGenerators
from taktio.hosts.interrupts import Interrupts, pass_on_interrupt
from taktio.hosts.loops import BackendChoice

T = TypeVar("T")


class Loop:
    """A loop that you turn: submit programs, then `poll` or `run`. It belongs to the thread that made it.

    Args:
        backend: A name, as for `Exec`, of a backend to open and close with the loop; or a `Backend`, which
            stays yours to close.
    """

    def __init__(self, backend: BackendChoice = "auto") -> None:
        self._owns_backend = not isinstance(backend, Backend)
        self._loop = Proactor(backend if isinstance(backend, Backend) else open_backend(backend))
        self._running: dict[Handle[Any], None] = {}
        self._finished: list[Handle[Any]] = []
        self._routes: list[Subscription] = []
        self._generators = AsyncGenerators(self._loop, copy_context(), Exec)
        self._drained = False

    @property
    def pending(self) -> int:
        """How many programs and subscriptions are unfinished."""
        return len(self._running) + len(self._generators.closing) + len(self._live_routes())

    @property
    def failed(self) -> BaseException | None:
        """The `BackendError` that ended this loop, if its backend broke the contract."""
        return self._loop.failed

    def submit(self, program: Awaitable[T]) -> Handle[T]:
        """Run a program up to its first operation. One that has none is done at once."""
        check_program(program)
        try:
            self._check_open()
        except RuntimeError:
            discard(program)
            raise
        with self._turning():
            handle = self._loop.launch(program, copy_context(), self._note_finished)
            if not handle.done():
                self._running[handle] = None
        return handle

    def subscribe(self, op: Op[Any], *, limit: int = 16) -> Subscription:
        """Repeat an operation. As the loop is polled, its `Completion`s collect in a subscription.

        The subscription's `take()` removes and gives those so far, and `cancel()` asks for its end. `done()`
        says whether the last has come, which is the one whose `more` is false.

        Args:
            op: An operation that the backend performs.
            limit: How many untaken results pause the operation.
        """
        check_subscription(op, limit)
        if not goes_to_backend(op):
            raise TypeError(f"subscribe needs an operation that the backend performs, and {op!r} is not one")
        self._check_open()
        self._routes.append(Subscription(self._loop, op, limit))
        return self._routes[-1]

    def poll(self, timeout: float | None = 0) -> list[Handle[Any]]:
        """Turn the loop once, waiting at most `timeout` for work. Gives the programs that have finished."""
        self._check_idle()
        if not self._finished:
            self._check_open()
            if timeout is not None:
                timeout = min(max(0, timeout), LONGEST_WAIT_SECONDS)
            with self._turning():
                self._loop.tick(0 if self._loop.stalled() else timeout)
            if self.failed is not None:
                self._drive()
        return self._take_finished()

    def run(self) -> list[Handle[Any]]:
        """Poll until every program has finished. Gives them in the order that they did."""
        self._check_idle()
        self._check_open()
        self._drive()
        return self._take_finished()

    def drain(self) -> int:
        """Cancel everything, wait for it to unwind, and close the loop. Gives how much was pending."""
        self._check_idle()
        if self._drained:
            return 0
        pending, self._drained = self.pending, True
        try:
            for handle in list(self._running):
                handle.cancel()
            for route in self._routes:
                route._abandon()
            if self.failed is None:
                self._drive()
            while self._live_routes():
                self._loop.tick(None)
        finally:
            self._finished.clear()
            if self._owns_backend:
                self._loop.backend.close()
        return pending

    def fileno(self) -> int | None:
        """To host this in another event loop: `poll` when this is readable, or `patience()` runs out."""
        return self._loop.backend.fileno()

    def patience(self) -> float | None:
        """The seconds until `poll` is due in any case, or None. Ask again after each `submit` and `poll`."""
        return self._loop.patience()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drain()

    def _drive(self) -> None:
        drive(self._loop, self._running, self._generators, lambda: None)

    @contextmanager
    def _turning(self) -> Iterator[None]:
        if self._loop.current is not None:  # One of its own programs is submitting another.
            yield
            return
        with Interrupts(self._loop), self._generators:
            yield
            self._generators.close_dropped()

    def _live_routes(self) -> list[Subscription]:
        self._routes = [route for route in self._routes if not route.done() or route._events]
        return [route for route in self._routes if not route.done()]

    def _note_finished(self, handle: Handle[Any]) -> None:
        pass_on_interrupt(handle)
        if handle in self._running:
            del self._running[handle]
            self._finished.append(handle)

    def _take_finished(self) -> list[Handle[Any]]:
        finished, self._finished = self._finished, []
        return finished

    def _check_open(self) -> None:
        if self.failed is not None:
            raise self.failed
        if self._drained:
            raise RuntimeError("this loop has been drained; make a new one")

    def _check_idle(self) -> None:
        if self._loop.current is not None:
            raise RuntimeError(
                "a program cannot turn the loop that is running it; await what it needs instead"
            )
