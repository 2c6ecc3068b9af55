"""The rules for what happens inside a step: its own steps, model calls, tools, approvals and child runs.

Code inside a step may have effects of its own, so an outcome is kept before that code is given it, and an
unsafe effect's intent before it starts. An outcome need not be synced until the next effect that is not a
model call: a power cut before then is like one that struck a moment earlier.

A framework's stack cannot be kept while a person thinks. So a request that needs a person waits until nothing
recorded is in flight, and then the whole step is cancelled, which no `except Exception` can hide. After the
answer the step runs again, and its records bring it back to the same place.

Requests come from any task or thread. Each rule is one coroutine, which never suspends if it is `blocking`.
"""

from __future__ import annotations

import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextvars import ContextVar
from threading import RLock, get_ident
from typing import Any, NoReturn, Protocol, TypeVar
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace

from taktio import Op, ops
from taktio._guard import redact
from taktio._interception import INTERCEPTOR
from taktio.core.lowlevel import ROOT_HANDLERS, Bound, called, unsuspended
from taktio.durable.budget import FRAMES, LONE_METERING, Meter
from taktio.durable.callers import Callers
from taktio.durable.codec import Codec
from taktio.durable.denials import DENIALS, Denial, given_to, ignored
from taktio.durable.describe import Description, describe, shown_arguments, spent_by
from taktio.durable.errors import Diverged, OutcomeUnknown, Parked, ResultLost, diverged, is_expected, related
from taktio.durable.operations import KEY, SCOPE, CannotPark, Key
from taktio.durable.records import AnswerRecord
from taktio.durable.retry import SERIES, Series
from taktio.durable.run.blame import Failures
from taktio.durable.run.machine import MENDABLE
from taktio.durable.run.recall import LARGE_BYTES, MODEL_CALLS, STORED, NestedRecord, Recall
from taktio.durable.threads import carry_steps_into_threads
from taktio.durable.wording import Wording, wording_of_ask
from taktio.ops.lowlevel import FileCall, Start

# How long nothing may move inside a step before it is taken that no other request is on its way.
PARK_SECONDS = 0.1
GUESS_SECONDS = 1.0
REWORD_SECONDS = 0.05  # Once one guess has shown that the prompts have changed.
STRAY_SECONDS = 3.0
_TICK_SECONDS = 0.025
_TIMEOUT_MARGIN_SECONDS = 1.0

FAILURES = CannotPark, ResultLost
_ADVICE = (
    "restore the code that began the run. If that has not changed, the step reads something that has, such "
    "as the clock, a random id, or an agent's session or checkpointer: read that in a step of its own. "
    "Under a new id, the run would repeat its finished effects"
)

# The record whose result a task was last given. It tells apart the equal requests of parallel branches.
_FOLLOWS: ContextVar[int] = ContextVar("taktio.durable.follows", default=0)
# When the last approval that a task came through was answered.
_ANSWERED: ContextVar[float] = ContextVar("taktio.durable.answered", default=0.0)

T = TypeVar("T")
Proceed = Callable[[Any], Awaitable[Any]]


class StepHost(Meter, Protocol):
    """What keeps one start of a step. All but `keep` may be called from any thread."""

    thread: int  # The one that runs the step.

    @property
    def is_paused(self) -> bool:
        """Whether its server is stopping, and so would cut short an effect that began now."""

    @property
    def is_synced(self) -> bool:
        """Whether all that it has kept would outlive a power cut."""

    def journal(self) -> Journal:
        """Made when first asked for, as most steps have nothing inside."""

    def now(self) -> float: ...

    def patch(self, name: str) -> bool | None:
        """What `patched` has said to the run's own function, if that has asked."""

    def encode(self, value: Any) -> bytes: ...

    async def keep(self, records: list[NestedRecord], is_synced: bool) -> None:
        """Make these, and what the step has spent, outlive a crash; a power cut too, now or else soon."""

    def keep_blocking(self, records: list[NestedRecord]) -> None: ...

    def interrupt(self) -> None:
        """Cancel the step, whose journal has a `halt`."""


