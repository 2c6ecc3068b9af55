"""`Loop`, over a backend that does as the test says."""

import asyncio
import gc
import select
import weakref

import pytest

from taktio import Backend, BackendError, Completion, Exec, Loop, Outcome, aio, expr, gather, ops
from tests.support import Echo, caught, pipe, socket_pair


class Scripted(Backend):
    def __init__(self):
        self.tokens, self.cancelled, self.replies, self.closed = [], [], [], False

    def submit(self, token):
        if token.op == Echo("refuse"):
            raise PermissionError
        self.tokens.append(token)

    def poll(self, timeout):
        replies, self.replies = self.replies, []
        if isinstance(replies, Exception):
            raise replies
        return replies

    def cancel(self, token):
        self.cancelled.append(token)
        self.replies.append(Completion(token, error=asyncio.CancelledError()))

    def close(self):
        self.closed = True


@pytest.fixture
def scripted():
    return Scripted()


@pytest.fixture
def loop(scripted):
    with Loop(scripted) as loop:
        yield loop


async def pair():
    return await Echo(1), await Echo(2)


def test_a_pure_program_is_done_at_once_and_never_reported(loop, scripted):
    assert loop.submit(expr.pure(1)).result() == 1
    assert (loop.pending, loop.poll(None), loop.run(), scripted.tokens) == (0, [], [], [])


def test_programs_finish_in_completion_order_and_submit_within_the_same_poll(loop, scripted):
    first, second, longer = loop.submit(Echo()), loop.submit(Echo()), loop.submit(pair())
    assert loop.pending == 3
    with pytest.raises(RuntimeError, match="not finished"):
        first.result()
    scripted.replies = [Completion(token, number) for number, token in enumerate(reversed(scripted.tokens))]
    assert loop.poll() == [second, first] and (first.result(), second.result()) == (2, 1)
    assert loop.pending == 1 and scripted.tokens[3].op == Echo(2)
    scripted.replies = [Completion(scripted.tokens[3], "b")]
    assert loop.run() == [longer] and longer.result() == (0, "b")


def test_a_stale_duplicate_or_foreign_completion_resumes_nothing(loop, scripted):
    with Loop(other := Scripted()) as elsewhere:
        stranger, handle = elsewhere.submit(Echo()), loop.submit(pair())
        stale = scripted.tokens[0]
        scripted.replies = [
            Completion(stale, "a"),
            Completion(stale, "duplicate"),
            Completion(other.tokens[0]),
        ]
        loop.poll()
        scripted.replies = [Completion(stale, "late"), Completion(stale, "more", more=True)]
        assert loop.poll() == [] and not stranger.done() and scripted.tokens[1] is not stale
        scripted.replies = [Completion(scripted.tokens[1], "b")]
        assert loop.poll()[0].result() == handle.result() == ("a", "b")


def test_a_refusal_or_a_failure_touches_one_program(loop, scripted):
    refused, failed, healthy = loop.submit(Echo("refuse")), loop.submit(Echo()), loop.submit(Echo())
    scripted.replies = [
        Completion(scripted.tokens[0], error=OSError()),
        Completion(scripted.tokens[1], "fine"),
    ]
    loop.run()
    assert (type(refused.exception()), type(failed.exception())) == (PermissionError, OSError)
    assert healthy.result() == "fine" and loop.failed is None


def test_would_block_submits_again_and_from_poll_means_idle(loop, scripted):
    handle = loop.submit(Echo())
    scripted.replies = BlockingIOError()
    assert loop.poll() == []
    scripted.replies = [Completion(scripted.tokens[0], error=BlockingIOError())]
    assert scripted.replies[0].outcome is Outcome.WOULD_BLOCK
    while len(scripted.tokens) < 2:
        assert loop.poll() == []
    scripted.replies = [Completion(scripted.tokens[1], "at last")]
    assert loop.poll() == [handle] and handle.result() == "at last"


