name: instant
description: Workers share out the task, and reviewers check it. This is what `taktio exec` runs.
max_steps: 12
subworkflow: {callable: true, visibility: internal}

loop_monitors:
  - cycle: [review, fix]
    threshold: 2
    judge:
      persona: supervisor
      instruction: judge-progress
      rules:
        - {condition: The findings are getting fewer and smaller, next: review}
        - {condition: The same findings keep coming back, next: escalate}

steps:
  - name: team
    call: instant-team
    rules:
      - {condition: COMPLETE, next: review}
      - {condition: ABORT, next: work_alone}

  # A small model may not manage to split a task, and can still do it.
  - name: work_alone
    persona: coder
    tags: [coding]
    policy: [coding, testing]
    edit: true
    capabilities: edit
    instruction: Do the task, of which some may be done already. Run the tests before you finish.
    rules:
      - {condition: The work is done, next: review}

  - name: review
    uses: review-panel
    with: {domain: []}
    rules:
      self:
        - {condition: all("approved"), next: COMPLETE}
        - {condition: any("needs_fix"), next: fix}
      parallel:
        coding-review: &verdicts [{condition: approved}, {condition: needs_fix}]
        testing-review: *verdicts
        security-review: *verdicts

  - uses: fix-findings
    with: {domain: []}
    rules:
      - {condition: Every finding is fixed or answered with evidence, next: review}
      - {condition: A finding cannot be fixed without a decision, next: escalate}

  - uses: escalate
    rules:
      - {condition: A person has to decide, next: escalate, requires_user_input: true}
      - {condition: The person has said how to go on, next: fix}
      - {condition: The person has accepted the work as it is, next: COMPLETE}
      - {condition: The person has said to stop, next: ABORT}
