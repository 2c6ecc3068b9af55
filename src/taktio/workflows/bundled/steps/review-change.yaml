params:
  domain: {type: "facet_ref[]", facet_kind: knowledge}
persona: coding-reviewer
tags: [review]
policy: [review, coding]
knowledge: [architecture, {$param: domain}]
edit: false
capabilities: readonly
instruction: coding-review
output_contracts:
  report:
    - {name: coding-review.md, format: review}
