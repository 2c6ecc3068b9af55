"""taktio inside the `stateless` effect runtime, and the reverse. Needs `pip install stateless`."""

from collections.abc import Awaitable, Generator
from dataclasses import dataclass
from typing import Any

import stateless

import taktio
from taktio import Done, Op, Outcome, ops


@dataclass(frozen=True)
class Perform(stateless.Ability[Any]):
    """One of our operations, as one of their abilities."""

    op: Op[Any]


def as_effect(program: Awaitable[Any]) -> Generator[Perform, Any, Any]:
    """They drive us: each of the program's operations becomes an ability for their handlers."""
    state = taktio.step(program)
    while not isinstance(state, Done):
        state = state.resume((yield from Perform(state.operation)))
    return state.value


@dataclass
class Paused:
    """We drive them: anything with an `operation` and a `resume` can be advanced."""

    effect: Generator[Any, Any, Any]
    operation: Any = None

    def resume(self, value: Any) -> "Paused | Done[Any]":
        try:
            return Paused(self.effect, self.effect.send(value))
        except StopIteration as stop:
            return Done(stop.value)


async def as_program(effect: Generator[Perform, Any, Any]) -> Any:
    """Their effect as our program, with its operations on the ring."""
    state = Paused(effect).resume(None)
    while not isinstance(state, Done):
        state = state.resume(await state.operation.op)
    return state.value


async def ours() -> int:
    return sum(map(len, await taktio.gather(ops.ReadFile("a.txt"), ops.ReadFile("bc.txt"))))


def theirs() -> Generator[Perform, Any, bytes]:
    done = yield from Perform(ops.Run(["echo", "hello"]))
    return done.stdout.strip()


def pretend_to_read(ability: Perform) -> bytes:
    return ability.op.path.encode()


if __name__ == "__main__":
    handled = stateless.handle(pretend_to_read)(lambda: as_effect(ours()))
    print("taktio under stateless:", stateless.run(handled()))
    print("stateless under taktio:", taktio.Exec(as_program(theirs())))
    outcome, state, _ = taktio.advance(
        Paused(theirs()).resume(None), lambda _: ops.RunResult(0, b"canned", b"")
    )
    print("advanced by a dispatcher:", outcome is Outcome.DONE, state.value)
