"""`taktio loop`: check, run, serve and steer a recurring loop."""

from __future__ import annotations

import logging
import os
import signal
import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from taktio import Event, Exec, loops, ops, race
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import add_json
from taktio.cli.terminal import complain, dollars, one_line, print_json, print_table, say
from taktio.loops import authoring
from taktio.loops.triggers import stamp

LOGGER = logging.getLogger("taktio.loops")
ESCALATED = 2
_DONE = {"pause": "Paused.", "resume": "Resumed.", "retry": "Queued again.", "dismiss": "Dismissed."}


def configure(command: str, parser: ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)

    def add(name: str, function: Any, summary: str) -> ArgumentParser:
        verb = verbs.add_parser(name, help=summary, description=summary)
        verb.set_defaults(run=function)
        if name != "init":
            verb.add_argument("file", metavar="FILE")
        if name not in ("init", "check"):
            verb.add_argument("--store", metavar="FILE", help="default: .taktio/runs.db beside the loop file")
        if name in ("check", "run", "status", "receipts"):
            add_json(verb)
        return verb

    verb = add("init", init, "write a loop file from a contract or a pattern")
    verb.add_argument(
        "source", metavar="SOURCE", help=f"a contract, or one of {', '.join(authoring.PATTERNS)}"
    )
    verb.add_argument("file", metavar="FILE", nargs="?", default="loop.yaml")
    add("check", check, "check a loop file, or a contract (.json)")
    add("run", run, "play one round").add_argument(
        "--dry-run", action="store_true", help="only say what would be done"
    )
    verb = add("serve", serve, "stay, and play a round for each trigger")
    verb.add_argument("--grace", type=float, default=30, metavar="SECONDS", help="to finish, after SIGTERM")
    add("status", status, "show how the loop stands, and what needs a person")
    add("receipts", receipts, "list the attempts").add_argument("key", metavar="KEY", nargs="?")
    add("pause", steer, "start no more work")
    add("resume", steer, "go on after a pause, the breaker or an exit")
    verb = add("retry", steer, "try an item again")
    verb.add_argument("key", metavar="KEY")
    verb.add_argument("-m", "--note", default="", metavar="TEXT", help="for the next attempt")
    verb.add_argument(
        "--afresh", action="store_true", help="do the work again, though only publishing failed"
    )
    add("dismiss", steer, "leave an item undone").add_argument("key", metavar="KEY")


def init(arguments: Namespace) -> None:
    file, source = Path(arguments.file), arguments.source
    if source not in authoring.PATTERNS and not os.path.exists(source):
        raise CommandError(
            f"{source!r} is no file and no pattern; the patterns are {', '.join(authoring.PATTERNS)}"
        )
    if file.exists():
        raise CommandError(f"{file} exists already; name another file after {source}")
    text = authoring.draft(source, str(file.parent))
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as written:
        written.write(f"version: 1\n{text}")
    first = "Fill in its commands" if authoring.BLANK in text else "Check its gates"
    say(f"Wrote {file}. {first}, then: taktio loop run --dry-run {file}")


def check(arguments: Namespace) -> None:
    loop, found = authoring.check(arguments.file)
    if arguments.json:
        return print_json({"file": arguments.file, "clauses": found})
    say(f"{arguments.file} is a valid {'loop' if loop else 'contract'}.")
    if found:
        rows = [
            (c.path, f"enforced ({one_line(c.enforced_by, 40)})" if c.enforced_by else "told", c.text)
            for c in found
        ]
        print_table(("clause", "how", "text"), rows)


