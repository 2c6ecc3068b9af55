"""One model call, as an operation."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from taktio import Op
from taktio import timeout as time_limit
from taktio._guard import Sandbox
from taktio.agents import schema as schemas
from taktio.agents.allowed import check_names, check_servers
from taktio.agents.errors import BadToolCall, InvalidOutput, ModelError, TransientError, Unfinished
from taktio.agents.events import Restart
from taktio.agents.messages import Media, Message, Part, Reasoning, Reply, Usage
from taktio.agents.permission import Permission, checked_permission, checked_sandbox
from taktio.agents.pricing import Tally
from taktio.agents.providers import Effort, Provider, check_provider, checked_effort
from taktio.agents.tools import Tool

if TYPE_CHECKING:
    from taktio.agents.mcp import MCPServer

T = TypeVar("T")

_PAUSES_MAX = 10
# As from a server that does not take a model's thinking out of its text.
_THINKING_AS_TEXT = re.compile(r"(?s)\s*+<(think|thought)>(?:(?!</\1>).)*+(?:</\1>\s*)?")
_PLEASE_ANSWER = "Your reply held only thinking. Give your answer, or call a tool."


class _ListenerFailed(Exception):
    """Carries an error of `on_text` past the provider, which might take it for the model's."""


class _Progress(msgspec.Struct):
    """One await of an `Ask`, through all its rounds."""

    has_spoken: bool  # Whether a listener holds text that a new round would void.
    spent: Tally
    estimate: Callable[[], tuple[Usage, float | None]] | None = None  # Of the stream under way.
    half_characters: dict[bool, str] = {}  # For the text, and for the reasoning.

    def charge(self, error: ModelError) -> None:
        """Count a round that failed, and have its error say what all the rounds spent."""
        if self.estimate is not None and not error.tokens:
            self.spent.add(*self.estimate())
        self.estimate = None
        add_spending(error, self.spent)


