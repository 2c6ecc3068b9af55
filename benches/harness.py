"""Runs taktio and its peers side by side.

A suite is a module in this folder with a list of `WORKS`. Every trial gets a process of its own, the
contenders take turns round by round, and each asserts its own results: a wrong answer stops the run.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent


class Meter:
    """What a contender reports through. `setting` is what the work's `setup` gave, such as a URL."""

    def __init__(self, setting):
        self.setting = setting
        self.value = None

    @contextmanager
    def rate(self, count, clock=time.process_time):
        """`count` things per second of this process's CPU (all threads, user and kernel)."""
        start = clock()
        yield
        self.value = count / (clock() - start)

    @contextmanager
    def microseconds(self, count, clock=time.process_time):
        """The cost of each of `count` things."""
        start = clock()
        yield
        self.value = (clock() - start) / count * 1e6


@dataclass
class Ratio:
    """How many times better `ours` is than the best of `peers`; `target` is the least we accept."""

    ours: str
    peers: list[str]
    target: float | None = None


@dataclass
class Work:
    name: str
    title: str
    unit: str
    contenders: dict[str, Callable[[Meter], None]]
    ratios: list[Ratio] = field(default_factory=list)
    lower_is_better: bool = False
    setup: Callable[[], AbstractContextManager[str | None]] = nullcontext  # Entered once, in the harness.


def measure(suite, work, rounds):
    samples = {name: [] for name in work.contenders}
    with work.setup() as setting:
        for round_number in range(rounds):
            names = list(samples)
            shift = round_number % len(names)
            for name in names[shift:] + names[:shift]:
                samples[name].append(_trial(suite, work.name, name, setting))
    return samples


def summarise(work, samples):
    medians = {name: statistics.median(values) for name, values in samples.items()}
    ratios = []
    for ratio in work.ratios:
        peer = (min if work.lower_is_better else max)(ratio.peers, key=medians.get)
        times = medians[ratio.ours] / medians[peer]
        times = 1 / times if work.lower_is_better else times
        ratios.append({"ours": ratio.ours, "peer": peer, "times": times, "target": ratio.target})
    spreads = {name: (max(values) - min(values)) / 2 / medians[name] for name, values in samples.items()}
    about = {"title": work.title, "unit": work.unit, "rounds": min(map(len, samples.values()))}
    return about | {"medians": medians, "spreads": spreads, "ratios": ratios}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _trial(suite, work, contender, setting):
    command = [sys.executable, "-m", "benches.harness", suite, work, contender, json.dumps(setting)]
    environment = {
        name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR", "PYTHONPATH") if name in os.environ
    }
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{contender} failed at {work}:\n{done.stderr}")
    return float(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    suite, work_name, contender, setting = sys.argv[1:]
    (work,) = [work for work in importlib.import_module(f"benches.{suite}").WORKS if work.name == work_name]
    meter = Meter(json.loads(setting))
    work.contenders[contender](meter)
    print(meter.value)
