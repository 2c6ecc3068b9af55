name: dual
description: The default workflow, for changes to both client and server.
max_steps: 30

steps:
  - name: develop
    call: ./default.yaml
    args: {domain: [frontend, backend, client-server]}
    rules:
      - {condition: COMPLETE, next: COMPLETE}
      - {condition: ABORT, next: ABORT}
