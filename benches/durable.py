"""Durable steps beside DBOS and LangGraph, all on SQLite in WAL mode.

Rates are by the wall clock, since waiting for the disk is much of a step. Every contender has a step's
record on disk before the next step starts: the peers by synchronous=FULL, and taktio by syncing the log
itself. taktio's steps are not marked idempotent, so it also commits each one's intent. The stores go in
TMPDIR: on a tmpfs, a sync costs nothing.
"""

import asyncio
import gc
import itertools
import os
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

from benches import agents
from benches.harness import Ratio, Work


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "store.db"


async def increment(number):
    return number + 1


def increment_plainly(number):
    return number + 1


def taktio_steps(function, runs, steps, meter):
    from taktio import Exec, gather
    from taktio.durable import Store, step

    async def count(steps):
        number = 0
        for _ in range(steps):
            number = await step(function, number)
        return number

    with scratch() as path, Store(path) as store:
        Exec(store.run("warm", count, 2))
        with meter.rate(runs * steps, time.perf_counter):
            results = Exec(gather(*[store.run(f"run-{index}", count, steps) for index in range(runs)]))
        assert results == [steps] * runs
        assert sum(run.steps for run in store.runs()) == runs * steps + 2


def configure_dbos(path):
    from dbos import DBOS

    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL, for every connection.
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})


def dbos_steps(runs, steps, meter, *, together=True):
    from dbos import DBOS

    with scratch() as path:
        configure_dbos(path)
        add = DBOS.step()(increment_plainly)

        @DBOS.workflow()
        def count(steps):
            number = 0
            for _ in range(steps):
                number = add(number)
            return number

        DBOS.launch()
        count(2)
        with meter.rate(runs * steps, time.perf_counter):
            if together and runs > 1:
                handles = [DBOS.start_workflow(count, steps) for _ in range(runs)]
                results = [handle.get_result() for handle in handles]
            else:
                results = [count(steps) for _ in range(runs)]
        assert results == [steps] * runs
        DBOS.destroy()


class Counting(TypedDict):
    number: int
    goal: int


def _graph(node):
    from langgraph.graph import END, START, StateGraph

    graph = StateGraph(Counting)
    graph.add_node("add", node)
    graph.add_edge(START, "add")
    graph.add_conditional_edges("add", lambda state: END if state["number"] == state["goal"] else "add")
    return graph


def _invocation(name, steps):
    return {"number": 0, "goal": steps}, {"configurable": {"thread_id": name}, "recursion_limit": steps + 10}


def langgraph_steps(runs, steps, meter):
    from langgraph.checkpoint.sqlite import SqliteSaver

    with scratch() as path, SqliteSaver.from_conn_string(str(path)) as saver:
        saver.conn.execute("PRAGMA synchronous = FULL")
        app = _graph(lambda state: {"number": state["number"] + 1}).compile(checkpointer=saver)

        def count(name, steps=steps):
            return app.invoke(*_invocation(name, steps), durability="sync")["number"]

        count("warm", 2)
        with ThreadPoolExecutor(runs) as pool, meter.rate(runs * steps, time.perf_counter):
            results = list(pool.map(count, map(str, range(runs))))
        assert results == [steps] * runs


def langgraph_async_steps(runs, steps, meter):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def add(state):
        return {"number": state["number"] + 1}

    async def main(path):
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            await saver.conn.execute("PRAGMA synchronous = FULL")
            app = _graph(add).compile(checkpointer=saver)
            await app.ainvoke(*_invocation("warm", 2), durability="sync")
            with meter.rate(runs * steps, time.perf_counter):
                calls = [app.ainvoke(*_invocation(str(run), steps), durability="sync") for run in range(runs)]
                results = await asyncio.gather(*calls)
            assert [state["number"] for state in results] == [steps] * runs

    with scratch() as path:
        asyncio.run(main(path))


def stepping(name, title, runs, steps, target):
    peers = {"DBOS": dbos_steps, "LangGraph": langgraph_steps, "LangGraph, async": langgraph_async_steps}
    if runs > 1:  # Its threads contend for SQLite, so no-op runs can be quicker one after another.
        peers["DBOS, in turn"] = partial(dbos_steps, together=False)
    ours = {
        "taktio": partial(taktio_steps, increment),
        "taktio, on threads": partial(taktio_steps, increment_plainly),
    }
    contenders = {label: partial(contender, runs, steps) for label, contender in (ours | peers).items()}
    ratios = [Ratio(label, list(peers), target) for label in ours]
    return Work(name, title, "steps/s", contenders, ratios)


LONG = 100_000
LANES = 100  # Only so that writing the history takes seconds rather than a minute.


