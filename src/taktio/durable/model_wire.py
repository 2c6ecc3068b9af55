"""What the vendors' model calls look like over HTTP: which requests are one, and what each spent."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import msgspec

from taktio.agents import Usage
from taktio.agents.pricing import cost_of, estimate_tokens
from taktio.durable.describe import digest
from taktio.durable.wording import Wording, wording

# The end of a path, and the fields of which its body has one. Other services have a `/messages` too.
_ENDPOINT = re.compile(
    r"(/chat/completions|/responses|/messages|/embeddings"
    r"|/models/([^/:]+):(?:(?:streamG|g)enerateContent|embedContent|batchEmbedContents|(?:streamR|r)awPredict))/?$"
)
_INPUTS = "messages", "input", "contents", "content", "requests", "prompt"
_SYSTEMS = "system", "instructions", "systemInstruction", "system_instruction"
_FORMS = "stream", "n", "response_format", "text", "output_format", "output_config", "previous_response_id"
_UNSTABLE = frozenset({"id", "call_id", "cache_control"})  # A framework makes ids up if a server gives none.
_ROLES = {"developer": "system", "model": "assistant", "function": "tool"}
_RESULTS = frozenset({"tool_result", "functionResponse", "function_response"})
_LAST_EVENT = re.compile(
    rb'^(data: ?\[DONE\]|(event: ?|data: ?\{"type": ?")'
    rb"(message_stop|response\.(completed|incomplete|failed))\b)",
    re.MULTILINE,
)
_ERROR = re.compile(rb'"error": ?[{"]|"type": ?"error"')
_ENDING = re.compile(
    rb'"(?:finish_reason|stop_reason|finishReason)": ?"(?!null)\w|data: ?\{(?:%b)' % _ERROR.pattern
)
_ENDING_BYTES = 24  # A chunk may end within one.
_USAGE = re.compile(rb'"usage(?:Metadata)?": ?\{')
_DELTA = re.compile(rb'"(?:content|text|delta|arguments|partial_json|thinking)": ?"((?:[^"\\]|\\.)*)"')


class ModelCall:
    """A request to a model. Its `digest` leaves out the host, the query and the headers, which hold keys."""

    def __init__(self, url: str, endpoint: str, model: str, content: bytes, body: dict[str, Any]) -> None:
        self.label = f"Model {model}"[:200].rstrip()
        self.digest = digest([endpoint, content], depth=0)
        self.content = content
        self._url, self._endpoint, self._model, self._body = url, endpoint, model, body

    @classmethod
    def of(cls, request: Any) -> ModelCall | None:
        url = request.url
        if request.method != "POST" or (found := _ENDPOINT.search(url.path)) is None:
            return None
        try:
            body = msgspec.json.decode(content := request.content, type=dict)
        except (ValueError, RuntimeError):  # The latter for a body that is streamed, as an upload is.
            return None
        model = found[2] or body.get("model") or ("" if "/openai/deployments/" in url.path else None)
        if not isinstance(model, str) or not any(name in body for name in _INPUTS):
            return None
        return cls(f"{url.scheme}://{url.host}{url.path}", found[1], model, content, body)

    def streams(self, response: Any) -> bool:
        """Whether the caller may want the start of the reply before its end."""
        is_asked = self._body.get("stream") or ":stream" in self._endpoint
        return bool(is_asked or "application/json" not in response.headers.get("content-type", ""))

    def wording(self) -> Wording | None:
        """None for embeddings, whose input is data."""
        body = self._body
        if "mbed" in self._endpoint:
            return None
        items = body.get("messages") or body.get("input") or body.get("contents") or []
        items = items if isinstance(items, list) else [{"role": "user", "content": items}]
        turns = [(_role(item), item) for item in items if isinstance(item, dict)]
        system = [_parts(body[name])[0] for name in _SYSTEMS if name in body]
        system += [_content(item)[0] for role, item in turns if role == "system"]
        turns = [turn for turn in turns if turn[0] != "system"]
        shape = [self._endpoint, self._model, list(map(body.get, _FORMS))]
        return wording(shape, "\n".join(system), [role for role, _ in turns], lambda n: _content(turns[n][1]))

    def spent(self, reply: bytes, *, is_stream: bool) -> tuple[int, float | None]:
        """Its tokens and dollars. They are guessed if the reply does not say, as a broken one does not."""
        counts: dict[str, Any] = {}
        for line in reply.splitlines() if is_stream else [reply]:
            if _USAGE.search(line):
                with suppress(ValueError):
                    events = _decode_event(line.removeprefix(b"data:"))
                    for event in events if isinstance(events, list) else [events]:
                        event = event.message or event.response or event
                        counts |= {k: v for k, v in (event.usage or event.usageMetadata or {}).items() if v}
        usage = _usage(counts)
        if not usage.total_tokens or (is_stream and not is_last(reply) and "promptTokenCount" not in counts):
            guess = estimate_tokens(self.content, sum(map(len, _DELTA.findall(reply))))
            read, written = (
                usage.input_tokens or guess.input_tokens,
                max(usage.output_tokens, guess.output_tokens),
            )
            usage = msgspec.structs.replace(usage, input_tokens=read, output_tokens=written)
        cost = counts.get("cost")
        return usage.total_tokens, cost if type(cost) is float else cost_of(usage, self._model, self._url)


def is_last(events: bytes | bytearray) -> bool:
    """Whether a stream so far ends with the event that closes it. SDKs read no further."""
    blank = b"\n\n" if events.endswith(b"\n\n") else b"\r\n\r\n" if events.endswith(b"\r\n\r\n") else None
    if blank is None:
        return False
    start = max(0, events.rfind(blank, 0, -len(blank)))
    return _LAST_EVENT.search(events, start) is not None


def is_ending(events: bytearray, start: int) -> bool:
    """Whether what came from `start` on says that the reply has finished, or has failed."""
    return _ENDING.search(events, max(0, start - _ENDING_BYTES)) is not None


def has_error(reply: bytes | bytearray) -> bool:
    """Gateways and streams report errors with the status 200."""
    return _ERROR.search(reply) is not None


class _Event(msgspec.Struct):
    usage: dict[str, Any] | None = None
    usageMetadata: dict[str, Any] | None = None
    message: _Event | None = None
    response: _Event | None = None


_decode_event = msgspec.json.Decoder(_Event | list[_Event]).decode


def _usage(counts: dict[str, Any]) -> Usage:
    def count(*names: str, within: Any = counts) -> int:
        for name in names if isinstance(within, dict) else ():
            if type(number := within.get(name)) is int and number > 0:
                return min(number, 1 << 40)
        return 0

    cache_read, cache_write = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    read = count("prompt_tokens", "input_tokens", "promptTokenCount") + cache_read + cache_write
    written = count("completion_tokens", "output_tokens", "candidatesTokenCount")
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
    cache_read = cache_read or count("cachedContentTokenCount") or count("cached_tokens", within=details)
    # Gemini and xAI count reasoning in the total alone.
    return Usage(read, max(written, count("total_tokens", "totalTokenCount") - read), cache_read, cache_write)


def _role(item: dict[str, Any]) -> str:
    if "role" not in item and "type" in item:  # One of the Responses API's calls, or its output.
        return "tool" if str(item["type"]).endswith("_output") else "assistant"
    role = str(item.get("role", "user"))
    if role == "user" and not isinstance(item.get("content"), str):
        others = _parts(item.get("content") or item.get("parts"))[1]
        if any(part.get("type") == "tool_result" or not _RESULTS.isdisjoint(part) for part in others):
            return "tool"
    return _ROLES.get(role, role)


def _content(item: dict[str, Any]) -> tuple[str, Any]:
    if "role" not in item and "type" in item:
        return "", _stable(item)
    text, others = _parts(item.get("content") or item.get("parts"))
    calls = item.get("tool_calls")
    return text, _stable([others, calls]) if others or calls else None


def _parts(content: Any) -> tuple[str, list[dict[str, Any]]]:
    """A message's text, and its other parts."""
    if isinstance(content, dict):
        content = content.get("parts")
    if not isinstance(content, list):
        return content if isinstance(content, str) else "", []
    parts = [part for part in content if isinstance(part, dict)]
    texts = [part["text"] for part in parts if isinstance(part.get("text"), str)]
    return "\n".join(texts), [part for part in parts if "text" not in part]


def _stable(value: Any, depth: int = 2) -> Any:
    """Without the ids of calls. An `id` that lies deeper is an argument."""
    if isinstance(value, list):
        return [_stable(item, depth) for item in value]
    if isinstance(value, dict) and depth:
        return {
            key: _stable(item, depth - 1) if key == "functionCall" else item
            for key, item in value.items()
            if key not in _UNSTABLE
        }
    return value
