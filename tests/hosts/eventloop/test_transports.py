import _thread
import array
import asyncio
import errno
import gc
import io
import os
import random
import signal
import socket
import ssl
import struct
from contextlib import suppress
from contextvars import ContextVar

import pytest
import trustme

from taktio import ops
from tests.hosts.eventloop.support import (
    BufferedRecorder,
    Recorder,
    connection,
    make_busy,
    read_all,
    readable,
    tcp_pair,
    ticks,
)
from tests.support import socket_pair

PAIRS = pytest.mark.parametrize("pair", [tcp_pair, socket.socketpair])
PROTOCOLS = pytest.mark.parametrize("protocol", [Recorder, BufferedRecorder])


def pieces(seed, count=150):
    chance = random.Random(seed)
    return [chance.randbytes(chance.choice([1, 9, 64, 64, 900, 5000, 17_000, 70_000])) for _ in range(count)]


@PAIRS
@PROTOCOLS
async def test_bytes_arrive_in_order_whatever_their_sizes_and_the_pauses(loop, pair, protocol):
    sent, chance = pieces(1, 60), random.Random(2)
    async with connection(pair, protocol) as (near, far):

        def send():
            for piece in sent:
                far.sendall(piece)
            far.shutdown(socket.SHUT_WR)

        sending = loop.run_in_executor(None, send)
        while not near.lost.done():
            near.transport.pause_reading()
            before = len(near.data)
            await ticks(chance.randrange(3))
            assert len(near.data) == before
            near.transport.resume_reading()
            await asyncio.sleep(chance.choice([0, 0, 0.0002]))
        await sending
        assert near.data == b"".join(sent) and near.events == ["eof"]


@PAIRS
async def test_close_flushes_held_direct_and_queued_writes_in_order(loop, pair):
    sent = pieces(3)
    async with connection(pair) as (near, far):
        near.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 50_000)
        await make_busy()
        for piece in sent:
            reused = bytearray(piece)
            near.transport.write(reused)
            reused.clear()
        near.transport.close()
        assert await asyncio.to_thread(read_all, far) == b"".join(sent)
        assert await near.lost is None and near.events == ["pause", "resume"]


async def test_small_writes_to_a_full_socket_pause_the_protocol_and_are_not_lost(loop):
    async with connection(socket.socketpair) as (near, far):
        await make_busy()
        count = 0
        while not near.events:
            near.transport.write(b"%1000d" % count)
            count += 1
            await ticks(count % 2)
        assert near.transport.get_write_buffer_size() < 100_000
        near.transport.write_eof()
        assert await asyncio.to_thread(read_all, far) == b"".join(b"%1000d" % n for n in range(count))


async def test_interleaved_writes_reach_their_own_sockets(loop):
    async with connection() as (one, far_one), connection() as (two, far_two):
        await make_busy()
        for number in range(300):
            one.transport.write(b"a%d" % number)
            two.transport.writelines([b"b", memoryview(b"%d" % number)])
        one.transport.write_eof()
        two.transport.write_eof()
        assert read_all(far_one) == b"".join(b"a%d" % n for n in range(300))
        assert read_all(far_two) == b"".join(b"b%d" % n for n in range(300))


@pytest.mark.parametrize("busy", [False, True])
async def test_a_callback_that_blocks_does_not_hold_back_earlier_writes(loop, busy):
    async with connection() as (near, far):
        if busy:
            await make_busy()
        arrived = loop.create_future()
        loop.call_soon(near.transport.write, b"early")
        loop.call_soon(lambda: arrived.set_result(far.recv(5)))
        assert await arrived == b"early"


@pytest.mark.parametrize("ending", ["abort", "close", "write_eof", "get_write_buffer_size"])
async def test_held_writes_go_out_before(loop, ending):
    async with connection() as (near, far):
        await make_busy()
        near.transport.write(b"last")
        assert not getattr(near.transport, ending)()
        assert readable(far) and far.recv(9) == b"last"


