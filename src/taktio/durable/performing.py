"""Carrying out one step of a run, once its intent is on disk."""

from __future__ import annotations

from asyncio import CancelledError
from typing import TYPE_CHECKING, Any

from taktio import ops
from taktio.core.lowlevel import TaskToken
from taktio.durable.describe import PASSIVE
from taktio.durable.errors import BudgetExceeded, StoreError
from taktio.durable.keys import KEY
from taktio.durable.metering import metered_task
from taktio.durable.replay import Entry
from taktio.observe.observers import on_behalf_of

if TYPE_CHECKING:
    from taktio.durable.driver import Driver


async def perform(driver: Driver, token: TaskToken) -> Any:
    entry = token.job
    if entry.kind in PASSIVE:
        return await (ops.Sleep(max(0.0, entry.due - driver.now())) if entry.kind == "sleep" else token.op)
    driver.unbegun.discard(token)
    if (asker := token.task.context) is not None:
        on_behalf_of(asker)
    KEY.set(driver.run.key(entry))
    return await metered_task(token.op, entry.kind, _StepMeter(driver, entry))


class _StepMeter:
    """Charges a run for what happens inside a step. To halt the step, it cancels it."""

    __slots__ = ("_driver", "_entry")

    def __init__(self, driver: Driver, entry: Entry) -> None:
        self._driver = driver
        self._entry = entry

    def admit(self, kind: str) -> None:
        try:
            self._driver.ledger.admit(kind)
        except BudgetExceeded as exceeded:
            self._driver.stop(exceeded)
            raise CancelledError from None
        self._entry.steps += 1
        self._driver.pen.mark(self._entry)
        self._driver.changed.wake_all()

    def charge(self, tokens: int, cost: float) -> None:
        self._driver.ledger.charge(tokens, cost)
        self._entry.tokens += tokens
        self._entry.cost += cost

    async def save(self) -> None:
        try:
            await self._driver.pen.amend(self._entry)
        except StoreError as error:
            self._driver.stop(error)
            raise CancelledError from None
