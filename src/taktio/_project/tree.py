"""What has changed in the working tree. These run as steps."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import translate
from functools import lru_cache
from hashlib import file_digest, sha256
from pathlib import Path

import msgspec

from taktio import ops

from .folders import HOME, mock_logs, repository_root
from .repository import GitError, attempt, git_paths

_HASHED_BYTES = 1 << 20  # A larger file is known by its size and time.
_DIFFED_FILES = 50
_OURS = "ours"
COMMITTED = "HEAD (a commit was made)"  # Stands among the changed paths.
# Outside a repository nothing says what to ignore, so leave out what tools write merely by being run.
_CACHES = {
    HOME,
    ".git",
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    "node_modules",
    ".venv",
}


async def mark_tree(directory: str, folder: str) -> str:
    """Save the state of the tree in the run's folder, and return its name there."""
    state = msgspec.json.encode(await _state(directory))
    path = Path(folder, "context", "trees", f"{sha256(state).hexdigest()[:16]}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        await ops.WriteFile(path, state)
    return str(path)


async def changes_since(directory: str, mark: str) -> list[str]:
    """The paths that differ from what `mark_tree` saw."""
    before, after = msgspec.json.decode(Path(mark).read_bytes()), await _state(directory)
    pairs = ((name, before.get(name), after.get(name)) for name in sorted(before.keys() | after.keys()))
    return [name for name, old, new in pairs if old != new and _OURS not in (old, new)]


async def diff_of(root: str, names: list[str]) -> str:
    """How these files differ from the last commit, for a reader. One that git does not know is all new."""
    plain, parts = ["git", "--literal-pathspecs", "diff", "--no-ext-diff", "--no-color"], []
    for name in names[:_DIFFED_FILES]:
        diff = (await attempt([*plain, "HEAD", "--", name], root)).stdout if repository_root(root) else b""
        parts.append(diff or (await attempt([*plain, "--no-index", "--", os.devnull, name], root)).stdout)
    rest = "".join(f"Also changed: {name}\n" for name in names[_DIFFED_FILES:])
    return b"".join(parts).decode(errors="replace") + rest


async def files_in(root: str) -> list[str]:
    """The files below `root` that `changes_since` watches."""
    if repository_root(root) is None:
        return await ops.Call(_all_files, root)
    return await git_paths(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")


def matches(path: str, patterns: Sequence[str]) -> bool:
    """Whether `path` is, or lies below, one of these paths or globs, in which `*` also matches `/`."""
    return path in patterns or bool(_compiled(tuple(patterns)).match(path))


@lru_cache(maxsize=64)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    globs = [glob for pattern in patterns for glob in _globs(os.path.normpath(pattern).lstrip("/"))]
    globs = ["*" if glob == "." else glob for glob in globs]
    return re.compile("|".join(translate(each) for glob in globs for each in (glob, f"{glob}/*")) or "(?!)")


def _globs(pattern: str) -> list[str]:
    """`**/` is any folders or none, and `fnmatch` knows only `*`."""
    before, found, after = pattern.partition("**/")
    return [before + middle + rest for rest in _globs(after) for middle in ("", "*/")] if found else [pattern]


async def _state(directory: str) -> dict[str, str]:
    """A fingerprint of each file that git does not vouch for."""
    if (root := repository_root(directory)) is not None:
        status = "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "-uall"
        with suppress(GitError):
            head, *entries = await git_paths(directory, *status, "-z", ".")
            spaces = {"?": 1, "1": 8, "u": 10}
            names = [line.split(" ", spaces[line[0]])[-1] for line in entries if line[:1] in spaces]
            return {COMMITTED: head} | await ops.Call(_fingerprints, root, names, True)
    return await ops.Call(lambda: _fingerprints(directory, _all_files(directory), False))


def _all_files(directory: str) -> list[str]:
    names = []
    for folder, below, files in os.walk(directory):
        below[:] = [name for name in below if name not in _CACHES]
        names += [os.path.join(folder, name)[len(directory) + 1 :] for name in files]
    return names


def _fingerprints(root: str, names: list[str], by_content: bool) -> dict[str, str]:
    ours = _own_files()
    prints = {}
    for name in names:
        path, shown = os.path.join(root, name), os.fsencode(name).decode(errors="backslashreplace")
        try:
            status = os.lstat(path)
            prints[shown] = f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns}"
            if (status.st_dev, status.st_ino) in ours:
                prints[shown] = _OURS
            elif by_content and stat.S_ISREG(status.st_mode) and status.st_size <= _HASHED_BYTES:
                with open(path, "rb") as file:
                    prints[shown] = f"{status.st_mode:o} {file_digest(file, 'sha256').hexdigest()[:16]}"
        except OSError:
            prints.setdefault(shown, "gone")
    return prints


def _own_files() -> set[tuple[int, int]]:
    """What this process writes to: redirected output, logs, a store. No agent changed those."""
    found = set()
    for file in [*map(int, os.listdir("/dev/fd")), *filter(None, mock_logs())]:
        with suppress(OSError):
            status = os.stat(file)  # type: ignore[arg-type]
            found.add((status.st_dev, status.st_ino))
    return found
