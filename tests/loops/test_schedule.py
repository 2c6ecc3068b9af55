from datetime import date, datetime

import pytest

from taktio import Exec, loops, ops, race
from taktio.loops.triggers import clocks
from taktio.testing import SimulatedBackend
from tests.long import loops as long


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("after", "tick"),
    [
        ("2026-03-29T00:00+01:00", "2026-03-29T03:00+02:00"),
        ("2026-03-29T03:00+02:00", "2026-03-30T02:30+02:00"),
        ("2026-10-25T00:00+02:00", "2026-10-25T02:30+02:00"),
        ("2026-10-25T02:30+02:00", "2026-10-26T02:30+01:00"),
        ("2026-10-25T02:10+01:00", "2026-10-26T02:30+01:00"),
    ],
)
def test_half_past_two_comes_once_on_the_days_that_clocks_change(make, after, tick):
    (clock,) = clocks(make(triggers={"cron": "30 2 * * *", "timezone": "Europe/Berlin"}))
    assert clock.after(at(after)) == at(tick)


@pytest.mark.parametrize("cause", ["outage", "overlap"])
@pytest.mark.parametrize(("missed", "hours"), [("once", [1, 3, 4]), ("skip", [1, 4]), ("all", [1, 2, 3, 4])])
def test_missed_ticks(make, missed, hours, cause):
    seen = []

    async def act(attempt):
        await ops.Call(seen.append, int(attempt.item["due"][11:13]))
        await ops.Sleep(2.5 * 3600 if cause == "overlap" and attempt.key == "round-1" else 0)

    triggers = {"cron": "@hourly", "missed": missed}
    loop = make(intake=None, action=act, triggers=triggers, budget={"item": {"time": "9h"}})

    async def live():
        if cause == "outage":
            await race(loops.serve(loop), ops.Sleep(1.5 * 3600))
            await ops.Sleep(2 * 3600)
        await race(loops.serve(loop), ops.Sleep((1 if cause == "outage" else 4.5) * 3600))

    Exec(live(), backend=SimulatedBackend(0))
    assert seen == hours


def test_weeks_of_faults_miss_and_double_nothing():
    assert long.year(days=18, start=date(2026, 10, 15)).startswith("18 rounds")


@pytest.mark.parametrize(("needed", "done", "held"), [(2, 2, False), (9, 3, True)])
def test_rounds_go_on_until_the_goal_holds_or_they_run_out(make, needed, done, held):
    work, notices = [], []
    goal = {"until": lambda: len(work) >= needed, "rounds": 3}
    loop = make(intake=None, action=work.append, triggers=goal, escalation=notices.append)
    Exec(loops.serve(loop))
    assert (len(work), bool(loops.status(loop).held)) == (done, held)
    assert [notice["kind"] for notice in notices] == ["goal"] * held


def test_a_delay_parts_an_items_attempts_and_holds_up_no_other(make):
    seen = []

    async def gate(attempt):
        seen.append((attempt.key, round(await ops.Now() / 60)))
        return attempt.key == "1" or attempt.number == 2

    loop = make(2, gates=gate, triggers={"every": "1w"}, budget={"item": {"delay": "10m"}})
    Exec(race(loops.serve(loop), ops.Sleep(3600)), backend=SimulatedBackend(0, start=0))
    assert seen == [("0", 0), ("1", 0), ("0", 10)]


def test_a_server_that_has_ended_stays_until_its_escalation_is_taken(make):
    notices = []

    def page(notice):
        notices.append(notice)
        if len(notices) < 4:
            raise OSError("the pager is down")

    fields = {"triggers": {"every": "1m"}, "exit": {"on_escalation": True}, "escalation": page}
    loop = make(gates=lambda attempt: False, **fields)
    Exec(loops.serve(loop), backend=SimulatedBackend(0))
    assert loops.status(loop).unsent == 0 and notices == [notices[0]] * 4
    assert notices[0]["item"] == {"id": 0}


def test_a_spent_day_holds_work_until_midnight(make):
    times = []

    async def gate(attempt):
        times.append(await ops.Now())
        return True

    loop = make(3, gates=gate, triggers={"every": "1w"}, budget={"day": {"items": 2}}, exit={"rounds": 1})
    Exec(loops.serve(loop), backend=SimulatedBackend(0, start=at("2026-01-01T22:00Z")))
    assert [time >= at("2026-01-02T00:00Z") for time in times] == [False, False, True]
