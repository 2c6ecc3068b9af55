"""The `taktio` command on the mock provider, with the journal on: start-up, memory, and the cost of a step.

Each trial runs the real command in a fresh git repository, after one run that warms the bytecode cache.
A step's cost is the difference between a long run and a short one, by the wall clock.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benches.harness import Work

COMMAND = [sys.executable, "-m", "taktio", "--pipeline", "--skip-git", "--provider", "mock"]
# No step takes this entry, but while it is left the mock could write, so its steps are checked.
UNUSED_WRITE = {"persona": "nobody", "content": "", "file_writes": [{"path": "unused", "content": ""}]}


def workflow(steps, edit):
    names = [f"s{number}" for number in range(steps)]
    entries = [
        {"name": name, "persona": "writer", "edit": edit, "rules": [{"condition": "done", "next": following}]}
        for name, following in zip(names, [*names[1:], "COMPLETE"], strict=True)
    ]
    return json.dumps({"name": "bench", "max_steps": steps, "steps": entries})


def run(steps, edit=True, could_write=False):
    """Seconds by the wall clock, the peak of resident megabytes, and seconds of CPU."""
    with tempfile.TemporaryDirectory() as home:
        project = Path(home, "project")
        project.mkdir()
        (project / "w.yaml").write_text(workflow(steps, edit))
        scenario = [{"content": f"<{n}>"} for n in range(steps)] + [UNUSED_WRITE] * could_write
        Path(home, "scenario.json").write_text(json.dumps(scenario))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TAKT_MOCK_SCENARIO": f"{home}/scenario.json",
            "PYTHONPYCACHEPREFIX": f"{tempfile.gettempdir()}/taktio-bench-bytecode",
        }
        for git in ("init -q", "add .", "-c user.name=b -c user.email=b@localhost commit -qm start"):
            subprocess.run(["git", *git.split()], cwd=project, env=env, check=True)
        argv = [*COMMAND, "-w", "./w.yaml", "-t", "bench"]
        start = time.perf_counter()
        with subprocess.Popen(
            argv, cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0 and f"<{steps - 1}>".encode() in output, output[-500:]
        return seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def short_run(figure, meter):
    run(1)
    meter.value = run(3)[figure]


def each_step(figure, meter, **options):
    run(1)
    meter.value = (run(203, **options)[figure] - run(3, **options)[figure]) / 200 * 1000


def work(name, title, unit, trial):
    return Work(name, title, unit, {"taktio": trial}, lower_is_better=True)


WORKS = [
    work("run", "A three-step run", "s", partial(short_run, 0)),
    work("memory", "Its peak memory", "MB", partial(short_run, 1)),
    work("step", "Each further step", "ms", partial(each_step, 0)),
    work("cpu", "The same, in CPU time", "ms", partial(each_step, 2)),
    work(
        "protected",
        "Each further step whose agent could write: the workflow's own files are checked",
        "ms",
        partial(each_step, 0, could_write=True),
    ),
    work(
        "read-only",
        "Each further step with `edit: false`, whose agent has no means to write: no check",
        "ms",
        partial(each_step, 0, edit=False),
    ),
    work(
        "tree-checked",
        "Each further step with `edit: false`, whose agent could write: git checks the tree",
        "ms",
        partial(each_step, 0, edit=False, could_write=True),
    ),
]
