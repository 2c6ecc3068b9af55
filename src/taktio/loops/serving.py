"""The two ways to run a loop: one round, or resident."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from sqlite3 import Connection
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec

from taktio import Event, Op, durable, ops, race
from taktio.loops import accounts, intake
from taktio.loops.attempt import Work
from taktio.loops.commands import log, secret
from taktio.loops.definition import Loop
from taktio.loops.delegates import check_surroundings
from taktio.loops.errors import Failed, LoopError, in_words
from taktio.loops.ledger import (
    Ledger,
    StrPath,
    add_round,
    open_round,
    request_round,
    rounds,
    save,
    standing_of,
)
from taktio.loops.loading import as_loop
from taktio.loops.records import VERSION, Format, Round, Ticket
from taktio.loops.rounds import Keeper
from taktio.loops.server import Server
from taktio.loops.webhook import Listener

T = TypeVar("T")


def run(
    loop: Loop | StrPath, *, store: StrPath | None = None, dry_run: bool = False, occasion: str | None = None
) -> Op[Round]:
    """A program that plays one round, or finishes one that was left open. Each `occasion` is played once.

    If another process has the loop, the round is handed to it. A dry run stores nothing and calls no agent.
    """
    return durable.step(play_once, loop, store, dry_run, occasion, idempotent=True)


async def play_once(
    loop: Loop | StrPath, store: StrPath | None, dry_run: bool, occasion: str | None
) -> Round:
    def choose(db: Connection, now: float, is_ours: bool) -> Round:
        if occasion is not None:
            return next(iter(rounds(db, "occasion = ?", occasion)), None) or add_round(
                db, "manual", now, occasion
            )
        if is_ours and (round := open_round(db)):
            round.observed = False
            save(db, round)
            return round
        return request_round(db, "manual", now)

    async def play(keeper: Keeper) -> Round:
        own = await ledger.do(choose, await ops.Now(), True)
        while round := await ledger.do(open_round):
            if held := await ledger.do(_hold, keeper.loop, await ops.Now()):
                own.held = None if own.ended else held[0]
                break
            round, held = await keeper.play(round)
            own = round if round.number == own.number else own
            if held:
                break
        await keeper.outbox.flush()
        return own

    with closing(Ledger(as_loop(loop), store)) as ledger:
        if dry_run:
            return await _rehearse(ledger)
        if await _claim(ledger):
            return await _keeping(ledger, play)
        round = await ledger.do(choose, await ops.Now(), False)
        ledger.owners.ring(ledger.place)
        round.held = None if round.ended else "handed to the process that has the loop"
        return round


async def serve(
    loop: Loop | StrPath, *, store: StrPath | None = None, stop: Event | None = None, grace: float = 30.0
) -> None:
    """Play a round for each trigger, until the loop ends or `stop` is set.

    Work in hand then has `grace` seconds to finish. What is left is taken up at the next start.
    """

    async def reside(keeper: Keeper) -> None:
        async def stop_in_time() -> None:
            await (stop or Event()).wait()
            log(keeper.loop, "stopping")
            keeper.stopping = True
            keeper.news.tell()
            await ops.Sleep(grace)

        server = Server(keeper)
        with ExitStack() as stack:
            tasks = [server.play_rounds(), stop_in_time(), server.hear_bell()]
            stack.callback(lambda: [task.close() for task in tasks])
            for hook in filter(None, (trigger.webhook for trigger in keeper.loop.triggers)):
                listener = Listener(hook, server.keep_event)
                port = stack.enter_context(listener.socket).getsockname()[1]
                log(keeper.loop, f"listening on http://{hook.host}:{port}{hook.path}")
                tasks.append(listener.listen())
            tasks += [server.watch_queue(trigger.poll) for trigger in keeper.loop.having("queue")]
            log(keeper.loop, "serving")
            await race(*tasks)

    with closing(Ledger(as_loop(loop), store)) as ledger:
        if not ledger.loop.triggers:
            raise LoopError("nothing would wake this loop; add `triggers`, such as `- every: 10m`")
        if not await _claim(ledger):
            raise LoopError(f"another process has the loop {ledger.loop.name}; stop that one first")
        await _keeping(ledger, reside)


async def _claim(ledger: Ledger) -> bool:
    await ops.Call(check_surroundings, ledger.loop)
    if to := ledger.loop.escalation:  # Or nobody would hear that nobody can be called.
        for name in filter(None, (to.webhook_env, to.secret_env)):
            secret(name)
    await ledger.do(standing_of)  # It makes the folders.
    return ledger.owners.claim(ledger.place)


async def _keeping(ledger: Ledger, work: Callable[[Keeper], Awaitable[T]]) -> T:
    try:
        with durable.Store(ledger.store) as store:
            keeper = Keeper(ledger, store)
            await ledger.do(accounts.recover, ledger, await ops.Now())
            await ledger.do(accounts.check_unmoved, ledger)
            await keeper.notice_answers()
            return await work(keeper)
    finally:
        ledger.owners.release(ledger.place)


def _hold(db: Connection, loop: Loop, now: float) -> accounts.Hold | None:
    return accounts.hold(loop, accounts.today(db, loop, now), now)


async def _rehearse(ledger: Ledger) -> Round:
    loop, round = ledger.loop, Round(trigger="dry run")
    query = "SELECT key, state, data FROM items"
    known = await ledger.do(lambda db: db.execute(query).fetchall()) if ledger.path.exists() else []
    found = {"the round itself": "{}"} if loop.rounds_are_items else {}
    if loop.intake is not None:
        try:
            harvest = await intake.observe(loop, loop.intake)
            found, round.problems = harvest.items, harvest.problems
        except Failed as error:
            found, round.problems, round.intake_failed = {}, [str(error)], True
    seen = {key for key, _, _ in known}
    fresh = {key: data for key, data in found.items() if key not in seen}
    owed = [*((key, data) for key, state, data in known if state in ("pending", "active")), *fresh.items()]
    round.new, round.left = len(fresh), len(owed)
    with TemporaryDirectory() as scratch:
        for key, data in owed[: loop.budget.run.items]:
            item = msgspec.json.decode(data)
            work = Work(loop, Ticket(Format(VERSION), "", None, "", scratch, key, item, 1, None, "", ""))
            try:
                if loop.classify and loop.classify.agent:
                    round.planned[key] = f"as the agent {loop.classify.agent} classifies it"
                else:
                    label = await work.classify(loop.classify) if loop.classify else None
                    round.planned[key] = str(loop.route(label))
            except Exception as error:
                round.problems.append(f"{key!r} cannot be classified: {in_words(error)}")
    return round
