"""Workflow code: the ticket for each start of a step, and charging the run for what that start spends."""

from __future__ import annotations

from taktio.durable.budget import Ledger
from taktio.durable.keys import Key
from taktio.durable.replay import Entry
from taktio.temporal.messages import Spent, Ticket


class Tickets:
    def __init__(self, run_id: str, salt: bytes, ledger: Ledger) -> None:
        self.ledger = ledger
        self.era = 0
        self._run_id = run_id
        self._salt = salt
        self._reported: dict[int, Spent] = {}  # By each step's latest start.

    def key(self, entry: Entry) -> str:
        return str(Key(self._salt, self._run_id, entry.origin, entry.label, entry.digest))

    def issue(self, entry: Entry, oldest: int) -> Ticket:
        entry.starts += 1
        self._reported[entry.number] = Spent()
        ledger, key = self.ledger, self.key(entry)
        spent = Spent(ledger.steps, ledger.tokens, ledger.cost)
        return Ticket(
            entry.number, entry.starts, entry.label, entry.digest, key, ledger.budget, spent, oldest, self.era
        )

    def is_open(self, number: int) -> bool:
        return number in self._reported

    def charge(self, entry: Entry, total: Spent) -> None:
        """Reports give running totals, and may come twice or out of order."""
        before = self._reported[entry.number]
        steps, tokens = max(0, total.steps - before.steps), max(0, total.tokens - before.tokens)
        cost = max(0.0, total.cost - before.cost)
        self._reported[entry.number] = Spent(before.steps + steps, before.tokens + tokens, before.cost + cost)
        entry.steps, entry.tokens, entry.cost = entry.steps + steps, entry.tokens + tokens, entry.cost + cost
        self.ledger.steps += steps
        self.ledger.charge(tokens, cost)

    def close(self, entry: Entry, total: Spent) -> None:
        self.charge(entry, total)
        del self._reported[entry.number]
