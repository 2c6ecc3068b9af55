# Put this in a clone in which `gh` is signed in. It mends open pull requests, pushes, and comments.
objective: Make the failing checks pass, and do what the new comments ask.
triggers:
  - every: 15m
intake: pull_requests
workspace: {isolation: worktree}
allow: {never: [.github]}
agents: {fixer: {}, checker: {}}
action: {agent: fixer}
gates:
  - command: make test
  - agent: checker
publish: pull_request
