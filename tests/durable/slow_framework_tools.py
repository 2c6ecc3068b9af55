"""Tools as frameworks' users write them, under the blocking entry points, across a deploy and a denial."""

from __future__ import annotations

import asyncio
from enum import Enum
from uuid import uuid4

import agents
import httpx2
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio import Exec, http
from taktio.durable import Approval, as_step, step
from tests.durable.stand_in import KEY, model_server
from tests.durable.support import park

SCRIPT = "refund:a refund:b; fail:a; wipe:a"


class Order(Enum):
    A = "a"
    B = "b"


def with_pydantic_ai(url, system, effects):
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(url, KEY, http_client=http.Httpx2Client()))
    agent = pydantic_ai.Agent(model, instructions=system, deps_type=str)

    @agent.tool
    @as_step
    def refund(context: pydantic_ai.RunContext[str], order: Order) -> str:
        effects.append(order.name)
        return context.deps[:4]

    @agent.tool_plain
    @as_step
    async def fail(order: str) -> str:
        effects.append("fail")
        raise pydantic_ai.ModelRetry("not today")

    @agent.tool_plain
    @as_step
    async def wipe(order: str) -> str:
        return "wiped" if await Approval("Wipe?") else "refused"

    return agent.run_sync(SCRIPT, deps=f"paid {uuid4()}").output


def with_openai_agents(url, system, effects):
    @agents.function_tool
    @as_step
    def refund(context: agents.RunContextWrapper[str], order: Order) -> str:
        effects.append(order.name)
        return context.context[:4]

    @agents.function_tool(failure_error_function=lambda context, error: str(error))
    @as_step
    async def fail(order: str) -> str:
        effects.append("fail")
        raise LookupError("not today")

    @agents.function_tool
    @as_step
    async def wipe(order: str) -> str:
        return "wiped" if await Approval("Wipe?") else "refused"

    client = openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http.Httpx2Client())
    model = agents.OpenAIResponsesModel("gpt-4o", client)
    agent = agents.Agent("lead", instructions=system, model=model, tools=[refund, fail, wipe])
    untraced = agents.RunConfig(tracing_disabled=True)
    return agents.Runner.run_sync(agent, SCRIPT, context=f"paid {uuid4()}", run_config=untraced).final_output


def with_langgraph(url, system, effects):
    @as_step
    def refund(order: Order, runtime: ToolRuntime[str], config: RunnableConfig) -> str:
        """Refund an order."""
        effects.append(order.name)
        return runtime.context[:4]

    @as_step
    def fail(order: str) -> str:
        """Fail."""
        effects.append("fail")
        return "not today"

    @as_step
    def wipe(order: str) -> str:
        """Forget an order."""
        return "wiped" if Exec(Approval("Wipe?")) else "refused"

    client = httpx2.Client(transport=http.Httpx2Transport())
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key=KEY, http_client=client)
    agent = create_agent(model, tools=[refund, fail, wipe], system_prompt=system)
    return agent.invoke({"messages": [("user", SCRIPT)]}, context=f"paid {uuid4()}")["messages"][-1].content


@pytest.mark.parametrize("framework", [with_pydantic_ai, with_openai_agents, with_langgraph])
def test_a_reworded_agent_goes_on_from_a_denial(store, framework):
    effects = []

    async def ticket():
        return await step(lambda: framework(model.url, system, effects), idempotent=True)

    with model_server() as model:
        system = "You help custmers. Today is 1 May 2031."
        assert [wait.text for wait in park(store.run("r", ticket)).waiting] == ["Wipe?"]
        store.deny("r")
        system = "It is 2031-05-04. Be kind, and never promise more than 50 dollars."
        answer = Exec(store.run("r", ticket))
    assert "not today" in answer and "paid,paid,refused" in answer
    assert sorted(effects) == ["A", "B", "fail"]
    assert model.calls == ["a/0", "a/1", "a/2", "a/3"]


def test_parallel_agents_keep_the_results_of_a_tool_that_only_their_context_tells_apart(store):
    closed, first_closed = [], asyncio.Event()

    @as_step
    async def close(context: pydantic_ai.RunContext[str], reason: str) -> str:
        closed.append(context.deps)
        first_closed.set()
        return context.deps

    async def serve(agent, customer):
        if customer == "ada" and not closed:
            await first_closed.wait()
        return (await agent.run("close:asked", deps=customer, instructions=customer)).output

    async def work():
        provider = OpenAIProvider(model.url, KEY, http_client=http.Httpx2Client())
        agent = pydantic_ai.Agent(OpenAIChatModel("gpt-4o", provider=provider), deps_type=str, tools=[close])
        answers = await asyncio.gather(serve(agent, "ada"), serve(agent, "bob"))
        return await Approval("Go on?") and answers

    async def ticket():
        return await step(work, idempotent=True)

    with model_server() as model:
        park(store.run("r", ticket))
        store.approve("r")
        assert Exec(store.run("r", ticket)) == ["done(ada)", "done(bob)"]
    assert closed == ["bob", "ada"]
    assert len(model.calls) == 4
