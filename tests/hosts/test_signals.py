import asyncio
import os
import signal
import sys
from contextlib import closing
from functools import partial

import pytest

from taktio import BackendError, Exec, Loop, gather, ops, race
from tests.conftest import HOSTS
from tests.hosts.eventloop.support import ticks
from tests.support import output_of, python, signal_at_call, signal_between_steps, turns

SCRIPT = """
import signal, sys, threading, time
from taktio import Exec, gather, ops

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
blocking = threading.Event()

async def guarded(program):
    try:
        await program
    finally:
        await ops.Nop()
        print("unwound", flush=True)

def block():
    blocking.set()
    time.sleep(300)

async def last():
    await ops.Call(blocking.wait)
    print("ready", flush=True)
    {last}

try:
    programs = [ops.Sleep(300), ops.Run(["sleep", "300"]), ops.Call(block), last()]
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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_by_a_handler_in_mid_wait_gets_an_error(backend):
    async def program():
        await signal_between_steps(signal.SIGUSR1)
        await ops.Nop()

    forks = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: forks.append(os.fork()))
    try:
        Exec(program())
    except BackendError:
        if forks == [0]:
            os._exit(0)
        raise
    finally:
        if forks == [0]:
            os._exit(1)
        signal.signal(signal.SIGUSR1, previous)
    assert os.waitpid(forks[0], 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_inside_exec_exits_with_its_own_status(backend):
    async def fork():
        await ops.Nop()
        if (pid := os.fork()) == 0:
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    parent = os.getpid()
    try:
        assert Exec(race(fork(), turns(10**9))) == 7
    except BaseException as error:
        if os.getpid() != parent:
            os._exit(getattr(error, "code", 1))
        raise


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_stopped_event_loop_keeps_its_signals_through_an_exec(when):
    async def program():
        await turns(2)  # Exec takes the descriptor at its second tick.
        if when == "during":
            listen()
        signal.raise_signal(signal.SIGUSR1)

    with closing(asyncio.new_event_loop()) as event_loop:
        heard = asyncio.Queue()
        listen = partial(event_loop.add_signal_handler, signal.SIGUSR1, heard.put_nowait, None)
        if when == "before":
            listen()
        Exec(program())
        signal.raise_signal(signal.SIGUSR1)
        event_loop.run_until_complete(ticks(3))
        assert heard.qsize() == 2


def test_exec_does_not_restore_the_wakeup_descriptor_of_an_event_loop_that_was_closed():
    async def program():
        await turns(2)
        event_loop.close()

    event_loop = asyncio.new_event_loop()
    event_loop.add_signal_handler(signal.SIGUSR1, print)
    Exec(program())
    assert signal.set_wakeup_fd(-1) == -1


def test_exec_in_a_handler_is_refused_and_does_not_wait_for_the_outer_program(backend):
    previous = signal.signal(signal.SIGUSR1, lambda *_: Exec(ops.Nop()))
    try:
        with pytest.raises(RuntimeError, match="by a signal's handler"):
            Exec(gather(ops.Sleep(100), signal_between_steps(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)


class Shutdown(Exception):
    pass


@pytest.fixture
def raising_on_sigusr1():
    def install(kind):
        def handler(*_):
            raise kind

        signal.signal(signal.SIGUSR1, handler)
        assert signal.getsignal(signal.SIGUSR1) is handler

    previous = signal.getsignal(signal.SIGUSR1)
    yield install
    signal.signal(signal.SIGUSR1, previous)


def strike_all_over(run, raising_on_sigusr1, kind, package):
    async def busy():
        try:
            while True:
                await gather(ops.Call(int), ops.Nop())
        finally:
            unwound.append(True)

    async def trigger(count):
        await turns(3)
        raising_on_sigusr1(kind)  # Set while the program runs, as a service's `main` does.
        signal_at_call(count, package)

    for count in range(0, 90, 7):
        unwound = []
        try:
            with pytest.raises(kind):
                run(gather(busy(), busy(), ops.Sleep(300), trigger(count)))
        finally:
            sys.setprofile(None)
        assert len(unwound) == 2


@pytest.mark.parametrize("kind", [SystemExit, Shutdown])
def test_a_handlers_exception_unwinds_every_program_wherever_it_lands(run, raising_on_sigusr1, kind):
    strike_all_over(run, raising_on_sigusr1, kind, "taktio.")


@pytest.mark.parametrize(("name", "package"), [("asyncio", "asyncio"), ("trio", "trio"), ("trio", "outcome")])
def test_so_does_an_exit_that_lands_in_the_hosts_own_code(raising_on_sigusr1, name, package):
    strike_all_over(HOSTS[name], raising_on_sigusr1, SystemExit, package)


@pytest.mark.slow
def test_nothing_stays_wrapped_once_a_host_has_ended():
    script = """
        import _signal, signal
        from tests.conftest import HOSTS
        from taktio import ops

        async def program():
            await ops.Nop()
            signal.signal(signal.SIGTERM, print)

        before = _signal.signal, _signal.getsignal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name, host in HOSTS.items():
            host(program())
            assert (_signal.signal, _signal.getsignal) == before, name
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, name
            assert signal.getsignal(signal.SIGTERM) is print, name
    """
    output_of(script)


def test_a_loop_that_its_owner_turns_raises_it_from_poll(backend, raising_on_sigusr1):
    raising_on_sigusr1(Shutdown)
    with Loop() as loop:
        handle = loop.submit(gather(ops.Call(os.kill, os.getpid(), signal.SIGUSR1), ops.Sleep(300)))
        with pytest.raises(Shutdown):
            while True:
                loop.poll(None)
    assert handle.cancelled()


def test_wrapping_a_handler_keeps_system_calls_restarting():
    script = """
        import ctypes, os, signal, threading
        from taktio import Exec, ops

        signal.signal(signal.SIGALRM, handler := lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, False)
        Exec(ops.Nop())
        assert signal.getsignal(signal.SIGALRM) is handler
        reading, writing = os.pipe()
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)

        def write_after_some_signals():
            for _ in range(20):
                os.read(signals, 1)
            os.write(writing, b"x")

        threading.Thread(target=write_after_some_signals).start()
        read, buffer = ctypes.CDLL(None).read, ctypes.create_string_buffer(1)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        print(read(reading, buffer, 1))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert output_of(script) == "1"


@pytest.mark.parametrize("where", ["a race's loser", "an abandoned generator", "one of a loop's programs"])
def test_an_exit_is_not_lost_in_a_program_whose_result_nobody_wants(raising_on_sigusr1, where):
    async def generator():
        try:
            yield
        finally:
            signal.raise_signal(signal.SIGUSR1)

    async def struck():
        try:
            await turns(3)
        finally:
            signal.raise_signal(signal.SIGUSR1)

    async def abandoning():
        await anext(generator())
        await ops.Sleep(300)

    raising_on_sigusr1(SystemExit)
    with pytest.raises(SystemExit), Loop() as loop:
        if where == "a race's loser":
            Exec(race(struck(), ops.Nop()))
        elif where == "an abandoned generator":
            Exec(abandoning())
        else:
            loop.submit(struck())
            loop.submit(ops.Sleep(300))
            loop.run()
