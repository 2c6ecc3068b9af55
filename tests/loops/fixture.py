"""The project in format-1.zip, whose loop every later release must take to its end.

`python -m tests.loops.fixture` made that file. Never make it again: add another beside it.
"""

import json
import os
from pathlib import Path

from taktio import Exec, loops
from tests.workflows.archives import begin, pack, project_at

ARCHIVE = Path(__file__).resolve().with_name("format-1.zip")
TOP = "/tmp/taktio-loops-1"

LOOP = """
    objective: Write a note for each item.
    intake: {file: items.csv}
    classify: kind
    context: [guide.md]
    workspace: {isolation: worktree}
    allow: {never: [guide.md]}
    agents: {maker: mock, checker: mock}
    routes:
      quick: {action: {command: echo quick}}
      broken: {action: {command: exit 1}}
      flow:
        action: {workflow: note, prompt: Write it.}
        publish: &publish
          command: cat "$TAKTIO_KEY.txt" >> "$TAKTIO_LOOP_DIR/published"
          approval: Publish?
      solo:
        action: {agent: maker}
        gates: [{agent: checker}]
        publish: *publish
    gates: [{command: test -f guide.md}]
    budget: {run: {items: 4}}
    state: {keep: 36500d}
"""
NOTE = """
    name: note
    steps: [{name: write, persona: writer, edit: true, rules: [{condition: written, next: COMPLETE}]}]
"""
FILES = {
    "job.yaml": LOOP,
    "items.csv": "id,kind\na,quick\nb,broken\nc,flow\nd,solo\ne,quick\n",
    "guide.md": "Be brief.",
    ".takt/config.yaml": "provider: mock",
    ".takt/workflows/note.yaml": NOTE,
}
SCENARIO = [
    {"persona": "writer", "content": "Done.", "file_writes": [{"path": "c.txt", "content": "C"}]},
    {"persona": "maker", "content": "Done.", "file_writes": [{"path": "d.txt", "content": "D"}]},
    {"persona": "checker", "content": '{"evidence": "It is there.", "passed": true}'},
]

if __name__ == "__main__":
    with project_at(TOP):
        begin(FILES)
        os.environ["TAKT_MOCK_SCENARIO"] = f"{TOP}/scenario.json"
        Path(TOP, "scenario.json").write_text(json.dumps(SCENARIO))
        assert Exec(loops.run("job.yaml")).waiting == 2
        pack(ARCHIVE)
