# Reads a number each minute, changes nothing, and stops at the first breach.
objective: Call a person when the error rate passes 5 per cent.
triggers:
  - every: 1m
allow: {permission: readonly}
action:
  command: [cat, error-rate.txt]
  idempotent: true
gates:
  - name: at most 5 per cent
    schema: {type: number, maximum: 5}
budget:
  item: {attempts: 1}
escalation:
  command: cat >> alerts.jsonl
exit: {on_escalation: true}
