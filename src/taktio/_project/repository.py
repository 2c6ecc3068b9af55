"""Running git and gh, and keeping worktrees.

Text from users and models reaches them as arguments or input, never as script.
"""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from taktio import ops
from taktio._guard import child_environment
from taktio.durable.sqlite import FileLock

NO_HOOKS = "-c", "core.hooksPath=/dev/null"
# These may write the index, which has a hook, and `core.hooksPath` may name a folder that an agent can edit.
_WITHOUT_HOOKS = frozenset({"add", "diff", "reset", "status"})
_STAND_IN = "-c", "user.name=taktio", "-c", "user.email=taktio@localhost"  # As on a fresh CI machine.
_SECONDS = 600
_TO_A_REMOTE = frozenset({"clone", "fetch", "ls-remote", "pull", "push"})
_NEVER_PROMPT = {"GIT_TERMINAL_PROMPT": "0", "GH_PROMPT_DISABLED": "1", "GIT_OPTIONAL_LOCKS": "0"}
# A hook sets these, and they would point a worktree's commands back at the user's checkout.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(Exception):
    """git or gh is missing, or has failed."""


async def attempt(argv: list[str], directory: str, text: str | None = None) -> ops.RunResult:
    # Not `ops.Run`: a run's tools are killed with it, and a git that is killed leaves its locks behind.
    return await ops.Call(_run, argv, directory, (text or "").encode())


def _run(argv: list[str], directory: str, given: bytes) -> ops.RunResult:
    # Hooks and filters run the repository's code, which an agent may have written.
    signs_in = argv[0] != "git" or not _TO_A_REMOTE.isdisjoint(argv)
    inherited = child_environment(("GH_", "GITHUB_") if signs_in else (), trusted=signs_in)
    env = {name: value for name, value in inherited.items() if name not in _OF_A_HOOK} | _NEVER_PROMPT
    if argv[0] == "git" and _subcommand(argv) in _WITHOUT_HOOKS:
        argv = ["git", *NO_HOOKS, *argv[1:]]
    elif argv[0] == "git" and _subcommand(argv) in ("commit", "merge"):
        is_nameless = _run(["git", "var", "GIT_COMMITTER_IDENT"], directory, b"").returncode
        argv = ["git", *(_STAND_IN if is_nameless else ()), *argv[1:]]
    try:
        done = subprocess.run(
            argv, cwd=directory, env=env, input=given, capture_output=True, timeout=_SECONDS
        )
    except FileNotFoundError:
        missing = f"`{argv[0]}` is not on PATH; install it" if os.path.isdir(directory) else None
        raise GitError(missing or f"the folder {directory} is gone") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"`{argv[0]}` did not finish in {_SECONDS} s") from None
    return ops.RunResult(done.returncode, done.stdout, done.stderr)


def _subcommand(argv: list[str]) -> str:
    return next((word for word in argv[1:] if re.fullmatch(r"[a-z][a-z-]*", word)), "")


async def output(argv: list[str], directory: str, text: str | None = None) -> str:
    return _checked(argv, await attempt(argv, directory, text))


def _checked(argv: list[str], done: ops.RunResult) -> str:
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")
        raise GitError(f"`{argv[0]} {_subcommand(argv)}` failed: {said or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace").removesuffix("\n")


async def git(directory: str, *arguments: str, text: str | None = None) -> str:
    return await output(["git", *arguments], directory, text)


async def git_agrees(directory: str, *arguments: str) -> bool:
    return (await attempt(["git", *arguments], directory)).returncode == 0


async def has_branch(directory: str, branch: str) -> bool:
    return await git_agrees(directory, "show-ref", "--verify", "--quiet", f"refs/heads/{branch}")


async def commit_all(directory: str, message: str, *options: str) -> str:
    """Commit whatever has changed, if anything has, with these options of git's. Returns the head."""
    await git(directory, *options, "add", "--all")
    if not await git_agrees(directory, "diff", "--cached", "--quiet", "--no-relative"):
        await git(directory, *options, "commit", "--quiet", "--file=-", text=message)
    return await git(directory, "rev-parse", "HEAD")


async def git_paths(directory: str, *arguments: str) -> list[str]:
    """The entries that a command prints under `-z`, as names that the file system knows."""
    _checked(argv := ["git", *arguments], done := await attempt(argv, directory))
    return os.fsdecode(done.stdout).split("\0")[:-1]


async def start_point(directory: str, name: str) -> str | None:
    """The commit that `name` means here, else the head of that branch on `origin`, as last fetched."""
    for ref in name, f"refs/remotes/origin/{name}":
        argv = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"]
        if (done := await attempt(argv, directory)).returncode == 0:
            return done.stdout.decode().strip()
    return None


async def add_worktree(
    directory: str, path: str, start: str = "HEAD", branch: str | None = None, *, hooks: bool = True
) -> str:
    """Make a worktree at `path`, in place of what a crash left there. Returns `directory`'s match in it.

    It is on `branch`, which is made at `start` if it is new. With no branch, it is detached at `start`.
    Turn `hooks` off for a stranger's commit: `core.hooksPath` may name a folder in it.
    """
    how = ["--no-track", "-b", branch, path, start] if branch else ["--detach", path, start]
    if branch and await has_branch(directory, branch):
        how = [path, branch]
    argv = ["git", *(() if hooks else NO_HOOKS), "worktree", "add", "--quiet", *how]
    await ops.Call(_replace_worktree, directory, path, argv)
    inside = os.path.normpath(os.path.join(path, await git(directory, "rev-parse", "--show-prefix")))
    os.makedirs(inside, exist_ok=True)
    return inside


async def remove_worktree(directory: str, path: str) -> None:
    """Remove a worktree with all that is in it, or whatever part of one is there."""
    await ops.Call(_replace_worktree, directory, path, None)


def repair_worktree(directory: str, path: str) -> None:
    """Join a worktree to the repository of `directory` again, after both were moved or copied. It blocks."""
    # `git worktree repair` follows the old link if it still leads anywhere, and so takes a copy's original.
    link = Path(path, ".git")
    if link.is_file():
        entry = _git_folder(directory) / "worktrees" / Path(os.fsdecode(link.read_bytes().strip())).name
        if entry.is_dir() and not (entry / "gitdir").read_bytes().startswith(bytes(link.resolve())):
            link.write_bytes(b"gitdir: %b\n" % bytes(entry))
            (entry / "gitdir").write_bytes(b"%b\n" % bytes(link.resolve()))


def _git_folder(directory: str) -> Path:
    argv = ["git", "rev-parse", "--git-common-dir"]
    return Path(directory, _checked(argv, _run(argv, directory, b""))).resolve()


def _replace_worktree(directory: str, path: str, add: list[str] | None) -> None:
    """One at a time in a repository, for git trips over a worktree that another git is halfway through.

    It is all one blocking call, so that a cancellation cannot free the lock while git is still at work.
    """
    lock = FileLock(_git_folder(directory) / "taktio-worktrees.lock")
    while not lock.acquire():
        time.sleep(0.02)
    try:
        _run(["git", "worktree", "remove", "--force", "--force", path], directory, b"")
        shutil.rmtree(path, ignore_errors=True)
        if add is not None:
            _checked(add, _run(add, directory, b""))
    finally:
        lock.release()
