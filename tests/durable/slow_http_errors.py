"""What is kept of real clients' errors: enough to try again, and no key."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import httpx
import pydantic_ai
import pytest
import requests
from google import genai
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio import Exec, http
from taktio._guard import is_transient, wait_asked_by
from taktio.durable import step

os.environ["PYDANTIC_AI_NO_BANNER"] = "1"  # It would ask its makers for the latest version.
SECRET = "dummy0123456789"


class Busy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(429)
        self.send_header("retry-after", "7")
        self.send_header("set-cookie", f"session={SECRET}")
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"error": {"message": "slow down", "code": 429}}')

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def with_httpx(url):
    httpx.get(url.replace("//", f"//me:{SECRET}@"), params={"appid": SECRET}).raise_for_status()


def with_requests(url):
    requests.get(url, params={"key": SECRET}).raise_for_status()


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, params={"key": SECRET})


async def with_ours(url):
    (await http.Request("GET", f"{url}/?key={SECRET}")).raise_for_status()


async def with_gemini(url):
    async with genai.Client(api_key=SECRET, http_options={"base_url": url}).aio as client:
        await client.models.generate_content(model="gemini", contents="Hello")


async def with_pydantic_ai(url):
    async with AsyncOpenAI(base_url=url, api_key=SECRET, max_retries=0) as client:
        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
        await pydantic_ai.Agent(model).run("Hello")


def recorded_error(store, tmp_path, function, url):
    async def program():
        await step(function, url)

    with pytest.raises(Exception) as caught:
        Exec(store.run("call", program))
    store.close()
    assert SECRET.encode() not in b"".join(f.read_bytes() for f in tmp_path.glob("runs.db*") if f.is_file())
    return caught.value


@pytest.mark.parametrize(
    "call", [with_httpx, with_requests, with_aiohttp, with_ours, with_gemini, with_pydantic_ai]
)
def test_a_refusal_keeps_its_wait_and_no_key(call, url, store, tmp_path):
    error = recorded_error(store, tmp_path, call, url)
    assert "429" in str(error) and is_transient(error) and wait_asked_by(error) == 7


def test_nor_does_an_error_that_quotes_a_failed_connection(store, tmp_path):
    def fetch(url):
        try:
            with_requests(url)
        except requests.ConnectionError as error:
            raise LookupError(f"is it down? {error}") from None

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        error = recorded_error(store, tmp_path, fetch, f"http://127.0.0.1:{deaf.getsockname()[1]}/weather")
    assert type(error) is LookupError and "is it down? " in str(error) and "/weather " in str(error)
