"""Caps on what a run may spend, and seeing inside an effect what it does spend.

A handler that forwards an operation no longer sees what that operation awaits. The watcher here
must, so it puts itself back into the chain each time it forwards. One watcher serves all the
budgets in force, which are kept as a stack of frames.
"""

from __future__ import annotations

from collections.abc import Awaitable
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from math import inf
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr

from taktio import Op, handle, timeout
from taktio.core.lowlevel import HANDLERS, Bound, Handlers, Stepper, running
from taktio.durable.describe import PASSIVE, describe, kind_of, spent_by
from taktio.durable.errors import BudgetExceeded
from taktio.durable.operations import SCOPE

T = TypeVar("T")

_USUAL_COST = float("50")  # Known by its identity from a cap that the caller wrote.


class Budget(Struct, frozen=True, kw_only=True):
    """The most that a run and its children may spend. None lifts a cap.

    Attributes:
        steps: Steps, with those inside them. Sleeps, clock readings and approvals do not count.
        seconds: Time in which a process drives the run. Time parked does not count.
        tokens: What model calls report, even those that fail.
        cost: Dollars, 50 by default.
        needs_price: Whether a model call whose price is unknown stops the run, as `cost` cannot then be
            held. By default it does if you gave `cost`.
    """

    steps: int | None = 10_000
    seconds: float | None = 86_400.0
    tokens: int | None = 10_000_000
    cost: float | None = _USUAL_COST
    needs_price: bool | None = None

    def __post_init__(self) -> None:
        if self.needs_price is None:
            force_setattr(self, "needs_price", self.cost is not None and self.cost is not _USUAL_COST)
        for name in ("steps", "seconds", "tokens", "cost"):
            cap = getattr(self, name)
            if cap is not None and not (type(cap) in (int, float) and 0 <= cap < inf):
                raise ValueError(f"a budget's {name} must be zero or more, or None for no cap, not {cap!r}")

    async def limit(self, program: Awaitable[T]) -> T:
        """Hold any program, durable or not, to this budget.

        Once a cap is reached, each effect that it asks for raises `BudgetExceeded`.
        """
        spending = Spending(self)

        def serve(op: Op[Any]) -> Awaitable[Any]:
            kind = kind_of(type(op))  # type: ignore[arg-type]
            if kind in PASSIVE:
                return op
            spending.admit(kind)
            return metered(op, spending)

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
            raise spending.exceeded("seconds") from None


class Spending:
    """What has been spent of a budget. A reply's price is known only afterwards, so one may overshoot."""

    def __init__(self, budget: Budget, run_id: str | None = None) -> None:
        self.budget = budget
        self.steps = self.tokens = 0
        self.cost = 0.0  # Of the calls that had a price.
        self.is_unpriced = False  # Whether a call had none.
        self.lacks_price = False  # Whether that was so though the budget needs one.
        self._run_id = run_id

    def admit(self, kind: str) -> None:
        budget = self.budget
        if budget.steps is not None and self.steps >= budget.steps:
            raise self.exceeded("steps")
        if self.tokens or self.cost:
            if self.lacks_price:
                raise self.exceeded("cost")
            for limit, spent, cap in ("tokens", self.tokens, budget.tokens), ("cost", self.cost, budget.cost):
                if cap is not None and (spent > cap or (kind == "ask" and spent == cap != 0)):
                    raise self.exceeded(limit)
        self.steps += 1

    def charge(self, tokens: int, cost: float | None) -> None:
        self.tokens += tokens
        if cost is not None:
            self.cost = round(self.cost + cost, 12)  # Ten charges of 0.1 must make 1.
        else:
            self.is_unpriced = True
            self.lacks_price |= bool(self.budget.needs_price) and self.budget.cost is not None

    async def save(self) -> None:
        pass

    def exceeded(self, limit: str) -> BudgetExceeded:
        who = "the program" if self._run_id is None else f"run {self._run_id!r}"
        cap = f"its budget of {limit}={getattr(self.budget, limit)}"
        message = f"{who} has spent {cap}; to allow more, give it a larger Budget({limit}=...)"
        if limit == "cost" and self.lacks_price:
            message = (
                f"{who} cannot be held to {cap}, as it called a model whose price is unknown; give the "
                "provider prices=Prices(input=..., output=...), or cap tokens in place of cost, or count "
                "only known prices with Budget(cost=..., needs_price=False)"
            )
        error = BudgetExceeded(message, self._run_id)
        error.limit = limit
        return error


_COUNTED_INSIDE = frozenset({"step", "ask", "tool"})  # A tool that reads 1,000 files is still one step.
_RECORDED_INSIDE = _COUNTED_INSIDE | {"approval", "child"}
_EFFECTS = frozenset({"run", "call", "http"})


