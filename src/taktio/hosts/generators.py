"""Closing the async generators that programs abandon, so that their `finally` blocks may await.

One that is still referred to is not abandoned: it may be iterated by one `Exec` after another.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any
from weakref import WeakSet

from taktio.core.fiber import running
from taktio.core.loop import Proactor
from taktio.core.scheduler import Handle
from taktio.hosts.interrupts import pass_on_interrupt

Run = Callable[[Awaitable[None]], object]


class AsyncGenerators:
    """Python's hooks for async generators, in force inside a `with` block that turns `loop`.

    Clean-up runs in a copy of `context` if no program dropped the generator, and through `run` if it
    is dropped after the block.
    """

    __slots__ = ("_context", "_loop", "_outer", "_run", "_started", "closing", "dropped")

    def __init__(self, loop: Proactor, context: Context, run: Run) -> None:
        self._loop = loop
        self._context = context
        self._run = run
        self._outer: Any = None
        self._started: WeakSet[Any] | None = None
        self.dropped: list[tuple[AsyncGenerator[Any], Context]] = []
        self.closing: set[Handle[Any]] = set()

    def __enter__(self) -> None:
        self._outer = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._note_start, self._note_drop)

    def __exit__(self, *_: object) -> None:
        outer, self._outer = self._outer, None
        sys.set_asyncgen_hooks(*outer)

    def close_dropped(self) -> None:
        while self.dropped:
            generator, context = self.dropped.pop(0)
            task = self._loop.launch(_close(generator), context, self._note_closed)
            if not task.done():
                self.closing.add(task)

    def sweep(self, roots: Iterable[Handle[Any]], *, stopped: bool) -> bool:
        """Every program has ended. Says whether that has left generators to close."""
        if self._started is not None and not self.dropped:
            started, self._started = self._started, None
            if stopped or any(root.exception() for root in roots):  # A traceback refers to its frames' own.
                self.dropped += [(each, self._context.copy()) for each in _unfinished(started)]
            elif _unfinished(started):
                import gc  # Built in, so this needs no descriptor.

                gc.collect()  # Some may be referred to by a cycle alone.
                for generator in _unfinished(started):
                    _kept.add(generator)
                    atexit.unregister(_close_kept)
                    atexit.register(_close_kept, self._run)
        return bool(self.dropped)

    def _note_closed(self, task: Handle[Any]) -> None:
        self.closing.discard(task)
        pass_on_interrupt(task)

    def _note_start(self, generator: AsyncGenerator[Any]) -> None:
        if running() is self._loop:
            if self._started is None:
                self._started = WeakSet()
            self._started.add(generator)

    def _note_drop(self, generator: AsyncGenerator[Any]) -> None:
        """The last reference went, on any thread and at any time."""
        scheduler, finalizer = running(), sys.get_asyncgen_hooks().finalizer
        if sys.is_finalizing() or not (scheduler is None or isinstance(scheduler, Proactor)):
            with suppress(StopIteration):  # A stepped program's clean-up must not reach a backend unseen.
                generator.aclose().send(None)
                raise RuntimeError(f"{generator!r} awaits as it closes; use it with contextlib.aclosing")
        elif self._outer is not None:
            self.dropped.append(
                (generator, copy_context() if scheduler is self._loop else self._context.copy())
            )
            if scheduler is not self._loop and (fd := self._loop.backend.wakeup_fd()) is not None:
                with suppress(BlockingIOError):
                    os.write(fd, b"\0")
        elif finalizer is not None:
            finalizer(generator)
        else:
            self._run(_close(generator))


async def _close(generator: AsyncGenerator[Any]) -> None:
    try:
        await generator.aclose()
    except Exception:
        logging.getLogger("taktio").exception("an abandoned async generator failed as it closed")


def _unfinished(generators: Iterable[Any]) -> list[Any]:
    return [each for each in generators if each.ag_frame is not None and not each.ag_running]


_kept: WeakSet[Any] = WeakSet()  # Those that have outlived the `Exec` that started them.


def _close_kept(run: Run) -> None:
    for generator in _unfinished(_kept):
        run(_close(generator))


os.register_at_fork(after_in_child=_kept.clear)
