"""The programs whose histories are in format-1/, which commit 4a69599 wrote. Never make those again.

With `THEN`, they are as they were at the time.
"""

from contextlib import nullcontext

import taktio
from taktio import durable, ops
from taktio.agents import Agent, Message, Mock, ToolCall, tool
from taktio.durable import Approval, OutcomeUnknown, step
from tests.durable.cases import charge_and_die, note

THEN = not hasattr(durable, "matched_by")


@tool
def add(a: int, b: int) -> int:
    return a + b


def model(ask):
    return ToolCall("1", "add", '{"a": 2, "b": 3}') if len(ask.messages) == 1 else "Five."


def role_of(message):
    return message.role


async def conversing(folder):
    async with taktio.timeout(3600):
        answer = await Agent(Mock(model), tools=[add]).run("Add 2 and 3")
    role = await step(role_of, Message("user", "Hello"))
    with nullcontext() if THEN else durable.matched_by("ship"):
        await step(note, folder, "built" if THEN else "reworded", name="build" if THEN else "renamed")
        first = await Approval("Ship?" if THEN else "Shall we ship?", id="first")
        second = await Approval("Sure?" if THEN else "Are you sure?", id="second")
        await step(note, folder, "shipped")
    return answer.text, answer.usage, role, first.approved, second.approved


async def paying(folder):
    await taktio.gather(step(note, folder, "before"), ops.Now())
    return await step(charge_and_die, folder)


async def reconciling(folder):
    try:
        return await step(charge_and_die, folder)
    except OutcomeUnknown:
        await step(note, folder, "looked")
        raise
