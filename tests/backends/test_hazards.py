"""What has gone wrong for users of other completion-based runtimes."""

import errno
import gc
import os
import socket
import threading
from contextlib import suppress
from random import Random

import pytest

from taktio import Exec, Loop, TaskGroup, backend_info, gather, ops, race, timeout
from tests.support import caught, descriptors, eventually, no_leaks, pipe, socket_pair, turns, yield_often


def test_the_kernel_never_writes_to_a_cancelled_reads_buffer(run):
    async def program():
        with pipe() as (reader, writer):
            for _ in range(20):
                await race(ops.Read(reader, 4000), turns(2))
            gc.collect(0)
            canaries = [bytes(4000) for _ in range(100)]  # These take the freed buffers' places.
            os.write(writer, b"\xff" * 4000)
            await turns(3)
            assert not any(map(any, canaries))
            return await ops.Read(reader, 4000)

    assert run(program()) == b"\xff" * 4000


@pytest.mark.parametrize("kind", ["socket", "pipe", "file"])
def test_cancelling_a_read_as_data_arrives_loses_no_byte(run, kind, tmp_path):
    random = Random(1)
    data = random.randbytes(4000)

    async def write(fd):
        for start in range(0, len(data), 50):
            await turns(random.randrange(4))
            os.write(fd, data[start : start + 50])

    async def read(op):
        received = b""
        while len(received) < len(data):
            with suppress(TimeoutError):
                async with timeout(random.choice([0, 0.0002])):
                    received += await op
            received += await race(turns(random.randrange(3)), op) or b""
            if kind == "file":  # A thread reads it, and seldom wins those races.
                received += await op
        return received

    with (
        socket_pair() as (near, far),
        pipe() as (reader, writer),
        open(tmp_path / "f", "wb") as out,
        open(tmp_path / "f", "rb") as source,
    ):
        op, fd = {
            "socket": (ops.Recv(near, 70), far.fileno()),
            "pipe": (ops.Read(reader, 70), writer),
            "file": (ops.Read(source.fileno(), 70), out.fileno()),
        }[kind]
        assert run(gather(read(op), write(fd)))[0] == data


def test_bytes_taken_back_reach_a_later_exec_but_never_another_socket(backend):
    async def fail_after_receiving(sock):
        async def failing():
            await turns(5)
            raise KeyError

        await caught(gather(ops.Recv(sock, 10), failing()))

    with socket_pair() as (near, far):
        far.send(b"abc")
        Exec(fail_after_receiving(near))
        assert Exec(ops.Recv(near, 2)) == b"ab"
        number = near.fileno()
    with socket_pair() as (near, far):
        assert near.fileno() == number
        far.send(b"new")
        assert Exec(ops.Recv(near, 10)) == b"new"


def test_a_send_that_raised_cancelled_was_not_sent(run):
    async def program():
        acknowledged = b""

        async def send(byte):
            nonlocal acknowledged
            await ops.Send(far, byte)
            acknowledged += byte

        with socket_pair() as (near, far):
            for number in range(60):
                await race(turns(number % 3), send(bytes([number])))
            far.close()
            return acknowledged, await ops.Recv(near, 100)

    acknowledged, received = run(program())
    assert acknowledged == received != b""


def test_cancelling_an_accept_open_or_connect_leaks_no_descriptor(run):
    async def program():
        before = descriptors()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for count in list(range(4)) * 4:
                with socket.socket() as client:
                    await race(turns(count), ops.Connect(client, listener.getsockname()))
                    os.fstat(client.fileno())  # It is still the caller's to close, once.
                    if accepted := await race(turns(count), ops.Accept(listener)):
                        accepted[0].close()
                if fd := await race(turns(count), ops.Open(__file__)):
                    os.close(fd)
        eventually(lambda: not descriptors() - before)  # An abandoned thread closes its own.

    run(program())


@pytest.mark.parametrize("how", ["Close", "close()"])
def test_closing_under_a_receive_ends_it_and_sends_the_fin(run, how):
    async def program():
        with socket_pair() as (near, far):
            async with TaskGroup() as group:
                waiting = [group.create_task(caught(ops.Recv(near, 1))) for _ in range(2)]
                await turns(4)
                await ops.Close(near) if how == "Close" else near.close()
                if how == "close()":
                    with socket_pair() as (heir, peer):  # It takes the closed socket's number.
                        peer.send(b"mine")
                        assert await ops.Recv(heir, 9) == b"mine"
            return [task.result().errno for task in waiting], await ops.Recv(far, 1)

    assert run(program()) == ([errno.EBADF] * 2, b"")


def test_a_plain_close_is_noticed_with_nothing_else_going_on(backend):
    async def close_later(sock):
        await turns(3)
        sock.close()

    with socket_pair() as (near, far):
        assert Exec(gather(caught(ops.Recv(near, 1)), close_later(near)))[0].errno == errno.EBADF
        assert Exec(ops.Recv(far, 1)) == b""


def test_a_send_never_reaches_the_heir_of_its_descriptor(backend):
    heirs = []

    async def replace(sock):
        sock.close()
        heirs.extend(socket.socketpair())

    with socket_pair() as (near, _):
        error, _ = Exec(gather(caught(ops.Send(near, b"secret")), replace(near)))
    with heirs[0], heirs[1], pytest.raises(BlockingIOError):
        heirs[1].recv(9, socket.MSG_DONTWAIT)
    assert error.errno == errno.EBADF


def test_more_in_flight_than_either_queue_holds(run):
    assert run(gather(*[ops.Nop()] * 5000)) == [None] * 5000


