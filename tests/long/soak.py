"""A million operations under random cancellation, on each backend: python -m tests.long.soak"""

import gc
import hashlib
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from random import Random

from benches.core import resident_bytes
from taktio import Exec, backend_info, gather, ops, race, subscribe, timeout
from tests.conftest import BACKENDS, HOSTS
from tests.long.soak_transports import churn_transports
from tests.support import children, descriptors, turns

OPERATIONS = 1_000_000
IN_FLIGHT = 100_000
ALLOWED_GROWTH_BYTES = 4 << 20


async def stream(random, tally, messages=250):
    """One checksummed stream, both ends of which keep being cancelled."""
    sent, received = hashlib.sha256(), hashlib.sha256()
    near, far = socket.socketpair()

    async def send(message):
        await ops.Send(far, message)
        sent.update(message)
        tally["bytes"] += len(message)
        return True

    async def write():
        for _ in range(messages):  # Each is small enough to go whole or not at all.
            tally["cancelled"] += not await race(turns(random.randrange(3)), send(random.randbytes(300)))
        await ops.Close(far)

    async def read_once():
        op = ops.Recv(near, random.randrange(1, 600))
        match random.randrange(8):
            case 0:
                async with subscribe(ops.Recv(near, 20_000)) as chunks:
                    await turns(3)
                    return await race(anext(chunks, b""), ops.Nop())
            case 1 | 2:
                with suppress(TimeoutError):
                    async with timeout(random.choice([0, 0.0001])):
                        return await op
            case _:
                return await race(turns(random.randrange(3)), op)

    async def read():
        while (chunk := await read_once()) != b"":
            received.update(chunk or b"")
            tally["cancelled"] += chunk is None

    with near:
        await gather(write(), read())
    assert sent.digest() == received.digest(), "a stream lost, doubled or reordered bytes"


async def clutter(random):
    for _ in range(5):
        await race(turns(random.randrange(6)), ops.Run(["cat"], input=b"x" * 100_000))
        await race(turns(random.randrange(4)), ops.ReadFile(__file__))


async def churn(operations, tally):
    random, start, sizes = Random(0), backend_info().operations, []
    while (done := backend_info().operations - start) < operations:
        await gather(*(stream(random, tally) for _ in range(16)), clutter(random))
        gc.collect()
        sizes.append(resident_bytes())
    tally["operations"] += done
    tally["growth"] = max(tally["growth"], sizes[-1] - sizes[len(sizes) // 4])


async def crowd():
    """100,000 receives outstanding at once; half are cancelled in one tick, and the rest complete."""
    pairs = [socket.socketpair() for _ in range(5000)]
    each = IN_FLIGHT // len(pairs) // 2

    def receives():
        return gather(*(ops.Recv(near, 1) for near, _ in pairs for _ in range(each)))

    async def cancel_half_then_feed():
        await race(receives(), turns(10))
        for _, far in pairs:
            far.send(bytes(each))

    received, _ = await gather(receives(), cancel_half_then_feed())
    assert received == [b"\0"] * (IN_FLIGHT // 2)
    assert await gather(*[ops.Nop()] * IN_FLIGHT) == [None] * IN_FLIGHT
    for near, far in pairs:
        near.close()
        far.close()


def soak(name):
    os.environ["TAKTIO_BACKEND"], os.environ["TAKTIO_RING"] = BACKENDS[name]
    for run in HOSTS.values():  # libuv keeps a pipe of its own for good.
        run(ops.Nop())
    before, began = descriptors(), time.monotonic()
    tally = dict.fromkeys(["operations", "cancelled", "bytes", "growth"], 0)
    for host, share in {"exec": 0.7, "uvloop": 0.2, "asyncio": 0.07, "trio": 0.03}.items():
        HOSTS[host](churn(OPERATIONS * share, tally))
    if name == "native":
        HOSTS["eventloop"](churn(OPERATIONS * 0.2, tally))
        HOSTS["eventloop"](churn_transports(OPERATIONS * 0.2, tally))
    Exec(crowd())
    leaked, zombies = descriptors() - before, children()
    print(
        f"{name}: {tally['operations']:,} operations, {tally['cancelled']:,} cancelled,"
        f" {tally['bytes']:,} bytes intact; {len(leaked)} descriptors and {len(zombies)} children left;"
        f" memory grew by at most {tally['growth'] / 1024:.0f} KiB; {time.monotonic() - began:.0f} s",
        flush=True,
    )
    assert not leaked and not zombies and tally["growth"] < ALLOWED_GROWTH_BYTES, (leaked, zombies)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name in sys.argv[1:] or BACKENDS:
        soak(name)
