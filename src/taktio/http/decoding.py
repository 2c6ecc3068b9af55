"""A response's body as its reader wants it: decompressed a bounded piece at a time, and within a limit."""

from __future__ import annotations

import zlib

from taktio.http.errors import DecodingError, TooLarge, Truncated
from taktio.http.exchange import Exchange
from taktio.http.parsing import headers_of

MOST_BODY_BYTES = 64 << 20
MOST_RATIO = 200  # Real text stays well under it; deflate's own ceiling is about 1,030.
_MOST_LAYERS = 5
_PIECE_BYTES = 1 << 18
_GZIP_OR_ZLIB, _RAW = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


class Inflater:
    """Past `allowance` bytes, a body that has grown more than `MOST_RATIO` times is taken for a bomb.

    If the body was compressed again, `outer` undoes that first. Growth is always counted from the wire.
    """

    def __init__(self, coding: str, allowance: int, outer: Inflater | None = None) -> None:
        self.layers: int = 1 if outer is None else outer.layers + 1
        self._outer = outer
        self._coding = coding
        self._allowance = allowance
        self._zlib: zlib._Decompress | None = None
        self._input = b""
        self._received = self._produced = 0

    def feed(self, data: bytes) -> None:
        self._received += len(data)
        if self._outer is None:
            self._input += data
        else:
            self._outer.feed(data)

    def take(self) -> bytes:
        """The next piece, or b"" if more must be fed first."""
        if self.layers > _MOST_LAYERS:
            raise TooLarge(f"the response's body is compressed over {_MOST_LAYERS} times, like a bomb")
        while not (piece := self._inflate()) and self._outer is not None and (data := self._outer.take()):
            self._input += data
        return piece

    def finish(self) -> None:
        if self._outer is not None:
            self._outer.finish()
        if self._input or (self._zlib is not None and not self._zlib.eof):
            raise Truncated(f"the response's body ended in the middle of its {self._coding} data")

    def _inflate(self) -> bytes:
        while True:
            if self._zlib is None or self._zlib.eof:  # gzip data may be several members in a row.
                if self._zlib is not None:
                    self._input = self._input.lstrip(b"\0")
                if len(self._input) < 2:
                    return b""
                self._zlib = zlib.decompressobj(self._format())
            try:
                piece = self._zlib.decompress(self._input, _PIECE_BYTES)
            except zlib.error as error:
                raise DecodingError(
                    f"the response's body is not valid {self._coding} data: {error}"
                ) from None
            self._input = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if piece or not self._zlib.eof:
                return self._counted(piece)

    def _format(self) -> int:
        # Some servers leave zlib's wrapper off what they call deflate.
        wrapped = self._input[0] & 0x0F == 8 and int.from_bytes(self._input[:2]) % 31 == 0
        return _RAW if self._coding == "deflate" and not wrapped else _GZIP_OR_ZLIB

    def _counted(self, piece: bytes) -> bytes:
        self._produced += len(piece)
        if self._produced > self._allowance and self._produced > MOST_RATIO * self._received:
            raise TooLarge(
                f"the response's body inflates past {self._allowance} bytes, "
                f"to over {MOST_RATIO} times its size: it looks like a compression bomb"
            )
        return piece


def is_encoded(head: bytes) -> bool:
    return head.lower().find(b"\ncontent-encoding:") >= 0


def inflater_for(head: bytes, allowance: int) -> Inflater | None:
    if not is_encoded(head):
        return None
    inflater = None
    for coding in map(str.strip, reversed(headers_of(head)["content-encoding"].lower().split(","))):
        if coding in ("gzip", "x-gzip", "deflate") and (inflater is None or inflater.layers <= _MOST_LAYERS):
            inflater = Inflater(coding, allowance, inflater)
    return inflater


class BodyReader:
    __slots__ = ("_inflater", "_limit", "exchange")

    def __init__(self, exchange: Exchange, limit: int) -> None:
        self.exchange = exchange
        self._limit = limit
        self._inflater = inflater_for(exchange.head, limit)

    async def read(self) -> bytes:
        """The next piece, or b"" at the end."""
        inflater = self._inflater
        if inflater is None:
            return await self.exchange.read()
        try:
            while not (piece := inflater.take()):
                if not (data := await self.exchange.read()):
                    inflater.finish()
                    break
                inflater.feed(data)
        except Exception:
            self.exchange.close()
            raise
        return piece

    async def read_all(self, pieces: list[bytes]) -> bytes:
        """All the rest. If this fails, `pieces` holds what came first."""
        exchange, size = self.exchange, 0
        try:
            if not exchange.complete:
                self._check(int(headers_of(exchange.head).get("content-length", 0)))
            while piece := await self.read():
                size += len(piece)
                self._check(size)
                pieces.append(piece)
        finally:
            exchange.close()
        return b"".join(pieces)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge(
                f"the response's body is over the limit of {self._limit} bytes; "
                "raise max_body, or read it with http.stream()"
            )
