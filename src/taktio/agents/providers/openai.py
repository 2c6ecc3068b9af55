"""OpenAI, and its Responses API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from taktio import http
from taktio.agents.messages import PDF, Media, Message, Native, Part, Reasoning, ToolCall
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort
from taktio.agents.providers.chat import ChatCompletions, OpenAIUsage, tools_and_format
from taktio.agents.providers.dialect import Dialect, ErrorInBody, Pieces, arguments_of, result_text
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
        dialect = ChatCompletions if api == "chat" else Responses
        super().__init__(dialect, model, base_url, api_key, headers, options, reasoning, prices, pool)

    def _standard_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}


class _ItemPart(Struct):
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct):
    content: list[_ItemPart] = []
    summary: list[_ItemPart] = []
    call_id: str = ""
    id: str = ""
    name: str = ""
    arguments: str = ""


class _ResponseBody(Struct):
    output: list[dict[str, Any]] | None = None
    status: str | None = None
    incomplete_details: dict[str, Any] | None = None
    model: str | None = None
    usage: OpenAIUsage | None = None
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

    api = "responses"
    path = "/responses"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._output: dict[int, dict[str, Any]] = {}

    def body(self, messages: Sequence[Message]) -> dict[str, Any]:
        items = [item for message in messages for item in self._items(message)]
        body: dict[str, Any] = {"model": self.model, "input": items, "store": False}
        if system := self.system():
            body["instructions"] = system
        ask, effort, (tools, format) = self.ask, self.effort, tools_and_format(self)
        if tools:  # Here strict is the default, and it would make every argument required.
            body["tools"] = [{"type": "function", **each, "strict": False} for each in tools]
        if format:
            body["text"] = {"format": {"type": "json_schema", **format, "strict": False}}
        if ask.max_tokens is not None:
            body["max_output_tokens"] = ask.max_tokens
        if effort is not None:
            is_shown = effort != "none" and ask._on_reasoning is not None
            body["reasoning"] = {"effort": effort} | ({"summary": "auto"} if is_shown else {})
        if effort not in (None, "none") or _ENCRYPTS.search(self.model):
            body["include"] = ["reasoning.encrypted_content"]
        return body

    def _items(self, message: Message) -> list[dict[str, Any]]:
        if message.role == "user":
            return [{"role": "user", "content": _content(message) if message.layout else message.content}]
        if message.role == "tool":
            text = result_text(message)
            output = _content(msgspec.structs.replace(message, content=text)) if message.layout else text
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": output}]
        items: list[dict[str, Any]] = []
        lacks_reasoning = False
        for part, fields in self.parts_of(message):
            if lacks_reasoning:  # An item with its id is refused without the reasoning that led to it.
                fields = {name: value for name, value in fields.items() if name != "id"}
            if isinstance(part, str):
                content = [{"type": "output_text", "text": part, "annotations": []}]
                items.append({"type": "message", "role": "assistant", "content": content, **fields})
            elif isinstance(part, ToolCall):
                call = {"call_id": part.id, "name": part.name, "arguments": arguments_of(part)}
                items.append({"type": "function_call", **call, **fields})
            elif isinstance(part, Native) or (isinstance(part, Reasoning) and self._is_readable(part)):
                items.append(part.data)
            elif isinstance(part, Reasoning):
                lacks_reasoning = True
        while items and items[-1].get("type") == "reasoning":  # It is refused without what it led to.
            items.pop()
        return items

    def _is_readable(self, part: Reasoning) -> bool:
        return bool(
            self.endpoint._options.get("store") or part.data.keys() & {"encrypted_content", "content"}
        )

    def read_whole(self, body: bytes) -> None:
        if (response := self.decode(_BODY, body)).output is None:
            raise msgspec.ValidationError("it has no `output`")
        self._finish(response, "")

    def read_event(self, data: str) -> Pieces:
        event = self.decode(_EVENT, data)
        kind = (event.type or "").removeprefix("response.")
        match kind, event.delta:
            case "output_text.delta" | "refusal.delta", str(piece):
                return piece, None, None
            case "reasoning_summary_text.delta" | "reasoning_text.delta", str(piece):
                return None, piece, None
            case "reasoning_summary_part.added", _ if event.summary_index:
                return None, "\n\n", None
            case _, str(piece):
                return None, None, piece
            case "output_item.done", _ if event.item:
                self._output[len(self._output) if event.output_index is None else event.output_index] = (
                    event.item
                )
            case "completed" | "incomplete" | "failed" | "done", _ if event.response:
                self._finish(event.response, kind)
            case "error", _:
                raise ErrorInBody(data)
        return None, None, None

    def _finish(self, response: _ResponseBody, kind: str) -> None:
        if response.error:
            raise ErrorInBody(response.error)
        if len(response.output or ()) > len(self._output):  # Some leave it empty, having sent each item.
            self._output = dict(enumerate(response.output or ()))
        self.is_over, self.model, self.ending = True, response.model or self.model, response.status or kind
        self.usage, self.cost = (response.usage or OpenAIUsage()).counted()
        if (response.incomplete_details or {}).get("reason") == "content_filter":
            self.ending = "refusal"
        elif self.ending in ("completed", "") and self.usage.output_tokens == self.ask.max_tokens:
            self.ending = "length"  # llama.cpp calls a reply complete even when the limit has cut it.

    def parts(self) -> Iterator[Part]:
        for _, given in sorted(self._output.items()):
            fields = {name: value for name, value in given.items() if value is not None}
            if fields.get("type") in ("message", "function_call", "reasoning"):
                yield from self._parts_in(msgspec.convert(fields, _OutputItem), fields)
            else:
                yield Native(fields, self.origin)

    def _parts_in(self, item: _OutputItem, fields: dict[str, Any]) -> Iterator[Part]:
        text = "".join([part.text or part.refusal or "" for part in item.content])
        if fields["type"] == "reasoning":
            kept = {name: value for name, value in fields.items() if value and name != "status"}
            kept.setdefault("summary", [])
            yield Reasoning(
                text or "\n\n".join([part.text or "" for part in item.summary]), kept, self.origin
            )
            return
        if any(part.refusal for part in item.content):
            self.ending = "refusal"
        if notes := {name: fields[name] for name in _ANNOTATIONS if name in fields}:
            yield Native(notes, self.origin, True)
        is_text = fields["type"] == "message"
        yield text if is_text else ToolCall(item.call_id or item.id, item.name, item.arguments or "{}")


def _content(message: Message) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    for part in message.parts:
        if isinstance(part, str) and part:
            content.append({"type": "input_text", "text": part})
        elif isinstance(part, Media) and part.media_type != PDF:
            content.append({"type": "input_image", "image_url": part._address(), "detail": "auto"})
        elif isinstance(part, Media):
            inline = {"filename": part.name or "file.pdf", "file_data": part._address()}
            content.append({"type": "input_file"} | ({"file_url": part.url} if part.url else inline))
    return content
