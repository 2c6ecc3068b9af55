"""A workflow as a durable program: get ready, walk the steps, deliver the work."""

import os
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec.structs import replace

from taktio import durable, handle, ops
from taktio._project import GitError, Problem, WorkflowError, ignored_paths, make_home, repair_worktree
from taktio.agents import Provider
from taktio.core.lowlevel import Bound, Stepper, current_host
from taktio.durable import BaseStore, Budget, Diverged, NotFound, Store
from taktio.durable.sqlite import store_path

from . import delivery, protection
from .engine import RunState, WorkflowScope, walk
from .environment import prepare_runtime
from .folder import (
    RunFolder,
    copy_nearby,
    copy_readable,
    nearby_folder,
    new_run_id,
    project_of,
    run_folder,
)
from .format.config import load_settings
from .format.model import COMPLETE
from .plan import LoadPlan, Plan, check_gates, check_task, make_plan, prepare
from .queue import recorded_request
from .records import Abort, Frame, Reason, Result, ResumePoint, RunRequest, rebased

__all__ = ["budget_for", "start"]

# `max_steps` is what bounds a workflow. These only stop one that has run away.
BUDGET = Budget(steps=200_000, seconds=7 * 86_400.0, tokens=500_000_000, cost=200.0, needs_price=False)
_PROJECT = ContextVar[str]("project")  # Where whoever resumes a run has found it.


class WorkflowFailed(Exception):
    """Marks a run as failed in its store. `run` gives callers the `result` instead."""

    result: Result


async def run(
    name_or_path: str | os.PathLike[str],
    *,
    task: str,
    provider: str | Provider | None = None,
    model: str | None = None,
    project_dir: str | os.PathLike[str] = ".",
    directory: str | os.PathLike[str] | None = None,
    branch: str | None = None,
    auto_pr: bool | None = None,
    interactive: bool = False,
    run_id: str | None = None,
    retry_of: str | None = None,
    store: BaseStore | None = None,
    budget: Budget | None = None,
) -> Result:
    """Run a workflow on `task`. A workflow that aborts gives a `Result` too, whose `status` says so.

    Inside a durable program it is simply part of that program's run. Otherwise it is a run of its own.

    Args:
        name_or_path: A workflow's name, or its file.
        task: What to do, in at most 1 MiB. It is never expanded as a template.
        provider: A provider's name, or any `taktio.agents.Provider`, in place of the settings'.
        model: The named provider's model, in place of the settings'.
        project_dir: The folder that holds `.takt/`, and gets `.taktio/`.
        directory: Where agents work, if not in the project's folder.
        branch: Work in a git worktree of its own, and commit the result on this branch.
        auto_pr: Whether to push `branch` and open a pull request. By default, as the settings say.
        interactive: Whether `interactive_only` rules and `requires_user_input` steps are in play.
        run_id: Call again with the same id and arguments to resume the run, or to get its result.
        retry_of: The id of a failed run, to go on from the step that failed.
        store: By default `$TAKTIO_STORE`, or `.taktio/runs.db` in the project.
        budget: By default $200, 500 million tokens, 7 days and 200,000 recorded steps.

    Raises:
        WorkflowError: Before any agent runs, if a file or a setting cannot be used.
        taktio.durable.Parked: While the run waits for a person.
    """
    check_task(task)
    if branch and directory:
        raise ValueError("`branch` makes a worktree to work in, so pass it or `directory`, and not both")
    if auto_pr and not branch:
        raise ValueError("a pull request needs a branch, so pass `branch` with `auto_pr`")
    given = provider if isinstance(provider, Provider) else None
    if given and model:
        raise ValueError("a Provider has its own model, so leave `model` out, or pass the provider's name")
    request = RunRequest(
        workflow=name_or_path if isinstance(name_or_path, str) else os.path.join(".", name_or_path),
        task=task,
        project_dir=os.fspath(project_dir),
        directory=None if directory is None else os.fspath(directory),
        run_id=run_id,
        provider=provider if isinstance(provider, str | None) else "mock",  # Which needs no settings.
        model=model,
        interactive=interactive,
        retry_of=retry_of,
        branch=branch,
        worktree=branch is not None,
        auto_pr=auto_pr,
    )
    if not isinstance(current_host(), Stepper):
        return await start(request, store, budget=budget, provider=given)
    program = execute(request, given)
    return await outcome(program if budget is None else budget.limit(program))


