"""Programs for the workers to import. `WORKER` names the one that performs a step."""

import asyncio
import os
import sys
from operator import add
from pathlib import Path

import taktio
from taktio import ops
from taktio.agents import Agent, Ask, MCPServer, Mock, Reply, ToolCall, tool
from taktio.durable import (
    Approval,
    Budget,
    OutcomeUnknown,
    Random,
    Unrecordable,
    idempotency_key,
    patched,
    step,
)
from tests.durable.cases import Priced, charge_and_die, die_once, effects, note
from tests.support import is_dead


def where():
    return os.environ["WORKER"]


async def gated(folder, name):
    """Leaves its mark, and then waits for the test to make a file."""
    note(folder, name)
    while not Path(folder, f"{name}.go").exists():
        await ops.Sleep(0.01)
    return name


async def through_gates(folder, *names):
    return [await step(gated, folder, name) for name in names]


async def backend_and_key():
    return await step(lambda: (taktio.backend_info().name, idempotency_key()))


async def asking(folder):
    await step(note, folder, "before")
    answer = await Approval("Ship it?", id="ship")
    return await step(note, folder, f"after {answer.note}")


async def long_tool(folder):
    await ops.Run(["sh", "-c", 'echo $$ > "$0/new"; mv "$0/new" "$0/pid"; exec sleep 600', folder])


async def once_started(folder):
    while not Path(folder, "pid").exists():
        await ops.Sleep(0.01)


async def racing(folder):
    await taktio.race(long_tool(folder), step(once_started, folder))
    await Approval("Go on?")


async def changing_tack(folder):
    async with taktio.TaskGroup() as group:
        first = group.create_task(long_tool(folder))
        await step(once_started, folder)
        first.cancel()
        await step(where)


async def slow(seconds):
    async def work():
        await ops.Sleep(seconds)
        return "slept"

    return await step(work)


async def counting(lanes, count):
    async def lane():
        number = 0
        for _ in range(count):
            number = await step(add, number, 1)
        return number

    return sum(await taktio.gather(*[lane() for _ in range(lanes)]))


async def watching_the_clock():
    end = await ops.Now() + 0.2
    while await ops.Now() < end:
        pass
    return "on time"


async def exiting():
    await step(where)
    raise SystemExit(3)


async def deadlocked():
    await taktio.Event().wait()


def big(folder, size):
    note(folder, "big")
    return b"x" * size


async def one_big(folder, size):
    try:
        return len(await step(big, folder, size, idempotent=True))
    except Unrecordable as refusal:
        return str(refusal)


async def big_inside(folder):
    async def work():
        note(folder, len(await step(big, folder, 2_100_000)))

    await step(work, idempotent=True)


async def many_big(folder, make):
    while True:
        await step(note, folder, "big")
        await step({"noise": os.urandom, "zeros": bytes}[make], 1_900_000)


async def many_big_at_once(folder):
    await taktio.gather(*[step(big, folder, 1_900_000) for _ in range(40)])


async def returning(size):
    return b"x" * size


async def wide(count):
    return sum(await taktio.gather(*[step(abs, -1) for _ in range(count)]))


async def talking(turns):
    """A closure for a model, a closure for a tool, and a transcript that grows."""

    @tool
    def look() -> str:
        """Says a lot."""
        return "x" * 2000

    def model(ask):
        if len(ask.messages) < 2 * turns:
            return Reply("", tool_calls=(ToolCall(str(len(ask.messages)), "look", "{}"),))
        return "done"

    return (await Agent(Mock(model), tools=[look], max_turns=turns + 1).run("Go")).turns


async def adding(server):
    def model(ask):
        if len(ask.messages) > 1:
            return ask.messages[-1].content
        (add,) = [each.name for each in ask.tools if each.name.endswith("add")]
        return Reply("", tool_calls=(ToolCall("1", add, '{"a": 2, "b": 3}'),))

    servers = [MCPServer("sums", command=[sys.executable, server])]
    return (await Agent(Mock(model), mcp_servers=servers).run("Add")).text


async def spending(folder):
    await Ask(Priced(folder), "Work")
    return (await Approval("Child?")).note


def there(address, queue):
    from taktio.temporal import TemporalStore

    return TemporalStore(address, task_queue=queue)


