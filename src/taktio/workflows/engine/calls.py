"""One agent call: who answers it, and what happens when it is rate limited, fails or is interrupted."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio import handle, ops
from taktio._guard import backoff, is_transient
from taktio._project import quote
from taktio.agents import (
    Agent,
    Ask,
    CallTool,
    ContextOverflow,
    InvalidOutput,
    Message,
    ModelError,
    PermanentError,
    Permission,
    Provider,
    RateLimited,
    Reply,
    ToolResult,
)
from taktio.agents.allowed import Settled
from taktio.durable import OutcomeUnknown

from ..environment import ConfiguredServer, PreparedEnvironment
from ..format.model import AgentStep
from ..format.routing import json_object_in
from ..format.settings import AgentChoice, choose_agent
from ..providers import ConfiguredProvider, options_of
from ..scenario import ScenarioProvider, take
from .state import ChatHistory, RunState

T = TypeVar("T", bound=Struct)

READING_TOOLS = ("Read", "Glob", "Grep")
_RATE_LIMIT_SECONDS = 24 * 3600  # In all, for one turn. A subscription's window can take hours to reopen.
_LONGEST_GUESS_SECONDS = 900
_TRANSIENT_RETRIES = 3
_UNFINISHED = (
    "\n\nAn earlier attempt at this was cut short. Part of it may be done already: look before you act, "
    "and do nothing twice."
)
_TOOL_UNFINISHED = (
    "The run was killed during this call, which may or may not have had its effect. Check first."
)


class AgentAnswer(Struct, frozen=True):
    text: str
    output: Any = None


@dataclass(frozen=True)
class AgentCall:
    """`tools` makes it a read-only call with just those. Otherwise it has the rights of `step`."""

    step: AgentStep
    caller: str
    system: str | None
    prompt: str
    role: str | None = None  # As `runtime.yaml` routes internal agents.
    tools: tuple[str, ...] | None = None
    schema: type[Struct] | Mapping[str, Any] | None = None
    directory: str | None = None  # If not the run's.


def persona_call(step: AgentStep, prompt: str, **options: Any) -> AgentCall:
    """A call in the step's own persona."""
    return AgentCall(step, step.caller, step.persona.text if step.persona else None, prompt, **options)


async def call_agent(run: RunState, call: AgentCall, thread: ChatHistory | None = None) -> AgentAnswer:
    """Continues `thread`, if there is one. Raises `ModelError`."""
    thread = thread or ChatHistory()
    settings = run.plan.settings
    *earlier, last = [
        choose_agent(settings, call.step, role=call.role, fallback=fallback)
        for fallback in (None, *settings.rate_limit_chain)
    ]
    for choice in earlier:
        try:
            return await _ProviderCall(run, call, choice, waits=False).answer(thread)
        except RateLimited as error:
            run.folder.log("provider_switch", step=call.step.name, provider=choice.provider, error=str(error))
    return await _ProviderCall(run, call, last, waits=True).answer(thread)


async def call_for(run: RunState, call: AgentCall, kind: type[T], thread: ChatHistory | None = None) -> T:
    """A call whose answer is an object. Raises `ModelError`."""
    answer = await call_agent(run, dataclasses.replace(call, schema=kind), thread)
    if (found := answer.output or json_object_in(answer.text)) is None:
        raise InvalidOutput(f"{call.caller} was asked for a JSON object, and said {quote(answer.text)}")
    try:
        return msgspec.convert(found, kind)
    except msgspec.ValidationError as error:
        raise InvalidOutput(
            f"{call.caller} did not answer with the JSON that was asked for: {error}"
        ) from None


