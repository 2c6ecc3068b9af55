name: mini
description: Plan, implement with tests, and fix until one reviewer approves. For small changes.
max_steps: 16

# The -mini workflows call this one with knowledge of their own.
subworkflow:
  callable: true
  params:
    domain: {type: "facet_ref[]", facet_kind: knowledge, default: []}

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
  - uses: plan-change
    with: {domain: {$param: domain}}
    rules:
      - {condition: The plan is ready, next: implement}
      - {condition: The task was a question and it has been answered, next: COMPLETE}
      - {condition: Only the requester can settle an open point, next: plan, requires_user_input: true}
      - {condition: The task cannot be done in this repository, next: ABORT}

  - name: implement
    uses: change-code
    with: {domain: {$param: domain}}
    rules:
      - {condition: The change is made and the tests pass, next: review}
      - {condition: The plan cannot work as written, next: plan}
      - {condition: Something outside the repository blocks the work, next: escalate}

  - name: review
    uses: review-change
    with: {domain: {$param: domain}}
    instruction: [coding-review, testing-review]
    policy: [review, coding, testing]
    rules:
      - {condition: approved, next: COMPLETE}
      - {condition: needs_fix, next: fix}

  - uses: fix-findings
    with: {domain: {$param: domain}}
    rules:
      - {condition: Every finding is fixed or answered with evidence, next: review}
      - {condition: A finding cannot be fixed without a decision, next: escalate}

  - uses: escalate
    rules:
      - {condition: A person has to decide, next: escalate, requires_user_input: true}
      - {condition: The person has said how to go on, next: fix}
      - {condition: The person has accepted the work as it is, next: COMPLETE}
      - {condition: The person has said to stop, next: ABORT}
