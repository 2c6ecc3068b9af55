"""Every key of a workflow file, as types from which msgspec checks files and makes the editors' schema."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from taktio.agents import Permission

_HELP = {
    "steps": "The steps. The first one starts the run, unless initial_step names another.",
    "max_steps": "The step budget of the run, shared with the workflows it calls. 10 by default.",
    "loop_monitors": "Judges that step in when a cycle of steps repeats.",
    "subworkflow": "Lets other workflows call this one.",
    "all_steps": "Text added to every work prompt.",
    "persona": "The system prompt: an alias, a facet name, a .md path, or the text itself.",
    "instruction": "What to do: an alias, a facet name, a .md path, or the text itself.",
    "policy": "Standards that the work must meet.",
    "knowledge": "Background for the work.",
    "edit": "Whether the step may change the working tree.",
    "required_permission_mode": "The least permission that the step runs with.",
    "capabilities": "Presets of tools and provider options, such as readonly or edit.",
    "output_contracts": "Reports that the step writes after its work.",
    "structured_output": "The reply must be JSON that is valid for this schema.",
    "quality_gates": "Text for the prompt, or commands that must exit 0.",
    "rules": "Where to go next. The first rule that holds wins.",
    "condition": 'A label, when(...), all("..."), any("..."), or one of them && when(...).',
    "next": "A step's name, COMPLETE or ABORT.",
    "return": "A result for the calling workflow, from subworkflow.returns.",
    "parallel": "Sub-steps that run at once.",
    "call": "The workflow to run as this step: a name, or a path from this file.",
    "uses": "A step fragment to start from.",
    "system_inputs": "Facts about the task, the queue, pull requests and issues, for {context:STEP.NAME}.",
    "effects": "What a system step does to the queue or to a pull request.",
    "allow_rewrite": "Globs of the workflow files, settings and gate scripts that agents may change.",
    "keep_ignored": "Globs of ignored files, made during the run, that gates may see.",
}


def shape(title: str, keys: Mapping[str, Any], *required: str, **notes: Any) -> Any:
    """The type of a mapping with these keys. `notes` are the class variables that `convert` reads."""
    names = {f"key{number}": key for number, key in enumerate(keys)}  # Some keys are not identifiers.
    fields = [
        (name, keys[key]) if key in required else (name, keys[key], msgspec.UNSET)
        for name, key in names.items()
    ]
    return msgspec.defstruct(
        title, fields, rename=names, kw_only=True, forbid_unknown_fields=True, namespace=notes
    )


def count(least: int = 1, most: int = 2**53) -> Any:
    return Annotated[int, Meta(ge=least, le=most)]


def items(kind: Any, least: int = 0) -> Any:
    return Annotated[list[kind], Meta(min_length=least)] if least else list[kind]


def named(kind: Any) -> Any:
    return dict[str, kind]


def _written_as(kind: Any, *types: str) -> Any:
    """Editors type a scalar by its spelling, and see a file before `$param` and `uses` are expanded."""
    return Annotated[kind, Meta(extra_json_schema={"types": list(types)})]


PROSE = _written_as(str, "string", "number", "boolean")
TEXT: Any = Annotated[PROSE, Meta(pattern=r"\S")]
NAMES = TEXT | items(TEXT)
_REF = _written_as(Annotated[str, Meta(pattern=r"\S")], "string", "number", "boolean", "object")
_REFS = _written_as(str, "string", "object") | items(_REF)

OPTIONS = named(NAMES | named(Any))
_PROVIDER = {"type": TEXT, "model": TEXT, "network_access": bool, "sandbox": named(Any)}
TARGET = {"provider": TEXT | shape("Provider", _PROVIDER, "type"), "model": TEXT, "provider_options": OPTIONS}
_GATE = {"type": Literal["command"], "command": TEXT, "name": TEXT, "cwd": TEXT, "timeout_ms": count()}
GATES = items(TEXT | shape("Gate", _GATE, "type", "command"))
PREPARE = shape("Runtime", {"prepare": items(TEXT)})

_PARAM = {
    "type": Literal["facet_ref", "facet_ref[]", "workflow_ref", "facet_pool_ref", "companion_ref[]"],
    "facet_kind": Literal["persona", "policy", "knowledge", "instruction", "report_format"],
    "default": Any,
    "description": PROSE,
}
PARAMS = named(shape("Param", _PARAM, "type"))
SUBWORKFLOW = shape(
    "Subworkflow",
    {"callable": bool, "visibility": Literal["internal"], "params": PARAMS, "returns": items(TEXT)},
)

_ROUTE = {"condition": TEXT, "when": TEXT, "next": TEXT, "return": TEXT, "appendix": PROSE}
_RULE = shape("Rule", _ROUTE | {"interactive_only": bool, "requires_user_input": bool})
_SELECTOR = shape("Selector", {"persona": _REF, "instruction": _REF}, "instruction")
_REPORT = shape("Report", {"name": TEXT, "format": _REF, "order": _REF, "use_judge": bool}, "name")
_RETRY = shape("Retry", {"retry_instruction": _REF, "min_retry": count(0), "max_retry": count(0)})
_STDIO = {"command": TEXT, "args": items(PROSE), "env": named(PROSE)}
_MCP_SERVERS = named(
    shape(
        "McpServer", {"type": Literal["stdio", "sse", "http"], **_STDIO, "url": TEXT, "headers": named(PROSE)}
    )
)
_TEAM = {
    "persona": _REF,
    "max_concurrency": count(1, 3),
    "max_parts": count(1, 3),
    "initial_max_parts": count(),
    "timeout_ms": count(),
    "fail_on_part_error": bool,
    "refill_threshold": count(0, 0),
    "inspect_tools": bool | items(TEXT),
    "part_persona": _REF,
    "part_tags": NAMES,
    "part_edit": bool,
    "part_permission_mode": Permission,
    "part_allowed_tools": items(TEXT),
}
_LADDER = "Write `at: N` alone, and give the step a `ladder` of profiles in runtime.yaml."
_AGENT = {
    "name": TEXT,
    "description": PROSE,
    "kind": Literal["agent", "workflow_call", "system"],
    "mode": Literal["agent", "system"],
    "uses": TEXT,
    "with": named(Any),
    "persona": _REF,
    "persona_name": TEXT,
    "tags": NAMES,
    **dict.fromkeys(("instruction", "policy", "knowledge"), _REFS),
    **dict.fromkeys(("edit", "allow_git_commit", "pass_previous_response"), bool),
    "required_permission_mode": Permission,
    "capabilities": NAMES,
    "session": Literal["continue", "refresh", "compact"],
    "session_key": TEXT,
    "output_contracts": shape("OutputContracts", {"report": items(_REPORT)}),
    "quality_gates": GATES,
    "rules": _written_as(items(_RULE), "array", "object"),
    "mcp_servers": _MCP_SERVERS,
    "mcp": NAMES,
    "dynamic_facets": shape("Facets", {"pool": _REF, "max_selected": count(), "selector": _SELECTOR}, "pool"),
    "completion_retry": _RETRY,
    "review_completion": _RETRY,
    "companion": Any,  # As in takt, it does nothing unless runtime.yaml enables it, which is refused.
    "promotion": items(
        shape("Promotion", {"at": count()}, "at", refused=dict.fromkeys((*TARGET, "condition"), _LADDER))
    ),
    "call": _REF,
    "args": named(Any),
    "vars": named(PROSE),
    "overrides": shape("Overrides", TARGET),
    **TARGET,
}
ONE_PROVIDER = "taktio does not choose models by itself: route steps with `provider_routing` or runtime.yaml."
_ROUTING = {"auto_routing": ONE_PROVIDER, "rate_limit_fallback": "Move it to config.yaml."}
_REFUSED = _ROUTING | {
    "permission_mode": "Use `required_permission_mode`, or `provider_profiles` in config.yaml.",
    "allowed_tools": "Use `capabilities`, or move the list to `provider_options.claude.allowed_tools`.",
    "instruction_template": "Rename it to `instruction`.",
    "arpeggio": "taktio does not run arpeggio steps: use `parallel` or `team_leader`.",
}
_TOP_ONLY = (
    "structured_output",
    "delay_before_ms",
    "requires_user_input",
    "parallel",
    "team_leader",
    "system_inputs",
    "effects",
    "promotion",
)

_NOT_BELOW = dict.fromkeys(_TOP_ONLY, "A parallel sub-step cannot have it: make this a step of its own.")

_SUB_STEPS = items(shape("SubStep", _AGENT, "name", refused=_REFUSED | _NOT_BELOW))
_SELECTION = shape(
    "Selection", {"mode": Literal["replace", "cumulative"], "reports": NAMES, "selector": _SELECTOR}
)
_WHERE = dict.fromkeys(("author", "base_branch", "head_branch"), TEXT) | {"labels": items(TEXT)}
_WHERE |= dict.fromkeys(("managed_by_takt", "same_repository", "draft"), bool)
SYSTEM_INPUT = shape(
    "SystemInput",
    {
        "type": Literal[
            "task_context",
            "branch_context",
            "issue_context",
            "pr_context",
            "task_queue_context",
            "pr_list",
            "pr_selection",
            "issue_list",
            "issue_selection",
        ],
        "source": Literal["current_task", "current_branch", "current_project"],
        "as": TEXT,
        "where": shape("Where", _WHERE),
        "exclude_current_task": bool,
        "exclude_selected_from": TEXT,
    },
    "type",
    "as",
)
_CREATION = shape("BranchCreation", {"from": TEXT, "push": bool}, "from")
EFFECT = shape(
    "Effect",
    {
        "type": Literal[
            "enqueue_task",
            "comment_pr",
            "sync_with_root",
            "resolve_conflicts_with_ai",
            "merge_pr",
            "close_pr",
        ],
        "mode": Literal["new", "from_pr"],
        **dict.fromkeys(("workflow", "task", "body"), TEXT),
        **dict.fromkeys(("pr", "issue_number"), count() | TEXT),
        "issue": TEXT | shape("NewIssue", {"create": bool, "title": PROSE, "labels": items(PROSE)}),
        "base_branch": TEXT | shape("BaseBranch", {"name": TEXT, "create_if_missing": _CREATION}, "name"),
        "worktree": shape("Worktree", dict.fromkeys(("enabled", "auto_pr", "draft_pr", "managed_pr"), bool)),
    },
    "type",
)
_STEP = _AGENT | {
    "system_inputs": items(SYSTEM_INPUT),
    "effects": items(EFFECT),
    "structured_output": shape("StructuredOutput", {"schema_ref": TEXT}, "schema_ref"),
    "requires_user_input": bool,
    "delay_before_ms": count(0),
    "team_leader": shape("TeamLeader", _TEAM),
    "concurrency": count(),
    "parallel": _SUB_STEPS
    | shape("Dynamic", {"fixed": _SUB_STEPS, "pool": _SUB_STEPS, "selection": _SELECTION}),
}

_JUDGE = {"persona": _REF, "instruction": _REFS, "session_key": TEXT, "rules": items(_RULE, 1), **TARGET}
_MONITOR = {
    "cycle": items(TEXT, 2),
    "ignore_steps": items(TEXT),
    "threshold": count(),
    "judge": shape("Judge", _JUDGE, "rules", refused=_REFUSED),
}
_CANDIDATE = {"id": TEXT, "description": TEXT, "policy": _REFS, "knowledge": _REFS}
_CANDIDATES = items(shape("Candidate", _CANDIDATE, "id", "description"), 1)
POOL_FILE = shape(
    "PoolFile", {"candidates": _CANDIDATES, "policies": named(TEXT), "knowledge": named(TEXT)}, "candidates"
)
_SHARED_RULE = shape("SharedRule", {"ref": TEXT, "position": Literal["before_instruction"]}, "ref")
_ALIASES = ("personas", "policies", "knowledge", "instructions", "report_formats", "schemas")

WORKFLOW = shape(
    "Workflow",
    {
        "name": TEXT,
        "description": PROSE,
        "steps": items(shape("Step", _STEP, "name", refused=_REFUSED), 1),
        "initial_step": TEXT,
        "max_steps": count() | Literal["infinite"],
        **dict.fromkeys(_ALIASES, named(TEXT)),
        "loop_monitors": items(shape("LoopMonitor", _MONITOR, "cycle", "judge")),
        "subworkflow": SUBWORKFLOW,
        "all_steps": shape("AllSteps", {"rules": items(TEXT | _SHARED_RULE)}),
        "facet_pools": named(shape("FacetPool", {"uses": TEXT, "candidates": _CANDIDATES})),
        **dict.fromkeys(("capabilities", "allow_rewrite", "keep_ignored"), NAMES),
        "mcp_servers": _MCP_SERVERS,
        "workflow_config": shape("WorkflowConfig", {"runtime": PREPARE, **TARGET}, refused=_ROUTING),
        "interactive_mode": Literal["assistant", "grill-me", "passthrough", "quiet", "persona"],
    },
    "name",
    "steps",
    refused=_ROUTING | {"movements": "Rename it to `steps`."},
)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a workflow file, for editors."""

    def retyped(schema: dict[str, Any]) -> dict[str, Any]:  # msgspec would overwrite a `type` of ours.
        if "types" in schema:
            schema["type"] = schema.pop("types")
        return schema

    definitions = json.loads(json.dumps(msgspec.json.schema(WORKFLOW)["$defs"]), object_hook=retyped)
    for title, schema in definitions.items():
        keys = schema["properties"]
        for key in (key for key in keys if key in _HELP and title in ("Workflow", "Step", "SubStep", "Rule")):
            keys[key]["description"] = _HELP[key]
        if title in ("Step", "SubStep"):  # A fragment may bring the name.
            schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["uses"]}]
        if title == "Rule":
            schema["oneOf"] = [{"required": ["condition"]}, {"required": ["when"]}]
        schema |= {"patternProperties": {"^x-": {}}, "additionalProperties": False}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "taktio workflow"}
    return {**definitions.pop("Workflow"), **heading, "$defs": definitions}
