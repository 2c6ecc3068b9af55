"""A stand-in for a chat-completions server, cheap enough that the client is what gets measured.

Run as a module, it prints its plain port, its TLS port and its CA's file, and serves until stdin closes.
"""

import asyncio
import json
import random
import resource
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ANSWER = "The quick brown fox jumps over the lazy dog. " * 6
EVENT_SECONDS = 0.02  # 50 events a second, as a model's tokens come.
_COMMON = {"id": "chatcmpl-1", "created": 1, "model": "stand-in"}
_HEAD = (
    b"HTTP/1.1 200 OK\r\nDate: Thu, 01 Jan 2026 00:00:00 GMT\r\nServer: stand-in\r\n"
    b"X-Request-Id: req_0123456789abcdef\r\nX-Ratelimit-Remaining-Requests: 9999\r\n"
)


def _completion():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ANSWER}}
    usage = {"prompt_tokens": 100, "completion_tokens": 60, "total_tokens": 160}
    body = json.dumps({**_COMMON, "object": "chat.completion", "choices": [choice], "usage": usage}).encode()
    return _HEAD + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def _event(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


COMPLETION = _completion()
STREAM_HEAD = _HEAD + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_DELTA = {"index": 0, "finish_reason": None, "delta": {"content": "word "}}
TOKEN = _event(json.dumps({**_COMMON, "object": "chat.completion.chunk", "choices": [_DELTA]}))
END = _event("[DONE]") + b"0\r\n\r\n"


class Chat(asyncio.Protocol):
    def connection_made(self, transport):
        import httptools

        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url

    def on_message_complete(self):
        if self.url.startswith(b"/stream/"):  # Then the number of events.
            self.transport.write(STREAM_HEAD)
            start = time.monotonic() + random.uniform(0, EVENT_SECONDS)  # Streams are not in step.
            self.send_later(start, int(self.url.split(b"/")[2]))
        else:
            self.transport.write(COMPLETION)

    def send_later(self, when, left):
        asyncio.get_running_loop().call_later(when - time.monotonic(), self.send_token, when, left)

    def send_token(self, when, left):
        self.transport.write(TOKEN if left else END)
        if left:
            self.send_later(when + EVENT_SECONDS, left - 1)


async def serve(folder):
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(f"{folder}/ca.pem")
    loop = asyncio.get_running_loop()
    servers = [
        await loop.create_server(Chat, "127.0.0.1", 0, ssl=tls, backlog=4096) for tls in (None, context)
    ]
    print(*[server.sockets[0].getsockname()[1] for server in servers], f"{folder}/ca.pem", flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def running():
    command, root = [sys.executable, "-m", "benches.http_server"], Path(__file__).parent.parent
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server.stdout.readline().strip()


def allow_many_sockets():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


if __name__ == "__main__":
    import uvloop

    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(serve(folder))
