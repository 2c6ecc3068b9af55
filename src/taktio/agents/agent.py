"""Calling tools until the model is done.

The loop reads no clock and does no I/O of its own. Given the same results for its operations it asks for
the same operations, which is what lets a journal replay it.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from taktio import Op, gather
from taktio._guard import Sandbox, halt_in
from taktio.agents.allowed import check_servers
from taktio.agents.ask import Ask, add_spending, as_reply, transcript
from taktio.agents.errors import ModelError, TurnLimit, Unfinished
from taktio.agents.events import AgentStream, ReasoningDelta, Restart, Send, TextDelta, ToolFinished
from taktio.agents.mcp import MCPServer, Toolbox
from taktio.agents.messages import Message, Part, Reply, StopReason, ToolCall, ToolResult, Usage
from taktio.agents.permission import Permission
from taktio.agents.pricing import Tally
from taktio.agents.providers import Effort, Provider
from taktio.agents.schema import to_json
from taktio.agents.tools import (
    CALLER,
    Caller,
    CallTool,
    Tool,
    ToolApproval,
    as_result,
    failure_of,
    refusal_of,
    tool,
)
from taktio.agents.workspace import built_in_tools
from taktio.core.lowlevel import HANDLERS, Bound, Handlers, Stepper, running
from taktio.observe import section

T = TypeVar("T")

CALLS_AT_ONCE_MAX = 32


class AgentResult(msgspec.Struct, Generic[T], frozen=True):
    """How a run ended.

    Attributes:
        text: The last reply's.
        output: The checked value, if the agent has a schema.
        messages: The whole transcript.
        usage: The tokens that this run spent, with those of the agents among its tools.
        cost: The same in dollars, or None if any price is unknown.
        turns: How often the model was asked.
        conversation: What a command-line agent needs in order to resume.
        stop_reason: "end", or "refusal" if the model declined.
    """

    text: str
    output: T | None
    messages: tuple[Message, ...]
    usage: Usage
    cost: float | None
    turns: int
    conversation: str | None = None
    stop_reason: StopReason = "end"


AgentEvent = TextDelta | ReasoningDelta | Restart | Usage | ToolCall | ToolFinished | AgentResult[T]
"""What `Agent.stream` gives."""


class Agent(Generic[T]):
    """A model with tools. It holds no state, so any number of runs may share one.

    Args:
        provider: The model.
        system: The system prompt.
        tools: Tools, plain or async functions, and other agents that have a `name`.
        workspace: A folder, in which it has the built-in tools that `permission` grants.
        permission: "readonly", "edit" or "full". By default it only reads the workspace, but may call any
            MCP tool; with "readonly", only those that their server marks as read-only.
        sandbox: What the shell of "edit" may do besides writing in the workspace. With False, or on a machine
            that has no sandbox, only "full" has a shell.
        allowed_tools: The only built-in and MCP tools that it may use. `SERVER__*` is all of a server's.
        mcp_servers: Servers whose tools it may call.
        env: More variables for its shell, which inherits no secrets.
        schema: A msgspec or pydantic type, or a JSON Schema, for the result's `output`.
        repairs: How often an answer that misses the schema is sent back with the cause.
        max_turns: How often the model may be asked in a run.
        on_text: A function that is given each reply's text as it arrives, as for `Ask`.
        max_tokens: The longest reply, reasoning included.
        temperature: As the provider takes it.
        reasoning: How hard the model thinks: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
        timeout: Seconds for each model call.
        name: For traces and mocks, and as another agent's tool.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        system: str | None = None,
        tools: Sequence[Tool | Agent[Any] | Callable[..., Any]] = (),
        workspace: str | os.PathLike[str] | None = None,
        permission: Permission | None = None,
        sandbox: Sandbox | bool = True,
        allowed_tools: Sequence[str] | None = None,
        mcp_servers: Sequence[MCPServer] = (),
        env: Mapping[str, str] | None = None,
        schema: type[T] | Mapping[str, Any] | None = None,
        repairs: int = 1,
        max_turns: int = 20,
        on_text: Callable[[str], object] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        reasoning: Effort | None = None,
        timeout: float | None = None,
        name: str = "",
    ) -> None:
        if max_turns < 1:
            raise ValueError(f"max_turns must be 1 or more, not {max_turns}")
        self.max_turns = max_turns
        own = list(map(_as_tool, tools))
        is_program = getattr(provider, "runs_tools", False)
        self._ask: Ask[T] = Ask(  # Each turn is a copy of this, with that turn's messages and tools.
            provider,
            "",
            system=system,
            tools=own,
            schema=schema,
            repairs=repairs,
            on_text=on_text,
            max_tokens=max_tokens,
            temperature=temperature,
            reasoning=reasoning,
            timeout=timeout,
            name=name,
            workspace=workspace,
            permission=permission,
            sandbox=sandbox,
            allowed_tools=allowed_tools,
            env=env,
            mcp_servers=mcp_servers if is_program else (),
        )
        self._ask._must_finish = True
        if allowed_tools and not is_program:  # An Ask checks the servers that it is given.
            check_servers(allowed_tools, [server.name for server in mcp_servers])
        if workspace is not None and not is_program:
            root, names = os.path.abspath(workspace), {each.name for each in own}
            built_in = built_in_tools(root, self._ask.permission, allowed_tools, env, self._ask.sandbox)
            own = own + [each for each in built_in if not (each._depends_on_machine and each.name in names)]
        self._tools = _by_name(own)
        self._servers = () if is_program else tuple(mcp_servers)
        self._needing_deps = next((each.name for each in own if each._needs_deps), None)
        self._title = f"invoke_agent {name}".strip()
        self._attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name,
            "gen_ai.provider.name": provider.name,
        }

    async def run(
        self,
        prompt: str | Sequence[Part] | None = None,
        *,
        history: Sequence[Message | Mapping[str, Any]] = (),
        conversation: str | None = None,
        deps: Any = None,
    ) -> AgentResult[T]:
        """Work on `prompt` until the model calls no tool.

        A `ModelError` carries the transcript so far as `messages`, and all that the run spent.

        Args:
            prompt: Text, or a list of texts and `Media`.
            history: The `messages` of an earlier result or error, or the JSON that they were stored as.
            conversation: The `conversation` of that result.
            deps: Given to each tool's parameter that is marked `Deps`. Agents run by tools inherit it.
        """
        return await self._run(prompt, history, conversation, deps, None)

    def stream(
        self,
        prompt: str | Sequence[Part] | None = None,
        *,
        history: Sequence[Message | Mapping[str, Any]] = (),
        conversation: str | None = None,
        deps: Any = None,
    ) -> AgentStream[AgentEvent[T]]:
        """Like `run`, but gives events to iterate over, the last of which is the `AgentResult`.

        Each turn gives `ReasoningDelta`s and `TextDelta`s, its `Usage`, and then each `ToolCall` and
        `ToolFinished`. In a durable run's own program a reply comes in one piece, as it does on replay.

        Args:
            prompt: Text, or a list of texts and `Media`.
            history: The `messages` of an earlier result or error.
            conversation: The `conversation` of that result.
            deps: Given to each tool's parameter that is marked `Deps`.
        """
        return AgentStream(partial(self._run, prompt, history, conversation, deps))

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, approval: bool = False
    ) -> Tool:
        """This agent as another's tool, which takes a task in words and gives the answer.

        Args:
            name: The tool's name. By default, the agent's.
            description: What the other model is told of it.
            approval: Each call waits for a `ToolApproval`.
        """
        if not (name := name or self._ask.name):
            raise ValueError("an agent needs a name to be a tool; pass name= to it, or to as_tool")

        async def delegate(task: str) -> ToolResult:
            try:
                result = await self.run(task)
            except ModelError as error:
                if halt_in(error) is not None:
                    raise
                return replace(failure_of(error), usage=Usage(error.tokens), cost=error.cost)
            text = result.text if result.output is None else to_json(result.output).decode()
            return ToolResult(text, result.stop_reason == "refusal", usage=result.usage, cost=result.cost)

        description = (
            description or f"Give a task to the agent {name}, which sees nothing else, and get its answer."
        )
        repeatable = (
            self._ask.idempotent and not self._servers and all(t.idempotent for t in self._tools.values())
        )
        made = tool(
            name=name, description=description, idempotent=repeatable, timeout=None, approval=approval
        )(delegate)
        may_write = not self._ask.idempotent or bool(self._servers and not self._ask._mcp_only_reads)
        made.ordered = may_write or any(each.ordered for each in self._tools.values())
        made.is_recorded = True
        made._needs_deps = self._needing_deps is not None
        return made

    async def _run(
        self, prompt: Any, history: Sequence[Any], conversation: str | None, deps: Any, send: Send | None
    ) -> AgentResult[T]:
        messages = [*transcript(history), *([] if prompt is None else [Message("user", prompt)])]
        if not messages:
            raise ValueError("there is nothing to work on; give a prompt, or a history")
        outer = CALLER.get()
        deps = outer.deps if deps is None else deps
        if deps is None and self._needing_deps:
            raise TypeError(f"the tool {self._needing_deps} has a Deps parameter; pass deps= to the run")
        handlers = _with_handlers_of(outer.handlers) if outer.is_in_tool else HANDLERS.get()
        with (
            Bound(HANDLERS, handlers),
            Bound(CALLER, Caller(deps, handlers)),
            section(self._title, attributes=self._attributes),
        ):
            if not self._servers:
                return await self._loop(messages, self._tools, conversation, send)
            with Toolbox(self._servers, self._ask) as toolbox:
                tools = _by_name([*self._tools.values(), *await toolbox.tools()])
                result = await self._loop(messages, tools, conversation, send)
                await toolbox.close()
                return result

    async def _loop(
        self, messages: list[Message], tools: dict[str, Tool], conversation: str | None, send: Send | None
    ) -> AgentResult[T]:
        spent, offered = Tally(), tuple(tools.values())
        try:
            for turn in range(1, self.max_turns + 1):
                ask = self._ask._with(messages=tuple(messages), tools=offered, conversation=conversation)
                reply = as_reply(await ask, ask) if send is None else await _streamed(ask, send)
                spent.add(reply.usage, reply.cost)
                conversation = reply.conversation
                messages += (*reply.earlier, reply.message)
                if not reply.tool_calls:
                    totals = spent.usage, spent.cost, turn
                    return AgentResult(
                        reply.text, reply.output, tuple(messages), *totals, conversation, reply.stop_reason
                    )
                for call, result in zip(reply.tool_calls, await _results(reply, tools, send), strict=True):
                    content: Any = [result.text, *result.media] if result.media else result.text
                    messages.append(Message("tool", content, (), call.id, result.is_error))
                    if result.usage is not None:
                        spent.add(result.usage, result.cost)
            raise TurnLimit(
                f"the model still called tools after {self.max_turns} turns; raise max_turns, "
                "or go on with run(history=error.messages)"
            )
        except ModelError as error:
            if isinstance(error, Unfinished) and error.text.strip():
                messages.append(Message("assistant", error.text))
            error.messages = msgspec.to_builtins(messages)
            add_spending(error, spent)
            raise


