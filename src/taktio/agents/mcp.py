"""MCP servers as tools.

ToolListing, calling and closing are operations with plain results. A server is started by the first of them
that is really performed, so a replayed run starts none until it needs one.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from taktio import Op, gather, shield
from taktio._guard import secrets_sent
from taktio.agents.tools import Tool, ToolError

if TYPE_CHECKING:
    from taktio.agents.mcp_session import Session


class MCPServer:
    """An MCP server: a `command` that speaks over stdio, or a streamable HTTP `url`.

    Each run of an agent has a connection of its own; inside `async with server`, runs share one.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["http", "sse"] = "http",
        timeout: float = 120,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
            raise ValueError(f"an MCP server's name is 1 to 32 of A-Z, a-z, 0-9, _ and -, not {name!r}")
        if bool(command) == bool(url) or isinstance(command, str):
            raise ValueError(f"MCP server {name} needs either command=[program, ...] or url=, and not both")
        if transport not in ("http", "sse"):
            raise ValueError(f"transport must be 'http' or, for an older server, 'sse', not {transport!r}")
        self.name = name
        self.transport = transport
        self.command = [os.fspath(part) for part in command or ()]
        self.env = dict(env or {})
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.url = url
        self.headers = dict(headers or {})
        self.timeout = timeout
        self._shared: Connection | None = None

    async def __aenter__(self) -> Self:
        if self._shared is not None:
            raise RuntimeError(f"{self!r} is open already; enter it once, around all its runs")
        self._shared = Connection(self)
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        connection, self._shared = self._shared, None
        assert connection is not None
        try:
            if kind is None:
                await Disconnect(connection)
        finally:
            connection.abandon()

    def _secrets(self) -> list[str]:
        return [*self.env.values(), *secrets_sent(self.url, self.headers)]

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"  # The rest may hold keys.


class Connection:
    """A session with a server, begun when it is first needed and again if the server has died."""

    def __init__(self, server: MCPServer) -> None:
        self.server = server
        self._session: Session | None = None

    def session(self) -> Session:
        if self._session is None or self._session.is_over:
            try:
                from taktio.agents.mcp_session import Session
            except ModuleNotFoundError as error:
                raise ModuleNotFoundError(f"{error}; MCP servers need: pip install 'taktio[mcp]'") from None
            self._session = Session(self.server)
        return self._session

    async def close(self) -> None:
        if self._session is not None:
            await shield(self._session.close())

    def abandon(self) -> None:
        """End the server now. This performs no operation, so it is safe while a run is being torn down."""
        if self._session is not None:
            self._session.abandon()


class ToolListing(msgspec.Struct, frozen=True):
    __tag__ = "agents.Listing"

    name: str
    description: str
    parameters: dict[str, Any]
    idempotent: bool


class _OnServer:
    idempotent = True

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @property
    def identity(self) -> dict[str, Any]:
        return {"server": self.connection.server.name}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.connection.server.name})"


class ListTools(_OnServer, Op[list[ToolListing]]):
    async def perform(self) -> list[ToolListing]:
        return await self.connection.session().list_tools()


class Disconnect(_OnServer, Op[None]):
    async def perform(self) -> None:
        await self.connection.close()


class RemoteTool(Tool):
    def __init__(self, connection: Connection, listing: ToolListing) -> None:
        server = connection.server
        name = f"{server.name}__{listing.name}"
        if (safe := re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]) != name:
            name = f"{safe[:55]}_{zlib.crc32(name.encode()):08x}"
        super().__init__(
            name,
            listing.description,
            listing.parameters,
            idempotent=listing.idempotent,
            timeout=server.timeout,
        )
        self._connection = connection
        self._remote_name = listing.name

    async def run(self, arguments: str) -> str:
        try:
            keywords = msgspec.json.decode(arguments, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        return await self._connection.session().call_tool(self._remote_name, keywords)


class Toolbox:
    """The connections of one run. Leaving its `with` block kills the servers that `close` has not ended."""

    def __init__(self, servers: Sequence[MCPServer]) -> None:
        self._connections = [server._shared or Connection(server) for server in servers]
        self._own = [each for each in self._connections if each is not each.server._shared]

    async def tools(self) -> list[Tool]:
        listings = await gather(*map(ListTools, self._connections))
        pairs = zip(self._connections, listings, strict=True)
        return [RemoteTool(connection, listing) for connection, listed in pairs for listing in listed]

    async def close(self) -> None:
        await gather(*map(Disconnect, self._own))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._own:
            connection.abandon()
