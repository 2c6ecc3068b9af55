"""A loop's timed triggers, as the server fires them."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Client

from taktio import Exec, handle, loops, ops
from taktio.durable import StoreError
from taktio.durable.operations import Step
from taktio.loops.definition import Trigger
from taktio.loops.triggers import Clock
from taktio.temporal.schedules import fire, schedule
from tests.temporal.cluster import until


@pytest.fixture
def define(tmp_path, run_id):
    def define(*triggers):
        loop = {
            "name": run_id,
            "objective": "Count the rounds.",
            "triggers": triggers,
            "action": {"command": ["sh", "-c", 'echo "$WORKER" >> rounds.txt']},
            "gates": [{"command": ["true"]}],
        }
        (tmp_path / "loop.yaml").write_text(json.dumps(loop))
        return tmp_path / "loop.yaml"

    return define


def firing(moment):
    return f"id-{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


def plays(cron, zone, moment, *, late=0.1, missed=None):
    served = {ops.Now: lambda _: moment + late, Step: lambda _: True}
    return Exec(handle(fire(firing(moment), "loop.yaml", cron, zone, missed), served))


def on_server(server, call):
    async def connected():
        return await call(await Client.connect(server.address))

    return asyncio.run(connected())


def test_an_interval_plays_rounds_on_the_host_that_has_the_loop(server, hire, define, run_id, tmp_path):
    rounds = tmp_path / "rounds.txt"
    hire("other")
    hire("owner", "--loop", str(define({"every": "1s"})))
    until(lambda: rounds.exists() and len(rounds.read_text().split()) >= 3)
    assert set(rounds.read_text().split()) == {"owner"}
    with pytest.raises(StoreError, match="are done on owner"):
        on_server(server, lambda client: schedule(client, run_id, "other", tmp_path / "loop.yaml"))
    assert server.cli("schedule", "delete", "--schedule-id", f"taktio-loop-{run_id}-1").returncode == 0


@pytest.mark.parametrize("missed", ["once", "all"])
def test_ticks_that_no_worker_was_up_for_get_one_round_or_one_each(
    server, own_store, hire, define, run_id, missed
):
    id = f"taktio-loop-{run_id}-1"

    def ticks_waiting_or_dropped():
        described = on_server(server, lambda client: client.get_schedule_handle(id).describe())
        return described.raw_description.info.buffer_size + described.info.num_actions_skipped_overlap

    def played():
        runs = [run for run in own_store.runs(status="done") if run.id.startswith(id)]
        return sorted({datetime.fromisoformat(run.id[len(id) + 1 :]).timestamp() for run in runs})

    path = define({"every": "1s", "missed": missed})
    on_server(server, lambda client: schedule(client, run_id, "owner", path))
    try:
        until(lambda: ticks_waiting_or_dropped() >= 3)
        hire("owner")
        until(lambda: len(played()) >= 3)
    finally:
        server.cli("schedule", "delete", "--schedule-id", id)
    first, second, third = played()[:3]
    assert (second, third) == (first + 1, first + 2) if missed == "all" else second >= first + 3
    assert len((path.parent / "rounds.txt").read_text().split()) >= 3


@pytest.mark.parametrize("missed, played", [("once", 1), ("skip", 1), ("all", 4)])
def test_ticks_during_a_pause_pile_up_only_with_all(define, missed, played):
    path, now = define({"every": "1s", "missed": missed}), int(time.time())
    loops.pause(path)
    for tick in range(now - 3, now):
        Exec(fire(firing(tick), str(path), None, "UTC", missed))
    loops.resume(path)
    Exec(fire(firing(now), str(path), None, "UTC", missed))
    assert loops.status(path).items == {"done": played}


@pytest.mark.parametrize("cron", [None, "0 * * * *"])
def test_a_tick_that_waited_over_a_minute_is_passed_over_only_with_skip(cron):
    tick = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
    assert plays(cron, "UTC", tick, late=59, missed="skip")
    assert not plays(cron, "UTC", tick, late=61, missed="skip")
    assert plays(cron, "UTC", tick, late=86_400)


@pytest.mark.parametrize(
    "cron, zone, count",
    [
        ("30 2 * * *", "Europe/Berlin", 365),  # Skipped in March, and repeated in October.
        ("30 2 * * *", "America/New_York", 365),
        ("30 1 * * *", "America/New_York", 365),
        ("0 9 L * *", "UTC", 11),
        ("0 9 1 * 1", "Asia/Tokyo", 60),  # Either day will do for cron, where Temporal wants both.
    ],
)
def test_a_cron_trigger_fires_exactly_when_the_loops_own_clock_does(
    server, define, run_id, cron, zone, count
):
    begin = datetime(datetime.now().year + 1, 3, 1, tzinfo=ZoneInfo(zone)).astimezone(UTC)
    end = begin + timedelta(days=365)

    async def firings(client):
        await schedule(client, run_id, "host", define({"cron": cron, "timezone": zone}))
        request = ListScheduleMatchingTimesRequest(
            namespace="default", schedule_id=f"taktio-loop-{run_id}-1", start_time=begin, end_time=end
        )
        return (await client.workflow_service.list_schedule_matching_times(request)).start_time

    fired = [moment.seconds for moment in on_server(server, firings) if plays(cron, zone, moment.seconds)]
    clock, ticks = Clock(Trigger(cron=cron), zone), [begin.timestamp()]
    while (tick := clock.after(ticks[-1])) <= end.timestamp():
        ticks.append(tick)
    assert fired == ticks[1:]
    days = {datetime.fromtimestamp(moment, ZoneInfo(zone)).date() for moment in fired}
    assert len(days) == len(fired) >= count


def test_a_trigger_that_is_removed_loses_its_schedule(server, define, run_id):
    def exists(number):
        id = f"taktio-loop-{run_id}-{number}"
        return server.cli("schedule", "describe", "--schedule-id", id).returncode == 0

    for triggers in ([{"cron": "0 0 1 1 *"}, {"cron": "0 0 1 7 *"}], [{"cron": "0 0 1 7 *"}]):
        path = define(*triggers)
        on_server(server, lambda client, path=path: schedule(client, run_id, "host", path))
    assert exists(1)
    until(lambda: not exists(2))
