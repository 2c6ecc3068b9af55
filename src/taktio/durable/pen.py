"""What one run has yet to commit."""

from __future__ import annotations

from typing import Any

from taktio.durable.desk import Desk, Job
from taktio.durable.replay import Entry
from taktio.durable.sqlite import tables


class Pen:
    def __init__(self, desk: Desk, serial: int) -> None:
        self.unsaved: dict[int, Entry] = {}
        self.jobs: list[Job] = []
        self._desk = desk
        self._serial = serial

    def mark(self, entry: Entry) -> None:
        self.unsaved[entry.number] = entry

    async def commit(self, *questions: Job) -> Any:
        """Gives the last question's answer."""
        entries, jobs = self.unsaved, self.jobs
        self.unsaved, self.jobs = {}, []
        rows = [tables.row_of(self._serial, entry) for entry in entries.values()]
        try:
            return await self._desk.commit(rows, [*jobs, *questions])
        except BaseException:  # No later row may be saved without these.
            self.unsaved |= entries
            self.jobs[:0] = jobs
            raise

    async def amend(self, entry: Entry) -> None:
        """Save a step that is under way, whatever else is waiting."""
        await self._desk.commit([tables.row_of(self._serial, entry)])
