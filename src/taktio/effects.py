"""State, reader and writer: small effects, each a few operations and a handler."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from taktio import Op, handle

__all__ = ["Environment", "Get", "Modify", "Put", "Tell", "censor", "listen", "reader", "state", "writer"]

S = TypeVar("S")
T = TypeVar("T")


@dataclass(frozen=True)
class Get(Op[Any]):
    """The current state."""


@dataclass(frozen=True)
class Put(Op[None]):
    """Replace the state with `value`."""

    value: Any


@dataclass(frozen=True)
class Modify(Op[Any]):
    """Replace the state with `function(state)`, and give the new one."""

    function: Callable[[Any], Any]


@dataclass(frozen=True)
class Environment(Op[Any]):
    """The value that `reader` was given."""


@dataclass(frozen=True)
class Tell(Op[None]):
    """Append `entry` to the output."""

    entry: Any


async def state(program: Awaitable[T], initial: S) -> tuple[T, S]:
    """Run `program` with a state that starts as `initial`, for `Get`, `Put` and `Modify`.

    Returns:
        The program's result, and the final state.
    """
    current = initial

    # These are async so that a state which is itself awaitable stays a value.
    async def get(op: Get) -> S:
        return current

    async def put(op: Put) -> None:
        nonlocal current
        current = op.value

    async def modify(op: Modify) -> S:
        nonlocal current
        current = op.function(current)
        return current

    result = await handle(program, {Get: get, Put: put, Modify: modify})
    return result, current


async def reader(program: Awaitable[T], environment: object) -> T:
    """Run `program` with `environment` as the result of each `Environment`."""

    async def read(op: Environment) -> object:
        return environment

    return await handle(program, {Environment: read})


async def writer(program: Awaitable[T]) -> tuple[T, list[Any]]:
    """Run `program`, collecting each `Tell`. Gives its result, and the list of entries."""
    output: list[Any] = []
    return await handle(program, {Tell: lambda op: output.append(op.entry)}), output


async def listen(program: Awaitable[T]) -> tuple[T, list[Any]]:
    """Give the result and a copy of what `program` told, which the enclosing writer gets too."""
    heard: list[Any] = []

    async def overhear(op: Tell) -> None:
        await op
        heard.append(op.entry)

    return await handle(program, {Tell: overhear}), heard


async def censor(program: Awaitable[T], rewrite: Callable[[list[Any]], list[Any]]) -> T:
    """Pass what `program` told through `rewrite` on its way to the enclosing writer."""
    held: list[Any] = []
    try:
        return await handle(program, {Tell: lambda op: held.append(op.entry)})
    finally:
        for entry in rewrite(held):
            await Tell(entry)
