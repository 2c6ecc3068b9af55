extends: readonly
claude:
  allowed_tools: [Read, Glob, Grep, Bash, WebSearch, WebFetch, Edit, Write]
