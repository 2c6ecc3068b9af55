"""Queued tasks. Each is a file in .taktio/tasks/, and its state is that of its run in the store.

So nothing here needs a lock: a run has one owner, and a dead owner's run can be taken up at once.
A retry or a follow-up is a new run. The ids of these attempts are ID, ID.2, ID.3 and so on.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from taktio import ops
from taktio._project import (
    HOME,
    GitError,
    attempt,
    choose_from,
    git,
    git_agrees,
    has_branch,
    make_home,
    quote,
    repair_worktree,
    start_point,
)
from taktio.durable import BaseStore, Budget, NotFound, Unrecordable

from . import changes, delivery, takt_queue
from .folder import new_run_id, project_of, read_meta, run_folder
from .format.config import load_settings
from .plan import Plan, check_task, make_plan
from .records import VERSION, RunRequest, Unreadable, check_version

__all__ = [
    "QueuedTask",
    "RunAttempt",
    "add",
    "check_ended",
    "delete",
    "diff",
    "find",
    "follow_up",
    "go_on",
    "keep",
    "latest_attempt",
    "merge",
    "request_of",
    "task_folder",
    "tasks",
]

_STATUSES = {"done": "completed", "parked": "waiting", "ready": "answered"}


@dataclass(frozen=True)
class RunAttempt:
    request: RunRequest
    status: str = "pending"
    error: str | None = None

    @property
    def run_id(self) -> str:
        return self.request.run_id or ""


def recorded_request(store: BaseStore, run_id: str) -> RunRequest:
    try:
        request: RunRequest = store.arguments(run_id)[0]
    except Unrecordable as error:
        raise Unreadable(f"run {run_id!r} is from a later release ({error}); upgrade taktio") from None
    return request


def request_of(store: BaseStore, run_id: str) -> RunRequest:
    """A run's request, for the place where its project is now."""
    request = recorded_request(store, run_id)
    around_store = os.path.dirname(os.path.dirname(store.path))
    return request.moved_to(project_of(run_id, around_store, request.project_dir, ".") or request.project_dir)


def latest_attempt(store: BaseStore | None, request: RunRequest) -> RunAttempt:
    latest = RunAttempt(request)
    while found := _look_up(store, request):
        latest, request = found, _retry(found.request)
        if found.status not in ("failed", "completed"):
            break
    return latest


def go_on(store: BaseStore, attempt: RunAttempt, *, reopen: bool, budget: Budget | None) -> RunRequest:
    """The request that takes `attempt` further. A run that was stopped stays so, unless `reopen`."""
    if attempt.status == "failed" and _meta(attempt.request).get("status") == "failed":
        return _retry(attempt.request)
    # Any other failure was not the workflow's, but such as a full disk. The journal knows where it struck.
    if attempt.status == "failed" or (attempt.status in ("stopped", "over_budget") and (reopen or budget)):
        store.reopen(attempt.run_id, budget=budget)
    return attempt.request


def _look_up(store: BaseStore | None, request: RunRequest) -> RunAttempt | None:
    try:
        if store is not None:
            info = store.status(request.run_id or "")
            status = _STATUSES.get(info.status, info.status)
            return RunAttempt(request_of(store, info.id), status, info.reason or None)
    except NotFound:
        pass
    meta = _meta(request)  # A run that was pruned from the store must not be taken for a new one.
    is_over = meta.get("status") in ("completed", "failed")
    return RunAttempt(request, meta["status"], meta.get("error")) if is_over else None


def _meta(request: RunRequest) -> dict[str, str]:
    return read_meta(run_folder(request.project_dir, request.run_id or ""))


def _retry(request: RunRequest) -> RunRequest:
    numbered = re.fullmatch(r"(.*)\.([0-9]+)", request.run_id or "") if request.retry_of else None
    run_id = f"{numbered[1]}.{int(numbered[2]) + 1}" if numbered else f"{request.run_id}.2"
    return replace(request, run_id=run_id, retry_of=request.run_id, assistant_calls=0, follows_up=False)


class _TaskFile(msgspec.Struct):
    version: int
    added: float
    request: RunRequest


