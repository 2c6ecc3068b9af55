"""taktio as a guest of asyncio or uvloop.

A token passes for a future, so a task waits on it directly. The event loop watches the backend's
descriptor; one callback then ticks the loop, and runs the woken tasks without queueing them again.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from threading import get_ident
from time import monotonic
from typing import Any, cast
from weakref import finalize

from taktio.core import host_finders
from taktio.core.fiber import wake
from taktio.core.inline import compiled, lookup
from taktio.core.loop import Proactor
from taktio.core.op import Host, Op, Scope, note_hosted_wait
from taktio.core.programs import discard, running_event_loop
from taktio.core.scheduler import CountedScope, Handle
from taktio.core.token import Token
from taktio.hosts.hosted import HostedTask, descriptor_of
from taktio.hosts.interrupts import guard_handlers, release_handlers
from taktio.hosts.loops import CHOSEN, forget_closed_event_loops, in_trio, loop_for, thread

__all__ = ["AsyncioHost"]

_TIMER_RESOLUTION_SECONDS = 0.001  # uvloop rounds to it, and would otherwise wake us early.
_MOVED = (
    "the event loop moved to another thread while this operation was in flight, "
    "and a ring serves one thread; start the task on the thread that will run the loop"
)


class FutureToken(Token):
    """Has just the part of the future protocol that `asyncio.Task` uses."""

    def _attach(self, host: AsyncioHost) -> None:
        self._host = host
        self._asyncio_future_blocking = True
        self._callback: Any = None
        self._cancels = 0

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._host.event_loop

    def add_done_callback(self, callback: Callable[[Any], object], context: Context) -> None:
        self._callback = callback
        self._context = context
        if self.owner is None:
            self._host.loop.begin(self)
            if not self._host.ticking:
                self._host.request_tick()

    def done(self) -> bool:
        return self.settled

    def cancelled(self) -> bool:
        return isinstance(self.error, asyncio.CancelledError)

    def cancel(self, msg: Any = None) -> bool:
        self._cancels += 1
        # anyio repeats its cancellation, with its message, on every tick. Passing each one on would
        # interrupt the very clean-up that the first began.
        if self.cancellation is None or msg is None:
            self.interrupt(asyncio.CancelledError() if msg is None else asyncio.CancelledError(msg))
            self._host.request_tick()
        else:
            self.cancellation.args = (msg,)  # By which anyio's scope will know it for its own.
        return True

    def close(self) -> None:
        self._callback = None
        Token.close(self)

    def _wake(self) -> None:
        host = self._host
        if host.ticking:
            host.loop.ready.append(self)
        else:
            self._call_soon()

    def _resume(self) -> None:
        if self._callback is not None:
            wake(self._host, self._context, self._callback, self._host._done)

    def _call_soon(self) -> None:
        if self._callback is not None and not self._host.event_loop.is_closed():
            self._host.event_loop.call_soon(self._callback, self._host._done, context=self._context)
        else:
            self.interrupt(asyncio.CancelledError())

    def _postpone(self) -> None:
        self._host.cancel_again(self.cancellation, self._cancels)  # type: ignore[arg-type]


def _raise(error: BaseException) -> None:
    raise error


def _cancel_again(task: asyncio.Task[Any], level: int, message: tuple[Any, ...]) -> None:
    """Unless the task has meanwhile left the timeout, or other scope, that cancelled it."""
    if task.cancelling() >= level and task.cancel(*message):
        task.uncancel()


class AsyncioTask(HostedTask):
    def start(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self._task: Any = None
        self._task = event_loop.create_task(self._run())
        self._task.add_done_callback(self._never_started)

    def cancel(self) -> None:
        if not self.done():
            self._task.cancel()

    async def _run(self) -> None:
        if self._task is None:  # An eager task factory: our starter has yet to record us.
            await asyncio.sleep(0)
        value, error = await self.outcome()
        self._task.remove_done_callback(self._never_started)
        self._task = None  # Its context holds this handle, so only the garbage collector could free either.
        self.finish(value, error)

    def _never_started(self, task: object) -> None:
        discard(self.program)
        self.finish(None, asyncio.CancelledError())


class AsyncioHost(Host):
    def __init__(self, event_loop: asyncio.AbstractEventLoop, loop: Proactor) -> None:
        self.event_loop = event_loop
        self.loop = loop
        self.ticking = False
        self.choice: object = None  # The value of CHOSEN that leads here.
        # What a task is woken with. It asks that only for an exception, which `outcome` raises in the
        # coroutine anyway, and it has a short way to ask one of asyncio's own futures.
        self._done: asyncio.Future[None] = asyncio.Future(loop=event_loop)
        self._done.set_result(None)
        self._due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._context = Context()
        self._thread = get_ident()
        self._fd = -1
        self._fd = os.dup(descriptor_of(loop))  # Ours, so that its number is not reused while it is watched.
        self._context.run(event_loop.add_reader, self._fd, reader := self._readable)
        guard_handlers(guard := object())
        finalize(reader, release_handlers, guard).atexit = False  # A loop drops its readers as it closes.

    def token(self, op: Op[Any]) -> Token:
        return self.suspend(op)  # type: ignore[no-any-return]

    def suspend(self, op: Op[Any]) -> Any:
        note_hosted_wait()
        if type(self.loop.spare) is FutureToken:
            token, self.loop.spare = cast(FutureToken, self.loop.spare), None
            token.op = op
        else:
            token = FutureToken.__new__(FutureToken)
            token._bind(op)
        token._attach(self)
        return token

    def _is_chosen(self) -> bool:
        return self.choice is lookup(CHOSEN)

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        child = AsyncioTask(program, observer)
        child.start(self.event_loop)
        return child

    def scope(self) -> Scope:
        return CountedScope(asyncio.current_task())

    def cancel_again(self, cancellation: BaseException, requests: int = 1) -> None:
        task = asyncio.current_task()
        if task is not None:
            level = max(1, task.cancelling() - requests + 1)
            self.event_loop.call_soon(_cancel_again, task, level, cancellation.args)

    def io_loop(self) -> Proactor:
        return self.loop

    def request_tick(self) -> None:
        if not (self._due or self.ticking):
            self._due = True
            self.event_loop.call_soon(self._soon, context=self._context)

    def raise_soon(self, error: BaseException, *, in_taktio: bool) -> bool:
        """Take a signal handler's exception, to raise it between callbacks. False: raise it now."""
        if not asyncio.all_tasks(self.event_loop):  # There is nothing to unwind, and may be no next callback.
            return False
        if isinstance(error, (KeyboardInterrupt, SystemExit)):  # asyncio lets these end the event loop.
            self.event_loop.call_soon_threadsafe(_raise, error)
        elif in_taktio or self.ticking:
            self.event_loop.call_soon_threadsafe(self._fail_a_wait, error)
        else:
            return False
        return True

    def _fail_a_wait(self, error: BaseException) -> None:
        waiting = [token for token in self._tokens() if not token.settled]
        if not waiting:
            raise error
        waiting[0].interrupt(error)
        waiting[0].settle(None, error)
        self.request_tick()

    def detach(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            if not self.event_loop.is_closed():
                self.event_loop.remove_reader(fd)
            os.close(fd)

    def attached(self) -> bool:
        return self._fd >= 0 and self.loop.failed is None

    def retire(self) -> None:
        """Its thread is exiting. The event loop may live on, and be running elsewhere."""
        try:
            self.event_loop.call_soon_threadsafe(self._fail_moved_waits)
        except RuntimeError:  # It is closed.
            self.detach()

    def cancel_leftovers(self) -> None:
        """The event loop was closed with tasks still waiting. Their reads must not take others' bytes."""
        for token in self._tokens():
            token.close()
        self.detach()

    def _tokens(self) -> list[FutureToken]:
        waiting = [getattr(t, "waiter", t) for t in self.loop.outstanding()]  # One may act for another.
        return [t for t in waiting if isinstance(t, FutureToken) and t._host is self]

    def _fail_moved_waits(self) -> None:
        self.detach()
        for token in self._tokens():
            token.settle(None, RuntimeError(_MOVED))

    def __del__(self) -> None:
        if self._fd >= 0 and os is not None:  # Globals are cleared as the interpreter exits.
            os.close(self._fd)

    def _soon(self) -> None:
        self._due = False
        self._tick()

    def _readable(self) -> None:
        if not self._due:
            self._tick()

    def _timed_out(self) -> None:
        self._timer, self._timer_at = None, inf
        self._readable()

    def _tick(self) -> None:
        if get_ident() != self._thread:
            self._fail_moved_waits()
            return
        self.ticking = True
        try:
            self.loop.tick(0)
        finally:
            self.ticking = False
            self._plan(self.loop.patience())

    def _plan(self, patience: float | None) -> None:
        if self.loop.failed is not None:
            self.detach()
        if patience == 0:
            self.request_tick()
        elif patience is not None and monotonic() + patience < self._timer_at - _TIMER_RESOLUTION_SECONDS:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = monotonic() + patience
            delay = max(patience, _TIMER_RESOLUTION_SECONDS)
            self._timer = self.event_loop.call_later(delay, self._timed_out, context=self._context)


def find_host() -> Host | None:
    """Finds, or sets up, the host of a plain asyncio or trio task."""
    chosen = lookup(CHOSEN)
    event_loop = running_event_loop()
    if event_loop is not None:
        host = thread.asyncio_host
        if chosen is None and host is not None and host.event_loop is event_loop and host.attached():
            return host  # type: ignore[no-any-return]
        return _asyncio_host(event_loop, chosen)
    if in_trio():
        from taktio.hosts.on_trio import host_for

        return host_for(_own(chosen))
    return None


def _own(chosen: tuple[Proactor, int] | None) -> Proactor | None:
    """Contexts are copied to other threads, which must keep to their own loops."""
    return chosen[0] if chosen is not None and chosen[1] == get_ident() else None


def _turned_by(event_loop: Any) -> Proactor | None:
    """The proactor of taktio's own event loop, which has set up its host already."""
    return getattr(event_loop, "_taktio_proactor", None)


def _asyncio_host(event_loop: Any, chosen: tuple[Proactor, int] | None) -> AsyncioHost:
    loop = _own(chosen) or _turned_by(event_loop) or loop_for("auto")
    hosts = thread.asyncio_hosts
    for host in hosts:
        if host.event_loop is event_loop and host.loop is loop and (host.attached() or loop.failed):
            break
    else:
        forget_closed_event_loops()
        host = AsyncioHost(event_loop, loop)
        hosts.append(host)
    host.choice = chosen
    if chosen is None:
        thread.asyncio_host = host
    return host  # type: ignore[no-any-return]


host_finders.insert(0, find_host)

if compiled():
    import taktio.hosts.future_slots  # noqa: F401  It changes `FutureToken`.
