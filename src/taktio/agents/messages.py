"""What is said to a model and what comes back: plain data, which msgspec stores and restores."""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

T = TypeVar("T")

StopReason = Literal["end", "tool_calls", "length", "refusal"]


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Tokens. `input_tokens` counts all of the input, those read from or written to a cache included."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


class Prices(Struct, frozen=True, kw_only=True):
    """Dollars per million tokens. Cached tokens with no price of their own cost as other input does."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(self, usage: Usage) -> float:
        millionths = usage.input_tokens * self.input + usage.output_tokens * self.output
        if self.cache_read is not None:
            millionths += usage.cache_read_tokens * (self.cache_read - self.input)
        if self.cache_write is not None:
            millionths += usage.cache_write_tokens * (self.cache_write - self.input)
        return millionths / 1e6


class ToolCall(Struct, frozen=True, gc=False):
    """A model's request for a tool. `arguments` is the JSON text that it wrote, valid or not."""

    id: str
    name: str
    arguments: str = "{}"


class ToolResult(Struct, frozen=True, omit_defaults=True, gc=False):
    text: str
    is_error: bool = False


class Message(Struct, frozen=True, omit_defaults=True):
    """One entry of a transcript. A `tool` message answers the call whose id is `tool_call_id`."""

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    thinking: tuple[dict[str, Any], ...] = ()  # Blocks that the provider wants back unchanged.


class Reply(Struct, Generic[T], frozen=True, omit_defaults=True):
    """A model's answer. `output` is the checked value, if a schema was given and no tool is called."""

    text: str = ""
    output: T | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    cost: float | None = None  # In dollars; None where neither the provider nor its prices say.
    model: str = ""
    stop_reason: StopReason = "end"
    conversation: str | None = None  # What a command-line agent needs in order to resume.
    thinking: tuple[dict[str, Any], ...] = ()

    @property
    def message(self) -> Message:
        """This reply as an entry of a transcript."""
        return Message("assistant", self.text, self.tool_calls, thinking=self.thinking)


def add_costs(first: float | None, second: float | None) -> float | None:
    return second if first is None else first + (second or 0.0)
