"""OpenAI, and its Responses API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from taktio import http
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
    reply_of,
)
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort
from taktio.agents.providers.chat import CachedTokens, ChatCompletions, dollars, tools_and_format, usage_of
from taktio.agents.providers.dialect import (
    Destination,
    Dialect,
    ErrorInBody,
    ReplyReader,
    arguments_of,
    result_text,
    system_of,
)
from taktio.agents.providers.endpoint import Endpoint

# Other models refuse a request for encrypted reasoning.
_ENCRYPTS = re.compile(r"(^|[/.])(o\d|gpt-[5-9]|grok-[4-9]|codex)(?!.*-chat)")
_ANNOTATIONS: tuple[str, ...] = ("id", "status", "phase", "namespace")


class OpenAI(Endpoint):
    """A model behind OpenAI's API, or behind any server that imitates it.

    Args:
        model: The model's name.
        api: "chat" for chat completions, which most servers have, or "responses".
        base_url: Such as "http://localhost:11434/v1". By default `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: By default `OPENAI_API_KEY`, which is sent only to OpenAI or to `OPENAI_BASE_URL`.
        headers: More headers for each request.
        options: More fields for each request's body. Any `tools` are offered besides the agent's.
        reasoning: How hard the model thinks, where the `Ask` or `Agent` does not say.
        prices: What its tokens cost, if not the list prices.
        pool: The connections to use, with their TLS and proxy settings.
    """

    name = "openai"
    _prefix = "OPENAI"
    _home = "https://api.openai.com/v1"

    def __init__(
        self,
        model: str,
        *,
        api: Literal["chat", "responses"] = "chat",
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        reasoning: Effort | None = None,
        prices: Prices | None = None,
        pool: http.Pool | None = None,
    ) -> None:
        if api not in ("chat", "responses"):
            raise ValueError(f"api must be 'chat' or 'responses', not {api!r}")
        dialect = ChatCompletions() if api == "chat" else Responses(bool((options or {}).get("store")))
        super().__init__(dialect, model, base_url, api_key, headers, options, reasoning, prices, pool)

    def _standard_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}


class _ItemPart(Struct):
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct):
    content: list[_ItemPart] | None = None
    summary: list[_ItemPart] | None = None
    call_id: str | None = None
    id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _ResponseUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: CachedTokens | None = None
    cost: Any = None


class _ResponseBody(Struct):
    output: list[dict[str, Any]] | None = None
    status: str | None = None
    incomplete_details: dict[str, Any] | None = None
    model: str | None = None
    usage: _ResponseUsage | None = None
    error: Any = None


class _ResponseEvent(Struct):
    type: str | None = None
    delta: Any = None
    item: dict[str, Any] | None = None
    output_index: int | None = None
    summary_index: int | None = None
    response: _ResponseBody | None = None
    error: Any = None


_BODY, _EVENT = msgspec.json.Decoder(_ResponseBody), msgspec.json.Decoder(_ResponseEvent)


class Responses(Dialect):
    """Each request holds the whole transcript, so that it can be repeated, and nothing need be stored."""

    name = "responses"
    path = "/responses"

    def __init__(self, is_stored: bool) -> None:
        self._is_stored = is_stored

    def body(
        self, ask: Ask[Any], messages: Sequence[Message], target: Destination, effort: Effort | None
    ) -> dict[str, Any]:
        items = [item for message in messages for item in self._items(message, target)]
        body: dict[str, Any] = {"model": target.model, "input": items, "store": False}
        if system := system_of(ask):
            body["instructions"] = system
        tools, format = tools_and_format(ask, target)
        if tools:  # Here strict is the default, and it would make every argument required.
            body["tools"] = [{"type": "function", **each, "strict": False} for each in tools]
        if format:
            body["text"] = {"format": {"type": "json_schema", **format, "strict": False}}
        if ask.max_tokens is not None:
            body["max_output_tokens"] = ask.max_tokens
        if effort is not None:
            is_shown = effort != "none" and ask._on_reasoning is not None
            body["reasoning"] = {"effort": effort} | ({"summary": "auto"} if is_shown else {})
        if effort not in (None, "none") or _ENCRYPTS.search(target.model):
            body["include"] = ["reasoning.encrypted_content"]
        return body

    def _items(self, message: Message, target: Destination) -> list[dict[str, Any]]:
        if message.role == "user":
            return [{"role": "user", "content": _content(message) if message.layout else message.content}]
        if message.role == "tool":
            text = result_text(message)
            output = _content(msgspec.structs.replace(message, content=text)) if message.layout else text
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": output}]
        items: list[dict[str, Any]] = []
        lacks_reasoning = False
        for part, fields in target.parts_of(message):
            if lacks_reasoning:  # An item with its id is refused without the reasoning that led to it.
                fields = {name: value for name, value in fields.items() if name != "id"}
            if isinstance(part, str):
                content = [{"type": "output_text", "text": part, "annotations": []}]
                items.append({"type": "message", "role": "assistant", "content": content, **fields})
            elif isinstance(part, ToolCall):
                call = {"call_id": part.id, "name": part.name, "arguments": arguments_of(part)}
                items.append({"type": "function_call", **call, **fields})
            elif isinstance(part, Native) or (
                isinstance(part, Reasoning)
                and (self._is_stored or part.data.keys() & {"encrypted_content", "content"})
            ):
                items.append(part.data)
            elif isinstance(part, Reasoning):
                lacks_reasoning = True
        while items and items[-1].get("type") == "reasoning":  # It is refused without what it led to.
            items.pop()
        return items

    def read_whole(self, body: bytes, reader: ReplyReader, target: Destination) -> Reply[Any]:
        response = reader.decode(_BODY, body)
        if response.output is None:
            raise msgspec.ValidationError("it has no `output`")
        return _reply(response, response.output, reader, target)

    async def read_stream(self, reader: ReplyReader, target: Destination) -> Reply[Any] | None:
        done: dict[int, dict[str, Any]] = {}
        async for data in reader:
            match event := reader.decode(_EVENT, data):
                case _ResponseEvent("response.output_text.delta" | "response.refusal.delta", str(piece)):
                    await reader.hear(piece, None, None)
                case _ResponseEvent(
                    "response.reasoning_summary_text.delta" | "response.reasoning_text.delta", str(piece)
                ):
                    await reader.hear(None, piece, None)
                case _ResponseEvent("response.reasoning_summary_part.added") if event.summary_index:
                    await reader.hear(None, "\n\n", None)
                case _ResponseEvent(_, str(piece)):
                    await reader.hear(None, None, piece)
                case _ResponseEvent("response.output_item.done", item=dict(item)):
                    done[len(done) if event.output_index is None else event.output_index] = item
                case _ResponseEvent(
                    "response.completed" | "response.incomplete" | "response.failed" | "response.done",
                    response=_ResponseBody() as response,
                ):
                    response.status = response.status or str(event.type).removeprefix("response.")
                    final = response.output or []  # Some servers leave it empty, having sent each item.
                    items = final if len(final) > len(done) else [done[i] for i in sorted(done)]
                    return _reply(response, items, reader, target)
                case _ResponseEvent("error"):
                    raise ErrorInBody(data)
        return None


def _reply(
    response: _ResponseBody, items: list[dict[str, Any]], reader: ReplyReader, target: Destination
) -> Reply[Any]:
    if response.error:
        raise ErrorInBody(response.error)
    if response.status in ("failed", "cancelled", "in_progress", "queued"):
        raise TruncatedStream(f"the server gave no finished reply: its status is {response.status}")
    spent = response.usage or _ResponseUsage()
    # llama.cpp calls a reply complete even when the limit has cut it.
    is_at_limit = bool(spent.output_tokens) and spent.output_tokens == reader.ask.max_tokens
    stop: StopReason | None = "length" if is_at_limit else None
    if response.status == "incomplete":
        stop = (
            "refusal" if (response.incomplete_details or {}).get("reason") == "content_filter" else "length"
        )
    parts = [part for item in items for part in _parts(item, target.origin)]
    contents = [item.get("content") or () for item in items if item.get("type") == "message"]
    if any(each.get("refusal") for content in contents for each in content):
        stop = "refusal"
    usage = usage_of(spent.input_tokens, spent.output_tokens, spent.total_tokens, spent.input_tokens_details)
    return reply_of(parts, usage, response.model or target.model, stop, cost=dollars(spent.cost))


def _parts(given: dict[str, Any], origin: str) -> Iterator[Part]:
    kind, fields = given.get("type"), {name: value for name, value in given.items() if value is not None}
    if kind not in ("message", "function_call", "reasoning"):
        yield Native(fields, origin)
        return
    item = msgspec.convert(given, _OutputItem)
    text = "".join([part.text or part.refusal or "" for part in item.content or ()])
    if kind == "reasoning":
        kept = {name: value for name, value in fields.items() if value and name != "status"}
        kept.setdefault("summary", [])
        yield Reasoning(text or "\n\n".join([part.text or "" for part in item.summary or ()]), kept, origin)
        return
    if notes := {name: fields[name] for name in _ANNOTATIONS if name in fields}:
        yield Native(notes, origin, True)
    yield (
        text
        if kind == "message"
        else ToolCall(item.call_id or item.id or "", item.name or "", item.arguments or "{}")
    )


def _content(message: Message) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    for part in message.parts:
        if isinstance(part, str) and part:
            content.append({"type": "input_text", "text": part})
        elif isinstance(part, Media) and part.media_type != PDF:
            content.append({"type": "input_image", "image_url": part._address(), "detail": "auto"})
        elif isinstance(part, Media) and part.url:
            content.append({"type": "input_file", "file_url": part.url})
        elif isinstance(part, Media):
            content.append(
                {"type": "input_file", "filename": part.name or "file.pdf", "file_data": part._address()}
            )
    return content
