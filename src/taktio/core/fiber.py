"""Switching in and out of coroutines.

This is the one piece of the core written twice: `fiber.pyx` replaces it in a compiled build, to
reach C API calls that Python has no spelling for. The two must behave alike.
"""

import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Self


class _Current(threading.local):
    scheduler: Any = None
    waker: Any = None


_current = _Current()


class Pause:
    """What a coroutine waits on: it yields itself once, and then gives its `_result()`."""

    __slots__ = ("yielded",)
    yielded: bool

    def _result(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        if self.yielded:
            raise StopIteration(self._result())
        self.yielded = True
        return self


class Ended:
    """How a coroutine ended, told apart from anything that it might yield."""

    __slots__ = ("error", "value")

    def __init__(self, value: Any, error: BaseException | None) -> None:
        self.value = value
        self.error = error


def share_instance(cls: type) -> None:
    """Allow every `cls()` to be the same object, for a class that has no fields."""


def build_quickly(*classes: type) -> None:
    """Shorten `cls(...)`, for compiled classes whose constructors take no `*args`."""


def running() -> Any:
    """The scheduler whose program is running on this thread, or None."""
    return _current.scheduler


def forget() -> None:
    _current.scheduler = _current.waker = None


def waking() -> Any:
    """The host whose `wake` is running on this thread, or None."""
    return _current.waker


def wake(host: object, context: Context, callback: Callable[[Any], object], argument: object) -> None:
    """Call the wake-up callback of a task that is not taktio's."""
    outer, _current.waker = _current.waker, host
    try:
        context.run(callback, argument)
    finally:
        _current.waker = outer


def resume(
    scheduler: object, coroutine: Coroutine[Any, Any, Any], context: Context, error: BaseException | None
) -> Any:
    """Run `coroutine` to its next yield, first raising `error` in it if there is one."""
    outer, _current.scheduler = _current.scheduler, scheduler
    try:
        return context.run(coroutine.send, None) if error is None else context.run(coroutine.throw, error)
    except StopIteration as stop:
        return Ended(stop.value, None)
    except BaseException as failure:
        return Ended(None, failure)
    finally:
        _current.scheduler = outer
