# Check this file with `taktio workflow doctor`, and draw it with `taktio workflow graph`.
max_steps: 12

steps:
  - name: implement
    persona: coder # a file in .takt/facets/personas/, a bundled persona, or the text itself
    policy: [coding, testing]
    edit: true
    capabilities: edit
    instruction: |
      Do the task. If the previous reply is a review, fix what it found.
      Run the tests before you finish.
    rules: # with several labels, a judge reads the reply and picks one
      - condition: The change is made and the tests pass
        next: review
      - condition: The task cannot be done
        next: ABORT

  - name: review
    persona: coding-reviewer
    policy: review
    edit: false
    capabilities: readonly
    instruction: coding-review
    output_contracts:
      report:
        - {name: review.md, format: review}
    rules:
      - condition: approved
        next: COMPLETE
      - condition: needs_fix
        next: implement
