"""Client CPU for a turn of an agent: 1,000 at once, five turns each, against one server on loopback.

Four turns call a tool and the fifth answers. Every contender has an async tool, no tracing, and a pool
that keeps 1,000 connections. The peers run on uvloop with the openai SDK's faster transport, aiohttp.
"""

import asyncio
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import uvloop

from benches.harness import ROOT, Ratio, Work

AGENTS, TURNS, WARM_UP = 1000, 5, 20
MODEL = "gpt-4o-mini"  # One that has a list price, so that working out the cost is measured too.
SYSTEM, PROMPT, KEY = "You add numbers with the tool.", "Count to four.", "dummy"


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def measure(meter, run_one, gather):
    await gather(*[run_one() for _ in range(WARM_UP)])
    with meter.microseconds(AGENTS * TURNS):
        answers = await gather(*[run_one() for _ in range(AGENTS)])
    assert answers == [str(TURNS - 1)] * AGENTS  # Each sum went through the tool and back.


def taktio_agents(meter, gather):
    from taktio.agents import Agent, OpenAI

    agent = Agent(OpenAI(MODEL, base_url=meter.setting, api_key=KEY), system=SYSTEM, tools=[add])

    async def run_one():
        return (await agent.run(PROMPT)).text

    return measure(meter, run_one, gather)


def under_exec(meter):
    import taktio

    taktio.Exec(taktio_agents(meter, taktio.gather))


def under_uvloop(meter):
    uvloop.run(taktio_agents(meter, asyncio.gather))


def sdk_client(url):
    import httpx2
    import openai

    limits = httpx2.Limits(max_connections=AGENTS, max_keepalive_connections=AGENTS, keepalive_expiry=600)
    http_client = openai.DefaultAioHttpClient(limits=limits)
    return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http_client, max_retries=0, timeout=600)


def pydantic_ai(meter):
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def main():
        async with sdk_client(meter.setting) as client:
            model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, instructions=SYSTEM, tools=[add])

            async def run_one():
                return (await agent.run(PROMPT)).output

            await measure(meter, run_one, asyncio.gather)

    uvloop.run(main())


def openai_agents(meter):
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)

    async def main():
        async with sdk_client(meter.setting) as client:
            model = OpenAIChatCompletionsModel(MODEL, client)
            agent = Agent("adder", instructions=SYSTEM, tools=[function_tool(add)], model=model)

            async def run_one():
                return (await Runner.run(agent, PROMPT)).final_output

            await measure(meter, run_one, asyncio.gather)

    uvloop.run(main())


def completion(messages):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    count = results[-1] if results else "0"
    message = {"role": "assistant", "content": count}
    if calling := len(results) < TURNS - 1:
        function = {"name": "add", "arguments": f'{{"a": {count}, "b": 1}}'}
        message |= {
            "content": None,
            "tool_calls": [{"id": f"c{count}", "type": "function", "function": function}],
        }
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calling else "stop"}],
        "usage": {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60},
    }


async def serve():
    from aiohttp import web

    async def answer(request):
        return web.json_response(completion((await request.json())["messages"]))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def server():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * AGENTS), hard))
    argv = [sys.executable, "-m", "benches.agents"]
    with subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield f"http://127.0.0.1:{int(child.stdout.readline())}/v1"


PEERS = {"pydantic-ai": pydantic_ai, "OpenAI Agents SDK": openai_agents}
OURS = {"taktio": under_exec, "taktio on uvloop": under_uvloop}
WORKS = [
    Work(
        "turns",
        "1,000 concurrent agents, 5 turns each with a tool",
        "µs of CPU a turn",
        OURS | PEERS,
        [*[Ratio(name, list(PEERS), 10) for name in OURS], Ratio("taktio", ["pydantic-ai"], 30)],
        lower_is_better=True,
        setup=server,
    )
]

if __name__ == "__main__":
    uvloop.run(serve())
