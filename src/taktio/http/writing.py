"""A request as bytes. Nothing that a caller gives can end a line, so nothing can add a header."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from functools import lru_cache
from itertools import starmap
from operator import itemgetter
from typing import Any
from urllib.parse import urljoin

import msgspec

from taktio.http import urls
from taktio.http.errors import InvalidRequest
from taktio.http.response import Headers
from taktio.http.urls import Origin, Proxy
from taktio.ops import Call

Text = str | bytes
Body = bytes | Iterable[bytes] | AsyncIterable[bytes]

_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(rb"[\0\n\v\f\r]")  # Others pass: a cookie goes back as its server wrote it.
_TARGET = re.compile(rb"[\x21-\x7e]+")
_IDEMPOTENT = frozenset([b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE", b"TRACE"])
_OF_ORIGIN = re.compile(
    rb"(?i)^host$|auth|cookie|(?<!idempotency-)key|token|secret|passw|credential|session|signature|jwt"
)
_OF_BODY = re.compile(rb"(?i)^content-|^transfer-encoding$")
_FILE_PIECE_BYTES = 1 << 18
_LINE, _FRAMING = itemgetter(0), itemgetter(1)  # Of what `_checked_line` gives.


class RequestHead(msgspec.Struct, gc=False):
    """A checked request line and headers. `length` is the declared Content-Length, if there is one."""

    origin: Origin
    method: bytes
    target: bytes
    lines: bytes
    idempotent: bool
    length: int | None = None
    chunked: bool = False
    closes: bool = False
    upgrades: bool = False

    def encode(self, framing: bytes, proxy: Proxy | None) -> bytes:
        target, lines = self.target, self.lines
        if proxy is not None:
            target, lines = str(self.origin).encode() + target, lines + proxy.lines
        return b"%b %b HTTP/1.1\r\n%b%b\r\n" % (self.method, target, lines, framing)

    def __repr__(self) -> str:
        return f"<RequestHead {self.method.decode()} {self.origin}>"


def make_head(
    origin: Origin, method: str, target: bytes, headers: Iterable[tuple[Text, Text]]
) -> RequestHead:
    verb = _checked_start(method, target)
    checked = list(starmap(_checked_line, headers))
    head = RequestHead(origin, verb, target, b"".join(map(_LINE, checked)), verb in _IDEMPOTENT)
    for name, value in filter(None, map(_FRAMING, checked)):
        _note_framing(head, name, value)
    return head


def with_defaults(head: RequestHead, defaults: list[tuple[str, Text]]) -> RequestHead:
    names = b"\n" + head.lines.lower()
    missing = [(name, value) for name, value in defaults if f"\n{name.lower()}:".encode() not in names]
    added = make_head(head.origin, head.method.decode(), head.target, missing)
    return msgspec.structs.replace(head, lines=added.lines + head.lines)


def redirected(head: RequestHead, status: int, location: str) -> RequestHead:
    """The request that follows a redirect. As in browsers, a 303 or a moved POST becomes a GET."""
    location = location.encode("latin-1").decode(errors="replace")
    origin, target, authorization = urls.parse(urljoin(f"{head.origin}{head.target.decode()}", location))
    method, headers = head.method.decode(), Headers(head.lines).raw()
    if (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST"):
        method, headers = "GET", [pair for pair in headers if not _OF_BODY.search(pair[0])]
    if origin != head.origin:
        headers = [pair for pair in headers if not _OF_ORIGIN.search(pair[0])]
    following = make_head(origin, method, target, headers)
    following.idempotent = head.idempotent or method == "GET"
    defaults: list[tuple[str, Text]] = [("Authorization", authorization)] if authorization else []
    return with_defaults(following, [("Host", origin.authority), *defaults])


@lru_cache(256)
def _checked_start(method: str, target: bytes) -> bytes:
    verb = method.encode("ascii", "replace")
    if not _TOKEN.fullmatch(verb):
        raise InvalidRequest("the method must be one word, such as GET or POST; it comes before the URL")
    if not _TARGET.fullmatch(target):
        raise InvalidRequest("a URL's path cannot hold spaces or line breaks; percent-encode them")
    return verb


@lru_cache(1024)
def _checked_line(name: Text, value: Text) -> tuple[bytes, tuple[bytes, bytes] | None]:
    """The line, and its name and value in lower case if it bears on framing."""
    if not isinstance(name, Text) or not isinstance(value, Text):
        found = f"{type(name).__name__} and {type(value).__name__}"
        raise TypeError(f"a header's name and value must be str or bytes, not {found}")
    name = name.encode("ascii", "replace") if isinstance(name, str) else name
    if not _TOKEN.fullmatch(name):  # Not quoted: it may be a whole line, key and all.
        raise InvalidRequest("a header's name must be one ASCII word, with no colon, space or line break")
    if isinstance(value, str):
        if not value.isascii():
            raise InvalidRequest(
                f"the value of the header {name.decode()} must be ASCII; or pass it as bytes"
            )
        value = value.encode()
    if _CONTROL.search(value):
        raise InvalidRequest(
            f"the value of the header {name.decode()} holds a line break or other control character; "
            "if it was read from a file, strip it"
        )
    key = name.lower()
    frames = key in (b"content-length", b"transfer-encoding", b"connection") and value != b"keep-alive"
    return b"%b: %b\r\n" % (name, value), (key, value.strip().lower()) if frames else None


def _note_framing(head: RequestHead, name: bytes, value: bytes) -> None:
    if name == b"connection":
        head.closes, head.upgrades = b"close" in value, b"upgrade" in value
    elif head.chunked or head.length is not None:
        raise InvalidRequest("a request may have one Content-Length or one Transfer-Encoding, not more")
    elif name == b"transfer-encoding":
        if value != b"chunked":
            raise InvalidRequest("the only Transfer-Encoding that can be sent is chunked")
        head.chunked = True
    elif value.isdigit():
        head.length = int(value)
    else:
        raise InvalidRequest("Content-Length must be a whole number of bytes")


def framing_line(head: RequestHead, body: Body) -> bytes:
    """The header that says where the body ends, unless the caller has given it."""
    if head.chunked:
        return b""
    if not isinstance(body, bytes):
        return b"Transfer-Encoding: chunked\r\n" if head.length is None else b""
    if head.length is None:
        expected = body or head.method in (b"POST", b"PUT", b"PATCH")
        return b"Content-Length: %d\r\n" % len(body) if expected else b""
    if head.length != len(body):
        raise _wrong_length(head.length, len(body))
    return b""


async def send_body(body: Any, length: int | None, send: Callable[[bytes], Awaitable[bool]]) -> bool:
    """Send a streamed body, in chunks unless it has a length. This stops when `send` gives False."""
    source: Any
    if isinstance(body, AsyncIterable):
        source = aiter(body)
    elif hasattr(body, "read"):  # Iterating over a file would give lines.
        source = _pieces_of(body)
    else:
        source = iter([body] if isinstance(body, bytes) else body)
    count, is_async = 0, isinstance(source, AsyncIterator)
    while (piece := await anext(source, None) if is_async else next(source, None)) is not None:
        if not isinstance(piece, (bytes, bytearray, memoryview)):
            raise TypeError(f"a streamed body must give bytes, not {type(piece).__name__}")
        count += len(piece := bytes(piece))
        if length is not None and count > length:
            raise _wrong_length(length, count)
        # An empty chunk would end the body.
        if piece and not await send(b"%x\r\n%b\r\n" % (len(piece), piece) if length is None else piece):
            return False
    if length is not None and count < length:
        raise _wrong_length(length, count)
    return length is not None or await send(b"0\r\n\r\n")


async def _pieces_of(file: Any) -> AsyncIterator[Any]:
    while piece := await Call(file.read, _FILE_PIECE_BYTES):
        yield piece


def _wrong_length(declared: int, found: int) -> InvalidRequest:
    return InvalidRequest(
        f"Content-Length says {declared} bytes but the body has {found}; leave the header out"
    )
