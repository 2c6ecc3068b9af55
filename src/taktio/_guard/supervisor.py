"""A script that does what `launcher.c` does with no options, for Linux with nothing compiled."""

import ctypes
import fcntl
import os
import resource
import signal
import struct
import sys
from contextlib import suppress
from typing import NoReturn

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _OFD_SETLK = 1, 36, 37
_AWAITED = signal.SIGCHLD, signal.SIGTERM


def _follow(owner: int) -> None:
    with suppress(OSError):
        byte = struct.pack("hhqqi8x", fcntl.F_RDLCK, os.SEEK_SET, owner, 1, 0)
        fcntl.fcntl(os.open("/proc/version", os.O_RDONLY), _OFD_SETLK, byte)
    ctypes.CDLL(None).prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != owner:
        _end(-signal.SIGKILL)


def _supervise(command: list[str], launcher: int) -> int:
    """Gives the command's exit code, once it has ended or the launcher has died."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    os.setpgid(0, 0)  # This must outlive the SIGKILL for the launcher's group.
    for option, value in (_SET_PDEATHSIG, signal.SIGTERM), (_SET_CHILD_SUBREAPER, 1):
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
    if os.getppid() != launcher:
        return -signal.SIGKILL
    with open("/proc/self/environ", "rb") as given:  # Python may have added LC_CTYPE to `os.environ`.
        env = dict(entry.split(b"=", 1) for entry in given.read().split(b"\0")[:-1])
    ignored = signal.SIGPIPE, signal.SIGXFSZ  # By Python.
    try:
        child = os.posix_spawnp(command[0], command, env, setpgroup=0, setsigmask=mask, setsigdef=ignored)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    while signal.sigwait(_AWAITED) != signal.SIGTERM:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGKILL


def _kill_descendants() -> None:
    """Each child that dies hands its own children to this process, so this goes on until there are none."""
    killed = True
    while killed:
        killed = False
        with suppress(FileNotFoundError), open("/proc/thread-self/children") as children:
            for child in map(int, children.read().split()):
                with suppress(PermissionError):
                    os.kill(child, signal.SIGKILL)
                    killed = bool(os.waitpid(child, 0))


def _end(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _follow(int(sys.argv[1]))
    parent = os.getpid()
    if os.fork():
        _end(os.waitstatus_to_exitcode(os.wait()[1]))
    outcome = _supervise(sys.argv[2:], parent)
    _kill_descendants()
    _end(outcome)
