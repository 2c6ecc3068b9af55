"""A loop's cron and interval triggers, as Temporal Schedules.

Temporal's calendar passes over a time that a clock change skips, fires once or twice at one that it
repeats, and reads days unlike cron. So a Schedule fires whenever the trigger might be due, and the
loop's own clock says whether it is.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count, islice
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec.structs import replace
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleCalendarSpec,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleRange,
    ScheduleSpec,
    ScheduleUpdate,
    ScheduleUpdateInput,
)
from temporalio.service import RPCError, RPCStatusCode

from taktio import loops, ops
from taktio.durable import Budget, StoreError, step
from taktio.loops.triggers import LATE_SECONDS, Clock, Cron, Trigger
from taktio.temporal import messages
from taktio.temporal.remote import first_memo
from taktio.temporal.store import start_of

_DAY = 86_400
_YEARS_AHEAD = 10  # Of clock changes. Each start of a worker renews them.
_INSTANTS_MAX = 250
_UNCAPPED = Budget(steps=None, seconds=None, tokens=None, cost=None)  # A loop has budgets of its own.
_STAMP = len("2000-01-01T00:00:00Z")


async def fire(run_id: str, path: str, cron: str | None, zone: str, missed: str | None) -> Any:
    """The program that a Schedule starts. Temporal ends the run's id with the time of the firing."""
    fired, now = datetime.fromisoformat(run_id[-_STAMP:]).timestamp(), await ops.Now()
    # A firing that was no tick stands for the next, if it has waited for a worker past that.
    due = fired if cron is None else _clock(cron, zone).after(fired - 1)
    if due > max(fired, now) or (missed == "skip" and now - due > LATE_SECONDS):
        return None
    if missed != "all" and await step(_is_behind, path, idempotent=True):
        return await loops.run(path)  # The round that a hold left open stands for this tick too.
    return await loops.run(path, occasion=f"{run_id[:-_STAMP]}{due:.0f}")


def _is_behind(path: str) -> bool:
    last = loops.status(path).last_round
    return last is not None and last.ended is None


def _clock(cron: str, zone: str) -> Clock:
    return Clock(Trigger(cron=Cron(cron)), zone)


async def schedule(client: Client, task_queue: str, host: str, path: str | os.PathLike[str]) -> None:
    """Make or update a Schedule for each timed trigger, and delete those of triggers that are gone."""
    loop, path = loops.load(path), os.path.abspath(path)
    triggers = [trigger for trigger in loop.triggers if trigger.cron or trigger.every]
    for number, trigger in enumerate(triggers, 1):
        id, zone = f"taktio-loop-{loop.name}-{number}", str(trigger.timezone or loop.timezone)
        arguments = path, trigger.cron and str(trigger.cron), zone, trigger.missed
        start = replace(start_of(fire, arguments, _UNCAPPED, host), takes_id=True)
        action = ScheduleActionStartWorkflow(
            messages.WORKFLOW, messages.pack(start), id=id, task_queue=task_queue, memo=first_memo(start)
        )
        wanted = Schedule(action, _spec(trigger, zone), _policy(trigger))
        try:
            await client.create_schedule(id, wanted, trigger_immediately=trigger.cron is None)
        except ScheduleAlreadyRunningError:
            await _update(client, id, wanted, host)
    for number in count(len(triggers) + 1):
        try:
            await client.get_schedule_handle(f"taktio-loop-{loop.name}-{number}").delete()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            break
    if not triggers:
        raise ValueError(f"{path} has no `cron` or `every` trigger to make a Schedule of; add one")


async def _update(client: Client, id: str, wanted: Schedule, host: str) -> None:
    def update(present: ScheduleUpdateInput) -> ScheduleUpdate:
        existing: Any = present.description.schedule
        if (owner := messages.unpack(existing.action.args[0].data, messages.Start).host) != host:
            raise StoreError(
                f"the rounds of {id} are done on {owner}, which has the loop's memory; to move them, "
                f"copy its .taktio folder here, and run `temporal schedule delete --schedule-id {id}`"
            )
        wanted.state = existing.state  # One that was paused stays so.
        return ScheduleUpdate(wanted)

    await client.get_schedule_handle(id).update(update)


def _policy(trigger: Trigger) -> SchedulePolicy:
    """While no worker is up the first missed round waits for one, and the rest overlap it."""
    overlap = ScheduleOverlapPolicy.BUFFER_ALL if trigger.missed == "all" else ScheduleOverlapPolicy.SKIP
    window = timedelta(seconds=LATE_SECONDS) if trigger.missed == "skip" else timedelta(days=365)
    return SchedulePolicy(overlap=overlap, catchup_window=window)


def _spec(trigger: Trigger, zone: str) -> ScheduleSpec:
    if trigger.cron is None:
        every = timedelta(seconds=max(1, round(trigger.every or 0)))  # Temporal counts in whole seconds.
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(every)])
    # An interval counts from the epoch, so one as long as a timestamp names that instant, in no time zone.
    ticks = islice(_ticks_at_changes(trigger.cron, zone), _INSTANTS_MAX)
    instants = [ScheduleIntervalSpec(timedelta(seconds=tick)) for tick in ticks]
    return ScheduleSpec(calendars=[_calendar(trigger.cron)], intervals=instants, time_zone_name=zone)


def _calendar(cron: str) -> ScheduleCalendarSpec:
    parsed: Any = CronSim(cron, datetime.now())
    days, weekdays = range(1, 32), range(7)
    if parsed.day_and and all(type(day) is int and day > 0 for day in parsed.days):
        days = parsed.days
    if parsed.day_and and all(type(day) is int for day in parsed.weekdays):
        weekdays = {day % 7 for day in parsed.weekdays}  # type: ignore[assignment]
    return ScheduleCalendarSpec(
        minute=_ranges(*parsed.minutes),
        hour=_ranges(*parsed.hours),
        day_of_month=_ranges(*days),
        month=_ranges(*parsed.months),
        day_of_week=_ranges(*weekdays),
    )


def _ticks_at_changes(cron: str, zone: str) -> Iterator[float]:
    """The trigger's ticks as the clocks go forward, and in both passes of the time that they repeat."""
    clock, local, now = _clock(cron, zone), ZoneInfo(zone), int(time.time())

    def offset(moment: int) -> float:
        return (datetime.fromtimestamp(moment, local).utcoffset() or timedelta()).total_seconds()

    for day in range(now - now % _DAY, now + _YEARS_AHEAD * 365 * _DAY, _DAY):
        if shift := offset(day) - offset(day + _DAY):
            change = next(at for at in range(day, day + _DAY + 1, 900) if offset(at) != offset(day))
            tick = change - max(shift, 0) - 1
            while (tick := clock.after(tick)) < change + max(shift, 1):
                yield tick


def _ranges(*values: int) -> list[ScheduleRange]:
    return [ScheduleRange(value) for value in sorted(values)]
