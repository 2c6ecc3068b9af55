"""Driving one run to an exit code, with a person's answers if there is one at the terminal."""

import os
import shlex
import time
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import msgspec

from taktio import Exec, observe
from taktio._project import has_branch
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import budget_option, options_naming
from taktio.cli.terminal import complain, duration, print_json, tell
from taktio.cli.workflows.view import View, at_terminal, read_line, spending
from taktio.durable import BaseStore, Budget, BudgetExceeded, Parked, Stopped, Wait
from taktio.workflows import Result, program
from taktio.workflows.delivery import worktree_path
from taktio.workflows.folder import read_log, run_folder
from taktio.workflows.plan import Plan
from taktio.workflows.queue import go_on, latest_attempt, request_of
from taktio.workflows.records import RunRequest

ISSUE_FAILED, RUN_FAILED, GIT_FAILED, PULL_REQUEST_FAILED = 2, 3, 4, 5


@dataclass(frozen=True)
class Ending:
    """How a run was left: with a result, or else halted."""

    request: RunRequest
    result: Result | None = None
    halt: BaseException | None = None

    @property
    def status(self) -> str:
        if self.result:
            return self.result.status
        if isinstance(self.halt, KeyboardInterrupt):
            return "interrupted"
        return "waiting" if isinstance(self.halt, Parked) else "failed"

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self.halt.waiting if isinstance(self.halt, Parked) else ()

    @property
    def code(self) -> int:
        codes = {"completed": exits.OK, "waiting": exits.WAITING, "interrupted": exits.INTERRUPTED}
        codes |= {"git": GIT_FAILED, "pull_request": PULL_REQUEST_FAILED}
        reason = self.result.reason if self.result else None
        return codes.get(reason or self.status, RUN_FAILED if self.request.pipeline else exits.FAILED)

    def as_json(self) -> dict[str, Any]:
        if self.result:
            return msgspec.structs.asdict(self.result)
        folder = run_folder(self.request.project_dir, self.request.run_id or "")
        events = read_log(folder)
        return {
            "run_id": self.request.run_id,
            "status": self.status,
            "steps": [event["step"] for event in events if event["type"] == "step_start"],
            "agent_calls": [event["persona"] for event in events if event["type"] == "agent_call"],
            "error": None if self.waits else str(self.halt) or None,
            "questions": [{"id": wait.id, "text": wait.text} for wait in self.waits],
            "folder": folder,
            "branch": self.request.branch,
        }


async def advance(
    store: BaseStore, request: RunRequest, budget: Budget | None, plan: Plan | None = None
) -> Ending:
    try:
        return Ending(request, await program.start(request, store, budget=budget, plan=plan))
    except (Parked, Stopped, BudgetExceeded) as halt:
        return Ending(request, halt=halt)


def drive(
    store: BaseStore,
    request: RunRequest,
    arguments: Namespace,
    budget: Budget | None = None,
    plan: Plan | None = None,
) -> int:
    observe.dump_on()
    view, since = View(quiet=arguments.quiet, as_json=arguments.json), time.monotonic()
    try:
        while True:
            with view.showing():
                ending = Exec(view.follow(advance(store, request, budget, plan), since=since))
            if request.pipeline or not (ending.waits and at_terminal() and _answer(store, ending.waits[0])):
                break
    except KeyboardInterrupt as interrupt:
        ending = Ending(request, halt=interrupt)
    if arguments.json:
        print_json(ending.as_json())
    elif ending.status == "completed" and ending.result and ending.result.reply and not arguments.quiet:
        view.line(f"\n{ending.result.reply.strip()}\n")
    report(view, store, ending, time.monotonic() - since)
    return ending.code


def _answer(store: BaseStore, wait: Wait) -> bool:
    if wait.kind != "approval":
        return False
    tell(f"\n{wait.text.strip()}\n")
    tell("Type your answer, or Enter to approve. /stop ends the run, and /later leaves it waiting.")
    typed = read_line("> ")
    if typed is None or typed == "/later":
        return False
    if typed in ("/stop", "/cancel"):
        store.deny(wait.run_id, wait.id)
    else:
        store.approve(wait.run_id, wait.id, note=typed)
    return True


def report(view: View, store: BaseStore, ending: Ending, seconds: float, label: str = "") -> None:
    """How it ended, and the command that takes it further."""
    run, result = shlex.join([ending.request.run_id or "", *options_naming(store)]), ending.result
    label = f"{label}  " if label else ""
    if result and result.status == "completed":
        count = len(result.steps)
        facts = [
            f"{count} step{'s' * (count != 1)}",
            duration(seconds),
            *spending(result.tokens, result.cost),
        ]
        view.line(f"{label}Completed: {', '.join(facts)}", "bold green")
        change = f"{result.branch} at {result.commit[:7]}" if result.commit else "nothing was changed"
        where = {
            "Branch": result.branch and change,
            "Pull request": result.pull_request,
            "Reports": result.reports and f"{result.folder}/reports",
        }
        for name, place in where.items():
            if place:
                view.line(f"{label}{name}: {place}")
    elif ending.waits:
        for wait in ending.waits:
            view.line(f"{label}Waiting for a person:\n\n{wait.text.strip()}\n", "yellow")
        view.line(f'To answer:  taktio approve {run} --note "your answer"')
        view.line(f"To end it:  taktio deny {run}")
        view.line(f"And then:   taktio resume {run}")
    elif ending.status == "interrupted":
        complain(f"interrupted; go on with `taktio resume {run}`")
    elif result:
        complain(f"{label}failed: {result.error}")
        if ending.request.worktree and os.path.isdir(
            path := worktree_path(ending.request.project_dir, result.branch or "")
        ):
            tell(f"Its work so far is in {path}.")
        tell(f"See {result.folder}/trace.md. To go on from the step that failed: taktio resume {run}")
    else:
        complain(f"{label}{ending.halt}")
        if "--temporal" in options_naming(store):  # Which reopens nothing.
            return
        if isinstance(ending.halt, BudgetExceeded):
            tell(f"To go on: taktio resume {run} {budget_option(ending.halt)}")
        elif isinstance(ending.halt, Stopped):
            tell(f"To go on: taktio resume {run} --reopen")


def last_unfinished(store: BaseStore) -> str:
    """For a bare `taktio resume`: the newest workflow run that can be taken further."""
    for info in store.runs():
        if info.function == f"{program.__name__}:execute" and info.status not in ("done", "running"):
            request = request_of(store, info.id)
            is_deleted = (
                request.worktree
                and request.branch
                and not Exec(has_branch(request.project_dir, request.branch))
            )
            if not is_deleted and latest_attempt(store, request).status not in ("completed", "running"):
                return info.id
    raise CommandError("no workflow run is unfinished; see `taktio runs`")


def resume(store: BaseStore, run_id: str, *, as_json: bool, budget: Budget | None, reopen: bool) -> int:
    """For `taktio resume`: continue a workflow's run, or retry it from the step that failed."""
    arguments = Namespace(json=as_json, quiet=False)
    attempt = latest_attempt(store, request_of(store, run_id))
    return drive(store, go_on(store, attempt, reopen=reopen, budget=budget), arguments, budget)
