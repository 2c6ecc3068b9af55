"""Carrying a step into the threads that it starts.

`asyncio.to_thread` and anyio copy the context, but `run_in_executor`, `ThreadPoolExecutor` and `Thread` do
not. A tool called there would not know that it is in a run, and would be repeated without a word. So the
first step wraps those two classes' methods. Outside a step, they do just what they did.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, wraps
from threading import Thread
from typing import Any

from taktio._interception import INTERCEPTOR
from taktio.core.lowlevel import HANDLERS, ROOT_HANDLERS, Bound
from taktio.durable.budget import FRAMES
from taktio.durable.operations import KEY, SCOPE

_CARRIED: tuple[ContextVar[Any], ...] = SCOPE, KEY, FRAMES, INTERCEPTOR, ROOT_HANDLERS
_POOLS = ("concurrent.futures.", "anyio.", "trio.", "taktio.")  # Their threads go on to serve others.


@cache
def carry_steps_into_threads() -> None:
    submit: Any = ThreadPoolExecutor.submit
    start = Thread.start

    @wraps(submit)
    def submit_in_step(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(self, _carried(function) if SCOPE.get() else function, *args, **kwargs)

    @wraps(start)
    def start_in_step(self: Any) -> None:
        if SCOPE.get() is not None:
            owner = getattr(self, "_target", None) or type(self)
            if not str(getattr(owner, "__module__", "")).startswith(_POOLS):
                self.run = _carried(self.run)
        start(self)

    os.register_at_fork(after_in_child=_leave_step)
    ThreadPoolExecutor.submit = submit_in_step  # type: ignore[method-assign]
    Thread.start = start_in_step  # type: ignore[method-assign]


def _leave_step() -> None:
    """A forked process would give its records the same numbers as its parent does, and write over those."""
    if SCOPE.get() is not None:
        SCOPE.set(None)
        FRAMES.set(())


def _carried(function: Any) -> Any:
    carried = {variable: variable.get() for variable in _CARRIED} | {HANDLERS: ROOT_HANDLERS.get()}

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for variable, value in carried.items():
                stack.enter_context(Bound(variable, value))
            return function(*args, **kwargs)

    return call
