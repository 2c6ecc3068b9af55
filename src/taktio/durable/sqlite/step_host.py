"""What a step's journal needs of the run that it is in."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Sequence
from functools import partial
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct

from taktio import ops
from taktio.durable.errors import BudgetExceeded, StoreError
from taktio.durable.operations import SCOPE
from taktio.durable.records import StepRecord
from taktio.durable.run.journal import Journal
from taktio.durable.run.recall import NestedRecord
from taktio.durable.sqlite import nested
from taktio.durable.sqlite.commits import Commit
from taktio.ops.lowlevel import FileCall, Start

if TYPE_CHECKING:
    from taktio.durable.sqlite.driver import SqliteDriver

_opening = Lock()


def start_of(call: ops.Call[Any]) -> Start | None:
    """For a call that is the whole of a step, or of a tool that is a plain function."""
    if (scope := SCOPE.get()) is None:
        return None
    function = getattr(getattr(scope.op, "tool", None), "function", None)
    is_tool = isinstance(call.function, partial) and call.function.func is function
    return scope.new_start() if is_tool or scope.op is call else None


class SqliteStepHost(Struct, eq=False):
    """Charges a run for what happens inside a step, and keeps that. To halt the step, it cancels it."""

    driver: SqliteDriver
    _entry: StepRecord
    thread: int
    records: Sequence[NestedRecord] = ()
    loaded: float = 0.0
    is_cancelled: bool = False
    opened: Journal | None = None

    @property
    def is_paused(self) -> bool:
        return self.driver.served.is_paused

    @property
    def is_over(self) -> bool:
        return self.driver.inside.get(self._entry.number) is not self

    def journal(self) -> Journal:
        if self.opened is None:
            driver, entry = self.driver, self._entry
            with _opening:
                if self.opened is None:
                    names = driver.run.id, entry.number, entry.attempt
                    fetch = partial(driver.database.read, nested.value, driver.run.serial, entry)
                    codec = driver.machine.replay.codec
                    journal = Journal(self, *names, codec, self.records, self.loaded, fetch)
                    journal.is_over = self.is_over
                    if driver.is_closing:
                        journal.close()
                    self.opened = journal
        return self.opened

    def now(self) -> float:
        return self.driver.now()

    def patch(self, name: str) -> bool | None:
        return self.driver.machine.replay.patches.get(name)

    def encode(self, value: Any) -> bytes:
        return self.driver.machine.replay.codec.encode(value)

    @property
    def is_synced(self) -> bool:
        return self.driver.database.is_synced

    async def keep(self, records: list[NestedRecord], is_synced: bool) -> None:
        committer, job = (
            self.driver.committer,
            partial(nested.save, self.driver.run.serial, self._entry, records),
        )
        if not is_synced:
            committer.sync_soon()
        await Commit(committer, (), [job], nested.size_of(records), is_synced)

    def keep_blocking(self, records: list[NestedRecord]) -> None:
        self.driver.database.write(partial(nested.save, self.driver.run.serial, self._entry, records))

    def interrupt(self) -> None:
        if get_ident() == self.thread:
            self.driver.notify()
        else:
            self.driver.notify_threadsafe()

    def admit(self, kind: str) -> None:
        try:
            self.driver.machine.spending.admit(kind)
        except BudgetExceeded as exceeded:
            self._halt_run(exceeded)
        self._entry.steps += 1

    def charge(self, tokens: int, cost: float | None) -> None:
        self.driver.machine.spending.charge(tokens, cost)
        self._entry.charge(tokens, cost)

    async def save(self) -> None:
        try:
            await (self.keep([], False) if get_ident() == self.thread else FileCall(self.keep_blocking, []))
        except StoreError as error:
            self._halt_run(error)

    def _halt_run(self, reason: Exception) -> NoReturn:
        machine = self.driver.machine
        machine.halt = machine.halt or reason
        self.interrupt()
        raise CancelledError from None
