"""Which of a loop's files an attempt must leave as they are, and putting those back."""

from __future__ import annotations

import os
from itertools import chain
from pathlib import Path
from typing import Any

from taktio import _project, ops
from taktio.loops.definition import ClassRoute, Loop
from taktio.loops.delegation import workflow_modes, workflow_path
from taktio.loops.records import AttemptInput
from taktio.loops.workspace import is_among


class AttemptProtection(_project.Protection):
    def __init__(self, loop: Loop, ticket: AttemptInput) -> None:
        # The snapshot goes where `load` will look. An agent cannot rewrite a folder that we cannot write.
        anchor = loop.folder if os.access(loop.folder, os.W_OK) else loop.directory
        super().__init__(anchor, f"{ticket.scratch}/protected")
        self._loop, self._scratch = loop, Path(ticket.scratch)
        self._rejected = str(self._scratch.parents[1] / "rejected" / self._scratch.name)
        self._home = os.path.realpath(loop.directory)
        self._repository = _project.repository_root(self._home) or self._home
        self._below = os.path.relpath(self._home, self._repository)
        self._tree = os.path.realpath(self._scratch / "tree")

    async def begin(self, route: ClassRoute, directory: str, *, with_never: bool) -> bool:
        """Save what a model must not rewrite, and in a shared folder what `never` lists."""
        loop = self._loop
        paths = await ops.Call(self._definition, route, os.path.realpath(directory))
        if with_never and loop.allow.never and loop.workspace.isolation == "none":
            files = (f"{self._repository}/{name}" for name in await _project.files_in(self._repository))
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
        own = [*filter(None, [loop.file]), *loop.sources, *_project.settings_files(loop.project)]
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
        return [path for argv in commands for path in _project.scripts_of(argv, directory, known)]

    def _from_workspace(self, path: str) -> str:
        return os.path.relpath(path.replace(self._tree, self._repository, 1), self._home)

    def _is_never(self, path: str) -> bool:
        return is_among(self._from_workspace(path), self._loop.allow.never, self._below)
