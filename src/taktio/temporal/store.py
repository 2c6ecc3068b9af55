"""A Temporal namespace, as a store."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context, ContextVar
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace
from temporalio.service import RPCError

from taktio.core.lowlevel import Submission, discard
from taktio.durable import BaseStore, Budget, NotFound, RunInfo, StepInfo, Stopped, StoreError, Wait
from taktio.durable.run import (
    FINAL,
    FRAMES,
    AnswerRecord,
    Codec,
    RunNews,
    RunOp,
    Status,
    check_portable,
    choose_wait,
    digest,
    entrypoints,
    parked,
)
from taktio.ops.lowlevel import OnAsyncio
from taktio.temporal import messages
from taktio.temporal.connection import Target, first_input, sdk_loop
from taktio.temporal.messages import Child, Start, check_size, encode, pack
from taktio.temporal.remote import Remote

T = TypeVar("T")

_NOTE_CHARACTERS_MAX = 20_000  # With a value of the greatest size, a signal still fits in a payload.


class Parent(Protocol):
    """A step on a worker, which tells its run of the children that it awaits. Any thread may call it."""

    def adopt(self, child: Child) -> Future[None]: ...

    def release(self, child: Child) -> None:
        """The child has ended."""

    def abandon(self, child: Child) -> None:
        """The wait for the child was cancelled."""


PARENT: ContextVar[Parent | None] = ContextVar("taktio.temporal.parent", default=None)


class TemporalStore(BaseStore):
    """Runs that are kept by Temporal and performed by `taktio worker`.

    What is left out comes from the SDK's variables and profile. Cancelling `run` ends only the wait, unless
    it is another run on Temporal that waits. A worker must be able to import a run's function, and its
    arguments must be recordable.

    Args:
        address: The server, as `HOST:PORT`.
        namespace: The namespace that holds the runs.
        task_queue: The queue that the workers poll.
        host: A machine's name. The runs that this starts stay on its workers.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        namespace: str | None = None,
        task_queue: str | None = None,
        host: str | None = None,
    ) -> None:
        self._target = Target.of(address, namespace, task_queue)
        self._host = host
        self._remote: Remote | None = None
        self.address, self.namespace = self._target.address, self._target.namespace
        self.task_queue = self._target.task_queue
        self.path = f"temporal://{self.address}/{self.namespace}"

    def runs(self, *, status: Status | None = None, limit: int | None = None) -> list[RunInfo]:
        """The namespace's runs, from an index that may be a few seconds behind."""
        return self._call(lambda remote: remote.runs(status, limit))

    def status(self, run_id: str) -> RunInfo:
        return self._call(lambda remote: remote.look(run_id)).info

    def history(self, run_id: str) -> list[StepInfo]:
        """A run's steps. This alone needs a worker."""
        return self._call(lambda remote: remote.history(run_id))

    def reopen(self, run_id: str, *, budget: Budget | None = None) -> None:
        if (status := self.status(run_id).status) in FINAL:
            raise StoreError(
                f"run {run_id!r} is {status}, and Temporal does not reopen a run that has ended; use a new id"
            )

    def prune(self, **_: Any) -> list[str]:  # type: ignore[override,unused-ignore]
        raise StoreError(
            "Temporal deletes finished runs by itself; "
            "say when with `temporal operator namespace update --retention`"
        )

    def close(self) -> None:
        self._remote = None

    def __repr__(self) -> str:
        return f"TemporalStore({self.address!r}, namespace={self.namespace!r})"

    def _new_op(self, *call: Any) -> RunOp[Any]:
        op = super()._new_op(*call)
        start_of(op.function, op.args, None, None)  # Which raises now for what could not reach a worker.
        return op

    def _check(self, op: RunOp[Any]) -> None:
        from taktio.temporal.check import replay  # Which imports what only a worker needs otherwise.

        self._call(lambda remote: replay(remote, op.run_id))

    def _start(self, op: RunOp[Any]) -> RunInfo:
        start = start_of(op.function, op.args, op.budget, self._host)

        async def begin(remote: Remote) -> RunInfo:
            await remote.begin(op, start, None)
            return (await remote.look(op.run_id)).info

        return self._call(begin)

    async def _news(self, run_id: str, after: int) -> RunNews:
        return await self._wait_for(lambda remote: remote.news(run_id, after))

    async def _perform(self, op: RunOp[T]) -> T:
        start = None if op.is_resumption else start_of(op.function, op.args, op.budget, self._host)
        parent = None if op.is_resumption else PARENT.get()
        child = Child(self.address, self.namespace, op.run_id)

        async def follow(remote: Remote) -> tuple[RunInfo, bytes | None]:
            if parent is not None:  # First, or a crash here would leave an orphan.
                await asyncio.wrap_future(parent.adopt(child))
            await remote.begin(op, start, op.budget)
            return await remote.follow(op.run_id, wait=op.wait)

        try:
            run, data = await self._wait_for(follow)
        except asyncio.CancelledError:
            if parent is not None:
                parent.abandon(child)
            raise
        if run.status == "parked":
            raise parked(run.id, run.waiting, run.wake_at)
        if parent is not None:
            parent.release(child)
        for _, meter in FRAMES.get():
            meter.charge(run.tokens, run.known_cost)
            if run.cost is None:
                meter.charge(0, None)
        if run.status == "stopped" or data is None:
            raise Stopped(f"run {run.id!r} was {run.reason}", run.id)
        value = op.codec().decode(data)
        if run.status != "done":
            raise value
        return value  # type: ignore[no-any-return]

    def _recorded_call(self, run_id: str) -> tuple[str, str | None, bytes | None]:
        async def recorded(remote: Remote) -> Start:
            await remote.look(run_id)
            return await first_input(remote.handle(run_id))

        start = self._call(recorded)
        return start.name, start.script, start.arguments

    def _stop(self, run_id: str, reason: str) -> bool:
        return self._call(lambda remote: remote.stop(run_id, reason[:_NOTE_CHARACTERS_MAX]))

    def _answer(self, run_id: str, kind: str, id: str | int | None, verdict: AnswerRecord) -> Wait:
        if len(verdict.note) + len(verdict.who) > _NOTE_CHARACTERS_MAX:
            raise ValueError(f"a note is at most {_NOTE_CHARACTERS_MAX:,} characters; put the rest in a file")
        check_size(verdict.value)

        async def answer(remote: Remote) -> Wait:
            summary, now = (await remote.look(run_id)).summary, time.time()
            wait = choose_wait(run_id, summary.status, summary.waiting, kind, id, now)
            if wait.run_id != run_id:
                summary = (await remote.look(wait.run_id)).summary
            said = replace(verdict, number=wait.step, at=now, nested=wait.nested)
            mark = summary.marks.get(wait.step)
            if mark is None or not await remote.signal(wait.run_id, messages.ANSWER, pack((said, mark))):
                raise NotFound(f"run {wait.run_id!r} no longer waits for {wait.id!r}")
            return wait

        return self._call(answer)

    async def _connected(self, call: Callable[[Remote], Awaitable[T]]) -> T:
        remote = self._remote = self._remote or Remote(self._target, await self._target.connect())
        try:
            return await call(remote)
        except RPCError as error:
            raise self._target.refusal(error) from None

    def _call(self, call: Callable[[Remote], Awaitable[T]]) -> T:
        return asyncio.run_coroutine_threadsafe(self._connected(call), sdk_loop()).result()

    async def _wait_for(self, call: Callable[[Remote], Awaitable[T]]) -> T:
        try:
            return await Submission(OnAsyncio(work := self._connected(call), Context(), sdk_loop))  # type: ignore[no-any-return]
        finally:
            discard(work)  # It may have been cancelled before it began.


def start_of(
    function: Callable[..., Any], args: tuple[Any, ...], budget: Budget | None, host: str | None
) -> Start:
    check_portable(function, args)
    name, script = entrypoints.locate(function)
    arguments = encode(Codec(function.__module__), args)
    return Start(
        messages.FORMAT_MARK + name,
        script,
        arguments,
        digest(args),
        budget or Budget(),
        os.urandom(16),
        host,
        continue_after=messages.CONTINUE_EVENTS,
    )
