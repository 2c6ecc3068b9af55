"""5,000 open event streams hold, in bounded memory: `python -m tests.long.streams [COUNT]`.

All of them stay open on the default pool while each reads round after round of events. Then the server
floods them while nobody reads: the surplus must wait in the kernel, not in this process.
"""

import asyncio
import os
import ssl
import subprocess
import sys
import tempfile

import trustme
import uvloop

import taktio
from benches.http_server import STREAM_HEAD, allow_many_sockets
from taktio import http, ops

ROUNDS = 20
FLOOD = "x" * 65536
MOST_KIB_A_STREAM = {"http": 14, "https": 60}
MOST_KIB_OF_GROWTH_A_STREAM = 4


async def serve(key_file):
    """Any request but /say/TEXT opens a stream. That one sends an event down all of them."""
    streams = set()

    class Broadcast(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            path = data.split()[1]
            if path.startswith(b"/say/"):
                event = b"data: %b\n\n" % (FLOOD.encode() if path == b"/say/flood" else path[5:])
                for stream in streams:
                    stream.write(b"%x\r\n%b\r\n" % (len(event), event))
                self.transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")
            else:
                streams.add(self.transport)
                self.transport.write(STREAM_HEAD)

        def connection_lost(self, error):
            streams.discard(self.transport)

    context = None
    if key_file:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(key_file)
    server = await asyncio.get_running_loop().create_server(
        Broadcast, "127.0.0.1", 0, ssl=context, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


def resident_kib():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


async def hold(url, count):
    async def say(text):
        await http.Request("GET", f"{url}/say/{text}")

    async def hear(stream, text):
        assert (await anext(stream)).data == text

    async def keep_up(stream):
        for number in range(ROUNDS):
            await hear(stream, str(number))
            heard[number] += 1
            if heard[number] == count:
                all_heard[number].set()

    async def lead():
        for number in range(ROUNDS):
            await say(number)
            await all_heard[number].wait()
            sizes.append(resident_kib())

    await say("hello")
    before, descriptors = resident_kib(), len(os.listdir("/proc/self/fd"))
    streams = [http.events(http.Request("GET", url)) for _ in range(count)]
    for start in range(0, count, 250):
        await taktio.gather(*[stream.__aenter__() for stream in streams[start : start + 250]])
    sizes, heard, all_heard = [], [0] * ROUNDS, [taktio.Event() for _ in range(ROUNDS)]
    await taktio.gather(*map(keep_up, streams), lead())
    await say("flood")
    await ops.Sleep(0.5)
    each, growth = (max(sizes) - before) / count, (resident_kib() - max(sizes[:10])) / count
    for stream in streams:
        await hear(stream, FLOOD)
        stream.close()
    print(f"{count} streams: {each:.1f} KiB each, {growth:+.1f} KiB each after the tenth round and a flood")
    assert each < MOST_KIB_A_STREAM[url.partition(":")[0]] and growth < MOST_KIB_OF_GROWTH_A_STREAM
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def check(scheme, host, count):
    with tempfile.TemporaryDirectory() as folder:
        authority, key_file = trustme.CA(), f"{folder}/key.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_file)
        authority.cert_pem.write_to_path(f"{folder}/ca.pem")
        os.environ.update(SSL_CERT_FILE=f"{folder}/ca.pem", no_proxy="*")
        command = [*THIS, "serve", key_file if scheme == "https" else ""]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            print(f"{scheme} under {host}, ", end="", flush=True)
            program = hold(f"{scheme}://127.0.0.1:{server.stdout.readline().strip()}", int(count))
            {"Exec": taktio.Exec, "uvloop": uvloop.run, "our loop": lambda it: taktio.aio.run(it)}[host](
                program
            )


THIS = [sys.executable, "-m", "tests.long.streams"]

if __name__ == "__main__":
    allow_many_sockets()
    match sys.argv[1:]:
        case ["serve", key_file]:
            uvloop.run(serve(key_file))
        case ["check", *arguments]:
            check(*arguments)
        case arguments:  # A process for each, so that none runs in memory that another has freed.
            for scheme, host in [
                ("http", "Exec"),
                ("http", "uvloop"),
                ("http", "our loop"),
                ("https", "uvloop"),
            ]:
                subprocess.run([*THIS, "check", scheme, host, *(arguments or ["5000"])], check=True)
