import os
import signal

import pytest

from taktio import Exec, ops
from tests.support import python

SCRIPT = """
import signal, sys, time
from taktio import Exec, gather, ops

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

async def guarded(program):
    try:
        await program
    finally:
        await ops.Sleep(0.001)
        print("unwound", flush=True)

async def last():
    await ops.Sleep(0.02)
    print("ready", flush=True)
    {last}

try:
    programs = [ops.Sleep(300), ops.Run(["sleep", "300"]), ops.Call(time.sleep, 300), last()]
    Exec(gather(*map(guarded, programs)))
except (KeyboardInterrupt, SystemExit) as stop:
    Exec(ops.Nop())
    print(type(stop).__name__)
"""


@pytest.mark.parametrize(
    ("last", "number", "raised"),
    [
        ("await ops.Sleep(300)", signal.SIGINT, "KeyboardInterrupt"),
        ("while True: pass", signal.SIGINT, "KeyboardInterrupt"),
        ("while True: await ops.Nop()", signal.SIGINT, "KeyboardInterrupt"),
        ("await ops.Sleep(300)", signal.SIGTERM, "SystemExit"),
    ],
)
def test_a_signal_unwinds_every_program(backend, last, number, raised):
    with python(SCRIPT.format(last=last)) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(number)
        stdout, stderr = child.communicate(timeout=30)
    assert (stdout.split(), stderr) == (["unwound"] * 4 + [raised], "")


def test_another_handlers_exception_is_not_a_broken_backend(backend):
    def complain(*_):
        raise LookupError

    async def program():
        await ops.Run(["sh", "-c", "kill -USR1 $PPID; sleep 300"])

    previous, before = signal.signal(signal.SIGUSR1, complain), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(LookupError):
            Exec(program())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_inside_exec_has_its_signals_back():
    async def program():
        if (pid := os.fork()) == 0:
            os._exit(signal.set_wakeup_fd(-1) != -1 or signal.getsignal(signal.SIGINT) is not before)
        return (await ops.Call(os.waitpid, pid, 0))[1]

    before = signal.getsignal(signal.SIGINT)
    assert Exec(program()) == 0
