from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from mcp.types import CallToolResult, TextContent
from openai import AsyncOpenAI

from taktio.durable import as_step, step
from tests.durable.frameworks import trial
from tests.durable.stand_in import KEY

set_tracing_disabled(True)  # It would send traces to OpenAI.


def mcp_result(text):
    return CallToolResult(content=[TextContent(type="text", text=text)])


class Shipping(MCPServerStreamableHttp):
    @as_step
    async def call_tool(self, tool_name, arguments, meta=None):
        trial.place()
        result = await super().call_tool(tool_name, arguments, meta)
        trial.place()
        return result


async def answer(setting):
    trial.SETTING.set(setting)
    async with trial.client() as client, Shipping({"url": setting.mcp_url}) as shipping:
        openai = AsyncOpenAI(base_url=setting.model_url, api_key=KEY, http_client=client)
        model = OpenAIResponsesModel("gpt-4o", openai)
        helper = Agent("helper", model=model, tools=[function_tool(trial.refund)])
        tools = [function_tool(each) for each in (trial.lookup, trial.refund, trial.email, trial.wipe)]
        tools.append(helper.as_tool("delegate", "Hand over a task."))
        agent = Agent("lead", model=model, tools=tools, mcp_servers=[shipping])
        if setting.is_streamed:
            result = Runner.run_streamed(agent, trial.SCRIPT)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.completed":
                    trial.place()
        else:
            result = await Runner.run(agent, trial.SCRIPT)
    trial.act("answered")
    return result.final_output


async def ticket(setting):
    return await step(answer, setting, idempotent=True)
