"""From a file, or from keyword arguments, to a `Loop` whose parts fit together."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from taktio._guard import protect
from taktio._project import (
    Node,
    Place,
    WorkflowError,
    choose_from,
    convert,
    read_document,
    safe_name,
    undo_abandoned,
)
from taktio.agents import Provider
from taktio.loops.contract import read_contract
from taktio.loops.definition import NAME, FullPath, Loop, Seconds, read_scalar
from taktio.loops.records import LoopError

VERSION = 1
DAILY_COST = 100.0  # Nobody watches a loop, so it has a cap even if nobody wrote one.

Fault = tuple[str, str]  # The path of a field, and what is wrong with it.


def load(path: str | os.PathLike[str]) -> Loop:
    """Read a loop file, and import the Python that it names.

    Args:
        path: A YAML file.

    Raises:
        LoopError: It cannot be used. The message has the line and the field.
    """
    file = Path(os.path.abspath(path))
    try:
        undo_abandoned(str(file.parent))
        if (root := read_document(Path(path)))["verification"]:
            raise root.error("this is a contract, which is prose", f"Make a loop: taktio loop init {path}")
        return replace(_build(root, default_name(file), str(file.parent)), file=str(file))
    except WorkflowError as error:
        raise LoopError(str(error)) from None


def define(name: str, /, **fields: Any) -> Loop:
    """Make a loop in Python. Its paths start from the current folder.

    Args:
        name: What its memory is kept under.
        **fields: Those of a loop file. A function may stand wherever `{"python": ...}` could.

    Raises:
        LoopError: A field is wrong. The message names it.
    """
    try:
        undo_abandoned(os.getcwd())
        return _build(Node.of(fields, Place("")), name, os.getcwd())
    except WorkflowError as error:
        raise LoopError(str(error)) from None


def default_name(file: Path) -> str:
    stem = file.name.partition(".")[0]
    spelled = unicodedata.normalize("NFC", file.parent.name if stem == "loop" else stem)
    if not re.match(NAME, name := re.sub(r"[^A-Za-z0-9_-]+", "-", spelled)):
        name = safe_name(spelled) or "loop"
    return name


def as_loop(loop: Loop | str | os.PathLike[str]) -> Loop:
    return loop if isinstance(loop, Loop) else load(loop)


def _build(root: Node, name: str, folder: str) -> Loop:
    sources: list[str] = []
    fields, contract = {"name": Node(name, root.place), **root.mapping()}, None
    if root["version"] and str(root["version"].value) != str(VERSION):
        raise _error(root, "version", f"this release reads version {VERSION} only; upgrade taktio")
    if named := fields.pop("contract", None):
        try:
            sources.append(path := read_scalar(folder, sources, FullPath, named.value))
            contract = read_contract(path)
        except ValueError as error:
            raise _error(root, "contract", str(error)) from None
        fields.setdefault("objective", named.holding(contract.objective))
    loop = convert(root.holding(fields), Loop, dec_hook=partial(read_scalar, folder, sources))
    needs_cost = any(root["budget"][scope]["cost"] for scope in ("item", "run", "day"))
    loop = replace(loop, contract=contract, folder=folder, sources=tuple(sources), needs_cost=needs_cost)
    for path, cause in chain(_of_routes(loop), _of_agents(loop), _of_triggers(loop), _of_rights(loop)):
        raise _error(root, path, cause)
    protect(*loop.secret_names())
    return _with_caps(loop, root["budget"]["item"].mapping())


def _error(node: Node, path: str, cause: str) -> WorkflowError:
    for part in re.findall(r"[^.\[\]]+", path):
        node = (
            node.value[int(part)] if isinstance(node.value, list) and part.isdigit() else node[part]
        ) or node
    return node.error(f"{path}: {cause}", "")


def _with_caps(loop: Loop, written: Mapping[str, Any]) -> Loop:
    """A contract's caps replace the defaults. The loop may tighten them, and cannot loosen them."""
    budget = loop.budget
    item, run = budget.item, budget.run
    if loop.contract is not None:
        attempts = loop.contract.budget.max_retries + 1
        time = Seconds(min(loop.contract.budget.max_runtime_minutes * 60, 1e10))
        item = replace(
            item,
            attempts=min(item.attempts, attempts) if "attempts" in written else attempts,
            time=min(item.time, time) if "time" in written else time,
        )
        run = replace(run, time=min(run.time or time, time))
    day = replace(budget.day, cost=budget.day.cost or DAILY_COST)
    return replace(loop, budget=replace(budget, item=item, run=run, day=day))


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
        if route.action and route.action.pull_request:
            yield f"{at}action.pull_request", "this applies only to `publish`; move it there"
        if route.publish and (options := route.publish.pull_request):
            if loop.workspace.isolation != "worktree":
                yield f"{at}publish", "a pull request needs a branch; add `workspace: {isolation: worktree}`"
            if loop.pull_requests and (options.base or options.repo or options.draft is not None):
                yield f"{at}publish.pull_request", "the item is the pull request here; remove these options"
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
    place = loop.workspace
    if loop.pull_requests and (place.isolation != "worktree" or place.base or place.base_field):
        yield (
            "workspace",
            "work on a pull request starts at its own head; write `{isolation: worktree}` alone",
        )
    for index, trigger in enumerate(loop.triggers):
        if trigger.queue and loop.intake is None:
            yield f"triggers[{index}]", "a queue is the loop's intake, and it has none; add `intake`"
        if trigger.kind in ("queue", "until") and trigger is not loop.having(trigger.kind)[0]:
            yield f"triggers[{index}]", f"a loop has one `{trigger.kind}` at most"
        if trigger.webhook and trigger.webhook.key and loop.intake is not None:
            yield f"triggers[{index}].webhook.key", "with an intake, an event only wakes the loop; remove it"


def _of_rights(loop: Loop) -> Iterator[Fault]:
    allow, shared = loop.allow, loop.workspace.isolation == "none"
    if allow.tools is not None and (not loop.agents or any(action.workflow for action in loop.all_actions())):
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
