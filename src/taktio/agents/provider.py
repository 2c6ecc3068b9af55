"""What `Ask` needs of a provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from taktio.agents.messages import Prices, Reply

if TYPE_CHECKING:
    from taktio.agents.ask import Ask


class Provider(ABC):
    """A way to reach a model. Subclass it, and write `reply`, to add one."""

    name = "custom"
    model = ""
    prices: Prices | None = None
    runs_tools = False  # Whether it is a whole agent, which acts on the workspace by itself.

    @abstractmethod
    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        """Make one call, or raise a `ModelError`. `Ask` checks the output and works out the cost."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"


def check_provider(provider: object) -> None:
    if not isinstance(provider, Provider):
        raise TypeError(f"expected a provider first, as OpenAI(model), not a {type(provider).__name__}")
