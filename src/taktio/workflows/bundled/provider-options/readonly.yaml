# For steps that look and do not change. `edit: false` also takes Bash away.
claude:
  allowed_tools: [Read, Glob, Grep, Bash, WebSearch, WebFetch]
codex:
  network_access: true