async def parent(address, queue, run_id, folder):
    return await there(address, queue).run(run_id, spending, folder, budget=Budget(cost=1))


async def delegating(address, queue, run_id, folder):
    await there(address, queue).run(run_id, long_tool, folder)


async def delegating_in_a_step(*arguments):
    await step(delegating, *arguments)


async def impatient(address, queue, run_id, folder):
    await taktio.race(delegating(address, queue, run_id, folder), step(once_started, folder))
    return await step(is_dead, int(await ops.ReadFile(f"{folder}/pid")))


async def impatient_in_a_step(address, queue, run_id, folder):
    async def work():
        await taktio.race(delegating(address, queue, run_id, folder), once_started(folder))

    await step(work)
    return await step(is_dead, int(await ops.ReadFile(f"{folder}/pid")))


async def grandparent(address, queue, run_id, folder):
    await there(address, queue).run(f"{run_id}-between", delegating_in_a_step, address, queue, run_id, folder)


async def parent_in_a_step(address, queue, run_id, folder):
    async def work():
        await step(note, folder, "before")
        try:
            return await parent(address, queue, run_id, folder)
        except Exception:
            return "swallowed"

    return await step(work)


async def many_children(address, queue, run_id, count):
    async def work():
        for number in range(count):
            await there(address, queue).run(f"{run_id}-{number}", returning, 1)
        await Approval("Go on?")

    await step(work)


async def commissioning(address, queue, run_id, folder):
    return await there(address, queue).run(run_id, asking, folder)


async def chatty(folder, count):
    """Each model call inside a step is a signal."""

    async def chat():
        for _ in range(count):
            await Ask(Priced(folder), "Work")

    await step(chat)


async def with_asyncio():
    await asyncio.sleep(1)


async def moving(folder):
    first = await step(where)
    await Approval("Go on?")
    return first, await step(where)


async def staying(folder):
    await ops.WriteFile(f"{folder}/kept", b"x")
    first, places = await step(where), []
    await Approval("Go on?")
    for _ in range(3):
        places.append(await step(lambda: (where(), len(places))))
    return first, places


async def undecided(folder):
    """Looks for an unknown outcome and gives up, while another branch has its effect."""
    looked, done = taktio.Event(), taktio.Event()

    async def charge():
        try:
            return await step(charge_and_die, folder)
        except OutcomeUnknown:
            await step(note, folder, "looked")
            looked.set()
            await done.wait()
            raise
        finally:
            looked.set()

    async def bystander():
        await looked.wait()
        await step(note, folder, "bystander")
        done.set()

    async with taktio.timeout(600):
        return (await taktio.gather(charge(), bystander()))[0]


async def paying(folder, rounds):
    async def pay():
        await ops.Sleep(0.05)
        note(folder, idempotency_key())
        await ops.Sleep(0.05)

    async def exactly_once():
        while True:
            try:
                return await step(pay)
            except OutcomeUnknown as unknown:
                if unknown.key in await step(effects, folder, idempotent=True):
                    return None

    for _ in range(rounds):
        await taktio.gather(exactly_once(), exactly_once())


async def marathon(folder, count):
    """Keeps a sleep, an approval and a step that is not idempotent open through many small steps."""

    async def lap():
        for number in range(count):
            await step(note, folder, str(number))
        await step(note, folder, "lapped")
        return await step(os.urandom, 1_500_000), await step(os.urandom, 1_500_000)

    async def patient():
        note(folder, "patient")
        while "lapped" not in effects(folder):
            await asyncio.sleep(0.02)
        return "waited"

    async with taktio.timeout(3600):
        first = await ops.Now(), await Random(), patched("early")
        big, waited, answer = await taktio.gather(lap(), step(patient), Approval("Finish?"))
        for _ in range(count):
            await step(abs, 1)
    return first, [len(each) for each in big], waited, answer.note


async def many_inside(folder, count):
    async def work():
        for number in range(count):
            await step(note, folder, str(number))
        await step(die_once, folder, idempotent=True)
        return (await Approval("Finish?")).note

    return await step(work, idempotent=True)


async def busy_parent(count, *arguments):
    async def lap():
        await step(once_started, arguments[-1])
        for _ in range(count):
            await step(abs, 1)
        await step(note, arguments[-1], "lapped")

    await taktio.gather(delegating(*arguments), lap())
