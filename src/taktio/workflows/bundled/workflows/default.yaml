name: default
description: Plan, write failing tests, implement, then review and fix until three reviewers approve.
max_steps: 30

# frontend, backend and dual call this workflow with knowledge of their own.
subworkflow:
  callable: true
  params:
    domain: {type: "facet_ref[]", facet_kind: knowledge, default: []}

loop_monitors:
  - cycle: [review, fix]
    threshold: 3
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
      - {condition: The plan is ready, next: write_tests}
      - {condition: The task was a question and it has been answered, next: COMPLETE}
      - {condition: Only the requester can settle an open point, next: plan, requires_user_input: true}
      - {condition: The task cannot be done in this repository, next: ABORT}

  - name: write_tests
    uses: change-code
    with: {domain: {$param: domain}}
    instruction: write-tests-first
    output_contracts:
      report:
        - {name: tests.md, format: test-report}
    rules:
      - {condition: "The tests are in place, or the change needs none", next: implement}
      - {condition: The plan is wrong or leaves too much open to test, next: plan}

  - name: implement
    uses: change-code
    with: {domain: {$param: domain}}
    rules:
      - {condition: The change is made and the tests pass, next: review}
      - {condition: The plan cannot work as written, next: plan}
      - {condition: Something outside the repository blocks the work, next: escalate}

  - name: review
    uses: review-panel
    with: {domain: {$param: domain}}
    rules:
      self:
        - {condition: all("approved"), next: COMPLETE}
        - {condition: any("needs_fix"), next: fix}
      parallel:
        coding-review: &verdicts [{condition: approved}, {condition: needs_fix}]
        testing-review: *verdicts
        security-review: *verdicts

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
