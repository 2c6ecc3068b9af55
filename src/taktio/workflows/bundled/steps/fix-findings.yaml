params:
  domain: {type: "facet_ref[]", facet_kind: knowledge}
name: fix
uses: change-code
with: {domain: {$param: domain}}
instruction: fix
output_contracts:
  report:
    - {name: fixes.md, format: fix-report}
