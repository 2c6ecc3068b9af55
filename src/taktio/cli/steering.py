"""`approve`, `deny`, `resolve`, `stop`, `resume` and `prune`: changing what becomes of runs."""

from __future__ import annotations

import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from typing import Any

from msgspec.structs import replace

from taktio import Exec, observe
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import add_json, add_store, budget_option, command_line, open_store, temporal_address
from taktio.cli.reading import show_waits
from taktio.cli.terminal import one_line, print_json, say
from taktio.durable import BaseStore, Budget, Parked, RunHalted, RunInfo, StoreError, Wait

_WORKFLOW = "taktio.workflows.program:execute"
_ENDED_BADLY = ("failed", "stopped", "over_budget")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def configure(command: str, parser: ArgumentParser) -> None:
    if command == "resume":
        parser.add_argument("run_id", nargs="?", metavar="RUN", help="default: the last unfinished workflow")
    elif command != "prune":
        parser.add_argument("run_id", metavar="RUN")
    add_arguments, run = {
        "approve": (_answer_arguments, answer),
        "deny": (_answer_arguments, answer),
        "resolve": (_resolve_arguments, resolve),
        "stop": (_signature_arguments, stop),
        "resume": (_resume_arguments, resume),
        "prune": (_prune_arguments, prune),
    }[command]
    add_arguments(parser)
    add_store(parser)
    add_json(parser)
    parser.set_defaults(run=run, command=command)


def _signature_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--by", metavar="NAME", help="who says so (default: this user)")
    parser.add_argument("-m", "--note", default="", metavar="TEXT", help="why, for the record")


def _answer_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", help="which approval, if more than one is open")
    parser.add_argument("--value", type=_json, metavar="JSON", help="data for the program's Answer.value")
    _signature_arguments(parser)


def _resolve_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="STEP", nargs="?", help="which step, if more than one is in doubt")
    outcome = parser.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--done", action="store_true", help="it happened, and its result is None")
    # A default of None would make `--value null` look as if it had not been given.
    outcome.add_argument(
        "--value", type=_json, default=..., metavar="JSON", help="it happened, and gave this"
    )
    outcome.add_argument("--error", metavar="TEXT", help="it failed: raise RuntimeError(TEXT) in the program")
    outcome.add_argument("--retry", action="store_true", help="it did not happen: run it again")
    _signature_arguments(parser)


def _resume_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--wait", action="store_true", help="stay for approvals, in place of exiting with 6")
    parser.add_argument(
        "--reopen", action="store_true", help="go on with a run that failed, was stopped or went over budget"
    )
    parser.add_argument(
        "--budget",
        type=_cap,
        action="append",
        default=[],
        metavar="CAP=N",
        help="change a cap: steps, seconds, tokens or cost, as cost=20 or tokens=none",
    )


def _prune_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--older-than", type=_age, default="30d", metavar="AGE", help="such as 90m, 12h or 2w (default: 30d)"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would be deleted")


def answer(arguments: Namespace) -> None:
    with open_store(arguments) as store:
        reply, verb = (
            (store.approve, "Approved") if arguments.command == "approve" else (store.deny, "Denied")
        )
        wait = reply(arguments.run_id, arguments.id, value=arguments.value, **_signature(arguments))
        _acknowledge(arguments, verb, wait, store.status(arguments.run_id))


def resolve(arguments: Namespace) -> None:
    outcome: dict[str, Any] = {"value": None if arguments.done else arguments.value}
    if arguments.retry:
        outcome = {"retry": True}
    elif arguments.error is not None:
        outcome = {"error": RuntimeError(arguments.error)}
    with open_store(arguments) as store:
        wait = store.resolve(arguments.run_id, arguments.id, **outcome, **_signature(arguments))
        _acknowledge(arguments, "Resolved", wait, store.status(arguments.run_id))


def stop(arguments: Namespace) -> None:
    with open_store(arguments) as store:
        stopped = store.stop(arguments.run_id, **_signature(arguments))
        run = store.status(arguments.run_id)
    if arguments.json:
        return print_json({"run": run, "stopped": stopped})
    if stopped and run.status != "stopped":
        return say(f"Told {run.id} to stop. It will as soon as a worker hears of it.")
    say(f"Stopped {run.id}." if stopped else f"{run.id} had already ended: it is {run.status}.")


