"""Kill two `taktio run` processes at random moments, until a queue of mock tasks is done.

    python tests/long/workflow_kills.py [TASKS [SEED]]

Every task must end completed, on a branch with one commit, with a log that names each step once.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TAKTIO = [sys.executable, "-m", "taktio"]
STEPS = ["write", "check", "polish"]


def set_up(project):
    rules = [[{"condition": "ok", "next": following}] for following in (*STEPS[1:], "COMPLETE")]
    steps = [{"name": name, "rules": each} for name, each in zip(STEPS, rules, strict=True)]
    steps[1] |= {"edit": False, "output_contracts": {"report": [{"name": "r.md"}]}}
    (project / "w.yaml").write_text(json.dumps({"name": "w", "steps": steps}))
    first = {"content": "done", "delay_ms": 30, "file_writes": [{"path": "f", "content": "x"}]}
    (project / "scenario.json").write_text(json.dumps([first]))


def main(count=40, seed=0):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as home:
        project = Path(home, "project")
        project.mkdir()
        set_up(project)
        env = {"PATH": os.environ["PATH"], "HOME": home, "TAKT_MOCK_SCENARIO": "scenario.json"}
        place = {"cwd": project, "env": env | {"PYTHONPYCACHEPREFIX": f"{home}/bytecode"}, "text": True}

        def output(*argv):
            return subprocess.check_output(argv, **place).strip()

        for git in ("init -qb main", "add .", "-c user.name=t -c user.email=t@localhost commit -qm start"):
            output("git", *git.split())
        for number in range(count):
            output(*TAKTIO, "add", "--provider", "mock", "-w", "w.yaml", f"task {number}")
        kills, patience, tasks = 0, 1.0, [{"status": "pending"}]
        while any(task["status"] not in ("completed", "failed") for task in tasks):
            argv = [*TAKTIO, "run", "-q", "-j", "2"]
            victims = [subprocess.Popen(argv, stdout=subprocess.DEVNULL, **place) for _ in range(2)]
            time.sleep(chance.uniform(0.2, 0.6) * patience)
            for victim in victims:
                victim.kill()
                kills += victim.wait() == -9
            before, tasks = tasks, json.loads(output(*TAKTIO, "list", "--json"))["tasks"]
            # A busy machine needs longer to get anywhere.
            patience = patience * 1.25 if tasks == before else max(1.0, patience / 1.25)
        for task in tasks:
            assert task["status"] == "completed", task
            assert output("git", "log", "--format=", "--name-only", f"main..{task['branch']}") == "f", task
            lines = (project / ".taktio/runs" / task["id"] / "log.jsonl").read_text().splitlines()
            assert [e["step"] for e in map(json.loads, lines) if e["type"] == "step_start"] == STEPS, task
        assert output("git", "status", "--porcelain") == "" and "\n" not in output("git", "worktree", "list")
        print(f"{count} tasks completed, under {kills} kills")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
