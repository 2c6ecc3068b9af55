params:
  domain: {type: "facet_ref[]", facet_kind: knowledge}
parallel:
  - name: coding-review
    uses: review-change
    with: {domain: {$param: domain}}

  - name: testing-review
    uses: review-change
    with: {domain: {$param: domain}}
    persona: testing-reviewer
    policy: [review, testing]
    knowledge: {$param: domain}
    instruction: testing-review
    output_contracts:
      report:
        - {name: testing-review.md, format: review}

  - name: security-review
    uses: review-change
    with: {domain: {$param: domain}}
    persona: security-reviewer
    policy: review
    knowledge: [security, {$param: domain}]
    instruction: security-review
    output_contracts:
      report:
        - {name: security-review.md, format: review}
