"""takt's queue, `.takt/tasks.yaml`. Its pending tasks count as ours, and the file is never written."""

import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from taktio._project import Node, WorkflowError, convert, quote, read_document, read_text, safe_name

from .folder import digest
from .format.config import load_settings
from .format.settings import GitSettings
from .records import RunRequest

_Number = Annotated[int, Meta(gt=0)]
_FINISH_THERE = "Finish this task with takt, or remove the key to start it from its first step."


class _TaktTask(Struct):
    name: str
    status: Literal["pending", "running", "completed", "failed", "exceeded", "pr_failed"]
    created_at: str = ""
    content: str = ""
    content_file: str = ""
    task_dir: str = ""
    workflow: str = ""
    piece: str = ""  # Earlier releases' word for a workflow.
    branch: str | None = None
    base_branch: str | None = None
    issue: _Number | None = None
    pr_number: _Number | None = None
    start_step: str | None = None
    retry_note: str = ""
    auto_pr: bool | None = None
    draft_pr: bool | None = None
    managed_pr: bool = False
    should_publish_branch_to_origin: bool = False


def pending_tasks(project_dir: str, taken: set[str], problems: list[str]) -> dict[str, RunRequest]:
    """By id, less those in `taken`. One that cannot be run is named in `problems`, and holds up no other."""
    path = Path(project_dir, ".takt", "tasks.yaml")
    found, unfinished = {}, []
    try:
        for entry in read_document(path).mapping().get("tasks", ()) if path.exists() else ():
            try:
                task = convert(entry, _TaktTask)
                # To the second, however it is spelled: a reformatted file must not run its tasks again.
                created = re.sub(r"\D", "", task.created_at)[:14]
                task_id = f"takt-{safe_name(task.name)}-{digest(task.name + created)}"
                if task.status == "pending" and task_id not in taken:
                    found[task_id] = _request(
                        entry, task, task_id, project_dir, load_settings(project_dir).git
                    )
                elif task.status != "completed" and task_id not in taken:
                    unfinished.append(f"{quote(task.name)} ({task.status})")
            except WorkflowError as error:
                problems.append(str(error))
    except WorkflowError as error:
        problems.append(str(error))
    if unfinished:
        problems.append(
            f"{path}: takt has begun {', '.join(unfinished)}; finish there, or set `status: pending`"
        )
    return found


def _request(entry: Node, task: _TaktTask, task_id: str, project_dir: str, git: GitSettings) -> RunRequest:
    for key in filter(entry.__getitem__, ("resume_point", "restart_point", "exceeded_current_iteration")):
        raise entry[key].error(f"taktio cannot go on from takt's `{key}`", _FINISH_THERE)
    if sum(map(bool, (task.content, task.content_file, task.task_dir))) != 1:
        raise entry.error("a task needs exactly one of `content`, `content_file` and `task_dir`", "Keep one.")
    folder = Path(project_dir, task.task_dir)
    text = task.content or read_text(
        Path(project_dir, task.content_file) if task.content_file else folder / "order.md"
    )
    if task.task_dir and any(path.name != "order.md" for path in folder.iterdir()):
        text += f"\n\nThe files that come with this task are in {folder}."
    opens = git.auto_pr if task.auto_pr is None else task.auto_pr
    return RunRequest(
        workflow=task.workflow or task.piece or "default",
        task=f"{text.strip()}\n\n{task.retry_note}".strip(),
        project_dir=project_dir,
        run_id=task_id,
        branch=task.branch or f"{'takt/' if task.managed_pr else git.default_branch_prefix}{task_id}",
        base_branch=task.base_branch,
        start_step=task.start_step,
        issue=task.issue,
        pr=task.pr_number,
        worktree=True,
        push=task.should_publish_branch_to_origin or bool(task.pr_number and opens),
        auto_pr=task.auto_pr,
    ).with_pull_request(git, task.draft_pr, managed=task.managed_pr)