def _with_handlers_of(caller: Handlers | None) -> Handlers | None:
    """The handlers in force, under those of the calling agent that its tool call has passed on its way out.

    A handler that forwards an operation does not see what that awaits, so a gate would miss a sub-agent.
    """
    chain = HANDLERS.get()
    in_force = _links(chain)
    for link in reversed(_links(caller)):
        if link not in in_force and not _looks_inside(link):
            own = {kind: f for kind in (Ask, CallTool, ToolApproval) if (f := _handler_in(link, kind))}
            chain = Handlers(own, chain) if own else chain
    return chain


def _handler_in(link: Handlers, kind: type) -> Any:
    found = link.find(kind)
    return found[0] if found is not None and found[1] is link.outer else None


def _looks_inside(link: Handlers) -> bool:
    """Whether it is a journal's, a budget's or a trace's, which follow a call by their own means."""
    handler = _handler_in(link, Op)
    return str(getattr(getattr(handler, "func", handler), "__module__", "")).startswith("taktio.")


def _links(chain: Handlers | None) -> list[Handlers]:
    return [] if chain is None else [chain, *_links(chain.outer)]


async def _streamed(ask: Ask[T], send: Send) -> Reply[T]:
    on_text, has_spoken = ask.on_text, False

    async def pass_on(kind: Callable[[str], object], text: str) -> None:
        nonlocal has_spoken
        has_spoken = not isinstance(text, Restart)
        if kind is TextDelta and on_text is not None and isawaitable(waiting := on_text(text)):
            await waiting
        await send(kind(text) if has_spoken else text)

    # A replay has no pieces, and must give its program the same events as the first time.
    if not isinstance(running(), Stepper):
        ask.on_text, ask._on_reasoning = partial(pass_on, TextDelta), partial(pass_on, ReasoningDelta)
    reply = as_reply(await ask, ask)
    if has_spoken and ask._has_void_text:  # It failed, and a handler has answered in its place.
        await pass_on(TextDelta, Restart())
    if not has_spoken:
        for event in (ReasoningDelta(reply.reasoning), TextDelta(reply.text)):
            if event.text:
                await send(event)
    await send(reply.usage)
    return reply


