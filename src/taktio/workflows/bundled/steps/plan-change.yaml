params:
  domain: {type: "facet_ref[]", facet_kind: knowledge}
name: plan
persona: planner
tags: [plan]
knowledge: [architecture, {$param: domain}]
edit: false
capabilities: readonly
instruction: plan
output_contracts:
  report:
    - {name: plan.md, format: plan}
