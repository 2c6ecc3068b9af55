"""Replaying a run's history in a client, with no worker and no activity."""

from __future__ import annotations

from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from taktio.durable import Diverged
from taktio.temporal.hosting import CLIENTS, HostedRun
from taktio.temporal.remote import Remote


async def replay(remote: Remote, run_id: str) -> None:
    history, namespace = await remote.handle(run_id).fetch_history(), remote.client.namespace
    queue = history.events[0].workflow_execution_started_event_attributes.task_queue.name
    CLIENTS.setdefault((namespace, queue), remote.client)
    replayer = Replayer(workflows=[HostedRun], namespace=namespace, debug_mode=True)
    try:
        await replayer.replay_workflow(history)
    except (NondeterminismError, RuntimeError) as error:
        raise Diverged(
            f"run {run_id!r} diverged from its history ({error}); keep the old way with durable.patched",
            run_id,
        ) from None
