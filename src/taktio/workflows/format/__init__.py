"""The workflow format: everything about a workflow that needs no running engine.

Its names are not public. Those exported here are for the command and for loops. To run a workflow:

1. `load_settings`, then `load`. Store both values with the run; `model.py` says what each field means.
2. For a step, `choose_agent` gives the provider and rights, and `work_prompt` the message. `placed` on
   `templates` names the reports to read first, and `report_path` says where a report lies.
3. `routing.py` picks the rule, reads the judges' answers and tells when a loop monitor fires.

Only loading, `report_path` and the authoring functions touch files. The rest is pure, and safe to replay.
"""

from .authoring import eject_files, init_files, list_facets, list_workflows, mermaid, preview, write_new
from .config import load_settings
from .doctor import doubts
from .facets import KINDS
from .loader import load
from .lookup import BUNDLED, YAML
from .model import Workflow
from .settings import AgentChoice, Settings, choose_agent, choose_assistant
from .syntax import json_schema

__all__ = [
    "BUNDLED",
    "KINDS",
    "YAML",
    "AgentChoice",
    "Settings",
    "Workflow",
    "choose_agent",
    "choose_assistant",
    "doubts",
    "eject_files",
    "init_files",
    "json_schema",
    "list_facets",
    "list_workflows",
    "load",
    "load_settings",
    "mermaid",
    "preview",
    "write_new",
]
