"""A pydantic-ai agent that survives `kill -9`. It needs `pip install openai pydantic-ai-slim`.

Start `python examples/stand_in_model.py`. Then run this with `--crash`, and again without:
the refund is made once, and no model call is repeated. OPENAI_BASE_URL and OPENAI_API_KEY name another model.
"""

import os
import signal
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from taktio import Exec, durable, http

URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8765/v1")
KEY = os.environ.get("OPENAI_API_KEY", "dummy")


@durable.as_step
async def refund(order: str) -> str:
    """Refund an order."""
    print("refunding", order, flush=True)
    return f"Refunded {order}."


@durable.as_step(idempotent=True)
async def close_ticket(order: str) -> str:
    """Close the ticket about an order."""
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Closed the ticket."


provider = OpenAIProvider(base_url=URL, api_key=KEY, http_client=http.Httpx2Client())
agent = Agent(OpenAIChatModel("gpt-5.4", provider=provider), tools=[refund, close_ticket])


async def answer(question: str) -> str:
    return (await agent.run(question)).output


async def ticket(question: str) -> str:
    return await durable.step(answer, question, idempotent=True)


if __name__ == "__main__":
    print(Exec(durable.Store(".taktio/runs.db").run("pydantic-ai-7", ticket, "Please refund A7")))
