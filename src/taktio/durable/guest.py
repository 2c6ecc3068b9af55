"""asyncio as a guest of a blocking loop, so that an async step may use both libraries.

The step is a real asyncio task on the thread of its run, so its handlers, key, budget and locks need
no bridge. The roles of `hosts.on_asyncio` are reversed: taktio waits on the event loop's descriptor
and timers, and gives it a few iterations at a time. With no step under way, it costs nothing.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from math import inf, isclose
from selectors import DefaultSelector
from typing import Any, TypeVar

from taktio import Handle, Op, Token
from taktio.core.lowlevel import (
    Alarm,
    Host,
    Proactor,
    current_host,
    running,
    running_event_loop,
    wake,
)
from taktio.hosts.on_asyncio import AsyncioHost
from taktio.ops import Ready, Sleep

T = TypeVar("T")

_ITERATIONS_PER_TURN = 4


class BackgroundOp(Token):
    """An operation whose outcome goes to a function, for a fraction of a task's cost."""

    __slots__ = ("_loop", "_then")

    def __init__(self, host: Host, op: Op[Any], then: Callable[[Any, BaseException | None], None]) -> None:
        self._bind(op)
        self._then: Any = then
        self._loop = host.io_loop()
        self._loop.begin(self)
        host.request_tick()

    def cancel(self) -> None:
        """Withdraw the operation, and tell nobody how it ends."""
        self._then = None
        self._loop.withdraw(self)

    def _wake(self) -> None:
        if self._then is not None:
            self._loop.ready.append(self)

    def _resume(self) -> None:
        if self._then is not None:
            self._then(self.value, self.error)


class ScheduledCall(Token):
    """Calls a function after the programs that are now ready, once however often it is asked."""

    __slots__ = ("_asked", "_function", "_loop", "_pass")

    def __init__(self, loop: Proactor, function: Callable[[], None]) -> None:
        self._bind(Op())
        self._loop = loop
        self._function = function
        self._asked = False
        self._pass: list[Token] = []  # The loop's list, which its later tokens join until it is run.

    @property
    def is_alone(self) -> bool:
        """While the function runs, whether it is all that the loop found ready."""
        return len(self._pass) == 1

    def ask(self) -> None:
        if not self._asked:
            self._asked, self._pass = True, self._loop.ready
            self._pass.append(self)

    def _resume(self) -> None:
        self._asked = False
        self._function()


