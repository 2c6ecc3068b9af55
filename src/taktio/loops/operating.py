"""Running a loop, and what a person does to one from any process. Each change is on disk on return."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from functools import cache
from math import inf
from sqlite3 import Connection
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec

from taktio import Event, Op, durable, ops, race
from taktio.durable.sqlite import notify
from taktio.loops import accounts, intake
from taktio.loops.attempt import AttemptRun
from taktio.loops.commands import log, secret
from taktio.loops.definition import Loop
from taktio.loops.delegation import check_surroundings
from taktio.loops.ledger import (
    LoopLedger,
    StrPath,
    add_round,
    items,
    open_round,
    request_round,
    round_where,
    save,
    state_of,
)
from taktio.loops.records import (
    VERSION,
    AttemptFormat,
    AttemptInput,
    Concern,
    LoopError,
    Receipt,
    Round,
    Spend,
    Status,
    WorkFailed,
    in_words,
)
from taktio.loops.rounds import RoundRunner
from taktio.loops.triggers import RoundPlanner, clocks
from taktio.loops.webhook import WebhookServer

T = TypeVar("T")


def run(
    loop: Loop | StrPath, *, store: StrPath | None = None, dry_run: bool = False, occasion: str | None = None
) -> Op[Round]:
    """A program that plays one round, or finishes one that was left open, and gives its `Round`.

    If another process has the loop, the round is handed to it.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
        dry_run: Only read the intake and say what would be done. It stores no item and calls no agent.
        occasion: A name for this round. However often it is asked for, it is played once.
    """
    return durable.step(play_once, loop, store, dry_run, occasion, idempotent=True)


async def play_once(
    loop: Loop | StrPath, store: StrPath | None, dry_run: bool, occasion: str | None
) -> Round:
    def choose(db: Connection, now: float, is_ours: bool) -> Round:
        if occasion is not None:
            return round_where(db, "occasion = ?", occasion) or add_round(db, "manual", now, occasion)
        if is_ours and (round := open_round(db)):
            round.observed = False
            save(db, round)
            return round
        return request_round(db, "manual", now)

    async def play(runner: RoundRunner) -> Round:
        own = await ledger.do(choose, await ops.Now(), True)
        while round := await ledger.do(open_round):
            if held := await ledger.do(accounts.hold, runner.loop, await ops.Now()):
                own.held = None if own.ended else held[0]
                break
            round, held = await runner.play(round)
            own = round if round.number == own.number else own
            if held:
                break
        await runner.outbox.flush()
        return own

    with closing(LoopLedger(loop, store)) as ledger:
        if dry_run:
            return await _dry_run(ledger)
        if await _claim(ledger):
            return await _with_runner(ledger, play)
        round = await ledger.do(choose, await ops.Now(), False)
        notify(ledger.lock)
        round.held = None if round.ended else "handed to the process that has the loop"
        return round


async def serve(
    loop: Loop | StrPath, *, store: StrPath | None = None, stop: Event | None = None, grace: float = 30.0
) -> None:
    """Play a round for each trigger, until the loop ends or `stop` is set.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
        stop: Once this is set, no more work starts.
        grace: The seconds that work in hand then has to finish. The rest is taken up at the next start.
    """

    async def stay(runner: RoundRunner) -> None:
        async def stop_in_time() -> None:
            await (stop or Event()).wait()
            log(runner.loop, "stopping")
            runner.stopping = True
            runner.wakeup.set()
            await ops.Sleep(grace)

        server = RoundPlanner(runner)
        with ExitStack() as stack:
            tasks = [server.play_rounds(), stop_in_time(), server.watch_store()]
            stack.callback(lambda: [task.close() for task in tasks])
            for hook in filter(None, (trigger.webhook for trigger in runner.loop.triggers)):
                listener = WebhookServer(hook, server.keep_event)
                port = stack.enter_context(listener.socket).getsockname()[1]
                log(runner.loop, f"listening on http://{hook.host}:{port}{hook.path}")
                tasks.append(listener.listen())
            tasks += [server.watch_queue(trigger.poll) for trigger in runner.loop.having("queue")]
            log(runner.loop, "serving")
            await race(*tasks)

    with closing(LoopLedger(loop, store)) as ledger:
        if not ledger.loop.triggers:
            raise LoopError("nothing would wake this loop; add `triggers`, such as `- every: 10m`")
        if not await _claim(ledger):
            raise LoopError(f"another process has the loop {ledger.loop.name}; stop that one first")
        await _with_runner(ledger, stay)


async def _claim(ledger: LoopLedger) -> bool:
    await ops.Call(check_surroundings, ledger.loop)
    if to := ledger.loop.escalation:  # Or nobody would hear that nobody can be called.
        for name in filter(None, (to.webhook_env, to.secret_env)):
            secret(name)
    await ledger.do(state_of)  # It makes the folders.
    return ledger.lock.acquire()


async def _with_runner(ledger: LoopLedger, work: Callable[[RoundRunner], Awaitable[T]]) -> T:
    try:
        with durable.Store(ledger.store) as store:
            runner = RoundRunner(ledger, store)
            await ops.Call(ledger.sign)
            await ledger.do(accounts.follow_clock, ledger.loop, await ops.Now())
            await ledger.do(accounts.recover, ledger, await ops.Now())
            await runner.notice_answers()
            return await work(runner)
    finally:
        ledger.lock.release()


async def _dry_run(ledger: LoopLedger) -> Round:
    loop, round = ledger.loop, Round(trigger="dry run")
    query = "SELECT key, state, data FROM items"
    known = await ledger.do(lambda db: db.execute(query).fetchall()) if ledger.exists() else []
    found = {"the round itself": "{}"} if loop.rounds_are_items else {}
    if loop.intake is not None:
        try:
            listed = await intake.observe(loop, loop.intake)
            found, round.problems = listed.items, listed.problems
        except WorkFailed as error:
            found, round.problems, round.intake_failed = {}, [str(error)], True
    seen = {key for key, _, _ in known}
    fresh = {key: data for key, data in found.items() if key not in seen}
    owed = [*((key, data) for key, state, data in known if state in ("pending", "active")), *fresh.items()]
    round.new, round.left = len(fresh), len(owed)
    with TemporaryDirectory() as scratch:
        for key, data in owed[: loop.budget.run.items]:
            item = msgspec.json.decode(data)
            work = AttemptRun(
                loop, AttemptInput(AttemptFormat(VERSION), "", None, "", scratch, key, item, 1, None, "", "")
            )
            try:
                if loop.classify and loop.classify.agent:
                    round.planned[key] = f"as the agent {loop.classify.agent} classifies it"
                else:
                    label = await work.classify(loop.classify) if loop.classify else None
                    round.planned[key] = str(loop.route(label))
            except Exception as error:
                round.problems.append(f"{key!r} cannot be classified: {in_words(error)}")
    return round


def status(loop: Loop | StrPath, *, store: StrPath | None = None) -> Status:
    """How a loop stands now, and what needs a person.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """

    with closing(LoopLedger(loop, store)) as ledger:
        return ledger.transact(_status, ledger, time.time())


def _status(db: Connection, ledger: LoopLedger, now: float) -> Status:
    """The ledger learns of an attempt only when a runner settles it, so the store is asked for the rest."""
    loop, is_running = ledger.loop, ledger.lock.locked()
    state, concerns, active = accounts.today(db, loop, now), [], []
    counts = Counter(dict(db.execute("SELECT state, count(*) FROM items GROUP BY state")))
    with ExitStack() as stack:
        store = cache(lambda: stack.enter_context(durable.Store(ledger.store)))
        for item in items(db, "state IN ('active', 'waiting', 'escalated') ORDER BY serial"):
            run = None
            with suppress(durable.NotFound):
                run = store().status(item.ticket.run_id) if item.ticket else None
            waits = run.waiting if run and run.status == "parked" else ()
            if item.state == "active" and run:
                state.today.add(Spend(0, run.seconds, run.tokens, run.known_cost))
                state.today.add(item.charged, -1)
            if item.state == "active" and is_running:
                active.append(item.key)
            elif item.state == "escalated" or waits:
                reason = accounts.describe_waits(waits) or item.reason
                answers = accounts.answers_for(ledger, item, waits)
                branch = item.passed.branch if item.passed else None
                concerns.append(Concern(item.key, item.state, reason, answers, branch))
            elif item.state == "active" or item.reason or not run or run.status != "parked":
                counts.update({item.state: -1, "pending": 1})  # It is owed a round.
    held, held_until = accounts.hold(db, loop, now) or (None, 0.0)
    last = round_where(db, "1 ORDER BY number DESC")
    if last and last.ended is None:
        last.left, last.held = counts["pending"] + counts["active"], held
    ticks = [clock.next_round(state.cursors.get(clock.name), now) for clock in clocks(loop)]
    return Status(
        name=loop.name,
        running=is_running,
        held=held,
        items=dict(+counts),
        concerns=concerns,
        today=state.today,
        next_round=max(min(ticks), held_until) if ticks and held_until != inf else None,
        last_round=last,
        unsent=db.execute("SELECT count(*) FROM notices WHERE sent IS NULL").fetchone()[0],
        active=active,
    )


def receipts(loop: Loop | StrPath, key: str | None = None, *, store: StrPath | None = None) -> list[Receipt]:
    """A receipt for each attempt that has ended, oldest first.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        key: Only this item's.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """

    def read(db: Connection) -> list[Receipt]:
        found = db.execute("SELECT body FROM receipts WHERE ?1 IS NULL OR key = ?1 ORDER BY rowid", (key,))
        return [msgspec.json.decode(body, type=Receipt) for (body,) in found]

    with closing(LoopLedger(loop, store)) as ledger:
        return ledger.transact(read)


