"""The transactions of a round: which item is next, what it may spend, and what became of it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Container
from contextlib import suppress
from datetime import datetime, time, timedelta
from hashlib import sha256
from math import ceil, inf
from sqlite3 import Connection
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from taktio._guard import redact
from taktio._project import safe_name
from taktio.durable import NotFound, Parked, Store, Wait
from taktio.loops.commands import clip, log
from taktio.loops.definition import Caps, ItemCaps, Loop
from taktio.loops.ledger import LoopLedger, items, open_round, rounds, save, state_of, text
from taktio.loops.notices import command_line, post
from taktio.loops.records import (
    VERSION,
    AttemptFormat,
    AttemptInput,
    AttemptResult,
    Finding,
    Item,
    LoopState,
    Receipt,
    Round,
    Spend,
    State,
)

_CRASHES_MAX = 5
# What differs between two tellings of one failure: times, durations, addresses and temporary names.
_NOISE = re.compile(
    r"\d\d:\d\d:\d\d[.,\d]*|\b\d+(\.\d+)? ?(ms|s|seconds)\b|0x[0-9a-f]{6,}|/tmp/tmp\w+|pytest-\d+"
)
_GONE = "it no longer stands"
_ENDINGS: dict[str, State] = {"passed": "done", "skipped": "skipped", "denied": "dismissed"}
Hold = tuple[str, float]  # Why no work starts, and until when.


def today(db: Connection, loop: Loop, now: float) -> LoopState:
    state = state_of(db)
    if now >= state.day_ends:
        state.today, state.day_ends = Spend(), next_midnight(now, loop.timezone)
    return state


def hold(db: Connection, loop: Loop, now: float) -> Hold | None:
    state = today(db, loop, now)
    if state.paused or state.ended:
        return state.ended or "paused", inf
    if now < state.open_until:
        return f"the breaker is open after {state.failures} failed items in a row", state.open_until
    if cap := reached(loop.budget.day, state.today):
        return f"the day's budget of {cap} is spent", state.day_ends
    return None


def reached(caps: Caps | ItemCaps, spent: Spend) -> str | None:
    names = "time", "tokens", "cost"
    return next((name for name in names if getattr(spent, name) >= (getattr(caps, name) or inf)), None)


def follow_clock(db: Connection, loop: Loop, now: float) -> None:
    """Times that were stored before the clock was set back must not hold work until it gets there again."""
    state, caps = state_of(db), loop.budget
    day_ends = min(state.day_ends, next_midnight(now, loop.timezone))
    limits = day_ends, min(state.open_until, now + caps.breaker.cooldown)
    if limits != (state.day_ends, state.open_until):
        state.day_ends, state.open_until = limits
        save(db, state)
    latest = now + (caps.item.delay or 0)
    db.execute("UPDATE items SET wake = ?1 WHERE state = 'pending' AND wake > ?1", (latest,))


def match_intake(
    db: Connection, ledger: LoopLedger, listed: Container[str], unread: Container[str], now: float
) -> None:
    """Drop the items of pull requests that no longer need them, and take back those that return."""
    for item in items(db, "state IN ('pending', 'waiting', 'escalated') OR body LIKE ?", f'%"{_GONE}"%'):
        if f"#{item.key.partition('@')[0]}" in unread:
            continue
        is_publishing = item.passed or (item.ticket and item.state == "pending")  # It may be half done.
        if item.state == "skipped" and item.key in listed:
            item.state, item.reason, item.tries, item.fingerprint = "pending", "", 0, ""
        elif item.state not in ("skipped", "dismissed") and item.key not in listed and not is_publishing:
            abandon(db, ledger, item, [Finding("recheck", True, _GONE)], now)
            item.state, item.wake, item.reason = "skipped", None, _GONE
        else:
            continue
        save(db, item)


def recover(db: Connection, ledger: LoopLedger, now: float) -> None:
    """Take back what a dead process was doing."""
    for item in items(db, "state = 'active'"):
        item.state, item.wake, item.crashes = "pending", now, item.crashes + 1
        if item.crashes >= _CRASHES_MAX:
            reason = f"the process died {item.crashes} times during this attempt"
            abandon(db, ledger, item, [Finding("run", False, reason)], now)
            _escalate(db, ledger, item, reason, state := state_of(db))
            save(db, state)
            if round := open_round(db):
                round.escalated += 1
                save(db, round)
        save(db, item)


def abandon(db: Connection, ledger: LoopLedger, item: Item, evidence: list[Finding], now: float) -> None:
    """End an attempt for good, so that nobody resumes it beside the next."""
    if item.ticket is not None:
        with Store(ledger.store) as store, suppress(NotFound):
            store.stop(item.ticket.run_id)
        _write_receipt(db, item, AttemptResult("abandoned", evidence), now)


def take(
    db: Connection, ledger: LoopLedger, number: int, now: float, lent: list[Spend]
) -> tuple[Item, Spend] | Hold | None:
    """The next item, and its share of what the round and the day have left beyond the shares `lent`."""
    loop, caps = ledger.loop, ledger.loop.budget
    state, (round,) = today(db, loop, now), rounds(db, "number = ?", number)
    if held := hold(db, loop, now):
        return held
    room = {
        name: min(
            (getattr(cap, name) or inf) - getattr(spent, name)
            for cap, spent in ((caps.run, round.spent), (caps.day, state.today))
        )
        - sum(getattr(share, name) for share in lent)
        for name in ("tokens", "cost")
    }
    if reached(caps.run, round.spent) or min(room.values()) <= 0:
        return None
    round_is_full = round.spent.items >= (caps.run.items or inf)
    day_is_full = state.today.items >= (caps.day.items or inf)
    if (item := _next(db, round, now, begun=round_is_full or day_is_full)) is None:
        if day_is_full and not round_is_full and _next(db, round, now, begun=False):
            return "the day's budget of items is spent", state.day_ends
        return None
    if item.tries == 0:
        round.spent.items += 1
        state.today.items += 1
    if item.ticket is None:
        item.attempts, item.tries, item.crashes, item.charged = item.attempts + 1, item.tries + 1, 0, Spend()
        run_id = f"{loop.name}.{safe_name(item.key, 24)}-{item.serial}.{item.attempts}"
        scratch, data = f"{ledger.folder}/work/{item.serial}.{item.attempts}", _data(db, item)
        scratch = f"{ledger.folder}/work/{item.scratch}" if item.passed else scratch
        past = item.attempts, item.label, item.failure, item.note, item.passed
        item.ticket = AttemptInput(
            AttemptFormat(VERSION), run_id, loop.file, ledger.store, scratch, item.key, data, *past
        )
    item.state, item.wake = "active", None
    save(db, item, round, state)
    free = caps.concurrency - len(lent)
    return item, Spend(
        time=max(0.0, caps.item.time - item.spent.time),
        tokens=max(0, ceil(min(caps.item.tokens - item.spent.tokens, room["tokens"] / free))),
        cost=max(0.0, min(caps.item.cost - item.spent.cost, max(room["cost"] / free, 1e-9))),
    )


def settle(
    db: Connection,
    ledger: LoopLedger,
    number: int,
    item: Item,
    total: Spend,
    end: AttemptResult | Parked | None,
    now: float,
) -> None:
    """Charge what the run has spent since it was last charged. An `end` of None means that it will go on."""
    loop = ledger.loop
    state, (round,) = today(db, loop, now), rounds(db, "number = ?", number)
    for account in item.spent, round.spent, state.today:
        account.add(total)
        account.add(item.charged, -1)
    item.charged = total
    if end is None and (cap := reached(loop.budget.item, item.spent)):
        end = AttemptResult("referred", [Finding("budget", False, f"the item's budget of {cap} is spent")])
    if end is None:
        item.state, item.wake = "pending", now
    elif isinstance(end, AttemptResult):
        _conclude(db, ledger, item, end, state, now)
        round.branches |= {item.key: end.branch} if end.branch and len(round.branches) < 1000 else {}
    else:
        _park(db, ledger, item, end.waiting)
        item.state, item.wake = "waiting", end.wake_at
    tally = "skipped" if item.state == "dismissed" else item.state
    if tally != "pending":
        setattr(round, tally, getattr(round, tally) + 1)
    if cap := reached(loop.budget.day, state.today):
        reason = f"the day's budget of {cap} is spent"
        post(db, loop, str(state.day_ends), "budget", reason, [command_line(ledger, "status")])
    save(db, item, round, state)


def _write_receipt(db: Connection, item: Item, outcome: AttemptResult, now: float) -> None:
    ticket, spent, item.ticket = item.ticket, item.charged, None
    assert ticket is not None
    output = outcome.output if isinstance(outcome.output, str) else text(outcome.output)
    evidence = [Finding(f.name, f.passed, redact(f.evidence)) for f in outcome.evidence]
    evidence += [Finding("diff", True, redact(clip(outcome.diff)))] if outcome.diff else []
    receipt = Receipt(
        item.key,
        ticket.number,
        ticket.run_id,
        ticket.item,
        outcome.label,
        clip(redact(output)),
        evidence,
        outcome.verdict,
        outcome.branch,
        spent.time,
        spent.tokens,
        spent.cost,
        now,
    )
    db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (item.key, now, redact(text(receipt))))


def _escalate(db: Connection, ledger: LoopLedger, item: Item, reason: str, state: LoopState) -> None:
    item.state, item.wake, item.reason = "escalated", None, reason
    about = {"key": item.key, "evidence": item.failure, "item": _data(db, item)}
    about |= {"branch": item.passed.branch} if item.passed and item.passed.branch else {}
    post(db, ledger.loop, f"{item.key} {item.attempts}", "failed", reason, answers_for(ledger, item), **about)
    if ledger.loop.exit.on_escalation:
        state.ended = f"stopped at the escalation of {item.key!r}"


def _data(db: Connection, item: Item) -> Any:
    (data,) = db.execute("SELECT data FROM items WHERE serial = ?", (item.serial,)).fetchone()
    return msgspec.json.decode(data)


def answers_for(ledger: LoopLedger, item: Item, waits: tuple[Wait, ...] = ()) -> list[str]:
    """The commands that answer these waits, or with none an escalation."""
    return [
        shlex.join(["taktio", *verb.split(), "--store", ledger.store, wait.run_id, wait.id])
        for wait in waits
        for verb in (
            ("approve", "deny") if wait.kind == "approval" else ("resolve --done", "resolve --retry")
        )
    ] or [command_line(ledger, verb, item.key) for verb in ("retry", "dismiss")]


def describe_waits(waits: tuple[Wait, ...]) -> str:
    return "\n".join(
        wait.text
        if wait.kind == "approval"
        else f"step {wait.step} ({wait.text}) was cut short, and may have had its effect"
        for wait in waits
    )


def _next(db: Connection, round: Round, now: float, *, begun: bool) -> Item | None:
    found = items(db, "wake <= ? AND begun >= ? ORDER BY wake, serial LIMIT 1", now, begun)
    if not found and round.trigger != "follow-up":
        found = items(db, "state = 'pending' AND wake IS NULL AND begun >= ? ORDER BY serial LIMIT 1", begun)
    return found[0] if found else None


def _park(db: Connection, ledger: LoopLedger, item: Item, waits: tuple[Wait, ...]) -> None:
    item.reason = describe_waits(waits)
    for wait in waits:
        answers = answers_for(ledger, item, (wait,))
        occasion = f"{wait.run_id} {wait.step} {wait.kind == 'unknown' and item.charged.time}"
        about = {"key": item.key, "evidence": item.failure, "item": item.ticket and item.ticket.item}
        post(db, ledger.loop, occasion, wait.kind, describe_waits((wait,)), answers, **about)


def _conclude(
    db: Connection, ledger: LoopLedger, item: Item, outcome: AttemptResult, state: LoopState, now: float
) -> None:
    loop, caps = ledger.loop, ledger.loop.budget
    scratch = ledger.located(item.ticket).scratch if item.ticket else ""
    _write_receipt(db, item, outcome, now)
    where = f", on the branch {outcome.branch}" if outcome.branch else ""
    log(loop, f"{item.key!r}: attempt {item.attempts} {outcome.verdict}{where}")
    item.label, item.passed = outcome.label, None
    if outcome.has_passed and outcome.verdict == "referred":
        evidence = [f for f in outcome.evidence if f.passed and f.name != "approval"]
        kept = replace(
            outcome,
            evidence=evidence,
            output=redact(outcome.output) if isinstance(outcome.output, str) else outcome.output,
        )
        item.passed = msgspec.json.decode(redact(text(kept)), type=AttemptResult)
        item.scratch = os.path.basename(scratch)
    if outcome.verdict == "skipped" and loop.pull_requests and outcome.evidence[-1].name != "route":
        item.reason = _GONE
    if outcome.verdict in _ENDINGS:
        item.state = _ENDINGS[outcome.verdict]
        state.failures = 0 if outcome.verdict == "passed" else state.failures
        return
    failed = [finding for finding in outcome.evidence if not finding.passed]
    failure = redact("\n".join(f"{finding.name}: {finding.evidence}" for finding in failed))
    before = item.fingerprint
    item.fingerprint = sha256(_NOISE.sub("", failure.replace(scratch, "")).encode()).hexdigest()
    item.failure = failure + (
        f"\n\nThe change that was tried:\n{redact(clip(outcome.diff))}" if outcome.diff else ""
    )
    if outcome.verdict == "referred":
        reason = clip(failure, 300)
    elif item.fingerprint == before:
        reason = "no progress: the same failure twice running"
    elif item.tries >= caps.item.attempts:
        reason = f"its last attempt of {item.tries} failed"
    elif cap := reached(caps.item, item.spent):
        reason = f"the item's budget of {cap} is spent"
    else:
        item.state, item.wake = "pending", now + (caps.item.delay or 0)
        return
    _escalate(db, ledger, item, reason, state)
    if failed[0].name != "route":  # That is a decision, and no failure.
        state.failures += 1
        if state.failures >= caps.breaker.failures:
            state.open_until = now + caps.breaker.cooldown
            reason = f"{state.failures} items failed in a row; resting for {caps.breaker.cooldown:g} s"
            post(
                db, loop, str(now), "breaker", reason, [command_line(ledger, "resume")], evidence=item.failure
            )


def next_midnight(now: float, zone: str) -> float:
    local = datetime.fromtimestamp(now, ZoneInfo(zone))
    return datetime.combine(local.date() + timedelta(days=1), time(), local.tzinfo).timestamp()


def stamp(moment: float, zone: str) -> str:
    return datetime.fromtimestamp(moment, ZoneInfo(zone)).isoformat(timespec="seconds")
