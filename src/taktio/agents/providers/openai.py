"""OpenAI's chat completions, which Ollama, vLLM, llama.cpp and most gateways serve too."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from taktio.agents.ask import Ask
from taktio.agents.errors import TruncatedStream
from taktio.agents.messages import Message, Reply, StopReason, ToolCall, Usage
from taktio.agents.providers.endpoint import Endpoint, Events, Refused, arguments_of, system_of
from taktio.agents.schema import json_schema

_STOPS: dict[str | None, StopReason] = {
    "length": "length",
    "model_length": "length",  # Mistral.
    "content_filter": "refusal",
}
_GAVE_UP = ("error", "abort", "aborted", "insufficient_system_resource")  # Each server has its own word.


# A whole reply and a chunk of a stream have one shape, and servers send null for almost any part of it.
class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Said(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Said | None = None
    delta: _Said | None = None
    finish_reason: str | None = None


class _Cached(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Spent(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None
    cost: float | dict[str, Any] | None = None  # OpenRouter gives dollars.


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: _Spent | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _Draft:
    """A reply, as its chunks arrive."""

    def __init__(self, model: str) -> None:
        self.finish_reason: str | None = None
        self.has_begun = False
        self._model = model
        self._text: list[str] = []
        self._refused = False
        self._calls: list[tuple[str, str, list[str]]] = []
        self._open_calls: dict[int | None, tuple[str, str, list[str]]] = {}
        self._spent = _Spent()

    def add(self, chunk: _Chunk) -> str:
        """Gives the new text."""
        if chunk.error:
            raise Refused(chunk.error)
        self._model = chunk.model or self._model
        self._spent = chunk.usage or self._spent
        if not chunk.choices:
            return ""
        self.has_begun = True
        choice = chunk.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        said = choice.delta or choice.message or _Said()
        for call in said.tool_calls or ():
            self._add_call(call, whole=choice.delta is None)
        self._refused |= bool(said.refusal)
        self._text.append(text := said.content or said.refusal or "")
        return text

    def _add_call(self, part: _Call, whole: bool) -> None:
        function = part.function or _Function()
        call = self._open_calls.get(part.index)
        # Some servers give every call the same index, or none.
        if whole or call is None or (function.name and part.id and part.id != call[0]):
            call = (part.id or f"call_{len(self._calls)}", function.name or "", [])
            self._open_calls[part.index] = call
            self._calls.append(call)
        piece = function.arguments or ""
        call[2].append(piece if isinstance(piece, str) else msgspec.json.encode(piece).decode())

    def reply(self) -> Reply[Any]:
        if self.finish_reason in _GAVE_UP:
            raise TruncatedStream(f"the server gave up in the middle of its reply: {self.finish_reason}")
        spent, cached = self._spent, self._spent.prompt_tokens_details or _Cached()
        calls = tuple([ToolCall(id, name, "".join(pieces) or "{}") for id, name, pieces in self._calls])
        stop = _STOPS.get(self.finish_reason, "tool_calls" if calls else "end")
        return Reply(
            "".join(self._text),
            tool_calls=calls,
            usage=Usage(
                spent.prompt_tokens or 0,
                spent.completion_tokens or 0,
                cached.cached_tokens or 0,
                cached.cache_write_tokens or 0,
            ),
            cost=spent.cost if isinstance(spent.cost, float) else None,
            model=self._model,
            stop_reason="refusal" if self._refused else stop,
        )


class OpenAI(Endpoint):
    """A chat-completions endpoint. `base_url` ends in /v1, as in "http://localhost:11434/v1"."""

    name = "openai"
    _prefix = "OPENAI"
    _home = "https://api.openai.com/v1"
    _path = "/chat/completions"

    def _standard_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _body(self, ask: Ask[Any], at_home: bool) -> dict[str, Any]:
        messages = [{"role": "system", "content": system}] if (system := system_of(ask)) else []
        body: dict[str, Any] = {"model": self.model, "messages": [*messages, *map(_written, ask.messages)]}
        # Other servers make a format a grammar, which leaves no way to call a tool: it is one or the other.
        if ask.tools and (at_home or not ask._is_repair):
            body["tools"] = [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
                }
                for t in ask.tools
            ]
        if ask.schema is not None and (at_home or "tools" not in body):
            schema = json_schema(ask.schema)
            if schema.get("type") == "object":
                body["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"name": "answer", "schema": schema},
                }
        if ask.max_tokens is not None:  # OpenAI's newer models refuse the old name, and Ollama lacks the new.
            body["max_completion_tokens" if at_home else "max_tokens"] = ask.max_tokens
        if ask.on_text is not None:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def _read_whole(self, body: bytes) -> Reply[Any]:
        draft = _Draft(self.model)
        draft.add(_decode(body))
        if not draft.has_begun:
            raise msgspec.ValidationError("it has no `choices`")
        return draft.reply()

    async def _read_stream(self, events: Events, ask: Ask[Any]) -> Reply[Any]:
        draft = _Draft(self.model)
        async for data in events:
            if data == "[DONE]":
                break
            await ask.emit(draft.add(_decode(data)))
        if draft.finish_reason is None:
            raise TruncatedStream(f"{self!r} ended its stream before the reply was finished")
        return draft.reply()


def _written(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        content = f"Error: {message.content}" if message.is_error else message.content
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
    if not message.tool_calls:
        return {"role": message.role, "content": message.content}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
        for call in message.tool_calls
    ]
    return {"role": "assistant", "content": message.content or None, "tool_calls": calls}
