name: instant-team
description: A planner splits the task among workers. The first half of `taktio exec`.
subworkflow: {callable: true, visibility: internal}

steps:
  - name: work
    persona: coder
    tags: [coding]
    policy: [coding, testing]
    edit: true
    capabilities: edit
    instruction: Do the task. It is one part, unless it falls into pieces that share no file.
    team_leader: {persona: planner}
    rules:
      - {condition: The work is done, next: COMPLETE}
