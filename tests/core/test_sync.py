import pytest

from taktio import (
    Channel,
    ChannelClosed,
    Event,
    Exec,
    Lock,
    Op,
    Semaphore,
    TaskGroup,
    gather,
    handle,
    ops,
    race,
    timeout,
)
from taktio.core.lowlevel import Stepper
from taktio.testing import SimulatedBackend
from tests.support import caught, turns


def test_an_event_wakes_every_waiter(host):
    async def program():
        event = Event()
        async with TaskGroup() as group:
            waiters = [group.create_task(event.wait()) for _ in range(3)]
            await turns(3)
            assert not any(waiter.done() for waiter in waiters)
            event.set()
        await event.wait()
        return event.is_set()

    assert host(program())


def test_a_semaphore_bounds_concurrency(host):
    semaphore, inside, most = Semaphore(3), set(), []

    async def enter(number):
        async with semaphore:
            inside.add(number)
            await turns(5)
            most.append(len(inside))
            inside.remove(number)

    host(gather(*map(enter, range(12))))
    assert max(most) == 3


def test_a_lock_is_fair_and_survives_a_cancelled_heir(host):
    lock, order = Lock(), []

    async def enter(name):
        async with lock:
            order.append(name)

    async def program():
        async with TaskGroup() as group:
            await lock.acquire()
            waiters = []
            for name in "abc":
                waiters.append(group.create_task(enter(name)))
                await turns(3)
            lock.release()
            waiters[0].cancel()  # It has been handed the lock, and has not run yet.

    host(program())
    assert order == ["b", "c"] and not lock.locked()
    with pytest.raises(RuntimeError, match="not held"):
        lock.release()


def test_a_full_channel_holds_the_sender_back_and_close_keeps_the_items(host):
    async def program():
        channel = Channel(2)
        await channel.send(1)
        await channel.send(2)
        async with TaskGroup() as group:
            blocked = group.create_task(caught(channel.send(3)))
            await turns(3)
            assert not blocked.done()
            channel.close()
        assert isinstance(blocked.result(), ChannelClosed)
        return [item async for item in channel]

    assert host(program()) == [1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_a_channel_loses_and_doubles_nothing_under_cancellation(seed):
    channel, sent, received = Channel(2), [], []

    async def send(item):
        await channel.send(item)
        sent.append(item)

    async def produce(first):
        for item in range(first, first + 100):
            await race(send(item), ops.Nop())
            await ops.Nop()

    async def consume():
        while len(sent) > len(received) or not finished.is_set():
            if (item := await race(channel.receive(), ops.Nop())) is not None:
                received.append(item)

    async def producers():
        await gather(produce(0), produce(100), produce(200))
        finished.set()

    finished = Event()
    Exec(gather(producers(), consume(), consume()), backend=SimulatedBackend(seed))
    assert sorted(received) == sorted(sent) and len(sent) > 100


class Instant(Op):
    async def perform(self):
        pass


async def spin(what):
    channel, lock, event = Channel(1), Lock(), Event()
    event.set()
    async with TaskGroup() as group:
        finished = group.create_task(event.wait())
    if what == "closed channel":
        channel.close()
    try:
        while True:
            match what:
                case "channel":
                    await channel.send(1)
                    await channel.receive()
                case "closed channel":
                    await caught(channel.receive())
                case "lock":
                    async with lock:
                        pass
                case "event":
                    await event.wait()
                case "handle":
                    await finished
                case "gather":
                    await gather()
                case "group":
                    async with TaskGroup():
                        pass
                case "operation":
                    await Instant()
                case "handler":
                    await handle(ops.Nop(), {ops.Nop: lambda _: None})
    finally:
        assert not lock.locked()


async def limited(program):
    async with timeout(0.002):
        await program


@pytest.mark.parametrize(
    "what",
    ["channel", "closed channel", "lock", "event", "handle", "gather", "group", "operation", "handler"],
)
def test_a_loop_over_awaits_that_never_wait_can_be_timed_out(host, what):
    assert isinstance(host(caught(limited(spin(what)))), TimeoutError)


def test_so_can_a_loop_over_what_a_dispatcher_answers():
    def dispatcher(op):
        return None if isinstance(op, Instant) else NotImplemented

    assert isinstance(Exec(caught(limited(spin("operation"))), dispatcher=dispatcher), TimeoutError)


def test_no_answer_of_a_handler_is_lost_to_the_timeout(host):
    given, taken = [], []

    async def program():
        while True:
            taken.append(await Instant())

    host(caught(limited(handle(program(), {Instant: lambda _: given.append(None)}))))
    assert given == taken != []


def test_handlers_that_answer_at_once_need_no_loop():
    async def program():
        return sum([await Instant() for _ in range(100)])

    with pytest.raises(StopIteration, match="100"):
        handle(program(), {Instant: lambda _: 1}).send(None)


def test_such_a_loop_lets_the_simulators_clock_run():
    assert isinstance(Exec(caught(limited(spin("lock"))), backend=SimulatedBackend()), TimeoutError)


@pytest.mark.parametrize("shape", ["alone", "in pairs"])
def test_a_stepper_hands_out_the_timeout_of_such_a_loop(shape, monkeypatch):
    async def produce(channel):
        while True:
            await channel.send(1)

    async def consume(channel):
        async for _ in channel:
            pass

    monkeypatch.setattr("taktio.core.stepper._SPINS_MAX", 500)
    program = spin("lock") if shape == "alone" else gather(produce(channel := Channel(1)), consume(channel))
    stepper = Stepper(caught(limited(program)))
    while not stepper.finished:
        for token in stepper.run()[0]:
            assert isinstance(token.op, ops.Sleep)
            token.settle(None, None)
    assert isinstance(stepper.main.result(), TimeoutError)


def test_a_stepper_can_leave_such_a_loop_alone(monkeypatch):
    async def produce(channel):
        for item in range(2000):
            await channel.send(item)
        channel.close()

    async def consume(channel):
        return len([item async for item in channel])

    monkeypatch.setattr("taktio.core.stepper._SPINS_MAX", 500)
    for capacity in 1, 2000:
        stepper = Stepper(gather(produce(channel := Channel(capacity)), consume(channel)), breaks_spins=False)
        assert stepper.run() == ([], []) and stepper.main.result() == [None, 2000]


def test_yielding_keeps_a_channels_order(host):
    async def program():
        channel = Channel(200)
        for item in range(200):
            await channel.send(item)
        channel.close()
        return [item async for item in channel]

    assert host(program()) == list(range(200))
