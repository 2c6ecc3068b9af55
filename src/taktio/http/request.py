"""The operation."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

import taktio
from taktio.core.lowlevel import duration
from taktio.http import urls
from taktio.http.decoding import MOST_BODY_BYTES, BodyReader, is_encoded
from taktio.http.errors import InvalidRequest, Phase, TimedOut
from taktio.http.exchange import Exchange
from taktio.http.parsing import headers_of
from taktio.http.pool import DEFAULT, Pool
from taktio.http.response import Response
from taktio.http.writing import Body, RequestHead, Text, make_head


class Timeout(msgspec.Struct, frozen=True, kw_only=True):
    """Seconds, or None for no limit. `read` and `write` are for each wait, not for a whole body.

    `total` is for the whole of an awaited `Request`. A stream has none: it lasts while bytes keep coming.
    """

    connect: float | None = 30.0
    read: float | None = 600.0
    write: float | None = 600.0
    pool: float | None = 600.0
    total: float | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if (seconds := getattr(self, name)) is not None:
                duration(seconds, f"the {name} timeout")

    def _each_wait(self, phase: Phase) -> float | None:
        return getattr(self, phase)  # type: ignore[no-any-return]

    def _within_total(self, phase: Phase) -> float | None:
        seconds = getattr(self, phase)
        return None if seconds is None or seconds >= self.total else seconds


class Request(taktio.Op[Response]):
    """An HTTP request. Awaiting it gives the whole `Response`, whatever its status.

    `content` is bytes, text, a binary file, or a plain or async iterable of bytes. A number for
    `timeout` sets every limit of `Timeout`. `max_body` limits the response's body, once decompressed.
    `idempotent` says whether sending it twice does no harm; by default the method decides.
    """

    __slots__ = (
        "_idempotent",
        "_is_json",
        "_spent",
        "content",
        "headers",
        "max_body",
        "method",
        "pool",
        "timeout",
        "url",
    )

    def __init__(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | Mapping[bytes, bytes] | Iterable[tuple[Text, Text]] | None = None,
        content: Body | str | None = None,
        json: Any = None,
        timeout: Timeout | float | None = Timeout(),  # noqa: B008 (it is frozen)
        max_body: int = MOST_BODY_BYTES,
        pool: Pool | None = None,
        idempotent: bool | None = None,
    ) -> None:
        if json is not None:
            if content is not None:
                raise InvalidRequest("a request has one body: pass content or json, not both")
            content = msgspec.json.encode(json)
        self.method = method.upper()
        self.url = url
        self.headers: tuple[tuple[Text, Text], ...] = _pairs(headers) if headers else ()
        self.content = content if type(content) is bytes else _checked_body(content)
        self.timeout = timeout if isinstance(timeout, Timeout) else _uniform(timeout)
        self.max_body = max_body
        self.pool = pool
        self._idempotent, self._is_json, self._spent = idempotent, json is not None, False
        _ = self._head  # Refuse a bad request where it is built.

    @property
    def _head(self) -> RequestHead:
        # Not kept, because a handler may change the URL or the headers before it forwards.
        headers = self.headers if type(self.headers) is tuple else _pairs(self.headers)
        return _head(self.method, self.url, headers, self._is_json, self._idempotent)

    @property
    def idempotent(self) -> bool:
        """Whether it may be sent again when the fate of the first sending is unknown."""
        return self._head.idempotent

    def describe(self) -> dict[str, Any]:
        """For logs and spans, in OpenTelemetry's words."""
        origin = self._head.origin
        return {
            "name": self.method,
            "kind": "http",
            "http.request.method": self.method,
            "server.address": origin.host,
            "server.port": origin.port,
        }

    def describe_result(self, response: Response) -> dict[str, Any]:
        status = response.status
        return {"http.response.status_code": status, "error.type": str(status) if status >= 400 else None}

    async def perform(self) -> Response:
        limits = self.timeout
        exchange = Exchange(self._head, limits._each_wait if limits.total is None else limits._within_total)
        try:
            async with taktio.timeout(limits.total):
                await exchange.start(self.pool or DEFAULT, self._body())
                body = exchange.ready
                if not exchange.complete or len(body) > self.max_body or is_encoded(exchange.head):
                    body = await BodyReader(exchange, self.max_body).read_all([])
        except TimeoutError as error:
            if limits.total is None or isinstance(error, TimedOut):
                raise
            raise exchange.timed_out(limits.total) from None
        return Response(exchange.status, headers_of(exchange.head), body)

    def _body(self) -> Body:
        if self._spent:
            raise InvalidRequest("this request's streamed body has been used up; build a new Request")
        if type(self.content) is not bytes:
            self._spent = hasattr(self.content, "__next__") or hasattr(self.content, "__anext__")
        return self.content

    def __repr__(self) -> str:
        return f"Request({self.method!r}, '{urls.parse(self.url)!r}')"


def _pairs(headers: Any) -> tuple[tuple[Text, Text], ...]:
    return tuple(headers.items() if hasattr(headers, "items") else map(tuple, headers))


def _checked_body(content: Any) -> Body:
    if content is None:
        return b""
    if isinstance(content, str):
        return content.encode()
    if isinstance(content, (bytes, bytearray, memoryview)):
        return bytes(content)
    if isinstance(content, Mapping) or not isinstance(content, (Iterable, AsyncIterable)):
        raise TypeError(
            f"content must be bytes, text or an iterable of bytes, not {type(content).__name__}; "
            "pass other data as json="
        )
    return content


@lru_cache(64)
def _uniform(seconds: float | None) -> Timeout:
    return Timeout(connect=seconds, read=seconds, write=seconds, pool=seconds, total=seconds)


@lru_cache(256)  # A client sends the same few heads over and over.
def _head(
    method: str, url: str, headers: tuple[tuple[Text, Text], ...], is_json: bool, idempotent: bool | None
) -> RequestHead:
    if not isinstance(url, str):
        raise TypeError(f"the URL must be a str, not {type(url).__name__}")
    origin, target, authorization = urls.parse(url)
    given = make_head(origin, method, target, headers)
    if idempotent is not None:
        given.idempotent = idempotent
    defaults: dict[str, Text | None] = {
        "Host": origin.authority,
        "User-Agent": "taktio",
        "Accept-Encoding": "gzip",
        "Content-Type": "application/json" if is_json else None,
        "Authorization": authorization,
    }
    return with_defaults(given, [(name, value) for name, value in defaults.items() if value is not None])


def with_defaults(head: RequestHead, defaults: list[tuple[str, Text]]) -> RequestHead:
    names = b"\n" + head.lines.lower()
    missing = [(name, value) for name, value in defaults if f"\n{name.lower()}:".encode() not in names]
    added = make_head(head.origin, head.method.decode(), head.target, missing)
    return msgspec.structs.replace(head, lines=added.lines + head.lines)
