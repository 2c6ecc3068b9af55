"""What the APIs have in common in writing a request and reading a reply."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec

from taktio.agents.ask import Ask, well_formed
from taktio.agents.errors import BadToolCall, TruncatedStream
from taktio.agents.messages import THINKING, Message, Native, Part, Reasoning, Reply, ToolCall, Usage, split
from taktio.agents.schema import in_words

if TYPE_CHECKING:
    from taktio.agents.providers.endpoint import Endpoint

T = TypeVar("T")
Pieces = tuple[str | None, str | None, str | None]  # More of the text, the reasoning and a call's arguments.
NO_ANSWER = "[no answer]"  # For a turn that said nothing, which servers refuse to take back.

# Why a reply ended, in each server's words. Gateways pass on their upstream's, so all count for every API.
_PAUSED = {"pause_turn", "compaction"}
_CUT = {"length", "max_tokens", "model_length", "model_context_window_exceeded", "incomplete", *_PAUSED}
_REFUSED = {"refusal", "content_filter", "sensitive"}
_REFUSED |= {"safety", "recitation", "blocklist", "prohibited_content", "spii"}  # Gemini's.
_GAVE_UP = {"error", "abort", "aborted", "insufficient_system_resource", "network_error", "server_timeout"}
_GAVE_UP |= {"failed", "cancelled", "in_progress", "queued"}
_BAD_CALL = {"function_call_filter", "malformed_function_call", "schema_enforcement_failed"}
_CALLED = {"tool_calls", "tool_use", "function_call"}


class ErrorInBody(Exception):
    """A body or an event held an error object, which is this exception's argument."""


class Dialect(ABC):
    """One call in one API, with no I/O: it writes the request, and reads the reply whole or by events."""

    api: ClassVar[str]
    path: ClassVar[str]

    def __init__(self, endpoint: Endpoint, ask: Ask[Any], host: str, at_home: bool) -> None:
        self.endpoint = endpoint
        self.ask = ask
        self.host = host
        self.at_home = at_home  # It goes to the maker's own service.
        self.effort = ask.reasoning or endpoint.reasoning
        self.origin = f"{self.api} {host} {endpoint.model}"
        # What the server has said so far.
        self.model = endpoint.model
        self.usage = Usage()
        self.cost: float | None = None
        self.ending = ""
        self.is_over = False  # No more events are to be read.
        self.characters = 0
        self._needs_mending = False

    @abstractmethod
    def body(self, messages: Sequence[Message]) -> dict[str, Any]: ...

    @abstractmethod
    def read_whole(self, body: bytes) -> None: ...

    @abstractmethod
    def read_event(self, data: str) -> Pieces: ...

    @abstractmethod
    def parts(self) -> Iterable[Part]: ...

    def is_whole(self, said_done: bool) -> bool:
        """Whether a stream that has ended, with `[DONE]` or without, held all of its reply."""
        return self.is_over or (said_done and bool(self.ending))

    def reply(self) -> Reply[Any]:
        text, calls, thinking, layout = split(self.parts())
        ending = self.ending.lower().partition(":")[0]  # Gemini adds a cause, as "content_filter: SPII".
        is_bad_call = ending in _BAD_CALL or (ending in _CALLED and not calls and not text.strip())
        if is_bad_call or ending in _GAVE_UP:
            kind = BadToolCall if is_bad_call else TruncatedStream
            error = kind(f"{self.endpoint!r} gave no reply that can be used: it ended with {ending}")
            if self.usage.output_tokens:  # Which is better than an estimate.
                error.tokens, error.cost = self.usage.total_tokens, self.cost
            raise error
        usual = "tool_calls" if calls else "end"
        stop: Any = "length" if ending in _CUT else "refusal" if ending in _REFUSED else usual
        facts = self.usage, self.cost, self.model, stop
        reply: Any = Reply(text, None, calls, *facts, None, thinking, layout, is_paused=ending in _PAUSED)
        return mended(reply) if self._needs_mending else reply  # type: ignore[no-any-return]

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
            found, self._needs_mending = msgspec.convert(value, decoder.type, strict=False), True
        if found.error:
            raise ErrorInBody(found.error)
        return found  # type: ignore[no-any-return]

    def system(self) -> str | None:
        """Local servers constrain a model to the schema without showing it, so it is always told as well."""
        system, schema = self.ask.system, self.ask.schema
        return system if schema is None else "\n\n".join(filter(None, [system, in_words(schema)]))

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
        return api == self.api and (origin == THINKING or host == self.host or model == self.endpoint.model)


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


def result_text(message: Message, error_label: str = "Error: ") -> str:
    """A tool's result, which servers refuse if it is an empty error."""
    if message.is_error and not message.content.strip():
        return f"{error_label}The tool failed, and gave no reason."
    return error_label + message.content if message.is_error else message.content


_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def arguments_of(call: ToolCall) -> str:
    """A call's arguments as a JSON object. Servers refuse a transcript with any other, even their own."""
    try:
        _object(call.arguments)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return "{}"
    return call.arguments
