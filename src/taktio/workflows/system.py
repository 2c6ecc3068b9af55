"""What system steps read and do. The names in their results are takt's, for rules refer to them.

Each effect may be run again after a crash. It has a `key` that is the same then, and looks before it acts.
"""

import os
import re
from contextlib import nullcontext
from itertools import combinations
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from taktio import _project, ops
from taktio._project import HOME, GitError, git, output, start_point
from taktio.durable import Store
from taktio.durable.sqlite import store_path

from . import delivery, github, queue
from .folder import new_run_id, read_meta, run_folder
from .records import RunRequest

Facts = dict[str, Any]
Number = Annotated[int, Meta(gt=0)]
_KINDS = ("pending", "running", "completed", "failed", "exceeded", "pr_failed")
_CATEGORIES = {
    "automation": ("ci", "takt-managed"),
    "bug": ("regression",),
    "deps": ("dependencies",),
    "docs": ("documentation",),
    "enhancement": ("feature",),
    "quality": ("quality-improvement", "品質改善"),
    "testing": ("test",),
    "ux": ("ui",),
    **dict.fromkeys(("infra", "performance", "planning", "security"), ()),
}


async def read_inputs(inputs: tuple[Facts, ...], request: RunRequest, directory: str, before: Facts) -> Facts:
    """A step's `context`. `before` is that of its last visit, from which selections go on to the next."""
    project, found, listed = request.project_dir, Facts(), dict[str, list[Any]]()

    async def list_open(noun: str) -> list[Any]:
        if noun not in listed:
            listed[noun] = await github.list_open(project, noun)
        return listed[noun]

    async def read(entry: Facts) -> Any:
        match entry["type"]:
            case "task_context":
                return {"exists": True, "body": request.task}
            case "branch_context":
                name = await git(directory, "branch", "--show-current")
                return {"exists": True, "name": name} if name else {"exists": False}
            case "issue_context" if request.issue:
                return _issue_facts(await github.read_issue(project, request.issue))
            case "issue_context":
                return {"exists": False}
            case "pr_context":
                return _pull_of(await git(directory, "branch", "--show-current"), await list_open("pr"))
            case "task_queue_context":
                return await ops.Call(
                    _queue_facts, project, request.run_id if entry.get("exclude_current_task") else None
                )
            case "issue_list":
                selected = found.get(entry.get("exclude_selected_from", ""), {}).get("number")
                return _overlaps(await list_open("issue"), selected)
            case "issue_selection":
                issues = [{"number": each.number, "title": each.title} for each in await list_open("issue")]
                return _next_of(issues, before.get(entry["as"], {}))
        pulls = [
            each for each in map(_pull_facts, await list_open("pr")) if _fits(each, entry.get("where", {}))
        ]
        return pulls if entry["type"] == "pr_list" else _next_of(pulls, before.get(entry["as"], {}))

    for entry in inputs:
        found[entry["as"]] = await read(entry)
    return found


def _next_of(candidates: list[Facts], last: Facts) -> Facts:
    numbers = [each["number"] for each in candidates]
    index = numbers.index(last["number"]) + 1 if last.get("number") in numbers else 0
    return {"exists": True, **candidates[index % len(numbers)]} if numbers else {"exists": False}


def _issue_facts(issue: github.GitHubIssue) -> Facts:
    comments = [
        {"author": each.author.login if each.author else "", "body": each.body} for each in issue.comments
    ]
    facts = {"exists": True, "number": issue.number, "title": issue.title, "body": issue.body or ""}
    return facts | {"labels": [label.name for label in issue.labels], "comments": comments}


def _pull_of(branch: str, pulls: list[github.GitHubPull]) -> Facts:
    for pull in pulls:
        if pull.head_ref_name == branch and not pull.is_cross_repository:
            facts = {"exists": True, "number": pull.number, "url": pull.url, "branch": branch}
            return facts | {"baseBranch": pull.base_ref_name, "title": pull.title, "body": pull.body or ""}
    return {"exists": False, "branch": branch}


def _pull_facts(pull: github.GitHubPull) -> Facts:
    return {
        "number": pull.number,
        "author": pull.author.login if pull.author else "",
        "base_branch": pull.base_ref_name,
        "head_branch": pull.head_ref_name,
        "managed_by_takt": github.MANAGED in (pull.body or ""),
        "labels": [label.name for label in pull.labels],
        "same_repository": not pull.is_cross_repository,
        "draft": pull.is_draft,
    }


