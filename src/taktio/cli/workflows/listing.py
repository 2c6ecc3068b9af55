"""`taktio list`."""

import os
import sys
from argparse import Namespace
from contextlib import nullcontext

from taktio import Exec
from taktio._project import GitError
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import has_store, open_store
from taktio.cli.terminal import complain, print_json, print_table, say
from taktio.cli.workflows import running
from taktio.cli.workflows.asking import at_terminal, choose
from taktio.durable import Store
from taktio.workflows import queue
from taktio.workflows.attempts import go_on
from taktio.workflows.delivery import title_of


def list_tasks(arguments: Namespace) -> int:
    arguments.json = arguments.json or arguments.format == "json"
    arguments.quiet = False
    asks = at_terminal() and not (arguments.non_interactive or arguments.json)
    action, name = arguments.verb or arguments.action, arguments.name or arguments.branch
    with open_store(arguments) if has_store(arguments) else nullcontext() as store:
        problems: list[str] = []
        tasks = queue.tasks(os.getcwd(), store, problems)
        for problem in problems:
            complain(problem)
        if action and (name or len(tasks) <= 1):
            return _act(action, queue.find(tasks, name or ""), store, arguments, asks)
        if action and not asks:
            raise CommandError(f"say which task to {action}: {', '.join(task.id for task in tasks)}")
        _show(tasks, arguments.json)
        if not (asks and tasks and (name := choose("Task number (Enter to leave)", [t.id for t in tasks]))):
            return exits.OK
        task = queue.find(tasks, name)
        while verb := action or choose("diff, merge, retry or delete", ("diff", "merge", "retry", "delete")):
            code = _act(verb, task, store, arguments, asks)
            if action or verb != "diff":
                return code
        return exits.OK


def _show(tasks: list[queue.Task], as_json: bool) -> None:
    if as_json:
        print_json({"tasks": [_as_json(task) for task in tasks]})
    elif not tasks:
        say('There are no tasks. Queue one with: taktio add "what to do"')
    else:
        rows = (
            (number, task.id, task.status, task.request.workflow, title_of(task.request.task))
            for number, task in enumerate(tasks, 1)
        )
        print_table(("#", "id", "status", "workflow", "task"), rows)


def _as_json(task: queue.Task) -> dict[str, object]:
    return {
        "id": task.id,
        "run_id": task.run_id,
        "status": task.status,
        "workflow": task.request.workflow,
        "task": task.request.task,
        "branch": task.branch,
        "worktree": task.worktree,
        "error": task.error,
    }


def _act(action: str, task: queue.Task, store: Store | None, arguments: Namespace, asks: bool) -> int:
    try:
        if action == "diff":
            _print_patch(Exec(queue.diff(task)))
        elif action == "merge":
            Exec(queue.merge(task))
            say(f"Merged {task.branch}")
        elif action == "delete":
            _delete(task, store, arguments.yes, asks)
        elif store is None or task.status in ("pending", "completed"):
            raise CommandError(f"the task {task.id} is {task.status}, so there is nothing to retry")
        else:
            return running.drive(store, go_on(store, task, reopen=True, budget=None), arguments)
    except GitError as error:
        raise CommandError(str(error), code=running.GIT_FAILED) from None
    return exits.OK


def _print_patch(patch: bytes) -> None:
    if not patch:
        complain("the task has changed nothing")
    elif sys.stdout.isatty():
        say(patch.decode(errors="replace"))
    else:
        sys.stdout.buffer.write(patch)  # Byte for byte, for `git apply`.


def _delete(task: queue.Task, store: Store | None, is_sure: bool, asks: bool) -> None:
    if not is_sure and task.status != "running" and Exec(queue.diff(task)):
        if not asks:
            raise CommandError(f"the task {task.id} has work that is not merged; pass --yes to delete it")
        if choose("Its work is not merged. Delete it? yes or no", ("yes", "no"), "no") != "yes":
            return
    commit = Exec(queue.delete(task, store))
    say(f"Deleted {task.id}" + (f" (its branch was at {commit})" if commit else ""))
