"""Queued tasks. Each is a file in .taktio/tasks/, and its state is that of its run in the store.

So nothing here needs a lock: a run has one owner, and a dead owner's run can be taken up at once.
A failed run is retried as a new one. The ids of these attempts are ID, ID.2, ID.3 and so on.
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
    identity,
    make_home,
    quote,
    repair_worktree,
)
from taktio.durable import Budget, NotFound, Store

from . import delivery
from .folder import new_run_id, project_of, read_meta, run_folder
from .plan import check_task, make_plan
from .program import moved, recorded_request
from .records import VERSION, RunRequest, Unreadable, check_version

_STATUSES = {"done": "completed", "parked": "waiting", "ready": "answered"}


@dataclass(frozen=True)
class RunAttempt:
    request: RunRequest
    status: str = "pending"
    error: str | None = None

    @property
    def run_id(self) -> str:
        return self.request.run_id or ""


def request_of(store: Store, run_id: str) -> RunRequest:
    """A run's request, for the place where its project is now."""
    request = recorded_request(store, run_id)
    around_store = os.path.dirname(os.path.dirname(store.path))
    return moved(request, project_of(run_id, around_store, request.project_dir, ".") or request.project_dir)


def latest_attempt(store: Store | None, request: RunRequest) -> RunAttempt:
    latest = RunAttempt(request)
    while found := _look_up(store, request):
        latest, request = found, _retry(found.request)
        if found.status != "failed":
            break
    return latest


def go_on(store: Store, attempt: RunAttempt, *, reopen: bool, budget: Budget | None) -> RunRequest:
    """The request that takes `attempt` further. A run that was stopped stays so, unless `reopen`."""
    if attempt.status == "failed" and _meta(attempt.request).get("status") == "failed":
        return _retry(attempt.request)
    # Any other failure was not the workflow's, but such as a full disk. The journal knows where it struck.
    if attempt.status == "failed" or (attempt.status in ("stopped", "over_budget") and (reopen or budget)):
        store.reopen(attempt.run_id, budget=budget)
    return attempt.request


def _look_up(store: Store | None, request: RunRequest) -> RunAttempt | None:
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
    return replace(request, run_id=run_id, retry_of=request.run_id, assistant_calls=0)


BRANCH_PREFIX = "taktio/"


class _TaskFile(msgspec.Struct):
    version: int
    added: float
    request: RunRequest


@dataclass(frozen=True, kw_only=True)
class QueuedTask(RunAttempt):
    """A task, as its latest attempt has left it."""

    id: str
    project_dir: str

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


async def add(request: RunRequest) -> QueuedTask:
    """Refuses now whatever would keep the task from starting."""
    check_task(request.task)
    task_id = new_run_id(request.task)
    branch = request.branch or BRANCH_PREFIX + task_id
    request = replace(
        request, run_id=task_id, branch=branch, worktree=True, attended=False, assistant_calls=0
    )
    make_plan(request)
    await delivery.check_repository(request.project_dir, branch)
    if branch == await git(request.project_dir, "branch", "--show-current"):
        raise GitError(f"you are on the branch {branch}, and a task needs one of its own; name another")
    for other in _files(request.project_dir, []).values():
        if other.branch == branch:
            raise GitError(f"the task {other.run_id} has the branch {branch}; merge or delete it first")
    make_home(request.project_dir)
    (folder := task_folder(request.project_dir)).mkdir(exist_ok=True)
    content = msgspec.json.format(msgspec.json.encode(_TaskFile(VERSION, time.time(), request)))
    await ops.WriteFile(folder / f"{task_id}.json", content + b"\n")
    return QueuedTask(request, id=task_id, project_dir=request.project_dir)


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
    return {name: replace(file.request, run_id=name, project_dir=project_dir) for name, file in in_order}


def tasks(project_dir: str, store: Store | None, problems: list[str]) -> list[QueuedTask]:
    """Oldest first. A file that cannot be read is named in `problems`, and holds up no other."""
    found = []
    for name, request in _files(project_dir, problems).items():
        try:
            found.append(QueuedTask(**vars(latest_attempt(store, request)), id=name, project_dir=project_dir))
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
    base = await git(project, "merge-base", "HEAD", f"refs/heads/{task.branch}")
    command = ["git", "diff", "--no-color", "--no-ext-diff"]
    if task.worktree is None:
        return (await attempt([*command, base, f"refs/heads/{task.branch}", "--"], project)).stdout
    await ops.Call(repair_worktree, project, task.worktree)
    if not await git_agrees(task.worktree, "rev-parse", "HEAD"):  # Or its work would pass for none.
        raise GitError(f"git has lost track of the worktree; run `git worktree repair {task.worktree}`")
    patch = (await attempt([*command, base, "--"], task.worktree)).stdout
    new = await attempt(["git", "ls-files", "--others", "--exclude-standard", "-z"], task.worktree)
    for name in filter(None, os.fsdecode(new.stdout).split("\0")):
        patch += (await attempt([*command, "--no-index", "--", os.devnull, name], task.worktree)).stdout
    return patch


async def merge(task: QueuedTask) -> None:
    """Merge a completed task into the user's branch, and forget it. A conflict changes nothing."""
    project = task.project_dir
    if task.status != "completed":
        raise ValueError(f"the task {task.id} is {task.status}, and only a completed one can be merged")
    if await git_agrees(project, "rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
        raise GitError("another merge is in progress; finish it first")
    try:
        await git(project, *await identity(project), "merge", "--no-edit", "--end-of-options", task.branch)
    except GitError as error:
        await attempt(["git", "merge", "--abort"], project)
        raise GitError(f"{error}\nNothing was changed. To merge by hand: git merge {task.branch}") from None
    await delete(task, None)


async def delete(task: QueuedTask, store: Store | None) -> str | None:
    """Returns the commit of the branch, if that was deleted too. One that the user named is kept."""
    project = task.project_dir
    if task.status == "running":
        raise ValueError(f"the task {task.id} is running; end it with `taktio stop {task.run_id}`")
    if store is not None:
        with suppress(NotFound):
            store.stop(task.run_id, note="its task was deleted")
    commit = None
    await delivery.remove_worktree(project, task.branch)
    if task.branch == BRANCH_PREFIX + task.id and await has_branch(project, task.branch):
        commit = await git(project, "rev-parse", "--short", f"refs/heads/{task.branch}")
        await git(project, "branch", "--delete", "--force", task.branch)
    (task_folder(project) / f"{task.id}.json").unlink(missing_ok=True)
    return commit
