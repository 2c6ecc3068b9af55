"""What the APIs have in common in writing a request and reading a reply."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from taktio import http
from taktio.agents.ask import Ask, well_formed
from taktio.agents.errors import PermanentError
from taktio.agents.messages import THINKING, Message, Native, Part, Reasoning, Reply, ToolCall, Usage
from taktio.agents.providers import Effort
from taktio.agents.schema import in_words

T = TypeVar("T")

REPLY_CHARACTERS_MAX = 64 << 20


class ErrorInBody(Exception):
    """A body or an event held an error object, which is this exception's argument."""


class Destination(NamedTuple):
    """Where a request goes."""

    api: str
    host: str
    model: str
    at_home: bool  # It is the maker's own service.

    @property
    def origin(self) -> str:
        return f"{self.api} {self.host} {self.model}"

    def parts_of(self, message: Message) -> Iterator[tuple[Part, dict[str, Any]]]:
        """A message's parts, each with its annotations, less what another provider wrote for itself."""
        fields: dict[str, Any] = {}
        for part in message.parts:
            if isinstance(part, (Reasoning, Native)) and not self._understands(part.origin):
                continue
            if isinstance(part, Native) and part.annotates:
                fields = part.data
            else:
                yield part, fields
                fields = {}

    def _understands(self, origin: str) -> bool:
        api, host, model = [*origin.split(" ", 2), "", ""][:3]
        return api == self.api and (origin == THINKING or host == self.host or model == self.model)


class ReplyReader:
    """What a server sends for one call: decodes it, and passes a stream's pieces on."""

    def __init__(self, ask: Ask[Any]) -> None:
        self.known = Usage()  # What a stream has said of its usage before its end.
        self.characters = 0
        self.needs_mending = False
        self.is_done = False  # Whether the stream has said `[DONE]`.
        self.ask = ask
        self._size = 0

    def follow(self, stream: http.EventStream) -> ReplyReader:
        self._stream = stream
        return self

    def __aiter__(self) -> ReplyReader:
        return self

    async def __anext__(self) -> str:
        while not (data := (await anext(self._stream)).data):
            pass
        if data == "[DONE]":
            self.is_done = True
            raise StopAsyncIteration
        self._size += len(data)
        if self._size > REPLY_CHARACTERS_MAX:
            raise PermanentError(
                f"the reply's events passed {REPLY_CHARACTERS_MAX >> 20} MiB; set max_tokens"
            )
        return data

    def decode(self, decoder: msgspec.json.Decoder[T], data: str | bytes) -> T:
        """A body or an event. In every API, one that reports a failure has `error`."""
        try:
            found: Any = decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError) as error:
            # A token may end in the middle of a character, and msgspec refuses half of one.
            try:
                value = json.loads(data if isinstance(data, str) else data.decode(errors="replace"))
            except ValueError:
                raise error from None
            found, self.needs_mending = msgspec.convert(value, decoder.type), True
        if found.error:
            raise ErrorInBody(found.error)
        return found  # type: ignore[no-any-return]

    async def hear(self, text: str | None, reasoning: str | None, arguments: str | None) -> None:
        self.characters += len(text or "") + len(reasoning or "") + len(arguments or "")
        if reasoning:
            await self.ask.emit_reasoning(reasoning)
        if text:
            await self.ask.emit(text)


class Dialect(ABC):
    """How one API writes a request and reads a reply."""

    name: str
    path: str

    @abstractmethod
    def body(
        self, ask: Ask[Any], messages: Sequence[Message], target: Destination, effort: Effort | None
    ) -> dict[str, Any]: ...

    @abstractmethod
    def read_whole(self, body: bytes, reader: ReplyReader, target: Destination) -> Reply[Any]: ...

    @abstractmethod
    async def read_stream(self, reader: ReplyReader, target: Destination) -> Reply[Any] | None:
        """Gives None if the stream ends before the reply does."""


def mended(value: T) -> T:
    """A copy in which all text is well formed."""
    found: Any = value
    if isinstance(found, str):
        found = well_formed(found)
    elif isinstance(found, (list, tuple)):
        found = type(found)(map(mended, found))
    elif isinstance(found, dict):
        found = {mended(key): mended(each) for key, each in found.items()}
    elif isinstance(found, msgspec.Struct):
        found = type(found)(*mended(msgspec.structs.astuple(found)))
    return found  # type: ignore[no-any-return]


def system_of(ask: Ask[Any]) -> str | None:
    """Local servers constrain a model to the schema without showing it, so it is always told as well."""
    if ask.schema is None:
        return ask.system
    return f"{ask.system}\n\n{in_words(ask.schema)}" if ask.system else in_words(ask.schema)


def result_text(message: Message, error_label: str = "Error: ") -> str:
    """A tool's result, which servers refuse if it is an empty error."""
    if not message.is_error:
        return message.content
    return error_label + (
        message.content if message.content.strip() else "The tool failed, and gave no reason."
    )


_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def arguments_of(call: ToolCall) -> str:
    """A call's arguments as a JSON object. Servers refuse a transcript with any other, even their own."""
    try:
        _object(call.arguments)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return "{}"
    return call.arguments