@dataclass
class _ProviderCall:
    run: RunState
    call: AgentCall
    choice: AgentChoice
    waits: bool  # Whether to sit out a rate limit, for want of another provider.

    async def answer(self, thread: ChatHistory) -> AgentAnswer:
        who = (self.choice.provider, self.choice.model)
        if thread.provider != who:
            thread.id = None  # The transcript carries over to another provider, and the session cannot.
        try:
            result = await self._run_agent(thread)
        except ContextOverflow:
            if not thread.messages:
                raise
            thread.forget()
            result = await self._run_agent(thread)
        finally:
            if self.call.tools is None and not self.call.step.must_not_edit:
                self.run.diff = None
        if result.stop_reason == "refusal":
            raise PermanentError(f"the model refused to go on: {quote(result.text)}")
        thread.messages, thread.id, thread.provider = result.messages, result.conversation, who
        if self.choice.provider == "mock" and self.run.provider is None:
            thread.messages = thread.messages[-2:]  # A scenario reads no transcript.
        return AgentAnswer(result.text, msgspec.to_builtins(result.output))

    async def _run_agent(self, thread: ChatHistory) -> Any:
        await self._begin()
        work = self._agent().run(self.call.prompt, history=thread.messages, conversation=thread.id)
        return await handle(work, {Ask: self._ask, CallTool: _use_tool})

    async def _begin(self) -> None:
        run, call = self.run, self.call
        run.agent_calls.append(call.caller)
        run.folder.log(
            "agent_call",
            step=call.step.name,
            persona=call.caller,
            provider=run.provider.name if run.provider else self.choice.provider,
            model=run.provider.model if run.provider else self.choice.model,
            tokens=run.tokens,
            cost=run.cost,
        )
        await run.folder.flush()

    def _provider(self) -> Provider:
        run = self.run
        if run.provider is not None:
            return run.provider
        if self.choice.provider == "mock":
            return ScenarioProvider(
                take(run.plan.scenario, self.call.caller),
                self.call.directory or run.directory,
                self.choice.model,
            )
        return ConfiguredProvider(self.choice, run.plan.settings.cli_paths)

    def _agent(self) -> Agent[Any]:
        call, choice, provider = self.call, self.choice, self._provider()
        permission: Permission | None = choice.permission_mode
        if call.tools is not None:
            permission, choice = "readonly", replace(choice, allowed_tools=call.tools)
        elif call.step.must_not_edit and permission != "readonly":
            permission = None  # It only reads the workspace, and may use all of the step's MCP tools.
        # A scenario has no use for tools, and its verdicts are checked by those who ask for them.
        scripted = isinstance(provider, ScenarioProvider)
        written = call.step.mcp_servers if call.tools is None and not scripted else ()
        servers = [ConfiguredServer(server, self.run.directory) for server in written]
        tools = choice.allowed_tools
        if tools is not None and not any("__" in tool for tool in tools):  # Presets know no step's servers.
            tools += tuple(f"mcp__{server.name}" for server in servers)
        if tools is not None and (scripted or self.run.is_format_1):
            tools = Settled(tools)
        return Agent(
            provider,
            name=call.caller,
            system=call.system,
            workspace=None if scripted else call.directory or self.run.directory,
            permission=permission,
            sandbox=permission != "full" and (self.run.sandbox or False),
            allowed_tools=tools,
            mcp_servers=servers,
            schema=None if scripted and isinstance(call.schema, type) else call.schema,
            repairs=0 if scripted or call.role == "judge" else 1,
            **options_of(choice).for_agent(),
            env=PreparedEnvironment(self.run.environment) if self.run.environment else None,
        )

    async def _ask(self, ask: Ask[Any]) -> Reply[Any]:
        """Retries one turn, so that the tool calls before it are kept."""
        run = self.run
        limits, faults, waited = 0, 0, 0.0
        while True:
            try:
                reply = await ask
            except OutcomeUnknown:
                await self._begin()
            except ModelError as error:
                run.spend(error.tokens, error.cost)
                limited = isinstance(error, RateLimited)
                limits, faults = limits + limited, faults + (not limited)
                seconds = backoff(limits + faults, error, cap=_LONGEST_GUESS_SECONDS)
                # Not `seconds`, which has jitter: a replay must give up where the run did.
                waited += error.retry_after or min(2.0 ** (limits + faults - 1), _LONGEST_GUESS_SECONDS)
                patient = self.waits if limited else faults <= _TRANSIENT_RETRIES
                if not (is_transient(error) and patient and waited <= _RATE_LIMIT_SECONDS):
                    raise
                await self._wait(seconds, error)
            else:
                run.spend(reply.usage.total_tokens, reply.cost)
                if isinstance(ask.provider, ScenarioProvider) and isinstance(self.call.schema, Mapping):
                    ask.provider.require_output()
                return reply
            ask.provider = self._provider()
            if not ask.idempotent:
                ask.messages = (*ask.messages[:-1], Message("user", self.call.prompt + _UNFINISHED))

    async def _wait(self, seconds: float, error: ModelError) -> None:
        folder = self.run.folder
        kind = "rate_limited" if isinstance(error, RateLimited) else "provider_error"
        folder.log(kind, step=self.call.step.name, seconds=seconds, error=str(error))
        await folder.flush()
        await ops.Sleep(seconds)
        await self._begin()


async def _use_tool(op: CallTool) -> ToolResult:
    try:
        return await op
    except OutcomeUnknown:  # The model can find out what became of it, so no person need be called.
        return ToolResult(_TOOL_UNFINISHED, True)
