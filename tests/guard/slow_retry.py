"""Which failures are tried again, with the errors that the real SDKs make."""

import anthropic
import httpx2
import openai
import pytest
from pydantic_ai.exceptions import ModelHTTPError

from taktio._guard import backoff, is_transient, wait_asked_by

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


def test_pydantic_ais_error_is_judged_by_its_cause():
    error = ModelHTTPError(429, "m")
    assert is_transient(error)
    error.__cause__ = refusal(openai, 429, {"retry-after-ms": "250"}, code="insufficient_quota")
    assert (is_transient(error), wait_asked_by(error)) == (False, 0.25)