class StepScope(Struct, eq=False):
    """An operation that is being performed, under which the requests that it makes are recorded."""

    host: StepHost
    op: Any
    idempotent: bool
    record: NestedRecord | None = None  # None for the run's own step.
    parent: StepScope | None = None
    is_kept: bool = False
    waiters: int = 0
    effect: str = ""  # One that it has had, that has no record and is not to be repeated.
    start: Start | None = None  # If all that it does is one call on the pool, which may have to queue.

    def perform(self, op: Op[Any], proceed: Proceed, *, blocking: bool = False) -> Coroutine[Any, Any, Any]:
        return self.host.journal().perform(self, op, proceed, blocking)

    def enter(self) -> None:
        """Put a run's own step in force, for the rest of its task."""
        carry_steps_into_threads()
        SCOPE.set(self)
        INTERCEPTOR.set(_intercept)
        ROOT_HANDLERS.set(LONE_METERING)
        if _FOLLOWS.get():
            _FOLLOWS.set(0)
            _ANSWERED.set(0.0)

    def charge(self, tokens: int, cost: float | None) -> None:
        for each in self.chain():
            if each.record is not None:
                each.record.tokens += tokens
                each.record.cost += cost or 0.0

    def new_start(self) -> Start | None:
        if self.start is not None:  # A handler is trying it again.
            return None
        self.start = []
        return self.start

    def withhold(self) -> bool:
        """See that it never begins, if it still waits for a thread. True if nothing of it has happened."""
        if self.start == []:
            self.start.append(False)
        return self.start is not None and not self.start[0]

    @property
    def may_start_again(self) -> bool:
        """Whether it and the steps that it is inside are all idempotent."""
        return all(each.idempotent for each in self.chain())

    def chain(self) -> Iterator[StepScope]:
        scope: StepScope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


def _intercept(library: Any, request: Any, send: Any, blocking: bool) -> Any:
    from taktio.durable.model_calls import exchange  # Most steps never need it.

    scope = SCOPE.get()
    return send(request) if scope is None else exchange(scope, library, request, send, blocking)


