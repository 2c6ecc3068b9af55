"""The operation: a request, its redirects, and its whole response."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from functools import lru_cache
from math import inf
from typing import Any

import msgspec

import taktio
from taktio.core.lowlevel import duration
from taktio.http import urls
from taktio.http.decoding import MOST_BODY_BYTES, Decoder, codings_in
from taktio.http.errors import ConnectError, InvalidRequest, NetworkError, ProtocolError, TimedOut, TooLarge
from taktio.http.exchange import Exchange
from taktio.http.pool import DEFAULT, Pool
from taktio.http.response import Response, headers_of
from taktio.http.writing import Body, RequestHead, Text, make_head, redirected, with_defaults

_MOST_REDIRECTS = 20


class Timeout(msgspec.Struct, frozen=True, kw_only=True):
    """A request's time limits, each in seconds or None for no limit.

    Attributes:
        connect: For the name's look-up, TCP, the proxy's tunnel and TLS together.
        read: For each wait for more of the response.
        write: For each wait to send more of the request.
        pool: For the wait for a free connection.
        total: For the whole of an awaited `Request`. A stream has none: it lasts while bytes keep coming.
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


class Request(taktio.Op[Response]):
    """An HTTP request. Awaiting it gives the whole `Response`, whatever its status.

    Args:
        method: Such as "GET" or "POST".
        url: An http or https URL. A user and password in it are sent as Basic authentication.
        headers: They replace the defaults for Host, User-Agent, Accept-Encoding and Content-Type.
        content: Bytes or text; or, sent in chunks, a binary file or a plain or async iterable of bytes.
        json: A body to send as JSON, in place of `content`.
        timeout: A `Timeout`, or the seconds for all of its limits, or None for none.
        max_body: The most bytes to hold of the response, once decompressed.
        pool: The `Pool` to use in place of the default one.
        idempotent: Whether sending it twice does no harm. By default the method decides.
        follow_redirects: Whether to follow up to 20 redirects. Where one leads to another scheme, host
            or port, headers that may hold credentials are dropped: any whose name has auth, cookie, key,
            token, secret, password, credential, session or signature in it.
    """

    journal_kind = "http"
    __slots__ = (
        "_idempotent",
        "_is_json",
        "_spent",
        "content",
        "follow_redirects",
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
        follow_redirects: bool = False,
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
        self.follow_redirects = follow_redirects
        self._idempotent, self._is_json, self._spent = idempotent, json is not None, False
        self._head()  # Refuse a bad request where it is built.

    def _head(self, accept: str | None = None) -> RequestHead:
        # Not kept, because a handler may change the URL or the headers before it forwards.
        headers = self.headers if type(self.headers) is tuple else _pairs(self.headers)
        return _head(self.method, self.url, headers, self._is_json, self._idempotent, accept)

    @property
    def idempotent(self) -> bool:
        """Whether it may be sent again when the fate of the first sending is unknown."""
        return self._head().idempotent

    def describe(self) -> dict[str, Any]:
        """For logs and spans, in OpenTelemetry's words."""
        origin = self._head().origin
        return {
            "name": self.method,
            "kind": "http",
            "http.request.method": self.method,
            "server.address": origin.host,
            "server.port": origin.port,
        }

    def describe_result(self, response: Response) -> dict[str, Any]:
        """The status, in the same words."""
        status = response.status
        return {"http.response.status_code": status, "error.type": str(status) if status >= 400 else None}

    async def perform(self) -> Response:
        limits = self.timeout
        exchange = Exchange(self._head(), exchange_settings(limits, True))
        try:
            async with taktio.timeout(limits.total):
                await self._start(exchange)
                parser, limit = exchange.parser, self.max_body
                if exchange.complete() and parser.received <= limit and not parser.encoded:
                    body = parser.take()
                else:
                    body = await read_all(exchange, body_reader(exchange, limit), limit, [])
        except BaseException as error:
            exchange.close()
            if limits.total is None or not isinstance(error, TimeoutError) or isinstance(error, TimedOut):
                raise
            raise exchange.timed_out(limits.total) from None
        return Response(parser.status, headers_of(parser.head), body)

    def _start(self, exchange: Exchange) -> Awaitable[None]:
        """Send it, and wait for the head of the last response."""
        if self.follow_redirects:
            return self._follow_redirects(exchange)
        return exchange.start((self.pool or DEFAULT)._local_pool(), self._body())

    async def _follow_redirects(self, exchange: Exchange) -> None:
        pool, method = (self.pool or DEFAULT)._local_pool(), exchange.request.method
        for _ in range(_MOST_REDIRECTS + 1):
            acted = exchange.request.method != method  # The server took the body, and sent us to its answer.
            try:
                await exchange.start(pool, b"" if acted else self._body())
            except (ConnectError, TimedOut) as error:
                if not acted or getattr(error, "phase", None) in ("read", "write"):
                    raise
                # Their classes would promise that nothing was sent.
                raise NetworkError(f"the request was answered with a redirect, but then {error}") from error
            status, location = exchange.parser.status, headers_of(exchange.parser.head).get("location")
            if not location or status not in (301, 302, 303, 307, 308):
                return
            try:
                head = redirected(exchange.request, status, location)
            except ValueError as error:
                raise ProtocolError(
                    f"{exchange.request.origin} sent a redirect that cannot be followed: {error}"
                ) from None
            await exchange.linger()
            exchange.redirect(head)
        raise TooLarge(f"the request was redirected over {_MOST_REDIRECTS} times, probably in a circle")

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
    method: str,
    url: str,
    headers: tuple[tuple[Text, Text], ...],
    is_json: bool,
    idempotent: bool | None,
    accept: str | None,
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
        "Accept": accept,
        "Accept-Encoding": "gzip",
        "Content-Type": "application/json" if is_json else None,
        "Authorization": authorization,
    }
    return with_defaults(given, [(name, value) for name, value in defaults.items() if value is not None])


@lru_cache(64)
def exchange_settings(limits: Timeout, whole: bool) -> dict[str, Any]:
    """A limit that the total would reach first is left out, which saves its timer."""
    total = limits.total if whole and limits.total is not None else inf
    each = msgspec.structs.asdict(limits).items()
    return {"timeout": {phase: seconds for phase, seconds in each if seconds is not None and seconds < total}}


def body_reader(exchange: Exchange, limit: int) -> Callable[[], Awaitable[bytes]]:
    """A function that gives the next piece of the decoded body, or b"" at its end."""
    parser = exchange.parser
    if not (parser.encoded and parser.length):
        return exchange.read
    names = codings_in(headers_of(parser.head)["content-encoding"])
    return Decoder(names, exchange.read, limit).read if names else exchange.read


async def read_all(
    exchange: Exchange, read: Callable[[], Awaitable[bytes]], limit: int, pieces: list[bytes]
) -> bytes:
    """All the rest of a body. If this fails, `pieces` holds what came first."""
    size = 0
    try:
        too_long = not exchange.complete() and exchange.parser.length > limit
        while not too_long and (piece := await read()):
            size += len(piece)
            if not (too_long := size > limit):
                pieces.append(piece)
    finally:
        exchange.close()
    if too_long:
        raise TooLarge(
            f"the response's body is over the limit of {limit} bytes; "
            "raise max_body, or read it with http.stream()"
        )
    return b"".join(pieces)
