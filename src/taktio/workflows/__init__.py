"""YAML workflows in the format of takt: the file, not the model, decides what comes next."""

from .format import Workflow, WorkflowError, load
from .program import run
from .records import Result

__all__ = ["Result", "Workflow", "WorkflowError", "load", "run"]
