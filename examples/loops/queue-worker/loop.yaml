# Append a row to queue.csv, and it is done once. A run takes five rows at most.
objective: Write a greeting card for each row.
triggers: queue
intake: queue.csv
action:
  command: 'mkdir -p cards && printf "Dear %s\n" "$ITEM_NAME" > "cards/$(basename -- "$TAKTIO_KEY").txt"'
  idempotent: true
gates:
  - name: the card names someone
    command: 'grep -q "^Dear ." "cards/$(basename -- "$TAKTIO_KEY").txt"'
budget:
  item: {attempts: 2, time: 15m}
  run: {items: 5}
  day: {items: 1000}
escalation:
  command: cat >> escalations.jsonl
