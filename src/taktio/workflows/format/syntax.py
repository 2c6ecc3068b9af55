"""Every key of a workflow file. The loader checks files against this, and editors get it as JSON Schema."""

from typing import Any

from taktio.agents.permission import MODES

from .shapes import (
    ANYTHING,
    FLAG,
    NAMES,
    PROSE,
    TEXT,
    Choice,
    Count,
    Defined,
    Either,
    ListOf,
    MapOf,
    Record,
    Shape,
    Written,
)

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
}
_MOVED = "Set it in config.yaml."
_NO_SYSTEM = "taktio does not run system steps: use an agent step, or a command in `quality_gates`."
_NO_PROFILES = "The step runs on the provider and model that the settings give."

PERMISSION = Choice(*MODES)
OPTIONS = MapOf(Either(TEXT, ListOf(TEXT), MapOf(ANYTHING)))
PROVIDER = Either(
    TEXT,
    mapping=Record(
        {"type": TEXT, "model": TEXT, "network_access": FLAG, "sandbox": MapOf(ANYTHING)}, ("type",)
    ),
)
TARGET: dict[str, Shape] = {"provider": PROVIDER, "model": TEXT, "provider_options": OPTIONS}
GATES = ListOf(
    Either(
        TEXT,
        mapping=Record(
            {"type": Choice("command"), "command": TEXT, "name": TEXT, "cwd": TEXT, "timeout_ms": Count()},
            ("type", "command"),
        ),
    )
)

_PARAM = Record({"$param": TEXT}, ("$param",))
_REF = Defined("facet", Written(TEXT, _PARAM))
_REFS = Defined("facets", Written(Either(PROSE, ListOf(_REF)), _PARAM))
PARAMS = MapOf(
    Record(
        {
            "type": Choice("facet_ref", "facet_ref[]", "workflow_ref", "facet_pool_ref", "companion_ref[]"),
            "facet_kind": Choice("persona", "policy", "knowledge", "instruction", "report_format"),
            "default": ANYTHING,
            "description": PROSE,
        },
        ("type",),
    )
)
SUBWORKFLOW = Record(
    {"callable": FLAG, "visibility": Choice("internal"), "params": PARAMS, "returns": ListOf(TEXT)}
)

_RULE = Record(
    {
        "condition": TEXT,
        "next": TEXT,
        "return": TEXT,
        "appendix": PROSE,
        "interactive_only": FLAG,
        "requires_user_input": FLAG,
    },
    ("condition",),
    help=_HELP,
)
_RULES = ListOf(Defined("rule", _RULE))
_SELECTOR = Record({"persona": _REF, "instruction": _REF}, ("instruction",))
_REPORT = Record({"name": TEXT, "format": _REF, "order": _REF, "use_judge": FLAG}, ("name",))
_RETRY = Record({"retry_instruction": _REF, "min_retry": Count(0), "max_retry": Count(0)})
_MCP_SERVERS = MapOf(
    Record(
        {
            "type": Choice("stdio", "sse", "http"),
            "command": TEXT,
            "args": ListOf(PROSE),
            "env": MapOf(PROSE),
            "url": TEXT,
            "headers": MapOf(PROSE),
        }
    )
)
_TEAM = Record(
    {
        "persona": _REF,
        "max_concurrency": Count(1, 3),
        "max_parts": Count(1, 3),
        "initial_max_parts": Count(),
        "timeout_ms": Count(),
        "fail_on_part_error": FLAG,
        "refill_threshold": Count(0, 0),
        "inspect_tools": Either(FLAG, ListOf(TEXT)),
        "part_persona": _REF,
        "part_tags": NAMES,
        "part_edit": FLAG,
        "part_permission_mode": PERMISSION,
        "part_allowed_tools": ListOf(TEXT),
    }
)

