"""From a workflow's `mcp_servers` to servers that an agent can use."""

import os
import re
from typing import Any

from taktio._project import quote, refusal
from taktio.agents import MCPServer

from .format import McpServer, Place

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def _value_of(variable: re.Match[str]) -> str:
    return os.environ.get(variable[1], "")


def _filled_late(attribute: str) -> Any:
    def get(server: object) -> dict[str, str]:
        written: dict[str, str] = vars(server)[attribute]
        return {name: _VARIABLE.sub(_value_of, value) for name, value in written.items()}

    return property(get, lambda server, value: vars(server).__setitem__(attribute, value))


class Server(MCPServer):
    """A workflow's MCP server, whose `${NAME}`s are filled only as it is started."""

    env = _filled_late("env")
    headers = _filled_late("headers")

    def __init__(self, written: McpServer, directory: str) -> None:
        super().__init__(
            re.sub(r"[^A-Za-z0-9_-]", "_", written.name)[:32],
            command=written.command and [written.command, *written.args],
            env=written.env,
            cwd=directory if written.command else None,
            url=written.url,
            headers=written.headers,
            transport="sse" if written.transport == "sse" else "http",
        )


def check_server(server: McpServer, place: Place) -> None:
    for name in _VARIABLE.findall(" ".join([*server.env.values(), *server.headers.values()])):
        if name not in os.environ:
            cause = f"the MCP server {quote(server.name)} needs ${{{name}}}, which is not set"
            raise refusal(place, cause, "Export it.")