def _fits(pull: Facts, where: Facts) -> bool:
    pattern = ".*".join(map(re.escape, where.get("head_branch", "*").split("*")))
    return (
        re.fullmatch(pattern, pull["head_branch"]) is not None
        and set(where.get("labels", ())) <= set(pull["labels"])
        and all(pull[key] == where[key] for key in where.keys() - {"head_branch", "labels"})
    )


def _overlaps(issues: list[github.GitHubIssue], selected: int | None) -> list[Facts]:
    """How alike the issues are, by kinds of label and words of the title. None of their text is given."""
    kinds, words = {}, {}
    for issue in issues:
        labels = {"-".join(label.name.lower().split()) for label in issue.labels}
        kinds[issue.number] = {kind for kind, others in _CATEGORIES.items() if labels & {kind, *others}}
        words[issue.number] = set[str]()
        for word in re.findall(r"[^\W_]+", issue.title.lower()):
            pieces = () if word.isascii() else (word[at : at + 3] for at in range(len(word) - 2))
            words[issue.number] |= {word, *pieces} if len(word) > 1 + word.isascii() else set()

    def score(one: int, other: int) -> int:
        return 5 * len(kinds[one] & kinds[other]) + len(words[one] & words[other])

    related: dict[int, dict[int, int]] = {number: {} for number in kinds if number != selected}
    for one, other in combinations(related, 2):
        if points := score(one, other):
            related[one][other] = related[other][one] = points
    found = []
    for number, scores in related.items():
        facts: Facts = {
            "number": number,
            "category_codes": sorted(kinds[number]),
            "related_open_issue_numbers": list(scores),
            "related_open_issue_count": len(scores),
            "duplicate_candidate": bool(scores),
            "max_related_issue_overlap_score": max(scores.values(), default=0),
        }
        if selected:
            points = score(number, selected)
            facts |= {
                "selected_issue_overlap_score": points,
                "selected_issue_duplicate_candidate": points > 0,
            }
        found.append(facts)
    return found


def _queue_facts(project: str, excluded: str | None = None) -> Facts:
    with Store(path) if os.path.exists(path := store_path(project)) else nullcontext() as store:
        tasks = [task for task in queue.tasks(project, store, []) if task.run_id != excluded]
    items = [
        {"task_name": task.id, "kind": _kind_of(task), "issue": task.request.issue, "pr": task.request.pr}
        for task in tasks
    ]
    counts = {f"{kind}_count": sum(item["kind"] == kind for item in items) for kind in _KINDS}
    return {"exists": bool(items), "total_count": len(items), **counts, "items": items}


def _kind_of(task: queue.QueuedTask) -> str:
    if task.status in ("failed", "stopped", "over_budget"):
        reason = read_meta(run_folder(task.project_dir, task.run_id)).get("reason", "")
        return {"max_steps": "exceeded", "pull_request": "pr_failed"}.get(reason, "failed")
    return task.status if task.status in _KINDS else "running"


class _NewIssue(Struct, forbid_unknown_fields=True):
    create: bool = False
    title: str = ""
    labels: tuple[str, ...] = ()


class SystemEffect(Struct):
    """An entry of `effects`, with its placeholders filled."""

    type: str
    pr: Number | None = None
    body: str = ""
    mode: str = ""
    workflow: str = ""
    task: str = ""
    issue_number: Number | None = None
    issue: _NewIssue = field(default_factory=_NewIssue)
    base_branch: str | Facts | None = None
    worktree: dict[str, bool] = {}


def ending(error: object = None, /, **more: Any) -> Facts:
    return {"success": not error, "failed": bool(error), **({"error": str(error)} if error else {}), **more}


async def act(effect: SystemEffect, request: RunRequest, key: str) -> Facts:
    """Any effect but a merge of the base. A failure is a result, for the rules to route."""
    project, number, mark = request.project_dir, str(effect.pr), f"<!-- taktio:{key} -->"
    try:
        if effect.type == "enqueue_task":
            return await _enqueue(effect, request, key, mark)
        pull = await github.read_pull(project, int(number))
        if effect.type == "comment_pr" and not any(mark in comment.body for comment in pull.comments):
            await output(
                ["gh", "pr", "comment", number, "--body-file", "-"], project, f"{effect.body}\n\n{mark}"
            )
        elif effect.type == "merge_pr" and pull.state != "MERGED":
            await output(["gh", "pr", "merge", number, "--merge", "--delete-branch"], project)
        elif effect.type == "close_pr" and pull.state != "CLOSED":
            await output(["gh", "pr", "close", number], project)
    except (GitError, ValueError) as error:
        return ending(error)
    return ending()


