"""Histories that the first release wrote, replayed by today's workflow code with no server."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("temporalio")

from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from taktio.temporal.hosting import CLIENTS, HostedRun

pytestmark = pytest.mark.slow


def replay(name, monkeypatch, *, shown=True):
    events = History.FromString(
        Path(__file__).with_name("format-1").joinpath(f"{name}.pb").read_bytes()
    ).events

    async def fetch(**_):
        for event in events if shown else ():
            yield event

    handle = SimpleNamespace(fetch_history_events=fetch)
    monkeypatch.setitem(
        CLIENTS, ("default", "replay-None"), SimpleNamespace(get_workflow_handle=lambda *_, **__: handle)
    )
    replayer = Replayer(workflows=[HostedRun], namespace="default", debug_mode=True)
    asyncio.run(replayer.replay_workflow(WorkflowHistory(name, events)))


@pytest.mark.parametrize("name", ["finished", "parked", "killed", "rewound"])
def test_a_history_of_format_1_replays(name, monkeypatch):
    replay(name, monkeypatch)


def test_it_would_not_without_the_tickets_in_it(monkeypatch):
    with pytest.raises(NondeterminismError):
        replay("finished", monkeypatch, shown=False)
