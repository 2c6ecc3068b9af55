"""What `Ask` needs of a provider, and the simplest one: a script."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Literal, get_args

from taktio.agents.errors import PermanentError
from taktio.agents.messages import Reply, ToolCall
from taktio.agents.pricing import Prices

if TYPE_CHECKING:
    from taktio.agents.ask import Ask

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""How hard a model thinks, as `reasoning=` takes it."""
Line = str | ToolCall | Reply[Any] | Exception


class Provider(ABC):
    """A way to reach a model. Subclass it, and write `reply`, to add one.

    `name` and `model` are for traces and histories, and `prices` for a reply that comes with no cost.
    `runs_tools` says that it is a whole agent, which acts on the workspace by itself.
    """

    name = "custom"
    model = ""
    prices: Prices | None = None
    reasoning: Effort | None = None
    runs_tools = False
    _has_known_tools = False  # Whether it `runs_tools`, but obeys only the names that taktio knows.

    @abstractmethod
    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        """Make one call, or raise a `ModelError`. `Ask` checks the output and works out the cost."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"


def checked_effort(reasoning: Effort | None) -> Effort | None:
    if reasoning is not None and reasoning not in get_args(Effort):
        raise ValueError(f"reasoning must be one of {', '.join(get_args(Effort))}, not {reasoning!r}")
    return reasoning


def check_provider(provider: object) -> None:
    if not isinstance(provider, Provider):
        raise TypeError(f"expected a provider first, as OpenAI(model), not a {type(provider).__name__}")


class Mock(Provider):
    """A provider that follows a script. `asks` lists the calls so far.

    Args:
        script: A line for each call, or a function from the `Ask` to one. A line is text, a `ToolCall`,
            a whole `Reply`, or an error to raise.
        model: The name that its replies give.
        prices: What their tokens cost.
    """

    name = "mock"

    def __init__(
        self,
        script: Iterable[Line] | Callable[[Ask[Any]], Line | Awaitable[Line]],
        *,
        model: str = "mock",
        prices: Prices | None = None,
    ) -> None:
        if isinstance(script, str):
            raise TypeError('a script is a list of replies; write Mock(["text"])')
        self.model = model
        self.prices = prices
        self.asks: list[Ask[Any]] = []
        self._lines: deque[Line] = deque(() if callable(script) else script)
        self._answer = script if callable(script) else self._next_line

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        self.asks.append(ask)
        answer = self._answer(ask)
        line = await answer if isawaitable(answer) else answer
        if isinstance(line, Exception):
            raise line
        if isinstance(line, ToolCall):
            return Reply(tool_calls=(line,), model=self.model, stop_reason="tool_calls")
        reply = Reply(line, model=self.model) if isinstance(line, str) else line
        await ask.emit_reply(reply)
        return reply

    def _next_line(self, ask: Ask[Any]) -> Line:
        if not self._lines:
            raise PermanentError(f"the mock's script has no line for call {len(self.asks)}; add one")
        return self._lines.popleft()
