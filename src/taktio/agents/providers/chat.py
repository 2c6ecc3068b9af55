"""OpenAI's chat completions, which Gemini, DeepSeek, Ollama, vLLM, llama.cpp and most gateways serve too."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from taktio.agents.messages import PDF, Media, Message, Native, Part, Reasoning, ToolCall, Usage
from taktio.agents.providers.dialect import NO_ANSWER, Dialect, ErrorInBody, Pieces, arguments_of, result_text
from taktio.agents.schema import json_schema

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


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


class _TokenDetails(Struct):
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class OpenAIUsage(Struct):
    """Under the names of chat completions, or of the Responses API."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    cost: Any = None  # OpenRouter gives dollars.

    def counted(self) -> tuple[Usage, float | None]:
        read = self.prompt_tokens or self.input_tokens or 0
        # Gemini and xAI count reasoning in the total alone, though it is paid for as output.
        written = max(self.completion_tokens or self.output_tokens or 0, (self.total_tokens or 0) - read)
        cached = self.prompt_tokens_details or self.input_tokens_details or _TokenDetails()
        usage = Usage(read, written, cached.cached_tokens or 0, cached.cache_write_tokens or 0)
        return usage, float(self.cost) if isinstance(self.cost, (int, float)) else None


class _ChatChunk(Struct):
    choices: list[_ChatChoice] | None = None
    model: str | None = None
    usage: OpenAIUsage | None = None
    x_groq: _ChatChunk | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_ChatChunk, strict=False)  # Some servers count tokens as 1.0.


class _CallSoFar(Struct):
    id: str = ""
    name: str = ""
    pieces: list[str] = []
    extra_content: Any = None


class ChatCompletions(Dialect):
    api = "chat"
    path = "/chat/completions"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._choice: int | None = None  # The index of the one that is read, once one has come.
        self._text: list[str] = []
        self._refused = self._has_thought = False
        self._calls: list[_CallSoFar] = []
        self._open_calls: dict[int | None, _CallSoFar] = {}
        self._thoughts: dict[str, list[str]] = {}  # By the field that they came in.
        self._details: list[list[dict[str, Any]]] = []  # The pieces of each.
        self._extra_content: Any = None

    def body(self, messages: Sequence[Message]) -> dict[str, Any]:
        opening = [{"role": "system", "content": system}] if (system := self.system()) else []
        body: dict[str, Any] = {"model": self.model, "messages": [*opening, *_written(messages, self)]}
        ask, (tools, format) = self.ask, tools_and_format(self)
        if tools:
            body["tools"] = [{"type": "function", "function": each} for each in tools]
        if format:
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        if ask.max_tokens is not None:  # OpenAI's newer models refuse the old name, and Ollama lacks the new.
            is_openai = self.at_home or self.host.endswith(".azure.com")
            body["max_completion_tokens" if is_openai else "max_tokens"] = ask.max_tokens
        if self.effort == "none" and self.host == "api.deepseek.com":
            body["thinking"] = {"type": "disabled"}
        elif self.effort is not None:
            body["reasoning_effort"] = self.effort
        # Mistral gives its usage unasked, and refuses fields that it lacks.
        if ask.on_text is not None and self.host != "api.mistral.ai":
            body["stream_options"] = {"include_usage": True}
        return body

    def read_whole(self, body: bytes) -> None:
        self.is_over = True
        if (chunk := self.decode(_CHUNK, body)).choices is None:
            raise msgspec.ValidationError("it has no `choices`")
        self.ending = "" if chunk.choices else "error"  # As a gateway answers when its upstream has failed.
        self._add_chunk(chunk)

    def read_event(self, data: str) -> Pieces:
        return self._add_chunk(self.decode(_CHUNK, data))

    def _add_chunk(self, chunk: _ChatChunk) -> Pieces:
        self.model = chunk.model or self.model
        if spent := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self.usage, self.cost = spent.counted()
            counted_apart = self.usage.output_tokens > (spent.completion_tokens or 0)
            self._has_thought = counted_apart or bool(
                (spent.completion_tokens_details or _TokenDetails()).reasoning_tokens
            )
        for choice in chunk.choices or ():
            if self._choice is None:
                self._choice = choice.index or 0
            if self._choice == (choice.index or 0):
                return self._add_choice(choice)
        return "", "", ""

    def is_whole(self, said_done: bool) -> bool:
        return bool(self.ending) or (said_done and self._choice is not None)

    def _add_choice(self, choice: _ChatChoice) -> Pieces:
        if choice.error:
            raise ErrorInBody(choice.error)
        self.ending = choice.finish_reason or self.ending
        # Perplexity sends both: an empty delta with a whole reply, and the message so far with each piece.
        said = (self.is_over and choice.message) or choice.delta or choice.message or _ChatMessage()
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
        is_new = call and call.name and (part.id != call.id if part.id else not call.id and function.name)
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
        goes_on = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        is_text = detail.get("type") in ("reasoning.text", "reasoning.summary")
        if goes_on and is_text and not last.get("signature"):
            self._details[-1].append(detail)
        else:
            self._details.append([detail])

    def _reasoning(self) -> Reasoning:
        data: dict[str, Any] = {field: "".join(pieces) for field, pieces in self._thoughts.items()}
        text = max(data.values(), key=len, default="")
        if self._details:
            data["reasoning_details"] = details = list(map(_joined, self._details))
            text = text or "".join(map(_readable, details))
        return Reasoning(text, data, self.origin)

    def parts(self) -> Iterator[Part]:
        self.ending = "refusal" if self._refused else self.ending
        text = "".join(self._text)
        if self._thoughts or self._details or (self._has_thought and not (text or self._calls)):
            yield self._reasoning()
        if self._extra_content:
            yield Native({"extra_content": self._extra_content}, self.origin)
        if text:
            yield text
        ids = {""}  # Some calls come with no id, or with another's, and servers refuse to take those back.
        for call in self._calls:
            if call.extra_content:
                yield Native({"extra_content": call.extra_content}, self.origin, True)
            if (arguments := "".join(call.pieces)) or call.name:
                ids.add(call_id := f"call_{os.urandom(8).hex()}" if call.id in ids else call.id)
                yield ToolCall(call_id, call.name, arguments or "{}")


