"""When cron and interval triggers come due. No clock is read here."""

from __future__ import annotations

from datetime import datetime, time, timedelta
from math import floor, inf
from zoneinfo import ZoneInfo

from cronsim import CronSim

from taktio.loops.definition import Loop, Trigger

LATE_SECONDS = 60.0  # A tick that is later than this was missed, as when the machine slept.


class Clock:
    """A cron or interval trigger. Its cursor is the last tick that was fired or passed over."""

    def __init__(self, trigger: Trigger, zone: str) -> None:
        self._cron, self._every = trigger.cron, trigger.every or 0.0
        self._zone = ZoneInfo(trigger.timezone or zone)
        self._missed = trigger.missed or "once"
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
        if (due := self.after(cursor)) > now:
            return cursor, False
        if self._missed == "all":
            return due, True
        due = self._latest(due, now)
        return due, self._missed == "once" or due >= max(free_since, now - LATE_SECONDS)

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


def next_midnight(now: float, zone: str) -> float:
    local = datetime.fromtimestamp(now, ZoneInfo(zone))
    return datetime.combine(local.date() + timedelta(days=1), time(), local.tzinfo).timestamp()


def stamp(moment: float, zone: str) -> str:
    return datetime.fromtimestamp(moment, ZoneInfo(zone)).isoformat(timespec="seconds")
