import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import pytest
import uvloop

import taktio
from taktio import ops
from tests.hosts.eventloop.support import Recorder, connection, make_busy, readable, tcp_pair, ticks
from tests.support import descriptors, eventually, is_dead, signal_between_steps, socket_pair, turns, until

DEBUG = pytest.mark.parametrize("debug", [False, True])


async def loop_module():
    assert asyncio.get_event_loop() is asyncio.get_running_loop()
    await ops.Nop()
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


def test_run_takes_the_best_loop_that_the_backend_allows(backend, monkeypatch):
    assert taktio.aio.run(loop_module()) == ("taktio" if backend == "native" else uvloop.__name__)
    monkeypatch.setitem(sys.modules, "uvloop", None)
    assert taktio.aio.run(loop_module()) == ("taktio" if backend == "native" else "asyncio")


async def test_run_refuses_to_nest(loop):
    coroutine = loop_module()
    with pytest.raises(RuntimeError, match="await the coroutine instead"):
        taktio.aio.run(coroutine)
    coroutine.close()


@DEBUG
async def test_callbacks_run_in_order_with_their_arguments_and_context(loop, debug):
    loop.set_debug(debug)
    name, seen = ContextVar("name", default="default"), []

    def note(*arguments):
        seen.append((name.get(), *arguments))

    (other := copy_context()).run(name.set, "other")
    loop.call_at(loop.time() + 0.002, note, "second timer")
    loop.call_later(0.002, (rung := asyncio.Event()).set)
    loop.call_at(when=loop.time() - 1, callback=note, context=other)
    loop.call_later(0, note, "never").cancel()
    loop.call_soon(note)
    loop.call_soon(note, None)
    loop.call_soon(note, (1, 2), context=other)
    loop.call_soon_threadsafe(note, 1, 2)
    (cancelled := loop.call_soon(note, "never")).cancel()
    await rung.wait()
    assert cancelled.cancelled() and "cancelled" in repr(cancelled)
    assert seen == [
        ("default",),
        ("default", None),
        ("other", (1, 2)),
        ("default", 1, 2),
        ("other",),
        ("default", "second timer"),
    ]


async def test_a_timer_takes_its_arguments_by_name_and_compares_by_its_time(loop):
    rung = asyncio.Event()
    early, late = loop.call_later(delay=0, callback=rung.set), loop.call_later(100, callback=print)
    assert early < late and early <= late and late >= early and not early > late
    await rung.wait()


async def test_timers_are_never_early_and_cancelled_ones_are_let_go(loop):
    class Payload:
        pass

    payload = Payload()
    gone = weakref.ref(payload)
    forever = loop.call_later(float("inf"), print, payload)
    del payload
    started = time.monotonic()
    await asyncio.sleep(0.0015)
    assert time.monotonic() - started >= 0.0015
    forever.cancel()
    assert gone() is None
    with pytest.raises(TypeError):
        loop.call_later(None, print)


@DEBUG
async def test_a_failing_callback_is_reported_and_the_next_runs(loop, debug):
    loop.set_debug(debug)
    handle = loop.call_soon(divmod, 1, 0)
    await ticks(1)
    report = loop.reported.pop()
    assert report["handle"] is handle and report["message"].startswith("Exception in callback divmod(")
    assert ("source_traceback" in report) == debug


async def test_debug_mode_times_protocols_and_tasks_woken_by_operations(loop, caplog):
    async with connection() as (near, far):
        loop.set_debug(True)
        loop.slow_callback_duration = 0
        far.send(b"x")
        await near.has(1)
        assert "Executing <tests.hosts.eventloop.support.Recorder" in caplog.text

        async def woken():
            await ops.Nop()
            caplog.clear()

        await loop.create_task(woken(), name="woken by Nop")
        assert "woken by Nop" in caplog.text


def test_an_exit_in_a_callback_keeps_the_rest_and_flushes_writes(loop):
    near, far = tcp_pair()
    with far:
        transport, recorder = loop.run_until_complete(loop.create_connection(Recorder, sock=near))
        loop.run_until_complete(make_busy())
        loop.call_soon(lambda: [transport.write(b"x") for _ in range(100)])
        loop.call_soon(sys.exit)
        loop.call_soon(transport.close)
        with pytest.raises(SystemExit):
            loop.run_forever()
        assert far.recv(100, socket.MSG_WAITALL) == b"x" * 100
        assert loop.run_until_complete(recorder.lost) is None


