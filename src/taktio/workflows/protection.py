"""Which of a run's files its agents may not rewrite, and putting them back. These functions block."""

import os
import shutil
import threading
from pathlib import Path

from taktio._project import matches, release, restore, scripts_of, settings_files, snapshot

from .format import CommandGate
from .plan import Plan

# By snapshot, this process's runs whose agents are at work. They may share the project's own files.
_at_work: dict[str, tuple[Plan, str]] = {}
_lock = threading.Lock()


def save(plan: Plan, directory: str, roams: bool) -> None:
    """Save the protected files in `directory`. An agent that `roams` could reach the originals too."""
    settings, workflows = plan.settings, list(plan.workflow.tree())
    gates = {gate for each in workflows for step in each.members() for gate in step.gates}
    scripts = [*settings.prepare, *(entry for each in workflows for entry in each.prepare)]
    names = [*plan.workflow.sources, *(name for name in scripts if name not in ("node", "gradle"))]
    paths = [os.path.join(settings.user_dir, name) for name in ("config.yaml", "runtime.yaml") if roams]
    for top in {directory, settings.project_dir} if roams else {directory}:
        found = [*settings_files(top), *(os.path.normpath(os.path.join(top, name)) for name in names)]
        for gate in gates:
            if isinstance(gate, CommandGate):
                found += scripts_of(gate.command, os.path.join(top, gate.cwd))
        paths += [path for path in found if roams or path.startswith(f"{top}/")]
    folder = f"{plan.folder}/protected"
    with _lock:
        shutil.rmtree(folder, ignore_errors=True)
        snapshot(settings.project_dir, paths, folder, beside=_at_work.keys() - {folder})
        _at_work[folder] = plan, directory


def undo(plan: Plan, directory: str, is_last: bool) -> list[str]:
    """Put back what has changed since `save`, and name it. After the last call, people may edit again."""

    def allows(path: str) -> bool:
        return matches(os.path.relpath(path, directory), plan.workflow.allow_rewrite)

    project, folder = plan.settings.project_dir, f"{plan.folder}/protected"
    with _lock:
        changed = restore(
            project, folder, f"{plan.folder}/rejected", beside=_at_work.keys() - {folder}, allows=allows
        )
        if is_last:
            release(folder)
            Path(folder, "released").unlink(missing_ok=True)  # The saved settings may hold keys.
            _at_work.pop(folder, None)
    return [os.path.relpath(path, directory) for path in changed]


def undo_cut_step(run_folder: str) -> None:
    """For a run that this process leaves in mid-step. If it finds a change, the step fails on resuming."""
    if cut := _at_work.get(f"{run_folder}/protected"):
        undo(*cut, False)
        del _at_work[f"{run_folder}/protected"]
