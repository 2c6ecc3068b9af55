"""One session of the official MCP client, over our processes and our HTTP.

The client is built on anyio task groups, so one asyncio task must enter it, hold it and leave it. That task
lives on whichever loop `ops.Call` first offers, and requests are sent over to that loop.
"""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from typing import Any, TypeVar

import anyio
import httpx2
import msgspec
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from taktio import http, ops
from taktio._guard import Ends, Lines, child_environment, communicate, quote
from taktio.agents.mcp import MCPServer, ToolListing
from taktio.agents.tools import ToolError

T = TypeVar("T")

TOOLS_MAX = 2000
_GOODBYE_SECONDS = 2


class Session:
    def __init__(self, server: MCPServer) -> None:
        self.is_over = False
        self._server = server
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._process: ops.Process | None = None
        self._client: Client | None = None
        self._stderr = Ends(1000)
        self._failure = "it was closed"
        self._settled = asyncio.Event()  # The handshake is over, one way or the other.
        self._closing = asyncio.Event()

    async def list_tools(self) -> list[ToolListing]:
        return await ops.Call(self._request, _list_tools)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        result = await ops.Call(self._request, lambda client: client.call_tool(name, arguments))
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = msgspec.json.encode(result.structured_content).decode()
        if result.is_error:
            raise ToolError(text)
        return text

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

    async def _request(self, use: Callable[[Client], Awaitable[T]]) -> T:
        return await self._on_loop(self._use, use)  # type: ignore[no-any-return]

    async def _use(self, use: Callable[[Client], Awaitable[T]]) -> T:
        if self._task is None:
            if self.is_over:
                raise self._error(self._failure)
            self._task = asyncio.create_task(self._hold())
        await self._settled.wait()
        if self._client is None:
            raise self._error(self._failure)
        try:
            async with asyncio.timeout(self._server.timeout):
                return await use(self._client)
        except Exception as error:
            raise self._error(self._describe(error)) from None

    async def _close(self) -> None:
        self._closing.set()
        if self._task is not None:
            await asyncio.wait([self._task], timeout=2 * _GOODBYE_SECONDS)

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = self._over_stdio() if self._server.command else self._over_http()
                async with asyncio.timeout(self._server.timeout):
                    self._client = await stack.enter_async_context(Client(transport))
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = self._describe(error)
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

    def _error(self, cause: str) -> ConnectionError:
        server = self._server
        cause = re.sub(r"(https?://)(?:[^/\s]*@)?([^/?\s']*)[^\s']*", r"\1\2", cause)  # A URL may hold a key.
        said = f"MCP server {server.name} failed: {cause}\n{self._stderr}"
        return ConnectionError(quote(said, server._secrets()))

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        server, url = self._server, str(self._server.url)

        def new_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            limits = httpx2.Timeout(server.timeout, read=None)  # The server's event stream may be quiet.
            return httpx2.AsyncClient(
                transport=http.Httpx2Transport(), headers=server.headers, timeout=limits
            )

        if server.transport == "sse":
            async with sse_client(url, httpx_client_factory=new_client) as streams:
                yield streams
        else:
            async with new_client() as client, streamable_http_client(url, http_client=client) as streams:
                yield streams

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        server = self._server
        spawn = ops.Spawn(server.command, cwd=server.cwd, env=child_environment() | server.env, tether=True)
        to_client, from_server = anyio.create_memory_object_stream[SessionMessage | Exception]()
        to_server, from_client = anyio.create_memory_object_stream[SessionMessage]()

        async def deliver(line: bytes) -> None:
            # Servers print banners to stdout, and go on talking after the client has left.
            with suppress(ValueError, anyio.BrokenResourceError):
                await to_client.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))

        async def receive() -> None:
            with to_client:
                try:
                    await communicate(process, Lines(deliver), self._stderr)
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
                await process.close_stdin()  # The protocol's way to say goodbye.
                with anyio.move_on_after(_GOODBYE_SECONDS):
                    await process.wait()
                pumps.cancel_scope.cancel()


async def _list_tools(client: Client) -> list[ToolListing]:
    listings: list[ToolListing] = []
    cursor = None
    while len(listings) <= TOOLS_MAX:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            hints = tool.annotations
            idempotent = hints is not None and bool(hints.read_only_hint or hints.idempotent_hint)
            listings.append(ToolListing(tool.name, tool.description or "", tool.input_schema, idempotent))
        if not (cursor := page.next_cursor):
            return listings
    raise ValueError(f"it lists more than {TOOLS_MAX} tools")


def _text_of(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return str(getattr(block, "uri", f"[{block.type} left out]") if text is None else text)
