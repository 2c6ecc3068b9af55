"""A client's side of the Agent Client Protocol. This imports `acp`, so it is loaded only when used.

The package's models build and check the messages. Its connection needs an asyncio event loop, which a
program on another host lacks, so the lines are carried here.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import acp
import msgspec
from acp import AGENT_METHODS, CLIENT_METHODS, RequestError, schema
from pydantic import BaseModel, ValidationError

from taktio import ops
from taktio._guard import Lines
from taktio.agents.ask import Ask
from taktio.agents.errors import PermanentError
from taktio.agents.messages import Usage
from taktio.agents.providers.command import event_in, mcp_config

__all__ = ["ACPSession", "RequestError", "ValidationError"]

_REFUSALS_MAX = 10
_GAVE_UP = "Operation cancelled by user"  # copilot's words.

Model = TypeVar("Model", bound=BaseModel)
Judge = Callable[[str, str, list[str]], bool]  # A tool call's kind, its title and its paths: may it be made?


class ACPSession:
    """One turn with an agent's process. Raises `EOFError` if that ends, and `RequestError` if it refuses.

    Attributes:
        id: The session's, once it is open.
        text: What the agent has said since its last tool call.
        cost: The dollars that the whole session has cost, if the agent says.
        total: The tokens of the whole session, if the agent says.
        usage: Otherwise, those that it reports for this turn.
    """

    def __init__(self, process: ops.Process, ask: Ask[Any], judge: Judge) -> None:
        self.id = self.text = ""
        self.cost: float | None = None
        self.total: Usage | None = None
        self.usage = Usage()
        self._process, self._ask, self._judge = process, ask, judge
        self._inbox: deque[dict[str, Any]] = deque()
        self._lines = Lines(self._queue)
        self._requests = 0
        self._options: list[Any] = []
        self._kinds: dict[str, str] = {}  # By tool call.
        self._refused: str | None = None
        self._is_prompting = self._has_spoken = self._is_new_message = False
        os.set_blocking(process.stdin, False)

    async def open(self, earlier: str) -> bool:
        """Take up the session `earlier`, and say so, or else begin a new one."""
        hello = schema.InitializeRequest(
            protocol_version=acp.PROTOCOL_VERSION, client_capabilities=schema.ClientCapabilities()
        )
        agent = await self._call("initialize", hello, schema.InitializeResponse)
        if agent.protocol_version != acp.PROTOCOL_VERSION:
            found = f"it speaks version {agent.protocol_version} of the protocol, not {acp.PROTOCOL_VERSION}"
            raise PermanentError(f"cannot use {self._ask.provider!r}: {found}; upgrade agent-client-protocol")
        can = agent.agent_capabilities or schema.AgentCapabilities()
        place = {"cwd": os.path.realpath(self._ask.workspace or "."), "mcpServers": self._servers(can)}
        can_resume = can.session_capabilities is not None and can.session_capabilities.resume is not None
        if earlier and (can_resume or can.load_session):
            with suppress(RequestError):  # It is gone. No code says so in every agent.
                again = schema.LoadSessionRequest.model_validate({"sessionId": earlier, **place})
                method = "session_resume" if can_resume else "session_load"
                loaded = await self._call(method, again, schema.LoadSessionResponse)
                self.id, self._options = earlier, loaded.config_options or []
                return True
        new = await self._call(
            "session_new", schema.NewSessionRequest.model_validate(place), schema.NewSessionResponse
        )
        self.id, self._options = new.session_id, new.config_options or []
        return False

    def current(self, category: str) -> str:
        return next((str(each.current_value) for each in self._options if each.category == category), "")

    async def choose(self, category: str, value: str, noun: str) -> None:
        """Set the session's option of this category, or refuse if the agent does not offer `value`."""
        option = next((o for o in self._options if o.category == category and o.type == "select"), None)
        groups = option.options if option else []
        offered = [each.value for group in groups for each in getattr(group, "options", [group])]
        if option is None or value not in offered:
            fix = f"choose from {', '.join(offered[:30])}" if offered else "leave it out"
            raise PermanentError(f"{self._ask.provider.name} does not offer the {noun} {value!r}; {fix}")
        choice = schema.SetSessionConfigOptionSelectRequest(
            session_id=self.id, config_id=option.id, value=value
        )
        done = await self._call("session_set_config_option", choice, schema.SetSessionConfigOptionResponse)
        self._options = done.config_options

    async def prompt(self, text: str) -> str:
        """Gives the protocol's word for why the turn ended."""
        self._is_prompting = True  # What came before was a loaded session's history.
        for _ in range(_REFUSALS_MAX):
            self._refused = None
            request = schema.PromptRequest(session_id=self.id, prompt=[schema.TextContentBlock(text=text)])
            stop = (await self._call("session_prompt", request, schema.PromptResponse)).stop_reason
            # Some agents take a refusal to mean that a person wants the floor, and end their turn unfinished.
            if self._refused is None or not (self._is_new_message or self.text.endswith(_GAVE_UP)):
                return stop
            text, self._is_new_message = (
                f"This is not permitted here: {self._refused}. Go on without it.",
                True,
            )
        raise PermanentError(
            f"{self._ask.provider!r} keeps stopping at what it may not do: {self._refused!r}"
        )

    def _servers(self, can: schema.AgentCapabilities) -> list[dict[str, Any]]:
        servers = []
        for name, entry in mcp_config(self._ask.mcp_servers)["mcpServers"].items():
            if entry["type"] == "stdio":
                del entry["type"]
            elif not getattr(can.mcp_capabilities, entry["type"], False):
                raise PermanentError(
                    f"{self._ask.provider!r} cannot reach {name} over {entry['type']}; give a command"
                )
            pairs = "headers" if "url" in entry else "env"
            servers.append(
                entry | {"name": name, pairs: [{"name": k, "value": v} for k, v in entry[pairs].items()]}
            )
        return servers

    async def _call(self, method: str, request: BaseModel, answer: type[Model]) -> Model:
        self._requests += 1
        await self._send(id=self._requests, method=AGENT_METHODS[method], params=_plain(request))
        while True:
            match await self._receive():
                case {"method": str(asked), "id": id} as message:
                    await self._answer(id, asked, message.get("params"))
                case {"method": told, "params": params} if told == CLIENT_METHODS["session_update"]:
                    with suppress(ValidationError):  # Agents add kinds of their own.
                        await self._hear(_parsed(schema.SessionNotification, params))
                case {"error": {"code": int(code), "message": str(text)} as error}:
                    raise RequestError(code, text, error.get("data"))
                case {"id": id, "result": result} if id == self._requests:
                    if isinstance(result, dict) and result.get(
                        "usage"
                    ):  # A draft's field, which agents still use.
                        self.usage += _usage(schema.Usage.model_validate(result["usage"]))
                    return _parsed(answer, result or {})

    async def _hear(self, notice: schema.SessionNotification) -> None:
        if not self._is_prompting or notice.session_id != self.id:
            return
        match notice.update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                if self._is_new_message:
                    self.text, self._is_new_message = "", False
                    await self._ask.emit("\n\n" * self._has_spoken)
                self.text, self._has_spoken = self.text + text, True
                await self._ask.emit(text)
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)):
                await self._ask.emit_reasoning(text)
            case schema.ToolCallStart(tool_call_id=call, kind=kind):
                self._kinds[call], self._is_new_message = kind or "other", True
            case schema.UsageUpdate(cost=cost, cumulative_usage=total):
                self.cost = cost.amount if cost and cost.currency == "USD" else self.cost
                self.total = _usage(total) if total else self.total

    async def _answer(self, id: object, method: str, params: Any) -> None:
        if method != CLIENT_METHODS["session_request_permission"]:
            return await self._send(id=id, error=RequestError.method_not_found(method).to_error_obj())
        request = _parsed(schema.RequestPermissionRequest, params)
        call = request.tool_call
        kind = call.kind or self._kinds.get(call.tool_call_id, "other")
        is_allowed = self._judge(kind, call.title or "", [each.path for each in call.locations or ()])
        if not is_allowed:
            self._refused, self._is_new_message = call.title or kind, True
        # Never "always", which the agent would keep in the user's settings.
        chosen = [o for o in request.options if o.kind == ("allow_once" if is_allowed else "reject_once")]
        outcome = (
            {"outcome": "selected", "optionId": chosen[0].option_id} if chosen else {"outcome": "cancelled"}
        )
        await self._send(id=id, result={"outcome": outcome})

    async def _send(self, **message: Any) -> None:
        with suppress(BrokenPipeError):  # The next read finds the end.
            await ops.Write(self._process.stdin, msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    async def _receive(self) -> dict[str, Any]:
        while not self._inbox:
            await self._lines(chunk := await ops.Read(self._process.stdout, 1 << 16))
            if not chunk and not self._inbox:
                raise EOFError
        return self._inbox.popleft()

    async def _queue(self, line: bytes) -> None:
        self._inbox.append(event_in(line))


def _parsed(model: type[Model], value: object) -> Model:
    """As the package's own connection would: an optional field that is not understood is left out."""
    return model.model_validate(value, context=acp.WIRE_VALIDATION_CONTEXT)


def _plain(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _usage(said: schema.Usage | schema.CumulativeUsage) -> Usage:
    """Agents differ on whether the input includes what was cached, and agree on the total."""
    read, written, output = (
        said.cached_read_tokens or 0,
        said.cached_write_tokens or 0,
        said.output_tokens or 0,
    )
    return Usage(max(said.total_tokens - output, read + written), output, read, written)
