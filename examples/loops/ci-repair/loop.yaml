# Put this in a repository. CI posts {"sha": ..., "log": ...} when a check fails, and gets a branch.
contract: contract.json
triggers:
  - webhook: {port: 8787, secret_env: CI_WEBHOOK_SECRET, key: sha}
workspace: {isolation: worktree, base_field: sha}
allow:
  never: [tests]
  clause: Edit or delete a test
agents:
  fixer: {}  # The provider of .takt/config.yaml, unless you name one here.
action: {agent: fixer}
gates:
  - command: [python3, -m, unittest, discover, -s, tests]
    clause: The test suite passes
publish:
  approval: Push this fix?
  command: 'git push --quiet origin "refs/heads/$TAKTIO_BRANCH"'
  idempotent: true
