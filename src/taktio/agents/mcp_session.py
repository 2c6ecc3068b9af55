"""One session of the official MCP client, over our processes and our HTTP.

The client is built on anyio task groups, so one asyncio task must enter it, hold it and leave it. That task
lives on whichever loop `ops.Call` first offers, and requests are sent over to that loop.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import anyio
import httpx2
import msgspec
import pydantic
from mcp import Client, MCPError, SessionNotFoundError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage

from taktio import http, ops
from taktio._guard import Ends, Lines, child_environment, communicate, quote
from taktio.agents.mcp import NotBegun, ServerConnection, ToolListing
from taktio.agents.messages import PDF, Media, ToolResult
from taktio.agents.providers.dialect import mended

T = TypeVar("T")

TOOLS_MAX = 2000
_GOODBYE_SECONDS = 2
_VALUES_COMPARED = 200
_NO_SUCH_SESSION = re.compile(rb"(?i)(valid|unknown|expired) session|session( id)? (not found|expired)")
_SHOWN_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)  # What every provider takes.


class Session:
    def __init__(self, connection: ServerConnection) -> None:
        self.is_over = False
        self._connection = connection
        self._server = connection.server
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._process: ops.Process | None = None
        self._client: Client | None = None
        self._stderr = Ends(1000)
        self._failure = "it was closed"
        self._may_begin_again = False
        self._has_exited = False
        self._is_listed = False
        self._under_way = 0
        self._settled = asyncio.Event()  # The handshake is over, one way or the other.
        self._closing = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._task is not None and not self._task.done()

    async def list_tools(self) -> list[ToolListing]:
        return await ops.Call(self._on_loop, self._use, self._list)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return _result_of(await ops.Call(self._on_loop, self._use, partial(self._call, name, arguments)))

    async def _call(self, name: str, arguments: dict[str, Any], client: Client) -> types.CallToolResult:
        # Or the client would list them after the call, where a lost session would pass for one before it.
        if not self._is_listed:
            await self._list(client)
        try:
            return await client.call_tool(name, arguments)
        except pydantic.ValidationError as error:
            for fault in error.errors():  # The client insists on `content`, which servers leave out.
                if fault["type"] == "missing" and fault["loc"][-1] == "content":
                    return types.CallToolResult.model_validate({**fault["input"], "content": []})
            raise

    async def _list(self, client: Client) -> list[ToolListing]:
        offers = client.server_capabilities
        # A server may exit on a method that it lacks. One that declares nothing at all may yet have tools.
        has_none = offers.tools is None and (offers.resources is not None or offers.prompts is not None)
        try:
            listings = [] if has_none else await _list_tools(client)
        except ConnectionClosedError:
            if offers.tools is not None:
                raise
            listings = []
        self._is_listed = True
        return listings

    async def close(self) -> None:
        self.is_over = True
        if self._loop is not None:
            await ops.Call(self._on_loop, self._close)

    def abandon(self) -> None:
        self.is_over = True
        if self._process is not None:
            self._process.kill()
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    async def _on_loop(self, function: Callable[..., Any], *args: Any) -> Any:
        self._loop = self._loop or asyncio.get_running_loop()
        # An empty context, because the caller's handlers are not the session's.
        sent = Context().run(asyncio.run_coroutine_threadsafe, function(*args), self._loop)
        return await asyncio.wrap_future(sent)

    async def _use(self, use: Callable[[Client], Awaitable[T]]) -> T:
        if self._task is None:
            if self.is_over:
                raise self._error(self._failure)
            self._task = asyncio.create_task(self._hold())
        await self._settled.wait()
        if self._client is None:
            raise self._error(self._failure, NotBegun if self._may_begin_again else ConnectionError)
        self._under_way += 1
        try:
            async with asyncio.timeout(self._server.timeout):
                return await use(self._client)
        except SessionNotFoundError:
            self.is_over = self._may_begin_again = True
            raise self._error("it forgets its sessions", NotBegun) from None
        except Exception as error:
            raise self._error(self._describe(error)) from None
        finally:
            self._under_way -= 1
            if self.is_over and not self._under_way:
                self._closing.set()

    async def _close(self) -> None:
        self._closing.set()
        if self._task is not None:
            await asyncio.wait([self._task], timeout=2 * _GOODBYE_SECONDS)

    async def _hold(self) -> None:
        mode = "legacy" if self._connection.is_legacy else "auto"
        try:
            async with AsyncExitStack() as stack:
                transport = self._over_stdio() if self._server.command else self._over_http()
                async with asyncio.timeout(self._server.timeout):
                    self._client = await stack.enter_async_context(Client(transport, mode=mode))
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = self._describe(error)
            # An older server may exit on `server/discover`, with which the client begins.
            if mode == "auto" and self._has_exited and not self._settled.is_set():
                self._connection.is_legacy = self._may_begin_again = True
        finally:
            self.is_over, self._client = True, None
            self._settled.set()

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"it did not answer in {self._server.timeout:g} s; raise its timeout if it is slow"
        if isinstance(error, FileNotFoundError):
            return f"{error.filename} was not found; install it, or correct the server's command or cwd"
        return str(error) or type(error).__name__

    def _error(self, cause: str, kind: type[ConnectionError] = ConnectionError) -> ConnectionError:
        server = self._server
        cause = re.sub(r"(https?://)(?:[^/\s]*@)?([^/?\s']*)[^\s']*", r"\1\2", cause)  # A URL may hold a key.
        said = f"MCP server {server.name} failed: {cause}\n{self._stderr}"
        return kind(quote(said, server._secrets()))

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        server, url = self._server, str(self._server.url)
        limits = httpx2.Timeout(server.timeout, read=None)  # The server's event stream may be quiet.
        client = http.Httpx2Client(headers=server.headers, timeout=limits, follow_redirects=False)
        client.event_hooks["response"].append(_as_not_found)
        if server.transport == "sse":
            async with sse_client(url, httpx_client_factory=lambda *_, **__: client) as streams:
                yield streams
        else:
            async with client, streamable_http_client(url, http_client=client) as streams:
                yield streams

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        server = self._server
        spawn = ops.Spawn(server.command, cwd=server.cwd, env=child_environment() | server.env, tether=True)
        to_client, from_server = anyio.create_memory_object_stream[SessionMessage | Exception]()
        to_server, from_client = anyio.create_memory_object_stream[SessionMessage]()

        is_leaving = False

        async def deliver(line: bytes) -> None:
            # Servers print banners to stdout, and go on talking after the client has left.
            with suppress(ValueError, RecursionError, anyio.BrokenResourceError):
                # An answer that is dropped for one bad character is waited for until the timeout.
                message = mended(json.loads(line.decode("utf-8-sig", "replace"), strict=False))
                await to_client.send(SessionMessage(types.jsonrpc_message_adapter.validate_python(message)))

        async def receive() -> None:
            with to_client:
                try:
                    await communicate(process, Lines(deliver), self._stderr)
                    self._has_exited = not is_leaving
                finally:
                    self.is_over = True
                    self._closing.set()

        async def send() -> None:
            async for sent in from_client:
                line = sent.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
                with suppress(BrokenPipeError):  # `receive` reports the death.
                    await ops.Write(process.stdin, line.encode())

        with to_client, from_server, to_server, from_client:
            async with await spawn as process, anyio.create_task_group() as pumps:
                self._process = process
                os.set_blocking(process.stdin, False)
                pumps.start_soon(receive)
                pumps.start_soon(send)
                yield from_server, to_server
                is_leaving = True
                await process.close_stdin()  # The protocol's way to say goodbye.
                with anyio.move_on_after(_GOODBYE_SECONDS):
                    await process.wait()
                pumps.cancel_scope.cancel()


async def _as_not_found(response: httpx2.Response) -> None:
    """The protocol has 404 for a session that is not known, but many servers answer 400."""
    is_refused = response.status_code == 400 and "mcp-session-id" in response.request.headers
    if is_refused and _NO_SUCH_SESSION.search(await response.aread()):
        response.status_code = 404


async def _list_tools(client: Client) -> list[ToolListing]:
    listings: dict[str, ToolListing] = {}
    cursors: list[str | None] = [None]
    while max(len(listings), len(cursors)) <= TOOLS_MAX:
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND or isinstance(error, SessionNotFoundError):
                raise
            return list(listings.values())
        for tool in page.tools:
            hints = tool.annotations or types.ToolAnnotations()
            only_reads = bool(hints.read_only_hint)
            idempotent = only_reads or bool(hints.idempotent_hint)
            listings[tool.name] = ToolListing(
                tool.name, tool.description or "", tool.input_schema, idempotent, not only_reads
            )
        if not page.next_cursor or page.next_cursor in cursors:
            return list(listings.values())
        cursors.append(page.next_cursor)
    raise ValueError(f"it lists more than {TOOLS_MAX} tools")


def _result_of(result: types.CallToolResult) -> ToolResult:
    parts = list(map(_part_of, result.content))
    text = "\n".join([part for part in parts if isinstance(part, str) and part.strip()])
    data = result.structured_content
    if data is not None and not (text and _is_told(data, text)):
        text = f"{text}\n{msgspec.json.encode(data).decode()}".lstrip()
    return ToolResult(text, result.is_error, tuple([part for part in parts if isinstance(part, Media)]))


def _part_of(block: Any) -> str | Media:
    body = getattr(block, "resource", block)
    if (text := getattr(body, "text", None)) is not None:
        return str(text)
    kind, data = getattr(body, "mime_type", None), getattr(body, "data", None) or getattr(body, "blob", None)
    if data and kind in _SHOWN_TYPES:
        with suppress(ValueError):
            return Media(b64decode(data), kind)
    return str(getattr(block, "uri", f"[{kind or block.type} left out]"))


def _is_told(data: Any, text: str) -> bool:
    """Whether the text gives the structured content already, as JSON or not, and is no mere summary of it."""
    writers = str, json.dumps, partial(json.dumps, ensure_ascii=False)
    values = islice(_values_in(data), _VALUES_COMPARED)
    return all(any(write(value).strip('"') in text for write in writers) for value in values)


def _values_in(data: Any) -> Iterator[Any]:
    if isinstance(data, (dict, list)):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _values_in(each)
    elif data is not None:
        yield data
