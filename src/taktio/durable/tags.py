"""The names under which taktio's own classes are stored.

A tag is a package and a class, such as `agents.Reply`, so a class may move within its package. To change
its name or its package once released, a class keeps its tag with `__tag__ = "agents.Reply"`. To change its
fields, it defines a class method `__restore__(fields)`, which builds it from those of any release.
"""

from __future__ import annotations

import sys
from importlib import import_module

# Format 1 stored `taktio.package.module:Name`, which is `package.Name` unless this table says otherwise.
# A run's function is still stored by its module, so one that moved is given its new path.
FORMAT_1 = {
    "taktio.backends.choice:BackendInfo": "hosts.BackendInfo",
    "taktio.loops.errors:Failed": "loops.WorkFailed",
    "taktio.loops.records:Format": "loops.AttemptFormat",
    "taktio.loops.records:Outcome": "loops.AttemptResult",
    "taktio.loops.records:Ticket": "loops.AttemptInput",
    "taktio.loops.workspace:Bench": "loops.WorkArea",
    "taktio.workflows.engine.gates:GateResult": "project.CommandResult",
    "taktio.workflows.format.problems:Place": "project.Place",
    "taktio.workflows.format.problems:Problem": "project.Problem",
    "taktio.workflows.format.problems:WorkflowError": "project.WorkflowError",
    "taktio.workflows.format.model:Report": "workflows.OutputContract",
    "taktio.workflows.format.model:Target": "workflows.ProviderTarget",
    "taktio.workflows.git:GitError": "project.GitError",
    "taktio.workflows.program:Failed": "workflows.WorkflowFailed",
    "taktio.workflows.scenario:Entry": "workflows.ScenarioEntry",
    "taktio.workflows.values:Outcome": "workflows.SubStepOutcome",
    "taktio.workflows.values:Request": "workflows.RunRequest",
    "taktio.workflows.version:Format": "workflows.PlanFormat",
}

_PACKAGES = "agents", "durable", "effects", "http", "loops", "observe", "ops", "workflows"
_classes: dict[str, type] = {}


def is_own(cls: type) -> bool:
    return str(cls.__module__).startswith("taktio.")


def tag_of(cls: type) -> str:
    return vars(cls).get("__tag__") or _usual_tag(cls.__module__, cls.__qualname__)


def modernised(name: str) -> str:
    """The tag for a class as format 1 named it. Any other name is given back."""
    if not (name.startswith("taktio.") and ":" in name):
        return name
    return FORMAT_1.get(name) or _usual_tag(*name.split(":", 1))


def tagged(tag: str) -> type | None:
    """The class that has a tag. Its package is asked for it first, as some load their names on demand."""
    if tag not in _classes:
        package, _, name = tag.partition(".")
        getattr(import_module(f"taktio.{package}" if package in _PACKAGES else "taktio"), name, None)
        for cls in loaded_classes():
            if tag_of(cls) == tag:
                _classes[tag] = cls
    return _classes.get(tag)


def loaded_classes() -> list[type]:
    """Those of taktio's that stand under their own names in their own modules."""
    return [
        value
        for path, module in list(sys.modules.items())
        if path.startswith("taktio.")
        for name, value in list(vars(module).items())
        if isinstance(value, type) and (value.__module__, value.__name__) == (path, name)
    ]


def _usual_tag(module: str, name: str) -> str:
    return f"{module.split('.')[1].lstrip('_')}.{name}"
