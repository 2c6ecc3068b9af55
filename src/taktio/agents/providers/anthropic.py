"""Anthropic's Messages API."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from taktio import http
from taktio.agents.errors import PermanentError
from taktio.agents.messages import (
    PDF,
    Media,
    Message,
    Native,
    Part,
    Reasoning,
    ToolCall,
    Usage,
    thinking_part,
)
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort
from taktio.agents.providers.dialect import NO_ANSWER, Dialect, Pieces, arguments_of, result_text
from taktio.agents.providers.endpoint import Endpoint
from taktio.agents.schema import closed

_MAX_TOKENS = 8192  # For the answer. The API has no default.
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 22528, "max": 22528}
# From 4.6 on, models take an effort. Earlier ones, and other makers', take a budget of tokens.
_ADAPTIVE = re.compile(r"claude-(?!3|\w+-4(?![-.][6-9](?!\d)))")
_THINKING_TYPES = ("thinking", "redacted_thinking")
_CACHED = {"cache_control": {"type": "ephemeral"}}


class Anthropic(Endpoint):
    """A model behind Anthropic's Messages API, or behind any server that imitates it.

    Args:
        model: The model's name.
        base_url: The part before /v1. By default `ANTHROPIC_BASE_URL`, or else Anthropic's.
        api_key: By default `ANTHROPIC_API_KEY`, which is sent only to Anthropic or to `ANTHROPIC_BASE_URL`.
        headers: More headers for each request.
        options: More fields for each request's body. Any `tools` are offered besides the agent's.
        reasoning: How hard the model thinks, where the `Ask` or `Agent` does not say.
        cache: Have the prompt cached, so the next turn pays a tenth for it. Writing costs a quarter more.
        prices: What its tokens cost, if not the list prices.
        pool: The connections to use, with their TLS and proxy settings.
    """

    name = "anthropic"
    _prefix = "ANTHROPIC"
    _home = "https://api.anthropic.com"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        reasoning: Effort | None = None,
        cache: bool = True,
        prices: Prices | None = None,
        pool: http.Pool | None = None,
    ) -> None:
        super().__init__(MessagesApi, model, base_url, api_key, headers, options, reasoning, prices, pool)
        self._caches = cache and "cache_control" not in repr(options)  # Or the caller sees to it.

    def _standard_headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


class _BlockFields(Struct):
    """What is read of a content block, or of a change to one or to the message."""

    type: str | None = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    content: Any = None
    citations: list[Any] | None = None
    citation: Any = None
    stop_reason: str | None = None


class _MessageUsage(Struct, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _MessageBody(Struct):
    content: list[dict[str, Any]] | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: _MessageUsage | None = None
    error: Any = None


class _MessageEvent(Struct):
    type: str | None = None
    index: int | None = None
    message: _MessageBody | None = None
    content_block: dict[str, Any] | None = None
    delta: _BlockFields | None = None
    usage: _MessageUsage | None = None
    error: Any = None


_BODY, _EVENT = msgspec.json.Decoder(_MessageBody), msgspec.json.Decoder(_MessageEvent)


class MessagesApi(Dialect):
    api = "messages"
    path = "/v1/messages"
    endpoint: Anthropic

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counts = [0, 0, 0, 0]
        self._starts: dict[int, dict[str, Any]] = {}
        self._changes: defaultdict[int, list[_BlockFields]] = defaultdict(list)

    def body(self, messages: Sequence[Message]) -> dict[str, Any]:
        ask, turns = self.ask, _written(messages, self)
        body: dict[str, Any] = {"model": self.model, "messages": turns, **self._limits()}
        if system := self.system():
            body["system"] = system
        if ask.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in ask.tools
            ]
        if self.endpoint._caches:  # Once for what every run shares, and once for this run's next turn.
            if system:
                body["system"] = [{"type": "text", "text": system, **_CACHED}]
            elif ask.tools:
                body["tools"][-1] |= _CACHED
            if turns and turns[-1]["role"] == "user":
                turns[-1]["content"][-1] |= _CACHED
        # Other servers may make a format a grammar, which leaves no way to call a tool.
        constrained = ask.schema is not None and (self.at_home or not ask.tools or ask._is_repair)
        if constrained and (schema := closed(ask.schema, all_required=False)):
            body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
        return body

    def _limits(self) -> dict[str, Any]:
        effort, is_adaptive = self.effort, _ADAPTIVE.search(self.model)
        budget = _BUDGETS.get(effort or ("high" if is_adaptive else "none"), 0)  # The newest think unasked.
        limits: dict[str, Any] = {"max_tokens": self.ask.max_tokens or _MAX_TOKENS + budget}  # With thinking.
        if effort == "none":  # One model refuses the usual word for it.
            limits["thinking"] = {"type": "between_tools" if "sonnet-5-5" in self.model else "disabled"}
        elif effort and is_adaptive:
            limits["thinking"] = {"type": "adaptive", "display": "summarized"}
            limits["output_config"] = {"effort": "low" if effort == "minimal" else effort}
        elif effort:
            if limits["max_tokens"] <= (least := _BUDGETS["minimal"]):
                raise PermanentError(f"{self.model} needs over {least} tokens to think; raise max_tokens")
            budget = max(least, min(budget, limits["max_tokens"] * 3 // 4))
            limits["thinking"] = {"type": "enabled", "budget_tokens": budget}
        return limits

    def read_whole(self, body: bytes) -> None:
        if (message := self.decode(_BODY, body)).content is None:
            raise msgspec.ValidationError("it has no `content`")
        self._begin(message)

    def read_event(self, data: str) -> Pieces:
        match event := self.decode(_EVENT, data):
            case _MessageEvent("content_block_delta", delta=_BlockFields() as change):
                self._changes[event.index or 0].append(change)
                return change.text, change.thinking, change.partial_json
            case _MessageEvent("content_block_start", content_block=dict(block)):
                self._starts[event.index or 0], first = block, msgspec.convert(block, _BlockFields)
                return first.text if first.type == "text" else None, first.thinking, None
            case _MessageEvent("message_start", message=_MessageBody() as message):
                self._begin(message)
            case _MessageEvent("message_delta"):
                self._update(event.usage, event.delta.stop_reason if event.delta else None)
            case _MessageEvent("message_stop"):
                self.is_over = True
        return None, None, None

    def _begin(self, message: _MessageBody) -> None:
        self.model, self._starts = message.model or self.model, dict(enumerate(message.content or ()))
        self._update(message.usage, message.stop_reason)

    def _update(self, usage: _MessageUsage | None, ending: str | None) -> None:
        given = msgspec.structs.astuple(usage or _MessageUsage())  # Totals, not increments.
        self._counts = [old if new is None else new for old, new in zip(self._counts, given, strict=True)]
        fresh, output, read, written = self._counts
        self.usage, self.ending = Usage(fresh + read + written, output, read, written), ending or self.ending

    def parts(self) -> Iterator[Part]:
        for place in sorted({*self._starts, *self._changes}):
            yield from _parts(self._starts.get(place, {"type": "text"}), self._changes[place], self.origin)


def _parts(block: dict[str, Any], changes: list[_BlockFields], origin: str) -> Iterator[Part]:
    first = msgspec.convert(block, _BlockFields)

    def joined(name: str) -> str:
        return "".join([getattr(each, name) or "" for each in (first, *changes)])

    if first.type == "text":
        if text := joined("text"):
            if citations := [*(first.citations or ()), *[each.citation for each in changes if each.citation]]:
                yield Native({"citations": citations}, origin, True)
            yield text
    elif first.type == "tool_use":
        if (caller := block.get("caller")) and caller != {"type": "direct"}:
            yield Native({"caller": caller}, origin, True)
        whole = json.dumps(first.input or {}, ensure_ascii=False, separators=(",", ":"))
        yield ToolCall(first.id or "", first.name or "", joined("partial_json") or whole)
    elif first.type == "thinking":
        yield thinking_part({"type": "thinking"} | {name: joined(name) for name in ("thinking", "signature")})
    elif first.type == "redacted_thinking":
        yield thinking_part(block)
    else:
        with suppress(ValueError):  # It had no input, or that was cut short.
            block["input"] = json.loads(joined("partial_json"))
        if summary := "".join([each.content for each in changes if isinstance(each.content, str)]):
            block["content"] = summary
        yield Native(block, origin)


def _written(messages: Sequence[Message], target: Dialect) -> list[dict[str, Any]]:
    """Turns that alternate: the results of one turn's calls must all be in the next."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = list(_blocks(message, target))
        if message.role == "tool":
            content = blocks if message.layout else result_text(message, error_label="")
            result = {"type": "tool_result", "tool_use_id": _id(message.tool_call_id)}
            blocks = [result | {"content": content, "is_error": message.is_error}]
        elif blocks and blocks[-1].get("type") in _THINKING_TYPES:  # A turn may not end with one.
            blocks.append({"type": "text", "text": NO_ANSWER})
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(message: Message, target: Dialect) -> Iterator[dict[str, Any]]:
    for part, fields in target.parts_of(message):
        if isinstance(part, str):
            if part.strip():  # A blank one is refused.
                yield {"type": "text", "text": part, **fields}
        elif isinstance(part, ToolCall):
            given = msgspec.Raw(arguments_of(part))
            yield {"type": "tool_use", "id": _id(part.id), "name": part.name, "input": given, **fields}
        elif isinstance(part, Media):
            inline = {"type": "base64", "media_type": part.media_type, "data": part._base64()}
            source = {"type": "url", "url": part.url} if part.url else inline
            yield {"type": "document" if part.media_type == PDF else "image", "source": source}
        # Other servers leave their thinking unsigned, and Anthropic refuses that.
        elif not (isinstance(part, Reasoning) and target.at_home and part.data.get("signature") == ""):
            yield part.data


def _id(call_id: str) -> str:
    """Other providers' ids may hold characters that this one refuses."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)
