"""Recording the model calls that a step makes through our httpx clients and transports, and replaying them.

A record holds a reply's status, a few of its headers and its body. Of the request it holds digests alone.
"""

from __future__ import annotations

import zlib
from asyncio import CancelledError
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from taktio.core.lowlevel import HANDLERS, Bound, called, unsuspended
from taktio.durable.budget import FRAMES, LONE_METERING, Meter
from taktio.durable.model_wire import ModelCall, has_error, is_ending, is_last
from taktio.durable.run.journal import StepScope

_KEPT_HEADERS = "content-type", "x-request-id", "request-id", "x-should-retry"
_OF_THE_ENCODING = "content-encoding", "content-length"
_CREDENTIALS = "authorization", "x-api-key", "api-key", "x-goog-api-key", "key"  # The last in a query.
_REFUSED_CREDENTIALS = 401, 403, 407  # Asked again, as the key will have been mended.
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
    if record.outcome == "cancelled":
        await journal.time_out_again(parent, record, blocking)
    elif record.is_finished or journal.went_past(record):
        if isinstance((reply := await journal.recalled(record, blocking))[0], str):
            journal.failures.note(request, record)
            raise getattr(library, reply[0])(reply[1], request=request)
        status, headers, body, is_compressed = reply
        if status >= 400:
            journal.failures.note(request, record)
            headers["retry-after-ms"] = "1"  # The wait before the next try has been had.
        stream = library.ByteStream(zlib.decompress(body) if is_compressed else body)
        return library.Response(status, headers=headers, stream=stream, request=request)
    scope, response, body = await journal.begin(parent, record, None, blocking), None, None
    try:
        with _unmetered():
            response = await send(request)
            response.request = request
            if (status := response.status_code) >= 400 or (status < 300 and not call.streams(response)):
                body = await _whole_body(response, blocking)
    except BaseException as error:
        # A request that is refused unsent will be so again, and its error quotes the header at fault.
        if isinstance(error, library.TransportError) and not isinstance(error, library.LocalProtocolError):
            name = next(cls.__name__ for cls in type(error).__mro__ if hasattr(library, cls.__name__))
            journal.drop(scope, [name, _without_credentials(str(error).encode(), request).decode()])
        else:
            journal.abandon(scope, is_cancelled=isinstance(error, CancelledError))
        if isinstance(error, Exception):
            journal.failures.note(request, record)
        if response is not None and response.is_success:
            _charge(scope, call, b"", _meters(), is_stream=False)
        raise
    if body is None:
        journal.abandon(scope)  # A stream is running only while it is being read.
        if status >= 300:
            return response
        stream = _recording_class(library)(scope, call, response)
    elif status >= 400:
        stream = library.ByteStream(body := _without_credentials(body, request))
        journal.failures.note(request, record)
        reply = _reply(scope, response, body, _COMPRESS_BYTES)
        if status in _REFUSED_CREDENTIALS:
            journal.drop(scope, reply)
        else:
            await journal.finish(scope, "error", reply, blocking)
    else:
        if has_error(body):
            body = _without_credentials(body, request)
        stream = library.ByteStream(body)
        await _keep(scope, call, response, body, _meters(), blocking, is_stream=False)
    headers = response.headers
    is_masked = body is not None and body is not response.content
    if is_masked or "content-encoding" in headers:  # The body is passed on decoded.
        headers = [pair for pair in headers.multi_items() if pair[0] not in _OF_THE_ENCODING]
    return type(response)(status, headers=headers, stream=stream, extensions=response.extensions)


async def _whole_body(response: Any, blocking: bool) -> bytes:
    try:
        return response.read() if blocking else await response.aread()  # type: ignore[no-any-return]
    except BaseException:
        response.close() if blocking else await response.aclose()
        raise


def _without_credentials(body: bytes, request: Any) -> bytes:
    """An SDK puts an error's body in an exception, which is recorded, and it may quote the key."""
    sent = {**request.url.params, **request.headers}
    for name in _CREDENTIALS:
        if len(key := sent.get(name, "").rpartition(" ")[2]) > 7:
            body = body.replace(key.encode(), b"***")
    return body


def _meters() -> list[Meter]:
    return [meter for _, meter in FRAMES.get()]


