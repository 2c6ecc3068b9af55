"""`runs` and `show`: what is in the store."""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from textwrap import indent
from typing import get_args

from taktio.cli.exits import CommandError
from taktio.cli.options import add_json, add_store, command_line, count, open_store, temporal_address
from taktio.cli.terminal import complain, dollars, duration, one_line, print_json, print_table, safe, say
from taktio.durable import RunInfo, StepInfo, StoreError, Wait
from taktio.durable.run import Status

_RUNS_SHOWN = 50
_STEPS_SHOWN = 20


def configure(command: str, parser: ArgumentParser) -> None:
    if command == "runs":
        parser.add_argument("--status", choices=get_args(Status), metavar="STATUS", help="one of %(choices)s")
        parser.add_argument(
            "-n", "--limit", type=count, metavar="N", help=f"at most N (default: {_RUNS_SHOWN}; all as JSON)"
        )
        parser.set_defaults(run=runs)
    else:
        parser.add_argument("run_id", metavar="RUN")
        which = parser.add_mutually_exclusive_group()
        which.add_argument("--all", action="store_true", help=f"every step, not the last {_STEPS_SHOWN}")
        which.add_argument("--step", type=int, metavar="N", help="one step, with more of its result")
        parser.set_defaults(run=show)
    add_store(parser)
    add_json(parser)


def runs(arguments: Namespace) -> None:
    with open_store(arguments) as store:
        if arguments.json:
            return print_json(store.runs(status=arguments.status, limit=arguments.limit))
        limit = arguments.limit or _RUNS_SHOWN
        found = store.runs(status=arguments.status, limit=limit + 1)
    if not found:
        return say(f"No run is {arguments.status}." if arguments.status else "There are no runs.")
    print_table(
        ["run", "status", "updated", "steps", "tokens", "cost", "note"],
        [
            [run.id, run.status, _ago(run.updated), run.steps, *_spent(run), _note(run)]
            for run in found[:limit]
        ],
    )
    if len(found) > limit:
        say("There are older runs; raise --limit to see them.")


def show(arguments: Namespace) -> None:
    with open_store(arguments) as store:
        run = store.status(arguments.run_id)
        try:
            steps = store.history(run.id)
        except StoreError as error:  # Temporal gives steps only while a worker is up.
            if arguments.json or arguments.step is not None:
                raise
            steps = []
            complain(str(error))
    if arguments.step is not None:
        step = next((step for step in steps if step.number == arguments.step), None)
        if step is None:
            raise CommandError(f"run {run.id!r} has no step {arguments.step}; list them with --all")
        return print_json(step) if arguments.json else _show_step(step)
    if arguments.json:
        return print_json({"run": run, "steps": steps})
    _show_summary(run)
    if steps:
        _show_steps(steps if arguments.all else steps[-_STEPS_SHOWN:], len(steps))
    show_waits(arguments, run.id, run.waiting)
    if run.status in ("ready", "interrupted") and not temporal_address(arguments):
        say(f"\nContinue it with: {command_line(arguments, 'resume', run.id)}")


def show_waits(arguments: Namespace, run_id: str, waits: Iterable[Wait]) -> None:
    """Say what a run needs of a person, and the commands that give it."""
    for wait in waits:
        if wait.kind == "approval":
            due = "" if wait.deadline is None else f", until {clock(wait.deadline)}"
            say(f"\nWaiting for approval {one_line(wait.id)}{due}:\n{_quoted(wait.text)}")
            commands = ["approve", "deny"]
        else:
            say(f"\nStep {wait.id} ({one_line(wait.text)}) was cut short, and may have had its effect.")
            say(f"Look for it under the idempotency key {wait.key}, and then say which:")
            commands = ["resolve --done", "resolve --retry"]
        # An id that cannot be typed is named by its step.
        words = (run_id, wait.id) if wait.id.isprintable() else (wait.run_id, str(wait.step))
        for command in commands:
            say(f"  {command_line(arguments, command, *words)}")


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def result_of(step: StepInfo) -> str:
    if (answer := step.answer) is None:
        return step.result
    who = f"by {answer.by}: {answer.note}" if answer.note else f"by {answer.by}"
    if step.kind != "approval":
        return f"{step.result} (resolved {who})".lstrip()
    return "nobody answered in time" if answer.expired else f"{'approved' if answer else 'denied'} {who}"


def _show_summary(run: RunInfo) -> None:
    caps = run.budget
    spent = [
        f"{write(amount)}{'' if cap is None else f' of {write(cap)}'}{unit}"
        for write, amount, cap, unit in [
            (_number, run.steps, caps.steps, " steps"),
            (duration, run.seconds, caps.seconds, ""),
            (_number, run.tokens, caps.tokens, " tokens"),
            (
                dollars,
                run.known_cost,
                caps.cost,
                "" if run.cost is not None else ", and calls of unknown cost",
            ),
        ]
    ]
    _show_facts(
        Run=run.id,
        Status=run.status,
        Reason=run.reason,
        Function=run.function,
        Started=f"{clock(run.created)} ({_ago(run.created)})",
        Wakes="" if run.wake_at is None else clock(run.wake_at),
        Spent=", ".join(spent),
    )


def _show_steps(steps: list[StepInfo], total: int) -> None:
    say()
    if len(steps) < total:
        say(f"The last {len(steps)} of {total:,} steps; --all shows every one.")
    print_table(
        ["#", "branch", "step", "outcome", "took", "tokens", "cost", "result"],
        [
            [
                step.number,
                _branch(step),
                one_line(step.label, 32),
                _outcome(step),
                _took(step),
                *_spent(step),
                one_line(result_of(step), 120),
            ]
            for step in steps
        ],
    )


def _show_step(step: StepInfo) -> None:
    tokens, cost = _spent(step)
    _show_facts(
        Step=f"{step.number}, {step.label}",
        Branch=_branch(step),
        Outcome=_outcome(step),
        Started=clock(step.started),
        Took=_took(step),
        Tokens=tokens,
        Cost=cost,
    )
    if result := result_of(step):
        say(f"\n{_quoted(result)}")


def _show_facts(**facts: str) -> None:
    say("\n".join(f"{name:<10}{one_line(value)}" for name, value in facts.items() if value))


def _quoted(text: str) -> str:
    """Marked on every line, so that a model's words cannot pass for the command's own."""
    return indent(safe(text), "  | ", lambda _: True)


def _branch(step: StepInfo) -> str:
    return ".".join(map(str, step.branch)) or "main"


def _outcome(step: StepInfo) -> str:
    return step.outcome + (f", try {step.attempt}" if step.attempt > 1 else "")


def _took(step: StepInfo) -> str:
    return "" if step.ended is None else duration(max(0.0, step.ended - step.started))


def _spent(spender: RunInfo | StepInfo) -> tuple[str, str]:
    return _number(spender.tokens) if spender.tokens else "", "" if spender.cost == 0 else dollars(
        spender.cost
    )


def _note(run: RunInfo) -> str:
    waits = (wait.text if wait.kind == "approval" else f"did {wait.text} happen?" for wait in run.waiting)
    return one_line("; ".join(waits) or run.reason, 120)


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 60 else f"{' '.join(duration(seconds).split()[:2])} ago"


def _number(amount: float) -> str:
    return f"{amount:,}"
