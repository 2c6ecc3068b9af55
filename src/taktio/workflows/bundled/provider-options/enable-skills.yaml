codex:
  skills: {repo: true, user: true}
