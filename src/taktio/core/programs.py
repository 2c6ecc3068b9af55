"""What counts as a program. Never compiled, so that the coroutines made here are Python's own."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from inspect import isawaitable
from types import CoroutineType
from typing import Any, TypeVar

T = TypeVar("T")

# This thread's event loop, or None. asyncio exports it for other loops' use, despite the underscore.
# The public `get_running_loop` raises instead, and catching that is 4% of a small `Exec`.
running_event_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def check_program(program: Any) -> None:
    if type(program) is CoroutineType or isawaitable(program):
        return
    advice = "; call it first, as in main() rather than main" if callable(program) else ""
    raise TypeError(f"expected a program (a coroutine or an operation), got {type(program).__name__}{advice}")


def as_coroutine(program: Awaitable[Any]) -> Coroutine[Any, Any, Any]:
    if type(program) is CoroutineType:
        return program
    check_program(program)
    return _awaiting(program)


async def _awaiting(program: Awaitable[Any]) -> Any:
    return await program


async def after(wait: Awaitable[Any], program: Awaitable[Any]) -> Any:
    await wait
    return await program


async def awaited(function: Callable[[Any], Awaitable[T]], argument: Any) -> T:
    """A call that is made only once this starts, and so in the context of its own task."""
    return await function(argument)


async def outcome_of(program: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await program, None
    except GeneratorExit:
        raise
    except BaseException as error:
        return None, error


async def called(function: Callable[..., T], *args: Any) -> T:
    """A blocking call, as a coroutine that never suspends."""
    return function(*args)


def unsuspended(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that blocks in place of waiting, and so needs no loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait on a loop; use the async client or function")


def discard(program: Any) -> None:
    """Drop a program that will never start, without a "never awaited" warning."""
    if type(program) is CoroutineType and not (program.cr_running or program.cr_suspended):
        program.close()
