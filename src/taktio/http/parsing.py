"""Bytes to a response, and a body to server-sent events, with no I/O.

A reply is accepted if h11, and so httpx, accepts it. What stricter parsers refuse is a danger to a
server or a proxy, not to the last reader. The head is kept as one piece, since most of it is never read.
"""

from __future__ import annotations

import re
from collections import deque

from taktio.core.inline import compiled
from taktio.http.errors import HttpError, ProtocolError, TooLarge, Truncated
from taktio.http.response import Event

MOST_HEAD_BYTES = 100 * 1024
MOST_EVENT_BYTES = 16 << 20
HTTP2_ADVICE = "use http.Httpx2Client(http2=True), since a Request speaks HTTP/1.1"

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(rb"HTTP/\d\.\d [1-9]\d\d(?: .*)?")
_NOT_CONTROL = bytes(set(range(256)) - set(b"\0\n\v\f\r"))
_LINE_END = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_LENGTH_LINE = re.compile(rb"(?i)(\ncontent-length:)[^\n]*")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,20})[ \t]*(?:;.*)?\r?")
_HTTP2_FRAME = re.compile(rb"(?s)\0..[\x04\x07]\0{5}")  # SETTINGS or GOAWAY.
_ENDLESS = 1 << 62
_MOST_NAMES = 1024
_NAME = re.compile(rb"[!#$%&'*+.^_`|~\w-]+")
_FRAMING_NAMES = (b"content-length", b"content-encoding", b"connection", b"transfer-encoding")
_names: dict[bytes, bytes] = {}  # Found valid. Each maps to its lower case if it bears on framing, or to b"".
_UNCHUNKED, _SIZE_LINE, _END_OF_CHUNK, _TRAILERS = 0, 1, 2, 3  # The line that comes when no content is due.


class EventParser:
    """Server-sent events as the WHATWG HTML standard parses them.

    Lines are cut as bytes and decoded whole: no byte of a UTF-8 sequence is a CR or an LF.
    """

    def __init__(self, limit: int) -> None:
        self.oldest: Event | None = None  # At a model's pace there is seldom another.
        self._later: deque[Event] | None = None
        self.retry: int | None = None
        self._limit = limit
        self._partial = bytearray()
        self._after_cr = False
        self._first = True
        self._whole_line = False  # Whether the next line needs nothing that came before it.
        self._last_was_done = False
        self._data: list[bytes] = []
        self._size = 0
        self._name = ""
        self._id = ""

    def feed(self, data: bytes) -> None:
        self.feed_part(data, 0, len(data))

    def feed_part(self, data: bytes, start: int, size: int) -> None:
        """Take `data[start:size]`."""
        if self._after_cr or _find(data, 13, start, size) >= 0:
            data = self._with_plain_line_ends(data[start:size])
            start, size = 0, len(data)
        while start < size:
            end = _find(data, 10, start, size)
            if end < 0:
                self._partial += data[start:size]
                self._whole_line = False
                self._check(len(self._partial))
                return
            if not self._whole_line:
                line = bytes(self._partial) + data[start:end]
                line = line.removeprefix(b"\xef\xbb\xbf") if self._first else line
                self._first, self._whole_line, self._partial = False, True, bytearray()
                self._take(line)
            elif (
                not self._size
                and end + 1 < size
                and data[end + 1] == 10
                and data.startswith(b"data: ", start)
            ):
                self._check(end - start)  # An event with one line of data, as nearly all are.
                self._dispatch(data[start + 6 : end].decode("utf-8", "replace"))
                end += 1
            else:
                self._take(data[start:end])
            start = end + 1

    def pop(self) -> Event:
        event, self.oldest = self.oldest, self._later.popleft() if self._later else None
        return event  # type: ignore[return-value]

    def says_done(self) -> bool:
        """Whether only `[DONE]` is left. Readers stop at it, and a bare `break` cannot linger."""
        return self._last_was_done and self.oldest is not None and not self._later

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

    def _dispatch(self, text: str) -> None:
        event = Event(self._name or "message", text, self._id)
        if self.oldest is None:
            self.oldest, self._later = event, None
        elif self._later is None:
            self._later = deque([event])
        else:
            self._later.append(event)
        self._name, self._last_was_done = "", len(text) == 6 and text == "[DONE]"

    def _take(self, line: bytes) -> None:
        if not line:
            if self._data:
                self._dispatch(b"\n".join(self._data).decode("utf-8", "replace"))
            self._name, self._size, self._data = "", 0, []
            return
        self._check(len(line))
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
            self._size += len(line)
        elif field == b"event":
            self._name = value.decode("utf-8", "replace")
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode("utf-8", "replace")
        elif field == b"retry" and value.isdigit() and len(value) < 100:  # int() refuses huge ones.
            self.retry = int(value)

    def _check(self, more: int) -> None:
        if self._size + more > self._limit:
            raise TooLarge(f"an event is over the limit of {self._limit} bytes; raise max_event")


