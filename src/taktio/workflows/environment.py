"""What agents and gates are given that may hold secrets: `runtime.prepare`'s variables, and MCP servers.

Both are read at each use, so that the journal holds neither.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from taktio._guard import child_environment
from taktio._project import HOME, Place, quote, refusal, run_command, write_private
from taktio.agents import MCPServer

from .format.model import McpServer

_PRESETS = {
    "node": {"npm_config_cache": "npm"},
    "gradle": {"GRADLE_USER_HOME": "gradle"},
}


async def prepare_runtime(entries: list[str], directory: str, folder: str) -> str | None:
    """Follow `runtime.prepare`, and save the environment that it gives. Returns what went wrong, if any."""
    env: dict[str, str] = {}
    for entry in entries:
        if entry in _PRESETS:  # A sandboxed agent can write only inside its working directory.
            for name, cache in {**_PRESETS[entry], "XDG_CACHE_HOME": "cache"}.items():
                os.makedirs(env.setdefault(name, f"{directory}/{HOME}/runtime/{cache}"), exist_ok=True)
            continue
        given = child_environment(trusted=True) | env
        done = await run_command(["bash", "--", entry], directory, given, timeout=600)
        if done.failure:
            return f"the prepare script {entry} failed ({done.failure}): {done.errors.strip()[-2000:]}"
        for line in done.output.removeprefix("\ufeff").splitlines():
            name, equals, value = line.strip().removeprefix("export ").partition("=")
            if equals and name.isidentifier():
                env[name] = value
    write_private(Path(folder, "environment.json"), msgspec.json.encode(env))
    return None


class PreparedEnvironment(Mapping[str, str]):
    """What `runtime.prepare` set. It may hold secrets, so it is read at each use from a private file."""

    def __init__(self, path: str | None) -> None:
        self._path = path

    def _read(self) -> dict[str, str]:
        return msgspec.json.decode(Path(self._path).read_bytes(), type=dict[str, str]) if self._path else {}

    def __getitem__(self, name: str) -> str:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


_VARIABLE = re.compile(r"\$\{(\w+)\}")


def _value_of(variable: re.Match[str]) -> str:
    return os.environ.get(variable[1], "")


def _filled_late(attribute: str) -> Any:
    def get(server: object) -> dict[str, str]:
        written: dict[str, str] = vars(server)[attribute]
        return {name: _VARIABLE.sub(_value_of, value) for name, value in written.items()}

    return property(get, lambda server, value: vars(server).__setitem__(attribute, value))


class ConfiguredServer(MCPServer):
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
