"""What counts as the same call of an `as_step` function: across tries, and across a deploy."""

import inspect
from functools import partial

import anyio
import pydantic
import pytest

from taktio import Exec
from taktio.cli import main
from taktio.durable import Approval, Diverged, Retry, as_step, idempotency_key, step
from tests.durable.cases import die_once
from tests.durable.support import crash, park


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("spelling", ["function", "plain", "method", "partial"])
def test_the_tries_at_one_share_their_key_and_their_finished_steps(spelling, is_nested, store):
    keys, refunds = [], []

    def fail_once(order):
        keys.append(idempotency_key())
        if len(keys) == 1:
            raise ConnectionError
        return order

    def plain(order):
        as_step(refunds.append)(order)
        return fail_once(order)

    async def answer(order):
        await step(refunds.append, order)
        return fail_once(order)

    class Desk:
        @as_step
        async def answer(self, order):
            return await answer(order)

    call = {
        "function": (as_step(answer), "A7"),
        "plain": (as_step(plain), "A7"),
        "method": (Desk().answer, "A7"),
        "partial": (partial(as_step(answer), order="A7"),),
    }[spelling]

    async def tries():
        return await Retry(base=0).run(*call)

    async def ticket():
        return await (step(tries) if is_nested else tries())

    assert Exec(store.run("ticket", ticket)) == "A7"
    assert refunds == ["A7"] and keys == [keys[0]] * 2


@pytest.mark.parametrize("default", ["none", pydantic.Field("none")], ids=["plain", "field"])
def test_a_tool_may_gain_a_parameter_with_a_default(default, store):
    refunds = []

    @as_step(name="refund")
    async def old(order):
        refunds.append(order)

    @as_step(name="refund")
    async def new(order, reason=default):
        refunds.append(order)

    def ticket_with(tool, **arguments):
        async def ticket():
            await tool(order="A7", **arguments)
            return bool(await Approval("Close it?"))

        return store.run("ticket", ticket)

    park(ticket_with(old))
    store.approve("ticket")
    with pytest.raises(Diverged):
        Exec(ticket_with(new, reason="broken"))
    assert Exec(ticket_with(new, reason="none"))  # Frameworks pass the defaults too.
    assert refunds == ["A7"]


def test_one_that_was_cut_short_is_named_as_resolve_needs_it(store, folder, capsys):
    async def ticket():
        await step(lambda: as_step(die_once)(folder), idempotent=True)

    crash(store.run("ticket", ticket))
    assert "the unknown outcome of step 1.1 " in str(park(store.run("ticket", ticket)))
    main(["show", "ticket", "--store", store.path])
    assert "Step 1.1 (die_once(folder='/" in capsys.readouterr().out


def test_a_person_is_told_which_call_was_cut_short_but_no_secret(store, folder):
    @as_step
    def refund(order, api_key, header, lines):
        die_once(folder)

    async def ticket():
        await step(lambda: refund("A7", "dummy-one", "Bearer dummy-2-two", ["x"]), idempotent=True)

    crash(store.run("ticket", ticket))
    assert park(store.run("ticket", ticket)).waiting[0].text == "refund(order='A7', header='Bearer [key]')"


def test_nor_a_secret_that_repr_would_escape_or_that_is_named_as_a_header(store, folder, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret := "dummy\\pass'word\"12")

    @as_step
    def log_in(word, **others):
        die_once(folder)

    async def ticket():
        await step(lambda: log_in(secret, **{"x-api-key": "dummy", "pwd": "dummy"}), idempotent=True)

    crash(store.run("ticket", ticket))
    assert park(store.run("ticket", ticket)).waiting[0].text == "log_in(word='[key]')"


def test_step_keeps_the_options_of_a_method_or_a_partial():
    class Shop:
        @as_step(idempotent=True, name="find")
        def look(self, word, limit=1):
            return word * limit

    made = [step(Shop().look, "a"), step(partial(Shop().look, limit=2), "a")]
    assert [(each.idempotent, each.name, Exec(each)) for each in made] == [
        (True, "find", "a"),
        (True, "find", "aa"),
    ]


def test_it_keeps_the_signature_and_the_docstring():
    async def refund(order: str, *, cents: int = 0) -> str:
        """Pay it back."""

    made = as_step(idempotent=True)(refund)
    assert (made.__name__, made.__doc__) == ("refund", "Pay it back.")
    assert inspect.signature(made) == inspect.signature(refund) and inspect.iscoroutinefunction(made)


def test_a_library_that_finds_no_event_loop_in_a_run_is_pointed_to_a_step(store):
    with pytest.raises(Exception, match=r"call other libraries in a durable\.step"):
        Exec(store.run("r", anyio.sleep, 0))