class ResponseParser:
    """Reads one response. `feed` never raises: it sets `error`, and what came before can still be taken.

    The body goes to `chunks` or, once that is set, to `events`.
    """

    def __init__(self, method: bytes) -> None:
        self.status = 0  # Until the final head has come.
        self.head = b""
        self.length = -1  # What Content-Length says, if it counts.
        self.encoded = False  # Whether there is a Content-Encoding.
        self.chunks: list[bytes] = []
        self.events: EventParser | None = None
        self.received = 0
        self.done = False
        self.reusable = False
        self.error: BaseException | None = None
        self._bodiless = method == b"HEAD" or method == b"CONNECT"
        self._partial = b""  # Of the head, or of a line between chunks.
        self._overhead = 0  # Bytes since the last that was of any use.
        self._left = 0  # Bytes of content that are due.
        self._line = _UNCHUNKED

    def feed(self, data: bytes) -> None:
        """Take what arrived. Empty means that the server has closed."""
        self.received += len(data)
        try:
            if self.ended():
                self.reusable = False  # More followed the response. It cannot be told from the next one.
            elif not data:
                self._end()
            elif self.status:
                self._feed_body(data)
            else:
                self._feed_body(self._feed_head(data))
        except HttpError as error:
            self.error = error

    def ended(self) -> bool:
        return self.done or self.error is not None

    def has_output(self) -> bool:
        return len(self.chunks) > 0 if self.events is None else self.events.oldest is not None

    def take(self) -> bytes:
        if len(self.chunks) == 1:
            return self.chunks.pop()
        data, self.chunks = b"".join(self.chunks), []
        return data

    def parse_events(self, events: EventParser) -> None:
        """Give the body to `events`: what has come of it, and the rest as it comes."""
        self.events = events
        try:
            if self.chunks:
                events.feed(self.take())
        except HttpError as error:
            self.error = error

    def ends_with_connection(self) -> bool:
        return self._line == _UNCHUNKED and self.length < 0

    def _feed_head(self, data: bytes) -> bytes:
        """Returns what follows the final head."""
        searched = 0
        if self._partial:
            searched, data, self._partial = len(self._partial) - 2, self._partial + data, b""
        while True:
            found = _END_OF_HEAD.search(data, searched, MOST_HEAD_BYTES - self._overhead)
            if found is None:
                break
            end = found.end()
            self._parse_head(data[:end])
            data = data[end:]
            if self.status:
                return data
            self._overhead += end
            searched = 0
        _check_start(data)
        self._hold(data, "headers")
        return b""

    def _parse_head(self, head: bytes) -> None:
        lines = head.split(b"\r\n")
        if _is_irregular(head, lines):
            _check_start(head)
            head = _LINE_END.sub(b"\r\n", _FOLD.sub(b" ", head.lstrip(b"\r\n")))
            lines = head.split(b"\r\n")
            if _is_irregular(head, lines):
                raise ProtocolError(
                    "the response is not valid HTTP/1.1: its status line or a header is malformed"
                )
        status = (head[9] - 48) * 100 + (head[10] - 48) * 10 + head[11] - 48
        if status < 200 and status != 101:
            return
        self.head = head
        self.reusable = head.startswith(b"HTTP/1.1")
        closes = status == 101
        for index in range(1, len(lines) - 2):
            line = lines[index]
            colon = _colon_in(line)
            name = _names.get(line[:colon])
            if name is None:
                name = _learn(line[:colon])
            if not name:
                continue
            value = line[colon + 1 :].strip().lower()
            if name == b"content-length":
                self._note_length(value)
            elif name == b"connection":
                closes = closes or b"close" in value
                self.reusable = self.reusable or b"keep-alive" in value
            elif name == b"content-encoding":
                self.encoded = True
            elif value == b"chunked":
                self._line = _SIZE_LINE
            elif value != b"identity":
                raise ProtocolError("the response has a Transfer-Encoding other than chunked")
        if self._bodiless or status in (101, 204, 304):
            self.length, self._line = 0, _UNCHUNKED
        elif self._line != _UNCHUNKED:
            self.length = -1
        if self._line == _UNCHUNKED:
            self._left = _ENDLESS if self.length < 0 else self.length
        self.reusable = self.reusable and not closes and not self.ends_with_connection()
        self.status, self.done = status, self.length == 0

    def _note_length(self, value: bytes) -> None:
        if self.length < 0 and len(value) < 19 and value.isdigit():
            self.length = int(value)
            return
        value, *others = set(map(bytes.strip, value.split(b",")))
        valid = not others and len(value) <= 20 and value.isdigit()
        if not valid or (self.length >= 0 and self.length != int(value)):
            raise ProtocolError("the response's Content-Length is not one whole number")
        self.length = min(int(value), _ENDLESS)
        before, name, *after = _LENGTH_LINE.split(self.head)  # One length given twice is shown once.
        self.head = b"".join([before, name, b" ", value, b"\r", *after[::2]])

    def _feed_body(self, data: bytes) -> None:
        if self._partial and data:
            data, self._partial = self._partial + data, b""
        start, size = 0, len(data)
        while start < size:
            if self.done:
                self.reusable = False
                return
            if self._left:
                end = start + min(self._left, size - start)
                self._left -= end - start
                self._overhead = 0
                if self.events is None:
                    self.chunks.append(data[start:end])
                else:
                    self.events.feed_part(data, start, end)
                self.done = not self._left and self._line == _UNCHUNKED
                start = end
                continue
            end = _find(data, 10, start, size)
            if end < 0:
                self._hold(data[start:], "trailers")
                return
            self._take_line(data, start, end)
            start = end + 1

    def _take_line(self, data: bytes, start: int, end: int) -> None:
        blank = end == start or (end == start + 1 and data[start] == 13)
        if self._line == _SIZE_LINE:
            self._left = _chunk_size(data, start, end)
            self._line = _END_OF_CHUNK if self._left else _TRAILERS
        elif self._line == _TRAILERS:
            self.done = blank
            self._overhead += end + 1 - start
            self._hold(b"", "trailers")
        elif blank:
            self._line = _SIZE_LINE
        else:
            raise ProtocolError("the response is not valid HTTP/1.1: a chunk is longer than its size says")

    def _hold(self, data: bytes, what: str) -> None:
        if self._overhead + len(data) >= MOST_HEAD_BYTES:
            raise TooLarge(f"the response's {what} are over the limit of {MOST_HEAD_BYTES} bytes")
        self._partial = data

    def _end(self) -> None:
        if not self.received:
            raise Truncated("the server closed the connection without answering")
        if not self.status:
            raise Truncated("the server closed the connection in the middle of the response's headers")
        if not self.ends_with_connection():
            raise Truncated("the server closed the connection in the middle of the response's body")
        self.done = True