class Ask(Op[Reply[T]], Generic[T]):
    """Ask a model once.

    Args:
        provider: The model.
        prompt: Text, a list of texts and `Media`, or a transcript.
        system: The system prompt.
        tools: Offered to the model. The reply holds its calls, and none is made.
        schema: A msgspec or pydantic type, or a JSON Schema. The checked value is the reply's `output`.
        repairs: How often a reply that misses the schema is sent back with the cause.
        on_text: A plain or async function that is given the text as it arrives, and a `Restart` if the
            reply begins again. Without it nothing is streamed.
        max_tokens: The longest reply, reasoning included.
        temperature: As the provider takes it.
        reasoning: How hard the model thinks: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
        timeout: Seconds for the whole call. Without it, an HTTP server may be silent for 600.
        name: Who is asking, for traces and mocks.
        workspace: The folder of a command-line agent, which the remaining arguments are for too.
        permission: What it may do. By default it only reads, but may call any MCP tool.
        sandbox: What its commands may do below "full". With False, "edit" has no shell.
        allowed_tools: The only built-in and MCP tools that it may use.
        mcp_servers: Servers whose tools it may call.
        env: More variables for its environment.
        conversation: The `conversation` of an earlier reply, to resume.
    """

    journal_kind = "ask"
    _is_repair = False
    _must_finish = False  # An agent's: a reply that is cut short, or holds only thinking, will not do.
    _has_void_text = False  # An earlier await failed after it had streamed something.
    _on_reasoning: Callable[[str], Awaitable[None]] | None = None
    _progress: _Progress | None = None

    def __init__(
        self,
        provider: Provider,
        prompt: str | Sequence[Part] | Sequence[Message],
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        schema: type[T] | Mapping[str, Any] | None = None,
        repairs: int = 1,
        on_text: Callable[[str], object] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        reasoning: Effort | None = None,
        timeout: float | None = None,
        name: str = "",
        workspace: str | os.PathLike[str] | None = None,
        permission: Permission | None = None,
        sandbox: Sandbox | bool = True,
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
        if isinstance(allowed_tools, str):
            raise TypeError(f"allowed_tools is a list of names, as [{allowed_tools!r}]")
        if allowed_tools:
            is_open = provider.runs_tools and not provider._has_known_tools
            check_names(allowed_tools, is_open=is_open, own=[each.name for each in tools])
            check_servers(allowed_tools, [server.name for server in mcp_servers])
        if schema is not None:
            schemas.check_schema(schema)
        self.provider = provider
        self.messages = _messages_of(prompt)
        if not self.messages:
            raise ValueError("the transcript is empty; give Ask some text, or at least one Message")
        self.system = system
        self.tools = tools
        self.schema = schema
        self.repairs = repairs
        self.on_text = on_text
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.reasoning = checked_effort(reasoning) or provider.reasoning
        self.timeout = timeout
        self.name = name
        self.workspace = None if workspace is None else os.fspath(workspace)
        self.permission = checked_permission(permission or "readonly")
        self.sandbox = checked_sandbox(sandbox, self.permission)
        self._mcp_only_reads = permission == "readonly"
        self.allowed_tools = allowed_tools
        self.mcp_servers = mcp_servers
        self.env = env
        self.conversation = conversation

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
            "tools": [tool.name for tool in self.tools if not tool._depends_on_machine],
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
        progress = _Progress(self._has_void_text, Tally())
        try:
            async with time_limit(self.timeout):
                # A stream keeps its state on a copy, as one Ask may be awaited by several tasks.
                ask = self if self.on_text is None else self._with(_progress=progress)
                reply = await ask._answer(progress)
            progress.has_spoken = False
            return reply
        except _ListenerFailed as carrier:
            error: Exception = carrier.args[0]
        except ModelError as failure:
            progress.charge(failure)
            raise
        except TimeoutError:
            if self.timeout is None:
                raise
            progress.charge(
                error := TransientError(f"{self.provider!r} did not finish in {self.timeout:g} s")
            )
        finally:
            self._has_void_text = progress.has_spoken
        raise error

    async def emit(self, text: str) -> None:
        """For providers: pass a piece of the reply to `on_text`."""
        if text and self.on_text is not None:
            await self._tell(self.on_text, text)

    async def emit_reasoning(self, text: str) -> None:
        """For providers: pass a piece of the model's thinking to the agent's stream."""
        if text and self._on_reasoning is not None:
            await self._tell(self._on_reasoning, text)

    async def emit_reply(self, reply: Reply[Any]) -> None:
        """For providers: pass on all of a reply that did not come in pieces."""
        if self.on_text is not None:
            await self.emit_reasoning(reply.reasoning)
            await self.emit(reply.text)

    async def _tell(self, listener: Callable[[str], object], text: str) -> None:
        if (progress := self._progress) is not None:
            progress.has_spoken = True
            if progress.half_characters or not text.isascii():
                # A server may split a surrogate pair between two pieces.
                is_text = listener is self.on_text
                text = progress.half_characters.pop(is_text, "") + text
                if "\ud800" <= text[-1] <= "\udbff":
                    text, progress.half_characters[is_text] = text[:-1], text[-1]
                text = well_formed(text)
        try:
            if text and isawaitable(waiting := listener(text)):
                await waiting
        except Exception as error:
            raise _ListenerFailed(error) from None

    async def _answer(self, progress: _Progress) -> Reply[T]:
        ask, repairs, reminders, pauses = self, self.repairs, 1, _PAUSES_MAX
        said: list[Message] = []  # The rounds so far.
        while not (reply := await ask._call(progress)).tool_calls:
            changes: dict[str, Any] = {}
            if self._must_finish and reply.is_paused and pauses:
                more, pauses, progress.has_spoken = [], pauses - 1, False
            elif self.schema is not None:
                try:
                    value = schemas.parse(reply.text) if reply.output is None else reply.output
                    reply = replace(reply, output=schemas.conform(value, self.schema))
                    break
                except schemas.Mismatch as mismatch:
                    if repairs <= 0 or _is_hopeless(reply):
                        raise _invalid(reply, mismatch) from None
                    complaint = f"That answer cannot be used: {mismatch}\n{schemas.in_words(self.schema)}"
                more, repairs = [Message("user", complaint)], repairs - 1
                # The work is done, and must not be done twice.
                changes = {"_is_repair": True, "permission": "readonly", "mcp_servers": ()}
            elif not (self._must_finish and _only_thinks(reply)):
                break
            elif not reminders:
                raise _unfinished(reply, self)
            else:
                more, reminders = [Message("user", _PLEASE_ANSWER)], reminders - 1
            said += [reply.message, *more]
            ask = ask._with(messages=(*self.messages, *said), conversation=reply.conversation, **changes)
        if self._must_finish and reply.stop_reason == "length" and not reply.tool_calls:
            raise _unfinished(reply, self)
        if said and (reply.thinking or reply.layout or pauses < _PAUSES_MAX):
            reply = replace(reply, earlier=tuple(said))
        return replace(reply, usage=progress.spent.usage, cost=progress.spent.cost)

    async def _call(self, progress: _Progress, *, may_repeat: bool = True) -> Reply[Any]:
        if progress.has_spoken:
            progress.half_characters.clear()
            await self.emit(Restart())
            progress.has_spoken = False
        try:
            reply = await self.provider.reply(self)
        except BadToolCall as error:
            if not may_repeat:
                raise
            progress.charge(error)
            return await self._call(progress, may_repeat=False)
        prices = self.provider.prices
        progress.estimate = None
        progress.spent.add(
            reply.usage, prices.cost(reply.usage) if prices and reply.cost is None else reply.cost
        )
        return reply

    def _with(self, **changes: Any) -> Ask[T]:
        """A copy with other attributes, which are not checked again."""
        ask = Op.__new__(type(self))
        ask.__dict__ = self.__dict__ | changes
        return ask

    def __repr__(self) -> str:
        return f"Ask({self.provider!r}, <{len(self.messages)} messages>)"


def _messages_of(prompt: Any) -> tuple[Message, ...]:
    is_parts = isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], (str, Media))
    return (Message("user", prompt),) if is_parts or isinstance(prompt, (str, Media)) else transcript(prompt)