@pytest.mark.parametrize(
    ("reply", "breach"),
    [
        (lambda token: OSError("gone"), r"poll\(\) raised OSError\('gone'\)"),
        (lambda token: None, "returned NoneType"),
        (lambda token: [token], "in place of a Completion"),
        (lambda token: [Completion(token, more=True)], "more=True"),
        (lambda token: [Completion(token, error=5)], "not an exception"),
    ],
)
def test_a_breach_unwinds_every_program_and_then_fails_the_loop(loop, scripted, reply, breach):
    log = []

    async def program(op):
        try:
            await op
        finally:
            log.append(await caught(ops.Nop()))

    for op in Echo(), Echo(), ops.Sleep(60):
        loop.submit(program(op))
    scripted.replies = reply(scripted.tokens[0])
    for call in loop.poll, loop.run, lambda: loop.submit(pair()), lambda: loop.subscribe(Echo()):
        with pytest.raises(BackendError, match=f"Scripted broke the backend contract.*{breach}") as raised:
            call()
        assert raised.value is loop.failed
    assert log == [loop.failed] * 3 and loop.pending == 0 and scripted.closed


def test_a_breach_fails_exec_even_if_the_program_catches_it():
    class Broken(Scripted):
        def poll(self, timeout):
            raise OSError

        def fileno(self):
            return reader

    with pipe() as (reader, _):
        with pytest.raises(BackendError):
            Exec(caught(Echo()), backend=Broken())
        with pytest.raises(BackendError):
            asyncio.run(aio.Exec(caught(gather(Echo(), ops.Sleep(60))), backend=Broken()))


def test_drain_cancels_unwinds_and_disposes(loop, scripted):
    log = []

    async def program():
        try:
            await Echo()
        finally:
            log.append(await ops.Sleep(0))

    handle, route = loop.submit(program()), loop.subscribe(Echo())
    assert (loop.drain(), loop.drain(), loop.pending) == (2, 0, 0)
    assert handle.cancelled() and route.done() and log == [None] and scripted.cancelled == scripted.tokens
    with pytest.raises(RuntimeError, match="drained"):
        loop.submit(program())


def test_a_route_gives_each_event_in_order_until_its_last(loop, scripted):
    route = loop.subscribe(Echo())
    (token,), hiccup, end = scripted.tokens, KeyError(), OSError()
    assert token.repeats and loop.pending == 1
    scripted.replies = [
        Completion(token, 1, more=True),
        Completion(token, error=hiccup, more=True),
        Completion(token, 2),
    ]
    loop.poll()
    scripted.replies = [
        Completion(scripted.tokens[1], error=end),
        Completion(scripted.tokens[1], 3, more=True),
    ]
    loop.poll()
    assert [(event.value, event.error, event.outcome.name) for event in route.take()] == [
        (1, None, "MORE"),
        (None, hiccup, "MORE"),
        (2, None, "MORE"),
        (None, end, "FAILURE"),
    ]
    assert route.done() and loop.pending == 0 and route.take() == []


def test_cancelling_a_route_is_a_request_made_once(loop, scripted):
    route = loop.subscribe(Echo())
    scripted.replies = [Completion(scripted.tokens[0], "already on its way", more=True)]
    route.cancel()
    route.cancel()
    assert len(scripted.cancelled) == 1 and not route.done()
    loop.poll()
    assert [(event.value, event.more) for event in route.take()] == [
        ("already on its way", True),
        (None, False),
    ]


def test_a_refused_route_ends_alone(loop):
    assert isinstance(loop.subscribe(Echo("refuse")).take()[0].error, PermissionError) and loop.failed is None


def test_results_are_not_kept_alive():
    class Result:
        pass

    with Loop() as loop:
        loop.submit(ops.Call(Result))
        result = weakref.ref(loop.run()[0].result())
        gc.collect()
        assert result() is None


def test_a_foreign_event_loop_can_host_it(backend):
    with Loop() as loop, socket_pair() as (near, far):
        route, ticks = loop.subscribe(ops.Recv(near, 65536)), loop.subscribe(ops.Sleep(0.001), limit=2)
        handle = loop.submit(gather(ops.Sleep(0.02), ops.Call(far.send, b"x"), ops.Call(int)))
        while loop.pending > 2:
            select.select([loop.fileno()], [], [], loop.patience())
            loop.poll()
        far.close()
        while not route.done():
            loop.poll(None)
        assert handle.result() == [None, 1, 0] and 1 <= len(ticks.take()) <= 2
        assert [(event.value, event.outcome) for event in route.take()] == [
            (b"x", Outcome.MORE),
            (b"", Outcome.DONE),
        ]


def test_poll_takes_any_timeout(backend):
    with Loop() as loop:
        handle = loop.submit(ops.Sleep(0.02))
        while not handle.done():
            loop.poll(-1)
        loop.submit(ops.Call(int))
        while loop.pending:
            loop.poll(float("inf"))
        assert loop.failed is None
