name: backend-mini
description: The mini workflow, for services and data.
max_steps: 16

steps:
  - name: develop
    call: ./mini.yaml
    args: {domain: [backend]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
