"""Putting back what agents may not rewrite: workflows, settings and gates' scripts. These functions block."""

import os
import shutil
import threading
from pathlib import Path

from msgspec import Struct

from taktio._project import matches, release, restore, scripts_of, settings_files, snapshot

from .format import CommandGate, Settings, Workflow


class ProtectedFiles(Struct, frozen=True):
    project: str
    directory: str
    run_folder: str
    names: tuple[str, ...]  # From the project's folder, or the working directory.
    gates: tuple[CommandGate, ...]
    allowed: tuple[str, ...]

    @property
    def saved(self) -> str:
        return f"{self.run_folder}/protected"


# By run folder, this process's runs whose agents are at work. They may share the project's own files.
_at_work: dict[str, ProtectedFiles] = {}
_lock = threading.Lock()


def files_of(workflow: Workflow, settings: Settings, directory: str, run_folder: str) -> ProtectedFiles:
    tree = list(workflow.tree())
    gates = (gate for each in tree for step in each.members() for gate in step.gates)
    scripts = {*settings.prepare, *(entry for each in tree for entry in each.prepare)} - {"node", "gradle"}
    users = (os.path.join(settings.user_dir, name) for name in ("config.yaml", "runtime.yaml"))
    names = (*workflow.sources, *sorted(scripts), *users)
    commands = tuple(dict.fromkeys(gate for gate in gates if isinstance(gate, CommandGate)))
    return ProtectedFiles(
        settings.project_dir, directory, run_folder, names, commands, workflow.allow_rewrite
    )


def save(files: ProtectedFiles, roams: bool) -> None:
    """Save those in the working directory. An agent that `roams` could reach the originals too."""
    paths = []
    for top in {files.directory, files.project} if roams else {files.directory}:
        found = [*settings_files(top), *(os.path.normpath(os.path.join(top, name)) for name in files.names)]
        for gate in files.gates:
            found += scripts_of(gate.command, os.path.join(top, gate.cwd))
        paths += [path for path in found if roams or path.startswith(f"{top}/")]
    with _lock:
        shutil.rmtree(files.saved, ignore_errors=True)
        snapshot(files.project, paths, files.saved, beside=_others(files))
        _at_work[files.run_folder] = files


def undo(files: ProtectedFiles, is_last: bool = False) -> list[str]:
    """Put back what has changed since `save`, and name it. After the last call, people may edit again."""

    def allows(path: str) -> bool:
        return matches(os.path.relpath(path, files.directory), files.allowed)

    with _lock:
        rejected = f"{files.run_folder}/rejected"
        changed = restore(files.project, files.saved, rejected, beside=_others(files), allows=allows)
        _at_work[files.run_folder] = files  # The run may have been resumed since `save`.
        if is_last:
            release(files.saved)
            Path(files.saved, "released").unlink(missing_ok=True)  # The saved settings may hold keys.
            del _at_work[files.run_folder]
    return [os.path.relpath(path, files.directory) for path in changed]


def undo_cut_step(run_folder: str) -> None:
    """For a run that this process leaves in mid-step. If it finds a change, the run fails on resuming."""
    if files := _at_work.get(run_folder):
        undo(files)
        del _at_work[run_folder]


def _others(files: ProtectedFiles) -> list[str]:
    return [other.saved for other in _at_work.values() if other.run_folder != files.run_folder]