_AGENT: dict[str, Shape] = {
    "name": TEXT,
    "description": PROSE,
    "kind": Choice("agent", "workflow_call"),
    "mode": Choice("agent"),
    "uses": TEXT,
    "with": MapOf(ANYTHING),
    "persona": _REF,
    "persona_name": TEXT,
    "tags": NAMES,
    "instruction": _REFS,
    "policy": _REFS,
    "knowledge": _REFS,
    "edit": FLAG,
    "required_permission_mode": PERMISSION,
    "capabilities": NAMES,
    "allow_git_commit": FLAG,
    "pass_previous_response": FLAG,
    "session": Choice("continue", "refresh", "compact"),
    "session_key": TEXT,
    "output_contracts": Record({"report": ListOf(_REPORT)}),
    "quality_gates": GATES,
    "rules": _RULES,
    "mcp_servers": _MCP_SERVERS,
    "mcp": NAMES,
    "dynamic_facets": Record({"pool": _REF, "max_selected": Count(), "selector": _SELECTOR}, ("pool",)),
    "completion_retry": _RETRY,
    "review_completion": _RETRY,
    "call": _REF,
    "args": MapOf(ANYTHING),
    "vars": MapOf(PROSE),
    "overrides": Record(TARGET),
    **TARGET,
}
_REFUSED = {
    "permission_mode": "Use `required_permission_mode`, or `provider_profiles` in config.yaml.",
    "allowed_tools": "Use `capabilities`, or move the list to `provider_options.claude.allowed_tools`.",
    "instruction_template": "Rename it to `instruction`.",
    "arpeggio": "taktio does not run arpeggio steps: use `parallel` or `team_leader`.",
    "system_inputs": _NO_SYSTEM,
    "effects": _NO_SYSTEM,
}
_IGNORED = {
    "companion": "No advisory reviewers run; routing is the same without them.",
    "promotion": _NO_PROFILES,
    "auto_routing": _NO_PROFILES,
    "rate_limit_fallback": _MOVED,
}
_TOP_ONLY = ("structured_output", "delay_before_ms", "requires_user_input", "parallel", "team_leader")

_SUB_STEP = Record(
    _AGENT,
    ("name",),
    _REFUSED | dict.fromkeys(_TOP_ONLY, "A parallel sub-step cannot have it: make this a step of its own."),
    _IGNORED,
    _HELP,
    supplied_by="uses",
)
_SUB_STEPS = ListOf(Defined("subStep", _SUB_STEP))
_SELECTION = Record({"mode": Choice("replace", "cumulative"), "reports": NAMES, "selector": _SELECTOR})
_STEP = Record(
    _AGENT
    | {
        "rules": Written(_RULES, Record({"self": _RULES, "parallel": MapOf(_RULES)}, ("self", "parallel"))),
        "structured_output": Record({"schema_ref": TEXT}, ("schema_ref",)),
        "requires_user_input": FLAG,
        "delay_before_ms": Count(0),
        "team_leader": _TEAM,
        "concurrency": Count(),
        "parallel": Either(
            items=_SUB_STEPS,
            mapping=Record({"fixed": _SUB_STEPS, "pool": _SUB_STEPS, "selection": _SELECTION}),
        ),
    },
    ("name",),
    _REFUSED,
    _IGNORED,
    _HELP,
    supplied_by="uses",
)

_JUDGE = Record(
    {"persona": _REF, "instruction": _REFS, "session_key": TEXT, "rules": ListOf(_RULE, 1), **TARGET},
    ("rules",),
    _REFUSED,
)
_MONITOR = Record(
    {"cycle": ListOf(TEXT, 2), "ignore_steps": ListOf(TEXT), "threshold": Count(), "judge": _JUDGE},
    ("cycle", "judge"),
)
_CANDIDATES = ListOf(
    Record({"id": TEXT, "description": TEXT, "policy": _REFS, "knowledge": _REFS}, ("id", "description")), 1
)
POOL_FILE = Record(
    {"candidates": _CANDIDATES, "policies": MapOf(TEXT), "knowledge": MapOf(TEXT)}, ("candidates",)
)
_SHARED_RULE = Record({"ref": TEXT, "position": Choice("before_instruction")}, ("ref",))

WORKFLOW = Record(
    {
        "name": TEXT,
        "description": PROSE,
        "steps": ListOf(_STEP, 1),
        "initial_step": TEXT,
        "max_steps": Count(or_word="infinite"),
        **dict.fromkeys(("personas", "policies", "knowledge", "instructions", "report_formats"), MapOf(TEXT)),
        "schemas": MapOf(TEXT),
        "loop_monitors": ListOf(_MONITOR),
        "subworkflow": SUBWORKFLOW,
        "all_steps": Record({"rules": ListOf(Either(TEXT, mapping=_SHARED_RULE))}),
        "facet_pools": MapOf(Record({"uses": TEXT, "candidates": _CANDIDATES})),
        "capabilities": NAMES,
        "mcp_servers": _MCP_SERVERS,
        "workflow_config": Record({"runtime": Record({"prepare": ListOf(TEXT)}), **TARGET}),
        "interactive_mode": Choice("assistant", "grill-me", "passthrough", "quiet", "persona"),
    },
    ("name", "steps"),
    {"movements": "Rename it to `steps`."},
    {"auto_routing": _NO_PROFILES, "rate_limit_fallback": _MOVED},
    {key: text for key, text in _HELP.items() if key != "knowledge"},
)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a workflow file, for editors. It also flags the keys that a load warns of."""
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "taktio workflow"}
    named = {"subStep": _SUB_STEP, "rule": _RULE, "facet": _REF.shape, "facets": _REFS.shape}
    return (
        heading | WORKFLOW.schema() | {"definitions": {key: shape.schema() for key, shape in named.items()}}
    )
