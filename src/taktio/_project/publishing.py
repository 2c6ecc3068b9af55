"""What a commit would leave out, which gates must not see, and opening a pull request."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from taktio import ops

from .folders import HOME, repository_root
from .repository import GitError, git, git_paths, output
from .tree import matches

T = TypeVar("T")

_SUBMODULE = "160000 "


async def ignored_paths(directory: str) -> list[str]:
    """The files and whole folders that git ignores, from the top of the repository."""
    return [entry[3:].rstrip("/") for entry in await _status(directory) if entry.startswith("!!")]


async def set_aside(directory: str, keep: Sequence[str] = ()) -> list[str]:
    """Move what git ignores out of the tree, so that gates see only what a commit holds. Returns those paths.

    What matches `keep`, which are paths or globs from the top of the repository, stays. The rest waits in
    git's own folder for `put_back`, through a crash too.
    """
    root, aside = repository_root(directory) or directory, await _aside(directory)
    names = [n for n in await ignored_paths(root) if HOME not in n.split("/") and not matches(n, keep)]
    names = [n for n in names if not any(kept.startswith(f"{n}/") for kept in keep)]

    def move() -> None:
        for number, name in enumerate(names, len([*aside.glob("*")])):
            (slot := aside / f"{number:09}").mkdir(parents=True)
            (slot / "name").write_bytes(os.fsencode(name))
            shutil.move(Path(root, name), slot / "content")

    await ops.Call(move)
    return names


async def put_back(directory: str) -> None:
    """Undo `set_aside`, in place of whatever the gates have made under the same names."""
    root, aside = repository_root(directory) or directory, await _aside(directory)

    def move() -> None:
        for slot in sorted(aside.glob("*"), reverse=True):  # The oldest has the last word.
            if os.path.lexists(slot / "content"):
                path = Path(root, os.fsdecode((slot / "name").read_bytes()))
                path.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(path):
                    shutil.move(path, slot / "replaced")
                shutil.move(slot / "content", path)
            shutil.rmtree(slot)

    await ops.Call(move)


async def submodule_problem(directory: str, base: str) -> str | None:
    """Why work in submodules or nested repositories would be lost, if any would. `base` is where it began."""
    root = repository_root(directory) or directory
    staged = (await git(root, "ls-files", "--stage", "-z")).split("\0")
    names = [entry.partition("\t")[2] for entry in staged if entry.startswith(_SUBMODULE)]
    # git is not run in a repository that the work has made, since its settings may name any command.
    lost = [entry[3:-1] for entry in await _status(root) if entry[:2] == "??" and entry.endswith("/")]
    lost += [name for name in names if await _holds_work(root, name, base)]
    if not lost:
        return None
    return (
        f"{', '.join(lost)}: a commit cannot carry changes inside a submodule or a nested repository, so "
        "they would be lost. Undo them, and make the change in this repository's own files"
    )


async def _holds_work(root: str, name: str, base: str) -> bool:
    folder = Path(root, name)
    if not (folder / ".git").exists():  # It was never checked out, and git does not look inside.
        return any(folder.glob("*"))
    if await git(str(folder), "status", "--porcelain"):
        return True
    began = (await git(root, "ls-tree", base, "--", name)).split()[2:3]
    unpushed = "rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--not", "--remotes", *began
    return bool(await git(str(folder), *unpushed))


async def _status(directory: str) -> list[str]:
    return await git_paths(
        directory, "status", "--porcelain", "-z", "--no-renames", "-uall", "--ignored=matching"
    )


async def _aside(directory: str) -> Path:
    return Path(directory, await git(directory, "rev-parse", "--git-path", "taktio-aside"))


async def gh_json(directory: str, *arguments: str, type: type[T], text: str | None = None) -> T:
    """What `gh` prints for `arguments` and the input `text`, as a `type`."""
    try:
        return msgspec.json.decode(await output(["gh", *arguments], directory, text) or "[]", type=type)
    except msgspec.DecodeError as error:
        raise GitError(f"`gh` did not print the JSON that was asked for: {error}") from None


class _OpenPullRequest(msgspec.Struct, rename="camel"):
    url: str
    is_cross_repository: bool = False


async def open_pull_request(
    directory: str,
    branch: str,
    base: str,
    title: str,
    body: str,
    *,
    draft: bool = False,
    repo: str | None = None,
) -> str:
    """The address of the pushed branch's open pull request, which is made if there is none.

    An empty `base` stands for the repository's default branch.
    """
    where = [f"--repo={repo}"] if repo else []
    query = "pr", "list", f"--head={branch}", "--json=url,isCrossRepository", *where
    for found in await gh_json(directory, *query, type=list[_OpenPullRequest]):
        if repo or not found.is_cross_repository:  # `--head` also finds strangers' branches of that name.
            return found.url
    argv = ["gh", "pr", "create", "--head", branch, "--title", title, "--body-file", "-", *where]
    argv += (["--base", base] if base else []) + (["--draft"] if draft else [])
    return (await output(argv, directory, body)).strip().rpartition("\n")[2]
