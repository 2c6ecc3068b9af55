"""The proactor: a scheduler whose operations go to a backend.

One tick reaps, then runs. What the programs ask for meanwhile reaches the kernel together, in the
next poll. Timers expire after completions, so an operation that has finished beats its timeout.
"""

from __future__ import annotations

from asyncio import CancelledError
from math import inf
from typing import Any, cast

from taktio.core.backend import Backend, BackendError, Completion, Outcome
from taktio.core.inline import put
from taktio.core.scheduler import Scheduler, TaskToken
from taktio.core.timers import Now, Sleep, Timers
from taktio.core.token import Token

_RETRY_SECONDS = 0.0005
LONGEST_WAIT_SECONDS = 86400.0  # Longer ones overflow some system calls.
_NOWHERE, _TIMED = -1, -2  # Values of `Token.index` for a token that no backend has.


class Table:
    """Things in flight. `add` and `remove` neither hash nor allocate.

    Slots are taken in rotation, and at most half are full, so a free one is always near.
    """

    def __init__(self) -> None:
        self.slots: list[Any] = [None] * 64
        self.mask = 63
        self.cursor = 0
        self.live = 0

    def add(self, item: object) -> int:
        if 2 * self.live > self.mask:
            self._grow()
        slot = self.cursor & self.mask
        while self.slots[slot] is not None:
            slot = (slot + 1) & self.mask
        put(self.slots, slot, item)
        self.cursor = slot + 1
        self.live += 1
        return slot

    def _grow(self) -> None:
        self.slots.extend([None] * len(self.slots))
        self.mask = len(self.slots) - 1

    def remove(self, slot: int) -> None:
        put(self.slots, slot, None)
        self.live -= 1

    def items(self) -> list[Any]:
        return [item for item in self.slots if item is not None]


class Proactor(Scheduler):
    def __init__(self, backend: Backend) -> None:
        Scheduler.__init__(self)
        self.backend = backend
        self.failed: BaseException | None = None
        self._in_flight = Table()
        self._timers = Timers()

    def io_loop(self) -> Proactor:
        return self

    def begin(self, token: Token) -> None:
        token.owner = self
        if self.failed is None and type(token.op) is not Sleep and type(token.op) is not Now:
            self._submit(token)
        else:
            self._begin_unsubmitted(token)

    def _begin_unsubmitted(self, token: Token) -> None:
        if self.failed is not None:
            token.settle(None, self.failed)
        elif type(token.op) is Sleep:
            self._set_timer(token, cast(Sleep, token.op).seconds)
        else:
            token.settle(
                self.backend.monotonic() if cast(Now, token.op).monotonic else self.backend.time(), None
            )

    def withdraw(self, token: Token) -> None:
        if token.index == _TIMED:
            token.index = _NOWHERE
            token.settle(None, CancelledError())
            self._timers.dropped()
        elif token.index >= 0 and not token.withdrawn:
            token.withdrawn = True
            try:
                self.backend.cancel(token)
            except Exception as error:
                self._fail(f"cancel() raised {error!r}", error)

    def outstanding(self) -> list[Token]:
        """Every token that waits on the backend or the clock."""
        return self._in_flight.items() + [entry[2] for entry in self._timers.heap if not entry[2].settled]

    def stalled(self) -> bool:
        """Whether no tick could ever do anything."""
        return not (self.ready or self._in_flight.live or self._timers.live)

    def patience(self) -> float | None:
        """How long a host may wait on the backend's descriptor before the next tick."""
        if self.failed is not None:
            return 0 if self.ready else None
        return self._shorten(self.backend.patience())

    def tick(self, timeout: float | None) -> None:
        self.collect(timeout)
        self.run_ready()

    def collect(self, timeout: float | None) -> None:
        """The first half of a tick: submit, wait, and make ready whatever has completed or expired."""
        if self.failed is None:
            self._reap(self._shorten(timeout))
            if self._timers.live:
                self._expire(self.backend.monotonic())

    def _shorten(self, timeout: float | None) -> float | None:
        if self.ready:
            return 0
        if self._timers.live:
            deadline = self._timers.earliest()
            if deadline != inf:
                left = min(max(0.0, deadline - self.backend.monotonic()), LONGEST_WAIT_SECONDS)
                if timeout is None or left < timeout:
                    return left
        return timeout

    def _set_timer(self, token: Token, seconds: float) -> None:
        token.index = _TIMED
        self._timers.add(self.backend.monotonic() + seconds, token)

    def _expire(self, now: float) -> None:
        while True:
            token = self._timers.pop_due(now)
            if token is None:
                return
            token.index = _NOWHERE
            if type(token.op) is Sleep:
                token.settle(None, None)
            else:
                self._submit(token)

    def _submit(self, token: Token) -> None:
        try:
            self.backend.submit(token)
        except Exception as refusal:
            token.settle(None, refusal)
        else:
            token.index = self._in_flight.add(token)

    def _reap(self, timeout: float | None) -> None:
        try:
            completions = self.backend._poll_for(self, timeout)
        except BlockingIOError:
            return
        except Exception as error:
            if not self.backend._raised_itself(error):
                raise
            self._fail(f"poll() raised {error!r}", error)
            return
        if type(completions) is not list:
            self._fail(f"poll() returned {type(completions).__name__}, not a list", None)
            return
        for item in completions:
            if not isinstance(item, Completion):
                self._fail(f"poll() returned a {type(item).__name__} in place of a Completion", None)
            if self.failed is not None:
                return
            completion = cast(Completion, item)
            if completion.token.owner is self and completion.token.index >= 0:  # Not stale, nor another's.
                self._complete(completion)

    def _complete(self, completion: Completion) -> None:
        token, error = completion.token, completion.error
        if error is None and not completion.more and not token.settled:
            self._succeed(token, completion.value)
        elif error is not None and not isinstance(error, BaseException):
            self._fail(f"a completion's error was {type(error).__name__}, not an exception", None)
        elif not completion.more:
            withdrawn = token.withdrawn
            self._retire(token)
            if error is None:  # Its waiter has been turned away already.
                token.op.undo(completion.value)
            elif completion.outcome is not Outcome.WOULD_BLOCK:
                token.settle(completion.value, error)
            elif withdrawn:
                token.settle(None, CancelledError())
            else:
                self._set_timer(token, _RETRY_SECONDS)
        elif token.repeats:
            token._progress(completion.value, error)
        else:
            self._fail(f"a completion had more=True for {token.op!r}, which completes once", None)

    def _succeed(self, token: Token, value: object) -> None:
        self._retire(token)
        if token.settled or token.cancellation is not None:
            token.settle(value, None)
        else:  # `settle`, for the commonest case.
            token.settled = True
            token.value = value
            if type(token) is TaskToken:
                self.ready.append(token)
            else:
                token._wake()

    def _retire(self, token: Token) -> None:
        self._in_flight.remove(token.index)
        token.index = _NOWHERE
        token.withdrawn = False

    def _fail(self, breach: str, cause: Exception | None) -> None:
        """Give up on the backend. Every wait, present and future, ends with the same error."""
        self.failed = BackendError(f"{type(self.backend).__name__} broke the backend contract: {breach}")
        self.failed.__cause__ = cause
        try:
            self.backend.close()
        except Exception as error:
            self.failed.add_note(f"close() then raised {error!r}")
        tokens = self.outstanding()
        self._in_flight, self._timers = Table(), Timers()
        for token in tokens:
            token.index = _NOWHERE
            token.settle(None, self.failed)
