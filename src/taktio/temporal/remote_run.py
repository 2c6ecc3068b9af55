"""Awaiting a run that Temporal keeps, from any host."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from taktio import Op
from taktio.core.lowlevel import Submission
from taktio.durable import Budget, RunInfo, Stopped
from taktio.durable.codec import Codec
from taktio.durable.metering import FRAMES
from taktio.durable.tenure import parked
from taktio.ops.primitives import Deliver, Offload
from taktio.temporal.messages import Child, Start
from taktio.temporal.remote import Remote

if TYPE_CHECKING:
    from taktio.temporal.store import TemporalStore

T = TypeVar("T")
Adopt = Callable[[Child], Future[None]]

# Set inside a step on a worker: tells that step's run of a child. It may be called from any thread.
ADOPT: ContextVar[Adopt | None] = ContextVar("taktio.temporal.adopt", default=None)


class RemoteRun(Op[T]):
    """What `run` and `resume` make. Awaited by another durable run, it is that run's child."""

    journal_kind = "child"

    def __init__(
        self,
        store: TemporalStore,
        run_id: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        start: Start | None,
        budget: Budget | None,
        wait: bool,
    ) -> None:
        self.run_id = run_id
        self.function = function
        self.args = args
        self._store = store
        self._start = start
        self._budget = budget
        self._wait = wait

    async def perform(self) -> T:
        follow = partial(self._follow, ADOPT.get())
        run, data = await Submission(_Awaited(lambda: self._store._submit(follow)))
        if run.status == "parked":
            raise parked(run.id, run.waiting, run.wake_at)
        for _, meter in FRAMES.get():
            meter.charge(run.tokens, run.cost)
        if run.status == "stopped" or data is None:
            raise Stopped(f"run {run.id!r} was {run.reason}", run.id)
        value = Codec(self.function.__module__).decode(data)
        if run.status != "done":
            raise value
        return value  # type: ignore[no-any-return]

    async def _follow(self, adopt: Adopt | None, remote: Remote) -> tuple[RunInfo, bytes | None]:
        if adopt is not None and self._start is not None:  # First, or a crash here would leave an orphan.
            await asyncio.wrap_future(adopt(Child(self._store.address, self._store.namespace, self.run_id)))
        if self._start is None or not await remote.start(self.run_id, self._start):
            await remote.resume(self.run_id, self._start, self._budget)
        return await remote.follow(self.run_id, wait=self._wait)

    def describe(self) -> dict[str, Any]:
        return {"name": f"Run {self.run_id}", "kind": "step"}

    def __repr__(self) -> str:
        return f"store.run({self.run_id!r})"


class _Awaited(Offload):
    __slots__ = ("_submit",)

    def __init__(self, submit: Callable[[], Future[Any]]) -> None:
        self._submit = submit

    def launch(self, deliver: Deliver) -> Callable[[], bool]:
        def report(future: Future[Any]) -> None:
            if not future.cancelled():
                error = future.exception()
                deliver(None if error else future.result(), error)

        future = self._submit()
        future.add_done_callback(report)
        return future.cancel
