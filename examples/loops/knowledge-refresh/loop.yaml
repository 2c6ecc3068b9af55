# Each night, index the sources that have changed. An entry goes live only if it has passed.
objective: Keep the index true to its sources.
timezone: Europe/Berlin
triggers:
  - cron: 30 2 * * *
intake: {folder: sources, pattern: "*.md", key: [name, modified]}
action: {python: "index.py:summarize", idempotent: true}
gates:
  - schema:
      type: object
      required: [title, passages]
      properties:
        title: {minLength: 1}
        passages: {minItems: 1}
  - python: index.py:quotes_its_source
publish: {python: "index.py:swap_in", idempotent: true}
