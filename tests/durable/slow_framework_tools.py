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
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio import Exec, http
from taktio.durable import Approval, Parked, as_step, step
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


def with_a_session(url, tools):
    session = agents.SQLiteSession("ann")
    session.get_items = as_step(session.get_items, idempotent=True)
    session.add_items = as_step(session.add_items)
    client = openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http.Httpx2Client())
    model = agents.OpenAIChatCompletionsModel("gpt-4o", client)
    agent = agents.Agent("lead", model=model, tools=list(map(agents.function_tool, tools)))

    async def answer(script):
        untraced = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, script, session=session, run_config=untraced)).final_output

    async def questions():
        return sum(item.get("role") == "user" for item in await session.get_items())

    return answer, questions


def with_a_checkpointer(url, tools):
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "ann"}}
    saver.aget_tuple = as_step(saver.aget_tuple, idempotent=True)
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key=KEY, http_async_client=http.Httpx2Client())
    agent = create_agent(model, tools=tools, checkpointer=saver)

    async def answer(script):
        return (await agent.ainvoke({"messages": [("user", script)]}, thread))["messages"][-1].content

    async def questions():
        return sum(each.type == "human" for each in (await agent.aget_state(thread)).values["messages"])

    return answer, questions


def with_a_blocking_checkpointer(url, tools):
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "ann"}}
    saver.get_tuple = as_step(saver.get_tuple, idempotent=True)
    client = httpx2.Client(transport=http.Httpx2Transport())
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key=KEY, http_client=client)
    agent = create_agent(model, tools=list(map(blocking, tools)), checkpointer=saver)

    def answer(script):
        return agent.invoke({"messages": [("user", script)]}, thread)["messages"][-1].content

    async def questions():
        return sum(each.type == "human" for each in agent.get_state(thread).values["messages"])

    return answer, questions


def blocking(tool):
    def call(order: str) -> str:
        return Exec(tool(order))

    call.__name__, call.__doc__ = tool.__name__, tool.__doc__
    return call


def refund_and_wipe(effects):
    @as_step
    async def refund(order: str) -> str:
        """Refund an order."""
        effects.append(order)
        return "paid"

    async def wipe(order: str) -> str:
        """Forget an order."""
        return "wiped" if await Approval("Wipe?") else "refused"

    return [refund, wipe]


async def twice_with_an_approval(store, answer):
    async def ticket():
        return await step(answer, "refund:a; wipe:a", idempotent=True)

    with pytest.raises(Parked):
        await store.run("r", ticket)
    store.approve("r")
    return await store.run("r", ticket)


@pytest.mark.parametrize("framework", [with_a_session, with_a_checkpointer, with_a_blocking_checkpointer])
def test_an_agent_whose_memory_is_wrapped_remembers_one_pass(store, framework):
    async def main():
        answer, questions = framework(model.url, refund_and_wipe(effects))
        assert await twice_with_an_approval(store, answer) == "done(paid,wiped)"
        assert await questions() == 1

    effects = []
    with model_server() as model:
        asyncio.run(main())
    assert effects == ["a"] and model.calls == ["a/0", "a/1", "a/2"]


def test_an_agent_that_fell_back_to_another_model_keeps_its_replies(store):
    def chat_model(server):
        client = openai.AsyncOpenAI(
            base_url=server.url, api_key=KEY, http_client=http.Httpx2Client(), max_retries=0
        )
        return OpenAIChatModel(f"m{server.server_port}", provider=OpenAIProvider(openai_client=client))

    async def answer(script):
        agent = pydantic_ai.Agent(FallbackModel(chat_model(first), chat_model(second)), tools=tools)
        return (await agent.run(script)).output

    tools, outage = refund_and_wipe(effects := []), iter(["drop"] * 2)
    with model_server() as first, model_server() as second:
        first.before = lambda name: next(outage, None)
        assert asyncio.run(twice_with_an_approval(store, answer)) == "done(paid,wiped)"
    assert (effects, second.calls, first.calls) == (["a"], ["a/0", "a/1"], ["a/2"])
