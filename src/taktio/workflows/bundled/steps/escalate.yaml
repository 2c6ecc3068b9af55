name: escalate
persona: supervisor
tags: [review]
edit: false
capabilities: readonly
instruction: escalate
