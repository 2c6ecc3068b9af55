import gzip
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from taktio.http.decoding import Inflater
from taktio.http.parsing import ResponseParser, headers_of
from tests.http.servers import chunk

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
    reader = ResponseParser()
    for _ in range(2):
        reader.expect(b"GET")
        for piece in cut(WIRE, points):
            assert not reader.done
            reader.feed(piece)
        assert (reader.error, reader.status, reader.take(), reader.reusable) == (
            None,
            200,
            b"a\r\n\r\nb",
            True,
        )
        assert dict(headers_of(reader.head)) == {"transfer-encoding": "chunked"}


@given(st.integers(0, len(WIRE) - 1), st.binary(max_size=3))
def test_a_damaged_response_ends_or_sets_an_error_and_never_raises(at, damage):
    reader = ResponseParser()
    reader.expect(b"GET")
    reader.feed(WIRE[:at] + damage + WIRE[at + 1 :])
    if not (reader.done or reader.error):
        reader.feed(b"")
    assert reader.done or reader.error


@given(st.lists(st.integers(0, 999), max_size=60))
def test_gzip_inflates_the_same_however_it_is_split(points):
    inflater, text = Inflater("gzip", 1000), b""
    for piece in cut(gzip.compress(b"abc" * 9) + gzip.compress(b"") + gzip.compress(b"d"), points):
        inflater.feed(piece)
        text += b"".join(iter(inflater.take, b""))
    inflater.finish()
    assert text == b"abc" * 9 + b"d"
