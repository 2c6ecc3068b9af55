"""Descriptors that are shared, reused or of an unusual kind behave alike on every backend."""

import errno
import os
import socket
import threading
from contextlib import ExitStack

import pytest

from taktio import Exec, TaskGroup, gather, ops, race, subscribe
from taktio.backends import calls
from tests.support import caught, output_of, socket_pair, turns, until


def test_writers_that_share_a_position_overwrite_nothing(backend, tmp_path):
    async def ours():
        for _ in range(300):
            await ops.Write(log.fileno(), b"ours\n")

    def theirs():
        while not done.is_set():
            written.append(os.write(log.fileno(), b"them\n"))

    done, written = threading.Event(), []
    with open(tmp_path / "log", "wb") as log:
        (thread := threading.Thread(target=theirs)).start()
        Exec(ours())
        done.set()
        thread.join()
    text = (tmp_path / "log").read_bytes()
    assert (text.count(b"ours\n"), text.count(b"them\n")) == (300, len(written))


def test_at_the_thread_limit_an_operation_succeeds_or_says_so(backend):
    script = """
        import asyncio, os, resource, tempfile
        from taktio import Exec, ops
        log = tempfile.TemporaryFile()
        status = os.open("/proc/self/status", os.O_RDONLY)
        work = [ops.Fsync(log.fileno()), ops.Write(log.fileno(), b"x", 0), ops.Read(status, 4, 0)]
        work += [ops.Call(int), ops.Call(asyncio.sleep, 0)]
        Exec(ops.Nop())
        if os.getuid() == 0:
            os.setuid(65534)  # The limit does not bind root.
        limit = resource.getrlimit(resource.RLIMIT_NPROC)
        for most in 1, limit[0], 1:
            resource.setrlimit(resource.RLIMIT_NPROC, (most, limit[1]))
            for op in work:
                try:
                    print(Exec(op), end=" ")
                except OSError as error:
                    print("ulimit -u" in str(error), end=" ")
        log.close()
    """
    assert output_of(script) == ("True " * 5 + "None 1 b'Name' 0 None " * 2).strip()


@pytest.fixture(params=["pipe", "fifo", "terminal", "socket"])
def blocking_stream(request, tmp_path):
    """A descriptor to read, and one to write."""
    if request.param == "fifo":
        os.mkfifo(tmp_path / "fifo")
        ends = [os.open(tmp_path / "fifo", os.O_RDWR) for _ in range(2)]
    elif request.param == "socket":
        ends = [sock.detach() for sock in socket.socketpair()]
    else:
        ends = os.pipe() if request.param == "pipe" else os.openpty()
    yield ends
    for end in ends:
        os.close(end)


def test_a_shared_blocking_mode_is_never_touched(backend, blocking_stream, monkeypatch):
    async def read_all():
        received = b""
        while len(received) < len(data):
            received += await ops.Read(reader, 65536)
        return received

    (reader, writer), data = blocking_stream, b"0123456789" * 25_000
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        for owner, name in (os, "set_blocking"), (socket.socket, "setblocking"):
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("the mode was changed"))
        received, _, (connection, _) = Exec(gather(read_all(), ops.Write(writer, data), ops.Accept(listener)))
        connection.close()
    assert received == data


def test_cancelling_a_read_of_a_blocking_stream_keeps_its_bytes_in_order(backend, blocking_stream):
    async def program():
        received = b""
        for count in range(40):
            os.write(writer, b"%02d" % count)
            received += await race(turns(count % 5), ops.Read(reader, 1)) or b""
        while len(received) < 80:
            received += await ops.Read(reader, 80)
        return received

    reader, writer = blocking_stream
    assert Exec(program()) == b"".join(b"%02d" % count for count in range(40))


def test_a_connection_that_another_process_takes_first_blocks_nothing_and_loses_nothing(monkeypatch):
    def overtaken(listener):
        monkeypatch.undo()
        listener.accept()[0].close()
        taken.append(True)
        return calls._accept(listener)

    async def program():
        assert await race(ops.Accept(listener), until(lambda: taken)) is None
        with socket.create_connection(listener.getsockname()) as client:
            connection, address = await ops.Accept(listener)
            connection.close()
            assert address == client.getsockname()

    taken = []
    monkeypatch.setattr(calls, "_accept", overtaken)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        Exec(program(), backend="selectors")


def open_terminal(stack, number):
    controller, terminal = os.openpty()
    stack.callback(os.close, terminal)
    os.write(terminal, bytes([number]) * 8)
    return controller


def open_eventfd(stack, number):
    os.write(fd := os.eventfd(0), bytes([number]) * 8)
    return fd


@pytest.mark.parametrize("open_one", [open_terminal, open_eventfd])
@pytest.mark.parametrize("same_file", [False, True])
def test_bytes_taken_back_stay_with_their_open_file_where_inodes_are_shared(backend, open_one, same_file):
    with ExitStack() as stack:
        fd = open_one(stack, 65)
        ops.Read(fd, 8).undo(Exec(ops.Read(fd, 8)))
        if not same_file:
            os.dup2(other := open_one(stack, 66), fd)
            os.close(other)
        assert Exec(ops.Read(fd, 8)) == (b"A" if same_file else b"B") * 8
        os.close(fd)


