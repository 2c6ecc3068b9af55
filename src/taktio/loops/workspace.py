"""Where an attempt works, what it changed there, and which of those changes are undone."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from taktio import ops
from taktio._project import (
    COMMITTED,
    NO_HOOKS,
    GitError,
    Protection,
    add_worktree,
    changes_since,
    commit_all,
    diff_of,
    files_in,
    git,
    mark_tree,
    matches,
    remove_worktree,
    repository_root,
    scripts_of,
    set_aside,
    settings_files,
    start_point,
    submodule_problem,
)
from taktio.loops.commands import clip
from taktio.loops.definition import Allow, ClassRoute, Intake, Loop
from taktio.loops.delegation import workflow_modes, workflow_path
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


class AttemptProtection(Protection):
    """The files of a loop that an attempt must leave as they are."""

    def __init__(self, loop: Loop, scratch: str) -> None:
        # The snapshot goes where `load` will look. An agent cannot rewrite a folder that we cannot write.
        anchor = loop.folder if os.access(loop.folder, os.W_OK) else loop.directory
        super().__init__(anchor, f"{scratch}/protected")
        self._loop, self._scratch = loop, Path(scratch)
        self._rejected = str(self._scratch.parents[1] / "rejected" / self._scratch.name)
        self._home = os.path.realpath(loop.directory)
        self._repository = repository_root(self._home) or self._home
        self._below = os.path.relpath(self._home, self._repository)
        self._tree = os.path.realpath(self._scratch / "tree")

    async def begin(self, route: ClassRoute, directory: str, *, with_never: bool) -> bool:
        """Save what a model must not rewrite, and in a shared folder what `never` lists."""
        loop = self._loop
        paths = await ops.Call(self._definition, route, os.path.realpath(directory))
        if with_never and loop.allow.never and loop.workspace.isolation == "none":
            files = (f"{self._repository}/{name}" for name in await files_in(self._repository))
            paths += await ops.Call(list, filter(self._is_never, files))
        elif not paths:
            self.end()
            return False
        above = self._below, *Path(self._below).parents
        bases = [
            os.path.normpath(f"{top}/{each}") for top in (self._repository, self._tree) for each in above
        ]
        await ops.Call(self.save, paths, self._rejected, bases, loop.allow.rewrite, loop.allow.never)
        return True

    def put_back(self, changed: tuple[str, ...] = ()) -> str | None:
        """`undo`, in words. New ones of `changed` that `never` lists go too."""
        in_place = self._loop.workspace.isolation == "none"
        paths = (os.path.normpath(f"{self._home}/{name}") for name in changed if in_place)
        found = self.undo(filter(self._is_never, paths))
        if not found:
            return None
        names = ", ".join(map(self._from_workspace, found[:20]))
        return (
            f"these were changed, and have been put back: {names}. An attempt may not change the loop's own "
            "files or its gates' scripts, unless `allow.rewrite` lists them. What it wrote is kept in "
            f"{os.path.dirname(self._rejected)}"
        )

    def _definition(self, route: ClassRoute, directory: str) -> list[str]:
        loop = self._loop
        delegated = [action for action in (route.action, route.publish) if action and action.is_delegated]
        if not delegated:
            return []
        actions = loop.all_actions()
        own = [*filter(None, [loop.file]), *loop.sources, *settings_files(loop.project)]
        own += filter(os.path.isabs, (workflow_path(loop, action.workflow or "") for action in actions))
        untils = [trigger.until for trigger in loop.triggers]
        own += self._scripts(loop.directory, *untils, loop.exit.when, loop.classify)
        own += self._scripts(loop.folder, loop.intake, loop.escalation)
        own += self._scripts(directory, *loop.all_gates(), *loop.context, *actions)
        if loop.workspace.isolation == "none":
            return own
        tree = self._tree
        own = [os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in own]
        inside = [path for path in own if path.startswith((self._repository, tree))]
        copies = [p if p.startswith(tree) else tree + p.removeprefix(self._repository) for p in inside]
        # Only `full` reaches the originals. Otherwise a change to them is a person's.
        modes = [workflow_modes(loop, each.workflow).values() for each in delegated if each.workflow]
        roams = "full" in chain([loop.allow.permission], *modes)
        return copies * (loop.workspace.isolation == "worktree") + own * roams

    def _scripts(self, directory: str, *parts: Any) -> list[str]:
        """Those that the `command` of each of these parts of the loop runs."""
        known = {"TAKTIO_LOOP_DIR": self._loop.folder, "PWD": directory}
        commands = (part.command for part in parts if part and part.command)
        return [path for argv in commands for path in scripts_of(argv, directory, known)]

    def _from_workspace(self, path: str) -> str:
        return os.path.relpath(path.replace(self._tree, self._repository, 1), self._home)

    def _is_never(self, path: str) -> bool:
        return is_among(self._from_workspace(path), self._loop.allow.never, self._below)