async def test_write_takes_any_view_and_refuses_text(loop):
    async with connection() as (near, far):
        numbers = array.array("I", range(100_000))
        near.transport.write(memoryview(numbers))
        near.transport.write(memoryview(b"a-b-c")[::2])
        with pytest.raises(TypeError, match="bytes-like object, not 'str'"):
            near.transport.write("text")
        near.transport.write_eof()
        with pytest.raises(RuntimeError, match="after write_eof"):
            near.transport.write(b"more")
        assert await asyncio.to_thread(read_all, far) == numbers.tobytes() + b"abc"


@PAIRS
async def test_a_paused_transport_leaves_bytes_in_the_kernel(loop, pair):
    async with connection(pair) as (near, far):
        far.send(b"before")
        near.transport.pause_reading()
        await ticks(5)
        assert near.sock.recv(9, socket.MSG_PEEK) == b"before"
        near.transport.resume_reading()
        assert await near.has(6) == b"before"


async def test_a_flood_cannot_outrun_pause_reading(loop):
    class Pausing(Recorder):
        def data_received(self, data):
            super().data_received(data)
            self.transport.pause_reading()

    async with connection(protocol=Pausing) as (near, far):
        far.setblocking(False)
        sent = 0
        for _ in range(100):
            try:
                sent += far.send(bytes(1 << 20))
            except BlockingIOError:
                await ticks(1)
        assert 0 < len(near.data) <= 2 << 20 and sent < 50 << 20


async def test_more_streams_than_the_ring_has_buffers(loop):
    pairs = [tcp_pair() for _ in range(300)]
    ends = [await loop.create_connection(Recorder, sock=near) for near, _ in pairs]
    await ticks(2)
    for round_number in range(1, 3):
        for number, (_, far) in enumerate(pairs):
            far.send(b"%4d" % number)
        for number, (_, recorder) in enumerate(ends):
            assert await recorder.has(4 * round_number) == b"%4d" % number * round_number
    for (_, far), (_, recorder) in zip(pairs, ends, strict=True):
        far.close()
        await recorder.lost


@PROTOCOLS
async def test_a_reset_comes_after_the_bytes_before_it(loop, protocol):
    async with connection(protocol=protocol) as (near, far):
        far.send(b"last words")
        far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        far.close()
        assert isinstance(await near.lost, ConnectionResetError) and near.data == b"last words"


@PAIRS
async def test_a_detached_socket_is_never_read_again(loop, pair):
    async with connection(pair) as (near, far):
        await make_busy()
        near.transport.write(b"goodbye")
        far.send(b"one")
        with socket.socket(fileno=near.sock.detach()) as taken:
            assert (await near.lost).errno == errno.EBADF
            far.send(b"two")
            await ticks(5)
            assert (taken.recv(9), near.data, far.recv(9)) == (b"onetwo", b"", b"goodbye")


@PAIRS
@pytest.mark.parametrize("how", ["object", "number", "number known before"])
async def test_a_closed_socket_is_let_go_and_its_number_left_alone(loop, pair, how):
    async with connection(pair) as (near, far):
        other, other_far = socket.socketpair()
        number = near.sock.fileno() if how == "number" else socket.socket.fileno(near.sock)
        if how == "object":
            near.sock.close()
        os.dup2(other.fileno(), number)
        with other, other_far, socket.socket(fileno=number) as namesake:
            other_far.send(b"another's")
            far.send(b"too late")
            assert (await near.lost).errno == errno.EBADF
            near.transport.write(b"stray")
            await ticks(3)
            assert (near.data, namesake.recv(99), readable(other_far)) == (b"", b"another's", False)


async def test_a_held_write_never_reaches_a_file_that_took_its_number(loop):
    async with connection() as (near, _), connection() as (other, other_far):
        await make_busy()
        near.transport.write(b"secret")
        number = os.dup2(socket.socket.fileno(other.sock), socket.socket.fileno(near.sock))
        assert (await near.lost).errno == errno.EBADF
        os.close(number)
        assert not readable(other_far)


async def test_a_send_on_the_socket_itself_follows_held_writes(loop):
    async with connection() as (near, far):
        await make_busy()
        near.transport.write(b"one")
        near.sock.sendall(b"two")
        assert far.recv(6, socket.MSG_WAITALL) == b"onetwo"