@dataclass(frozen=True, kw_only=True)
class QueuedTask(RunAttempt):
    """A task, as its latest attempt has left it."""

    id: str
    project_dir: str
    first: RunRequest  # As it was queued.

    @property
    def is_runnable(self) -> bool:
        return self.status in ("pending", "interrupted", "answered")

    @property
    def branch(self) -> str:
        return self.request.branch or ""

    @property
    def worktree(self) -> str | None:
        path = delivery.worktree_path(self.project_dir, self.branch)
        return path if os.path.isdir(path) else None


def task_folder(project_dir: str) -> Path:
    return Path(project_dir, HOME, "tasks")


async def check(request: RunRequest) -> Plan:
    """Refuses now whatever would keep the task from starting."""
    check_task(request.task)
    plan = await ops.Call(make_plan, request)
    await delivery.check_repository(
        request.project_dir, request.branch or f"{plan.settings.git.default_branch_prefix}x"
    )
    if base := plan.settings.git.base_branch:
        await delivery.base_commit(request.project_dir, base)
    return plan


async def add(request: RunRequest, *, shares_branch: bool = False) -> QueuedTask:
    """Queue a task. One that `shares_branch`, as on a pull request, may follow completed ones there."""
    project, task_id = request.project_dir, request.run_id or new_run_id(request.task)
    request = replace(request, run_id=task_id, worktree=True, attended=False, assistant_calls=0)
    settings = (await check(request)).settings
    request = replace(
        request, branch=(branch := request.branch or settings.git.default_branch_prefix + task_id)
    )
    if branch == await git(project, "branch", "--show-current"):
        raise GitError(f"you are on the branch {branch}, and a task needs one of its own; name another")
    for other in _files(project, []).values():
        if other.branch == branch and not (
            shares_branch and latest_attempt(None, other).status == "completed"
        ):
            raise GitError(f"the task {other.run_id} has the branch {branch}; merge or delete it first")
    task = QueuedTask(request, id=task_id, project_dir=project, first=request)
    await keep(task)
    return task


async def keep(task: QueuedTask) -> None:
    """Give a task its file. One from takt's queue gets it when it starts."""
    make_home(task.project_dir)
    (folder := task_folder(task.project_dir)).mkdir(exist_ok=True)
    if not (folder / f"{task.id}.json").exists():
        content = msgspec.json.format(msgspec.json.encode(_TaskFile(VERSION, time.time(), task.first)))
        await ops.WriteFile(folder / f"{task.id}.json", content + b"\n")


def _files(project_dir: str, problems: list[str]) -> dict[str, RunRequest]:
    found = {}
    for path in task_folder(project_dir).glob("*.json"):
        try:
            fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, object])
            check_version(str(path), fields.get("version"))
            found[path.stem] = msgspec.convert(fields, _TaskFile)
        except FileNotFoundError:
            continue
        except Unreadable as error:
            problems.append(str(error))
        except (msgspec.DecodeError, UnicodeError) as error:
            problems.append(f"{path} is not a task ({error}); correct or remove it")
    in_order = sorted(found.items(), key=lambda item: item[1].added)
    taken = {path.stem for path in task_folder(project_dir).glob("takt-*")}
    ours = {name: replace(file.request.moved_to(project_dir), run_id=name) for name, file in in_order}
    return ours | takt_queue.pending_tasks(project_dir, taken, problems)


def tasks(project_dir: str, store: BaseStore | None, problems: list[str]) -> list[QueuedTask]:
    """Oldest first. A file that cannot be read is named in `problems`, and holds up no other."""
    found = []
    for name, request in _files(project_dir, problems).items():
        try:
            found.append(
                QueuedTask(
                    **vars(latest_attempt(store, request)), id=name, project_dir=project_dir, first=request
                )
            )
        except Unreadable as error:
            problems.append(str(error))
    return found


def find(among: list[QueuedTask], name: str) -> QueuedTask:
    """By its id, its branch, its number in the list, or any part of its id that no other has."""
    if not among:
        raise ValueError('there are no tasks; queue one with `taktio add "what to do"`')
    exact = [task for task in among if name in (task.id, task.branch, task.run_id)]
    if not exact and name.isdecimal() and len(name) < 4:  # Every id holds some digits, by chance.
        if not 1 <= int(name) <= len(among):
            raise ValueError(f"there is no task {name}; `taktio list` numbers them from 1 to {len(among)}")
        return among[int(name) - 1]
    found = exact or [task for task in among if name in task.id]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{quote(name)} fits {len(found)} tasks: {', '.join(task.id for task in found)}")
    raise ValueError(f"there is no task {quote(name)}. {choose_from(name, [task.id for task in among])}")


