"""OpenAI's chat completions, which Gemini, DeepSeek, Ollama, vLLM, llama.cpp and most gateways serve too."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from taktio.agents.ask import Ask
from taktio.agents.errors import TruncatedStream
from taktio.agents.messages import (
    PDF,
    Media,
    Message,
    Native,
    Part,
    Reasoning,
    Reply,
    StopReason,
    ToolCall,
    Usage,
    reply_of,
)
from taktio.agents.providers import Effort
from taktio.agents.providers.dialect import (
    Destination,
    Dialect,
    ErrorInBody,
    ReplyReader,
    arguments_of,
    result_text,
    system_of,
)
from taktio.agents.schema import json_schema

_STOPS: dict[str | None, StopReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",  # Mistral.
    "model_context_window_exceeded": "length",
    "content_filter": "refusal",
    "sensitive": "refusal",  # Z.ai.
}
_GAVE_UP = (
    "error",
    "abort",
    "aborted",
    "insufficient_system_resource",
    "network_error",
)  # One for each server.


# A whole reply and a chunk of a stream have one shape, and servers send null for almost any part of it.
class _ChatFunction(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ChatCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _ChatFunction | None = None
    extra_content: Any = None  # Gemini's thought signature.


class _ChatPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[_ChatPart] | None = None


class _ChatMessage(Struct):
    content: str | list[_ChatPart] | None = None
    refusal: str | None = None
    tool_calls: list[_ChatCall] | None = None
    reasoning_content: str | None = None  # DeepSeek, Moonshot, Z.ai, llama.cpp.
    reasoning: Any = None  # Groq, Cerebras, Ollama, vLLM, OpenRouter.
    reasoning_details: list[dict[str, Any]] | None = None  # OpenRouter.
    extra_content: Any = None


class _ChatChoice(Struct):
    index: int | None = None
    message: _ChatMessage | None = None
    delta: _ChatMessage | None = None
    finish_reason: str | None = None
    error: Any = None


class CachedTokens(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: CachedTokens | None = None
    cost: Any = None  # OpenRouter gives dollars.


class _ChatChunk(Struct):
    choices: list[_ChatChoice] | None = None
    model: str | None = None
    usage: _ChatUsage | None = None
    x_groq: _ChatChunk | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_ChatChunk)


class _CallSoFar(Struct):
    id: str = ""
    name: str = ""
    pieces: list[str] = []
    extra_content: Any = None


class _ChatSoFar:
    """A reply, as its chunks arrive."""

    def __init__(self, target: Destination, *, is_whole: bool) -> None:
        self.finish_reason: str | None = None
        self.choice: int | None = None  # The index of the one that is read, once one has come.
        self._target = target
        self._is_whole = is_whole
        self._model = target.model
        self._text: list[str] = []
        self._refused = False
        self._calls: list[_CallSoFar] = []
        self._open_calls: dict[int | None, _CallSoFar] = {}
        self._thoughts: dict[str, list[str]] = {}  # By the field that they came in.
        self._details: list[list[dict[str, Any]]] = []  # The pieces of each.
        self._extra_content: Any = None
        self._usage = _ChatUsage()

    def add(self, chunk: _ChatChunk) -> tuple[str, str, str]:
        """Gives the new text, reasoning and arguments."""
        self._model = chunk.model or self._model
        self._usage = chunk.usage or (chunk.x_groq and chunk.x_groq.usage) or self._usage
        for choice in chunk.choices or ():
            if self.choice is None:
                self.choice = choice.index or 0
            if self.choice == (choice.index or 0):
                return self._add_choice(choice)
        return "", "", ""

    def _add_choice(self, choice: _ChatChoice) -> tuple[str, str, str]:
        if choice.error:
            raise ErrorInBody(choice.error)
        self.finish_reason = choice.finish_reason or self.finish_reason
        # Perplexity sends both: an empty delta with a whole reply, and the message so far with each piece.
        said = (
            (choice.message if self._is_whole else None) or choice.delta or choice.message or _ChatMessage()
        )
        arguments = "".join([self._add_call(call, said is choice.message) for call in said.tool_calls or ()])
        thoughts = {"reasoning_content": said.reasoning_content, "reasoning": said.reasoning}
        text, refusal = said.content, said.refusal
        if isinstance(text, list):
            if thinking := [_text_of(part.thinking) for part in text if part.type == "thinking"]:
                thoughts["content"] = "".join(thinking)
            refusal = refusal or "".join([part.refusal or "" for part in text])
            text = _text_of(text)
        thought = ""
        for field, piece in thoughts.items():
            if isinstance(piece, str):  # Even if empty: DeepSeek wants the field back.
                self._thoughts.setdefault(field, []).append(piece)
                thought = thought or piece
        for detail in said.reasoning_details or ():
            self._add_detail(detail)
        self._extra_content = said.extra_content or self._extra_content
        self._refused |= bool(refusal)
        self._text.append(text := text or refusal or "")
        return text, thought or "".join(map(_readable, said.reasoning_details or ())), arguments

    def _add_call(self, part: _ChatCall, is_whole: bool) -> str:
        function = part.function or _ChatFunction()
        call = self._open_calls.get(part.index)
        # Some servers give every call the same index, or none, and some give each piece a new id.
        is_new = (
            call is not None
            and call.name
            and (part.id != call.id if part.id else not call.id and function.name)
        )
        if is_whole or call is None or (is_new and (function.name or not function.arguments)):
            self._calls.append(call := _CallSoFar())
            self._open_calls[part.index] = call
        call.id, call.name = call.id or part.id or "", call.name or function.name or ""
        call.extra_content = part.extra_content or call.extra_content
        piece = "" if function.arguments is None else function.arguments
        call.pieces.append(piece if isinstance(piece, str) else json.dumps(piece) if piece else "")
        return call.pieces[-1]

    def _add_detail(self, detail: dict[str, Any]) -> None:
        last = self._details[-1][-1] if self._details else {}
        goes_on = all(last.get(name) == detail.get(name) for name in ("type", "index")) and not last.get(
            "signature"
        )
        if goes_on and detail.get("type") in ("reasoning.text", "reasoning.summary"):
            self._details[-1].append(detail)
        else:
            self._details.append([detail])

    def _reasoning(self) -> Reasoning:
        data: dict[str, Any] = {field: "".join(pieces) for field, pieces in self._thoughts.items()}
        text = max(data.values(), key=len, default="")
        if self._details:
            data["reasoning_details"] = details = list(map(_joined, self._details))
            text = text or "".join(map(_readable, details))
        return Reasoning(text, data, self._target.origin)

    def reply(self) -> Reply[Any]:
        if self.finish_reason in _GAVE_UP:
            raise TruncatedStream(f"the server gave up in the middle of its reply: {self.finish_reason}")
        parts: list[Part] = [self._reasoning()] if self._thoughts or self._details else []
        if self._extra_content:
            parts.append(Native({"extra_content": self._extra_content}, self._target.origin))
        if text := "".join(self._text):
            parts.append(text)
        for call in self._calls:
            if call.extra_content:
                parts.append(Native({"extra_content": call.extra_content}, self._target.origin, True))
            if (arguments := "".join(call.pieces)) or call.name:
                parts.append(ToolCall(call.id or _new_id(), call.name, arguments or "{}"))
        spent = self._usage
        usage = usage_of(
            spent.prompt_tokens, spent.completion_tokens, spent.total_tokens, spent.prompt_tokens_details
        )
        stop = "refusal" if self._refused else _STOPS.get(self.finish_reason)
        return reply_of(parts, usage, self._model, stop, cost=dollars(spent.cost))


def _new_id() -> str:
    """For a call that came with none. Servers refuse a transcript in which two calls have one id."""
    return f"call_{os.urandom(8).hex()}"


def usage_of(read: int | None, written: int | None, total: int | None, cached: CachedTokens | None) -> Usage:
    """Gemini and xAI count reasoning in the total alone, though it is paid for as output."""
    read, cached = read or 0, cached or CachedTokens()
    return Usage(
        read,
        max(written or 0, (total or 0) - read),
        cached.cached_tokens or 0,
        cached.cache_write_tokens or 0,
    )


def dollars(cost: object) -> float | None:
    return float(cost) if isinstance(cost, (int, float)) else None


def _text_of(parts: str | list[_ChatPart] | None) -> str:
    if isinstance(parts, list):
        return "".join([part.text or "" for part in parts if part.type in ("text", "output_text", None)])
    return parts or ""


def _readable(detail: dict[str, Any]) -> str:
    return text if isinstance(text := detail.get("text") or detail.get("summary"), str) else ""


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    detail = pieces[0] | {name: value for piece in pieces for name, value in piece.items() if value}
    return detail | {
        name: "".join(map(_readable, pieces)) for name in ("text", "summary") if detail.get(name)
    }


def tools_and_format(
    ask: Ask[Any], target: Destination
) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """The functions to offer, and the schema to hold the model to.

    Servers other than OpenAI's make a format a grammar, which leaves no way to call a tool.
    """
    offered = ask.tools if target.at_home or not ask._is_repair else ()
    tools = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in offered]
    schema = json_schema(ask.schema) if ask.schema is not None and (target.at_home or not tools) else {}
    return tools, {"name": "answer", "schema": schema} if schema.get("type") == "object" else None


class ChatCompletions(Dialect):
    name = "chat"
    path = "/chat/completions"

    def body(
        self, ask: Ask[Any], messages: Sequence[Message], target: Destination, effort: Effort | None
    ) -> dict[str, Any]:
        opening = [{"role": "system", "content": system}] if (system := system_of(ask)) else []
        body: dict[str, Any] = {"model": target.model, "messages": [*opening, *_written(messages, target)]}
        tools, format = tools_and_format(ask, target)
        if tools:
            body["tools"] = [{"type": "function", "function": each} for each in tools]
        if format:
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        if ask.max_tokens is not None:  # OpenAI's newer models refuse the old name, and Ollama lacks the new.
            is_openai = target.at_home or target.host.endswith(".azure.com")
            body["max_completion_tokens" if is_openai else "max_tokens"] = ask.max_tokens
        if effort == "none" and target.host == "api.deepseek.com":
            body["thinking"] = {"type": "disabled"}
        elif effort is not None:
            body["reasoning_effort"] = effort
        # Mistral gives its usage unasked, and refuses fields that it lacks.
        if ask.on_text is not None and target.host != "api.mistral.ai":
            body["stream_options"] = {"include_usage": True}
        return body

    def read_whole(self, body: bytes, reader: ReplyReader, target: Destination) -> Reply[Any]:
        so_far = _ChatSoFar(target, is_whole=True)
        so_far.add(reader.decode(_CHUNK, body))
        if so_far.choice is None:
            raise msgspec.ValidationError("it has no `choices`")
        return so_far.reply()

    async def read_stream(self, reader: ReplyReader, target: Destination) -> Reply[Any] | None:
        so_far = _ChatSoFar(target, is_whole=False)
        async for data in reader:
            await reader.hear(*so_far.add(reader.decode(_CHUNK, data)))
        return (
            so_far.reply() if so_far.finish_reason or (reader.is_done and so_far.choice is not None) else None
        )


def _written(messages: Sequence[Message], target: Destination) -> list[dict[str, Any]]:
    written: list[dict[str, Any]] = []
    shown: list[dict[str, Any]] = []  # A result holds only text, so its media follow the turn's last result.
    for message in messages:
        if shown and message.role != "tool":
            written.append({"role": "user", "content": shown})
            shown = []
        if message.role == "assistant":
            written.append(_assistant(message, target))
        elif message.role == "user":
            written.append(
                {"role": "user", "content": _content(message.parts) if message.layout else message.content}
            )
        else:
            text = result_text(message)
            if media := message.layout and [part for part in message.layout if isinstance(part, Media)]:
                shown += _content([f"The files from the tool call {message.tool_call_id}:", *media])
                text = text or "The files follow."
            written.append({"role": "tool", "tool_call_id": message.tool_call_id, "content": text})
    return [*written, {"role": "user", "content": shown}] if shown else written


def _content(parts: Sequence[Part]) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, str) and part:
            content.append({"type": "text", "text": part})
        elif isinstance(part, Media) and part.media_type == PDF:
            content.append(
                {"type": "file", "file": {"filename": part.name or "file.pdf", "file_data": part._address()}}
            )
        elif isinstance(part, Media):
            content.append({"type": "image_url", "image_url": {"url": part._address()}})
    return content


def _assistant(message: Message, target: Destination) -> dict[str, Any]:
    written: dict[str, Any] = {"role": "assistant"}
    calls = []
    # Most messages have no parts but their text and calls, and this runs for each one at every turn.
    for part, fields in (
        target.parts_of(message) if message.layout else [(call, {}) for call in message.tool_calls]
    ):
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": arguments_of(part)}
            calls.append({"id": part.id, "type": "function", "function": function, **fields})
        elif isinstance(part, (Reasoning, Native)):
            written |= part.data
    if thought := written.get("content"):  # Mistral's.
        written["content"] = [
            {"type": "thinking", "thinking": _content([thought])},
            *_content([message.content]),
        ]
    else:
        written["content"] = message.content or (None if calls else "")
    if calls:
        written["tool_calls"] = calls
    return written
