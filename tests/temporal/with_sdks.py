"""Programs that use vendors' SDKs and frameworks, which take a worker seconds to import."""

import os
import time
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import httpx2
import openai
import pydantic
from openai.types.chat import ParsedChatCompletionMessage

from taktio.durable import Approval, Retry, step
from tests.durable import slow_model_calls as calls
from tests.durable.cases import effects, note
from tests.durable.nested_cases import deployed
from tests.durable.test_values import SITE, Checked, Page, Site

os.environ["PYDANTIC_AI_NO_BANNER"] = "1"  # It would ask its makers for the latest version.


async def calling(folder, call, url):
    async def ask():
        note(folder, repr(await getattr(calls, call)(url)))
        return (await Approval("Go on?")).approved

    return await Retry(base=0, on=Exception, attempts=2).run(step(ask, idempotent=True))


async def asking(url, model, count):
    async def ask():
        for _ in range(count):
            await calls.with_openai(url).chat.completions.create(model=model, messages=calls.MESSAGES)

    await step(ask)


def limited(folder):
    note(folder, time.time())
    if len(effects(folder)) == 1:
        request = httpx2.Request("POST", "http://127.0.0.1/v1")
        response = httpx2.Response(429, headers={"retry-after": "2"}, request=request)
        raise openai.RateLimitError("slow down", response=response, body=None)


async def retrying(folder):
    await Retry(base=0).run(step(limited, folder))


async def ordering(folder):
    global Order
    gained = {"tags": (list, [])} if deployed(folder) else {}
    Order = pydantic.create_model("Order", item=(str, ...), **gained, __module__=__name__)
    page = await step(lambda: Page[Site](items=SITE))
    message = await step(lambda: ParsedChatCompletionMessage[Site](role="assistant", parsed=SITE))
    order = await step(lambda: Order(item="lamp"))
    await step(note, folder, order)
    try:
        await step(lambda: Checked(count=0, name="x"))
    except pydantic.ValidationError as error:
        problems = [problem["type"] for problem in error.errors()]
    await Approval("Ship?")
    return page, message.parsed, order.model_dump(), problems


async def ticket(folder, framework, url):
    def answer():
        system = "It is 2031-05-04. Be kind." if deployed(folder) else "You help custmers on 1 May 2031."
        agent = getattr(import_module("tests.durable.slow_framework_tools"), framework)
        return agent(url, system, SimpleNamespace(append=partial(note, folder)))

    return await step(answer, idempotent=True)
