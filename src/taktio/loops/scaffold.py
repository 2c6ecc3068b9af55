"""First drafts of loop files. Each passes `check`, and does nothing until its blanks are filled."""

from __future__ import annotations

import json
import os

from taktio.loops.contract import read_contract

_BLANK = "echo 'Fill in this command in the loop file' >&2; exit 1"
_COMMAND = f'command: "{_BLANK}"'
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
_TRIGGERS = {
    "scheduled": "cron: 0 6 * * *",
    "event": "webhook: {port: 8787, secret_env: WEBHOOK_SECRET}",
    "goal": f"until: {{{_COMMAND}}}",
    "manual-bootstrap": "manual",
}


def from_contract(path: str, folder: str) -> str:
    contract = read_contract(path)
    isolation = "worktree" if "worktree" in contract.workspace.isolation.lower() else "none"
    lines = [
        f"contract: {_quoted(os.path.relpath(path, folder))}",
        f"triggers:  # {_quoted(contract.trigger.cadence_or_event)}",
        f"  - {_TRIGGERS[contract.trigger.type]}",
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
