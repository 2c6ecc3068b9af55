"""Outcomes lost in a crash, beyond the shared cases; and reopening runs that have ended."""

from contextlib import asynccontextmanager, suppress

import pytest

import taktio
from taktio import Exec
from taktio.durable import Approval, NotFound, OutcomeUnknown, Retry, Stopped, step
from tests.durable.cases import charge_and_die, die_once, effects, note
from tests.durable.support import crash, once, park


@asynccontextmanager
async def workspace(folder):
    try:
        yield
    finally:
        await step(note, folder, "clean-up")


async def in_a_context_manager(folder):
    async with workspace(folder):
        await step(charge_and_die, folder)


async def in_a_task_group(folder):
    async with workspace(folder), taktio.timeout(600), taktio.TaskGroup() as group:
        group.create_task(step(charge_and_die, folder))


async def past_another_except(folder):
    async with workspace(folder):
        try:
            await Retry(on=Exception).run(step(charge_and_die, folder))
        except KeyError:
            await step(note, folder, "wrong")


@pytest.mark.parametrize("program", [in_a_context_manager, in_a_task_group, past_another_except])
def test_an_uncaught_unknown_outcome_parks_without_cleaning_up(store, folder, program):
    crash(store.run("r", program, folder))
    for _ in range(2):
        (wait,) = park(store.run("r", program, folder)).waiting
    assert effects(folder) == [wait.key] and store.status("r").waiting == (wait,)
    assert store.resolve("r", wait.step, value=None, by="ops") == wait
    assert store.status("r").status == "ready"
    Exec(store.run("r", program, folder))
    assert effects(folder) == [wait.key, "clean-up"]
    assert store.history("r")[wait.step - 1].answer.by == "ops"


def test_one_caught_beyond_a_clean_up_is_raised(store, folder):
    async def program():
        try:
            await in_a_context_manager(folder)
        except OutcomeUnknown:
            return await step(note, folder, "reconciled")

    crash(store.run("r", program))
    assert Exec(store.run("r", program)) == "reconciled"
    assert effects(folder)[1:] == ["clean-up", "reconciled"]


def test_one_raised_again_parks_and_what_other_branches_did_is_not_repeated(store, folder):
    async def program():
        reconciling, mailed = taktio.Event(), taktio.Event()

        async def pay():
            try:
                return await step(charge_and_die, folder)
            except OutcomeUnknown:
                reconciling.set()
                await mailed.wait()
                await step(note, folder, "looked in vain")
                raise
            finally:
                reconciling.set()

        async def mail():
            await reconciling.wait()
            sent = await step(note, folder, "mail")
            mailed.set()
            return sent

        return await taktio.gather(pay(), mail())

    crash(store.run("r", program))
    for _ in range(2):
        assert park(store.run("r", program)).waiting[0].kind == "unknown"
    store.resolve("r", value="paid")
    assert Exec(store.run("r", program)) == ["paid", "mail"]
    assert effects(folder)[1:] == ["mail", "looked in vain"]
    assert store.status("r").steps == 3


def test_a_timeout_that_passes_meanwhile_does_not_hide_an_unknown_outcome(store, folder):
    async def program():
        async with taktio.timeout(600):
            await step(charge_and_die, folder)

    crash(store.run("r", program))
    store._database.write(lambda db: db.execute("UPDATE steps SET due = 0 WHERE kind = 'sleep'"))
    for _ in range(2):
        assert park(store.run("r", program)).waiting[0].kind == "unknown"


def test_reopening_does_not_repeat_an_effect_whose_outcome_is_unknown(store, folder):
    async def program():
        try:
            await step(charge_and_die, folder)
        except OutcomeUnknown as unknown:
            raise RuntimeError("gave up") from unknown

    crash(store.run("r", program))
    with pytest.raises(RuntimeError):
        Exec(store.run("r", program))
    store.reopen("r")
    assert park(store.run("r", program)).waiting[0].kind == "unknown" and len(effects(folder)) == 1


