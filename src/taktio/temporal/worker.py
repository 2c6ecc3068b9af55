"""A process that serves runs."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from math import inf
from uuid import uuid4

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError
from temporalio.worker import Worker

from taktio.temporal.children import ChildGuard, stop_child, stop_orphan
from taktio.temporal.connection import Target
from taktio.temporal.continuation import fetch_page, keep_page
from taktio.temporal.hosting import CLIENTS, HostedRun
from taktio.temporal.messages import Home, host_queue
from taktio.temporal.performer import Performer

# A step that waits for a slot would pass for one whose worker is lost, so there is always a slot.
_SLOTS = 1_000_000


async def serve(
    address: str | None = None,
    *,
    namespace: str | None = None,
    task_queue: str | None = None,
    host: str | None = None,
    heartbeat_timeout: float = 30.0,
    loops: Sequence[str | os.PathLike[str]] = (),
    on_ready: Callable[[], object] | None = None,
) -> None:
    """Serve runs under asyncio until cancelled, and then give steps in flight `heartbeat_timeout` to end.

    Args:
        address: The server, as `HOST:PORT`. What is left out comes from the SDK's variables and profile.
        namespace: The namespace that holds the runs.
        task_queue: The queue to poll.
        host: By default, the machine's name. Workers with the same one must see the same files.
        heartbeat_timeout: Seconds. A worker that is silent for twice as long is lost.
        loops: Loop files, whose timed triggers become Schedules.
        on_ready: Called once the worker is polling.
    """
    if not 1 <= heartbeat_timeout < inf:
        raise ValueError(f"the heartbeat timeout must be a second or more, not {heartbeat_timeout}")
    target, host = Target.of(address, namespace, task_queue), host or socket.gethostname()
    client = await target.connect()
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=target.namespace))
        for path in loops:
            from taktio.temporal.schedules import schedule

            await schedule(client, target.task_queue, host, path)
    except RPCError as error:
        raise target.refusal(error) from None
    CLIENTS[target.namespace, target.task_queue] = client
    shared = host_queue(target.task_queue, host)
    home = Home(f"{shared}/{os.getpid()}-{uuid4().hex[:12]}", host, heartbeat_timeout)
    performer, patience = Performer(client, home), timedelta(seconds=heartbeat_timeout)
    workers = [
        Worker(
            client,
            task_queue=target.task_queue,
            workflows=[HostedRun, ChildGuard],
            activities=[performer.claim, stop_child, stop_orphan, keep_page, fetch_page],
            max_concurrent_activity_task_polls=1,
            sticky_queue_schedule_to_start_timeout=min(patience, timedelta(seconds=5)),
            # This steps programs on the thread that performs their operations, as a store does, and lifts
            # the limit of two seconds between awaits, which an import can break.
            debug_mode=True,
        ),
        Worker(client, task_queue=shared, activities=[performer.claim], max_concurrent_activity_task_polls=1),
        Worker(
            client,
            task_queue=home.queue,
            activities=[performer.perform, performer.cancel],
            max_concurrent_activities=_SLOTS,
            max_heartbeat_throttle_interval=patience / 4,
            graceful_shutdown_timeout=patience,
        ),
    ]
    running = [asyncio.create_task(worker.run()) for worker in workers]
    tidying = asyncio.create_task(performer.tidy())
    try:
        if on_ready is not None:
            on_ready()
        for ended in (await asyncio.wait([*running, tidying], return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
    finally:
        tidying.cancel()
        await asyncio.sleep(0)  # A worker cannot be shut down before it has begun to run.
        await asyncio.gather(*[worker.shutdown() for worker in workers])
        await performer.close()
