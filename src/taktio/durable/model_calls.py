"""Recording the model calls that a step makes through our httpx clients and transports, and replaying them.

A record holds a reply's status, a few of its headers and its body. Of the request it holds digests alone.
"""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from taktio.core.lowlevel import HANDLERS, Bound, called, unsuspended
from taktio.durable.budget import FRAMES, LONE_METERING
from taktio.durable.model_wire import ModelCall, is_last
from taktio.durable.run.journal import StepScope

_KEPT_HEADERS = "content-type", "x-request-id", "request-id", "x-should-retry"
_OF_THE_ENCODING = "content-encoding", "content-length"
_CREDENTIALS = "authorization", "x-api-key", "api-key", "x-goog-api-key", "key"  # The last in a query.
_REFUSED_CREDENTIALS = 401, 403, 407  # Never recorded: the key will have been mended.
_SAFE_METHODS = "GET", "HEAD", "OPTIONS", "PUT", "DELETE"
_COMPRESS_BYTES, _COMPRESS_STREAM_BYTES = 1 << 18, 1 << 13  # A stream repeats itself in each event.


async def exchange(parent: StepScope, library: ModuleType, request: Any, send: Any, blocking: bool) -> Any:
    """Answer a request from its record, or send it."""
    call = ModelCall.of(request)
    if call is None or (journal := parent.host.journal()).is_outlived:
        if call is None and request.method not in _SAFE_METHODS:
            parent.effect = f"{request.method} to {request.url.host}"
        return await send(request)
    await journal.check_shown(parent, call.content.decode, blocking)
    record = await journal.claim(parent, ("model", call.label, call.digest, True), call.wording(), blocking)
    if record.is_finished:
        status, headers, body, is_compressed = await journal.recalled(record, blocking)
        if status >= 400:
            journal.failures.note(request, record)
            headers["retry-after-ms"] = "1"  # The wait before the next try has been had.
        stream = library.ByteStream(zlib.decompress(body) if is_compressed else body)
        return library.Response(status, headers=headers, stream=stream, request=request)
    scope = await journal.begin(parent, record, None, blocking)
    try:
        with _unmetered():
            response = await send(request)
            response.request = request
            refusal = await _refusal(response, blocking) if response.is_error else None
    except Exception:
        journal.failures.note(request, record)
        raise
    finally:
        journal.abandon(scope)
    if 300 <= response.status_code < 400:
        return response
    headers = response.headers
    if "content-encoding" in headers or refusal is not None:  # The body is passed on decoded.
        headers = [pair for pair in headers.multi_items() if pair[0] not in _OF_THE_ENCODING]
    if refusal is None:
        stream = _recording_class(library)(scope, call, response)
    else:
        stream = library.ByteStream(refusal)
        journal.failures.note(request, record)
        if response.status_code not in _REFUSED_CREDENTIALS:
            await journal.finish(scope, "error", _reply(response, refusal, _COMPRESS_BYTES), blocking)
    return library.Response(
        response.status_code, headers=headers, stream=stream, extensions=response.extensions
    )


async def _refusal(response: Any, blocking: bool) -> bytes:
    """An error's body, less the key if it quotes that. An SDK puts it in an exception, which is recorded."""
    try:
        body: bytes = response.read() if blocking else await response.aread()
    finally:
        response.close() if blocking else await response.aclose()
    sent = {**response.request.url.params, **response.request.headers}
    for name in _CREDENTIALS:
        if len(key := sent.get(name, "").rpartition(" ")[2]) > 7:
            body = body.replace(key.encode(), b"***")
    return body


def _reply(response: Any, body: bytes, plain_bytes_max: int) -> list[Any]:
    """As it is recorded."""
    headers = {name: response.headers[name] for name in _KEPT_HEADERS if name in response.headers}
    is_large = len(body) > plain_bytes_max
    return [response.status_code, headers, zlib.compress(body, 1) if is_large else body, is_large]


def _unmetered() -> Bound:
    """A connection's operations cost nothing, and watching them would take it off its quickest path."""
    handlers = HANDLERS.get()
    return Bound(HANDLERS, None if handlers is LONE_METERING else handlers)


class _Recording:
    """A reply's body on its way to the caller, who is given the end of it only once all of it is kept."""

    def __init__(self, scope: StepScope, call: ModelCall, response: Any) -> None:
        self._scope, self._call, self._response = scope, call, response
        self._journal = scope.host.journal()
        self._meters = [meter for _, meter in FRAMES.get()]
        self._is_stream = "event-stream" in response.headers.get("content-type", "")
        self._received = bytearray()
        self._is_over = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._response.aiter_bytes()
        while chunk := await self._receive(anext(chunks, b""), False):
            yield chunk

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._response.iter_bytes()
        while chunk := unsuspended(self._receive(called(next, chunks, b""), True)):
            yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()
        await self._end(False, is_whole=False)

    def close(self) -> None:
        self._response.close()
        unsuspended(self._end(True, is_whole=False))

    async def _receive(self, reading: Awaitable[bytes], blocking: bool) -> bytes:
        try:
            with _unmetered():
                chunk = await self._journal.running(self._scope, reading)
        except Exception:
            self._journal.failures.note(self._response.request, self._scope.record)
            raise
        self._received += chunk
        if not chunk or (self._is_stream and is_last(self._received)):
            await self._end(blocking, is_whole=True)
        return chunk

    async def _end(self, blocking: bool, *, is_whole: bool) -> None:
        if self._is_over:
            return
        self._is_over, body = True, bytes(self._received)
        await self._charge(body, blocking)
        if is_whole:
            limit = _COMPRESS_STREAM_BYTES if self._is_stream else _COMPRESS_BYTES
            await self._journal.finish(self._scope, "ok", _reply(self._response, body, limit), blocking)

    async def _charge(self, body: bytes, blocking: bool) -> None:
        tokens, cost = self._call.spent(body, is_stream=self._is_stream)
        self._scope.charge(tokens, cost)
        for meter in self._meters:
            meter.charge(tokens, cost)
        for meter in () if blocking else self._meters:
            if meter is not self._scope.host:  # That one's spending is kept with the record.
                await meter.save()


@cache
def _recording_class(library: ModuleType) -> type[_Recording]:
    """Each library insists on its own base classes."""
    return type("Recording", (_Recording, library.SyncByteStream, library.AsyncByteStream), {})
