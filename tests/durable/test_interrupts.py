"""Ctrl-C that lands in a program's own code, where it will not land on replay."""

import signal
import sys
from contextlib import suppress

import pydantic
import pytest

from taktio import Exec, TaskGroup, gather, ops, shield, timeout
from taktio.durable import step
from taktio.durable.sqlite import tables
from tests.conftest import HOSTS
from tests.support import signal_at_call


async def plainly(strike, tidy):
    try:
        strike()
    finally:
        await tidy()


async def shielded(strike, tidy):
    try:
        strike()
    finally:
        await shield(tidy())


async def after_another_error(strike, tidy):
    try:
        strike()
    finally:
        try:
            raise ValueError
        except ValueError:
            await tidy()


async def under_a_timeout(strike, tidy):
    async with timeout(60):
        await ops.Now()
        strike()
    await tidy()


async def beside_a_sibling(strike, tidy):
    async def sibling():
        try:
            await ops.Sleep(0.03)
        finally:
            await tidy()

    async def struck():
        await ops.Now()
        strike()

    await gather(sibling(), struck())


async def in_a_task_group(strike, tidy):
    async with TaskGroup() as group:
        group.create_task(ops.Sleep(0.03))
        await ops.Now()
        strike()
    await tidy()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(
    "shape", [plainly, shielded, after_another_error, under_a_timeout, beside_a_sibling, in_a_task_group]
)
def test_what_an_interrupted_program_does_on_its_way_out_is_not_history(store, shape, kind):
    effects = []
    strikes = [sys.exit if kind is SystemExit else lambda: signal.raise_signal(signal.SIGINT)]

    async def program():
        await step(effects.append, "first")
        await shape(lambda: strikes and strikes.pop()(), lambda: step(effects.append, "tidy"))
        await step(effects.append, "last")

    with pytest.raises(kind):
        Exec(store.run("r", program))
    assert effects == ["first"]
    assert store.status("r").status == "interrupted"
    assert "cancelled" not in [info.outcome for info in store.history("r")]
    Exec(store.run("r", program))
    assert effects == ["first", "tidy", "last"]


def test_a_run_may_be_started_while_its_caller_handles_ctrl_c(store):
    async def program():
        with suppress(ValueError):
            await step(int, "x")
        return await gather(step(abs, -1))

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert Exec(store.run("r", program)) == [1]


def test_an_exit_that_strikes_a_commit_is_still_an_exit(store, monkeypatch):
    """A host cannot hold every signal's exception: not the third, nor one that finds nothing in flight."""
    effects, save = [], tables.save

    def struck(db, rows):
        monkeypatch.setattr(tables, "save", save)
        sys.exit(3)

    async def spoil():
        monkeypatch.setattr(tables, "save", struck)

    async def program():
        await step(spoil)
        await step(effects.append, "last")

    with pytest.raises(SystemExit):
        Exec(store.run("r", program))
    assert effects == []
    Exec(store.run("r", program))
    assert effects == ["last"]


class Receipt(pydantic.BaseModel):
    def __getstate__(self):
        sys.exit(3)


def test_so_is_one_that_strikes_in_a_results_own_code_as_it_is_recorded(store, host):
    effects = []

    async def pay():
        return Receipt()

    async def program():
        await step(pay)
        await step(effects.append, "last")

    with pytest.raises(SystemExit):
        host(store.run("r", program))
    assert effects == []


@pytest.mark.parametrize("package", ["taktio.", "taktio._guard", "trio"])
@pytest.mark.slow
def test_an_exit_ends_a_run_under_trio_wherever_it_lands(store, package):
    async def work(count):
        if count is not None:
            signal_at_call(count, package)

    async def program(count):
        await step(work, count, idempotent=True)
        while True:
            await step(work, None, idempotent=True)

    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        for count in range(0, 200, 7):
            with pytest.raises(SystemExit):
                HOSTS["trio"](store.run(f"r{count}", program, count))
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, previous)
