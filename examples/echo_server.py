"""An echo server on loopback: python examples/echo_server.py [PORT]"""

import socket
import sys
from contextlib import suppress

from taktio import Exec, TaskGroup, ops, subscribe


async def echo(connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):  # One client's reset is no reason to stop serving.
        async with subscribe(ops.Recv(connection, 65536)) as chunks:
            async for chunk in chunks:
                await ops.Send(connection, chunk)


async def serve(port: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as listener:
        print("listening on port", listener.getsockname()[1], flush=True)
        async with TaskGroup() as clients, subscribe(ops.Accept(listener)) as connections:
            async for connection, _ in connections:
                clients.create_task(echo(connection))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        Exec(serve(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
