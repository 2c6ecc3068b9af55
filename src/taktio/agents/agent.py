"""Calling tools until the model is done.

The loop reads no clock and does no I/O of its own. Given the same results for its operations it asks for
the same operations, which is what lets a journal replay it.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from taktio import gather
from taktio.agents.ask import Ask, transcript
from taktio.agents.errors import ModelError, TurnLimit
from taktio.agents.mcp import MCPServer, Toolbox
from taktio.agents.messages import Message, Reply, StopReason, ToolCall, Usage, add_costs
from taktio.agents.permission import Permission, checked_permission
from taktio.agents.providers import Provider, check_provider
from taktio.agents.tools import CallTool, Tool, tool
from taktio.agents.workspace import built_in_tools
from taktio.observe import section

T = TypeVar("T")

CALLS_AT_ONCE_MAX = 32


class AgentResult(msgspec.Struct, Generic[T], frozen=True):
    """The last reply, the whole transcript, and what this run spent."""

    text: str
    output: T | None
    messages: tuple[Message, ...]
    usage: Usage
    cost: float | None
    turns: int
    conversation: str | None = None
    stop_reason: StopReason = "end"  # The last reply's: with "length" or "refusal", `text` is not whole.


class Agent(Generic[T]):
    """A model with tools. It holds no state, so any number of runs may share one.

    With a `workspace` it has the built-in tools that `permission` grants and `allowed_tools` lists.
    `env` adds to the environment of its shell.
    The other options are those of `Ask`, and apply to each turn.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        system: str | None = None,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        workspace: str | os.PathLike[str] | None = None,
        permission: Permission = "readonly",
        allowed_tools: Sequence[str] | None = None,
        mcp_servers: Sequence[MCPServer] = (),
        env: Mapping[str, str] | None = None,
        schema: type[T] | Mapping[str, Any] | None = None,
        repairs: int = 1,
        max_turns: int = 20,
        on_text: Callable[[str], object] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        timeout: float | None = None,
        name: str = "",
    ) -> None:
        check_provider(provider)
        if max_turns < 1:
            raise ValueError(f"max_turns must be 1 or more, not {max_turns}")
        if isinstance(allowed_tools, str):
            raise TypeError(f"allowed_tools is a list of names, as [{allowed_tools!r}]")
        self.max_turns = max_turns
        own = [each if isinstance(each, Tool) else tool(each) for each in tools]
        if workspace is not None and not provider.runs_tools:
            own += built_in_tools(
                os.path.abspath(workspace), checked_permission(permission), allowed_tools, env
            )
        self._tools = _by_name(own)
        self._servers = () if provider.runs_tools else tuple(mcp_servers)
        self._title = f"invoke_agent {name}".strip()
        self._attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name,
            "gen_ai.provider.name": provider.name,
        }
        self._ask: Callable[..., Ask[T]] = partial(
            Ask,
            provider,
            system=system,
            schema=schema,
            repairs=repairs,
            on_text=on_text,
            max_tokens=max_tokens,
            temperature=temperature,
            timeout=timeout,
            name=name,
            workspace=workspace,
            permission=permission,
            allowed_tools=allowed_tools,
            env=env,
            mcp_servers=mcp_servers if provider.runs_tools else (),
        )

    async def run(
        self,
        prompt: str | None = None,
        *,
        history: Sequence[Message | Mapping[str, Any]] = (),
        conversation: str | None = None,
    ) -> AgentResult[T]:
        """Work on `prompt` until the model calls no tool.

        To go on from an earlier result, pass its `messages` as `history`, and its `conversation`.
        A `ModelError` carries the transcript so far as `messages`, and all that the run spent.
        """
        messages = [*transcript(history), *([] if prompt is None else [Message("user", prompt)])]
        with section(self._title, attributes=self._attributes):
            if not self._servers:
                return await self._loop(messages, self._tools, conversation)
            with Toolbox(self._servers) as toolbox:
                tools = _by_name([*self._tools.values(), *await toolbox.tools()])
                result = await self._loop(messages, tools, conversation)
                await toolbox.close()
                return result

    async def _loop(
        self, messages: list[Message], tools: dict[str, Tool], conversation: str | None
    ) -> AgentResult[T]:
        usage, cost, offered = Usage(), None, tuple(tools.values())
        try:
            for turn in range(1, self.max_turns + 1):
                reply = await self._ask(messages, tools=offered, conversation=conversation)
                usage, cost = usage + reply.usage, add_costs(cost, reply.cost)
                conversation = reply.conversation
                messages.append(reply.message)
                if not reply.tool_calls:
                    said, stop = tuple(messages), reply.stop_reason
                    return AgentResult(reply.text, reply.output, said, usage, cost, turn, conversation, stop)
                messages += await _answer_reply(reply, tools)
            raise TurnLimit(
                f"the model still called tools after {self.max_turns} turns; raise max_turns, "
                "or go on with run(history=error.messages)"
            )
        except ModelError as error:
            error.messages = msgspec.to_builtins(messages)
            error.tokens, error.cost = usage.total_tokens + error.tokens, add_costs(cost, error.cost)
            raise


async def _answer_reply(reply: Reply[Any], tools: dict[str, Tool]) -> list[Message]:
    if reply.stop_reason not in ("length", "refusal"):
        return await _answer_all(reply.tool_calls, tools)
    # Servers close a cut call's JSON, so it can pass for whole with half of its arguments.
    *whole, cut = reply.tool_calls
    text = f"your reply was cut off ({reply.stop_reason}), so this call was not made; try a shorter one"
    return [*await _answer_all(whole, tools), Message("tool", text, tool_call_id=cut.id, is_error=True)]


async def _answer_all(calls: Sequence[ToolCall], tools: dict[str, Tool]) -> list[Message]:
    if len(calls) == 1 or any(tools[call.name].ordered for call in calls if call.name in tools):
        return [await _answer(call, tools) for call in calls]
    answers: list[Message] = []
    for first in range(0, len(calls), CALLS_AT_ONCE_MAX):
        answers += await gather(*[_answer(call, tools) for call in calls[first : first + CALLS_AT_ONCE_MAX]])
    return answers


async def _answer(call: ToolCall, tools: dict[str, Tool]) -> Message:
    if call.name not in tools:
        text = f"there is no tool named {call.name}; you have: {', '.join(tools) or 'none'}"
        return Message("tool", text, tool_call_id=call.id, is_error=True)
    result = await CallTool(tools[call.name], call)
    return Message("tool", result.text, tool_call_id=call.id, is_error=result.is_error)


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    tools = list(tools)
    for name, count in Counter(each.name for each in tools).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name}; rename one with @tool(name=...)")
    return {each.name: each for each in tools}
