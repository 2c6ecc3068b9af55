"""What must hold wherever a durable program runs. Subclass `Cases`, and supply a `runs` fixture with:

    runs.run(function, *args, budget=None)   start or resume the one run; its result, or its RunHalted
    runs.survive(function, *args, ...)       the same, for a program that kills the process it is in
    runs.approve(id, ...), runs.deny(id, ...), runs.resolve(value= | error= | retry=)

The programs are importable, take plain arguments, and leave their effects in a folder.
"""

import os
import signal
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from urllib.error import URLError

import pytest

import taktio
from taktio import ops
from taktio.agents import Ask, Provider, RateLimited, Reply, Usage
from taktio.durable import (
    Approval,
    Budget,
    BudgetExceeded,
    OutcomeUnknown,
    Parked,
    Random,
    Retry,
    Stopped,
    Unrecordable,
    idempotency_key,
    step,
)


def note(folder, text):
    with open(Path(folder, "effects"), "a") as file:
        file.write(f"{text}\n")
    return text


def effects(folder):
    path = Path(folder, "effects")
    return path.read_text().splitlines() if path.exists() else []


def die_once(folder):
    marker = Path(folder, "died")
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def charge_and_die(folder):
    note(folder, idempotency_key())
    die_once(folder)
    return "charged"


class Priced(Provider):
    """Each reply costs 100 tokens and ten cents."""

    def __init__(self, folder):
        self.folder = folder

    async def reply(self, ask):
        note(self.folder, "ask")
        return Reply("more", usage=Usage(60, 40), cost=0.1)


@dataclass(frozen=True)
class Invoice:
    number: int
    lines: tuple[str, ...]


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


def decline():
    raise Declined(code=51)


async def typed(folder):
    invoice = await step(Invoice, 7, ("a", "b"))
    try:
        await step(decline)
    except Declined as error:
        declined = error.code, str(error)
    try:
        await ops.ReadFile(f"{folder}/absent")
    except FileNotFoundError as error:
        missing = error.filename
    await Approval("Go on?")
    return invoice, declined, missing


async def draws(folder):
    drawn = await ops.Now(), await ops.Now(monotonic=True), await Random()
    await step(note, folder, repr(drawn))
    await Approval("Go on?")
    return repr(drawn)


async def three_rounds(folder):
    for _ in range(3):
        await step(note, folder, "sent")
        await Approval("Again?", id="again")


async def two_approvals():
    answers = await taktio.gather(Approval("Left?", id="left"), Approval("Right?", id="right"))
    return [(answer.approved, answer.by, answer.note, answer.value) for answer in answers]


async def expiring():
    answer = await Approval("Quick?", timeout=0)
    return bool(answer), answer.expired


async def after(folder, name, earlier):
    while earlier and earlier not in effects(folder):
        await ops.Sleep(0.005)
    return name


async def concurrent(folder):
    order = []

    async def branch(name, earlier):
        order.append(await step(after, folder, name, earlier))
        await step(note, folder, name)

    await taktio.gather(branch("a", "b"), branch("b", "c"), branch("c", None))
    winner = await taktio.race(step(after, folder, "slow", "never"), step(after, folder, "quick", None))
    try:
        async with taktio.timeout(0.02):
            await step(after, folder, "late", "never")
    except TimeoutError:
        order.append("timed out")
    await Approval("Go on?")
    return order, winner


async def unsafe(folder):
    try:
        await step(note, folder, "before")
        return await step(charge_and_die, folder)
    finally:
        await step(note, folder, "finally")


async def safe(folder):
    await step(note, folder, "before")
    return await step(charge_and_die, folder, idempotent=True)


async def reconciling(folder):
    try:
        return await step(charge_and_die, folder)
    except OutcomeUnknown as unknown:
        return "found" if unknown.key in await step(effects, folder, idempotent=True) else "lost"


async def guarded(folder):
    try:
        return bool(await Approval("Go on?"))
    finally:
        await step(note, folder, "finally")


async def endless(folder):
    while True:
        try:
            await Retry(on=Exception, base=0).run(step(note, folder, "turn"))
        except Exception:
            await step(note, folder, "caught")


async def sub_agent(folder):
    for turn in range(9):
        await Ask(Priced(folder), "Work")
        if turn == 2:
            die_once(folder)