def transcript(messages: Sequence[Message | Mapping[str, Any]]) -> tuple[Message, ...]:
    """Messages, from themselves or from the dictionaries that they were stored as."""
    try:
        return msgspec.convert(messages, tuple[Message, ...])
    except msgspec.ValidationError as error:
        raise ValueError(f"not a transcript: {error}; a system prompt goes in system=") from None


def as_reply(value: Any, ask: Ask[T]) -> Reply[T]:
    """A call's reply, from whatever a person gave in settling its unknown outcome."""
    if isinstance(value, Reply):
        return value
    text = value if isinstance(value, str) else "" if value is None else schemas.to_json(value).decode()
    try:
        output = None if ask.schema is None else schemas.conform(schemas.parse(text), ask.schema)
    except schemas.Mismatch as mismatch:
        raise _invalid(Reply(text), mismatch) from None
    return Reply(text, output, conversation=ask.conversation)


def well_formed(text: str) -> str:
    """`text` with its surrogates joined in pairs, or else replaced, so that UTF-8 can hold it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def add_spending(error: ModelError, spent: Tally) -> None:
    """Make an error's `tokens` and `cost` cover what was spent before it."""
    spent.add(Usage(error.tokens), error.cost)
    error.tokens, error.cost = spent.usage.total_tokens, spent.cost


def _only_thinks(reply: Reply[Any]) -> bool:
    is_silent = not reply.text.strip() and any(isinstance(part, Reasoning) for part in reply.parts)
    return reply.stop_reason == "end" and (is_silent or _THINKING_AS_TEXT.fullmatch(reply.text) is not None)


def _is_hopeless(reply: Reply[Any]) -> bool:
    """JSON that ran out of tokens would do so again, whereas a model that rambled may yet be brief."""
    cut_short = reply.stop_reason == "length" and reply.text.lstrip()[:1] in ("{", "[", "")
    return cut_short or reply.stop_reason == "refusal"


def _invalid(reply: Reply[Any], mismatch: schemas.Mismatch) -> InvalidOutput:
    cause = {"length": "it was cut off; raise max_tokens", "refusal": "the model refused"}
    error = InvalidOutput(f"the reply does not fit its schema: {cause.get(reply.stop_reason, mismatch)}")
    error.text = reply.text
    return error


def _unfinished(reply: Reply[Any], ask: Ask[Any]) -> Unfinished:
    who = ask.name or repr(ask.provider)
    if reply.stop_reason == "length":
        error = Unfinished(f"the reply of {who} was cut short (length); raise max_tokens, or lower reasoning")
    else:
        error = Unfinished(f"{who} gave only its thinking, twice; lower reasoning, or reword the prompt")
    error.text = reply.text
    return error
