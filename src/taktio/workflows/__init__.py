"""YAML workflows in the format of takt: the file, not the model, decides what comes next."""

from taktio._project import WorkflowError

from .format.loader import load
from .format.model import Workflow
from .program import run
from .records import Result

__all__ = ["Result", "Workflow", "WorkflowError", "load", "run"]
