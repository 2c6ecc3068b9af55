"""The project in format-1-killed.zip: three runs, each killed in the middle of a step.

`python -m tests.workflows.fixture_killed` made that file, with the release that wrote format 1.
"""

import subprocess
import sys
from pathlib import Path

from taktio import Exec, workflows
from taktio.agents import Mock, ToolCall
from tests.workflows.archives import begin, pack, project_at, taktio

ARCHIVE = Path(__file__).resolve().with_name("format-1-killed.zip")

FILES = {
    # It notes that it ran, and kills the run if that has said who it is.
    "effect.sh": 'cat >> "$1.txt"; echo ran >> "$1.txt"; [ -z "$VICTIM" ] || kill -9 "$VICTIM"; echo Done.',
    ".takt/config.yaml": """
        provider: mock
        provider_options: {command: {argv: [sh, effect.sh, agent]}}
        workflow_command_gates: {custom_scripts: true}
    """,
    ".takt/workflows/agent.yaml": """
        name: agent
        steps:
          - {name: plan, persona: planner, rules: [{condition: planned, next: work}]}
          - {name: work, provider: command, edit: true, rules: [{condition: done, next: COMPLETE}]}
    """,
    ".takt/workflows/gate.yaml": """
        name: gate
        steps:
          - name: both
            parallel:
              - {name: look, persona: reader, instruction: "{review_scope}", rules: [{condition: ok}]}
              - name: work
                persona: coder
                quality_gates: [{type: command, command: sh effect.sh gate </dev/null}]
                rules: [{condition: ok}]
            rules: [{condition: all("ok"), next: COMPLETE}]
    """,
    ".takt/workflows/tool.yaml": """
        name: tool
        steps:
          - {name: work, required_permission_mode: full, rules: [{condition: done, next: COMPLETE}]}
    """,
}


def use_a_tool(*replies):
    model = Mock(replies)
    return Exec(workflows.run("tool", task="Use a tool", provider=model, run_id="tool")), model


def be_killed(*arguments):
    argv = ["sh", "-c", 'VICTIM=$$ exec "$@"', "sh", sys.executable, *arguments]
    assert subprocess.run(argv, stdin=subprocess.DEVNULL).returncode == -9


if __name__ == "__main__" and sys.argv[1:]:
    use_a_tool(ToolCall("1", "shell", '{"command": "sh effect.sh tool </dev/null"}'))
elif __name__ == "__main__":
    with project_at("/tmp/taktio-workflows-1"):
        begin(FILES)
        taktio("add", "-w", "agent", "Kill an agent")
        be_killed("-m", "taktio", "run")
        be_killed("-m", "taktio", "-w", "gate", "-t", "Kill a gate")
        be_killed("-m", "tests.workflows.fixture_killed", "tool")
        pack(ARCHIVE)
