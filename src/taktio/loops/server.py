"""A resident loop: turning triggers into rounds."""

from __future__ import annotations

import os
from contextlib import suppress
from math import inf
from sqlite3 import Connection

from taktio import ops
from taktio.loops import accounts, intake
from taktio.loops.commands import holds, log
from taktio.loops.ledger import add_item, add_round, open_round, request_round, save, standing_of
from taktio.loops.notices import command_line, post
from taktio.loops.records import Round
from taktio.loops.rounds import Keeper
from taktio.loops.schedule import clocks, stamp


class Server:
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
            if plan is None and keeper.outbox.retry_at is None:  # The last escalation matters most.
                return
            await keeper.news.wait(min(inf if plan is None else plan, keeper.outbox.retry_at or inf))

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