async def test_the_peer_hears_of_a_number_closed_in_silence(loop):
    async with connection() as (near, far):
        os.close(near.transport.get_extra_info("socket").fileno())
        assert await asyncio.to_thread(far.recv, 1) == b""


async def test_a_duplicate_gets_all_that_follows_a_pause(loop):
    async with connection() as (near, far):
        far.send(b"yours")
        near.transport.pause_reading()
        with near.transport.get_extra_info("socket").dup() as duplicate:
            near.transport.abort()
            await near.lost
            assert await loop.sock_recv(duplicate, 9) == b"yours"


async def test_what_a_small_buffer_has_no_room_for_stays_in_the_socket(loop):
    class Header(BufferedRecorder):
        def get_buffer(self, hint):
            self.room = bytearray(4 - len(self.data))
            return self.room

        def buffer_updated(self, count):
            super().buffer_updated(count)
            if len(self.data) == 4:
                self.transport.pause_reading()

    async with connection(protocol=Header) as (near, far):
        far.send(b"he")
        await near.has(2)
        far.send(b"adbody")
        assert await near.has(4) == b"head"
        with near.transport.get_extra_info("socket").dup() as duplicate:
            assert duplicate.recv(9) == b"body"


async def test_a_duplicate_is_a_plain_socket(loop):
    async with connection() as (near, _):
        with near.transport.get_extra_info("socket").dup() as duplicate:
            assert type(duplicate) is socket.socket


async def test_a_transport_starts_with_what_a_cancelled_operation_put_back(loop):
    near, far = tcp_pair()
    with far:
        far.send(b"first")
        receive = ops.Recv(near, 99)
        assert receive.undo(await receive)
        far.send(b"second")
        transport, recorder = await loop.create_connection(Recorder, sock=near)
        assert await recorder.has(11) == b"firstsecond"
        transport.close()


async def test_a_failing_protocol_loses_only_its_own_connection(loop):
    class Failing(Recorder):
        def data_received(self, data):
            raise ValueError(data)

    async with connection(protocol=Failing) as (bad, bad_far), connection() as (good, good_far):
        bad_far.send(b"x")
        good_far.send(b"y")
        assert (await bad.lost).args == (b"x",) and await good.has(1) == b"y"
        assert "data_received() call failed" in loop.reported.pop()["message"]


async def test_a_protocol_keeps_its_context_whoever_resumes_it(loop):
    who = ContextVar("who")

    class Asking(Recorder):
        def data_received(self, data):
            super().data_received(who.get())

    who.set(b"connector")
    async with connection(protocol=Asking) as (near, far):
        who.set(b"resumer")
        near.transport.pause_reading()
        near.transport.resume_reading()
        far.send(b"x")
        assert await near.has(1) == b"connector"


@pytest.mark.parametrize("native", [True, False])
async def test_sendfile_follows_earlier_writes(loop, tmp_path, native):
    (tmp_path / "file").write_bytes(content := os.urandom(300_000))
    async with connection(socket.socketpair) as (near, far):
        reading = loop.run_in_executor(None, read_all, far)
        near.transport.write(content[::-1])
        with open(tmp_path / "file", "rb") if native else io.BytesIO(content) as file:
            assert await loop.sendfile(near.transport, file, fallback=not native) == len(content)
        near.transport.write(b"end")
        near.transport.close()
        assert await reading == content[::-1] + content + b"end"


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


async def test_tls_bytes_before_an_abrupt_end_all_reach_a_small_buffer(loop, contexts):
    near, far = tcp_pair()
    sent = os.urandom(20_000)

    def serve():
        with contexts[0].wrap_socket(far, server_side=True) as secured:
            secured.sendall(sent)

    serving = loop.run_in_executor(None, serve)
    options = {"sock": near, "ssl": contexts[1], "server_hostname": "127.0.0.1"}
    address = near.getpeername()
    transport, recorder = await loop.create_connection(BufferedRecorder, **options)
    await asyncio.gather(serving, recorder.lost)
    assert recorder.data == sent and transport.get_extra_info("peername") == address


