site_name: taktio
docs_dir: build/docs # Gathered by docs/stage.py.
site_dir: build/site
use_directory_urls: false # So that the built site can be read from disk, with no server.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            extensions: [docs/griffe_extension.py]
            heading_level: 2
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Speed up what you have:
      - The event loop: event-loop.md
      - SDKs and httpx: sdks.md
  - Write programs:
      - Exec: programs.md
      - Other event loops: hosts.md
      - Handlers and Expr: effects.md
      - Embedding: embedding.md
      - HTTP: http.md
  - Build an agent:
      - Agents: agents.md
      - The sandbox: sandbox.md
      - Logs and traces: observability.md
  - Survive a crash:
      - Durable runs: durable.md
      - Your framework: frameworks.md
      - A service: service.md
      - The command: command-line.md
      - Temporal: temporal.md
  - Automate a repository:
      - Workflows: workflows.md
      - Moving from takt: moving-from-takt.md
      - Recurring loops: loops.md
  - Reference:
      - taktio: reference/taktio.md
      - taktio.aio: reference/aio.md
      - taktio.ops: reference/ops.md
      - taktio.expr: reference/expr.md
      - taktio.effects: reference/effects.md
      - taktio.testing: reference/testing.md
      - taktio.observe: reference/observe.md
      - taktio.http: reference/http.md
      - taktio.agents: reference/agents.md
      - taktio.durable: reference/durable.md
      - taktio.temporal: reference/temporal.md
      - taktio.workflows: reference/workflows.md
      - taktio.loops: reference/loops.md
      - Backends: reference/backends.md
      - Store format: reference/store-format.md
      - Workflow format: reference/workflow-format.md
      - The taktio command: reference/command-line.md
      - Workflow commands: reference/workflow-commands.md
      - Loop format: reference/loop-format.md
  - About:
      - Promises: promises.md
      - Performance: performance.md
      - Glossary: glossary.md
      - Changelog: changelog.md
      - Architecture: architecture.md
