"""`doctor`: what this machine can do, found by trying. It makes no network request and changes nothing."""

from __future__ import annotations

import os
import platform
import resource
import shutil
import socket
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from typing import Literal

import taktio
from taktio import ops
from taktio._guard import sandbox_support
from taktio.agents.providers import claude
from taktio.cli import exits
from taktio.cli.options import add_json, add_store, open_store, store_path, temporal_address
from taktio.cli.terminal import one_line, print_json, say
from taktio.core.lowlevel import COMPILED
from taktio.hosts.eventloop import choose_event_loop

Finding = tuple[Literal["ok", "warning", "error"], str]

_DESCRIPTORS_WANTED = 4096
_EXTRAS = ("agent-client-protocol", "mcp", "opentelemetry-api", "temporalio", "uvloop")
_PROGRAMS = ("git", "gh", "claude", "codex", "opencode", "cursor-agent", "copilot", "gemini")


def configure(command: str, parser: ArgumentParser) -> None:
    add_store(parser)
    add_json(parser)
    parser.set_defaults(run=doctor)


def doctor(arguments: Namespace) -> int:
    checks: dict[str, Callable[[], Finding]] = {
        "version": _version,
        "backend": _backend,
        "core": _core,
        "asyncio": _event_loop,
        "io": _io,
        "sandbox": _sandbox,
        "descriptors": _descriptors,
        "store": lambda: _store(arguments),
        "extras": _extras,
        "programs": _programs,
    }
    findings = {name: _attempt(check) for name, check in checks.items()}
    if arguments.json:
        print_json({name: {"status": status, "detail": text} for name, (status, text) in findings.items()})
    else:
        say("\n".join(f"{name:<13}{status:<9}{one_line(text)}" for name, (status, text) in findings.items()))
    return exits.FAILED if any(status == "error" for status, _ in findings.values()) else exits.OK


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:
        return "error", str(error) or type(error).__name__


def _version() -> Finding:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return "ok", f"taktio {metadata.version('taktio')}, Python {platform.python_version()}, {system}"


def _backend() -> Finding:
    info = taktio.backend_info()
    text = f"{info.name}{f' ({info.ring} ring)' if info.ring else ''}: {info.reason}"
    return "ok" if info.ring == "native" or sys.platform != "linux" else "warning", text


def _core() -> Finding:
    if not COMPILED:
        return "warning", "not compiled; reinstall where there is a C compiler, for full speed"
    return "ok", "compiled"


def _event_loop() -> Finding:
    choice = choose_event_loop()
    status: Literal["ok", "warning"] = (
        "ok" if choice.name == "taktio" or sys.platform != "linux" else "warning"
    )
    return status, f"taktio.aio.run uses {choice.name}'s event loop: {choice.reason}"


def _io() -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        passed = taktio.Exec(_relay(b"takt", os.path.join(folder, "probe")))
    if passed != b"takt":
        return "error", f"wrote b'takt' and read back {passed!r}; try TAKTIO_BACKEND=selectors"
    return "ok", "bytes went through a file, a socket and a process"


async def _relay(data: bytes, path: str) -> bytes:
    near, far = socket.socketpair()
    with near, far:
        async with taktio.timeout(20):
            await ops.WriteFile(path, data)
            await ops.Send(near, await ops.ReadFile(path))
            echo = [sys.executable, "-IS", "-c", "print(input(), end='')"]
            return (await ops.Run(echo, input=await ops.Recv(far, 64))).stdout


def _sandbox() -> Finding:
    if not (support := sandbox_support()).program:
        effect = "`edit` has no shell, and gates on a model's code are refused without `sandbox: false`"
        return "warning", f"none, so {effect}: {support.detail}"
    text = f"{support.detail}: the shell of `edit` and gates are confined"
    if shutil.which("claude") and (missing := claude.missing_for_shell()):
        return "warning", f"{text}, but claude has no shell in `edit`; install {' and '.join(missing)}"
    return "ok", text


def _descriptors() -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return "ok", "no limit"
    if limit < _DESCRIPTORS_WANTED:
        return "warning", f"at most {limit:,}; each connection takes one, so raise `ulimit -n` for heavy use"
    return "ok", f"at most {limit:,}"


def _store(arguments: Namespace) -> Finding:
    if address := temporal_address(arguments):
        open_store(arguments).runs(limit=1)
        return "ok", f"Temporal at {address}"
    path = store_path(arguments)
    if not path.exists():
        return "ok", f"none yet at {path}"
    with open_store(arguments) as store:
        statuses = Counter(run.status for run in store.runs())
    runs = ", ".join(f"{count} {status}" for status, count in statuses.most_common()) or "no runs"
    if path.stat().st_mode & 0o077:
        return "warning", f"{path}: {runs}; other users have access to it, so `chmod 600` it"
    return "ok", f"{path}: {runs}"


def _extras() -> Finding:
    return "ok", _inventory({package: _is_installed(package) for package in _EXTRAS})


def _programs() -> Finding:
    found = {program: shutil.which(program) is not None for program in _PROGRAMS}
    if not found["git"]:
        return "warning", f"{_inventory(found)}; workflows need git for their worktrees"
    return "ok", _inventory(found)


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _inventory(found: dict[str, bool]) -> str:
    present = ", ".join(name for name in found if found[name]) or "none"
    absent = ", ".join(name for name in found if not found[name])
    return f"{present} (not installed: {absent})" if absent else present
