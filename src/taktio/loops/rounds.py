"""Playing a round: observe, then an attempt at each item that is owed one.

The journal says how far an attempt got, and the ledger which attempt an item is at. A ticket is stored
before its run starts and dropped with its receipt, so after a crash the same run is taken up again.
"""

from __future__ import annotations

import os
from asyncio import CancelledError
from contextlib import suppress
from functools import partial
from math import inf
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from taktio import Event, TaskGroup, durable, ops, shield, timeout
from taktio._guard import redact
from taktio._project import repair_worktree
from taktio.loops import accounts, workspace
from taktio.loops.accounts import Hold, stamp
from taktio.loops.attempt import IN_FORCE, attempt
from taktio.loops.goal import holds
from taktio.loops.intake import observe
from taktio.loops.ledger import LoopLedger, add_item, forget, items, rounds, save, state_of, text
from taktio.loops.notices import Outbox, command_line, post
from taktio.loops.records import (
    AttemptInput,
    AttemptResult,
    Finding,
    Item,
    Round,
    Spend,
    WorkFailed,
    in_words,
)

_PROBLEMS_KEPT = 100
_STAGES = "classify", "action", "gate", "publish"  # The steps of an attempt that run the loop's own code.
_NAP_SECONDS = 300.0  # Timers stand still while a machine sleeps, and schedules do not.


class Wakeup:
    """Says that something may have changed. It has one listener."""

    def __init__(self) -> None:
        self._event = Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, until: float = inf) -> None:
        """Ends early if the clock is set back, for `until` is then out of date."""
        before = -inf
        while not self._event.is_set() and before <= (now := await ops.Now()) < until:
            left = until - now
            before = now + min(left, _NAP_SECONDS) - 1
            with suppress(TimeoutError):
                async with timeout(None if left == inf else min(left + 1e-6, _NAP_SECONDS)):
                    await self._event.wait()
        self._event = Event()


