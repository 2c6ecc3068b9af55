"""Putting back what agents may not rewrite: workflows, settings and gates' scripts. These functions block."""

import os

from msgspec import Struct

from taktio._project import Protection, scripts_of, settings_files

from .format.model import CommandGate, Workflow
from .format.settings import Settings


class ProtectedFiles(Struct, frozen=True):
    project: str
    directory: str
    run_folder: str
    names: tuple[str, ...]  # From the project's folder, or the working directory.
    gates: tuple[CommandGate, ...]
    allowed: tuple[str, ...]


def protection_of(project: str, run_folder: str) -> Protection:
    return Protection(project, f"{run_folder}/protected")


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
    protection = protection_of(files.project, files.run_folder)
    protection.save(paths, f"{files.run_folder}/rejected", [files.directory], files.allowed)


def undo(files: ProtectedFiles, is_last: bool = False) -> list[str]:
    """Put back what has changed since `save`, and name it. After the last call, people may edit again."""
    protection = protection_of(files.project, files.run_folder)
    changed = protection.undo()
    if is_last:
        protection.end()
    return [os.path.relpath(path, os.path.realpath(files.directory)) for path in changed]
