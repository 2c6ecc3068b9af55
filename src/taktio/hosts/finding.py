"""Finding, or setting up, the host of a plain asyncio or trio task."""

from __future__ import annotations

import sys
from asyncio import _get_running_loop
from threading import get_ident
from typing import Any

from taktio.core.fiber import lookup, waking
from taktio.core.host import Host, find_hosts_with
from taktio.core.loop import Loop
from taktio.hosts.loops import CHOSEN, loop_for, thread
from taktio.hosts.on_asyncio import AsyncioHost


def find_host() -> Host:
    host = waking()
    chosen = lookup(CHOSEN)
    if host is not None and host.choice is chosen:  # The usual case, and free of the getpid() below.
        return host  # type: ignore[no-any-return]
    event_loop = _get_running_loop()
    if event_loop is not None:
        host = thread.asyncio_host
        if chosen is None and host is not None and host.event_loop is event_loop and host.attached():
            return host  # type: ignore[no-any-return]
        return _asyncio_host(event_loop, chosen)
    if in_trio():
        from taktio.hosts.on_trio import host_for

        return host_for(_own(chosen))
    raise RuntimeError("an operation was awaited outside any loop; run the program with taktio.Exec(program)")


def in_trio() -> bool:
    trio = sys.modules.get("trio")
    if trio is None:
        return False
    try:
        trio.lowlevel.current_task()
    except (AttributeError, RuntimeError):  # Another thread is still importing it, or it is not running here.
        return False
    return True


def _own(chosen: tuple[Loop, int] | None) -> Loop | None:
    """Contexts are copied to other threads, which must keep to their own loops."""
    return chosen[0] if chosen is not None and chosen[1] == get_ident() else None


def _asyncio_host(event_loop: Any, chosen: tuple[Loop, int] | None) -> AsyncioHost:
    loop = _own(chosen) or loop_for("auto")
    hosts = thread.asyncio_hosts
    for host in hosts:
        if host.event_loop is event_loop and host.loop is loop and (host.attached() or loop.failed):
            break
    else:
        forget_closed_event_loops()
        host = AsyncioHost(event_loop, loop)
        hosts.append(host)
    host.choice = chosen
    if chosen is None:
        thread.asyncio_host = host
    return host  # type: ignore[no-any-return]


def forget_closed_event_loops() -> list[Loop]:
    """Gives their loops, whose next tick tells the kernel of what was cancelled."""
    hosts = thread.asyncio_hosts
    closed = [host for host in hosts if host.event_loop.is_closed()]
    for host in closed:
        hosts.remove(host)
        host.cancel_leftovers()
        thread.asyncio_host = None
    return [host.loop for host in closed]


def detach(host: Any) -> None:
    """Let go of a host whose backend was passed in, and is its owner's again."""
    host.detach()
    if host in thread.asyncio_hosts:
        thread.asyncio_hosts.remove(host)


find_hosts_with(find_host)