class Meter(Protocol):
    def admit(self, kind: str) -> None:
        """Count one more step, or raise to forbid it."""

    def charge(self, tokens: int, cost: float | None) -> None:
        """Count what a model call spent. Its `cost` is None if its price is unknown."""

    async def save(self) -> None:
        """Make the charges so far outlive a crash."""


FRAMES: ContextVar[tuple[tuple[Op[Any], Meter], ...]] = ContextVar("taktio.durable.frames", default=())


def charge(*, tokens: int = 0, cost: float = 0.0) -> None:
    """Count spending that taktio cannot see, such as another client's model call, against the budget.

    Call it inside the step or tool that spent it. Outside a run and a `Budget.limit`, it does nothing.

    Args:
        tokens: How many tokens.
        cost: How many dollars.
    """
    if not (
        type(tokens) is int and 0 <= tokens < 1 << 48 and isinstance(cost, (int, float)) and 0 <= cost < inf
    ):
        raise ValueError(
            f"tokens is a whole number and cost a number, zero or more, not {tokens!r} and {cost!r}"
        )
    if isinstance(running(), Stepper):
        raise RuntimeError("a run's program is replayed, and would charge again; call charge inside a step")
    for _, meter in FRAMES.get():
        meter.charge(tokens, cost)
    if (scope := SCOPE.get()) is not None:
        scope.charge(tokens, cost)


def metered_task(op: Op[T], kind: str, meter: Meter) -> Awaitable[T]:
    """Like `metered`, for the whole of a task, whose context need not be put back afterwards."""
    if kind in ("ask", "run") or HANDLERS.get() is not None or FRAMES.get():
        return metered(op, meter)
    FRAMES.set(((op, meter),))
    HANDLERS.set(LONE_METERING)
    return op.perform()


async def metered(op: Op[T], meter: Meter) -> T:
    """Perform an operation that `meter` has admitted, and charge it for all that is spent within."""
    chain = HANDLERS.get()
    while chain is not None and type(chain) is not _Metering:
        chain = chain.outer
    asks = kind_of(type(op)) == "ask"  # type: ignore[arg-type]
    outcome: Any = None
    try:
        with Bound(FRAMES, (*FRAMES.get(), (op, meter))):
            outcome = await (_watch(op) if chain is None else op)
        return outcome  # type: ignore[no-any-return]
    except Exception as error:
        outcome = error
        raise
    finally:
        if asks:
            meter.charge(*spent_by(outcome))


class _Metering(Handlers):
    __slots__ = ()

    def __init__(self, outer: Handlers | None, counted: Op[Any] | None = None) -> None:
        self._table = {
            Op: _watch if counted is None else lambda op: (_forward if op is counted else _watch)(op)
        }
        self._by_class = {}
        self.outer = outer


async def _watch(op: Any) -> Any:
    kind = kind_of(type(op))  # type: ignore[arg-type]
    if kind == "run":
        op.tether = True
    frames = FRAMES.get()
    outermost = bool(frames) and frames[-1][0] is op
    if (scope := SCOPE.get()) is not None and scope.op is not op:
        if kind in _RECORDED_INSIDE:
            return await scope.perform(op, partial(_proceed, recorder=scope.host))
        if kind in _EFFECTS and not scope.idempotent and not (described := describe(op))[3]:
            outcome = await _proceed(op, is_counted=not outermost)
            scope.effect = described[1]
            return outcome
    if kind in PASSIVE or not (outermost or kind in _COUNTED_INSIDE):
        return await _forward(op)
    return await _proceed(op, is_counted=False)


async def _proceed(op: Any, *, is_counted: bool = True, recorder: Meter | None = None) -> Any:
    """`recorder` is about to keep the outcome, and what was spent with it."""
    kind = kind_of(type(op))  # type: ignore[arg-type]
    meters = [meter for top, meter in FRAMES.get() if top is not op]
    for meter in () if is_counted else meters:
        meter.admit(kind)
    if kind != "ask":
        return await _forward(op)
    try:
        reply = await op  # Unwatched: a provider that asks another would be charged twice.
    except Exception as error:
        await _charge(meters, error, recorder)
        raise
    await _charge(meters, reply, recorder)
    return reply


async def _charge(meters: list[Meter], outcome: Any, recorder: Meter | None) -> None:
    tokens, cost = spent_by(outcome)
    if tokens or cost:
        for meter in meters:
            meter.charge(tokens, cost)
        for meter in meters:
            if meter is not recorder:
                await meter.save()


async def _forward(op: Op[Any]) -> Any:
    outer = HANDLERS.get()
    found = None if outer is None else outer.find(type(op))
    link = _Metering(found[1], op) if found else LONE_METERING if outer is None else _Metering(outer)
    with Bound(HANDLERS, link):
        if found is None:
            return await op.perform()
        result = found[0](op)
        return await result if isawaitable(result) else result


LONE_METERING = _Metering(None)
