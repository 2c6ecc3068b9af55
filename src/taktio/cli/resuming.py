"""`resume`: continuing a run in this process."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from typing import Any

from msgspec.structs import replace

from taktio import Exec, observe
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import add_json, add_store, command_line, open_store, temporal_address
from taktio.cli.reading import show_waits
from taktio.cli.terminal import one_line, print_json, say
from taktio.durable import BaseStore, Budget, Parked, RunHalted, RunInfo, StoreError

_WORKFLOW = "taktio.workflows.program:execute"
_ENDED_BADLY = ("failed", "stopped", "over_budget")


def configure(command: str, parser: ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN")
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
    add_store(parser)
    add_json(parser)
    parser.set_defaults(run=resume)


def resume(arguments: Namespace) -> int:
    observe.dump_on()
    with open_store(arguments) as store:
        run = store.status(arguments.run_id)
        budget = replace(run.budget, **dict(arguments.budget)) if arguments.budget else None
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
    from taktio.cli import workflows

    if arguments.wait:
        raise CommandError(
            "--wait is not for workflows, which ask at the terminal or else park; leave it out"
        )
    return workflows.resume(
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
        cause = cause.partition("; to allow more")[0]  # That advice is for Python.
        options += f" --budget {getattr(error, 'limit', '') or 'CAP'}=N"
    advice = command_line(arguments, f"resume {options}", run.id)
    refusal = CommandError(f"{one_line(cause, 500)}; to go on: {advice}")
    refusal.__cause__ = error
    return refusal


def _cap(text: str) -> tuple[str, Any]:
    name, _, amount = text.lower().partition("=")
    try:
        cap = None if amount == "none" else int(amount) if name in ("steps", "tokens") else float(amount)
        Budget(**{name: cap})  # type: ignore[arg-type]
    except (TypeError, ValueError):
        expected = "steps, seconds, tokens or cost, then = and a number or none"
        raise ArgumentTypeError(f"expected {expected}, as cost=20, not {text!r}") from None
    return name, cap
