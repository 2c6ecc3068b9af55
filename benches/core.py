"""The proactor beside asyncio's fastest loops."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median

import uvloop

from benches.harness import ROOT, Ratio, Work

PROGRAMS = 256
PAIRS = 128
MESSAGE = bytes(range(64))
BLOCK = 4096
BLOCKS = 1024


def on_loop(module, coroutine):
    with asyncio.Runner(loop_factory=import_module(module).new_event_loop) as runner:
        return runner.run(coroutine)


def on_taktio(contender, backend="uring", ring="native", **options):
    def trial(meter):
        os.environ.update(TAKTIO_BACKEND=backend, TAKTIO_RING=ring)
        if ring == "liburing":
            from tests import portable_liburing

            portable_liburing.use_where_needed()
        import taktio

        taktio.Exec(taktio.gather())  # Loading has a row of its own.
        contender(meter, **options)

    return trial


def run_all(host, programs):
    """Under `Exec`, or as plain tasks of an asyncio loop."""
    if host == "Exec":
        import taktio

        return taktio.Exec(taktio.gather(*programs))

    async def main():
        return await asyncio.gather(*programs)

    return on_loop(host, main())


def nops(meter, host="Exec", programs=PROGRAMS, total=1_024_000):
    from taktio.ops import Nop

    async def program(count):
        for _ in range(count):
            await Nop()
        return count

    run_all(host, [program(1)])
    with meter.rate(total):
        assert sum(run_all(host, [program(total // programs) for _ in range(programs)])) == total


def expr_nops(meter, total=256_000):
    from taktio import ExecExpr, expr, ops

    chain = expr.pure(0)
    nop = expr.perform(ops.Nop())
    for _ in range(total // PROGRAMS):
        chain = nop.then(chain)
    with meter.rate(total):
        assert ExecExpr(expr.all(*[chain] * PROGRAMS)) == [0] * PROGRAMS


def futures(module, meter, programs=PROGRAMS, total=512_000):
    async def program(count):
        loop = asyncio.get_running_loop()
        create_future, call_soon = loop.create_future, loop.call_soon
        for _ in range(count):
            future = create_future()
            call_soon(future.set_result, None)
            await future
        return count

    run_all(module, [program(1)])
    with meter.rate(total):
        assert sum(run_all(module, [program(total // programs) for _ in range(programs)])) == total


def tcp_pairs(count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pairs = [
            (socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(count)
        ]
    for pair in pairs:
        for sock in pair:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
    return pairs


def echo(meter, host="Exec", pairs=PAIRS, total=51_200):
    from taktio.ops import Recv, Send

    async def serve(sock):
        while data := await Recv(sock, 4096):
            await Send(sock, data)

    async def ask(sock):
        for _ in range(total // pairs):
            await Send(sock, MESSAGE)
            assert await Recv(sock, 4096) == MESSAGE
        sock.shutdown(socket.SHUT_WR)

    sockets = tcp_pairs(pairs)
    with meter.rate(total):
        run_all(host, [end for client, server in sockets for end in (serve(server), ask(client))])


def echo_streams(module, meter, pairs=PAIRS, total=51_200):
    async def serve(sock):
        reader, writer = await asyncio.open_connection(sock=sock)
        while data := await reader.read(4096):
            writer.write(data)
            await writer.drain()
        writer.close()

    async def ask(sock):
        reader, writer = await asyncio.open_connection(sock=sock)
        for _ in range(total // pairs):
            writer.write(MESSAGE)  # No drain: reading the reply is back-pressure enough.
            assert await reader.read(4096) == MESSAGE
        writer.close()

    sockets = tcp_pairs(pairs)
    with meter.rate(total):
        run_all(module, [end for client, server in sockets for end in (serve(server), ask(client))])


def echo_protocols(meter, total=51_200):
    class Server(asyncio.Protocol):
        def connection_made(self, transport):
            self.write = transport.write

        def data_received(self, data):
            self.write(data)

    class Client(asyncio.Protocol):
        def connection_made(self, transport):
            self.write, self.left = transport.write, total // PAIRS
            self.done = asyncio.get_running_loop().create_future()

        def data_received(self, data):
            assert data == MESSAGE
            self.left -= 1
            self.write(data) if self.left else self.done.set_result(None)

    async def pair(near, far):
        loop = asyncio.get_running_loop()
        serving, _ = await loop.create_connection(Server, sock=far)
        asking, client = await loop.create_connection(Client, sock=near)
        asking.write(MESSAGE)
        await client.done
        asking.close()
        serving.close()

    sockets = tcp_pairs(PAIRS)
    with meter.rate(total):
        run_all("uvloop", [pair(*ends) for ends in sockets])


def remote_echo(meter, host, total=5000):
    """The loop has to go to sleep, and be woken, for every reply."""
    from taktio.ops import Recv, Send

    ((near, far),) = tcp_pairs(1)
    far.setblocking(True)

    async def ask():
        for _ in range(total):
            await Send(near, MESSAGE)
            assert await Recv(near, 4096) == MESSAGE

    async def ask_by_streams():
        reader, writer = await asyncio.open_connection(sock=near)
        for _ in range(total):
            writer.write(MESSAGE)
            assert await reader.read(4096) == MESSAGE
        writer.close()

    server = subprocess.Popen(["cat"], stdin=far, stdout=far)
    with server, near, far, meter.microseconds(total, time.perf_counter):
        run_all("uvloop", [ask_by_streams()]) if host == "streams" else run_all(host, [ask()])


def reads(meter, host="Exec", total=256_000):
    from taktio.ops import Read

    read_blocks(meter, host, total, Read)


def threaded_reads(meter):
    def read(fd, size, offset):
        return asyncio.get_running_loop().run_in_executor(None, os.pread, fd, size, offset)

    read_blocks(meter, "uvloop", 12_800, read)


def read_blocks(meter, host, total, read):
    async def program(fd, first):
        for number in range(first, first + total // PROGRAMS):
            block = number % BLOCKS
            data = await read(fd, BLOCK, block * BLOCK)
            assert len(data) == BLOCK and data[0] == block % 251

    with tempfile.TemporaryFile() as file:
        file.write(b"".join(bytes([block % 251]) * BLOCK for block in range(BLOCKS)))
        file.flush()
        with meter.rate(total):
            run_all(host, [program(file.fileno(), 4 * index) for index in range(PROGRAMS)])


def spawns(meter, host="Exec"):
    from taktio.ops import Run

    async def tool(argv):
        done = await Run(argv)
        return done.returncode, done.stdout, done.stderr

    spawn_tools(meter, host, tool)


def asyncio_spawns(module, meter):
    async def tool(argv):
        child = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output = await child.communicate()
        return child.returncode, *output

    spawn_tools(meter, module, tool)


def spawn_tools(meter, host, tool, programs=8, each=60):
    async def program():
        for _ in range(each):
            assert await tool(["/bin/echo", "hello"]) == (0, b"hello\n", b"")

    with meter.microseconds(programs * each):
        run_all(host, [program() for _ in range(programs)])


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def sleepers(meter, host, count=100_000):
    from taktio.ops import Sleep

    sleep = Sleep if host == "Exec" else asyncio.sleep
    asleep = 0

    async def program():
        nonlocal asleep
        asleep += 1
        await sleep(1.5)
        asleep -= 1

    async def weigh():  # Starts last.
        assert asleep == count
        meter.value = (resident_bytes() - before) / count

    run_all(host, [sleep(0)])
    before = resident_bytes()
    run_all(host, [*(program() for _ in range(count)), weigh()])


def small_execs(meter, count=20_000):
    from taktio import Exec, ops

    async def program():
        await ops.Nop()
        return 1

    Exec(program())
    with meter.microseconds(count):
        assert sum(Exec(program()) for _ in range(count)) == count


def small_uvloop_runs(meter, count=20_000):
    async def program():
        await asyncio.sleep(0)
        return 1

    loop = uvloop.new_event_loop()
    with meter.microseconds(count):
        assert sum(loop.run_until_complete(program()) for _ in range(count)) == count


def import_time(statement, meter):
    """asyncio is imported first in the same process, so that both times share the machine's speed."""
    code = (
        "from time import process_time as now; a = now(); import asyncio; b = now(); "
        f"{statement}; print((now() - a) / (b - a))"
    )
    meter.value = 100 * median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def in_c(work, meter):
    """The same work from a bare C loop on the ring: what the kernel alone allows."""
    with tempfile.TemporaryDirectory() as folder:
        include = ROOT / "src/taktio/backends/uring"
        subprocess.run(
            ["cc", "-O2", f"-I{include}", ROOT / "benches/limit.c", "-o", f"{folder}/limit"], check=True
        )
        meter.value = float(subprocess.check_output([f"{folder}/limit", work]))


