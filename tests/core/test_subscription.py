import socket
from contextlib import contextmanager
from random import Random

import pytest

from taktio import Exec, TaskGroup, backend_info, gather, handle, ops, race, subscribe
from taktio.testing import SimulatedBackend
from tests.support import caught, no_leaks, socket_pair, turns

PAYLOAD = Random(0).randbytes(3_000_000)


@contextmanager
def tcp_pair():
    """A Unix socket never gets a multishot receive."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    with near, far:
        yield near, far


async def send_all(sock, data=PAYLOAD):
    await ops.Send(sock, data)
    sock.shutdown(socket.SHUT_WR)


async def collect(op, **options):
    async with subscribe(op, **options) as chunks:
        return b"".join([chunk async for chunk in chunks])


def test_receiving_gives_every_byte_in_order(run):
    with tcp_pair() as (near, far):
        assert run(gather(collect(ops.Recv(near, 65536)), send_all(far)))[0] == PAYLOAD


def test_more_streams_than_there_are_provided_buffers(backend):
    async def one(number):
        with tcp_pair() as (near, far):
            data = PAYLOAD[number : number + 100_000]
            assert (await gather(collect(ops.Recv(near, 65536)), send_all(far, data)))[0] == data
            return True

    assert all(Exec(gather(*map(one, range(200)))))


def test_the_native_ring_arms_once_for_many_results(monkeypatch):
    async def program(pair=tcp_pair):
        with pair() as (near, far):
            async with subscribe(ops.Recv(near, 65536)) as chunks:
                before = backend_info().operations
                for _ in range(50):
                    far.send(b"x")
                    assert await anext(chunks) == b"x"
                return backend_info().operations - before

    monkeypatch.setenv("TAKTIO_RING", "native")
    assert Exec(program(), backend="uring") == 0
    assert Exec(program(), backend="selectors") == 50
    assert Exec(program(socket_pair), backend="uring") == 50  # Some kernels would miss the stream's end.


def test_a_slow_consumer_holds_the_sender_back(run):
    async def program():
        with socket_pair() as (near, far):
            async with TaskGroup() as group, subscribe(ops.Recv(near, 65536), limit=4) as chunks:
                sender = group.create_task(send_all(far, PAYLOAD * 3))
                await turns(300)
                assert not sender.done()
                return b"".join([chunk async for chunk in chunks])

    assert run(program()) == PAYLOAD * 3


def test_what_a_subscription_ran_ahead_by_goes_to_the_next_read(run):
    async def program():
        received = bytearray()
        with socket_pair() as (near, far):
            async with TaskGroup() as group:
                group.create_task(send_all(far, PAYLOAD[:400_000]))
                while len(received) < 400_000:
                    async with subscribe(ops.Recv(near, 20_000)) as chunks:
                        await turns(4)
                        received += await race(anext(chunks), ops.Nop()) or b""
                    received += await ops.Recv(near, 7)
        return received

    assert run(program()) == PAYLOAD[:400_000]


def test_accepting_closes_the_connections_that_nobody_took(run):
    async def program():
        with no_leaks(), socket.create_server(("127.0.0.1", 0)) as listener:
            clients = [socket.create_connection(listener.getsockname()) for _ in range(20)]
            async with subscribe(ops.Accept(listener), limit=4) as connections:
                for client in clients[:10]:
                    connection, address = await anext(connections)
                    connection.close()
                    assert address == client.getsockname()
                await turns(3)
            for client in clients:
                client.close()

    run(program())


def test_a_childs_output(run):
    async def program():
        async with await ops.Spawn(["sh", "-c", "echo a; echo b"], tether=False) as child:
            return await collect(ops.Read(child.stdout, 1))

    assert run(program()) == b"a\nb\n"


def test_an_error_ends_the_stream_at_the_consumers_await(host):
    async def program():
        with socket_pair() as (near, _):
            async with TaskGroup() as group:
                consumer = group.create_task(caught(collect(ops.Recv(near, 65536))))
                await turns(5)
                await ops.Close(near)
        return consumer.result()

    assert isinstance(host(program()), OSError)


def test_handlers_see_each_step():
    answers = [b"", b"b", b"a"]
    assert Exec(handle(collect(ops.Read(0, 1)), {ops.Read: lambda op: answers.pop()})) == b"ab"


def test_ticks_do_not_drift_and_skip_what_they_missed():
    async def program():
        start, beats = await ops.Now(), []
        async for beat in ops.ticks(60):
            beats.append((beat, round(await ops.Now() - start)))
            await ops.Sleep(150 if beat == 2 else 20)
            if beat == 6:
                return beats

    assert Exec(program(), backend=SimulatedBackend()) == [(1, 60), (2, 120), (5, 300), (6, 360)]
    with pytest.raises(ValueError, match="more than zero"):
        ops.ticks(0)
