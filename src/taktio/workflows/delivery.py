"""Branches, worktrees, commits and pull requests.

Each function is a step that may be run again after a crash: it looks at what is there before it acts.
"""

import os
import re
from pathlib import Path

from taktio import _project, ops
from taktio._project import (
    HOME,
    GitError,
    git,
    git_agrees,
    has_branch,
    make_home,
    repository_root,
    safe_name,
    start_point,
)

from .folder import digest
from .format.settings import GitSettings
from .github import MANAGED
from .records import PullRequest, RunRequest

__all__ = [
    "add_worktree",
    "begin_merge",
    "fetch",
    "finish_merge",
    "push_branch",
    "remove_worktree",
    "title_of",
    "worktree_path",
]

_FETCH = "fetch", "--quiet", "--no-write-fetch-head"
_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)


def worktree_path(project_dir: str, branch: str) -> str:
    return f"{project_dir}/{HOME}/worktrees/{safe_name(branch.removeprefix('taktio/'))}-{digest(branch)}"


def title_of(task: str) -> str:
    line = " ".join(task.strip().partition("\n")[0].lstrip("# ").replace("\0", "").split())
    return (line if len(line) <= 72 else f"{line[:69]}...") or "Automated change"


async def check_repository(project_dir: str, branch: str) -> None:
    if repository_root(project_dir) is None:
        raise GitError(f"{project_dir} is not in a git repository; run `git init`, and commit")
    if await head(project_dir) is None:
        raise GitError("the repository has no commit to start a branch from; make one")
    if branch[:1] == "-" or not await git_agrees(project_dir, "check-ref-format", f"refs/heads/{branch}"):
        raise GitError(f"{branch!r} cannot be the name of a branch; use letters, digits, - and /")


async def fetch(directory: str, branch: str, *, must: bool = False) -> None:
    """Bring `origin/BRANCH` up to date. Unless it `must`, there may be no such branch, or no network."""
    refs = f"+refs/heads/{branch}:refs/remotes/origin/{branch}"
    await (git if must else git_agrees)(directory, *_FETCH, "origin", refs)


async def base_commit(directory: str, base: str, *, latest: bool = False) -> str:
    """Where the branch `base` is: here, or on `origin` if it is only there or the `latest` is wanted."""
    if latest or await start_point(directory, base) is None:
        await fetch(directory, base)
    remote = await start_point(directory, f"refs/remotes/origin/{base}") if latest else None
    if commit := remote or await start_point(directory, base):
        return commit
    raise GitError(
        f"the base branch {base!r} is neither here nor on `origin`; create it, or correct `base_branch`"
    )


async def _start_of(directory: str, branch: str, push: bool, settings: GitSettings) -> tuple[str, str]:
    """The commit at which `branch` begins if it is not here yet, and the branch that it is meant for."""
    await check_repository(directory, branch)
    has_origin = await git_agrees(directory, "remote", "get-url", "origin")
    if push and not has_origin:
        raise GitError(
            "there is no remote `origin` to push to; add one, or ask for no push and no pull request"
        )
    if has_origin and (push or not branch.startswith(settings.default_branch_prefix)):
        await fetch(directory, branch)
    base = settings.base_branch or await git(directory, "branch", "--show-current")
    start = await start_point(directory, remote := f"refs/remotes/origin/{branch}")
    if start and push:  # A branch that is behind could not be pushed. git moves it only forwards.
        await git_agrees(directory, *_FETCH, ".", f"{remote}:refs/heads/{branch}")
    if not start and base:
        start = await base_commit(directory, base, latest=settings.auto_fetch)
    return start or "HEAD", base if base != branch else ""


async def switch_branch(directory: str, branch: str, push: bool, settings: GitSettings) -> str:
    """Check out `branch` in place. Returns its base."""
    start, base = await _start_of(directory, branch, push, settings)
    how = [branch] if await has_branch(directory, branch) else ["--no-track", "--create", branch, start]
    await git(directory, "switch", *how)
    return base


