"""Programs as providers: what they share, and any command."""

from __future__ import annotations

import codecs
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from taktio import ops
from taktio._guard import (
    LINE_BYTES_MAX,
    Consumer,
    Ends,
    LineTooLong,
    child_environment,
    communicate,
    quote,
    secrets_among,
    supervised,
    without_writing,
)
from taktio.agents.ask import Ask
from taktio.agents.errors import NotInstalled, PermanentError, TransientError
from taktio.agents.mcp import MCPServer, limits_for_program
from taktio.agents.messages import Media, Reply, Usage
from taktio.agents.pricing import Prices
from taktio.agents.providers import Effort, Provider, checked_effort
from taktio.agents.schema import in_words, json_schema

# These may hold a password, but are its only way to a model.
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "https_proxy", "http_proxy", "all_proxy")

Confinement = AbstractContextManager[tuple[list[str], Mapping[str, str]]]  # Arguments and an environment.


class Program(Provider):
    """Runs once for each call, in the workspace, with the prompt on its standard input."""

    runs_tools = True
    _how_to_get = "install it"

    def __init__(self, model: str, env: Mapping[str, str] | None, prices: Prices | None) -> None:
        self.model = model
        self.prices = prices
        self._env = dict(env or {})

    def _own_variables(self, env: Mapping[str, str]) -> tuple[str, ...]:
        """How the names begin of the secrets that it may inherit, given the variables that are added."""
        return ()

    def _confinement(self, ask: Ask[Any], argv: list[str], env: Mapping[str, str]) -> Confinement:
        return nullcontext((supervised(argv), env))

    @asynccontextmanager
    async def _started(
        self, ask: Ask[Any], argv: list[str], env: Mapping[str, str]
    ) -> AsyncIterator[ops.Process]:
        added = {**(ask.env or {}), **env}
        environment = child_environment((*self._own_variables(added), *_PROXIES)) | added
        if (program := shutil.which(argv[0], path=environment.get("PATH"))) is None:
            cause = (
                "Permission denied"
                if os.sep in argv[0] and os.path.exists(argv[0])
                else "No such file or directory"
            )
            raise NotInstalled(f"cannot run {argv[0]}: {cause}; {self._how_to_get}, or give its path")
        # A relative path is the caller's, not one in the workspace.
        with self._confinement(ask, [os.path.abspath(program), *argv[1:]], environment) as (command, given):
            try:
                process = await ops.Spawn(command, cwd=ask.workspace, env=given)
            except OSError as error:
                raise PermanentError(f"cannot run {argv[0]}: {error}; check the workspace") from None
            async with process:
                yield process

    async def _run(
        self, ask: Ask[Any], argv: list[str], prompt: str, stdout: Consumer, env: Mapping[str, str]
    ) -> tuple[int, str]:
        """Gives the exit status, and the ends of what went to stderr."""
        stderr = Ends(4000)
        async with self._started(ask, argv, {**env, **self._env}) as process:
            try:
                status = await communicate(process, stdout, stderr, prompt.encode(errors="replace"))
            except (LineTooLong, msgspec.ValidationError) as error:
                raise PermanentError(f"cannot understand {argv[0]}: {error}") from None
        return status, str(stderr)

    def _quote(self, ask: Ask[Any], text: str) -> str:
        secrets = [*secrets_among(ask.env or {}), *secrets_among(self._env)]
        return quote(text, [*secrets, *[secret for each in ask.mcp_servers for secret in each._secrets()]])


class CodingAgent(Program):
    """A maker's own agent, whose command is its `name`."""

    def __init__(
        self,
        model: str = "",
        *,
        program: str | os.PathLike[str] | None = None,
        arguments: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        reasoning: Effort | None = None,
        prices: Prices | None = None,
    ) -> None:
        super().__init__(model, env, prices)
        self.reasoning = checked_effort(reasoning)
        self._program = os.fspath(program or self.name)
        self._arguments = list(arguments)


class Scratch(tempfile.TemporaryDirectory[str]):
    """Files for a program to read. An argument would be seen by every user, and is limited in size."""

    def __init__(self) -> None:
        super().__init__(prefix="taktio-")

    def file(self, name: str, content: object) -> str:
        path = Path(self.name, name)
        path.write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
        return str(path)


class Conversation(NamedTuple):
    """A program's session, and what it has spent so far.

    On resuming, both agents report totals for the whole session, so the id that we give out carries the
    totals to subtract: `SESSION#input,output,cache reads,cache writes,dollars`.
    """

    session: str = ""
    usage: Usage = Usage()
    cost: float = 0.0

    @classmethod
    def parse(cls, text: str | None) -> Conversation:
        session, _, totals = (text or "").partition("#")
        with suppress(ValueError):
            *tokens, cost = msgspec.json.decode(f"[{totals}]", type=tuple[int, int, int, int, float])
            return cls(session, Usage(*map(int, tokens)), cost)
        return cls(session)

    def since(self, earlier: Conversation) -> tuple[Usage, float]:
        pairs = zip(msgspec.structs.astuple(self.usage), msgspec.structs.astuple(earlier.usage), strict=True)
        tokens = [now - before for now, before in pairs]
        if min(tokens) < 0 or not any(tokens):  # This version of the program began its count again.
            return self.usage, self.cost
        return Usage(*tokens), max(self.cost - earlier.cost, 0.0)

    def __str__(self) -> str:
        return f"{self.session}#{','.join(map(str, (*msgspec.structs.astuple(self.usage), self.cost)))}"


