"""Caps on what a run may spend."""

from __future__ import annotations

from collections.abc import Awaitable
from math import inf
from typing import Any, TypeVar

from msgspec import Struct

from taktio import Op, handle, timeout
from taktio.durable.describe import PASSIVE, kind_of
from taktio.durable.errors import BudgetExceeded
from taktio.durable.metering import metered

T = TypeVar("T")


class Budget(Struct, frozen=True, kw_only=True):
    """The most that a run and its children may spend. `cost` is in dollars. None lifts a cap."""

    steps: int | None = 10_000
    seconds: float | None = 86_400.0
    tokens: int | None = 10_000_000
    cost: float | None = 50.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            cap = getattr(self, name)
            if cap is not None and not (type(cap) in (int, float) and 0 <= cap < inf):
                raise ValueError(f"a budget's {name} must be zero or more, or None for no cap, not {cap!r}")

    async def limit(self, program: Awaitable[T]) -> T:
        """Hold any program, durable or not, to this budget.

        Once a cap is reached, each effect that it asks for raises `BudgetExceeded`.
        """
        ledger = Ledger(self)

        def serve(op: Op[Any]) -> Awaitable[Any]:
            kind = kind_of(type(op))  # type: ignore[arg-type]
            if kind in PASSIVE:
                return op
            ledger.admit(kind)
            return metered(op, ledger)

        own: TimeoutError | None = None
        try:
            async with timeout(self.seconds):
                try:
                    return await handle(program, {Op: serve})
                except TimeoutError as error:
                    own = error
                    raise
        except TimeoutError as error:
            if error is own:
                raise
            raise ledger.exceeded("seconds") from None


class Ledger:
    """What has been spent of a budget. A reply's price is known only afterwards, so one may overshoot."""

    def __init__(self, budget: Budget, run_id: str | None = None) -> None:
        self.budget = budget
        self.steps = self.tokens = 0
        self.cost = 0.0
        self._run_id = run_id

    def admit(self, kind: str) -> None:
        budget = self.budget
        if budget.steps is not None and self.steps >= budget.steps:
            raise self.exceeded("steps")
        if self.tokens or self.cost:
            for limit, spent, cap in ("tokens", self.tokens, budget.tokens), ("cost", self.cost, budget.cost):
                if cap is not None and (spent > cap or (kind == "ask" and spent == cap != 0)):
                    raise self.exceeded(limit)
        self.steps += 1

    def charge(self, tokens: int, cost: float) -> None:
        self.tokens += tokens
        self.cost = round(self.cost + cost, 12)  # Ten charges of 0.1 must make 1.

    async def save(self) -> None:
        pass

    def exceeded(self, limit: str) -> BudgetExceeded:
        who = "the program" if self._run_id is None else f"run {self._run_id!r}"
        error = BudgetExceeded(
            f"{who} has spent its budget of {limit}={getattr(self.budget, limit)}; "
            f"to allow more, give it a larger Budget({limit}=...)",
            self._run_id,
        )
        error.limit = limit
        return error
