"""Where an attempt works, and what it changed there."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from taktio import ops
from taktio.durable.owners import Owners, place_of
from taktio.loops.commands import clip
from taktio.loops.definition import Allow, Loop
from taktio.loops.errors import Failed
from taktio.loops.records import Ticket
from taktio.loops.rows import as_text, dig
from taktio.workflows.git import GitError, git, identity, repository_root
from taktio.workflows.tree import changes_since, mark_tree


class Bench(Struct, frozen=True):
    directory: str
    base: str | None = None  # A worktree's first commit, or the mark of a folder that is guarded.


class Changes(Struct, frozen=True):
    paths: list[str] = []
    diff: str = ""
    commit: str | None = None


async def set_up(loop: Loop, ticket: Ticket) -> Bench:
    """Starts from nothing, so that it may be repeated."""
    await clear(loop, ticket.store, ticket.scratch)
    os.makedirs(ticket.scratch)
    place, tree = loop.workspace, f"{ticket.scratch}/tree"
    if place.isolation != "worktree":
        directory = tree if place.isolation == "temporary" else loop.directory
        if place.isolation == "temporary":
            os.mkdir(tree)
            await git(tree, "init", "--quiet")  # Or git would take it for part of a repository around it.
        return Bench(
            directory, await mark_tree(directory, ticket.scratch) if loop.allow.guards_files else None
        )
    named = dig(ticket.item, place.base_field) if place.base_field else []
    if place.base_field and not named and not place.base:
        raise Failed(f"the item has no `{place.base_field}`, which names the commit to start from")
    name = as_text(named[0]) if named else place.base or "HEAD"
    base = await git(loop.directory, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    await _worktrees(loop, ticket.store, "add", "--quiet", "--force", "--detach", tree, base)
    below = await git(loop.directory, "rev-parse", "--show-prefix")
    os.makedirs(directory := os.path.normpath(f"{tree}/{below}"), exist_ok=True)
    return Bench(directory, base)


async def take_stock(loop: Loop, bench: Bench, ticket: Ticket) -> Changes:
    """A worktree is committed here, so that what the gates leave behind is no part of the work."""
    directory = os.path.realpath(bench.directory)
    if bench.base is None:
        return Changes()
    if loop.workspace.isolation == "worktree":
        await git(directory, "add", "--all")
        if await git(directory, "diff", "--cached", "--name-only"):
            commit = "commit", "--quiet", "--no-verify", "--file=-"
            await git(directory, *await identity(directory), *commit, text=f"{loop.name}: {ticket.key!r}")
        names = (await git(directory, "diff", "--name-only", "--no-renames", "-z", bench.base, "HEAD")).split(
            "\0"
        )
        diff = await git(directory, "diff", "--no-ext-diff", "--no-color", bench.base, "HEAD")
        head = await git(directory, "rev-parse", "HEAD") if diff else None
    else:
        names, diff, head = await changes_since(directory, bench.base), "", None
    root = repository_root(directory) or directory
    fed = loop.intake and (loop.intake.file or loop.intake.folder)  # Producers write there at any time.
    paths = [Path(root, name) for name in names if name]
    if loop.workspace.isolation == "none":  # The store and its folders may lie within.
        paths = [path for path in paths if not str(path).startswith(ticket.store)]
    kept = [path for path in paths if not (fed and path.is_relative_to(os.path.realpath(fed)))]
    return Changes([os.path.relpath(path, directory) for path in kept], clip(diff, 40_000), head)


def forbidden(allow: Allow, paths: list[str]) -> list[str]:
    def among(path: str, patterns: tuple[str, ...]) -> bool:
        globs = [glob.removeprefix("./").replace("**/", "*").rstrip("/") for glob in patterns]
        return any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in globs)

    if allow.permission == "readonly":
        return paths
    return [p for p in paths if among(p, allow.never) or not (allow.paths is None or among(p, allow.paths))]


async def clear(loop: Loop, store: str, scratch: str) -> None:
    if os.path.exists(f"{scratch}/tree/.git") and loop.workspace.isolation == "worktree":
        with suppress(GitError):
            await _worktrees(loop, store, "remove", "--force", "--force", f"{scratch}/tree")
    if os.path.exists(scratch):
        await ops.Call(shutil.rmtree, scratch, True)


async def _worktrees(loop: Loop, store: str, *arguments: str) -> None:
    """One at a time: git fails if it meets a worktree that is half made."""
    owners, place = Owners(store), place_of("\0worktrees")
    while not owners.claim(place):
        await ops.Sleep(0.02)
    try:
        await git(loop.directory, "worktree", *arguments)
    finally:
        owners.release(place)
