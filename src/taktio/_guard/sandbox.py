"""Starting a command so that the kernel confines it, and so that its descendants end with it.

The work is done by `launcher.c`. Where that was not compiled, or may not make namespaces, the system's
bubblewrap is given the same options. `mounts` decides what a command sees.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr

from taktio._guard.mounts import Mounts, reserved

# It is a program, but named like a compiled module so that it is built and installed as one.
_LAUNCHER = os.path.join(os.path.dirname(__file__), f"launcher{EXTENSION_SUFFIXES[0]}")
_SUPERVISOR = os.path.join(os.path.dirname(__file__), "supervisor.py")
_AS_THE_LAUNCHER = (
    "--unshare-user",
    "--unshare-pid",
    "--unshare-ipc",
    "--die-with-parent",
    "--cap-drop",
    "ALL",
)
# Root needs no capability to change the kernel's settings in /proc, so that is read-only too.
_SYSTEM = "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--remount-ro", "/proc"
_OFD_GETLK, _FLOCK = 36, struct.Struct("hhqqi8x")
_CREATE_RULESET, _FIRST_WITH_SOCKETS = 444, 9
# These tools fail if they cannot write their caches.
_CACHES = {"npm_config_cache": ".npm", "GOCACHE": ".cache/go-build", "UV_CACHE_DIR": ".cache/uv"}
# A file, what shows there that something forbids the namespaces, and what to do.
_OBSTACLES = [
    ("/proc/sys/user/max_user_namespaces", "^0", "Raise the sysctl user.max_user_namespaces, which is 0"),
    (
        "/proc/self/status",
        r"Seccomp:\s2",
        "A seccomp filter is on, as in a container. For Docker, give `--security-opt` each of "
        "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined",
    ),
    (
        "/proc/self/mounts",
        r" /proc/(?!sys/fs/binfmt_misc)",
        "Parts of /proc are masked, as in a container. For Docker, give `--security-opt` "
        "systempaths=unconfined, and for Podman unmask=ALL",
    ),
    (
        "/proc/sys/kernel/unprivileged_userns_clone",
        "^0",
        "Set the sysctl kernel.unprivileged_userns_clone to 1",
    ),
    (
        "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
        "^1",
        "AppArmor restricts user namespaces. Install bubblewrap, and load its profile bwrap-userns-restrict, "
        "which Ubuntu 24.04 has in the package apparmor-profiles",
    ),
]


class Sandbox(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a confined command may do, besides reading the system and writing in its workspace.

    A path may begin with `~`. A relative one starts from the workspace. One that is missing is passed over.
    The rule for the longest path that holds a file decides. A command has no capabilities, so under root it
    cannot change another user's files, even in the workspace.

    Attributes:
        network: Whether it may use the network. Without, it has only a loopback of its own.
        write: More files and folders that it may change, and Unix sockets that it may connect to.
        read: Paths that it may read although they are hidden by default, as credentials and /tmp are.
        hide: More paths that it may not read.
    """

    network: bool = False
    write: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.network, bool):
            raise TypeError(f"network must be True or False, not {self.network!r}")
        for name in ("write", "read", "hide"):
            if isinstance(given := getattr(self, name), (str, os.PathLike)):
                raise TypeError(f"{name} is a list of paths, as [{os.fspath(given)!r}]")
            force_setattr(self, name, paths := tuple(map(os.fsdecode, given)))
            for path in paths:
                if not path.strip() or "\0" in path or "*" in path or path.startswith("$"):
                    raise ValueError(f"{name} takes plain paths, with no pattern or variable, not {path!r}")

    def mounts(self, workspace: str, env: Mapping[str, str]) -> Mounts:
        """What a command would see, if it were started now in `workspace` with the variables `env`."""
        return Mounts(workspace, env, self.write, self.read, self.hide)


class Support(NamedTuple):
    """How this machine confines a command. If it cannot, `program` is empty and `detail` says why."""

    program: tuple[str, ...]
    detail: str
    guards_sockets: bool = False