def _text_of(parts: str | list[_ChatPart] | None) -> str:
    if isinstance(parts, list):
        return "".join([part.text or "" for part in parts if part.type in ("text", "output_text", None)])
    return parts or ""


def _readable(detail: dict[str, Any]) -> str:
    return text if isinstance(text := detail.get("text") or detail.get("summary"), str) else ""


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    detail = pieces[0] | {name: value for piece in pieces for name, value in piece.items() if value}
    text = "".join(map(_readable, pieces))
    return detail | {name: text for name in ("text", "summary") if detail.get(name)}


def tools_and_format(target: Dialect) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """The functions to offer, and the schema to hold the model to.

    Servers other than OpenAI's make a format a grammar, which leaves no way to call a tool.
    """
    ask = target.ask
    offered = ask.tools if target.at_home or not ask._is_repair else ()
    tools = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in offered]
    schema = json_schema(ask.schema) if ask.schema is not None and (target.at_home or not tools) else {}
    return tools, {"name": "answer", "schema": schema} if schema.get("type") == "object" else None


def _written(messages: Sequence[Message], target: Dialect) -> list[dict[str, Any]]:
    written: list[dict[str, Any]] = []
    shown: list[dict[str, Any]] = []  # A result holds only text, so its media follow the turn's last result.
    for message in messages:
        if shown and message.role != "tool":
            written.append({"role": "user", "content": shown})
            shown = []
        if message.role == "assistant":
            written.append(_assistant(message, target))
        elif message.role == "user":
            content = _content(message.parts) if message.layout else message.content
            written.append({"role": "user", "content": content})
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
            file = {"filename": part.name or "file.pdf", "file_data": part._address()}
            content.append({"type": "file", "file": file})
        elif isinstance(part, Media):
            content.append({"type": "image_url", "image_url": {"url": part._address()}})
    return content


def _assistant(message: Message, target: Dialect) -> dict[str, Any]:
    written: dict[str, Any] = {"role": "assistant"}
    calls = []
    # Most messages have no parts but their text and calls, and this runs for each one at every turn.
    parts = target.parts_of(message) if message.layout else [(call, {}) for call in message.tool_calls]
    for part, fields in parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": arguments_of(part)}
            calls.append({"id": part.id, "type": "function", "function": function, **fields})
        elif isinstance(part, (Reasoning, Native)):
            written |= part.data
    if thought := written.get("content"):  # Mistral's.
        thinking = {"type": "thinking", "thinking": _content([thought])}
        written["content"] = [thinking, *_content([message.content])]
    else:
        written["content"] = message.content or (None if calls else NO_ANSWER)
    if calls:
        written["tool_calls"] = calls
        # These refuse a call that lacks their reasoning, as one that another model made does.
        if target.host == "api.deepseek.com":
            written.setdefault("reasoning_content", "")
        elif target.host.endswith(".googleapis.com") and "gemini" in target.model:
            calls[0].setdefault("extra_content", _UNSIGNED)
    return written