async def delegating(folder):
    await step(sub_agent, folder, idempotent=True)


def flaky(folder):
    note(folder, idempotency_key())
    if len(effects(folder)) < 3:
        raise RateLimited("slow down", retry_after=0.02)
    return "through"


async def retrying(folder):
    start = await ops.Now()
    return await Retry(base=0).run(step(flaky, folder)), await ops.Now() - start


async def raw():
    try:
        await ops.Open(os.devnull)
    except Unrecordable as refusal:
        return str(refusal)


tenant = ContextVar("tenant", default="nobody")


async def tenant_in_a_task():
    return tenant.get()


async def as_tenant(name):
    tenant.set(name)
    return await step(tenant_in_a_task), await step(lambda: tenant.get())


async def tenants():
    return await taktio.gather(as_tenant("a"), as_tenant("b")), await step(tenant_in_a_task)


def download():
    raise URLError("no route") from ConnectionRefusedError(111, "refused")


async def downloading():
    try:
        await step(download)
    except URLError as error:
        await Approval("Go on?")
        return error.reason, error.__cause__.errno


async def heedless(folder, timeout):
    await taktio.gather(Approval("Drop it?", timeout=timeout), ops.Now())
    await taktio.gather(step(note, folder, "dropped"))


class Unpriced(Priced):
    async def reply(self, ask):
        note(self.folder, "ask")
        return Reply("more", usage=Usage(60, 40))


async def unpriced(folder, in_a_step=False):
    if in_a_step:
        return await step(unpriced, folder)
    return [(await Ask(Unpriced(folder), f"Question {number}")).text for number in range(3)]