def _charge(scope: StepScope, call: ModelCall, body: bytes, meters: list[Meter], *, is_stream: bool) -> None:
    tokens, cost = call.spent(body, is_stream=is_stream)
    scope.charge(tokens, cost)
    for meter in meters:
        meter.charge(tokens, cost)


async def _keep(
    scope: StepScope,
    call: ModelCall,
    response: Any,
    body: bytes,
    meters: list[Meter],
    blocking: bool,
    *,
    is_stream: bool,
) -> None:
    """A reply has come whole."""
    _charge(scope, call, body, meters, is_stream=is_stream)
    reply = _reply(scope, response, body, _COMPRESS_STREAM_BYTES if is_stream else _COMPRESS_BYTES)
    try:
        await _save(scope, meters, blocking)
    except BaseException:
        scope.host.journal().abandon(scope)
        raise
    await scope.host.journal().finish(scope, "ok", reply, blocking)


async def _save(scope: StepScope, meters: list[Meter], blocking: bool) -> None:
    for meter in () if blocking else meters:
        if meter is not scope.host:  # That one's spending is kept with the record.
            await meter.save()


def _reply(scope: StepScope, response: Any, body: bytes, plain_bytes_max: int) -> list[Any]:
    """As it is recorded."""
    headers = {name: value for name, value in response.headers.multi_items() if name in _KEPT_HEADERS}
    secrets = scope.host.journal().codec.keys  # The codec could not take one out of a compressed body.
    compresses = len(body) > plain_bytes_max and not any(secret in body for _, secret in secrets.items())
    return [response.status_code, headers, zlib.compress(body, 1) if compresses else body, compresses]


def _unmetered() -> Bound:
    """A connection's operations cost nothing, and watching them would take it off its quickest path."""
    handlers = HANDLERS.get()
    return Bound(HANDLERS, None if handlers is LONE_METERING else handlers)


class _Recording:
    """A stream on its way to the caller, who is given the end of it only once all of it is kept."""

    def __init__(self, scope: StepScope, call: ModelCall, response: Any) -> None:
        self._scope, self._call, self._response = scope, call, response
        self._journal = scope.host.journal()
        self._meters = _meters()
        self._is_stream = "event-stream" in response.headers.get("content-type", "")
        self._received = bytearray()
        self._is_over = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._response.aiter_bytes()
        while chunk := await self._receive(lambda: anext(chunks, b""), False):
            yield chunk

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._response.iter_bytes()
        while chunk := unsuspended(self._receive(lambda: called(next, chunks, b""), True)):
            yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()
        await self._end(False, is_whole=False)

    def close(self) -> None:
        self._response.close()
        unsuspended(self._end(True, is_whole=False))

    async def _receive(self, read: Callable[[], Awaitable[bytes]], blocking: bool) -> bytes:
        """A reader may stop at the reason for finishing, so that is held back until the stream has ended."""
        received, start = self._received, len(self._received)
        while True:
            received += (chunk := await self._read(read()))
            is_whole = not chunk or (self._is_stream and is_last(received))
            if is_whole or not (self._is_stream and is_ending(received, start)):
                break
        if has_error(chunk := bytes(received[start:])):
            received[start:] = chunk = _without_credentials(chunk, self._response.request)
        if is_whole:
            await self._end(blocking, is_whole=True)
        return chunk

    async def _read(self, reading: Awaitable[bytes]) -> bytes:
        try:
            with _unmetered():
                return await self._journal.running(self._scope, reading)
        except CancelledError:
            if not self._is_over:
                self._journal.abandon(self._scope, is_cancelled=True)
            raise
        except Exception:
            self._journal.failures.note(self._response.request, self._scope.record)
            raise

    async def _end(self, blocking: bool, *, is_whole: bool) -> None:
        if self._is_over:
            return
        self._is_over, body = True, bytes(self._received)
        scope, call, meters, is_stream = self._scope, self._call, self._meters, self._is_stream
        if is_whole:
            await _keep(scope, call, self._response, body, meters, blocking, is_stream=is_stream)
        else:
            _charge(scope, call, body, meters, is_stream=is_stream)
            await _save(scope, meters, blocking)


@cache
def _recording_class(library: ModuleType) -> type[_Recording]:
    """Each library insists on its own base classes."""
    return type("Recording", (_Recording, library.SyncByteStream, library.AsyncByteStream), {})