def test_thousands_cancelled_in_one_tick(backend):
    pairs = [socket.socketpair() for _ in range(2500)]

    async def program():
        await race(gather(*(ops.Recv(sock, 1) for pair in pairs for sock in pair)), turns(5))
        for near, _ in pairs:
            near.send(b"x")
        return await gather(*(ops.Recv(far, 1) for _, far in pairs))

    try:
        assert Exec(program()) == [b"x"] * 2500
    finally:
        for near, far in pairs:
            near.close()
            far.close()


def test_a_hundred_reads_that_finish_together_are_all_delivered(run):
    async def program():
        with no_leaks():
            pairs = [socket.socketpair() for _ in range(100)]
            async with TaskGroup() as group:
                reads = group.create_task(gather(*(ops.Recv(near, 1) for near, _ in pairs)))
                await turns(5)
                for _, far in pairs:
                    far.send(b"x")
            for near, far in pairs:
                near.close()
                far.close()
        return reads.result()

    assert run(program()) == [b"x"] * 100


def test_one_lone_write_wakes_the_loop(run, tmp_path):
    with open(
        tmp_path / "file", "wb"
    ) as file:  # At an offset it has no lane, so no sweep comes to the rescue.
        assert run(ops.Write(file.fileno(), bytes(1 << 20), 0)) == 1 << 20
        assert run(ops.Fsync(file.fileno())) is None


def test_a_late_cancel_leaves_the_slots_new_owner_alone(run):
    async def program():
        with socket_pair() as (near, far), socket_pair() as (other, peer):
            for _ in range(70):  # More than the table's first size, so that every slot is recycled.
                async with TaskGroup() as group:
                    doomed = group.create_task(ops.Recv(near, 1))
                    await turns(2)
                    far.send(b"x")
                    doomed.cancel()
                    heir = group.create_task(ops.Recv(other, 1))
                    await turns(2)
                    peer.send(b"y")
                assert (heir.result(), await ops.Recv(near, 1)) == (b"y", b"x")

    run(program())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_leaves_the_parents_ring_whole_and_gives_the_child_its_own(run):
    async def program():
        with socket_pair() as (near, far):
            async with TaskGroup() as group:
                waiting = group.create_task(ops.Recv(near, 9))
                await gather(turns(3), ops.Call(int))
                expected = backend_info().ring
                if (pid := os.fork()) == 0:
                    in_child(far, expected)
                assert (await ops.Call(os.waitpid, pid, 0))[1] == 0
            return waiting.result()

    def in_child(far, expected):
        def main():
            Exec(gather(ops.Send(far, b"child"), ops.Call(int), ops.Sleep(0)))
            os._exit(backend_info().ring != expected)

        try:
            (thread := threading.Thread(target=main)).start()  # trio still counts as running on this one.
            thread.join()
        finally:
            os._exit(2)

    assert run(program()) == b"child"


def test_each_thread_has_its_own_ring_and_leaks_nothing_on_exit(run):
    def work():
        results.append(run(gather(ops.ReadFile(__file__), turns(50)))[0][:3])

    results, before = [], descriptors()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    assert results == [b'"""'] * 4
    eventually(lambda: not descriptors() - before)


def test_a_race_that_loses_a_race_gives_its_bytes_back(run):
    async def program():
        with socket_pair() as (near, far):
            for count in range(8):
                far.send(b"x")
                inner = race(ops.Recv(near, 1), ops.Sleep(60))
                assert (await race(inner, turns(count % 4)) or await ops.Recv(near, 1)) == b"x"

    run(program())


def test_bytes_taken_back_reach_a_reader_that_is_already_waiting(run):
    async def program():
        with socket_pair() as (near, far):
            far.send(b"1")
            first = await ops.Recv(near, 9)
            async with TaskGroup() as group:
                waiting = group.create_task(ops.Recv(near, 9))
                await turns(4)
                ops.Recv(near, 9).undo(first)
                far.send(b"2")
            return waiting.result(), await ops.Recv(near, 9)

    assert run(program()) == (b"1", b"2")


def test_bytes_are_not_taken_back_into_the_heir_of_their_pipe(run):
    async def program():
        reader, writer = os.pipe()
        async with TaskGroup() as group:
            doomed = group.create_task(ops.Read(reader, 9))
            await turns(4)
            os.write(writer, b"old")
            doomed.cancel()
            os.close(reader)
            os.close(writer)
            with pipe() as (heir, feed):
                await turns(4)
                os.write(feed, b"new")
                return await ops.Read(heir, 9)

    assert run(program()) == b"new"


def test_a_closed_socket_with_a_duplicate_does_not_make_the_loop_spin(run):
    async def close_later(sock):
        await turns(4)
        sock.close()

    async def program():
        with socket_pair() as (near, far), near.dup(), socket_pair() as (other, _):
            await gather(caught(ops.Recv(near, 1)), close_later(near))
            far.send(b"x")
            before = backend_info().kernel_entries
            await race(ops.Recv(other, 1), ops.Call(yield_often))
            return backend_info().kernel_entries - before

    assert run(program()) < 25


def test_bytes_that_come_after_their_reader_was_turned_away_go_to_the_next(backend):
    """As when an event loop moves to another thread, and its host fails the reads that it cannot withdraw."""
    with socket_pair() as (near, far), Loop() as loop:
        reading = loop.submit(ops.Recv(near, 10))
        loop.poll()
        (token,) = loop._loop.outstanding()
        token.settle(None, RuntimeError("moved"))
        far.send(b"kept")
        far.shutdown(socket.SHUT_WR)
        while loop._loop.outstanding():
            loop.poll(1)
        assert isinstance(reading.exception(), RuntimeError)
        assert Exec(ops.Recv(near, 10)) == b"kept"
