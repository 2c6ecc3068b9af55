"""What the HTTP providers share: the key, the request, and turning failures into our errors."""

from __future__ import annotations

import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from taktio import http
from taktio._guard import protect_value, quote, retry_after, secrets_sent
from taktio.agents import errors
from taktio.agents.ask import Ask
from taktio.agents.errors import ModelError, PermanentError, TruncatedStream
from taktio.agents.messages import Message, Native, Reasoning, Reply, Usage
from taktio.agents.pricing import Prices, cost_of, estimate_tokens
from taktio.agents.providers import Effort, Provider, checked_effort
from taktio.agents.providers.dialect import Dialect, ErrorInBody, mended

REPLY_CHARACTERS_MAX = 64 << 20

# These have no code, only fixed phrases in a 400's error object.
_OVERFLOW = re.compile("prompt is too long|maximum context length|exceeds the maximum number of tokens")
_STALE = re.compile(
    r"`signature` in `thinking`|`(redacted_)?thinking` block|encrypted[ _]content|hought signature"
)
_WILL_NOT_MEND = (http.InvalidRequest, http.TlsError, http.TooLarge)
_USUAL_TIMEOUT, _CALLERS_TIMEOUT = http.Timeout(), http.Timeout(read=None, write=None, pool=None)
_NOT_OPTIONS = {"messages": "the prompt", "input": "the prompt", "stream": "on_text= or Agent.stream"}