def test_reopening_a_parent_reopens_the_child_that_failed_it(store, tmp_path):
    program = store.run("parent", lambda: store.run("child", taktio.ops.ReadFile, tmp_path / "late"))
    with pytest.raises(FileNotFoundError):
        Exec(program)
    (tmp_path / "late").write_bytes(b"here")
    store.reopen("parent")
    assert Exec(program) == b"here"


def test_leave_to_retry_is_good_for_one_try(store, folder, tmp_path):
    program = store.run("r", step, charge_and_die, folder)
    for tries in (1, 2):
        crash(program)
        park(program)
        assert len(effects(folder)) == tries
        store.resolve("r", retry=True)
        (tmp_path / "died").unlink()
    assert store.history("r")[0].attempt == 2


def test_resolving_takes_one_verdict_and_an_unknown_outcome(store):
    park(store.run("r", Approval, "Go on?"))
    with pytest.raises(TypeError, match="exactly one"):
        store.resolve("r", value=1, retry=True)
    with pytest.raises(NotFound, match="no unknown outcome"):
        store.resolve("r", value=1)


def test_a_failed_run_reopened_repeats_only_the_step_that_failed(store, folder, tmp_path):
    async def program():
        await step(note, folder, "first")
        try:
            return await step((tmp_path / "late").read_text)
        except OSError as error:
            await step(note, folder, "complaint")
            raise RuntimeError("gave up") from error

    with pytest.raises(RuntimeError, match="gave up"):
        Exec(store.run("r", program))
    (tmp_path / "late").write_text("here now")
    store.reopen("r")
    assert Exec(store.run("r", program)) == "here now"
    assert effects(folder) == ["first", "complaint"]
    assert [info.attempt for info in store.history("r")] == [1, 2]
    with pytest.raises(NotFound, match="is done"):
        store.reopen("r")


def test_a_stopped_run_reopened_does_not_repeat_the_effect_that_was_cut_short(store, folder):
    async def slow():
        note(folder, "begun")
        await taktio.ops.Sleep(60)

    async def stopper():
        await once(lambda: effects(folder))
        store.stop("r")

    with pytest.raises(Stopped):
        Exec(taktio.gather(store.run("r", step, slow), stopper()))
    store.reopen("r")
    assert park(store.run("r", step, slow)).waiting[0].kind == "unknown"
    assert effects(folder) == ["begun"]


def test_a_childs_unknown_outcome_is_settled_through_its_parent(store, folder):
    async def parent():
        return await store.run("child", step, die_once, folder)

    crash(store.run("parent", parent))
    assert park(store.run("parent", parent)).waiting[0].run_id == "child"
    store.resolve("parent", value=3)
    assert Exec(store.run("parent", parent)) == 3


@pytest.mark.parametrize("uncaught", [0, 20])
def test_many_open_steps_share_a_few_rehearsals(store, uncaught):
    entered, begun, all_begun = [], [], taktio.Event()

    async def send(number):
        begun.append(number)
        if len(begun) == 20 + uncaught:
            all_begun.set()
        await taktio.Event().wait()

    async def careful(number):
        try:
            await step(send, number, name=f"careful {number}")
        except OutcomeUnknown:
            return number

    async def program():
        entered.append(True)
        return await taktio.gather(*map(careful, range(20)), *[step(send, n) for n in range(uncaught)])

    Exec(taktio.race(store.run("r", program), all_begun.wait()))
    if uncaught:
        assert [wait.text for wait in park(store.run("r", program)).waiting] == ["send"] * 20
    else:
        assert Exec(store.run("r", program)) == list(range(20))
    assert len(entered) <= 5 and len(begun) == 20 + uncaught


def test_one_function_is_rehearsed_apart_for_callers_that_differ(store):
    begun = taktio.Event()

    async def hang():
        begun.set()
        await taktio.Event().wait()

    async def pay(name):
        await taktio.gather(step(hang, name=name))

    async def careful():
        with suppress(OutcomeUnknown):
            await pay("caught")

    async def program():
        await taktio.gather(careful(), pay("uncaught"))

    Exec(taktio.race(store.run("r", program), begun.wait()))
    assert [wait.text for wait in park(store.run("r", program)).waiting] == ["uncaught"]