def test_a_stopped_loop_reads_nothing_and_may_go_on_in_another_thread(loop):
    near, far = tcp_pair()
    with far:
        transport, recorder = loop.run_until_complete(loop.create_connection(Recorder, sock=near))
        loop.run_until_complete(ticks(3))
        timer = loop.create_task(asyncio.sleep(0.01, "rang"))
        far.send(b"one")
        taktio.Exec(ops.Nop())
        assert near.recv(9, socket.MSG_PEEK) == b"one"
        with ThreadPoolExecutor(1) as elsewhere:
            assert elsewhere.submit(loop.run_until_complete, recorder.has(3)).result() == b"one"
        far.send(b"two")
        assert loop.run_until_complete(asyncio.gather(timer, recorder.has(6))) == ["rang", b"onetwo"]
        transport.close()


def test_an_operation_outlasts_a_stop_and_a_close_takes_none_of_its_bytes(loop):
    async def receive(sock):
        return await ops.Recv(sock, 9)

    with socket_pair() as (near, far):
        task = loop.create_task(receive(near))
        loop.run_until_complete(ticks(2))
        far.send(b"one")
        taktio.Exec(until(lambda: not readable(near)))
        assert loop.run_until_complete(task) == b"one"

        other = taktio.aio.new_event_loop()
        other.set_exception_handler(lambda *_: None)  # The task is destroyed while pending.
        other.create_task(receive(near))
        other.run_until_complete(ticks(2))
        other.close()
        far.send(b"two")
        assert taktio.Exec(receive(near)) == b"two"


def test_a_task_made_ready_as_the_loop_stops_waits_for_its_next_run(loop):
    async def sleep():
        await ops.Sleep(100)

    task = loop.create_task(sleep())
    loop.run_until_complete(ticks(2))
    loop.call_soon(task.cancel)
    loop.stop()
    loop.run_forever()
    taktio.Exec(ops.Nop())
    assert not task.done()
    loop.run_until_complete(asyncio.wait([task]))
    assert task.cancelled()


def test_closing_another_loop_from_a_task_leaves_this_ones_tasks_alone(loop):
    async def main():
        busy = [loop.create_task(turns(5)) for _ in range(2)]
        await ticks(2)
        other.close()
        await asyncio.gather(*busy)

    other = taktio.aio.new_event_loop()
    other.set_exception_handler(lambda *_: None)  # The task is destroyed while pending.
    abandoned = asyncio.ensure_future(ops.Sleep(100), loop=other)
    other.run_until_complete(ticks(2))
    loop.run_until_complete(main())
    assert not abandoned.done()