async def _enqueue(effect: SystemEffect, parent: RunRequest, key: str, mark: str) -> Facts:
    project, options = parent.project_dir, effect.worktree
    if effect.issue_number and effect.issue.create:
        raise ValueError("`issue_number` names an issue, so `issue.create` must be false")
    for task in (await ops.Call(_queue_facts, project))["items"]:
        if task["task_name"].endswith(key):
            return _queued(task["task_name"], project, task["issue"], task["pr"])
        for kind, number in ("issue", effect.issue_number), ("pr", effect.pr):
            if number and task[kind] == number and task["kind"] in ("pending", "running"):
                existing = {"name": task["task_name"], "status": task["kind"]}
                return ending(
                    success=False,
                    duplicate=True,
                    target={"kind": kind, "value": number},
                    existing_task=existing,
                )
    task_id = f"{new_run_id(effect.task).rpartition('-')[0]}-{key}"
    request = RunRequest(
        workflow=effect.workflow,
        task=effect.task,
        project_dir=project,
        run_id=task_id,
        provider=parent.provider,
        model=parent.model,
        max_cost=parent.max_cost,
        base_branch=await _base_branch(project, effect.base_branch),
        branch=f"takt/{task_id}" if options.get("managed_pr") else None,  # Where takt's own workflows look.
    )
    if effect.pr:
        pull = await github.read_pull(project, effect.pr)
        base = request.base_branch or pull.base_ref_name
        request = replace(request, pr=effect.pr, branch=pull.own_branch(), base_branch=base, push=True)
    else:
        plan = await queue.check(request)  # Before an issue is opened for it.
        issue = await _open_issue(project, effect, mark) if effect.issue.create else effect.issue_number
        request = replace(request, issue=issue, worktree=True, auto_pr=options.get("auto_pr"))
        managed = options.get("managed_pr", False)
        request = request.with_pull_request(plan.settings.git, options.get("draft_pr"), managed=managed)
    await queue.add(request, shares_branch=bool(effect.pr))
    return _queued(task_id, project, request.issue, request.pr)


def _queued(task_id: str, project: str, issue: int | None, pr: int | None) -> Facts:
    numbers = {name: number for name, number in (("issueNumber", issue), ("prNumber", pr)) if number}
    return ending(taskName=task_id, tasksFile=str(queue.task_folder(project) / f"{task_id}.json"), **numbers)


async def _base_branch(project: str, base: str | Facts | None) -> str | None:
    if not isinstance(base, dict):
        return base
    name: str = base["name"]
    if creation := base.get("create_if_missing"):
        await delivery.fetch(project, name)
        if await start_point(project, name) is None:
            start = await delivery.base_commit(project, creation["from"])
            await git(project, "branch", "--no-track", "--", name, start)
        if creation.get("push") and await start_point(project, f"refs/remotes/origin/{name}") is None:
            await delivery.push_branch(project, name)
    return name


async def _open_issue(project: str, effect: SystemEffect, mark: str) -> int:
    for issue in await github.list_open(project, "issue"):
        if mark in (issue.body or ""):
            return int(issue.number)
    title = effect.issue.title.strip() or delivery.title_of(effect.task)
    argv = ["gh", "issue", "create", f"--title={title}", "--body-file", "-"]
    argv += [f"--label={label}" for label in effect.issue.labels if label.strip()]
    said = await output(argv, project, f"{effect.task}\n\n{mark}")
    if not (found := re.search(r"/issues/([0-9]+)\s*$", said)):
        raise GitError(f"`gh issue create` should have printed the issue's address, and printed {said!r}")
    return int(found[1])


def sync_folder(project: str, key: str) -> str:
    return f"{project}/{HOME}/worktrees/sync-{key}"


async def begin_sync(project: str, number: int, key: str) -> tuple[str, list[str]]:
    """Merge a pull request's base into its head, in `sync_folder`. Gives its branch, and the conflicts."""
    pull = await github.read_pull(project, number)
    branch, base = pull.own_branch(), pull.base_ref_name
    for name in branch, base:
        await delivery.fetch(project, name, must=True)
    await _project.add_worktree(project, sync_folder(project, key), f"refs/remotes/origin/{branch}")
    return branch, await delivery.begin_merge(sync_folder(project, key), f"refs/remotes/origin/{base}")


async def push_sync(project: str, branch: str, conflicts: list[str], key: str) -> None:
    await delivery.finish_merge(folder := sync_folder(project, key), conflicts)
    await git(folder, "push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")
