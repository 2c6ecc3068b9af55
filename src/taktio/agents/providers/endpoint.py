"""What the HTTP providers share: the key, the request, and turning failures into our errors."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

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
from taktio.agents.messages import Prices, Reply, ToolCall
from taktio.agents.providers import Provider
from taktio.agents.schema import in_words

REPLY_CHARACTERS_MAX = 64 << 20

# Anthropic and vLLM have no code for an overflow, only a fixed phrase in a 400's error object.
_OVERFLOW_PHRASES = ("prompt is too long", "maximum context length")
_WILL_NOT_MEND = (http.InvalidRequest, http.TlsError, http.TooLarge)


class Refused(Exception):
    """A body or an event held an error object, which is this exception's argument."""


class Events:
    """The data of a stream's events, up to a limit on their total size."""

    def __init__(self, stream: http.EventStream) -> None:
        self._stream = stream
        self._size = 0

    def __aiter__(self) -> Events:
        return self

    async def __anext__(self) -> str:
        while not (data := (await anext(self._stream)).data):
            pass
        self._size += len(data)
        if self._size > REPLY_CHARACTERS_MAX:
            raise PermanentError(
                f"the reply's events passed {REPLY_CHARACTERS_MAX >> 20} MiB; set max_tokens"
            )
        return data


class Endpoint(Provider):
    """A model behind a URL.

    `base_url` and `api_key` default to the environment's, as read at each call. `options` are added to the
    body of each request, and `pool` gives the TLS and proxy settings.
    """

    _prefix: str  # Of its environment variables.
    _home: str  # The maker's own address.
    _path: str

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        prices: Prices | None = None,
        pool: http.Pool | None = None,
    ) -> None:
        self.model = model
        self.prices = prices
        self._base_url = base_url
        self._given_key: Callable[[], str | None] = lambda: api_key  # Hidden from what prints attributes.
        self._variable = f"{self._prefix}_API_KEY"
        protect_value(api_key or "")
        self._headers = dict(headers or {})
        self._options = dict(options or {})
        self._pool = pool

    @abstractmethod
    def _standard_headers(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def _body(self, ask: Ask[Any], at_home: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _read_whole(self, body: bytes) -> Reply[Any]: ...

    @abstractmethod
    async def _read_stream(self, events: Events, ask: Ask[Any]) -> Reply[Any]: ...

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        streaming = False
        try:
            request = self._request(ask)
            if ask.on_text is None:
                response = await request
            else:
                try:
                    async with http.events(request) as stream:
                        streaming = True
                        return await self._read_stream(Events(stream), ask)
                except http.StatusError as error:
                    response = error.response
            if response.status != 200:
                raise self._rejection(response)
            reply = self._decoded(response.body)
            await ask.emit(reply.text)  # A server may ignore the request to stream.
            return reply
        except Refused as refused:
            failure = self._failure(refused.args[0], None)
        except http.HttpError as error:
            failure = _kind_of(error, streaming)(self._quote(f"{self!r}: {error}"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            failure = PermanentError(
                self._quote(f"{self!r} gave a reply in another format ({error}); check base_url")
            )
        raise failure  # Out here, so that it holds no reference to what the server said.

    def _decoded(self, body: bytes) -> Reply[Any]:
        try:
            return self._read_whole(body)
        except msgspec.DecodeError as error:
            # A gateway that has sent its status early can fail only by stopping short.
            if isinstance(error, msgspec.ValidationError) or body.lstrip()[:1] not in (b"{", b""):
                raise
        raise TruncatedStream(f"{self!r} ended its answer before the reply was finished")

    def _key(self) -> str:
        given = self._given_key()
        return (os.environ.get(self._variable, "") if given is None else given).strip()

    def _base(self) -> str:
        return (self._base_url or os.environ.get(f"{self._prefix}_BASE_URL") or self._home).strip()

    def _request(self, ask: Ask[Any]) -> http.Request:
        base, mark, query = self._base().partition("?")
        base, key = base.rstrip("/"), self._key()
        if base == self._home and not key and not self._headers:
            raise PermanentError(f"{self!r} has no key; set {self._variable}, or pass api_key=")
        body = self._body(ask, base == self._home)
        if ask.temperature is not None:
            body["temperature"] = ask.temperature
        body.update(self._options)
        headers = self._standard_headers(key) | {name.lower(): v for name, v in self._headers.items()}
        url = f"{base.removesuffix(self._path)}{self._path}{mark}{query}"
        # A model call changes nothing, and llama.cpp hangs up after a stream despite promising keep-alive.
        return http.Request("POST", url, headers=headers, json=body, pool=self._pool, idempotent=True)

    def _rejection(self, response: http.Response) -> ModelError:
        said: Any = response.text
        with suppress(ValueError, RecursionError):
            said = response.json()
        failure = self._failure(said.get("error", said) if isinstance(said, dict) else said, response)
        failure.retry_after = retry_after(response.headers)
        return failure

    def _failure(self, error: Any, response: http.Response | None) -> ModelError:
        status, headers = (None, None) if response is None else (response.status, response.headers)
        match error:
            case {"details": {"error_code": code}} | {"code": code}:
                pass
            case _:
                code = None
        fields = error if isinstance(error, dict) else {}
        if status is None and isinstance(code, int):  # As llama.cpp and vLLM report within a stream.
            status = code
        message = str(fields.get("message", error))
        kind = classify(status, code, fields.get("type"), headers=headers)
        if status == 400 and fields and any(phrase in message for phrase in _OVERFLOW_PHRASES):
            kind = ContextOverflow
        advice = {401: f"; check {self._variable} or api_key=", 404: "; check the model and base_url"}
        answer = f"{self!r} answered {status or 'with an error'}: {message}{advice.get(status or 0, '')}"
        return kind(self._quote(answer), status=status)

    def _quote(self, text: str) -> str:
        return quote(text, [self._key(), *secrets_sent(self._base(), self._headers)])


def _kind_of(error: http.HttpError, streaming: bool) -> type[ModelError]:
    if isinstance(error, http.Truncated) or (streaming and isinstance(error, http.NetworkError)):
        return TruncatedStream
    return PermanentError if isinstance(error, _WILL_NOT_MEND) else TransientError


def system_of(ask: Ask[Any]) -> str | None:
    """Local servers constrain a model to the schema without showing it, so it is always told as well."""
    if ask.schema is None:
        return ask.system
    return f"{ask.system}\n\n{in_words(ask.schema)}" if ask.system else in_words(ask.schema)


_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def arguments_of(call: ToolCall) -> str:
    """A call's arguments as a JSON object. Servers refuse a transcript with any other, even their own."""
    try:
        _object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return "{}"
    return call.arguments
