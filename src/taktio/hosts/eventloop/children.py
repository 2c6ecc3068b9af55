"""Subprocesses: asyncio's transport, with each child watched through a pidfd.

Before 3.14 asyncio asks the event loop policy for a child watcher. That starts a thread for each child
on 3.11, and fails under uvloop's policy, which a program may well have installed.
"""

from __future__ import annotations

import asyncio
import os
from asyncio import unix_events
from asyncio.log import logger
from typing import Any

from taktio.ops.process import open_pidfd

_SubprocessTransport: Any = unix_events._UnixSubprocessTransport  # type: ignore[attr-defined]
_UNKNOWN_STATUS = 255


async def start_child(loop: Any, *arguments: Any, **options: Any) -> Any:
    connected = loop.create_future()
    transport = _SubprocessTransport(loop, *arguments, waiter=connected, **options)
    _watch(loop, transport, transport.get_extra_info("subprocess"))
    try:
        await connected
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException:
        transport.close()
        await asyncio.shield(transport._wait())
        raise
    return transport


def _watch(loop: Any, transport: Any, child: Any) -> None:
    def reap() -> None:
        try:
            if child.returncode is None:  # `Popen` may have polled it, before sending a signal.
                pid, status = os.waitpid(child.pid, os.WNOHANG)
                if not pid:
                    loop.call_later(0.05, reap)
                    return
                child.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            logger.warning("child process %d was reaped by someone else; reporting status 255", child.pid)
            child.returncode = _UNKNOWN_STATUS
        loop.call_soon(transport._process_exited, child.returncode)  # After what its pipes hold now.

    def exited() -> None:
        loop._remove_reader(number)
        pidfd.close()
        reap()

    if (number := open_pidfd(child.pid)) < 0:
        reap()
    else:
        pidfd = open(number, "rb", buffering=0)  # noqa: SIM115  # So that dropping it closes it.
        loop._add_reader(number, exited)
