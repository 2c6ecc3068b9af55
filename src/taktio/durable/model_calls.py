"""Recording the model calls that a step makes through our httpx clients and transports, and replaying them.

A record holds a reply's status, a few of its headers and its body. Of the request it holds digests alone.
"""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from taktio.durable.budget import FRAMES
from taktio.durable.model_wire import ModelCall, is_last
from taktio.durable.operations import unsuspended
from taktio.durable.run.journal import Scope

_KEPT_HEADERS = "content-type", "x-request-id", "request-id", "x-should-retry"
_CREDENTIALS = "authorization", "x-api-key", "api-key", "x-goog-api-key"
_REFUSED_CREDENTIALS = 401, 403, 407  # Never recorded: they may quote the key, and it will have been mended.
_SAFE_METHODS = "GET", "HEAD", "OPTIONS", "PUT", "DELETE"
_COMPRESS_BYTES = 1 << 18


async def exchange(parent: Scope, library: ModuleType, request: Any, send: Any, blocking: bool) -> Any:
    """Answer a request from its record, or send it."""
    call = ModelCall.of(request)
    if call is None or ((journal := parent.host.journal()).is_over and journal.halt is None):
        if call is None and request.method not in _SAFE_METHODS:
            parent.effect = f"{request.method} to {request.url.host}"
        return send(request) if blocking else await send(request)
    asked = journal.request(parent, "model", call.label, call.digest, True)
    asked.wording = call.wording()
    await journal.check_shown(parent, call.content.decode, blocking)
    record = await journal.claim(parent, asked, blocking)
    if record.is_finished:
        status, headers, body, is_compressed = await journal.recalled(record, blocking)
        if status >= 400:
            headers["retry-after-ms"] = "1"  # The wait before the next try has been had.
        stream = library.ByteStream(zlib.decompress(body) if is_compressed else body)
        return library.Response(status, headers=headers, stream=stream, request=request)
    scope = await journal.begin(parent, record, None, blocking)
    try:
        response = send(request) if blocking else await send(request)
    finally:
        journal.abandon(scope)
    if response.status_code not in _REFUSED_CREDENTIALS and not 300 <= response.status_code < 400:
        recording = _Recording(scope, call, library, request, response)
        if hasattr(response, "_content"):  # A mock transport's, which nobody will read from its stream.
            await recording.finish(response.content, blocking)
        else:
            response.stream = _stream_class(library, blocking)(recording, response.stream)
    return response


class _Recording:
    """A reply on its way to the caller, who is given the end of it only once all of it is kept."""

    def __init__(
        self, scope: Scope, call: ModelCall, library: ModuleType, request: Any, response: Any
    ) -> None:
        self._scope, self._call, self._library, self._request = scope, call, library, request
        self._journal = scope.host.journal()
        self._meters = [meter for _, meter in FRAMES.get()]
        self._status, self._headers = response.status_code, response.headers
        self._is_stream = "event-stream" in self._headers.get("content-type", "")
        self._encoding = self._headers.get("content-encoding")
        self._received = bytearray()
        self._is_over = False

    def set_reading(self, is_reading: bool) -> None:
        self._journal.set_running(self._scope, is_reading)

    async def add(self, chunk: bytes | None, blocking: bool) -> None:
        """None is the end."""
        if not self._is_over:
            self._received += chunk or b""
            if chunk is None or (self._is_stream and not self._encoding and is_last(self._received)):
                await self.finish(self._decoded(), blocking)

    async def close(self, blocking: bool) -> None:
        if not self._is_over:
            body = self._decoded()
            if body is not None and self._is_stream and is_last(body):
                return await self.finish(body, blocking)
            self._is_over = True
            await self._charge(body or b"", blocking)

    async def finish(self, body: bytes | None, blocking: bool) -> None:
        self._is_over = True
        if body is None:
            return
        await self._charge(body, blocking)
        if self._status >= 400:
            for name in _CREDENTIALS:
                if key := self._request.headers.get(name, "").rpartition(" ")[2]:
                    body = body.replace(key.encode(), b"***") if len(key) > 7 else body
        headers = {name: self._headers[name] for name in _KEPT_HEADERS if name in self._headers}
        is_large = len(body) > _COMPRESS_BYTES
        value = [self._status, headers, zlib.compress(body, 1) if is_large else body, is_large]
        await self._journal.finish(self._scope, "ok" if self._status < 400 else "error", value, blocking)

    async def _charge(self, body: bytes, blocking: bool) -> None:
        if self._status < 400:
            tokens, cost = self._call.spent(body, is_stream=self._is_stream)
            for meter in self._meters:
                meter.charge(tokens, cost)
            self._scope.charge(tokens, cost)
            for meter in () if blocking else self._meters:
                if meter is not self._scope.host:  # That one's spending is kept with the record.
                    await meter.save()

    def _decoded(self) -> bytes | None:
        if not self._encoding:
            return bytes(self._received)
        try:
            headers = {"content-encoding": self._encoding}
            return self._library.Response(200, headers=headers, content=bytes(self._received)).content  # type: ignore[no-any-return]
        except self._library.DecodingError:
            return None


class _Stream:
    def __init__(self, recording: _Recording, stream: Any) -> None:
        self._recording = recording
        self._stream = stream


class _AsyncStream(_Stream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        recording, chunks = self._recording, aiter(self._stream)
        while True:
            recording.set_reading(True)
            try:
                chunk = await anext(chunks, None)
            finally:
                recording.set_reading(False)
            await recording.add(chunk, False)
            if chunk is None:
                return
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
        await self._recording.close(False)


class _BlockingStream(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        recording, chunks = self._recording, iter(self._stream)
        while True:
            recording.set_reading(True)
            try:
                chunk = next(chunks, None)
            finally:
                recording.set_reading(False)
            unsuspended(recording.add(chunk, True))
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        self._stream.close()
        unsuspended(self._recording.close(True))


@cache
def _stream_class(library: ModuleType, blocking: bool) -> type[_Stream]:
    """Each library insists on its own base class."""
    bases = (_BlockingStream, library.SyncByteStream) if blocking else (_AsyncStream, library.AsyncByteStream)
    return type("RecordedStream", bases, {})
