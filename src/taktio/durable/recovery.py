"""Deciding what becomes of each step that a run's last owner left open."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Callable

from taktio.durable.driver import Driver
from taktio.durable.errors import OutcomeUnknown
from taktio.durable.replay import Entry


async def pick_up(
    driver: Driver, spares: list[tuple[int, Entry]], catches: Callable[[OutcomeUnknown], bool]
) -> None:
    replay = driver.replay
    for rowid, spare in spares:
        driver.spares.setdefault((spare.branch, spare.label, spare.digest), []).append((rowid, spare))
    fresh = set(replay.fresh)
    left = [token for token in replay.open.values() if token not in fresh]
    replay.withdrawn = [token for token in replay.withdrawn if token in fresh]
    for token in left:
        if token.job.kind == "approval" and token.cancellation is None:
            driver.held.add(token)
    verdicts = await driver.news()
    overdue = []
    for token in left:
        entry, verdict = token.job, verdicts.get(token.job.number)
        if token.cancellation is not None:
            driver.conclude(entry, None, CancelledError())
        elif verdict is not None and verdict.verdict != "retry":
            overdue.append((verdict.at, entry.number))
        elif entry.kind == "sleep" and entry.due <= driver.now():
            overdue.append((entry.due, entry.number))
        elif entry.starts and not entry.idempotent and verdict is None:
            driver.doubt(entry, catches)
        elif entry.kind != "approval":
            driver.queued[token] = None
    if driver.halt is not None:
        return  # Or a timeout could cancel a step whose outcome nobody has settled.
    for _, number in sorted(overdue):  # In the order in which a waiting process would have had them.
        if number in verdicts:
            driver.obey(replay.open[number], verdicts[number])
        else:
            driver.conclude(replay.open[number].job, None, None)
