import os

from pydantic_ai import Agent, RunContext
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio.durable import as_step, step
from tests.durable.frameworks import trial
from tests.durable.stand_in import KEY

os.environ["PYDANTIC_AI_NO_BANNER"] = "1"  # It would ask its makers for the latest version.


def mcp_result(text):
    return text


@as_step
async def call_mcp(context, call, name, arguments):
    trial.place()
    result = await call(name, arguments)
    trial.place()
    return result


async def on_events(context, events):
    async for _ in events:
        pass
    trial.place()


async def answer(setting):
    trial.SETTING.set(setting)
    options = {"event_stream_handler": on_events} if setting.is_streamed else {}
    async with trial.client() as client:
        provider = OpenAIProvider(base_url=setting.model_url, api_key=KEY, http_client=client)
        model = OpenAIChatModel("gpt-4o", provider=provider)
        helper = Agent(model, tools=[trial.refund])

        async def delegate(context: RunContext, task: str) -> str:
            return (await helper.run(task, usage=context.usage, **options)).output

        tools = [trial.lookup, trial.refund, trial.email, trial.wipe, delegate]
        agent = Agent(model, tools=tools, toolsets=[MCPToolset(setting.mcp_url, process_tool_call=call_mcp)])
        output = (await agent.run(trial.SCRIPT, **options)).output
    trial.act("answered")
    return output


async def ticket(setting):
    return await step(answer, setting, idempotent=True)