def pause(loop: Loop | StrPath, *, store: StrPath | None = None) -> None:
    """Start no more attempts. Those in hand finish, and events are still stored.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """
    _operate(loop, store, lambda db, _: save(db, msgspec.structs.replace(state_of(db), paused=True)))


def resume(loop: Loop | StrPath, *, store: StrPath | None = None) -> None:
    """Lift a pause, close the breaker, and let a loop that has ended begin again.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """

    def write(db: Connection, _: LoopLedger) -> None:
        state = state_of(db)
        if state.ended:
            state.rounds = state.goal_rounds = 0
        state.paused, state.ended, state.failures, state.open_until = False, None, 0, 0.0
        save(db, state)

    _operate(loop, store, write)


def retry(
    loop: Loop | StrPath, key: str, *, note: str = "", afresh: bool = False, store: StrPath | None = None
) -> None:
    """Give an item a fresh budget, and queue it again.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        key: The item's key.
        note: What its next attempt is told.
        afresh: Do the work again. Otherwise work that passed and could not be published is only published.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """
    _operate(loop, store, lambda db, ledger: _answer(db, ledger, key, note, afresh))


def dismiss(loop: Loop | StrPath, key: str, *, store: StrPath | None = None) -> None:
    """Leave an item undone. Its key is remembered, so the intake does not bring it back.

    Args:
        loop: A loop's file, or what `load` or `define` gave.
        key: The item's key.
        store: The store's path. By default `$TAKTIO_STORE`, the loop's `state.store`, or `.taktio/runs.db`.
    """
    _operate(loop, store, lambda db, ledger: _answer(db, ledger, key, None, True))


def _answer(db: Connection, ledger: LoopLedger, key: str, note: str | None, afresh: bool) -> None:
    item = next(iter(items(db, "key = ?", key)), None)
    if item is None:
        raise LoopError(f"the loop has no item {key!r}; `taktio loop status` lists those that need you")
    if item.state in ("done", "active"):
        raise LoopError(f"the item {key!r} is {item.state}, so there is nothing to answer")
    accounts.abandon(db, ledger, item, [], time.time())
    item.state, item.wake = ("dismissed", None) if note is None else ("pending", 0.0)
    item.tries, item.spent, item.label, item.fingerprint, item.note = 0, Spend(), None, "", note or ""
    item.passed, item.reason = None if afresh else item.passed, ""
    save(db, item)


def _operate(
    loop: Loop | StrPath, store: StrPath | None, work: Callable[[Connection, LoopLedger], None]
) -> None:
    with closing(LoopLedger(loop, store)) as ledger:
        ledger.transact(work, ledger)
        notify(ledger.lock)