async def diff(task: QueuedTask) -> bytes:
    """All that the task has changed, committed or not, as a patch."""
    project = task.project_dir
    if not await has_branch(project, task.branch):
        return b""
    trunk = task.request.base_branch or load_settings(project).git.base_branch
    start = (trunk and await start_point(project, trunk)) or "HEAD"
    base = await git(project, "merge-base", start, f"refs/heads/{task.branch}")
    if task.worktree is None:
        return (await attempt([*changes.DIFF, base, f"refs/heads/{task.branch}", "--"], project)).stdout
    await ops.Call(repair_worktree, project, task.worktree)
    if not await git_agrees(task.worktree, "rev-parse", "HEAD"):  # Or its work would pass for none.
        raise GitError(f"git has lost track of the worktree; run `git worktree repair {task.worktree}`")
    return await changes.patch(task.worktree, base)


async def merge(task: QueuedTask, *, only_stage: bool = False) -> None:
    """Merge a completed task into the user's branch, and forget it. A conflict changes nothing.

    With `only_stage`, its changes are staged for the user to try, and the task stays.
    """
    project, branch = task.project_dir, f"refs/heads/{task.branch}"
    if task.status != "completed":
        raise ValueError(f"the task {task.id} is {task.status}, and only a completed one can be merged")
    if await git_agrees(project, "rev-parse", "--verify", "--quiet", "MERGE_HEAD") or await git(
        project, "ls-files", "--unmerged"
    ):
        raise GitError("another merge is in progress; finish it first")
    how = ("--squash", "--ff", branch) if only_stage else ("--no-edit", "--end-of-options", task.branch)
    try:
        await git(project, "merge", *how)
    except GitError as error:
        # A squash leaves nothing for --abort to find. One that git refused to begin must not be reset.
        is_begun = only_stage and await git(project, "ls-files", "--unmerged")
        await attempt(["git", *(("reset", "--merge") if is_begun else ("merge", "--abort"))], project)
        fix = f"To bring the task up to date: taktio list sync {task.id}"
        raise GitError(f"{error}\nNothing was changed. {fix}") from None
    if not only_stage:
        await delete(task, None)


def follow_up(task: QueuedTask, instruction: str) -> RunRequest:
    """The request that runs a task's workflow again, on its branch, for further instructions."""
    check_ended(task)
    check_task(instruction)
    earlier = "This follows up on an earlier task, whose work is already here:"
    text = f"{instruction.strip()}\n\n{earlier}\n\n{task.request.task}"
    return replace(_retry(task.request), task=text, follows_up=True, start_step=None)


def check_ended(task: QueuedTask) -> None:
    if task.status not in ("completed", "failed"):
        raise ValueError(f"the task {task.id} is {task.status}; let it complete or fail first")


async def delete(task: QueuedTask, store: BaseStore | None) -> str | None:
    """Returns the commit of the branch, if that was deleted too. One that the user named is kept."""
    project = task.project_dir
    if task.status == "running":
        raise ValueError(f"the task {task.id} is running; end it with `taktio stop {task.run_id}`")
    if store is not None:
        with suppress(NotFound):
            store.stop(task.run_id, note="its task was deleted")
    commit = None
    if not any(
        other.branch == task.branch and name != task.id for name, other in _files(project, []).items()
    ):
        await delivery.remove_worktree(project, task.branch)
    if task.branch.endswith(task.id) and await has_branch(project, task.branch):
        commit = await git(project, "rev-parse", "--short", f"refs/heads/{task.branch}")
        await git(project, "branch", "--delete", "--force", task.branch)
    if task.id.startswith("takt-"):  # It is still pending in takt's file.
        await keep(task)
        (task_folder(project) / f"{task.id}.gone").touch()
    (task_folder(project) / f"{task.id}.json").unlink(missing_ok=True)
    return commit