class RoundRunner:
    """Works for a loop whose lock this process holds."""

    def __init__(self, ledger: LoopLedger, store: durable.Store) -> None:
        self.loop, self.ledger, self.store = ledger.loop, ledger, store
        self.wakeup, self.outbox = Wakeup(), Outbox(ledger)
        self.stopping = False
        self._tidy_at = 0.0

    async def play(self, round: Round) -> tuple[Round, Hold | None]:
        await self.ledger.do(accounts.follow_clock, self.loop, await ops.Now())
        if not round.observed:
            await self._observe(round)
        lent: dict[int, Spend] = {}
        async with TaskGroup() as group:
            while True:
                taken: Any = None
                was_idle = not lent
                if self.stopping:
                    taken = "the process was asked to stop", inf
                elif len(lent) < self.loop.budget.concurrency:
                    taken = await self.ledger.do(
                        accounts.take, self.ledger, round.number, await ops.Now(), [*lent.values()]
                    )
                if taken and isinstance(taken[0], Item):
                    lent[taken[0].serial] = taken[1]
                    group.create_task(self._work(round.number, taken[0], lent))
                elif was_idle:
                    break
                else:
                    await self.wakeup.wait()
                    await self.outbox.flush()
        goal_met = (
            not taken and self.loop.exit.when is not None and await holds(self.ledger, self.loop.exit.when)
        )
        round = await self.ledger.do(self._close, round.number, taken, goal_met, await ops.Now())
        await self.outbox.flush()
        await self._tidy()
        return round, taken

    async def notice_answers(self, where: str = "1", *values: Any) -> None:
        """Wake the items whose question has been answered."""

        def look(db: Connection, now: float) -> None:
            for item in items(db, f"state = 'waiting' AND {where}", *values):
                with suppress(durable.NotFound):
                    info = self.store.status(item.ticket.run_id if item.ticket else "")
                    if (
                        info.status not in ("parked", "ready")
                        or accounts.describe_waits(info.waiting) != item.reason
                    ):
                        item.wake = now
                        save(db, item)

        await self.ledger.do(look, await ops.Now())

    async def _observe(self, round: Round) -> None:
        loop, found, problems, failed = self.loop, dict[str, str](), list[str](), False
        listed = None
        due, looks = stamp(round.due, loop.timezone), round.trigger not in ("follow-up", "backlog")
        if looks and loop.rounds_are_items:
            found[f"round-{round.number}"] = text({"trigger": round.trigger, "due": due})
        elif looks and loop.intake is not None:
            try:
                listed = await observe(loop, loop.intake)
                found, problems = listed.items, listed.problems
            except WorkFailed as error:
                problems, failed = [str(error)], True

        def store(db: Connection, now: float) -> None:
            if not db.execute("SELECT 1 FROM items").fetchone():
                self.ledger.refuse_repeats(found)
            if listed and loop.pull_requests:
                accounts.match_intake(db, self.ledger, found, listed.bad_places, now)
            round.new += sum(add_item(db, key, data) for key, data in found.items())
            round.observed, round.intake_failed = True, failed
            round.problems = [redact(problem) for problem in problems[:_PROBLEMS_KEPT]]
            if len(problems) > _PROBLEMS_KEPT:
                round.problems.append(f"and {len(problems) - _PROBLEMS_KEPT} more rows")
            if problems:
                evidence, answers = "\n".join(round.problems), [command_line(self.ledger, "run")]
                reason = "the intake cannot be read" if failed else "rows of the intake were left out"
                post(db, loop, due[:10] + evidence, "intake", reason, answers, evidence=evidence)
            save(db, round)

        await self.ledger.do(store, await ops.Now())

    async def _work(self, number: int, item: Item, lent: dict[int, Spend]) -> None:
        ticket, cap = item.ticket, replace(item.charged)
        cap.add(lent[item.serial])
        budget = durable.Budget(
            seconds=cap.time, tokens=cap.tokens, cost=cap.cost, needs_price=self.loop.needs_cost
        )
        assert ticket is not None
        end: AttemptResult | durable.Parked | None = None
        try:
            IN_FORCE.set((self.loop, here := self.ledger.located(ticket)))
            if here.scratch != ticket.scratch or ticket.passed:
                await ops.Call(repair_worktree, self.loop.directory, f"{here.scratch}/tree")
            if item.charged != Spend():
                await ops.Call(self._reopen, ticket.run_id, budget)
            end = await self.store.run(ticket.run_id, attempt, ticket, budget=budget)
            item.was_stopped = False
        except durable.Parked as parked:
            was_stopped, item.was_stopped = item.was_stopped, False
            if not await ops.Call(self._ask_again, ticket, parked.waiting, was_stopped):
                end = parked
        except CancelledError:
            item.was_stopped = True
            raise
        except durable.AlreadyRunning as busy:  # Under `taktio resume`.
            end = durable.Parked(str(busy))
            end.wake_at = await ops.Now() + 30
        except durable.BudgetExceeded as exceeded:
            if exceeded.limit in ("steps", "seconds") or exceeded.run_id != ticket.run_id:
                end = AttemptResult(
                    "referred", [Finding("budget", False, f"the item's budget of {exceeded.limit} is spent")]
                )
        except durable.StoreError:
            raise
        except Exception as error:
            end = AttemptResult("referred", [Finding("run", False, in_words(error))])
        finally:
            await shield(self._settle(number, item, end))
            del lent[item.serial]
            self.wakeup.set()

    def _ask_again(self, ticket: AttemptInput, waits: tuple[durable.Wait, ...], was_stopped: bool) -> bool:
        """Repeat the calls that were cut short, if the loop allows that for all of them."""
        if not waits or any(wait.kind != "unknown" or wait.run_id != ticket.run_id for wait in waits):
            return False
        steps = {step.number: step for step in self.store.history(ticket.run_id)}
        actions = [route.action for route in self.loop.all_routes() if route.action]
        is_once = any(
            each.idempotent is False or (each.python and not each.is_one_effect) for each in actions
        )
        is_past_gates = ticket.passed or any(step.label.startswith("gate ") for step in steps.values())
        # A maker that a restart cut short would run again after a failure just the same.
        goes_on = was_stopped and not (is_once or is_past_gates or self.loop.budget.item.attempts == 1)

        def may_repeat(wait: durable.Wait) -> bool:
            step = steps[wait.step]
            if wait.nested and step.label.partition(" ")[0] in _STAGES:
                return True  # Only a stage that may run again gets as far as the calls inside it.
            return goes_on and step.kind in ("ask", "tool")

        if not all(map(may_repeat, waits)):
            return False
        for wait in waits:
            self.store.resolve(wait.run_id, wait.id, retry=True, by="taktio", note="the loop was restarted")
        return True

    def _reopen(self, run_id: str, budget: durable.Budget) -> None:
        with suppress(durable.NotFound, durable.AlreadyRunning):
            if self.store.status(run_id).status == "over_budget":
                self.store.reopen(run_id, budget=budget)

    async def _settle(self, number: int, item: Item, end: AttemptResult | durable.Parked | None) -> None:
        ticket, total = item.ticket, item.charged
        assert ticket is not None
        here = self.ledger.located(ticket)
        with suppress(durable.NotFound):
            info = await ops.Call(self.store.status, ticket.run_id)
            total = Spend(0, info.seconds, info.tokens, info.known_cost)
        await self.ledger.do(accounts.settle, self.ledger, number, item, total, end, await ops.Now())
        if item.ticket is None and item.passed is None:
            await workspace.clear(self.loop, here.scratch)
        elif isinstance(end, durable.Parked) and end.waiting:  # The answer may have come already.
            await self.notice_answers("serial = ?", item.serial)

    def _close(self, db: Connection, number: int, held: Hold | None, goal_met: bool, now: float) -> Round:
        loop, state, (round,) = self.loop, state_of(db), rounds(db, "number = ?", number)
        round.held = held[0] if held else None
        round.left = db.execute("SELECT count(*) FROM items WHERE state = 'pending'").fetchone()[0]
        if not held or (state.ended and not round.left):
            round.ended = now
            state.rounds += round.trigger != "follow-up"
            if goal_met or state.rounds >= (loop.exit.rounds or inf):
                state.ended = state.ended or (
                    "its exit condition holds" if goal_met else f"it has done {state.rounds} rounds"
                )
            caps = loop.budget.run
            is_spent = accounts.reached(caps, round.spent) or round.spent.items >= (caps.items or inf)
            if is_spent and (loop.having("cron") or loop.having("every")):  # Or the cap would mean nothing.
                db.execute("UPDATE items SET wake = NULL WHERE state = 'pending' AND wake <= ?", (now,))
        save(db, round, state)
        return round

    async def _tidy(self) -> None:
        loop, work, now = self.loop, self.ledger.folder / "work", await ops.Now()
        if now < self._tidy_at < now + 86_401:
            return
        self._tidy_at = now + min(86_400, loop.state.keep)
        await self.ledger.do(forget, now - loop.state.keep)
        unfinished = await self.ledger.do(
            items, "state IN ('pending', 'waiting', 'escalated') AND body != '{}'"
        )
        in_use = {os.path.basename(item.ticket.scratch) for item in unfinished if item.ticket}
        in_use |= {item.scratch for item in unfinished if item.passed}
        for name in os.listdir(work) if work.exists() else ():
            if name not in in_use:
                await workspace.clear(loop, f"{work}/{name}")
        await ops.Call(self._prune, {item.ticket.run_id for item in unfinished if item.ticket})

    def _prune(self, needed: set[str]) -> None:
        """A run that a ticket names may have ended. Were it pruned, its effects would be repeated."""
        prune = partial(self.store.prune, older_than=self.loop.state.keep, prefix=f"{self.loop.name}.")
        if needed.isdisjoint(prune(dry_run=True)):
            prune()
