"""First drafts of loop files, and what a loop makes of its contract's clauses."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from msgspec import Struct

from taktio._project import repository_root
from taktio.loops.contract import Contract, read_contract
from taktio.loops.definition import Loop
from taktio.loops.delegation import check_surroundings
from taktio.loops.loading import load

__all__ = ["BLANK", "PATTERNS", "Clause", "check", "draft"]

BLANK = "echo 'Fill in this command in the loop file' >&2; exit 1"
_COMMAND = f'command: "{BLANK}"'
PATTERNS = {
    "ci-repair": f"""objective: Make the failing check pass with the smallest change.
triggers:
  - webhook: {{port: 8787, secret_env: WEBHOOK_SECRET}}
workspace: {{isolation: worktree, base_field: sha}}
allow: {{never: [tests]}}
agents: {{fixer: {{}}}}
action: {{agent: fixer}}
gates:
  - {_COMMAND}
""",
    "knowledge-refresh": f"""objective: Keep the index true to its sources.
triggers:
  - cron: 30 2 * * *
intake: {{folder: sources, key: [name, modified]}}
workspace: {{isolation: temporary}}
action:
  {_COMMAND}
gates:
  - schema: {{type: object}}
publish:
  {_COMMAND}
""",
    "pr-babysitter": """objective: Make the failing checks pass, and do what the new comments ask.
triggers:
  - every: 15m
intake: pull_requests
workspace: {isolation: worktree}
allow: {never: [.github]}
agents: {fixer: {}, checker: {}}
action: {agent: fixer}
publish: pull_request
gates:
  - agent: checker
""",
    "queue-worker": f"""objective: Do what each row of the queue asks.
triggers: queue
intake: queue.jsonl
action:
  {_COMMAND}
gates:
  - {_COMMAND}
budget:
  run: {{items: 5}}
""",
    "threshold-monitor": f"""objective: Call a person at the first reading over the limit.
triggers:
  - every: 1m
allow: {{permission: readonly}}
action:
  {_COMMAND}
gates:
  - schema: {{type: number, maximum: 100}}
budget:
  item: {{attempts: 1}}
exit: {{on_escalation: true}}
""",
}
_TRIGGERS = {  # By a contract's type: the kinds that fulfil it, and one to start from.
    "scheduled": (("cron", "every"), "cron: 0 6 * * *"),
    "event": (("webhook", "queue"), "webhook: {port: 8787, secret_env: WEBHOOK_SECRET}"),
    "goal": (("until",), f"until: {{{_COMMAND}}}"),
    "manual-bootstrap": (("manual",), "manual"),
}


_TEST_COMMANDS = (  # A file, what shows that it has tests, and the command that runs them.
    ("Makefile", r"(?m)^test *:", "make test"),
    ("package-lock.json", "", "npm ci && npm test"),
    ("Cargo.toml", "", "CARGO_HOME=/tmp/cargo cargo test"),
    ("go.mod", "", "GOMODCACHE=/tmp/go go test ./..."),
    ("pyproject.toml", "pytest", "python3 -m pytest"),
)
_DOWNLOADING = "package-lock.json", "Cargo.toml", "go.mod"
_WITH_NETWORK = (
    "allow: {never: [.github]}\n",
    "allow:\n  never: [.github]\n"
    "  sandbox: {network: true}  # The gate downloads packages. The code of forks gets the network too.\n",
)


def draft(source: str, folder: str) -> str:
    """A loop file for `folder`, from a pattern's name or a contract's path."""
    if source not in PATTERNS:
        contract = read_contract(source)
        if contract.name.casefold() != "pr babysitter" or repository_root(folder) is None:
            return _from_contract(contract, source, folder)
        return f"contract: {_quoted(os.path.relpath(source, folder))}\n{draft('pr-babysitter', folder)}"
    for name, sign, command in _TEST_COMMANDS if source == "pr-babysitter" else ():
        if (file := Path(folder, name)).is_file() and re.search(sign, file.read_text(errors="replace")):
            text = PATTERNS[source].replace("gates:\n", f"gates:\n  - command: {command}\n")
            return text.replace(*_WITH_NETWORK) if name in _DOWNLOADING else text
    return PATTERNS[source]


def _from_contract(contract: Contract, path: str, folder: str) -> str:
    isolation = "worktree" if "worktree" in contract.workspace.isolation.lower() else "none"
    lines = [
        f"contract: {_quoted(os.path.relpath(path, folder))}",
        f"triggers:  # {_quoted(contract.trigger.cadence_or_event)}",
        f"  - {_TRIGGERS[contract.trigger.type][1]}",
        f"intake:  # {_quoted(contract.intake.selection_rule)}",
        f"  {_COMMAND}",
        f"# workspace: {{isolation: {isolation}}}  # {_quoted(contract.workspace.isolation)}",
        "agents: {maker: {}}",
        "action: {agent: maker}",
        "gates:",
        *(f"  - clause: {_quoted(gate)}\n    {_COMMAND}" for gate in contract.verification.gates),
        f"# escalation: {{command: ./notify.sh}}  # {_quoted(contract.escalation.destination)}",
    ]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


class Clause(Struct, frozen=True):
    """`enforced_by` is None for a clause that is only told to the agent."""

    path: str
    text: str
    enforced_by: str | None


def check(path: str) -> tuple[Loop | None, list[Clause]]:
    """Check a loop with all that it needs, or a contract (`.json`), for which there is no loop to give."""
    if path.lower().endswith(".json"):
        return None, _clauses(read_contract(path))
    check_surroundings(loop := load(path))
    return loop, _clauses(loop.contract, loop) if loop.contract else []


def _clauses(contract: Contract, loop: Loop | None = None) -> list[Clause]:
    by_path = {"budget.max_retries": "attempts at an item", "budget.max_runtime_minutes": "time for an item"}
    by_text: dict[str, str] = {}
    if loop is not None:
        by_path = _bindings(contract, loop)
        by_text = dict.fromkeys(loop.allow.clause, "allow")
        by_text |= {text: f"gate: {gate}" for gate in loop.all_gates() for text in gate.clause}
    return [Clause(path, text, by_text.get(text) or by_path.get(path)) for path, text in contract.clauses()]


def _bindings(contract: Contract, loop: Loop) -> dict[str, str]:
    item = loop.budget.item
    found = {
        "budget.max_retries": f"{item.attempts} attempts at an item",
        "budget.max_runtime_minutes": f"{item.time / 60:g} minutes for an item",
    }
    if kinds := [kind for kind in _TRIGGERS[contract.trigger.type][0] if loop.having(kind)]:
        found["trigger.type"] = f"trigger: {', '.join(kinds)}"
    if loop.workspace.isolation != "none":
        found["workspace.isolation"] = f"isolation: {loop.workspace.isolation}"
    if loop.escalation is not None:
        found["escalation.destination"] = "escalation"
    if loop.exit.when or loop.having("until"):
        found["exit.success"] = "exit.when" if loop.exit.when else "trigger: until"
    for name in contract.files_in(loop.directory):
        found[f"context.required_files[{contract.context.required_files.index(name)}]"] = (
            "loaded each attempt"
        )
    return found
