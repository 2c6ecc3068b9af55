name: frontend
description: The default workflow, for user interfaces.
max_steps: 30

steps:
  - name: develop
    call: ./default.yaml
    args: {domain: [frontend]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