@cache
def sandbox_support() -> Support:
    """Found by trying, once in a process. It blocks for a few milliseconds."""
    if sys.platform != "linux":
        return Support((), "it needs Linux; run taktio in a Linux container or virtual machine")
    if (refusal := _refusal(_LAUNCHER)) is None:
        version = _landlock_version()
        detail = f"namespaces and Landlock {version}" if version > 1 else "namespaces"
        return Support((_LAUNCHER,), detail, version >= _FIRST_WITH_SOCKETS)
    if (bubblewrap := shutil.which("bwrap")) is not None:
        if (refusal := _refusal(bubblewrap, *_AS_THE_LAUNCHER)) is None:
            return Support((bubblewrap, *_AS_THE_LAUNCHER), f"bubblewrap at {bubblewrap}")
    elif not _has_launcher():
        return Support((), "nothing was compiled, and there is no `bwrap`; install bubblewrap")
    remedies = (remedy for file, sign, remedy in _OBSTACLES if _holds(file, sign))
    return Support(
        (), f"{refusal}. {next(remedies, 'It needs user namespaces, and Linux 5.12 or bubblewrap')}"
    )


@contextmanager
def confined(
    argv: Sequence[str],
    sandbox: Sandbox | None,
    workspace: str,
    env: Mapping[str, str],
    cwd: str | None = None,
    *,
    only_reads: bool = False,
) -> Iterator[tuple[list[str], Mapping[str, str]]]:
    """The arguments and the environment that run `argv` in `sandbox`. Leave the block once it has ended.

    It starts in `cwd`, or else in `workspace`, which it may change unless it `only_reads`. With no
    sandbox, or on a machine that has none, the command is only `supervised`.
    """
    if sandbox is None or not (support := sandbox_support()).program:
        yield supervised(argv), env
        return
    with nullcontext() if only_reads else reserved(workspace):
        mounts = Mounts(workspace, env, sandbox.write, sandbox.read, sandbox.hide, only_reads=only_reads)
        if not support.guards_sockets:
            mounts.hide_sockets()
        options = [*_SYSTEM, *mounts.options(), "--chdir", os.path.realpath(cwd or workspace)]
        options += [] if sandbox.network else ["--unshare-net"]
        caches = {
            name: f"/tmp/{usual}"
            for name, usual in _CACHES.items()
            if not mounts.can_write(env.get(name) or os.path.join(env.get("HOME", "/"), usual))
        }
        yield _command_line(support.program, options, argv), {**env, **caches, "TMPDIR": "/tmp"}


def supervised(argv: Sequence[str]) -> list[str]:
    """Arguments that run `argv` freely, but end its descendants with it, even those that left its group."""
    if _has_launcher():
        return _command_line([_LAUNCHER], (), argv)
    script = sys.executable, "-IS", _SUPERVISOR, str(os.getpid())
    return [*script, *argv] if sys.platform == "linux" else list(argv)


def has_commands(owner: int) -> bool:
    """Whether a command that the process `owner` had supervised or confined may still be running.

    Each supervisor locks the byte of its owner's id, in a file that all who share those ids can read.
    """
    with suppress(OSError), open("/proc/version", "rb", buffering=0) as file:
        answer = fcntl.fcntl(file, _OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, owner, 1, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    return False


def without_writing(argv: Sequence[str], workspace: str) -> list[str]:
    """Like `supervised`, but with `workspace` read-only, if this machine has a sandbox."""
    if not (program := sandbox_support().program):
        return supervised(argv)
    folder = os.path.realpath(workspace)
    options = "--dev-bind", "/", "/", "--proc", "/proc", "--ro-bind", folder, folder, "--chdir", folder
    return _command_line(program, options, argv)


def _command_line(program: Sequence[str], options: Sequence[str], argv: Sequence[str]) -> list[str]:
    if program[0] == _LAUNCHER:
        return [_LAUNCHER, str(os.getpid()), *options, "--", *argv]
    return supervised([*program, *options, "--", *argv])  # bubblewrap misses a parent that dies as it starts.


@cache
def _has_launcher() -> bool:
    return os.access(_LAUNCHER, os.X_OK)


def _refusal(*program: str) -> str | None:
    options = *_SYSTEM, "--tmpfs", "/tmp", "--unshare-net"
    argv = _command_line(program, options, ["/bin/sh", "-c", "echo confined"])
    try:
        done = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return None if done.stdout == "confined\n" else done.stderr.strip() or f"status {done.returncode}"


def _holds(file: str, sign: str) -> bool:
    with suppress(OSError), open(file, errors="replace") as opened:
        return re.search(sign, opened.read()) is not None
    return False


def _landlock_version() -> int:
    import ctypes

    return int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))
