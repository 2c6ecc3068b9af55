"""One model call, as an operation."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from taktio import Op
from taktio import timeout as time_limit
from taktio.agents import schema as schemas
from taktio.agents.errors import InvalidOutput, ModelError, TransientError
from taktio.agents.messages import Message, Reply, add_costs
from taktio.agents.permission import Permission, checked_permission
from taktio.agents.providers import Provider, check_provider
from taktio.agents.tools import Tool

if TYPE_CHECKING:
    from taktio.agents.mcp import MCPServer

T = TypeVar("T")


class _ListenerFailed(Exception):
    """Carries an error of `on_text` past the provider, which might take it for the model's."""


class Ask(Op[Reply[T]], Generic[T]):
    """Ask a model once. `prompt` is text, or a transcript.

    With `on_text` the reply is streamed to that function. With `schema`, a type or a JSON Schema, a
    reply that does not fit is sent back up to `repairs` times. `name` says who asks, for mocks and
    traces. `workspace` and the options after it are for command-line agents.
    """

    def __init__(
        self,
        provider: Provider,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        schema: type[T] | Mapping[str, Any] | None = None,
        repairs: int = 1,
        on_text: Callable[[str], object] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        timeout: float | None = None,
        name: str = "",
        workspace: str | os.PathLike[str] | None = None,
        permission: Permission = "readonly",
        allowed_tools: Sequence[str] | None = None,
        mcp_servers: Sequence[MCPServer] = (),
        env: Mapping[str, str] | None = None,
        conversation: str | None = None,
    ) -> None:
        check_provider(provider)
        if not all(isinstance(each, Tool) for each in tools):
            raise TypeError("Ask takes tools, not plain functions; put @tool on each")
        if provider.runs_tools and tools:
            raise ValueError(f"{provider!r} runs its own tools and cannot call yours; serve them over MCP")
        if mcp_servers and not provider.runs_tools:
            raise ValueError(f"{provider!r} cannot call MCP servers by itself; give them to an Agent")
        if schema is not None:
            schemas.check_schema(schema)
        self.provider = provider
        self.messages = (Message("user", prompt),) if isinstance(prompt, str) else transcript(prompt)
        if not self.messages:
            raise ValueError("the transcript is empty; give Ask some text, or at least one Message")
        self.system = system
        self.tools = tools
        self.schema = schema
        self.repairs = repairs
        self.on_text = on_text
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.timeout = timeout
        self.name = name
        self.workspace = None if workspace is None else os.fspath(workspace)
        self.permission = checked_permission(permission)
        self.allowed_tools = allowed_tools
        self.mcp_servers = mcp_servers
        self.env = env
        self.conversation = conversation
        self._is_repair = False

    @property
    def idempotent(self) -> bool:
        """Whether asking twice costs only money: not so if the provider itself can change things."""
        return not self.provider.runs_tools or (self.permission == "readonly" and not self.mcp_servers)

    @property
    def identity(self) -> dict[str, Any]:
        """What is asked, as data that msgspec encodes. It holds no key."""
        return {
            "provider": self.provider.name,
            "model": self.provider.model,
            "system": self.system,
            "messages": self.messages,
            "tools": [tool.name for tool in self.tools],
            "schema": None if self.schema is None else schemas.json_schema(self.schema),
        }

    def describe(self) -> dict[str, Any]:
        return {
            "name": f"chat {self.provider.model or self.provider.name}",
            "kind": "model",
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self.provider.name,
            "gen_ai.request.model": self.provider.model,
            "gen_ai.agent.name": self.name,
            "gen_ai.request.max_tokens": self.max_tokens,
            "gen_ai.request.temperature": self.temperature,
            "gen_ai.conversation.id": (self.conversation or "").partition("#")[0],
        }

    def describe_result(self, reply: Reply[T]) -> dict[str, Any]:
        return {
            "gen_ai.response.model": reply.model,
            "gen_ai.response.finish_reasons": [reply.stop_reason],
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens,
            "taktio.cost": reply.cost,
        }

    async def perform(self) -> Reply[T]:
        try:
            async with time_limit(self.timeout):
                return await self._answer()
        except _ListenerFailed as carrier:
            error: Exception = carrier.args[0]
        except TimeoutError:
            if self.timeout is None:
                raise
            error = TransientError(f"{self.provider!r} did not finish in {self.timeout:g} s")
        raise error

    async def emit(self, text: str) -> None:
        """For providers: pass a piece of the reply to `on_text`."""
        try:
            if text and self.on_text is not None and isawaitable(waiting := self.on_text(text)):
                await waiting
        except Exception as error:
            raise _ListenerFailed(error) from None

    async def _answer(self) -> Reply[T]:
        reply = await self._call()
        if self.schema is None:
            return reply
        try:
            ask, repairs = self, self.repairs
            while not reply.tool_calls:
                try:
                    value = schemas.parse(reply.text) if reply.output is None else reply.output
                    return replace(reply, output=schemas.conform(value, self.schema))
                except schemas.Mismatch as mismatch:
                    if repairs <= 0 or _is_hopeless(reply):
                        raise _invalid(reply, mismatch) from None
                    ask, repairs = ask._repair(reply, mismatch), repairs - 1
                again = await ask._call()
                reply = replace(
                    again, usage=reply.usage + again.usage, cost=add_costs(reply.cost, again.cost)
                )
        except ModelError as error:
            error.tokens += reply.usage.total_tokens
            error.cost = add_costs(error.cost, reply.cost)
            raise
        return reply

    async def _call(self) -> Reply[Any]:
        reply = await self.provider.reply(self)
        if reply.cost is None and self.provider.prices is not None:
            return replace(reply, cost=self.provider.prices.cost(reply.usage))
        return reply

    def _repair(self, reply: Reply[Any], mismatch: schemas.Mismatch) -> Ask[T]:
        complaint = f"That answer cannot be used: {mismatch}\n{schemas.in_words(self.schema)}"
        ask: Ask[T] = Ask(self.provider, self.messages)
        vars(ask).update(vars(self), _is_repair=True)
        ask.messages = (*self.messages, reply.message, Message("user", complaint))
        ask.conversation = reply.conversation
        ask.permission, ask.mcp_servers = "readonly", ()  # The work is done, and must not be done twice.
        return ask

    def __repr__(self) -> str:
        return f"Ask({self.provider!r}, <{len(self.messages)} messages>)"


def transcript(messages: Sequence[Message | Mapping[str, Any]]) -> tuple[Message, ...]:
    """Messages, from themselves or from the dictionaries that they were stored as."""
    try:
        return msgspec.convert(messages, tuple[Message, ...])
    except msgspec.ValidationError as error:
        raise ValueError(f"not a transcript: {error}; a system prompt goes in system=") from None


def _is_hopeless(reply: Reply[Any]) -> bool:
    """JSON that ran out of tokens would do so again, whereas a model that rambled may yet be brief."""
    cut_short = reply.stop_reason == "length" and reply.text.lstrip()[:1] in ("{", "[", "")
    return cut_short or reply.stop_reason == "refusal"


def _invalid(reply: Reply[Any], mismatch: schemas.Mismatch) -> InvalidOutput:
    cause = {"length": "it was cut off; raise max_tokens", "refusal": "the model refused"}
    error = InvalidOutput(f"the reply does not fit its schema: {cause.get(reply.stop_reason, mismatch)}")
    error.text = reply.text
    return error