class Cases:
    @pytest.fixture
    def folder(self, tmp_path):
        return str(tmp_path)

    def test_results_and_errors_come_back_as_their_types(self, runs, folder):
        with pytest.raises(Parked):
            runs.run(typed, folder)
        Path(folder, "absent").touch()
        runs.approve(None)
        expected = Invoice(7, ("a", "b")), (51, "declined with 51"), f"{folder}/absent"
        assert runs.run(typed, folder) == runs.run(typed, folder) == expected

    def test_time_and_randomness_replay(self, runs, folder):
        with pytest.raises(Parked):
            runs.run(draws, folder)
        runs.approve(None)
        assert [runs.run(draws, folder)] == effects(folder)

    def test_a_loop_over_an_effect_and_an_approval_does_the_effect_each_time(self, runs, folder):
        for done in (1, 2, 3):
            with pytest.raises(Parked):
                runs.run(three_rounds, folder)
            assert effects(folder) == ["sent"] * done
            runs.approve("again")
        runs.run(three_rounds, folder)
        assert effects(folder) == ["sent"] * 3

    def test_parallel_approvals_answered_in_reverse_reach_their_askers(self, runs):
        with pytest.raises(Parked) as parked:
            runs.run(two_approvals)
        assert [(wait.id, wait.text) for wait in parked.value.waiting] == [
            ("left", "Left?"),
            ("right", "Right?"),
        ]
        runs.deny("right", by="ops", note="not today")
        runs.approve("left", by="lead", value={"limit": 5})
        assert runs.run(two_approvals) == [
            (True, "lead", "", {"limit": 5}),
            (False, "ops", "not today", None),
        ]

    def test_an_approval_past_its_deadline_is_a_no(self, runs):
        try:
            outcome = runs.run(expiring)
        except Parked:
            outcome = runs.run(expiring)
        assert outcome == (False, True)

    def test_branches_replay_in_the_recorded_order_with_the_recorded_winner(self, runs, folder):
        with pytest.raises(Parked):
            runs.run(concurrent, folder)
        note(folder, "never")  # Performed afresh, every branch would now finish at once.
        runs.approve(None)
        assert runs.run(concurrent, folder) == (["c", "b", "a", "timed out"], "quick")
        assert effects(folder) == ["c", "b", "a", "never"]

    def test_a_kill_between_an_unsafe_effect_and_its_record_parks_the_run(self, runs, folder):
        with pytest.raises(Parked) as parked:
            runs.survive(unsafe, folder)
        (wait,) = parked.value.waiting
        assert (wait.kind, wait.text) == ("unknown", "charge_and_die")
        assert effects(folder) == ["before", wait.key]
        runs.resolve(value="seen at the bank")
        assert runs.run(unsafe, folder) == "seen at the bank"
        assert effects(folder) == ["before", wait.key, "finally"]

    def test_an_unknown_outcome_may_be_settled_as_a_failure(self, runs, folder):
        with pytest.raises(Parked):
            runs.survive(unsafe, folder)
        runs.resolve(error=Declined(code=5))
        with pytest.raises(Declined, match="with 5"):
            runs.run(unsafe, folder)

    def test_an_unknown_outcome_may_be_tried_again_under_the_same_key(self, runs, folder):
        with pytest.raises(Parked) as parked:
            runs.survive(unsafe, folder)
        runs.resolve(retry=True)
        assert runs.run(unsafe, folder) == "charged"
        assert effects(folder) == ["before", *[parked.value.waiting[0].key] * 2, "finally"]

    def test_an_idempotent_effect_runs_again_under_the_same_key(self, runs, folder):
        assert runs.survive(safe, folder) == "charged"
        before, first, second = effects(folder)
        assert (before, first) == ("before", second)

    def test_a_program_may_reconcile_an_unknown_outcome(self, runs, folder):
        assert runs.survive(reconciling, folder) == "found"
        assert len(effects(folder)) == 1

    def test_parking_performs_no_clean_up(self, runs, folder):
        with pytest.raises(Parked):
            runs.run(guarded, folder)
        assert effects(folder) == []
        runs.deny(None)
        assert runs.run(guarded, folder) is False
        assert effects(folder) == ["finally"]

    def test_an_exceeded_budget_stops_the_run_once_and_for_good(self, runs, folder):
        for _ in range(2):
            with pytest.raises(BudgetExceeded, match="steps=4") as exceeded:
                runs.run(endless, folder, budget=Budget(steps=4))
            assert exceeded.value.limit == "steps"
        assert effects(folder) == ["turn"] * 4

    def test_what_a_sub_agent_spent_before_a_kill_counts_against_the_parent(self, runs, folder):
        with pytest.raises(BudgetExceeded, match=r"cost=0\.5"):
            runs.survive(delegating, folder, budget=Budget(cost=0.5))
        assert effects(folder) == ["ask"] * 5

    def test_retries_honour_the_retry_time_and_keep_their_key(self, runs, folder):
        result, seconds = runs.run(retrying, folder)
        assert result == "through" and seconds >= 0.039
        assert len(effects(folder)) == 3 and len(set(effects(folder))) == 1

    def test_raw_descriptors_are_refused_with_advice(self, runs):
        assert "durable.step" in runs.run(raw)

    def test_steps_see_the_context_of_their_branch(self, runs):
        branches, main = runs.run(tenants)
        assert (list(branches), main) == ([("a", "a"), ("b", "b")], "nobody")

    def test_an_error_keeps_its_class_and_its_cause(self, runs):
        with pytest.raises(Parked):
            runs.run(downloading)
        runs.approve(None)
        assert runs.run(downloading) == ("no route", 111)

    def test_a_denial_that_is_never_looked_at_stops_the_run(self, runs, folder):
        with pytest.raises(Parked):
            runs.run(heedless, folder, None)
        runs.deny(None, by="ops")
        with pytest.raises(Stopped, match="before note: Approval was denied by ops"):
            runs.run(heedless, folder, None)
        assert effects(folder) == []

    def test_so_does_an_expiry(self, runs, folder):
        with pytest.raises(Stopped, match="expired"):
            runs.run(heedless, folder, 0)
        assert effects(folder) == []

    @pytest.mark.parametrize("in_a_step", [False, True])
    def test_a_cost_cap_stops_at_the_first_call_with_no_price(self, runs, folder, in_a_step):
        with pytest.raises(BudgetExceeded, match=r"price is unknown.*Prices"):
            runs.run(unpriced, folder, in_a_step, budget=Budget(cost=50.0))
        assert effects(folder) == ["ask"]

    def test_the_default_cap_needs_no_price(self, runs, folder):
        assert runs.run(unpriced, folder, budget=Budget(steps=9)) == ["more"] * 3