@pytest.mark.parametrize("upgrade", [False, True])
async def test_tls_echoes_every_size_and_ends_cleanly(loop, contexts, upgrade):
    sent, served = pieces(4, 80), loop.create_future()

    async def serve(reader, writer):
        if upgrade:
            await writer.start_tls(contexts[0])
        while data := await reader.read(30_000):
            writer.write(data)
            await writer.drain()
        writer.close()
        served.set_result(await writer.wait_closed())

    async with await asyncio.start_server(serve, "127.0.0.1", ssl=None if upgrade else contexts[0]) as server:
        address = server.sockets[0].getsockname()
        reader, writer = await asyncio.open_connection(*address, ssl=None if upgrade else contexts[1])
        if upgrade:
            await writer.start_tls(contexts[1], server_hostname="127.0.0.1")
        for piece in sent:
            writer.write(piece)
            assert await reader.readexactly(len(piece)) == piece
        for piece in sent:
            writer.write(bytearray(piece))
        assert await reader.readexactly(sum(map(len, sent))) == b"".join(sent)
        writer.close()
        await writer.wait_closed()
        await served


async def test_a_full_submission_queue_does_not_read_a_detached_socket(loop):
    async def detach():
        await start.wait()
        far.send(b"yours")
        return socket.socket(fileno=near.sock.detach())

    async def submit():
        await start.wait()
        await ops.Nop()

    async with connection() as (near, far):
        start = asyncio.Event()
        tasks = asyncio.gather(detach(), *[submit() for _ in range(600)])
        await ticks(1)
        start.set()
        with (await tasks)[0] as taken:
            assert readable(taken) and taken.recv(9) == b"yours"


async def test_an_unbuffered_transport_never_writes_to_a_file_that_took_its_number(loop, tmp_path):
    accepted = loop.create_future()
    async with await asyncio.start_unix_server(lambda _, writer: accepted.set_result(writer), tmp_path / "s"):
        with socket.socket(socket.AF_UNIX) as client, socket_pair() as (other, other_far):
            client.connect(str(tmp_path / "s"))
            writer = await accepted
            writer.transport.set_write_buffer_limits(0)
            number = os.dup2(other.fileno(), writer.get_extra_info("socket").fileno())
            writer.write(b"secret")
            writer.close()
            await ticks(2)
            os.close(number)
            assert not readable(other_far)


async def test_a_socket_that_is_in_use_is_refused_and_left_open(loop):
    async with connection() as (near, far):
        with pytest.raises(RuntimeError, match="is used by transport"):
            loop._make_socket_transport(near.sock, Recorder())  # In 3.14 its caller closes the socket.
        gc.collect()
        far.send(b"still here")
        assert await near.has(10) == b"still here"


def fill(sock):
    """Send until no more fits, past the transport. Gives how much that was."""
    sent = 0
    with suppress(BlockingIOError):
        while True:
            sent += os.write(socket.socket.fileno(sock), bytes(4096))
    return sent


@pytest.mark.parametrize("ending", ["close", "write_eof"])
async def test_an_ending_in_a_signals_handler_waits_for_sends_that_the_kernel_has(loop, ending):
    async with connection(socket.socketpair) as (near, far):
        sent = fill(near.sock)
        previous = signal.signal(signal.SIGUSR1, lambda *_: getattr(near.transport, ending)())
        await make_busy()
        loop.call_soon(near.transport.write, b"last")
        loop.call_soon(_thread.interrupt_main, signal.SIGUSR1)  # Its handler waits for the loop to look.
        await ticks(3)
        signal.signal(signal.SIGUSR1, previous)
        assert await asyncio.to_thread(read_all, far) == bytes(sent) + b"last"


async def test_a_finaliser_may_close_a_transport_while_held_writes_come_back(loop):
    class Closer:
        def __del__(self):
            two.transport.close()

    async with connection(socket.socketpair) as (one, _), connection(socket.socketpair) as (two, far):
        fill(one.sock)
        sent, thresholds = fill(two.sock), gc.get_threshold()
        await make_busy()
        one.transport.write(b"first")
        two.transport.write(b"last")
        gc.collect(0)
        closer = Closer()
        closer.cycle = closer
        del closer
        gc.set_threshold(1)
        one.transport.get_write_buffer_size()
        gc.set_threshold(*thresholds)
        gc.collect(0)
        assert await asyncio.to_thread(read_all, far) == bytes(sent) + b"last"
