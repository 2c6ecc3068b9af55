"""Running git and gh. Text from users and models reaches them as arguments or input, never as script."""

import os
import subprocess

from taktio import ops

_SECONDS = 600
_NEVER_PROMPT = {"GIT_TERMINAL_PROMPT": "0", "GH_PROMPT_DISABLED": "1", "GIT_OPTIONAL_LOCKS": "0"}
# A hook sets these, and they would point a worktree's commands back at the user's checkout.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(Exception):
    """git or gh is missing, or has failed."""


async def attempt(argv: list[str], directory: str, text: str | None = None) -> ops.RunResult:
    # Not `ops.Run`: a run's tools are killed with it, and a git that is killed leaves its locks behind.
    return await ops.Call(_run, argv, directory, (text or "").encode())


def _run(argv: list[str], directory: str, given: bytes) -> ops.RunResult:
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK} | _NEVER_PROMPT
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


async def output(argv: list[str], directory: str, text: str | None = None) -> str:
    done = await attempt(argv, directory, text)
    if done.returncode:
        command = next(word for word in argv[1:] if word.isalpha() or "-" in word[1:])
        said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")
        raise GitError(f"`{argv[0]} {command}` failed: {said or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace").removesuffix("\n")


async def git(directory: str, *arguments: str, text: str | None = None) -> str:
    return await output(["git", *arguments], directory, text)


async def git_agrees(directory: str, *arguments: str) -> bool:
    return (await attempt(["git", *arguments], directory)).returncode == 0


async def has_branch(directory: str, branch: str) -> bool:
    return await git_agrees(directory, "show-ref", "--verify", "--quiet", f"refs/heads/{branch}")


async def identity(directory: str) -> list[str]:
    """Options that let git commit where nobody has said who they are, as on a fresh CI machine."""
    known = await git_agrees(directory, "var", "GIT_COMMITTER_IDENT")
    return [] if known else ["-c", "user.name=taktio", "-c", "user.email=taktio@localhost"]


def repository_root(directory: str) -> str | None:
    folder = os.path.realpath(directory)
    while not os.path.exists(os.path.join(folder, ".git")):
        folder, name = os.path.split(folder)
        if not name:
            return None
    return folder
