"""What happens during a run, as events to iterate over."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from taktio import Semaphore, race, shield
from taktio.agents.messages import ToolCall, ToolResult
from taktio.core.lowlevel import current_branch, current_host, running

E = TypeVar("E")
Send = Callable[[Any], Awaitable[None]]


class TextDelta(Struct, frozen=True):
    """More of a reply's text.

    Attributes:
        text: The new piece.
    """

    text: str


class ReasoningDelta(Struct, frozen=True):
    """More of a model's thinking.

    Attributes:
        text: The new piece.
    """

    text: str


class ToolFinished(Struct, frozen=True):
    """A tool call has its result.

    Attributes:
        call: What the model asked for.
        result: What it will be told.
    """

    call: ToolCall
    result: ToolResult


class Restart(str):
    """The reply begins again, so the text and reasoning of it so far are void.

    `on_text` is given one too. As text it is a line break, so a function that only prints needs no change.
    """

    __slots__ = ()

    def __new__(cls, text: str = "\n") -> Self:
        return super().__new__(cls, text)

    def __repr__(self) -> str:
        return "Restart()"


class _Handover:
    """Passes events to one reader. A sender goes on only when the reader has come back for more."""

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        self.sent = Semaphore(0)
        self.read = Semaphore(0)

    async def send(self, event: Any) -> None:
        self.events.append(event)
        self.sent.release()
        await self.read.acquire()


def _within_program(run: Awaitable[E]) -> Awaitable[E]:
    """Our scheduler waits for every task, so a run whose reader has left must end with the whole program."""
    root: Any = current_branch()
    while root.parent is not None:
        root = root.parent

    async def outlived() -> E:
        try:
            await root
        except BaseException:
            if not root.done():
                raise
        raise RuntimeError("the program that began this stream has ended; read it within one program")

    return race(run, outlived())


class AgentStream(Generic[E]):
    """A run's events, as `Agent.stream` gives them.

    The run waits while an event is being dealt with, and is cancelled if the stream is dropped. Inside
    `async with`, leaving the block also waits for the run to end.
    """

    def __init__(self, run: Callable[[Send], Awaitable[E]]) -> None:
        self._run = run
        self._handover = _Handover()  # The run refers to this and not to the stream, which can be collected.
        self._task: Any = None
        self._is_over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        if self._is_over:
            raise StopAsyncIteration
        handover = self._handover
        if self._task is None:
            run = self._run(handover.send)
            run = run if running() is None else _within_program(run)
            self._task = current_host().spawn(run, lambda _: handover.sent.release())
        else:
            handover.read.release()
        try:
            await handover.sent.acquire()
        except GeneratorExit:
            raise
        except BaseException:
            await self.aclose()
            raise
        if handover.events:
            return handover.events.popleft()  # type: ignore[no-any-return]
        self._is_over = True
        return self._task.result()  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Cancel the run, and wait for it to end."""
        self._is_over = True
        if self._task is not None and not self._task.done():
            self._task.cancel()
            await shield(self._until_done())

    async def _until_done(self) -> None:
        while not self._task.done():
            await self._handover.sent.acquire()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is not GeneratorExit:
            await self.aclose()

    def __del__(self) -> None:
        if self._task is not None and not self._task.done():
            self._task.cancel()