async def long_run():
    from taktio import gather
    from taktio.durable import Approval, step

    async def lane():
        number = 0
        for _ in range(LONG // LANES):
            number = await step(increment, number)
        return number

    total = sum(await gather(*[lane() for _ in range(LANES)]))
    await Approval("Finish?")
    return total


@contextmanager
def parked_long_run():
    from taktio import Exec
    from taktio.durable import Budget, Parked, Store

    with scratch() as path:
        with Store(path) as store, suppress(Parked):
            Exec(store.run("long", long_run, budget=Budget(steps=LONG)))
        yield str(path)


def resuming(meter):
    import shutil

    from taktio import Exec
    from taktio.durable import Store

    with scratch() as path:
        shutil.copy(meter.setting, path)
        Store(path).approve("long")
        start = time.perf_counter()
        total = Exec(Store(path).run("long", long_run))
        meter.value = time.perf_counter() - start
        assert total == LONG


def growing(turns, meter):
    from taktio import Exec
    from taktio.agents import Ask, Message, Mock
    from taktio.durable import Budget, Store

    model = Mock(lambda ask: "x" * 200)

    async def talk():
        transcript = []
        for turn in range(turns):
            transcript.append(Message("user", f"Turn {turn}"))
            transcript.append((await Ask(model, transcript)).message)
        return len(transcript)

    with scratch() as path:
        with Store(path) as store:
            assert Exec(store.run("talk", talk, budget=Budget(tokens=None))) == 2 * turns
        meter.value = path.stat().st_size / turns


def pydantic_ai_agent(url, tool, **options):
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"  # It would ask its makers for the latest version.
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from taktio import http

    provider = OpenAIProvider(base_url=url, api_key=agents.KEY, http_client=http.Httpx2Client())
    model = OpenAIChatModel(agents.MODEL, provider=provider)
    agent = Agent(model, name="adder", instructions=agents.SYSTEM, tools=[tool], **options)

    async def answer(question):
        return (await agent.run(question)).output

    return answer


async def converse(meter, at_once, run):
    """A machine's speed wanders by more than the difference, so plain turns alternate with these."""
    plain, ids = pydantic_ai_agent(meter.setting, agents.add), map(str, itertools.count())

    async def cpu_of(start):
        gc.collect()  # Or a collection of what one side left would fall to the other.
        began = time.process_time()
        answers = await asyncio.gather(*[start() for _ in range(at_once)])
        assert answers == [str(agents.TURNS - 1)] * at_once
        return time.process_time() - began

    async def both():
        return await cpu_of(lambda: plain(agents.PROMPT)), await cpu_of(lambda: run(next(ids)))

    await both()
    gc.freeze()  # Or one side or the other would pay for a walk over all that was imported.
    plains, others = zip(*[await both() for _ in range(max(5, 60 // at_once))], strict=True)
    meter.value = 100 * sum(others) / sum(plains)


def plain_turns(at_once, meter):
    answer = pydantic_ai_agent(meter.setting, agents.add)
    asyncio.run(converse(meter, at_once, lambda _: answer(agents.PROMPT)))


def taktio_turns(at_once, meter):
    from taktio.durable import Store, as_step, step

    answer = pydantic_ai_agent(meter.setting, as_step(agents.add))

    async def ticket(question):
        return await step(answer, question, idempotent=True)

    with scratch() as path, Store(path) as store:
        asyncio.run(converse(meter, at_once, lambda id: store.run(id, ticket, agents.PROMPT)))
        assert store.status("0").steps == 2 * agents.TURNS  # Its step, and each model call and tool.


def dbos_turns(at_once, meter):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    with scratch() as path:
        configure_dbos(path)
        answer = pydantic_ai_agent(meter.setting, DBOS.step()(agents.add), capabilities=[DBOSDurability()])
        ticket = DBOS.workflow()(answer)
        DBOS.launch()
        asyncio.run(converse(meter, at_once, lambda _: ticket(agents.PROMPT)))
        DBOS.destroy()


def turning(name, title, at_once):
    """Four of five turns call a tool that is not idempotent. All have the same client and event loop."""
    contenders = {"not durable": plain_turns, "taktio": taktio_turns, "DBOS": dbos_turns}
    return Work(
        name,
        title,
        "% of a plain turn's CPU",
        {label: partial(contender, at_once) for label, contender in contenders.items()},
        [Ratio("taktio", ["not durable"], 0.91), Ratio("DBOS", ["not durable"])],
        lower_is_better=True,
        setup=agents.server,
    )


WORKS = [
    turning("turn", "A durable pydantic-ai turn: one run at a time", 1),
    turning("turns", "A durable pydantic-ai turn: 50 runs at once", 50),
    stepping("one", "Durable no-op steps: one run of 1,000", 1, 1000, 4),
    stepping("many", "Durable no-op steps: 100 runs of 20", 100, 20, 40),
    Work(
        "resume",
        "Resuming a run of 100,000 steps",
        "s",
        {"taktio": resuming},
        lower_is_better=True,
        setup=parked_long_run,
    ),
    Work(
        "size",
        "Store size for each 200-character reply, as the transcript grows",
        "bytes",
        {f"{turns:,} turns": partial(growing, turns) for turns in (500, 2000)},
        lower_is_better=True,
    ),
]
