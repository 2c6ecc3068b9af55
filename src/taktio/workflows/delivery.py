"""Branches, worktrees, commits and pull requests.

Each function is a step that may be run again after a crash: it looks at what is there before it acts.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from taktio import _project, ops
from taktio._project import (
    HOME,
    GitError,
    git,
    git_agrees,
    has_branch,
    identity,
    make_home,
    repository_root,
    safe_name,
)

from .folder import digest
from .records import PullRequest


def worktree_path(project_dir: str, branch: str) -> str:
    return f"{project_dir}/{HOME}/worktrees/{safe_name(branch.removeprefix('taktio/'))}-{digest(branch)}"


def title_of(task: str) -> str:
    line = " ".join(task.strip().partition("\n")[0].lstrip("# ").replace("\0", "").split())
    return (line if len(line) <= 72 else f"{line[:69]}...") or "Automated change"


async def check_repository(project_dir: str, branch: str) -> None:
    if repository_root(project_dir) is None:
        raise GitError(f"{project_dir} is not in a git repository; run `git init`, and commit")
    if not await git_agrees(project_dir, "rev-parse", "--verify", "--quiet", "HEAD"):
        raise GitError("the repository has no commit to start a branch from; make one")
    if branch[:1] == "-" or not await git_agrees(project_dir, "check-ref-format", f"refs/heads/{branch}"):
        raise GitError(f"{branch!r} cannot be the name of a branch; use letters, digits, - and /")


async def switch_branch(directory: str, branch: str, push: bool) -> str:
    """Check out `branch` in place. Returns the name of the branch that was left."""
    await check_repository(directory, branch)
    if push and not await git_agrees(directory, "remote", "get-url", "origin"):
        raise GitError("there is no remote `origin` to push to; add one, or pass --skip-git")
    base = await git(directory, "branch", "--show-current")
    known = await has_branch(directory, branch) or await git_agrees(
        directory, "show-ref", "--verify", "--quiet", f"refs/remotes/origin/{branch}"
    )
    await git(directory, "switch", *([] if known else ["--create"]), branch)
    return base if base != branch else ""


async def add_worktree(project_dir: str, branch: str) -> tuple[str, str]:
    """Returns the project's folder within the worktree, and the branch that the user is on."""
    await check_repository(project_dir, branch)
    path = worktree_path(project_dir, branch)
    ready = Path(f"{path}.ready")
    if not (ready.exists() and os.path.isdir(path)):
        make_home(project_dir)
        await _project.add_worktree(project_dir, path, branch=branch)
        ready.touch()
    directory = os.path.normpath(os.path.join(path, await git(project_dir, "rev-parse", "--show-prefix")))
    return directory, await git(project_dir, "branch", "--show-current")


async def remove_worktree(project_dir: str, branch: str) -> None:
    path = worktree_path(project_dir, branch)
    Path(f"{path}.ready").unlink(missing_ok=True)
    await ops.Call(_project.repair_worktree, project_dir, path)
    await _project.remove_worktree(project_dir, path)


async def head(directory: str) -> str | None:
    if repository_root(directory) is None:
        return None
    try:
        return await git(directory, "rev-parse", "--verify", "--quiet", "HEAD")
    except GitError:
        return None


async def commit_all(directory: str, branch: str, task: str) -> str:
    current = await git(directory, "branch", "--show-current")
    if current != branch:  # It may have waited for days.
        raise GitError(
            f"{directory} is on {current or 'no branch'}, and the work is for {branch}; switch back"
        )
    await git(directory, "add", "--all")
    if not await git_agrees(directory, "diff", "--cached", "--quiet"):
        title, body = title_of(task), task.replace("\0", "").strip()
        message = title if body == title else f"{title}\n\n{body}"
        await git(directory, *await identity(directory), "commit", "--quiet", "--file=-", text=message)
    return await git(directory, "rev-parse", "HEAD")


async def push_branch(directory: str, branch: str) -> None:
    await git(directory, "push", "--quiet", "origin", f"refs/heads/{branch}:refs/heads/{branch}")


async def open_pull_request(
    directory: str, branch: str, base: str, task: str, summary: str, options: PullRequest
) -> str:
    closes = f"\n\nCloses #{options.closes}" if options.closes else ""
    body = f"{task.strip()[:20_000]}\n\n---\n\n{summary[:20_000]}{closes}\n"
    return await _project.open_pull_request(
        directory, branch, base, title_of(task), body, draft=options.draft, repo=options.repo
    )


class _Comment(msgspec.Struct):
    body: str


class _Issue(msgspec.Struct):
    title: str
    body: str | None = None
    comments: tuple[_Comment, ...] = ()


async def issue_as_task(directory: str, number: int, repo: str | None) -> str:
    argv = ["issue", "view", str(number), "--json", "number,title,body,labels,comments"]
    issue = await _project.gh_json(directory, *argv, *([f"--repo={repo}"] if repo else []), type=_Issue)
    comments = [f"Comment:\n{comment.body}" for comment in issue.comments]
    return "\n\n".join(filter(None, [f"{issue.title} (#{number})", issue.body, *comments]))


_SCOPE_FILES = 300


async def review_scope(directory: str, base: str | None) -> str:
    """The files that differ from `base`, or else those that this branch has changed, for a prompt."""
    try:
        lines = await _changed_files(directory, base or "HEAD")
        for trunk in () if lines else ("origin/HEAD", "main", "master"):
            with suppress(GitError):
                lines = lines or await _changed_files(
                    directory, await git(directory, "merge-base", "HEAD", trunk)
                )
    except GitError:
        return "(There is no git history here. Find the changed files from the reports and the task.)"
    more = [f"and {len(lines) - _SCOPE_FILES} more"] if len(lines) > _SCOPE_FILES else []
    return "\n".join(f"- {line}" for line in lines[:_SCOPE_FILES] + more) or "(git shows no changed files.)"


async def _changed_files(directory: str, base: str) -> list[str]:
    changed = await git(directory, "diff", "--name-status", "--no-renames", "--relative", "-z", base, "--")
    new = await git(directory, "ls-files", "--others", "--exclude-standard", "-z")
    fields = changed.split("\0")
    notes = {"A": " (new)", "D": " (deleted)"}
    lines = [name + notes.get(kind, "") for kind, name in zip(fields[::2], fields[1::2], strict=False)]
    return lines + [f"{name} (new)" for name in new.split("\0") if name]