async def _results(reply: Reply[Any], tools: dict[str, Tool], send: Send | None) -> list[ToolResult]:
    calls = reply.tool_calls
    settled: dict[int, ToolResult | None] = {}  # Calls that are not to be made, by their place.
    for place, call in enumerate(calls):
        if send is not None:
            await send(call)
        if call.name not in tools:
            text = f"there is no tool named {call.name}; you have: {', '.join(tools) or 'none'}"
            settled[place] = ToolResult(text, True)
    if (stop := reply.stop_reason) in ("length", "refusal"):
        # Servers close a cut call's JSON, so it can pass for whole with half of its arguments.
        text = f"your reply was cut off ({stop}), so this call was not made; try a shorter one"
        settled[len(calls) - 1] = ToolResult(text, True)
    made = {place: tools[call.name] for place, call in enumerate(calls) if place not in settled}
    # All are asked for before any call is made, so that a run never halts with a tool half done.
    if gated := [place for place, each in made.items() if each.approval]:
        settled.update(zip(gated, await gather(*[refusal_of(made[p], calls[p]) for p in gated]), strict=True))

    async def answer(place: int) -> ToolResult:
        if (result := settled.get(place)) is None:
            op = CallTool(made[place], calls[place])
            op._approved = calls[place]
            result = as_result(await op)
        if send is not None:
            await send(ToolFinished(calls[place], result))
        return result

    places = range(len(calls))
    if len(made) <= 1 or any(each.ordered for each in made.values()):
        return [await answer(place) for place in places]
    results: list[ToolResult] = []
    for first in places[::CALLS_AT_ONCE_MAX]:
        results += await gather(*map(answer, places[first : first + CALLS_AT_ONCE_MAX]))
    return results


def _as_tool(given: Tool | Agent[Any] | Callable[..., Any]) -> Tool:
    if isinstance(given, Agent):
        return given.as_tool()
    return given if isinstance(given, Tool) else tool(given)


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    tools = list(tools)
    for name, count in Counter(each.name for each in tools).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name}; rename one with @tool(name=...)")
    return {each.name: each for each in tools}
