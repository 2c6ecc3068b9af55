"""`taktio run`, `taktio watch` and `taktio list`."""

import os
import sys
import time
from argparse import Namespace
from contextlib import nullcontext

from msgspec.structs import replace

from taktio import Event, Exec, TaskGroup, observe, ops, race
from taktio._project import GitError, make_home
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import has_store, open_store
from taktio.cli.terminal import complain, print_json, print_table, say
from taktio.cli.workflows import running
from taktio.cli.workflows.running import Ending, advance, budget_of, report
from taktio.cli.workflows.view import View, at_terminal, choose
from taktio.durable import AlreadyRunning, Diverged, Store
from taktio.workflows import queue
from taktio.workflows.delivery import title_of
from taktio.workflows.format import load_settings
from taktio.workflows.queue import go_on
from taktio.workflows.records import Unreadable

_POLL_SECONDS = 1.0


def drain(arguments: Namespace) -> int:
    observe.dump_on()
    project = os.getcwd()
    slots = arguments.concurrency or load_settings(project).concurrency
    view = View(quiet=arguments.quiet, as_json=arguments.json)
    endings: list[Ending] = []
    if arguments.watch:
        view.line("Watching for tasks. Add one with `taktio add`; Ctrl-C stops.")
        make_home(project)
    if arguments.watch or queue.task_folder(project).exists():
        try:
            with open_store(arguments, create=True) as store, view.showing():
                endings = Exec(_QueueRunner(project, store, view, arguments).serve(slots))
        except KeyboardInterrupt:
            raise CommandError(
                "interrupted; `taktio run` goes on from here", code=exits.INTERRUPTED
            ) from None
    if arguments.json:
        print_json({"runs": [ending.as_json() for ending in endings]})
    if not endings:
        view.line("No task is ready to run. Add one with `taktio add`, or see `taktio list`.")
    statuses = {ending.status for ending in endings}
    return exits.FAILED if "failed" in statuses else exits.WAITING if "waiting" in statuses else exits.OK


class _QueueRunner:
    def __init__(self, project: str, store: Store, view: View, arguments: Namespace) -> None:
        self._project = project
        self._store = store
        self._view = view
        self._arguments = arguments
        self._budget = budget_of(arguments)
        self._active: set[str] = set()
        self._refused: set[str] = set()  # These could not start, and would be refused again.
        self._reported: set[str] = set()
        self._endings: dict[str, Ending] = {}
        self._freed = Event()

    async def serve(self, slots: int) -> list[Ending]:
        async with TaskGroup() as group:
            while True:
                self._freed = Event()
                for task in await self._runnable(slots - len(self._active)):
                    self._active.add(task.id)
                    group.create_task(self._run(task))
                if not (self._active or self._arguments.watch):
                    return list(self._endings.values())
                await race(self._freed.wait(), ops.Sleep(_POLL_SECONDS))

    async def _runnable(self, most: int) -> list[queue.QueuedTask]:
        if not most:
            return []
        problems: list[str] = []
        busy = self._active | self._refused
        tasks = await ops.Call(queue.tasks, self._project, self._store, problems)
        for problem in set(problems) - self._reported:
            self._reported.add(problem)
            complain(problem)
        return [task for task in tasks if task.is_runnable and task.id not in busy][:most]

    async def _run(self, task: queue.QueuedTask) -> None:
        request, arguments, since = task.request, self._arguments, time.monotonic()
        if task.status == "pending":
            request = replace(
                request,
                provider=arguments.provider or request.provider,
                model=arguments.model or request.model,
            )
        label = task.id.split("-", 2)[-1]
        try:
            try:
                ending = await self._view.follow(advance(self._store, request, self._budget), label=label)
            except (ValueError, Diverged, Unreadable, OSError) as error:
                self._refused.add(task.id)
                ending = Ending(request, halt=error)
            report(self._view, self._store, ending, time.monotonic() - since, label)
            if not arguments.watch:
                self._endings[task.id] = ending
            elif arguments.json:
                print_json(ending.as_json())
        except AlreadyRunning:  # Another `taktio run` was quicker.
            await ops.Sleep(0.1)
        finally:
            self._active.remove(task.id)
            self._freed.set()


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


def _show(tasks: list[queue.QueuedTask], as_json: bool) -> None:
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


def _as_json(task: queue.QueuedTask) -> dict[str, object]:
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


def _act(action: str, task: queue.QueuedTask, store: Store | None, arguments: Namespace, asks: bool) -> int:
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


def _delete(task: queue.QueuedTask, store: Store | None, is_sure: bool, asks: bool) -> None:
    if not is_sure and task.status != "running" and Exec(queue.diff(task)):
        if not asks:
            raise CommandError(f"the task {task.id} has work that is not merged; pass --yes to delete it")
        if choose("Its work is not merged. Delete it? yes or no", ("yes", "no"), "no") != "yes":
            return
    commit = Exec(queue.delete(task, store))
    say(f"Deleted {task.id}" + (f" (its branch was at {commit})" if commit else ""))
