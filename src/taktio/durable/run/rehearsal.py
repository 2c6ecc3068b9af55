"""Finding out what a program would do with an `OutcomeUnknown`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from taktio.core.lowlevel import TaskToken
from taktio.durable.errors import OutcomeUnknown
from taktio.durable.run.replay import Replay


class _Uncatchable(BaseException):
    pass


def catches(replay: Callable[[], Replay], unknown: OutcomeUnknown) -> bool:
    """Whether the program would catch `unknown`, found out without performing anything.

    Raising it for real would run the `finally` blocks of a program that is only going to park. So it is
    rehearsed on a copy. What the copy then asks for is clean-up, rather than an attempt to reconcile,
    if a second copy asks for the same on an exception that no `except` clause names.
    """
    requests, escaped = replay().rehearse(unknown.step, unknown)
    if escaped != unknown.step:
        return True
    return bool(requests) and replay().rehearse(unknown.step, _Uncatchable())[0] != requests


def position(token: TaskToken) -> Hashable:
    """Where in the code a step is awaited: the frames of its branch, and of each branch above."""
    places: list[Any] = []
    task: Any = token.task
    while task is not None:
        awaited = task.coroutine
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            places.append((frame.f_code, frame.f_lasti))
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        places.append(type(awaited))
        task = task.parent
    return tuple(places)
