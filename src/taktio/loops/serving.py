"""The two ways to run a loop: one round, or resident."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from math import inf
from sqlite3 import Connection
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec

from taktio import Event, Op, durable, ops, race
from taktio.loops import accounts, intake
from taktio.loops.attempt import Work
from taktio.loops.commands import holds, log
from taktio.loops.definition import Loop
from taktio.loops.delegates import check_surroundings
from taktio.loops.errors import Failed, LoopError, in_words
from taktio.loops.ledger import (
    Ledger,
    StrPath,
    add_item,
    add_round,
    open_round,
    request_round,
    rounds,
    save,
    standing_of,
)
from taktio.loops.loading import as_loop
from taktio.loops.notices import command_line, post
from taktio.loops.records import Round, Ticket
from taktio.loops.rounds import Keeper
from taktio.loops.schedule import clocks, stamp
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

        server = _Server(keeper)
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
    await ledger.do(standing_of)  # It makes the folders.
    return ledger.owners.claim(ledger.place)


async def _keeping(ledger: Ledger, work: Callable[[Keeper], Awaitable[T]]) -> T:
    try:
        with durable.Store(ledger.store) as store:
            keeper = Keeper(ledger, store)
            await ledger.do(accounts.recover, ledger, await ops.Now())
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
    found = {"the round itself": "{}"}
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
            work = Work(loop, Ticket("", None, "", scratch, key, msgspec.json.decode(data), 1, None, "", ""))
            try:
                if loop.classify and loop.classify.agent:
                    round.planned[key] = f"as the agent {loop.classify.agent} classifies it"
                else:
                    label = await work.classify(loop.classify) if loop.classify else None
                    round.planned[key] = str(loop.route(label))
            except Exception as error:
                round.problems.append(f"{key!r} cannot be classified: {in_words(error)}")
    return round


class _Server:
    """One task decides on rounds and plays them, so two never overlap. The others bring it news."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._loop, self._ledger = keeper, keeper.loop, keeper.ledger
        self._clocks = clocks(keeper.loop)
        self._goal = next(iter(keeper.loop.having("until")), None)
        self._goal_at = 0.0 if self._goal else inf
        self._queue_at = 0.0 if keeper.loop.having("queue") else inf
        self._free_since = inf

    async def play_rounds(self) -> None:
        keeper = self._keeper
        while not keeper.stopping:
            await keeper.outbox.flush()
            now = await ops.Now()
            self._free_since = min(self._free_since, now)
            plan = await self._ledger.do(self._plan, now)
            if isinstance(plan, Round):
                log(
                    self._loop,
                    f"round {plan.number} ({plan.trigger}, {stamp(plan.due, self._loop.timezone)})",
                )
                round, held = await keeper.play(plan)
                self._free_since = inf
                for problem in round.problems:
                    log(self._loop, problem)
                if round.intake_failed and self._loop.having("queue"):
                    self._queue_at = min(self._queue_at, await ops.Now() + 60)
                if held is None or held[1] == inf:
                    continue
                plan = held[1]
            elif plan is not None and plan <= now and self._goal_at <= now:
                await self._pursue_goal()
                continue
            if plan is None:
                return
            await keeper.news.wait(min(plan, keeper.outbox.retry_at or inf))

    async def keep_event(self, key: str, data: str) -> bool:
        def keep(db: Connection, now: float) -> bool:
            if self._loop.intake is None:
                return add_item(db, key, data, now)
            return bool(request_round(db, "webhook", now))

        is_new = await self._ledger.do(keep, await ops.Now())
        self._keeper.news.tell()
        return is_new

    async def hear_bell(self) -> None:
        """Operators ring the store's bells for an approval, a pause or a retry, so nothing is polled."""
        path, fd = self._ledger.owners.hang_bell()
        try:
            while True:
                await self._keeper.notice_answers()
                self._keeper.news.tell()
                await ops.Read(fd, 1 << 16)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.close(fd)

    async def watch_queue(self, poll: float | None) -> None:
        source = self._loop.intake
        assert source is not None
        is_local = bool(source.file or source.folder)
        seen, unsettled = None, 0
        while True:
            state = await ops.Call(intake.signature, source) if is_local else None
            unsettled += state != seen or bool(unsettled)
            if not is_local or unsettled > (0 if state == seen else 3):  # A writer may be in mid-row.
                unsettled, self._queue_at = 0, 0.0
                self._keeper.news.tell()
            seen = state
            await ops.Sleep(poll or (1 if is_local else 60))

    def _plan(self, db: Connection, now: float) -> Round | float | None:
        """The round to play, or when to look again, or None once there will never be another."""
        loop, standing = self._loop, accounts.today(db, self._loop, now)
        if held := accounts.hold(loop, standing, now):
            self._free_since = inf
            if standing.ended:
                log(loop, f"ended: {standing.ended}")
            return None if standing.ended else held[1]
        if round := open_round(db):
            return round
        before, standing.cursors = (
            standing.cursors,
            {c.name: standing.cursors[c.name] for c in self._clocks if c.name in standing.cursors},
        )
        for clock in self._clocks:
            cursor, is_owed = clock.advance(standing.cursors.get(clock.name), now, self._free_since)
            standing.cursors[clock.name] = cursor
            if is_owed:
                add_round(db, clock.kind, cursor)
        if standing.cursors != before:
            save(db, standing)
        if round := open_round(db):
            return round
        if self._queue_at <= now:
            self._queue_at = inf
            return add_round(db, "queue", now)
        wake = db.execute("SELECT min(wake) FROM items WHERE wake IS NOT NULL").fetchone()[0]
        if wake is not None and wake <= now:
            return add_round(db, "follow-up", now)
        if (
            loop.having("queue")
            and db.execute("SELECT 1 FROM items WHERE state = 'pending' AND wake IS NULL").fetchone()
        ):
            return add_round(db, "backlog", now)
        ticks = [clock.after(standing.cursors[clock.name]) for clock in self._clocks]
        soonest = min([*ticks, self._queue_at, self._goal_at, inf if wake is None else wake])
        is_over = soonest == inf and [trigger.kind for trigger in loop.triggers] == ["until"]
        return None if is_over else soonest

    async def _pursue_goal(self) -> None:
        goal, loop = self._goal, self._loop
        assert goal is not None and goal.until is not None

        def decide(db: Connection, is_met: bool, now: float) -> float:
            standing = standing_of(db)
            if is_met:
                standing.goal_rounds = 0
                log(loop, "the goal holds")
            elif standing.goal_rounds >= (goal.rounds or 10):
                standing.ended = f"stopped, as the goal does not hold after {standing.goal_rounds} rounds"
                post(db, loop, str(now), "goal", standing.ended, [command_line(self._ledger, "resume")])
            elif not db.execute("SELECT 1 FROM items WHERE state = 'waiting'").fetchone():
                standing.goal_rounds += 1
                add_round(db, "until", now)
            else:  # A person has been asked, and another round would only ask again.
                return now + (goal.poll or 60)
            save(db, standing)
            return inf if is_met else now + (goal.poll or 0)

        self._goal_at = await self._ledger.do(decide, await holds(loop, goal.until), await ops.Now())