class _GuestSelector(DefaultSelector):
    """Stops the event loop in place of waiting, and asks the kernel only once taktio found it readable."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self.readable = False
        self.iterations = 0
        self.timeout: float | None = 0  # How long the event loop would have waited as it stopped.
        self._stop = stop

    def select(self, timeout: float | None = None) -> list[Any]:
        readable, self.readable = self.readable, False
        events = super().select(0) if readable else []
        self.timeout = 0 if events else timeout
        self.iterations += 1
        if self.timeout != 0 or self.iterations >= _ITERATIONS_PER_TURN:
            self._stop()
        return events


class _EventLoop(asyncio.SelectorEventLoop):
    """Asks for a turn whenever it is given work."""

    def __init__(self, loop: Proactor, turn: Callable[[], None]) -> None:
        self.selector: Any = _GuestSelector(self.stop)
        self._turn = ScheduledCall(loop, turn)
        super().__init__(self.selector)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        loop: Any = self
        if loop._thread_id is None:
            self._turn.ask()
        if loop._debug or loop._closed:
            return asyncio.SelectorEventLoop.call_soon(self, callback, *args, context=context)
        loop._ready.append(handle := asyncio.Handle(callback, args, self, context))  # All that it then does.
        return handle

    def _run_once(self) -> None:
        loop: Any = self
        asyncio.SelectorEventLoop._run_once(loop)  # type: ignore[attr-defined]
        if not (loop._ready or loop._scheduled):  # Another iteration would only find that out.
            self.selector.timeout = None
            self.stop()

    def iterate(self) -> float:
        """Run what is ready. Gives the time of the earliest timer."""
        self.selector.iterations = self.selector.timeout = 0
        try:
            self.run_forever()
        finally:
            if (timeout := self.selector.timeout) == 0:
                self._turn.ask()
        return self.time() + timeout if timeout else inf

    def __del__(self) -> None:
        pass  # `_Guests` closes it, unless a parent process still uses its selector.


class Guest(AsyncioHost):
    def __init__(self, loop: Proactor) -> None:
        super().__init__(_EventLoop(loop, self._take_turn), loop)
        self.detach()  # It is not for the event loop to turn ours.
        self.steps = 0
        self._turning = Context()
        self._watch: BackgroundOp | None = None
        self._alarm: Alarm | None = None
        self._alarm_at = inf

    def request_tick(self) -> None:
        pass

    def start(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        def ended(task: Handle[Any]) -> None:
            self.steps -= 1
            observer(task)

        self.steps += 1
        task = self.spawn(program, ended)
        task._move_to(self.loop.current)  # For the lanes of a log.
        return task

    def _take_turn(self) -> None:
        wake(self, self._turning, self._iterate, self.event_loop)

    def _iterate(self, event_loop: Any) -> None:
        due = event_loop.iterate()
        awake = self.steps and self.loop.failed is None
        if awake and self._watch is None:
            self._watch = BackgroundOp(self, Ready(event_loop.selector.fileno()), self._readable)
        elif not awake and self._watch is not None:
            self._watch.cancel()
            self._watch = None
        self._set_alarm(due if awake else inf)

    def _set_alarm(self, due: float) -> None:
        if not isclose(due, self._alarm_at, rel_tol=0, abs_tol=0.001):
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm, self._alarm_at = None, due
            if due != inf:
                self._alarm = Alarm(self, Sleep(max(0.0, due - self.event_loop.time())), self._rung)

    def _readable(self, *_: object) -> None:
        self._watch = None
        self.event_loop.selector.readable = True  # type: ignore[attr-defined]
        self._take_turn()

    def _rung(self, _: object) -> None:
        self._alarm, self._alarm_at = None, inf
        self._take_turn()


class _Guests(dict[Proactor, Guest]):
    def __init__(self) -> None:
        self._pid = os.getpid()

    def dismiss_idle(self) -> None:
        for loop in [loop for loop in self if not self[loop].steps]:
            self.pop(loop).event_loop.close()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:  # As its thread exits, or in a fork.
        if self._pid == getpid():
            self.dismiss_idle()
        else:
            _inherited.extend(self.values())


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.guests = _Guests()


_inherited: list[Guest] = []
_thread = _PerThread()
os.register_at_fork(after_in_child=_thread.__init__)  # type: ignore[misc]


def guest() -> Guest | None:
    """None unless the running program's host has no event loop, and can wait for one's descriptor."""
    loop, guests = running(), _thread.guests
    if not isinstance(loop, Proactor):
        return None
    if running_event_loop() is not None:
        return None
    if loop not in guests:  # It lasts, so that a client made in one step works in the next.
        if loop.backend.fileno() is None:
            return None
        guests.dismiss_idle()
        guests[loop] = Guest(loop)
    return guests[loop]


class GuestTask(Op[T]):
    """Awaiting this runs a program as the guest's task. Cancelling the wait cancels that, and still waits."""

    def __init__(self, host: Guest, program: Awaitable[T]) -> None:
        self._token = current_host().token(self)
        self._token.owner = self
        self._task = host.start(program, self._ended)

    def describe(self) -> dict[str, Any]:
        return {"name": "its task"}

    def withdraw(self, token: Token) -> None:
        self._task.cancel()

    def _ended(self, task: Handle[T]) -> None:
        self._token.settle(None, task.exception() if task.cancelled() else None)

    def __await__(self) -> Generator[Any, Any, T]:
        yield from self._token.wait()
        return self._task.result()  # type: ignore[no-any-return]
