"""A response's body as its reader wants it: decompressed, and within a limit."""

from __future__ import annotations

from taktio.http.errors import TooLarge
from taktio.http.exchange import Exchange
from taktio.http.inflate import inflater_for
from taktio.http.reading import headers_of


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
