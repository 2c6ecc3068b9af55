"""A model call is given another's reply only where that is clearly what it asks for."""

import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from taktio import Exec
from taktio.agents import Ask, Mock
from taktio.durable import Approval, Budget, Diverged, patched, step
from taktio.durable.dates import DATE, is_now
from tests.durable.cases import die_once, effects, note
from tests.durable.support import crash, park


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 0.05)
    monkeypatch.setattr("taktio.durable.run.journal.STRAY_SECONDS", 0.05)


async def within_a_step(function):
    return await step(function, idempotent=True)


async def echo(folder, text, system=""):
    model = Mock(lambda ask: note(folder, f"{ask.system or ''}{ask.messages[0].content}"))
    return (await Ask(model, text, system=system)).text


def batch(folder, items, done, deliver=None):
    """It is idempotent because it skips the items that it has done. It dies after so many."""

    async def work():
        for index, (system, text) in enumerate(items):
            if not (file := Path(folder, str(index))).exists():
                if index == done:
                    die_once(folder)
                reply = await echo(folder, text, system)
                if deliver:
                    await step(deliver, index, reply, idempotent=True)
                file.write_text(reply)

    return work


BATCHES = {
    "days": [("", f"Sum up 2020-03-0{day}") for day in (1, 2, 3)],
    "weekdays": [("", f"Sum up {day}") for day in ("Monday", "Tuesday", "Wednesday")],
    "signs": [("", f"Is x {sign} 5?") for sign in "<>="],
    "customers": [(f"You write to {name}. ", "Say hello") for name in ("Ann", "Bob", "Cy")],
}


@pytest.mark.parametrize("done", [1, 2])
@pytest.mark.parametrize("kind", BATCHES)
def test_an_item_of_a_batch_is_not_given_the_reply_to_another(store, folder, kind, done):
    work = batch(folder, BATCHES[kind], done)
    crash(store.run("r", within_a_step, work))
    Exec(store.run("r", within_a_step, work))
    assert [Path(folder, str(index)).read_text() for index in range(3)] == list(map("".join, BATCHES[kind]))


@pytest.mark.parametrize("kind", BATCHES)
def test_nor_if_steps_follow_each_reply(store, folder, kind):
    work = batch(folder, BATCHES[kind], 2, lambda index, reply: None)
    crash(store.run("r", within_a_step, work))
    Exec(store.run("r", within_a_step, work))
    assert Path(folder, "2").read_text() == "".join(BATCHES[kind][2])


def test_one_record_cannot_tell_that_from_a_deploy_so_no_step_is_given_the_guess(store, folder):
    work = batch(folder, BATCHES["days"], 1, lambda index, reply: note(folder, f"sent {index}"))
    crash(store.run("r", within_a_step, work))
    with pytest.raises(Diverged):
        Exec(store.run("r", within_a_step, work))
    assert "sent 1" not in effects(folder)


def test_the_clock_in_a_prompt_repeats_no_call(store, folder, monkeypatch):
    async def work():
        now = datetime.fromtimestamp(time.time() - 60, UTC)
        replies = [await echo(folder, text, f"It is {now:%A, %d %B %Y, %H:%M:%S}. ") for text in "ab"]
        die_once(folder)
        return replies

    for days, run in enumerate([crash, Exec]):
        monkeypatch.setattr(time, "time", lambda days=days: 1_900_000_000.0 + 90_000 * days)
        replies = run(store.run("r", within_a_step, work, budget=Budget(seconds=None)))
    assert replies == effects(folder)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[
            (text, True)
            for text in ("2031-05-02", "02/05/2031", "may 2nd, 2031", "2 may", "may 2031", "friday")
        ],
        *[(text, True) for text in ("15:04", "14:30:10z", "3:04 pm")],
        *[(text, False) for text in ("2031-05-05", "2031-02-02", "june 2", "may 2030", "monday")],
        *[(text, False) for text in ("14:04", "15:05", "3:04 am")],
    ],
)
def test_which_dates_are_the_clocks(text, expected, monkeypatch):
    monkeypatch.setattr("taktio.durable.dates._ZONES", [UTC])
    assert DATE.fullmatch(text)
    assert is_now(text, datetime(2031, 5, 2, 15, 4, tzinfo=UTC).timestamp()) is expected


def test_requests_that_a_rerun_never_makes_do_not_turn_a_new_run_from_a_patch(store):
    async def work():
        await step(float, time.time(), idempotent=True)
        await Approval("Ship it?")
        return patched("check-stock")

    park(store.run("r", within_a_step, work))
    store.approve("r")
    assert Exec(store.run("r", within_a_step, work)) is True