def test_bytes_taken_back_from_a_named_pipe_do_not_reach_a_later_one(backend, tmp_path):
    for data in b"old", b"new":  # Most file systems give the second the inode of the first.
        os.mkfifo(tmp_path / "fifo")
        with open(tmp_path / "fifo", "r+b", buffering=0) as fifo:
            fifo.write(data)
            read = ops.Read(fifo.fileno(), 3)
            assert Exec(read) == data
            read.undo(data)
        os.unlink(tmp_path / "fifo")


def test_bytes_taken_back_after_a_sockets_number_was_closed_do_not_reach_its_next_socket(backend):
    with socket_pair() as (old, old_far), socket_pair() as (new, new_far):
        old_far.send(b"old")
        new_far.send(b"new")
        data = Exec(receive := ops.Recv(old, 9))
        os.dup2(new.fileno(), old.fileno())
        receive.undo(data)
        assert Exec(ops.Read(old.fileno(), 9)) == b"new"


def test_bytes_taken_back_after_a_close_do_not_reach_the_numbers_next_file(backend):
    (old, old_writer), (new, new_writer) = os.pipe(), os.pipe()

    async def reuse_the_number_and_fail():
        await turns(20)
        os.dup2(new, old)
        raise LookupError

    async def program():
        os.write(old_writer, b"old")
        os.write(new_writer, b"new")
        await caught(gather(ops.Read(old, 10), reuse_the_number_and_fail()))
        return await ops.Read(old, 10)

    with ExitStack() as stack:
        for fd in old, old_writer, new, new_writer:
            stack.callback(os.close, fd)
        assert Exec(program()) == b"new"


def test_a_sockets_number_is_followed_through_a_subclass_and_a_detach(backend):
    class Custom(socket.socket):
        pass

    near, far = socket.socketpair()
    with far, Custom(fileno=near.detach()) as custom:
        assert Exec(gather(ops.Send(custom, b"x"), ops.Recv(far, 1))) == [1, b"x"]
        assert Exec(caught(ops.Send(near, b"x"))).errno == errno.EBADF


def test_a_waiting_read_does_not_move_to_another_file_with_the_same_inode(backend):
    async def program():
        async with TaskGroup() as group:
            stale = group.create_task(caught(ops.Read(fd, 8)))
            await turns(3)
            os.dup2(other, fd)
            assert await ops.Read(fd, 8) == b"B" * 8
        return stale.result().errno

    fd, other = os.eventfd(0), open_eventfd(None, 66)
    assert Exec(program()) == errno.EBADF
    os.close(fd)
    os.close(other)


def test_several_reads_that_are_taken_back_keep_their_order(run):
    async def fail_after(count):
        await turns(count)
        raise KeyError

    async def program():
        with socket_pair() as (near, far):
            for count in list(range(7)) * 3:
                far.send(b"abcd")
                await caught(gather(*[ops.Recv(near, 1)] * 4, fail_after(count)))
                assert [await ops.Recv(near, 1) for _ in range(4)] == [b"a", b"b", b"c", b"d"]

    run(program())


@pytest.mark.parametrize("flags", [(os.O_RDONLY, os.O_WRONLY), (os.O_WRONLY, os.O_RDONLY)])
def test_opening_a_fifo_waits_for_its_other_end(backend, tmp_path, flags):
    async def program():
        async with TaskGroup() as group:
            first = group.create_task(ops.Open(fifo, flags[0]))
            await ops.Stat(fifo)
            await turns(10)
            assert not first.done()
            os.close(await ops.Open(fifo, flags[1]))
        os.close(first.result())

    os.mkfifo(fifo := tmp_path / "fifo")
    Exec(program())


def test_a_stream_has_no_offsets(backend, blocking_stream):
    reader, writer = blocking_stream
    os.write(writer, b"kept")
    errors = Exec(gather(caught(ops.Read(reader, 4, 0)), caught(ops.Write(writer, b"x", 0))))
    assert [error.errno for error in errors] == [errno.ESPIPE] * 2
    assert Exec(ops.Read(reader, 9)) == b"kept"


def test_a_read_does_not_stop_where_the_cache_does(backend, tmp_path):
    data = bytes(range(256)) * 4096
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        for start in range(0, len(data), 4096):
            file.write(data[start : start + 4096])
        os.fsync(file.fileno())
        for cached in 0, 1 << 19:
            os.posix_fadvise(file.fileno(), cached, 0, os.POSIX_FADV_DONTNEED)
            assert Exec(ops.Read(file.fileno(), len(data), 0)) == data


def test_the_end_of_a_unix_stream_or_a_pipe_is_seen_when_it_comes_with_the_last_bytes(backend):
    async def receive(op):
        async with subscribe(op) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def finish(far, writer):
        await turns(3)
        far.send(b"last")
        far.shutdown(socket.SHUT_WR)
        os.write(writer, b"last")
        os.close(writer)

    reader, writer = os.pipe()
    with socket_pair() as (near, far):
        readers = receive(ops.Recv(near, 65536)), receive(ops.Read(reader, 65536))
        assert Exec(gather(*readers, finish(far, writer)))[:2] == [b"last"] * 2
    os.close(reader)
