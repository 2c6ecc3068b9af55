"""`worker`: serve runs from Temporal."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from taktio import observe
from taktio.cli.options import add_temporal, temporal_address
from taktio.cli.terminal import say


def configure(command: str, parser: ArgumentParser) -> None:
    add_temporal(parser)
    parser.add_argument(
        "--host", metavar="NAME", help="workers with one name share a disk (default: this machine's name)"
    )
    parser.add_argument(
        "--heartbeat-timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="silent for twice this long, a worker is lost (default: 30)",
    )
    parser.add_argument(
        "--loop",
        action="append",
        default=[],
        metavar="FILE",
        help="make Schedules of this loop's timed triggers, and do its rounds on this host",
    )
    parser.set_defaults(run=worker)


def worker(arguments: Namespace) -> None:
    sys.path.append(os.getcwd())  # Where users expect their programs to be found.
    observe.dump_on()
    asyncio.run(_serve(arguments))


async def _serve(arguments: Namespace) -> None:
    from taktio import temporal

    serving = asyncio.create_task(
        temporal.serve(
            temporal_address(arguments),
            namespace=arguments.namespace,
            task_queue=arguments.task_queue,
            host=arguments.host,
            heartbeat_timeout=arguments.heartbeat_timeout,
            loops=arguments.loop,
            on_ready=lambda: say("Serving runs from Temporal. Ctrl-C stops."),
        )
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving
