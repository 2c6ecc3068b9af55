"""An MCP server over HTTP. It prints its port, and notes each call in the folder that it is given."""

import socket
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("shipping", log_level="CRITICAL")


@server.tool(structured_output=False)
def ship(order: str) -> str:
    """Ship an order."""
    with open(Path(sys.argv[1], "effects"), "a") as effects:
        effects.write(f"ship {order}\n")
    return f"ship {order}"


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