async def add_worktree(project_dir: str, branch: str, push: bool, settings: GitSettings) -> tuple[str, str]:
    """Returns the project's folder within the worktree, and the branch's base."""
    start, base = await _start_of(project_dir, branch, push, settings)
    path = worktree_path(project_dir, branch)
    ready = Path(f"{path}.ready")
    if ready.exists() and os.path.isdir(path):
        await ops.Call(_project.repair_worktree, project_dir, path)
    else:
        make_home(project_dir)
        await _project.add_worktree(project_dir, path, start, branch)
        if settings.submodules:
            await git(path, "submodule", "update", "--init", "--recursive", "--", *settings.submodules)
        ready.touch()
    return os.path.normpath(os.path.join(path, await git(project_dir, "rev-parse", "--show-prefix"))), base


async def remove_worktree(project_dir: str, branch: str) -> None:
    path = worktree_path(project_dir, branch)
    Path(f"{path}.ready").unlink(missing_ok=True)
    await ops.Call(_project.repair_worktree, project_dir, path)
    await _project.remove_worktree(project_dir, path)


async def head(directory: str) -> str | None:
    return repository_root(directory) and await start_point(directory, "@")


def commit_message(request: RunRequest, settings: GitSettings) -> str:
    if settings.commit_message_template and request.issue:
        return _fill(settings.commit_message_template, request)
    title, body = title_of(request.task), request.task.replace("\0", "").strip()
    return title if body == title else f"{title}\n\n{body}"


def _fill(template: str, request: RunRequest, report: str = "") -> str:
    title, _, body = request.task.replace("\0", "").partition("\n")
    title = title.removesuffix(f" (#{request.issue})")
    values = {"title": title, "issue": str(request.issue), "issue_body": body.strip(), "report": report}
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)


async def commit_all(directory: str, branch: str, base: str, message: str, settings: GitSettings) -> str:
    """`base` is the commit at which the work began."""
    current = await git(directory, "branch", "--show-current")
    if current != branch:  # It may have waited for days.
        raise GitError(
            f"{directory} is on {current or 'no branch'}, and the work is for {branch}; switch back"
        )
    if problem := await _project.submodule_problem(directory, base):
        raise GitError(problem)
    options = [] if settings.allow_git_hooks else [*_project.NO_HOOKS]
    if not settings.allow_git_filters:
        for key in (await git(directory, "config", "--list", "--name-only")).split("\n"):
            options += ["-c", f"{key}="] if key.startswith("filter.") else []
    return await _project.commit_all(directory, message, *options)


async def push_branch(directory: str, branch: str) -> None:
    await git(directory, "push", "--quiet", "origin", f"refs/heads/{branch}:refs/heads/{branch}")


async def open_pull_request(
    directory: str, base: str, request: RunRequest, summary: str, settings: GitSettings
) -> str:
    options, summary = request.pull_request or PullRequest(), summary[:20_000]
    body = f"{request.task.strip()[:20_000]}\n\n---\n\n{summary}"
    if settings.pr_body_template and request.issue:
        body = _fill(settings.pr_body_template, request, summary)[:60_000]
    elif options.closes:
        body += f"\n\nCloses #{options.closes}"
    # The mark lets a workflow merge the pull request, so no task or reply may bring it along.
    while MANAGED in body:
        body = body.replace(MANAGED, "")
    body += f"\n\n{MANAGED}\n" if options.managed else "\n"
    about = request.branch or "", base, title_of(request.task), body
    return await _project.open_pull_request(directory, *about, draft=options.draft, repo=options.repo)


async def begin_merge(directory: str, commit: str) -> list[str]:
    """Merge `commit`. If files conflict, the merge is left open and they are named, from the tree's top."""
    try:
        await git(directory, "merge", "--no-edit", "--ff", "--end-of-options", commit)
    except GitError:
        unmerged = await git(directory, "diff", "--name-only", "--no-relative", "--diff-filter=U", "-z")
        if not unmerged:
            raise
        return unmerged.split("\0")[:-1]
    return []


async def finish_merge(directory: str, conflicts: list[str]) -> None:
    """Commit an open merge, once its conflicts have been resolved."""
    root = repository_root(directory) or directory
    if not await git_agrees(root, "rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
        return
    files = {name: Path(root, name) for name in conflicts}
    if left := [name for name, file in files.items() if file.is_file() and _MARKER.search(file.read_bytes())]:
        raise GitError(f"conflicts are left in {', '.join(left)}")
    await git(root, "--literal-pathspecs", "add", "--all", "--", *conflicts)
    await git(root, "commit", "--quiet", "--no-edit")
