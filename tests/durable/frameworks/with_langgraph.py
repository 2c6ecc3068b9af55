import warnings

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from taktio.durable import as_step, step
from tests.durable.frameworks import trial
from tests.durable.stand_in import KEY

with warnings.catch_warnings(action="ignore"):  # That it is in beta.
    from langchain.mcp import MCPAdapter


def mcp_result(text):
    return [{"type": "text", "text": text}], None


def graph_of(model, tools):
    model = model.bind_tools(tools)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node(think).add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile()


def between_places(function):
    async def call(**arguments):
        trial.place()
        result = await function(**arguments)
        trial.place()
        return result

    return call


async def ask(graph, task, is_streamed):
    start = {"messages": [("user", task)]}
    if not is_streamed:
        return (await graph.ainvoke(start))["messages"][-1].content
    async for mode, item in graph.astream(start, stream_mode=["messages", "values"]):
        if mode == "values":
            last = item["messages"][-1]
            trial.place()
    return last.content


async def answer(setting):
    trial.SETTING.set(setting)
    async with trial.client() as client, MCPAdapter(setting.mcp_url) as shipping:
        model = ChatOpenAI(model="gpt-4o", base_url=setting.model_url, api_key=KEY, http_async_client=client)
        helper = graph_of(model, [tool(trial.refund)])

        async def delegate(task: str) -> str:
            """Hand over a task."""
            return await ask(helper, task, setting.is_streamed)

        remote = await shipping.list_tools()
        for each in remote:
            each.coroutine = as_step(between_places(each.coroutine), name=each.name)
        tools = [*map(tool, [trial.lookup, trial.refund, trial.email, trial.wipe, delegate]), *remote]
        output = await ask(graph_of(model, tools), trial.SCRIPT, setting.is_streamed)
    trial.act("answered")
    return output


async def ticket(setting):
    return await step(answer, setting, idempotent=True)
