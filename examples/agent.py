"""An agent that prices an order, using a built-in tool and one of its own, over HTTP.

    python examples/agent.py                                    # a bundled stand-in; no account or key
    python examples/agent.py --url http://localhost:11434/v1    # Ollama, or any OpenAI-compatible endpoint

If the endpoint needs a key, name the variable that holds it: --key-env OPENAI_API_KEY.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Literal

from stand_in_model import serving

import taktio
from taktio import http
from taktio.agents import Agent, CallTool, ModelError, OpenAI, tool

TASK = "What does the order in order.txt cost in all?"


@tool(idempotent=True)
async def price(item: Literal["tea", "scone", "jam"]) -> float:
    """The price of one item, in dollars."""
    return {"tea": 3.5, "scone": 2.25, "jam": 0.75}[item]


def show(text):
    print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)


async def show_call(op):
    result = await op
    show(f"  {op.call.name}({op.call.arguments}) -> {result.text!r}\n")
    return result


async def work(provider):
    print(f"> {TASK}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "order.txt").write_text("2 x tea\n3 x scone\n1 x jam\n")
        agent = Agent(provider, tools=[price], workspace=folder, max_turns=6, on_text=show)
        result = await taktio.handle(agent.run(TASK), {CallTool: show_call})
    print(f"\n({result.turns} turns, {result.usage.total_tokens} tokens)")


async def only_model(url, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    response = await http.Request("GET", f"{url.rstrip('/')}/models", headers=headers)
    names = [model["id"] for model in response.raise_for_status().json()["data"] or ()]
    if len(names) != 1:
        sys.exit(f"The endpoint serves {len(names)} models; choose one with --model: {names[:20]}")
    return names[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", help="a real endpoint's base URL, ending in /v1")
    parser.add_argument("--model", help="needed only if the endpoint serves several")
    parser.add_argument("--key-env", metavar="NAME", help="the variable that holds the endpoint's key")
    arguments = parser.parse_args()
    if arguments.url:
        key = os.environ[arguments.key_env] if arguments.key_env else ""
        model = arguments.model or taktio.Exec(only_model(arguments.url, key))
        taktio.Exec(work(OpenAI(model, base_url=arguments.url, api_key=key)))
        return
    print("This is a scripted stand-in, not a real model. Pass --url to use a real one.")
    with serving() as url:
        taktio.Exec(work(OpenAI("stand-in", base_url=url, api_key="dummy", pool=http.Pool(trust_env=False))))


if __name__ == "__main__":
    try:
        main()
    except (ModelError, http.HttpError) as error:
        sys.exit(str(error))