class Journal:
    """One start of a step. Once it has a `halt`, it refuses each request, and the step's outcome is void.

    That is `Parked` or `Diverged` if the step may safely start again, one of `FAILURES` if it is to fail, and
    any other error if it was cut short.
    """

    def __init__(
        self,
        host: StepHost,
        run_id: str,
        number: int,
        attempt: int,
        codec: Codec,
        records: Iterable[NestedRecord],
        loaded: float = 0.0,
        fetch: Callable[[int], bytes] | None = None,
    ) -> None:
        self.halt: BaseException | None = None
        self.children: list[Any] = []  # The child runs that have parked, each with its `Parked`.
        self.is_over = False
        self.codec = codec
        self.failures = Failures()
        records = sorted(records, key=lambda record: record.number)
        self._host = host
        self._run_id = run_id
        self._number = number
        self._attempt = attempt
        self._loaded = loaded  # An answer that was given before this time is among the records.
        self._opened = host.now()
        self._fetch: Any = fetch  # Reads a `STORED` value by its record's number, and may block.
        self._recall = Recall([record for record in records if record.kind != "patch"], attempt)
        self._patches = {record.label: bool(record.starts) for record in records if record.kind == "patch"}
        self._records = {record.number: record for record in records}
        self._last = max([max(record.number, record.parent) for record in records], default=0)
        self._equals = Counter({(each.parent, each.label, each.digest): each.ordinal for each in records})
        self._callers = Callers()
        self._lock = RLock()
        self._unsaved: dict[int, NestedRecord] = {}
        self._running: set[StepScope] = set()
        self._moves = 0
        self._unknowns: list[tuple[OutcomeUnknown, NestedRecord]] = []  # Left to the step's own code.
        self._denials: dict[Denial, StepScope] = {}
        # Set if a timeout struck while a record was being guessed at. The step may then only fail.
        self._missed: Diverged | None = None
        self._is_closed = False

    @property
    def is_outlived(self) -> bool:
        """Whether the step has ended by itself, so that what a task of it still asks for has no record."""
        return self.is_over and self.halt is None

    def close(self) -> None:
        """The run is halting: start nothing more."""
        self._is_closed = True

    def pause(self) -> bool:
        """Its server is stopping. True if the step could start again, and waits only for what is held back.

        That is calls that have yet to get a thread, and child runs, which answer for their own effects.
        """
        with self._lock:
            idle: set[StepScope] = set()
            for scope in self._running:
                is_child = scope.record is not None and scope.record.kind == "child"
                if scope.parent and scope.parent.may_start_again and (is_child or scope.withhold()):
                    idle.update(scope.chain())
            others = self._running - idle
            return bool(idle) and all(each.waiters and each.idempotent for each in others)

    def end(self, value: Any, error: BaseException | None) -> list[NestedRecord]:
        """The step has ended. Gives the records to keep with its outcome."""
        with self._lock:
            self.is_over = True
            if self.halt is None and isinstance(error, Exception):
                if (escaped := self._escaped(error)) is not None:
                    self._update(escaped, waits=True)
                    self.halt = self._parked()
                else:
                    for record in self.failures.blamed(error, self._records.values()):
                        self._update(record, failed_attempt=self._attempt)
            elif not (self.halt or error):
                self.halt = self._objection(value)
            for record in () if isinstance(self.halt, Diverged) else self._recall.unclaimed.values():
                if record.waits:
                    self._update(record, waits=False)
            return self._take_unsaved()

    def _objection(self, value: Any) -> BaseException | None:
        """Why the step may not end with this result."""
        if denial := ignored(self._denials, value):
            return denial.stop(self._run_id, f"what follows step {self._number}")
        if approved := self._recall.undelivered():
            return self._diverged(f"{approved.label}, which was approved,", "nothing more")
        return self._missed

    async def perform(self, parent: StepScope, op: Any, proceed: Proceed, blocking: bool) -> Any:
        """Give an operation's recorded outcome, or have `proceed` perform it and record that."""
        if self.is_outlived:
            with Bound(SCOPE, None), Bound(KEY, Key((uuid4(),))):
                return await proceed(op)
        kind, label, digest, _ = description = describe(op)
        if kind == "ask":
            await self.check_shown(parent, lambda: "".join([m.content for m in op.messages]), blocking)
        wording = wording_of_ask(op, label) if kind == "ask" else None
        series = SERIES.get()
        if series is None or series.op is not op or kind not in ("step", "tool"):
            series = Series(None)
        if series.origin is None:
            caller = self._callers.of(op) if kind == "step" else (b"", b"")
            series.origin = (await self.claim(parent, description, wording, blocking, caller)).number
        record = self._records[series.origin]
        if record.outcome == "error" and record.tries < series.attempt:
            with self._lock:
                record.forget()
                self._recall.offer(
                    [r for r in self._inside(record) if r.number not in self._recall.unclaimed]
                )
        key = (KEY.get() or Key()).within(label, digest, record.ordinal)
        if kind == "approval":
            return await self._approval(parent, record, op, blocking)
        if record.is_unsafe and not record.is_finished:
            await self._doubt(parent, record, op, str(key), blocking)
        elif record.outcome == "cancelled":
            await self.time_out_again(parent, record, blocking)
        if record.is_finished:
            return await self.recalled(record, blocking)
        record.tries = series.attempt
        scope = await self.begin(parent, record, op, blocking)
        try:
            with Bound(SCOPE, None if kind == "ask" else scope), Bound(KEY, key):
                value = await proceed(op)
            if self._denials:  # Once its outcome is kept, no rerun would come to them.
                inside = [each for each, asker in self._denials.copy().items() if scope in asker.chain()]
                await self._check_denials(inside, value, f"what follows {record.label}", blocking)
        except Exception as error:
            await self._failed(scope, error, blocking, may_be_retried=series.op is op)
            raise
        except BaseException as error:
            self.abandon(scope, is_cancelled=isinstance(error, CancelledError))
            raise
        await self.finish(scope, "ok", value, blocking)
        return value

    def patched(self, name: str) -> bool:
        """As in the run's own function, or else true unless an earlier start went further than this one."""
        with self._lock:
            if name not in self._patches:
                if (is_new := self._host.patch(name)) is None:
                    is_new = not self._recall.went_further(_ANSWERED.get())
                self._patches[name] = is_new
                record = self._add(NestedRecord(0, 0, "patch", name, b"", True, self._host.now()))
                self._update(record, starts=int(is_new))
            return self._patches[name]

    def note_key(self, scope: StepScope) -> None:
        """An effect is about to use its key. No rerun may then give it another, so that is kept first."""
        record: Any = scope.record
        if record.idempotent and not record.is_keyed:
            self._update(record, is_keyed=True)
            unsuspended(self._keep(scope, True))

    async def claim(
        self,
        parent: StepScope,
        description: Description,
        wording: Wording | None,
        blocking: bool,
        caller: tuple[bytes, bytes] = (b"", b""),
    ) -> NestedRecord:
        """The record that a request stands for, or else a new one."""
        kind, label, digest, idempotent = description
        within, label = parent.record.number if parent.record else 0, redact(label, self.codec.keys)
        asked = NestedRecord(0, within, kind, label, digest, bool(idempotent), self._host.now(), wording)
        (asked.caller, asked.call_id), asked.follows = caller, _FOLLOWS.get()
        recall, has_paused = self._recall, False
        while True:
            with self._lock:
                self._check()
                self._moves += 1
                if recall.is_spent:
                    return self._add(asked)
                if (record := recall.take(asked, has_paused)) is not None:
                    return record
                is_displaced, is_mismatched = recall.is_displaced(asked), recall.is_mismatched(asked)
                alike = (
                    None if is_displaced or is_mismatched else recall.equal(asked) or recall.reworded(asked)
                )
                if not (alike or is_displaced or is_mismatched or recall.strays(asked)):
                    return self._add(asked)
            if alike is not None:
                has_paused = await self._yield_to_owner(alike, recall.is_same_caller(asked, alike), blocking)
            elif is_displaced:
                halt = self._diverged("an outcome that another call was given", asked.label)
                await self._wait(parent, blocking, 0, halt)
            elif is_mismatched:
                halt = self._diverged(f"another agent's call of {asked.label} under that id", asked.label)
                await self._wait(parent, blocking, STRAY_SECONDS, halt, lambda: recall.is_mismatched(asked))
            else:  # It has strayed, unless a parallel branch is about to ask for the recorded one.
                halt = self._diverged(*recall.difference(asked))
                await self._wait(parent, blocking, STRAY_SECONDS, halt, lambda: recall.strays(asked))

    async def _yield_to_owner(self, record: NestedRecord, is_same_caller: bool, blocking: bool) -> bool:
        """The very request that made a record may be on its way. True if it has not come."""
        if self._stalls(blocking):
            return True
        is_brief = record.wording and self._recall.rewordings and not is_same_caller
        patience = REWORD_SECONDS if is_brief else GUESS_SECONDS
        calm, late, unclaimed = 0.0, 0.0, self._recall.unclaimed
        while calm < patience and late < REWORD_SECONDS and record.number in unclaimed:
            before = len(unclaimed)
            try:
                await _sleep(_TICK_SECONDS, blocking)
            except CancelledError:
                if record.is_finished and not self.failures:  # Or that may be what cancelled it.
                    self._missed = self._diverged(f"a result of {record.label}", "one like it, and gave up")
                raise
            calm = calm + _TICK_SECONDS if len(unclaimed) == before else 0.0
            if (
                is_same_caller and record.follows not in unclaimed
            ):  # Its owner has got this far, and is not here.
                late += _TICK_SECONDS
        return record.number in unclaimed

    def _stalls(self, blocking: bool) -> bool:
        """Whether nothing else in the step can move while this request waits."""
        return blocking and get_ident() == self._host.thread

    async def recalled(self, record: NestedRecord, blocking: bool) -> Any:
        """Give a finished record's value, or raise its error."""
        with self._lock:
            self._recall.claim_within(record)
            effects = self._recall.effects_during(record)
        if effects and not self._stalls(blocking):
            await self._delay(record, effects, blocking)
        if record.tokens or record.cost:  # For the budgets that the step itself has set. The run knows.
            for op, meter in reversed(FRAMES.get()):
                if meter is self._host:
                    break
                if record.kind != "ask" or describe(op)[0] != "ask":  # That one is charged for its reply.
                    meter.charge(record.tokens, record.cost)
        try:
            if (data := record.value) == STORED:
                data = await (called if blocking else FileCall)(self._fetch, record.number)
            value = self.codec.decode(data or b"")
        except Exception as error:
            await self._stop(error, blocking)
        _follow(record)
        if record.outcome == "error" and isinstance(value, BaseException):
            self.failures.note(value, record)
            raise value
        return value

    async def _delay(self, record: NestedRecord, effects: list[NestedRecord], blocking: bool) -> None:
        """A timeout round a thread cancels nothing. To let it strike again, take as long as before."""
        until = time.monotonic() + (record.ended or 0) - record.started
        while effects and not self._is_closed and (left := until - time.monotonic()) > 0:
            await _sleep(min(left, _TICK_SECONDS), blocking)
            effects = [each for each in effects if each.number in self._recall.unclaimed]

    def went_past(self, record: NestedRecord) -> bool:
        return self._recall.went_past(record)

    async def time_out_again(self, parent: StepScope, record: NestedRecord, blocking: bool) -> None:
        """Let what cancelled a request do so again, or the step would now take another way. It may not."""
        if self.went_past(record):
            seconds = record.lasted  # The timeout may cover earlier requests too, which now take no time.
        elif record.is_unsafe:
            seconds = (record.ended or 0) - record.started
        else:
            return
        waiting = StepScope(self._host, None, True, record, parent)
        try:
            await self.running(waiting, _sleep(seconds + _TIMEOUT_MARGIN_SECONDS, blocking))
        except CancelledError:
            with self._lock:
                self._recall.claim_within(record)
            raise

    async def begin(self, parent: StepScope, record: NestedRecord, op: Any, blocking: bool) -> StepScope:
        """Count an effect, and keep its intent: at once if a rerun needs it, or else with the next record."""
        if self._host.is_paused and parent.may_start_again:
            await self._wait(parent, blocking, PARK_SECONDS, CancelledError())
        if self._missed is not None:
            await self._wait(parent, blocking, 0, self._missed)
        if any(each.is_ignored for each in self._denials.copy()):
            await _sleep(
                _TICK_SECONDS, blocking
            )  # A thread that is done with an answer may hold it a moment.
            owed = [*DENIALS.get(), *[each for each in self._denials.copy() if each.is_dropped]]
            await self._check_denials(owed, given_to(op), record.label, blocking)
        scope = StepScope(self._host, op, record.idempotent, record, parent)
        for top, meter in FRAMES.get():
            if top is not op and not (meter is self._host and record.starts):
                meter.admit("ask" if record.kind == "model" else record.kind)
        with self._lock:
            self._check()
            self._update(
                record, starts=record.starts + 1, started=self._host.now(), outcome=None, answer=None
            )
            self._running.add(scope)
        if not record.idempotent or not (record.kind in MODEL_CALLS or self._host.is_synced):
            try:
                await self._keep(scope, blocking)
                self._check()
            except BaseException:
                self._update(record, outcome="parked")  # Nothing has happened, so it may start again.
                self._set_running(scope, False)
                raise
        return scope

    async def _check_denials(self, owed: list[Denial], passed_on: Any, effect: str, blocking: bool) -> None:
        if denial := ignored(owed, passed_on):
            await self._stop(denial.stop(self._run_id, effect), blocking)

    async def finish(self, scope: StepScope, outcome: str, value: Any, blocking: bool) -> None:
        record: Any = scope.record
        if self.halt is not None and scope.waiters:  # It has swallowed its cancellation.
            raise CancelledError
        if record.kind == "ask":
            scope.charge(*spent_by(value))
        try:
            data = self._host.encode(value)
        except Exception as why:  # To a rerun, the effect was cut short.
            self.abandon(scope)
            if record.kind in MODEL_CALLS and record.idempotent:  # To ask again costs less than to fail.
                return
            # Raised here, a framework would tell its model that the tool had failed.
            await self._stop(ResultLost(f"{record.label} ran, but its result is lost: {why}"), blocking)
        with self._lock:
            self._update(record, outcome=outcome, value=data, ended=self._host.now())
            self._recall.claim_within(record)
            self._running.add(scope)
        try:
            await self._keep(scope, blocking, is_synced=False)
        finally:
            self._set_running(scope, False)
        _follow(record)
        if self._fetch is not None and len(data) > LARGE_BYTES:
            record.value = STORED

    def abandon(self, scope: StepScope, *, is_cancelled: bool = False) -> None:
        """An effect has ended with no outcome."""
        with self._lock:
            self._set_running(scope, False)
            if self._is_closed:
                self.halt = self.halt or CancelledError()
                if scope.withhold():  # Nothing has happened, so it may start again.
                    self._update(scope.record, outcome="parked")
            elif is_cancelled and not self.is_over:
                now = self._host.now()
                self._update(scope.record, outcome="cancelled", ended=now, lasted=now - self._opened)

    def drop(self, scope: StepScope, failure: Any) -> None:
        """A model call has failed in a way that may pass. It is asked again, unless the step `went_past`."""
        self.abandon(scope)
        self._update(
            scope.record, outcome="dropped", ended=self._host.now(), value=self._host.encode(failure)
        )

    async def running(self, scope: StepScope, work: Awaitable[T]) -> T:
        """While an effect is running, its step does not park."""
        self._set_running(scope, True)
        try:
            return await work
        finally:
            self._set_running(scope, False)

    def _set_running(self, scope: StepScope, is_running: bool) -> None:
        with self._lock:
            self._moves += 1
            (self._running.add if is_running else self._running.discard)(scope)

    async def check_shown(self, parent: StepScope, text: Callable[[], str], blocking: bool) -> None:
        """Park, rather than let a model be told of an unknown outcome that was raised again."""
        for unknown, record in self._unknowns:
            if f"({unknown.label}) was cut short, and may" in text():
                await self._ask_person(parent, record, blocking)

    async def _failed(self, scope: StepScope, error: Exception, blocking: bool, may_be_retried: bool) -> None:
        record: Any = scope.record
        if record.kind == "child" and isinstance(error, Parked):
            self.children.append((scope.op, error))
            try:
                await self._wait(scope, blocking, PARK_SECONDS, None)
            finally:
                self.abandon(scope)
        if record.kind == "child" and isinstance(error, MENDABLE):
            await self._stop(error, blocking)
        if (escaped := self._escaped(error)) is not None:
            await self._ask_person(scope, escaped, blocking)
        with self._lock:
            for blamed in self.failures.blamed(error, self._inside(record)) if may_be_retried else ():
                blamed.forget()
                self._update(blamed)
        self.failures.note(error, record)
        await self.finish(scope, "error", error, blocking)

    async def _approval(self, parent: StepScope, record: NestedRecord, op: Any, blocking: bool) -> Any:
        if record.detail is None:
            record.detail = self.codec.encode([op.id, op.question])
            record.due = None if op.timeout is None else record.started + op.timeout
        elif record.answer is None and record.due is not None and record.due <= self._loaded:
            record.answer = AnswerRecord(self._number, "expired", record.due, "", "", self.codec.encode(None))
        if (answer := record.answer) is None:
            await self._ask_person(parent, record, blocking)
        if not record.is_finished:
            self._update(record, outcome="ok", ended=answer.at, waits=False)
            await self._keep(parent, blocking)
        _follow(record)
        _ANSWERED.set(answer.at)
        if not (given := answer.answer(self.codec.decode(answer.value))):
            self._denials[denial := Denial(record.label, given)] = parent
            DENIALS.set((*DENIALS.get(), denial))
        return given

    async def _doubt(
        self, parent: StepScope, record: NestedRecord, op: Any, key: str, blocking: bool
    ) -> None:
        """An unsafe effect was cut short. Returns only if a person has said what became of it."""
        if (answer := record.answer) is not None:
            record.waits = False
            if answer.verdict != "retry":
                outcome = "ok" if answer.verdict == "result" else "error"
                self._update(record, outcome=outcome, value=answer.value, ended=answer.at)
            return
        record.detail = self.codec.encode([key, record.label + shown_arguments(op)])
        if record.outcome == "cancelled" and not record.waits:
            await self.time_out_again(parent, record, blocking)
        if record.waits or not is_expected():
            await self._ask_person(parent, record, blocking)
        with self._lock:
            self._recall.claim_within(record)
        self._unknowns.append(
            (unknown := OutcomeUnknown(record.label, self._run_id, self._number, key), record)
        )
        raise unknown

    async def _ask_person(self, parent: StepScope, record: NestedRecord, blocking: bool) -> NoReturn:
        self._update(record, waits=True)
        try:
            await self._keep(parent, blocking)
            await self._wait(parent, blocking, PARK_SECONDS, None)
        finally:
            with self._lock:
                if not self._is_closed:  # It lost a race.
                    self._update(record, waits=False)
        raise CancelledError

    async def _wait(
        self,
        scope: StepScope,
        blocking: bool,
        patience: float,
        halt: BaseException | None,
        must_wait: Callable[[], bool] = lambda: True,
    ) -> None:
        """Suspend the step, with `halt` or to park, once all that runs has waited for `patience` seconds."""
        is_stalling = self._stalls(blocking)
        self._count_waiter(scope, 1)
        calm, moves = 0.0, self._moves
        try:
            while True:
                with self._lock:
                    self._check()
                    if not must_wait():
                        return
                    if moves != self._moves:
                        calm, moves = 0.0, self._moves
                    if is_stalling or (calm >= patience and all(each.waiters for each in self._running)):
                        self._suspend(scope, halt)
                        break
                await _sleep(_TICK_SECONDS, blocking)
                calm += _TICK_SECONDS
        finally:
            if not self._is_closed:
                self._count_waiter(scope, -1)
        await self._stop(None, blocking)

    def _count_waiter(self, scope: StepScope, change: int) -> None:
        with self._lock:
            self._moves += 1
            for each in scope.chain():
                each.waiters += change

    def _suspend(self, scope: StepScope, halt: BaseException | None) -> None:
        waiting = {*scope.chain(), *[each for each in self._running if each.waiters]}
        self._is_closed = True
        if spoilt := next((each for each in waiting if each.effect and not each.idempotent), None):
            self.halt = CannotPark(
                f"{describe(spoilt.op)[1]} cannot wait for a person: it would start again afterwards, and "
                f"repeat its {spoilt.effect}; put that in a step of its own, or ask first"
            )
            return
        self.halt = halt or self._parked()
        for each in waiting:
            self._update(each.record, outcome="parked")

    def _parked(self) -> Parked:
        halt = Parked("", self._run_id)
        halt.waiting = tuple([wait for _, parked in self.children for wait in parked.waiting])
        unclaimed = self._recall.unclaimed
        times = [r.due for r in self._records.values() if r.waits and r.number not in unclaimed]
        times += [parked.wake_at for _, parked in self.children]
        halt.wake_at = min([due for due in times if due is not None], default=None)
        return halt

    def _diverged(self, recorded: str, asked: str) -> Diverged:
        return diverged(self._run_id, self._number, f"{recorded} inside that step", asked, _ADVICE)

    async def _stop(self, halt: BaseException | None, blocking: bool) -> NoReturn:
        self._is_closed, self.halt = True, self.halt or halt
        self._host.interrupt()
        if not blocking:  # If this is the step's own task, a second cancellation would cut its clean-up.
            await ops.Sleep(_TIMEOUT_MARGIN_SECONDS if get_ident() == self._host.thread else _TICK_SECONDS)
        raise CancelledError

    def _check(self) -> None:
        if self._is_closed or self.is_over:
            if not self.is_over:
                self.halt = self.halt or CancelledError()
            raise CancelledError(
                f"step {self._number} of run {self._run_id!r}, which this is part of, has halted"
            )

    def _escaped(self, error: Exception) -> NestedRecord | None:
        errors = related(error, causes=False) if self._unknowns else []
        return next((record for unknown, record in self._unknowns if unknown in errors), None)

    def _inside(self, outer: NestedRecord) -> list[NestedRecord]:
        found = {outer.number: outer}
        for record in self._records.values():  # A parent comes before its children.
            if record.parent in found:
                found[record.number] = record
        return list(found.values())[1:]

    def _add(self, record: NestedRecord) -> NestedRecord:
        record.number = self._last = self._last + 1
        self._records[record.number] = record
        self._equals[request := (record.parent, record.label, record.digest)] += 1
        record.ordinal = self._equals[request]
        return record

    def _update(self, record: NestedRecord | None, **fields: Any) -> None:
        """Change a record, and have it kept with the next. The run's own step has none."""
        if record is not None:
            with self._lock:
                for name, value in fields.items():
                    setattr(record, name, value)
                self._unsaved[record.number] = record

    def _take_unsaved(self) -> list[NestedRecord]:
        records, self._unsaved = self._unsaved.values(), {}
        for record in records:
            record.version += 1
        return list(map(replace, records))

    async def _keep(self, scope: StepScope, blocking: bool, *, is_synced: bool = True) -> None:
        with self._lock:
            if self.is_over:  # The run may have another owner by now.
                return
            # Another caller may have taken these, and not yet be done.
            chain = [each for each in scope.chain() if each is scope or not each.is_kept]
            for each in chain:
                self._update(each.record)
            records = self._take_unsaved()
        try:
            if blocking:
                self._host.keep_blocking(records)
            elif get_ident() == self._host.thread:
                await self._host.keep(records, is_synced)
            else:
                await FileCall(self._host.keep_blocking, records)
        except BaseException as error:
            with self._lock:
                self._unsaved |= {record.number: self._records[record.number] for record in records}
            if isinstance(error, Exception):
                await self._stop(error, blocking)
            raise
        for each in chain:
            each.is_kept = True


def _follow(record: NestedRecord) -> None:
    if record.outcome == "ok" or record.kind not in MODEL_CALLS:  # A rerun may skip a call's failed tries.
        _FOLLOWS.set(record.number)


def _sleep(seconds: float, blocking: bool) -> Awaitable[None]:
    return called(time.sleep, seconds) if blocking else ops.Sleep(seconds)
