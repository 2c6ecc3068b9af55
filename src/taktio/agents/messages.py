"""What is said to a model and what comes back: plain data, which msgspec stores and restores.

A message is a list of parts. Its text and its calls are kept in fields of their own, so that a program may
read or replace them as text, and `layout` holds the other parts and says where among them these belong.
"""

from __future__ import annotations

import mimetypes
import os
from base64 import b64encode
from collections.abc import Iterable, Sequence
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

T = TypeVar("T")

Role = Literal["user", "assistant", "tool"]
StopReason = Literal["end", "tool_calls", "length", "refusal"]
PDF = "application/pdf"
THINKING = "messages"  # The origin of a block in `thinking`: any server of the Messages API.


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Tokens.

    Attributes:
        input_tokens: All of the input, with what was read from or written to a cache.
        output_tokens: All of the output, with the model's reasoning.
        cache_read_tokens: The input that was read from a cache.
        cache_write_tokens: The input that was written to a cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """The input and the output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(add, astuple(self), astuple(other)))


class ToolCall(Struct, frozen=True, gc=False):
    """A model's request for a tool.

    Attributes:
        id: What the answer refers to.
        name: The tool's name.
        arguments: The JSON text that the model wrote, valid or not.
    """

    id: str
    name: str
    arguments: str = "{}"


class Media(Struct, frozen=True, omit_defaults=True, tag="media"):
    """An image or a PDF, for a prompt or a tool's result.

    Attributes:
        data: Its bytes.
        media_type: Such as "image/png" or "application/pdf". By default it follows from `name` or `url`.
        name: A file name, which the model may be shown.
        url: Where the provider can fetch it, in place of `data`.
    """

    data: bytes = b""
    media_type: str = ""
    name: str = ""
    url: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or bool(self.data) == bool(self.url):
            raise ValueError("Media needs either bytes or url=; for a file, use Media.from_file(path)")
        name = self.name or self.url.partition("?")[0]
        kind = self.media_type or mimetypes.guess_type(name, strict=False)[0] or ""  # WebP is not strict.
        if kind != PDF and not kind.startswith("image/"):
            raise ValueError(
                f"Media is an image or a PDF, not {kind or 'of unknown type'}; "
                "pass media_type=, or give a text file as text"
            )
        force_setattr(self, "media_type", kind)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read an image or a PDF, whose type follows from its name. This blocks."""
        return cls(Path(path).read_bytes(), name=Path(path).name)

    def _base64(self) -> str:
        return b64encode(self.data).decode()

    def _address(self) -> str:
        return self.url or f"data:{self.media_type};base64,{self._base64()}"

    def __repr__(self) -> str:
        return f"Media(<{len(self.data)} bytes>, {self.media_type!r})"


class Reasoning(Struct, frozen=True, omit_defaults=True, tag="reasoning"):
    """A model's thinking.

    Attributes:
        text: What may be read of it, which is often a summary or nothing.
        data: What the provider wants back, with any signature or encrypted content.
        origin: The API, host and model that it came from. `data` is sent to no other.
    """

    text: str = ""
    data: dict[str, Any] = {}
    origin: str = ""


class Native(Struct, frozen=True, omit_defaults=True, tag="native"):
    """Something that only its provider understands and wants back, such as a search that it ran itself.

    Attributes:
        data: The block or item, as it came.
        origin: The API, host and model that it came from. It is sent to no other.
        annotates: `data` is more fields of the text or call that follows, such as a thought signature.
    """

    data: dict[str, Any]
    origin: str
    annotates: bool = False


Part = str | Media | Reasoning | ToolCall | Native
"""One piece of a `Message`."""
# A number stands for that many characters of the text, and a word for the next call or thinking block.
Layout = tuple[int | Literal["call", "thinking"] | Media | Reasoning | Native, ...]
Blocks = tuple[dict[str, Any], ...]


class ToolResult(Struct, frozen=True, omit_defaults=True):
    """What a tool gave.

    Attributes:
        text: What the model is told.
        is_error: Whether the call failed.
        media: Images and PDFs for the model to see.
        usage: What an agent that served as the tool spent.
        cost: The same in dollars, if that is known.
    """

    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()
    usage: Usage | None = None
    cost: float | None = None


