"""The rules that join a definition's parts, and what they make of its contract."""

from __future__ import annotations

import os
from collections.abc import Iterator

from msgspec import Struct

from taktio._project import choose_from
from taktio.agents import Provider
from taktio.loops.contract import Contract
from taktio.loops.definition import Loop

_TRIGGERS = {
    "scheduled": ("cron", "every"),
    "event": ("webhook", "queue"),
    "goal": ("until",),
    "manual-bootstrap": ("manual",),
}
Fault = tuple[str, str]  # The path of a field, and what is wrong with it.


def faults(loop: Loop) -> Iterator[Fault]:
    yield from _of_routes(loop)
    yield from _of_agents(loop)
    yield from _of_triggers(loop)
    yield from _of_rights(loop)


def _of_routes(loop: Loop) -> Iterator[Fault]:
    if loop.action is None and not loop.routes:
        yield "action", "say what is done with an item, as in `action: {command: ./work.sh}`"
    if loop.routes and not loop.classify:
        yield "routes", "nothing chooses among these; add `classify`"
    if loop.classify and not loop.routes:
        yield "classify", "a class leads nowhere; add `routes`"
    for label in (None, *loop.routes):
        route, at = loop.route(label), f"routes.{label}." if label else ""
        if route.action and route.action.always:
            yield f"{at}action.always", "this applies only to `publish`; remove it"
        if route.action and not route.gates:
            yield f"{at}gates", "an action cannot pass its own work; add a gate, as `- command: make test`"
        if route.action and route.action.agent in {gate.agent for gate in route.gates or () if gate.agent}:
            yield f"{at}gates", f"{route.action.agent!r} does the work, so it cannot check it; name another"


def _of_agents(loop: Loop) -> Iterator[Fault]:
    users = [("classify", loop.classify), ("action", loop.action), ("publish", loop.publish)]
    named = [(path, part.agent) for path, part in users if part]
    named += [(f"gates[{index}]", gate.agent) for index, gate in enumerate(loop.gates)]
    for label, route in loop.routes.items():
        parts = route.action, route.publish, *(route.gates or ())
        named += [(f"routes.{label}", part.agent) for part in parts if part]
    for path, name in named:
        if name is not None and name not in loop.agents:
            fix = choose_from(name, loop.agents, otherwise="Add it under `agents`.")
            yield f"{path}.agent", f"there is no agent {name!r}. {fix}"
    for name, role in loop.agents.items():
        if name not in {used for _, used in named}:
            yield f"agents.{name}", "no action, gate or classifier uses this agent; use it or remove it"
        if not isinstance(role.provider, (str, Provider, type(None))):
            yield f"agents.{name}.provider", "expected a provider, or the name of one"
        if isinstance(role.provider, Provider) and (role.model or role.options):
            yield f"agents.{name}", "give the model and the options to the provider itself"


def _of_triggers(loop: Loop) -> Iterator[Fault]:
    for index, trigger in enumerate(loop.triggers):
        if trigger.queue and loop.intake is None:
            yield f"triggers[{index}]", "a queue is the loop's intake, and it has none; add `intake`"
        if trigger.kind in ("queue", "until") and trigger is not loop.having(trigger.kind)[0]:
            yield f"triggers[{index}]", f"a loop has one `{trigger.kind}` at most"
        if trigger.webhook and trigger.webhook.key and loop.intake is not None:
            yield f"triggers[{index}].webhook.key", "with an intake, an event only wakes the loop; remove it"


def _of_rights(loop: Loop) -> Iterator[Fault]:
    allow, shared = loop.allow, loop.workspace.isolation == "none"
    actions = [action for label in (None, *loop.routes) if (action := loop.route(label).action)]
    if allow.tools is not None and (not loop.agents or any(action.workflow for action in actions)):
        yield "allow.tools", "this holds the loop's own agents only; a workflow has `allowed_tools`"
    if allow.permission == "readonly" and allow.paths:
        yield "allow.paths", "a read-only loop changes no path; remove one of the two"
    if allow.guards_files and allow.permission != "readonly" and shared and loop.budget.concurrency > 1:
        yield "budget.concurrency", "in one shared folder nobody can tell who changed a file; set `isolation`"
    if allow.clause and not (allow.guards_files or allow.permission or allow.tools is not None):
        yield "allow.clause", "nothing here enforces it; add `permission`, `tools`, `paths` or `never`"
    known = [text for _, text in loop.contract.clauses()] if loop.contract else []
    for path, cited in ("allow.clause", allow.clause), *(("gates", gate.clause) for gate in loop.all_gates()):
        for text in cited:
            if text not in known:
                fix = choose_from(text, known, otherwise="Name a `contract`.")
                yield path, f"the contract has no clause {text!r}. {fix}"


class Clause(Struct, frozen=True):
    """`enforced_by` is None for a clause that is only told to the agent."""

    path: str
    text: str
    enforced_by: str | None


def clauses(contract: Contract, loop: Loop | None = None) -> list[Clause]:
    by_path = {"budget.max_retries": "attempts at an item", "budget.max_runtime_minutes": "time for an item"}
    by_text: dict[str, str] = {}
    if loop is not None:
        by_path = _bindings(contract, loop)
        by_text = dict.fromkeys(loop.allow.clause, "allow")
        by_text |= {text: f"gate: {gate}" for gate in loop.all_gates() for text in gate.clause}
    return [Clause(path, text, by_text.get(text) or by_path.get(path)) for path, text in contract.clauses()]


def required_files(loop: Loop, directory: str) -> list[str]:
    """Those of the contract's standing documents that are files here. Many are only descriptions."""
    root = os.path.join(os.path.realpath(directory), "")
    names = loop.contract.context.required_files if loop.contract else ()
    paths = {name: os.path.join(root, name) for name in names}
    return [
        n for n, path in paths.items() if os.path.isfile(path) and os.path.realpath(path).startswith(root)
    ]


def _bindings(contract: Contract, loop: Loop) -> dict[str, str]:
    item = loop.budget.item
    found = {
        "budget.max_retries": f"{item.attempts} attempts at an item",
        "budget.max_runtime_minutes": f"{item.time / 60:g} minutes for an item",
    }
    if kinds := [kind for kind in _TRIGGERS[contract.trigger.type] if loop.having(kind)]:
        found["trigger.type"] = f"trigger: {', '.join(kinds)}"
    if loop.workspace.isolation != "none":
        found["workspace.isolation"] = f"isolation: {loop.workspace.isolation}"
    if loop.escalation is not None:
        found["escalation.destination"] = "escalation"
    if loop.exit.when or loop.having("until"):
        found["exit.success"] = "exit.when" if loop.exit.when else "trigger: until"
    for name in required_files(loop, loop.directory):
        found[f"context.required_files[{contract.context.required_files.index(name)}]"] = (
            "loaded each attempt"
        )
    return found
