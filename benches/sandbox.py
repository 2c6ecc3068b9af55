"""What the sandbox adds to a command: `sh -c "echo ok"` from start to exit, by the wall clock.

The workspace is a git worktree, and the home has credentials to hide. Working out the rules is counted.
bubblewrap is given the same rules, but ready made.
"""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benches.harness import Ratio, Work
from taktio import Exec, ops
from taktio._guard import Sandbox, confined, sandbox_support

ARGV = ["/bin/sh", "-c", "echo ok"]
COUNT = 100
CREDENTIALS = ".ssh/id", ".aws/credentials", ".config/gh/hosts.yml", ".docker/config.json", ".netrc", ".npmrc"


@contextmanager
def project():
    assert sandbox_support().program, sandbox_support().detail
    with tempfile.TemporaryDirectory(dir=Path.home()) as home:  # Less has to be hidden in /tmp.
        for name in *CREDENTIALS, "project/file":
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).touch()
        git = "git", "-c", "user.name=b", "-c", "user.email=b@localhost"
        for words in "init -q", "add .", "commit -qm start", "worktree add -q .taktio/worktrees/w":
            subprocess.run([*git, *words.split()], cwd=f"{home}/project", check=True)
        yield home


def bare(workspace):
    return lambda: nullcontext((ARGV, {}))


def ours(sandbox, workspace):
    return partial(confined, ARGV, sandbox, workspace, {})


def bubblewrap(workspace):
    with confined(ARGV, Sandbox(), workspace, {}) as (argv, env):
        options = argv[argv.index("--ro-bind") :]
    os.makedirs(
        f"{workspace}/.taktio", 0o1777, True
    )  # To be mounted on. The next confined command removes it.
    namespaces = "--unshare-user", "--unshare-pid", "--unshare-ipc", "--die-with-parent"
    return lambda: nullcontext(([shutil.which("bwrap"), *namespaces, *options], env))


def milliseconds(way, meter, less=None):
    os.environ["HOME"] = meter.setting
    workspace = f"{meter.setting}/project/.taktio/worktrees/w"

    async def timed(prepare):
        start = time.perf_counter()
        with prepare() as (argv, env):
            assert (await ops.Run(argv, cwd=workspace, env=env)).stdout == b"ok\n"
        return (time.perf_counter() - start) * 1000

    async def main():
        prepare, baseline = way(workspace), less and less(workspace)
        return [await timed(prepare) - (await timed(baseline) if less else 0) for _ in range(COUNT)]

    meter.value = statistics.median(Exec(main()))


WAYS = {"taktio": partial(ours, Sandbox()), "taktio, full": partial(ours, None)}
WAYS |= {"bubblewrap": bubblewrap} if shutil.which("bwrap") else {}
RATIOS = [Ratio("taktio", ["bubblewrap"])] if "bubblewrap" in WAYS else []

WORKS = [
    Work(
        "command",
        "A command, from start to exit",
        "ms",
        {name: partial(milliseconds, way) for name, way in (WAYS | {"bare": bare}).items()},
        RATIOS,
        lower_is_better=True,
        setup=project,
    ),
    Work(
        "added",
        "What confining adds to the bare command",
        "ms",
        {name: partial(milliseconds, way, less=bare) for name, way in WAYS.items()},
        RATIOS,
        lower_is_better=True,
        setup=project,
    ),
]
