"""A durable run that retries a rate limit, works on three branches, and parks for an approval.

    python examples/durable_run.py
    taktio approve fix-cart
    taktio resume fix-cart
    taktio trace fix-cart

The model is a mock, with made-up delays and token counts, so this needs no account. The run is kept in
.taktio/runs.db, where the `taktio` command looks.
"""

import time

from taktio import Exec, gather, ops
from taktio.agents import Agent, Ask, Mock, Prices, RateLimited, Reply, ToolCall, Usage, tool
from taktio.durable import Approval, Parked, Retry, Store, step

SCRIPT = {
    "planner": [Reply("Round once, at the end.", usage=Usage(2000, 300))],
    "coder": [Reply("Changed cart.py.", usage=Usage(9000, 1200))],
    "reviewer": [RateLimited("too many requests", status=429), Reply("Approved.", usage=Usage(6000, 200))],
    "security": [ToolCall("1", "search", '{"text": "eval("}'), Reply("No findings.", usage=Usage(6000, 90))],
}


async def scripted(ask):
    await ops.Sleep(0.4)
    return SCRIPT[ask.name].pop(0)


MODEL = Mock(scripted, prices=Prices(input=3, output=15))


@tool(idempotent=True)
def search(text: str) -> str:
    """Find text in the project."""
    time.sleep(0.3)
    return f"{text} is nowhere"


def merge(summary: str) -> str:
    time.sleep(0.3)
    return "merged"


async def fix(task: str) -> str:
    plan = await Ask(MODEL, task, name="planner")
    change = await Ask(MODEL, plan.text, name="coder")
    await gather(
        Retry(base=0.4).run(Ask(MODEL, change.text, name="reviewer")),
        Agent(MODEL, tools=[search], name="security").run(change.text),
        ops.Run(["sleep", "0.9"]),
    )
    if not await Approval("Merge to main?"):
        return "held back"
    return await step(merge, change.text)


if __name__ == "__main__":  # `taktio resume` imports this file.
    with Store(".taktio/runs.db") as store:
        try:
            print(Exec(store.run("fix-cart", fix, "Fix the cart's rounding")))
        except Parked as parked:
            print("Parked:", parked.waiting[0].text)
