"""Any order of submit, complete, cancel, close and drain settles each operation once and loses no byte."""

import socket
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from taktio import Exec, Loop, open_backend, ops
from taktio.testing import SimulatedBackend
from taktio.testing.conformance import StrictBackend

streams = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self, make_backend):
        super().__init__()
        self.backend = StrictBackend(make_backend(), seconds=50)
        self.loop = Loop(self.backend)
        self.pairs = [socket.socketpair() for _ in range(2)]
        self.sent = [b"", b""]
        self.received = [b"", b""]
        self.closed = set()
        self.handles, self.endings, self.reported = [], [], []
        self.drained = False

    def start(self, op, stream=None):
        async def program(number):
            try:
                result = await op
                if stream is not None:
                    self.received[stream] += result
            finally:
                self.endings.append(number)

        if not self.drained:
            self.handles.append(self.loop.submit(program(len(self.handles))))

    @rule(stream=streams, size=st.integers(1, 5))
    def submit_receive(self, stream, size):
        self.start(ops.Recv(self.pairs[stream][0], size), stream)

    @rule(op=st.sampled_from([ops.Nop(), ops.Sleep(0), ops.Sleep(60), ops.Read(-1, 1, 0)]))
    def submit_other(self, op):
        self.start(op)

    @rule(stream=streams, size=st.integers(1, 5))
    def complete(self, stream, size):
        data = bytes((len(self.sent[stream]) + step) % 256 for step in range(size))
        with suppress(ConnectionError):
            self.pairs[stream][1].send(data)
            self.sent[stream] += data

    @precondition(lambda self: self.handles)
    @rule(pick=st.integers(1, 4))
    def cancel(self, pick):
        self.handles[-pick % len(self.handles)].cancel()

    @precondition(lambda self: len(self.handles) > 6)
    @rule(stream=streams)
    def close(self, stream):
        self.closed.add(stream)
        self.start(ops.Close(self.pairs[stream][0]))

    @rule(times=st.integers(1, 3))
    def poll(self, times):
        for _ in range(0 if self.drained else times):
            self.reported += self.loop.poll()

    @precondition(lambda self: len(self.handles) > 10)
    @rule()
    def drain(self):
        assert self.loop.pending == self.loop.drain()
        self.drained = True

    @invariant()
    def each_settles_once_and_in_order(self):
        assert sorted(self.endings) == [number for number, handle in enumerate(self.handles) if handle.done()]
        assert len(set(self.reported)) == len(self.reported)
        assert self.loop.pending == len(self.handles) - len(self.endings)
        assert all(map(bytes.startswith, self.sent, self.received))

    def teardown(self):
        self.loop.drain()
        self.each_settles_once_and_in_order()
        assert (self.loop.pending, self.loop.failed, self.backend.unsettled) == (0, None, set())
        self.backend.close()
        for stream, (near, far) in enumerate(self.pairs):
            far.close()
            if stream not in self.closed:
                while chunk := Exec(ops.Recv(near, 100)):
                    self.received[stream] += chunk
                assert self.received[stream] == self.sent[stream]
            near.close()


QUICK = settings(max_examples=40, stateful_step_count=50)


def test_each_backend(backend):
    run_state_machine_as_test(lambda: Machine(open_backend), settings=QUICK)


@pytest.mark.parametrize("seed", range(2))
def test_the_simulator(seed):
    run_state_machine_as_test(lambda: Machine(lambda: SimulatedBackend(seed)), settings=QUICK)
