"""The webhook trigger: signed POSTs, as GitHub sends them, one to a connection."""

from __future__ import annotations

import hmac
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from http import HTTPStatus
from urllib.parse import parse_qs

import httptools
import msgspec

from taktio import Semaphore, TaskGroup, ops, timeout
from taktio.loops import intake
from taktio.loops.commands import secret
from taktio.loops.definition import Webhook
from taktio.loops.notices import sign
from taktio.loops.records import LoopError

CONNECTIONS_MAX = 128
HEAD_BYTES_MAX = 32 << 10


class _Refusal(Exception):
    """A status and its reason."""


class _Incoming:
    def __init__(self) -> None:
        self.url, self.body = b"", bytearray()
        self.headers: dict[bytes, bytes] = {}
        self.has_head = self.is_whole = False

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.lower(), value.strip())

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.is_whole = True


class WebhookServer:
    """`keep(key, data)` stores an event, and says whether it was new."""

    def __init__(self, hook: Webhook, keep: Callable[[str, str], Awaitable[bool]]) -> None:
        self._hook, self._keep = hook, keep
        self._secret = secret(hook.secret_env)
        self._allowance, self._counted_at = float(hook.per_minute), 0.0
        try:
            family = socket.AF_INET6 if ":" in hook.host else socket.AF_INET
            self.socket = socket.create_server((hook.host, hook.port), family=family)
        except OSError as error:
            raise LoopError(
                f"cannot listen on {hook.host}:{hook.port} ({error.strerror}); choose another"
            ) from None
        self.socket.setblocking(False)

    async def listen(self) -> None:
        places = Semaphore(CONNECTIONS_MAX)
        async with TaskGroup() as group:
            while True:
                await places.acquire()
                try:
                    group.create_task(self._converse((await ops.Accept(self.socket))[0], places))
                except OSError:  # Out of descriptors, or the caller has gone.
                    places.release()
                    await ops.Sleep(0.1)

    async def _converse(self, peer: socket.socket, places: Semaphore) -> None:
        with peer, suppress(OSError):
            try:
                status, reason = await self._answer(peer)
                head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
                head += (
                    "Retry-After: 60\r\n" * (status == 429) + "Content-Type: text/plain; charset=utf-8\r\n"
                )
                body = f"{reason}\n".encode()
                async with timeout(2):
                    await ops.Send(peer, f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                    peer.shutdown(socket.SHUT_WR)
                    while await ops.Recv(peer, 1 << 16):  # Closing on unread bytes would lose the answer.
                        pass
            finally:
                places.release()

    async def _answer(self, peer: socket.socket) -> tuple[int, str]:
        try:
            async with timeout(self._hook.timeout):
                request = await self._read(peer)
            signature = sign(self._secret, bytes(request.body)).encode()
            if not hmac.compare_digest(request.headers.get(b"x-hub-signature-256", b""), signature):
                return 401, "expected X-Hub-Signature-256: sha256=HMAC of the body"
            self._count(await ops.Now(monotonic=True))  # Only now, so that strangers use up nobody's share.
            event = request.headers.get(b"x-github-event", b"").decode("latin-1")
            if event == "ping" or (self._hook.events and event not in self._hook.events):
                return 200, "ignored"
            return (202, "stored") if await self._keep(*self._item(request)) else (200, "already stored")
        except _Refusal as refusal:
            return refusal.args[0], refusal.args[1]
        except TimeoutError:
            return 408, f"a request must arrive within {self._hook.timeout:g} s"
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return 400, "expected HTTP/1.1"
        except LoopError:
            return 503, "the event could not be stored; send it again"
        except (ValueError, RecursionError) as error:
            return 400, f"expected a JSON object: {error}"

    async def _read(self, peer: socket.socket) -> _Incoming:
        request, hook, size = _Incoming(), self._hook, 0
        parser = httptools.HttpRequestParser(request)
        while not request.is_whole:
            if not (data := await ops.Recv(peer, 1 << 14)):
                raise _Refusal(400, "the request was cut short")
            parser.feed_data(data)
            size += len(data)
            if size - len(request.body) > HEAD_BYTES_MAX:
                raise _Refusal(431, "the headers are over the limit of 32 KiB")
            if not request.has_head:
                continue
            if request.url.partition(b"?")[0] != hook.path.encode():
                raise _Refusal(404, "no webhook is here")
            if parser.get_method() != b"POST":
                raise _Refusal(405, "expected POST")
            if max(len(request.body), int(request.headers.get(b"content-length", 0))) > hook.max_bytes:
                raise _Refusal(413, f"the body is over the limit of {hook.max_bytes} bytes")
            if request.headers.pop(b"expect", b"").lower() == b"100-continue":
                await ops.Send(peer, b"HTTP/1.1 100 Continue\r\n\r\n")
        return request

    def _count(self, now: float) -> None:
        most = self._hook.per_minute
        self._allowance = min(most, self._allowance + (now - self._counted_at) * most / 60)
        self._counted_at = now
        if self._allowance < 1:
            raise _Refusal(429, f"over the limit of {most} events a minute")
        self._allowance -= 1

    def _item(self, request: _Incoming) -> tuple[str, str]:
        text = request.body.decode("utf-8-sig")
        if text.startswith("payload="):  # GitHub's default is a form.
            text = parse_qs(text, keep_blank_values=True)["payload"][0]
        payload = msgspec.json.decode(text)
        if self._hook.key:
            return intake.keyed(payload, self._hook.key)
        delivery = request.headers.get(b"x-github-delivery", b"").decode("latin-1")[:200]
        return delivery or sha256(request.body).hexdigest()[:32], intake.encoded(payload)