class Endpoint(Provider):
    """A model behind a URL."""

    _prefix: str  # Of its environment variables.
    _home: str  # The maker's own address.

    def __init__(
        self,
        dialect: type[Dialect],
        model: str,
        base_url: str | None,
        api_key: str | None,
        headers: Mapping[str, str] | None,
        options: Mapping[str, Any] | None,
        reasoning: Effort | None,
        prices: Prices | None,
        pool: http.Pool | None,
    ) -> None:
        self.model = model
        self.prices = prices
        self.reasoning = checked_effort(reasoning)
        self._dialect = dialect
        self._base_url = base_url
        self._given_key: Callable[[], str | None] = lambda: api_key  # Hidden from what prints attributes.
        self._variable = f"{self._prefix}_API_KEY"
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._options = dict(options or {})
        self._pool = pool
        for name in self._options.keys() & _NOT_OPTIONS:
            raise ValueError(f"options cannot set {name!r}, which comes from {_NOT_OPTIONS[name]}; remove it")
        protect_value(api_key or "")

    @abstractmethod
    def _standard_headers(self, key: str) -> dict[str, str]: ...

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        messages: Sequence[Message] = ask.messages
        while True:
            try:
                return await self._exchange(ask, messages)
            except PermanentError as error:
                # Reasoning is signed over all that came before it, which the caller may since have changed.
                is_stale = error.status == 400 and _STALE.search(str(error))
                if not (is_stale and (messages := _less_reasoning(messages))):
                    raise

    async def _exchange(self, ask: Ask[Any], messages: Sequence[Message]) -> Reply[Any]:
        base, streaming = self._base(), False
        call = self._dialect(self, ask, _site(base)[1], _is_within(base, self._home))
        try:
            request = self._request(call, messages, base)
            if ask.on_text is None:
                response = await request
            else:
                try:
                    async with http.events(request) as stream:
                        streaming = True
                        if ask._progress is not None:
                            ask._progress.estimate = lambda: self._estimate(call, request, base)
                        await self._read_stream(call, stream)
                        return self._reply(call, base)
                except http.StatusError as error:
                    response = error.response
            if response.status != 200:
                raise self._failure(response.text, response)
            self._read_whole(call, response.body)
            await ask.emit_reply(
                reply := self._reply(call, base)
            )  # A server may ignore the request to stream.
            return reply
        except ErrorInBody as refused:
            if ask._progress is not None and not call.characters:
                ask._progress.estimate = None  # It never began.
            failure = self._failure(refused.args[0], None)
        except http.HttpError as error:
            failure = _kind_of(error, streaming)(self._quote(f"{self!r}: {error}"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            complaint = f"{self!r} gave a reply in another format ({error}); check base_url"
            failure = PermanentError(self._quote(complaint))
        raise failure  # Out here, so that it holds no reference to what the server said.

    async def _read_stream(self, call: Dialect, stream: http.EventStream) -> None:
        size, data = 0, ""
        async for event in stream:
            if (data := event.data) == "[DONE]":
                break
            if (size := size + len(data)) > REPLY_CHARACTERS_MAX:
                raise PermanentError(f"the reply passed {REPLY_CHARACTERS_MAX >> 20} MiB; set max_tokens")
            text, reasoning, arguments = call.read_event(data or "{}")
            call.characters += len(text or "") + len(reasoning or "") + len(arguments or "")
            if reasoning:
                await call.ask.emit_reasoning(reasoning)
            if text:
                await call.ask.emit(text)
            if call.is_over:
                break
        if not call.is_whole(data == "[DONE]"):
            raise TruncatedStream(f"{self!r} ended its stream before the reply was finished")

    def _read_whole(self, call: Dialect, body: bytes) -> None:
        try:
            return call.read_whole(body)
        except msgspec.DecodeError as error:
            # A gateway that has sent its status early can fail only by stopping short.
            if isinstance(error, msgspec.ValidationError) or body.lstrip()[:1] not in (b"{", b""):
                raise
        raise TruncatedStream(f"{self!r} ended its answer before the reply was finished")

    def _reply(self, call: Dialect, base: str) -> Reply[Any]:
        if call.cost is None:
            call.cost = self._cost(call, call.usage, base)
        return call.reply()

    def _cost(self, call: Dialect, usage: Usage, base: str) -> float | None:
        if (prices := call.ask.provider.prices or self.prices) is not None:
            return prices.cost(usage)
        if not usage.total_tokens:  # The server did not say, which does not make it free.
            return None
        cost = cost_of(usage, call.model, base)
        return cost_of(usage, self.model, base) if cost is None and call.model != self.model else cost

    def _estimate(self, call: Dialect, request: Any, base: str) -> tuple[Usage, float | None]:
        guess = estimate_tokens(request.content, call.characters)
        usage = replace(call.usage, output_tokens=guess.output_tokens) if call.usage.input_tokens else guess
        return usage, self._cost(call, usage, base)

    def _base(self) -> str:
        return (self._base_url or os.environ.get(f"{self._prefix}_BASE_URL") or self._home).strip()

    def _key(self, base: str) -> str:
        if (given := self._given_key()) is not None:
            return given.strip()
        beside_key = os.environ.get(f"{self._prefix}_BASE_URL", "")
        is_meant = _is_within(base, self._home) or _site(base) == _site(beside_key)
        return os.environ.get(self._variable, "").strip() if is_meant else ""

    def _request(self, call: Dialect, messages: Sequence[Message], address: str) -> http.Request:
        base, mark, query = address.partition("?")
        ask, key = call.ask, self._key(address)
        if call.at_home and not key and not self._headers:
            raise PermanentError(f"{self!r} has no key; set {self._variable}, or pass api_key=")
        body = call.body(messages)
        if ask.on_text is not None:
            body["stream"] = True
        if ask.temperature is not None:
            body["temperature"] = ask.temperature
        if self._options:
            body = _with_options(body, self._options)
        try:
            content = msgspec.json.encode(body)
        except UnicodeEncodeError:  # As from a file name that is not UTF-8.
            content = msgspec.json.encode(mended(body))
        return http.Request(
            "POST",
            f"{base.rstrip('/').removesuffix(call.path)}{call.path}{mark}{query}",
            headers={"content-type": "application/json"} | self._standard_headers(key) | self._headers,
            content=content,
            timeout=_USUAL_TIMEOUT if ask.timeout is None else _CALLERS_TIMEOUT,
            pool=self._pool,
            # A model call changes nothing, and llama.cpp hangs up after a stream despite its keep-alive.
            idempotent=True,
        )

    def _failure(self, error: Any, response: http.Response | None) -> ModelError:
        status, headers = (None, http.Headers()) if response is None else (response.status, response.headers)
        layers = list(_layers(error))
        objects = [layer for layer in layers if isinstance(layer, dict)]
        codes = [each.get(name) for each in objects for name in ("error_code", "code", "type", "status_code")]
        if status in (None, 200):  # As llama.cpp, vLLM and gateways report within a stream.
            status = next((code for code in codes if isinstance(code, int) and code >= 400), status)
        said = [layer.get("message") if isinstance(layer, dict) else layer for layer in layers]
        message = ": ".join(dict.fromkeys(text for text in said if text and isinstance(text, str)))
        is_overflow = status == 400 and objects and _OVERFLOW.search(message)
        kind = errors.ContextOverflow if is_overflow else errors.classify(status, *codes, headers=headers)
        answer = f"{self!r} answered {status or 'with an error'}: {message or error}{self._advice(status)}"
        return kind(self._quote(answer), status=status, retry_after=retry_after(headers))

    def _advice(self, status: int | None) -> str:
        if status in (401, 403) and self._given_key() is None and not self._key(self._base()):
            places = f"its maker or {self._prefix}_BASE_URL"
            return f"; no key was sent, and {self._variable} goes only to {places}; pass api_key="
        if status == 401:
            return f"; check {self._variable} or api_key="
        return "; check the model and base_url" if status == 404 else ""

    def _quote(self, text: str) -> str:
        return quote(text, [(self._given_key() or "").strip(), *secrets_sent(self._base(), self._headers)])


@lru_cache(maxsize=256)
def _site(url: str) -> tuple[str, str, int | None]:
    with suppress(ValueError):  # The request will say what is wrong with it.
        parts = urlsplit(url.strip())
        return parts.scheme, parts.hostname or "", parts.port or {"https": 443, "http": 80}.get(parts.scheme)
    return "", url, None


@lru_cache(maxsize=256)
def _is_within(url: str, home: str) -> bool:
    """Whether `url` is at the maker's host, or at a regional one below it."""
    (scheme, host, port), (home_scheme, home_host, home_port) = _site(url), _site(home)
    return (scheme, port) == (home_scheme, home_port) and f".{host}".endswith(f".{home_host}")


def _kind_of(error: http.HttpError, streaming: bool) -> type[ModelError]:
    if isinstance(error, http.Truncated) or (streaming and isinstance(error, http.NetworkError)):
        return TruncatedStream
    return PermanentError if isinstance(error, _WILL_NOT_MEND) else errors.TransientError


def _layers(error: Any, depth: int = 0) -> Iterator[Any]:
    """An error's objects and texts, outermost first. A gateway wraps its upstream's, often as JSON text."""
    if isinstance(error, str):
        with suppress(ValueError, RecursionError):
            error = json.loads(error)
    if isinstance(error, list):
        error = error[0] if error else None
    yield error
    if isinstance(error, dict) and depth < 8:
        for name in ("error", "detail", "details", "metadata", "raw", "innererror", "upstream_error"):
            if error.get(name):
                yield from _layers(error[name], depth + 1)


def _with_options(body: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Options add to the request's tools, lists and objects, and replace only its plain values."""
    merged = dict(body)
    for name, value in options.items():
        ours = body.get(name)
        if isinstance(ours, list) and isinstance(value, (list, tuple)) and name != "system":
            value = [*ours, *[each for each in value if each not in ours]]
        elif ours and name in ("system", "instructions", "tools"):
            raise PermanentError(f"options would replace the agent's {name}; remove {name!r} from options")
        elif isinstance(ours, dict) and isinstance(value, dict):
            value = ours | value if value.get("type") in (None, ours.get("type")) else value
        merged[name] = value
    return merged


def _less_reasoning(messages: Sequence[Message]) -> list[Message]:
    """The transcript without the reasoning of earlier runs or, if it has none, without any."""
    latest = max((place for place, each in enumerate(messages) if each.role == "user"), default=0)
    for end in (latest, len(messages)):
        if any(isinstance(part, Reasoning) for each in messages[:end] for part in each.parts):
            return [*map(_without_reasoning, messages[:end]), *messages[end:]]
    return []


def _without_reasoning(message: Message) -> Message:
    kept = [part for part in message.parts if not isinstance(part, (Reasoning, Native))]
    return Message("assistant", kept) if message.role == "assistant" else message
