"""Which failures are tried again, and after how long."""

import urllib.error

import httpx2

from taktio._guard import backoff, is_transient, retry_after

REQUEST = httpx2.Request("POST", "http://127.0.0.1:1/v1")


def test_other_clients_errors_are_known():
    def status_error(status):
        return httpx2.HTTPStatusError("", request=REQUEST, response=httpx2.Response(status))

    assert [is_transient(status_error(status)) for status in (409, 501, 503)] == [False, False, True]
    assert is_transient(httpx2.ReadTimeout(""))
    assert is_transient(urllib.error.URLError(ConnectionRefusedError()))
    assert not any(map(is_transient, [httpx2.UnsupportedProtocol(""), ValueError(), FileNotFoundError()]))


def test_a_date_is_measured_by_the_servers_clock():
    headers = {"retry-after": "Mon, 01 Jan 2001 00:01:30 GMT", "date": "Mon, 01 Jan 2001 00:00:00 GMT"}
    assert retry_after(headers) == 90
    assert [retry_after({"retry-after": text}) for text in ("soon", "nan", "-3")] == [None, None, 0]


def test_waits_double_up_to_the_cap():
    for attempt, longest in [(1, 1), (3, 4), (10_000, 60)]:
        assert longest / 2 <= backoff(attempt, ConnectionError()) <= longest
