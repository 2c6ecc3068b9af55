"""Which failures are tried again, with the errors that the real SDKs make."""

import urllib.error

import anthropic
import httpx2
import openai
import pytest

from taktio._guard import backoff, is_transient, retry_after, wait_asked_by

REQUEST = httpx2.Request("POST", "http://127.0.0.1:1/v1")


def refusal(sdk, status, headers=None, **error):
    body = {"error": error}
    response = httpx2.Response(status, headers=headers, json=body, request=REQUEST)
    return sdk.APIStatusError("refused", response=response, body=error if sdk is openai else body)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_the_sdks_errors_are_known(sdk):
    statuses = [400, 401, 404, 408, 409, 429, 500, 520, 529]
    assert [each for each in statuses if is_transient(refusal(sdk, each))] == statuses[3:]
    assert is_transient(sdk.APIConnectionError(request=REQUEST))
    assert is_transient(sdk.APITimeoutError(REQUEST))
    assert is_transient(refusal(sdk, 200, type="overloaded_error"))
    assert is_transient(refusal(sdk, 400, {"x-should-retry": "true"}))
    assert not is_transient(refusal(sdk, 429, {"x-should-retry": "false", "retry-after": "1"}))
    assert not is_transient(refusal(sdk, 429, code="insufficient_quota"))
    assert 7 <= backoff(1, refusal(sdk, 429, {"Retry-After": "7"})) <= 7.25


@pytest.mark.slow
def test_pydantic_ais_error_is_judged_by_its_cause():
    from pydantic_ai.exceptions import ModelHTTPError

    error = ModelHTTPError(429, "m")
    assert is_transient(error)
    error.__cause__ = refusal(openai, 429, {"retry-after-ms": "250"}, code="insufficient_quota")
    assert (is_transient(error), wait_asked_by(error)) == (False, 0.25)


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
