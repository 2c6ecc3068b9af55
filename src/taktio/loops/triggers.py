"""When triggers come due, and the resident task that turns them into rounds."""

from __future__ import annotations

from contextlib import closing
from datetime import datetime
from math import floor, inf
from sqlite3 import Connection
from zoneinfo import ZoneInfo

from cronsim import CronSim

from taktio import ops
from taktio.durable.sqlite import Listener
from taktio.loops import accounts, intake
from taktio.loops.accounts import stamp
from taktio.loops.commands import log
from taktio.loops.definition import Cron, Loop, Trigger
from taktio.loops.goal import holds
from taktio.loops.ledger import add_item, add_round, open_round, request_round, save, state_of
from taktio.loops.notices import command_line, post
from taktio.loops.records import Round
from taktio.loops.rounds import RoundRunner

__all__ = ["LATE_SECONDS", "Clock", "Cron", "Trigger", "stamp"]

LATE_SECONDS = 60.0  # A tick that is later than this was missed, as when the machine slept.
_REPEATED_SECONDS = 3 * 3600.0  # A fixed time of day fires once if the clock goes back by less, as in cron.


class Clock:
    """A cron or interval trigger. Its cursor is the last tick that was fired or passed over."""

    def __init__(self, trigger: Trigger, zone: str) -> None:
        self._cron, self._every = trigger.cron, trigger.every or 0.0
        self._zone = ZoneInfo(trigger.timezone or zone)
        self._missed = trigger.missed or "once"
        self._is_daily = bool(self._cron) and not any(part[0] == "*" for part in str(self._cron).split()[:2])
        self.kind = trigger.kind
        # Cursors are stored under this, so a schedule that is edited owes nothing for the past.
        self.name = f"cron {self._cron} {self._zone.key}" if self._cron else f"every {self._every:g}s"

    def after(self, moment: float) -> float:
        """The first tick after `moment`. An interval counts from it."""
        if self._cron is None:
            return moment + self._every
        # Asked in a repeated hour, cronsim answers with times in its first pass, which are gone.
        ticks = (tick.timestamp() for tick in CronSim(self._cron, datetime.fromtimestamp(moment, self._zone)))
        return next((tick for tick in ticks if tick > moment), inf)

    def advance(self, cursor: float | None, now: float, free_since: float) -> tuple[float, bool]:
        """The new cursor, and whether a round is owed for it. Ticks before `free_since` were missed."""
        if cursor is None:
            return now, self._cron is None  # An interval begins with a round.
        if cursor > now + (_REPEATED_SECONDS if self._is_daily else LATE_SECONDS if self._cron else 0):
            return now, False  # The clock was set back.
        if (due := self.after(cursor)) > now:
            return cursor, False
        if self._missed == "all":
            return due, True
        due = self._latest(due, now)
        return due, self._missed == "once" or due >= max(free_since, now - LATE_SECONDS)

    def next_round(self, cursor: float | None, now: float) -> float:
        """When a round is next due. One that is owed already is due now."""
        cursor, is_owed = self.advance(cursor, now, now)
        return now if is_owed else self.after(cursor)

    def _latest(self, due: float, now: float) -> float:
        if self._cron is None:
            return due + floor((now - due) / self._every) * self._every
        for span in (3600, 86_400):  # So as not to walk through a year of minutes.
            if due < (recent := self.after(now - span)) <= now:
                due = recent
                break
        while (following := self.after(due)) <= now:
            due = following
        return due


def clocks(loop: Loop) -> list[Clock]:
    return [Clock(trigger, loop.timezone) for trigger in loop.triggers if trigger.cron or trigger.every]


