"""Starting a child in a session of its own, with three descriptors and no others.

`subprocess.Popen` defines what that means, and reports every failure. Its Python costs the parent a
quarter of a spawn, so the plain cases go straight to `posix_spawn`. Neither copies the parent's memory.
"""

from __future__ import annotations

import os
import subprocess
import sys
from os import fsencode

try:
    from taktio.ops.glibc_spawn import spawn
except ImportError:
    spawn = None  # type: ignore[assignment]

Streams = tuple[int, int, int]  # -1 stands for /dev/null.


def launch(argv: list[str], cwd: str | None, env: dict[str, str] | None, streams: Streams) -> int:
    """The child's id. The caller must reap it."""
    if spawn is not None and (pid := _launch_directly(argv, cwd, env, streams)):
        return pid
    stdin, stdout, stderr = (subprocess.DEVNULL if fd < 0 else fd for fd in streams)
    child = subprocess.Popen(
        argv, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=env, start_new_session=True
    )
    child.returncode = 0  # Or its finaliser would reap the child.
    return child.pid


def _launch_directly(argv: list[str], cwd: str | None, env: dict[str, str] | None, streams: Streams) -> int:
    if 0 in streams or 1 in streams or 2 in streams:  # Putting one in its place could close another.
        return 0
    arguments = [fsencode(argument) for argument in argv]
    folder = None if cwd is None else fsencode(cwd)
    strings = [*arguments, folder or b""]
    variables = None
    if env is not None:
        names = [fsencode(name) for name in env]
        if not all(names) or b"=" in b"".join(names):
            return 0
        variables = [name + b"=" + fsencode(value) for name, value in zip(names, env.values(), strict=True)]
        strings += variables
    if b"\0" in b"".join(strings):
        return 0
    program = argv[0] if "/" in argv[0] else _on_path(argv[0], env)
    if program is None:
        return 0
    sys.audit("subprocess.Popen", argv[0], argv, cwd, env)
    return spawn(fsencode(program), arguments, variables, folder, streams)


def _on_path(name: str, env: dict[str, str] | None) -> str | None:
    for folder in os.fsdecode((os.environ if env is None else env).get("PATH", "")).split(":"):
        if not folder.startswith("/"):  # There is no PATH, or this is relative to the child's folder.
            return None
        if os.access(program := f"{folder}/{name}", os.F_OK):
            return program
    return None
