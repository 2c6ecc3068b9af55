import errno
from contextlib import suppress

import pytest

from taktio import Completion, Exec, gather, open_backend, ops, timeout
from taktio.testing import SimulatedBackend, check_backend
from taktio.testing.conformance import StrictBackend
from tests.support import caught, socket_pair


def test_each_backend_conforms(backend):
    check_backend(open_backend)


@pytest.mark.parametrize("seed", range(2))
def test_the_simulator_conforms(seed):
    check_backend(lambda: SimulatedBackend(seed))


class Doubling(StrictBackend):
    def poll(self, timeout):
        return super().poll(timeout) * 2


class Deaf(StrictBackend):
    def cancel(self, token):
        pass


class Lossy(StrictBackend):
    def poll(self, timeout):
        completions = super().poll(timeout)
        return [Completion(c.token, c.value[:-1]) if isinstance(c.value, bytes) else c for c in completions]


@pytest.mark.parametrize(
    ("faulty", "group", "complaint"),
    [
        (Doubling, "core", "after that token's last"),
        (Deaf, "pipes", "no last completion"),
        (Lossy, "files", "expected"),
    ],
)
def test_conformance_catches_a_faulty_backend(faulty, group, complaint):
    with pytest.raises(AssertionError, match=f"{group}.*{complaint}"):
        check_backend(lambda: faulty(SimulatedBackend(), seconds=99), only=[group], seconds=5)


def test_an_hour_of_timeouts_takes_a_few_polls():
    async def program():
        start = await ops.Now()
        with socket_pair() as (near, _):
            for _ in range(60):
                with suppress(TimeoutError):
                    async with timeout(60):
                        await ops.Recv(near, 1)
        return await ops.Now() - start

    with SimulatedBackend() as simulated:
        assert Exec(program(), backend=simulated) == pytest.approx(3600, abs=1)
        assert simulated.kernel_entries < 1000


def history(seed, tmp_path):
    events = []

    async def talk(name):
        with socket_pair() as (near, far):
            await ops.Send(far, bytes(500))
            far.close()
            while chunk := await ops.Recv(near, 500):
                events.append((name, len(chunk), await ops.Now()))
        await ops.WriteFile(tmp_path / name, b"data")
        events.append((name, 0, await ops.Now()))

    Exec(gather(*map(talk, "abcd")), backend=SimulatedBackend(seed, short=0.7))
    return events


def test_a_seed_reproduces_the_order_and_the_short_reads(tmp_path):
    histories = [history(seed, tmp_path) for seed in range(6)]
    assert histories == [history(seed, tmp_path) for seed in range(6)]
    assert len({tuple(name for name, _, _ in events) for events in histories}) > 3
    assert all(sum(size for _, size, _ in events) == 2000 and len(events) > 8 for events in histories)


def test_errors_are_injected():
    with socket_pair() as (near, _):
        errors = Exec(
            gather(caught(ops.Send(near, b"x")), caught(ops.ReadFile(__file__))),
            backend=SimulatedBackend(errors=1),
        )
    assert [error.errno for error in errors] == [errno.ECONNRESET, errno.EIO]


def test_the_clock_waits_for_threads_and_children():
    async def program():
        async with timeout(50):
            return (await ops.Run(["sh", "-c", "sleep 0.02; echo ok"])).stdout, await ops.Call(len, "ab")

    assert Exec(program(), backend=SimulatedBackend()) == (b"ok\n", 2)