def event_in(line: bytes) -> dict[str, Any]:
    """Programs, and the scripts that wrap them, also print lines that are not events."""
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}


def prompt_of(ask: Ask[Any], *, resuming: bool) -> str:
    """What the program has not yet heard: the last thing said, or else the whole transcript."""
    fresh = list(takewhile(lambda message: message.role == "user", reversed(ask.messages)))[::-1]
    earlier = () if resuming else ask.messages[: len(ask.messages) - len(fresh)]
    parts = [f"<{message.role}>\n{message.content}\n</{message.role}>" for message in earlier]
    if any(isinstance(part, Media) for message in (*earlier, *fresh) for part in message.layout):
        raise PermanentError(f"{ask.provider!r} takes only text; put the file in the workspace, and name it")
    heading = ["The conversation so far:"] if earlier else []
    return "\n\n".join([*heading, *parts, *[message.content for message in fresh]])


def mcp_config(servers: Iterable[MCPServer]) -> dict[str, Any]:
    """Servers in the `mcpServers` form that most agents read."""
    entries: dict[str, Any] = {}
    for server in servers:
        if server.url:
            entries[server.name] = {"type": server.transport, "url": server.url, "headers": server.headers}
        else:
            moving = (
                ["/bin/sh", "-c", 'cd "$0" && exec "$@"', os.path.abspath(server.cwd)] if server.cwd else []
            )
            program, *arguments = [*moving, *server.command]
            entries[server.name] = {"type": "stdio", "command": program, "args": arguments, "env": server.env}
    return {"mcpServers": entries}


class Command(Program):
    """Any program that reads a prompt on its standard input and prints its answer.

    Exit status 75 (EX_TEMPFAIL) or death by a signal is a transient failure; any other but 0 is permanent.
    If it is given a workspace and may only read, the kernel keeps it from writing there.

    Args:
        argv: The program and its arguments.
        model: Given to it as `TAKTIO_MODEL`.
        env: More variables for it. It inherits no secrets.
    """

    name = "command"

    def __init__(
        self, argv: Sequence[str | os.PathLike[str]], *, model: str = "", env: Mapping[str, str] | None = None
    ) -> None:
        if isinstance(argv, str) or not argv:
            raise TypeError('argv must be a list that starts with a program, such as ["llm", "-m", "smol"]')
        super().__init__(model, env, None)
        self._argv = [os.fspath(part) for part in argv]

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        pieces: list[str] = []
        size = 0

        async def hear(chunk: bytes) -> None:
            nonlocal size
            if (size := size + len(chunk)) > LINE_BYTES_MAX:
                raise PermanentError(f"{self._argv[0]} printed more than {LINE_BYTES_MAX >> 20} MiB")
            pieces.append(decoder.decode(chunk, final=not chunk))
            await ask.emit(pieces[-1])

        parts = [ask.system, prompt_of(ask, resuming=False), ask.schema is not None and in_words(ask.schema)]
        env = {"TAKTIO_PERMISSION": ask.permission, "TAKTIO_MODEL": self.model}
        if ask.reasoning is not None:
            env["TAKTIO_REASONING"] = ask.reasoning
        limits = await limits_for_program(ask)
        with (scratch := Scratch()):
            if ask.schema is not None:
                env["TAKTIO_SCHEMA_FILE"] = scratch.file("schema.json", json_schema(ask.schema))
            if limits:
                config = mcp_config(limits)
                for server, names in limits.items():
                    config["mcpServers"][server.name] |= {} if names is None else {"tools": names[0]}
                env["TAKTIO_MCP_FILE"] = scratch.file("mcp.json", config)
            status, stderr = await self._run(ask, self._argv, "\n\n".join(p for p in parts if p), hear, env)
        if status:
            kind = TransientError if status == os.EX_TEMPFAIL or status < 0 else PermanentError
            raise kind(self._quote(ask, f"{self._argv[0]} ended with status {status}: {stderr}"))
        return Reply("".join(pieces).rstrip("\r\n"), model=self.model)

    def _confinement(self, ask: Ask[Any], argv: list[str], env: Mapping[str, str]) -> Confinement:
        if ask.permission == "readonly" and ask.sandbox is not None and ask.workspace is not None:
            return nullcontext((without_writing(argv, ask.workspace), env))
        return super()._confinement(ask, argv, env)

    def __repr__(self) -> str:
        return f"Command({self._argv[0]!r})"  # Its arguments may hold a key.
