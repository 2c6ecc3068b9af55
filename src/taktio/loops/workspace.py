"""Where an attempt works, and what it changed there."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from taktio import ops
from taktio._project import (
    COMMITTED,
    NO_HOOKS,
    GitError,
    add_worktree,
    changes_since,
    commit_all,
    diff_of,
    git,
    mark_tree,
    matches,
    remove_worktree,
    repository_root,
    set_aside,
    start_point,
    submodule_problem,
)
from taktio.loops.commands import clip
from taktio.loops.definition import Allow, Intake, Loop
from taktio.loops.intake import UNFINISHED
from taktio.loops.pull_requests import PullRequests
from taktio.loops.records import AttemptInput, WorkFailed, as_text, dig

_SCRATCH = re.compile(r"^.*-loops/[^/]+/work/[^/]+/")


class WorkArea(Struct, frozen=True):
    """Its paths start from the attempt's scratch folder, so that the project may move."""

    tree: str | None  # None if the work is done in place.
    base: str | None = None  # A worktree's first commit, or the mark of a folder that is guarded.
    marks_repository: bool = True
    is_protected: bool = False

    @classmethod
    def __restore__(cls, fields: dict[str, Any]) -> WorkArea:
        if "directory" not in fields:
            return cls(**fields)
        # Format 1 had absolute paths, and marked only the workspace.
        tree, is_apart = _SCRATCH.subn("", fields["directory"])
        return cls(tree if is_apart else None, fields["base"] and _SCRATCH.sub("", fields["base"]), False)

    def directory(self, loop: Loop, ticket: AttemptInput) -> str:
        return loop.directory if self.tree is None else f"{ticket.scratch}/{self.tree}"


class Changes(Struct, frozen=True):
    paths: list[str] = []
    diff: str = ""
    commit: str | None = None
    below: str = "."  # The workspace, from the top of its repository. `paths` start from the workspace.
    rewritten: str | None = None  # What was undone.
    lost: str | None = None  # Why the commit would not carry all the work.
    hidden: list[str] = []  # Ignored by git, and so kept from the gates.


async def set_up(loop: Loop, ticket: AttemptInput) -> WorkArea:
    """Starts from nothing, so that it may be repeated."""
    await clear(loop, ticket.scratch)
    os.makedirs(ticket.scratch)
    place, tree = loop.workspace, f"{ticket.scratch}/tree"
    if place.isolation != "worktree":
        if is_apart := place.isolation == "temporary":
            os.mkdir(tree)
            await git(tree, "init", "--quiet")  # Or git would take it for part of a repository around it.
        is_watched = loop.allow.guards_files or any(gate.agent for gate in loop.all_gates())
        top = tree if is_apart else repository_root(loop.directory) or loop.directory
        mark = await mark_tree(top, ticket.scratch) if is_watched else None
        return WorkArea("tree" if is_apart else None, mark and os.path.relpath(mark, ticket.scratch))
    if loop.pull_requests:
        await PullRequests(loop, loop.pull_requests).fetch(ticket.item)
    field = "head" if loop.pull_requests else place.base_field
    named = dig(ticket.item, field) if field else []
    if place.base_field and not named and not place.base:
        raise WorkFailed(f"the item has no `{place.base_field}`, which names the commit to start from")
    name = as_text(named[0]) if named else place.base or "HEAD"
    if (base := await start_point(loop.directory, name)) is None:
        raise WorkFailed(
            f"there is no commit or branch {name!r} to start from; fetch it, or correct the name"
        )
    directory = await add_worktree(loop.directory, tree, base, hooks=not loop.pull_requests)
    return WorkArea(os.path.relpath(directory, ticket.scratch), base)


async def collect_changes(loop: Loop, area: WorkArea, ticket: AttemptInput) -> Changes:
    directory = os.path.realpath(area.directory(loop, ticket))
    root = repository_root(directory) or directory
    if area.base is None:
        return Changes()
    if loop.workspace.isolation == "worktree":
        changes = await _commit(loop, root, directory, area.base, ticket.key)
    else:
        names = await changes_since(
            root if area.marks_repository else directory, f"{ticket.scratch}/{area.base}"
        )
        if area.tree is None:  # The store and its folders may lie within.
            names = [name for name in names if not f"{root}/{name}".startswith(ticket.store)]
        names = [name for name in names if not (loop.intake and _feeds(loop.intake, Path(root, name)))]
        is_read = any(gate.agent for gate in loop.all_gates())
        changes = Changes(names, await diff_of(root, names) if is_read else "")
    paths = [os.path.relpath(Path(root, name), directory) for name in changes.paths]
    return replace(
        changes, paths=paths, diff=clip(changes.diff, 40_000), below=os.path.relpath(directory, root)
    )


async def _commit(loop: Loop, root: str, directory: str, base: str, key: str) -> Changes:
    """Commit a worktree, and leave nothing else in it: the gates judge just what will be published."""
    if lost := await submodule_problem(root, base):
        return Changes(lost=lost)
    commit = await commit_all(root, f"{loop.name}: {key!r}", *NO_HOOKS)
    names = (await git(root, "diff", "--name-only", "--no-renames", "-z", base, "HEAD")).split("\0")[:-1]
    diff = await git(root, "diff", "--no-ext-diff", "--no-color", base, "HEAD")
    keep = [*loop.workspace.keep, *(gate.file for gate in loop.all_gates() if gate.file)]
    keep = [os.path.relpath(f"{directory}/{path}", root) for path in keep]
    hidden = await set_aside(root, keep) if loop.publishes_changes else []
    return Changes(names, diff, commit if names else None, hidden=hidden[:20])


def _feeds(intake: Intake, path: Path) -> bool:
    """Producers write there at any time."""
    if intake.folder and path.is_relative_to(folder := os.path.realpath(intake.folder)):
        name = str(path.relative_to(folder))
        return bool(UNFINISHED.search(path.name)) or fnmatchcase(name, intake.pattern or "*")
    return intake.file is not None and str(path) == os.path.realpath(intake.file)


def forbidden(allow: Allow, paths: list[str], below: str) -> list[str]:
    def is_allowed(path: str) -> bool:
        if allow.permission == "readonly" or path.endswith(COMMITTED):  # A commit hides what it changed.
            return False
        return not is_among(path, allow.never, below) and (allow.paths is None or matches(path, allow.paths))

    return [path for path in paths if not is_allowed(path)] if allow.guards_files else []


def is_among(path: str, patterns: tuple[str, ...], below: str) -> bool:
    """Whether a path from the workspace matches, counted from there or from any folder above it."""
    name, folders = os.path.normpath(f"{below}/{path}"), below.split("/")
    ups = ("/".join([*folders[:count], ""]) for count in range(len(folders)))
    return matches(path, patterns) or any(matches(name.removeprefix(up), patterns) for up in ups)


async def clear(loop: Loop, scratch: str) -> None:
    if os.path.isfile(f"{scratch}/tree/.git"):
        with suppress(GitError):
            await remove_worktree(loop.directory, f"{scratch}/tree")
    if os.path.exists(scratch):
        await ops.Call(shutil.rmtree, scratch, True)
