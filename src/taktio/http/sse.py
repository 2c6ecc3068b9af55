"""Server-sent events as the WHATWG HTML standard parses them, with no I/O."""

from __future__ import annotations

from collections import deque

import msgspec

from taktio.http.errors import TooLarge, Truncated

MOST_EVENT_BYTES = 16 << 20


class Event(msgspec.Struct, frozen=True, gc=False):
    """`event` is "message" unless the server named it. `id` is the last that the stream has set, or ""."""

    event: str
    data: str
    id: str = ""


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
