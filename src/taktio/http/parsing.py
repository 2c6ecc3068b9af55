"""Bytes to a response, and a body to server-sent events, with no I/O.

httptools checks the head and takes the body's framing apart. It is given no callback for headers:
the head is kept as one piece instead, which costs the same however many there are.
"""

from __future__ import annotations

import re
from collections import deque

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from taktio.http.errors import HttpError, ProtocolError, TooLarge, Truncated
from taktio.http.response import Event, Headers

MOST_HEAD_BYTES = 100 * 1024

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_LENGTH = re.compile(rb"(?im)^content-length:[ \t]*(\d+)(?:[ \t]*,[ \t]*\1)*[ \t]*\r?\n")
MOST_EVENT_BYTES = 16 << 20


class ResponseParser:
    """Reads the responses of one connection, one at a time. `feed` never raises: it sets `error`,
    so that what came before the fault can still be taken from `chunks`.
    """

    __slots__ = (
        "_bodiless",
        "_overhead",
        "_parser",
        "_partial",
        "chunks",
        "done",
        "error",
        "head",
        "on_body",
        "reusable",
        "started",
        "status",
    )

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.on_body = self.chunks.append
        self.error: HttpError | None = None
        self._partial = b""
        self._parser = self._new_parser()

    def expect(self, method: bytes) -> None:
        self._bodiless = method in (b"HEAD", b"CONNECT")
        self.started = self.done = self.reusable = False
        self.status = 0  # Until the final head has come.
        self._overhead = 0  # Bytes since the last that was of any use.

    def feed(self, data: bytes) -> None:
        """Take what arrived. Empty means that the server has closed."""
        try:
            if not data:
                self._end()
                return
            if not self.status:
                self.started = True
                data = self._feed_head(data)
            if data:
                self._feed_body(data)
        except HttpParserError as error:
            if self.done:  # More followed the response. It cannot be told from the next one.
                self.reusable = False
            else:
                self.error = ProtocolError(f"the response is not valid HTTP/1.1: {error}")
        except HttpError as error:
            self.error = error

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.chunks.clear()
        return data

    def ends_with_connection(self) -> bool:
        headers = headers_of(self.head)
        return (
            "content-length" not in headers and "chunked" not in headers.get("transfer-encoding", "").lower()
        )

    def close(self) -> None:
        self._parser = None  # type: ignore[assignment]  # It refers back to us.

    def on_message_begin(self) -> None:
        if self.done:
            raise ValueError("a response that nobody asked for")

    def on_message_complete(self) -> None:
        self.done = True
        self.reusable = self._parser.should_keep_alive()

    def _new_parser(self) -> HttpResponseParser:
        parser = HttpResponseParser(self)
        # What h11, and so httpx, accepts. They are dangers to a server or proxy, not to the last reader.
        parser.set_dangerous_leniencies(
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        return parser

    def _feed_head(self, data: bytes) -> bytes:
        """Returns what follows the final head."""
        searched = 0
        if self._partial:
            searched, data, self._partial = len(self._partial) - 2, self._partial + data, b""
        while found := _END_OF_HEAD.search(data, searched, MOST_HEAD_BYTES - self._overhead):
            end = found.end()
            head, data = data[:end], data[end:]
            status = self._parse_head(head)
            if status >= 200 or status == 101:
                self.status = status
                if self._bodiless or status == 101:
                    self._skip_body(clean=not data and status != 101)
                    return b""
                return data
            self._overhead += end
            searched, self.done = 0, False
        if not b"HTTP/".startswith(data.lstrip(b"\r\n")[:5]):
            raise ProtocolError("the response does not start with 'HTTP/'; check the URL's scheme and port")
        if self._overhead + len(data) >= MOST_HEAD_BYTES:
            raise TooLarge(f"the response's headers are over the limit of {MOST_HEAD_BYTES} bytes")
        self._partial = data
        return b""

    def _parse_head(self, head: bytes) -> int:
        try:
            self._parser.feed_data(head)
        except HttpParserUpgrade:
            pass
        except HttpParserError:
            head, self._parser = _normalize(head), self._new_parser()
            self._parser.feed_data(head)
        self.head = head = head.lstrip()
        status = self._parser.get_status_code()
        if status < 100 or not head.startswith(b"HTTP/1."):
            raise ProtocolError("the response does not start with an HTTP/1.1 status line")
        return status

    def _skip_body(self, clean: bool) -> None:
        # httptools cannot be told that the body which the headers describe will not come.
        self.reusable = clean and (self.reusable or self._parser.should_keep_alive())
        self.done = True
        self._parser = self._new_parser()

    def _feed_body(self, data: bytes) -> None:
        before = len(self.chunks)
        self._parser.feed_data(data)
        if len(self.chunks) > before:
            self._overhead = 0
        else:
            self._overhead += len(data)
            if self._overhead > MOST_HEAD_BYTES:
                raise TooLarge(f"the response's trailers are over the limit of {MOST_HEAD_BYTES} bytes")

    def _end(self) -> None:
        if not self.started:
            raise Truncated("the server closed the connection without answering")
        if not self.status:
            raise Truncated("the server closed the connection in the middle of the response's headers")
        if not self.ends_with_connection():
            raise Truncated("the server closed the connection in the middle of the response's body")
        self.done = True


def headers_of(head: bytes) -> Headers:
    return Headers(head.partition(b"\n")[2])


def _normalize(head: bytes) -> bytes:
    """Mend what the standard lets a client mend: folded lines, and one length given twice."""
    head = _FOLD.sub(b" ", head)
    lengths = set(_LENGTH.findall(head))
    if len(lengths) == 1:
        return _LENGTH.sub(b"", head).rstrip(b"\r\n") + b"\r\nContent-Length: %b\r\n\r\n" % lengths.pop()
    return head


class EventParser:
    """Lines are cut as bytes and decoded whole: no byte of a UTF-8 sequence is a CR or an LF."""

    def __init__(self, limit: int) -> None:
        self.events: deque[Event] = deque()
        self.retry: int | None = None
        self._limit = limit
        self._partial = bytearray()
        self._after_cr = False
        self._first = True
        self._data: list[bytes] = []
        self._size = 0
        self._name = ""
        self._id = ""

    def feed(self, data: bytes) -> None:
        if self._after_cr or b"\r" in data:
            data = self._with_plain_line_ends(data)
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines:
            if self._partial:
                lines[0] = bytes(self._partial) + lines[0]
                self._partial.clear()
            if self._first:
                self._first, lines[0] = False, lines[0].removeprefix(b"\xef\xbb\xbf")
            self._take(lines)
        if rest:
            self._partial += rest
            if self._size + len(self._partial) > self._limit:
                raise self._too_large()

    def finish(self) -> None:
        """The standard drops an unfinished event in silence. That would pass a cut answer for a whole one."""
        partial = self._partial.removeprefix(b"\xef\xbb\xbf").strip()
        if self._data or self._name or (partial and not partial.startswith(b":")):
            raise Truncated("the stream ended in the middle of an event")

    def _with_plain_line_ends(self, data: bytes) -> bytes:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _take(self, lines: list[bytes]) -> None:
        data = self._data
        for line in lines:
            if not line:
                if data:
                    text = b"\n".join(data).decode("utf-8", "replace")
                    self.events.append(Event(self._name or "message", text, self._id))
                    data.clear()
                self._name, self._size = "", 0
                continue
            size = self._size + len(line)
            if size > self._limit:
                raise self._too_large()
            field, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if field == b"data":
                data.append(value)
                self._size = size
            elif field == b"event":
                self._name = value.decode("utf-8", "replace")
            elif field == b"id" and b"\0" not in value:
                self._id = value.decode("utf-8", "replace")
            elif field == b"retry" and value.isdigit() and len(value) < 100:  # int() refuses huge ones.
                self.retry = int(value)

    def _too_large(self) -> TooLarge:
        return TooLarge(f"an event is over the limit of {self._limit} bytes; raise max_event")
