params:
  domain: {type: "facet_ref[]", facet_kind: knowledge}
persona: coder
tags: [coding]
policy: [coding, testing]
knowledge: {$param: domain}
edit: true
capabilities: edit
instruction: implement
output_contracts:
  report:
    - {name: changes.md, format: change-report}
