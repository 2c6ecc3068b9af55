"""MCP servers as tools.

Listing, calling and closing are operations with plain results. A server is started by the first of them
that is really performed, so a replayed run starts none until it needs one.
"""

from __future__ import annotations

import logging
import os
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import msgspec

from taktio import Op, gather, shield
from taktio._guard import secrets_sent
from taktio.agents.allowed import allowed_of, check_listed
from taktio.agents.messages import ToolResult
from taktio.agents.tools import Tool, ToolError

if TYPE_CHECKING:
    from taktio.agents.ask import Ask
    from taktio.agents.mcp_session import Session

T = TypeVar("T")

_LOGGER = logging.getLogger("taktio.agents")


class MCPServer:
    """An MCP server: a `command` that speaks over stdio, or a streamable HTTP `url`.

    Each run of an agent has a connection of its own; inside `async with server`, runs share one.

    Args:
        name: Its tools are called `NAME__TOOL`.
        command: The program and its arguments.
        env: More variables for the program, which inherits no secrets.
        cwd: The program's folder.
        url: The address of a server that is running already.
        headers: Sent with each request to `url`.
        transport: "sse" reaches a server of the older kind.
        timeout: The seconds that its start, and each call, may take.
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
        self._shared: ServerConnection | None = None

    async def __aenter__(self) -> Self:
        if self._shared is not None:
            raise RuntimeError(f"{self!r} is open already; enter it once, around all its runs")
        self._shared = ServerConnection(self)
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


# For each server, the tools to allow and those to deny, or None for no limit.
ToolLimits = dict[MCPServer, tuple[list[str], list[str]] | None]


class NotBegun(ConnectionError):
    """The server has certainly not acted on a request, and may do so in a new session."""


class ServerConnection:
    """A session with a server, begun when first needed, and again if the server dies or forgets it."""

    def __init__(self, server: MCPServer) -> None:
        self.server = server
        self.is_legacy = False  # It does not survive being asked for its protocol versions.
        self._sessions: list[Session] = []  # The last is in use. Calls may still be under way in the others.

    async def use(self, request: Callable[[Session], Awaitable[T]]) -> T:
        try:
            return await request(self._current())
        except NotBegun:
            return await request(self._current())

    def _current(self) -> Session:
        if not self._sessions or self._sessions[-1].is_over:
            try:
                from taktio.agents.mcp_session import Session
            except ModuleNotFoundError as error:
                raise ModuleNotFoundError(f"{error}; MCP servers need: pip install mcp") from None
            self._sessions = [*[each for each in self._sessions if each.is_open], Session(self)]
        return self._sessions[-1]

    async def close(self) -> None:
        for session in self._sessions:
            await shield(session.close())

    def abandon(self) -> None:
        """End the server now. This performs no operation, so it is safe while a run is being torn down."""
        for session in self._sessions:
            session.abandon()


class ToolListing(msgspec.Struct, frozen=True):
    __tag__ = "agents.Listing"

    name: str
    description: str
    parameters: dict[str, Any]
    idempotent: bool
    may_write: bool = False


class _OnServer:
    idempotent = True

    def __init__(self, connection: ServerConnection) -> None:
        self.connection = connection

    @property
    def identity(self) -> dict[str, Any]:
        return {"server": self.connection.server.name}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.connection.server.name})"


class ListTools(_OnServer, Op[list[ToolListing]]):
    """The tools that the limits of `ask` leave. Limiting here lets a replay offer what was offered then."""

    def __init__(self, connection: ServerConnection, ask: Ask[Any]) -> None:
        super().__init__(connection)
        self._ask = ask

    async def perform(self) -> list[ToolListing]:
        return (await _usable_and_withheld(self.connection, self._ask))[0]


async def _usable_and_withheld(
    connection: ServerConnection, ask: Ask[Any]
) -> tuple[list[ToolListing], list[ToolListing]]:
    """A server's tools: those that `ask` may use, and the rest."""
    server = connection.server
    names = allowed_of(server.name, ask.allowed_tools)
    if names is not None and not names:
        _LOGGER.warning('allowed_tools leaves no tool of %r; add "%s__*" to use them', server, server.name)
        return [], []
    usable: list[ToolListing] = []
    withheld: list[ToolListing] = []
    spellings: list[str] = []
    for each in await connection.use(lambda session: session.list_tools()):
        own = (
            each.name,
            _name_of(server, each).removeprefix(f"{server.name}__"),
            re.sub(r"[^\w-]", "_", each.name),
        )
        spellings += own  # The server's, ours and Claude Code's.
        is_named = names is None or not names.isdisjoint(own)
        (usable if is_named and not (each.may_write and ask._mcp_only_reads) else withheld).append(each)
    check_listed(ask.allowed_tools or (), server.name, spellings)
    if withheld and not usable:
        _LOGGER.warning("permission and allowed_tools leave no tool of %r; widen them to use it", server)
    return usable, withheld


async def limits_for_program(ask: Ask[Any]) -> ToolLimits:
    """The servers to give a command-line agent. Those with limits are asked what tools they have."""
    limits: ToolLimits = {}
    for server in ask.mcp_servers:
        if not ask._mcp_only_reads and allowed_of(server.name, ask.allowed_tools) is None:
            limits[server] = None
            continue
        connection = ServerConnection(server)
        try:
            usable, withheld = await _usable_and_withheld(connection, ask)
            await connection.close()
        finally:
            connection.abandon()
        if usable:
            limits[server] = [each.name for each in usable], [each.name for each in withheld]
    return limits


def _name_of(server: MCPServer, listing: ToolListing) -> str:
    name = f"{server.name}__{listing.name}"
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
    return name if safe == name else f"{safe[:55]}_{zlib.crc32(name.encode()):08x}"


class Disconnect(_OnServer, Op[None]):
    async def perform(self) -> None:
        await self.connection.close()


class RemoteTool(Tool):
    def __init__(self, connection: ServerConnection, listing: ToolListing) -> None:
        server = connection.server
        super().__init__(
            _name_of(server, listing),
            listing.description,
            listing.parameters,
            idempotent=listing.idempotent,
            timeout=server.timeout,
        )
        self.ordered = listing.may_write
        self._connection = connection
        self._remote_name = listing.name

    async def run(self, arguments: str) -> ToolResult:
        try:
            keywords = msgspec.json.decode(arguments, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        return await self._connection.use(lambda session: session.call_tool(self._remote_name, keywords))


class Toolbox:
    """The connections of one run. Leaving its `with` block kills the servers that `close` has not ended."""

    def __init__(self, servers: Sequence[MCPServer], ask: Ask[Any]) -> None:
        self._ask = ask
        self._connections = [server._shared or ServerConnection(server) for server in servers]
        self._own = [each for each in self._connections if each is not each.server._shared]

    async def tools(self) -> list[Tool]:
        listings = await gather(*[ListTools(each, self._ask) for each in self._connections])
        pairs = zip(self._connections, listings, strict=True)
        return [RemoteTool(connection, listing) for connection, listed in pairs for listing in listed]

    async def close(self) -> None:
        await gather(*map(Disconnect, self._own))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._own:
            connection.abandon()
