"""Undoing a Content-Encoding in small steps, so that no reply can hold the loop or fill memory."""

from __future__ import annotations

import zlib
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from taktio.http.errors import DecodingError, TooLarge, Truncated
from taktio.ops import Sleep

MOST_BODY_BYTES = 64 << 20
_MOST_RATIO = 200  # Real text stays well under it; deflate's own ceiling is about 1,030.
_MOST_LAYERS = 5
_PIECE_BYTES = 1 << 17
_TURN_BYTES = 1 << 19  # Decoded before others get a turn: a few milliseconds.
_STEP_COST_BYTES = 1 << 11  # A step that gives nothing, as an empty gzip member does, takes time too.

# Gives what some input decodes to. Returns what follows the end of the stream, or None if that has not come.
_Steps = Generator[bytes, None, bytes | None]


def _zlib_steps(stream: Any, data: bytes) -> _Steps:
    while True:
        yield (piece := stream.decompress(data, _PIECE_BYTES))
        data = stream.unconsumed_tail
        if stream.eof or (not data and len(piece) < _PIECE_BYTES):
            return stream.unused_data if stream.eof else None


def _brotli_steps(stream: Any, data: bytes) -> _Steps:
    while True:
        yield (piece := stream.process(data, output_buffer_limit=_PIECE_BYTES))
        data = b""
        if stream.is_finished() or (not piece and stream.can_accept_more_data()):
            return b"" if stream.is_finished() else None


def _zstd_steps(stream: Any, data: bytes) -> _Steps:
    yield stream.decompress(data, _PIECE_BYTES)
    while not (stream.eof or stream.needs_input):
        yield stream.decompress(b"", _PIECE_BYTES)
    return stream.unused_data if stream.eof else None


def _zstandard_steps(stream: Any, data: bytes) -> _Steps:
    yield stream.decompress(data)
    return stream.unused_data if stream.eof else None


def _new_deflate(start: bytes) -> Any:
    # Some servers leave zlib's wrapper off what they call deflate.
    wrapped = start[0] & 0x0F == 8 and int.from_bytes(start[:2]) % 31 == 0
    return zlib.decompressobj(zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)


class _Coding(NamedTuple):
    new: Callable[[bytes], Any]  # Given the first bytes.
    steps: Callable[[Any, bytes], _Steps]
    input_bytes: int = 1 << 14  # For one step.


def _first_installed(*names: str) -> Any:
    for name in names:
        with suppress(ImportError):
            return import_module(name)
    return None


@cache
def coding_for(name: str) -> _Coding | None:
    """None if its package is not installed."""
    if name == "deflate":
        return _Coding(_new_deflate, _zlib_steps)
    if name == "br":
        brotli = _first_installed("brotli", "brotlicffi")
        bounded = brotli and hasattr(brotli.Decompressor, "can_accept_more_data")
        return _Coding(lambda _: brotli.Decompressor(), _brotli_steps) if bounded else None
    if name != "zstd":
        return _Coding(lambda _: zlib.decompressobj(32 + zlib.MAX_WBITS), _zlib_steps)
    if zstd := _first_installed("compression.zstd", "backports.zstd"):
        return _Coding(lambda _: zstd.ZstdDecompressor(), _zstd_steps)
    if zstandard := _first_installed("zstandard"):  # It has no limit on output, and 4 bytes may give 128 KiB.
        return _Coding(lambda _: zstandard.ZstdDecompressor().decompressobj(), _zstandard_steps, 128)
    return None


def codings_in(
    header: str, known: Collection[str] = ("gzip", "x-gzip", "deflate", "br", "zstd")
) -> list[str]:
    """Those that a Content-Encoding names, outermost first."""
    return [name for name in map(str.strip, reversed(header.lower().split(","))) if name in known]


class _Layer:
    """One coding's data, which may be several streams in a row."""

    def __init__(self, name: str, lenient: bool) -> None:
        if (coding := coding_for(name)) is None:
            package = "'brotli>=1.2'" if name == "br" else "backports.zstd"
            raise DecodingError(f"the response's body is compressed with {name}: pip install {package}")
        self._name, self._coding, self._lenient = name, coding, lenient
        self._stream: Any = None
        self._held = b""  # One byte does not tell deflate's two forms apart.
        self._whole = False  # Whether a stream has reached its end.
        self._ignoring = False
        self.produced = 0

    def steps(self, data: bytes) -> Iterator[bytes]:
        size = self._coding.input_bytes
        for start in range(0, len(data), size):
            rest: bytes | None = self._held + data[start : start + size]
            self._held = b""
            while rest and not self._ignoring:
                try:
                    rest = yield from self._stream_steps(rest)
                except Exception as error:  # Each package has its own class.
                    if not (self._lenient and self._whole):
                        raise DecodingError(
                            f"the response's body is not valid {self._name} data: {error}"
                        ) from None
                    self._ignoring = True

    def finish(self) -> None:
        if (self._held or self._stream is not None) and not self._lenient:
            raise Truncated(f"the response's body ended in the middle of its {self._name} data")

    def _stream_steps(self, data: bytes) -> _Steps:
        if self._stream is None:
            data = data.lstrip(b"\0") if self._whole else data  # Padding.
            if len(data) < (2 if self._name == "deflate" else 1):
                self._held = data
                yield b""
                return None
            self._stream = self._coding.new(data)
        rest = yield from self._coding.steps(self._stream, data)
        if rest is not None:
            self._stream, self._whole = None, True
        return rest


class Decoder:
    """Decodes what `read` gives. Past `allowance` bytes, a body that has grown 200 times is taken for a bomb.

    The codings in `lenient` may end early, or be followed by other bytes, as some servers' do.
    """

    def __init__(
        self,
        names: list[str],
        read: Callable[[], Awaitable[bytes]],
        allowance: int,
        lenient: Collection[str] = (),
    ) -> None:
        if len(names) > _MOST_LAYERS:
            raise TooLarge(f"the response's body is compressed over {_MOST_LAYERS} times, like a bomb")
        self._layers = [_Layer(name, name in lenient) for name in names]
        self._read = read
        self._allowance = allowance
        self._pending: Iterator[bytes] = iter(())
        self._received = self._work = 0

    async def read(self) -> bytes:
        """The next piece, or b"" at the end."""
        while True:
            if self._work >= _TURN_BYTES:
                self._work = 0
                await Sleep(0)
            piece = next(self._pending, None)
            if piece:
                return piece
            if piece is None:
                if not (data := await self._read()):
                    for layer in self._layers:
                        layer.finish()
                    return b""
                self._received += len(data)
                self._pending = self._steps(0, data)

    def _steps(self, depth: int, data: bytes) -> Iterator[bytes]:
        """One item for each step of any layer. Only the innermost layer's are not empty."""
        layer = self._layers[depth]
        for piece in layer.steps(data):
            self._work += len(piece) + _STEP_COST_BYTES
            layer.produced += len(piece)
            if layer.produced > max(self._allowance, _MOST_RATIO * self._received):
                raise TooLarge(
                    f"the response's body inflates past {self._allowance} bytes, "
                    f"to over {_MOST_RATIO} times its size: it looks like a compression bomb"
                )
            if layer is self._layers[-1]:
                yield piece
            else:
                yield b""
                yield from self._steps(depth + 1, piece)