class RoundPlanner:
    """One task decides on rounds and plays them, so two never overlap. The others wake it."""

    def __init__(self, runner: RoundRunner) -> None:
        self._runner, self._loop, self._ledger = runner, runner.loop, runner.ledger
        self._clocks = clocks(runner.loop)
        self._goal = next(iter(runner.loop.having("until")), None)
        self._goal_at = 0.0 if self._goal else inf
        self._queue_at = 0.0 if runner.loop.having("queue") else inf
        self._free_since = inf

    async def play_rounds(self) -> None:
        runner, now = self._runner, -inf
        while not runner.stopping:
            await runner.outbox.flush()
            before, now = now, await ops.Now()
            if now < before:
                self._goal_at -= before - now
                self._queue_at -= before - now
            self._free_since = min(self._free_since, now)
            plan = await self._ledger.do(self._plan, now)
            if isinstance(plan, Round):
                due = stamp(plan.due, self._loop.timezone)
                log(self._loop, f"round {plan.number} ({plan.trigger}, {due})")
                round, held = await runner.play(plan)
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
            if plan is None and runner.outbox.retry_at is None:  # The last escalation matters most.
                return
            await runner.wakeup.wait(min(inf if plan is None else plan, runner.outbox.retry_at or inf))

    async def keep_event(self, key: str, data: str) -> bool:
        def keep(db: Connection, now: float) -> bool:
            if self._loop.intake is None:
                return add_item(db, key, data, now)
            return bool(request_round(db, "webhook", now))

        is_new = await self._ledger.do(keep, await ops.Now())
        self._runner.wakeup.set()
        return is_new

    async def watch_store(self) -> None:
        """An approval, a pause and a retry each notify the store's listeners, so nothing is polled."""
        with closing(Listener(self._ledger.lock)) as listener:
            while True:
                await self._runner.notice_answers()
                self._runner.wakeup.set()
                await ops.Read(listener.fd, 1 << 16)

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
                self._runner.wakeup.set()
            seen = state
            await ops.Sleep(poll or (1 if is_local else 60))

    def _plan(self, db: Connection, now: float) -> Round | float | None:
        """The round to play, or when to look again, or None once there will never be another."""
        accounts.follow_clock(db, self._loop, now)
        loop, state = self._loop, accounts.today(db, self._loop, now)
        if held := accounts.hold(db, loop, now):
            self._free_since = inf
            if state.ended:
                log(loop, f"ended: {state.ended}")
            return None if state.ended else held[1]
        if round := open_round(db):
            return round
        before, state.cursors = state.cursors, {}
        for clock in self._clocks:
            cursor, is_owed = clock.advance((before | state.cursors).get(clock.name), now, self._free_since)
            state.cursors[clock.name] = cursor
            if is_owed:
                add_round(db, clock.kind, cursor)
        if state.cursors != before:
            save(db, state)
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
        ticks = [clock.after(state.cursors[clock.name]) for clock in self._clocks]
        soonest = min([*ticks, self._queue_at, self._goal_at, inf if wake is None else wake])
        is_over = soonest == inf and [trigger.kind for trigger in loop.triggers] == ["until"]
        return None if is_over else soonest

    async def _pursue_goal(self) -> None:
        goal, loop = self._goal, self._loop
        assert goal is not None and goal.until is not None

        def decide(db: Connection, is_met: bool, now: float) -> float:
            state = state_of(db)
            if is_met:
                state.goal_rounds = 0
                log(loop, "the goal holds")
            elif state.goal_rounds >= (goal.rounds or 10):
                state.ended = f"stopped, as the goal does not hold after {state.goal_rounds} rounds"
                post(db, loop, str(now), "goal", state.ended, [command_line(self._ledger, "resume")])
            elif not db.execute("SELECT 1 FROM items WHERE state = 'waiting'").fetchone():
                state.goal_rounds += 1
                add_round(db, "until", now)
            else:  # A person has been asked, and another round would only ask again.
                return now + (goal.poll or 60)
            save(db, state)
            return inf if is_met else now + (goal.poll or 0)

        self._goal_at = await self._ledger.do(decide, await holds(self._ledger, goal.until), await ops.Now())