def prune(arguments: Namespace) -> None:
    with open_store(arguments) as store:
        pruned = store.prune(older_than=arguments.older_than, dry_run=arguments.dry_run)
    if arguments.json:
        return print_json({"pruned": pruned, "dry_run": arguments.dry_run})
    total = f"{len(pruned)} finished run{'' if len(pruned) == 1 else 's'}"
    say("\n".join([*pruned, f"{'Would delete' if arguments.dry_run else 'Deleted'} {total}."]))


def _acknowledge(arguments: Namespace, verb: str, wait: Wait, run: RunInfo) -> None:
    if arguments.json:
        return print_json({"run": run, "answered": wait})
    say(f"{verb}: {one_line(wait.text, 200)}")
    show_waits(arguments, run.id, run.waiting)
    if run.status in ("ready", "interrupted") and not temporal_address(arguments):  # Workers go on unasked.
        say(f"Continue the run with: {command_line(arguments, 'resume', run.id)}")


def _signature(arguments: Namespace) -> dict[str, Any]:
    return {"by": arguments.by, "note": arguments.note}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ArgumentTypeError(
            f"""expected JSON, such as 42 or '"some text"', not {text[:80]!r}"""
        ) from None


def _age(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.strip())
    if found is None:
        raise ArgumentTypeError(f"expected a number and one of s, m, h, d and w, as 30d, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def resume(arguments: Namespace) -> int:
    observe.dump_on()
    with open_store(arguments) as store:
        if arguments.run_id is None:
            from taktio.cli.workflows import running

            arguments.run_id = running.last_unfinished(store)
        run = store.status(arguments.run_id)
        caps = dict(arguments.budget)
        if "cost" in caps:
            caps["needs_price"] = caps["cost"] is not None
        budget = replace(run.budget, **caps) if caps else None
        if run.function == _WORKFLOW:
            return _resume_workflow(arguments, store, budget)
        try:
            result, error = _drive(arguments, store, run, budget), None
        except StoreError:
            raise
        except Exception as failure:
            result, error = None, failure
        return _report(arguments, store.status(run.id), result, error)


def _resume_workflow(arguments: Namespace, store: BaseStore, budget: Budget | None) -> int:
    from taktio.cli.workflows import running

    if arguments.wait:
        raise CommandError(
            "--wait is not for workflows, which ask at the terminal or else park; leave it out"
        )
    return running.resume(
        store, arguments.run_id, as_json=arguments.json, budget=budget, reopen=arguments.reopen
    )


def _report(arguments: Namespace, run: RunInfo, result: Any, error: Exception | None) -> int:
    if arguments.json:
        print_json({"run": run, "result": result})
    if isinstance(error, Parked):
        if not arguments.json:
            say(f"{run.id} is parked.")
            show_waits(arguments, run.id, error.waiting)
        return exits.WAITING
    if error is not None:
        raise _refusal(arguments, run, error)
    if not arguments.json:
        say(f"{run.id} is done." if result is None else f"{run.id} is done: {result}")
    return exits.OK


def _drive(arguments: Namespace, store: BaseStore, run: RunInfo, budget: Budget | None) -> Any:
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):  # The program may print.
        program = store.resume(run.id, budget=budget, wait=arguments.wait)
        if arguments.reopen and run.status in _ENDED_BADLY:
            store.reopen(run.id, budget=budget)
        return Exec(program)


def _refusal(arguments: Namespace, run: RunInfo, error: Exception) -> Exception:
    if run.status not in _ENDED_BADLY:
        return error
    cause = str(error) if isinstance(error, RunHalted) else f"run {run.id!r} failed: {run.reason}"
    if temporal_address(arguments):  # Which reopens nothing.
        return CommandError(one_line(cause, 500))
    options = "--reopen"
    if run.status == "over_budget":
        cause = re.split("; to allow more|; give the provider", cause)[0]  # That advice is for Python.
        options += f" {budget_option(error)}"
    advice = command_line(arguments, f"resume {options}", run.id)
    refusal = CommandError(f"{one_line(cause, 500)}; to go on: {advice}")
    refusal.__cause__ = error
    return refusal


def _cap(text: str) -> tuple[str, Any]:
    name, _, amount = text.lower().partition("=")
    try:
        cap = None if amount == "none" else int(amount) if name in ("steps", "tokens") else float(amount)
        Budget(needs_price=None, **{name: cap})  # type: ignore[arg-type]
    except (TypeError, ValueError):
        expected = "steps, seconds, tokens or cost, then = and a number or none"
        raise ArgumentTypeError(f"expected {expected}, as cost=20, not {text!r}") from None
    return name, cap
