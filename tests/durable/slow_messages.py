"""A step that is given a framework's messages, whose ids and times are new on each start."""

import os

import pydantic
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio import Exec, http
from taktio.durable import Approval, Diverged, as_step, idempotency_key, step
from tests.durable.stand_in import KEY, model_server
from tests.durable.support import park

os.environ["PYDANTIC_AI_NO_BANNER"] = "1"  # It would ask its makers for the latest version.


class State(pydantic.BaseModel):
    messages: list


async def with_langgraph(url, client, system, question, send):
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key=KEY, http_async_client=client)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def send_record(state):
        await send(State(**state))

    graph = StateGraph(MessagesState).add_sequence([think, send, send_record]).add_edge(START, "think")
    state = await graph.compile().ainvoke({"messages": [("system", system), ("user", question)]})
    assert all(message.id for message in state["messages"])


async def with_pydantic_ai(url, client, system, question, send):
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(url, KEY, http_client=client))
    messages = (await pydantic_ai.Agent(model, system_prompt=system).run(question)).all_messages()
    await send(messages)
    await send(State(messages=messages))
    assert all(message.timestamp for message in messages)


@pytest.mark.parametrize("framework", [with_langgraph, with_pydantic_ai])
def test_it_is_the_same_call_only_while_they_say_the_same(framework, store):
    keys, questions = [], ["lamp", "chair"]
    system = "Be brief."

    @as_step
    async def send(state):
        keys.append(idempotency_key())

    async def answer(url):
        async with http.Httpx2Client() as client:
            for question in questions:
                await framework(url, client, system, question, send)
        return bool(await Approval("Close it?"))

    async def ticket(url):
        return await step(answer, url, idempotent=True)

    with model_server() as model:
        park(store.run("same", ticket, model.url))
        park(store.run("other", ticket, model.url))
        store.approve("same")
        system = "Answer in few words."
        assert Exec(store.run("same", ticket, model.url))
        store.approve("other")
        questions[1] = "table"
        with pytest.raises(Diverged, match="send with other arguments"):
            Exec(store.run("other", ticket, model.url))
    assert len(keys) == len(set(keys)) == 8
