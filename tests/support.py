"""What the tests of the proactor share."""

import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from taktio import Op, backend_info, ops
from taktio.hosts.interrupts import _get_handler


@dataclass(frozen=True)
class Echo(Op[object]):
    """An operation that nothing built in serves."""

    value: object = None


def echoing(op):
    return op.value if isinstance(op, Echo) else NotImplemented


def descriptors():
    """The open descriptors, less those that a loop or a host keeps for itself."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:
            continue
    return {
        item for item in found.items() if item[1] not in ("anon_inode:[eventfd]", "anon_inode:[eventpoll]")
    }


@contextmanager
def no_leaks():
    """For use inside a program."""
    backend_info()  # A plain task's host is set up at its first use, and keeps a descriptor.
    before = descriptors()
    yield
    assert not (leaked := descriptors() - before), leaked


@contextmanager
def socket_pair():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


@contextmanager
def pipe():
    ends = os.pipe()
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


def state_and_parent(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return None, None


def is_dead(pid):
    return state_and_parent(pid)[0] in (None, "Z", "X")


def children():
    """Those of this process, zombies included."""
    return {
        pid for pid in os.listdir("/proc") if pid.isdigit() and state_and_parent(pid)[1] == str(os.getpid())
    }


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def yield_often():
    """On a thread: needs the GIL again and again, and gives a loop that spins many turns to show it."""
    for _ in range(300):
        select.select([], [], [], 1e-6)


async def until(condition):
    while not condition():
        await ops.Sleep(0.002)


async def signal_between_steps(number):
    """Have the main thread's handler run while its loop waits in the backend, and no program is running."""

    def send():
        eventually(lambda: sys._current_frames()[main].f_code.co_name in ("drive", "select", "enter", "wait"))
        signal.pthread_kill(main, number)

    main = threading.main_thread().ident
    await ops.Call(send)


async def turns(count):
    for _ in range(count):
        await ops.Nop()


async def caught(program):
    try:
        result = await program
    except Exception as error:
        return error
    raise AssertionError(f"expected an error, got {result!r}")


def python(script, **options):
    """Start a script in a new interpreter."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(script)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def output_of(script, **options):
    with python(script, **options) as child:
        stdout, stderr = child.communicate(timeout=50)
    assert (child.returncode, stderr) == (0, "")
    return stdout.strip()


def signal_at_call(count, package):
    """Run SIGUSR1's handler as Python would, on entering or leaving the `count`th function of a package."""

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "return") and frame.f_globals["__name__"].startswith(package):
            count -= 1
            if count < 0:
                sys.setprofile(None)
                _get_handler(signal.SIGUSR1)(signal.SIGUSR1, frame)

    sys.setprofile(profile)
