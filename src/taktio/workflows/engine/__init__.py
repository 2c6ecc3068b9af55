"""The engine: a deterministic program that takes a loaded workflow from its first step to its end.

It reads no file, clock or variable. All of that is in operations and `durable.step`s whose functions are
at module level and take plain data, so the program can be replayed anywhere.
"""

from .state import RunState, WorkflowScope
from .walk import walk

__all__ = ["RunState", "WorkflowScope", "walk"]
