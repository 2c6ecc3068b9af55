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
from taktio.agents.ask import Ask
from taktio.agents.errors import (
    ContextOverflow,
    ModelError,
    PermanentError,
    TransientError,
    TruncatedStream,
    classify,
)
from taktio.agents.messages import Message, Native, Reasoning, Reply, Usage
from taktio.agents.pricing import Prices, cost_of, estimate_tokens
from taktio.agents.providers import Effort, Provider, checked_effort
from taktio.agents.providers.dialect import Destination, Dialect, ErrorInBody, ReplyReader, mended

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
        dialect: Dialect,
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
                if not (
                    error.status == 400 and _STALE.search(str(error)) and (fewer := _less_reasoning(messages))
                ):
                    raise
                messages = fewer

    async def _exchange(self, ask: Ask[Any], messages: Sequence[Message]) -> Reply[Any]:
        reader, streaming, base = ReplyReader(ask), False, self._base()
        try:
            request, target = self._request(ask, messages, base)
            if ask.on_text is None:
                response = await request
            else:
                try:
                    async with http.events(request) as stream:
                        streaming = True
                        if ask._progress is not None:
                            ask._progress.estimate = lambda: self._estimate(ask, request, reader, base)
                        if reply := await self._dialect.read_stream(reader.follow(stream), target):
                            return self._finished(ask, reply, reader, base)
                        raise TruncatedStream(f"{self!r} ended its stream before the reply was finished")
                except http.StatusError as error:
                    response = error.response
            if response.status != 200:
                raise self._failure(response.text, response)
            reply = self._finished(ask, self._decoded(response.body, reader, target), reader, base)
            await ask.emit_reply(reply)  # A server may ignore the request to stream.
            return reply
        except ErrorInBody as refused:
            if ask._progress is not None and not reader.characters:
                ask._progress.estimate = None  # It never began.
            failure = self._failure(refused.args[0], None)
        except http.HttpError as error:
            failure = _kind_of(error, streaming)(self._quote(f"{self!r}: {error}"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            failure = PermanentError(
                self._quote(f"{self!r} gave a reply in another format ({error}); check base_url")
            )
        raise failure  # Out here, so that it holds no reference to what the server said.

    def _decoded(self, body: bytes, reader: ReplyReader, target: Destination) -> Reply[Any]:
        try:
            return self._dialect.read_whole(body, reader, target)
        except msgspec.DecodeError as error:
            # A gateway that has sent its status early can fail only by stopping short.
            if isinstance(error, msgspec.ValidationError) or body.lstrip()[:1] not in (b"{", b""):
                raise
        raise TruncatedStream(f"{self!r} ended its answer before the reply was finished")

    def _finished(self, ask: Ask[Any], reply: Reply[Any], reader: ReplyReader, base: str) -> Reply[Any]:
        if reader.needs_mending:
            reply = mended(reply)
        if reply.cost is None and (cost := self._cost(ask, reply.usage, reply.model, base)) is not None:
            return replace(reply, cost=cost)
        return reply

    def _cost(self, ask: Ask[Any], usage: Usage, model: str, base: str) -> float | None:
        if (prices := ask.provider.prices or self.prices) is not None:
            return prices.cost(usage)
        if not usage.total_tokens:  # The server did not say, which does not make it free.
            return None
        cost = cost_of(usage, model, base)
        return cost_of(usage, self.model, base) if cost is None and model != self.model else cost

    def _estimate(
        self, ask: Ask[Any], request: Any, reader: ReplyReader, base: str
    ) -> tuple[Usage, float | None]:
        guess = estimate_tokens(request.content, reader.characters)
        usage = (
            replace(reader.known, output_tokens=guess.output_tokens) if reader.known.input_tokens else guess
        )
        return usage, self._cost(ask, usage, self.model, base)

    def _base(self) -> str:
        return (self._base_url or os.environ.get(f"{self._prefix}_BASE_URL") or self._home).strip()

    def _key(self, base: str) -> str:
        if (given := self._given_key()) is not None:
            return given.strip()
        is_meant = _is_within(base, self._home) or _site(base) == _site(
            os.environ.get(f"{self._prefix}_BASE_URL", "")
        )
        return os.environ.get(self._variable, "").strip() if is_meant else ""

    def _request(
        self, ask: Ask[Any], messages: Sequence[Message], address: str
    ) -> tuple[http.Request, Destination]:
        base, mark, query = address.partition("?")
        dialect, key = self._dialect, self._key(address)
        target = Destination(dialect.name, _site(base)[1], self.model, _is_within(base, self._home))
        if target.at_home and not key and not self._headers:
            raise PermanentError(f"{self!r} has no key; set {self._variable}, or pass api_key=")
        body = dialect.body(ask, messages, target, ask.reasoning or self.reasoning)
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
        request = http.Request(
            "POST",
            f"{base.rstrip('/').removesuffix(dialect.path)}{dialect.path}{mark}{query}",
            headers={"content-type": "application/json"} | self._standard_headers(key) | self._headers,
            content=content,
            timeout=_USUAL_TIMEOUT if ask.timeout is None else _CALLERS_TIMEOUT,
            pool=self._pool,
            # A model call changes nothing, and llama.cpp hangs up after a stream despite its keep-alive.
            idempotent=True,
        )
        return request, target

    def _failure(self, error: Any, response: http.Response | None) -> ModelError:
        status, headers = (None, http.Headers()) if response is None else (response.status, response.headers)
        layers = list(_layers(error))
        objects = [layer for layer in layers if isinstance(layer, dict)]
        codes = [each.get(name) for each in objects for name in ("error_code", "code", "type", "status_code")]
        if status in (None, 200):  # As llama.cpp, vLLM and gateways report within a stream.
            status = next((code for code in codes if isinstance(code, int) and code >= 400), status)
        said = [layer.get("message") if isinstance(layer, dict) else layer for layer in layers]
        message = ": ".join(dict.fromkeys(text for text in said if text and isinstance(text, str))) or str(
            error
        )
        kind = classify(status, *codes, headers=headers)
        if status == 400 and objects and _OVERFLOW.search(message):
            kind = ContextOverflow
        answer = f"{self!r} answered {status or 'with an error'}: {message}{self._advice(status)}"
        return kind(self._quote(answer), status=status, retry_after=retry_after(headers))

    def _advice(self, status: int | None) -> str:
        if status in (401, 403) and self._given_key() is None and not self._key(self._base()):
            places = f"its maker or {self._prefix}_BASE_URL"
            return f"; no key was sent, and {self._variable} goes only to {places}; pass api_key="
        return {401: f"; check {self._variable} or api_key=", 404: "; check the model and base_url"}.get(
            status or 0, ""
        )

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
    return PermanentError if isinstance(error, _WILL_NOT_MEND) else TransientError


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
        if ours and (
            name in ("system", "instructions") or (name == "tools" and not isinstance(value, (list, tuple)))
        ):
            raise PermanentError(f"options would replace the agent's {name}; remove {name!r} from options")
        if isinstance(ours, list) and isinstance(value, (list, tuple)):
            value = [*ours, *[each for each in value if each not in ours]]
        elif (
            isinstance(ours, dict)
            and isinstance(value, dict)
            and value.get("type", ours.get("type")) == ours.get("type")
        ):
            value = ours | value
        merged[name] = value
    return merged


def _less_reasoning(messages: Sequence[Message]) -> list[Message] | None:
    """The transcript without the reasoning of earlier runs or, if it has none, without any."""
    latest = max((place for place, each in enumerate(messages) if each.role == "user"), default=0)
    for end in (latest, len(messages)):
        if any(isinstance(part, Reasoning) for each in messages[:end] for part in each.parts):
            return [*map(_without_reasoning, messages[:end]), *messages[end:]]
    return None


def _without_reasoning(message: Message) -> Message:
    if message.role != "assistant":
        return message
    return Message("assistant", [part for part in message.parts if not isinstance(part, (Reasoning, Native))])
