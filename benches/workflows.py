"""The `taktio` command on the mock provider, with the journal on: start-up, memory, and the cost of a step.

Each trial runs the real command in a fresh git repository, after one run that warms the bytecode cache.
A step's cost is the difference between a long run and a short one, by the wall clock. Set TAKT to the full
path of takt's command to measure it on the same files.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from benches.harness import Ratio, Work

TAKT = os.environ.get("TAKT")


def workflow(steps, edit):
    names = [f"s{number}" for number in range(steps)]
    entries = [
        {"name": name, "persona": "writer", "edit": edit, "rules": [{"condition": "done", "next": following}]}
        for name, following in zip(names, [*names[1:], "COMPLETE"], strict=True)
    ]
    return json.dumps({"name": "bench", "max_steps": steps, "steps": entries})


def run(command, steps, edit=True):
    """Seconds by the wall clock, the peak of resident megabytes, and seconds of CPU."""
    with tempfile.TemporaryDirectory() as home:
        project = Path(home, "project")
        project.mkdir()
        (project / "w.yaml").write_text(workflow(steps, edit))
        Path(home, "scenario.json").write_text(json.dumps([{"content": f"<{n}>"} for n in range(steps)]))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TAKT_MOCK_SCENARIO": f"{home}/scenario.json",
            "NO_UPDATE_NOTIFIER": "1",
            "PYTHONPYCACHEPREFIX": f"{tempfile.gettempdir()}/taktio-bench-bytecode",
        }
        for git in ("init -q", "add .", "-c user.name=b -c user.email=b@localhost commit -qm start"):
            subprocess.run(["git", *git.split()], cwd=project, env=env, check=True)
        argv = [*command, "--pipeline", "--skip-git", "--provider", "mock", "-w", "./w.yaml", "-t", "bench"]
        start = time.perf_counter()
        with subprocess.Popen(
            argv, cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0 and f"<{steps - 1}>".encode() in output, output[-500:]
        return seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def short_run(figure, command, meter):
    run(command, 1)
    meter.value = run(command, 3)[figure]


def each_step(figure, edit, command, meter):
    run(command, 1)
    meter.value = (run(command, 203, edit)[figure] - run(command, 3, edit)[figure]) / 200 * 1000


def work(name, title, unit, trial):
    # A trial's environment is scrubbed, so the path of takt reaches it as the setting.
    contenders = {"taktio": partial(trial, [sys.executable, "-m", "taktio"])}
    if TAKT or "takt" in sys.argv:
        contenders["takt"] = lambda meter: trial([meter.setting], meter)
    ratios = [Ratio("taktio", ["takt"])] if TAKT else []
    return Work(name, title, unit, contenders, ratios, lower_is_better=True, setup=partial(nullcontext, TAKT))


WORKS = [
    work("run", "A three-step run (the target is under 0.4 s)", "s", partial(short_run, 0)),
    work("memory", "Its peak memory (the target is under 60 MB)", "MB", partial(short_run, 1)),
    work("step", "Each further step (the target is under 3 ms)", "ms", partial(each_step, 0, True)),
    work("cpu", "The same, in CPU time", "ms", partial(each_step, 2, True)),
    work(
        "guarded",
        "Each further step with `edit: false`, whose tree is checked",
        "ms",
        partial(each_step, 0, False),
    ),
]