def inverted(contender):
    """A rate as the microseconds of wall time that each one takes."""

    def trial(meter):
        meter.rate = partial(meter.microseconds, clock=time.perf_counter)
        contender(meter)

    return trial


FUTURES = {
    f"{name} futures": partial(futures, name) for name in ("uvloop", "rloop", "zuvloop") if find_spec(name)
}

WORKS = [
    Work(
        "dispatch",
        "Nop round trips, 256 programs",
        "per CPU-second",
        {
            "Exec": on_taktio(nops),
            "plain tasks": on_taktio(nops, host="taktio.aio"),
            "plain uvloop tasks": on_taktio(nops, host="uvloop"),
            "ExecExpr": on_taktio(expr_nops),
            "Exec, liburing ring": on_taktio(nops, ring="liburing", total=256_000),
            "Exec, selectors": on_taktio(nops, backend="selectors"),
            **FUTURES,
            "a C loop": partial(in_c, "nops"),
        },
        [
            Ratio("Exec", [*FUTURES], 4.5),
            Ratio("plain tasks", [*FUTURES], 2),
            Ratio("plain uvloop tasks", [*FUTURES], 1.25),
        ],
    ),
    Work(
        "echo",
        "TCP echo, 64 B, 128 pairs",
        "round trips per CPU-second",
        {
            "Exec": on_taktio(echo),
            "plain uvloop tasks": on_taktio(echo, host="uvloop"),
            "Exec, liburing ring": on_taktio(echo, ring="liburing"),
            "Exec, selectors": on_taktio(echo, backend="selectors"),
            "uvloop streams": partial(echo_streams, "uvloop"),
            "uvloop protocols": echo_protocols,
            "asyncio streams": partial(echo_streams, "asyncio", total=25_600),
            "a C loop": partial(in_c, "echo"),
        },
        [
            Ratio("Exec", ["a C loop"], 0.85),
            Ratio("Exec", ["uvloop streams"], 1.5),
            Ratio("Exec", ["uvloop protocols"], 1),
            Ratio("Exec, selectors", ["asyncio streams"], 1.5),
        ],
    ),
    Work(
        "reads",
        "Cached 4 KiB reads, 256 programs",
        "per CPU-second",
        {
            "Exec": on_taktio(reads),
            "plain uvloop tasks": on_taktio(reads, host="uvloop"),
            "Exec, liburing ring": on_taktio(reads, ring="liburing", total=128_000),
            "Exec, selectors": on_taktio(reads, backend="selectors", total=12_800),
            "uvloop thread pool": threaded_reads,
        },
        [Ratio("Exec", ["uvloop thread pool"], 35)],
    ),
    Work(
        "spawn",
        "Spawning a tool with its output captured",
        "µs of the parent's CPU",
        {
            "Exec": on_taktio(spawns),
            "plain uvloop tasks": on_taktio(spawns, host="uvloop"),
            "uvloop": partial(asyncio_spawns, "uvloop"),
            "asyncio": partial(asyncio_spawns, "asyncio"),
        },
        [Ratio("Exec", ["uvloop"], 1.3)],
        lower_is_better=True,
    ),
    Work(
        "memory",
        "100,000 sleeping programs",
        "resident bytes each",
        {"Exec": on_taktio(sleepers, host="Exec"), "uvloop": partial(sleepers, host="uvloop")},
        [Ratio("Exec", ["uvloop"])],
        lower_is_better=True,
    ),
    Work(
        "scale",
        "Nop round trips, by the number of programs",
        "per CPU-second",
        {
            "100,000 programs": on_taktio(nops, programs=100_000, total=4_000_000),
            "1,000 programs": on_taktio(nops, programs=1000, total=4_000_000),
        },
        [Ratio("100,000 programs", ["1,000 programs"], 1 / 3)],
    ),
    Work(
        "latency",
        "One Nop at a time",
        "µs",
        {
            "Exec": inverted(on_taktio(nops, programs=1, total=200_000)),
            "a plain task": inverted(on_taktio(nops, host="taktio.aio", programs=1, total=200_000)),
            "a plain uvloop task": inverted(on_taktio(nops, host="uvloop", programs=1, total=100_000)),
            **{name: inverted(partial(peer, programs=1, total=100_000)) for name, peer in FUTURES.items()},
        },
        [
            Ratio("Exec", [*FUTURES]),
            Ratio("a plain task", [*FUTURES], 1),
            Ratio("a plain uvloop task", ["uvloop futures"]),
        ],
        lower_is_better=True,
    ),
    Work(
        "echo-latency",
        "One TCP echo at a time",
        "µs",
        {
            "Exec": inverted(on_taktio(echo, pairs=1, total=20_000)),
            "plain uvloop tasks": inverted(on_taktio(echo, host="uvloop", pairs=1, total=20_000)),
            "uvloop streams": inverted(partial(echo_streams, "uvloop", pairs=1, total=20_000)),
        },
        [Ratio("Exec", ["uvloop streams"]), Ratio("plain uvloop tasks", ["uvloop streams"])],
        lower_is_better=True,
    ),
    Work(
        "wake",
        "One TCP echo at a time, from another process",
        "µs",
        {
            "Exec": on_taktio(remote_echo, host="Exec"),
            "a plain uvloop task": on_taktio(remote_echo, host="uvloop"),
            "uvloop streams": partial(remote_echo, host="streams"),
        },
        [Ratio("Exec", ["uvloop streams"]), Ratio("a plain uvloop task", ["uvloop streams"])],
        lower_is_better=True,
    ),
    Work(
        "entry",
        "A whole call that runs one tiny program",
        "µs",
        {"Exec": on_taktio(small_execs), "uvloop run_until_complete": small_uvloop_runs},
        [Ratio("Exec", ["uvloop run_until_complete"])],
        lower_is_better=True,
    ),
    Work(
        "import",
        "Starting: import asyncio, and then",
        "% of import asyncio alone",
        {
            "import taktio": partial(import_time, "import taktio"),
            "a first Exec": partial(import_time, "from taktio import Exec, ops; Exec(ops.Nop())"),
            "nothing": partial(import_time, "pass"),
        },
        [Ratio("a first Exec", ["nothing"], 1 / 1.1)],
        lower_is_better=True,
    ),
]
