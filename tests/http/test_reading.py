from contextlib import suppress
from itertools import pairwise, product

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taktio import Exec
from taktio.http.decoding import Decoder
from taktio.http.parsing import ResponseParser, header_fields
from taktio.http.response import headers_of
from tests.http.servers import ENCODERS, chunk, reply

WIRE = (
    b"HTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\n"
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    + chunk(b"a\r\n\r\n")
    + chunk(b"b")
    + b"0\r\nT: 1\r\n\r\n"
)


def cut(data, points):
    points = sorted({0, len(data), *(point % len(data) for point in points)})
    return [data[start:end] for start, end in pairwise(points)]


@given(st.lists(st.integers(0, 999), max_size=60))
def test_a_response_reads_the_same_however_it_is_split(points):
    parser = ResponseParser(b"GET")
    for piece in cut(WIRE, points):
        assert not parser.done
        parser.feed(piece)
    assert (parser.error, parser.status, parser.take(), parser.reusable) == (None, 200, b"a\r\n\r\nb", True)
    assert dict(headers_of(parser.head)) == {"transfer-encoding": "chunked"}


def by_h11(wire):
    client, body = h11.Connection(h11.CLIENT), b""
    client.send(h11.Request(method="GET", target="/", headers={"Host": "a"}.items()))
    client.receive_data(wire)
    client.receive_data(b"")
    with suppress(h11.RemoteProtocolError):
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status, headers = event.status_code, event.headers.raw_items()
            body += getattr(event, "data", b"")
        return status, [(name, value.lower()) for name, value in headers], body


@pytest.mark.parametrize("wire", [WIRE, reply(b"ok", b"A: b c\r\nContent-Length: 2\r\n")])
def test_a_damaged_response_is_read_as_h11_reads_it_or_else_ends_without_raising(wire):
    for at, damage in product(
        range(len(wire)), [b"", *(bytes([byte]) for byte in b"\0\1\t\n\r ,0;:A\x7f\xff")]
    ):
        damaged, parser = wire[:at] + damage + wire[at + 1 :], ResponseParser(b"GET")
        parser.feed(damaged)
        parser.feed(b"")
        assert parser.ended()
        if expected := by_h11(damaged):
            headers = [(name, value.lower()) for name, _, value in header_fields(parser.head)]
            assert (parser.error, (parser.status, headers, parser.take())) == (None, expected), damaged


@pytest.mark.parametrize("coding", ENCODERS)
@settings(max_examples=20)
@given(st.lists(st.integers(0, 999), max_size=60))
def test_a_body_decodes_the_same_however_it_is_split(coding, points):
    texts = [b"abc" * 9, b"", b"d"] if coding in ("gzip", "zstd") else [b"abc" * 9 + b"d"]
    pieces = iter(cut(b"".join(map(ENCODERS[coding], texts)), points))

    async def read():
        return next(pieces, b"")

    async def read_all(decoder):
        return piece + await read_all(decoder) if (piece := await decoder.read()) else b""

    assert Exec(read_all(Decoder([coding], read, 1000))) == b"abc" * 9 + b"d"
