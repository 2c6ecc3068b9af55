"""Switching in and out of coroutines.

This is the one piece of the core written twice: `fiber.pyx` replaces it in a compiled build, to
reach C API calls that Python has no spelling for. The two must behave alike.
"""

import threading
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any, Self


class _Thread(threading.local):
    scheduler: Any = None


_thread = _Thread()


class Pause:
    """What a coroutine waits on: it yields itself once, and then gives its `outcome()`."""

    __slots__ = ("yielded",)
    yielded: bool

    def outcome(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        if self.yielded:
            raise StopIteration(self.outcome())
        self.yielded = True
        return self


class Returned:
    """A coroutine's return value, told apart from anything that it might yield."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def running() -> Any:
    """The scheduler whose program is running on this thread, or None."""
    return _thread.scheduler


def forget() -> None:
    _thread.scheduler = None


def lookup(variable: ContextVar[Any]) -> Any:
    return variable.get()


def call(context: Context, callback: Callable[[Any], object], argument: object) -> None:
    context.run(callback, argument)


def resume(
    scheduler: object, coroutine: Coroutine[Any, Any, Any], context: Context, error: BaseException | None
) -> Any:
    """Run `coroutine` to its next yield, first raising `error` in it if there is one."""
    outer, _thread.scheduler = _thread.scheduler, scheduler
    try:
        return context.run(coroutine.send, None) if error is None else context.run(coroutine.throw, error)
    except StopIteration as stop:
        return Returned(stop.value)
    finally:
        _thread.scheduler = outer
