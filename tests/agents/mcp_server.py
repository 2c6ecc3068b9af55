"""An MCP server made with the official SDK. With the argument `http` it prints its port and serves there."""

import os
import socket
import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("sample", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers.get(name, "unset")


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


if __name__ == "__main__":
    if sys.argv[1:] == ["http"]:
        import uvicorn

        app = server.streamable_http_app()
        app.mount("/old", server.sse_app())
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
    else:
        server.run()
