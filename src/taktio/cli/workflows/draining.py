"""`taktio run` and `taktio watch`."""

import os
import time
from argparse import Namespace

from msgspec.structs import replace

from taktio import Event, Exec, TaskGroup, observe, ops, race
from taktio._project import make_home
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import open_store
from taktio.cli.terminal import complain, print_json
from taktio.cli.workflows.running import Ending, advance, budget_of, report
from taktio.cli.workflows.view import View
from taktio.durable import AlreadyRunning, Diverged, Store
from taktio.workflows import queue
from taktio.workflows.format import load_settings
from taktio.workflows.version import Unreadable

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
                endings = Exec(_Drain(project, store, view, arguments).serve(slots))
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


class _Drain:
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

    async def _runnable(self, most: int) -> list[queue.Task]:
        if not most:
            return []
        problems: list[str] = []
        busy = self._active | self._refused
        tasks = await ops.Call(queue.tasks, self._project, self._store, problems)
        for problem in set(problems) - self._reported:
            self._reported.add(problem)
            complain(problem)
        return [task for task in tasks if task.is_runnable and task.id not in busy][:most]

    async def _run(self, task: queue.Task) -> None:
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
