"""`taktio run`, `taktio watch` and `taktio list`."""

import os
import sys
import time
from argparse import Namespace
from contextlib import nullcontext

from msgspec.structs import replace

from taktio import Event, Exec, TaskGroup, observe, ops, race
from taktio._project import GitError, git, git_agrees, make_home
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import has_store, open_store
from taktio.cli.terminal import complain, print_json, print_table, say, tell
from taktio.cli.workflows import TASK_ACTIONS, running
from taktio.cli.workflows.running import Ending, advance, report
from taktio.cli.workflows.view import View, at_terminal, choose, read_line
from taktio.durable import AlreadyRunning, BaseStore, Diverged
from taktio.workflows import delivery, queue
from taktio.workflows.delivery import title_of
from taktio.workflows.folder import new_run_id
from taktio.workflows.format import Settings, load_settings
from taktio.workflows.program import budget_for
from taktio.workflows.queue import go_on
from taktio.workflows.records import RunRequest, Unreadable


def drain(arguments: Namespace) -> int:
    observe.dump_on()
    project = os.getcwd()
    settings = load_settings(project)
    slots = arguments.concurrency or settings.concurrency
    view = View(quiet=arguments.quiet or settings.minimal_output, as_json=arguments.json)
    endings: list[Ending] = []
    if arguments.watch:
        view.line("Watching for tasks. Add one with `taktio add`; Ctrl-C stops.")
    if arguments.watch or queue.task_folder(project).exists() or os.path.exists(".takt/tasks.yaml"):
        make_home(project)
        try:
            with open_store(arguments, create=True) as store, view.showing():
                endings = Exec(_QueueRunner(settings, store, view, arguments).serve(slots))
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
    def __init__(self, settings: Settings, store: BaseStore, view: View, arguments: Namespace) -> None:
        self._settings = settings
        self._project = settings.project_dir
        self._store = store
        self._view = view
        self._arguments = arguments
        self._budget = budget_for(arguments.max_cost)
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
                await race(self._freed.wait(), ops.Sleep(self._settings.task_poll_interval_ms / 1000))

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
        label = task.id.split("-", 1 if task.id.startswith("takt-") else 2)[-1]
        try:
            try:
                request = _with_flags(request, arguments, is_new=task.status == "pending")
                await queue.keep(task)
                ending = await self._view.follow(advance(self._store, request, self._budget), label=label)
                for _ in range(self._settings.auto_requeue_max_attempts):
                    if not ending.result or ending.result.reason in (None, "max_steps", "user_input"):
                        break
                    complain(f"{label}  failed, and is tried again: {ending.result.error}")
                    request = go_on(
                        self._store, queue.RunAttempt(request, "failed"), reopen=False, budget=None
                    )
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


def _with_flags(request: RunRequest, arguments: Namespace, *, is_new: bool) -> RunRequest:
    given = {name: getattr(arguments, name) for name in ("provider", "model", "max_cost", "ignore_exceed")}
    changed = {
        k: v for k, v in given.items() if v is not None and v is not False and v != getattr(request, k)
    }
    if is_new:
        return replace(request, **changed)
    for name in sorted(changed.keys() - {"max_cost"}):  # A budget can be changed in mid-run.
        raise ValueError(f"{request.run_id} has begun without --{name.replace('_', '-')}; leave that out")
    return request


def list_tasks(arguments: Namespace) -> int:
    arguments.json = arguments.json or arguments.format == "json"
    arguments.quiet = False
    asks = at_terminal() and not (arguments.non_interactive or arguments.json)
    action, name = arguments.verb or arguments.action, arguments.name or arguments.branch
    if arguments.words and action != "instruct":
        raise CommandError(f"only `list instruct` takes text, and {' '.join(arguments.words)!r} is left over")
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
        while verb := action or choose(", ".join(TASK_ACTIONS), TASK_ACTIONS):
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


def _act(
    action: str, task: queue.QueuedTask, store: BaseStore | None, arguments: Namespace, asks: bool
) -> int:
    try:
        if action == "diff":
            _print_patch(Exec(queue.diff(task)))
        elif action == "merge":
            Exec(queue.merge(task))
            say(f"Merged {task.branch}")
        elif action == "try":
            Exec(queue.merge(task, only_stage=True))
            say(f"Staged the changes of {task.branch}. To take them out again: git reset --merge")
        elif action == "delete":
            _delete(task, store, arguments.yes, asks)
        elif store is None or task.status == "pending" or (task.status, action) == ("completed", "retry"):
            raise CommandError(f"the task {task.id} is {task.status}, so there is nothing to {action}")
        elif action == "sync":
            return _sync(task, store, arguments)
        else:
            budget = budget_for(arguments.max_cost)
            request = (
                go_on(store, task, reopen=True, budget=budget)
                if action == "retry"
                else queue.follow_up(task, _instruction(arguments, asks))
            )
            request = _with_flags(request, arguments, is_new=request.run_id != task.run_id)
            return running.drive(store, request, arguments, budget)
    except GitError as error:
        raise CommandError(str(error), code=running.GIT_FAILED) from None
    return exits.OK


def _instruction(arguments: Namespace, asks: bool) -> str:
    if text := " ".join(arguments.words) or (read_line("What next? ") if asks else None):
        return text
    raise CommandError('say what to do next: taktio list instruct TASK "the instructions"')


def _sync(task: queue.QueuedTask, store: BaseStore, arguments: Namespace) -> int:
    """Merge the user's branch into the task's. An agent resolves conflicts, or else nothing changes."""
    queue.check_ended(task)
    project, settings, had_worktree = task.project_dir, load_settings(), task.worktree
    directory, _ = Exec(delivery.add_worktree(project, task.branch, False, settings.git))
    try:
        if conflicts := Exec(delivery.begin_merge(directory, Exec(git(project, "rev-parse", "HEAD")))):
            tell(f"These conflict, and an agent takes them up: {', '.join(conflicts)}")
            name, first = "resolve-conflicts", task.request
            request = RunRequest(
                workflow=name,
                task=first.task,
                project_dir=project,
                directory=directory,
                run_id=new_run_id(name),
                provider=first.provider,
                model=first.model,
            )
            ending = Exec(advance(store, _with_flags(request, arguments, is_new=True), None))
            if ending.status != "completed":
                cause = ending.result.error if ending.result else ending.halt
                raise GitError(f"the conflicts were not resolved: {cause}")
            Exec(delivery.finish_merge(directory, conflicts))
    finally:
        Exec(git_agrees(directory, "merge", "--abort"))
        if not had_worktree:
            Exec(delivery.remove_worktree(project, task.branch))
    if task.request.push and task.status == "completed":
        Exec(delivery.push_branch(project, task.branch))
    say(f"{task.branch} now has all that your branch has")
    return exits.OK


def _print_patch(patch: bytes) -> None:
    if not patch:
        complain("the task has changed nothing")
    elif sys.stdout.isatty():
        say(patch.decode(errors="replace"))
    else:
        sys.stdout.buffer.write(patch)  # Byte for byte, for `git apply`.


def _delete(task: queue.QueuedTask, store: BaseStore | None, is_sure: bool, asks: bool) -> None:
    if not is_sure and task.status != "running" and Exec(queue.diff(task)):
        if not asks:
            raise CommandError(f"the task {task.id} has work that is not merged; pass --yes to delete it")
        if choose("Its work is not merged. Delete it? yes or no", ("yes", "no"), "no") != "yes":
            return
    commit = Exec(queue.delete(task, store))
    say(f"Deleted {task.id}" + (f" (its branch was at {commit})" if commit else ""))