async def start(
    request: RunRequest,
    store: BaseStore | None,
    *,
    budget: Budget | None = None,
    provider: Provider | None = None,
    plan: Plan | None = None,
) -> Result:
    """Start or resume `request` as a run of its own. `plan` is its plan, if that has been made."""
    request = replace(
        request,
        run_id=request.run_id or new_run_id(request.task),
        project_dir=os.path.abspath(request.project_dir),
        directory=request.directory and os.path.abspath(request.directory),
    )

    async def with_provider(request: RunRequest) -> Result:
        return await execute(request, provider)

    opened, recorded, fresh = await ops.Call(_open, request, store, plan, provider is not None)
    if fresh and budget is None:
        budget = budget_for(request.max_cost) or BUDGET
    try:
        function = execute if provider is None else with_provider
        with Bound(_PROJECT, request.project_dir):
            program = opened.run(request.run_id or "", function, recorded, budget=budget)
            result = await outcome(handle(program, {LoadPlan: lambda _: fresh}) if fresh else program)
        return replace(result, folder=run_folder(request.project_dir, result.run_id))
    except Diverged as error:
        if isinstance(error.__cause__, WorkflowError):  # It was refused here, and its history is whole.
            raise error.__cause__ from None
        raise
    finally:
        if store is None:
            opened.close()


def budget_for(max_cost: float | None) -> Budget | None:
    return None if max_cost is None else replace(BUDGET, cost=max_cost, needs_price=True)


def _open(
    request: RunRequest, store: BaseStore | None, plan: Plan | None, has_provider: bool
) -> tuple[BaseStore, RunRequest, Plan | None]:
    """With the request as the store knows it, and the plan if the run is new.

    A broken workflow uses up no id, and leaves nothing behind.
    """
    path = store_path(request.project_dir)
    if store is None and os.path.exists(path):
        store = Store(path)
    with suppress(NotFound):
        if store is not None:
            return store, _as_recorded(store, request), None
    plan = plan or make_plan(request)
    check_gates(plan.workflow, plan.settings, has_provider=has_provider)
    make_home(request.project_dir)
    return store or Store(path), request, plan


def _as_recorded(store: BaseStore, request: RunRequest) -> RunRequest:
    """A run keeps the request that it began with, wherever its project has gone since."""
    run_id, project = request.run_id or "", request.project_dir
    recorded = recorded_request(store, run_id)
    if project_of(run_id, project) and recorded.moved_to(project) == request:
        return recorded
    is_open = store.status(run_id).status not in ("done", "failed")
    if is_open and "://" not in store.path and not os.path.isdir(project):  # A server's runs work elsewhere.
        raise ValueError(
            f"run {run_id!r} began in {project}, which is gone; resume it from the project's new folder"
        )
    return request


async def outcome(program: Awaitable[Result]) -> Result:
    try:
        return await program
    except WorkflowFailed as failed:
        return failed.result


async def execute(request: RunRequest, provider: Provider | None = None) -> Result:
    """The function that a store records, and that `taktio resume` imports."""
    with durable.matched_by("workflow"):
        return await _run_plan(request, provider)


async def _run_plan(request: RunRequest, provider: Provider | None) -> Result:
    plan = await durable.step(prepare, request, idempotent=True)
    if isinstance(plan, Problem):
        raise WorkflowError(plan)
    plan = _relocated(plan, request)
    _check_machine(plan, provider)
    job = _WorkflowRun(request.with_pull_request(plan.settings.git), plan, provider)
    try:
        await job.get_ready()
        with protection.protection_of(plan.settings.project_dir, plan.folder).in_hand():
            await job.work()
        await job.deliver()
    except Abort as abort:
        failed = WorkflowFailed(abort.message)
        failed.result = await job.finish(abort)
        raise failed from abort
    return await job.finish(None)


def _check_machine(plan: Plan, provider: Provider | None) -> None:
    """A run may go on where there is no sandbox. Its plan is fixed, so the present settings may free it."""
    if plan.format.version == 1:  # Its gates are confined nowhere.
        return
    try:
        check_gates(plan.workflow, plan.settings, has_provider=provider is not None)
    except WorkflowError:
        if load_settings(plan.settings.project_dir).sandbox is not None:
            raise


def _relocated(plan: Plan, request: RunRequest) -> Plan:
    """The plan for where the project is now. No replay depends on that: steps are matched by id."""
    old = plan.settings.project_dir
    new = project_of(plan.run_id, _PROJECT.get(request.project_dir), old, ".") or old
    if new != old and request.worktree:
        repair_worktree(new, delivery.worktree_path(new, request.branch or ""))
    directory = request.moved_to(new).directory or ""
    return replace(
        plan,
        folder=run_folder(new, plan.run_id),
        directory=directory if os.path.isabs(directory) else rebased(plan.directory, old, new),
        settings=replace(plan.settings, project_dir=new),
    )


