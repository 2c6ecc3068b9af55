"""Which of a loop's files an attempt must leave as they are, and putting those back."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from taktio import _project, ops
from taktio.loops.definition import Argv, Check, Classify, ClassRoute, Loop
from taktio.loops.delegation import workflow_modes, workflow_path
from taktio.loops.records import AttemptInput
from taktio.loops.workspace import is_among


class Protection:
    """The snapshot of one attempt. It is held only while a process has the attempt in hand."""

    def __init__(self, loop: Loop, ticket: AttemptInput) -> None:
        self._loop, self._scratch = loop, Path(ticket.scratch)
        self._folder = f"{ticket.scratch}/protected"
        self._rejected = str(self._scratch.parents[1] / "rejected" / self._scratch.name)
        self._home = os.path.realpath(loop.directory)
        self._top = _project.repository_root(self._home) or self._home
        self._below, self._tree = (
            os.path.relpath(self._home, self._top),
            os.path.realpath(self._scratch / "tree"),
        )

    async def begin(self, route: ClassRoute, directory: str, *, with_never: bool) -> bool:
        """Save what a model must not rewrite, and in a shared folder what `never` lists."""
        loop = self._loop
        paths = await ops.Call(self._definition, route, os.path.realpath(directory))
        if with_never and loop.allow.never and loop.workspace.isolation == "none":
            files = (f"{self._top}/{name}" for name in await _project.files_in(self._top))
            paths += await ops.Call(
                lambda: [file for file in files if self._is_among(file, loop.allow.never)]
            )
        elif not paths:
            await ops.Call(shutil.rmtree, self._folder, True)
            return False
        await ops.Call(lambda: _project.snapshot(self._top, paths, self._folder, beside=self._others()))
        return True

    def undo(self, changed: tuple[str, ...] = ()) -> str | None:
        """Put the files back, and say which had changed. New ones of `changed` that `never` lists go too."""
        allow, in_place = self._loop.allow, self._loop.workspace.isolation == "none"
        paths = (os.path.normpath(f"{self._home}/{name}") for name in changed if in_place)
        found = _project.restore(
            self._top,
            self._folder,
            self._rejected,
            also=[path for path in paths if self._is_among(path, allow.never)],
            beside=self._others(),
            allows=lambda path: self._is_among(path, allow.rewrite) and not self._is_among(path, allow.never),
        )
        if not found:
            return None
        names = ", ".join(os.path.relpath(self._original(path), self._home) for path in found[:20])
        return (
            f"these were changed, and have been put back: {names}. An attempt may not change the loop's own "
            "files or its gates' scripts, unless `allow.rewrite` lists them. What it wrote is kept in "
            f"{os.path.dirname(self._rejected)}"
        )

    def suspend(self) -> str | None:
        """`undo`, and then let people edit the files until `resume`."""
        undone = self.undo()
        _project.release(self._folder)
        return undone

    def resume(self) -> None:
        _project.renew(self._top, self._folder, beside=self._others())

    def end(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def is_held(self) -> bool:
        return os.path.exists(f"{self._folder}/snapshot")

    def _definition(self, route: ClassRoute, directory: str) -> list[str]:
        loop = self._loop
        delegated = [action for action in (route.action, route.publish) if action and action.is_delegated]
        if not delegated:
            return []
        actions = [action for each in loop.all_routes() for action in (each.action, each.publish) if action]
        own = [*filter(None, [loop.file]), *loop.sources, *_project.settings_files(loop.project)]
        own += filter(os.path.isabs, (workflow_path(loop, action.workflow or "") for action in actions))
        checks: list[Check | Classify | None] = [
            *(trigger.until for trigger in loop.triggers),
            loop.exit.when,
            loop.classify,
        ]
        own += self._scripts([each.command for each in checks if each], loop.directory)
        own += self._scripts([each.command for each in (loop.intake, loop.escalation) if each], loop.folder)
        inside = (
            [each.command for each in loop.all_gates()]
            + [each.command for each in loop.context]
            + [each.command for each in actions]
        )
        own += self._scripts(inside, directory)
        if loop.workspace.isolation == "none":
            return own
        tree = self._tree
        own = [os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in own]
        copies = [
            p if p.startswith(tree) else tree + p.removeprefix(self._top)
            for p in own
            if p.startswith((self._top, tree))
        ]
        # Only `full` reaches the originals. Otherwise a change to them is a person's.
        modes = [
            mode
            for each in delegated
            if each.workflow
            for mode in workflow_modes(loop, each.workflow).values()
        ]
        return copies * (loop.workspace.isolation == "worktree") + own * (
            "full" in (loop.allow.permission, *modes)
        )

    def _scripts(self, commands: list[Argv | None], directory: str) -> list[str]:
        known = {"TAKTIO_LOOP_DIR": self._loop.folder, "PWD": directory}
        return [path for argv in commands if argv for path in _project.scripts_of(argv, directory, known)]

    def _others(self) -> list[str]:
        return [str(path) for path in self._scratch.parent.glob("*/protected") if str(path) != self._folder]

    def _original(self, path: str) -> str:
        return path.replace(self._tree, self._top, 1)

    def _is_among(self, path: str, patterns: tuple[str, ...]) -> bool:
        return is_among(os.path.relpath(self._original(path), self._home), patterns, self._below)
