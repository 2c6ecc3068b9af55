from dataclasses import dataclass

import pytest

from taktio import (
    Done,
    ExecError,
    Left,
    Loop,
    More,
    Outcome,
    Right,
    advance,
    expr,
    gather,
    handle,
    ops,
    race,
    step,
    step_error,
    timeout,
)
from taktio.core.dispatch import handlers_for
from taktio.core.lowlevel import Stepper
from tests.support import Echo, echoing


async def pair():
    return await Echo(1), await Echo(2)


def operations(state):
    seen = []
    while not isinstance(state, Done):
        seen.append(state.operation)
        state = state.resume(getattr(state.operation, "value", None))
    return seen, state.value


def test_step_stops_at_the_first_effect_without_performing_it(tmp_path):
    assert step(expr.pure(None)) == Done(None)
    write = ops.WriteFile(tmp_path / "file", b"")
    suspension = step(write)
    assert suspension.operation is suspension.operation is write
    assert suspension.resume("answer") == Done("answer")
    assert not list(tmp_path.iterdir())


def test_a_suspension_is_spent_once_even_if_the_program_then_raises():
    first = step(pair())
    second = first.resume("a")
    assert second is not first and first.spent and not second.spent
    with pytest.raises(KeyError):
        second.throw(KeyError())
    for spent in first, second:
        with pytest.raises(RuntimeError, match="already"):
            spent.resume("again")
        with pytest.raises(RuntimeError, match="already"):
            advance(spent, lambda op: pytest.fail("the effect was repeated"))


def test_discard_unwinds_and_hands_out_the_effects_of_finally():
    async def program():
        try:
            await Echo("work")
        finally:
            await Echo("clean up")

    suspension = step(program())
    assert operations(suspension.discard()) == ([Echo("clean up")], None)
    assert suspension.discard() == Done(None)
    with pytest.raises(RuntimeError):
        suspension.resume()


def test_the_effects_of_children_are_stepped_and_time_passes_last():
    async def program():
        async with timeout(60):
            values = await gather(pair(), handle(Echo(3), {Echo: lambda op: Echo(-op.value)}))
        await race(ops.Sleep(9), ops.Sleep(4))
        return values

    seen, result = operations(step(program()))
    assert result == [(1, 2), -3]
    assert seen[:3] == [Echo(1), Echo(-3), Echo(2)] and [sleep.seconds for sleep in seen[3:]] == [4]


def test_advance_makes_one_attempt_and_keeps_the_suspension_without_progress():
    def raising(error):
        def dispatch(op):
            raise error

        return dispatch

    suspension, failure = step(pair()), OSError()
    assert advance(suspension, raising(BlockingIOError())) == (Outcome.WOULD_BLOCK, suspension, None)
    assert advance(suspension, raising(failure)) == (Outcome.FAILURE, suspension, failure)
    assert isinstance(advance(suspension, lambda op: NotImplemented).error, NotImplementedError)
    outcome, following, _ = advance(suspension, echoing)
    assert outcome is Outcome.DONE and following.operation == Echo(2)
    assert advance(following, lambda op: More("m")) == (Outcome.MORE, Done((1, "m")), None)


def test_anything_with_an_operation_and_a_resume_advances():
    @dataclass
    class Foreign:
        operation: object
        context: str

        def resume(self, value):
            return self.context, value

    assert advance(Foreign(Echo(5), "kept"), echoing).state == ("kept", 5)


def test_stepping_with_errors():
    error = KeyError()
    assert step_error(expr.pure(1)) == Done(Right(1))
    assert step_error(expr.throw(error).catch(lambda _: expr.pure(2))) == Done(Right(2))
    assert advance(step_error(expr.perform(Echo()).then(expr.throw(error))), echoing).state == Done(
        Left(error)
    )


@pytest.mark.parametrize("divisor", [0, 2])
def test_exec_stepping_and_a_loop_agree_on_results_and_failures(divisor):
    def dispatcher(op):
        return op.value / divisor

    state = step_error(pair())
    while not isinstance(state, Done):
        outcome, state, error = advance(state, dispatcher)
        if outcome is Outcome.FAILURE:
            state = state.throw(error)
    with Loop() as loop:
        ran = loop.submit(handle(pair(), handlers_for(dispatcher)))
    looped = Left(ran.exception()) if ran.exception() else Right(ran.result())
    assert repr(state.value) == repr(looped) == repr(ExecError(pair(), dispatcher=dispatcher))


def test_a_stepper_names_the_branch_of_each_operation():
    asked, _ = Stepper(gather(Echo("a"), gather(Echo("b"), Echo("c")))).run()
    assert {token.op.value: token.task.path for token in asked} == {"a": (0,), "b": (1, 0), "c": (1, 1)}