def run(arguments: Namespace) -> int:
    loop, store = loops.load(arguments.file), arguments.store
    round = _until_sigterm(arguments, loops.run(loop, store=store, dry_run=arguments.dry_run), None)
    if round is None:
        raise CommandError("stopped; run it again to finish the round", code=128 + signal.SIGTERM)
    for problem in round.problems:
        complain(problem)
    if not arguments.dry_run and (unsent := loops.status(loop, store=store).unsent):
        complain(f"escalations not yet delivered: {unsent}; the next run sends them again")
    if arguments.json:
        print_json(round)
    elif not arguments.dry_run:
        say(_summary(round))
    elif round.planned:
        print_table(("item", "would go to"), round.planned.items())
    elif not round.intake_failed:
        say("There is nothing to do.")
    if round.intake_failed:
        return exits.FAILED
    return ESCALATED if round.escalated or round.problems else exits.WAITING if round.waiting else exits.OK


def serve(arguments: Namespace) -> int:
    if not 0 <= arguments.grace < 1e9:
        raise CommandError("--grace is a number of seconds, zero or more")
    loop, store, stop = loops.load(arguments.file), arguments.store, Event()
    _until_sigterm(arguments, loops.serve(loop, store=store, stop=stop, grace=arguments.grace), stop)
    return ESCALATED if (loops.status(loop, store=store).held or "").startswith("stopped") else exits.OK


def status(arguments: Namespace) -> None:
    loop = loops.load(arguments.file)
    found = loops.status(loop, store=arguments.store)
    if arguments.json:
        return print_json(found)
    state = filter(None, ["running" if found.running else "not running", found.held])
    say(f"{found.name}: {'; '.join(state)}")
    say(f"Items: {', '.join(f'{count} {state}' for state, count in found.items.items()) or 'none yet'}")
    say(f"Today: {found.today.items} items, {found.today.tokens:,} tokens, {dollars(found.today.cost)}")
    if found.active:
        say(f"In hand: {one_line(', '.join(found.active))}")
    if found.last_round:
        say("\n".join([_summary(found.last_round), *found.last_round.problems]))
    if found.next_round:
        say(f"Next round: {stamp(found.next_round, loop.timezone)}")
    if found.unsent:
        say(f"Escalations not yet delivered: {found.unsent}")
    for concern in found.concerns:
        title = f"\n{one_line(concern.key)} is {concern.state}: {one_line(concern.reason)}"
        branch = [f"Its work is on the branch {concern.branch}."] if concern.branch else []
        say("\n  ".join([title, *branch, *concern.answers]))


def receipts(arguments: Namespace) -> None:
    found = loops.receipts(arguments.file, arguments.key, store=arguments.store)
    if arguments.json:
        return print_json(found)
    rows = [
        (
            r.key,
            r.attempt,
            r.verdict,
            dollars(r.cost),
            r.branch or "",
            "; ".join(f"{f.name}: {f.evidence}" for f in r.evidence if not f.passed),
        )
        for r in found
    ]
    print_table(("item", "attempt", "verdict", "cost", "branch", "failure"), rows)


def steer(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("key", "note", "afresh") if name in arguments}
    getattr(loops, arguments.verb)(arguments.file, store=arguments.store, **options)
    say(_DONE[arguments.verb])


def _summary(round: loops.Round) -> str:
    counts = ", ".join(
        f"{getattr(round, name)} {name}"
        for name in ("new", "done", "skipped", "escalated", "waiting", "left")
    )
    lines = [f"Round {round.number}: {counts}{f'; held: {round.held}' if round.held else ''}"]
    return "\n  ".join([*lines, *(f"{one_line(key)}: {branch}" for key, branch in round.branches.items())])


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _until_sigterm(arguments: Namespace, program: Awaitable[Any], stop: Event | None) -> Any:
    """SIGTERM sets `stop`. A second one, or the first if there is no `stop`, cancels the program."""
    ours, theirs = socket.socketpair()

    async def signals() -> None:
        await ops.Recv(ours, 1)
        if stop is not None:
            stop.set()
            await ops.Recv(ours, 1)

    handler = logging.NullHandler() if getattr(arguments, "json", False) else _Say()
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, lambda *_: theirs.send(b"."))
    with ours, theirs:
        try:
            return Exec(race(program, signals()))
        finally:
            signal.signal(signal.SIGTERM, previous)
            LOGGER.removeHandler(handler)
