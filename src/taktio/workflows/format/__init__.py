"""The workflow format: everything about a workflow that needs no running engine.

This package serves taktio's engine and command, and its names are not public. To run a workflow:

1. `load_settings`, then `load`. Store both values with the run; `model.py` says what each field means.
2. For a step, `choose_agent` gives the provider and rights, and `work_prompt` the message. `placed` on
   `templates` names the reports to read first, and `report_path` says where a report lies.
3. `routing.py` picks the rule, reads the judges' answers and tells when a loop monitor fires.

Only loading, `report_path` and the authoring functions touch files. The rest is pure, and safe to replay.
"""

from taktio._project import Place, Problem, WorkflowError, read_yaml

from .authoring import (
    WorkflowListing,
    eject_files,
    init_files,
    list_facets,
    list_workflows,
    mermaid,
    write_new,
)
from .conditions import Condition, ConditionError, RuleState, holds, parse_condition, parse_ref, read
from .config import load_settings
from .doctor import Diagnosis, diagnose
from .facets import KINDS
from .loader import load
from .lookup import BUNDLED, YAML, report_path
from .model import (
    ABORT,
    COMPLETE,
    AgentStep,
    CallStep,
    CommandGate,
    CompletionRetry,
    LoopMonitor,
    McpServer,
    OutputContract,
    ParallelStep,
    ProviderTarget,
    Rule,
    Selector,
    Step,
    SystemStep,
    Team,
    Workflow,
)
from .prompts import Values, expand, participants, placed, placed_reports, templates, with_facets, work_prompt
from .routing import (
    JUDGE_STAGES,
    Candidate,
    Match,
    candidates,
    fired_monitor,
    json_object_in,
    match_label,
    match_result,
    match_without_judge,
    read_verdict,
)
from .settings import AgentChoice, GitSettings, Settings, choose_agent, choose_assistant, every_choice
from .syntax import json_schema

__all__ = [
    "ABORT",
    "BUNDLED",
    "COMPLETE",
    "JUDGE_STAGES",
    "KINDS",
    "YAML",
    "AgentChoice",
    "AgentStep",
    "CallStep",
    "Candidate",
    "CommandGate",
    "CompletionRetry",
    "Condition",
    "ConditionError",
    "Diagnosis",
    "GitSettings",
    "LoopMonitor",
    "Match",
    "McpServer",
    "OutputContract",
    "ParallelStep",
    "Place",
    "Problem",
    "ProviderTarget",
    "Rule",
    "RuleState",
    "Selector",
    "Settings",
    "Step",
    "SystemStep",
    "Team",
    "Values",
    "Workflow",
    "WorkflowError",
    "WorkflowListing",
    "candidates",
    "choose_agent",
    "choose_assistant",
    "diagnose",
    "eject_files",
    "every_choice",
    "expand",
    "fired_monitor",
    "holds",
    "init_files",
    "json_object_in",
    "json_schema",
    "list_facets",
    "list_workflows",
    "load",
    "load_settings",
    "match_label",
    "match_result",
    "match_without_judge",
    "mermaid",
    "parse_condition",
    "parse_ref",
    "participants",
    "placed",
    "placed_reports",
    "read",
    "read_verdict",
    "read_yaml",
    "report_path",
    "templates",
    "with_facets",
    "work_prompt",
    "write_new",
]
