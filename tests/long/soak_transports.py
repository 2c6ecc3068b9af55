"""The event loop's part of the soak: transports that keep being paused, flooded, cancelled and aborted."""

import asyncio
import gc
import hashlib
import socket
from contextlib import suppress
from random import Random

from benches.core import resident_bytes
from tests.hosts.eventloop.support import tcp_pair, ticks

SIZES = [1, 40, 40, 40, 300, 300, 300, 300, 5000] * 10 + [20_000, 150_000]


class Fitful(asyncio.Protocol):
    """Echoes, stops reading for a moment at random, and obeys flow control."""

    def __init__(self, random):
        self.random, self.full = random, False
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)
        if not self.random.randrange(8):
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(self.random.choice([0, 0.0002]), self.resume)

    def resume(self):
        if not self.full:
            self.transport.resume_reading()

    def pause_writing(self):
        self.full = True
        self.transport.pause_reading()

    def resume_writing(self):
        self.full = False
        self.resume()

    def connection_lost(self, error):
        self.lost.set_result(error)


async def connection(random, tally, messages=250):
    loop = asyncio.get_running_loop()
    near, far = random.choice([tcp_pair, tcp_pair, socket.socketpair])()
    sent, received = hashlib.sha256(), hashlib.sha256()
    _, echo = await loop.create_connection(lambda: Fitful(random), sock=far)
    reader, writer = await asyncio.open_connection(sock=near)
    aborted = not random.randrange(8)

    async def write():
        for number in range(messages):
            if aborted and number == messages // 2:
                random.choice([writer.transport.abort, near.close, far.close])()
                return
            writer.write(message := random.randbytes(random.choice(SIZES)))
            sent.update(message)
            tally["operations"] += 1
            await writer.drain()
            await ticks(random.randrange(3))
        writer.write_eof()

    async def read():
        while True:
            try:
                async with asyncio.timeout(random.choice([0, 0.0001, None])):
                    if not (chunk := await reader.read(random.choice(SIZES) * 20)):
                        return
                received.update(chunk)
                tally["bytes"] += len(chunk) * (not aborted)
            except TimeoutError:
                tally["cancelled"] += 1

    with suppress(*[OSError] * aborted):
        await asyncio.gather(write(), read())
    writer.close()
    with suppress(*[OSError] * aborted):
        await writer.wait_closed()
    await echo.lost
    assert aborted or sent.digest() == received.digest(), "a transport lost, doubled or reordered bytes"


async def churn_transports(writes, tally):
    random, goal, sizes = Random(0), tally["operations"] + writes, []
    while tally["operations"] < goal:
        await asyncio.gather(*(connection(random, tally) for _ in range(16)))
        gc.collect()
        sizes.append(resident_bytes())
    tally["growth"] = max(tally["growth"], sizes[-1] - max(sizes[: len(sizes) // 4 + 1]))
