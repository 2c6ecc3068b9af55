"""Nothing that a backend does may cut short a system call of the program's own."""

import os
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from taktio import Exec, Loop, TaskGroup, gather, open_backend, ops
from tests.support import descriptors, eventually, pipe, socket_pair, turns

SIZE = 1 << 20


def blocked_write(meanwhile):
    """How much one write to a pipe moves, if another thread calls `meanwhile` while it is blocked."""

    def drain():
        os.read(reader, 1)
        meanwhile()
        while os.read(reader, 4096):
            pass
        os.close(reader)

    reader, writer = os.pipe()
    (thread := threading.Thread(target=drain, daemon=True)).start()
    try:
        return os.write(writer, bytes(SIZE))
    finally:
        os.close(writer)
        thread.join()


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def rings():
    return {fd for fd, name in descriptors() if "io_uring" in name}


def test_a_completion_does_not_cut_a_blocked_write(run):
    async def program():
        with socket_pair() as (near, far), pipe() as (reader, writer):
            async with TaskGroup() as group:
                group.create_task(gather(ops.Recv(near, 1), ops.Read(reader, 1), ops.Call(release.wait)))
                await turns(8)
                return blocked_write(lambda: (far.send(b"x"), os.write(writer, b"x"), release.set()))

    release = threading.Event()
    assert on_new_thread(lambda: run(program())) == SIZE  # libuv has rings too, and other tests close them.


def test_no_operation_starts_a_kernel_worker(backend, tmp_path):
    """Starting one interrupts the ring's thread, at a moment that a test cannot choose."""

    async def use(number):
        os.mkfifo(fifo := tmp_path / f"fifo-{number}")
        await gather(ops.WriteFile(fifo, bytes(9000)), ops.ReadFile(fifo))
        await ops.WriteFile(path := tmp_path / str(number), bytes(100_000))
        with open(path, "rb") as cold, open("/proc/self/status", "rb") as status:
            os.posix_fadvise(cold.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            await gather(ops.Read(cold.fileno(), 9, 50_000), ops.Read(status.fileno(), 9, 0))

    def workers():
        Exec(gather(*map(use, range(8))))
        names = []
        for task in os.listdir("/proc/self/task"):
            try:
                with open(f"/proc/self/task/{task}/comm") as comm:
                    names.append(comm.read())
            except OSError:  # It has exited.
                continue
        return [name for name in names if name.startswith("iou-")]

    assert on_new_thread(workers) == []


def test_a_ring_is_closed_only_when_its_thread_exits(backend):
    """Closing one interrupts its thread, some tens of milliseconds later."""

    def program():
        for _ in range(3):
            with socket_pair() as (near, _), Loop() as loop:
                loop.submit(ops.Recv(near, 1))
                loop.poll()
        return rings() - before

    before = rings()
    kept = on_new_thread(program)
    assert len(kept) == (backend != "selectors")
    eventually(lambda: not kept & rings())


def test_an_idle_backend_can_move_to_another_thread(backend):
    with open_backend() as shared, socket_pair() as (near, far):
        echo = lambda: Exec(gather(ops.Recv(near, 1), ops.Send(far, b"x"), ops.Call(int)), backend=shared)  # noqa: E731
        assert on_new_thread(echo) == echo() == on_new_thread(echo) == [b"x", 1, 0]


@pytest.mark.parametrize("kind", ["socket", "pipe"])
def test_the_descriptor_is_readable_just_when_there_is_work(backend, kind):
    """An event loop sleeps on it, so any lag is added to every reply, and any false alarm spins."""

    def quiet():
        for _ in range(5):
            loop.poll()
        return loop.patience() != 0 and not select.select([fd], [], [], 0)[0]

    with Loop() as loop:
        fd = loop.fileno()
        for _ in range(2):  # The second time, other files have the same numbers.
            with socket_pair() as (near, far), pipe() as (reader, writer):
                op, feed = (
                    (ops.Recv(near, 1), far.fileno()) if kind == "socket" else (ops.Read(reader, 1), writer)
                )
                for _ in range(2):
                    reading = loop.submit(op)
                    assert quiet()
                    os.write(feed, b"xy")
                    assert select.select([fd], [], [], 0)[0]
                    assert quiet() and reading.result() == b"x"
                    rest = loop.submit(op)
                    assert quiet() and rest.result() == b"y"


def test_the_descriptor_tells_of_room_to_send(backend):
    with socket_pair() as (near, far), Loop() as loop:
        loop.submit(ops.Recv(near, 1))
        sending, received = loop.submit(ops.Send(near, bytes(SIZE))), 0
        while received < SIZE:
            while loop.patience() == 0 or select.select([loop.fileno()], [], [], 0)[0]:
                loop.poll()
            far.setblocking(False)
            received += len(far.recv(SIZE))
        loop.poll()
        assert sending.result() == SIZE
