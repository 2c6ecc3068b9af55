name: dual-mini
description: The mini workflow, for changes to both client and server.
max_steps: 16

steps:
  - name: develop
    call: ./mini.yaml
    args: {domain: [frontend, backend, client-server]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
