"""YAML workflows in the format of takt: the file, not the model, decides what comes next."""

from .format import Workflow, WorkflowError, load

__all__ = ["Workflow", "WorkflowError", "load"]
