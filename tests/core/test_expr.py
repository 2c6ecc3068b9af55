import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktio import Exec, ExecError, ExecErrorExpr, ExecExpr, Left, Right, aio, expr, ops, race
from taktio.expr import bracket, perform, pure, reflect, reify, throw
from tests.support import Echo, caught, turns

ERROR = KeyError("thrown")


def observe(program):
    """The outcome of a run, and its effects in order."""
    effects = []
    return ExecError(program, dispatcher=lambda op: effects.append(op.value) or op.value), effects


def echo(value):
    return perform(Echo(value))


numbers = st.integers(0, 9)
exprs = st.recursive(
    numbers.map(pure) | numbers.map(echo) | st.just(throw(ERROR)),
    lambda inner: (
        st.tuples(inner, inner).map(lambda pair: pair[0].then(pair[1]))
        | st.tuples(inner, inner).map(lambda pair: pair[0].catch(lambda _: pair[1]))
    ),
    max_leaves=5,
)
functions = exprs.map(lambda e: lambda x: e.bind(lambda y: echo(x * 10 + y)))


@given(numbers, exprs, exprs, functions, functions)
def test_monad_and_functor_laws(x, m, n, f, g):
    assert observe(pure(x).bind(f)) == observe(f(x))
    assert observe(m.bind(pure)) == observe(m) == observe(m.map(lambda v: v))
    assert observe(m.bind(f).bind(g)) == observe(m.bind(lambda v: f(v).bind(g)))
    assert observe(m.map(float).map(str)) == observe(m.map(lambda v: str(float(v))))
    assert observe(m.map(str)) == observe(m.bind(lambda v: pure(str(v))))
    assert observe(m.then(n)) == observe(m.bind(lambda _: n))
    assert observe(reify(reflect(m))) == observe(m)


def test_building_runs_nothing_and_each_run_repeats_the_effects():
    calls = []
    base = pure(1).map(calls.append).then(echo(2))
    longer = base.then(echo(3))
    assert not calls
    assert observe(longer) == observe(longer) == (Right(3), [2, 3])
    assert observe(base) == (Right(2), [2])


@pytest.mark.slow
def test_a_million_binds_nested_to_the_left():
    chain, increment = pure(0), lambda n: pure(n + 1)
    for _ in range(1_000_000):
        chain = chain.bind(increment)
    assert ExecExpr(chain) == 1_000_000


@pytest.mark.slow
def test_a_million_binds_nested_to_the_right():
    def count(n):
        return pure(n) if n == 1_000_000 else pure(n + 1).bind(count)

    assert ExecExpr(count(0)) == 1_000_000


def test_deep_chains_of_effects_and_catches():
    chain = throw(ERROR)
    for _ in range(50_000):
        chain = perform(ops.Nop()).then(chain).catch(pure, OSError)
    assert ExecErrorExpr(chain) == Left(ERROR)


def test_nothing_runs_after_a_throw():
    assert observe(echo(1).then(throw(ERROR)).then(echo(2))) == (Left(ERROR), [1])
    with pytest.raises(KeyError):
        ExecExpr(throw(ERROR))


def test_catch_matches_by_type_and_may_hold_any_effect():
    other = OSError()
    assert observe(echo(1).catch(lambda _: echo(2))) == (Right(1), [1])
    assert observe(echo(1).then(throw(ERROR)).catch(lambda _: echo(2), KeyError)) == (Right(2), [1, 2])
    assert observe(throw(ERROR).catch(pure, OSError)) == (Left(ERROR), [])
    assert observe(throw(ERROR).catch(lambda _: throw(other))) == (Left(other), [])
    assert (
        ExecExpr(perform(ops.ReadFile("/no/such")).catch(lambda error: pure(type(error))))
        is FileNotFoundError
    )
    assert observe(throw(ERROR).catch(lambda error: echo("cleanup").then(throw(error)))) == (
        Left(ERROR),
        ["cleanup"],
    )


def test_bracket_releases_exactly_once():
    other = OSError()

    def release(resource):
        return echo(("release", resource))

    assert observe(bracket(echo(1), lambda r: echo(r + 1), release)) == (Right(2), [1, 2, ("release", 1)])
    assert observe(bracket(pure(1), lambda r: throw(ERROR), release)) == (Left(ERROR), [("release", 1)])
    assert observe(bracket(pure(0), lambda r: 1 / r, release))[1] == [("release", 0)]
    assert observe(bracket(throw(ERROR), echo, release)) == (Left(ERROR), [])
    assert observe(bracket(pure(1), lambda r: throw(ERROR), lambda r: throw(other))) == (Left(other), [])


def test_bracket_releases_on_cancellation_which_catch_does_not_stop(host):
    log = []
    held = bracket(
        pure(1), lambda _: perform(ops.Sleep(60)), lambda r: perform(ops.Nop()).map(lambda _: log.append(r))
    )
    host(race(held.catch(lambda error: pure(log.append(error))), turns(5)))
    assert log == [1]


def test_all_and_race_are_reusable():
    both = expr.all(perform(ops.Nop()).then(pure(1)), expr.race(perform(ops.Sleep(60)), pure(2)))
    assert ExecExpr(both) == asyncio.run(aio.ExecExpr(both)) == [1, 2]
    assert asyncio.run(aio.ExecErrorExpr(both)) == Right([1, 2])
    assert asyncio.run(aio.ExecError(throw(ERROR))) == Left(ERROR)


def test_a_reified_coroutine_runs_once_and_a_reified_function_again():
    async def program():
        return await Echo(7)

    once, again = reify(program()), reify(program)
    assert observe(once) == observe(again) == observe(reflect(again)) == (Right(7), [7])
    assert "its function" in str(Exec(caught(once)))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ExecExpr(ops.Nop()),
        lambda: ExecExpr(pure(1).bind(str)),
        lambda: pure(1).then(2),
        lambda: pure(1).map(2),
        lambda: pure(1).catch(pure, "KeyError"),
        lambda: perform(1),
        lambda: throw("text"),
        lambda: expr.all([pure(1)]),
    ],
)
def test_mistakes_are_type_errors(mistake):
    with pytest.raises(TypeError):
        mistake()
