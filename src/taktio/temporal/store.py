"""A Temporal namespace, with the face of a `Store`."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from msgspec.structs import replace
from temporalio.service import RPCError

from taktio import Op
from taktio.durable import (
    Budget,
    NotFound,
    RunInfo,
    StepInfo,
    Store,
    StoreError,
    Unrecordable,
    Wait,
    entrypoints,
)
from taktio.durable.codec import Codec
from taktio.durable.describe import digest
from taktio.durable.records import FINAL, Status
from taktio.durable.sqlite.tables import Verdict
from taktio.durable.store import check_function, checked_budget, checked_id, choose_wait, stop_reason
from taktio.temporal import messages
from taktio.temporal.connection import Target, first_input
from taktio.temporal.messages import Start, check_size, encode, pack
from taktio.temporal.remote import Remote
from taktio.temporal.remote_run import RemoteRun

T = TypeVar("T")

_NOTE_CHARACTERS_MAX = 20_000  # With a value of the greatest size, a signal still fits in a payload.


@cache
def _sdk_loop() -> asyncio.AbstractEventLoop:
    """The SDK needs asyncio, and callers may have none."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="taktio-temporal", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_sdk_loop.cache_clear)


class TemporalStore(Store):
    """Runs that are kept by Temporal and performed by `taktio worker`.

    What is left out comes from the SDK's variables and profile. With `host`, the runs that this starts
    stay on the workers of that machine.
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

    def run(
        self,
        run_id: str,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        budget: Budget | None = None,
        wait: bool = False,
    ) -> Op[T]:
        """A program that starts the run unless it exists, and waits for it.

        Cancelling ends only the wait, unless it is another run on Temporal that waits.
        """
        check_function(function)
        start = start_of(function, args, checked_budget(budget), self._host)
        return RemoteRun(self, checked_id(run_id), function, args, start, budget, wait)

    def resume(self, run_id: str, *, budget: Budget | None = None, wait: bool = False) -> Op[Any]:
        """Wait for a run that exists. It imports the run's function, for the classes of its result."""

        async def recorded(remote: Remote) -> Start:
            await remote.look(run_id)
            return await first_input(remote.handle(run_id))

        start = self._call(recorded)
        function = entrypoints.load(run_id, start.function, start.script)
        args = Codec(function.__module__).decode(start.arguments)
        return RemoteRun(self, run_id, function, args, None, checked_budget(budget), wait)

    def runs(self, *, status: Status | None = None, limit: int | None = None) -> list[RunInfo]:
        """The namespace's runs, from an index that may be a few seconds behind."""
        return self._call(lambda remote: remote.runs(status, limit))

    def status(self, run_id: str) -> RunInfo:
        return self._call(lambda remote: remote.look(run_id)).info

    def history(self, run_id: str) -> list[StepInfo]:
        """A run's steps. This alone needs a worker."""
        return self._call(lambda remote: remote.history(run_id))

    def stop(self, run_id: str, *, by: str | None = None, note: str = "") -> bool:
        """End a run for good. Its worker kills its tools. False if it had already ended."""
        reason = stop_reason(by, note)[:_NOTE_CHARACTERS_MAX]
        return self._call(lambda remote: remote.stop(run_id, reason))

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

    def _answer(self, run_id: str, kind: str, id: str | int | None, verdict: Verdict) -> Wait:
        if len(verdict.note) + len(verdict.who) > _NOTE_CHARACTERS_MAX:
            raise ValueError(f"a note is at most {_NOTE_CHARACTERS_MAX:,} characters; put the rest in a file")
        check_size(verdict.value)

        async def answer(remote: Remote) -> Wait:
            summary, now = (await remote.look(run_id)).summary, time.time()
            wait = choose_wait(run_id, summary.status, summary.waiting, kind, id, now)
            if wait.run_id != run_id:
                summary = (await remote.look(wait.run_id)).summary
            signal = pack((replace(verdict, number=wait.step, at=now), summary.marks.get(wait.step, b"")))
            if wait.step not in summary.marks or not await remote.signal(
                wait.run_id, messages.ANSWER, signal
            ):
                raise NotFound(f"run {wait.run_id!r} no longer waits for {wait.id!r}")
            return wait

        return self._call(answer)

    def _submit(self, call: Callable[[Remote], Awaitable[T]]) -> Future[T]:
        async def connected() -> T:
            remote = self._remote = self._remote or Remote(self._target, await self._target.connect())
            try:
                return await call(remote)
            except RPCError as error:
                raise self._target.refusal(error) from None

        return asyncio.run_coroutine_threadsafe(connected(), _sdk_loop())

    def _call(self, call: Callable[[Remote], Awaitable[T]]) -> T:
        return self._submit(call).result()


def start_of(
    function: Callable[..., Any], args: tuple[Any, ...], budget: Budget | None, host: str | None
) -> Start:
    name, script = entrypoints.locate(function)
    if "<" in name:
        raise Unrecordable(
            f"a worker must import a run's function, and cannot import {name}; "
            "define it at the top level of a module, and pass it plain arguments"
        )
    arguments = encode(Codec(function.__module__), args)
    return Start(name, script, arguments, digest(args), budget or Budget(), os.urandom(16), host)
