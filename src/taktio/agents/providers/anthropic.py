"""Anthropic's Messages API."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from taktio.agents.ask import Ask
from taktio.agents.errors import TruncatedStream
from taktio.agents.messages import Message, Reply, StopReason, ToolCall, Usage
from taktio.agents.providers.endpoint import Endpoint, Events, Refused, arguments_of, system_of
from taktio.agents.schema import closed

_MAX_TOKENS = 8192  # The API has no default.
_STOPS: dict[str | None, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # The server's own tools have used up the turn, and the answer is unfinished.
    "refusal": "refusal",
}


class _Block(Struct):
    """A content block, or a change to one or to the message."""

    type: str = ""
    text: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    partial_json: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    stop_reason: str | None = None


class _Spent(Struct, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(Struct):
    content: list[_Block] | None = None
    model: str = ""
    stop_reason: str | None = None
    usage: _Spent = _Spent()
    error: Any = None


class _Event(Struct):
    type: str
    index: int = 0
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: _Spent | None = None
    error: Any = None


_decode_message = msgspec.json.Decoder(_Message).decode
_decode_event = msgspec.json.Decoder(_Event).decode


class Anthropic(Endpoint):
    """A Messages endpoint. `base_url` is the part before /v1."""

    name = "anthropic"
    _prefix = "ANTHROPIC"
    _home = "https://api.anthropic.com"
    _path = "/v1/messages"

    def _standard_headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def _body(self, ask: Ask[Any], at_home: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "messages": _written(ask.messages)}
        body["max_tokens"] = ask.max_tokens or _MAX_TOKENS
        if system := system_of(ask):
            body["system"] = system
        if ask.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in ask.tools
            ]
        # Other servers may make a format a grammar, which leaves no way to call a tool.
        constrained = ask.schema is not None and (at_home or not ask.tools or ask._is_repair)
        if constrained and (schema := closed(ask.schema, all_required=False)):
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if ask.on_text is not None:
            body["stream"] = True
        return body

    def _read_whole(self, body: bytes) -> Reply[Any]:
        message = _decode_message(body)
        if message.error:
            raise Refused(message.error)
        if message.content is None:
            raise msgspec.ValidationError("it has no `content`")
        return self._reply(message, [[block] for block in message.content])

    async def _read_stream(self, events: Events, ask: Ask[Any]) -> Reply[Any]:
        message = _Message()
        blocks: defaultdict[int, list[_Block]] = defaultdict(list)
        async for data in events:
            match event := _decode_event(data):
                case _Event("message_start", message=_Message() as message):
                    pass
                case _Event("content_block_start", content_block=_Block() as part) | _Event(
                    "content_block_delta", delta=_Block() as part
                ):
                    blocks[event.index].append(part)
                    await ask.emit(part.text)
                case _Event("message_delta", delta=_Block() as change):
                    counts = msgspec.structs.asdict(event.usage or _Spent())  # Totals so far, not increments.
                    given = {name: count for name, count in counts.items() if count is not None}
                    message.usage = msgspec.structs.replace(message.usage, **given)
                    message.stop_reason = change.stop_reason
                case _Event("message_stop"):
                    return self._reply(message, [blocks[index] for index in sorted(blocks)])
                case _Event("error"):
                    raise Refused(event.error)
        raise TruncatedStream(f"{self!r} ended its stream before the reply was finished")

    def _reply(self, message: _Message, blocks: list[list[_Block]]) -> Reply[Any]:
        """Each of `blocks` is a block's start, and then its changes."""
        text, calls, thinking = [], [], []
        for parts in blocks:
            first = parts[0]
            if first.type == "text":
                text += [part.text for part in parts]
            elif first.type == "tool_use":
                arguments = "".join([part.partial_json for part in parts])
                calls.append(
                    ToolCall(first.id, first.name, arguments or msgspec.json.encode(first.input).decode())
                )
            elif first.type == "thinking":
                thought, signature = "".join(p.thinking for p in parts), "".join(p.signature for p in parts)
                thinking.append({"type": "thinking", "thinking": thought, "signature": signature})
            elif first.type == "redacted_thinking":
                thinking.append({"type": "redacted_thinking", "data": first.data})
        fresh, output, read, written = (count or 0 for count in msgspec.structs.astuple(message.usage))
        return Reply(
            "".join(text),
            tool_calls=tuple(calls),
            usage=Usage(fresh + read + written, output, read, written),
            model=message.model or self.model,
            stop_reason=_STOPS.get(message.stop_reason, "tool_calls" if calls else "end"),
            thinking=tuple(thinking),
        )


def _written(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Turns that alternate: the results of one turn's calls must all be in the next."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.tool_call_id}
        return [result | {"content": message.content, "is_error": message.is_error}]
    text = (
        [{"type": "text", "text": message.content}] if message.content.strip() else []
    )  # A blank one is refused.
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": msgspec.Raw(arguments_of(call))}
        for call in message.tool_calls
    ]
    return [*message.thinking, *text, *calls]
