name: resolve-conflicts
description: Resolve the conflicts of a merge. `taktio list sync` runs this.
subworkflow: {callable: true, visibility: internal}
allow_rewrite: ["*"] # A conflict may be in any file.
steps:
  - name: resolve
    persona: coder
    instruction: resolve-conflicts
    edit: true
    rules:
      - {condition: resolved, next: COMPLETE}