class Message(Struct, frozen=True, omit_defaults=True):
    """One entry of a transcript.

    Args:
        role: Who speaks.
        content: Text, or a list of parts such as `["What is this?", image]`. The attribute is always text.
        tool_calls: The calls that the assistant made.
        tool_call_id: The call that a `tool` message answers.
        is_error: Whether that call failed.
        thinking: Anthropic's thinking blocks, which it wants back unchanged.
        layout: How `parts` is stored. It is worked out from a list given as `content`.
    """

    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    thinking: Blocks = ()
    layout: Layout = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            role: Role,
            content: str | Sequence[Part] = "",
            tool_calls: tuple[ToolCall, ...] = (),
            tool_call_id: str = "",
            is_error: bool = False,
            thinking: Blocks = (),
            layout: Layout = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        content: Any = self.content
        if not isinstance(content, str):
            given = content if isinstance(content, (list, tuple)) else [content]
            fields = split([*map(thinking_part, self.thinking), *given, *self.tool_calls])
            for name, value in zip(("content", "tool_calls", "thinking", "layout"), fields, strict=True):
                force_setattr(self, name, value)

    @property
    def parts(self) -> list[Part]:
        """Its texts, images, PDFs, reasoning and calls, in order."""
        layout, calls = self.layout, iter(self.tool_calls)
        thinking = map(thinking_part, self.thinking)
        parts: list[Part | None] = [] if "thinking" in layout else [*thinking]
        text, texts_left = self.content, sum(type(slot) is int for slot in layout)
        for slot in layout:
            if isinstance(slot, int):
                texts_left -= 1
                end = slot if texts_left else len(text)  # A program may have replaced the text.
                parts.append(text[:end])
                text = text[end:]
            elif isinstance(slot, str):
                parts.append(next(calls if slot == "call" else thinking, None))
            else:
                parts.append(slot)
        return [part for part in (*parts, *thinking, text or None, *calls) if part is not None]


class Reply(Struct, Generic[T], frozen=True, omit_defaults=True):
    """A model's answer.

    Attributes:
        text: All of its text.
        output: The checked value, if a schema was given and no tool is called.
        tool_calls: The calls that it asks for.
        usage: The tokens spent, in every round that it took.
        cost: The same in dollars, or None if the price is unknown.
        model: The model that answered.
        stop_reason: With "length" or "refusal", the reply is not whole.
        conversation: What a command-line agent needs in order to resume.
        thinking: Anthropic's thinking blocks, which it wants back unchanged.
        layout: How `parts` is stored.
        earlier: The rounds that led to it, if its reasoning is signed over them. They go before `message`.
        is_paused: The server's own tools used up the turn, and it goes on if `message` is sent back.
    """

    text: str = ""
    output: T | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    cost: float | None = None
    model: str = ""
    stop_reason: StopReason = "end"
    conversation: str | None = None
    thinking: Blocks = ()
    layout: Layout = ()
    earlier: tuple[Message, ...] = ()
    is_paused: bool = False

    @property
    def message(self) -> Message:
        """This reply as an entry of a transcript."""
        return Message("assistant", self.text, self.tool_calls, "", False, self.thinking, self.layout)

    @property
    def parts(self) -> list[Part]:
        """Its reasoning, texts and calls, in order."""
        return self.message.parts

    @property
    def reasoning(self) -> str:
        """What may be read of the model's thinking."""
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])


def thinking_part(block: dict[str, Any]) -> Reasoning:
    return Reasoning(block.get("thinking") or "", block, THINKING)


def split(parts: Iterable[Part]) -> tuple[str, tuple[ToolCall, ...], Blocks, Layout]:
    """Parts as a message keeps them: its text, its calls, its thinking and its layout."""
    texts, calls, thinking = [], [], []
    layout: list[Any] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
            layout.append(len(part))
        elif isinstance(part, ToolCall):
            calls.append(part)
            layout.append("call")
        elif isinstance(part, Reasoning) and part.origin == THINKING:
            thinking.append(part.data)
            layout.append("thinking")
        elif isinstance(part, (Media, Reasoning, Native)):
            layout.append(part)
        else:
            raise TypeError(f"a message's parts are text or Media, not {type(part).__name__}")
    text = "".join(texts)
    usual = ["thinking"] * len(thinking) + [len(text)] * bool(texts) + ["call"] * len(calls)
    return text, tuple(calls), tuple(thinking), () if layout == usual else tuple(layout)