class _WorkflowRun:
    def __init__(self, request: RunRequest, plan: Plan, provider: Provider | None) -> None:
        start = plan.start or ResumePoint(Frame(plan.workflow.initial_step))
        self._request = request
        self._project = plan.settings.project_dir
        self._frame = start.frame
        self._run = run = RunState(request, plan, RunFolder(plan.folder), plan.directory, provider)
        run.user_inputs, run.iteration = start.user_inputs, start.steps_taken
        run.series, run.ignored = start.series or plan.run_id, start.ignored
        if plan.workflow.max_steps and not (request.ignore_exceed or plan.settings.ignore_exceed):
            run.max_steps = plan.workflow.max_steps + start.steps_taken
        self._git = plan.settings.git
        self._base_branch = ""
        self._facts: dict[str, Any] = {}

    async def get_ready(self) -> None:
        run, request, workflow = self._run, self._request, self._run.plan.workflow
        warnings = [str(warning) for warning in workflow.warnings]
        run.folder.log("workflow_start", run_id=run.plan.run_id, workflow=workflow.name, warnings=warnings)
        run.folder.transcribe(f"# {workflow.name}", request.task)
        how = request.branch, request.push, self._git
        if request.worktree:
            inside, self._base_branch = await _git(delivery.add_worktree, self._project, *how)
            worktree = delivery.worktree_path(self._project, request.branch or "")
            # The project may have moved since that step was recorded.
            run.directory = worktree + inside.rpartition(os.path.basename(worktree))[2]
        elif request.branch:
            self._base_branch = await _git(delivery.switch_branch, run.directory, *how)
        self._facts["branch"] = request.branch
        if run.directory != self._project:
            await durable.step(copy_nearby, run.folder.path, run.directory, idempotent=True)
            run.folder.nearby = nearby_folder(run.folder.path, run.directory)
        run.describe("running")
        run.base_commit = await _git(delivery.head, run.directory)
        entries = [*run.plan.settings.prepare, *(entry for each in workflow.tree() for entry in each.prepare)]
        if entries := list(dict.fromkeys(entries)):
            arguments = (entries, run.directory, run.folder.path)
            if problem := await durable.step(prepare_runtime, *arguments, idempotent=True):
                raise Abort("prepare", problem)
            run.environment = f"{run.folder.path}/environment.json"
        if request.branch and run.ignored is None and not run.is_format_1:
            run.ignored = tuple(await _git(ignored_paths, run.directory))

    async def work(self) -> None:
        if self._frame.step != COMPLETE:  # As it is in a retry of a run whose push failed.
            ending = await walk(WorkflowScope(self._run, self._run.plan.workflow, self._frame))
            self._facts["returned"] = None if ending == COMPLETE else ending
            self._frame.step = COMPLETE

    async def deliver(self) -> None:
        run, request, facts = self._run, self._request, self._facts
        await self._bring_back_reports()
        if not request.branch:
            return
        about = request.branch, run.base_commit, delivery.commit_message(request, self._git), self._git
        try:
            commit = await _git(delivery.commit_all, run.directory, *about)
        except Abort as abort:
            raise Abort("git", f"{abort}\nThe work is not committed, and waits in {run.directory}") from abort
        facts["commit"] = commit if commit != run.base_commit or request.retry_of else None
        if request.push:
            await _git(delivery.push_branch, run.directory, request.branch)
        if request.pull_request and facts["commit"]:
            text = self._base_branch, request, self._frame.reply, self._git
            facts["pull_request"] = await _git(
                delivery.open_pull_request, run.directory, *text, reason="pull_request"
            )
        if request.worktree:
            await _git(delivery.remove_worktree, self._project, request.branch)

    async def _bring_back_reports(self) -> None:
        """An agent may have written some itself, in the copy."""
        folder = self._run.folder
        if folder.nearby != folder.path:
            await folder.flush()
            await durable.step(copy_readable, folder.nearby, folder.path, idempotent=True)
            folder.nearby = folder.path

    async def finish(self, abort: Abort | None) -> Result:
        await self._bring_back_reports()
        run = self._run
        result = Result(
            run_id=run.plan.run_id,
            status="failed" if abort else "completed",
            steps=run.steps,
            agent_calls=run.agent_calls,
            reply=self._frame.reply,
            reason=abort.reason if abort else None,
            error=abort.message if abort else None,
            tokens=run.tokens,
            cost=run.cost,
            folder=run.folder.path,
            reports=list(run.reports),
            **self._facts,
        )
        meta = msgspec.to_builtins(result)
        del meta["status"], meta["reply"], meta["folder"]
        if abort:
            meta["resume_point"] = msgspec.to_builtins(
                ResumePoint(self._frame, run.user_inputs, run.iteration, run.series, run.ignored)
            )
            run.folder.log("workflow_abort", reason=abort.reason, error=abort.message)
        else:
            run.folder.log("workflow_complete")
        run.folder.transcribe(f"## {result.status.capitalize()}", result.error or "")
        run.describe(result.status, **meta)
        await run.folder.flush()
        return result


async def _git(function: Any, *arguments: Any, reason: Reason = "git") -> Any:
    try:
        return await durable.step(function, *arguments, idempotent=True)
    except GitError as error:
        raise Abort(reason, str(error)) from error