def test_it_runs_in_a_signals_handler_without_running_the_programs_of_exec(loop):
    order = []

    def handler(*_):
        event.set()
        taktio.aio.run(turns(3))
        order.append("handler")

    async def program():
        await event.wait()
        order.append("program")

    event, previous = taktio.Event(), signal.signal(signal.SIGUSR1, handler)
    try:
        taktio.Exec(taktio.gather(program(), signal_between_steps(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert order == ["handler", "program"]


def test_it_runs_inside_a_program_that_blocks_exec(loop):
    async def program():
        return taktio.aio.run(asyncio.sleep(0.001, "inner")), await ops.Nop()

    assert taktio.Exec(program()) == ("inner", None)


async def test_a_socket_closed_under_a_wait_keeps_its_number_until_that_ends(loop):
    with socket_pair() as (near, far):
        near.setblocking(False)
        receiving = loop.create_task(loop.sock_recv(near, 9))
        await ticks(2)
        near.close()
        with socket_pair() as (other, other_far):
            other_far.send(b"other")
            far.send(b"own")
            assert (await receiving, other.recv(9), near.fileno()) == (b"own", b"other", -1)


def test_a_closed_loop_leaves_no_descriptor_thread_or_reference(loop):
    gc.collect()
    before, threads = descriptors(), set(os.listdir("/proc/self/task"))
    other = taktio.aio.new_event_loop()
    other.call_later(100, print)
    other.run_until_complete(make_busy())
    other.run_until_complete(taktio.aio.Exec(ops.Nop()))
    other.close()
    gone = weakref.ref(other)
    del other
    gc.collect()
    assert gone() is None and descriptors() <= before
    eventually(
        lambda: set(os.listdir("/proc/self/task")) <= threads
    )  # A joined thread is listed a moment longer.


async def test_operations_share_the_ring_that_the_loop_waits_in(loop):
    before, entries = descriptors(), taktio.backend_info().kernel_entries
    await asyncio.sleep(0.001)
    assert taktio.backend_info().kernel_entries > entries
    await taktio.gather(ops.Nop(), ops.Sleep(0.001))
    assert descriptors() <= before


async def test_other_threads_wake_it(loop):
    def call(done):
        for _ in range(300):
            heard = threading.Event()
            loop.call_soon_threadsafe(heard.set)
            assert heard.wait(20)
        loop.call_soon_threadsafe(done.set_result, "all heard")

    threading.Thread(target=call, args=[done := loop.create_future()]).start()
    assert await done == "all heard"


async def test_signals_subprocesses_and_datagrams(loop):
    loop.add_signal_handler(signal.SIGUSR1, (signalled := asyncio.Event()).set)
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_shell("kill -USR1 $PPID; cat", stdin=pipe, stdout=pipe)
    assert await child.communicate(b"x" * 200_000) == (b"x" * 200_000, None)
    await signalled.wait()

    class Echo(asyncio.DatagramProtocol):
        def datagram_received(self, data, address):
            transport.sendto(data, address)

    transport, _ = await loop.create_datagram_endpoint(Echo, ("127.0.0.1", 0))
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.setblocking(False)
        await loop.sock_sendto(client, b"ping", address := transport.get_extra_info("sockname"))
        assert await loop.sock_recvfrom(client, 9) == (b"ping", address)
    transport.close()


@pytest.mark.parametrize("delay", range(4))
@pytest.mark.parametrize("into", [False, True])
async def test_a_cancelled_sock_recv_loses_no_byte(loop, delay, into):
    async def receive():
        if not into:
            return await loop.sock_recv(near, 9)
        return (room := bytearray(9))[: await loop.sock_recv_into(near, room)]

    with socket_pair() as (near, far):
        near.setblocking(False)
        task = loop.create_task(receive())
        await ticks(2)
        far.send(b"precious")
        await ticks(delay)
        task.cancel()
        await asyncio.wait([task])
        assert (near.recv(9) if task.cancelled() else task.result()) == b"precious"


async def test_a_closed_server_frees_its_port_at_once(loop):
    server = await loop.create_server(Recorder, "127.0.0.1")
    address = server.sockets[0].getsockname()
    await ticks(2)
    server.close()
    socket.create_server(address).close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_does_not_repeat_held_writes(loop):
    async with connection() as (near, far):
        await make_busy()
        near.transport.write(b"once")
        if not (pid := os.fork()):
            near.transport.close()
            os._exit(0)
        os.waitpid(pid, 0)
        await ticks(2)
        assert far.recv(99) == b"once" and not readable(far)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_goes_on_gets_an_error_and_its_tasks_unwind(loop):
    async def main():
        sleeper = asyncio.ensure_future(ops.Sleep(100))
        await ticks(2)
        forks.append(os.fork())
        await ticks(2)
        sleeper.cancel()

    forks = []
    try:
        taktio.aio.run(main())
    except taktio.BackendError:
        if forks == [0]:
            os._exit(0)
        raise
    finally:
        if forks == [0]:
            os._exit(1)
    try:
        eventually(lambda: is_dead(forks[0]))
    finally:
        os.kill(forks[0], signal.SIGKILL)
    assert os.waitpid(forks[0], 0)[1] == 0


def test_ctrl_c_cancels_the_main_task(loop):
    unwound = []

    async def main():
        threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            unwound.append(await asyncio.sleep(0, True))
            raise

    with pytest.raises(KeyboardInterrupt):
        taktio.aio.run(main())
    assert unwound == [True]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_child_forked_while_the_loop_sleeps_wakes_none_of_its_own_files(loop, tmp_path):
    def fork():
        eventually(lambda: sys._current_frames()[looping].f_code.co_name == "run_forever")
        if not (pid := os.fork()):
            for _ in range(len(descriptors())):  # Until one has the number that woke the parent's loop.
                os.open(tmp_path / "file", os.O_WRONLY | os.O_CREAT)
            loop.call_soon_threadsafe(int)
            os._exit(taktio.aio.run(asyncio.sleep(0, 7)))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    looping = threading.get_ident()
    assert await asyncio.to_thread(fork) == 7
    assert (tmp_path / "file").read_bytes() == b""


def test_ticking_a_loop_that_is_not_running_is_refused(loop):
    with pytest.raises(RuntimeError, match="run_forever"):
        loop._run_once()