def _is_irregular(head: bytes, lines: list[bytes]) -> bool:
    """Whether it has a bad status line, a folded line, or any control byte but those that end lines."""
    if len(head.translate(None, _NOT_CONTROL)) != 2 * len(lines) - 2:
        return True
    for index in range(1, len(lines) - 2):
        line = lines[index]
        if not line or line[0] == 32 or line[0] == 9:
            return True
    return lines[0] != b"HTTP/1.1 200 OK" and _STATUS_LINE.fullmatch(lines[0]) is None


def _find(data: bytes, byte: int, start: int, end: int) -> int:
    """`bytes.find`, which Cython would call through Python."""
    if not compiled():
        return data.find(byte, start, end)
    while start < end and data[start] != byte:
        start += 1
    return start if start < end else -1


def _colon_in(line: bytes) -> int:
    colon = _find(line, 58, 0, len(line))
    if colon < 0:
        raise ProtocolError("the response is not valid HTTP/1.1: a header has no colon")
    return colon


def _learn(name: bytes) -> bytes:
    if _NAME.fullmatch(name) is None:
        raise ProtocolError("the response is not valid HTTP/1.1: a header's name is malformed")
    framing = name.lower() if name.lower() in _FRAMING_NAMES else b""
    if len(_names) >= _MOST_NAMES:
        _names.clear()
    if len(name) < 100:
        _names[name] = framing
    return framing


def _check_start(data: bytes) -> None:
    if _HTTP2_FRAME.match(data):
        raise ProtocolError(f"the server speaks only HTTP/2; {HTTP2_ADVICE}")
    if not b"HTTP/".startswith(data.lstrip(b"\r\n")[:5]):
        raise ProtocolError("the response does not start with 'HTTP/'; check the URL's scheme and port")


def _chunk_size(data: bytes, start: int, end: int) -> int:
    size, at = 0, start
    while at < end and at < start + 8:  # The usual line, without the pattern below.
        byte = data[at]
        if 48 <= byte <= 57:
            size = size * 16 + byte - 48
        elif 97 <= byte <= 102:
            size = size * 16 + byte - 87
        elif byte == 13 and start < at == end - 1:
            return size
        else:
            break
        at += 1
    found = _CHUNK_SIZE.fullmatch(data, start, end)
    if found is None:
        raise ProtocolError("the response is not valid HTTP/1.1: a chunk's size is malformed")
    return min(int(found[1], 16), _ENDLESS)


def header_fields(head: bytes) -> list[tuple[bytes, bytes, bytes]]:
    """Each name, the same in lower case, and its value, in a head that a parser has accepted."""
    fields = []
    lines = head.split(b"\r\n")
    for index in range(1, len(lines) - 2):
        line = lines[index]
        colon = _colon_in(line)
        name = line[:colon]
        fields.append((name, name.lower(), line[colon + 1 :].strip()))
    return fields
