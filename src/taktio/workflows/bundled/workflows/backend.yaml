name: backend
description: The default workflow, for services and data.
max_steps: 30

steps:
  - name: develop
    call: ./default.yaml
    args: {domain: [backend]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
