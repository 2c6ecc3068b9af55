import os
import signal
import time
import traceback
from contextlib import contextmanager, suppress

from taktio import Exec, ops
from taktio.durable import Parked


def fork(function):
    pid = os.fork()
    if pid == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return pid


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def crash(program):
    """Run a program that kills its process."""
    assert wait(fork(lambda: Exec(program))) == -signal.SIGKILL


@contextmanager
def elsewhere(function):
    """Another process, which is killed at the end of the block."""
    pid = fork(function)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)
        wait(pid)


def park(program):
    try:
        result = Exec(program)
    except Parked as parked:
        return parked
    raise AssertionError(f"the run did not park, but gave {result!r}")


def _holds(condition):
    with suppress(LookupError, FileNotFoundError):
        return condition()


def until(condition):
    while not _holds(condition):
        time.sleep(0.005)


async def once(condition):
    while not _holds(condition):
        await ops.Sleep(0.005)
