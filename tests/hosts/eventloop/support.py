"""Connections with a recording protocol at one end, and a plain blocking socket at the other."""

import asyncio
import select
import socket
from contextlib import asynccontextmanager
from itertools import cycle


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.data = bytearray()
        self.events = []
        self.lost = asyncio.get_running_loop().create_future()
        self._news = asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.data += data
        self._news.set()

    def eof_received(self):
        self.events.append("eof")

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, error):
        self.lost.set_result(error)

    async def has(self, count):
        while len(self.data) < count:
            self._news.clear()
            await self._news.wait()
        return bytes(self.data)


class BufferedRecorder(Recorder, asyncio.BufferedProtocol):
    def __init__(self):
        super().__init__()
        self.sizes = cycle([1000, 1000, 16 << 10])  # After a large one, the loop reads ahead.

    def get_buffer(self, hint):
        self.room = bytearray(next(self.sizes))
        return self.room

    def buffer_updated(self, count):
        Recorder.data_received(self, self.room[:count])

    data_received = None


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far = listener.accept()[0]
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return near, far


@asynccontextmanager
async def connection(pair=tcp_pair, protocol=Recorder):
    """The protocol, once it is reading, with its own socket as `.sock`; and the peer's socket."""
    near, far = pair()
    far.settimeout(20)
    with far:
        transport, recorder = await asyncio.get_running_loop().create_connection(protocol, sock=near)
        recorder.sock = near
        await ticks(2)
        try:
            yield recorder, far
        finally:
            transport.abort()
            await recorder.lost


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


def readable(sock, seconds=0):
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


async def make_busy():
    """Write until the loop starts holding writes back, which it then does for 50 ms at least."""
    async with connection() as (near, far):
        while True:
            near.transport.write(b"x")
            if not readable(far):
                return
            far.recv(1)
