name: frontend-mini
description: The mini workflow, for user interfaces.
max_steps: 16

steps:
  - name: develop
    call: ./mini.yaml
    args: {domain: [frontend]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
