name: review
description: Review a change from three sides and sum up the findings. Edits nothing.
max_steps: 6

steps:
  - name: gather
    persona: planner
    tags: [plan]
    edit: false
    capabilities: readonly
    instruction: gather-review
    output_contracts:
      report:
        - {name: review-target.md, format: review-target}
    rules:
      - {condition: The change to review is identified, next: review}
      - {condition: There is nothing to review, next: ABORT}

  - name: review
    uses: review-panel
    with: {domain: []}
    rules:
      self:
        - {condition: 'any("approved", "needs_fix")', next: summarize}
      parallel:
        coding-review: &verdicts [{condition: approved}, {condition: needs_fix}]
        testing-review: *verdicts
        security-review: *verdicts

  - name: summarize
    persona: supervisor
    tags: [review]
    policy: review
    edit: false
    capabilities: readonly
    instruction: summarize-reviews
    output_contracts:
      report:
        - {name: summary.md, format: review}
    rules:
      - {condition: The summary is written, next: COMPLETE}
