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

from taktio import ops
from taktio._project import (
    COMMITTED,
    GitError,
    add_worktree,
    attempt,
    changes_since,
    git,
    identity,
    mark_tree,
    matches,
    remove_worktree,
    repository_root,
    start_point,
)
from taktio.loops.commands import clip
from taktio.loops.definition import Allow, Intake, Loop
from taktio.loops.intake import UNFINISHED
from taktio.loops.records import AttemptInput, WorkFailed, as_text, dig

_SCRATCH = re.compile(r"^.*-loops/[^/]+/work/[^/]+/")


class WorkArea(Struct, frozen=True):
    """Its paths start from the attempt's scratch folder, so that the project may move."""

    tree: str | None  # None if the work is done in place.
    base: str | None = None  # A worktree's first commit, or the mark of a folder that is guarded.
    marks_repository: bool = True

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


async def set_up(loop: Loop, ticket: AttemptInput) -> WorkArea:
    """Starts from nothing, so that it may be repeated."""
    await clear(loop, ticket.scratch)
    os.makedirs(ticket.scratch)
    place, tree = loop.workspace, f"{ticket.scratch}/tree"
    if place.isolation != "worktree":
        if is_apart := place.isolation == "temporary":
            os.mkdir(tree)
            await git(tree, "init", "--quiet")  # Or git would take it for part of a repository around it.
        top = tree if is_apart else repository_root(loop.directory) or loop.directory
        mark = await mark_tree(top, ticket.scratch) if loop.allow.guards_files else None
        return WorkArea("tree" if is_apart else None, mark and os.path.relpath(mark, ticket.scratch))
    named = dig(ticket.item, place.base_field) if place.base_field else []
    if place.base_field and not named and not place.base:
        raise WorkFailed(f"the item has no `{place.base_field}`, which names the commit to start from")
    name = as_text(named[0]) if named else place.base or "HEAD"
    if (base := await start_point(loop.directory, name)) is None:
        raise WorkFailed(
            f"there is no commit or branch {name!r} to start from; fetch it, or correct the name"
        )
    return WorkArea(os.path.relpath(await add_worktree(loop.directory, tree, base), ticket.scratch), base)


async def collect_changes(loop: Loop, area: WorkArea, ticket: AttemptInput) -> Changes:
    """A worktree is committed here, so that what the gates leave behind is no part of the work."""
    directory = os.path.realpath(area.directory(loop, ticket))
    root = repository_root(directory) or directory
    if area.base is None:
        return Changes()
    if loop.workspace.isolation == "worktree":
        await git(directory, "add", "--all")
        if await git(directory, "diff", "--cached", "--name-only"):
            commit = "commit", "--quiet", "--no-verify", "--file=-"
            await git(directory, *await identity(directory), *commit, text=f"{loop.name}: {ticket.key!r}")
        names = (await git(directory, "diff", "--name-only", "--no-renames", "-z", area.base, "HEAD")).split(
            "\0"
        )
        diff = await git(directory, "diff", "--no-ext-diff", "--no-color", area.base, "HEAD")
        head = await git(directory, "rev-parse", "HEAD") if diff else None
        if loop.allow.guards_files:
            await _remove_hidden(loop.allow, directory, names)
    else:
        names, diff, head = (
            await changes_since(
                root if area.marks_repository else directory, f"{ticket.scratch}/{area.base}"
            ),
            "",
            None,
        )
    paths = [Path(root, name) for name in names if name]
    if loop.workspace.isolation == "none":  # The store and its folders may lie within.
        paths = [path for path in paths if not str(path).startswith(ticket.store)]
    kept = [path for path in paths if not (loop.intake and _feeds(loop.intake, path))]
    return Changes(
        [os.path.relpath(path, directory) for path in kept],
        clip(diff, 40_000),
        head,
        os.path.relpath(directory, root),
    )


def _feeds(intake: Intake, path: Path) -> bool:
    """Producers write there at any time."""
    if intake.folder and path.is_relative_to(folder := os.path.realpath(intake.folder)):
        name = str(path.relative_to(folder))
        return bool(UNFINISHED.search(path.name)) or fnmatchcase(name, intake.pattern or "*")
    return intake.file is not None and str(path) == os.path.realpath(intake.file)


async def _remove_hidden(allow: Allow, directory: str, changed: list[str]) -> None:
    """Or the maker could slip a forbidden file past the guard and to the gates, by ignoring it."""
    root = repository_root(directory) or directory
    if not (ignored := await git(root, "ls-files", "-z", "--others")):  # All else has been committed.
        return
    its_own = {*changed, *ignored.split("\0")}
    found = await attempt(["git", "check-ignore", "-z", "--verbose", "--stdin"], root, ignored)
    fields = os.fsdecode(found.stdout).split("\0")
    for rule, name in zip(fields[::4], fields[3::4], strict=False):
        path = Path(root, name)
        if (
            rule in its_own
            and not path.is_dir()
            and forbidden(allow, [os.path.relpath(path, directory)], os.path.relpath(directory, root))
        ):
            path.unlink(missing_ok=True)


def forbidden(allow: Allow, paths: list[str], below: str) -> list[str]:
    """`never` is held against each path from the workspace, and from each folder above it."""

    def is_allowed(path: str) -> bool:
        if allow.permission == "readonly" or path.endswith(COMMITTED):  # A commit hides what it changed.
            return False
        spellings = (os.path.relpath(f"/{below}/{path}", f"/{up}") for up in (below, *Path(below).parents))
        is_barred = any(matches(spelling, allow.never) for spelling in spellings)
        return not is_barred and (allow.paths is None or matches(path, allow.paths))

    return [path for path in paths if not is_allowed(path)]


async def clear(loop: Loop, scratch: str) -> None:
    if os.path.isfile(f"{scratch}/tree/.git"):
        with suppress(GitError):
            await remove_worktree(loop.directory, f"{scratch}/tree")
    if os.path.exists(scratch):
        await ops.Call(shutil.rmtree, scratch, True)
